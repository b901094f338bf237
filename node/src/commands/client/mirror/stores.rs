//! Takes certificates and a key, in DER, out of the stores that Kafka's clients use: PEM, PKCS #12 and JKS.

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use p12_keystore::{KeyStoreEntry, Pkcs12ImportPolicy};
use regex::Regex;

/// Java reads a store of either binary kind whatever `ssl.truststore.type` says, so files often have the wrong one.
pub(super) enum Store {
    Pem(Vec<u8>),
    Pkcs12(Vec<u8>),
    Jks(Vec<u8>),
}

/// A chain of certificates, and the key of the first.
pub(super) struct Identity {
    pub chain: Vec<Vec<u8>>,
    pub key: Vec<u8>,
}

impl Store {
    pub fn new(bytes: Vec<u8>) -> Self {
        match bytes[..] {
            [0xfe, 0xed, 0xfe, 0xed, ..] => Self::Jks(bytes),
            [0x30, 0x80..=0x84, ..] => Self::Pkcs12(bytes),
            _ => Self::Pem(bytes),
        }
    }

    /// A chain and its key may come in two pieces of PEM.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Pem(chain), Self::Pem(key)) => Self::Pem([chain, key].concat()),
            (whole, _) => whole,
        }
    }

    pub fn certificates(&self, password: &str) -> anyhow::Result<Vec<Vec<u8>>> {
        let certificates = match self {
            Self::Pem(pem) => sections(pem, "CERTIFICATE")?,
            Self::Pkcs12(bytes) => {
                let store = pkcs12(bytes, password, Pkcs12ImportPolicy::Raw)?;
                let certificates = store.entries().filter_map(|(_, entry)| match entry {
                    KeyStoreEntry::Certificate(certificate) => Some(certificate.as_der().to_vec()),
                    _ => None,
                });
                certificates.collect()
            }
            Self::Jks(bytes) => {
                let store = jks(bytes, password)?;
                let entries = store.aliases().into_iter().flat_map(|alias| store.get_trusted_certificate_entry(&alias));
                entries.map(|entry| entry.certificate.content).collect()
            }
        };
        // With none, the mirror would trust the system's authorities in place of the ones that were meant.
        ensure!(!certificates.is_empty(), "it has no certificate");
        Ok(certificates)
    }

    pub fn identity(&self, password: &str, key_password: &str) -> anyhow::Result<Identity> {
        match self {
            Self::Pem(pem) => {
                let is_encrypted = String::from_utf8_lossy(pem).contains("ENCRYPTED");
                ensure!(
                    !is_encrypted,
                    "its key is encrypted; give it in a PKCS #12 store, or decrypt it with `openssl pkey`"
                );
                let key = sections(pem, "(?:RSA |EC )?PRIVATE KEY")?.pop().context("it has no private key")?;
                Ok(Identity { chain: self.certificates(password)?, key })
            }
            Self::Pkcs12(bytes) => {
                let store = pkcs12(bytes, password, Pkcs12ImportPolicy::Strict)?;
                let (_, own) = store.private_key_chain().context("it has no private key")?;
                Ok(Identity {
                    chain: own.certs().iter().map(|it| it.as_der().to_vec()).collect(),
                    key: own.key().as_der().to_vec(),
                })
            }
            Self::Jks(bytes) => {
                let store = jks(bytes, password)?;
                let alias = store.aliases().into_iter().filter(|alias| store.is_private_key_entry(alias)).min();
                let entry =
                    store.get_private_key_entry(&alias.context("it has no private key")?, key_password.as_bytes());
                let entry = entry.map_err(|error| anyhow!("{error}; check ssl.key.password"))?;
                Ok(Identity {
                    chain: entry.certificate_chain.into_iter().map(|it| it.content).collect(),
                    key: entry.private_key,
                })
            }
        }
    }
}

/// PEM that is written into a `.properties` has lost its line breaks, which readers of PEM files insist on.
fn sections(pem: &[u8], label: &str) -> anyhow::Result<Vec<Vec<u8>>> {
    let section = Regex::new(&format!("-----BEGIN {label}-----([^-]*)-----END")).expect("a valid pattern");
    let decoded =
        |text: &str| BASE64_STANDARD.decode(String::from_iter(text.split_whitespace())).context("its PEM is damaged");
    section.captures_iter(&String::from_utf8_lossy(pem)).map(|found| decoded(&found[1])).collect()
}

fn pkcs12(bytes: &[u8], password: &str, policy: Pkcs12ImportPolicy) -> anyhow::Result<p12_keystore::KeyStore> {
    p12_keystore::KeyStore::from_pkcs12(bytes, password, policy).map_err(|error| anyhow!("{error}; check its password"))
}

fn jks(bytes: &[u8], password: &str) -> anyhow::Result<jks::KeyStore> {
    let mut store = jks::KeyStore::new();
    match store.load(bytes, password.as_bytes()) {
        // The password only signs a truststore, and Java reads one without it.
        Err(jks::KeyStoreError::InvalidDigest) if password.is_empty() => Ok(store),
        loaded => loaded.map(|()| store).map_err(|error| anyhow!("{error}; check its password")),
    }
}
