//! The workloads on DBOS for Rust, which runs in this process on the Postgres at `DATABASE_URL`.

use std::process::ExitCode;
use std::time::Duration;

use bench_load::{Options, Peer, Result, Workload};
use dbos::{
    Config, DBOS, Enqueue, QueueConflict, QueueOptions, SendOptions, StartOptions, WorkflowHandle,
    WorkflowRef,
};

const CONNECTIONS: u32 = 16;
const TOPIC: &str = "go";
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(3600);
const QUEUE: &str = "bench";
const QUEUE_POLL: Duration = Duration::from_millis(10);
/// DBOS first polls a queue once a second, and takes a tenth off at each pass until it reaches `QUEUE_POLL`.
const QUEUE_WARM_UP: Duration = Duration::from_millis(11_500);

async fn add_one(number: u64) -> dbos::Result<u64> {
    dbos::step("inc", move || async move { Ok(number + 1) }).await
}

async fn chain(steps: u64) -> dbos::Result<u64> {
    let mut number = 0;
    for _ in 0..steps {
        number = add_one(number).await?;
    }
    Ok(number)
}

async fn waiter(_input: u64) -> dbos::Result<u64> {
    loop {
        if let Some(number) = dbos::recv(Some(TOPIC), SIGNAL_TIMEOUT).await? {
            return add_one(number).await;
        }
    }
}

/// DBOS polls for a queued run's result. A slow poll adds latency, and a fast one adds load.
fn result_poll(options: Options) -> Duration {
    Duration::from_millis(match options.workload {
        // About 1,000 polls a second, however many callers there are.
        Workload::Throughput => options.concurrency,
        Workload::Long => 50,
        Workload::Latency | Workload::Approval | Workload::Park => 2,
    })
}

struct Dbos {
    engine: DBOS,
    chain: WorkflowRef<u64, u64>,
    waiter: WorkflowRef<u64, u64>,
    queued: bool,
}

impl Dbos {
    async fn launch(options: Options) -> Result<Self> {
        let engine = DBOS::new(Config {
            app_version: Some("1".into()),
            max_connections: CONNECTIONS,
            outcome_poll_interval: Some(result_poll(options)),
            ..Config::new("bench", bench_load::variable("DATABASE_URL")?)
        });
        let chain = engine.register_workflow("chain", chain)?;
        let waiter = engine.register_workflow("waiter", waiter)?;
        engine.launch().await?;
        if options.queued {
            let queue = QueueOptions { polling_interval: QUEUE_POLL, ..QueueOptions::default() };
            engine.register_queue(QUEUE, queue, QueueConflict::AlwaysUpdate).await?;
            tokio::time::sleep(QUEUE_WARM_UP).await;
        }
        Ok(Self { engine, chain, waiter, queued: options.queued })
    }

    fn start_options<'a>(&self, id: &'a str) -> StartOptions<'a> {
        let queue = self.queued.then(|| Enqueue::new(QUEUE));
        StartOptions { workflow_id: Some(id), queue, ..StartOptions::default() }
    }
}

impl Peer for Dbos {
    type Waiter = WorkflowHandle<u64>;

    fn label(&self) -> &'static str {
        if self.queued { "dbos-rs queued" } else { "dbos-rs direct" }
    }

    async fn run_chain(&self, id: &str, steps: u64) -> Result<u64> {
        let run = self.chain.start_with(steps, self.start_options(id)).await?;
        Ok(run.result().await?)
    }

    async fn start_waiter(&self, id: &str) -> Result<Self::Waiter> {
        Ok(self.waiter.start_with(0, self.start_options(id)).await?)
    }

    async fn signal(&self, waiter: Self::Waiter, number: u64) -> Result<u64> {
        let options = SendOptions { topic: Some(TOPIC), ..SendOptions::default() };
        self.engine.send_with(waiter.workflow_id(), &number, options).await?;
        Ok(waiter.result().await?)
    }
}

async fn report() -> Result<String> {
    let options = Options::from_args()?;
    bench_load::measure(Dbos::launch(options).await?, options).await
}

#[tokio::main]
async fn main() -> ExitCode {
    bench_load::finish(report().await)
}
