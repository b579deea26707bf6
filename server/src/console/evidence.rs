//! Searching evidence, and showing it.

use maud::{Html, html};
use waypost_engine::Evidence;

use super::json;
use super::layout::{Page, Section};
use super::visit::Visit;
use super::widgets::{self, prose, start_of, text, time};
use crate::access::Right;
use crate::api::audit::EvidenceQuery;
use crate::problem::Result;

pub(super) const PER_PAGE: usize = 50;
const SHOWN_BYTES: usize = 1 << 10;

pub(super) async fn search(visit: Visit) -> Result<Page> {
    visit.caller.require(Right::Read)?;
    let [kind, actor, workflow, since, until, cursor] =
        ["kind", "actor", "workflow", "since", "until", "cursor"]
            .map(|name| visit.param(name).map(|value| value.trim().to_owned()));
    let found = EvidenceQuery { kind, actor, workflow, since, until, cursor, limit: Some(PER_PAGE) }
        .search(&visit.caller)
        .await?;
    let body = html! {
        form.filters.wide role="search" {
            label { "Kind" input name="kind" list="kinds" value=[visit.param("kind")] autocapitalize="off"; }
            datalist #kinds { @for kind in ["decision", "ruling", "signal", "cancel", "pause", "resume", "evidence"] { option value=(kind) {} } }
            @for (name, label, kind) in [("actor", "Actor", "text"), ("workflow", "Workflow", "text"), ("since", "From (UTC)", "date"), ("until", "Through", "date")] {
                label { (label) input name=(name) type=(kind) value=[visit.param(name)] autocapitalize="off"; }
            }
            button { "Search" }
        }
        @if found.items.is_empty() {
            (widgets::empty(if found.next.is_some() { "Nothing in these runs" } else { "Nothing matches" }, "This finds decisions, rulings, signals and what workflows attach."))
        }
        @for item in &found.items { (card(&visit, item, true)) }
        @if let Some(next) = found.next { p.more { a.button href=(visit.with("cursor", &next.to_string())) { "Search on" } } }
    };
    Ok(Page::new(Section::Evidence, "Evidence", body))
}

pub(super) fn card(visit: &Visit, item: &Evidence, names_run: bool) -> Html {
    html! {
        article.card {
            header {
                h2 { (text(&item.kind)) @if let Some(summary) = &item.summary { ": " (text(&start_of(summary, 500))) } }
                span.faint { (time(item.time)) }
            }
            p.meta {
                "event " (item.seq)
                @if names_run { " of run " (widgets::run_link(visit, &item.run, true)) }
                @if let Some(key) = item.action.as_ref().filter(|key| key.name() != item.kind) { " · " code { (text(key.as_str())) } }
                @if let Some(by) = &item.by { " · by " (text(&by.name)) @if !by.authenticated { " (asserted)" } }
            }
            @if let Some(data) = &item.data { (json::brief(data, SHOWN_BYTES)) }
            @if let Some(comment) = &item.comment { h3 { "Comment" } (prose(&start_of(comment, SHOWN_BYTES))) }
        }
    }
}
