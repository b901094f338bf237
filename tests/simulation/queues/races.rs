//! A produce races a take that is giving up (R11). Each story is told again with the two a millisecond further apart,
//! from well before to well after, and then checks that it has seen the race go each way.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rangelog_client::{Position, Producer};
use rangelog_tests::simulation::{CLIENTS, Task};

use super::*;
use crate::counters::Counters;

struct Race {
    sim: Simulation,
    coordinator: Host,
    /// Another node, which only the racing take goes through.
    frontend: Host,
    producer: Arc<Producer>,
    /// Another worker, which gets whatever the racing take does not.
    heir: Queue,
}

impl Race {
    fn new() -> Self {
        let mut sim = stage(TopicOptions::new(), &[]);
        sim.create_topic("idle", TopicOptions::new());
        let first = workers(&mut sim, &["jobs"]);
        expect_none(&mut sim, &first, NOW);
        let coordinator = coordinator(&sim, "workers");
        let client = sim.client_of(&[coordinator], SECOND * 10);
        let producer = Arc::new(sim.run(client.producer("jobs").open()).unwrap());
        let frontend = sim.others(&[coordinator])[0];
        Self { sim, coordinator, frontend, producer, heir: client.queue("workers", ["jobs"]) }
    }

    fn start_take(&mut self, topics: &[&str], wait: Duration) -> Task<Result<Option<Job>>> {
        let queue = self.sim.client_of(&[self.frontend], SECOND).queue("workers", topics.iter().copied()).lease(SECOND);
        self.sim.spawn(async move { queue.take(wait).await })
    }

    fn start_produce(&self) -> Task<Result<Position>> {
        let producer = self.producer.clone();
        self.sim.spawn(async move { producer.send(record("J")).await?.await })
    }

    /// Checks that the record is there exactly once, and acknowledges it. Gives the attempt at which it was taken.
    #[track_caller]
    fn settle(&mut self, produce: Task<Result<Position>>, taken: Option<Job>) -> u32 {
        let produced = self.sim.wait(produce).unwrap();
        let sim = &mut self.sim;
        let job = taken.or_else(|| take(sim, &self.heir, SECOND * 2).unwrap()).expect("the record was lost");
        assert_eq!(job.record.offset, produced.offset);
        let heir = self.heir.clone();
        let attempt = job.attempt;
        let rest = sim.run(async move { heir.ack_and_take([job.receipt], 1, NOW).await }).unwrap();
        assert_eq!((rest.jobs, rest.refused), (vec![], vec![]));
        attempt
    }
}

#[test]
fn a_record_that_races_a_timeout_is_delivered_or_left_untouched() {
    const WAIT: Duration = Duration::from_millis(40);

    let mut race = Race::new();
    for topics in [&["jobs"][..], &["idle", "jobs"]] {
        let mut delivered_late = 0;
        let mut missed_narrowly = 0;
        for lead in 28..52 {
            let began = race.sim.now();
            let take = race.start_take(topics, WAIT);
            race.sim.run_for(ms(lead));
            let was_waiting = !take.is_finished();
            let produce = race.start_produce();
            let taken = race.sim.wait(take).unwrap();
            let elapsed = race.sim.now() - began;
            assert!(taken.is_some() || elapsed >= WAIT, "it gave up after {elapsed:?}");
            delivered_late += u32::from(taken.is_some() && elapsed > WAIT);
            missed_narrowly += u32::from(taken.is_none() && was_waiting);
            assert_eq!(race.settle(produce, taken), 1, "produced after {lead} ms");
        }
        assert!(delivered_late > 0 && missed_narrowly > 0, "no race: {delivered_late}, {missed_narrowly}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    /// The take was dead when the record came.
    Unclaimed,
    /// The take had claimed the record, which was put back.
    Returned,
    /// The answer had left its frontend, so only the lease could bring the record back.
    LostOnTheWay,
    Received,
}

/// How the stories end in which `disconnect` strikes a waiting take, for each moment after a produce has begun.
fn race_a_disconnect(disconnect: impl Fn(&mut Race)) -> Vec<Ending> {
    let counters = Counters::default();
    let _recording = metrics::set_default_local_recorder(&counters);
    let returned = counters.named("rangelog_queue_returned_records_total");
    let mut race = Race::new();
    let mut endings = Vec::new();
    while endings.last() != Some(&Ending::Received) {
        let take = race.start_take(&["jobs"], ms(400));
        race.sim.run_for(ms(50));
        let produce = race.start_produce();
        race.sim.run_for(ms(endings.len() as u64));
        let was_received = take.is_finished();
        disconnect(&mut race);
        let taken = race.sim.wait(take).ok().flatten();
        let attempt = race.settle(produce, taken);
        endings.push(match (was_received, returned.swap(0, Relaxed), attempt) {
            (true, 0, 1) => Ending::Received,
            (false, 0, 1) => Ending::Unclaimed,
            (false, 1, 1) => Ending::Returned,
            (false, 0, 2) => Ending::LostOnTheWay,
            other => panic!("after {endings:?}, {other:?}"),
        });
        race.sim.heal();
    }
    endings
}

#[test]
fn a_record_claimed_by_a_worker_that_vanishes_goes_back_with_no_attempt_counted() {
    let endings = race_a_disconnect(|race| {
        race.sim.network().reset(CLIENTS, race.frontend);
        race.sim.sever(CLIENTS, race.frontend);
    });
    assert!(endings.contains(&Ending::Unclaimed) && endings.contains(&Ending::Returned), "no race: {endings:?}");
    // A message is on its way for a millisecond or two.
    assert!(endings.iter().filter(|&&ending| ending == Ending::LostOnTheWay).count() <= 2, "{endings:?}");
}

#[test]
fn a_take_that_is_tried_again_after_a_lost_connection_costs_its_record_no_attempt() {
    let of_the_worker = race_a_disconnect(|race| race.sim.network().reset(CLIENTS, race.frontend));
    let of_the_frontend = race_a_disconnect(|race| race.sim.network().reset(race.frontend, race.coordinator));
    for endings in [of_the_worker, of_the_frontend] {
        assert_eq!(BTreeSet::from_iter(endings), [Ending::Unclaimed, Ending::Returned, Ending::Received].into());
    }
}
