//! Telling that a worker has died: it holds a lock on a file, which the system lets go with its process.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use waypost_engine::log::WorkerId;

pub(super) struct Presence {
    folder: PathBuf,
    held: Mutex<Option<(WorkerId, File)>>,
}

impl Presence {
    pub fn beside(database: &Path) -> Self {
        let name = database.file_name().unwrap_or_default().to_string_lossy();
        Self { folder: database.with_file_name(format!(".{name}-workers")), held: Mutex::default() }
    }

    /// Holds this worker's file, and gives the workers whose files nobody holds.
    pub fn watch(&self, worker: WorkerId) -> io::Result<Vec<WorkerId>> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        if held.as_ref().is_none_or(|(id, _)| *id != worker) {
            fs::create_dir_all(&self.folder)?;
            // It gets its name only once it is locked.
            let draft = self.folder.join(format!("new-{}", worker.0));
            let file = File::create(&draft)?;
            file.lock()?;
            fs::rename(draft, self.folder.join(worker.0.to_string()))?;
            *held = Some((worker, file));
        }
        let dead = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let id = WorkerId(entry.file_name().to_str()?.parse().ok()?);
            File::open(entry.path()).ok()?.try_lock_shared().ok().map(|()| id)
        };
        Ok(fs::read_dir(&self.folder)?.filter_map(dead).collect())
    }

    /// For a worker whose lease is gone.
    pub fn forget(&self, worker: WorkerId) {
        let _ = fs::remove_file(self.folder.join(worker.0.to_string()));
        let _ = fs::remove_dir(&self.folder);
    }
}
