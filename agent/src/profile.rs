//! What a server needs to know of an exposed agent.

use crate::Agent;
use crate::spec::delegate_tool;

/// The paths at which a server mounts an agent. A protocol with none is not served.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paths {
    /// For AG-UI.
    pub agui: Option<String>,
    /// For A2A.
    pub a2a: Option<String>,
}

/// An exposed agent, as others see it. It is [attached](waypost_engine::Workflows::attached) to its registry.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Profile {
    /// The name of its workflow.
    pub name: String,
    /// What it is for.
    pub objective: String,
    /// The `version` in its metadata.
    pub version: Option<String>,
    /// Where it is served.
    pub paths: Paths,
    /// The kind (`tool` or `teammate`), name and description of each thing that it can call.
    pub skills: Vec<(&'static str, String, String)>,
}

impl<A> Agent<A> {
    pub(crate) fn profile(&self) -> Option<Profile> {
        let tools = self.tools.iter().map(|tool| ("tool", tool.name.clone(), tool.description.clone()));
        let teammates = (self.teammates.iter()).map(|(name, objective)| {
            (
                "teammate",
                delegate_tool(name),
                format!("Gives a task to {name}. {objective}").trim_end().into(),
            )
        });
        Some(Profile {
            paths: self.paths.clone()?,
            name: self.name.clone(),
            objective: self.objective.clone(),
            version: self.metadata.get("version").and_then(|version| version.as_str()).map(String::from),
            skills: tools.chain(teammates).collect(),
        })
    }
}
