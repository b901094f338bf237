//! S3 and plain directories, through the `object_store` crate.

use std::{fmt, ops::Range, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt};
use object_store::{
    BackoffConfig, GetOptions, MultipartUpload, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    local::LocalFileSystem,
    multipart::{MultipartStore, PartId},
    path::Path,
};
use rangelog_protocol::{ErrorKind, Result};

use super::{Endpoint, Location, Multipart, ObjectError, ObjectStore, Reply};
use crate::{disk::unless_missing, tls};

/// A request is given up after this long, its retries included.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// S3 takes no part below 5 MiB.
const PART_BYTES: usize = 8 << 20;
/// S3's names for what no retry mends, each with what the operator should look at.
const REFUSALS: [(&str, &str); 8] = [
    ("NoSuchBucket", "the bucket does not exist; create it, or correct tier.url"),
    ("InvalidBucketName", "that is no name for a bucket; correct tier.url"),
    ("InvalidAccessKeyId", "it does not know the key in AWS_ACCESS_KEY_ID"),
    ("SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY is not that of AWS_ACCESS_KEY_ID"),
    ("InvalidToken", "it does not accept AWS_SESSION_TOKEN"),
    ("AccessDenied", "the key in AWS_ACCESS_KEY_ID must be allowed to list, get, put and delete objects there"),
    ("AuthorizationHeaderMalformed", "the bucket is not in the region that AWS_REGION names"),
    ("PermanentRedirect", "the bucket is not in the region that AWS_REGION names"),
];

/// The store at `location`. It makes no request, and no directory. A bucket's login comes from the `AWS_*` variables.
pub fn open(location: &Location, endpoint: Option<&Endpoint>) -> Result<Arc<dyn ObjectStore>> {
    let unusable =
        |why: &dyn fmt::Display| ErrorKind::InvalidArgument.error(format!("cannot use tier.url {location}: {why}"));
    let store = match location {
        Location::Bucket { name, prefix } => {
            let bucket = Arc::new(bucket(name, endpoint).map_err(|why| unusable(&why))?);
            let root = Path::parse(prefix).map_err(|error| unusable(&error))?;
            Store { location: location.clone(), objects: bucket.clone(), root, backend: Backend::Bucket(bucket) }
        }
        Location::Directory(path) => {
            let path = std::path::absolute(path).map_err(|error| unusable(&error))?;
            let root = Path::from_absolute_path(without_parents(&path)).map_err(|error| unusable(&error))?;
            let files = Arc::new(LocalFileSystem::new().with_fsync(true));
            Store { location: Location::Directory(path), objects: files.clone(), root, backend: Backend::Files(files) }
        }
    };
    Ok(Arc::new(store))
}

/// An object's name may have no `..` in it, so the part of the path that exists is resolved.
fn without_parents(path: &std::path::Path) -> PathBuf {
    let resolved = |known: &std::path::Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}

fn bucket(name: &str, endpoint: Option<&Endpoint>) -> Result<AmazonS3, String> {
    // The HTTP library takes its cryptography from the process, and this fails only if that has some already.
    _ = tls::provider().install_default();
    let retry = RetryConfig { backoff: BackoffConfig::default(), max_retries: 3, retry_timeout: REQUEST_TIMEOUT / 3 };
    // Hashing a part would hold up the node's other tasks, and every object is read back and verified anyway.
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry).with_unsigned_payload(true);
    for key in [AmazonS3ConfigKey::AccessKeyId, AmazonS3ConfigKey::SecretAccessKey, AmazonS3ConfigKey::Token] {
        // A file of variables that was saved on Windows leaves a carriage return at the end of each.
        if let Some(value) = builder.get_config_value(&key) {
            builder = builder.with_config(key, value.trim());
        }
    }
    if let Some(endpoint) = endpoint {
        // Without a login the library would wait for a cloud's metadata service, which such a server knows nothing of.
        let logins = [AmazonS3ConfigKey::AccessKeyId, AmazonS3ConfigKey::RoleArn, AmazonS3ConfigKey::MetadataEndpoint];
        if logins.iter().all(|key| builder.get_config_value(key).is_none()) {
            return Err("tier.endpoint needs a login in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".to_owned());
        }
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.to_string());
        builder = builder.with_allow_http(endpoint.is_plain());
    }
    builder.build().map_err(|error| error.to_string())
}

