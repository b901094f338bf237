//! The object store, which all the nodes of a cluster share (S4).

mod location;
mod real;

use std::{fmt::Display, ops::Range};

use bytes::Bytes;
use futures::future::BoxFuture;
pub use location::{Endpoint, Location};
use rangelog_protocol::{Error, ErrorKind};
pub use real::{REQUEST_TIMEOUT, open};

/// Why a request to the store failed. Its text holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ObjectError {
    /// The store has answered that there is no such object.
    #[error("{0}")]
    Missing(String),
    /// The bucket, the key or the directory is wrong, so trying again is of no use.
    #[error("{0}")]
    Refused(String),
    /// The store is down, slow or out of reach. The request may yet take effect.
    #[error("{0}")]
    Unavailable(String),
}

impl From<ObjectError> for Error {
    /// A refusal is the operator's to mend, and must not look to a client like a fault of its own login.
    fn from(error: ObjectError) -> Self {
        match error {
            ObjectError::Missing(why) => ErrorKind::Damaged.error(why),
            ObjectError::Refused(why) | ObjectError::Unavailable(why) => ErrorKind::Unavailable.error(why),
        }
    }
}

/// Whether a store has an object.
pub async fn has_object(store: &dyn ObjectStore, name: &str) -> Result<bool, ObjectError> {
    match store.size_of(name).await {
        Err(ObjectError::Missing(_)) => Ok(false),
        size => size.map(|_| true),
    }
}

/// What to tell an operator whose node has a store without the cluster's landmark.
pub fn foreign_store(store: &(impl Display + ?Sized)) -> String {
    format!(
        "the object store {store} does not have this cluster's objects; give every node a tier.url that leads to the \
         same bucket, or to the same shared directory, and see that it is mounted"
    )
}

/// The outcome of a request to the store.
pub type Reply<'a, T> = BoxFuture<'a, Result<T, ObjectError>>;

/// Named objects, each of which appears whole and durably or not at all. It is displayed as its URL.
pub trait ObjectStore: Display + Send + Sync {
    /// The size of every part of an upload but the last.
    fn part_bytes(&self) -> usize;

    /// Stores an object in one request.
    fn put<'a>(&'a self, name: &'a str, bytes: Bytes) -> Reply<'a, ()>;

    /// Begins to store an object in parts.
    fn put_in_parts<'a>(&'a self, name: &'a str) -> Reply<'a, Box<dyn Multipart>>;

    /// These bytes of an object, or all of them. There are fewer if the object is shorter.
    fn get<'a>(&'a self, name: &'a str, within: Option<Range<u64>>) -> Reply<'a, Bytes>;

    /// The size of an object.
    fn size_of<'a>(&'a self, name: &'a str) -> Reply<'a, u64>;

    /// Stores a copy of an object, without downloading it.
    fn copy<'a>(&'a self, from: &'a str, to: &'a str) -> Reply<'a, ()>;

    /// Deletes an object if it exists, and whatever an unfinished upload of it has left. That may have a
    /// [`Multipart::id`].
    fn delete<'a>(&'a self, name: &'a str, multipart: Option<&'a str>) -> Reply<'a, ()>;

    /// The last parts of the names that lie directly within `directory`, those of directories included.
    fn list<'a>(&'a self, directory: &'a str) -> Reply<'a, Vec<String>>;
}

/// An upload in parts.
pub trait Multipart: Send {
    /// What the store needs to be told to delete the parts, if the object's name is not enough.
    fn id(&self) -> Option<&str>;

    /// Stores the next part.
    fn add(&mut self, part: Bytes) -> Reply<'_, ()>;

    /// Makes the object of the parts.
    fn finish(&mut self) -> Reply<'_, ()>;
}
