//! Queues and schedules, and the flags that give a run its terms.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use humantime::parse_duration;
use serde_json::json;

use super::context::Context;
use super::failure::{Exit, Failure};
use super::input;
use super::text::{PLAIN, Table, escape, relative};
use crate::log::{QueueLimits, Rate, Terms};
use crate::{Missed, Overlap, Queue, Schedule, Schema, Workflows};

#[derive(Subcommand)]
pub enum Command {
    /// Declare and list queues
    #[command(subcommand)]
    Queue(QueueCommand),
    /// Start runs at the ticks of a cron expression
    #[command(subcommand)]
    Schedule(ScheduleCommand),
}

#[derive(Subcommand)]
pub enum QueueCommand {
    /// Declare a queue, or replace all its limits, which hold across all workers
    Set {
        /// Its name
        name: String,
        /// How many of its runs are held at once; parked runs do not count
        #[arg(long, value_name = "N")]
        concurrency: Option<u32>,
        /// The same, for each key
        #[arg(long, value_name = "N")]
        key_concurrency: Option<u32>,
        /// How many of its runs begin in any such period, such as 100/1m
        #[arg(long, value_name = "N/DURATION", value_parser = rate)]
        rate: Option<Rate>,
        /// The same, for each key
        #[arg(long, value_name = "N/DURATION", value_parser = rate)]
        key_rate: Option<Rate>,
    },
    /// List the queues
    List,
}

#[derive(Subcommand)]
pub enum ScheduleCommand {
    /// Declare a schedule, or replace the one that has this name
    Add(Box<NewSchedule>),
    /// List the schedules
    List,
    /// Start no runs until `resume`
    Pause { name: String },
    /// Go on from now
    Resume { name: String },
    /// Remove a schedule; its runs go on
    Remove { name: String },
}

#[derive(Args)]
pub struct NewSchedule {
    /// Its name
    name: String,
    /// The workflow's name
    workflow: String,
    /// Five fields, or six with seconds first
    #[arg(long, value_name = "EXPR")]
    cron: String,
    /// An IANA time zone
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    tz: String,
    /// The input of each run
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    input: String,
    /// What becomes of a tick while the last run is open
    #[arg(long, default_value = "skip", value_parser = PossibleValuesParser::new(["skip", "wait", "allow"]).try_map(|word| word.parse::<Overlap>()))]
    overlap: Overlap,
    /// Which of the ticks that no worker saw in time start runs
    #[arg(long, default_value = "latest", value_parser = PossibleValuesParser::new(["latest", "all", "skip"]).try_map(|word| word.parse::<Missed>()))]
    missed: Missed,
    #[command(flatten)]
    terms: TermFlags,
}

#[derive(Args)]
#[command(next_help_heading = "The run's terms")]
pub struct TermFlags {
    /// The queue that it waits in
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Whose run it is there; keys take turns
    #[arg(long, value_name = "KEY")]
    queue_key: Option<String>,
    /// From 0 to 9; higher goes first
    #[arg(long, value_name = "N", default_value_t = 0)]
    priority: u32,
    /// Put off its beginning
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// Cancel it if it has not ended this long after it was due to begin
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    deadline: Option<Duration>,
    /// A label to find it by; repeat it for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
}

impl From<TermFlags> for Terms {
    fn from(TermFlags { queue, queue_key, priority, delay, deadline, label }: TermFlags) -> Self {
        Self {
            queue: queue.map(Into::into),
            queue_key: queue_key.map(Into::into),
            priority,
            delay_ms: delay.map_or(0, millis),
            deadline_ms: deadline.map(millis),
            labels: label.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        }
    }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected a name, = and a value")
}

fn rate(text: &str) -> Result<Rate, &'static str> {
    let read = |(runs, period): (&str, &str)| {
        let period = parse_duration(period).or_else(|_| parse_duration(&format!("1{period}"))).ok()?;
        Some(Rate { runs: runs.trim().parse().ok()?, per_ms: millis(period) })
    };
    text.split_once('/').and_then(read).ok_or("expected a number, / and a duration, such as 100/1m")
}

