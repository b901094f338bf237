//! A client's way to the cluster: one connection at a time, on which it repeats what may be repeated.
//!
//! An unreliable line also does what a network can. A request is doubled, or stays on a connection that the client has
//! given up, and arrives when the client is some transactions further on.

use std::{io, sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_runtime::network::Network;
use tokio::time::{sleep, timeout};

use super::{Code, Connection, Request};
use crate::{
    Host,
    actors::{RETRY_PAUSE, milliseconds, one_of},
};

/// Stands for the answer to a request that got none. It is Kafka's `NETWORK_EXCEPTION`.
pub const SILENCE: Code = 13;

const CONCURRENT_TRANSACTIONS: Code = 51;
/// The codes that say that a topic, a leader, a coordinator or a disk is out of reach for now.
const PASSING: [Code; 8] = [3, 5, 6, 7, 14, 15, 16, 56];
/// Longer than a node waits for a transaction's markers.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// The nodes that a client knows, and its connection to one of them.
pub struct Line {
    network: Arc<dyn Network>,
    nodes: Vec<Host>,
    random: StdRng,
    is_unreliable: bool,
    connection: Option<Connection>,
}

impl Line {
    /// A line to any of these nodes.
    pub fn new(network: Arc<dyn Network>, nodes: Vec<Host>, seed: u64) -> Self {
        Self { network, nodes, random: StdRng::seed_from_u64(seed), is_unreliable: false, connection: None }
    }

    /// Makes it delay and double some requests.
    #[must_use]
    pub fn unreliable(self) -> Self {
        Self { is_unreliable: true, ..self }
    }

    /// Repeats a request until its answer is final.
    pub async fn call<T: Clone + Send + 'static>(&mut self, request: &Request<T>) -> Result<T, Code> {
        if !self.holds_back(request, 8) && self.is_unlucky(8) {
            self.send_stray(request, None, &[0, 0, 10, 300]);
        }
        loop {
            match self.call_until_silence(request).await {
                Err(SILENCE) => sleep(RETRY_PAUSE).await,
                outcome => return outcome,
            }
        }
    }

    /// Repeats a request only after an answer, so that no copy of it is on its way unless this gives [`SILENCE`].
    pub async fn call_until_silence<T>(&mut self, request: &Request<T>) -> Result<T, Code> {
        loop {
            match self.attempt(request).await {
                Err(CONCURRENT_TRANSACTIONS) => sleep(RETRY_PAUSE / 5).await,
                Err(code) if PASSING.contains(&code) => {
                    self.hang_up();
                    sleep(RETRY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Once in so many `times`, an unreliable line gives up its connection with `request` still on the way.
    pub fn holds_back<T: Clone + Send + 'static>(&mut self, request: &Request<T>, times: u32) -> bool {
        let is_held = self.is_unlucky(times);
        if is_held {
            let given_up = self.connection.take();
            self.send_stray(request, given_up, &[20, 100, 200, 400, 1000, 2500]);
        }
        is_held
    }

    /// Closes the connection, so that the next request may go to another node.
    pub fn hang_up(&mut self) {
        self.connection = None;
    }

    fn is_unlucky(&mut self, times: u32) -> bool {
        self.is_unreliable && self.random.random_ratio(1, times)
    }

    /// Sends a copy whose answer nobody waits for. It outlives the client, as a packet does.
    fn send_stray<T: Clone + Send + 'static>(&mut self, request: &Request<T>, on: Option<Connection>, delays: &[u64]) {
        let delay = milliseconds(&mut self.random, delays);
        let mut stray = Self::new(self.network.clone(), self.nodes.clone(), self.random.random());
        stray.connection = on;
        let request = request.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            _ = stray.attempt(&request).await;
        });
    }

    /// Sends a request once.
    pub async fn attempt<T>(&mut self, request: &Request<T>) -> Result<T, Code> {
        let exchange = async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let answer = connection.call(request).await?;
            self.connection = Some(connection);
            io::Result::Ok(answer)
        };
        timeout(REQUEST_TIMEOUT, exchange).await.ok().and_then(Result::ok).unwrap_or(Err(SILENCE))
    }

    async fn connect(&mut self) -> io::Result<Connection> {
        let mut connection = Connection::open(&*self.network, one_of(&mut self.random, &self.nodes)).await?;
        connection.introduce().await.map(|()| connection)
    }
}
