//! Readers are given what was committed and nothing else, whatever becomes of the segments that hold it (T3 to T5, C1).

use std::time::Duration;

use rangelog_broker::Sources;
use rangelog_client::TopicOptions;
use rangelog_peer::Transaction;
use rangelog_protocol::batch::{
    Decision::{Abort, Commit},
    Sequence,
};
use rangelog_runtime::{Sabotage, simulation::EPOCH_MS};
use rangelog_tests::{
    kafka::Dialect,
    simulation::{Setup, Simulation},
};

use super::{ID, TOPIC, catches, partitioned, setup, stage::Stage};
use crate::{
    queues::take,
    support::{SECOND, ms, power_cycle},
};

#[test]
fn nothing_is_read_from_the_first_record_of_an_open_transaction_on() {
    catches(Sabotage::ReadPastStable, r#"given "apq", and not "p""#, |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Kip890);
        stage.send_plainly(0, "p");
        stage.send(&producer, 0, "a");
        stage.send_plainly(0, "q");
        stage.expect("p")?;
        stage.end(&producer, Commit);
        stage.expect("apq")
    });
}

#[test]
fn a_transaction_stays_open_through_a_roll_and_a_power_cut() {
    catches(Sabotage::ForgetOpenTransactions, r#"given "apq", and not """#, |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Kip890);
        stage.send(&producer, 0, "a");
        stage.seal();
        stage.send_plainly(0, "p");
        power_cycle(&mut stage.sim);
        stage.send_plainly(0, "q");
        stage.expect("")?;
        stage.end(&producer, Abort);
        stage.expect("pq")
    });
}

#[test]
fn a_record_is_left_out_though_its_abort_lies_segments_later() {
    catches(Sabotage::MissLaterAbort, r#"given "apq", and not "pq""#, |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Kip890);
        stage.send(&producer, 0, "a");
        for value in ["p", "q"] {
            stage.send_plainly(0, value);
            stage.seal();
        }
        stage.end(&producer, Abort);
        stage.expect("pq")?;
        stage.seal();
        stage.expect("pq")
    });
}

#[test]
fn compaction_keeps_a_committed_record_whose_successor_was_aborted() {
    catches(Sabotage::CleanAbortedAsCommitted, r#"and not "b""#, |setup| {
        let mut stage = Stage::new(setup, partitioned().set("cleanup.policy", "compact"));
        let producer = stage.producer(Dialect::Older);
        for (value, decision) in [("a", Commit), ("b", Commit), ("c", Abort)] {
            stage.send(&producer, 0, value);
            stage.end(&producer, decision);
        }
        stage.sim.ask(|client| async move { client.compact_topic(TOPIC).await }).unwrap();
        stage.expect("b")
    });
}

#[test]
fn merged_segments_still_tell_what_was_aborted_in_each_of_them_and_after_them() {
    let merging = setup().configure(|_, settings| {
        settings.broker.cleaner.interval = ms(50);
        settings.broker.cleaner.merge_delay = SECOND;
    });
    let mut stage = Stage::new(merging, partitioned());
    let producer = stage.producer(Dialect::Older);
    for (value, decision) in [("a", Abort), ("b", Commit), ("c", Abort), ("d", Commit), ("e", Abort)] {
        stage.send(&producer, 0, value);
        stage.seal();
        stage.end(&producer, decision);
    }
    let Stage { sim, topic, .. } = &mut stage;
    sim.run_until("the segments were merged", |sim| sim.range(topic, 0).sealed.len() == 1);
    assert_eq!(stage.expect("bd"), Ok(()));
}

#[test]
fn a_transaction_whose_first_records_have_expired_still_decides_the_fate_of_the_rest() {
    for (decision, wanted) in [(Commit, "bp"), (Abort, "p")] {
        let mut stage = Stage::new(setup(), partitioned().set("retention.ms", "1s"));
        let producer = stage.producer(Dialect::Kip890);
        stage.send(&producer, 0, "a");
        let Stage { sim, topic, .. } = &mut stage;
        sim.run_until("the record had expired", |sim| sim.range(topic, 0).start.0 == 1);
        let for_ever = TopicOptions::new().set("retention.ms", "-1");
        sim.ask(|client| async move { client.alter_topic(TOPIC, for_ever).await }).unwrap();
        power_cycle(sim);

        stage.send_plainly(0, "p");
        assert_eq!(stage.expect(""), Ok(()));
        stage.send(&producer, 0, "b");
        stage.end(&producer, decision);
        assert_eq!(stage.expect(wanted), Ok(()));
    }
}

#[test]
fn a_queue_hands_out_a_record_only_once_it_is_committed() {
    let mut stage = Stage::new(setup(), partitioned());
    let producer = stage.producer(Dialect::Kip890);
    let queue = stage.sim.client().queue("workers", [TOPIC]);
    let next = |sim: &mut Simulation, wait: Duration| take(sim, &queue, wait).unwrap().and_then(|job| job.record.value);
    stage.send(&producer, 0, "a");
    assert_eq!(next(&mut stage.sim, SECOND), None);
    stage.end(&producer, Abort);
    stage.send(&producer, 0, "b");
    assert_eq!(next(&mut stage.sim, SECOND), None);
    stage.end(&producer, Commit);
    assert_eq!(next(&mut stage.sim, SECOND), Some("b".into()));
    assert_eq!(next(&mut stage.sim, SECOND), None);
}

#[test]
fn the_reconcile_cycle_alone_carries_the_stable_offset() {
    let sources = Sources { acknowledgements: false, notifications: false, probes: false, reconcile: true };
    let setup = Setup::nodes(4).tick(ms(10)).configure(move |_, settings| settings.broker.sources = sources);
    let mut stage = Stage::new(setup, TopicOptions::new().replicas(3));
    let range = stage.sim.range(&stage.topic, 0);
    let outsider = stage.sim.others(&stage.sim.labels(&stage.sim.active(&stage.topic, 0).replicas))[0];
    let horizon = |sim: &mut Simulation| {
        sim.run_for(SECOND * 3);
        sim.backend(outsider).reads.horizons.get(range.id).map(|it| (it.stable.0, it.commit.0, it.aborts))
    };
    // The story plays the coordinator, since a real one would need the other sources to read its own log.
    let topic = range.topic;
    stage.sim.on(1, |backend| async move { backend.cluster.admit_transactions(topic).await }).unwrap();
    let transaction = Transaction { id: ID.into(), number: 1, began_ms: EPOCH_MS };
    let sequence = Sequence { producer: 7, epoch: 0, first: 0 };
    assert!(stage.pass_on(&transaction, sequence, 0, "a"));
    assert_eq!(horizon(&mut stage.sim), Some((0, 1, 0)));
    stage.mark(transaction, sequence, Abort);
    assert_eq!(horizon(&mut stage.sim), Some((2, 2, 1)));
}
