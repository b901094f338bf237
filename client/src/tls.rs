//! Connects over TLS, with the client's own certificate if it has one.

use std::{error::Error as _, io, iter, sync::Arc};

use rangelog_protocol::{ErrorKind, Result, access::pem_text, address::HostPort, api};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, ConfigBuilder, RootCertStore,
        client::WantsClientCert,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};
use tonic::Status;

use crate::connection::Connector;

/// A client's certificate, followed by any intermediate ones, and its private key, in PEM.
pub(crate) struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Identity {
    fn show(&self, config: ConfigBuilder<ClientConfig, WantsClientCert>) -> Result<ClientConfig> {
        let unusable =
            |why: &str| ErrorKind::InvalidArgument.error(format!("cannot use the client's certificate: {why}"));
        let chain = Vec::from_iter(CertificateDer::pem_slice_iter(pem_text(&self.certificate)).map_while(Result::ok));
        if chain.is_empty() {
            return Err(unusable("it is not in PEM"));
        }
        // The parser's own message could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(pem_text(&self.key))
            .map_err(|_| unusable("its key is not in PEM; one with a passphrase must be decrypted"))?;
        let config = config.with_client_auth_cert(chain, key);
        config.map_err(|error| unusable(&format!("{error}; it must be of X.509 version 3, and go with its key")))
    }
}

/// Speaks TLS over what `connector` opens, to nodes that one of the `authorities` has certified for their host.
pub(crate) fn over_tls(connector: Connector, authorities: &[u8], identity: Option<&Identity>) -> Result<Connector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem_text(authorities)).map_while(Result::ok));
    if roots.is_empty() {
        return Err(ErrorKind::InvalidArgument.error("the authority for TLS holds no certificate in PEM"));
    }
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but the alternative is minutes of C to build"
    )]
    let provider = Arc::new(ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.expect("ring supports TLS 1.2 and 1.3").with_root_certificates(roots);
    let mut config = match identity {
        Some(identity) => identity.show(config)?,
        None => config.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    let tls = TlsConnector::from(Arc::new(config));
    Ok(Arc::new(move |address| {
        let host = HostPort::parse(&address).map_or("", |address| address.host);
        let name = ServerName::try_from(host.to_owned());
        let tls = tls.clone();
        let connecting = connector(address);
        Box::pin(async move {
            let stream = tls.connect(name.map_err(io::Error::other)?, connecting.await?).await.map_err(explained)?;
            Ok(Box::new(stream) as _)
        })
    }))
}

fn explained(error: io::Error) -> io::Error {
    let remedy = "the node must use TLS, with a certificate for that host from the authority that was given";
    if is_tls_failure(&error) { io::Error::new(error.kind(), format!("{error}; {remedy}")) } else { error }
}

/// rustls gives this kind to whatever it refuses, and passes on a failure of the network as it is.
fn is_tls_failure(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// Whether a call failed because the client and the node disagree about TLS, which waiting does not mend.
pub(crate) fn is_tls_mismatch(status: &Status) -> bool {
    let mut causes = iter::successors(status.source(), |&cause| cause.source());
    api::is_tls_required(status) || causes.any(|cause| cause.downcast_ref().is_some_and(is_tls_failure))
}

#[cfg(test)]
mod tests {
    use crate::Client;

    #[tokio::test]
    async fn a_password_leaves_the_machine_in_the_clear_only_if_that_is_allowed() {
        let builder = |address| Client::builder(["127.0.0.1:1", address]).credentials("app", "password");
        assert!(builder("node1:7400").build().unwrap_err().message().contains("in the clear"));
        assert!(builder("node1:7400").insecure(true).build().is_ok() && builder("localhost:1").build().is_ok());
    }

    #[tokio::test]
    async fn neither_a_token_nor_a_certificate_is_used_without_tls() {
        let refusal = |builder: crate::ClientBuilder| builder.build().unwrap_err().to_string();
        assert!(refusal(Client::builder(["node1:7400"]).token("a.b.c")).contains("the token would travel"));
        assert!(refusal(Client::builder(["localhost:1"]).certificate("", "")).contains("needs TLS"));
    }
}
