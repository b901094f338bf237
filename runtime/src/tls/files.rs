//! Turns PEM files into rustls's configurations, and says which file is at fault if it cannot.

use std::{
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use rangelog_protocol::{Error, ErrorKind, Result, access::pem_text};
use tokio_rustls::rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use super::certificate::{Authorities, Lenient, Verifier, verify};

/// Far above any chain of certificates.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Whom a node speaks TLS with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Other nodes, which must have certificates from the peers' authority.
    Peers,
    /// Clients, which may have certificates from the clients' authority.
    Clients,
}

/// Where a node's PEM files for one [`Role`] are. Each role knows both authorities, so as to keep them apart.
#[derive(Clone, Debug)]
pub struct Files {
    /// Whom they are for.
    pub role: Role,
    /// The node's certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// The certificate's private key.
    pub key: PathBuf,
    /// The authorities that sign nodes' certificates.
    pub peer_authority: Option<PathBuf>,
    /// The authorities that sign the certificates with which clients log in.
    pub client_authority: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Contents {
    certificate: Vec<u8>,
    key: Vec<u8>,
    peer_authority: Vec<u8>,
    client_authority: Vec<u8>,
}

pub(super) struct Configs {
    pub server: ServerConfig,
    /// It trusts only the peers' authority.
    pub client: Arc<ClientConfig>,
    pub authorities: Authorities,
}

/// The cryptography behind all of a node's TLS.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but the alternative is minutes of C to build")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

impl Files {
    pub(super) fn read(&self) -> Result<Contents> {
        let read_if_named = |path: &Option<PathBuf>| path.as_deref().map_or(Ok(Vec::new()), read);
        Ok(Contents {
            peer_authority: read_if_named(&self.peer_authority)?,
            client_authority: read_if_named(&self.client_authority)?,
            certificate: read(&self.certificate)?,
            key: read(&self.key)?,
        })
    }

    pub(super) fn parse(&self, contents: &Contents) -> Result<Configs> {
        let chain = certificates(&self.certificate, &contents.certificate)?;
        // The parser's own message could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(pem_text(&contents.key)).map_err(|_| {
            unusable(&self.key, "it holds no private key in PEM; one with a passphrase must be decrypted")
        })?;
        let (peer_roots, of_peers) = authority(self.peer_authority.as_deref(), &contents.peer_authority)?;
        let (client_roots, of_clients) = authority(self.client_authority.as_deref(), &contents.client_authority)?;
        let authorities = Authorities { of_peers, of_clients };

        let is_of_node = self.role == Role::Peers;
        if let Some(path) = &self.client_authority
            && (share_a_key(&peer_roots, &client_roots) || is_of_node && authorities.is_of_client(&chain))
        {
            let why = "it vouches for nodes too, so a client could act as one; give clients an authority of their own";
            return Err(unusable(path, why));
        }
        let verifier = match self.role {
            Role::Peers => self.verifier_of_peers(&authorities, &chain)?,
            Role::Clients => match authorities.of_clients.clone() {
                Some(authority) => Arc::new(Lenient(authority)),
                None => WebPkiClientVerifier::no_client_auth(),
            },
        };

        let mismatch =
            |error| unusable(&self.key, format_args!("{error}; it must be the key of {:?}", self.certificate));
        let versions = "ring supports TLS 1.2 and 1.3";
        let server = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
        let server = server.expect(versions).with_client_cert_verifier(verifier);
        let client = ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
        let client = client.expect(versions).with_root_certificates(peer_roots);
        Ok(Configs {
            server: server.with_single_cert(chain.clone(), key.clone_key()).map_err(mismatch)?,
            client: client.with_client_auth_cert(chain, key).map_err(mismatch)?.into(),
            authorities,
        })
    }

    fn verifier_of_peers(&self, authorities: &Authorities, own_chain: &[CertificateDer<'_>]) -> Result<Verifier> {
        let named = self.peer_authority.as_ref().zip(authorities.of_peers.clone());
        let (path, verifier) = named.ok_or_else(|| unusable(&self.certificate, "nodes need an authority"))?;
        // Otherwise only the other nodes would find out, and this one would not know why it is alone.
        verify(&verifier, own_chain).map_err(|error| {
            let remedy = format!("it must be current, signed by {path:?}, and for clients as well as servers");
            unusable(&self.certificate, format_args!("{error}; {remedy}"))
        })?;
        Ok(verifier)
    }
}

/// With no file, nobody is trusted.
fn authority(path: Option<&Path>, pem: &[u8]) -> Result<(RootCertStore, Option<Verifier>)> {
    let mut roots = RootCertStore::empty();
    let Some(path) = path else { return Ok((roots, None)) };
    for certificate in certificates(path, pem)? {
        roots.add(certificate).map_err(|error| unusable(path, error))?;
    }
    let builder = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider().into());
    Ok((roots, Some(builder.build().map_err(|error| unusable(path, error))?)))
}

fn share_a_key(some: &RootCertStore, others: &RootCertStore) -> bool {
    let mut keys = some.roots.iter().map(|root| &root.subject_public_key_info);
    keys.any(|key| others.roots.iter().any(|other| other.subject_public_key_info == *key))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| unusable(path, error))
}

/// The certificates in `pem`, of which there must be at least one.
fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem_text(pem)).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unusable(path, "it holds no certificate in PEM"))
}

fn unusable(path: &Path, why: impl fmt::Display) -> Error {
    ErrorKind::InvalidArgument.error(format!("cannot use {path:?} for TLS: {why}"))
}
