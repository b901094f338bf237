//! Logins in which an authority vouches for a name: by a client's certificate, or by a provider's token.
//!
//! Invariant: neither is ever the first administrator, or an administrator who has a password. Whoever names accounts
//! at a provider knows nothing of this cluster's users, so by default neither is any user who has a password.

use std::{net::SocketAddr, time::Duration};

use rangelog_protocol::{
    ErrorKind, Result,
    access::{EVERYONE, check_user_name},
};
use rangelog_runtime::{Runtime, network::Certificate};
use tokio::time::Instant;

use super::Authenticator;
use crate::{
    NameRules, Principal, TokenSettings, certificate,
    principal::Proof,
    token::{Bearer, Tokens},
};

/// What a node takes for a login beside a password, and for how long.
#[derive(Clone, Debug, Default)]
pub struct LoginSettings {
    /// How a certificate's subject becomes a user's name.
    pub certificate_names: NameRules,
    /// Whose tokens count.
    pub tokens: TokenSettings,
    /// Whether a user who has a password, and is no administrator, may log in by a certificate or a token as well.
    pub mixed: bool,
    /// The longest that a login by SASL lasts unless it is renewed.
    pub max_session: Option<Duration>,
}

/// [`LoginSettings`] in force.
pub struct Logins {
    pub(super) settings: LoginSettings,
    tokens: Option<Tokens>,
}

impl Logins {
    /// Reads the keys for tokens, and follows them until the runtime stops.
    pub async fn start(runtime: &Runtime, settings: LoginSettings) -> Result<Self> {
        Ok(Self { tokens: Tokens::start(runtime, settings.tokens.clone()).await?, settings })
    }
}

impl Authenticator {
    /// Whether any token could be a login.
    pub fn takes_tokens(&self) -> bool {
        self.logins.tokens.is_some()
    }

    /// The longest that a login by SASL lasts unless it is renewed.
    pub fn max_session(&self) -> Option<Duration> {
        self.logins.settings.max_session
    }

    /// Logs in by what the client has shown in its TLS handshake, for as long as that connection lasts.
    pub async fn log_in_by_certificate(&self, from: SocketAddr, certificate: &Certificate) -> Result<Principal> {
        let name = match certificate {
            Certificate::Trusted(der) => certificate::name_of(der, &self.logins.settings.certificate_names),
            Certificate::Untrusted(why) => Err(why.clone()),
            Certificate::None => {
                let why = "this node needs a login; give a user and a password (--user and --password-file), \
                           or a token or a certificate if it takes those";
                return Err(self.turn_away(from, why));
            }
        };
        let name = name.map_err(|why| self.turn_away(from, &format!("the client's certificate is no login: {why}")))?;
        self.vouch(from, &name, None).await
    }

    /// Logs in by an access token. The principal [expires](Principal::expires) with it.
    pub async fn log_in_by_token(&self, from: SocketAddr, token: &str) -> Result<Principal> {
        let Some(tokens) = &self.logins.tokens else {
            return Err(self.turn_away(from, "this node takes no tokens, since it has no --oauth-jwks"));
        };
        match tokens.verify(token).await {
            Ok(Bearer { name, lifetime }) => self.vouch(from, &name, Some(Instant::now() + lifetime)).await,
            Err(error) if error.kind() == ErrorKind::Unauthenticated => Err(self.turn_away(from, error.message())),
            Err(error) => Err(error),
        }
    }

    /// A name that is no user's has the grants of everyone.
    async fn vouch(&self, from: SocketAddr, name: &str, expires: Option<Instant>) -> Result<Principal> {
        check_user_name(name).map_err(|error| self.turn_away(from, error.message()))?;
        if name == EVERYONE {
            return Err(self.turn_away(from, "'*' stands for every user, and nobody logs in by that name"));
        }
        self.realm.catch_up().await;
        self.readiness()?;
        if self.realm.needs_password(&self.realm.cluster.metadata(), name) {
            let why = format!("user {name} logs in only by password; use another name, or see --mixed-logins");
            self.realm.audit.refusal(Some(name), from, &why);
            return Err(ErrorKind::Unauthenticated.error(why));
        }
        Ok(Principal::user(self.realm.clone(), from, name, Proof::Vouched { expires }))
    }
}
