use super::*;

const BINDINGS: [&str; 3] = ["JSONRPC", "HTTP+JSON", "GRPC"];

/// The official client, on one binding at a time.
struct Peer {
    driver: Driver,
    call: Value,
}

impl Peer {
    fn new(user: &User, agent: &str) -> Self {
        let call = json!({"url": format!("{}/agents/{agent}/a2a", user.url), "token": user.token});
        Self { driver: Driver::new(script(tool("python/bin/python"), "a2a_client.py")), call }
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        (self.call["method"], self.call["params"]) = (json!(method), params);
        let answer = self.driver.ask(self.call.clone()).await;
        self.call["streaming"] = json!(true);
        answer
    }

    async fn stream(&mut self, message: Value) -> Vec<Value> {
        let updates = self.call("send_message", json!({"message": message})).await;
        updates.as_array().unwrap_or_else(|| panic!("{updates}")).clone()
    }

    /// The task, or the error.
    async fn send(&mut self, message: Value) -> Value {
        self.call["streaming"] = json!(false);
        let answer = self.call("send_message", json!({"message": message})).await;
        answer.get(0).map_or(&answer, |only| &only["task"]).clone()
    }
}

fn message(part: Value) -> Value {
    json!({"messageId": uuid::Uuid::new_v4(), "role": "ROLE_USER", "parts": [part]})
}

fn text(text: &str) -> Value {
    message(json!({"text": text}))
}

fn about(task: &Value, mut message: Value) -> Value {
    message["taskId"] = task["id"].clone();
    message
}

fn decision(task: &Value, mut data: Value) -> Value {
    data["request"] = task["status"]["message"]["parts"][1]["data"]["request"].clone();
    about(task, message(json!({"data": data})))
}

#[track_caller]
fn is(task: &Value, state: &str) {
    assert_eq!(task["status"]["state"], format!("TASK_STATE_{state}"), "{task:#}");
}

#[track_caller]
fn fails(answer: &Value, error: &str) {
    assert_eq!(answer["error"], error, "{answer:#}");
}

fn answer(task: &Value) -> &Value {
    let artifacts = task["artifacts"].as_array().unwrap_or_else(|| panic!("{task:#}"));
    &artifacts.iter().find(|artifact| artifact["artifactId"] == "answer").unwrap()["parts"][0]["text"]
}

on_both_stores! {
    async fn the_official_client_goes_through_input_required_a_restart_and_an_edited_approval(db: Db) {
        let (client, (mut server, url)) = (db.client().await, support(&db).await);
        let mut peer = Peer::new(&User::new(&url, &token(&client, "shopper", &["starter"]).await), "support");
        for binding in BINDINGS {
            peer.call["binding"] = json!(binding);
            let updates = peer.stream(text("Order 17")).await;
            is(&updates[0]["task"], "SUBMITTED");
            is(&updates.last().unwrap()["statusUpdate"], "INPUT_REQUIRED");
            let tokens = updates.iter().filter_map(|update| update["artifactUpdate"]["artifact"]["parts"][0]["text"].as_str());
            assert_eq!(tokens.collect::<String>(), "That order can be refunded.");

            server.kill().await;
            let url;
            (server, url) = support(&db).await;
            peer.call["url"] = json!(format!("{url}/agents/support/a2a"));
            let task = peer.call("get_task", json!({"id": updates[0]["task"]["id"]})).await;
            assert_eq!(task["status"]["message"], updates.last().unwrap()["statusUpdate"]["status"]["message"]);
            let edited = decision(&task, json!({"decision": "modify", "input": {"order": 17, "cents": 1000}}));
            let updates = peer.stream(edited.clone()).await;
            let last = updates.last().unwrap();
            is(last.get("statusUpdate").unwrap_or(&last["task"]), "COMPLETED");
            let task = peer.call("get_task", json!({"id": task["id"], "historyLength": 1})).await;
            assert_eq!(answer(&task), "Refunded 1000 cents of order 17.");
            assert_eq!((task["artifacts"][1]["name"].as_str(), task["history"].as_array().unwrap().len()), (Some("refund"), 1));
            fails(&peer.send(edited).await, "UnsupportedOperationError");
        }
        assert_eq!(db.sql("select actor || ' ' || decision from @decisions").await.unwrap(), ["shopper modify"; 3]);
        assert_verifies(&client).await;
    }
}

