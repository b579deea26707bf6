//! What every command has: the database, the actor and somewhere to print.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::Arc;

use serde::Serialize;
use tempfile::TempDir;

use super::args::Global;
use super::failure::Failure;
use super::text::{ALARM, FAINT, NOTICE, Table, escape, quote};
use crate::store::Store;
use crate::{Client, Encrypted, Schema};

const DEFAULT_DB: &str = "sqlite://waypost.db";

pub struct Context {
    pub global: Global,
    opened: Option<Arc<dyn Store>>,
    scratch: Option<TempDir>,
}

impl Context {
    pub fn new(global: Global) -> Self {
        Self { global, opened: None, scratch: None }
    }

    /// The database that the user named, if any.
    pub fn named_db(&self) -> Option<String> {
        let variable = || std::env::var_os("WAYPOST_DB").map(|url| url.to_string_lossy().into_owned());
        self.global.db.clone().or_else(variable)
    }

    pub fn db(&self) -> String {
        self.named_db().unwrap_or_else(|| DEFAULT_DB.into())
    }

    /// A folder that lasts as long as the command.
    pub fn scratch(&mut self) -> Result<std::path::PathBuf, Failure> {
        let folder = self
            .scratch
            .take()
            .map_or_else(tempfile::tempdir, Ok)
            .map_err(Failure::io("make a temporary folder"))?;
        Ok(self.scratch.insert(folder).path().into())
    }

    /// A run always leaves a trace, so made-up ones go to a real database only if the flag itself says so.
    pub fn use_scratch_db_unless_flagged(&mut self) -> Result<bool, Failure> {
        let temporary = self.global.db.is_none();
        if temporary {
            self.global.db = Some(format!("sqlite://{}", self.scratch()?.join("waypost.db").display()));
        }
        Ok(temporary)
    }

    pub async fn store(&mut self, allowed: Schema) -> Result<Arc<dyn Store>, Failure> {
        if let Some(store) = &self.opened {
            return Ok(Arc::clone(store));
        }
        let keys =
            self.global.encryption_key.iter().map(|path| super::audit::keys::read("--encryption-key", path));
        let (keys, store) = (keys.collect::<Result<Vec<_>, _>>()?, crate::open(&self.db(), allowed).await?);
        let store = match allowed {
            _ if keys.is_empty() => store,
            Schema::Expect => Encrypted::open_to_read(store, keys).await?,
            Schema::Create | Schema::Migrate => Encrypted::open(store, keys).await?,
        };
        Ok(Arc::clone(self.opened.insert(store)))
    }

    pub async fn client(&mut self, allowed: Schema) -> Result<Client, Failure> {
        let token = std::env::var("WAYPOST_TOKEN").ok();
        if token.as_ref().is_some_and(|token| token.trim().is_empty()) {
            return Err(Failure::Usage(
                "WAYPOST_TOKEN is set but empty: give it a token, or unset it".into(),
            ));
        }
        if token.is_some() && self.global.actor.is_some() {
            return Err(Failure::Usage(
                "WAYPOST_TOKEN says who you are, so --as cannot: unset one of them".into(),
            ));
        }
        let client = Client::new(self.store(allowed).await?).max_payload(self.global.max_payload);
        let asserted = || {
            self.global.actor.clone().or_else(|| whoami::username().ok()).unwrap_or_else(|| "unknown".into())
        };
        Ok(match token {
            Some(token) => client.with_token(&token),
            None => client.acting_as(&asserted()),
        })
    }

    /// Asks a question, unless there is no terminal.
    pub async fn confirm(&self, question: &str, default: bool) -> Result<Option<bool>, Failure> {
        if !std::io::stdin().is_terminal() {
            return Ok(None);
        }
        self.say(format_args!("{question} {}", if default { "[Y/n]" } else { "[y/N]" }))?;
        // The runtime would wait for a blocking task of its own before it let Ctrl-C end the program.
        let (send, line) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || send.send(std::io::stdin().lines().next()));
        let line = line.await.ok().flatten();
        let answer = line
            .transpose()
            .map_err(Failure::io("read the answer"))?
            .map(|answer| answer.trim().to_lowercase());
        Ok(Some(
            answer.is_some_and(|answer| matches!(&*answer, "y" | "yes") || (default && answer.is_empty())),
        ))
    }

    /// Prints a line of JSON for each item, or a table.
    pub fn list<T: Serialize>(
        &self,
        items: &[T],
        if_none: &str,
        mut table: Table,
        row: impl Fn(&mut Table, &T),
    ) -> Result<(), Failure> {
        if self.global.json {
            return items.iter().try_for_each(|item| self.print_json(item));
        }
        items.iter().for_each(|item| row(&mut table, item));
        self.say(if items.is_empty() { if_none.into() } else { table.to_string() })
    }

    pub async fn finish(&mut self) {
        if let Some(store) = self.opened.take() {
            store.flush().await;
        }
    }

    /// Prints `value` under `--json`, and otherwise the lines that `for_people` makes.
    pub fn print<T: Serialize>(
        &self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<(), Failure> {
        if self.global.json { self.print_json(value) } else { self.say(for_people(value)) }
    }

    pub fn print_json(&self, value: &impl Serialize) -> Result<(), Failure> {
        let line = serde_json::to_string(value).map_err(std::io::Error::other)?;
        Ok(writeln!(std::io::stdout(), "{line}")?)
    }

    /// Prints text for people. Under `--json` it goes to stderr.
    pub fn say(&self, text: impl Display) -> Result<(), Failure> {
        Ok(if self.global.json {
            writeln!(anstream::stderr(), "{text}")
        } else {
            writeln!(anstream::stdout(), "{text}")
        }?)
    }

    pub fn warn(&self, text: impl Display) {
        let _ = writeln!(anstream::stderr(), "{NOTICE}{text}{NOTICE:#}");
    }

    pub fn complain(&self, failure: &Failure) {
        let _ = writeln!(anstream::stderr(), "{ALARM}error:{ALARM:#} {}", escape(&failure.to_string()));
    }

    /// A command to type next, for the same database unless its URL could hold a password.
    pub fn suggest(&self, words: &[&str]) -> String {
        let program =
            std::env::args_os().next().map_or("waypost".into(), |name| name.to_string_lossy().into_owned());
        let mut line =
            std::iter::once(&*program).chain(words.iter().copied()).map(quote).collect::<Vec<_>>().join(" ");
        if let Some(url) = &self.global.db {
            let credentials =
                url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map(|(user, _)| user);
            let secret = credentials.is_some_and(|user| user.contains(':'))
                || url.contains('%')
                || url.contains("password");
            line += &if secret { " --db URL".into() } else { format!(" --db {}", quote(url)) };
        }
        format!("  {FAINT}${FAINT:#} {line}")
    }
}
