//! Commands. They get a clean environment, with no database URL or key. They are not sandboxed,
//! which is why each needs approval.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::sync::watch;
use waypost::{Error, Result};

const OUTPUT_BYTES: u64 = 256 << 10;
const LAST_WORDS: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(600);

#[derive(serde::Serialize)]
pub struct Ran {
    /// Unset if the command was stopped.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

#[async_trait]
pub trait Shell: Send + Sync {
    /// Runs a command until it ends, or `stop` does.
    async fn run(&self, command: &str, stop: BoxFuture<'static, ()>) -> Result<Ran>;
}

pub struct Sh(pub PathBuf);

pub fn clean(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(folder)
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("LANG", "C.UTF-8");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

#[async_trait]
impl Shell for Sh {
    async fn run(&self, command: &str, stop: BoxFuture<'static, ()>) -> Result<Ran> {
        let mut child = clean("sh", &self.0)
            .args(["-c", "--", command])
            .process_group(0)
            .spawn()
            .map_err(Error::fatal)?;
        let (group, stdout, stderr) = (
            child.id().and_then(|id| Pid::from_raw(id.cast_signed())),
            child.stdout.take(),
            child.stderr.take(),
        );
        let (ended, has_ended) = watch::channel(());
        let supervise = async {
            tokio::select! {
                _ = child.wait() => {}
                _ = tokio::time::timeout(LONGEST, stop) => {}
            }
            // Whatever it started goes with it, or that would hold the pipes open.
            group.map(|group| kill_process_group(group, Signal::KILL));
            drop(ended);
            child.wait().await
        };
        let (status, stdout, stderr) =
            tokio::try_join!(supervise, collect(stdout, has_ended.clone()), collect(stderr, has_ended))?;
        Ok(Ran { code: status.code(), stdout, stderr })
    }
}

async fn collect(
    pipe: Option<impl AsyncRead + Unpin>,
    mut has_ended: watch::Receiver<()>,
) -> std::io::Result<String> {
    let (Some(mut pipe), mut kept) = (pipe, Vec::new()) else { return Ok(String::new()) };
    let read = async {
        tokio::io::copy(&mut (&mut pipe).take(OUTPUT_BYTES), &mut kept).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await
    };
    // A daemon that left the group can hold the pipe open for ever.
    let give_up = async {
        _ = has_ended.changed().await;
        tokio::time::sleep(LAST_WORDS).await;
    };
    tokio::select! {
        read = read => { read?; }
        () = give_up => {}
    }
    Ok(String::from_utf8_lossy(&kept).into())
}
