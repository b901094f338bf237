//! Decides, on a member's frontend, what becomes of the ranges that it holds and of its acknowledgements.
//!
//! Invariant: in each range, committed ≤ acknowledged ≤ sent. A range is given back only after its last
//! acknowledgement has been stored, so the next holder begins exactly where this one stopped.

use std::{collections::BTreeMap, time::Duration};

use rangelog_peer::messages::{GrantOffset, Holding, NativeCommitRequest};
use rangelog_protocol::{ErrorKind, Offset};
use tokio::time::Instant;

use super::{Event, HeldOffset};

/// How long a member may keep a range that has been recalled, to finish the records that it was sent.
const RECALL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Holds {
    held: BTreeMap<u32, Held>,
    /// The member is about to leave, which gives back every range at once.
    is_leaving: bool,
}

struct Held {
    grant: u64,
    sent: Offset,
    acknowledged: Offset,
    committed: Offset,
    /// The records from `sent` up to here are gone, and an event that says so has been queued.
    skipped_to: Offset,
    /// As `skipped_to`, for the events that have gone out, and for gaps, which need none.
    told_to: Offset,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Active,
    /// Acknowledgements are taken until this time.
    Recalled(Instant),
    /// No more are taken.
    Done,
    /// The coordinator has it back. It is remembered while holdings from before then may still come.
    Released,
}

impl Held {
    fn at(&self, range: u32, offset: Offset) -> HeldOffset {
        HeldOffset { range, grant: self.grant, offset }
    }

    /// Moves the position past deleted records, so that they are not reported again, if all before them is
    /// acknowledged.
    fn pass_skipped(&mut self) {
        if self.acknowledged == self.sent && self.sent < self.told_to {
            self.sent = self.told_to;
            self.acknowledged = self.told_to;
        }
    }

    fn is_done(&self, now: Instant) -> bool {
        match self.phase {
            Phase::Active | Phase::Released => false,
            Phase::Recalled(deadline) => now >= deadline || self.acknowledged == self.sent,
            Phase::Done => true,
        }
    }
}

impl Holds {
    /// Takes in the coordinator's list of ranges. A new one begins where `begin` says, given the group's position,
    /// which is at the `start` of a range that has none.
    pub fn reconcile(
        &mut self,
        holdings: &[Holding],
        now: Instant,
        start: impl Fn(u32) -> Offset,
        begin: impl Fn(HeldOffset) -> Offset,
    ) -> Vec<Event> {
        let mut earlier = std::mem::take(&mut self.held);
        let mut events = Vec::new();
        let revoke =
            |range, held: Held| (held.phase != Phase::Released).then(|| Event::Revoked(held.at(range, held.committed)));
        for &Holding { range, grant, offset, is_recalled, removed_end } in holdings {
            let mut held = match earlier.remove(&range) {
                Some(held) if held.grant == grant => held,
                other => {
                    events.extend(other.and_then(|held| revoke(range, held)));
                    if self.is_leaving {
                        continue;
                    }
                    let committed = offset.map_or_else(|| start(range), Offset);
                    let sent = begin(HeldOffset { range, grant, offset: committed });
                    events.push(Event::Assigned(HeldOffset { range, grant, offset: sent }));
                    let phase = Phase::Active;
                    Held { grant, sent, acknowledged: committed, committed, skipped_to: sent, told_to: sent, phase }
                }
            };
            if is_recalled && held.phase == Phase::Active {
                held.phase = Phase::Recalled(now + RECALL_PATIENCE);
                events.push(Event::Recalled(held.at(range, held.sent)));
            }
            let unsent = held.sent.max(held.skipped_to);
            if let Some(end) = removed_end.map(Offset).filter(|&end| held.phase == Phase::Active && end > unsent) {
                events.push(Event::Skipped(range, unsent..end));
            }
            self.held.insert(range, held);
        }
        events.extend(earlier.into_iter().filter_map(|(range, held)| revoke(range, held)));
        events
    }

    /// Notes that a range has been sent up to `next`, and gives its grant.
    pub fn on_sent(&mut self, range: u32, next: Offset) -> u64 {
        let held = self.held.get_mut(&range).expect("only a range that is held is followed");
        assert!(next >= held.sent, "range {range} had been sent up to {}, and now only to {next}", held.sent);
        held.sent = next;
        held.grant
    }

    /// Notes that the next records, up to `start`, have been deleted.
    pub fn on_skipped(&mut self, range: u32, start: Offset) {
        if let Some(held) = self.held.get_mut(&range) {
            held.skipped_to = start;
        }
    }

