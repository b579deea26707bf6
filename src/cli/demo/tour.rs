//! The tour. Its workers are real processes, and each thing that it says has just been checked.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::process::{Child, Command};
use waypost::{Client, Decision, Reason, Ruling, RunInfo, Schema, Status, Timestamp};

use super::payout::{Order, receipt};
use crate::cli::context::Context;
use crate::cli::describe;
use crate::cli::failure::{Exit, Failure};
use crate::cli::text::{GOOD, STRONG, count};

const WORKFLOW: &str = "demo.payout";
const PATIENCE: Duration = Duration::from_secs(60);

struct Tour<'a> {
    context: &'a Context,
    client: Client,
    id: String,
    folder: PathBuf,
}

pub async fn run(context: &mut Context) -> Result<Exit, Failure> {
    let temporary = context.use_scratch_db_unless_flagged()?;
    let (folder, client) = (context.scratch()?, context.client(Schema::Create).await?.acting_as("demo"));
    let tour = Tour { context, client, id: format!("demo-{}", Timestamp::wall_clock().0), folder };
    let info = tour.give().await?;
    if context.global.json {
        context.print_json(&info)?;
    } else if !temporary {
        context.say(format_args!(
            "\nThe run is kept in your database:\n{}",
            context.suggest(&["log", &tour.id])
        ))?;
    }
    Ok(Exit::Done)
}

impl Tour<'_> {
    async fn give(&self) -> Result<RunInfo, Failure> {
        self.heading("1. A payout of 2,500 waits for approval")?;
        let mut first = self.hire(&["--pause", "transfer=1h"])?;
        self.client
            .start(WORKFLOW, &Order { payee: "Example Ltd".into(), amount: 2500 })
            .id(&self.id)
            .await?;
        self.reach(&mut first, Status::Interrupted, Some(Reason::ApprovalRequired)).await?;
        let request = Box::pin(self.client.approvals(Some(&self.id))).try_next().await?;
        let request = request.ok_or_else(|| Failure::Unexpected("the run made no request".into()))?;
        self.context
            .say(format_args!("{} is held back, with the input {}.", request.action, request.input))?;
        if !self.ask("Approve it?").await? {
            self.client.decide(request.id, Decision::Reject).await?;
            let info = self.reach(&mut first, Status::Failed, None).await?;
            self.context.say(format_args!(
                "The run failed, and the bank got {}.",
                count(self.transfers()?.len() as u64, "transfer")
            ))?;
            return Ok(info);
        }
        self.client.decide(request.id, Decision::Approve).comment("Approved in the demo").await?;

        self.heading("2. The worker is killed in mid-transfer")?;
        let paid = async {
            loop {
                match self.transfers()?.pop() {
                    Some(key) => return Ok(key),
                    None => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        };
        let (key, process) = (self.beside(&mut first, paid).await?, first.id().unwrap_or_default());
        first.kill().await.map_err(Failure::io("kill the worker"))?;
        self.context.say(format_args!(
            "The bank has paid. Process {process} got SIGKILL before it could log that."
        ))?;

        self.heading("3. Another worker takes over, and does not pay twice")?;
        let mut second = self.hire(&[])?;
        let info = self.reach(&mut second, Status::Interrupted, Some(Reason::RecoveryRequiresHitl)).await?;
        self.context.say(describe::plan(&self.client.plan(&self.id).await?))?;

        self.heading("4. A ruling finishes the run")?;
        if !self
            .ask(&format!("The bank's statement shows {}. Rule the transfer done?", receipt(&key)))
            .await?
        {
            self.context.say("Then the run waits, for as long as it takes.")?;
            return Ok(info);
        }
        self.client
            .resolve(&self.id, Ruling::Done)
            .result(&receipt(&key))
            .comment("Seen on the statement")
            .await?;
        let info = self.reach(&mut second, Status::Completed, None).await?;
        info.output
            .iter()
            .try_for_each(|output| self.context.say(format_args!("The run completed with {output}.")))?;

        self.heading("5. The log verifies")?;
        let (verified, transfers) = (self.client.verify(Some(&self.id)).await?, self.transfers()?.len());
        if !verified.ok || transfers != 1 {
            return Err(Failure::Unexpected(format!(
                "the bank got {transfers} transfers, and verifying found {:?}",
                verified.problems
            )));
        }
        let events = count(verified.events, "event");
        self.context.say(format_args!(
            "{GOOD}The chain of {events} holds, and the bank paid exactly once.{GOOD:#}"
        ))?;
        Ok(info)
    }

    fn heading(&self, text: &str) -> Result<(), Failure> {
        self.context.say(format_args!("\n{STRONG}{text}{STRONG:#}"))
    }

    async fn ask(&self, question: &str) -> Result<bool, Failure> {
        match self.context.confirm(question, true).await? {
            Some(answer) => Ok(answer),
            None => self.context.say(format_args!("{question} Yes.")).map(|()| true),
        }
    }

    /// Starts a worker process. The database goes by the environment, to keep its password out of `ps`.
    fn hire(&self, flags: &[&str]) -> Result<Child, Failure> {
        let spawn = || {
            Command::new(std::env::current_exe()?)
                .args([
                    "demo",
                    "worker",
                    "--workflow",
                    WORKFLOW,
                    "--lease",
                    "1s",
                    "--drain-timeout",
                    "0s",
                    "--ledger",
                ])
                .arg(self.folder.join("ledger"))
                .args(flags)
                .env("WAYPOST_DB", self.context.db())
                .env("RUST_LOG", "error")
                .stdin(Stdio::null())
                .kill_on_drop(true)
                .spawn()
        };
        spawn().map_err(Failure::io("start a worker"))
    }

    async fn reach(
        &self,
        worker: &mut Child,
        status: Status,
        reason: Option<Reason>,
    ) -> Result<RunInfo, Failure> {
        let info = self.beside(worker, async { Ok(self.client.wait(&self.id).await?) }).await?;
        if (info.run.status, info.run.reason) == (status, reason) {
            return Ok(info);
        }
        Err(Failure::Unexpected(format!(
            "the run is {}, which the tour did not expect",
            describe::status(&info.run)
        )))
    }

    /// Waits for something that needs `worker` alive.
    async fn beside<T>(
        &self,
        worker: &mut Child,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            done = work => done,
            _ = worker.wait() => Err(Failure::Unexpected("the demo's worker stopped early".into())),
            () = tokio::time::sleep(PATIENCE) => Err(Failure::Unexpected("the demo's worker made no progress".into())),
        }
    }

    /// The idempotency key of each transfer that the bank got for this run.
    fn transfers(&self) -> Result<Vec<String>, Failure> {
        let ledger =
            std::fs::read_to_string(self.folder.join("ledger")).map_err(Failure::io("read the ledger"))?;
        let start = format!("{} transfer ", self.id);
        Ok(ledger
            .lines()
            .filter_map(|line| Some(line.strip_prefix(&start)?.split_once(' ')?.0.to_owned()))
            .collect())
    }
}
