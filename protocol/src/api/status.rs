//! The one place where errors become gRPC statuses, and statuses become errors again.

use std::{error::Error as _, iter};

use prost::Message;
use tonic::{Code, ConnectError, Status, metadata::MetadataValue};

use crate::{Error, ErrorKind, api, error::Fields};

const KIND_TRAILER: &str = "rangelog-error-kind";
const FIELDS_TRAILER: &str = "rangelog-error-fields-bin";
const TLS_TRAILER: &str = "rangelog-tls-required";

/// Clients drop trailers of more than 8 KiB, and escaping may triple a message.
const MAX_MESSAGE_BYTES: usize = 2048;

fn code(kind: ErrorKind) -> Code {
    use ErrorKind::*;
    match kind {
        InvalidArgument | InvalidCursor | InvalidReceipt | RecordTooLarge | CorruptBatch => Code::InvalidArgument,
        UnknownTopic | UnknownRange | UnknownGroup | UnknownUser | UnknownTransaction => Code::NotFound,
        Unauthenticated => Code::Unauthenticated,
        PermissionDenied => Code::PermissionDenied,
        TopicExists => Code::AlreadyExists,
        OffsetOutOfRange => Code::OutOfRange,
        OutOfSequence
        | UnknownProducer
        | ProducerFenced
        | Conflict
        | RangeLost
        | LeaseExpired
        | InvalidTransactionState => Code::FailedPrecondition,
        Unavailable => Code::Unavailable,
        Overloaded | DiskFull => Code::ResourceExhausted,
        // Not `Unavailable`, which proxies and libraries repeat by themselves.
        OutcomeUnknown => Code::Unknown,
        Damaged => Code::DataLoss,
        Internal => Code::Internal,
    }
}

fn shortened(message: &str) -> &str {
    &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]
}

/// The answer to a call that came to a TLS port in the clear. It is `Unavailable`, since another node may take the call.
pub fn tls_required() -> Status {
    let why = "this port speaks TLS, and the call came in the clear; use a secure channel (--tls-ca)";
    let mut status = Status::from(ErrorKind::Unavailable.error(why));
    status.metadata_mut().insert(TLS_TRAILER, MetadataValue::from_static("true"));
    status
}

/// Whether `status` is [`tls_required`].
pub fn is_tls_required(status: &Status) -> bool {
    status.metadata().contains_key(TLS_TRAILER)
}

/// Whether a node sent `status`, as opposed to the caller's own library making it of a failed connection.
pub fn is_from_node(status: &Status) -> bool {
    status.metadata().contains_key(KIND_TRAILER)
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mut status = Self::new(code(error.kind()), shortened(error.message()));
        status.metadata_mut().insert(KIND_TRAILER, MetadataValue::from_static(error.kind().name()));
        if let Some(fields) = error.fields {
            let encoded = api::ErrorFields::from(*fields).encode_to_vec();
            status.metadata_mut().insert_bin(FIELDS_TRAILER, MetadataValue::from_bytes(&encoded));
        }
        status
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        if let Some(kind) = status.metadata().get(KIND_TRAILER).and_then(|name| name.to_str().ok()) {
            let fields = status.metadata().get_bin(FIELDS_TRAILER).and_then(|value| value.to_bytes().ok());
            let fields = fields.and_then(|bytes| api::ErrorFields::decode(bytes).ok());
            return api::Error { kind: kind.to_owned(), message: status.message().to_owned(), fields }.into();
        }
        let causes = || iter::successors(status.source(), |&cause| cause.source());
        let cause = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
        match status.code() {
            _ if causes().any(|cause| cause.is::<ConnectError>()) => {
                ErrorKind::Unavailable.error(format!("cannot connect: {cause}"))
            }
            Code::Unimplemented => ErrorKind::Unavailable
                .error("the server does not know this call; check that it is the gRPC port of a recent Rangelog"),
            // The gRPC library's own refusal of a message that is too large.
            Code::OutOfRange => ErrorKind::InvalidArgument.error(cause),
            _ => ErrorKind::OutcomeUnknown.error(format!("the connection failed: {cause}")),
        }
    }
}

impl From<Error> for api::Error {
    fn from(error: Error) -> Self {
        let message = shortened(error.message()).to_owned();
        Self { kind: error.kind().name().to_owned(), message, fields: error.fields.map(|fields| (*fields).into()) }
    }
}

impl From<api::Error> for Error {
    fn from(error: api::Error) -> Self {
        let mut converted = ErrorKind::from_name(&error.kind).error(error.message);
        converted.fields = error.fields.map(|api::ErrorFields { topic, range, log_start, log_end, max_bytes }| {
            Box::new(Fields { topic, range, log_start, log_end, max_bytes })
        });
        converted
    }
}

impl From<Fields> for api::ErrorFields {
    fn from(Fields { topic, range, log_start, log_end, max_bytes }: Fields) -> Self {
        Self { topic, range, log_start, log_end, max_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_that_share_a_status_are_told_apart_by_the_trailer() {
        for kind in [ErrorKind::Overloaded, ErrorKind::DiskFull] {
            let status = Status::from(kind.error("why"));
            assert_eq!(status.code(), Code::ResourceExhausted);
            assert_eq!(Error::from(status), kind.error("why"));
        }
    }

    #[test]
    fn fields_reach_the_client_in_a_status_and_within_a_response() {
        let sent = Error::before_start(crate::Offset(3), crate::Offset(10)).in_range("orders", 2).context("reading");
        for error in [Error::from(Status::from(sent.clone())), Error::from(api::Error::from(sent))] {
            assert_eq!((error.topic(), error.range()), (Some("orders"), Some(2)));
            assert_eq!((error.log_start(), error.log_end()), (Some(10), None));
        }
    }

    #[test]
    fn only_a_failure_to_connect_is_known_to_have_had_no_effect() {
        let refused = Status::from_error(Box::new(ConnectError("refused".into())));
        assert_eq!(Error::from(refused).kind(), ErrorKind::Unavailable);
        assert_eq!(Error::from(Status::unavailable("reset")).kind(), ErrorKind::OutcomeUnknown);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(Status::from(ErrorKind::Internal.error("€".repeat(1000))).message(), "€".repeat(682));
    }
}
