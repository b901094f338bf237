//! What a secured node asks of a client: TLS, and a password with every call.

use std::{error::Error as _, io, iter, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use rangelog_protocol::{ErrorKind, Result, api};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};
use tonic::{Request, Status, metadata::AsciiMetadataValue, service::Interceptor};

use crate::connection::Connector;

/// The `authorization` header, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Credentials(Option<AsciiMetadataValue>);

impl Credentials {
    pub(crate) fn new(user: &str, password: &str) -> Self {
        let header = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        let mut header = AsciiMetadataValue::try_from(header).expect("base64 is ASCII");
        header.set_sensitive(true);
        Self(Some(header))
    }

    pub(crate) fn is_given(&self) -> bool {
        self.0.is_some()
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// Speaks TLS over what `connector` opens, to nodes that one of the `authorities` has certified for their host.
pub(crate) fn over_tls(connector: Connector, authorities: &[u8]) -> Result<Connector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities).map_while(Result::ok));
    if roots.is_empty() {
        return Err(ErrorKind::InvalidArgument.error("the authority for TLS holds no certificate in PEM"));
    }
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but the alternative is minutes of C to build"
    )]
    let provider = Arc::new(ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let mut config = config.expect("ring supports TLS 1.2 and 1.3").with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let tls = TlsConnector::from(Arc::new(config));
    Ok(Arc::new(move |address| {
        let host = address.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
        let (name, tls) = (ServerName::try_from(host.to_owned()), tls.clone());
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
}
