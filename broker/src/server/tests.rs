//! The actor, tested through its mailbox. The test plays the metadata and the primaries.

use std::collections::BTreeSet;

use futures::{FutureExt, future::pending};
use parking_lot::Mutex;
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use rangelog_cluster::MetadataBuilder;
use rangelog_peer::{HighWatermark, RangeId, SegmentId};
use rangelog_protocol::{NodeLabel, Offset};
use rangelog_runtime::simulation::Machine;
use tokio::time::sleep;

use super::*;
use crate::{Sources, horizon::Signal};

const ME: NodeId = NodeId(1);
const B: NodeId = NodeId(2);
const C: NodeId = NodeId(3);
const TICK: Duration = Duration::from_secs(1);
const MOMENT: Duration = Duration::from_millis(10);
const CONFIG: ReconcileConfig = ReconcileConfig { interval: TICK, batch: 4, probe_timeout: Duration::from_millis(250) };
/// What a healthy primary answers for every range.
const NEWS: HighWatermark = HighWatermark::plain(SegmentId(1 << 40), Offset(7));

#[derive(Clone, Copy, PartialEq)]
enum Conduct {
    Answers,
    AnswersWith(HighWatermark),
    Hangs,
    Panics,
}

#[derive(Clone, Debug)]
struct Call {
    primary: NodeId,
    ranges: Vec<RangeId>,
    tick: u64,
}

struct Rig {
    runtime: Runtime,
    builder: MetadataBuilder,
    publish: watch::Sender<Arc<Metadata>>,
    horizons: Arc<Horizons>,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Rig {
    /// An actor over one topic with a range for each of `primaries`. Returns just before its first tick is due.
    async fn start(
        config: ReconcileConfig,
        primaries: &[NodeId],
        conduct: impl Fn(&Call) -> Conduct + Send + Sync + 'static,
    ) -> (Self, Vec<RangeId>) {
        let mut builder = MetadataBuilder::new(40);
        let ranges = builder.create_topic("t", primaries).ranges.ids().collect();
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let noted = calls.clone();
        let started = Instant::now();
        let probe: Probe = Arc::new(move |primary, ranges| {
            let call = Call { primary, ranges, tick: started.elapsed().as_secs() };
            noted.lock().push(call.clone());
            let answer = |watermark| futures::future::ok(call.ranges.iter().map(|&it| (it, watermark)).collect());
            match conduct(&call) {
                Conduct::Answers => answer(NEWS).boxed(),
                Conduct::AnswersWith(watermark) => answer(watermark).boxed(),
                Conduct::Hangs => pending().boxed(),
                Conduct::Panics => panic!("a bug in the pass"),
            }
        });
        let runtime = Machine::new(NodeLabel(1), 0).boot();
        let (publish, metadata) = watch::channel(builder.metadata());
        let horizons = Arc::new(Horizons::new(&builder.metadata(), Sources::default()));
        let server =
            BrokerServer { runtime: runtime.clone(), config, me: ME, metadata, horizons: horizons.clone(), probe };
        server.start(builder.metadata()).await.unwrap();
        sleep(MOMENT).await;
        (Self { runtime, builder, publish, horizons, calls }, ranges)
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut MetadataBuilder) -> T) -> T {
        let result = change(&mut self.builder);
        self.publish.send_replace(self.builder.metadata());
        result
    }

    fn has_news(&self, range: RangeId) -> bool {
        self.horizons.get(range) == Some(NEWS)
    }

    fn ticks_that_called(&self, primary: NodeId) -> Vec<u64> {
        self.calls.lock().iter().filter(|call| call.primary == primary).map(|call| call.tick).collect()
    }

    fn probed_in(&self, tick: u64) -> Vec<RangeId> {
        let calls = self.calls.lock();
        let mut ranges: Vec<_> = calls.iter().filter(|it| it.tick == tick).flat_map(|it| it.ranges.clone()).collect();
        ranges.sort_unstable();
        ranges
    }
}

fn b_hangs(call: &Call) -> Conduct {
    if call.primary == B { Conduct::Hangs } else { Conduct::Answers }
}

