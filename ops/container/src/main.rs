//! Runs its arguments as a command, with `DATABASE_URL` naming a throwaway Postgres container.

use std::error::Error;
use std::process::{Command, ExitCode};

use testcontainers::core::{IntoContainerPort, WaitFor};
use testcontainers::runners::SyncRunner;
use testcontainers::{GenericImage, ImageExt};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let program = arguments.next().ok_or("usage: waypost-container COMMAND…")?;
    let password = format!("{:x}", std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()));
    // The image first runs a private server to set itself up. That one logs to stdout, and the real one to stderr.
    let postgres = GenericImage::new("postgres", "17")
        .with_exposed_port(5432.tcp())
        .with_wait_for(WaitFor::message_on_stderr("database system is ready to accept connections"))
        .with_env_var("POSTGRES_PASSWORD", &password)
        .with_cmd(["postgres", "-c", "max_connections=500"])
        .start()?;
    let (host, port) = (postgres.get_host()?, postgres.get_host_port_ipv4(5432)?);
    let url = format!("postgres://postgres:{password}@{host}:{port}/postgres");
    let status = Command::new(program).args(arguments).env("DATABASE_URL", url).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
