//! The claim token, which settles the race between serving a take and giving it up (R11).
//!
//! Invariant: a token leaves `WAITING` once. Whoever serves must claim it first, and whoever gives up must kill it
//! first, so records are never handed to a take that has left, and a take never leaves without knowing that it has
//! some.

use std::sync::atomic::{AtomicU8, Ordering};

const WAITING: u8 = 0;
const CLAIMED: u8 = 1;
const DEAD: u8 = 2;

/// The one atomic operation that a token needs, so that a model checker can stand in for it.
pub(super) trait Word: Default {
    /// Stores `new` if the word is `current`, and gives what it was.
    fn compare_and_set(&self, current: u8, new: u8) -> u8;
}

impl Word for AtomicU8 {
    fn compare_and_set(&self, current: u8, new: u8) -> u8 {
        self.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).unwrap_or_else(|was| was)
    }
}

#[derive(Default)]
pub(super) struct Claim<W = AtomicU8>(W);

/// Proof of a claim, without which no record is handed out. Only [`Claim::serve`] makes one.
pub(super) struct Claimed(());

impl<W: Word> Claim<W> {
    /// Runs `serve`, unless the take has been served or given up.
    pub fn serve<T>(&self, serve: impl FnOnce(Claimed) -> T) -> Option<T> {
        (self.0.compare_and_set(WAITING, CLAIMED) == WAITING).then(|| serve(Claimed(())))
    }

    /// Whether the take is dead. If not, it has been served or is being served, and must use or return what it gets.
    #[must_use]
    pub fn give_up(&self) -> bool {
        self.0.compare_and_set(WAITING, DEAD) != CLAIMED
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, sync::Mutex as Tally};

    use loom::{
        sync::{Arc, Mutex, atomic},
        thread,
    };

    use super::*;

    #[derive(Default)]
    struct Checked(atomic::AtomicU8);

    impl Word for Checked {
        fn compare_and_set(&self, current: u8, new: u8) -> u8 {
            self.0.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).unwrap_or_else(|was| was)
        }
    }

    /// Looks and then stores, as a flag would be used.
    #[derive(Default)]
    struct Torn(atomic::AtomicU8);

    impl Word for Torn {
        fn compare_and_set(&self, current: u8, new: u8) -> u8 {
            let was = self.0.load(Ordering::SeqCst);
            if was == current {
                self.0.store(new, Ordering::SeqCst);
            }
            was
        }
    }

    /// Lets everyone through.
    #[derive(Default)]
    struct Bypassed;

    impl Word for Bypassed {
        fn compare_and_set(&self, current: u8, _: u8) -> u8 {
            current
        }
    }

    /// In every interleaving, records of two topics arrive for one take as it times out and is then dropped. Gives the
    /// ways in which that can end: the records that the take is left with.
    fn race<W: Word + Send + Sync + 'static>() -> BTreeSet<Vec<char>> {
        let endings = std::sync::Arc::new(Tally::new(BTreeSet::new()));
        let seen = endings.clone();
        let mut model = loom::model::Builder::new();
        model.preemption_bound = None;
        model.max_permutations = None;
        model.max_duration = None;
        model.check(move || {
            let claim = Arc::new(Claim::<W>::default());
            let served = Arc::new(Mutex::new(Vec::new()));
            let servers = ['a', 'b'].map(|record| {
                let claim = claim.clone();
                let served = served.clone();
                thread::spawn(move || claim.serve(|_| served.lock().unwrap().push(record)))
            });
            let timed_out = claim.give_up();
            let dropped = claim.give_up();
            servers.into_iter().for_each(|server| _ = server.join().unwrap());

            let served = served.lock().unwrap().clone();
            assert_eq!((served.len(), dropped), (usize::from(!timed_out), timed_out), "a record is lost");
            seen.lock().unwrap().insert(served);
        });
        endings.lock().unwrap().clone()
    }

    #[test]
    fn a_take_is_served_once_or_given_up_in_every_interleaving() {
        assert_eq!(race::<Checked>(), [vec![], vec!['a'], vec!['b']].into());
    }

    #[test]
    #[should_panic = "a record is lost"]
    fn the_check_fails_when_the_claim_is_bypassed() {
        race::<Bypassed>();
    }

    #[test]
    #[should_panic = "a record is lost"]
    fn the_check_fails_when_the_claim_is_not_one_step() {
        race::<Torn>();
    }
}
