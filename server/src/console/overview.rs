//! The whole at a glance: open runs, workers, backlog, and how the latest runs went.

use std::collections::BTreeMap;
use std::time::Duration;

use maud::{Html, html};
use waypost_engine::{Census, Reason, RunFilter, RunSummary, Status, Timestamp};

use super::layout::{Page, Section};
use super::visit::{Outcome, Visit, path_segment};
use super::widgets::{self, number, span, text, time};
use crate::access::Right;
use crate::problem::Result;

/// The page costs the same however many runs there are.
const MOST_COUNTED: u64 = 10_000;
const LATEST: usize = 2000;
const COLUMNS: usize = 40;
const ROWS: usize = 50;
/// From the bottom of a column to its top.
const TONES: [(&str, &str); 5] = [
    ("good", "completed"),
    ("busy", "under way"),
    ("warn", "awaits a person"),
    ("bad", "failed or blocked"),
    ("plain", "cancelled"),
];

pub(super) async fn overview(visit: Visit) -> Result<Page> {
    visit.caller.require(Right::Read)?;
    let client = &visit.caller.client;
    let latest = client.runs_page(RunFilter::default(), None, LATEST);
    let (census, latest, workers, halts, queues, schedules) = tokio::try_join!(
        client.census(MOST_COUNTED),
        latest,
        client.workers(),
        client.halts(),
        client.queues(),
        client.schedules()
    )?;
    let body = html! {
        div #overview data-live {
            @for halt in &halts {
                form.note.warn.heading method="post" action=(visit.url("/overview")) { span {
                    (text(&halt.by)) " halted " (text(halt.action.as_deref().unwrap_or("every action with effects")))
                    " in " (text(halt.workflow.as_deref().unwrap_or("every workflow"))) " " (time(halt.since)) "."
                    @if let Some(sign) = &halt.rewound { " The database went back in time: " (text(sign)) ". Run " code { "waypost restored" } "." }
                } @if visit.caller.can(Right::Operate) && halt.rewound.is_none() { button name="halt" value=(halt.id) { "Lift it" } } }
            }
            (tiles(&visit, &census))
            @if !latest.items.is_empty() {
                section.card { h2 { "The latest " (number(latest.items.len() as u64)) " runs, by when they started" } (chart(&latest.items, census.now)) }
                (by_workflow(&visit, &latest.items))
            }
            (super::queueing::queues(&visit, &queues))
            (super::queueing::schedules(&visit, &schedules))
            div.pair {
                section.card {
                    h2 { "Workers" }
                    @if workers.is_empty() { p.meta { "None has a live lease, so no run can move." } } @else {
                        table {
                            thead { tr { th { "Worker" } th { "Build" } th { "Workflows" } } }
                            @for worker in workers.iter().take(ROWS) {
                                tr { td { code { (worker.id.to_string()[..8]) } } td { code { (text(&worker.build)) } } td.wide { (text(&widgets::start_of(&worker.workflows.join(", "), 200))) } }
                            }
                        }
                    }
                }
                section.card {
                    h2 { "Backlog" }
                    @if census.backlog.is_empty() { p.meta { "No run is waiting for a worker." } } @else {
                        table {
                            thead { tr { th { "Workflow" } th { "Due" } th { "Longest wait" } } }
                            @for due in census.backlog.iter().take(ROWS) {
                                tr { td.wide { (text(&due.workflow)) } td { (counted(due.runs)) } td { (span(census.now.since(due.since))) } }
                            }
                        }
                    }
                }
            }
        }
    };
    Ok(Page { refresh: Some(5000), ..Page::new(Section::Overview, "Overview", body) })
}

#[derive(serde::Deserialize)]
pub(super) struct Form {
    halt: u64,
}

pub(super) async fn lift(Visit { caller, .. }: Visit, Form { halt }: Form) -> Result<Outcome> {
    caller.require(Right::Operate)?;
    if let Some(halt) = caller.client.halts().await?.into_iter().find(|standing| standing.id == halt) {
        caller.client.lift_halt(halt.workflow.as_deref(), halt.action.as_deref(), None).await?;
    }
    Ok(Outcome::Redirect("/overview?done=lifted".into()))
}

pub(super) fn counted(count: u64) -> String {
    if count >= MOST_COUNTED { format!("{}+", number(MOST_COUNTED)) } else { number(count) }
}

