//! Positions that are sent in a transaction count when it commits, and only from the group's present members (T6).

use rangelog_protocol::batch::Decision::{Abort, Commit};
use rangelog_runtime::Sabotage;
use rangelog_tests::kafka::{Bookmark, Code, Dialect, Member};

use super::{TOPIC, Verdict, catches, partitioned, stage::Stage};
use crate::support::power_cycle;

const BOOKMARK: Bookmark = Bookmark { group: "tellers", topic: TOPIC, partition: 0 };
const ILLEGAL_GENERATION: Code = 22;
const UNSTABLE_OFFSET_COMMIT: Code = 88;

fn expect_position(stage: &mut Stage, wanted: Result<Option<u64>, Code>) -> Verdict {
    let given = stage.call(BOOKMARK.fetch_stable());
    (given == wanted).then_some(()).ok_or_else(|| format!("the position is {given:?}, and not {wanted:?}"))
}

#[test]
fn a_stable_fetch_waits_for_a_pending_position_also_after_a_power_cut() {
    catches(Sabotage::IgnorePendingPositions, "is Ok(None), and not Err", |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Older);
        stage.send_position(&producer, &Member::OUTSIDER, BOOKMARK, 1).unwrap();
        expect_position(&mut stage, Err(UNSTABLE_OFFSET_COMMIT))?;
        stage.end(&producer, Commit);
        expect_position(&mut stage, Ok(Some(1)))?;

        stage.send_position(&producer, &Member::OUTSIDER, BOOKMARK, 2).unwrap();
        power_cycle(&mut stage.sim);
        expect_position(&mut stage, Err(UNSTABLE_OFFSET_COMMIT))?;
        stage.end(&producer, Abort);
        expect_position(&mut stage, Ok(Some(1)))
    });
}

#[test]
fn a_member_of_an_older_generation_cannot_move_a_position() {
    catches(Sabotage::AcceptOldGeneration, "is Ok(Some(1)), and not Ok(Some(2))", |setup| {
        let mut stage = Stage::new(setup, partitioned());
        let producer = stage.producer(Dialect::Kip890);
        let former = stage.call(Member::OUTSIDER.join(BOOKMARK.group, "one topic")).unwrap();
        let present = stage.call(former.join(BOOKMARK.group, "two topics")).unwrap();
        stage.send_position(&producer, &present, BOOKMARK, 2).unwrap();
        let outcome = stage.send_position(&producer, &former, BOOKMARK, 1);
        stage.end(&producer, Commit);
        expect_position(&mut stage, Ok(Some(2)))?;
        assert_eq!(outcome, Err(ILLEGAL_GENERATION));
        Ok(())
    });
}
