//! A connection's login, how long it lasts, and its renewal by SaslHandshake and SaslAuthenticate (KIP-368).
//!
//! Invariant: a connection has one user for life. Once its login has expired, it is served nothing but a renewal. As
//! in Kafka that is checked when a request is taken, so one that is under way finishes, and a connection may be idle
//! past the expiry. A renewal waits for the answers to the produces before it, as any other request does.

pub(super) mod exchange;

use std::{mem, time::Duration};

use bytes::Bytes;
use rangelog_access::{Authenticator, Principal};
use rangelog_protocol::{Error, ErrorKind};
use tokio::time::Instant;

use self::exchange::{Exchange, Mechanism, Progress, offered};
use super::{Call, code::Code, wire::messages};

pub(super) const SASL_HANDSHAKE: i16 = 17;
pub(super) const SASL_AUTHENTICATE: i16 = 36;
/// The most by which waits for a quota put off a login's expiry.
const GRACE: Duration = Duration::from_secs(30);

messages! { Decode:
    struct SaslHandshakeRequest { mechanism: String }
    struct SaslAuthenticateRequest { message: Bytes }
}

messages! { Encode:
    struct SaslHandshakeResponse { error: Code, mechanisms: Vec<String> }
    struct SaslAuthenticateResponse { error: Code, why: Option<String>, message: Bytes, lifetime_ms: i64 [1..] }
}

/// The default is a login that lasts as long as its connection.
#[derive(Default)]
pub(super) struct Login {
    lifetime: Option<Lifetime>,
    stage: Stage,
}

#[derive(Clone, Copy)]
struct Lifetime {
    /// A renewal must use the same mechanism.
    mechanism: Mechanism,
    expires: Instant,
    /// What is left of [`GRACE`].
    grace: Duration,
}

#[derive(Default)]
enum Stage {
    #[default]
    LoggedIn,
    Renewing(Exchange),
    /// The connection ends after the answer.
    Refused,
    /// The renewal could not be judged. The connection ends with no answer, so that the client tries again.
    Abandoned,
}

impl Login {
    pub fn new(authenticator: &Authenticator, mechanism: Mechanism, who: &Principal) -> Self {
        let longest = authenticator.max_session().map(|limit| Instant::now() + limit);
        let expires = longest.into_iter().chain(who.expires()).min();
        Self { lifetime: expires.map(|expires| Lifetime { mechanism, expires, grace: GRACE }), stage: Stage::LoggedIn }
    }

    /// To a client, 0 means no limit.
    pub fn lifetime_ms(&self) -> i64 {
        let left = |lifetime: Lifetime| (lifetime.expires - Instant::now()).max(Duration::from_millis(1));
        self.lifetime.map_or(0, |lifetime| left(lifetime).as_millis() as i64)
    }

    /// Puts off the expiry after a wait for a quota, since a timely renewal may lie unread behind the produce.
    pub fn allow_for(&mut self, wait: Duration) {
        if let Some(lifetime) = &mut self.lifetime {
            let allowed = wait.min(lifetime.grace);
            lifetime.expires += allowed;
            lifetime.grace -= allowed;
        }
    }

    /// Fails, with the reason, if the connection may not make the request with this key.
    pub fn admit(&self, key: i16) -> Result<(), &'static str> {
        match self.stage {
            Stage::Renewing(_) if key != SASL_AUTHENTICATE => {
                Err("a request came in the middle of a re-authentication")
            }
            Stage::LoggedIn
                if key != SASL_HANDSHAKE && self.lifetime.is_some_and(|it| it.expires <= Instant::now()) =>
            {
                Err("its login has expired, and the client has not re-authenticated")
            }
            _ => Ok(()),
        }
    }

    /// Whether the connection is to end after the answer to the request that has just been handled.
    pub fn is_refused(&self) -> bool {
        matches!(self.stage, Stage::Refused)
    }

    /// Whether the connection is to end without that answer.
    pub fn is_abandoned(&self) -> bool {
        matches!(self.stage, Stage::Abandoned)
    }
}

