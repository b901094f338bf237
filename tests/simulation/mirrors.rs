//! A cluster of three nodes mirrors a cluster of one (M1 to M3).

use std::ops::Range;

use rangelog_client::{
    Client, ErrorKind, GroupKind, GroupPosition, MirrorOptions, MirrorState, MirrorStatus, Place, Record, Result,
    StoredRecord, TopicOptions,
};
use rangelog_protocol::NodeLabel;
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    kafka,
    simulation::{Host, Setup, Simulation},
};

use crate::support::{SECOND, Verdict, catches, kind, ms, rolling, send_all};

const HERE: &[Host] = &[1, 2, 3];
const SOURCE: Host = 4;
const TOPIC: &str = "orders";
const MIRROR: &str = "old";

struct Sites(Simulation);

impl Sites {
    fn new(setup: Setup, options: TopicOptions) -> Self {
        let apart = setup.tick(ms(5)).configure(|node, settings| {
            if node == SOURCE {
                settings.peers = [(NodeLabel(SOURCE), settings.peer_listen.clone())].into();
            }
        });
        let mut sim = apart.start();
        assert_eq!(sim.add_node(), SOURCE);
        let mut sites = Self(sim);
        sites.ask(&[SOURCE], |client| async move { client.create_topic(TOPIC, options).await }).unwrap();
        sites
    }

    fn ask<F: Future<Output: Send + 'static> + Send + 'static>(
        &mut self,
        nodes: &[Host],
        work: impl FnOnce(Client) -> F,
    ) -> F::Output {
        let client = self.0.client_of(nodes, SECOND * 30);
        self.0.run(work(client))
    }

    fn write(&mut self, nodes: &[Host], numbers: Range<u32>) -> Result<()> {
        self.ask(nodes, |client| send_all(client.producer(TOPIC), numbers.map(record).collect()))
    }

    fn start(&mut self) {
        let options = MirrorOptions::new([kafka::address(SOURCE)]);
        self.ask(HERE, |client| async move { client.start_mirror(MIRROR, options).await }).unwrap();
    }

    fn stop(&mut self) {
        self.ask(HERE, |client| async move { client.stop_mirror(MIRROR).await }).unwrap();
        self.0.run_for(SECOND);
    }

    fn promote(&mut self, accept_loss: bool) -> Result<MirrorStatus> {
        self.ask(HERE, |client| async move { client.promote_mirror(MIRROR, accept_loss).await })
    }

    /// Lets time pass until the mirror has caught up or has failed.
    fn settle(&mut self) -> MirrorStatus {
        let mut last = None;
        for _ in 0..60 {
            self.0.run_for(SECOND / 2);
            match self.ask(HERE, |client| async move { client.mirror_status(MIRROR).await }) {
                Ok(status) if status.lag == Some(0) || status.state == MirrorState::Failed => return status,
                other => last = Some(other),
            }
        }
        panic!("the mirror has not settled: {last:?}");
    }

    fn records(&mut self, nodes: &[Host]) -> Vec<StoredRecord> {
        self.ask(nodes, |client| async move {
            let mut reader = client.reader(TOPIC).open().await.unwrap();
            let mut records = Vec::new();
            while let Some(record) = reader.next().await.unwrap() {
                records.push(record);
            }
            records.sort_by_key(StoredRecord::position);
            records
        })
    }

    fn compare(&mut self) -> Verdict {
        let (copy, original) = (self.records(HERE), self.records(&[SOURCE]));
        assert!(!original.is_empty());
        (copy == original).then_some(()).ok_or(format!(
            "the copy differs: it has {} of {} records",
            copy.len(),
            original.len()
        ))
    }

    fn commit(&mut self, group: &'static str, kind: GroupKind, offset: i64) {
        let position = [GroupPosition::new(Place::Range(0), offset)];
        self.ask(&[SOURCE], |client| async move { client.set_group_positions(group, kind, TOPIC, position).await })
            .unwrap();
    }

    fn committed(&mut self, group: &'static str) -> Option<i64> {
        let positions = self.ask(HERE, |client| async move { client.group_positions(group, TOPIC).await });
        Some(positions.ok()?.first()?.offset)
    }

    /// Sites whose mirror has copied ten records.
    fn caught_up(sabotage: Option<Sabotage>, options: TopicOptions) -> Self {
        let mut sites = Self::new(Setup::nodes(3).sabotage(sabotage), options);
        sites.write(&[SOURCE], 0..10).unwrap();
        sites.start();
        sites.settle();
        sites
    }

    /// Fails unless the topic has stopped for this reason, and cannot be promoted by mistake.
    fn has_failed(&mut self, reason: &str) -> Verdict {
        self.0.run_for(SECOND * 8);
        let status = self.settle();
        if status.state != MirrorState::Failed {
            return Err("the mirror went on".to_owned());
        }
        assert!(status.topics[0].error.as_ref().is_some_and(|error| error.contains(reason)), "{status:?}");
        assert_eq!(kind(self.promote(false)), Some(ErrorKind::Conflict));
        Ok(())
    }
}

fn record(number: u32) -> Record {
    Record::new(format!("{number:0>500}")).key((number % 50).to_string()).header("h", "1").timestamp(number.into())
}

