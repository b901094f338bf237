//! The rules for one transactional id: which instance may use it, and how its transactions begin and end.
//!
//! Invariants: a transaction's number is higher than any before it (T2), and its decision never changes. Whatever ends a
//! transaction without its producer's word also takes that producer's epoch away (T7).

use std::time::Duration;

use rangelog_peer::messages::ProducerEpoch;
use rangelog_protocol::{Error, ErrorKind, Result, batch::Decision};

/// One instance of a transactional producer. A later one has a higher epoch or, once those have run out, another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance {
    /// The id in its batches.
    pub producer: i64,
    /// The epoch in its batches.
    pub epoch: i16,
}

impl From<Instance> for ProducerEpoch {
    fn from(Instance { producer, epoch }: Instance) -> Self {
        Self { producer, epoch: epoch.into() }
    }
}

impl From<ProducerEpoch> for Instance {
    fn from(ProducerEpoch { producer, epoch }: ProducerEpoch) -> Self {
        Self { producer, epoch: epoch.try_into().unwrap_or(-1) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The current instance has had no transaction.
    Empty,
    Open,
    /// The markers are being written, with this id and epoch.
    Ending(Decision, Instance),
    Ended(Decision),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Producer {
    pub current: Instance,
    /// What the current instance had before its last new epoch, for as long as it may not have heard of that one.
    pub previous: Option<Instance>,
    /// That of the call which made the current instance.
    pub nonce: u64,
    pub timeout: Duration,
    pub phase: Phase,
    /// Of the latest transaction.
    pub number: u64,
    pub began_ms: i64,
}

/// How a request to end a transaction says which one it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Meaning {
    /// By its epoch, since its producer takes a new one each time (KIP-890).
    ByEpoch,
    /// By the number that its connection last saw, if any.
    ByNumber(Option<u64>),
}

/// What has become of a request to end a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Accepted,
    /// It may be a late one, and must not end this transaction unless its sender repeats it (KAFKA-17754).
    Unconfirmed(u64),
}

/// Wherever a method takes `fresh_id`, that is the producer's next id if its epochs run out.
impl Producer {
    pub fn new(producer: i64, nonce: u64, timeout: Duration) -> Self {
        let current = Instance { producer, epoch: 0 };
        Self { current, previous: None, nonce, timeout, phase: Phase::Empty, number: 0, began_ms: -1 }
    }

    /// Gives an instance its next epoch: `known`, or else a new one. If that leaves a transaction ending, the call is to be
    /// repeated once it has ended.
    pub fn init(&mut self, known: Option<Instance>, nonce: u64, timeout: Duration, fresh_id: i64) -> Result<()> {
        let is_retry = known.is_some() && known == self.previous;
        match self.phase {
            _ if nonce == self.nonce => {}
            _ if !is_retry && known.is_some_and(|known| known != self.current) => return Err(self.fenced()),
            Phase::Ending(..) => {}
            Phase::Open => self.decide(Decision::Abort, known, fresh_id),
            Phase::Ended(Decision::Commit) if is_retry => self.timeout = timeout,
            Phase::Empty | Phase::Ended(_) => {
                if !is_retry {
                    self.bump(known, fresh_id);
                }
                *self = Self { nonce, timeout, phase: Phase::Empty, began_ms: -1, ..*self };
            }
        }
        Ok(())
    }

    /// Refuses any instance but the current one.
    pub fn check(&self, instance: Instance) -> Result<()> {
        if instance == self.current {
            return Ok(());
        }
        let is_known = [Some(self.current), self.previous].iter().flatten().any(|it| it.producer == instance.producer);
        let why = format!("producer {} does not have this transactional id; begin again", instance.producer);
        Err(if is_known { self.fenced() } else { ErrorKind::UnknownTransaction.error(why) })
    }