    /// Notes that the subscriber has been sent the event for those records. Until then the position stays, so that the
    /// next member is told if this one goes first.
    pub fn on_told(&mut self, range: u32, start: Offset) {
        if let Some(held) =
            self.held.get_mut(&range).filter(|it| matches!(it.phase, Phase::Active | Phase::Recalled(_)))
        {
            held.told_to = start.min(held.skipped_to);
            held.pass_skipped();
        }
    }

    /// Notes that there are no more records before `end`. The position goes there once all that was sent is acknowledged,
    /// since the subscriber has no record to acknowledge it by (V1).
    pub fn on_gap(&mut self, range: u32, end: Offset) {
        self.on_skipped(range, end);
        self.on_told(range, end);
    }

    /// Gives the answer, unless that must wait for the coordinator.
    pub fn acknowledge(&mut self, wanted: HeldOffset) -> Option<Event> {
        let HeldOffset { range, grant, offset } = wanted;
        match self.held.get_mut(&range).filter(|held| held.grant == grant) {
            Some(held) if offset <= held.committed => Some(Event::Committed(held.at(range, held.committed))),
            Some(held) if offset <= held.acknowledged => None,
            Some(held) if offset > held.sent => {
                let why = format!("range {range} has been sent only up to offset {}, and not to {offset}", held.sent);
                Some(Event::Refused(wanted, ErrorKind::InvalidArgument.error(why)))
            }
            Some(held) if matches!(held.phase, Phase::Active | Phase::Recalled(_)) => {
                held.acknowledged = offset;
                held.pass_skipped();
                None
            }
            _ => Some(lost(wanted)),
        }
    }

    /// Only a recalled range can be released, since any other would be given straight back.
    pub fn release(&mut self, HeldOffset { range, grant, .. }: HeldOffset) {
        let held = self.held.get_mut(&range).filter(|it| it.grant == grant && matches!(it.phase, Phase::Recalled(_)));
        held.into_iter().for_each(|held| held.phase = Phase::Done);
    }

    /// Prepares to leave, and takes no more acknowledgements.
    pub fn give_up_all(&mut self) {
        self.is_leaving = true;
        self.held.values_mut().filter(|held| held.phase != Phase::Released).for_each(|held| held.phase = Phase::Done);
    }

    /// Prepares to leave, as if every range had been recalled.
    pub fn wind_down(&mut self, now: Instant) {
        self.is_leaving = true;
        let active = self.held.values_mut().filter(|held| held.phase == Phase::Active);
        active.for_each(|held| held.phase = Phase::Recalled(now + RECALL_PATIENCE));
    }

    /// Whether no acknowledgement is awaited, or waits to be stored.
    pub fn is_settled(&self, now: Instant) -> bool {
        self.held.values().all(|it| it.phase == Phase::Released || (it.is_done(now) && it.committed == it.acknowledged))
    }

    /// When the next recalled range is to be taken away.
    pub fn deadline(&self) -> Option<Instant> {
        self.held.values().filter_map(|held| if let Phase::Recalled(at) = held.phase { Some(at) } else { None }).min()
    }

    pub fn expire(&mut self, now: Instant) {
        self.held.values_mut().filter(|held| held.is_done(now)).for_each(|held| held.phase = Phase::Done);
    }

    /// The next request for the coordinator, if there is one. The caller fills in the group and the member.
    ///
    /// No request both acknowledges and releases one range: if it had to be repeated, the coordinator would refuse an
    /// acknowledgement that it had stored.
    pub fn request(&self) -> Option<NativeCommitRequest> {
        let mut request = NativeCommitRequest::default();
        for (&range, held) in &self.held {
            let offsets = [held.committed, held.acknowledged, held.sent];
            assert!(offsets.is_sorted(), "range {range} is committed, acknowledged and sent up to {offsets:?}");
            let at = GrantOffset { range, grant: held.grant, offset: held.acknowledged.0 };
            match held.phase {
                Phase::Released => {}
                _ if held.acknowledged > held.committed => request.acknowledged.push(at),
                Phase::Done if !self.is_leaving => request.released.push(at),
                _ => {}
            }
        }
        (request != NativeCommitRequest::default()).then_some(request)
    }

    /// Takes in the answer to [`Holds::request`]. [`Holds::reconcile`] must not have been called in between.
    pub fn on_answer(&mut self, request: &NativeCommitRequest, refused: &[u32]) -> Vec<Event> {
        let mut events = Vec::new();
        for &GrantOffset { range, offset, .. } in &request.acknowledged {
            let held = self.held.get_mut(&range).expect("it was held when the request was made");
            if refused.contains(&range) {
                events.push(lost(held.at(range, held.acknowledged)));
                events.push(Event::Revoked(held.at(range, held.committed)));
                held.acknowledged = held.committed;
                held.phase = Phase::Released;
            } else {
                held.committed = Offset(offset);
                events.push(Event::Committed(held.at(range, held.committed)));
            }
        }
        for &GrantOffset { range, .. } in &request.released {
            let held = self.held.get_mut(&range).expect("it was held when the request was made");
            held.phase = Phase::Released;
            events.push(Event::Revoked(held.at(range, held.committed)));
        }
        events
    }
}

