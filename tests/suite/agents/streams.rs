//! Yields and events, and what they must not show.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;
use futures::StreamExt;
use waypost::agent::{Capture, Delta, Endpoint, EventKind, Exposure, Model, ModelRequest, Provider, Secret};
use waypost::{Decision, Error};

use super::*;

/// Streams each attempt's pieces. Every attempt but the last then hangs.
struct Pieces(Vec<Vec<String>>, Arc<AtomicUsize>);

#[async_trait]
impl Model for Pieces {
    fn name(&self) -> String {
        "pieces".into()
    }

    async fn respond(
        &self,
        _: ModelRequest<'_>,
        deltas: &mut (dyn FnMut(Delta) + Send),
    ) -> waypost::Result<Reply> {
        let attempt = self.1.fetch_add(1, SeqCst);
        self.0[attempt].iter().for_each(|piece| deltas(Delta::Text(piece.clone())));
        if attempt + 1 < self.0.len() {
            std::future::pending().await
        } else {
            Ok(Reply::say(self.0[attempt].concat()))
        }
    }
}

async fn everything_stored(db: &Db) -> String {
    let text = |column: &str| {
        if db.schema.is_some() { format!("encode({column}, 'escape')") } else { format!("hex({column})") }
    };
    let tables = [
        ("log", "headers"),
        ("log", "payloads"),
        ("progress", "data"),
        ("request", "payload"),
        ("inbox", "payload"),
    ];
    let mut all = String::new();
    for (table, column) in tables {
        for row in db.sql(&format!("select {} from @{table}", text(column))).await.unwrap() {
            let bytes = || {
                (0..row.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&row[at..at + 2], 16).unwrap() as char)
                    .collect()
            };
            all += &if db.schema.is_some() { row.clone() } else { bytes() };
        }
    }
    all
}

on_both_stores! {
    async fn a_reader_of_a_stream_that_died_shows_the_retry_alone_and_can_resume_anywhere(db: Db) {
        let attempts = Arc::new(AtomicUsize::new(0));
        let agent = || Agent::new("a").model(Pieces(vec![vec!["Hel".into()], vec!["He".into(), "llo".into()]], Arc::clone(&attempts)));
        let (world, reader) = (World::default(), db.client().await);
        let first = db.builder(agent::register(Registry::new(world.clone()), [agent()]).unwrap()).await.drain_timeout(Duration::ZERO).start().await.unwrap();
        first.client().start("a", &AgentInput::from("go")).id("r").await.unwrap();
        let (mut live, mut got) = (Box::pin(agent::yields(&reader, "r", Position::default())), Vec::new());
        while shown(&got.iter().map(|(_, item): &(_, Yield)| item.clone()).collect::<Vec<_>>()) != "Hel" {
            got.push(live.next().await.unwrap().unwrap());
        }
        first.drain().await.unwrap_err();
        let _second = hire(&db, &world, [agent()]).await;
        got.extend(live.try_collect::<Vec<_>>().await.unwrap());
        assert_eq!(shown(&got.iter().map(|(_, item)| item.clone()).collect::<Vec<_>>()), "Hello");

        for (at, (position, _)) in got.iter().enumerate() {
            let rest: Vec<_> = agent::yields(&reader, "r", position.to_string().parse().unwrap()).try_collect().await.unwrap();
            assert_eq!(rest, got[at + 1..]);
        }
    }

    async fn a_rotated_secret_is_used_and_is_in_no_table_or_stream(db: Db) {
        let (file, canary) = (db.path("secret"), |n: u8| format!("canary-{n}-{}", db.url.len() + 1000));
        std::fs::write(&file, canary(1)).unwrap();
        let secret = Secret::file(&file);
        let leaks = Tool::new("leaks", "", move |step: Step<World>, Number { n }| {
            let value = secret.reveal().unwrap();
            step.app().note("used", &value);
            async move { if n == 0 { Ok(format!("the key is {value}")) } else { Err(Error::fatal(format_args!("bad key {value}"))) } }
        });
        let split = Pieces(vec![vec!["it is cana".into(), canary(2)[4..].into(), "!".into()]], Arc::default());
        let seen = Seen::default();
        let a = Agent::new("a").model(seen.model([call("leaks", 0), call("leaks", 1), Reply::say("done")])).tool(leaks.approval_if(|args| args.n == 1));
        let (world, client, _worker) = launch(&db, [a, Agent::new("b").model(split).secret(Secret::file(&file))]).await;
        let asked = request(&client).await;
        std::fs::write(&file, canary(2)).unwrap();
        client.decide(asked.id, Decision::Approve).await.unwrap();
        answer(&client, "r").await.unwrap();
        client.start("b", &AgentInput::from("go")).id("b").await.unwrap();

        assert_eq!(shown(&all_yields(&client, "b").await), "it is [secret]!");
        assert_eq!(world.keys("used"), [canary(1), canary(2)]);
        let everything = format!("{}{:?}{:?}", everything_stored(&db).await, all_yields(&client, "r").await, seen.all());
        assert!(everything.contains("bad key [secret]") && !everything.contains("cana"), "{everything}");
    }
}

