//! The one error that crosses nodes and reaches clients: a kind and fields for programs, and a message for people.

use std::fmt;

use crate::Offset;

/// A result whose error is Rangelog's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal,)*) => {
        /// What went wrong, in terms that a program can act on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
        }

        impl ErrorKind {
            /// The name that stands for this kind on the wire.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }

            /// The kind with this name. One that a later version added reads as [`ErrorKind::Internal`].
            pub fn from_name(name: &str) -> Self {
                match name {
                    $($name => Self::$kind,)*
                    _ => Self::Internal,
                }
            }
        }
    };
}

kinds! {
    /// The request is wrong in itself, and would be wrong again.
    InvalidArgument = "INVALID_ARGUMENT",
    /// No topic has that name.
    UnknownTopic = "UNKNOWN_TOPIC",
    /// A topic has that name already.
    TopicExists = "TOPIC_EXISTS",
    /// The topic has no range with that number.
    UnknownRange = "UNKNOWN_RANGE",
    /// No group has that name.
    UnknownGroup = "UNKNOWN_GROUP",
    /// No producer has that transactional id, or it is not the one that has.
    UnknownTransaction = "UNKNOWN_TRANSACTION",
    /// No user has that name.
    UnknownUser = "UNKNOWN_USER",
    /// The node needs a user and a password, and these were missing or wrong. The request had no effect.
    Unauthenticated = "UNAUTHENTICATED",
    /// The user has not been granted what the request needs. It had no effect.
    PermissionDenied = "PERMISSION_DENIED",
    /// The member no longer holds the range, so its acknowledgement was refused.
    RangeLost = "RANGE_LOST",
    /// The text is not a receipt, or is one of another queue.
    InvalidReceipt = "INVALID_RECEIPT",
    /// The receipt's lease has run out or been settled, so it had no effect.
    LeaseExpired = "LEASE_EXPIRED",
    /// The cursor is damaged, or belongs to another topic or cluster.
    InvalidCursor = "INVALID_CURSOR",
    /// The offset lies before the range's start or past its end.
    OffsetOutOfRange = "OFFSET_OUT_OF_RANGE",
    /// The batch is larger than the topic's `max.message.bytes`.
    RecordTooLarge = "RECORD_TOO_LARGE",
    /// The bytes are not a valid record batch.
    CorruptBatch = "CORRUPT_BATCH",
    /// The batch does not follow its producer's last one, and was not stored.
    OutOfSequence = "OUT_OF_SEQUENCE",
    /// The range does not know this producer, whose batch is not its first. It was not stored.
    UnknownProducer = "UNKNOWN_PRODUCER",
    /// The producer has since written with a higher epoch. The batch was not stored.
    ProducerFenced = "PRODUCER_FENCED",
    /// The request does not fit the state of its transaction, which may have ended. It had no effect.
    InvalidTransactionState = "INVALID_TRANSACTION_STATE",
    /// The cluster's state does not allow the change.
    Conflict = "CONFLICT",
    /// The request had no effect, and may succeed later or through another node.
    Unavailable = "UNAVAILABLE",
    /// The request was refused to bound memory. It had no effect.
    Overloaded = "OVERLOADED",
    /// The request may or may not have taken effect. Only an idempotent one is safe to repeat.
    OutcomeUnknown = "OUTCOME_UNKNOWN",
    /// Too little disk is free. The batch was not stored.
    DiskFull = "DISK_FULL",
    /// Stored data fails its checksum, and no good copy could be read.
    Damaged = "DAMAGED",
    /// A fault in Rangelog itself.
    Internal = "INTERNAL",
}

impl ErrorKind {
    /// Whether the same request may succeed if it is simply made again.
    pub const fn is_transient(self) -> bool {
        matches!(self, Self::Unavailable | Self::Overloaded | Self::OutcomeUnknown)
    }

    /// An error of this kind. The message names the cause and, where there is one, the remedy.
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into(), fields: None }
    }
}

/// A failed operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    pub(crate) fields: Option<Box<Fields>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fields {
    pub topic: Option<String>,
    pub range: Option<u32>,
    pub log_start: Option<u64>,
    pub log_end: Option<u64>,
    pub max_bytes: Option<u64>,
}

impl Error {
    /// Retention has removed `offset`, and its log now begins at `start`.
    pub fn before_start(offset: Offset, start: Offset) -> Self {
        let why = format!("offset {offset} has been removed; the log begins at {start}, so read from there");
        ErrorKind::OffsetOutOfRange.error(why).with(|fields| fields.log_start = Some(start.0))
    }

    /// `offset` lies past the `end` of its log.
    pub fn past_end(offset: Offset, end: Offset) -> Self {
        let why = format!("offset {offset} is past the end, which is {end}");
        ErrorKind::OffsetOutOfRange.error(why).with(|fields| fields.log_end = Some(end.0))
    }

    /// Records exceed their topic's limit of `max_bytes`.
    pub fn too_large(message: impl Into<String>, max_bytes: u64) -> Self {
        ErrorKind::RecordTooLarge.error(message).with(|fields| fields.max_bytes = Some(max_bytes))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause and the remedy, for a person.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The topic in which it happened, if it happened in one range.
    pub fn topic(&self) -> Option<&str> {
        self.fields.as_ref()?.topic.as_deref()
    }

    /// The number of that range.
    pub fn range(&self) -> Option<u32> {
        self.fields.as_ref()?.range
    }

    /// Where the range now begins, if retention has removed the offset that was wanted.
    pub fn log_start(&self) -> Option<u64> {
        self.fields.as_ref()?.log_start
    }

    /// Where the range ends, if the offset that was wanted lies past that.
    pub fn log_end(&self) -> Option<u64> {
        self.fields.as_ref()?.log_end
    }

    /// The topic's `max.message.bytes`, if records exceed it.
    pub fn max_bytes(&self) -> Option<u64> {
        self.fields.as_ref()?.max_bytes
    }

    /// The same error, with what was being done put in front of its message.
    #[must_use]
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    /// The same error, with more put behind its message.
    #[must_use]
    pub fn adding(self, more: impl fmt::Display) -> Self {
        Self { message: format!("{}; {more}", self.message), ..self }
    }

    /// The same error, as having happened in this range of this topic.
    #[must_use]
    pub fn in_range(self, topic: &str, range: u32) -> Self {
        self.context(format_args!("topic {topic}, range {range}")).with(|fields| {
            fields.topic = Some(topic.to_owned());
            fields.range = Some(range);
        })
    }

    fn with(mut self, set: impl FnOnce(&mut Fields)) -> Self {
        set(self.fields.get_or_insert_default());
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