#[tokio::test(start_paused = true)]
async fn a_tick_probes_one_batch_with_one_call_per_primary() {
    let (rig, ranges) = Rig::start(CONFIG, &[B, C].repeat(5), |_| Conduct::Answers).await;
    sleep(4 * TICK).await;
    assert_eq!([1, 2, 3, 4].map(|tick| rig.probed_in(tick)), [&ranges[..4], &ranges[4..8], &ranges[8..], &ranges[..4]]);
    assert_eq!(rig.ticks_that_called(B), [1, 2, 3, 4]);
    assert!(ranges.iter().all(|&range| rig.has_news(range)));
}

#[tokio::test(start_paused = true)]
async fn ranges_that_it_leads_or_has_just_heard_of_need_no_probe() {
    let (rig, ranges) = Rig::start(CONFIG, &[ME, B, B], |_| Conduct::Answers).await;
    rig.horizons.advance(Source::Notification, ranges[1], HighWatermark::default());
    sleep(2 * TICK).await;
    assert_eq!([rig.probed_in(1), rig.probed_in(2)], [&ranges[2..], &ranges[1..]]);
}

#[tokio::test(start_paused = true)]
async fn passes_never_overlap_and_the_ticks_that_they_outlast_are_not_made_up_for() {
    let slow = ReconcileConfig { probe_timeout: 3 * TICK + TICK / 2, ..CONFIG };
    let hangs_once = |call: &Call| if call.tick == 1 { b_hangs(call) } else { Conduct::Answers };
    let (rig, _) = Rig::start(slow, &[B, C], hangs_once).await;
    sleep(7 * TICK).await;
    assert_eq!(rig.ticks_that_called(C), [1, 5, 6, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_hung_primary_delays_neither_the_actor_nor_other_primaries_ranges() {
    let (mut rig, ranges) = Rig::start(CONFIG, &[B, C], b_hangs).await;
    let doomed = rig.change(|builder| builder.create_topic("doomed", &[C])).ranges[0];
    sleep(TICK).await;
    assert!(!rig.has_news(ranges[0]) && rig.has_news(ranges[1]) && rig.has_news(doomed));

    rig.change(|builder| builder.delete_topic("doomed"));
    sleep(MOMENT).await;
    assert_eq!(rig.horizons.get(doomed), None);
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_primary_is_backed_off_until_it_answers_and_starves_nobody() {
    let returns = |call: &Call| if call.tick < 12 { b_hangs(call) } else { Conduct::Answers };
    let (rig, _) = Rig::start(CONFIG, &[B, C], returns).await;
    sleep(22 * TICK).await;
    assert_eq!(rig.ticks_that_called(B), [1, 3, 6, 11, 20, 21, 22]);
    assert_eq!(rig.ticks_that_called(C), Vec::from_iter(1..=22));
}

#[tokio::test(start_paused = true)]
async fn only_so_many_primaries_are_called_at_once() {
    let primaries = Vec::from_iter((2..40).map(NodeId));
    let (rig, _) = Rig::start(ReconcileConfig { batch: 100, ..CONFIG }, &primaries, |_| Conduct::Hangs).await;
    sleep(TICK).await;
    assert_eq!(rig.calls.lock().len(), pass::MAX_CALLS_AT_ONCE);
    sleep(3 * CONFIG.probe_timeout).await;
    assert_eq!(rig.calls.lock().len(), primaries.len());
}

#[tokio::test(start_paused = true)]
async fn a_task_that_panics_costs_one_pass() {
    let panics_once = |call: &Call| if call.tick == 1 { Conduct::Panics } else { Conduct::Answers };
    let (rig, ranges) = Rig::start(CONFIG, &[B; 8], panics_once).await;
    sleep(2 * TICK).await;
    assert!(!rig.has_news(ranges[0]) && rig.has_news(ranges[4]));
    sleep(TICK).await;
    assert!(rig.has_news(ranges[0]));
    assert_eq!(rig.runtime.failed().now_or_never(), None);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_range_wakes_its_readers_and_late_news_does_not_bring_it_back() {
    let (mut rig, ranges) = Rig::start(CONFIG, &[B], |_| Conduct::Answers).await;
    // This one comes and goes between two of the actor's looks, but a reader has heard of it.
    let fleeting = rig.builder.create_topic("fleeting", &[B]).ranges[0];
    let readers = [ranges[0], fleeting].map(|range| (range, Arc::<Signal>::default()));
    let _watches = readers.clone().map(|(range, signal)| rig.horizons.watch(signal, vec![range]));
    rig.change(|builder| ["t", "fleeting"].map(|topic| builder.delete_topic(topic)));
    sleep(MOMENT).await;
    for (range, signal) in readers {
        assert_eq!(signal.raised().now_or_never(), Some(()));
        rig.horizons.advance(Source::Reconcile, range, NEWS);
        assert_eq!(rig.horizons.get(range), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_seal_in_the_metadata_advances_the_horizon_without_a_probe() {
    let (mut rig, ranges) = Rig::start(CONFIG, &[B], |_| Conduct::Hangs).await;
    rig.change(|builder| builder.seal(ranges[0], Offset(10), C));
    sleep(MOMENT).await;
    assert_eq!(rig.horizons.get(ranges[0]).map(|watermark| watermark.commit), Some(Offset(10)));
}

fn watermark() -> impl Strategy<Value = HighWatermark> {
    (100..104u64, 0..50u64, 0..3u64).prop_map(|(segment, commit, held)| HighWatermark {
        stable: Offset(commit.saturating_sub(held)),
        ..HighWatermark::plain(SegmentId(segment), Offset(commit))
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() })]

    #[test]
    fn late_repeated_and_reordered_probe_results_never_rewind_a_horizon(
        answers in vec(watermark(), 1..12).prop_flat_map(|watermarks| Just(watermarks.repeat(2)).prop_shuffle()),
    ) {
        let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        executor.block_on(async {
            let script = answers.clone();
            let conduct = move |call: &Call| Conduct::AnswersWith(script[call.tick as usize - 1]);
            let (rig, ranges) = Rig::start(CONFIG, &[B], conduct).await;
            for heard in 1..=answers.len() {
                sleep(TICK).await;
                let horizon = rig.horizons.get(ranges[0]).unwrap();
                assert_eq!(Some(horizon.point()), answers[..heard].iter().map(|it| it.point()).max());
                assert_eq!(Some(horizon.stable), answers[..heard].iter().map(|it| it.stable).max());
            }
        });
    }

    #[test]
    fn a_cycle_ends_and_covers_every_lasting_range_while_topics_come_and_go(
        sizes in vec(1..6usize, 1..12),
        churn in vec((0..12usize, 1..9usize), 64),
        limit in 1..7usize,
    ) {
        let mut builder = MetadataBuilder::new(2);
        let mut cycle = Cycle::default();
        let mut visited = Vec::new();
        sizes.iter().enumerate().for_each(|(topic, &size)| _ = builder.create_topic(&format!("old{topic}"), &vec![B; size]));
        let ids = |metadata: &Metadata| BTreeSet::from_iter(metadata.ranges_from(RangeId(0)).map(|range| range.id));
        let at_start = ids(&builder.metadata());

        for (step, (victim, size)) in churn.into_iter().enumerate() {
            let metadata = builder.metadata();
            let batch = cycle.next_batch(&metadata, limit);
            prop_assert!(batch.ranges.len() <= limit);
            visited.extend(batch.ranges.iter().map(|range| range.id));
            if batch.ends_cycle {
                break;
            }
            prop_assert!((step + 1) * limit < at_start.len(), "new ranges keep the cycle from ending");
            if metadata.topic(&format!("old{victim}")).is_some() {
                builder.delete_topic(&format!("old{victim}"));
            }
            builder.create_topic(&format!("new{step}"), &vec![B; size]);
        }
        prop_assert!(visited.is_sorted_by(|earlier, later| earlier < later));
        prop_assert!(ids(&builder.metadata()).intersection(&at_start).all(|range| visited.contains(range)));
    }
}