struct Store {
    location: Location,
    objects: Arc<dyn object_store::ObjectStore>,
    root: Path,
    backend: Backend,
}

enum Backend {
    Bucket(Arc<AmazonS3>),
    Files(Arc<LocalFileSystem>),
}

impl Store {
    fn path(&self, name: &str) -> Path {
        self.root.parts().chain(Path::from(name).parts()).collect()
    }

    async fn discard_parts(&self, path: &Path, multipart: Option<&str>) -> object_store::Result<()> {
        match (&self.backend, multipart) {
            (Backend::Bucket(bucket), Some(id)) => bucket.abort_multipart(path, &id.to_owned()).await,
            (Backend::Bucket(_), None) => Ok(()),
            (Backend::Files(files), _) => {
                // The library writes to this file first, and a crash leaves it where no listing shows it.
                let mut staged = files.path_to_filesystem(path)?.into_os_string();
                staged.push("#1");
                let removed = unless_missing(tokio::fs::remove_file(staged).await);
                removed.map(drop).map_err(|error| object_store::Error::Generic { store: "file", source: error.into() })
            }
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(f)
    }
}

impl ObjectStore for Store {
    fn part_bytes(&self) -> usize {
        PART_BYTES
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Bytes) -> Reply<'a, ()> {
        request(&self.location, name, async move { self.objects.put(&self.path(name), bytes.into()).await.map(drop) })
    }

    fn put_in_parts<'a>(&'a self, name: &'a str) -> Reply<'a, Box<dyn Multipart>> {
        request(&self.location, name, async move {
            let path = self.path(name);
            let parts = match &self.backend {
                Backend::Bucket(bucket) => {
                    let id = bucket.create_multipart(&path).await?;
                    Parts::Bucket { bucket: bucket.clone(), path, id, stored: Vec::new() }
                }
                Backend::Files(_) => Parts::File(self.objects.put_multipart(&path).await?),
            };
            Ok(Box::new(Upload { location: self.location.clone(), name: name.to_owned(), parts }) as _)
        })
    }

    fn get<'a>(&'a self, name: &'a str, within: Option<Range<u64>>) -> Reply<'a, Bytes> {
        request(&self.location, name, async move {
            self.objects.get_opts(&self.path(name), GetOptions::new().with_range(within)).await?.bytes().await
        })
    }

    fn size_of<'a>(&'a self, name: &'a str) -> Reply<'a, u64> {
        request(&self.location, name, async move { Ok(self.objects.head(&self.path(name)).await?.size) })
    }

    fn copy<'a>(&'a self, from: &'a str, to: &'a str) -> Reply<'a, ()> {
        request(&self.location, from, async move { self.objects.copy(&self.path(from), &self.path(to)).await })
    }

    fn delete<'a>(&'a self, name: &'a str, multipart: Option<&'a str>) -> Reply<'a, ()> {
        let unless_gone = |outcome| if matches!(outcome, Err(ObjectError::Missing(_))) { Ok(()) } else { outcome };
        Box::pin(async move {
            let path = self.path(name);
            // The parts go first, so that no object can be made of them afterwards.
            unless_gone(request(&self.location, name, self.discard_parts(&path, multipart)).await)?;
            unless_gone(request(&self.location, name, self.objects.delete(&path)).await)
        })
    }

    fn list<'a>(&'a self, directory: &'a str) -> Reply<'a, Vec<String>> {
        request(&self.location, directory, async move {
            let listed = self.objects.list_with_delimiter(Some(&self.path(directory))).await?;
            let paths = listed.common_prefixes.iter().chain(listed.objects.iter().map(|object| &object.location));
            Ok(paths.filter_map(Path::filename).map(str::to_owned).collect())
        })
    }
}

struct Upload {
    location: Location,
    name: String,
    parts: Parts,
}

