//! One run: where it stands, and its history in several views.

use maud::{Html, html};
use serde::Deserialize;
use waypost_engine::log::Event;
use waypost_engine::{Client, ClientError, Json, Need, Origin, Reason, RunInfo, Status};

use super::layout::{Page, Section};
use super::visit::{Outcome, Visit, path_segment};
use super::widgets::{self, comment_field, prose, text, time};
use super::{attention, evidence, json, timeline};
use crate::access::Right;
use crate::api::repair::{Controller, Order};
use crate::api::runs::NewSignal;
use crate::problem::{Problem, Result};

/// Past this many events, whatever needs the whole log is fetched once the page is there.
pub(super) const LONG_RUN: u64 = 2000;
const EVENTS_PER_PAGE: u64 = 200;
const SHOWN_BYTES: usize = 4 << 10;
const NEEDS_SHOWN: usize = 10;

#[derive(Deserialize)]
pub(super) struct Form {
    command: String,
    #[serde(default)]
    comment: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    payload: String,
}

pub(super) async fn run(visit: Visit) -> Result<Page> {
    let (client, id) = (&visit.caller.client, &*visit.id);
    visit.caller.reach(id, Right::Read).await?;
    let up_to = visit.cursor()?.map_or(u64::MAX, i64::cast_unsigned);
    let (origin, events) =
        tokio::try_join!(client.origin(id), async { Ok(client.excerpt(id, up_to, EVENTS_PER_PAGE).await) })?;
    let events = match events {
        // The verification says what is wrong.
        Err(ClientError::Unreadable { .. }) => Vec::new(),
        events => events?,
    };
    let newest = if up_to == u64::MAX {
        events.last().map(|last| last.seq)
    } else {
        client.excerpt(id, u64::MAX, 1).await?.last().map(|last| last.seq)
    };
    let is_deferred = newest.is_some_and(|newest| newest > LONG_RUN) && visit.param("whole").is_none();
    let deferred = |name: &str| {
        let url = visit.with("whole", "1");
        html! { div id=(name) data-live data-load=(url) data-version=(origin.run.updated) { p.note { "This is a long run. " a href=(url) { "Reading all of it…" } } } }
    };
    let tab = visit.param("tab").unwrap_or_default();
    let older = widgets::more(
        &visit,
        events.first().filter(|first| first.seq > 1).map(|first| first.seq.cast_signed() - 1),
        "Earlier events",
    );
    let view = match &*tab {
        "log" => html! { div #view data-live { (older) (log(&events)) } },
        "evidence" | "transcript" if is_deferred => deferred("view"),
        "evidence" => html! { div #view data-live { (evidence(&visit).await?) } },
        #[cfg(feature = "agent")]
        "transcript" => {
            html! { div #view data-live { (super::transcript::transcript(&visit, &origin).await?) } }
        }
        _ => {
            html! { div #view data-live { (older) (timeline::waterfall(&visit, &events, !origin.run.status.is_final() && up_to == u64::MAX)) } }
        }
    };
    let is_agent = cfg!(feature = "agent")
        && events.iter().any(|event| event.kind.key().is_some_and(|key| key.name() == "model"));
    let tabs = [("", "Timeline"), ("transcript", "Transcript"), ("evidence", "Evidence"), ("log", "Log")];
    let body = html! {
        div #about data-live { (about(&visit, &origin)) }
        @if is_deferred { (deferred("standing")) } @else { div #standing data-live { (standing(&visit).await?) } }
        nav.tabs #tabs data-live aria-label="Views" {
            @for (name, label) in tabs.into_iter().filter(|(name, _)| is_agent || *name != "transcript") {
                a href={ "?tab=" (name) } aria-current=[(tab == name).then_some("page")] { (label) }
            }
        }
        (view)
    };
    let aside = html! { div.controls #controls data-live { (widgets::status(&origin.run)) (controls(&visit, &origin)) } };
    let refresh =
        (!origin.run.status.is_final()).then_some(if visit.param("whole").is_some() { 10_000 } else { 1000 });
    Ok(Page { aside, refresh, ..Page::new(Section::Runs, id, body) })
}

pub(super) async fn control(visit: Visit, Form { command, comment, name, payload }: Form) -> Result<Outcome> {
    let (caller, id) = (&visit.caller, visit.id.clone());
    let controller: Option<Controller> = match &*command {
        "cancel" => Some(Client::cancel),
        "pause" => caller.require(Right::Operate).map(|()| Some(Client::pause as Controller))?,
        "resume" => caller.require(Right::Operate).map(|()| Some(Client::resume as Controller))?,
        "signal" => None,
        _ => return Err(Problem::malformed("that is not a command")),
    };
    caller.reach(&id, Right::Operate).await?;
    let done = match controller {
        Some(controller) => {
            let order = Order { comment: widgets::typed(&comment), dry_run: false };
            if order.give(caller, id, controller).await?.changed { &*command } else { "unchanged" }
        }
        None => {
            let signal = NewSignal {
                name,
                payload: json::typed("the value", &payload)?,
                signal_id: None,
                or_start: None,
            };
            signal.send(caller, id).await.map(|_| "signal")?
        }
    };
    Ok(Outcome::Redirect(format!("/runs/{}?done={done}", path_segment(&visit.id))))
}

/// Anyone who sees a run with no right to read is its starter.
fn may_send(visit: &Visit, origin: Option<&Origin>) -> bool {
    let caller = &visit.caller;
    let is_starter = !caller.can(Right::Read) || origin.is_none_or(|origin| origin.by.is(&caller.actor.name));
    caller.can(Right::Operate) || (caller.can(Right::Start) && is_starter)
}

fn controls(visit: &Visit, origin: &Origin) -> Html {
    let run = &origin.run;
    let (command, label) =
        if run.reason == Some(Reason::Paused) { ("resume", "Resume") } else { ("pause", "Pause") };
    html! {
        @if !run.status.is_final() && may_send(visit, Some(origin)) {
            @if visit.caller.can(Right::Operate) {
                form method="post" action=(visit.run_url(&run.id)) { button name="command" value=(command) { (label) } }
            }
            details.popover #cancel {
                summary.button { "Cancel…" }
                form.card method="post" action=(visit.run_url(&run.id)) {
                    p { "Nothing more starts, and what was done is compensated for." }
                    (comment_field(""))
                    button.danger name="command" value="cancel" { "Cancel the run" }
                }
            }
        }
    }
}

fn about(visit: &Visit, Origin { run, by, parent, forked_from, .. }: &Origin) -> Html {
    html! {
        p.meta {
            a href={ (visit.url("/runs?workflow=")) (path_segment(&run.workflow)) } { (text(&run.workflow)) }
            " · started " (time(run.created))
            @if let Some(parent) = parent { " by run " (widgets::run_link(visit, parent, true)) } @else {
                " by " (text(&by.name)) @if !by.authenticated { " (asserted)" }
            }
            @if let Some(source) = forked_from { " · a fork of " (widgets::run_link(visit, source, true)) }
            @if run.status.is_final() { " · took " (widgets::span(run.updated.since(run.created))) }
        }
    }
}

async fn standing(visit: &Visit) -> Result<Html> {
    let (client, id) = (&visit.caller.client, &*visit.id);
    let (verified, shown) = tokio::join!(client.verify(Some(id)).into_future(), client.diagnose(id));
    let verified = verified?;
    let verdict = html! {
        @match verified.problems.first() {
            None => p.verdict.good {
                "The chain of " (widgets::number(verified.events)) @if verified.events == 1 { " event" } @else { " events" } " verifies"
                @match verified.sealed { 0 => ", and is not sealed. ", all if all == verified.events => ", and is sealed. ", some => { ", and is sealed up to event " (some) ". " }, }
                a href={ (visit.url("/v1/runs/")) (path_segment(id)) "/bundle" } download="run.jsonl" { "Download its bundle" }
            },
            Some(flaw) => p.note.bad role="alert" { "This run does not verify: " (text(&flaw.problem)) "." },
        }
    };
    let (RunInfo { run, input, output, error, needs, terms, published, .. }, plan) = match shown {
        Err(ClientError::Unreadable { .. }) => return Ok(verdict),
        shown => shown?,
    };
    Ok(html! {
        @if run.removed.is_some() { p.note { "This run's payloads have been erased. Its log says by whom." } }
        @if let Some(terms) = terms { p.meta { "Terms: " (text(&terms.to_string())) } }
        @if !needs.is_empty() {
            section.card.needs {
                @for what in needs.iter().take(NEEDS_SHOWN) { (need(visit, what)) }
                @if needs.len() > NEEDS_SHOWN { p.meta { "And " (needs.len() - NEEDS_SHOWN) " more." } }
                @if let Some(plan) = &plan { (attention::resume_plan(plan)) }
            }
        }
        div.pair {
            @for (label, value) in [("Input", input), ("Published state", published), ("Output", output)] {
                @if let Some(value) = value { section { h3 { (label) } (json::brief(&value, SHOWN_BYTES)) } }
            }
            @if let Some(error) = error.filter(|_| run.status.is_final()) {
                section { h3 { @if run.status == Status::Failed { "Error" } @else { "Why" } } div.json { (prose(&error)) } }
            }
        }
        (verdict)
    })
}

fn need(visit: &Visit, need: &Need) -> Html {
    let key = |key: &waypost_engine::log::Key| html! { code { (text(key.as_str())) } };
    html! {
        @match need {
            Need::Worker => p { "No live worker has this workflow. The run is kept until one does." },
            Need::Decision { request, action } => p { (key(action)) " awaits approval. " a href={ (visit.url("/approvals/")) (request) } { "Open the request" } },
            Need::Child { id } => p { "It waits for its child " (widgets::run_link(visit, id, true)) "." },
            Need::Turn { queue, declared } => p {
                "It awaits its turn in the queue " code { (text(queue)) } @if !declared { ", which has not been declared" } "."
            },
            Need::Callback { until, passed_over } => {
                p { "It waits to be called back" @if let Some(until) = until { ", and gives up " (time(*until)) } "." }
                @if let Some(why) = passed_over { p.meta { "The value was left unread: " (text(why)) } }
            },
            Need::Resume => p { "It is paused." },
            Need::Lift { action, halt } => p { "Halt " (halt) " holds " (key(action)) " back. An operator can lift it on the overview." },
            Need::Timer { until } => p { "It sleeps, and wakes " (time(*until)) "." },
            Need::Retry { action, at, error } => {
                p { (key(action)) " is tried again " (time(*at)) "." }
                @if let Some(error) = error { div.json { (prose(&widgets::start_of(error, SHOWN_BYTES))) } }
            },
            Need::Signal { name, until, passed_over } => {
                p { "It waits for the signal " code { (text(name)) } @if let Some(until) = until { ", and gives up " (time(*until)) } "." }
                @if let Some(why) = passed_over { p.meta { "One was left unread: " (text(why)) } }
                @if may_send(visit, None) {
                    form method="post" action=(visit.run_url(&visit.id)) {
                        input type="hidden" name="name" value=(name);
                        label { "Value " small { "as JSON" } textarea.code name="payload" rows="1" required spellcheck="false" autocapitalize="off" {} }
                        button name="command" value="signal" { "Send the signal" }
                    }
                }
            },
            other => @if other.is_repair() { (attention::repair(visit, &visit.id, other, None)) },
        }
    }
}

fn log(events: &[Event]) -> Html {
    html! {
        div.card.flush.log {
            @for event in events {
                @let (kind, fields) = event.kind.describe();
                details id={ "event-" (event.seq) } {
                    summary {
                        span.faint { (event.seq) } strong { (kind) }
                        code { @if let Some(key) = event.kind.key() { (text(key.as_str())) } }
                        time.faint datetime=(event.time) { (event.time) }
                    }
                    @if let Some(fields) = Json::encode(&fields).ok().filter(|_| !fields.is_empty()) { h3 { "Header" } div.json { (text(fields.as_str())) } }
                    @if let Some(payload) = &event.payload { h3 { "Payload" } (json::brief(payload, 1 << 10)) }
                    h3 { "Hash" } code { (event.hash) }
                }
            }
        }
    }
}

async fn evidence(visit: &Visit) -> Result<Html> {
    let (mut found, up_to) = (
        visit.caller.client.evidence_of(&visit.id).await?,
        visit.cursor()?.map_or(u64::MAX, i64::cast_unsigned),
    );
    found.retain(|item| item.seq <= up_to);
    let earlier = found.drain(..found.len().saturating_sub(evidence::PER_PAGE)).next_back();
    Ok(html! {
        (widgets::more(visit, earlier.map(|item| item.seq.cast_signed()), "Earlier evidence"))
        @if found.is_empty() { (widgets::empty("No evidence yet", "Decisions, rulings, signals and what the workflow attaches appear here.")) }
        @for item in &found { (evidence::card(visit, item, false)) }
    })
}
