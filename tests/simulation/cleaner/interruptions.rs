//! Whatever happens in the middle of a replacement, it takes effect wholly or not at all (X2, X3).

use rangelog_client::{Client, Start, StoredRecord, TopicOptions};
use rangelog_peer::SegmentRef;
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    actors::read_all,
    simulation::{Host, Simulation},
    workload::Subject,
};

use super::{TOPIC, alter, catches, compacted, compare, put, read, setup, store_sealed, table_of, tombstone};
use crate::support::{SECOND, ms, store};

/// The first output is large enough to be written in two parts, and to take in no other segment.
const LARGE_VALUES: u64 = 18;
const VALUE_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Staged,
    PartlyWritten,
    Written,
    Offered,
    PartlyCopied,
    Swapped,
    InputPartlyDeleted,
    BetweenReplacements,
    SecondOffered,
    Unrecorded,
}

const STEPS: [Step; 10] = [
    Step::Staged,
    Step::PartlyWritten,
    Step::Written,
    Step::Offered,
    Step::PartlyCopied,
    Step::Swapped,
    Step::InputPartlyDeleted,
    Step::BetweenReplacements,
    Step::SecondOffered,
    Step::Unrecorded,
];

/// A pass that replaces two segments, one after the other. The second has the tombstone of a key in the first, and
/// loses that as soon as it may.
struct Pass {
    topic: Subject,
    inputs: [SegmentRef; 2],
    writer: Host,
    /// A replica that is neither the writer nor the leader.
    copier: Host,
    records: Vec<StoredRecord>,
}

impl Pass {
    /// Creates and fills the topic, and has it cleaned as far as `step`.
    #[track_caller]
    fn at(sim: &mut Simulation, step: Step) -> Self {
        let options = TopicOptions::new().set("segment.bytes", "1MiB").set("max.message.bytes", "100KiB");
        let topic = sim.create_topic(TOPIC, options.set("delete.retention.ms", "0"));
        let large = |key: String| put(key, "x".repeat(VALUE_BYTES as usize));
        store(sim, TOPIC, [put("deleted", "1"), put("changed", "1")]);
        store(sim, TOPIC, (1..LARGE_VALUES).map(|key| large(key.to_string())));
        store_sealed(sim, &topic, [large("last".to_owned())]);
        store_sealed(sim, &topic, [tombstone("deleted"), put("changed", "2"), large("changed".to_owned())]);
        let records = read(sim).unwrap();
        let range = sim.range(&topic, 0);
        let writer = sim.label(sim.metadata().writer_for(&range.sealed[0]).unwrap());
        let spared = [writer, sim.leader().unwrap()];
        let copier = sim.labels(&range.sealed[0].replicas).into_iter().find(|node| !spared.contains(node)).unwrap();
        let pass = Self { topic, inputs: [0, 1].map(|nth| range.sealed[nth].segment), writer, copier, records };

        // Disk work must outlast a tick for each step to be seen. The copier is the last to finish any.
        sim.set_tick(ms(2));
        sim.nodes()
            .for_each(|node| sim.disk(node).set_latency(if node == copier { ms(6)..=ms(6) } else { ms(2)..=ms(2) }));
        let client = sim.client();
        sim.spawn(async move { client.alter_topic(TOPIC, compacted()).await });
        assert!(sim.run_until_or(SECOND * 5, |sim| pass.is_at(sim, step)), "it never was {step:?}");
        sim.set_tick(ms(10));
        pass
    }

    fn is_at(&self, sim: &Simulation, step: Step) -> bool {
        let range = sim.range(&self.topic, 0);
        let replaced = self.inputs.iter().filter(|input| range.sealed_segment(input.id).is_none()).count();
        let Some(staged) = &range.replacement else {
            let keeps_input = |node| sim.file_size(node, self.inputs[0]).is_some();
            return match step {
                Step::Swapped => replaced == 1,
                Step::InputPartlyDeleted => !sim.nodes().all(keeps_input) && sim.nodes().any(keeps_input),
                Step::BetweenReplacements => replaced == 1 && !keeps_input(self.writer),
                Step::Unrecorded => replaced == 2 && range.dirty_segments().next().is_some(),
                _ => false,
            };
        };
        let size_on = |node| sim.file_size(node, staged.output.segment).unwrap_or(0);
        match (step, replaced, staged.is_written()) {
            (Step::Staged, 0, false) => size_on(self.writer) == 0,
            (Step::PartlyWritten, 0, false) => (1..LARGE_VALUES * VALUE_BYTES).contains(&size_on(self.writer)),
            (Step::Written, 0, false) => size_on(self.writer) >= LARGE_VALUES * VALUE_BYTES,
            (Step::Offered, 0, true) => size_on(self.copier) == 0,
            (Step::PartlyCopied, 0, true) => size_on(self.copier) > 0,
            (Step::SecondOffered, 1, true) => true,
            _ => false,
        }
    }

