//! The messages of each SASL mechanism, for a first login and for a re-authentication alike.

use std::net::SocketAddr;

use rangelog_access::{Authenticator, Challenge, Hash, Principal};
use rangelog_protocol::{Error, Result};

/// The longest message, with the request around it.
pub(in crate::kafka) const MAX_MESSAGE_BYTES: usize = 16 << 10;
const INVALID_TOKEN: &str = r#"{"status":"invalid_token"}"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kafka) enum Mechanism {
    Scram(Hash),
    Plain,
    OAuthBearer,
}

const MECHANISMS: [(&str, Mechanism); 4] = [
    ("SCRAM-SHA-512", Mechanism::Scram(Hash::Sha512)),
    ("SCRAM-SHA-256", Mechanism::Scram(Hash::Sha256)),
    ("PLAIN", Mechanism::Plain),
    ("OAUTHBEARER", Mechanism::OAuthBearer),
];

/// The mechanisms that this node offers, with their names.
pub(super) fn offered(authenticator: &Authenticator) -> impl Iterator<Item = (&'static str, Mechanism)> {
    MECHANISMS.into_iter().filter(|&(_, mechanism)| mechanism != Mechanism::OAuthBearer || authenticator.takes_tokens())
}

/// A login that awaits the client's next message.
pub(in crate::kafka) enum Exchange {
    Begun(Mechanism),
    Challenged(Box<Challenge>),
    /// RFC 7628 has the client acknowledge that its token is bad, and only then does the login fail.
    Refused(Error),
}

pub(in crate::kafka) enum Progress {
    Continues(Exchange),
    LoggedIn(Principal),
}

impl Exchange {
    /// Takes the client's message, and gives the answer to it.
    pub async fn advance(
        self,
        authenticator: &Authenticator,
        from: SocketAddr,
        message: &[u8],
    ) -> Result<(Progress, String)> {
        let malformed =
            |name| authenticator.turn_away(from, &format!("the {name} message is malformed, or acts for another user"));
        match self {
            _ if message.len() > MAX_MESSAGE_BYTES => Err(malformed("SASL")),
            Self::Begun(Mechanism::Plain) => {
                let (name, password) = plain_credentials(message).ok_or_else(|| malformed("PLAIN"))?;
                Ok((Progress::LoggedIn(authenticator.log_in(from, name, password.as_bytes()).await?), String::new()))
            }
            Self::Begun(Mechanism::Scram(hash)) => {
                let challenge = authenticator.challenge(from, hash, message).await?;
                let answer = challenge.message().to_owned();
                Ok((Progress::Continues(Self::Challenged(Box::new(challenge))), answer))
            }
            Self::Challenged(challenge) => {
                let (who, answer) = authenticator.prove(from, *challenge, message).await?;
                Ok((Progress::LoggedIn(who), answer))
            }
            Self::Begun(Mechanism::OAuthBearer) => {
                let (acting_as, token) = bearer_credentials(message).ok_or_else(|| malformed("OAUTHBEARER"))?;
                match authenticator.log_in_by_token(from, token).await {
                    Ok(who) if acting_as.is_some_and(|name| who.name() != Some(&name)) => Err(malformed("OAUTHBEARER")),
                    Ok(who) => Ok((Progress::LoggedIn(who), String::new())),
                    Err(error) if error.kind().is_transient() => Err(error),
                    Err(refusal) => Ok((Progress::Continues(Self::Refused(refusal)), INVALID_TOKEN.to_owned())),
                }
            }
            Self::Refused(refusal) => Err(refusal),
        }
    }
}

/// The name and the password in PLAIN's one message (RFC 4616).
fn plain_credentials(message: &[u8]) -> Option<(&str, &str)> {
    let (acting_as, rest) = str::from_utf8(message).ok()?.split_once('\0')?;
    rest.split_once('\0').filter(|(name, _)| acting_as.is_empty() || acting_as == *name)
}

/// The user that the client means to be, if it says, and the token in OAUTHBEARER's first message (RFC 7628).
/// Other pairs, which Kafka calls extensions, are ignored.
fn bearer_credentials(message: &[u8]) -> Option<(Option<String>, &str)> {
    let (header, pairs) = str::from_utf8(message).ok()?.strip_suffix("\x01\x01")?.split_once(",\x01")?;
    let acting_as = match header.strip_prefix("n,").or_else(|| header.strip_prefix("y,"))? {
        "" => "",
        named => named.strip_prefix("a=")?,
    };
    let acting_as = (!acting_as.is_empty()).then(|| acting_as.replace("=2C", ",").replace("=3D", "="));
    let (scheme, token) = pairs.split('\x01').find_map(|pair| pair.strip_prefix("auth="))?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| (acting_as, token.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_found_among_other_pairs() {
        let parsed = |message: &'static str| bearer_credentials(message.as_bytes());
        assert_eq!(parsed("n,,\x01auth=Bearer a.b.c\x01\x01"), Some((None, "a.b.c")));
        assert_eq!(
            parsed("n,a=CN=3Da=2CO=3Db,\x01host=node\x01auth=bearer  t\x01trace=1,2\x01\x01"),
            Some((Some("CN=a,O=b".to_owned()), "t"))
        );
        for message in [
            "",
            "\x01",
            "n,,\x01auth=Bearer t\x01",
            "n,,\x01auth=Basic t\x01\x01",
            "n,,\x01xauth=Bearer t\x01\x01",
            "n,app,\x01auth=Bearer t\x01\x01",
            "p=tls-unique,,\x01auth=Bearer t\x01\x01",
        ] {
            assert_eq!(parsed(message), None, "{message:?}");
        }
    }
}
