//! Making checkpoints, once or continuously, and getting them out of the database's reach.

use std::time::Duration;

use serde_json::json;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::args::Publishing;
use super::{Draft, keys};
use crate::cli::context::Context;
use crate::cli::failure::{Exit, Failure};
use crate::{Checkpoint, Client, Schema, SealKey, Sealer};

pub const DEFAULT_INTERVAL: Duration = Duration::from_secs(2);
const LAST_SEAL_PATIENCE: Duration = Duration::from_secs(5);

pub struct Publisher {
    sealer: Sealer,
    file: Option<std::path::PathBuf>,
    #[cfg(feature = "server")]
    webhook: Option<crate::server::Webhook>,
    published: Option<Checkpoint>,
}

/// It seals until it is stopped.
pub struct Continuous(oneshot::Sender<()>, JoinHandle<()>);

impl Publisher {
    pub fn new(client: Client, key: SealKey, to: Publishing) -> Result<Self, Failure> {
        let sealer = Sealer::new(client, key);
        kept(to.checkpoint_file.as_deref())?;
        #[cfg(feature = "server")]
        let webhook = to.checkpoint_webhook.map(|url| crate::cli::serve::signed_webhook(&url)).transpose()?;
        Ok(Self {
            sealer,
            file: to.checkpoint_file,
            #[cfg(feature = "server")]
            webhook,
            published: None,
        })
    }

    /// A publisher if there is a key. Flags that would do nothing without one are a mistake.
    pub fn if_keyed(context: &Context, client: &Client, to: Publishing) -> Result<Option<Self>, Failure> {
        #[cfg(feature = "server")]
        let has_webhook = to.checkpoint_webhook.is_some();
        #[cfg(not(feature = "server"))]
        let has_webhook = false;
        match &context.global.seal_key {
            Some(path) => Self::new(client.clone(), keys::read("--seal-key", path)?, to).map(Some),
            None if has_webhook || to.checkpoint_file.is_some() => Err(no_key()),
            None => Ok(None),
        }
    }

    /// Each time, since another sealer may share the file.
    fn read_kept(&mut self) -> Result<(), Failure> {
        kept(self.file.as_deref()).map(|kept| kept.into_iter().for_each(|kept| self.sealer.after(kept)))
    }

    /// Halts effects if the database is older than the kept checkpoint.
    pub async fn guard(&mut self) -> Result<(), Failure> {
        self.read_kept()?;
        Ok(self.sealer.guard().await?)
    }

    async fn seal(&mut self) -> Result<Checkpoint, Failure> {
        self.read_kept()?;
        let checkpoint = self.sealer.seal().await?;
        if self.published.as_ref() == Some(&checkpoint) {
            return Ok(checkpoint);
        }
        if let Some(path) = self.file.clone() {
            let (text, writing) = (checkpoint.to_string(), Failure::io(format!("write {}", path.display())));
            let write = tokio::task::spawn_blocking(move || {
                Draft::holding(&path, text.as_bytes())?.public()?.keep(true)
            });
            write.await.map_err(std::io::Error::other).flatten().map_err(writing)?;
        }
        #[cfg(feature = "server")]
        if let Some(webhook) = &self.webhook {
            webhook
                .send_checkpoint(&checkpoint)
                .await
                .map_err(|error| Failure::Refused(format!("the checkpoint was not delivered: {error}")))?;
        }
        Ok(self.published.insert(checkpoint).clone())
    }

    pub fn keep_sealing(mut self, interval: Duration) -> Continuous {
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let (mut trouble, mut is_last) = (None, false);
            loop {
                let now = self.seal().await.err().map(|failure| failure.to_string());
                if let Some(why) = now.as_ref().filter(|_| now != trouble) {
                    tracing::error!("sealing failed, and is tried again: {why}");
                }
                if now.is_some() {
                    let _ = self.guard().await;
                }
                if is_last {
                    return;
                }
                (trouble, is_last) = (now, tokio::time::timeout(interval, &mut stopped).await.is_ok());
            }
        });
        Continuous(stop, task)
    }
}

impl Continuous {
    /// Seals once more.
    pub async fn stop(self) {
        drop(self.0);
        let _ = tokio::time::timeout(LAST_SEAL_PATIENCE, self.1).await;
    }
}

fn kept(file: Option<&std::path::Path>) -> Result<Option<Checkpoint>, Failure> {
    let file = file.filter(|path| path.metadata().is_ok_and(|file| file.len() > 0));
    file.map(|path| keys::read("--checkpoint-file", path)).transpose()
}

fn no_key() -> Failure {
    Failure::Usage("sealing needs --seal-key FILE; `key create seal FILE` makes one".into())
}

pub async fn now(context: &mut Context, to: Publishing) -> Result<Exit, Failure> {
    context.global.seal_key.as_ref().ok_or_else(no_key)?;
    let client = context.client(Schema::Expect).await?;
    let checkpoint = Publisher::if_keyed(context, &client, to)?.ok_or_else(no_key)?.seal().await?;
    let note = checkpoint.to_string();
    context
        .print(&json!({"size": checkpoint.size(), "checkpoint": note}), |_| note.trim_end().into())
        .map(|()| Exit::Done)
}

/// For a command whose result is better for being sealed.
pub async fn if_keyed(context: &Context, client: &Client) -> Result<(), Failure> {
    let mut to = Publishing::default();
    let file = std::env::var_os("WAYPOST_CHECKPOINT_FILE").filter(|_| context.global.seal_key.is_some());
    to.checkpoint_file = file.map(Into::into);
    let Some(mut publisher) = Publisher::if_keyed(context, client, to)? else {
        return Ok(());
    };
    publisher.seal().await.map(drop)
}
