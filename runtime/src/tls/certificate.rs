//! Judges the certificate that the other end of a connection has shown.
//!
//! Invariant: a certificate stands for a node or for a client, and never for both. One that both authorities vouch for,
//! as when one of them has signed the other, stands for neither.

use std::sync::Arc;

use bytes::Bytes;
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::{
        ParsedCertificate,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

use crate::network::Certificate;

pub(super) type Verifier = Arc<dyn ClientCertVerifier>;

/// The authorities that a node has been given.
pub(super) struct Authorities {
    pub of_peers: Option<Verifier>,
    pub of_clients: Option<Verifier>,
}

impl Authorities {
    /// What the `chain` of a finished handshake is worth as a login.
    pub fn judge_client(&self, chain: &[CertificateDer<'_>]) -> Certificate {
        let Some((authority, own)) = self.of_clients.as_ref().zip(chain.first()) else { return Certificate::None };
        if vouches(self.of_peers.as_ref(), chain) {
            return Certificate::Untrusted("it is from the authority of the nodes (--tls-peer-ca)".to_owned());
        }
        match verify(authority, chain) {
            Ok(()) => Certificate::Trusted(Bytes::copy_from_slice(own)),
            Err(error) => Certificate::Untrusted(explain(&error)),
        }
    }

    pub fn is_of_client(&self, chain: &[CertificateDer<'_>]) -> bool {
        vouches(self.of_clients.as_ref(), chain)
    }
}

pub(super) fn verify(authority: &Verifier, chain: &[CertificateDer<'_>]) -> Result<(), Error> {
    let (own, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
    authority.verify_client_cert(own, intermediates, UnixTime::now()).map(drop)
}

fn vouches(authority: Option<&Verifier>, chain: &[CertificateDer<'_>]) -> bool {
    authority.is_some_and(|authority| verify(authority, chain).is_ok())
}

fn explain(error: &Error) -> String {
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "it is not from an authority in --tls-client-ca".to_owned()
        }
        Error::InvalidCertificate(CertificateError::Other(why)) => {
            format!("{why}; it must be of X.509 version 3, and not an authority's own")
        }
        Error::InvalidCertificate(why) => why.to_string(),
        error => error.to_string(),
    }
}

/// Asks for a certificate, and lets the handshake finish with any or none: the client may be about to give a password.
///
/// The handshake proves only that the client holds the certificate's key. [`Authorities::judge_client`] does the rest.
#[derive(Debug)]
pub(super) struct Lenient(pub Verifier);

impl ClientCertVerifier for Lenient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        unless_unreadable(certificate, || self.0.verify_tls12_signature(message, certificate, signature))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        unless_unreadable(certificate, || self.0.verify_tls13_signature(message, certificate, signature))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

/// A certificate that cannot be parsed needs no proof of its key, since [`verify`] parses it too and so refuses it.
fn unless_unreadable(
    certificate: &CertificateDer<'_>,
    verify_signature: impl FnOnce() -> Result<HandshakeSignatureValid, Error>,
) -> Result<HandshakeSignatureValid, Error> {
    match ParsedCertificate::try_from(certificate) {
        Ok(_) => verify_signature(),
        Err(_) => Ok(HandshakeSignatureValid::assertion()),
    }
}
