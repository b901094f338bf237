//! Where an object store is, as an operator writes it.
//!
//! These are logged and shown, so a login in one is refused, and is not repeated in the refusal.

use std::{fmt, path::PathBuf, str::FromStr};

use rangelog_protocol::{Error, ErrorKind, Result};
use reqwest::Url;

/// `s3://BUCKET/PREFIX` or `file:///DIR`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// In S3, or a store that speaks its protocol.
    Bucket {
        /// The bucket's name.
        name: String,
        /// What the objects' names begin with. It has no slash at either end, and may be empty.
        prefix: String,
    },
    /// In a directory.
    Directory(PathBuf),
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str = "use s3://BUCKET/PREFIX or file:///DIR";
        let url = public_url(text, FORMS)?;
        match (url.scheme(), url.host_str()) {
            ("s3", Some(_)) if url.port().is_some() => {
                Err(invalid("a bucket has no port; name the server in tier.endpoint".to_owned()))
            }
            ("s3", Some(name)) => {
                let prefix = object_store::path::Path::from_url_path(url.path());
                let prefix = prefix.map_err(|error| invalid(format!("its prefix is not usable: {error}")))?;
                Ok(Self::Bucket { name: name.to_owned(), prefix: prefix.into() })
            }
            ("file", None) if let Ok(path) = url.to_file_path() => Ok(Self::Directory(path)),
            ("file", _) => {
                Err(invalid(format!("{text:?} names no absolute path; use file:///DIR, with three slashes")))
            }
            _ => Err(invalid(format!("{text:?} names no bucket and no directory; {FORMS}"))),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { name, prefix } if prefix.is_empty() => write!(f, "s3://{name}"),
            Self::Bucket { name, prefix } => write!(f, "s3://{name}/{prefix}"),
            Self::Directory(path) => write!(f, "file://{}", path.display()),
        }
    }
}

/// The server of a store that speaks S3's protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(Url);

impl Endpoint {
    pub(super) fn is_plain(&self) -> bool {
        self.0.scheme() == "http"
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str = "use https://HOST[:PORT] or http://HOST[:PORT]";
        let url = public_url(text, FORMS)?;
        let is_http = matches!(url.scheme(), "http" | "https");
        is_http.then_some(Self(url)).ok_or_else(|| invalid(format!("{text:?} is not a server's address; {FORMS}")))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_str().trim_end_matches('/').fmt(f)
    }
}

fn public_url(text: &str, forms: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(|error| invalid(format!("it is not a URL ({error}); {forms}")))?;
    // A key may have a slash in it, and is then taken for a part of the path.
    if url.scheme() != "file" && text.contains('@') || url.query().is_some() || url.fragment().is_some() {
        let why = "it holds a login or options; give those in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the like";
        return Err(invalid(why.to_owned()));
    }
    Ok(url)
}

fn invalid(why: String) -> Error {
    ErrorKind::InvalidArgument.error(why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_reads_back_as_it_is_shown() {
        for (typed, shown) in [
            ("s3://logs", "s3://logs"),
            ("s3://logs/", "s3://logs"),
            ("S3://logs/eu/west/", "s3://logs/eu/west"),
            ("file:///mnt/cold store", "file:///mnt/cold store"),
        ] {
            let location: Location = typed.parse().unwrap();
            assert_eq!((location.to_string().as_str(), shown.parse()), (shown, Ok(location)));
        }
    }

    #[test]
    fn a_wrong_location_is_refused_with_its_remedy() {
        for (typed, remedy) in [
            ("/mnt/tier", "file:///DIR"),
            ("file://mnt/tier", "three slashes"),
            ("s3://minio:9000/logs", "tier.endpoint"),
            ("gs://logs", "s3://BUCKET/PREFIX"),
            ("s3://logs/a//b", "prefix"),
        ] {
            assert!(typed.parse::<Location>().unwrap_err().message().contains(remedy), "{typed}");
        }
        assert!("minio:9000".parse::<Endpoint>().unwrap_err().message().contains("http://HOST"));
    }

    #[test]
    fn a_login_is_refused_and_not_repeated() {
        for typed in ["s3://key:hunter2@logs", "s3://key:7/hunter2@logs", "s3://key:x/hunter2@logs", "s3://a?b=hunter2"]
        {
            assert!(!typed.parse::<Location>().unwrap_err().message().contains("hunter2"));
            assert!(!typed.replace("s3", "http").parse::<Endpoint>().unwrap_err().message().contains("hunter2"));
        }
    }
}
