//! A cluster with one topic, and the steps that the stories are made of. Each step lets time pass until it is done.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rangelog_broker::{Addressee, Session};
use rangelog_client::TopicOptions;
use rangelog_peer::Transaction;
use rangelog_protocol::batch::{Batch, Decision, Record, Sequence};
use rangelog_runtime::simulation::EPOCH_MS;
use rangelog_tests::{
    actors::read_all,
    kafka::{
        Bookmark, Code, Connection, Dialect, Identity, Line, Member, Request, Transactor, fetch_committed,
        produce_plainly,
    },
    simulation::{Host, Setup, Simulation, Task},
    workload::Subject,
};
use tokio::sync::Mutex;

use super::{ID, PARTITIONS, TOPIC, Verdict};
use crate::support::{SECOND, network, run_until_sealed};

pub struct Stage {
    pub sim: Simulation,
    pub topic: Subject,
    /// The timeout of the producers that are yet to be started.
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Producer(Arc<Mutex<Transactor>>);

impl Producer {
    pub fn identity(&self) -> Identity {
        self.0.try_lock().unwrap().identity().clone()
    }
}

/// All records have one key.
fn record(value: &'static str) -> Record {
    Record { timestamp: EPOCH_MS, key: Some("key".into()), value: Some(value.into()), headers: Vec::new() }
}

/// The values in the order of the alphabet, since that of the ranges is not fixed.
pub fn letters(values: impl IntoIterator<Item = Option<Bytes>>) -> String {
    let mut letters = Vec::from_iter(values.into_iter().flatten().flatten());
    letters.sort_unstable();
    String::from_utf8(letters).unwrap()
}

impl Stage {
    pub fn new(setup: Setup, options: TopicOptions) -> Self {
        let (sim, topic) = setup.start_with_topic(TOPIC, options);
        Self { sim, topic, timeout: SECOND * 3600 }
    }

    pub fn coordinator(&mut self) -> Host {
        self.sim.on(1, |backend| async move { backend.delivery.prepare_transactions().await }).unwrap();
        self.sim.run_until_healthy();
        self.sim.label(self.sim.backend(1).delivery.transaction_coordinator_of(ID).unwrap())
    }

    /// A new instance, which talks to the node that is its coordinator now.
    pub fn producer(&mut self, dialect: Dialect) -> Producer {
        let line = Line::new(network(&self.sim), vec![self.coordinator()], 0);
        let transactor = self.sim.run(Transactor::start(line, ID, dialect, self.timeout)).unwrap();
        Producer(Arc::new(Mutex::new(transactor)))
    }

    #[track_caller]
    pub fn send(&mut self, producer: &Producer, partition: u32, value: &'static str) {
        self.try_send(producer, TOPIC, partition, value).unwrap();
    }

    pub fn try_send(
        &mut self,
        producer: &Producer,
        topic: &'static str,
        partition: u32,
        value: &'static str,
    ) -> Result<(), Code> {
        let producer = producer.clone();
        self.sim.run(async move { producer.0.lock().await.send(topic, partition, &[record(value)]).await })
    }

    pub fn send_position(&mut self, producer: &Producer, by: &Member, at: Bookmark, offset: u64) -> Result<(), Code> {
        let producer = producer.clone();
        let member = by.clone();
        self.sim.run(async move { producer.0.lock().await.send_position(&member, at, offset).await })
    }

    pub fn spawn_end(&self, producer: &Producer, decision: Decision) -> Task<Result<(), Code>> {
        let producer = producer.clone();
        self.sim.spawn(async move { producer.0.lock().await.end(decision).await })
    }

    pub fn try_end(&mut self, producer: &Producer, decision: Decision) -> Result<(), Code> {
        self.sim.wait(self.spawn_end(producer, decision))
    }

    #[track_caller]
    pub fn end(&mut self, producer: &Producer, decision: Decision) {
        self.try_end(producer, decision).unwrap();
    }

    #[track_caller]
    pub fn send_plainly(&mut self, partition: u32, value: &'static str) {
        self.call(produce_plainly(TOPIC, partition, &Batch::of([&record(value)], None))).unwrap();
    }

