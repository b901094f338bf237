//! The password or the token that goes with every call.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use rangelog_protocol::ErrorKind;
use tonic::{Request, Status, metadata::AsciiMetadataValue, service::Interceptor};

/// Where a call's `authorization` header comes from.
#[derive(Clone)]
pub(crate) enum Credentials {
    None,
    Password(AsciiMetadataValue),
    /// It is asked at every call, since a token is soon replaced.
    Token(Arc<dyn Fn() -> String + Send + Sync>),
}

impl Credentials {
    pub(crate) fn password(user: &str, password: &str) -> Self {
        let header = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        Self::Password(AsciiMetadataValue::try_from(header).expect("base64 is ASCII"))
    }

    /// What an eavesdropper would get.
    pub(crate) fn secret(&self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Password(_) => Some("password"),
            Self::Token(_) => Some("token"),
        }
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let mut header = match self {
            Self::None => return Ok(request),
            Self::Password(header) => header.clone(),
            Self::Token(current) => AsciiMetadataValue::try_from(format!("Bearer {}", current().trim()))
                .map_err(|_| ErrorKind::Unauthenticated.error("the token is not one line of text"))?,
        };
        header.set_sensitive(true);
        request.metadata_mut().insert("authorization", header);
        Ok(request)
    }
}
