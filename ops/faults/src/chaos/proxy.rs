//! A loopback proxy whose connections can be cut or stalled.

use std::io::Result;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

#[derive(Clone, Copy)]
struct Route {
    port: u16,
    stalled: bool,
    /// Connections from before the last cut are closed.
    cuts: u64,
}

/// It passes connections on to a port on loopback, until it is dropped.
pub struct Proxy {
    port: u16,
    route: watch::Sender<Route>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// A proxy to this port.
    pub async fn to(port: u16) -> Result<Self> {
        let (listener, route) = (
            TcpListener::bind("127.0.0.1:0").await?,
            watch::Sender::new(Route { port, stalled: false, cuts: 0 }),
        );
        let (port, routes) = (listener.local_addr()?.port(), route.subscribe());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass_on(client, routes.clone()));
            }
        });
        Ok(Self { port, route, task })
    }

    /// The address of the database behind it.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// Closes every connection, and sends new ones to `port`. With 0, they are closed at once.
    pub fn cut_to(&self, port: u16) {
        self.route.send_modify(|route| (route.port, route.cuts) = (port, route.cuts + 1));
    }

    /// While it is stalled, connections stay open and nothing passes.
    pub fn stall(&self, stalled: bool) {
        self.route.send_modify(|route| route.stalled = stalled);
    }
}

async fn pass_on(mut client: TcpStream, mut routes: watch::Receiver<Route>) -> Result<()> {
    let Route { port, cuts, .. } = *routes.borrow();
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let mut copying = std::pin::pin!(copy_bidirectional(&mut client, &mut server));
    loop {
        let route = *routes.borrow_and_update();
        tokio::select! {
            ended = &mut copying, if !route.stalled && route.cuts == cuts => return ended.map(drop),
            Ok(()) = routes.changed(), if route.cuts == cuts => {}
            else => return Ok(()),
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
        self.cut_to(0);
    }
}
