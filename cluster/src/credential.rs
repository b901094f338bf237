//! What is kept of a password: SCRAM's keys (RFC 5802), which also serve to check one that is sent as it is.

use std::{fmt, num::NonZeroU32, ops::RangeInclusive};

use bytes::Bytes;
use rangelog_peer::messages::control::{self as stored, ScramKeys, Secret};
use rangelog_protocol::{Error, ErrorKind, Result};
use ring::{digest, hmac, pbkdf2};

/// Kafka's limits. Its clients refuse fewer iterations, and any login attempt can cost a node this many.
const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
const SALT_BYTES: RangeInclusive<usize> = 1..=256;

/// The hash function of a SCRAM mechanism. The numbers are stored, and are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hash {
    /// For SCRAM-SHA-256.
    Sha256 = 1,
    /// For SCRAM-SHA-512.
    Sha512 = 2,
}

impl Hash {
    /// Every supported hash.
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    /// The hash with this number.
    pub fn numbered(number: i32) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|&it| it as i32 == number);
        found.ok_or_else(|| invalid("the SCRAM mechanisms are SCRAM-SHA-256 and SCRAM-SHA-512"))
    }

    /// HMAC.
    pub fn sign(self, key: &[u8], message: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message)
    }

    /// The hash itself.
    pub fn digest(self, bytes: &[u8]) -> digest::Digest {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
    }

    /// The keys of a password. This is the slow step.
    pub fn derive(self, password: &[u8], salt: &[u8], iterations: u32) -> ScramKeys {
        self.keys(&self.salted(password, salt, iterations))
    }

    /// SCRAM's salted password, from which a client makes its proof.
    pub fn salted(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let mut salted = vec![0; self.output_bytes()];
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(self.algorithms().1, iterations, salt, password, &mut salted);
        salted
    }

    fn keys(self, salted_password: &[u8]) -> ScramKeys {
        ScramKeys {
            stored_key: self.digest(self.sign(salted_password, b"Client Key").as_ref()).as_ref().to_vec().into(),
            server_key: self.sign(salted_password, b"Server Key").as_ref().to_vec().into(),
        }
    }

    fn output_bytes(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }
}

/// The name of its mechanism.
impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Sha256 { "SCRAM-SHA-256" } else { "SCRAM-SHA-512" })
    }
}

/// A user's password, as one mechanism knows it.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    /// The mechanism.
    pub hash: Hash,
    /// Not a secret: any client that begins a login is sent it.
    pub salt: Bytes,
    /// Iterations of PBKDF2.
    pub iterations: u32,
    /// The keys of the password.
    pub keys: ScramKeys,
    /// The keys of the password from before a rotation, until that is retired. The two passwords share the salt, since
    /// a SCRAM client is told the salt before it shows which password it has.
    pub old_keys: Option<ScramKeys>,
}

impl Credential {
    /// From a password that a client has salted itself, as Kafka's do. It keeps no part of the arguments.
    pub fn from_salted(hash: Hash, salt: &[u8], iterations: u32, salted_password: &[u8]) -> Result<Self> {
        if salted_password.len() != hash.output_bytes() {
            return Err(invalid(format!("a salted password of {hash} has {} bytes", hash.output_bytes())));
        }
        Self::from_keys(hash, salt, iterations, hash.keys(salted_password))
    }

    /// From the keys of a password, as they were saved.
    pub fn from_keys(hash: Hash, salt: &[u8], iterations: u32, keys: ScramKeys) -> Result<Self> {
        if !ITERATIONS.contains(&iterations) {
            let (least, most) = ITERATIONS.into_inner();
            return Err(invalid(format!("a credential has {least} to {most} iterations")));
        }
        if !SALT_BYTES.contains(&salt.len()) {
            let (least, most) = SALT_BYTES.into_inner();
            return Err(invalid(format!("a salt has {least} to {most} bytes")));
        }
        if [&keys.stored_key, &keys.server_key].iter().any(|key| key.len() != hash.output_bytes()) {
            return Err(invalid(format!("a key of {hash} has {} bytes", hash.output_bytes())));
        }
        Ok(Self { hash, salt: Bytes::copy_from_slice(salt), iterations, keys, old_keys: None })
    }

    /// The keys that a login may prove, the newest first.
    pub fn valid_keys(&self) -> impl Iterator<Item = &ScramKeys> {
        std::iter::once(&self.keys).chain(&self.old_keys)
    }

    /// The credentials in a secret, which has one salt for both mechanisms.
    pub fn of_secret(Secret { salt, iterations, sha256, sha512 }: Secret) -> Vec<Self> {
        let credential = |(hash, keys): (Hash, Option<ScramKeys>)| {
            Some(Self { hash, salt: salt.clone(), iterations, keys: keys?, old_keys: None })
        };
        Hash::ALL.into_iter().zip([sha256, sha512]).filter_map(credential).collect()
    }

    /// The secret that says the same as `credentials`, if there is one. Format level 1 stores nothing else.
    pub fn as_secret(credentials: &[Self]) -> Option<Secret> {
        let [first, second] = credentials else { return None };
        let secret = Secret {
            salt: first.salt.clone(),
            iterations: first.iterations,
            sha256: Some(first.keys.clone()),
            sha512: Some(second.keys.clone()),
        };
        (Self::of_secret(secret.clone()) == credentials).then_some(secret)
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credential({}, {} iterations, ..)", self.hash, self.iterations)
    }
}

impl TryFrom<stored::Credential> for Credential {
    type Error = Error;

    fn try_from(stored::Credential { hash, salt, iterations, keys, old_keys }: stored::Credential) -> Result<Self> {
        let keys = keys.ok_or_else(|| invalid("a credential needs keys"))?;
        Ok(Self { hash: Hash::numbered(hash)?, salt, iterations, keys, old_keys })
    }
}

impl From<Credential> for stored::Credential {
    fn from(Credential { hash, salt, iterations, keys, old_keys }: Credential) -> Self {
        Self { hash: hash as i32, salt, iterations, keys: Some(keys), old_keys }
    }
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}
