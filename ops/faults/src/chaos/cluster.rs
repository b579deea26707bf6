//! A Postgres server of our own, on loopback, to crash, copy and promote.

use std::io::{Error, Result};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// A server in a temporary folder. It is stopped and removed when it is dropped.
pub struct Cluster {
    folder: TempDir,
    /// Where it listens.
    pub port: u16,
}

/// From `PGBIN`, the path, or where Debian keeps the latest.
fn program(name: &str) -> PathBuf {
    let on_path =
        std::env::var_os("PATH").map(|path| Vec::from_iter(std::env::split_paths(&path))).unwrap_or_default();
    let debian = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .map(|version| version.path().join("bin"))
        .max();
    let mut folders = std::env::var_os("PGBIN").map(PathBuf::from).into_iter().chain(on_path).chain(debian);
    folders
        .find_map(|folder| folder.join("initdb").canonicalize().ok())
        .unwrap_or_default()
        .with_file_name(name)
}

fn blocking(mut command: Command) -> Result<String> {
    let output = command
        .output()
        .map_err(|error| Error::other(format!("{command:?} needs Postgres's programs, or PGBIN: {error}")))?;
    let [out, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    if output.status.success() { Ok(out) } else { Err(Error::other(format!("{command:?}: {out} {error}"))) }
}

impl Cluster {
    /// An empty one under `parent`, running.
    pub async fn create(parent: &Path) -> Result<Self> {
        let mut cluster = Self::empty(parent)?;
        cluster
            .run("initdb", &["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"])
            .await?;
        let socket = "unix_socket_directories = ''\nlisten_addresses = '127.0.0.1'";
        cluster.configure(&format!(
            "{socket}\nmax_connections = 200\nwal_keep_size = 256MB\nwal_retrieve_retry_interval = 100ms"
        ))?;
        cluster.launch().await.map(|()| cluster)
    }

    /// A running replica of this one, with more settings.
    pub async fn replica(&self, settings: &str) -> Result<Self> {
        let mut copy = self.backup(&["-R"], settings).await?;
        copy.launch().await.map(|()| copy)
    }

    /// A copy of its files as they are now, which has yet to be [launched](Self::launch).
    pub async fn backup(&self, flags: &[&str], settings: &str) -> Result<Self> {
        let (copy, url) = (Self::empty(self.folder.path().parent().unwrap_or(Path::new("/")))?, self.url());
        copy.run(
            "pg_basebackup",
            &[&["-d", &url, "-c", "fast", "--no-sync", "--no-manifest"], flags].concat(),
        )
        .await?;
        copy.configure(settings).map(|()| copy)
    }

    fn empty(parent: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("waypost-cluster-").tempdir_in(parent)?;
        // Under root, the server is another user's.
        std::fs::set_permissions(
            &folder,
            std::fs::Permissions::from_mode(if is_root() { 0o1777 } else { 0o700 }),
        )?;
        Ok(Self { folder, port: 0 })
    }

    /// Its data directory.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Its address, for the superuser.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    fn configure(&self, settings: &str) -> Result<()> {
        let file = self.data().join("postgresql.auto.conf");
        std::fs::write(&file, format!("{}\n{settings}\n", std::fs::read_to_string(&file)?))
    }

    fn command(&self, name: &str, args: &[&str]) -> Command {
        let mut command = Command::new(if is_root() { "runuser".into() } else { program(name) });
        if is_root() {
            command.args(["-u", "nobody", "--"]).arg(program(name));
        }
        command.args(args).current_dir(self.folder.path()).env("PGDATA", self.data());
        command.args((name == "pg_basebackup").then_some("--pgdata=data"));
        command
    }

    /// Runs one of Postgres's programs on it, and gives what that prints.
    pub async fn run(&self, name: &str, args: &[&str]) -> Result<String> {
        let command = self.command(name, args);
        tokio::task::spawn_blocking(|| blocking(command)).await?
    }

    /// Runs SQL, and gives its rows as text.
    pub async fn sql(&self, sql: &str) -> Result<String> {
        self.run("psql", &["-XAtq", "-v", "ON_ERROR_STOP=1", "-d", &self.url(), "-c", sql]).await
    }

    /// Starts it on a free port.
    pub async fn launch(&mut self) -> Result<()> {
        // Below the range from which the system gives ports to outgoing connections.
        let ports = std::iter::repeat_with(|| rand::random_range(20_000..30_000));
        self.port = ports
            .take(100)
            .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
            .unwrap_or(0);
        self.start().await
    }

    /// Starts it again, and waits until it has recovered.
    pub async fn start(&self) -> Result<()> {
        let started = self
            .run("pg_ctl", &["-w", "-t", "300", "-l", "log", "-o", &format!("-p {}", self.port), "start"])
            .await;
        let log = || std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        started.map(drop).map_err(|error| {
            Error::other(format!("{error}\n{}", log().lines().rev().take(5).collect::<String>()))
        })
    }

    /// Stops it with no checkpoint and no goodbye.
    pub async fn crash(&self) -> Result<()> {
        self.run("pg_ctl", &["-w", "-m", "immediate", "stop"]).await.map(drop)
    }

    /// Makes a replica the primary.
    pub async fn promote(&self) -> Result<()> {
        self.run("pg_ctl", &["-w", "-t", "300", "promote"]).await.map(drop)
    }

    /// A replica that each commit waits for, once it has caught up.
    pub async fn synchronous_replica(&self) -> Result<Self> {
        let replica = self.replica("synchronous_standby_names = ''").await?;
        self.sql("alter system set synchronous_standby_names = '*'").await?;
        self.sql("select pg_reload_conf()").await?;
        while self.sql("select sync_state || state from pg_stat_replication").await? != "syncstreaming" {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        // A commit that has waited for it has all earlier ones behind it.
        self.sql("create table caught_up (); drop table caught_up").await.map(|_| replica)
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = blocking(self.command("pg_ctl", &["-w", "-m", "immediate", "stop"]));
    }
}
