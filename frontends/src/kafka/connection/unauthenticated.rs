//! All that a connection can do before it has logged in.
//!
//! Such a connection gets a few small requests and a few seconds, and none of the memory that users share. One listener
//! serves both `SASL_SSL` and `SSL`, so the first request after ApiVersions decides: SaslHandshake begins a login by
//! SASL, in which a certificate counts for nothing, and any other request is made in the name of the certificate.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use rangelog_access::{Authenticator, Principal};
use rangelog_runtime::{
    ConnectionSlot,
    network::{Certificate, Stream},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{
    Closed, Drain,
    incoming::{IDLE_TIMEOUT, frame_size},
};
use crate::kafka::{
    Frontend,
    requests::{API_VERSIONS, ApiVersionsRequest, Request, listed_versions},
    sasl::{
        Login, SASL_AUTHENTICATE, SASL_HANDSHAKE, SaslAuthenticateRequest, SaslAuthenticateResponse, accepted, choose,
        exchange::{Exchange, MAX_MESSAGE_BYTES, Progress},
        refused,
    },
    wire::{Encode, Writer},
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
const BEFORE_LOGIN: [i16; 2] = [API_VERSIONS, SASL_HANDSHAKE];

/// A connection that is ready to be served.
pub(in crate::kafka) struct Authenticated {
    pub who: Principal,
    pub login: Login,
    /// The start of its first request, if that has been read already.
    pub head: Vec<u8>,
}

pub(in crate::kafka) async fn log_in(
    frontend: &Frontend,
    stream: &mut Stream,
    from: SocketAddr,
    certificate: &Certificate,
    slot: &ConnectionSlot,
    drain: &mut Drain,
) -> Result<Authenticated, Closed> {
    if let Some(who) = frontend.authenticator.anonymous(from) {
        return Ok(Authenticated { who, login: Login::default(), head: Vec::new() });
    }
    let mut patience = LOGIN_TIMEOUT;
    // A client with a trusted certificate takes itself for logged in, and may have nothing to ask yet.
    if matches!(certificate, Certificate::Trusted(_)) {
        patience = IDLE_TIMEOUT;
        slot.welcome();
    }
    let arriving = Unauthenticated { authenticator: &frontend.authenticator, stream, from, drain }.log_in(certificate);
    let arrival = frontend.draining.run_until_cancelled(timeout(patience, arriving)).await;
    arrival.and_then(Result::ok).unwrap_or(Err(Closed::Quietly)).inspect(|_| slot.welcome())
}

struct Unauthenticated<'a> {
    authenticator: &'a Authenticator,
    stream: &'a mut Stream,
    from: SocketAddr,
    drain: &'a mut Drain,
}

impl Unauthenticated<'_> {
    async fn log_in(mut self, certificate: &Certificate) -> Result<Authenticated, Closed> {
        loop {
            let size = self.size().await?;
            let mut start = Vec::new();
            if !matches!(certificate, Certificate::None) && size >= 2 {
                let key = self.stream.read_i16().await.map_err(|_| Closed::Quietly)?;
                start.extend(key.to_be_bytes());
                if !BEFORE_LOGIN.contains(&key) {
                    let who = self.authenticator.log_in_by_certificate(self.from, certificate).await;
                    let head = [&size.to_be_bytes(), &start[..]].concat();
                    return Ok(Authenticated { who: who.map_err(|_| Closed::Quietly)?, login: Login::default(), head });
                }
            }
            let frame = self.frame(size, start).await?;
            let mut request = self.open(frame, &BEFORE_LOGIN)?;
            if request.api.key == SASL_HANDSHAKE {
                return self.log_in_by_sasl(request).await;
            }
            let software = request.body.read::<ApiVersionsRequest>().unwrap_or_default().software_name;
            self.drain.on_api_versions(request.version, &software);
            self.respond(request.response, &listed_versions(request.version)).await?;
        }
    }

    async fn log_in_by_sasl(mut self, mut handshake: Request) -> Result<Authenticated, Closed> {
        let (mechanism, listing) = choose(self.authenticator, &handshake.body.read()?);
        self.respond(handshake.response, &listing).await?;
        let mechanism = mechanism.ok_or_else(|| self.turn_away("the client's SASL mechanism is not supported"))?;
        let mut exchange = Exchange::Begun(mechanism);
        loop {
            let (message, response) = self.message(handshake.version).await?;
            match exchange.advance(self.authenticator, self.from, &message).await {
                Ok((Progress::Continues(next), answer)) => {
                    self.answer(response, accepted(answer, 0)).await?;
                    exchange = next;
                }
                Ok((Progress::LoggedIn(who), answer)) => {
                    let login = Login::new(self.authenticator, mechanism, &who);
                    self.answer(response, accepted(answer, login.lifetime_ms())).await?;
                    return Ok(Authenticated { who, login, head: Vec::new() });
                }
                Err(error) => {
                    if let Some((response, refusal)) = response.zip(refused(&error)) {
                        self.respond(response, &refusal).await?;
                    }
                    return Err(Closed::Quietly);
                }
            }
        }
    }

    /// The next message, and the response that is owed. After a handshake of version 0, messages have no headers.
    async fn message(&mut self, handshake_version: i16) -> Result<(Bytes, Option<Writer>), Closed> {
        let size = self.size().await?;
        let frame = self.frame(size, Vec::new()).await?;
        if handshake_version == 0 {
            return Ok((frame, None));
        }
        let Request { mut body, response, .. } = self.open(frame, &[SASL_AUTHENTICATE])?;
        Ok((body.read::<SaslAuthenticateRequest>()?.message, Some(response)))
    }

    async fn answer(&mut self, response: Option<Writer>, answer: SaslAuthenticateResponse) -> Result<(), Closed> {
        match response {
            Some(response) => self.respond(response, &answer).await,
            None => self.send(&[&(answer.message.len() as u32).to_be_bytes(), &answer.message[..]].concat()).await,
        }
    }

    async fn size(&mut self) -> Result<u32, Closed> {
        self.stream.read_u32().await.map_err(|_| Closed::Quietly)
    }

    /// Reads the rest of a frame that begins with `bytes`.
    async fn frame(&mut self, size: u32, mut bytes: Vec<u8>) -> Result<Bytes, Closed> {
        let read = bytes.len();
        bytes.resize(frame_size(size, MAX_MESSAGE_BYTES).map_err(|why| self.turn_away(&why))?, 0);
        self.stream.read_exact(&mut bytes[read..]).await.map_err(|_| Closed::Quietly)?;
        Ok(bytes.into())
    }

    fn open(&self, frame: Bytes, allowed: &[i16]) -> Result<Request, Closed> {
        let why = "a Kafka client has not logged in; it must use SASL, or show a certificate from --tls-client-ca";
        Request::open(frame).ok().filter(|it| allowed.contains(&it.api.key)).ok_or_else(|| self.turn_away(why))
    }

    async fn respond(&mut self, mut response: Writer, message: &(impl Encode + Sync)) -> Result<(), Closed> {
        response.write(message);
        self.send(&response.finish().concat()).await
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<(), Closed> {
        self.stream.write_all(bytes).await.map_err(|_| Closed::Quietly)?;
        self.stream.flush().await.map_err(|_| Closed::Quietly)
    }

    /// The audit log has the reason, and limits how often a client without a login can write to it.
    fn turn_away(&self, why: &str) -> Closed {
        self.authenticator.turn_away(self.from, why);
        Closed::Quietly
    }
}
