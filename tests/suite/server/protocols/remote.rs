use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use waypost::agent::{AgentInput, AgentResult, Remote, Secret};
use waypost::{Decision, Reason};

use super::*;

async fn booker(db: &Db, binding: &str) -> (Process, String) {
    let mut command = script(tool("python/bin/python"), "a2a_agent.py");
    command.arg(binding).arg(db.path("notes"));
    listening(command).await
}

fn notes(db: &Db) -> Vec<String> {
    std::fs::read_to_string(db.path("notes")).unwrap_or_default().lines().map(String::from).collect()
}

async fn lead(db: &Db, remote: Remote) -> Worker {
    db.worker(
        agent::register(Registry::new(World::default()), [obedient("boss").remote_teammate(remote)]).unwrap(),
    )
    .await
}

async fn begin(client: &Client, id: &str, instruction: &str) {
    client.start("boss", &AgentInput::from(&*delegate("far", instruction))).id(id).await.unwrap();
}

async fn answer(client: &Client, id: &str) -> String {
    soon(client.result::<AgentResult>(id)).await.unwrap().answer.text()
}

#[tokio::test]
async fn an_agent_of_the_official_sdk_is_delegated_to_answered_and_cancelled() {
    for binding in ["JSONRPC", "HTTP+JSON"] {
        let db = Db::postgres();
        let (_booker, url) = booker(&db, binding).await;
        let (worker, client) = (lead(&db, Remote::new("far", &url)).await, db.client().await);
        begin(&client, "a", "Book a seat").await;
        let asked = request(&client).await;
        assert_eq!(
            (asked.title.as_deref(), asked.input.as_str()),
            (Some("far asks: Shall I book seat 12?"), r#"{"reply":"Yes."}"#)
        );
        worker.drain().await.unwrap();
        client.decide(asked.id, Decision::Modify).input(&json!({"reply": "Seat 14"})).await.unwrap();
        let _worker = lead(&db, Remote::new("far", &url)).await;
        assert_eq!(answer(&client, "a").await, "Booked: Seat 14");

        begin(&client, "b", "Book another").await;
        request(&client).await;
        client.cancel("b").await.unwrap();
        assert_eq!(
            soon(client.result::<Json>("b")).await.map_err(|error| error.to_string().contains("cancelled")),
            Err(true)
        );
        assert_eq!(notes(&db), ["task: Book a seat", "reply: Seat 14", "task: Book another", "cancelled"]);
        let direct = client.start("boss.remote.far", &AgentInput::from("Book")).await.unwrap().result().await;
        assert_contains(direct.unwrap_err().to_string(), "from its agent alone");
        assert_verifies(&client).await;
    }
}

#[tokio::test]
async fn a_send_whose_answer_is_lost_is_found_again_or_is_in_doubt() {
    for can_list in [true, false] {
        let db = Db::postgres();
        let ((_booker, target), lost) = (booker(&db, "JSONRPC").await, Arc::new(AtomicBool::new(false)));
        // It passes everything on, but the first send's answer never comes back.
        let proxy = Hosted::new(async |own| {
            let (far, own) = (User::new(&target, ""), own.to_owned());
            Router::new().fallback(async move |method: Method, uri: axum::http::Uri, body: String| {
                let passed = far.request(method, uri.path()).header("a2a-version", "1.0").body(body.clone());
                let text = Answer::to(passed).await.text.replace(&far.url, &own);
                let drops = (body.contains("SendMessage") && !lost.swap(true, Ordering::SeqCst))
                    || (body.contains("ListTasks") && !can_list);
                if drops { String::new() } else { text }
            })
        });
        let proxy = proxy.await;
        let (_worker, client) = (lead(&db, Remote::new("far", &proxy.url)).await, db.client().await);
        begin(&client, "a", "Book a seat").await;
        if can_list {
            client.decide(request(&client).await.id, Decision::Reject).comment("Too dear").await.unwrap();
            assert_eq!(answer(&client, "a").await, "Booked: No. Too dear");
        } else {
            let doubts = format!("select id from @run where reason = '{}'", Reason::RecoveryRequiresHitl);
            until(async || db.sql(&doubts).await.unwrap().len() == 1).await;
        }
        assert_eq!(notes(&db).iter().filter(|note| note.starts_with("task")).count(), 1);
    }
}

#[tokio::test]
async fn another_waypost_gets_our_decision_on_its_exact_input_and_keeps_its_own_strict_requests() {
    let (db, far_db, world) = (Db::sqlite(), Db::postgres(), World::default());
    let far = site(&far_db, team(&world)).await;
    std::fs::write(db.path("token"), token(&far.client, "partner", &["starter"]).await).unwrap();
    let remote = Remote::new("far", &format!("{}/agents/lead/a2a", far.host.url))
        .token(Secret::file(db.path("token")));
    let (_worker, client) = (lead(&db, remote).await, db.client().await);
    begin(&client, "a", &pay("pay", u64::MAX)).await;
    let asked = request(&client).await;
    assert_eq!(asked.input.decode::<Value>().unwrap(), order(u64::MAX));
    client.decide(asked.id, Decision::Modify).input(&order(u64::MAX - 1)).await.unwrap();
    assert_contains(answer(&client, "a").await, "paid 18446744073709551614");

    begin(&client, "b", &pay("pay_more", 2)).await;
    let approver = far.client.clone().with_token(&token(&far.client, "bob", &["finance"]).await);
    approver.decide(request(&far.client).await.id, Decision::Approve).await.unwrap();
    assert_eq!(answer(&client, "b").await, "paid 2");
    assert_eq!(db.sql("select decision from @decisions").await.unwrap(), ["modify"]);
}
