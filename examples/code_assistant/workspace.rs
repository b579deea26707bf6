//! Files. The operating system resolves each path beneath the folder, so neither `..` nor a link leaves it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;

const FILE_BYTES: u64 = 1 << 20;
const MATCHES: usize = 200;

pub trait Workspace: Send + Sync {
    fn read(&self, path: &str) -> io::Result<String>;
    fn write(&self, path: &str, content: &str) -> io::Result<()>;
    /// A line of `path:number:text` for each match. In `pattern`, `*` stands for anything.
    fn search(&self, query: &str, pattern: &str) -> io::Result<String>;
}

pub struct Folder(Dir);

impl Folder {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(folder, cap_std::ambient_authority()).map(Self)
    }
}

impl Workspace for Folder {
    fn read(&self, path: &str) -> io::Result<String> {
        let file = self.0.metadata(path)?;
        if !file.is_file() || file.len() > FILE_BYTES {
            return Err(io::Error::other(format!("{path} is not a file of at most {FILE_BYTES} bytes")));
        }
        io::read_to_string(self.0.open(path)?.take(FILE_BYTES))
    }

    fn write(&self, path: &str, content: &str) -> io::Result<()> {
        Path::new(path)
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty())
            .map_or(Ok(()), |parent| self.0.create_dir_all(parent))?;
        self.0.write(path, content)
    }

    fn search(&self, query: &str, pattern: &str) -> io::Result<String> {
        let (mut folders, mut found) = (vec![PathBuf::new()], Vec::new());
        while let Some(folder) = folders.pop().filter(|_| found.len() < MATCHES) {
            for entry in self.0.read_dir(Path::new(".").join(&folder))? {
                let (entry, mut path) = (entry?, folder.clone());
                path.push(entry.file_name());
                let name = path.to_string_lossy();
                if entry.file_type()?.is_dir() && entry.file_name() != ".git" {
                    folders.push(path);
                } else if let Some(text) = fits(pattern, &name).then(|| self.read(&name).ok()).flatten() {
                    let lines = (1..).zip(text.lines()).filter(|(_, line)| line.contains(query));
                    found.extend(lines.map(|(number, line)| format!("{name}:{number}:{line:.200}\n")));
                }
            }
        }
        found.sort();
        Ok(found.into_iter().take(MATCHES).collect())
    }
}

fn fits(pattern: &str, path: &str) -> bool {
    let mut pieces = pattern.split('*');
    let (rest, last) = (path.strip_prefix(pieces.next().unwrap_or_default()), pieces.next_back());
    let rest = rest.and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}
