use futures::future::{join_all, pending};
use rangelog_runtime::{Coalescer, simulation::Loopback};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::messages::{ForwardReply, ForwardRequest};

const TIMEOUT: Duration = Duration::from_secs(1);
const CALLEE: NodeId = NodeId(2);

struct Pair {
    network: Loopback,
    caller: Peers,
    callee: Peers,
}

async fn start(network: &Loopback, label: u32) -> Peers {
    Peers::on_loopback(&network.machine(label).boot(), 2).await
}

async fn pair() -> Pair {
    let network = Loopback::default();
    Pair { caller: start(&network, 1).await, callee: start(&network, 2).await, network }
}

/// Answers each call with the number of calls that came before it.
fn count_calls(callee: &Peers) {
    let count = Mutex::new(0..);
    callee.handle(move |_, _: ForwardRequest| {
        ready(Ok(ForwardReply { offset: count.lock().next().unwrap(), ..Default::default() }))
    });
}

fn call(caller: &Peers, bytes: usize) -> impl Future<Output = Result<u64, ErrorKind>> + use<> {
    let request = ForwardRequest { batch: vec![7; bytes].into(), ..Default::default() };
    caller.call(CALLEE, &request, TIMEOUT).map(|reply| reply.map(|reply| reply.offset).map_err(|error| error.kind()))
}

#[tokio::test(start_paused = true)]
async fn calls_are_handled_in_the_order_made_whatever_their_size_or_the_order_awaited() {
    let Pair { caller, callee, .. } = pair().await;
    count_calls(&callee);
    let calls: Vec<_> = (0..100).map(|n| call(&caller, if n % 10 == 0 { 1 << 20 } else { n })).collect();
    assert_eq!(join_all(calls.into_iter().rev()).await, (0..100).rev().map(Ok).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_failure_says_whether_the_call_was_sent_and_the_next_call_reconnects() {
    let Pair { network, caller, callee } = pair().await;
    let mut losses = caller.losses();
    callee.handle(|_, _: ForwardRequest| pending());
    assert_eq!(call(&caller, 0).await, Err(ErrorKind::OutcomeUnknown));

    let cut_off = call(&caller, 0);
    tokio::time::sleep(TIMEOUT / 2).await;
    callee.0.runtime.stop().await;
    assert_eq!(cut_off.await, Err(ErrorKind::OutcomeUnknown));
    assert_eq!(losses.recv().await, Ok(CALLEE));
    assert_eq!(call(&caller, 0).await, Err(ErrorKind::Unavailable));

    count_calls(&start(&network, 2).await);
    assert_eq!(call(&caller, 0).await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_node_answers_neither_for_another_identity_nor_to_another_cluster() {
    let Pair { caller, callee, .. } = pair().await;
    count_calls(&callee);
    caller.learn(NodeId(77), "2");
    let refusal = caller.call(NodeId(77), &ForwardRequest::default(), TIMEOUT).await.unwrap_err();
    assert!(refusal.message().contains("it is now member"), "{refusal}");

    caller.set_cluster(ClusterId(1));
    callee.set_cluster(ClusterId(2));
    let refusal = caller.call(CALLEE, &ForwardRequest::default(), TIMEOUT).await.unwrap_err();
    assert!(refusal.message().contains("belongs to cluster"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn a_stranger_or_an_absurd_length_closes_only_its_own_connection() {
    let Pair { caller, callee, .. } = pair().await;
    count_calls(&callee);
    for opening in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"RANGELOG\xff\xff\xff\x7f"] {
        let mut stream = caller.0.runtime.network().connect("2").await.unwrap();
        stream.write_all(opening).await.unwrap();
        assert_eq!(tokio::time::timeout(TIMEOUT, stream.read(&mut [0])).await.unwrap().unwrap(), 0);
    }
    assert_eq!(call(&caller, 0).await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_does_not_read_costs_a_bounded_queue() {
    let Pair { caller, .. } = pair().await;
    let _deaf = caller.0.runtime.network().listen("2").await;
    let outcomes = join_all((0..10).map(|_| call(&caller, 8 << 20))).await;
    assert_eq!(outcomes[7..], [Err(ErrorKind::Unavailable), Err(ErrorKind::Overloaded), Err(ErrorKind::Overloaded)]);
}

#[tokio::test(start_paused = true)]
async fn callers_share_the_next_call_but_never_one_that_has_begun() {
    let echo = |question: Vec<char>| tokio::time::sleep(TIMEOUT).map(|()| question);
    let shared = Coalescer::new(&Loopback::default().machine(1).boot(), echo);
    let first = shared.ask(|question| question.push('a'));
    tokio::time::sleep(TIMEOUT / 2).await;
    let later = ['b', 'c'].map(|name| shared.ask(|question| question.push(name)));
    assert_eq!(first.await, ['a']);
    assert_eq!(join_all(later).await, [['b', 'c'], ['b', 'c']]);
}
