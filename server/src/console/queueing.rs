//! Queues and schedules, as part of the overview.

use maud::{Html, html};
use waypost_engine::{QueueInfo, ScheduleInfo};

use super::visit::{Outcome, Visit, path_segment};
use super::widgets::{number, text, time};
use crate::access::Right;
use crate::problem::Result;

#[derive(serde::Deserialize)]
pub(super) struct Form {
    schedule: String,
    paused: bool,
}

pub(super) async fn pause(Visit { caller, .. }: Visit, Form { schedule, paused }: Form) -> Result<Outcome> {
    caller.require(Right::Operate)?;
    if paused {
        caller.client.pause_schedule(&schedule).await?;
    } else {
        caller.client.resume_schedule(&schedule).await?;
    }
    Ok(Outcome::Redirect(format!("/overview?done={}", if paused { "pause" } else { "resume" })))
}

pub(super) fn queues(visit: &Visit, queues: &[QueueInfo]) -> Html {
    html! { @if !queues.is_empty() {
        div.card.flush { table.list {
            thead { tr { th { "Queue" } th { "Running" } th { "Queued" } th { "Limits" } } }
            @for queue in queues { tr {
                td.wide { a href={ (visit.url("/runs?queue=")) (path_segment(&queue.name)) } { (text(&queue.name)) } }
                td data-label="running" { (number(queue.running)) }
                td data-label="queued" { (super::overview::counted(queue.queued)) }
                td.faint { (queue.limits) }
            } }
        } }
    } }
}

pub(super) fn schedules(visit: &Visit, schedules: &[ScheduleInfo]) -> Html {
    html! { @if !schedules.is_empty() {
        div.card.flush { table.list {
            thead { tr { th { "Schedule" } th { "Workflow" } th { "When" } th { "Next" } @if visit.caller.can(Right::Operate) { th { "Control" } } } }
            @for ScheduleInfo { name, timetable, paused, next, .. } in schedules { tr {
                td.wide { a href={ (visit.url("/runs?label=schedule%3D")) (path_segment(name)) } { (text(name)) } }
                td { (text(&timetable.workflow)) }
                td { code { (text(&timetable.cron)) } " " (text(&timetable.zone)) }
                td.faint { @if let Some(next) = next { (time(*next)) } @else { "paused" } }
                @if visit.caller.can(Right::Operate) { td { form method="post" action=(visit.url("/schedules")) {
                    input type="hidden" name="schedule" value=(name);
                    button name="paused" value=(!paused) { @if *paused { "Resume" } @else { "Pause" } }
                } } }
            } }
        } }
    } }
}
