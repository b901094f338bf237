//! A provider's public keys (a JWKS, RFC 7517), and the check of a token's signature.
//!
//! Only the key decides which algorithms a token may use, and no key is a shared secret. Keys or addresses in a token's
//! own header are never looked at.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, Header, Validation,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse},
};
use serde::Deserialize;
use serde_json::Value;

use super::claims::Claims;

/// RFC 7518 requires at least 2048.
const RSA_BITS: std::ops::RangeInclusive<usize> = 2048..=8192;
/// A token need not name its key, and must not cost a check with each of them.
const MAX_KEYS_TRIED: usize = 4;
const MAX_OMISSIONS_NAMED: usize = 3;

#[derive(Default)]
pub(super) struct KeySet {
    keys: Vec<Key>,
    /// Why each of the others was left out. Providers list keys for other purposes too.
    left_out: Vec<String>,
}

struct Key {
    id: Option<String>,
    algorithms: Vec<Algorithm>,
    public: DecodingKey,
}

impl KeySet {
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Listing {
            keys: Vec<Value>,
        }
        let text = str::from_utf8(json).map_err(|_| "it is not UTF-8")?;
        let listing: Listing = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!(r#"it is not a JWKS, which is JSON like {{"keys":[...]}}: {error}"#))?;
        let mut set = Self::default();
        for (number, listed) in (1..).zip(listing.keys) {
            match Key::parse(listed) {
                Ok(key) => set.keys.push(key),
                Err(why) => set.left_out.push(format!("key {number} {why}")),
            }
        }
        Ok(set)
    }

    /// Why no token at all could pass, if that is so.
    pub fn fault(&self) -> Option<String> {
        self.keys.is_empty().then(|| format!("it has no key for checking signatures{}", self.omissions()))
    }

    /// The first reasons for which keys were left out, each after a semicolon.
    pub fn omissions(&self) -> String {
        self.left_out.iter().take(MAX_OMISSIONS_NAMED).map(|reason| format!("; {reason}")).collect()
    }

    pub fn ids(&self) -> Vec<Option<&str>> {
        self.keys.iter().map(|key| key.id.as_deref()).collect()
    }

    /// Whether a token with this key id could be checked.
    pub fn has(&self, id: Option<&str>) -> bool {
        self.named(id).next().is_some()
    }

    fn named(&self, id: Option<&str>) -> impl Iterator<Item = &Key> {
        self.keys.iter().filter(move |key| id.is_none() || key.id.as_deref() == id)
    }

    /// The claims of a token that one of these keys has signed. They are yet to be judged.
    pub fn verify(&self, token: &str, header: &Header) -> Result<Claims, String> {
        if !self.has(header.kid.as_deref()) {
            return Err("its key is not among the provider's".to_owned());
        }
        // The library would judge the times by the system's clock, and not the runtime's.
        let mut signature_only = Validation::new(header.alg);
        signature_only.required_spec_claims.clear();
        signature_only.validate_exp = false;
        signature_only.validate_aud = false;
        let fitting = self.named(header.kid.as_deref()).filter(|key| key.algorithms.contains(&header.alg));
        let verified =
            fitting.take(MAX_KEYS_TRIED).find_map(|key| jsonwebtoken::decode(token, &key.public, &signature_only).ok());
        verified.map(|token| token.claims).ok_or_else(|| "its signature is not the provider's".to_owned())
    }
}

impl Key {
    fn parse(listed: Value) -> Result<Self, String> {
        let jwk: Jwk = serde_json::from_value(listed).map_err(|error| format!("is malformed: {error}"))?;
        let is_for_signatures = jwk.common.public_key_use.as_ref().is_none_or(|it| *it == PublicKeyUse::Signature)
            && jwk.common.key_operations.as_ref().is_none_or(|it| it.contains(&KeyOperations::Verify));
        let mut algorithms = algorithms_of(&jwk.algorithm)?.to_vec();
        algorithms.retain(|&algorithm| jwk.common.key_algorithm.is_none_or(|only| only == algorithm.into()));
        if !is_for_signatures || algorithms.is_empty() {
            return Err("is for another use or algorithm".to_owned());
        }
        let public = DecodingKey::from_jwk(&jwk).map_err(|error| format!("is malformed: {error}"))?;
        Ok(Self { id: jwk.common.key_id, algorithms, public })
    }
}

fn algorithms_of(key: &AlgorithmParameters) -> Result<&'static [Algorithm], String> {
    match key {
        AlgorithmParameters::RSA(key) => match bits_of(&key.n)? {
            bits if RSA_BITS.contains(&bits) => Ok(AlgorithmFamily::Rsa.algorithms()),
            bits => Err(format!("has {bits} bits, and not {} to {}", RSA_BITS.start(), RSA_BITS.end())),
        },
        AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P256 => Ok(&[Algorithm::ES256]),
        AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P384 => Ok(&[Algorithm::ES384]),
        AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => Ok(&[Algorithm::EdDSA]),
        _ => Err("is not a whole RSA, P-256, P-384 or Ed25519 key".to_owned()),
    }
}

fn bits_of(number: &str) -> Result<usize, String> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(number).map_err(|error| format!("is not in base64url: {error}"))?;
    Ok(8 * bytes.iter().skip_while(|&&byte| byte == 0).count())
}
