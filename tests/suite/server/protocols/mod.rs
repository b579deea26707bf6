//! Exposed agents, with the protocols' official clients. `tests/clients` has the programs that drive those.

mod a2a;
mod agui;
mod remote;

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};
use waypost::agent::{Message, Paths};

use super::operations::listening;
use super::*;

fn script(program: impl AsRef<std::ffi::OsStr>, name: &str) -> Command {
    let mut command = Command::new(program);
    command.arg(format!("{}/tests/clients/{name}", env!("CARGO_MANIFEST_DIR")));
    command.env("NODE_PATH", tool("node/node_modules")).kill_on_drop(true);
    command
}

/// A program that answers each line of JSON with another.
struct Driver(
    ChildStdin,
    Lines<BufReader<ChildStdout>>,
    #[expect(dead_code, reason = "it is held to be killed")] Process,
);

impl Driver {
    fn new(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self(
            child.stdin.take().unwrap(),
            BufReader::new(child.stdout.take().unwrap()).lines(),
            Process(child),
        )
    }

    async fn ask(&mut self, call: Value) -> Value {
        self.0.write_all(format!("{call}\n").as_bytes()).await.unwrap();
        self.next().await
    }

    async fn next(&mut self) -> Value {
        serde_json::from_str(&soon(self.1.next_line()).await.unwrap().unwrap()).unwrap()
    }
}

/// The example's server, in a process of its own.
async fn support(db: &Db) -> (Process, String) {
    listening(db.example("support", &["serve", "--listen", "127.0.0.1:0"])).await
}

/// It calls the tool that the user names, with the arguments after the name, and then says the result.
fn obedient(name: &str) -> Agent<World> {
    let model = ScriptedModel::with(|request| {
        Ok(match &**request.messages.last().unwrap() {
            Message::User(text) => match text.split_once(' ') {
                Some(("recall", _)) => Reply::say(serde_json::to_string(request.messages).unwrap()),
                Some((tool, arguments)) if arguments.starts_with('{') => {
                    Reply::call(tool, serde_json::from_str(arguments).unwrap())
                }
                _ => Reply::say(text),
            },
            Message::Tool { content, .. } => Reply::say(content),
            Message::Assistant(_) => unreachable!(),
        })
    });
    let pay = |name| {
        Tool::new(name, "Pays.", async |step: Step<World>, Payment { amount, .. }| {
            step.app().note("paid", &amount.to_string());
            Ok(format!("paid {amount}"))
        })
    };
    let strict = pay("pay_more").approval(Approval::by("finance"));
    let lose = Tool::new("lose", "Loses.", async |_, _: Payment| Err::<(), _>(Error::unknown("no answer")))
        .no_approval();
    Agent::new(name).model(model).tool(pay("pay")).tool(strict).tool(lose)
}

fn team(world: &World) -> Workflows {
    let agents = [obedient("lead").teammate("clerk").exposed(), obedient("clerk").exposed()];
    agent::register(Registry::new(world.clone()), agents).unwrap().into()
}

async fn site(db: &Db, workflows: Workflows) -> Site {
    let worker = Worker::builder(db.store().await, workflows.clone()).start().await.unwrap();
    let server = Server::builder(worker.client()).workflows(workflows).build().unwrap();
    let host = Hosted::new(async |_| server.router()).await;
    Site { host, server, client: worker.client(), _worker: worker }
}

fn pay(tool: &str, amount: u64) -> String {
    format!("{tool} {}", order(amount))
}

fn delegate(teammate: &str, instruction: &str) -> String {
    format!("teammate_{teammate}_delegate {}", json!({"instruction": instruction}))
}

#[tokio::test]
async fn an_agent_is_served_at_its_own_paths_under_any_prefix_and_a_bad_path_is_refused() {
    let db = Db::sqlite();
    let client = db.client().await;
    let build = |agui: &str, a2a: &str| {
        let paths = Paths { agui: Some(agui.into()), a2a: Some(a2a.into()) };
        let agents = agent::register(
            Registry::new(World::default()),
            [obedient("lead").exposed_at(paths), obedient("hidden")],
        );
        Server::builder(client.clone()).workflows(agents.unwrap()).build()
    };
    for (agui, a2a, cause) in [
        ("chat", "/a", "each after a slash"),
        ("/{x}", "/a", "letters"),
        ("/v1/x", "/a", "routes there"),
        ("/a/b", "/a", "another agent"),
    ] {
        assert_contains(build(agui, a2a).err().unwrap().to_string(), cause);
    }
    let host =
        Hosted::new(async |_| Router::new().nest("/app", build("/chat", "/peer").unwrap().router())).await;
    let nobody = User::new(&host.url, "");
    for (path, status) in [
        ("/app/chat", 401),
        ("/app/peer", 401),
        ("/app/peer/message:send", 401),
        ("/app/agents/lead/agui", 404),
        ("/app/agents/hidden/agui", 404),
    ] {
        nobody.post(path, "{}").await.is(status);
    }
    let card = nobody.get("/app/peer/.well-known/agent-card.json").await.is(200);
    let urls = card["supportedInterfaces"].as_array().unwrap().iter().map(|way| way["url"].as_str().unwrap());
    assert_eq!(Vec::from_iter(urls), [&format!("{}/app/peer", host.url); 2], "gRPC cannot be under a path");
}
