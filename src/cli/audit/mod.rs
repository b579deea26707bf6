//! The commands for auditors, and for removing data.

pub mod args;
mod export;
pub mod keys;
mod remove;
mod report;
pub mod seal;
mod search;
mod verify;

use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::context::Context;
use super::failure::{Exit, Failure};

/// A file that appears whole or not at all, and that only its owner can read.
struct Draft<'a> {
    path: &'a Path,
    file: NamedTempFile,
}

impl<'a> Draft<'a> {
    fn new(path: &'a Path) -> io::Result<Self> {
        Ok(Self { path, file: NamedTempFile::new_in(folder_of(path))? })
    }

    fn holding(path: &'a Path, bytes: &[u8]) -> io::Result<Self> {
        let mut draft = Self::new(path)?;
        draft.file.write_all(bytes).map(|()| draft)
    }

    /// For what holds no secret and no payload.
    fn public(self) -> io::Result<Self> {
        #[cfg(unix)]
        self.file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        Ok(self)
    }

    /// Once this returns, the file survives a loss of power.
    fn keep(self, replace: bool) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        if replace { self.file.persist(self.path) } else { self.file.persist_noclobber(self.path) }?;
        #[cfg(unix)]
        std::fs::File::open(folder_of(self.path))?.sync_all()?;
        Ok(())
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub async fn run(context: &mut Context, command: args::Command) -> Result<Exit, Failure> {
    use args::Command;
    match command {
        Command::Verify(args) => verify::verify(context, args).await,
        Command::Rebuild { id } => verify::rebuild(context, &id).await,
        Command::Seal(publishing) => seal::now(context, publishing).await,
        Command::Export(args) => export::export(context, args).await,
        Command::Evidence(args) => search::search(context, args).await,
        Command::Erase(args) => remove::erase(context, args).await,
        Command::Prune(args) => remove::prune(context, args).await,
        Command::Hold(command) => remove::hold(context, command).await,
        Command::Retention(command) => remove::retention(context, command).await,
        Command::Key(command) => keys::key(context, command).await,
    }
}
