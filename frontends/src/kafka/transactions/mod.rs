//! Transactions, for older clients and for those of KIP-890. Any node forwards to an id's coordinator.

pub(super) mod admin;
pub(super) mod end;
pub(super) mod enlist;
pub(super) mod init;
pub(super) mod producers;

use rangelog_access::Need;
use rangelog_delivery::Delivery;
use rangelog_protocol::{Error, ErrorKind, Result, access::Permission, transaction::Isolation};

pub(super) use self::end::Seen;
use super::{
    Call,
    code::{Code, Refusal},
};

impl Call {
    /// The operations on transactions, if the client has `permission` on this id.
    pub(super) async fn transaction(&self, permission: Permission, id: &str) -> Result<&Delivery> {
        self.who.check(Need::Transaction(permission, id)).await.map(|()| &self.backend.delivery)
    }
}

/// The codes that depend on which request was refused, and on its version.
#[derive(Clone, Copy)]
pub(super) struct Codes {
    pub fenced: Code,
    /// The partition or the group is not in an open transaction.
    pub invalid_state: Code,
    pub unknown_id: Code,
    /// The coordinator is out of reach for now, or is still ending the last transaction.
    pub unreachable: Code,
}

impl Codes {
    /// For a request to the coordinator, from a client that may be too old to know `ProducerFenced`.
    pub fn of_coordinator(knows_fenced: bool) -> Self {
        Self {
            fenced: if knows_fenced { Code::ProducerFenced } else { Code::InvalidProducerEpoch },
            invalid_state: Code::InvalidTxnState,
            unknown_id: Code::InvalidProducerIdMapping,
            unreachable: Code::CoordinatorNotAvailable,
        }
    }

    /// For a request that writes records or positions, from a client that may be too old to know `TransactionAbortable`.
    pub fn of_write(knows_abortable: bool) -> Self {
        let invalid_state = if knows_abortable { Code::TransactionAbortable } else { Code::InvalidTxnState };
        Self { invalid_state, ..Self::of_coordinator(false) }
    }

    pub fn refusal(self, error: &Error) -> Refusal {
        let code = match error.kind() {
            ErrorKind::ProducerFenced => self.fenced,
            ErrorKind::InvalidTransactionState => self.invalid_state,
            ErrorKind::UnknownTransaction => self.unknown_id,
            ErrorKind::InvalidArgument => Code::InvalidRequest,
            // A conflict is a cluster that is too old. Of the final codes, this is the one that every client knows.
            ErrorKind::PermissionDenied | ErrorKind::Unauthenticated | ErrorKind::Conflict => {
                Code::TransactionalIdAuthorizationFailed
            }
            kind if kind.is_transient() || kind == ErrorKind::DiskFull => self.unreachable,
            _ => Code::UnknownServerError,
        };
        code.because(error.message())
    }

    pub fn code(self, error: &Error) -> Code {
        self.refusal(error).code
    }
}

/// Kafka reads any other number as uncommitted too.
pub(super) fn isolation(level: i8) -> Isolation {
    if level == 1 { Isolation::Committed } else { Isolation::Uncommitted }
}