enum Parts {
    Bucket { bucket: Arc<AmazonS3>, path: Path, id: String, stored: Vec<PartId> },
    File(Box<dyn MultipartUpload>),
}

impl Multipart for Upload {
    fn id(&self) -> Option<&str> {
        if let Parts::Bucket { id, .. } = &self.parts { Some(id) } else { None }
    }

    fn add(&mut self, part: Bytes) -> Reply<'_, ()> {
        let adding = match &mut self.parts {
            Parts::Bucket { bucket, path, id, stored } => {
                bucket.put_part(path, id, stored.len(), part.into()).map_ok(|part| stored.push(part)).boxed()
            }
            Parts::File(file) => file.put_part(part.into()),
        };
        request(&self.location, &self.name, adding)
    }

    fn finish(&mut self) -> Reply<'_, ()> {
        let finishing = match &mut self.parts {
            Parts::Bucket { bucket, path, id, stored } => bucket.complete_multipart(path, id, std::mem::take(stored)),
            Parts::File(file) => file.complete(),
        };
        request(&self.location, &self.name, finishing.map_ok(drop))
    }
}

fn request<'a, T>(
    store: &'a Location,
    name: &'a str,
    call: impl Future<Output = object_store::Result<T>> + Send + 'a,
) -> Reply<'a, T> {
    Box::pin(async move {
        let late = |_| ObjectError::Unavailable(format!("the object store {store} did not answer in time"));
        tokio::time::timeout(REQUEST_TIMEOUT, call).await.map_err(late)?.map_err(|error| explain(store, name, &error))
    })
}

fn explain(store: &Location, name: &str, error: &object_store::Error) -> ObjectError {
    let text = error.to_string();
    // The body of an answer may repeat the request's key and token, so only its code is kept.
    let (summary, body) = text.split_once('<').unwrap_or((&text, ""));
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
    let refused = |why: &str| ObjectError::Refused(format!("the object store {store} cannot be used: {why}"));
    match error {
        _ if let Some((_, why)) = REFUSALS.iter().find(|(known, _)| *known == code) => refused(why),
        object_store::Error::NotFound { .. } => {
            ObjectError::Missing(format!("object {name} is missing from the object store {store}"))
        }
        object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => {
            refused("it refuses the key in AWS_ACCESS_KEY_ID")
        }
        _ if matches!(store, Location::Directory(_)) => refused(summary),
        _ => ObjectError::Unavailable(format!("the object store {store} is failing: {summary}{code}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_named_by_its_code_and_its_body_is_not_repeated() {
        let explained = |code: &str| {
            let body = format!("status 403: <?xml?><Error><Code>{code}</Code><Token>hunter2</Token></Error>");
            let error = object_store::Error::Generic { store: "S3", source: body.into() };
            explain(&"s3://logs".parse().unwrap(), "a", &error)
        };
        assert!(matches!(explained("NoSuchBucket"), ObjectError::Refused(why) if why.contains("s3://logs")));
        assert!(
            matches!(explained("SlowDown"), ObjectError::Unavailable(why) if why.ends_with("status 403: SlowDown"))
        );
        assert!(["SignatureDoesNotMatch", "SlowDown"].iter().all(|it| !explained(it).to_string().contains("hunter2")));
    }

    #[tokio::test]
    async fn deleting_from_a_directory_takes_what_a_crashed_upload_has_left() {
        let directory = tempfile::tempdir().unwrap();
        let store = open(&Location::Directory(directory.path().to_owned()), None).unwrap();
        let mut upload = store.put_in_parts("segments/1").await.unwrap();
        upload.add(Bytes::from_static(b"half")).await.unwrap();
        std::mem::forget(upload);
        let files = || std::fs::read_dir(directory.path().join("segments")).unwrap().count();
        assert_eq!((files(), store.list("segments").await), (1, Ok(Vec::new())));

        store.delete("segments/1", None).await.unwrap();
        assert_eq!(files(), 0);
        assert!(matches!(store.get("segments/1", None).await, Err(ObjectError::Missing(_))));
    }
}