#[test]
fn a_mirror_repeats_and_skips_nothing_through_faults_on_both_sides() {
    for seed in 0..3 {
        let mut sites = Sites::new(Setup::nodes(3).seed(seed), rolling().ranges(3));
        sites.write(&[SOURCE], 0..300).unwrap();
        sites.start();
        for (round, node) in (1..).zip([1, SOURCE, 2, 3, SOURCE, 1]) {
            sites.write(&[SOURCE], round * 300..round * 300 + 300).unwrap();
            sites.0.run_for(ms(5 * (seed + u64::from(round % 3))));
            if (seed + u64::from(round)) % 2 == 0 {
                sites.0.power_cut(node);
                sites.0.run_for(SECOND * 3);
                sites.0.start(node);
            } else {
                sites.0.freeze(node);
                sites.0.run_for(SECOND * 4);
                sites.0.thaw(node);
            }
            sites.0.run_for(SECOND * 2);
        }
        let more = TopicOptions::new().ranges(5).set("retention.ms", "30d");
        let altered = sites.ask(&[SOURCE], |client| async move { client.alter_topic(TOPIC, more).await }).unwrap();
        sites.write(&[SOURCE], 5000..5300).unwrap();
        assert_eq!(kind(sites.write(HERE, 0..1)), Some(ErrorKind::InvalidArgument), "only the mirror writes");

        assert_eq!(sites.promote(false).map(|status| status.state), Ok(MirrorState::Promoted), "seed {seed}");
        assert_eq!(sites.compare(), Ok(()), "seed {seed}");
        let copy = sites.ask(HERE, |client| async move { client.list_topics().await }).unwrap().remove(0);
        assert_eq!((copy.ranges, copy.settings, copy.mirror), (5, altered.settings, None));
        assert_eq!(sites.write(HERE, 0..1), Ok(()));
    }
}

#[test]
fn only_committed_records_are_copied_and_they_keep_their_offsets() {
    catches(&[(Sabotage::MirrorAborted, "differs")], |sabotage| {
        let mut sites = Sites::new(Setup::nodes(3).sabotage(sabotage), TopicOptions::new());
        sites.start();
        let written = sites.ask(&[SOURCE], |client| async move {
            let mut producer = client.transactional_producer("shop").open().await?;
            for number in 0..6 {
                let mut transaction = producer.begin().await?;
                transaction.send(TOPIC, record(number)).await?;
                transaction.flush().await?;
                if number % 2 == 0 { transaction.commit().await? } else { transaction.abort().await? }
            }
            Result::<()>::Ok(())
        });
        written.unwrap();
        sites.settle();
        sites.compare()
    });
}

#[test]
fn a_mirror_stops_if_its_source_has_deleted_what_comes_next() {
    catches(&[(Sabotage::MirrorSkipsExpired, "went on")], |sabotage| {
        let mut sites = Sites::caught_up(sabotage, TopicOptions::new());
        sites.stop();
        sites.write(&[SOURCE], 10..20).unwrap();
        sites.ask(&[SOURCE], |client| async move { client.advance_start(TOPIC, 0, 15).await }).unwrap();
        sites.start();
        sites.has_failed("deleted offsets 10 to 14")
    });
}

#[test]
fn a_mirror_stops_if_its_source_was_truncated_and_has_grown_again() {
    catches(&[(Sabotage::MirrorTrustsSource, "went on")], |sabotage| {
        let mut sites = Sites::new(Setup::nodes(3).sabotage(sabotage), TopicOptions::new());
        sites.write(&[SOURCE], 0..10).unwrap();
        sites.0.crash(SOURCE);
        let earlier = sites.0.disk(SOURCE).snapshot();
        sites.0.start(SOURCE);
        sites.write(&[SOURCE], 10..20).unwrap();
        sites.start();
        sites.settle();
        sites.stop();

        sites.0.crash(SOURCE);
        sites.0.disk(SOURCE).restore(&earlier);
        sites.0.start(SOURCE);
        sites.write(&[SOURCE], 100..120).unwrap();
        sites.start();
        sites.has_failed("truncated")
    });
}

#[test]
fn a_topic_that_was_created_again_is_copied_afresh_only_once_it_is_deleted_here() {
    let mut sites = Sites::caught_up(None, TopicOptions::new());
    let replaced = sites.ask(&[SOURCE], |client| async move {
        client.delete_topic(TOPIC).await?;
        client.create_topic(TOPIC, TopicOptions::new()).await
    });
    replaced.and_then(|_| sites.write(&[SOURCE], 100..120)).unwrap();
    assert_eq!(sites.has_failed("created again"), Ok(()));
    assert_eq!(sites.records(HERE).len(), 10);

    sites.ask(HERE, |client| async move { client.delete_topic(TOPIC).await }).unwrap();
    sites.0.run_for(SECOND * 12);
    sites.settle();
    assert_eq!(sites.compare(), Ok(()));
}

