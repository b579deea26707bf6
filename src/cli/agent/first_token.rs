//! The time from asking a server to reading the first token, by each protocol in turn.

use std::time::Instant;

use serde_json::{Value, json};
use waypost::{Client, Workflows};

use crate::cli::bench::http::Site;
use crate::cli::bench::percentiles;
use crate::cli::failure::Failure;

pub const AGENT: &str = "bench.greeter";
pub const GREETING: &str = "Greetings";

pub async fn measure(client: &Client, workflows: Workflows, rounds: u64) -> Result<Value, Failure> {
    let (site, mut samples) = (Site::open(client, workflows).await?, [const { Vec::new() }; 3]);
    for round in 0..rounds {
        let id = format!("{}-{round}", waypost::Timestamp::wall_clock().0);
        let start =
            json!({"workflow": AGENT, "id": id, "input": {"instruction": "hi", "conversation_id": id}});
        let began = Instant::now();
        site.call("/v1/runs", Some(start.to_string())).await?;
        samples[0]
            .push(site.time_to(GREETING, &format!("/v1/runs/{id}/stream?of=yields"), None, began).await?);

        let agui = json!({"threadId": format!("t{id}"), "runId": id, "messages": [{"id": id, "role": "user", "content": "hi"}]});
        let a2a = json!({"message": {"messageId": id, "role": "ROLE_USER", "parts": [{"text": "hi"}]}});
        let calls = [("agui", agui), ("a2a/message:stream?A2A-Version=1.0", a2a)];
        for ((path, body), samples) in
            calls.into_iter().zip(&mut samples[1..]).take(1 + usize::from(cfg!(feature = "a2a")))
        {
            samples.push(
                site.time_to(
                    GREETING,
                    &format!("/agents/{AGENT}/{path}"),
                    Some(body.to_string()),
                    Instant::now(),
                )
                .await?,
            );
        }
    }
    let measured =
        ["native", "agui", "a2a"].into_iter().zip(samples).filter(|(_, samples)| !samples.is_empty());
    Ok(measured.map(|(name, samples)| (name, percentiles(rounds, samples))).collect())
}
