use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::process::{Child, Command};

use super::{Db, until};

/// A process that is killed when the test ends.
pub struct Process(pub Child);

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// The file in which the demo's bank notes every call.
pub struct Ledger(pub PathBuf);

impl Db {
    pub fn command(&self, args: &[&str]) -> Command {
        self.program(env!("CARGO_BIN_EXE_waypost").into(), args)
    }

    /// One of the examples, which `cargo test` builds beside the tests.
    pub fn example(&self, name: &str, args: &[&str]) -> Command {
        let path = std::path::Path::new(env!("CARGO_BIN_EXE_waypost")).with_file_name("examples").join(name);
        assert!(path.exists(), "run `cargo build --examples` first");
        self.program(path, args)
    }

    fn program(&self, path: PathBuf, args: &[&str]) -> Command {
        let mut command = Command::new(path);
        command.env_remove("WAYPOST_TOKEN");
        command
            .args(args)
            .env("WAYPOST_DB", &self.url)
            .current_dir(self.path(""))
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    pub async fn cli(&self, args: &[&str]) -> Output {
        Output::of(&mut self.command(args)).await
    }

    pub fn ledger(&self) -> Ledger {
        Ledger(self.path("ledger"))
    }

    pub fn demo_worker(&self, lease: &str, flags: &[&str]) -> Process {
        let mut command = self.command(&["demo", "worker", "--ledger", "ledger", "--lease", lease]);
        Process(command.args(flags).env("RUST_LOG", "error").spawn().unwrap())
    }

    pub async fn until_workers(&self, count: usize) {
        let store = self.store().await;
        until(async || store.workers().await.unwrap().len() == count).await;
    }
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.0.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
    }

    pub async fn kill(mut self) {
        self.0.kill().await.unwrap();
    }
}

impl Output {
    pub async fn of(command: &mut Command) -> Self {
        let output = command.output().await.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn refuses(self, code: i32, cause: &str) -> Self {
        super::assert_contains(&self.stderr, cause);
        self.exits(code)
    }

    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{}{}", self.stdout, self.stderr))
    }
}

impl Ledger {
    /// The run and the idempotency key of each call of `step`.
    pub fn calls(&self, step: &str) -> Vec<(String, String)> {
        let text = std::fs::read_to_string(&self.0).unwrap_or_default();
        let calls = text.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [run, called, key, _amount] if called == step => Some((run.into(), key.into())),
            _ => None,
        });
        calls.collect()
    }

    pub async fn called(&self, step: &str, times: usize) {
        until(async || self.calls(step).len() >= times).await;
    }
}