    /// Begins a transaction whose number is `least` or higher.
    pub fn begin(&mut self, least: u64, now_ms: i64) {
        assert!(matches!(self.phase, Phase::Empty | Phase::Ended(_)), "a transaction would begin in {self:?}");
        let number = least.max(self.number + 1);
        *self = Self { previous: None, phase: Phase::Open, number, began_ms: now_ms, ..*self };
    }

    pub fn end(&mut self, instance: Instance, decision: Decision, meaning: Meaning, fresh_id: i64) -> Result<Ending> {
        let decided = self.decision();
        if Some(instance) == self.previous && decided.is_some() {
            // An old client has no use for the epoch that a timeout has moved it to, so it is told that it is fenced.
            return match meaning {
                Meaning::ByNumber(_) if decided == Some(Decision::Abort) => Err(self.fenced()),
                _ => self.repeat(decision),
            };
        }
        self.check(instance)?;
        match (self.phase, meaning) {
            (Phase::Open, Meaning::ByEpoch) => self.decide(decision, Some(instance), fresh_id),
            (Phase::Open, Meaning::ByNumber(seen)) if seen == Some(self.number) => {
                self.phase = Phase::Ending(decision, instance);
            }
            (Phase::Open, Meaning::ByNumber(_)) => return Ok(Ending::Unconfirmed(self.number)),
            (_, Meaning::ByNumber(_)) => return self.repeat(decision),
            (Phase::Ending(..), Meaning::ByEpoch) => return Err(still_ending()),
            (_, Meaning::ByEpoch) if decision.commits() => return Err(not_open()),
            // The producer cannot know whether a batch of its has begun one, and the new epoch keeps a late one out.
            (_, Meaning::ByEpoch) => {
                self.begin(0, self.began_ms);
                self.decide(decision, Some(instance), fresh_id);
            }
        }
        Ok(Ending::Accepted)
    }

    /// Aborts the open transaction because it has timed out. Its producer may recover, by aborting it too.
    pub fn time_out(&mut self, fresh_id: i64) {
        self.decide(Decision::Abort, Some(self.current), fresh_id);
    }

    /// Aborts the open transaction, and fences its producer for good.
    pub fn fence(&mut self, fresh_id: i64) {
        self.decide(Decision::Abort, None, fresh_id);
    }

    /// Every marker is committed.
    pub fn finish(&mut self) {
        let Phase::Ending(decision, _) = self.phase else { panic!("nothing is ending in {self:?}") };
        self.phase = Phase::Ended(decision);
    }

    fn decision(&self) -> Option<Decision> {
        match self.phase {
            Phase::Ending(decision, _) | Phase::Ended(decision) => Some(decision),
            Phase::Empty | Phase::Open => None,
        }
    }

    /// The answer to a request that can only be the repetition of one that was carried out.
    fn repeat(&self, decision: Decision) -> Result<Ending> {
        let why = match self.decision() {
            Some(decided) if decided == decision => return Ok(Ending::Accepted),
            Some(Decision::Commit) => "the transaction has been committed",
            Some(Decision::Abort) => "the transaction has been aborted, perhaps because it timed out",
            None => return Err(not_open()),
        };
        Err(ErrorKind::InvalidTransactionState.error(why))
    }

    fn decide(&mut self, decision: Decision, previous: Option<Instance>, fresh_id: i64) {
        assert_eq!(self.phase, Phase::Open, "only an open transaction is decided");
        self.phase = Phase::Ending(decision, Instance { epoch: self.current.epoch + 1, ..self.current });
        self.bump(previous, fresh_id);
    }

    /// The highest epoch is kept for the markers of the one before it.
    fn bump(&mut self, previous: Option<Instance>, fresh_id: i64) {
        self.previous = previous;
        self.current = match self.current.epoch + 1 {
            i16::MAX => Instance { producer: fresh_id, epoch: 0 },
            epoch => Instance { epoch, ..self.current },
        };
    }

