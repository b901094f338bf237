//! The client's side of PLAIN and of SCRAM (RFC 5802).

use std::{ops::RangeInclusive, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use rangelog_cluster::Hash;
use rangelog_peer::messages::control::SourceSasl;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::Runtime;
use rangelog_wire::messages;
use subtle::ConstantTimeEq;
use tokio::time::Instant;

use super::connection::{Connection, requests};
use crate::conflict;

const PLAIN: &str = "PLAIN";
/// Fewer would let whoever poses as the source guess the password cheaply, and more would only burn time.
const ITERATIONS: RangeInclusive<u32> = 4096..=65_536;

messages! { Encode:
    struct HandshakeRequest { mechanism: String }
    struct AuthenticateRequest { message: Bytes }
}

messages! { Decode:
    struct HandshakeResponse { error: i16, mechanisms: Vec<String> }
    struct AuthenticateResponse { error: i16, why: String, message: Bytes, lifetime_ms: i64 [1..] }
}

requests! {
    17 SaslHandshake [1..=1] flexible 2: HandshakeRequest => HandshakeResponse;
    36 SaslAuthenticate [0..=2] flexible 2: AuthenticateRequest => AuthenticateResponse;
}

pub(super) fn check_mechanism(mechanism: &str) -> Result<()> {
    if mechanism == PLAIN || hash_of(mechanism).is_some() {
        return Ok(());
    }
    let why =
        format!("a mirror cannot log in by {mechanism:?}; use PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or a certificate");
    Err(ErrorKind::InvalidArgument.error(why))
}

fn hash_of(mechanism: &str) -> Option<Hash> {
    Hash::ALL.into_iter().find(|hash| hash.to_string() == mechanism)
}

pub(super) async fn log_in(runtime: &Runtime, connection: &mut Connection, login: &SourceSasl) -> Result<()> {
    let SourceSasl { mechanism, user, password } = login;
    let handshake = connection.call(&HandshakeRequest { mechanism: mechanism.clone() }).await?;
    if handshake.error != 0 {
        return Err(conflict(format!(
            "it takes no login by {mechanism} at this address, only {:?}",
            handshake.mechanisms
        )));
    }
    let Some(hash) = hash_of(mechanism) else {
        return say(connection, format!("\0{user}\0{password}")).await.map(drop);
    };
    let nonce = format!("{:016x}{:016x}", runtime.random(), runtime.random());
    let first = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
    let challenge = say(connection, format!("n,,{first}")).await?;
    let password = password.clone();
    let answer = runtime.blocking(move || answer(hash, &password, &nonce, &first, &challenge)).await;
    let (proof, expected) = answer.ok_or_else(|| conflict("its SCRAM challenge is malformed, or too weak"))?;
    let is_genuine = say(connection, proof).await?.ct_eq(expected.as_bytes());
    if is_genuine.into() { Ok(()) } else { Err(conflict("it has not proved that it knows the password")) }
}

async fn say(connection: &mut Connection, message: String) -> Result<Bytes> {
    let response = connection.call(&AuthenticateRequest { message: message.into() }).await?;
    if response.error != 0 {
        return Err(conflict(format!("it refuses the login: {:?}", response.why)));
    }
    // A new connection is opened in good time, which is simpler than to log in again on this one.
    let lifetime = u64::try_from(response.lifetime_ms).ok().filter(|&ms| ms > 0).map(Duration::from_millis);
    connection.expires = lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime / 2));
    Ok(response.message)
}

/// The client's last message, and the one that a genuine server answers it with.
fn answer(hash: Hash, password: &str, nonce: &str, first: &str, challenge: &[u8]) -> Option<(String, String)> {
    let challenge = str::from_utf8(challenge).ok()?;
    let mut attributes = challenge.split(',');
    let nonce = attributes.next()?.strip_prefix("r=").filter(|whole| whole.starts_with(nonce))?;
    let salt = BASE64_STANDARD.decode(attributes.next()?.strip_prefix("s=")?).ok()?;
    let iterations = attributes.next()?.strip_prefix("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;

    let salted = hash.salted(password.as_bytes(), &salt, iterations);
    let signed = format!("c=biws,r={nonce}");
    let transcript = format!("{first},{challenge},{signed}");
    let client_key = hash.sign(&salted, b"Client Key");
    let mask = hash.sign(hash.digest(client_key.as_ref()).as_ref(), transcript.as_bytes());
    let proof = Vec::from_iter(client_key.as_ref().iter().zip(mask.as_ref()).map(|(key, mask)| key ^ mask));
    let expected = hash.sign(hash.sign(&salted, b"Server Key").as_ref(), transcript.as_bytes());
    Some((format!("{signed},p={}", BASE64_STANDARD.encode(proof)), format!("v={}", BASE64_STANDARD.encode(expected))))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The exchange in section 3 of RFC 7677.
    #[test]
    fn the_published_challenge_gets_the_published_answer_and_a_weak_one_gets_none() {
        let challenge = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
        let answer = |challenge: &str| {
            answer(
                Hash::Sha256,
                "pencil",
                "rOprNGfwEbeRWgbNEkqO",
                "n=user,r=rOprNGfwEbeRWgbNEkqO",
                challenge.as_bytes(),
            )
        };
        let (proof, expected) = answer(challenge).unwrap();
        assert!(proof.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="), "{proof}");
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!([answer(&challenge.replace("4096", "1")), answer(&challenge.replace("rOpr", "xOpr"))], [None, None]);
    }
}
