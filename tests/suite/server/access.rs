//! Who may do what.

use super::*;

const ROLES: [&str; 6] = ["viewer", "starter", "operator", "auditor", "admin", "finance"];
const ANYONE: &str = "viewer starter operator auditor admin finance";
const READERS: &str = "viewer operator auditor admin";
const OPERATORS: &str = "operator admin";
const AUDITORS: &str = "auditor admin";

/// Each route, and the roles that get past its guard. The run is another starter's.
const ROUTES: &[(&str, &str)] = &[
    ("get /v1/me", ANYONE),
    ("post /v1/runs", "starter operator admin"),
    ("get /v1/runs", "viewer starter operator auditor admin"),
    ("get /v1/runs/{id}", READERS),
    ("get /v1/runs/{id}/wait", READERS),
    ("get /v1/runs/{id}/plan", READERS),
    ("get /v1/runs/{id}/log", READERS),
    ("get /v1/runs/{id}/stream", READERS),
    ("get /v1/runs/{id}/socket", READERS),
    ("get /v1/runs/{id}/verification", READERS),
    ("post /v1/runs/{id}/signals", OPERATORS),
    ("post /v1/runs/{id}/cancel", OPERATORS),
    ("post /v1/runs/{id}/pause", OPERATORS),
    ("post /v1/runs/{id}/resume", OPERATORS),
    ("post /v1/runs/{id}/rulings", OPERATORS),
    ("post /v1/runs/{id}/forks", OPERATORS),
    ("post /v1/batches", OPERATORS),
    ("get /v1/approvals", ANYONE),
    ("get /v1/approvals/{id}", "viewer operator auditor admin finance"),
    ("post /v1/approvals/{id}/decisions", "finance"),
    ("post /v1/runs/{id}/questions", OPERATORS),
    ("get /v1/runs/{id}/published", READERS),
    ("post /v1/callbacks", ANYONE),
    ("get /v1/queues", READERS),
    ("post /v1/queues", OPERATORS),
    ("get /v1/schedules", READERS),
    ("post /v1/schedules", OPERATORS),
    ("post /v1/schedules/{id}/pause", OPERATORS),
    ("post /v1/schedules/{id}/resume", OPERATORS),
    ("post /v1/schedules/{id}/remove", OPERATORS),
    ("get /v1/halts", READERS),
    ("post /v1/halts", OPERATORS),
    ("get /v1/check", OPERATORS),
    ("get /v1/verification", AUDITORS),
    ("get /v1/admin-log", AUDITORS),
    ("get /v1/runs/{id}/bundle", READERS),
    ("get /v1/evidence", READERS),
    ("get /v1/checkpoint", READERS),
    ("post /v1/erasures", "admin"),
    ("get /v1/holds", AUDITORS),
    ("post /v1/holds", "admin"),
    ("post /v1/holds/{id}/lift", "admin"),
];

const PAGES: &[(&str, &str)] = &[
    ("get /metrics", READERS),
    ("get /", ANYONE),
    ("get /approvals/{id}", ANYONE),
    ("post /approvals/{id}", "finance"),
    ("get /attention", ANYONE),
    ("get /attention/{id}", ANYONE),
    ("post /attention/{id}", OPERATORS),
    ("get /runs", "viewer starter operator auditor admin"),
    ("get /runs/{id}", READERS),
    ("post /runs/{id}", OPERATORS),
    ("get /overview", READERS),
    ("post /overview", OPERATORS),
    ("post /schedules", OPERATORS),
    ("get /evidence", READERS),
];

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_route_is_closed_without_a_credential_and_open_to_its_roles_alone() {
    let db = Db::postgres();
    let site = Site::open(&db).await;
    let (owner, nobody) = (site.user("owner", &["starter"]).await, User::new(&site.host.url, ""));
    owner.start("payment", "asking", json!({"payee": "canary", "amount": 1})).await;
    owner.start("same", "done", json!("canary")).await;
    let (request, _) = (request(&site.client).await.id.to_string(), owner.wait("done").await);

    site.client.set_schedule(waypost::Schedule::new("yearly", "0 0 1 1 *", "same", "canary")).await.unwrap();

    let document = nobody.get("/openapi.json").await.is(200);
    let mut documented: Vec<_> = (document["paths"].as_object().unwrap().iter())
        .flat_map(|(path, methods)| {
            methods.as_object().unwrap().keys().map(move |method| format!("{method} {path}"))
        })
        .collect();
    documented.retain(|route| ROUTES.iter().all(|(walked, _)| walked != route));
    assert!(documented.is_empty(), "{documented:?} must be added to the walk");

    let mut users = vec![("", nobody), ("", User::new(&site.host.url, "wp_wrong"))];
    for role in ROLES {
        users.push((role, site.user(role, &[role]).await));
    }
    for (route, allowed) in ROUTES.iter().chain(PAGES) {
        let (method, path) = route.split_once(' ').unwrap();
        let is_page = !path.starts_with("/v1") && path != "/metrics";
        let body = match path {
            _ if method == "get" => "",
            _ if is_page => "decision=defer&ruling=retry&command=cancel&halt=0&schedule=yearly&paused=true",
            "/v1/approvals/{id}/decisions" => r#"{"decision": "defer"}"#,
            "/v1/runs/{id}/rulings" => r#"{"ruling": "retry"}"#,
            _ => r#"{"unknown": 1}"#,
        };
        let path = path.replace("{id}", if path.contains("approvals") { &request } else { "done" });
        for (role, user) in &users {
            let answer =
                Answer::to(user.request(method.to_uppercase().parse().unwrap(), &path).body(body)).await;
            let expected: &[u16] = match *role {
                "" if is_page => &[303],
                "" => &[401],
                role if allowed.contains(role) => &[200, 303, 400, 409, 422],
                _ => &[403, 404],
            };
            assert!(expected.contains(&answer.status), "{route} as {role:?}: {answer:?}");
            assert!(!role.is_empty() || !is_page || answer.header("location").starts_with("/sign-in?next="));
            let may_know = !role.is_empty()
                && (READERS.contains(role)
                    || (*role == "finance" && (path.contains("approvals") || path == "/")));
            assert!(may_know || !answer.text.contains("canary"), "{route} as {role:?}: {}", answer.text);
            assert_contains(answer.header("content-security-policy"), "default-src 'none'");
        }
    }
}

