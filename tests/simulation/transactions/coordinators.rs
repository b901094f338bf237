//! Every transaction ends, and in one way everywhere, whatever becomes of its coordinator and its producer (T1, T7).

use rangelog_client::TopicOptions;
use rangelog_protocol::batch::Decision::{Abort, Commit};
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    kafka::{Code, Dialect, Identity},
    simulation::{CLIENTS, Host, Release, Setup},
};

use super::{
    ID, TOPIC, catches, partitioned, setup,
    stage::{Producer, Stage},
};
use crate::support::{SECOND, ms, upgrade};

const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: Code = 53;

/// A transaction has "a" in a partition whose only copy is on its coordinator, and "b" in one on another node. Gives
/// those two nodes.
fn open_on_two_nodes(setup: Setup) -> (Stage, Producer, [Host; 2]) {
    let mut stage = Stage::new(setup, TopicOptions::new().ranges(3).replicas(1));
    let coordinator = stage.coordinator();
    let near = (0..3).find(|&it| stage.sim.primary(&stage.topic, it) == coordinator).expect("primaries are spread");
    let far = (near + 1) % 3;
    let producer = stage.producer(Dialect::Kip890);
    stage.send(&producer, near, "a");
    stage.send(&producer, far, "b");
    let other = stage.sim.primary(&stage.topic, far);
    (stage, producer, [coordinator, other])
}

#[test]
fn a_commit_that_only_its_coordinator_knew_of_shows_in_no_partition() {
    catches(Sabotage::MarkBeforeDecision, r#"given "a", and not """#, |setup| {
        let (mut stage, producer, [coordinator, other]) = open_on_two_nodes(setup);
        stage.sim.isolate(coordinator);
        stage.spawn_end(&producer, Commit);
        stage.sim.run_for(ms(150));
        // Otherwise the producer would ask the next coordinator to commit.
        stage.sim.sever(CLIENTS, coordinator);
        stage.sim.power_cut(coordinator);
        stage.sim.run_for(SECOND * 5);
        for other in stage.sim.others(&[coordinator]) {
            stage.sim.network().reset(coordinator, other);
            stage.sim.network().mend(coordinator, other);
            stage.sim.network().mend(other, coordinator);
        }
        stage.sim.start(coordinator);
        stage.sim.run_until_healthy();
        stage.sim.on(other, |backend| async move { backend.delivery.abort_transaction(ID, None).await }).unwrap();
        stage.sim.heal();
        stage.expect("")
    });
}

#[test]
fn the_next_coordinator_writes_the_markers_that_the_last_could_not() {
    catches(Sabotage::ForgetDecided, r#"given "a", and not "ab""#, |setup| {
        let (mut stage, producer, [coordinator, other]) = open_on_two_nodes(setup);
        stage.sim.crash(other);
        stage.end(&producer, Commit);

        stage.sim.restart(coordinator);
        stage.sim.start(other);
        stage.sim.run_until_healthy();
        stage.sim.run_for(SECOND * 2);
        stage.expect("ab")
    });
}

#[test]
fn a_transaction_that_times_out_holds_back_no_reader_and_cannot_be_committed() {
    catches(Sabotage::NeverTimeOut, r#"given "", and not "p""#, |setup| {
        let mut stage = Stage { timeout: SECOND * 3, ..Stage::new(setup, partitioned()) };
        let producer = stage.producer(Dialect::Older);
        stage.send(&producer, 0, "a");
        stage.send_plainly(0, "p");
        stage.expect("")?;
        stage.sim.run_for(SECOND * 3);
        stage.expect("p")?;
        assert!(stage.try_end(&producer, Commit).is_err());
        stage.expect("p")
    });
}

#[test]
fn a_new_instance_aborts_the_transaction_of_the_old_one_which_can_do_no_more() {
    catches(Sabotage::KeepZombie, r#"given "ab", and not """#, |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let zombie = stage.producer(Dialect::Kip890);
        stage.send(&zombie, 0, "a");
        let successor = stage.producer(Dialect::Kip890);
        let outcomes = [stage.try_send(&zombie, TOPIC, 1, "b"), stage.try_end(&zombie, Commit)];
        stage.expect("")?;
        assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
        stage.send(&successor, 0, "c");
        stage.end(&successor, Commit);
        stage.expect("c")
    });
}

#[test]
fn a_transaction_ends_though_one_of_its_topics_has_been_deleted() {
    let mut stage = Stage::new(setup(), partitioned());
    let producer = stage.producer(Dialect::Kip890);
    for (decision, value) in [(Commit, "a"), (Abort, "b")] {
        stage.sim.create_topic("doomed", TopicOptions::new());
        stage.try_send(&producer, "doomed", 0, value).unwrap();
        stage.send(&producer, 0, value);
        stage.sim.ask(|client| async move { client.delete_topic("doomed").await }).unwrap();
        stage.end(&producer, decision);
    }
    // It could not begin while a marker of the last was missing.
    stage.send(&producer, 0, "c");
    stage.end(&producer, Commit);
    assert_eq!(stage.expect("ac"), Ok(()));
}

#[test]
fn transactions_are_refused_with_the_name_of_the_node_that_runs_the_old_release() {
    let mut stage = Stage::new(setup().release(Release::Old), partitioned());
    for node in [1, 2] {
        stage.sim.install(node, Release::New);
        stage.sim.restart(node);
        stage.sim.run_until_healthy();
    }
    let refusal = stage.sim.on(1, |backend| async move { backend.delivery.init_producer(ID, SECOND, None).await });
    let why = refusal.unwrap_err().to_string();
    assert!(why.contains("a transaction needs format level 2") && why.ends_with("decommission node 3"), "{why}");
    let newcomer = Identity { id: ID.to_owned(), dialect: Dialect::Older, producer: -1, epoch: -1 };
    assert_eq!(stage.call(newcomer.init(SECOND)), Err(TRANSACTIONAL_ID_AUTHORIZATION_FAILED));

    upgrade(&mut stage.sim);
    let producer = stage.producer(Dialect::Older);
    stage.send(&producer, 0, "a");
    stage.end(&producer, Commit);
    assert_eq!(stage.expect("a"), Ok(()));
}
