//! The load that every peer gets, and the figures taken from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{Options, Peer, Result, Workload};

const WARM_UP_RUNS: u64 = 3;
const SIGNAL: u64 = 41;
/// Long enough for one run to have reached its wait.
const BEFORE_SIGNAL: Duration = Duration::from_millis(50);
/// Long enough for thousands to have reached theirs.
const BEFORE_READING_MEMORY: Duration = Duration::from_secs(5);

/// Runs a workload, and returns one line of JSON with the fields that `waypost bench` prints.
pub async fn measure<P: Peer>(peer: P, options: Options) -> Result<String> {
    let id_prefix = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let load = Arc::new(Load { peer, options, id_prefix, ids_given: AtomicU64::new(0) });
    // The first runs pay for connections and prepared statements.
    for _ in 0..WARM_UP_RUNS {
        load.chain(1).await?;
    }
    let mut report = match options.workload {
        Workload::Throughput => load.throughput().await?,
        Workload::Latency => load.one_at_a_time(async |pause| load.time_chain(pause).await).await?,
        Workload::Approval => load.one_at_a_time(async |pause| load.time_signal(pause).await).await?,
        Workload::Long => load.long().await?,
        Workload::Park => load.park().await?,
    };
    report["peer"] = load.peer.label().into();
    report["workload"] = options.workload.name().into();
    Ok(report.to_string())
}

struct Load<P> {
    peer: P,
    options: Options,
    /// An id that was used before would get its stored result, and run nothing.
    id_prefix: u128,
    ids_given: AtomicU64,
}

impl<P: Peer> Load<P> {
    async fn throughput(self: &Arc<Self>) -> Result<Value> {
        let Options { steps, concurrency, .. } = self.options;
        let (runs, secs) = self.crowd(move |load| async move { load.chain(steps).await }).await?;
        Ok(json!({
            "runs": runs,
            "steps": steps,
            "concurrency": concurrency,
            "secs": round(secs),
            "runs_per_s": round(runs as f64 / secs),
            "steps_per_s": round((runs * steps) as f64 / secs),
        }))
    }

    async fn long(&self) -> Result<Value> {
        let Options { steps, time_limit, .. } = self.options;
        let began = Instant::now();
        let Ok(outcome) = timeout(time_limit, self.chain(steps)).await else {
            return Ok(json!({"steps": steps, "timed_out_after_s": time_limit.as_secs()}));
        };
        outcome?;
        Ok(json!({"steps": steps, "secs": round(began.elapsed().as_secs_f64())}))
    }

    async fn park(self: &Arc<Self>) -> Result<Value> {
        let before_mb = resident_mb()?;
        let start = |load: Arc<Self>| async move { load.peer.start_waiter(&load.next_id()).await.map(drop) };
        let (runs, secs) = self.crowd(start).await?;
        sleep(BEFORE_READING_MEMORY).await;
        Ok(json!({
            "runs": runs,
            "start_secs": round(secs),
            "rss_before_mb": round(before_mb),
            "rss_mb": round(resident_mb()?),
        }))
    }

    async fn time_chain(&self, pause: Duration) -> Result<Duration> {
        sleep(pause).await;
        let began = Instant::now();
        self.chain(self.options.steps).await?;
        Ok(began.elapsed())
    }

    async fn time_signal(&self, pause: Duration) -> Result<Duration> {
        let id = self.next_id();
        let waiter = self.peer.start_waiter(&id).await?;
        sleep(BEFORE_SIGNAL + pause).await;
        let began = Instant::now();
        check(&id, self.peer.signal(waiter, SIGNAL).await?, SIGNAL + 1)?;
        Ok(began.elapsed())
    }

    /// Takes a sample for each run, and gives their percentiles.
    async fn one_at_a_time(&self, sample: impl AsyncFn(Duration) -> Result<Duration>) -> Result<Value> {
        let (began, mut samples) = (Instant::now(), Vec::new());
        for index in (0..self.options.runs).take_while(|_| began.elapsed() < self.options.time_limit) {
            // Pauses spread over 10 ms, so that samples do not fall into step with an engine's polling.
            samples.push(sample(Duration::from_micros(index * 3_709 % 10_000)).await?);
        }
        samples.sort_unstable();
        Ok(json!({
            "runs": samples.len(),
            "p50_ms": percentile_ms(&samples, 50),
            "p99_ms": percentile_ms(&samples, 99),
        }))
    }

    /// Has every caller repeat `call` until the runs or the time are used up. Gives the number of calls, and
    /// the seconds until the last one ended.
    async fn crowd<Call, Done>(self: &Arc<Self>, call: Call) -> Result<(u64, f64)>
    where
        Call: Fn(Arc<Self>) -> Done + Copy + Send + 'static,
        Done: Future<Output = Result<()>> + Send,
    {
        let Options { runs, concurrency, time_limit, .. } = self.options;
        let (began, claimed) = (Instant::now(), Arc::new(AtomicU64::new(0)));
        let mut callers = JoinSet::<Result<u64>>::new();
        for _ in 0..concurrency {
            let (load, claimed) = (Arc::clone(self), Arc::clone(&claimed));
            callers.spawn(async move {
                let mut calls = 0;
                while began.elapsed() < time_limit && claimed.fetch_add(1, Ordering::Relaxed) < runs {
                    call(Arc::clone(&load)).await?;
                    calls += 1;
                }
                Ok(calls)
            });
        }
        let mut calls = 0;
        while let Some(caller) = callers.join_next().await {
            calls += caller??;
        }
        Ok((calls, began.elapsed().as_secs_f64()))
    }

    async fn chain(&self, steps: u64) -> Result<()> {
        let id = self.next_id();
        check(&id, self.peer.run_chain(&id, steps).await?, steps)
    }

    /// Ids ascend, which is the kindest order for an index.
    fn next_id(&self) -> String {
        format!("{}-{:07}", self.id_prefix, self.ids_given.fetch_add(1, Ordering::Relaxed))
    }
}

fn check(id: &str, result: u64, expected: u64) -> Result<()> {
    if result != expected {
        return Err(format!("run {id} returned {result}, not {expected}").into());
    }
    Ok(())
}

/// By nearest rank, so that the figure is one that was observed.
fn percentile_ms(sorted: &[Duration], percent: usize) -> Option<f64> {
    let index = (sorted.len() * percent).div_ceil(100).checked_sub(1)?;
    sorted.get(index).map(|sample| round(sample.as_secs_f64() * 1e3))
}

fn resident_mb() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kb = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(kb.ok_or("/proc/self/status has no VmRSS")?.trim().parse::<f64>()? / 1024.0)
}

fn round(figure: f64) -> f64 {
    (figure * 100.0).round() / 100.0
}
