//! A driver's command line, which has the flags and defaults of `waypost bench`.

use std::time::Duration;

use crate::Result;

const USAGE: &str = "expected throughput, latency, approval, long or park, \
    then any of --runs N, --steps N, --concurrency N, --secs N and --queued";

/// What to measure.
#[derive(Clone, Copy)]
pub enum Workload {
    /// Many callers, each starting a run and awaiting its result.
    Throughput,
    /// One run at a time, from start to result.
    Latency,
    /// From a signal for a waiting run to its result.
    Approval,
    /// One run of many steps.
    Long,
    /// The memory that waiting runs take.
    Park,
}

impl Workload {
    const ALL: [Self; 5] = [Self::Throughput, Self::Latency, Self::Approval, Self::Long, Self::Park];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Throughput => "throughput",
            Self::Latency => "latency",
            Self::Approval => "approval",
            Self::Long => "long",
            Self::Park => "park",
        }
    }
}

/// A workload and its size.
#[derive(Clone, Copy)]
pub struct Options {
    /// What to measure.
    pub workload: Workload,
    /// How many runs.
    pub runs: u64,
    /// How many steps in each.
    pub steps: u64,
    /// How many callers at once.
    pub concurrency: u64,
    /// No run starts after this long.
    pub time_limit: Duration,
    /// Whether runs start through the peer's queue.
    pub queued: bool,
}

impl Options {
    /// Reads this process's arguments.
    pub fn from_args() -> Result<Self> {
        let mut args = std::env::args().skip(1);
        let name = args.next().ok_or(USAGE)?;
        let workload = Workload::ALL.into_iter().find(|workload| workload.name() == name).ok_or(USAGE)?;
        let time_limit = Duration::from_secs(90);
        let mut options = Self { workload, runs: 200, steps: 10, concurrency: 64, time_limit, queued: false };
        while let Some(flag) = args.next() {
            let mut number = || {
                let number = args.next().and_then(|text| text.parse::<u64>().ok());
                number.filter(|&number| number > 0).ok_or_else(|| format!("{flag} takes a number above 0"))
            };
            match flag.as_str() {
                "--runs" => options.runs = number()?,
                "--steps" => options.steps = number()?,
                "--concurrency" => options.concurrency = number()?,
                "--secs" => options.time_limit = Duration::from_secs(number()?),
                "--queued" => options.queued = true,
                _ => return Err(format!("unknown flag {flag}: {USAGE}").into()),
            }
        }
        Ok(options)
    }
}
