//! Many children, many timers, and a long queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use waypost::{Queue, Registry, Run, RunFilter, Status, Timestamp, Workflow};

use super::{CHAIN, Load, add, expect, percentiles, round};
use crate::cli::failure::Failure;

const PARENT: Workflow<u64, u64> = Workflow::new("bench.parent");
const SLEEPER: Workflow<i64, u64> = Workflow::new("bench.sleeper");
const FAN_OUT: usize = 1000;
const QUEUE: &str = "bench";
const SAMPLES: u64 = 30;

async fn parent(run: &Run, children: u64) -> waypost::Result<u64> {
    let results = stream::iter(0..children).map(|_| run.child(CHAIN, &1)).buffer_unordered(FAN_OUT);
    Ok(results.try_fold(0, |sum, one| std::future::ready(Ok(sum + one))).await?)
}

async fn sleeper(run: &Run, until: i64) -> waypost::Result<u64> {
    run.sleep(Timestamp(until).since(Timestamp(run.now().await.timestamp_millis()))).await;
    Ok(run.step("add", &0, add).await?)
}

pub fn register(registry: Registry) -> Registry {
    registry.workflow(PARENT, parent).workflow(SLEEPER, sleeper)
}

impl Load {
    pub(super) async fn children(&self) -> Result<Value, Failure> {
        let (runs, began) = (self.bench.runs, Instant::now());
        expect(self.client.start(PARENT, &runs).await?.result().await?, runs)?;
        Ok(json!({"children": runs, "secs": round(began.elapsed().as_secs_f64())}))
    }

    pub(super) async fn timers(self: &Arc<Self>) -> Result<Value, Failure> {
        let due = Timestamp::wall_clock() + Duration::from_millis(1000 + self.bench.runs / 4);
        let runs = self
            .crowd(move |load| async move { Ok(load.client.start(SLEEPER, &due.0).await.map(drop)?) })
            .await?;
        self.until_parked("bench.sleeper").await?;
        if Timestamp::wall_clock() >= due {
            return Err(Failure::Unexpected("the runs were not all asleep in time".into()));
        }
        tokio::time::sleep(due.since(Timestamp::wall_clock())).await;
        let sleeping = RunFilter { status: Some(Status::Waiting), ..RunFilter::default() };
        while self
            .client
            .runs_page(sleeping.clone(), None, 1)
            .await?
            .items
            .iter()
            .any(|run| *run.workflow == *"bench.sleeper")
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.until_parked("bench.sleeper").await?;
        Ok(json!({"runs": runs, "secs": round(Timestamp::wall_clock().since(due).as_secs_f64())}))
    }

    pub(super) async fn fairness(self: &Arc<Self>) -> Result<Value, Failure> {
        let quiet = async || {
            let mut samples = Vec::new();
            for _ in 0..SAMPLES {
                let asked = Instant::now();
                expect(
                    self.client.start(CHAIN, &1).queue(QUEUE).queue_key("quiet").await?.result().await?,
                    1,
                )?;
                samples.push(asked.elapsed());
            }
            Ok::<_, Failure>(percentiles(SAMPLES, samples))
        };
        let open = Queue::new(QUEUE).concurrency(u32::try_from(self.bench.concurrency).unwrap_or(u32::MAX));
        self.client.set_queue(open.clone()).await?;
        let alone = quiet().await?;
        // The queue is all but shut while it fills.
        self.client.set_queue(Queue::new(QUEUE).rate(1, Duration::from_secs(3600))).await?;
        let steps = self.bench.steps;
        let busy = move |load: Arc<Self>| async move {
            Ok(load.client.start(CHAIN, &steps).queue(QUEUE).queue_key("busy").await.map(drop)?)
        };
        let runs = self.crowd(busy).await?;
        self.client.set_queue(open).await?;
        let (began, behind) = (Instant::now(), quiet().await?);
        self.until_parked("bench.chain").await?;
        Ok(
            json!({"runs": runs, "alone": alone, "behind": behind, "runs_per_s": round(runs as f64 / began.elapsed().as_secs_f64())}),
        )
    }
}
