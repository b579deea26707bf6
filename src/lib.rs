#![doc = include_str!("../README.md")]

// The demo and the benchmarks are written as an application would write them.
extern crate self as waypost;

#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "cli")]
pub use cli::cli;
#[cfg(feature = "agent")]
pub use waypost_agent as agent;
pub use waypost_engine::*;
#[cfg(feature = "server")]
pub use waypost_server as server;
pub use waypost_storage::*;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/approvals.md")]
#[doc = include_str!("../docs/repair.md")]
#[doc = include_str!("../docs/deploys.md")]
#[doc = include_str!("../docs/audit.md")]
#[doc = include_str!("../docs/queues.md")]
#[doc = include_str!("../docs/talking.md")]
#[doc = include_str!("../docs/transactions.md")]
#[cfg_attr(feature = "server", doc = include_str!("../docs/server.md"))]
#[cfg_attr(feature = "agent", doc = include_str!("../docs/agents.md"))]
#[cfg_attr(feature = "a2a", doc = include_str!("../docs/a2a.md"))]
struct DocsCompile;
