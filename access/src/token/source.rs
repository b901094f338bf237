//! Reads a provider's keys from a file or a URL. An error is transient if the provider may merely be down.

use std::{
    fmt,
    fs::File,
    io::Read,
    iter,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use rangelog_protocol::{Error, ErrorKind, Result, access::pem_text, address::is_loopback};
use rangelog_runtime::{Runtime, tls};
use reqwest::{Certificate, Client, StatusCode, Url, header::ACCEPT, redirect};

use super::keys::KeySet;

/// Far above any set of keys, or of authorities.
const MAX_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a provider's keys are.
#[derive(Clone, Debug)]
pub enum KeySource {
    /// In this file.
    File(PathBuf),
    /// At this `https` or `http` address.
    Url(Url),
}

impl KeySource {
    /// Whether someone on the network could swap the keys for their own.
    pub fn is_exposed(&self) -> bool {
        matches!(self, Self::Url(url) if url.scheme() == "http" && !is_on_this_machine(url))
    }
}

fn is_on_this_machine(url: &Url) -> bool {
    is_loopback(&format!("{}:0", url.host_str().unwrap_or_default()))
}

impl FromStr for KeySource {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if !text.contains("://") && !text.starts_with("file:") {
            return Ok(Self::File(text.into()));
        }
        let url = Url::parse(text).map_err(|error| invalid(format!("it is not a URL: {error}")))?;
        match url.scheme() {
            // The URL is named in the log.
            _ if !url.username().is_empty() || url.password().is_some() => {
                Err(invalid("the URL holds a login; leave it out, since the keys are public"))
            }
            "https" | "http" => Ok(Self::Url(url)),
            "file" => url.to_file_path().map(Self::File).map_err(|()| invalid("write a file's URL as file:///PATH")),
            other => Err(invalid(format!("keys cannot be fetched by {other}; use https, or a file's path"))),
        }
    }
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
        }
    }
}

pub(super) enum Reader {
    File(PathBuf, Runtime),
    /// Not through the runtime's network, since no simulation has a provider.
    Url(Url, Client),
}

impl Reader {
    /// A URL's server is checked against the certificates in `authority`, or else against the system's.
    pub fn new(runtime: &Runtime, source: &KeySource, authority: Option<&Path>) -> Result<Self> {
        let url = match source {
            KeySource::File(path) => return Ok(Self::File(path.clone(), runtime.clone())),
            KeySource::Url(url) => url,
        };
        // The HTTP library takes its cryptography from the process, and this fails only if that has some already.
        _ = tls::provider().install_default();
        // A redirect could lead from https to http.
        let mut client = Client::builder().timeout(FETCH_TIMEOUT).redirect(redirect::Policy::none());
        client = client.user_agent("rangelog").pool_max_idle_per_host(0);
        if is_on_this_machine(url) {
            client = client.no_proxy();
        }
        if let Some(path) = authority {
            client = client.tls_certs_only(authorities(path).map_err(|error| error.context(path.display()))?);
        } else if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        Ok(Self::Url(url.clone(), client.build().map_err(|error| invalid(with_causes(error)))?))
    }

    pub async fn read(&self) -> Result<KeySet> {
        let json = match self {
            Self::File(path, runtime) => {
                let path = path.clone();
                runtime.blocking(move || read_file(&path)).await?
            }
            Self::Url(url, client) => fetch(client, url).await?,
        };
        KeySet::parse(&json).map_err(invalid)
    }
}

async fn fetch(client: &Client, url: &Url) -> Result<Vec<u8>> {
    let down = |error| ErrorKind::Unavailable.error(with_causes(error));
    let request = client.get(url.clone()).header(ACCEPT, "application/jwk-set+json, application/json");
    let mut response = request.send().await.map_err(down)?;
    let status = response.status();
    if !status.is_success() {
        let is_busy = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        let kind =
            if is_busy || status.is_server_error() { ErrorKind::Unavailable } else { ErrorKind::InvalidArgument };
        return Err(kind.error(format!("the server answers {status}")));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(down)? {
        body.extend_from_slice(&chunk);
        check_size(&body)?;
    }
    Ok(body)
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| invalid(error.to_string()))?;
    check_size(&bytes).map(|()| bytes)
}

fn check_size(bytes: &[u8]) -> Result<()> {
    if bytes.len() <= MAX_BYTES { Ok(()) } else { Err(invalid("it is larger than 1MiB")) }
}

fn authorities(path: &Path) -> Result<Vec<Certificate>> {
    let found = Certificate::from_pem_bundle(pem_text(&read_file(path)?)).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| invalid("it holds no certificate in PEM"))
}

/// The library's own message says only that a request failed.
fn with_causes(error: reqwest::Error) -> String {
    let error: &dyn std::error::Error = &error.without_url();
    Vec::from_iter(iter::successors(Some(error), |error| error.source()).map(ToString::to_string)).join(": ")
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_exposed_only_by_http_beyond_this_machine() {
        for (text, is_exposed) in [
            ("keys.json", false),
            ("file:///etc/keys.json", false),
            ("https://idp.example/keys", false),
            ("http://localhost:8080/keys", false),
            ("http://[::1]/keys", false),
            ("HTTP://localhost.example/keys", true),
        ] {
            assert_eq!(text.parse::<KeySource>().unwrap().is_exposed(), is_exposed, "{text}");
        }
        for text in ["ftp://idp.example/keys", "https://", "file://host/keys", "https://me:secret@idp.example/"] {
            assert!(!text.parse::<KeySource>().unwrap_err().message().contains("secret"), "{text}");
        }
    }
}
