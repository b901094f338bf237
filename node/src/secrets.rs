//! Reads the files that hold passwords and keys.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use rangelog_access::Policy;
use rangelog_protocol::{ErrorKind, Result, access::Password};
use rangelog_runtime::tls::{Files, Plaintext, Role, Tls};

use crate::Security;

/// More than any password takes.
const MAX_PASSWORD_FILE_BYTES: u64 = 8 << 10;

/// What a node's [`Security`] names.
pub(crate) struct Secrets {
    pub policy: Policy,
    pub for_clients: Option<Tls>,
    pub for_peers: Option<Tls>,
}

impl Secrets {
    pub(crate) fn load(security: &Security) -> Result<Self> {
        let tls = |(certificate, key): (&Path, &Path), role, plaintext| {
            let files = Files {
                role,
                certificate: certificate.to_owned(),
                key: key.to_owned(),
                peer_authority: security.tls_peer_ca.clone(),
                client_authority: security.tls_client_ca.clone(),
            };
            Tls::load(files, plaintext)
        };
        let from_file = security.admin_password_file.as_deref().map(password_in).transpose()?;
        let first_password = from_file.or_else(|| security.admin_password.clone());
        let clients = security.identity();
        let peers = security.peer_identity().filter(|_| security.tls_peer_ca.is_some());
        let between_peers = if security.tls_peer_optional { Plaintext::Allowed } else { Plaintext::Refused };
        Ok(Self {
            policy: if security.auth { Policy::Users(first_password) } else { Policy::Open },
            for_clients: clients.map(|identity| tls(identity, Role::Clients, Plaintext::Refused)).transpose()?,
            for_peers: peers.map(|identity| tls(identity, Role::Peers, between_peers)).transpose()?,
        })
    }
}

pub(crate) fn password_in(path: &Path) -> Result<Password> {
    from_file(path, read_password)
}

/// A password to log in with. It is not held to the rules for new passwords, since Kafka's tools can set any.
pub(crate) fn present_password_in(path: &Path) -> Result<String> {
    from_file(path, read_line)
}

fn from_file<T>(path: &Path, read: fn(File) -> Result<T>) -> Result<T> {
    let file = File::open(path).map_err(|error| ErrorKind::InvalidArgument.error(error.to_string()));
    file.and_then(read).map_err(|error| error.context(format_args!("cannot use {path:?} for a password")))
}

pub(crate) fn read_password(source: impl Read) -> Result<Password> {
    Password::new(read_line(source)?)
}

/// What an editor or `echo` puts around the line is not part of it, but spaces are.
fn read_line(source: impl Read) -> Result<String> {
    let text = io::read_to_string(source.take(MAX_PASSWORD_FILE_BYTES));
    let text = text.map_err(|error| ErrorKind::InvalidArgument.error(error.to_string()))?;
    let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if line.is_empty() || line.contains('\n') {
        return Err(ErrorKind::InvalidArgument.error("a password is one line, which is not empty"));
    }
    Ok(line.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_its_files_one_line() {
        for text in [" open sesame ", " open sesame \n", "\u{feff} open sesame \r\n\r\n"] {
            assert_eq!(read_password(text.as_bytes()).unwrap().reveal(), " open sesame ");
        }
        for bytes in [&b""[..], b"\n", b"first line\nsecond line", b"\xff\xfeU\0T\0F\0-\0"] {
            assert!(read_password(bytes).is_err(), "{bytes:?}");
        }
        assert!(read_password(io::repeat(b'x')).is_err());
    }
}
