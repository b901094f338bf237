use std::sync::atomic::{AtomicBool, Ordering};

use rangelog_protocol::{ErrorKind, NodeLabel};
use rangelog_runtime::{network::Stream, simulation::Machine};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    sync::{Mutex, mpsc},
    time::sleep,
};

use super::*;

struct Pipes(Mutex<mpsc::UnboundedReceiver<DuplexStream>>);

impl Listener for Pipes {
    fn accept(&self) -> futures::future::BoxFuture<'_, std::io::Result<(Stream, std::net::SocketAddr)>> {
        Box::pin(async {
            let Some(stream) = self.0.lock().await.recv().await else { return std::future::pending().await };
            Ok((Box::new(stream) as Stream, self.local_address()?))
        })
    }

    fn local_address(&self) -> std::io::Result<std::net::SocketAddr> {
        Ok(([127, 0, 0, 1], 0).into())
    }
}

impl Observed for Arc<AtomicBool> {
    fn readiness(&self) -> Result<()> {
        self.load(Ordering::Relaxed).then_some(()).ok_or_else(|| ErrorKind::Unavailable.error("no leader"))
    }

    fn backend(&self) -> Option<Backend> {
        None
    }

    fn authenticator(&self) -> Option<Authenticator> {
        None
    }

    fn audience(&self) -> Audience {
        Audience::ThisMachine
    }

    fn origins(&self) -> &[String] {
        &[]
    }
}

struct Server {
    runtime: Runtime,
    ready: Arc<AtomicBool>,
    pipes: mpsc::UnboundedSender<DuplexStream>,
}

impl Server {
    fn start() -> Self {
        let runtime = Machine::new(NodeLabel(7), 0).boot();
        let (pipes, incoming) = mpsc::unbounded_channel();
        let ready = Arc::new(AtomicBool::new(false));
        serve(&runtime, Box::new(Pipes(Mutex::new(incoming))), ready.clone());
        Self { runtime, ready, pipes }
    }

    fn connect(&self) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        self.pipes.send(theirs).unwrap();
        ours
    }

    async fn get(&self, path: &str) -> (u16, String) {
        self.get_from("localhost:7402", path).await
    }

    async fn get_from(&self, host: &str, path: &str) -> (u16, String) {
        let mut stream = self.connect();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_serve_is_healthy_and_says_why_it_is_not_ready() {
    let server = Server::start();
    assert_eq!(server.get("/healthz").await, (200, "ok\n".to_owned()));
    assert_eq!(server.get("/readyz").await, (503, "no leader\n".to_owned()));
    assert_eq!(server.get("/").await.0, 200);
    assert!(matches!(server.get("/api/topics").await, (503, why) if why.contains("no leader")));

    server.ready.store(true, Ordering::Relaxed);
    assert_eq!(server.get("/readyz").await, (200, "ready\n".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn histograms_tell_microseconds_apart() {
    let server = Server::start();
    server.runtime.histogram("example_delay_seconds").record(Duration::from_micros(4));

    let (_, text) = server.get("/metrics").await;
    assert!(text.contains("example_delay_seconds_bucket{node=\"7\",le=\"0.0000025\"} 0\n"), "{text}");
    assert!(text.contains("example_delay_seconds_bucket{node=\"7\",le=\"0.000005\"} 1\n"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn silent_connections_are_limited_and_lose_their_places() {
    let server = Server::start();
    let _silent: Vec<_> = (0..MAX_CONNECTIONS).map(|_| server.connect()).collect();

    assert!(matches!(server.get("/").await, (503, why) if why.contains("too many")));
    assert_eq!(server.get("/healthz").await.0, 200);
    sleep(2 * HEAD_TIMEOUT).await;
    assert_eq!(server.get("/").await.0, 200);
}

#[tokio::test(start_paused = true)]
async fn an_oversized_request_is_refused() {
    let oversized = format!("/healthz HTTP/1.1\r\nX: {}", "x".repeat(4 * MAX_HEAD_BYTES));
    assert_eq!(Server::start().get(&oversized).await.0, 431);
}

#[tokio::test(start_paused = true)]
async fn a_node_for_this_machine_answers_no_page_of_another_site() {
    let server = Server::start();
    for (host, status) in [("127.0.0.1", 200), ("[::1]:7402", 200), ("localhost.example:7402", 403)] {
        assert_eq!(server.get_from(host, "/").await.0, status, "{host}");
    }
}
