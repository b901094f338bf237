//! What a member is told of acknowledgements whose answers were lost, or that came after it had lost their range.

use rangelog_client::{ErrorKind, Position, Record, TopicOptions};
use rangelog_tests::simulation::{CLIENTS, Setup, Simulation};

use crate::{
    subscribers::{Subscriber, offsets},
    support::{SECOND, kind, ms, store},
};

const TOPIC: &str = "clicks";
const GROUP: &str = "billing";

/// A member that has been handed all four records of range 0.
fn stage() -> (Simulation, Subscriber, Vec<Position>) {
    let mut sim = Setup::nodes(1).tick(ms(10)).start();
    sim.create_topic(TOPIC, TopicOptions::new().elastic(true).set("split.bytes_per_second", "-1"));
    write(&mut sim);
    let mut member = join(&mut sim);
    let handled = member.take(&mut sim, 4);
    (sim, member, handled)
}

fn join(sim: &mut Simulation) -> Subscriber {
    Subscriber::open(sim, &[1], TOPIC, |it| it.group(GROUP)).unwrap()
}

fn write(sim: &mut Simulation) {
    store(sim, TOPIC, (0..4).map(|key| Record::new("x").key(key.to_string())));
}

fn split(sim: &mut Simulation) {
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
}

/// The acknowledgements are stored, and the stream breaks before their answer comes.
fn lose_answer(sim: &mut Simulation, member: &mut Subscriber, handled: &[Position]) {
    sim.network().cut(1, CLIENTS);
    member.acknowledge(handled);
    sim.run_for(ms(500));
    sim.crash(1);
    sim.network().reset(1, CLIENTS);
    sim.heal();
    sim.start(1);
    sim.run_for(SECOND * 5);
}

/// The acknowledgements never arrive, and the member is away for longer than its lease.
fn lose_lease(sim: &mut Simulation, member: &mut Subscriber, handled: &[Position]) {
    sim.sever(1, CLIENTS);
    member.acknowledge(handled);
    sim.network().reset(1, CLIENTS);
    sim.run_for(SECOND * 15);
    sim.heal();
}

#[test]
fn the_acknowledgement_that_finished_a_range_counts_though_its_answer_was_lost() {
    let (mut sim, mut member, handled) = stage();
    split(&mut sim);
    lose_answer(&mut sim, &mut member, &handled);
    assert_eq!(member.commit(&mut sim, &[]), Ok(()));
    assert_eq!(member.close(&mut sim), Ok(()));
}

#[test]
fn it_still_counts_once_retention_has_removed_the_range_and_its_position() {
    let (mut sim, mut member, handled) = stage();
    split(&mut sim);
    lose_answer(&mut sim, &mut member, &handled);
    write(&mut sim);
    sim.ask(|client| async move { client.advance_start(TOPIC, 0, 4).await }).unwrap();
    sim.run_until("range 0 was gone", |sim| sim.metadata().topic(TOPIC).unwrap().ranges.get(0).is_none());
    assert_eq!(member.close(&mut sim), Ok(()));
}

#[test]
fn a_member_that_lost_its_lease_closes_without_an_error_only_if_what_came_again_was_committed() {
    for (again, expected) in [(4, None), (3, Some(ErrorKind::OutcomeUnknown))] {
        let (mut sim, mut member, handled) = stage();
        lose_lease(&mut sim, &mut member, &handled);
        let handled = member.take(&mut sim, 4);
        assert_eq!(offsets(&handled), [0, 1, 2, 3]);
        member.acknowledge(&handled[..again]);
        assert_eq!(kind(member.close(&mut sim)), expected);
    }
}

#[test]
fn a_refused_acknowledgement_fails_a_commit_but_fails_a_close_only_if_its_records_are_still_to_come() {
    let lost = Some(ErrorKind::RangeLost);
    for (is_committed_by_other, closes, expected) in [(true, false, lost), (true, true, None), (false, true, lost)] {
        let (mut sim, mut member, late) = stage();
        lose_lease(&mut sim, &mut member, &[]);
        let mut other = join(&mut sim);
        let handled = other.take(&mut sim, 4);
        other.commit(&mut sim, &handled[..if is_committed_by_other { 4 } else { 3 }]).unwrap();
        sim.run_for(SECOND * 4);

        member.acknowledge(&late);
        let outcome = if closes { member.close(&mut sim) } else { member.commit(&mut sim, &[]) };
        assert_eq!(kind(outcome), expected);
    }
}
