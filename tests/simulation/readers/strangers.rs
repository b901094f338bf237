//! Callers that have not logged in hold little, for a short time, and keep no user out.

use std::sync::atomic::Ordering::Relaxed;

use base64::{Engine, prelude::BASE64_STANDARD};
use rangelog_protocol::api::{self, log_client::LogClient};
use rangelog_runtime::network::Stream;
use rangelog_tests::simulation::{CLIENTS, Setup, Simulation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::{Code, Request, transport::Channel};

use super::channel;
use crate::support::{PASSWORD, SECOND, ms, start_with_logins};

const GRPC: &str = "node1:7400";
const KAFKA: &str = "node1:9092";
const CONNECTIONS: u32 = 4;
/// HTTP/2's greeting, and an empty SETTINGS frame.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

fn stage() -> Simulation {
    start_with_logins(Setup::nodes(1).tick(ms(2)).configure(|_, settings| {
        settings.broker.auto_create_topics = true;
        settings.max_connections = CONNECTIONS;
    }))
}

fn connect(sim: &mut Simulation, address: &'static str) -> Stream {
    let network = sim.network().interface(CLIENTS);
    sim.run(async move { network.connect(address).await.unwrap() })
}

fn crowd(sim: &mut Simulation, address: &'static str) -> Vec<Stream> {
    (0..2 * CONNECTIONS).map(|_| connect(sim, address)).collect()
}

/// Produces a record that is several times what a stranger may send.
fn produce(sim: &mut Simulation, channel: &Channel, password: &str) -> Result<(), Code> {
    let records = vec![api::Record { value: Some(vec![7; 100 << 10].into()), ..Default::default() }];
    let mut request = Request::new(api::ProduceRequest { topic: "orders".to_owned(), records, ..Default::default() });
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("admin:{password}")));
    request.metadata_mut().insert("authorization", login.parse().unwrap());
    let mut log = LogClient::new(channel.clone());
    sim.run(async move { log.produce(request).await }).map(drop).map_err(|status| status.code())
}

#[test]
fn a_stranger_can_send_little_and_is_soon_sent_away() {
    let mut sim = stage();
    let mut stream = connect(&mut sim, GRPC);
    // A kind of frame that HTTP/2 tells a server to ignore, so only an allowance can stop it.
    let frame = [&b"\0\x10\0\xee\0\0\0\0\0"[..], &[0; 4096]].concat();
    let sent = sim.run(async move {
        stream.write_all(PREFACE).await.unwrap();
        let mut sent = 0;
        while sent < 4 << 20 && stream.write_all(&frame).await.is_ok() {
            sent += frame.len();
        }
        sent
    });
    assert!(sent < 400 << 10, "{sent} bytes were taken, of which the network holds 256 KiB");

    let mut silent = connect(&mut sim, GRPC);
    let ended = sim.spawn(async move {
        silent.write_all(PREFACE).await.unwrap();
        _ = silent.read_to_end(&mut Vec::new()).await;
    });
    assert!(sim.run_until_or(SECOND * 13, |_| ended.is_finished()));
}

#[test]
fn a_large_first_request_waits_for_its_login_and_is_told_if_that_is_wrong() {
    let mut sim = stage();
    let (channel, _) = channel(&mut sim, 64 << 10);
    assert_eq!(produce(&mut sim, &channel, "wrong"), Err(Code::Unauthenticated));
    sim.run_for(SECOND / 10);
    assert_eq!(produce(&mut sim, &channel, PASSWORD), Ok(()));
}

#[test]
fn strangers_that_hold_every_connection_neither_keep_a_user_out_nor_displace_one() {
    let mut sim = stage();
    let _before = crowd(&mut sim, GRPC);
    let (channel, connections) = channel(&mut sim, 64 << 10);
    assert_eq!(produce(&mut sim, &channel, PASSWORD), Ok(()));
    let _after = [(); 4].map(|()| crowd(&mut sim, GRPC));
    assert_eq!((produce(&mut sim, &channel, PASSWORD), connections.load(Relaxed)), (Ok(()), 1));
}

#[test]
fn strangers_that_hold_every_kafka_connection_neither_keep_a_user_out_nor_displace_one() {
    /// Sends a request, and gives the error code that its answer begins with.
    fn ask(sim: &mut Simulation, mut stream: Stream, key: i16, version: i16, body: &[u8]) -> (Stream, i16) {
        let request = [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0; 6], body].concat();
        sim.run(async move {
            stream.write_all(&[&(request.len() as u32).to_be_bytes()[..], &request].concat()).await.unwrap();
            let mut answer = vec![0; stream.read_u32().await.expect("the connection is open") as usize];
            stream.read_exact(&mut answer).await.unwrap();
            (stream, i16::from_be_bytes([answer[4], answer[5]]))
        })
    }
    const SASL_HANDSHAKE: i16 = 17;
    const API_VERSIONS: i16 = 18;
    const SASL_AUTHENTICATE: i16 = 36;

    let mut sim = stage();
    let _before = crowd(&mut sim, KAFKA);
    let user = connect(&mut sim, KAFKA);
    let (user, _) = ask(&mut sim, user, SASL_HANDSHAKE, 1, b"\0\x05PLAIN");
    let token = format!("\0admin\0{PASSWORD}");
    let token = [&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat();
    let (user, error) = ask(&mut sim, user, SASL_AUTHENTICATE, 0, &token);
    assert_eq!(error, 0);
    let _after = [(); 4].map(|()| crowd(&mut sim, KAFKA));
    assert_eq!(ask(&mut sim, user, API_VERSIONS, 0, b"").1, 0);
}
