//! A client's pipelined batches keep their order while the frontend retries them, with or without idempotence.

mod kafka_producers;

use std::time::Duration;

use futures::{StreamExt, stream::FuturesOrdered};
use rangelog::Backend;
use rangelog_broker::{Addressee, Session};
use rangelog_client::TopicOptions;
use rangelog_protocol::{
    ErrorKind,
    batch::{Batch, Record, Sequence},
};
use rangelog_tests::simulation::Simulation;

const BATCHES: u64 = 600;

/// Sends a batch every millisecond without waiting for answers, and returns each one's offset.
async fn pipeline(backend: Backend, idempotent: bool) -> Vec<Result<u64, ErrorKind>> {
    let topic = backend.topics.get("orders").await.unwrap();
    let mut session = Session::new(&backend.writes);
    let record = Record { value: Some(vec![0; 1000].into()), ..Record::default() };
    let mut answers = FuturesOrdered::new();
    for first in 0..BATCHES as i32 {
        let batch = Batch::of([&record], idempotent.then_some(Sequence { producer: 1, epoch: 0, first }));
        answers.push_back(tokio::spawn(session.append(&topic, Addressee::Partition(0), batch).await));
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    answers.map(|answer| answer.unwrap().map(|it| it.offset().unwrap().0).map_err(|error| error.kind())).collect().await
}

/// Runs the pipeline through a node that is not the primary, over many rolls, and strikes the primary half way.
fn outcomes(idempotent: bool, strike: fn(&mut Simulation, u32)) -> Vec<Result<u64, ErrorKind>> {
    let mut sim = Simulation::with_nodes(3);
    let orders = sim.create_topic("orders", TopicOptions::new().set("segment.bytes", "64KiB"));
    let primary = sim.primary(&orders, 0);
    let answers = sim.spawn_on(sim.others(&[primary])[0], move |backend| pipeline(backend, idempotent));
    sim.run_for(Duration::from_millis(BATCHES / 2));
    assert_eq!(sim.primary(&orders, 0), primary);
    strike(&mut sim, primary);
    let answers = sim.wait(answers);
    assert_ne!(sim.primary(&orders, 0), primary);
    answers
}

fn all_in_order() -> Vec<Result<u64, ErrorKind>> {
    (0..BATCHES).map(Ok).collect()
}

#[test]
fn a_plain_producer_sees_no_error_through_rolls_and_a_hand_over() {
    assert_eq!(outcomes(false, Simulation::terminate), all_in_order());
}

#[test]
fn an_idempotent_producer_sees_no_error_through_a_crash_or_a_freeze() {
    assert_eq!(outcomes(true, Simulation::crash), all_in_order());
    assert_eq!(outcomes(true, Simulation::freeze), all_in_order());
}

#[test]
fn a_plain_producer_is_told_which_batches_a_crash_left_in_doubt_and_the_rest_keep_their_order() {
    let outcomes = outcomes(false, Simulation::crash);
    let (stored, failed): (Vec<&Result<_, _>>, _) = outcomes.iter().partition(|outcome| outcome.is_ok());
    let are_in_doubt = failed.iter().all(|&failure| *failure == Err(ErrorKind::OutcomeUnknown));
    assert!(!failed.is_empty() && are_in_doubt, "{failed:?}");
    assert!(stored.is_sorted_by_key(|offset| offset.unwrap()));
    assert!(outcomes.last().unwrap().is_ok_and(|last| last < BATCHES), "a batch was stored twice");
}
