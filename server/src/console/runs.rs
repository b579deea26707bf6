//! The list of runs.

use maud::{Html, html};
use waypost_engine::{ClientError, Reason, RunFilter, Status};

use super::layout::{Page, Section};
use super::visit::Visit;
use super::widgets::{self, text, time};
use crate::problem::{Problem, Result};

const PER_PAGE: usize = 50;

pub(super) async fn list(visit: Visit) -> Result<Page> {
    let (caller, id) = (&visit.caller, visit.param("id"));
    let filter = RunFilter {
        status: word(&visit, "status")?,
        reason: word(&visit, "reason")?,
        workflow: visit.param("workflow").map(|name| name.trim().into()),
        labels: crate::api::input::label(visit.param("label").as_deref().map(str::trim))?,
        queue: visit.param("queue").map(|name| name.trim().into()),
        starter: caller.listing_scope()?,
        ..RunFilter::default()
    };
    let (runs, next) = match id.as_deref().map(str::trim) {
        Some(id) if !caller.sees(id).await? => (Vec::new(), None),
        Some(id) => match caller.client.origin(id).await {
            Err(ClientError::UnknownRun { .. }) => (Vec::new(), None),
            Err(ClientError::Pruned { .. }) => (vec![caller.client.show(id).await?.run], None),
            origin => (vec![origin?.run], None),
        },
        None => caller
            .client
            .runs_page(filter, visit.cursor()?, PER_PAGE)
            .await
            .map(|page| (page.items, page.next))?,
    };
    let reasons =
        Reason::names().iter().map(|name| (*name, name.parse().map_or(*name, widgets::reason_words)));
    let body = html! {
        form.filters role="search" {
            (choice(&visit, "status", "Status", Status::names().iter().map(|name| (*name, *name))))
            (choice(&visit, "reason", "Reason", reasons))
            label { "Workflow" input name="workflow" value=[visit.param("workflow")] autocapitalize="off"; }
            label { "Label" input name="label" value=[visit.param("label")] placeholder="name=value" autocapitalize="off"; }
            label { "Queue" input name="queue" value=[visit.param("queue")] autocapitalize="off"; }
            label { "Exact run id" input name="id" value=[&id] autocapitalize="off"; }
            button { "Filter" }
        }
        div #runs data-live {
            @if runs.is_empty() { (widgets::empty("No runs", "None matches these filters.")) } @else {
                div.card.flush { table.list {
                    thead { tr { th { "Run" } th { "Status" } th { "Workflow" } th { "Started" } th { "Took" } } }
                    tbody { @for run in &runs { tr {
                        td.wide { (widgets::run_link(&visit, &run.id, true)) }
                        td { (widgets::status(run)) }
                        td { (text(&run.workflow)) }
                        td.faint { (time(run.created)) }
                        td.faint { @if run.status.is_final() { (widgets::span(run.updated.since(run.created))) } }
                    } } }
                } }
            }
            (widgets::more(&visit, next, "Older runs"))
        }
    };
    Ok(Page { refresh: Some(5000), ..Page::new(Section::Runs, "Runs", body) })
}

fn word<T: std::str::FromStr>(visit: &Visit, name: &str) -> Result<Option<T>> {
    let read =
        |word: String| word.parse().map_err(|_| Problem::malformed(format_args!("{word:?} is not a {name}")));
    visit.param(name).map(read).transpose()
}

fn choice<'a>(
    visit: &Visit,
    name: &str,
    label: &str,
    options: impl Iterator<Item = (&'a str, &'a str)>,
) -> Html {
    let chosen = visit.param(name);
    html! {
        label { (label) select name=(name) {
            option value="" { "any" }
            @for (value, words) in options { option value=(value) selected[chosen.as_deref() == Some(value)] { (words) } }
        } }
    }
}
