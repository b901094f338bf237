//! A member of a group as the input of transactions.
//!
//! Invariant: what it has returned is acknowledged only after a transaction has committed its positions. If the
//! transaction ends in any other way, it returns nothing more until it has gone back to the group's positions.

use rangelog_protocol::{ErrorKind, Result, api};

use super::{State, Subscription, SubscriptionBuilder};

impl Subscription {
    /// Makes all that has been returned, and not acknowledged, part of a transaction that is about to begin.
    pub(crate) fn enter_transaction(&mut self) -> Result<()> {
        if self.request.membership.is_none() {
            let why = "only a group has positions for a transaction to commit; give the subscription a group";
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        if std::mem::replace(&mut self.must_rewind, true) {
            let why = "the subscription's last transaction did not commit; call `next` to get its records again";
            return Err(ErrorKind::InvalidTransactionState.error(why));
        }
        Ok(())
    }

    /// What the transaction must send before it commits, but for its transactor.
    pub(crate) fn positions_to_send(&self) -> Result<api::SendPositionsRequest> {
        self.with(|state| {
            let positions = state.owed_positions()?;
            let group = state.group().to_owned();
            Ok(api::SendPositionsRequest { transactor: None, group, topic: self.topic().to_owned(), positions })
        })
    }

    /// The positions are stored already. The node is told too, since only that takes them on over the markers at a
    /// range's end, and lets a recalled range go.
    pub(crate) fn on_committed(&mut self) {
        self.with(State::acknowledge_all);
        self.must_rewind = false;
    }

    /// Leaves the group and joins it anew. A range is given out only once no transaction has a position pending in it,
    /// so this is right even if the outcome of the last commit is unknown.
    pub(super) async fn rewind(&mut self) -> Result<()> {
        self.leave().await;
        let skipped = self.skipped();
        *self = SubscriptionBuilder { client: self.client.clone(), request: self.request.clone() }.open().await?;
        self.with(|state| state.skipped += skipped);
        Ok(())
    }
}