#[tokio::test]
async fn every_binding_takes_each_decision_subscribes_lists_and_cancels() {
    let (db, world) = (Db::postgres(), World::default());
    let site = site(&db, team(&world)).await;
    let (mut peer, bob) =
        (Peer::new(&site.user("ann", &["starter"]).await, "lead"), site.user("bob", &["finance"]).await);
    for binding in BINDINGS {
        peer.call["binding"] = json!(binding);
        let mut ids = Vec::new();
        let mut begin = async |peer: &mut Peer, words: &str| {
            let mut message = text(words);
            message["contextId"] = json!(binding);
            let task = peer.send(message.clone()).await;
            is(&task, "INPUT_REQUIRED");
            assert_eq!((&peer.send(message).await["id"], &task["contextId"]), (&task["id"], &json!(binding)));
            ids.insert(0, task["id"].clone());
            task
        };
        let task = begin(&mut peer, &delegate("clerk", &pay("pay", 1))).await;
        fails(&peer.send(about(&task, text("yes"))).await, "InvalidParamsError");
        is(&peer.send(decision(&task, json!({"decision": "defer"}))).await, "INPUT_REQUIRED");
        let request = task["status"]["message"]["parts"][1]["data"]["request"].as_str().unwrap();
        assert_eq!(answer(&peer.send(about(&task, text(&format!("approve {request}")))).await), "paid 1");

        let task = begin(&mut peer, &pay("pay", 2)).await;
        let rejected = peer.send(decision(&task, json!({"decision": "reject", "comment": "too much"}))).await;
        assert_contains(answer(&rejected).as_str().unwrap(), "too much");

        let task = begin(&mut peer, &pay("pay", 3)).await;
        fails(
            &peer.send(decision(&task, json!({"decision": "modify", "input": order(u64::MAX)}))).await,
            "InvalidParamsError",
        );
        is(
            &peer
                .send(decision(
                    &task,
                    json!({"decision": "modify", "inputJson": order(u64::MAX).to_string()}),
                ))
                .await,
            "COMPLETED",
        );

        let task = begin(&mut peer, &pay("pay_more", 4)).await;
        fails(&peer.send(decision(&task, json!({"decision": "approve"}))).await, "InvalidParamsError");
        is(&peer.call("subscribe", json!({"id": task["id"]})).await["task"], "INPUT_REQUIRED");
        let request = task["status"]["message"]["parts"][1]["data"]["request"].as_str().unwrap();
        bob.post(&format!("/v1/approvals/{request}/decisions"), json!({"decision": "approve"})).await.is(200);
        is(&peer.driver.next().await.as_array().unwrap().last().unwrap()["statusUpdate"], "COMPLETED");
        fails(&peer.call("subscribe", json!({"id": task["id"]})).await, "UnsupportedOperationError");

        let task = begin(&mut peer, &pay("pay", 5)).await;
        is(&peer.send(decision(&task, json!({"decision": "cancel"}))).await, "CANCELED");

        let task = begin(&mut peer, &delegate("clerk", &pay("pay", 6))).await;
        let waiting = peer.call("list_tasks", json!({"status": "TASK_STATE_INPUT_REQUIRED"})).await;
        assert_eq!((&waiting["totalSize"], &waiting["tasks"][0]["id"]), (&json!(1), &task["id"]));
        is(&peer.call("cancel_task", json!({"id": task["id"]})).await, "CANCELED");
        fails(&peer.call("cancel_task", json!({"id": task["id"]})).await, "TaskNotCancelableError");

        let first = peer.call("list_tasks", json!({"contextId": binding, "pageSize": 4})).await;
        let rest = peer
            .call(
                "list_tasks",
                json!({"contextId": binding, "pageToken": first["nextPageToken"], "includeArtifacts": true}),
            )
            .await;
        let listed = [&first, &rest].into_iter().flat_map(|page| page["tasks"].as_array().unwrap());
        assert_eq!(
            (Vec::from_iter(listed.map(|task| task["id"].clone())), &first["totalSize"]),
            (ids, &json!(6))
        );
        assert_eq!(
            (first["tasks"][2].get("artifacts"), rest.get("nextPageToken"), answer(&rest["tasks"][1])),
            (None, None, &json!("paid 1"))
        );
        let since =
            json!({"contextId": binding, "statusTimestampAfter": first["tasks"][1]["status"]["timestamp"]});
        assert_eq!(peer.call("list_tasks", since).await["totalSize"], 2);
    }
    assert_eq!(world.keys("paid"), ["1", "18446744073709551615", "4"].repeat(3));
}

