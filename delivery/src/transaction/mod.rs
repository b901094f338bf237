//! Transactions: the coordinator that decides them, and the calls by which any node reaches it.
//!
//! ```text
//! Empty ─ enlist ─► Open ─ decide ─► Ending ─ every marker is committed ─► Ended ─ enlist ─► Open …
//! ```
//!
//! Promises: a partition or a group is durably enlisted before it takes anything of a transaction, and the decision is
//! durable before any marker is written (T1). A producer's next transaction begins only once every marker of its last is
//! committed. `producer` has the rules, `state` stores them, and `finish` writes the markers. `calls` is a frontend's
//! side, and `answers` the coordinator's. `overdue` closes what a loss or a frozen node has left open.

mod answers;
mod calls;
mod finish;
mod overdue;
mod producer;
mod state;
mod stored;

use rangelog_protocol::{Error, ErrorKind};

pub(crate) use self::state::Registry;
pub use self::{calls::Producing, producer::Instance};
use crate::Delivery;

pub(crate) fn serve(delivery: &Delivery) {
    delivery.handle(answers::init);
    delivery.handle(answers::enlist);
    delivery.handle(answers::end);
    delivery.handle(answers::abort);
    delivery.handle(answers::describe);
    delivery.handle(answers::list);
    let runtime = &delivery.0.runtime;
    runtime.spawn("transaction coordination", delivery.0.transactions.clone().follow_metadata());
    runtime.spawn("overdue transactions", delivery.clone().close_overdue());
}

fn unknown_id(id: &str) -> Error {
    let why = format!("no producer has the transactional id {id:?}; `rangelog transaction list` shows those in use");
    ErrorKind::UnknownTransaction.error(why)
}
