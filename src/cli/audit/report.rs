//! Runs as one page of HTML to read or print. It has no script, and loads nothing.

use std::io::Write;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use maud::{Html, html};

use crate::cli::describe;
use crate::cli::failure::Failure;
use crate::log::Event;
use crate::text::{count, escape};
use crate::{Client, ClientError, Evidence, RunInfo, Timestamp, Verification};

pub(super) const BEGINNING: &str = "<!DOCTYPE html><!-- A Waypost report -->";
const STYLE: &str = "
    body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; font: 10.5pt/1.45 system-ui, sans-serif; color: #1c2120; overflow-wrap: anywhere }
    h1 { font-size: 1.6em; margin: 0 } h2 { margin: 2em 0 .4em } h3 { margin: 1.4em 0 .3em; font-size: 1em }
    table { width: 100%; border-collapse: collapse } tr { break-inside: avoid } h2, h3 { break-after: avoid }
    th, td { padding: .3em .8em .3em 0; border-top: 1px solid #d8dad6; text-align: left; vertical-align: top }
    th, small, .narrow { color: #5f6866; font-weight: 500 } th, .narrow { width: 1%; white-space: nowrap } td { min-width: 5em }
    code, pre { font: .88em ui-monospace, monospace; white-space: pre-wrap; direction: ltr; unicode-bidi: isolate-override }
    strong.bad { color: #b3342b } @media print { body { margin: 0 } section + section { break-before: page } }";

/// Returns how many runs it wrote.
pub(super) async fn write(
    mut out: impl Write,
    client: &Client,
    mut runs: BoxStream<'_, Result<String, ClientError>>,
) -> Result<u64, Failure> {
    let mut put = |markup: Html| {
        out.write_all(markup.into_string().as_bytes()).map_err(Failure::io("write the report"))
    };
    let (checkpoint, mut number) = (client.sealing().await?.and_then(|sealing| sealing.note), 0);
    put(html! {
        (Html::from_already_escaped_const(BEGINNING))
        meta charset="utf-8";
        meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
        title { "Waypost report" }
        style { (Html::from_already_escaped_const(STYLE)) }
        h1 { "Waypost report" }
        p { "Made at " (Timestamp::wall_clock()) ". Times are in UTC. This page is for reading and proves nothing itself: a bundle of the same runs does." }
        @if let Some(checkpoint) = checkpoint { h3 { "The latest checkpoint" } pre { (checkpoint) } }
    })?;
    while let Some(id) = runs.try_next().await? {
        let (verified, info) = (client.verify(Some(&id)).await?, client.show(&id).await?);
        put(section(
            &info,
            &verified,
            &client.evidence_of(&id).await?,
            &client.log(&id).try_collect::<Vec<_>>().await?,
        ))?;
        number += 1;
    }
    Ok(number)
}

fn code(text: Option<impl ToString>) -> Html {
    html! { @if let Some(text) = text { code { (escape(&text.to_string())) } } }
}

fn section(info: &RunInfo, verified: &Verification, evidence: &[Evidence], events: &[Event]) -> Html {
    let facts = [
        ("Workflow", Some(info.run.workflow.to_string())),
        ("Status", Some(describe::status(&info.run))),
        ("Started", Some(info.run.created.to_string())),
        ("Subject", info.subject.clone()),
        ("Input", info.input.as_ref().map(ToString::to_string)),
        ("Output", info.output.as_ref().map(ToString::to_string)),
        ("Error", info.error.clone()),
        ("Last hash", events.last().map(|event| event.hash.to_string())),
    ];
    html! {
        section {
            h2 { "Run " bdi { (escape(&info.run.id)) } }
            table { @for (label, fact) in facts.into_iter().filter(|(_, fact)| fact.is_some()) { tr { th { (label) } td { (code(fact)) } } } }
            h3 { "Verification" }
            @for flaw in &verified.problems { p { strong.bad { "It does not verify: " } (escape(&flaw.problem)) "." } }
            @if verified.ok { p { "Its chain of " (count(verified.events, "event")) " verifies, and a checkpoint covers " (verified.sealed) "." } }
            @for gap in &verified.unproved { div { small { "Not proved: " (gap) "." } } }
            @if !evidence.is_empty() {
                h3 { "Decisions and evidence" }
                table { @for item in evidence { tr {
                    td.narrow { (item.time) }
                    td { (escape(&item.kind)) @if let Some(summary) = &item.summary { ": " strong { bdi { (escape(summary)) } } } }
                    td { @if let Some(by) = &item.by { bdi { (escape(&by.name)) } @if !by.authenticated { small { " (asserted)" } } } }
                    td { (code(item.action.as_ref())) " " (code(item.data.as_ref())) @if let Some(comment) = &item.comment { div { q { bdi { (escape(comment)) } } } } }
                } } }
            }
            h3 { "Log" }
            table { @for event in events { tr {
                td.narrow { (event.seq) " · " (event.time) }
                td.narrow { (event.kind.describe().0) }
                td { (code(event.kind.key())) }
                td { (code(event.payload.as_ref())) @if event.payload.is_none() && event.digest.is_some() { small { "erased" } } }
            } } }
        }
    }
}
