//! Tokens, halts and the administrative log.

use serde_json::json;

use super::args::{HaltArgs, TokenCommand};
use super::context::Context;
use super::describe;
use super::failure::{Exit, Failure};
use super::text::{FAINT, PLAIN, Table, count, escape, relative};
use crate::{Schema, Timestamp, TokenSpec};

pub async fn token(context: &mut Context, command: TokenCommand) -> Result<Exit, Failure> {
    match command {
        TokenCommand::Create { name, role, service, expires_in } => {
            let is_miscased = |role: &&String| {
                **role != role.to_lowercase()
                    && ["viewer", "starter", "operator", "auditor", "admin"].contains(&&*role.to_lowercase())
            };
            if let Some(role) = role.iter().find(is_miscased) {
                context.warn(format_args!(
                    "The role {role} is not the built-in {}: case counts.",
                    role.to_lowercase()
                ));
            }
            let spec = role.iter().fold(
                if service { TokenSpec::service(&name) } else { TokenSpec::person(&name) },
                |spec, role| spec.role(role),
            );
            let issued = context
                .client(Schema::Create)
                .await?
                .create_token(expires_in.into_iter().fold(spec, TokenSpec::expires_in))
                .await?;
            context.print(&issued, |issued| issued.secret.clone())?;
            let expiry = relative(issued.token.expires_at);
            context.warn(format_args!(
                "This is shown once, and expires {expiry}. Its holder sets WAYPOST_TOKEN to it."
            ));
        }
        TokenCommand::List => {
            let tokens = context.client(Schema::Expect).await?.tokens().await?;
            context.list(
                &tokens,
                "No tokens.",
                Table::headed(&["ID", "NAME", "KIND", "ROLES", "STATE"]),
                |table, token| {
                    let state = match token.expires_at > Timestamp::wall_clock() {
                        _ if token.revoked => (FAINT, "revoked".into()),
                        true => (PLAIN, format!("expires {}", relative(token.expires_at))),
                        false => (FAINT, "expired".into()),
                    };
                    let cells = [
                        &*token.id.to_string(),
                        &token.name,
                        if token.service { "service" } else { "person" },
                        &token.roles.join(", "),
                        &state.1,
                    ];
                    table.row(cells.map(|text| (state.0, text)));
                },
            )?;
        }
        TokenCommand::Revoke { name, comment } => {
            let revoked =
                context.client(Schema::Create).await?.revoke_tokens(&name, comment.as_deref()).await?;
            context.print(&json!({"revoked": revoked}), |_| {
                format!("Revoked {}.", count(revoked as u64, "token"))
            })?;
        }
    }
    Ok(Exit::Done)
}

pub async fn halt(
    context: &mut Context,
    HaltArgs { workflow, action, lift, list, comment }: HaltArgs,
) -> Result<Exit, Failure> {
    let client = context.client(if list { Schema::Expect } else { Schema::Create }).await?;
    let (workflow, action, comment) = (workflow.as_deref(), action.as_deref(), comment.as_deref());
    if list {
        let table = Table::headed(&["HALT", "WORKFLOW", "ACTION", "BY", "SINCE", "WENT BACK IN TIME"]);
        context.list(&client.halts().await?, "No halt is in force.", table, |table, halt| {
            let [workflow, action] =
                [&halt.workflow, &halt.action].map(|name| name.as_deref().unwrap_or("(any)"));
            table.row(
                [
                    &*halt.id.to_string(),
                    workflow,
                    action,
                    &halt.by,
                    &relative(halt.since),
                    halt.rewound.as_deref().unwrap_or_default(),
                ]
                .map(|text| (PLAIN, text)),
            );
        })?;
        return Ok(Exit::Done);
    }
    let scope = format!(
        "{} in {}",
        action.map_or("every action with effects".into(), |name| format!("the action {name}")),
        workflow.map_or("every workflow".into(), |name| format!("the workflow {name}"))
    );
    let changed = if lift {
        client.lift_halt(workflow, action, comment).await?
    } else {
        client.halt(workflow, action, comment).await?
    };
    if lift && !changed {
        return Err(Failure::Refused(format!(
            "there is no halt on exactly {scope}; `halt --list` shows those in force"
        )));
    }
    let flags = [("--workflow", workflow), ("--action", action)]
        .into_iter()
        .filter_map(|(flag, name)| Some([flag, name?]))
        .flatten();
    let undo = context.suggest(&["halt", "--lift"].into_iter().chain(flags).collect::<Vec<_>>());
    let text = if lift {
        escape(&format!("Lifted the halt on {scope}."))
    } else {
        format!("{}\n{undo}", escape(&format!("Halted {scope}.")))
    };
    context.print(
        &json!({"workflow": workflow, "action": action, "halted": !lift, "changed": changed}),
        |_| text,
    )?;
    if let Some(name) = workflow.filter(|_| !lift)
        && !client.has_worker(name).await.unwrap_or(true)
    {
        context.warn(escape(&format!("No live worker has a workflow {name}: is it spelled right?")));
    }
    Ok(Exit::Done)
}

pub async fn restored(
    context: &mut Context,
    nothing_lost: Option<Option<String>>,
    comment: Option<&str>,
) -> Result<Exit, Failure> {
    let client = context.client(Schema::Expect).await?;
    let Some(run) = nothing_lost else {
        let runs = client.restored(comment).await?;
        let next = context.suggest(&["runs", "--reason", "recovery_requires_hitl"]);
        let text = format!(
            "Marked {} as suspect, and lifted any halt that workers set. Workers stop each at its next unsafe action, which may be days away, and it then shows here:\n{next}",
            count(runs, "open run")
        );
        return context.print(&json!({"runs": runs}), |_| text).map(|()| Exit::Done);
    };
    let changed = client.nothing_lost(run.as_deref(), comment).await?;
    let text = match (run, changed) {
        (None, true) => "Lifted the halt, and doubted nothing.",
        (None, false) => "No halt was in force, and workers will set none for what has happened so far.",
        (Some(_), true) => {
            "No more of its actions will be doubted. One that is in doubt still needs its ruling."
        }
        (Some(_), false) => "It has not been told of any restore, so nothing changed.",
    };
    context.print(&json!({"changed": changed}), |_| text.into()).map(|()| Exit::Done)
}

pub async fn log(context: &mut Context) -> Result<Exit, Failure> {
    let events = context.client(Schema::Expect).await?.admin_log().await?;
    events.iter().try_for_each(|event| context.print(event, describe::event)).map(|()| Exit::Done)
}
