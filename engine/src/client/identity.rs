//! Who a client acts as: a name, a token, a session, or someone whom the application has authenticated.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{Client, ClientError};
use crate::admin::{Admin, Token};
use crate::log::{Actor, Digest};

#[derive(Clone)]
pub(super) enum Identity {
    Given(Actor),
    /// By the hash of its secret.
    Token(Digest),
    /// By the hash of its secret.
    Session(Digest),
}

/// Whom a session is for. One that was opened with a token ends with it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Holder {
    Token(u64),
    Actor(Actor),
}

pub(super) fn hash(secret: &str) -> Digest {
    Digest(Sha256::digest(secret.trim()).into())
}

pub(super) fn new_secret(prefix: &str) -> String {
    format!("{prefix}_{}", hex::encode(rand::random::<[u8; 32]>()))
}

impl Client {
    /// Logs what this client does under `name`, marked as asserted. The default is `app`.
    #[must_use]
    pub fn acting_as(self, name: &str) -> Self {
        self.with_actor(Actor::asserted(name))
    }

    /// Acts as someone whom the application has authenticated itself. Approval policies believe it.
    #[must_use]
    pub fn with_actor(self, actor: Actor) -> Self {
        Self { identity: Identity::Given(actor), ..self }
    }

    /// Acts as the holder of a token. It is checked at each call, so revoking it takes effect at once.
    #[must_use]
    pub fn with_token(self, secret: &str) -> Self {
        Self { identity: Identity::Token(hash(secret)), ..self }
    }

    /// Acts as the holder of a [session](Self::open_session). It is checked at each call.
    #[must_use]
    #[doc(hidden)]
    pub fn with_session(self, secret: &str) -> Self {
        Self { identity: Identity::Session(hash(secret)), ..self }
    }

    /// Who this client's calls are logged as.
    pub async fn actor(&self) -> Result<Actor, ClientError> {
        if let Identity::Given(actor) = &self.identity {
            return Ok(actor.check().map(|()| actor.clone())?);
        }
        Ok(Box::pin(self.authenticate()).await?.1)
    }

    /// Gives a secret that stands for this client's actor, in any process, for as long as `life`.
    #[doc(hidden)]
    pub async fn open_session(&self, life: Duration) -> Result<String, ClientError> {
        let holder = match self.authenticate().await? {
            (Some(token), _) => Holder::Token(token),
            (None, _) => Holder::Actor(self.actor().await?),
        };
        let (secret, holder) = (new_secret("wps"), serde_json::to_string(&holder).unwrap_or_default());
        self.store().office()?.open_session(hash(&secret), holder, life).await?;
        Ok(secret)
    }

    /// Ends the session that has this secret.
    #[doc(hidden)]
    pub async fn close_session(&self, secret: &str) -> Result<(), ClientError> {
        Ok(self.store().office()?.close_session(hash(secret)).await?)
    }

    /// The actor, and the id of the token that proves it.
    async fn authenticate(&self) -> Result<(Option<u64>, Actor), ClientError> {
        match &self.identity {
            Identity::Given(actor) => Ok((None, actor.clone())),
            Identity::Token(hash) => self.holder_of(|admin| admin.by_secret.get(&hash.0).copied()).await,
            Identity::Session(hash) => {
                let holder = self.store().office()?.session(*hash).await?;
                match holder.and_then(|holder| serde_json::from_str(&holder).ok()) {
                    Some(Holder::Actor(actor)) => Ok((None, actor)),
                    Some(Holder::Token(id)) => self.holder_of(|_| Some(id)).await,
                    None => Err(ClientError::BadToken { why: "the session has ended".into() }),
                }
            }
        }
    }

    async fn holder_of(
        &self,
        find: impl FnOnce(&Admin) -> Option<u64>,
    ) -> Result<(Option<u64>, Actor), ClientError> {
        let check = |admin: &Admin, now| match find(admin).and_then(|id| admin.tokens.get(&id)) {
            None => Err("it is not one of this database's".into()),
            Some(token) if token.revoked => Err("it has been revoked".into()),
            Some(token) if token.expires_at <= now => Err(format!("it expired at {}", token.expires_at)),
            Some(Token { id, name, roles, service, .. }) => {
                let (name, roles) = (Arc::clone(name), roles.clone());
                Ok((Some(*id), Actor { name, authenticated: true, service: *service, roles }))
            }
        };
        self.read_admin(check).await?.map_err(|why| ClientError::BadToken { why })
    }
}