/// Begins a renewal, which only a login with a lifetime has.
pub(super) async fn handshake(call: &mut Call, request: SaslHandshakeRequest) -> SaslHandshakeResponse {
    // After version 0, messages would travel without a request around them.
    let Some(lifetime) = call.login.lifetime.filter(|_| call.version > 0) else {
        return SaslHandshakeResponse { error: Code::IllegalSaslState, mechanisms: Vec::new() };
    };
    let authenticator = &call.frontend.authenticator;
    let (mechanism, response) = choose(authenticator, &request);
    call.login.stage = if mechanism == Some(lifetime.mechanism) {
        Stage::Renewing(Exchange::Begun(lifetime.mechanism))
    } else {
        authenticator.turn_away(call.who.address(), "a re-authentication cannot change the SASL mechanism");
        Stage::Refused
    };
    response
}

/// Goes on with a renewal.
pub(super) async fn authenticate(call: &mut Call, request: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    let (Stage::Renewing(exchange), Some(lifetime)) = (mem::take(&mut call.login.stage), call.login.lifetime) else {
        let why = Some("this connection has logged in already, or this node was started without --auth".to_owned());
        return SaslAuthenticateResponse { error: Code::IllegalSaslState, why, ..Default::default() };
    };
    let authenticator = &call.frontend.authenticator;
    let from = call.who.address();
    let error = match Box::pin(exchange.advance(authenticator, from, &request.message)).await {
        Ok((Progress::Continues(exchange), message)) => {
            call.login.stage = Stage::Renewing(exchange);
            return accepted(message, 0);
        }
        Ok((Progress::LoggedIn(who), message)) if who.name() == call.who.name() => {
            call.login = Login::new(authenticator, lifetime.mechanism, &who);
            call.who = who;
            return accepted(message, call.login.lifetime_ms());
        }
        Ok((Progress::LoggedIn(_), _)) => authenticator.turn_away(from, "a re-authentication cannot change the user"),
        Err(error) => error,
    };
    let refusal = refused(&error);
    call.login.stage = if refusal.is_some() { Stage::Refused } else { Stage::Abandoned };
    refusal.unwrap_or_default()
}

pub(super) fn choose(
    authenticator: &Authenticator,
    request: &SaslHandshakeRequest,
) -> (Option<Mechanism>, SaslHandshakeResponse) {
    let chosen = offered(authenticator).find(|(name, _)| *name == request.mechanism).map(|(_, mechanism)| mechanism);
    let error = if chosen.is_some() { Code::None } else { Code::UnsupportedSaslMechanism };
    let mechanisms = offered(authenticator).map(|(name, _)| name.to_owned()).collect();
    (chosen, SaslHandshakeResponse { error, mechanisms })
}

pub(super) fn accepted(message: String, lifetime_ms: i64) -> SaslAuthenticateResponse {
    SaslAuthenticateResponse { message: message.into(), lifetime_ms, ..Default::default() }
}

/// Clients take this response for final, so a transient failure gets none, and only closes the connection.
pub(super) fn refused(error: &Error) -> Option<SaslAuthenticateResponse> {
    (error.kind() == ErrorKind::Unauthenticated).then(|| SaslAuthenticateResponse {
        error: Code::SaslAuthenticationFailed,
        why: Some(error.to_string()),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_for_a_quota_puts_off_the_expiry_but_not_for_ever() {
        let lifetime = Lifetime { mechanism: Mechanism::Plain, expires: Instant::now() + GRACE / 10, grace: GRACE };
        let mut login = Login { lifetime: Some(lifetime), ..Login::default() };
        for is_admitted in [true, true, false] {
            tokio::time::advance(GRACE / 2).await;
            login.allow_for(GRACE / 2);
            assert_eq!(login.admit(0).is_ok(), is_admitted);
        }
    }
}
