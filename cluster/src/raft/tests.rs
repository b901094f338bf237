use futures::FutureExt;
use openraft::{
    EntryPayload, RaftLogReader, StorageError,
    storage::{IOFlushed, RaftLogStorage, RaftLogStorageExt},
    testing::log::{StoreBuilder, Suite},
};
use rangelog_peer::messages::control as stored;
use rangelog_protocol::{ErrorKind, NodeLabel, Result};
use rangelog_runtime::{Runtime, simulation};
use tokio::sync::watch;

use super::{
    create, executor,
    log::Log,
    log_file::{FILE, RECORDS_AT},
    machine::StateMachine,
    types::{self, Encoded, Entry, LogId, Types, Vote},
};

async fn fresh(seed: u64) -> (simulation::Machine, Runtime, Log) {
    let machine = simulation::Machine::new(NodeLabel(1), seed);
    let runtime = machine.boot();
    create(&runtime).await.unwrap();
    let log = Log::open(&runtime).await.unwrap();
    (machine, runtime, log)
}

#[tokio::test(start_paused = true)]
async fn the_store_passes_openrafts_suite() {
    struct Builder;
    impl StoreBuilder<Types, Log, StateMachine> for Builder {
        async fn build(&self) -> Result<((), Log, StateMachine), StorageError<Types>> {
            let (_, runtime, log) = fresh(0).await;
            Ok(((), log.clone(), StateMachine::new(&runtime, log, None, watch::Sender::default())))
        }
    }
    let (_, runtime, _) = fresh(0).await;
    executor::within(&runtime, Box::pin(Suite::test_all(Builder))).await.unwrap();
}

fn id(term: u64, index: u64) -> LogId {
    types::log_id(stored::LogId { term, leader: 1, index })
}

fn entry(term: u64, index: u64, bytes: usize) -> Entry {
    Entry { log_id: id(term, index), payload: EntryPayload::Normal(Encoded(vec![index as u8; bytes].into())) }
}

type Contents = (Option<Vote>, Option<LogId>, Option<LogId>, Vec<Entry>);

async fn contents(log: &mut Log) -> Contents {
    let vote = log.read_vote().await.unwrap();
    let committed = log.read_committed().await.unwrap();
    (vote, committed, log.purged(), log.try_get_log_entries(..).await.unwrap())
}

/// Makes one durable change of each kind, in turn.
async fn step(log: &mut Log, step: u64, bytes: usize) -> std::io::Result<()> {
    match step {
        0 => log.save_vote(&Vote::new(1, 1)).await?,
        1 => log.blocking_append((1..5).map(|index| entry(1, index, bytes))).await.map_err(std::io::Error::other)?,
        2 => log.save_committed(Some(id(1, 2))).await?,
        3 => log.purge(id(1, 1)).await?,
        4 => log.save_vote(&Vote::new(2, 1)).await?,
        5 => log.truncate_after(Some(id(1, 3))).await?,
        _ => log.blocking_append([entry(2, 4, bytes)]).await.map_err(std::io::Error::other)?,
    }
    log.flush().await
}

#[tokio::test(start_paused = true)]
async fn a_power_cut_at_any_moment_keeps_all_that_was_acknowledged() {
    for (changes, seed) in (0..28).flat_map(|changes| (0..6).map(move |seed| (changes, seed))) {
        let (machine, _runtime, mut log) = fresh(seed).await;
        machine.disk.power_cut_after(changes);
        let mut acknowledged = contents(&mut log).await;
        for number in 0..7 {
            if step(&mut log, number, 700).await.is_err() {
                break;
            }
            acknowledged = contents(&mut log).await;
        }
        let attempted = contents(&mut log).await;
        machine.disk.power_cut();
        let found = contents(&mut Log::open(&machine.boot()).await.unwrap()).await;
        assert!(found == acknowledged || found == attempted, "after {changes} changes, with seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flipped_bit_is_never_taken_for_a_torn_write() {
    let (machine, _runtime, mut log) = fresh(0).await;
    for number in 0..7 {
        step(&mut log, number, 3).await.unwrap();
    }
    let written = contents(&mut log).await;
    let disk = machine.disk.inspect();
    let original = disk.read_whole(FILE.path).unwrap().unwrap();
    for position in (0..48).chain(RECORDS_AT / 2..RECORDS_AT / 2 + 48).chain(RECORDS_AT..original.len()) {
        disk.replace(FILE.path, &original).unwrap();
        machine.disk.flip_bit(FILE.path, position as u64);
        match Log::open(&machine.boot()).await {
            Ok(mut log) => assert!(position < RECORDS_AT && contents(&mut log).await == written, "at {position}"),
            Err(error) => assert!(position >= RECORDS_AT && error.kind() == ErrorKind::Damaged, "at {position}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_failed_sync_left_in_the_cache_is_durable_once_it_has_been_read() {
    let (machine, _runtime, mut log) = fresh(0).await;
    step(&mut log, 1, 3).await.unwrap();
    machine.disk.fail_next_sync(FILE.path);
    assert!(step(&mut log, 2, 3).await.is_err());
    assert!(step(&mut log, 4, 3).await.is_err(), "no write follows a failed one");

    let found = contents(&mut Log::open(&machine.boot()).await.unwrap()).await;
    machine.disk.power_cut_losing_all();
    assert!(contents(&mut Log::open(&machine.boot()).await.unwrap()).await == found);
}

#[tokio::test(start_paused = true)]
async fn the_log_vouches_only_for_what_is_durable_and_for_no_leader_that_it_has_left() {
    let (_machine, _runtime, mut log) = fresh(0).await;
    let reader = log.clone();
    let vote = Vote::new(1, 1);
    step(&mut log, 0, 3).await.unwrap();
    log.append([entry(1, 1, 3)], IOFlushed::noop()).await.unwrap();
    assert!(reader.vouches_for(vote, None) && !reader.vouches_for(vote, Some(id(1, 1))));
    log.flush().await.unwrap();
    assert!(reader.vouches_for(vote, Some(id(1, 1))) && !reader.vouches_for(vote, Some(id(2, 1))));

    let later = Vote::new(2, 1);
    assert!(log.save_vote(&later).now_or_never().is_none());
    assert!(!reader.vouches_for(vote, None) && !reader.vouches_for(later, None));
}
