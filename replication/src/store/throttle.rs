//! Makes readers that need the disk give way to rounds, so that reading a backlog costs producers little.
//!
//! A reader pays afterwards, with a pause, for what it made the disk fetch. So it never waits for what is cached, and
//! holds nothing while it waits. Every byte that is written earns a few bytes of free reading, so that readers can gain
//! on producers.

use std::time::Duration;

use tokio::time::Instant;

/// The most that a read takes at a time while there are writes, unless one batch is larger.
const PIECE_BYTES: usize = 1 << 20;
/// A node counts as taking writes for this long after a round.
const WRITING_FOR: Duration = Duration::from_millis(250);
const READ_PER_WRITTEN: u64 = 4;
const MAX_CREDIT_BYTES: u64 = 16 << 20;
/// However many readers there are, none pauses for so long that its node seems to have hung.
const MAX_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Throttle {
    bytes_per_second: u64,
    last_round: Option<Instant>,
    /// The bytes of free reading that the current spell of writes has earned.
    credit: u64,
    paid_until: Option<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second.max(1), last_round: None, credit: 0, paid_until: None }
    }

    pub fn on_round(&mut self, bytes: u64, now: Instant) {
        let unspent = if self.is_writing(now) { self.credit } else { 0 };
        self.credit = MAX_CREDIT_BYTES.min(unspent + READ_PER_WRITTEN * bytes);
        self.last_round = Some(now);
    }

    pub fn is_writing(&self, now: Instant) -> bool {
        self.last_round.is_some_and(|round| now - round < WRITING_FOR)
    }

    /// How much of `wanted` to read at once.
    pub fn piece(&self, wanted: usize, now: Instant) -> usize {
        if self.is_writing(now) { wanted.min(PIECE_BYTES) } else { wanted }
    }

    /// The pause that a reader owes for having had `fetched` bytes from the disk.
    pub fn charge(&mut self, fetched: u64, now: Instant) -> Duration {
        let owed = fetched.saturating_sub(self.credit);
        self.credit = self.credit.saturating_sub(fetched);
        if owed == 0 || !self.is_writing(now) {
            return Duration::ZERO;
        }
        let behind_others = self.paid_until.map_or(Duration::ZERO, |until| until - now);
        let pause = MAX_PAUSE.min(behind_others + Duration::from_secs_f64(owed as f64 / self.bytes_per_second as f64));
        self.paid_until = Some(now + pause);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;

    /// It allows a megabyte each millisecond, and has just had a round of `bytes`.
    fn writing(bytes: u64) -> (Throttle, Instant) {
        let mut throttle = Throttle::new(1000 * MB);
        let now = Instant::now();
        throttle.on_round(bytes, now);
        (throttle, now)
    }

    fn pauses<const N: usize>(throttle: &mut Throttle, fetched: [u64; N], now: Instant) -> [u128; N] {
        fetched.map(|fetched| throttle.charge(fetched, now).as_millis())
    }

    #[test]
    fn readers_of_the_disk_share_the_rate_and_a_reader_of_the_cache_does_not_wait_for_them() {
        let (mut throttle, now) = writing(0);
        assert_eq!(pauses(&mut throttle, [2 * MB, 0, 3 * MB, 900 * MB], now), [2, 0, 5, MAX_PAUSE.as_millis()]);
        assert_eq!(pauses(&mut throttle, [2 * MB], now + 2 * MAX_PAUSE), [2]);
    }

    #[test]
    fn nobody_waits_or_is_cut_short_once_the_writes_have_stopped() {
        let (mut throttle, now) = writing(0);
        assert_eq!([now, now + WRITING_FOR].map(|now| throttle.piece(usize::MAX, now)), [PIECE_BYTES, usize::MAX]);
        assert_eq!(pauses(&mut throttle, [900 * MB], now + WRITING_FOR), [0]);
    }

    #[test]
    fn writes_pay_for_several_times_their_size() {
        let (mut throttle, now) = writing(MB);
        assert_eq!(pauses(&mut throttle, [3 * MB, 3 * MB], now), [0, 2]);
    }

    #[test]
    fn what_writes_paid_for_lapses_when_they_stop() {
        let (mut throttle, now) = writing(MB);
        throttle.on_round(0, now + WRITING_FOR);
        assert_eq!(pauses(&mut throttle, [3 * MB], now + WRITING_FOR), [3]);
    }
}
