//! What slow, silent and crowding clients cost, in virtual time.

use rangelog_protocol::NodeLabel;
use rangelog_runtime::simulation::Machine;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    time::Instant,
};

use super::{incoming::FREE_BYTES, *};

const LARGE: usize = 8 * FREE_BYTES;

fn roomy() -> Limits {
    Limits::new(&ReadMemory::new(&Machine::new(NodeLabel(1), 0).boot(), 1 << 20))
}

fn framed(size: usize) -> Vec<u8> {
    [&(size as u32).to_be_bytes()[..], &vec![7; size]].concat()
}

/// A connection on which these bytes have arrived, and its client's end.
async fn having_sent(bytes: &[u8], limits: &Limits) -> (Incoming<DuplexStream>, DuplexStream) {
    let (mut client, server) = duplex(2 * LARGE);
    client.write_all(bytes).await.unwrap();
    (Incoming::new(server, limits), client)
}

fn place() -> OwnedSemaphorePermit {
    Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap()
}

fn replies(pieces: &[&[&[u8]]]) -> mpsc::UnboundedReceiver<Result<Reply, Closed>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    for pieces in pieces {
        let pieces = pieces.iter().map(|piece| Bytes::copy_from_slice(piece)).collect();
        _ = sender.send(Reply::new(pieces, place(), Vec::new(), &roomy()));
    }
    receiver
}

#[tokio::test(start_paused = true)]
async fn silence_closes_a_connection_and_is_a_fault_only_within_a_request() {
    let limits = roomy();
    let started = Instant::now();
    let (mut stalled, _client) = having_sent(&framed(LARGE)[..LARGE / 2], &limits).await;
    assert!(matches!(stalled.next().await, Err(Closed::Fault(why)) if why.contains("stopped at")));
    assert_eq!(started.elapsed(), incoming::STALL_TIMEOUT);
    assert_eq!(limits.requests.available_permits(), roomy().requests.available_permits());

    let (mut idle, _client) = having_sent(&[], &limits).await;
    assert_eq!(idle.next().await.err(), Some(Closed::Quietly));
    assert_eq!(started.elapsed(), incoming::STALL_TIMEOUT + incoming::IDLE_TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn with_no_room_one_large_request_passes_at_a_time_and_small_ones_always() {
    let limits = Limits { requests: Arc::new(Semaphore::new(0)), ..roomy() };
    let (mut first, _client) = having_sent(&framed(LARGE), &limits).await;
    let (mut second, _client) = having_sent(&framed(LARGE), &limits).await;
    let (mut small, _client) = having_sent(&framed(FREE_BYTES), &limits).await;

    let being_handled = first.next().await.unwrap();
    let mut waiting = pin!(second.next());
    assert!(tokio::time::timeout(Duration::from_secs(3600), &mut waiting).await.is_err());
    assert_eq!(small.next().await.unwrap().bytes.len(), FREE_BYTES);
    drop(being_handled);
    assert_eq!(waiting.await.unwrap().bytes.len(), LARGE);
}

#[tokio::test(start_paused = true)]
async fn replies_arrive_whole_and_in_order_however_little_the_client_takes_at_once() {
    let (mut client, server) = duplex(3);
    let sending = Outgoing::new(server, &roomy()).send(replies(&[&[b"one", b" and "], &[], &[b"another"]]));
    let mut received = String::new();
    let (sent, _) = futures::join!(sending, client.read_to_string(&mut received));
    assert_eq!((sent, &*received), (Ok(()), "one and another"));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_never_reads_is_dropped_and_sooner_if_others_need_its_memory() {
    let crowded = roomy();
    let readers = crowded.readers.clone();
    let _held = readers.for_answer(usize::MAX).await;
    let mut waiting = pin!(readers.for_answer(usize::MAX));
    assert!((&mut waiting).now_or_never().is_none());
    for (limits, patience) in [(roomy(), outgoing::STALL_TIMEOUT), (crowded, outgoing::CROWDED_STALL_TIMEOUT)] {
        let (_client, server) = duplex(3);
        let started = Instant::now();
        assert!(is_fault(&Outgoing::new(server, &limits).send(replies(&[&[b"unread"]])).await));
        assert_eq!(started.elapsed(), patience);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_drips_is_dropped_once_others_need_its_room() {
    let limits = Limits { requests: Arc::new(Semaphore::new(0)), ..roomy() };
    let (mut dripping, mut client) = having_sent(&framed(LARGE)[..LARGE / 2], &limits).await;
    let drip = async {
        for _ in 0..10 {
            sleep(incoming::STALL_TIMEOUT / 2).await;
            client.write_all(&[7]).await.unwrap();
        }
    };
    let (taken, ()) = futures::join!(dripping.next(), drip);
    assert!(matches!(taken, Err(Closed::Fault(why)) if why.contains("took 45s")));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_request_gives_up_the_overdraft_if_it_is_small_and_its_turn_if_it_is_large() {
    let limits = Limits { requests: Arc::new(Semaphore::new(0)), ..roomy() };
    for (size, is_evicted) in [(incoming::PARKED_BYTES, false), (incoming::PARKED_BYTES + 1, true)] {
        let (mut incoming, _client) = having_sent(&framed(LARGE), &limits).await;
        let mut holding = pin!(incoming.next().await.unwrap().charge.hold(size, &limits));
        assert_eq!(tokio::time::timeout(2 * incoming::CROWDED_PATIENCE, &mut holding).await.is_ok(), is_evicted);
        assert_eq!(limits.overdraft.available_permits(), 1);
    }
}

#[tokio::test]
async fn unsent_responses_share_a_limit_that_small_ones_are_free_of() {
    let limits = Limits { replies: Arc::new(Semaphore::new(3 * FREE_REPLY_BYTES)), ..roomy() };
    let reply = |size| Reply::new(vec![vec![0; size].into()], place(), Vec::new(), &limits);
    let unsent = reply(2 * FREE_REPLY_BYTES).unwrap();
    assert!(reply(2 * FREE_REPLY_BYTES).is_err() && reply(FREE_REPLY_BYTES).is_ok());
    drop(unsent);
    assert!(reply(2 * FREE_REPLY_BYTES).is_ok());
}
