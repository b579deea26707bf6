//! Agent files and the real MCP servers that `ops/test` installs.

use std::process::Stdio;

use waypost::agent::{Effects, McpServer, Provider, ToolMeta};
use waypost::{Decision, Need};

use super::servers::{Act, KEY, Server};
use super::*;

fn server(name: &str) -> String {
    tool(&format!("node/node_modules/.bin/mcp-server-{name}"))
}

/// Writes an agent's file, whose model reads a note with this text and repeats it. The model must be kept.
pub async fn file_that_reads(db: &Db, text: &'static str) -> (String, impl Sized + use<>) {
    std::fs::write(db.path(text), text).unwrap();
    let acts =
        vec![Act::Call(vec![("files__read_text_file", json!({"path": db.path(text)}))]), Act::Say(text)];
    let model = Server::start(Provider::OpenAi, acts).await;
    let (url, command) = (&model.url, server("filesystem"));
    let file = format!(
        "name = 'notes'\n[model]\nurl = '{url}'\nname = 'm'\napi_key_env = 'MODEL_KEY'\n\
         [mcp.files]\ncommand = ['{command}', '.']\n[mcp.files.tools.read_text_file]\neffects = 'read_only'\n"
    );
    std::fs::write(db.path("notes.toml"), file).unwrap();
    ("notes.toml".into(), model)
}