    /// Makes a request on a new connection.
    pub fn call<T: Clone + Send + 'static>(&mut self, request: Request<T>) -> Result<T, Code> {
        let mut line = Line::new(network(&self.sim), self.sim.nodes().collect(), self.sim.now().as_millis() as u64);
        self.sim.run(async move { line.call(&request).await })
    }

    /// Delivers a request that its client has given up on, and so will not repeat.
    pub fn call_once<T: Send + 'static>(&mut self, request: Request<T>) {
        let network = network(&self.sim);
        _ = self.sim.run(async move { Connection::open(&*network, 1).await?.call(&request).await }).unwrap();
    }

    /// The producer's latest transaction, as its coordinator vouches for it to the other nodes.
    pub fn transaction(&mut self) -> Transaction {
        let described = self.sim.on(1, |backend| async move { backend.delivery.describe_transaction(ID).await });
        described.unwrap().transaction.unwrap().into()
    }

    /// Has a node pass on a batch for which it has the coordinator's word already. Says whether it was stored.
    pub fn pass_on(&mut self, of: &Transaction, sequence: Sequence, partition: u32, value: &'static str) -> bool {
        let transaction = Some(of.clone());
        let batch = Batch::of([&record(value)], Some(sequence)).in_transaction();
        self.sim.on(self.sim.primary(&self.topic, partition), |backend| async move {
            let topic = backend.topics.get(TOPIC).await.unwrap();
            let mut session = Session::new(&backend.writes);
            session.append_in(transaction, &topic, Addressee::Partition(partition), batch).await.await.is_ok()
        })
    }

    /// Writes a marker to partition 0, as a coordinator does.
    pub fn mark(&mut self, transaction: Transaction, Sequence { producer, epoch, .. }: Sequence, decision: Decision) {
        let topic = self.sim.metadata().topic(TOPIC).unwrap().id;
        let marker = Batch::marker(producer, epoch, decision, EPOCH_MS);
        let primary = self.sim.primary(&self.topic, 0);
        let written =
            self.sim.on(primary, |it| async move { it.writes.write_marker(topic, 0, &transaction, &marker).await });
        written.unwrap();
    }

    /// Ends the active segment of range 0.
    pub fn seal(&mut self) {
        let segment = self.sim.active(&self.topic, 0).segment;
        self.sim.on(self.sim.leader().unwrap(), |backend| async move { backend.cluster.request_seal(vec![segment]) });
        run_until_sealed(&mut self.sim, segment);
        self.sim.run_until_healthy();
    }

    /// What Kafka's consumer is handed of a partition.
    pub fn consume(&mut self, partition: u32) -> Result<String, String> {
        let metadata = self.sim.metadata();
        let is_elastic = metadata.topic(TOPIC).unwrap().lineage.is_some();
        let mut position = if is_elastic { 0 } else { self.sim.range(&self.topic, partition).start.0 };
        let mut values = Vec::new();
        loop {
            let from = position;
            let fetched = self.call(fetch_committed(TOPIC, &[(partition, from)], 1 << 20));
            let fetched = fetched.and_then(|mut partitions| partitions.remove(0).1);
            let fetched = fetched.map_err(|code| format!("Kafka's consumer was refused with {code}"))?;
            values.extend(fetched.consume(&mut position).into_iter().map(|record| record.value));
            if position == from {
                return Ok(letters(values));
            }
        }
    }

    /// What the Rust client reads of the topic.
    pub fn read(&mut self) -> Result<String, String> {
        let records = self.sim.ask(|client| read_all(client.reader(TOPIC)));
        let records = records.map_err(|error| format!("the reader was refused: {error}"))?;
        Ok(letters(records.into_iter().map(|record| record.value)))
    }

    /// Checks that both kinds of reader are given exactly these records.
    pub fn expect(&mut self, wanted: &str) -> Verdict {
        let partitions = 0..self.topic.ranges.max(PARTITIONS);
        let consumed: Result<String, _> = partitions.map(|partition| self.consume(partition)).collect();
        compare("Kafka's consumer", &letters([Some(consumed?.into())]), wanted)?;
        compare("the reader", &self.read()?, wanted)
    }
}

fn compare(reader: &str, given: &str, wanted: &str) -> Verdict {
    (given == wanted).then_some(()).ok_or_else(|| format!("{reader} was given {given:?}, and not {wanted:?}"))
}
