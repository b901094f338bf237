use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use futures::FutureExt;
use rangelog_runtime::network::{Listener, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{SimNetwork, WINDOW};

/// Host 1, connected to host 2.
struct Pair {
    network: SimNetwork,
    caller: Stream,
    callee: Stream,
    _listener: Box<dyn Listener>,
}

fn pass(network: &SimNetwork, milliseconds: u64) {
    for _ in 0..milliseconds {
        let now = network.0.lock().now;
        network.deliver(now + Duration::from_millis(1));
    }
}

fn connect(network: &SimNetwork) -> Option<io::Result<Stream>> {
    let interface = network.interface(1);
    let mut connecting = interface.connect("node2:7");
    assert!((&mut connecting).now_or_never().is_none());
    pass(network, 2);
    connecting.now_or_never()
}

fn pair() -> Pair {
    let network = SimNetwork::new(0);
    let listener = network.interface(2).listen("node2:7").now_or_never().unwrap().unwrap();
    let caller = connect(&network).unwrap().unwrap();
    let (callee, _) = listener.accept().now_or_never().unwrap().unwrap();
    Pair { network, caller, callee, _listener: listener }
}

fn write(stream: &mut Stream, bytes: &[u8]) {
    stream.write_all(bytes).now_or_never().unwrap().unwrap();
}

/// `None` if a read would wait.
fn read(stream: &mut Stream) -> Option<Result<Vec<u8>, ErrorKind>> {
    let mut bytes = Vec::with_capacity(WINDOW);
    Some(stream.read_buf(&mut bytes).now_or_never()?.map(|_| bytes).map_err(|error| error.kind()))
}

#[test]
fn what_a_cut_link_dropped_arrives_in_order_once_it_heals() {
    let mut pair = pair();
    pair.network.cut(1, 2);
    write(&mut pair.caller, b"one");
    write(&mut pair.callee, b"back");
    pass(&pair.network, 1000);
    assert_eq!((read(&mut pair.callee), read(&mut pair.caller)), (None, Some(Ok(b"back".to_vec()))));

    pair.network.heal();
    write(&mut pair.caller, b"two");
    pass(&pair.network, 1000);
    assert_eq!(read(&mut pair.callee), Some(Ok(b"onetwo".to_vec())));
}

#[test]
fn a_killed_process_closes_its_connections_and_refuses_new_ones() {
    let mut pair = pair();
    pair.network.kill(2);
    assert_eq!(connect(&pair.network).unwrap().err().unwrap().kind(), ErrorKind::ConnectionRefused);
    assert_eq!(read(&mut pair.caller), Some(Ok(Vec::new())));
}

#[test]
fn a_host_without_power_is_silent_and_resets_old_connections_once_it_is_back() {
    let mut pair = pair();
    pair.network.power_off(2);
    write(&mut pair.caller, b"hello?");
    assert!(connect(&pair.network).is_none());
    assert_eq!(read(&mut pair.caller), None);

    pair.network.power_on(2);
    pass(&pair.network, 1000);
    assert_eq!(read(&mut pair.caller), Some(Err(ErrorKind::ConnectionReset)));
}

#[test]
fn a_writer_waits_for_a_reader_that_has_fallen_a_window_behind() {
    let mut pair = pair();
    write(&mut pair.caller, &vec![0; WINDOW]);
    pass(&pair.network, 2);
    assert!(pair.caller.write(b"more").now_or_never().is_none());
    assert_eq!(read(&mut pair.callee).unwrap().unwrap().len(), WINDOW);
    write(&mut pair.caller, b"more");
}

#[test]
fn a_connection_that_both_ends_dropped_is_forgotten() {
    let Pair { network, caller, callee, .. } = pair();
    drop((caller, callee));
    assert!(network.0.lock().sockets.is_empty());
}
