//! What users can be granted, what their names and passwords may be, and where they need none.

mod grant;
#[cfg(test)]
mod tests;

use std::fmt;

pub use self::grant::{Acl, CLUSTER_NAME, Grant, Host, Permission, Scope, Verdict, Wanted};
use crate::{Result, invalid};

/// The `tracing` target of the audit log's events.
pub const AUDIT_TARGET: &str = "rangelog::audit";

/// The user whose grants count for every client that has logged in. Kafka calls it `User:*`.
pub const EVERYONE: &str = "*";

const MAX_USER_BYTES: usize = 512;
const PASSWORD_BYTES: std::ops::RangeInclusive<usize> = 8..=1024;

/// A PEM file without Windows's byte order mark, which would make the parser skip the first certificate.
pub fn pem_text(file: &[u8]) -> &[u8] {
    file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)
}

/// Checks a user's name, which may be the subject of a certificate or of a token.
pub fn check_user_name(name: &str) -> Result<()> {
    if (1..=MAX_USER_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(invalid(format!("a user's name has 1 to {MAX_USER_BYTES} bytes, and no control characters")))
}

/// A password that may be given to a user. It is never printed.
#[derive(Clone)]
pub struct Password(String);

impl Password {
    /// Checks the text.
    pub fn new(text: impl Into<String>) -> Result<Self> {
        let text = text.into();
        if PASSWORD_BYTES.contains(&text.len()) && !text.contains(char::is_control) {
            return Ok(Self(text));
        }
        let (least, most) = PASSWORD_BYTES.into_inner();
        Err(invalid(format!("a password is one line of {least} to {most} bytes, with no control characters")))
    }

    /// The text.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}