pub async fn run(context: &mut Context, command: Command, known: &Workflows) -> Result<Exit, Failure> {
    match command {
        Command::Queue(command) => queue(context, command).await,
        Command::Schedule(command) => schedule(context, command, known).await,
    }
    .map(|()| Exit::Done)
}

async fn queue(context: &mut Context, command: QueueCommand) -> Result<(), Failure> {
    let QueueCommand::Set { name, concurrency, key_concurrency, rate, key_rate } = command else {
        let queues = context.client(Schema::Expect).await?.queues().await?;
        return context.list(
            &queues,
            "No queue is declared.",
            Table::headed(&["QUEUE", "RUNNING", "QUEUED", "LIMITS"]),
            |table, queue| {
                let texts = [
                    queue.name.to_string(),
                    queue.running.to_string(),
                    queue.queued.to_string(),
                    queue.limits.to_string(),
                ];
                table.row(texts.each_ref().map(|text| (PLAIN, &**text)));
            },
        );
    };
    let limits = QueueLimits { concurrency, key_concurrency, rate, key_rate };
    let changed =
        context.client(Schema::Create).await?.set_queue(Queue::new(&name).limits(limits.clone())).await?;
    context.print(&json!({"name": name, "limits": limits, "changed": changed}), |_| {
        escape(&format!("The limits of the queue {name}: {limits}."))
    })
}

async fn schedule(context: &mut Context, command: ScheduleCommand, known: &Workflows) -> Result<(), Failure> {
    let client = context
        .client(if matches!(command, ScheduleCommand::Add(_)) { Schema::Create } else { Schema::Expect })
        .await?;
    let (name, changed, done) = match command {
        ScheduleCommand::Add(new) => {
            let NewSchedule { name, workflow, cron, tz, input, overlap, missed, terms } = *new;
            let input = input::json("--input", &input, context.global.max_payload)?;
            known.check_input(&workflow, &input)?;
            let schedule =
                Schedule::new(&name, &cron, &*workflow, &input).zone(&tz).overlap(overlap).missed(missed);
            let changed = client.set_schedule(schedule.terms(terms.into())).await?;
            if !client.has_worker(&workflow).await? {
                context.warn(escape(&format!(
                    "No live worker has the workflow {workflow}, so nothing ticks until one does."
                )));
            }
            (name, changed, "is set")
        }
        ScheduleCommand::Pause { name } => (name.clone(), client.pause_schedule(&name).await?, "is paused"),
        ScheduleCommand::Resume { name } => (name.clone(), client.resume_schedule(&name).await?, "goes on"),
        ScheduleCommand::Remove { name } => {
            client.remove_schedule(&name).await.map(|()| (name, true, "is removed"))?
        }
        ScheduleCommand::List => {
            let table = Table::headed(&["SCHEDULE", "WORKFLOW", "CRON", "ZONE", "NEXT"]);
            return context.list(
                &client.schedules().await?,
                "No schedule is declared.",
                table,
                |table, schedule| {
                    let (times, next) =
                        (&schedule.timetable, schedule.next.map_or("paused".into(), relative));
                    table.row(
                        [&*schedule.name, &times.workflow, &times.cron, &times.zone, &next]
                            .map(|text| (PLAIN, text)),
                    );
                },
            );
        }
    };
    let next = client
        .schedules()
        .await?
        .into_iter()
        .find(|schedule| *schedule.name == name)
        .and_then(|schedule| schedule.next);
    let when = match next {
        Some(next) => format!(" Its next tick is at {next} ({}).", relative(next)),
        None if done == "is set" => " It is paused, or has no tick to come.".into(),
        None => String::new(),
    };
    context.print(&json!({"name": name, "changed": changed, "next": next}), |_| {
        escape(&format!("The schedule {name} {done}.{when}"))
    })
}