on_both_stores! {
    async fn a_starter_has_its_own_runs_and_learns_nothing_of_others(db: Db) {
        let site = Site::open(&db).await;
        let (first, second) = (site.user("first", &["starter"]).await, site.user("second", &["starter"]).await);
        first.start("relay", "one", json!("canary")).await;
        second.start("nobody's", "two", json!(2)).await;
        site.client.clone().acting_as("second").start("relay", &3).id("asserted").await.unwrap();
        assert_eq!(ids(&first.get("/v1/runs").await.is(200)), ["one"]);
        assert_eq!(ids(&second.get("/v1/runs").await.is(200)), ["two"]);
        for id in ["one", "asserted", "none"] {
            second.get(&format!("/v1/runs/{id}")).await.refuses(404, &format!("there is no run {id}"));
        }
        for input in ["canary", "a guess"] {
            let probe = second.post("/v1/runs", json!({"workflow": "relay", "id": "one", "input": input})).await;
            assert_eq!(probe.is(409)["detail"], "the run id one is taken");
        }

        first.post("/v1/runs/one/signals", json!({"name": "go", "payload": 1})).await.is(200);
        let decisions = format!("/v1/approvals/{}/decisions", request(&site.client).await.id);
        assert!(ids(&second.get("/v1/approvals?run=one").await.is(200)).is_empty());
        second.post(&decisions, json!({"decision": "approve"})).await.refuses(403, "second is neither");
        assert_eq!(ids(&first.get("/v1/approvals").await.is(200)).len(), 1);
        first.post(&decisions, json!({"decision": "approve"})).await.is(200);
        assert_eq!(first.wait("one").await["output"], 1);
        second.post("/v1/runs/two/pause", "").await.refuses(403, "operator");
        second.post("/v1/runs/two/cancel", "").await.is(200);
    }

    async fn a_gated_doubt_is_for_its_approvers_and_no_other_doubt_is(db: Db) {
        let site = Site::open(&db).await;
        let people = [site.user("first", &["finance"]).await, site.user("second", &["finance"]).await];
        let (operator, done) = (site.user("operator", &["operator"]).await, json!({"ruling": "done", "result": "r-1"}));
        operator.start("payment", "p", order(5)).await;
        operator.start("doubt", "d", Value::Null).await;
        let decisions = format!("/v1/approvals/{}/decisions", request(&site.client).await.id);
        for person in &people {
            person.post(&decisions, json!({"decision": "approve"})).await.is(200);
        }
        until(async || operator.wait("p").await["reason"] == "recovery_requires_hitl").await;
        operator.wait("d").await;

        people[0].post("/v1/runs/d/rulings", json!({"ruling": "retry"})).await.refuses(403, "operator");
        operator.post("/v1/runs/p/rulings", &done).await.refuses(409, "the same people as the action's approval");
        let page = people[0].get("/attention").await.text;
        assert!(page.contains("transfer#1") && !page.contains("unsure#1") && !page.contains("quote#1"), "{page}");
        assert_contains(&people[0].post("/v1/runs/p/rulings", &done).await.is(200)["awaits"], "1 more");
        people[1].post("/v1/runs/p/rulings", &done).await.is(200);
        assert_eq!(site.client.result::<String>("p").await.unwrap(), "r-1");
    }

    async fn a_session_works_on_any_server_from_our_own_pages_until_it_or_its_token_ends(db: Db) {
        let (site, other) = (Site::open(&db).await, Site::open(&db).await);
        let (browser, secret) = (User::new(&site.host.url, ""), token(&site.client, "operator", &["operator"]).await);
        let sign_in = async |origin: &str, next: &str| {
            let form = [("token", &*secret), ("next", next)];
            Answer::to(browser.request(Method::POST, "/sign-in").header("origin", origin).form(&form)).await
        };
        assert_eq!(sign_in("http://elsewhere.test", "/").await.header("set-cookie"), "");
        for next in ["//elsewhere.test", "/\\elsewhere.test", "https://elsewhere.test", "/\t/elsewhere.test"] {
            assert_eq!(sign_in(&site.host.url, next).await.header("location"), "/inbox");
        }
        let signed_in = sign_in(&site.host.url, "/runs").await;
        let (cookie, attributes) = signed_in.header("set-cookie").split_once(';').unwrap();
        assert!(attributes.contains("HttpOnly; SameSite=Lax") && !cookie.contains(&secret));
        let as_browser = async |site: &Site, cookie: &str, path: &str, headers: &[(&str, &str)]| {
            let method = if path == "/v1/me" { Method::GET } else { Method::POST };
            let request = User::new(&site.host.url, "").request(method, path).header("cookie", format!("a=b; {cookie}"));
            let request = if path == "/v1/halts" { request.body(r#"{"all": true}"#) } else { request };
            Answer::to(headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))).await
        };
        assert_eq!(as_browser(&other, cookie, "/v1/me", &[]).await.is(200)["name"], "operator");
        User::new(&site.host.url, cookie.split_once('=').unwrap().1).get("/v1/me").await.is(401);

        let (ours, theirs) = (("origin", &*site.host.url), ("origin", &*other.host.url));
        for headers in [&[][..], &[theirs], &[("origin", "null")], &[("sec-fetch-site", "same-site"), ours]] {
            as_browser(&site, cookie, "/v1/halts", headers).await.refuses(403, "another origin");
            as_browser(&site, cookie, "/sign-out", headers).await.is(403);
        }
        assert!(site.client.halts().await.unwrap().is_empty());
        as_browser(&site, cookie, "/v1/halts", &[ours]).await.is(200);
        as_browser(&site, cookie, "/sign-out", &[ours]).await.is(303);
        as_browser(&other, cookie, "/v1/me", &[]).await.refuses(401, "the session has ended");

        let again = sign_in(&site.host.url, "/").await;
        site.client.revoke_tokens("operator", None).await.unwrap();
        as_browser(&other, again.header("set-cookie").split_once(';').unwrap().0, "/v1/me", &[]).await.refuses(401, "revoked");
    }
}