fn harmless() -> ToolMeta {
    ToolMeta { effects: Effects::ReadOnly, ..ToolMeta::default() }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_agent_file_drives_the_filesystem_server_through_an_approval_and_a_restart() {
    let db = Db::sqlite();
    std::fs::create_dir(db.path("notes")).unwrap();
    std::fs::write(db.path("notes/a.txt"), "milk\n").unwrap();
    let path = db.path("notes/a.txt");
    let edit = json!({"path": path, "edits": [{"oldText": "milk", "newText": "oat milk"}]});
    let acts = vec![
        Act::Call(vec![("files__read_text_file", json!({"path": path}))]),
        Act::Call(vec![("files__edit_file", edit)]),
        Act::Say("Done \u{1b}[2J"),
    ];
    let model = Server::start(Provider::OpenAi, acts).await;
    let file = format!(
        "\u{feff}name = 'notes'\r\ninstructions = 'Keep notes.'\n[model]\nprovider = 'openai'\nurl = '{}'\nname = 'm'\napi_key_env = 'MODEL_KEY'\n\
         [mcp.files]\ncommand = ['{}', 'notes']\n[mcp.files.tools.read_text_file]\neffects = 'read_only'\n",
        model.url,
        server("filesystem")
    );
    std::fs::write(db.path("notes.toml"), &file).unwrap();
    let run = async |args: &[&str]| {
        soon(Output::of(
            db.command(&[&["agent", "run", "notes.toml", "--id", "r"], args].concat()).env("MODEL_KEY", KEY),
        ))
        .await
    };

    let parked = run(&["--instruction", "Make it oat milk."]).await.exits(3).stdout;
    ["files__read_text_file succeeded", "-milk\n+oat milk", "agent run notes.toml --id r"]
        .iter()
        .for_each(|part| assert_contains(&parked, part));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "milk\n");
    db.cli(&["decide", db.cli(&["approvals", "--json"]).await.json()["id"].as_str().unwrap(), "approve"])
        .await
        .exits(0);
    let last = run(&["--json"]).await.exits(0).lines().pop().unwrap();
    assert_eq!((&last["kind"], &last["payload"]["tool_calls"]), (&json!("final"), &json!(2)));
    assert_eq!((std::fs::read_to_string(&path).unwrap(), model.bodies().len()), ("oat milk\n".into(), 3));
    assert_contains(run(&[]).await.exits(0).stdout, r"Done \u001b[2J");

    std::fs::write(db.path("notes.toml"), file.replace("effects =", "efects =")).unwrap();
    run(&[]).await.refuses(1, "notes.toml: line 11: unknown field `efects`");
    std::fs::write(db.path("notes.toml"), "name = 'a'\n[model]\nname = 'm'\napi_key_env = 'sk-pasted'")
        .unwrap();
    assert!(!run(&[]).await.refuses(1, "not the key itself").stderr.contains("sk-pasted"));
    db.cli(&["worker", "--agent", "absent.toml"]).await.refuses(1, "absent.toml: ");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_dead_server_is_named_and_the_command_gives_up_with_the_run_kept() {
    let db = Db::sqlite();
    let model = Server::start(Provider::OpenAi, vec![]).await;
    let file = format!(
        "name = 'a'\n[model]\nname = 'm'\nurl = '{}'\n[mcp.files]\ncommand = ['./absent-server']\n",
        model.url
    );
    std::fs::write(db.path("a.toml"), file).unwrap();
    let output = soon(db.cli(&["agent", "run", "a.toml", "--instruction", "go"])).await.exits(3);
    ["the MCP server files is not usable: could not start ./absent-server", "The run is kept"]
        .iter()
        .for_each(|part| assert_contains(&output.stdout, part));
}

#[tokio::test]
async fn what_a_dying_server_says_is_in_the_error_without_its_secret() {
    let db = Db::sqlite();
    std::fs::write(db.path("token"), "token-of-the-server").unwrap();
    let dying = McpServer::stdio("s", ["sh", "-c", "echo bad token $TOKEN >&2"])
        .env("TOKEN", agent::Secret::file(db.path("token")));
    let (_, client, _worker) = launch(&db, [Agent::new("a").model(ScriptedModel::new([])).mcp(dying)]).await;
    let errors = agent::yields(&client, "r", Position::default())
        .try_filter(|(_, item)| std::future::ready(matches!(item, Yield::Error { .. })));
    assert_contains(format!("{:?}", soon(Box::pin(errors).try_next()).await), "bad token [secret]");
}

#[tokio::test]
async fn a_server_gets_a_clean_environment_and_a_caller_can_only_pick_one_by_name() {
    let (db, seen) = (Db::sqlite(), Seen::default());
    let every = McpServer::stdio("every", [server("everything")]).tool("get-env", harmless());
    let (_, client, _worker) = launch(
        &db,
        [Agent::new("a")
            .model(seen.model([Reply::call("every__get-env", json!({})), Reply::say("done")]))
            .mcp(every)],
    )
    .await;
    soon(answer(&client, "r")).await.unwrap();
    assert!(seen.last()[2].contains("PATH") && !seen.last()[2].contains("DATABASE_URL"), "{:?}", seen.last());

    for (picked, cause) in [
        (json!([{"command": ["true"]}]), "a list of the names"),
        (json!(["true"]), "no MCP server \"true\" is configured"),
    ] {
        let input = json!({"instruction": "go", "metadata": {"mcp_servers": picked}});
        assert_contains(soon(client.start("a", &input).await.unwrap().result()).await.unwrap_err(), cause);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn lazy_tools_over_http_need_approval_whatever_they_claim_and_outlive_a_restart_of_their_server() {
    let (db, seen) = (Db::sqlite(), Seen::default());
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let serve = || {
        let mut command = tokio::process::Command::new(server("everything"));
        Process(
            command
                .arg("streamableHttp")
                .env("PORT", port.to_string())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()
                .unwrap(),
        )
    };
    let echo = json!({"tool_name": "every__echo", "arguments": {"message": "hello"}});
    let replies = [
        Reply::call("mcp_search_tools", json!({"query": "echo", "limit": 1})),
        Reply::call("mcp_call_tool", echo),
        Reply::say("done"),
    ];
    let every = McpServer::http("every", &format!("http://127.0.0.1:{port}/mcp")).lazy();
    let (_, client, _worker) = launch(&db, [Agent::new("a").model(seen.model(replies)).mcp(every)]).await;
    until(async || {
        client.show("r").await.unwrap().needs.iter().any(|need| matches!(need, Need::Retry { .. }))
    })
    .await;

    let first = serve();
    let asked = request(&client).await;
    assert_eq!(
        (asked.action.as_str(), asked.input.as_str()),
        ("every__echo@c0002p000", r#"{"message":"hello"}"#)
    );
    first.kill().await;
    let _second = serve();
    client.decide(asked.id, Decision::Approve).await.unwrap();
    assert_eq!(soon(client.wait("r")).await.unwrap().run.status, waypost::Status::Completed);
    assert!(
        seen.last()[2].contains("every__echo") && seen.last()[4].contains("Echo: hello"),
        "{:?}",
        seen.last()
    );
}
