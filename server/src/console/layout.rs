//! What every page has around it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Html, html};

use super::visit::Visit;
use super::widgets::text;
use crate::access::Right;

pub(super) struct Asset {
    /// It changes with the text, so that browsers can keep the file for good.
    pub path: String,
    pub media_type: &'static str,
    pub text: &'static str,
}

pub(super) static ASSETS: LazyLock<[Asset; 3]> = LazyLock::new(|| {
    let files = [
        ("css", "text/css; charset=utf-8", include_str!("../../assets/console.css")),
        ("js", "text/javascript; charset=utf-8", include_str!("../../assets/console.js")),
        ("svg", "image/svg+xml", include_str!("../../assets/icon.svg")),
    ];
    files.map(|(extension, media_type, text)| {
        let version = BuildHasherDefault::<DefaultHasher>::default().hash_one(text);
        Asset { path: format!("/assets/{version:x}.{extension}"), media_type, text }
    })
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    None,
    Inbox,
    Attention,
    Runs,
    Evidence,
    Overview,
}

pub(super) struct Page {
    pub section: Section,
    pub title: String,
    /// What stands beside the title.
    pub aside: Html,
    pub body: Html,
    pub status: StatusCode,
    /// How often, in milliseconds, its `data-live` parts are fetched again.
    pub refresh: Option<u32>,
}

/// What a page says after a change. A link picks one by name, and so cannot make it say anything else.
fn confirmation(name: &str) -> Option<&'static str> {
    Some(match name {
        "approve" => "Approved.",
        "counted" => "Your approval is counted. The request needs more.",
        "reject" => "Rejected. The action will not run.",
        "modify" => "The input is changed.",
        "defer" => "Put off. The request stays open.",
        "cancel" => "The run is being cancelled.",
        "ruled" => "Your ruling is logged. A result stands if it has the step's type.",
        "voted" => "Your ruling is counted. It needs the same ruling from others.",
        "pause" => "Paused.",
        "resume" => "Resumed.",
        "unchanged" => "The run needed no change.",
        "lifted" => "The halt is lifted.",
        "signal" => "The signal is sent.",
        _ => return None,
    })
}

impl Page {
    pub fn new(section: Section, title: &str, body: Html) -> Self {
        Self { section, title: title.into(), aside: html! {}, body, status: StatusCode::OK, refresh: None }
    }

    pub fn render(self, base: &str, visit: Option<&Visit>) -> Response {
        let [style, script, icon] = ASSETS.each_ref().map(|asset| format!("{base}{}", asset.path));
        let done = visit.and_then(|visit| confirmation(&visit.param("done")?));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (waypost_engine::text::escape(&self.title)) " · Waypost" }
                    link rel="stylesheet" href=(style);
                    link rel="icon" href=(icon);
                    script type="module" src=(script) {}
                }
                body.alone[visit.is_none()] data-refresh=[self.refresh] {
                    a.skip href="#main" { "Skip to the content" }
                    header.side {
                        a.brand href={ (base) "/inbox" } { img src=(icon) alt="" width="24" height="24"; "Waypost" }
                        @if let Some(visit) = visit { (navigation(visit, self.section)) }
                    }
                    main #main {
                        @if let Some(done) = done { p.note.good role="status" { (done) } }
                        p.note.warn #stale role="status" hidden { "This page cannot be refreshed, and may be out of date." }
                        p.note.busy #changed role="status" hidden { "This list has changed. " a href="" { "Reload it" } }
                        div.heading { h1 { (text(&self.title)) } (self.aside) }
                        (self.body)
                    }
                }
            }
        };
        (self.status, axum::response::Html(page.into_string())).into_response()
    }
}

fn navigation(visit: &Visit, current: Section) -> Html {
    let caller = &visit.caller;
    let links = [
        (Section::Inbox, "/inbox", "Inbox", true),
        (Section::Attention, "/attention", "Needs attention", true),
        (Section::Runs, "/runs", "Runs", caller.listing_scope().is_ok()),
        (Section::Evidence, "/evidence", "Evidence", caller.can(Right::Read)),
        (Section::Overview, "/overview", "Overview", caller.can(Right::Read)),
    ];
    html! {
        nav aria-label="Sections" {
            @for (section, path, name, _) in links.into_iter().filter(|link| link.3) {
                a href=(visit.url(path)) aria-current=[(section == current).then_some("page")] { (name) }
            }
        }
        form.who method="post" action=(visit.url("/sign-out")) {
            div { strong { (text(&caller.actor.name)) } small { (text(&caller.actor.roles.join(", "))) } }
            button.quiet { "Sign out" }
        }
    }
}