#[tokio::test]
async fn a_sign_in_link_works_once() {
    let db = Db::sqlite();
    let site = Site::open(&db).await;
    let browser = User::new(&site.host.url, "");
    assert_eq!(browser.get("/sign-in/link?code=").await.status, 401);
    let link = site.server.invite("founder");
    assert_eq!(browser.get(&format!("{link}x")).await.status, 401);
    assert_contains(browser.get(&link).await.header("set-cookie"), "waypost_session=wps_");
    let again = browser.get(&link).await;
    assert_eq!((again.status, again.header("set-cookie")), (401, ""));
}

#[tokio::test]
async fn a_starter_can_take_neither_anothers_conversation_nor_a_childs_id() {
    let (db, seen) = (Db::sqlite(), std::sync::Arc::new(std::sync::Mutex::new(Vec::new())));
    let lengths = seen.clone();
    let model = ScriptedModel::with(move |request| {
        Ok((lengths.lock().unwrap().push(request.messages.len()), Reply::say("ok")).1)
    });
    let worker = db.worker(agent::register(Registry::new(()), [Agent::new("a").model(model)]).unwrap()).await;
    let (first, second) =
        (person(&worker.client(), "first", &[]).await, person(&worker.client(), "second", &[]).await);
    let turn = async |who: &Client| {
        let run = who.start("a", &json!({"instruction": "go", "conversation_id": "shared"})).await.unwrap();
        (run.id().to_owned(), soon(run.result()).await.unwrap()).0
    };
    let secret = turn(&first).await;
    turn(&second).await;
    let links = waypost::RunFilter { workflow: Some("a.conversation".into()), ..Default::default() };
    let own = second.runs_page(links, None, 1).await.unwrap().items.remove(0).id;
    second.start("a.conversation", &secret).id(format!("{}2", own.strip_suffix('1').unwrap())).await.unwrap();
    turn(&second).await;
    assert_eq!(*seen.lock().unwrap(), [1, 1, 3]);
    assert_contains(
        second.start("a", &()).id(format!("r/~{}", "0".repeat(20))).await.unwrap_err(),
        "kept for the ids of child runs",
    );
}