    /// Lets time pass until all is cleaned, and checks that just the live keys from offset `start` on are left.
    #[track_caller]
    fn finish(&self, sim: &mut Simulation, start: u64, context: &str) {
        sim.run_until("all was cleaned", |sim| {
            let range = sim.range(&self.topic, 0);
            range.dirty_segments().next().is_none() && range.cleaning().tombstones.is_empty()
        });
        assert_eq!(sim.run_until_tidy(), Ok(()), "{context}");
        let expected = table_of(&self.records[start as usize..]);
        assert_eq!(compare(&read(sim).unwrap(), &expected), Ok(()), "{context}");
    }

    /// Makes a request while the first output waits for its last copy.
    #[track_caller]
    fn interrupt<T: Send + 'static, F>(&self, sim: &mut Simulation, request: impl FnOnce(Client) -> F)
    where
        F: Future<Output = rangelog_client::Result<T>> + Send + 'static,
    {
        sim.disk(self.copier).stall(SECOND * 2);
        let client = sim.client_of(&[self.writer], SECOND * 60);
        sim.run(request(client)).unwrap();
    }
}

fn delete_topic(sim: &mut Simulation) {
    sim.ask(|client| async move { client.delete_topic(TOPIC).await }).unwrap();
}

/// Cuts the power of some nodes at each step in turn. Every other time, nothing lands that was not synced.
fn survives_power_cuts(victims: impl Fn(&Simulation, &Pass) -> Vec<Host>) {
    let mut sim = setup(3).start();
    for (nth, step) in STEPS.into_iter().enumerate() {
        let pass = Pass::at(&mut sim, step);
        for node in victims(&sim, &pass) {
            if nth % 2 == 0 {
                sim.disk(node).power_cut_losing_all();
            }
            sim.power_cut(node);
            sim.start(node);
        }
        let meanwhile = read(&mut sim).unwrap();
        assert!(meanwhile.iter().all(|record| pass.records.contains(record)), "{step:?}");
        assert_eq!(compare(&table_of(&meanwhile), &table_of(&pass.records)), Ok(()), "{step:?}");

        sim.run_until_healthy();
        pass.finish(&mut sim, 0, &format!("{step:?}"));
        delete_topic(&mut sim);
    }
}

#[test]
fn a_pass_survives_a_power_cut_of_its_writer_at_every_step() {
    survives_power_cuts(|_, pass| vec![pass.writer]);
}

#[test]
fn a_pass_survives_a_power_cut_of_another_replica_at_every_step() {
    survives_power_cuts(|_, pass| vec![pass.copier]);
}

#[test]
fn a_pass_survives_a_power_cut_of_the_leader_at_every_step() {
    survives_power_cuts(|sim, _| vec![sim.leader().unwrap()]);
}

#[test]
fn a_pass_survives_a_power_cut_of_all_nodes_at_every_step() {
    survives_power_cuts(|sim, _| sim.nodes().collect());
}

#[test]
fn the_writers_disk_may_be_lost_as_soon_as_its_output_is_swapped_in() {
    catches(&[(Sabotage::SwapWithOneCopy, "cannot be read")], |sabotage| {
        let mut sim = setup(3).sabotage(sabotage).start();
        let pass = Pass::at(&mut sim, Step::Swapped);
        sim.wipe(pass.writer);
        sim.run_for(SECOND * 3);
        compare(&table_of(&read(&mut sim)?), &table_of(&pass.records))
    });
}

#[test]
fn a_change_of_policy_back_to_delete_keeps_all_that_a_replacement_was_about_to_remove() {
    let mut sim = setup(3).start();
    for step in [Step::Staged, Step::Offered] {
        let pass = Pass::at(&mut sim, step);
        let policy = TopicOptions::new().set("cleanup.policy", "delete");
        pass.interrupt(&mut sim, |client| async move { client.alter_topic(TOPIC, policy).await });
        sim.run_for(SECOND * 3);
        assert_eq!(sim.run_until_tidy(), Ok(()), "{step:?}");
        assert_eq!(compare(&read(&mut sim).unwrap(), &pass.records), Ok(()), "{step:?}");

        alter(&mut sim, compacted());
        pass.finish(&mut sim, 0, &format!("{step:?}"));
        delete_topic(&mut sim);
    }
}

