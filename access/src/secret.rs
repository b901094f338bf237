//! What is kept of a password: SCRAM's keys (RFC 5802), which also serve to check one that is sent as it is.

use std::num::NonZeroU32;

use rangelog_protocol::peer::control::{ScramKeys, Secret};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

/// A SCRAM client does this work at every login, and Kafka's refuse fewer than 4,096 rounds. Each secret stores its
/// count, so a later release may raise it.
const ITERATIONS: u32 = 8192;
const SALT_BYTES: usize = 24;

/// The hash function of a SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// That of SCRAM-SHA-256.
    Sha256,
    /// That of SCRAM-SHA-512.
    Sha512,
}

impl Hash {
    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    pub(crate) fn sign(self, key: &[u8], message: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message)
    }

    pub(crate) fn digest(self, bytes: &[u8]) -> digest::Digest {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
    }

    /// Empty for a decoy. No digest is empty, so nothing matches those.
    pub(crate) fn keys_of(self, secret: &Secret) -> ScramKeys {
        if self == Self::Sha256 { &secret.sha256 } else { &secret.sha512 }.clone().unwrap_or_default()
    }

    /// This is the slow step.
    fn derive(self, password: &[u8], secret: &Secret) -> ScramKeys {
        let (hmac, pbkdf2) = self.algorithms();
        let mut salted = vec![0; hmac.digest_algorithm().output_len()];
        let iterations = NonZeroU32::new(secret.iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(pbkdf2, iterations, &secret.salt, password, &mut salted);
        ScramKeys {
            stored_key: self.digest(self.sign(&salted, b"Client Key").as_ref()).as_ref().to_vec().into(),
            server_key: self.sign(&salted, b"Server Key").as_ref().to_vec().into(),
        }
    }
}

/// The secret of a new password.
pub(crate) fn fresh(password: &[u8]) -> Secret {
    salted(password, &unpredictable(), ITERATIONS)
}

pub(crate) fn salted(password: &[u8], salt: &[u8], iterations: u32) -> Secret {
    let blank = Secret { salt: salt.to_vec().into(), iterations, sha256: None, sha512: None };
    let [sha256, sha512] = [Hash::Sha256, Hash::Sha512].map(|hash| Some(hash.derive(password, &blank)));
    Secret { sha256, sha512, ..blank }
}

/// Stands in for the secret of a user who does not exist, so that a login does not tell who does.
pub(crate) fn decoy(key: &[u8], name: &str) -> Secret {
    let salt = Hash::Sha256.sign(key, name.as_bytes()).as_ref()[..SALT_BYTES].to_vec();
    Secret { salt: salt.into(), iterations: ITERATIONS, sha256: None, sha512: None }
}

/// The one of a user's secrets that `password` is for. They share a salt, so two take no longer to check than one.
pub(crate) fn matching<'a>(secrets: &'a [Secret], password: &[u8]) -> Option<&'a Secret> {
    let derived = Hash::Sha256.derive(password, secrets.first()?).stored_key;
    secrets.iter().find(|secret| derived.ct_eq(&Hash::Sha256.keys_of(secret).stored_key).into())
}

/// From the operating system, and not from the runtime, whose numbers a simulation seeds and clients get to see.
pub(crate) fn unpredictable() -> [u8; SALT_BYTES] {
    ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the system has random numbers").expose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(secret: &Secret, password: &[u8]) -> bool {
        matching(std::slice::from_ref(secret), password).is_some()
    }

    #[test]
    fn only_its_own_password_matches_a_secret_and_none_a_decoy() {
        let (secret, again) = (fresh(b"pencil"), fresh(b"pencil"));
        assert!(matches(&secret, b"pencil") && !matches(&secret, b"Pencil"));
        assert_ne!(secret.sha256, again.sha256);

        let decoy = decoy(b"key", "nobody");
        assert!(!matches(&decoy, b""));
        assert_eq!((decoy.salt.len(), decoy.iterations), (secret.salt.len(), secret.iterations));
    }
}
