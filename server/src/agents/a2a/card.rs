//! An agent's card. It needs no credential, since it is where a client learns which to bring.

use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use waypost_agent::Profile;

use super::parts::MODES;
use crate::server::App;

pub(super) fn serve(app: &App, agent: &Profile, request: &Parts) -> Response {
    let asked = request.headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let asked = asked.or(request.uri.authority().map(|host| host.as_str())).unwrap_or("localhost");
    let origin = app
        .public_url
        .as_ref()
        .map_or_else(|| format!("http://{asked}"), |url| url.origin().ascii_serialization());
    let (base, path) = (app.base(request), agent.paths.a2a.as_deref().unwrap_or_default());
    let interface =
        |binding, url: &str| json!({"url": url, "protocolBinding": binding, "protocolVersion": a2a::VERSION});
    let mut interfaces =
        ["JSONRPC", "HTTP+JSON"].map(|binding| interface(binding, &format!("{origin}{base}{path}"))).to_vec();
    // gRPC cannot be under a path, and whatever ends TLS in front may not pass it on.
    if let Some(address) =
        app.grpc_address.as_deref().or(origin.strip_prefix("http://").filter(|_| base.is_empty()))
    {
        let mut grpc = interface("GRPC", address);
        grpc["tenant"] = json!(agent.name);
        interfaces.push(grpc);
    }
    let or = |text: &str, otherwise: String| if text.is_empty() { otherwise } else { text.into() };
    let description = or(&agent.objective, format!("The agent {}.", agent.name));
    let skill = |kind, name: &str, about: &str| json!({"id": name, "name": name, "description": or(about, name.into()), "tags": [kind]});
    let mut skills = Vec::from_iter(agent.skills.iter().map(|(kind, name, about)| skill(*kind, name, about)));
    skills.extend(skills.is_empty().then(|| skill("agent", &agent.name, &description)));
    let card = json!({
        "name": agent.name,
        "description": description,
        "version": agent.version.as_deref().unwrap_or("1"),
        "supportedInterfaces": interfaces,
        "capabilities": {"streaming": true, "pushNotifications": false, "extendedAgentCard": false},
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
        "defaultInputModes": MODES,
        "defaultOutputModes": MODES,
        "skills": skills,
    });
    ([(header::CONTENT_TYPE, "application/json")], card.to_string()).into_response()
}
