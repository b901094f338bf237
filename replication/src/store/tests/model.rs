//! Random histories against a model, in which restarts, power cuts, failed writes and flipped bits are ordinary steps.
//!
//! `STORE_SEEDS=N` runs more of them.

use futures::future::join_all;

use super::*;

const SEGMENTS: usize = 3;
const STEPS: usize = 60;

/// What the store has promised about one segment. Counts are of frames.
#[derive(Debug)]
struct Promised {
    segment: SegmentRef,
    acknowledged: u64,
    sent: u64,
    fenced: bool,
    health: Health,
    sealed: Option<u64>,
}

struct History {
    node: Node,
    dice: Runtime,
    copies: Vec<Promised>,
    next_segment: u64,
    /// Whether a failed write may have left a sector of the journal half written, which no real disk does.
    torn: bool,
    /// Whether stored bytes have been harmed.
    harmed: bool,
    /// Whether this history harms stored bytes at all.
    harmful: bool,
}

fn number(offset: Offset) -> u64 {
    (offset.0 - 100) / 2
}

impl History {
    async fn new(seed: u64) -> Self {
        let dice = Machine::new(NodeLabel(2), seed).boot();
        let config = StoreConfig {
            journal_bytes: [8 << 10, 32 << 10][dice.random() as usize % 2],
            memory_bytes: [1 << 10, 16 << 10][dice.random() as usize % 2],
            bypass_bytes: [1, 600, usize::MAX][dice.random() as usize % 3],
            open_files: 2,
            ..StoreConfig::small()
        };
        let machine = Machine::new(NodeLabel(1), seed);
        machine.disk.set_latency(Duration::ZERO..=Duration::from_millis(4));
        let node = Node::on(machine, config).await.unwrap();
        let harmful = seed.is_multiple_of(2);
        let mut history = Self { node, dice, copies: Vec::new(), next_segment: 1, torn: false, harmed: false, harmful };
        history.copies = (0..SEGMENTS).map(|_| history.open_segment()).collect();
        history
    }

    fn open_segment(&mut self) -> Promised {
        self.next_segment += 1;
        let segment = segment(self.next_segment - 1);
        Promised { segment, acknowledged: 0, sent: 0, fenced: false, health: Health::Sound, sealed: None }
    }

    fn below(&self, limit: u64) -> u64 {
        self.dice.random() % limit
    }

    fn stopped(&self) -> bool {
        self.node.store.0.progress.borrow().stopped.is_some()
    }

    async fn step(&mut self) {
        let disk = self.node.machine.disk.clone();
        let which = self.below(SEGMENTS as u64) as usize;
        match self.below(24) {
            0..=9 => self.append().await,
            10 => self.fence(which).await,
            11 | 12 => self.finish(which).await,
            13 | 14 => self.check_reads(which).await,
            15 => tokio::time::sleep(Duration::from_millis([3, 80, 1500, 6000][self.below(4) as usize])).await,
            16 => Scrubber::new(&self.node.store).step(1 << 20).await,
            17 => self.restart().await,
            18 => {
                disk.power_cut();
                self.restart().await;
            }
            19 | 20 => disk.power_cut_after(self.below(12)),
            21 => {
                let path = [journal::PATH, catalog::PATH, files::DIRECTORY][self.below(3) as usize];
                if self.below(2) == 0 {
                    disk.fail_next_sync(path)
                } else {
                    disk.fail_next_write(path);
                    self.torn |= path == journal::PATH;
                }
            }
            _ if self.harmful => self.harm().await,
            _ => {}
        }
        if self.stopped() || disk.lost_power() {
            self.restart().await;
        }
    }

    async fn append(&mut self) {
        let mut sent = Vec::new();
        for _ in 0..=self.below(4) {
            let which = self.below(SEGMENTS as u64) as usize;
            let count = self.below(6);
            let copy = &mut self.copies[which];
            let end = self.node.store.0.state.lock().live(copy.segment).map_or(0, |copy| number(copy.queued.offset));
            copy.sent = copy.sent.max(end + count);
            let outcome = self.node.store.append(vec![append(copy.segment, end, end + count)]);
            sent.push(async move { (which, end + count, outcome.await.remove(0)) });
        }
        for (which, end, outcome) in join_all(sent).await {
            let copy = &mut self.copies[which];
            if let Ok(acknowledged) = outcome {
                assert!(!copy.fenced && acknowledged == offset(end) && end >= copy.acknowledged, "{copy:?} took {end}");
                copy.acknowledged = end;
            }
        }
    }

    async fn fence(&mut self, which: usize) {
        let copy = &mut self.copies[which];
        let Ok(reports) = self.node.store.fence(vec![copy.segment]).await else { return };
        let health = reports[0].health;
        let end = number(reports[0].intact().offset);
        assert!(end <= copy.sent, "{copy:?} reports {end}");
        if copy.sealed.is_none() {
            assert!(health >= copy.health, "{copy:?} has become {health:?}");
            assert!(end >= copy.acknowledged || (self.harmed && health != Health::Sound), "{copy:?} reports {end}");
            assert!(self.harmed || health <= if self.torn { Health::Doubtful } else { Health::Sound }, "{health:?}");
        }
        copy.fenced = true;
        copy.health = health;
    }

