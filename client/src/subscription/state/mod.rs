//! What a subscription has been sent, has handed out, and owes its node. It has no I/O, and outlasts any one stream.
//!
//! Invariant: a record is handed out only while its range is held and not recalled. Whatever has not been handed out
//! is dropped when that ends, or when the stream does, and the next stream resumes just after what has.

use std::collections::{BTreeMap, VecDeque};

use rangelog_protocol::{
    Error, ErrorKind, Offset, Result,
    api::{self, subscribe_response::Event, subscription::From},
    cursor::Cursor,
};

use super::doubts::Doubts;
use crate::{Position, StoredRecord, reader::Unread};

/// Credit goes back once it is this fraction of the window.
const CREDIT_STEPS: u64 = 4;

#[derive(Default)]
pub(super) struct State {
    /// As the user asked, until the subscription has opened.
    request: api::Subscription,
    inbox: VecDeque<Received>,
    /// Just after the records that were handed out.
    pub cursor: Option<Cursor>,
    holds: BTreeMap<u32, Hold>,
    owed: api::Credit,
    /// Whether there may be credit, acknowledgements or releases to send.
    pub has_news: bool,
    pub is_caught_up: bool,
    pub skipped: u64,
    /// The acknowledgements that may have failed, since the user was last told.
    pub doubts: Doubts,
    /// A range that was lost with records that had been handed out and not acknowledged. They come again.
    forfeited: Option<u32>,
    pub is_closing: bool,
    /// How the last stream ended, if there will be no other.
    pub outcome: Option<Result<()>>,
}

/// What has come and not been handed out.
enum Received {
    Records(Unread, api::Credit),
    /// The cursor takes this step only after the records before it.
    Moved(api::Moved),
}

/// A range that the member holds. Each offset is the first that has not reached that stage.
struct Hold {
    grant: u64,
    handed: u64,
    acknowledged: u64,
    reported: u64,
    committed: u64,
    phase: Phase,
}

impl Hold {
    fn at(grant: u64, offset: u64) -> Self {
        Self { grant, handed: offset, acknowledged: offset, reported: offset, committed: offset, phase: Phase::Active }
    }

    /// Whether a record has been handed out and not acknowledged.
    fn is_owed(&self) -> bool {
        self.handed > self.acknowledged
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Active,
    Recalled,
    Released,
}

impl State {
    pub fn new(request: api::Subscription) -> Self {
        Self { request, ..Self::default() }
    }

    pub fn is_member(&self) -> bool {
        self.request.membership.is_some()
    }

    /// Empty unless it is a member.
    pub fn group(&self) -> &str {
        self.request.membership.as_ref().map_or("", |membership| &membership.group)
    }

    /// The first message of a new stream.
    pub fn opening(&self) -> api::Subscription {
        let mut request = self.request.clone();
        if let Some(cursor) = &self.cursor {
            request.from = Some(From::Cursor(cursor.to_string()));
            request.wait_for_topic = false;
        }
        if let Some(membership) = &mut request.membership {
            let held =
                |(&range, hold): (&u32, &Hold)| api::HeldOffset { range, grant: hold.grant, offset: hold.handed };
            membership.resume = self.holds.iter().map(held).collect();
        }
        request
    }

