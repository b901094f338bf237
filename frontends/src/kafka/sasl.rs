//! SaslHandshake and SaslAuthenticate: all that a connection can do before it has logged in, beside ApiVersions.
//!
//! A stranger gets a few small requests and a few seconds, and none of the memory that users share. A connection logs
//! in once, and its login has no lifetime.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use rangelog_access::{Gate, Hash, Principal};
use rangelog_protocol::{ErrorKind, Result as Outcome};
use rangelog_runtime::network::Stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{
    Call, Frontend,
    code::Code,
    connection::{Closed, Parting, frame_size},
    requests::{API_VERSIONS, Request, listed_versions},
    wire::{Encode, Writer, messages},
};

const SASL_HANDSHAKE: i16 = 17;
const SASL_AUTHENTICATE: i16 = 36;
/// `None` is for the one that sends the password as it is.
const MECHANISMS: [(&str, Option<Hash>); 3] =
    [("SCRAM-SHA-512", Some(Hash::Sha512)), ("SCRAM-SHA-256", Some(Hash::Sha256)), ("PLAIN", None)];

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_FRAME_BYTES: usize = 8 << 10;

messages! { Decode:
    struct SaslHandshakeRequest { mechanism: String }
    struct SaslAuthenticateRequest { token: Bytes }
}

messages! { Encode:
    struct SaslHandshakeResponse { error: Code, mechanisms: Vec<String> }
    struct SaslAuthenticateResponse { error: Code, message: Option<String>, token: Bytes, _lifetime_ms: i64 [1..] }
}

/// Comes too late, or to a node that is open.
pub(super) async fn late_handshake(_: &Call, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse { error: Code::IllegalSaslState, mechanisms: Vec::new() }
}

pub(super) async fn late_token(_: &Call, _: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    let message = Some("this connection has logged in already, or this node was started without --auth".to_owned());
    SaslAuthenticateResponse { error: Code::IllegalSaslState, message, ..Default::default() }
}

pub(super) async fn log_in(
    frontend: &Frontend,
    stream: &mut Stream,
    from: SocketAddr,
    parting: &mut Parting,
) -> Result<Principal, Closed> {
    let login = Login { gate: &frontend.gate, stream, from, parting, is_bare: false }.run();
    let login = frontend.draining.run_until_cancelled(timeout(LOGIN_TIMEOUT, login)).await;
    login.and_then(Result::ok).unwrap_or(Err(Closed::Quietly))
}

struct Login<'a> {
    gate: &'a Gate,
    stream: &'a mut Stream,
    from: SocketAddr,
    parting: &'a mut Parting,
    /// After version 0 of the handshake, tokens travel with only their length.
    is_bare: bool,
}

impl Login<'_> {
    async fn run(mut self) -> Result<Principal, Closed> {
        let (gate, from, mechanism) = (self.gate, self.from, self.handshake().await?);
        let (token, response) = self.token().await?;
        let Some(hash) = mechanism else {
            let outcome = match plain_credentials(&token) {
                Some((name, password)) => gate.log_in(from, name, password.as_bytes()).await,
                None => Err(gate.turn_away(from, "the PLAIN message is malformed, or acts for another user")),
            };
            return self.answer(response, outcome.map(|who| (who, String::new()))).await;
        };
        let challenge = gate.challenge(from, hash, &token).await.map(|it| {
            let message = it.message().to_owned();
            (it, message)
        });
        let challenge = self.answer(response, challenge).await?;
        let (token, response) = self.token().await?;
        self.answer(response, gate.prove(from, challenge, &token).await).await
    }

    async fn handshake(&mut self) -> Result<Option<Hash>, Closed> {
        let Request { version, mut body, response, .. } = loop {
            let request = self.request(&[API_VERSIONS, SASL_HANDSHAKE]).await?;
            if request.api.key == SASL_HANDSHAKE {
                break request;
            }
            self.parting.on_api_versions(request.version);
            self.respond(request.response, &listed_versions(request.version)).await?;
        };
        let wanted = body.read::<SaslHandshakeRequest>()?.mechanism;
        let found = MECHANISMS.into_iter().find(|(name, _)| *name == wanted);
        let error = if found.is_some() { Code::None } else { Code::UnsupportedSaslMechanism };
        let mechanisms = MECHANISMS.map(|(name, _)| name.to_owned()).into();
        self.respond(response, &SaslHandshakeResponse { error, mechanisms }).await?;
        self.is_bare = version == 0;
        found.map(|(_, hash)| hash).ok_or_else(|| self.turn_away("the client's SASL mechanism is not supported"))
    }

    /// The next token, and the response that is owed for it unless it is bare.
    async fn token(&mut self) -> Result<(Bytes, Option<Writer>), Closed> {
        if self.is_bare {
            return Ok((self.frame().await?, None));
        }
        let Request { mut body, response, .. } = self.request(&[SASL_AUTHENTICATE]).await?;
        Ok((body.read::<SaslAuthenticateRequest>()?.token, Some(response)))
    }

    /// Sends the token that comes with `outcome`, or its refusal.
    async fn answer<T>(&mut self, response: Option<Writer>, outcome: Outcome<(T, String)>) -> Result<T, Closed> {
        match (&outcome, response) {
            (Ok((_, token)), None) => {
                self.send(&[&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat()).await?
            }
            (Ok((_, token)), Some(response)) => {
                self.respond(response, &SaslAuthenticateResponse { token: token.clone().into(), ..Default::default() })
                    .await?;
            }
            // Clients take that code for final. A failure that may pass only closes the connection, and they try again.
            (Err(refusal), Some(response)) if refusal.kind() == ErrorKind::Unauthenticated => {
                let (error, message) = (Code::SaslAuthenticationFailed, Some(refusal.to_string()));
                self.respond(response, &SaslAuthenticateResponse { error, message, ..Default::default() }).await?;
            }
            (Err(_), _) => {}
        }
        outcome.map(|(outcome, _)| outcome).map_err(|_| Closed::Quietly)
    }

    async fn request(&mut self, allowed: &[i16]) -> Result<Request, Closed> {
        let request = Request::open(self.frame().await?).ok().filter(|request| allowed.contains(&request.api.key));
        request.ok_or_else(|| self.turn_away("a Kafka client has not logged in; its security.protocol must use SASL"))
    }

    async fn frame(&mut self) -> Result<Bytes, Closed> {
        let prefix = self.stream.read_u32().await.map_err(|_| Closed::Quietly)?;
        let mut frame = vec![0; frame_size(prefix, MAX_FRAME_BYTES).map_err(|why| self.turn_away(&why))?];
        self.stream.read_exact(&mut frame).await.map_err(|_| Closed::Quietly)?;
        Ok(frame.into())
    }

    async fn respond(&mut self, mut response: Writer, message: &(impl Encode + Sync)) -> Result<(), Closed> {
        response.write(message);
        self.send(&response.finish().concat()).await
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<(), Closed> {
        self.stream.write_all(bytes).await.map_err(|_| Closed::Quietly)?;
        self.stream.flush().await.map_err(|_| Closed::Quietly)
    }

    /// The audit log has the reason, and limits how often a stranger can write to it.
    fn turn_away(&self, why: &str) -> Closed {
        self.gate.turn_away(self.from, why);
        Closed::Quietly
    }
}

/// The name and the password in PLAIN's one message (RFC 4616).
fn plain_credentials(token: &[u8]) -> Option<(&str, &str)> {
    let (acting_as, rest) = str::from_utf8(token).ok()?.split_once('\0')?;
    rest.split_once('\0').filter(|(name, _)| acting_as.is_empty() || acting_as == *name)
}
