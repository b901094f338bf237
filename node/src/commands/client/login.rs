//! How a client command logs in: by a password, a token or a certificate. No secret is ever an argument.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use parking_lot::Mutex;
use rangelog_client::ClientBuilder;

use crate::secrets::present_password_in;

/// Above any token that a node takes.
const MAX_TOKEN_FILE_BYTES: u64 = 16 << 10;

// The certificate's variables are not RANGELOG_TLS_CERT and RANGELOG_TLS_KEY, which in a node's container are the node's.
#[derive(Args)]
pub(super) struct Login {
    /// Log in as this user, with the password in --password-file or in RANGELOG_PASSWORD
    #[arg(id = "login", long = "user", env = "RANGELOG_USER", value_name = "NAME")]
    user: Option<String>,
    /// A file with that user's password
    #[arg(long, env = "RANGELOG_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Log in with the OAuth access token in this file, which may be renewed meanwhile. Or set RANGELOG_TOKEN
    #[arg(long, env = "RANGELOG_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Log in with the certificate in this PEM file
    #[arg(long, env = "RANGELOG_CERT_FILE", value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// A PEM file with that certificate's private key, if it is not in the same one
    #[arg(long, env = "RANGELOG_KEY_FILE", value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, env = "RANGELOG_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Let the password or the token travel beyond this machine without TLS
    #[arg(long)]
    insecure: bool,
}

impl Login {
    pub fn secure(&self, mut builder: ClientBuilder) -> anyhow::Result<ClientBuilder> {
        let read = |path: &PathBuf, flag| fs::read(path).with_context(|| format!("cannot read {path:?} for {flag}"));
        let password = self.password()?;
        let token = variable("RANGELOG_TOKEN");
        let given = [
            password.as_ref().map(|_| "a user with a password"),
            self.token_file.as_ref().map(|_| "a token's file"),
            token.as_ref().map(|_| "RANGELOG_TOKEN"),
            self.cert_file.as_ref().map(|_| "a certificate"),
        ];
        // To prefer one would be to act as a user that was not meant, such as the administrator in the environment.
        if let [first, second, ..] = Vec::from_iter(given.into_iter().flatten())[..] {
            bail!("there are two logins, {first} and {second}; give only one, and look at the RANGELOG_* variables");
        }

        if let Some(path) = &self.tls_ca {
            builder = builder.tls(read(path, "--tls-ca")?);
        }
        if let Some((user, password)) = password {
            builder = builder.credentials(user, &password);
        } else if let Some(token) = token {
            builder = builder.token(token);
        } else if let Some(path) = &self.token_file {
            builder = builder.token_source(following(path.clone())?);
        } else if let Some(path) = &self.cert_file {
            let certificate = read(path, "--cert-file")?;
            builder = builder.certificate(certificate, read(self.key_file.as_ref().unwrap_or(path), "--key-file")?);
        }
        Ok(builder.insecure(self.insecure))
    }

    /// The user and its password.
    fn password(&self) -> anyhow::Result<Option<(&str, String)>> {
        let password = match (&self.password_file, variable("RANGELOG_PASSWORD")) {
            (Some(path), Some(_)) => {
                bail!("there is a password in {path:?}, and one in RANGELOG_PASSWORD; give only one")
            }
            (Some(path), None) => Some(present_password_in(path)?),
            (None, password) => password,
        };
        match (self.user.as_deref().filter(|user| !user.is_empty()), password) {
            (Some(user), None) => {
                bail!("user {user:?} needs a password; give --password-file, or set RANGELOG_PASSWORD")
            }
            (None, Some(_)) => {
                bail!("a password is given, but no user; give --user (to `quota`, --login), or set RANGELOG_USER")
            }
            (user, password) => Ok(user.zip(password)),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Gives what the file holds at each call. While that is no token, as when it is being written, it gives the last one.
fn following(path: PathBuf) -> anyhow::Result<impl Fn() -> String + Send + Sync> {
    let last = Mutex::new(token_in(&path).with_context(|| format!("cannot use {path:?} for --token-file"))?);
    Ok(move || {
        let mut last = last.lock();
        if let Ok(token) = token_in(&path) {
            *last = token;
        }
        last.clone()
    })
}

fn token_in(path: &Path) -> anyhow::Result<String> {
    let text = io::read_to_string(File::open(path)?.take(MAX_TOKEN_FILE_BYTES))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(!token.is_empty() && token.bytes().all(is_legal), "it must hold a JWT and nothing else");
    Ok(token.to_owned())
}
