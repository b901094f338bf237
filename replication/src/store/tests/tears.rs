//! A write that a power cut has torn was never acknowledged, and must not be confused with damage to one that was (R4).

use super::*;

/// Cuts the power at each step of a round, with several kinds of luck, and checks that every copy is still sound.
async fn tears_cast_no_doubt(config: StoreConfig, earlier_frames: u64, round: impl Fn(u64) -> Vec<Append>) {
    let mut torn = 0;
    for seed in 0..60 {
        let mut node = Node::with(seed, config.clone()).await;
        for number in 0..earlier_frames {
            node.write(A, number, number + 1).await;
        }
        node.rest().await;

        node.machine.disk.power_cut_after(seed % 6);
        let outcomes = node.store.append(round(earlier_frames)).await;
        torn += u32::from(outcomes[0].is_err());
        node.restart().await;

        let (health, end) = node.fence(A).await;
        assert_eq!([health, node.fence(STRANGER).await.0], [Health::Sound; 2], "seed {seed}");
        assert!(end >= *outcomes[0].as_ref().unwrap_or(&offset(earlier_frames)), "seed {seed}");
        node.assert_holds(A, 0, (end.0 - A.base.0) / 2).await;
    }
    assert!(torn >= 20, "only {torn} rounds were cut short");
}

fn without_bypass() -> StoreConfig {
    StoreConfig { bypass_bytes: usize::MAX, ..StoreConfig::small() }
}

#[tokio::test(start_paused = true)]
async fn a_torn_round_leaves_every_copy_sound() {
    tears_cast_no_doubt(without_bypass(), 1, |end| vec![append(A, end, end + 8)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_torn_round_over_the_bytes_of_an_earlier_lap_leaves_every_copy_sound() {
    let config = StoreConfig { journal_bytes: 16 << 10, ..without_bypass() };
    tears_cast_no_doubt(config, 40, |end| vec![append(A, end, end + 8)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_torn_first_round_of_a_run_leaves_every_copy_sound() {
    tears_cast_no_doubt(without_bypass(), 0, |end| vec![append(A, end, end + 8)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_torn_directory_leaves_every_copy_sound() {
    let others = || (10..110).map(|id| append(segment(id), 0, 1));
    tears_cast_no_doubt(without_bypass(), 1, |end| [append(A, end, end + 1)].into_iter().chain(others()).collect())
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_torn_write_that_bypassed_the_journal_leaves_every_copy_sound() {
    tears_cast_no_doubt(StoreConfig::small(), 1, |end| vec![append(A, end, end + 40)]).await;
}

#[tokio::test(start_paused = true)]
async fn no_flipped_bit_or_zeroed_sector_in_an_acknowledged_round_passes_for_a_tear() {
    let acknowledged = async || {
        let node = Node::with(7, without_bypass()).await;
        node.write(A, 0, 1).await;
        let start = node.head();
        node.write(A, 1, 4).await;
        (start..node.head(), node)
    };
    let (round, _) = acknowledged().await;
    for position in round.clone().filter(|position| position - round.start < 80 || position % 64 == 0) {
        for loses_stamp in [false, true] {
            let (_, mut node) = acknowledged().await;
            let file = node.machine.disk.inspect().open(journal::PATH).unwrap();
            let zero = |sector| file.write_at(&[0; journal::SECTOR as usize], sector).unwrap();
            if position % journal::SECTOR == 0 {
                zero(position)
            } else {
                node.flip_journal(position)
            }
            if loses_stamp {
                zero(round.end);
            }
            node.restart().await;
            let (health, end) = node.fence(A).await;
            assert!(health != Health::Sound || end == offset(4), "byte {position} cost a sound copy its end");
        }
    }
}