    pub fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            // The topic may be created between two streams, and must then still be read from its start.
            Event::Waiting(_) => self.request.from = None,
            Event::Opened(opened) => self.on_opened(opened)?,
            Event::Records(api::Pushed { range, offset, batches, cost, .. }) => {
                self.inbox.push_back(Received::Records(Unread::new(range, offset, batches)?, cost.unwrap_or_default()));
            }
            Event::Moved(moved) => self.inbox.push_back(Received::Moved(moved)),
            Event::CaughtUp(_) => self.is_caught_up = true,
            Event::Assigned(api::HeldOffset { range, grant, offset }) => {
                self.holds.entry(range).or_insert(Hold::at(grant, offset));
                self.cursor.iter_mut().for_each(|cursor| cursor.set_position(range, Offset(offset)));
            }
            Event::Recalled(held) => {
                self.holds.entry(held.range).and_modify(|hold| hold.phase = Phase::Recalled);
                self.discard(held.range);
            }
            Event::Revoked(held) => {
                if let Some(hold) = self.holds.remove(&held.range) {
                    self.forfeited = hold.is_owed().then_some(held.range).or(self.forfeited);
                    if hold.acknowledged > held.offset {
                        self.doubts.add(held.range, hold.acknowledged, lost(held.range));
                    }
                }
                self.discard(held.range);
            }
            Event::Committed(held) => _ = self.holds.entry(held.range).and_modify(|hold| hold.committed = held.offset),
            // Its range is revoked too, which reports it.
            Event::Refused(refusal) => tracing::debug!(?refusal, "an acknowledgement was refused"),
            Event::Skipped(api::Skipped { range, start, end }) => {
                tracing::warn!(
                    self.request.topic,
                    range,
                    start,
                    end,
                    "records were deleted before the group read them"
                );
                self.skipped += end.saturating_sub(start);
            }
        }
        Ok(())
    }

    fn on_opened(&mut self, api::Opened { cursor, member, resumed }: api::Opened) -> Result<()> {
        // The node may have found that a cursor can go on with more passes.
        let opened: Cursor = cursor.parse()?;
        let passes = opened.passes();
        self.cursor.get_or_insert(opened).set_passes(passes);
        self.request.membership.iter_mut().for_each(|membership| membership.replaces.clone_from(&member));
        let gone = Vec::from_iter(self.holds.extract_if(.., |range, _| resumed.binary_search(range).is_err()));
        self.forfeited = gone.iter().find(|(_, hold)| hold.is_owed()).map(|&(range, _)| range).or(self.forfeited);
        for (range, hold) in gone.into_iter().filter(|(_, hold)| hold.acknowledged > hold.committed) {
            let why =
                format!("range {range} was lost with its stream; what was acknowledged last may be delivered again");
            self.doubts.add(range, hold.acknowledged, ErrorKind::OutcomeUnknown.error(why));
        }
        for hold in self.holds.values_mut() {
            hold.reported = hold.committed;
            hold.phase = Phase::Active;
        }
        self.has_news = true;
        Ok(())
    }

    /// The stream has ended, and its window with it.
    pub fn on_broken(&mut self) {
        self.inbox.clear();
        self.owed = api::Credit::default();
        self.is_caught_up = false;
    }

    /// Hands out a record, if there is one. After an error, the next call fails in the same place.
    pub fn take(&mut self) -> Result<Option<StoredRecord>> {
        while let Some(received) = self.inbox.front_mut() {
            let (unread, cost) = match received {
                Received::Records(unread, cost) => (unread, cost),
                Received::Moved(api::Moved { left, entered }) => {
                    if let Some(frontier) = self.cursor.as_mut().and_then(Cursor::frontier_mut) {
                        left.iter().for_each(|range| _ = frontier.remove(range));
                        frontier.extend(entered.iter().map(|at| (at.range, Offset(at.offset))));
                    }
                    self.inbox.pop_front();
                    continue;
                }
            };
            if let Some(record) = unread.next_record()? {
                self.holds.entry(record.range).and_modify(|hold| hold.handed = record.offset + 1);
                self.cursor.iter_mut().for_each(|cursor| cursor.set_position(record.range, Offset(record.offset + 1)));
                return Ok(Some(record));
            }
            let cost = *cost;
            self.inbox.pop_front();
            self.owe(cost);
        }
        Ok(None)
    }

    pub fn acknowledge(&mut self, Position { range, offset }: Position) {
        match self.holds.get_mut(&range).filter(|hold| offset < hold.handed) {
            Some(hold) => {
                hold.acknowledged = hold.acknowledged.max(offset + 1);
                self.has_news = true;
            }
            None if self.request.membership.is_some() => self.doubts.add(range, offset.saturating_add(1), lost(range)),
            None => {
                self.doubts.fail(ErrorKind::InvalidArgument.error("only a member of a group can acknowledge a record"))
            }
        }
    }

    /// The positions that would acknowledge all that has been handed out. It fails if some of that comes again anyway.
    pub fn owed_positions(&self) -> Result<Vec<api::HeldOffset>> {
        self.forfeited.map_or(Ok(()), |range| Err(lost(range)))?;
        let owed = self.holds.iter().filter(|(_, hold)| hold.is_owed());
        Ok(owed.map(|(&range, hold)| api::HeldOffset { range, grant: hold.grant, offset: hold.handed }).collect())
    }

    /// A transaction has committed the [owed positions](State::owed_positions), also those of ranges lost since.
    pub fn acknowledge_all(&mut self) {
        self.holds.values_mut().for_each(|hold| hold.acknowledged = hold.handed);
        self.forfeited = None;
        self.has_news = true;
    }

    /// What has come of the acknowledgements in the ranges that are held, once that is known.
    pub fn verdict(&self) -> Option<Result<()>> {
        if self.holds.values().all(|hold| hold.committed >= hold.acknowledged) {
            return Some(Ok(()));
        }
        let cause = self.outcome.clone()?.err().map_or("the stream ended".to_owned(), |error| error.to_string());
        let why = format!("what was acknowledged last may be delivered again: {cause}");
        Some(Err(ErrorKind::OutcomeUnknown.error(why)))
    }

    /// All that the node has not been told yet.
    pub fn take_news(&mut self) -> Option<api::SubscribeRequest> {
        let credit = Some(std::mem::take(&mut self.owed)).filter(|credit| *credit != api::Credit::default());
        let mut news = api::SubscribeRequest { credit, ..Default::default() };
        for (&range, hold) in &mut self.holds {
            let held = api::HeldOffset { range, grant: hold.grant, offset: hold.acknowledged };
            if std::mem::replace(&mut hold.reported, hold.acknowledged) < hold.acknowledged {
                news.acknowledge.push(held);
            }
            if hold.phase == Phase::Recalled && hold.acknowledged == hold.handed {
                hold.phase = Phase::Released;
                news.release.push(held);
            }
        }
        self.has_news = false;
        (news != api::SubscribeRequest::default()).then_some(news)
    }

    fn discard(&mut self, range: u32) {
        for received in std::mem::take(&mut self.inbox) {
            match received {
                Received::Records(unread, cost) if unread.range == range => self.owe(cost),
                received => self.inbox.push_back(received),
            }
        }
        self.has_news = true;
    }

    fn owe(&mut self, cost: api::Credit) {
        self.owed = api::Credit { records: self.owed.records + cost.records, bytes: self.owed.bytes + cost.bytes };
        let is_due = |owed: u64, window: u32| owed * CREDIT_STEPS >= u64::from(window);
        self.has_news |= is_due(self.owed.records, self.request.window_records())
            || is_due(self.owed.bytes, self.request.window_bytes());
    }
}

fn lost(range: u32) -> Error {
    let why = format!("range {range} was taken from this member before its records were acknowledged; they come again");
    ErrorKind::RangeLost.error(why)
}

#[cfg(test)]
mod tests;
