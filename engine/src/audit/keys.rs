//! Signed checkpoints, as C2SP's signed notes have them, and their keys.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use signed_note::{Note, StandardSigner, StandardVerifier, Verifier, VerifierList};
use tlog_tiles::Hash;

/// A key or a checkpoint that cannot be used. No message repeats a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The text is something else.
    #[error("it is not {0}")]
    NotA(&'static str),
    /// A key cannot have this name.
    #[error("a key's name must be 1 to 255 bytes, with no space and no +")]
    Name,
}

/// The lines of a key file, however it was saved.
pub(crate) fn key_lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// The Ed25519 key that signs checkpoints. It is never stored in the database.
///
/// Its text is one line, which may be followed by the public keys of those that it has replaced.
#[derive(Clone)]
pub struct SealKey {
    signer: StandardSigner,
    secret: Arc<str>,
    /// Its own comes first.
    public: PublicKey,
}

/// What checks a checkpoint's signature: one public key to a line, any of which will do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey(Vec<String>);

/// The size and root of the Merkle log at one time, with a signature. It prints as a signed note.
#[derive(Debug, Clone, PartialEq)]
pub struct Checkpoint {
    note: String,
    size: u64,
    pub(super) root: Hash,
}

const ED25519: u8 = 1;
const PRIVATE: &str = "PRIVATE+KEY+";

fn public_line(name: &str, seed: &[u8; 32]) -> String {
    signed_note::new_ed25519_verifier_key(name, &ed25519_dalek::SigningKey::from_bytes(seed).verifying_key())
}

impl SealKey {
    /// A new key. Its name, such as `example.com/payments`, is the first line of each checkpoint.
    pub fn generate(name: &str) -> Result<Self, KeyError> {
        if !signed_note::is_key_name_valid(name)
            || name.starts_with('#')
            || crate::limits::identifier(name).is_err()
        {
            return Err(KeyError::Name);
        }
        let seed: [u8; 32] = rand::random();
        let (public, secret) = (public_line(name, &seed), STANDARD.encode([&[ED25519][..], &seed].concat()));
        format!("{PRIVATE}{name}+{}+{secret}", public.split('+').nth(1).unwrap_or_default()).parse()
    }

    /// The secret, as a key file has it.
    pub fn reveal(&self) -> &str {
        &self.secret
    }

    /// What auditors are given.
    pub fn public_key(&self) -> &PublicKey {
        &self.public
    }

    pub(super) fn sign(&self, size: u64, root: Hash) -> Option<Checkpoint> {
        let body =
            tlog_tiles::Checkpoint::new(signed_note::Signer::name(&self.signer), size, root, "").ok()?;
        let mut note = Note::new(&body.to_bytes(), &[]).ok()?;
        note.add_sigs(&[&self.signer]).ok()?;
        String::from_utf8(note.to_bytes()).ok()?.parse().ok()
    }
}

impl FromStr for SealKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let read = || {
            let mut lines = key_lines(text);
            let secret = lines.next()?;
            let (signer, mut parts) =
                (StandardSigner::new(secret).ok()?, secret.strip_prefix(PRIVATE)?.splitn(3, '+'));
            let (name, seed) = (parts.next()?, STANDARD.decode(parts.nth(1)?).ok()?);
            let public =
                lines.fold(public_line(name, seed.get(1..)?.try_into().ok()?), |all, line| all + "\n" + line);
            Some(Self { signer, secret: secret.into(), public: public.parse().ok()? })
        };
        read().ok_or(KeyError::NotA(
            "a seal key, whose first line begins with PRIVATE+KEY+ and whose others are public keys",
        ))
    }
}

impl PublicKey {
    /// Whether one of these keys signed the checkpoint.
    pub fn signed(&self, checkpoint: &Checkpoint) -> bool {
        let verifiers = self
            .0
            .iter()
            .filter_map(|line| Some(Box::new(StandardVerifier::new(line).ok()?) as Box<dyn Verifier>));
        Note::from_bytes(checkpoint.note.as_bytes())
            .is_ok_and(|note| note.verify(&VerifierList::new(verifiers.collect())).is_ok())
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let lines: std::collections::BTreeSet<_> = key_lines(text).collect();
        match lines.iter().find(|line| StandardVerifier::new(line).is_err()) {
            Some(line) if line.starts_with(PRIVATE) => {
                Err(KeyError::NotA("a public key, but a private one, which must stay secret"))
            }
            None if !lines.is_empty() => Ok(Self(lines.into_iter().map(String::from).collect())),
            _ => Err(KeyError::NotA("a public key, which reads NAME+ID+KEY")),
        }
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

impl Checkpoint {
    /// How many leaves it covers.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl FromStr for Checkpoint {
    type Err = KeyError;

    /// Its signature is not checked here. An editor or an email may have changed its line ends.
    fn from_str(text: &str) -> Result<Self, KeyError> {
        let note: String =
            text.trim_start_matches('\u{feff}').trim().lines().flat_map(|line| [line.trim(), "\n"]).collect();
        let body = Note::from_bytes(note.as_bytes())
            .ok()
            .and_then(|note| tlog_tiles::Checkpoint::from_reader(&mut note.text(), false).ok());
        let body = body
            .filter(|body| body.size() < 1 << 60)
            .ok_or(KeyError::NotA("a checkpoint, as `seal` prints it"))?;
        Ok(Self { size: body.size(), root: *body.hash(), note })
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.note)
    }
}