fn lost(acknowledged: HeldOffset) -> Event {
    let why = format!(
        "the member no longer holds range {} under that grant; what it has not acknowledged is delivered again",
        acknowledged.range
    );
    Event::Refused(acknowledged, ErrorKind::RangeLost.error(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> HeldOffset {
        HeldOffset { range: 0, grant: 7, offset: Offset(offset) }
    }

    fn hear(holds: &mut Holds, is_recalled: bool, now: Instant) -> Vec<Event> {
        let holding = Holding { range: 0, grant: 7, offset: Some(2), is_recalled, removed_end: None };
        holds.reconcile(&[holding], now, |_| Offset(0), |position| position.offset)
    }

    /// Offsets 2 to 9 have been sent, and then the range was recalled.
    fn recalled(now: Instant) -> Holds {
        let mut holds = Holds::default();
        assert_eq!(hear(&mut holds, false, now), [Event::Assigned(at(2))]);
        holds.on_sent(0, Offset(10));
        assert_eq!(hear(&mut holds, true, now), [Event::Recalled(at(10))]);
        holds
    }

    fn ask_coordinator(holds: &mut Holds, now: Instant) -> Vec<Event> {
        holds.expire(now);
        holds.request().map_or(Vec::new(), |request| holds.on_answer(&request, &[]))
    }

    fn refusal(answer: Option<Event>) -> Option<ErrorKind> {
        if let Some(Event::Refused(_, error)) = answer { Some(error.kind()) } else { None }
    }

    #[test]
    fn a_recalled_range_goes_back_only_after_its_last_acknowledgement_is_stored() {
        let now = Instant::now();
        let mut holds = recalled(now);
        assert_eq!(ask_coordinator(&mut holds, now), []);
        assert_eq!(holds.acknowledge(at(10)), None);
        assert_eq!(ask_coordinator(&mut holds, now), [Event::Committed(at(10))]);
        assert_eq!(ask_coordinator(&mut holds, now), [Event::Revoked(at(10))]);
    }

    #[test]
    fn a_member_that_keeps_a_recalled_range_loses_it_and_is_refused() {
        let now = Instant::now();
        let mut holds = recalled(now);
        assert_eq!(ask_coordinator(&mut holds, now + RECALL_PATIENCE), [Event::Revoked(at(2))]);
        assert_eq!(refusal(holds.acknowledge(at(5))), Some(ErrorKind::RangeLost));
    }

    #[test]
    fn holdings_from_before_a_release_do_not_bring_the_range_back() {
        let now = Instant::now();
        let mut holds = recalled(now);
        holds.release(at(0));
        assert_eq!(ask_coordinator(&mut holds, now), [Event::Revoked(at(2))]);
        assert_eq!((hear(&mut holds, true, now), holds.request()), (Vec::new(), None));
    }

    #[test]
    fn an_acknowledgement_of_what_was_never_sent_or_under_another_grant_moves_nothing() {
        let mut holds = recalled(Instant::now());
        assert_eq!(refusal(holds.acknowledge(at(11))), Some(ErrorKind::InvalidArgument));
        assert_eq!(refusal(holds.acknowledge(HeldOffset { grant: 6, ..at(5) })), Some(ErrorKind::RangeLost));
        assert_eq!(holds.request(), None);
    }

    #[test]
    fn a_position_passes_a_gap_once_the_last_record_before_it_is_acknowledged() {
        let now = Instant::now();
        let mut holds = Holds::default();
        hear(&mut holds, false, now);
        holds.on_sent(0, Offset(10));
        holds.on_gap(0, Offset(50));
        for (acknowledged, committed) in [(9, 9), (10, 50)] {
            assert_eq!(holds.acknowledge(at(acknowledged)), None);
            assert_eq!(ask_coordinator(&mut holds, now), [Event::Committed(at(committed))]);
        }
    }

    #[test]
    fn a_position_passes_deleted_records_only_once_the_subscriber_has_been_told() {
        let mut holds = Holds::default();
        let holding = Holding { range: 7, grant: 1, offset: Some(1), is_recalled: false, removed_end: None };
        holds.reconcile(&[holding], Instant::now(), |_| Offset(0), |held| held.offset);
        holds.on_skipped(7, Offset(4));
        assert_eq!(holds.held[&7].acknowledged, Offset(1));
        holds.on_told(7, Offset(4));
        assert_eq!(holds.held[&7].acknowledged, Offset(4));
    }
}
