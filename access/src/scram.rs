//! The server's side of SCRAM (RFC 5802), without channel binding, which Kafka's clients do not use.

use base64::{Engine, prelude::BASE64_STANDARD};
use rangelog_cluster::{Credential, Hash};
use rangelog_peer::messages::control::ScramKeys;
use subtle::ConstantTimeEq;

/// A client's first message.
pub(crate) struct ClientFirst<'a> {
    pub name: String,
    /// What says that there is no channel binding. The last message repeats it.
    header: &'a str,
    bare: &'a str,
    nonce: &'a str,
}

impl<'a> ClientFirst<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let message = str::from_utf8(message).ok()?;
        let (acting_as, bare) = message.strip_prefix("n,").or_else(|| message.strip_prefix("y,"))?.split_once(',')?;
        let mut attributes = bare.split(',');
        let name = attributes.next()?.strip_prefix("n=")?;
        let nonce = attributes.next()?.strip_prefix("r=")?;
        let is_itself = acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name);
        let name = name.replace("=2C", ",").replace("=3D", "=");
        is_itself.then_some(Self { name, header: &message[..message.len() - bare.len()], bare, nonce })
    }

    /// There is at least one credential. If none is for this mechanism, the client is shown another's salt and fails.
    pub fn challenge(self, hash: Hash, credentials: &[Credential], own_nonce: &str) -> Challenge {
        let fitting = credentials.iter().find(|credential| credential.hash == hash);
        let Credential { salt, iterations, .. } = fitting.unwrap_or(&credentials[0]);
        let keys = fitting.map_or_else(|| vec![ScramKeys::default()], |it| it.valid_keys().cloned().collect());
        let nonce = format!("{}{own_nonce}", self.nonce);
        let message = format!("r={nonce},s={},i={iterations}", BASE64_STANDARD.encode(salt));
        let binding = BASE64_STANDARD.encode(self.header);
        let client_first = self.bare.to_owned();
        Challenge { name: self.name, keys, hash, binding, nonce, client_first, message }
    }
}

/// A SCRAM login that awaits the client's proof.
pub struct Challenge {
    pub(crate) name: String,
    keys: Vec<ScramKeys>,
    hash: Hash,
    binding: String,
    nonce: String,
    client_first: String,
    message: String,
}

impl Challenge {
    /// What the client is to be sent.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The keys that the client's proof is right for, if any, and the server's own proof.
    pub(crate) fn verify(&self, answer: &[u8]) -> Option<(ScramKeys, String)> {
        self.keys.iter().find_map(|keys| self.verify_with(keys, answer).map(|proof| (keys.clone(), proof)))
    }

    fn verify_with(&self, keys: &ScramKeys, answer: &[u8]) -> Option<String> {
        let (signed, proof) = str::from_utf8(answer).ok()?.rsplit_once(",p=")?;
        let mut attributes = signed.split(',');
        let binding = attributes.next()?.strip_prefix("c=")?;
        let nonce = attributes.next()?.strip_prefix("r=")?;
        // Older librdkafka puts its own nonce in front once more.
        if binding != self.binding || !nonce.ends_with(&self.nonce) {
            return None;
        }
        let transcript = [&self.client_first, &self.message, signed].join(",");
        let mask = self.hash.sign(&keys.stored_key, transcript.as_bytes());
        let proof = BASE64_STANDARD.decode(proof).ok().filter(|proof| proof.len() == mask.as_ref().len())?;
        let client_key = Vec::from_iter(proof.iter().zip(mask.as_ref()).map(|(proof, mask)| proof ^ mask));
        bool::from(self.hash.digest(&client_key).as_ref().ct_eq(&keys.stored_key))
            .then(|| format!("v={}", BASE64_STANDARD.encode(self.hash.sign(&keys.server_key, transcript.as_bytes()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // The exchange in section 3 of RFC 7677.
    const OWN_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const ANSWER: &str =
        "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    fn challenge(password: &str, own_nonce: &str) -> Challenge {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let client_first = ClientFirst::parse(b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO").unwrap();
        let keys = Hash::Sha256.derive(password.as_bytes(), &salt, 4096);
        let credential = Credential { hash: Hash::Sha256, salt: salt.into(), iterations: 4096, keys, old_keys: None };
        client_first.challenge(Hash::Sha256, &[credential], own_nonce)
    }

    #[test]
    fn the_published_exchange_succeeds_and_no_change_to_it_does() {
        let right = challenge("pencil", OWN_NONCE);
        assert_eq!(right.verify(ANSWER.as_bytes()).unwrap().1, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        for at in 0..ANSWER.len() {
            let mut changed = ANSWER.as_bytes().to_vec();
            changed[at] ^= 1;
            assert_eq!((right.verify(&changed), right.verify(&ANSWER.as_bytes()[..at])), (None, None), "{at}");
        }
    }

    #[test]
    fn a_proof_is_good_for_one_password_and_one_exchange() {
        assert_eq!(challenge("crayon", OWN_NONCE).verify(ANSWER.as_bytes()), None);
        assert_eq!(challenge("pencil", "later").verify(ANSWER.as_bytes()), None);
    }

    #[test]
    fn nobody_logs_in_on_behalf_of_another_or_with_what_is_not_supported() {
        assert_eq!(ClientFirst::parse(b"y,a=app,n=app,r=1,extension=x").unwrap().name, "app");
        assert_eq!(ClientFirst::parse(b"n,,n=CN=3Da=2CO=3D=3D2C,r=1").unwrap().name, "CN=a,O==2C");
        for message in ["n,a=admin,n=app,r=1", "p=tls-unique,,n=app,r=1", "n,,m=must,n=app,r=1", "n,,n=app", ""] {
            assert!(ClientFirst::parse(message.as_bytes()).is_none(), "{message}");
        }
    }
}
