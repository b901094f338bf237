//! Turns PEM files into rustls's configurations, and says which file is at fault if it cannot.

use std::{
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use rangelog_protocol::{Error, ErrorKind, Result};
use tokio_rustls::rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};

/// Far above any chain of certificates.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Where one end's PEM files are.
#[derive(Clone, Debug)]
pub struct Files {
    /// Its certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// The certificate's private key.
    pub key: PathBuf,
    /// For mutual TLS: the authorities, one of which must have signed the other end's certificate.
    pub authority: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Contents {
    certificate: Vec<u8>,
    key: Vec<u8>,
    authority: Vec<u8>,
}

pub(super) struct Configs {
    pub server: Arc<ServerConfig>,
    /// With no authority, it trusts nobody.
    pub client: Arc<ClientConfig>,
}

impl Files {
    pub(super) fn read(&self) -> Result<Contents> {
        let authority = self.authority.as_deref().map(read).transpose()?.unwrap_or_default();
        Ok(Contents { certificate: read(&self.certificate)?, key: read(&self.key)?, authority })
    }

    pub(super) fn parse(&self, contents: &Contents) -> Result<Configs> {
        let chain = certificates(&self.certificate, &contents.certificate)?;
        // The parser's own message could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(&contents.key).map_err(|_| {
            unusable(&self.key, "it holds no private key in PEM; one with a passphrase must be decrypted")
        })?;
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the alternative is minutes of C to build"
        )]
        let provider = Arc::new(ring::default_provider());
        let versions = "ring supports TLS 1.2 and 1.3";

        let (mut roots, mut verifier) = (RootCertStore::empty(), WebPkiClientVerifier::no_client_auth());
        if let Some(path) = &self.authority {
            for authority in certificates(path, &contents.authority)? {
                roots.add(authority).map_err(|error| unusable(path, error))?;
            }
            let builder = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone());
            verifier = builder.build().map_err(|error| unusable(path, error))?;
            // Otherwise only the other nodes would find out, and this one would not know why it is alone.
            verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).map_err(|error| {
                let remedy = format!("it must be current, signed by {path:?}, and for clients as well as servers");
                unusable(&self.certificate, format_args!("{error}; {remedy}"))
            })?;
        }
        let mismatch =
            |error| unusable(&self.key, format_args!("{error}; it must be the key of {:?}", self.certificate));
        let server = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let server = server.expect(versions).with_client_cert_verifier(verifier);
        let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let client = client.expect(versions).with_root_certificates(roots);
        Ok(Configs {
            server: server.with_single_cert(chain.clone(), key.clone_key()).map_err(mismatch)?.into(),
            client: client.with_client_auth_cert(chain, key).map_err(mismatch)?.into(),
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| unusable(path, error))
}

/// At least one.
fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unusable(path, "it holds no certificate in PEM"))
}

fn unusable(path: &Path, why: impl fmt::Display) -> Error {
    ErrorKind::InvalidArgument.error(format!("cannot use {path:?} for TLS: {why}"))
}
