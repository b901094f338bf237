//! What arrives after its transaction has ended touches no other, and leaves nothing open (T2).

use rangelog_protocol::batch::{
    Decision::{Abort, Commit},
    Sequence,
};
use rangelog_runtime::Sabotage;
use rangelog_tests::kafka::{Dialect, Identity};

use super::{
    catches, partitioned, setup,
    stage::{Producer, Stage},
};
use crate::support::SECOND;

fn sequence(producer: &Producer, first: i32) -> Sequence {
    let Identity { producer, epoch, .. } = producer.identity();
    Sequence { producer, epoch, first }
}

#[test]
fn a_batch_that_its_marker_has_overtaken_holds_back_no_reader() {
    catches(Sabotage::LateBatchOpens, r#"given "", and not "p""#, |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Older);
        stage.send(&producer, 0, "a");
        let transaction = stage.transaction();
        stage.end(&producer, Abort);
        stage.pass_on(&transaction, sequence(&producer, 1), 0, "b");
        stage.send_plainly(0, "p");
        stage.expect("p")
    });
}

#[test]
fn a_marker_that_comes_again_leaves_the_next_transaction_open() {
    catches(Sabotage::LateMarkerCloses, r#"given "", and not "b""#, |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Older);
        stage.send(&producer, 0, "a");
        let first = stage.transaction();
        stage.end(&producer, Abort);
        stage.send(&producer, 0, "b");
        stage.mark(first, sequence(&producer, 0), Abort);
        stage.end(&producer, Commit);
        stage.expect("b")
    });
}

#[test]
fn a_late_request_to_commit_does_not_commit_half_of_the_next_transaction() {
    for dialect in [Dialect::Older, Dialect::Kip890] {
        let story = |setup| {
            let mut stage = Stage::new(setup, partitioned());
            let producer = stage.producer(dialect);
            stage.send(&producer, 0, "a");
            let late = producer.identity().end(Commit);
            stage.end(&producer, Commit);
            stage.send(&producer, 0, "b");
            stage.call_once(late);
            stage.expect("a")?;
            stage.send(&producer, 1, "c");
            stage.end(&producer, Commit);
            stage.expect("abc")
        };
        match dialect {
            Dialect::Older => catches(Sabotage::LateEndEnds, r#"given "ab", and not "a""#, story),
            // Its epoch protects it, with or without that safeguard.
            Dialect::Kip890 => assert_eq!(story(setup()), Ok(())),
        }
    }
}

#[test]
fn a_range_that_has_no_marker_of_an_ended_transaction_asks_how_it_ended() {
    for (decision, at_first, at_last) in [(Commit, "a", "abp"), (Abort, "", "p")] {
        let mut stage = Stage::new(setup(), partitioned());
        let producer = stage.producer(Dialect::Older);
        stage.send(&producer, 0, "a");
        let transaction = stage.transaction();
        stage.end(&producer, decision);
        // Partition 1 is now as it would be if its marker had been lost.
        assert!(stage.pass_on(&transaction, sequence(&producer, 0), 1, "b"));
        stage.send_plainly(1, "p");
        assert_eq!(stage.expect(at_first), Ok(()));
        stage.sim.run_for(SECOND * 20);
        assert_eq!(stage.expect(at_last), Ok(()));
    }
}

#[test]
fn a_range_that_asks_about_a_long_transaction_leaves_it_open() {
    let mut stage = Stage::new(setup(), partitioned());
    let producer = stage.producer(Dialect::Kip890);
    stage.send(&producer, 0, "a");
    stage.sim.run_for(SECOND * 21);
    stage.end(&producer, Commit);
    assert_eq!(stage.expect("a"), Ok(()));
}