#[test]
fn a_promotion_waits_for_the_end_and_takes_the_last_positions() {
    catches(&[(Sabotage::PromoteBehind, "behind"), (Sabotage::PromoteWithOldPositions, "position")], |sabotage| {
        let mut sites = Sites::caught_up(sabotage, TopicOptions::new());
        sites.stop();
        sites.write(&[SOURCE], 10..20).unwrap();
        match sites.promote(false) {
            Ok(_) => return Err("it was promoted while it was behind".to_owned()),
            Err(refusal) => assert!(refusal.message().contains("its lag is 10"), "{refusal}"),
        }

        sites.start();
        sites.settle();
        sites.stop();
        sites.commit("billing", GroupKind::Kafka, 17);
        sites.promote(false).unwrap();
        (sites.committed("billing") == Some(17)).then_some(()).ok_or("the position is not the last one")?;
        sites.compare()
    });
}

#[test]
fn when_the_source_is_lost_no_group_is_left_past_what_was_copied() {
    let mut sites = Sites::new(Setup::nodes(3), TopicOptions::new());
    sites.write(&[SOURCE], 0..10).unwrap();
    sites.commit("billing", GroupKind::Kafka, 1000);
    sites.start();
    sites.settle();
    sites.0.run_for(SECOND * 12);
    sites.0.power_cut(SOURCE);

    assert_eq!(kind(sites.promote(false)), Some(ErrorKind::Conflict));
    assert_eq!(sites.promote(true).map(|status| status.lag), Ok(None));
    sites.write(HERE, 10..12).unwrap();
    assert_eq!((sites.committed("billing"), sites.records(HERE).len()), (Some(10), 12));
}

#[test]
fn a_group_that_is_reset_or_deleted_at_the_source_is_so_here() {
    let mut sites = Sites::caught_up(None, TopicOptions::new());
    let groups = [("billing", GroupKind::Kafka), ("sharers", GroupKind::Share), ("gone", GroupKind::Kafka)];
    for offset in [9, 2] {
        groups.into_iter().for_each(|(group, kind)| sites.commit(group, kind, offset));
        sites.0.run_for(SECOND * 5);
        assert_eq!(groups.map(|(group, _)| sites.committed(group)), [Some(offset); 3]);
    }
    sites.ask(HERE, |client| async move { client.delete_group("billing").await }).unwrap();
    sites.0.run_for(SECOND * 40);
    assert_eq!(sites.committed("billing"), Some(2));

    sites.ask(&[SOURCE], |client| async move { client.delete_group("gone").await }).unwrap();
    sites.promote(false).unwrap();
    assert_eq!(groups.map(|(group, _)| sites.committed(group)), [Some(2), Some(2), None]);
}

#[test]
fn a_group_that_runs_here_gets_its_positions_in_other_topics_and_holds_up_a_promotion_of_its_own() {
    let mut sites = Sites::caught_up(None, TopicOptions::new());
    let join = |sites: &mut Sites, topic: &'static str| {
        let member = sites.ask(HERE, |client| async move { client.subscription(topic).group("billing").open().await });
        sites.0.run_for(SECOND);
        member.unwrap()
    };
    sites.ask(HERE, |client| async move { client.create_topic("moved", TopicOptions::new()).await }).unwrap();
    let _elsewhere = join(&mut sites, "moved");
    sites.commit("billing", GroupKind::Kafka, 4);
    sites.0.run_for(SECOND * 5);
    assert_eq!(sites.committed("billing"), Some(4));

    let early = join(&mut sites, TOPIC);
    sites.commit("billing", GroupKind::Kafka, 8);
    assert!(sites.promote(false).unwrap_err().message().contains("has members here"));
    sites.0.run(early.close()).unwrap();
    sites.promote(false).unwrap();
    assert_eq!(sites.committed("billing"), Some(8));
}

#[test]
fn a_promotion_is_refused_while_a_consumer_that_is_no_member_commits_at_the_source() {
    let mut sites = Sites::caught_up(None, TopicOptions::new());
    sites.write(&[SOURCE], 10..100).unwrap();
    let client = sites.0.client_of(&[SOURCE], SECOND * 30);
    sites.0.spawn(async move {
        for offset in 0..100 {
            let position = [GroupPosition::new(Place::Range(0), offset)];
            client.set_group_positions("flink", GroupKind::Kafka, TOPIC, position).await.unwrap();
            tokio::time::sleep(ms(500)).await;
        }
    });
    assert!(sites.promote(false).unwrap_err().message().contains("\"flink\" is still reading"));
}

#[test]
fn a_compacted_topic_stops_only_if_it_was_behind_for_longer_than_its_tombstones_are_kept() {
    for (kept, verdict) in [("1d", Err("the mirror went on".to_owned())), ("1s", Ok(()))] {
        let mut sites = Sites::caught_up(
            None,
            TopicOptions::new().set("cleanup.policy", "compact").set("delete.retention.ms", kept),
        );
        sites.stop();
        sites.write(&[SOURCE], 10..200).unwrap();
        sites.ask(&[SOURCE], |client| async move { client.compact_topic(TOPIC).await }).unwrap();
        sites.0.run_for(SECOND * 61);
        sites.start();
        assert_eq!(sites.has_failed("missed a tombstone"), verdict, "{kept}");
    }
}
