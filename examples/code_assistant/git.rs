//! Git. `status` and `diff` run unapproved, so nothing in a path or in the repository's own
//! configuration may make them run a command.

use std::path::{Component, Path, PathBuf};
use std::process::Stdio;

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use waypost::{Error, Result};

use super::shell::clean;

#[async_trait]
pub trait Git: Send + Sync {
    async fn status(&self) -> Result<String>;
    async fn diff(&self, path: Option<&str>) -> Result<String>;
    async fn apply(&self, patch: &str, flags: &[&str]) -> Result<String>;
}

pub struct Repository(pub PathBuf);

impl Repository {
    fn command(&self) -> Command {
        let mut git = clean("git", &self.0);
        // With no protocol allowed, a missing object cannot start a fetch.
        git.envs([
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_ALLOW_PROTOCOL", ""),
            ("GIT_NO_LAZY_FETCH", "1"),
        ]);
        git.args([
            "--git-dir=.git",
            "--work-tree=.",
            "--no-pager",
            "--no-optional-locks",
            "--literal-pathspecs",
        ]);
        git
    }

    async fn run(&self, arguments: &[&str], input: &str) -> Result<String> {
        // Filters have names of the repository's choosing, so each has to be found and turned off.
        let listed = self
            .command()
            .args(["config", "--null", "--name-only", "--get-regexp", r"^filter\."])
            .output()
            .await?;
        let filters = String::from_utf8(listed.stdout).map_err(Error::fatal)?;
        let settings = Vec::from_iter(
            filters
                .split_terminator('\0')
                .chain(["core.fsmonitor"])
                .map(|key| (key, ""))
                .chain([("core.hooksPath", "/dev/null")]),
        );
        let mut git = self.command();
        for (at, (key, value)) in settings.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{at}"), key).env(format!("GIT_CONFIG_VALUE_{at}"), value);
        }
        let mut git = git
            .env("GIT_CONFIG_COUNT", settings.len().to_string())
            .args(arguments)
            .stdin(Stdio::piped())
            .spawn()
            .map_err(Error::fatal)?;
        if let Some(mut stdin) = git.stdin.take() {
            // If git has stopped reading, its own message says why.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        let output = git.wait_with_output().await?;
        if output.status.success() {
            Ok(String::from_utf8_lossy(&output.stdout).into())
        } else {
            Err(Error::fatal(String::from_utf8_lossy(&output.stderr)))
        }
    }
}

#[async_trait]
impl Git for Repository {
    async fn status(&self) -> Result<String> {
        self.run(&["status", "--short", "--ignore-submodules=all"], "").await
    }

    async fn diff(&self, path: Option<&str>) -> Result<String> {
        if path.is_some_and(|path| {
            !Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        }) {
            return Err(Error::fatal("the path must stay inside the workspace"));
        }
        self.run(
            &[
                "diff",
                "--no-ext-diff",
                "--no-textconv",
                "--no-color",
                "--ignore-submodules=all",
                "--",
                path.unwrap_or("."),
            ],
            "",
        )
        .await
    }

    async fn apply(&self, patch: &str, flags: &[&str]) -> Result<String> {
        self.run(&[&["apply"], flags, &["-"]].concat(), patch).await
    }
}
