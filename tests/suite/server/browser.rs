//! The console in Chromium. `tests/browser` has the steps, and with `SCREENSHOTS=FOLDER` keeps a picture of each page.

use waypost::agent::AgentInput;
use waypost::server::Oidc;

use super::operations::listening;
use super::*;

const MARKUP: &str =
    "<img src=x onerror=\"document.title='hacked'\"></textarea><script>document.title='hacked'</script>";

fn node(script: &str) -> tokio::process::Command {
    let mut node = tokio::process::Command::new("node");
    node.arg(format!("{}/tests/browser/{script}", env!("CARGO_MANIFEST_DIR")));
    node.env("NODE_PATH", tool("node/node_modules")).kill_on_drop(true);
    node
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn two_approvers_modify_a_payment_rule_on_its_doubt_and_watch_it_finish() {
    let (db, world, mut provider) = (Db::postgres(), World::default(), None);
    let worker = Worker::builder(db.store().await, workflows(&world)).start().await.unwrap();
    let client = worker.client().acting_as("billing");
    // As an application would mount it: under a path of its own router.
    let host = Hosted::new(async |url| {
        let (console, mut command) = (format!("{url}/flows"), node("provider.cjs"));
        command.arg(format!("{console}/sign-in/oidc/callback")).stdout(std::process::Stdio::null());
        let (_, issuer) = provider.insert(listening(command).await);
        let oidc =
            Oidc { client_secret: Some("a secret: 100% + more".into()), ..Oidc::new(issuer, "waypost") };
        Router::new().nest(
            "/flows",
            Server::builder(client.clone()).public_url(&console).oidc(oidc).build().unwrap().router(),
        )
    });
    let host = host.await;

    let hostile = json!({"payee": format!("{MARKUP}\u{202e}\u{200b}"), "amount": u64::MAX});
    client.start("payment", &order(48_000)).id("invoice-2041").await.unwrap();
    client.wait("invoice-2041").await.unwrap();
    client.start("payment", &hostile).id(MARKUP).await.unwrap();
    client.start(MARKUP, &hostile).await.unwrap();
    client.start("helper", &AgentInput::from(MARKUP)).id("chat").await.unwrap();
    for id in [MARKUP, "chat"] {
        client.wait(id).await.unwrap();
    }
    async fn long(run: &Run, (): ()) -> Result<()> {
        futures::future::join_all((0..2500).map(|at| run.evidence("note", "A note", &at))).await;
        Ok(())
    }
    let other = db.worker(Registry::new(()).workflow("long", long)).await;
    other.client().start("long", &()).id("long").await.unwrap().result().await.unwrap();

    client.set_queue(waypost::Queue::new(MARKUP).concurrency(4)).await.unwrap();
    client
        .set_schedule(waypost::Schedule::new(MARKUP, "0 0 29 2 *", "same", &1).zone("Europe/Paris"))
        .await
        .unwrap();

    let mut steps = node("console.cjs");
    steps.env("CONSOLE", format!("{}/flows", host.url)).env("MARKUP", MARKUP);
    steps
        .env("APPROVER", token(&client, "treasurer", &["finance"]).await)
        .env("ADMIN", token(&client, MARKUP, &["admin"]).await);
    soon(Output::of(&mut steps)).await.exits(0);

    assert_eq!(client.result::<String>("invoice-2041").await.unwrap(), "receipt-77");
    assert_eq!(world.keys("paid"), ["42000"]);
    let deciders = db.sql("select actor || ' ' || decision from @decisions where authenticated and run = 'invoice-2041' order by decided");
    assert_eq!(
        deciders.await.unwrap(),
        ["treasurer approve", "controller@example.com modify", "treasurer approve"]
    );
    assert_verifies(&client).await;
}
