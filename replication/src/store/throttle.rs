//! Makes readers that need the disk give way to rounds, so that reading a backlog costs producers little.
//!
//! A reader pays afterwards, with a pause, for what it made the disk fetch. So it never waits for what is cached, and
//! holds nothing while it waits. Every byte that is written earns a few bytes of free reading, so that readers can gain
//! on producers. The rest goes at a rate that rises while rounds stay about as quick as they are without readers, and
//! falls back as soon as they do not. So readers get what the disk has to spare.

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

/// A pause that is shorter cannot be timed, so it is added to the next.
const MIN_PAUSE: Duration = Duration::from_millis(1);
/// A round counts as disturbed if a reader had the disk during it, or this shortly before.
const DISTURBS_FOR: Duration = Duration::from_millis(10);
/// How often the rate is set anew.
const PERIOD: Duration = Duration::from_millis(50);
/// Disturbed rounds may take this many times as long as the others.
const TOLERATED_SLOWDOWN: f64 = 1.5;
/// The rate rises to at most this many times the least, so that it is back there within a few periods.
const MAX_GAIN: f64 = 64.0;

pub(super) struct Throttle {
    least_bytes_per_second: f64,
    /// The rate, as a multiple of the least.
    gain: f64,
    last_round: Option<Instant>,
    last_fetch: Option<Instant>,
    /// A moving average of how long the undisturbed rounds take.
    usual_round: Option<Duration>,
    disturbed: Option<Disturbed>,
    /// The bytes of free reading that the current spell of writes has earned.
    credit: u64,
    paid_until: Option<Instant>,
}

/// The disturbed rounds of one period.
struct Disturbed {
    since: Instant,
    rounds: u32,
    took: Duration,
}

impl Throttle {
    pub fn new(least_bytes_per_second: u64) -> Self {
        Self {
            least_bytes_per_second: least_bytes_per_second.max(1) as f64,
            gain: 1.0,
            last_round: None,
            last_fetch: None,
            usual_round: None,
            disturbed: None,
            credit: 0,
            paid_until: None,
        }
    }

    pub fn on_round(&mut self, bytes: u64, took: Duration, now: Instant) {
        let unspent = if self.is_writing(now) { self.credit } else { 0 };
        self.credit = MAX_CREDIT_BYTES.min(unspent + READ_PER_WRITTEN * bytes);
        self.last_round = Some(now);
        if self.last_fetch.is_none_or(|fetch| now - fetch > took + DISTURBS_FOR) {
            self.usual_round = Some(self.usual_round.map_or(took, |usual| (usual * 15 + took) / 16));
            return;
        }
        let disturbed = self.disturbed.get_or_insert(Disturbed { since: now, rounds: 0, took: Duration::ZERO });
        disturbed.rounds += 1;
        disturbed.took += took;
        if let Some(Disturbed { rounds, took, .. }) = self.disturbed.take_if(|it| now - it.since >= PERIOD) {
            let has_spare = self.usual_round.is_some_and(|usual| took / rounds <= usual.mul_f64(TOLERATED_SLOWDOWN));
            self.gain = (self.gain * if has_spare { 1.25 } else { 0.5 }).clamp(1.0, MAX_GAIN);
        }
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
        self.last_fetch = if fetched > 0 { Some(now) } else { self.last_fetch };
        let owed = fetched.saturating_sub(self.credit);
        self.credit = self.credit.saturating_sub(fetched);
        if owed == 0 || !self.is_writing(now) {
            return Duration::ZERO;
        }
        let behind_others = self.paid_until.map_or(Duration::ZERO, |until| until - now);
        let own = Duration::from_secs_f64(owed as f64 / (self.least_bytes_per_second * self.gain));
        let pause = MAX_PAUSE.min(behind_others + own);
        self.paid_until = Some(now + pause);
        if pause < MIN_PAUSE { Duration::ZERO } else { pause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;
    const ROUND: Duration = Duration::from_millis(2);

    /// It allows a megabyte each millisecond, and has just had a round of `bytes`.
    fn writing(bytes: u64) -> (Throttle, Instant) {
        let mut throttle = Throttle::new(1000 * MB);
        let now = Instant::now();
        throttle.on_round(bytes, ROUND, now);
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
    fn the_rate_rises_while_readers_leave_the_rounds_quick_and_falls_back_when_they_do_not() {
        let (mut throttle, mut now) = writing(0);
        let mut pause_after_a_second_of = |round: Duration| {
            for _ in 0..200 {
                now += Duration::from_millis(5);
                throttle.charge(1, now);
                throttle.on_round(0, round, now);
            }
            now += MAX_PAUSE;
            pauses(&mut throttle, [64 * MB], now)[0]
        };
        assert_eq!([ROUND, ROUND, 3 * ROUND].map(&mut pause_after_a_second_of)[1..], [1, 64]);
    }

    #[test]
    fn writes_pay_for_several_times_their_size() {
        let (mut throttle, now) = writing(MB);
        assert_eq!(pauses(&mut throttle, [3 * MB, 3 * MB], now), [0, 2]);
    }

    #[test]
    fn what_writes_paid_for_lapses_when_they_stop() {
        let (mut throttle, now) = writing(MB);
        throttle.on_round(0, ROUND, now + WRITING_FOR);
        assert_eq!(pauses(&mut throttle, [3 * MB], now + WRITING_FOR), [3]);
    }
}