    fn fenced(&self) -> Error {
        let timeout_ms = self.timeout.as_millis();
        ErrorKind::ProducerFenced.error(format!(
            "the producer is fenced: another has taken its transactional id, or its transaction was aborted by an \
             operator or after its timeout of {timeout_ms} ms"
        ))
    }
}

pub(super) fn not_open() -> Error {
    ErrorKind::InvalidTransactionState.error("the producer has no open transaction")
}

pub(super) fn still_ending() -> Error {
    ErrorKind::Unavailable.error("the markers of the producer's last transaction are still being written")
}

#[cfg(test)]
mod tests {
    use Decision::{Abort, Commit};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);
    const FRESH: i64 = 8;

    fn at(epoch: i16) -> Instance {
        Instance { producer: 7, epoch }
    }

    fn open_at(epoch: i16) -> Producer {
        let mut producer = Producer { current: at(epoch), ..Producer::new(7, 1, TIMEOUT) };
        producer.begin(0, 0);
        producer
    }

    fn end(producer: &mut Producer, epoch: i16, decision: Decision, meaning: Meaning) -> Result<Ending, ErrorKind> {
        producer.end(at(epoch), decision, meaning, FRESH).map_err(|error| error.kind())
    }

    #[test]
    fn a_late_end_leaves_the_next_transaction_open() {
        for (meaning, late) in [
            (Meaning::ByEpoch, Err(ErrorKind::ProducerFenced)),
            (Meaning::ByNumber(Some(1)), Ok(Ending::Unconfirmed(2))),
        ] {
            let mut producer = open_at(0);
            assert_eq!(end(&mut producer, 0, Commit, meaning), Ok(Ending::Accepted));
            producer.finish();
            assert_eq!(end(&mut producer, 0, Commit, meaning), Ok(Ending::Accepted));
            assert_eq!(end(&mut producer, 0, Abort, meaning), Err(ErrorKind::InvalidTransactionState));
            producer.begin(0, 0);
            assert_eq!(end(&mut producer, 0, Commit, meaning), late);
            assert_eq!(producer.phase, Phase::Open);
        }
    }

    #[test]
    fn a_new_instance_aborts_and_fences_the_old_one_and_a_doubled_call_does_not_fence_the_new() {
        let mut producer = open_at(0);
        producer.init(None, 2, TIMEOUT, FRESH).unwrap();
        assert_eq!(producer.phase, Phase::Ending(Abort, at(1)));
        producer.finish();
        producer.init(None, 2, TIMEOUT, FRESH).unwrap();
        producer.begin(0, 0);
        let before = producer.clone();
        producer.init(None, 2, TIMEOUT, FRESH).unwrap();
        assert_eq!(producer.init(Some(at(0)), 3, TIMEOUT, FRESH).unwrap_err().kind(), ErrorKind::ProducerFenced);
        assert_eq!((producer.current, &producer), (at(2), &before));
    }

    #[test]
    fn a_producer_that_has_timed_out_cannot_commit_but_can_recover() {
        let mut producer = open_at(0);
        producer.time_out(FRESH);
        producer.finish();
        assert_eq!(end(&mut producer, 0, Commit, Meaning::ByNumber(Some(1))), Err(ErrorKind::ProducerFenced));
        assert_eq!(end(&mut producer, 0, Commit, Meaning::ByEpoch), Err(ErrorKind::InvalidTransactionState));
        assert_eq!(end(&mut producer, 0, Abort, Meaning::ByEpoch), Ok(Ending::Accepted));
        producer.init(Some(at(0)), 2, TIMEOUT, FRESH).unwrap();
        assert_eq!(producer.current, at(1));
    }

    #[test]
    fn the_last_epoch_goes_into_the_markers_and_the_producer_gets_a_new_id() {
        let mut producer = open_at(i16::MAX - 1);
        for _ in 0..2 {
            assert_eq!(end(&mut producer, i16::MAX - 1, Commit, Meaning::ByEpoch), Ok(Ending::Accepted));
            assert_eq!(producer.phase, Phase::Ending(Commit, at(i16::MAX)));
            assert_eq!(producer.current, Instance { producer: FRESH, epoch: 0 });
        }
    }
}