fn tiles(visit: &Visit, census: &Census) -> Html {
    let having = |status| census.open.iter().filter(|open| open.0 == status).map(|open| open.2).sum::<u64>();
    let because = |reasons: &[Reason]| {
        census
            .open
            .iter()
            .filter(|open| open.1.is_some_and(|reason| reasons.contains(&reason)))
            .map(|open| open.2)
            .sum::<u64>()
    };
    let tiles = [
        ("Queued", having(Status::Queued), "/runs?status=queued"),
        ("Running", having(Status::Running), "/runs?status=running"),
        ("Waiting", having(Status::Waiting), "/runs?status=waiting"),
        ("Await approval", because(&[Reason::ApprovalRequired, Reason::ApprovalDeferred]), "/inbox?all=1"),
        ("Paused", because(&[Reason::Paused]), "/runs?reason=paused"),
        ("Need attention", because(&Reason::NEEDING_ATTENTION), "/attention"),
    ];
    html! {
        div.tiles {
            @for (label, count, path) in tiles {
                a.card.bad[count > 0 && path == "/attention"] href=(visit.url(path)) { strong { (counted(count)) } (label) }
            }
        }
    }
}

fn chart(runs: &[RunSummary], now: Timestamp) -> Html {
    let first = runs.iter().map(|run| run.created).min().unwrap_or(now);
    let last = runs.iter().map(|run| run.created).max().unwrap_or(now);
    let step = last.since(first).as_millis() as usize / COLUMNS + 1;
    let mut columns = [[0_u32; TONES.len()]; COLUMNS];
    for run in runs {
        let tone =
            TONES.iter().position(|(tone, _)| *tone == widgets::tone(run.status, run.reason)).unwrap_or(0);
        columns[(run.created.since(first).as_millis() as usize / step).min(COLUMNS - 1)][tone] += 1;
    }
    let tallest = columns.iter().map(|column| column.iter().sum::<u32>()).max().unwrap_or(1);
    html! {
        p.meta { "Each column is " (span(Duration::from_millis(step as u64))) ", and the tallest has " (waypost_engine::text::count(tallest.into(), "run")) "." }
        svg.chart role="img" aria-label="Runs started over time; the table below has the totals" viewBox={ "0 0 " (COLUMNS) " " (tallest) } preserveAspectRatio="none" {
            @for (at, column) in columns.iter().enumerate() {
                @for (level, (count, (tone, words))) in column.iter().zip(TONES).enumerate().filter(|(_, (count, _))| **count > 0) {
                    rect class=(tone) x={ (at) ".1" } width="0.8" y=(tallest - column[..=level].iter().sum::<u32>()) height=(count) { title { (count) " " (words) } }
                }
            }
        }
        p.axis { @for end in [first, last] { time datetime=(end) { (end.to_string()[..19].replace('T', " ")) " UTC" } } }
        p.legend { @for (tone, words) in TONES { span class=(tone) { (words) } } }
    }
}

fn by_workflow(visit: &Visit, runs: &[RunSummary]) -> Html {
    let mut workflows = BTreeMap::<&str, Vec<&RunSummary>>::new();
    runs.iter().for_each(|run| workflows.entry(&run.workflow).or_default().push(run));
    html! {
        div.card.flush { table.list {
            thead { tr { th { "Of those, by workflow" } th { "Share" } th { "Completed" } th { "Failed" } th { "Open" } th { "Median time" } } }
            @for (name, own) in workflows.iter().take(ROWS) {
                @let mut times: Vec<_> = own.iter().filter(|run| run.status == Status::Completed).map(|run| run.updated.since(run.created)).collect();
                @let median = { times.sort(); times.get(times.len() / 2) };
                tr {
                    td.wide { a href={ (visit.url("/runs?workflow=")) (path_segment(name)) } { (text(name)) } }
                    td { meter value=(own.len()) max=(runs.len()) aria-label="Share of the runs" {} }
                    td data-label="completed" { (number(times.len() as u64)) }
                    td data-label="failed" { (own.iter().filter(|run| run.status == Status::Failed).count()) }
                    td data-label="open" { (own.iter().filter(|run| !run.status.is_final()).count()) }
                    td.faint { @if let Some(median) = median { (span(*median)) } }
                }
            }
        } }
    }
}