#[test]
fn a_trim_during_a_replacement_is_not_undone_by_it() {
    let mut sim = setup(3).start();
    // One start lies inside the input, and the other past it.
    for (step, start) in [(Step::Staged, 5), (Step::Offered, 5), (Step::Offered, LARGE_VALUES + 3)] {
        let pass = Pass::at(&mut sim, step);
        pass.interrupt(&mut sim, |client| async move { client.advance_start(TOPIC, 0, start).await });
        pass.finish(&mut sim, start, &format!("{step:?}, from {start}"));
        delete_topic(&mut sim);
    }
}

#[test]
fn records_that_expire_during_a_replacement_do_not_come_back_with_it() {
    let mut sim = setup(3).start();
    for step in [Step::Staged, Step::Offered] {
        let pass = Pass::at(&mut sim, step);
        let expiring = TopicOptions::new().set("cleanup.policy", "compact,delete").set("retention.ms", "1ms");
        pass.interrupt(&mut sim, |client| async move { client.alter_topic(TOPIC, expiring).await });
        let end = pass.records.len() as u64;
        sim.run_until("all had expired", |sim| sim.range(&pass.topic, 0).start.0 == end);
        pass.finish(&mut sim, end, &format!("{step:?}"));
        delete_topic(&mut sim);
    }
}

#[test]
fn a_topic_that_is_deleted_during_a_replacement_leaves_no_file() {
    let mut sim = setup(3).start();
    for step in [Step::Staged, Step::PartlyWritten, Step::PartlyCopied] {
        let pass = Pass::at(&mut sim, step);
        pass.interrupt(&mut sim, |client| async move { client.delete_topic(TOPIC).await });
        sim.run_for(SECOND * 3);
        assert_eq!(sim.run_until_tidy(), Ok(()), "{step:?}");
    }
}

#[test]
fn the_writer_or_another_replica_may_be_decommissioned_during_a_replacement() {
    for is_writer in [true, false] {
        let mut sim = setup(4).start();
        let pass = Pass::at(&mut sim, Step::Offered);
        let leaver = if is_writer { pass.writer } else { pass.copier };
        pass.interrupt(&mut sim, |client| async move { client.decommission(leaver).await });
        sim.wipe(leaver);
        pass.finish(&mut sim, 0, &format!("without node {leaver}"));
        for sealed in sim.range(&pass.topic, 0).sealed.iter() {
            assert_eq!(sim.labels(&sealed.holders), sim.others(&[leaver]));
        }
    }
}

#[test]
fn a_reader_goes_on_at_its_offset_through_a_node_that_has_not_heard_of_the_swap() {
    catches(&[(Sabotage::ReplacedIsGap, "is lost")], |sabotage| {
        let options = TopicOptions::new().ranges(3).replicas(1);
        let (mut sim, topic) = setup(3).sabotage(sabotage).start_with_topic(TOPIC, options);
        let records = (0..3).flat_map(|range| ["a", "b", "c", "a", "d", "c"].map(|key| put(key, "1").range(range)));
        store_sealed(&mut sim, &topic, records);
        let leader = sim.leader().unwrap();
        let holder_of = |range| sim.label(sim.range(&topic, range).sealed[0].holders[0]);
        let range = (0..3).find(|&range| holder_of(range) != leader).unwrap();
        let holder = holder_of(range);
        let behind = sim.others(&[leader, holder])[0];
        let input = sim.range(&topic, range).sealed[0].segment;
        // A new reader would make its node catch up first.
        let opened = sim.ask(|client| client.reader(TOPIC).range(range).start(Start::Offset(2)).open());
        let cursor = opened.unwrap().cursor();
        let from_the_middle = |client: &Client| client.reader(TOPIC).range(range).start(Start::Cursor(cursor.clone()));
        let expected = table_of(&sim.ask(|client| read_all(from_the_middle(&client))).unwrap());

        sim.set_tick(ms(2));
        sim.network().delay(leader, behind, ms(400));
        let operator = sim.client_of(&[leader], SECOND * 10);
        sim.spawn(async move { operator.alter_topic(TOPIC, compacted()).await });
        sim.run_until("the holder knew of the swap", |sim| {
            sim.metadata_of(holder).range(input.range).unwrap().sealed_segment(input.id).is_none()
        });
        assert!(sim.metadata_of(behind).range(input.range).unwrap().sealed_segment(input.id).is_some());

        let client = sim.client_of(&[behind], SECOND * 10);
        compare(&sim.run(read_all(from_the_middle(&client))).unwrap(), &expected)
    });
}
