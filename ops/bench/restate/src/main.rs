//! The workloads on Restate. This process serves the workflows, registers them at `RESTATE_ADMIN_URL`, and
//! calls them through `RESTATE_INGRESS_URL`.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use bench_load::{Options, Peer, Result};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, RequestBuilder};
use restate_sdk::prelude::*;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

const PROMISE: &str = "go";
const BACKLOG: u32 = 1024;
/// The ingress learns of a deployment a moment after the admin API accepts it.
const AFTER_REGISTERING: Duration = Duration::from_millis(500);

async fn add_one(context: &WorkflowContext<'_>, number: u64) -> HandlerResult<u64> {
    Ok(context.run(move || async move { Ok(number + 1) }).await?)
}

struct Chain;

#[restate_sdk::workflow]
impl Chain {
    #[handler]
    async fn run(&self, context: WorkflowContext<'_>, steps: u64) -> HandlerResult<u64> {
        let mut number = 0;
        for _ in 0..steps {
            number = add_one(&context, number).await?;
        }
        Ok(number)
    }
}

struct Waiter;

#[restate_sdk::workflow]
impl Waiter {
    #[handler]
    async fn run(&self, context: WorkflowContext<'_>, _input: u64) -> HandlerResult<u64> {
        let number = context.promise::<u64>(PROMISE).await?;
        add_one(&context, number).await
    }

    #[handler]
    async fn signal(&self, context: SharedWorkflowContext<'_>, number: u64) -> HandlerResult<()> {
        context.resolve_promise(PROMISE, number);
        Ok(())
    }
}

/// Serves both workflows on a free port of loopback, until the process ends.
fn serve() -> Result<SocketAddr> {
    let socket = TcpSocket::new_v4()?;
    // The SDK leaves Nagle's algorithm on, which would hold back Restate's small writes.
    socket.set_nodelay(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = socket.local_addr()?;
    let server = HttpServer::new(Endpoint::builder().bind(Chain).bind(Waiter).build());
    tokio::spawn(server.serve_with_cancel(socket.listen(BACKLOG)?, std::future::pending::<()>()));
    Ok(address)
}

async fn answer(request: RequestBuilder) -> Result<String> {
    let response = request.send().await?;
    let status = response.status();
    let body = response.text().await?;
    if !status.is_success() {
        return Err(format!("Restate answered {status}: {body}").into());
    }
    Ok(body)
}

struct Restate {
    http: Client,
    ingress: String,
    queued: bool,
}

impl Restate {
    async fn deploy(options: Options) -> Result<Self> {
        let admin = bench_load::variable("RESTATE_ADMIN_URL")?;
        let ingress = bench_load::variable("RESTATE_INGRESS_URL")?;
        let restate = Self { http: Client::builder().no_proxy().build()?, ingress, queued: options.queued };
        let deployment = json!({"uri": format!("http://{}", serve()?), "force": true});
        restate.post(format!("{admin}/deployments"), deployment).await?;
        tokio::time::sleep(AFTER_REGISTERING).await;
        Ok(restate)
    }

    async fn post(&self, url: String, body: Value) -> Result<String> {
        answer(self.http.post(url).header(CONTENT_TYPE, "application/json").body(body.to_string())).await
    }

    async fn invoke(&self, workflow: &str, id: &str, handler: &str, input: u64) -> Result<String> {
        self.post(format!("{}/{workflow}/{id}/{handler}", self.ingress), input.into()).await
    }

    /// Starts a run without awaiting its result.
    async fn submit(&self, workflow: &str, id: &str, input: u64) -> Result<()> {
        self.invoke(workflow, id, "run/send", input).await.map(drop)
    }

    async fn result(&self, workflow: &str, id: &str) -> Result<u64> {
        let url = format!("{}/restate/workflow/{workflow}/{id}/attach", self.ingress);
        Ok(answer(self.http.get(url)).await?.parse()?)
    }
}

impl Peer for Restate {
    type Waiter = String;

    fn label(&self) -> &'static str {
        if self.queued { "restate send+attach" } else { "restate call" }
    }

    async fn run_chain(&self, id: &str, steps: u64) -> Result<u64> {
        if self.queued {
            self.submit("Chain", id, steps).await?;
            self.result("Chain", id).await
        } else {
            Ok(self.invoke("Chain", id, "run", steps).await?.parse()?)
        }
    }

    async fn start_waiter(&self, id: &str) -> Result<String> {
        self.submit("Waiter", id, 0).await?;
        Ok(id.to_owned())
    }

    async fn signal(&self, id: String, number: u64) -> Result<u64> {
        // Both at once, so that Restate is not charged for a second round trip.
        let (_, result) =
            tokio::try_join!(self.invoke("Waiter", &id, "signal", number), self.result("Waiter", &id))?;
        Ok(result)
    }
}

async fn report() -> Result<String> {
    let options = Options::from_args()?;
    bench_load::measure(Restate::deploy(options).await?, options).await
}

#[tokio::main]
async fn main() -> ExitCode {
    bench_load::finish(report().await)
}
