use rangelog_peer::SegmentId;
use rangelog_protocol::{ErrorKind, NodeLabel, Offset};
use rangelog_runtime::simulation::Machine;
use tokio::{sync::oneshot, time::timeout};

use super::{watches::REJECTION_BUDGET, *};

const PEER: NodeId = NodeId(2);
const A: RangeId = RangeId(1);
const B: RangeId = RangeId(2);

/// Pumps whose one peer, played by the test, watches ranges A and B.
struct Rig {
    pumps: Pumps,
    notifications: mpsc::Receiver<Notification>,
}

struct Notification {
    commits: Vec<(RangeId, u64)>,
    reply: oneshot::Sender<Result<NotifyReply>>,
}

impl Rig {
    fn new() -> Self {
        let (arrive, notifications) = mpsc::channel(1);
        let transport = move |_, request: NotifyRequest| {
            let mut commits: Vec<_> =
                request.points.unwrap().watermarks().map(|(range, watermark)| (range, watermark.commit.0)).collect();
            commits.sort_unstable();
            let (reply, answer) = oneshot::channel();
            assert!(arrive.try_send(Notification { commits, reply }).is_ok(), "two notifications are in flight");
            answer.map(|answer| answer.unwrap_or(Ok(NotifyReply::default()))).boxed()
        };
        let pumps = Pumps::new(&Machine::new(NodeLabel(1), 0).boot(), Arc::new(transport));
        pumps.watch(PEER, [A, B].into_iter(), |_| true);
        Self { pumps, notifications }
    }

    fn commit(&self, range: RangeId, commit: u64) {
        self.pumps.committed(range, HighWatermark::plain(SegmentId(1), Offset(commit)));
    }

    async fn next(&mut self) -> Notification {
        self.next_if_any().await.expect("nothing was delivered")
    }

    async fn next_if_any(&mut self) -> Option<Notification> {
        timeout(Duration::from_secs(60), self.notifications.recv()).await.ok().flatten()
    }
}

impl Notification {
    fn fail(self) {
        self.reply.send(Err(ErrorKind::Unavailable.error("cut off"))).unwrap();
    }

    fn answer(self, rejected: &[RangeId], unwatched: &[RangeId]) {
        let ids = |ranges: &[RangeId]| ranges.iter().map(|range| range.0).collect();
        self.reply.send(Ok(NotifyReply { rejected: ids(rejected), unwatched: ids(unwatched) })).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn five_hundred_commits_before_a_drain_make_one_notification() {
    let mut rig = Rig::new();
    (1..=500).for_each(|commit| rig.commit(A, commit));
    assert_eq!(rig.next().await.commits, [(A, 500)]);
    assert!(rig.next_if_any().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn commits_during_a_notification_follow_it_in_one_message() {
    let mut rig = Rig::new();
    rig.commit(A, 1);
    let stalled = rig.next().await;
    (2..=9).for_each(|commit| [A, B].into_iter().for_each(|range| rig.commit(range, commit)));
    assert!(rig.next_if_any().await.is_none());
    stalled.answer(&[], &[]);
    assert_eq!(rig.next().await.commits, [(A, 9), (B, 9)]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_retried_with_backoff_for_as_long_as_it_lasts() {
    let mut rig = Rig::new();
    rig.commit(A, 1);
    let started = Instant::now();
    for _ in 0..4 * REJECTION_BUDGET {
        rig.next().await.fail();
    }
    assert_eq!(rig.next().await.commits, [(A, 1)]);
    assert!(started.elapsed() > Duration::from_secs(10));

    rig.commit(A, 2);
    rig.next().await.fail();
    let failed = Instant::now();
    assert_eq!(rig.next().await.commits, [(A, 2)]);
    assert!(failed.elapsed() < Duration::from_millis(50), "the notification did not reset the backoff");
}

#[tokio::test(start_paused = true)]
async fn a_rejected_range_is_dropped_after_its_budget_and_never_slows_the_others() {
    let mut rig = Rig::new();
    rig.commit(A, 1);
    for commit in 1..=REJECTION_BUDGET.into() {
        let retry = rig.next().await;
        assert_eq!(retry.commits, [(A, 1)]);
        retry.answer(&[A], &[]);

        let committed = Instant::now();
        rig.commit(B, commit);
        assert_eq!(rig.next().await.commits, [(B, commit)]);
        assert_eq!(committed.elapsed(), Duration::ZERO);
    }
    rig.commit(A, 2);
    assert!(rig.next_if_any().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_watch_ends_with_the_last_reader_unless_another_has_just_come() {
    let mut rig = Rig::new();
    [A, B].into_iter().for_each(|range| rig.commit(range, 1));
    let notification = rig.next().await;
    rig.pumps.watch(PEER, [B].into_iter(), |_| true);
    notification.answer(&[], &[A, B]);
    assert!(rig.next_if_any().await.is_none());

    [A, B].into_iter().for_each(|range| rig.commit(range, 2));
    assert_eq!(rig.next().await.commits, [(B, 2)]);
}
