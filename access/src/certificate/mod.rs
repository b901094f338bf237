//! The user that a client's certificate stands for. TLS has already checked the certificate itself.

mod rules;
mod subject;

use x509_cert::{Certificate, der::Decode};

pub use self::rules::NameRules;
use self::subject::Subject;

/// The name that `rules` give to the holder of this certificate, or why it has none.
pub(crate) fn name_of(der: &[u8], rules: &NameRules) -> Result<String, String> {
    let certificate = Certificate::from_der(der).map_err(|error| format!("it cannot be read: {error}"))?;
    let subject = Subject::of(certificate.tbs_certificate().subject());
    rules.apply(&subject).ok_or_else(|| format!("no rule in --tls-client-names fits its subject {:?}", subject.text))
}
