//! Producers that commit, abort, dawdle past their timeouts and are replaced, and one that has no transactions.

use std::{collections::BTreeMap, time::Duration};

use rand::RngExt;
use rangelog_protocol::{
    batch::{Batch, Decision, Record, Sequence},
    routing::range_for_key,
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Actor, BOOKMARKS, FIRST_POSITION, PARTITIONS, PLAIN, TOPICS,
    checker::{Instance, Serial},
};
use crate::{
    actors::{RETRY_PAUSE, milliseconds, one_of},
    kafka::{Code, Dialect, Member, SILENCE, Transactor, produce_plainly},
};

/// What a producer may be told: that its epoch is old, its transaction is not open, its id is unknown, it is fenced, or
/// it must abort. Any other refusal, such as of a sequence number, means that the cluster has lost something.
const EXPECTED: [Code; 6] = [SILENCE, 47, 48, 49, 90, 120];

impl Actor {
    /// Starts one instance after another. The one before may have been fenced, be killed, or go on as a zombie.
    pub(super) async fn keep_producing(mut self, producer: usize) {
        let id = format!("producer-{producer}");
        let mut zombies = JoinSet::new();
        for instance in (0..).map(|nth| Instance { producer, nth }) {
            let dialect = one_of(&mut self.random, &[Dialect::Older, Dialect::Kip890]);
            let limit = milliseconds(&mut self.random, &[700, 1500, 3000]);
            let started = Transactor::start(self.line().unreliable(), &id, dialect, limit).await;
            let Some(transactor) = self.tolerate(instance, started) else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            self.diary.lock().on_started(instance);
            let mut life = Box::pin(self.another().live(instance, transactor, limit));
            let lifetime = milliseconds(&mut self.random, &[400, 1500, 4000, 10_000]);
            if timeout(lifetime, &mut life).await.is_err() && self.random.random_ratio(2, 3) {
                zombies.spawn(life);
            }
        }
    }

    /// Runs transactions until the instance is fenced.
    async fn live(mut self, instance: Instance, mut transactor: Transactor, limit: Duration) {
        loop {
            let outcome = self.transact(instance, &mut transactor, limit).await;
            if self.tolerate(instance, outcome).is_none() {
                let recovered = transactor.recover().await;
                let Some(()) = self.tolerate(instance, recovered) else { return };
            }
            // Often the next one follows at once, so that the last one's late requests find it open.
            sleep(milliseconds(&mut self.random, &[0, 0, 50, 300])).await;
        }
    }

    async fn transact(&mut self, by: Instance, transactor: &mut Transactor, limit: Duration) -> Result<(), Code> {
        let serial = self.diary.lock().begin(by);
        for _ in 0..self.random.random_range(1..=3) {
            let (topic, partition, records) = self.compose(by, serial);
            transactor.send(topic, partition, &records).await?;
        }
        if self.random.random() {
            self.diary.lock().on_position_sent(serial);
            transactor.send_position(&Member::OUTSIDER, BOOKMARKS[by.producer], FIRST_POSITION + serial as u64).await?;
        }
        match self.random.random_range(0..24) {
            // Its end then races with its timeout, or comes well after it.
            0 => sleep(limit.mul_f64(self.random.random_range(0.8..1.3))).await,
            1..8 => self.rest(400).await,
            _ => {}
        }
        if self.random.random_ratio(1, 4) {
            return transactor.end(Decision::Abort).await;
        }
        self.diary.lock().on_commit_asked(serial);
        transactor.end(Decision::Commit).await.map(|()| self.diary.lock().on_commit_acknowledged(serial))
    }

    /// An idempotent producer. To the checker, each of its batches is a transaction that commits as it is sent.
    pub(super) async fn produce_plainly(mut self) {
        let by = Instance { producer: PLAIN, nth: 0 };
        let mut line = self.line().unreliable();
        let mut sequences = BTreeMap::new();
        while !self.diary.lock().is_closing {
            self.rest(600).await;
            let serial = self.diary.lock().begin(by);
            let (topic, partition, records) = self.compose(by, serial);
            let sequence = sequences.entry((topic, partition)).or_insert(Sequence { producer: 1, epoch: 0, first: 0 });
            let batch = Batch::of(&records, Some(*sequence));
            *sequence = sequence.after(batch.span());
            self.diary.lock().on_commit_asked(serial);
            match line.call(&produce_plainly(topic, partition, &batch)).await {
                Ok(()) => self.diary.lock().on_commit_acknowledged(serial),
                Err(code) => self.diary.lock().complain(format!("a plain batch for {topic} was refused with {code}")),
            }
        }
    }

    /// Enters a batch for any partition in the diary, under the producer's key there.
    fn compose(&mut self, by: Instance, serial: Serial) -> (&'static str, u32, Vec<Record>) {
        let topic = one_of(&mut self.random, &TOPICS);
        let partition = self.random.random_range(0..PARTITIONS);
        let mut keys = (0..).map(|nth: u32| format!("{}-{nth}", by.producer));
        let key = keys.find(|key| range_for_key(key.as_bytes(), PARTITIONS) == partition).expect("keys never run out");
        let count = self.random.random_range(1..=3);
        let mut diary = self.diary.lock();
        (topic, partition, (0..count).map(|_| diary.compose(serial, topic, key.clone().into())).collect())
    }

    fn tolerate<T>(&self, instance: Instance, outcome: Result<T, Code>) -> Option<T> {
        if let Some(code) = outcome.as_ref().err().filter(|code| !EXPECTED.contains(code)) {
            self.diary.lock().complain(format!("{instance:?} was refused with {code}"));
        }
        outcome.ok()
    }
}
