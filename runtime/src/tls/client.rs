//! TLS towards a server that is no node of this cluster.

use std::{io, sync::Arc};

use bytes::Bytes;
use rangelog_protocol::{ErrorKind, Result};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
        client::{
            WebPkiServerVerifier,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
            verify_server_cert_signed_by_trust_anchor,
        },
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
        server::ParsedCertificate,
    },
};

use super::provider;
use crate::network::Stream;

/// Whom a client trusts, and what it shows. Clones share it.
#[derive(Clone)]
pub struct TlsClient(TlsConnector);

impl TlsClient {
    /// All is in DER. With no `authorities` it reads the system's, which blocks. With no `chain` it shows nothing.
    pub fn new(authorities: &[Bytes], chain: &[Bytes], key: &[u8], any_host: bool) -> Result<Self> {
        let unusable =
            |why: &dyn std::fmt::Display| ErrorKind::InvalidArgument.error(format!("cannot set up TLS: {why}"));
        let certificates = |all: &[Bytes]| Vec::from_iter(all.iter().map(|der| CertificateDer::from(der.to_vec())));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match authorities {
            [] => rustls_native_certs::load_native_certs().certs,
            given => certificates(given),
        });
        let roots = Arc::new(roots);
        let usual = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider().into()).build();
        let usual = usual.map_err(|error| unusable(&error))?;
        let verifier: Arc<dyn ServerCertVerifier> = if any_host { Arc::new(AnyHost { roots, usual }) } else { usual };
        let config = ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
        let config =
            config.expect("ring supports TLS 1.2 and 1.3").dangerous().with_custom_certificate_verifier(verifier);
        let config = if chain.is_empty() {
            config.with_no_client_auth()
        } else {
            let key = PrivateKeyDer::try_from(key.to_vec()).map_err(|error| unusable(&error))?;
            config.with_client_auth_cert(certificates(chain), key).map_err(|error| unusable(&error))?
        };
        Ok(Self(Arc::new(config).into()))
    }

    /// Shakes hands with `host`.
    pub async fn connect(&self, host: &str, stream: Stream) -> io::Result<Stream> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(self.0.connect(name, stream).await?))
    }
}

/// Checks all of a certificate but the host that it names, as Kafka's clients can be told to.
#[derive(Debug)]
struct AnyHost {
    roots: Arc<RootCertStore>,
    usual: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for AnyHost {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let algorithms = provider().signature_verification_algorithms.all;
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