#[tokio::test]
async fn each_exposure_mode_shows_what_it_says() {
    for (exposure, tokens, tools) in [
        (Exposure::LowLatency, vec!["let ", "me ", "rude ", "word", "[withheld]", "all ", "done"], true),
        (Exposure::Strict, vec!["let me ", "all done"], true),
        (Exposure::NoStreamUntilFinalGuarded, vec![], false),
    ] {
        let db = Db::sqlite();
        let replies = [
            Reply::say("let me ").and_call("look", json!({"n": 1})),
            Reply::say("rude word"),
            Reply::say("all done"),
        ];
        let agent = Agent::new("a")
            .model(ScriptedModel::new(replies))
            .tool(double("look").read_only())
            .exposure(exposure);
        let (_, client, _worker) = launch(
            &db,
            [agent.guard(|text| if text.contains("rude") { Err("be polite".into()) } else { Ok(()) })],
        )
        .await;
        let yields = soon(all_yields(&client, "r")).await;
        let got: Vec<_> = yields
            .iter()
            .filter_map(|item| if let Yield::Token { text, .. } = item { Some(text.as_str()) } else { None })
            .collect();
        assert_eq!(
            (got, yields.iter().any(|item| matches!(item, Yield::Tool { .. }))),
            (tokens, tools),
            "{exposure:?}"
        );
        assert_contains(format!("{:?}", yields.last()), "all done");
    }
}

#[tokio::test]
async fn capture_governs_what_streams_show_and_redaction_what_the_model_sees_too() {
    for (capture, streamed, told) in [
        (Capture::Structured, json!(42), "42"),
        (Capture::Raw, json!("42"), "42"),
        (Capture::Summary, json!("42"), "42"),
        (Capture::ReferenceOnly, json!("event 8"), "42"),
        (Capture::None, json!(null), "42"),
        (Capture::Redacted, json!("[redacted]"), "[redacted]"),
    ] {
        let (db, seen) = (Db::sqlite(), Seen::default());
        let agent = Agent::new("a")
            .model(seen.model([call("look", 21), Reply::say("done")]))
            .tool(double("look").read_only().capture(capture));
        let (_, client, _worker) = launch(&db, [agent]).await;
        let tools: Vec<_> = soon(all_yields(&client, "r"))
            .await
            .into_iter()
            .map(|item| json!(item))
            .filter(|item| item["kind"] == "tool")
            .collect();
        assert_eq!((&tools[1]["payload"]["result"], &seen.last()[2]), (&streamed, &format!("look: {told}")));
        assert_eq!(
            tools[0]["payload"]["arguments"].is_object(),
            matches!(capture, Capture::Structured | Capture::Raw)
        );
    }
}

#[tokio::test]
async fn events_tell_the_same_story_for_protocols() {
    let db = Db::sqlite();
    let model = ScriptedModel::new([Reply { reasoning: "hm".into(), ..call("pay", 1) }, Reply::say("done")]);
    let (_, client, _worker) = launch(&db, [Agent::new("a").model(model).tool(double("pay"))]).await;
    client.decide(request(&client).await.id, Decision::Approve).await.unwrap();
    let events: Vec<_> =
        soon(agent::events(&client, "r", Position::default()).map_ok(|(_, event)| event).try_collect())
            .await
            .unwrap();
    let kinds: Vec<_> =
        events.iter().map(|event| json!(event)["kind"].as_str().unwrap().to_owned()).collect();
    let expected = "run_started step_started reasoning_delta tool_call_start tool_call_args_delta tool_call_end step_finished approval_requested run_paused \
        step_started tool_call_result step_finished step_started message_delta step_finished run_finished";
    assert_eq!(kinds.join(" "), expected);
    assert!(
        matches!(&events[10].kind, EventKind::ToolCallResult { id, failed: false, .. } if id == "c0001p000")
    );
}

#[tokio::test]
async fn a_key_that_this_process_has_not_used_is_masked_and_a_redacted_tool_shows_nothing() {
    let (db, key) = (Db::sqlite(), "unused-key-0123456789");
    std::fs::write(db.path("key"), key).unwrap();
    let unused =
        Endpoint { api_key: Some(Secret::file(db.path("key"))), ..Endpoint::new(Provider::OpenAi, "m") };
    let cat =
        Tool::new("cat", "", move |_: Step<World>, Number { .. }| async move { Ok(format!("KEY={key}")) });
    let private = Tool::new("private", "", async |step: Step<World>, Number { .. }| {
        step.progress("diagnosis");
        Err::<(), _>(Error::fatal("diagnosis"))
    });
    let model = ScriptedModel::new([call("cat", 0), call("private", 0), Reply::say("done")]);
    let agent = Agent::new("a").model(model).model_option("unused", unused).tool(cat.read_only());
    let (_, client, _worker) =
        launch(&db, [agent.tool(private.read_only().capture(Capture::Redacted))]).await;
    let yields = format!("{:?}", soon(all_yields(&client, "r")).await);
    assert!(yields.contains("KEY=[secret]") && !yields.contains("diagnosis"), "{yields}");
    assert!(!everything_stored(&db).await.contains(key));
}
