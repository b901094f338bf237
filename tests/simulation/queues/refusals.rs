//! Bad input gets an error that names its cause, and loses nothing.

use super::*;
use crate::support::group_names;

#[test]
fn a_take_that_is_wrong_in_any_way_claims_nothing_and_makes_no_queue() {
    let mut sim = stage(TopicOptions::new(), &["J1"]);
    let client = sim.client();
    let jobs = || client.queue("workers", ["jobs"]);
    for (queue, most, wanted, cause) in [
        (client.queue("workers", ["jobs", "missing"]), 1, ErrorKind::UnknownTopic, "missing does not exist"),
        (client.queue("workers", ["jobs", "a b"]), 1, ErrorKind::InvalidArgument, "not a legal topic name"),
        (client.queue("workers", [""; 0]), 1, ErrorKind::InvalidArgument, "0 topics"),
        (client.queue("workers", ["jobs"; 65]), 1, ErrorKind::InvalidArgument, "65 topics"),
        (client.queue("", ["jobs"]), 1, ErrorKind::InvalidArgument, "name cannot be 0 bytes"),
        (jobs().lease(NOW), 1, ErrorKind::InvalidArgument, "lease cannot be 0"),
        (jobs().lease(Duration::MAX), 1, ErrorKind::InvalidArgument, "at most 12h"),
        (jobs(), 0, ErrorKind::InvalidArgument, "0 records"),
        (jobs(), 1001, ErrorKind::InvalidArgument, "1001 records"),
    ] {
        let error = sim.run(async move { queue.take_up_to(most, NOW).await }).unwrap_err();
        assert!(error.kind() == wanted && error.message().contains(cause), "{error:?}");
    }
    assert_eq!(group_names(&mut sim), [""; 0]);
    expect(&mut sim, &jobs(), NOW, "J1");
}

#[test]
fn a_queue_stays_ordered_or_not() {
    let (mut sim, queue) = queue_of(&["k:1", "k:2"]);
    expect(&mut sim, &queue.clone().ordered(true), NOW, "k:1");
    assert_eq!(kind(take(&mut sim, &queue.clone().ordered(false), NOW)), Some(ErrorKind::Conflict));
    expect_none(&mut sim, &queue, NOW);
}

#[test]
fn a_receipt_that_is_garbled_used_or_of_another_queue_is_refused_alone() {
    let (mut sim, queue) = queue_of(&["J1", "J2"]);
    let other = sim.client().queue("other", ["jobs"]);
    let [first, second] = ["J1", "J2"].map(|wanted| expect(&mut sim, &queue, NOW, wanted).receipt);
    for garbled in ["", "receipt", &first[1..], &first[..first.len() - 1], &first.repeat(100)] {
        assert_eq!(kind(ack(&mut sim, garbled)), Some(ErrorKind::InvalidReceipt));
    }
    let stray = first.clone();
    let taken = sim.run(async move { other.ack_and_take([stray], 1, NOW).await });
    assert_eq!(kind(taken), Some(ErrorKind::InvalidReceipt));

    ack(&mut sim, &first).unwrap();
    let refused = sim.ask(|client| async move { client.ack_all([second, first]).await }).unwrap();
    assert_eq!(Vec::from_iter(refused.iter().map(|it| (it.index, it.error.kind()))), [(1, ErrorKind::LeaseExpired)]);
}

#[test]
fn a_late_acknowledgement_neither_brings_back_a_deleted_queue_nor_counts_in_its_successor() {
    let (mut sim, queue) = queue_of(&["J1"]);
    let old = expect(&mut sim, &queue, NOW, "J1");
    let delete = |sim: &mut Simulation| sim.ask(|client| async move { client.delete_group("workers").await });
    delete(&mut sim).unwrap();
    assert_eq!(kind(ack(&mut sim, &old.receipt)), Some(ErrorKind::UnknownGroup));
    let worker = queue.clone();
    let receipt = old.receipt.clone();
    let taken = sim.run(async move { worker.ack_and_take([receipt], 1, NOW).await });
    assert_eq!(kind(taken), Some(ErrorKind::UnknownGroup));
    assert_eq!(group_names(&mut sim), [""; 0]);

    let new = expect(&mut sim, &queue, NOW, "J1");
    assert_eq!(kind(ack(&mut sim, &old.receipt)), Some(ErrorKind::LeaseExpired));
    ack(&mut sim, &new.receipt).unwrap();
}

#[test]
fn a_waiting_take_keeps_its_queue_from_being_deleted_and_fails_when_its_topic_is() {
    let (mut sim, queue) = queue_of(&["J1"]);
    let old = expect(&mut sim, &queue, NOW, "J1");
    let waiter = queue.clone();
    nack(&mut sim, &old, Some(SECOND * 60)).unwrap();
    let waiting = sim.spawn(async move { waiter.take(SECOND * 4).await });
    sim.run_for(ms(100));
    assert_eq!(kind(sim.ask(|client| async move { client.delete_group("workers").await })), Some(ErrorKind::Conflict));

    sim.ask(|client| async move { client.delete_topic("jobs").await }).unwrap();
    assert_eq!(kind(sim.wait(waiting)), Some(ErrorKind::UnknownTopic));
    assert_eq!(group_names(&mut sim), [""; 0]);
    sim.create_topic("jobs", TopicOptions::new());
    produce(&mut sim, "jobs", &["N1"]);
    expect(&mut sim, &queue, NOW, "N1");
    assert_eq!(kind(ack(&mut sim, &old.receipt)), Some(ErrorKind::LeaseExpired));
}