#[tokio::test]
async fn another_callers_task_does_not_exist_and_bad_calls_change_nothing() {
    let db = Db::postgres();
    let site = site(&db, team(&World::default())).await;
    let (ann, admin) = (site.user("ann", &["starter"]).await, site.user("root", &["admin"]).await);
    let mut peer = Peer::new(&ann, "lead");
    peer.call["binding"] = json!("GRPC");
    let (task, other) = (peer.send(text(&pay("pay", 1))).await, peer.send(text(&pay("pay", 2))).await);
    let counts = async || db.sql("select id || inbox from @run order by id").await.unwrap();
    let before = counts().await;
    for binding in BINDINGS {
        (peer.call["binding"], peer.call["token"]) = (json!(binding), json!(admin.token));
        for method in ["get_task", "cancel_task", "subscribe"] {
            fails(&peer.call(method, json!({"id": task["id"]})).await, "TaskNotFoundError");
        }
        fails(&peer.send(decision(&task, json!({"decision": "approve"}))).await, "TaskNotFoundError");
        assert_eq!(peer.call("list_tasks", json!({"contextId": task["contextId"]})).await.get("tasks"), None);
        peer.call["token"] = json!("wrong");
        let refused = peer.send(text("hi")).await.to_string();
        assert!(
            refused.contains("401")
                || refused.contains("UNAUTHENTICATED")
                || refused.contains("not accepted"),
            "{refused}"
        );

        peer.call["token"] = json!(ann.token);
        let with = |field: &str, value: &str| {
            let mut message = decision(&task, json!({"decision": "approve"}));
            message[field] = json!(value);
            message
        };
        for (message, error) in [
            (with("contextId", "another"), "InvalidParamsError"),
            (with("taskId", other["id"].as_str().unwrap()), "InvalidParamsError"),
            (with("taskId", ""), "InvalidParamsError"),
            (with("role", "ROLE_AGENT"), "InvalidParamsError"),
            (with("messageId", ""), "InvalidParamsError"),
            (with("taskId", "made-up"), "TaskNotFoundError"),
            (decision(&task, json!({"decision": "approve", "inptu": {}})), "InvalidParamsError"),
            (message(json!({"url": "http://127.0.0.1:1/x"})), "ContentTypeNotSupportedError"),
            (message(json!({"text": "<p>", "mediaType": "text/html"})), "ContentTypeNotSupportedError"),
        ] {
            fails(&peer.send(message).await, error);
        }
        for params in [json!({"pageSize": 101}), json!({"pageToken": "x"}), json!({"historyLength": -1})] {
            fails(&peer.call("list_tasks", params).await, "InvalidParamsError");
        }
        let push =
            peer.call("get_task_push_notification_config", json!({"taskId": task["id"], "id": "x"})).await;
        fails(&push, "PushNotificationNotSupportedError");
    }
    assert_eq!(counts().await, before);
}

#[tokio::test]
async fn the_wire_has_what_the_specification_requires() {
    let db = Db::sqlite();
    let site = site(&db, team(&World::default())).await;
    let ann = site.user("ann", &["starter"]).await;
    let rpc = async |version: &str, body: &str| {
        Answer::to(
            ann.request(Method::POST, "/agents/lead/a2a")
                .header("a2a-version", version)
                .body(body.to_owned()),
        )
        .await
        .is(200)
    };
    let call = |method: &str| json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": {}}).to_string();
    for (version, body, code) in [
        ("", call("ListTasks"), -32009),
        ("0.3", call("ListTasks"), -32009),
        ("1.1", call("ListTasks"), -32009),
        ("1.0", "{".into(), -32700),
        ("1.0", "[]".into(), -32600),
        ("1.0", call("Nothing"), -32601),
        ("1.0", call("SendMessage"), -32602),
        ("1.0", call("GetTask"), -32602),
        ("1.0", call("GetExtendedAgentCard"), -32004),
    ] {
        assert_eq!(rpc(version, &body).await["error"]["code"], code, "{version} {body}");
    }
    let empty = json!({"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0});
    assert_eq!(rpc("1.0.3", &call("ListTasks")).await["result"], empty);
    assert_eq!(ann.get("/agents/lead/a2a/tasks?A2A-Version=1.0").await.is(200), empty);
    let missing = ann.get("/agents/lead/a2a/tasks/x?A2A-Version=1.0").await.is(404);
    assert_eq!(missing["error"]["details"][0]["reason"], "TASK_NOT_FOUND");
    let nobody = User::new(&site.host.url, "");
    let refused = nobody.get("/agents/lead/a2a/tasks").await;
    assert_eq!(
        (&refused.is(401)["error"]["status"], refused.header("www-authenticate")),
        (&json!("UNAUTHENTICATED"), "Bearer")
    );
    site.user("vic", &["viewer"]).await.get("/agents/lead/a2a/tasks").await.is(403);

    let card = nobody.get("/agents/lead/a2a/.well-known/agent-card.json").await.is(200);
    let skills = card["skills"].as_array().unwrap().iter().map(|skill| skill["id"].as_str().unwrap());
    assert_eq!(Vec::from_iter(skills), ["pay", "pay_more", "lose", "teammate.clerk.delegate"]);

    // This task never ends or asks, so it comes back only if the caller does not wait.
    let send = json!({"message": text(&pay("lose", 1)), "configuration": {"returnImmediately": true, "historyLength": 0}});
    let sent =
        rpc("1.0", &json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": send}).to_string())
            .await;
    let task = &sent["result"]["task"];
    assert!(
        task.get("history").is_none() && task["status"]["timestamp"].as_str().unwrap().ends_with('Z'),
        "{task}"
    );
    site.client.wait(task["id"].as_str().unwrap()).await.unwrap();
    let blocked = ann
        .get(&format!("/agents/lead/a2a/tasks/{}?A2A-Version=1.0", task["id"].as_str().unwrap()))
        .await
        .is(200);
    is(&blocked, "WORKING");
    assert_contains(blocked["status"]["message"].to_string(), "held up (recovery_requires_hitl). no answer");
}