    /// Seals the segment, completes the copy as a repair would, and in time deletes it.
    async fn finish(&mut self, which: usize) {
        self.fence(which).await;
        let store = self.node.store.clone();
        let extra = self.below(5);
        let copy = &mut self.copies[which];
        if !copy.fenced {
            return;
        }
        if copy.sealed.is_some() && extra < 2 {
            store.delete(copy.segment);
            self.copies[which] = self.open_segment();
            return;
        }
        let end = *copy.sealed.get_or_insert((copy.acknowledged + extra).saturating_sub(2));
        copy.acknowledged = copy.acknowledged.min(end);
        copy.sent = copy.sent.max(end);
        store.seal(copy.segment, offset(end));
        let complete = async {
            loop {
                match store.need(copy.segment, offset(end)).await? {
                    Need::Nothing => return Result::<()>::Ok(()),
                    Need::AnotherStep(_) => {}
                    Need::Frames(at) => {
                        let from = number(at.offset);
                        store.supply(copy.segment, at, &frames(copy.segment, from, end.min(from + 3))).await?;
                    }
                }
            }
        };
        if complete.await.is_ok() {
            copy.acknowledged = end;
            assert!(store.status(copy.segment).unwrap().is_final);
        } else {
            assert!(self.stopped() || self.node.machine.disk.lost_power());
        }
    }

    async fn check_reads(&mut self, which: usize) {
        let copy = &self.copies[which];
        let from = self.below(copy.acknowledged + 1);
        match self.node.read(copy.segment, from, copy.acknowledged).await {
            Ok(bytes) => assert!(bytes == frames(copy.segment, from, copy.acknowledged), "{copy:?} reads wrongly"),
            Err(_) if self.node.machine.disk.lost_power() => {}
            Err(error) => assert!(self.harmed && self.node.store.is_fenced(copy.segment), "{copy:?}: {error}"),
        }
    }

    async fn harm(&mut self) {
        let disk = self.node.machine.disk.clone();
        let capacity = self.node.store.0.config.capacity();
        let files = disk.files();
        match self.below(8) {
            // Most of the journal is dead, so aim at what is not.
            0..=3 if files.iter().any(|(path, _)| path == journal::PATH) => {
                let head = self.node.head();
                let tail =
                    head.saturating_sub(self.node.intake() - self.node.store.0.checkpointed_intake()) / 512 * 512;
                let sector = tail + self.below((head - tail) / 512 + 1) * 512;
                self.node.flip_journal((sector + self.below([64, 512][self.below(2) as usize])) % capacity);
            }
            4 if !files.is_empty() => disk.lose_file(&files[self.below(files.len() as u64) as usize].0),
            _ => drop(disk.flip_random_bit("")),
        }
        self.harmed = true;
        if self.below(2) == 0 {
            self.restart().await;
        }
    }

    /// Starts again, perhaps losing the power once more in the middle of recovery.
    async fn restart(&mut self) {
        let machine = self.node.machine.clone();
        let config = self.node.store.0.config.clone();
        machine.disk.crash();
        machine.disk.disarm();
        self.node.runtime.stop().await;
        if self.below(3) == 0 {
            let runtime = machine.boot();
            machine.disk.power_cut_after(self.below(30));
            _ = Store::open(&runtime, config.clone()).await;
            runtime.stop().await;
            machine.disk.disarm();
        }
        self.node = Node::on(machine, config).await.expect("a node can always start");
        if self.below(4) > 0 {
            self.node.store.bound_suspicion(SegmentId(self.next_segment));
        }
        for which in 0..SEGMENTS {
            let copy = &self.copies[which];
            assert!(!copy.fenced || self.node.store.is_fenced(copy.segment), "{copy:?} has lost its fence");
            self.check_reads(which).await;
        }
    }
}

#[test]
fn no_history_makes_a_sound_copy_lose_what_it_acknowledged_or_a_read_go_wrong() {
    /// Names the seed if its history panics.
    struct Seed(u64);
    impl Drop for Seed {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("the seed was {}", self.0);
            }
        }
    }

    for seed in (0..std::env::var("STORE_SEEDS").map_or(200, |seeds| seeds.parse().unwrap())).map(Seed) {
        let executor = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        executor.block_on(async {
            let mut history = History::new(seed.0).await;
            for _ in 0..STEPS {
                tokio::time::timeout(Duration::from_secs(60), history.step()).await.expect("the store is stuck");
            }
            history.node.machine.disk.power_cut();
            history.restart().await;
            for which in 0..SEGMENTS {
                history.fence(which).await;
            }
        });
    }
}
