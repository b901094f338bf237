//! Sealed segments move to even out the disks, and to spread over racks.

use rangelog_tests::simulation::{Setup, Simulation};

use crate::support::{SECOND, ms, rolling};

fn stored_kib(sim: &Simulation) -> Vec<u64> {
    let metadata = sim.metadata();
    let mut members = Vec::from_iter(metadata.members());
    members.sort_by_key(|member| member.label);
    members.iter().map(|member| metadata.load(member.id).stored_bytes >> 10).collect()
}

fn is_moving(sim: &Simulation) -> bool {
    let metadata = sim.metadata();
    metadata.members().map(|it| metadata.load(it.id)).any(|load| load.incoming_bytes + load.outgoing_bytes > 0)
}

#[test]
fn a_new_node_takes_over_old_segments_at_a_limited_rate_and_none_is_ever_short_of_copies() {
    let setup = Setup::nodes(3).tick(ms(10));
    let setup = setup.configure(|_, settings| settings.broker.replica_manager.repair_bytes_per_second = 512 << 10);
    let (mut sim, topic) = setup.start_with_topic("orders", rolling().set("segment.bytes", "256KiB"));
    sim.fill(&topic, 0, 6 << 10).unwrap();
    sim.add_node();
    sim.run_until("the move had begun", is_moving);
    let began = sim.now();
    let status = sim.ask(|client| async move { client.cluster_status().await }).unwrap();
    assert!(status.nodes[3].incoming_bytes > 2 << 20 && status.nodes[0].outgoing_bytes > 0, "{status:?}");

    sim.run_until("it had ended", |sim| {
        assert!(sim.range(&topic, 0).sealed.iter().all(|sealed| sealed.holders.len() >= 3));
        !is_moving(sim)
    });
    let stored = stored_kib(&sim);
    assert!(stored.iter().all(|kib| kib.abs_diff(stored[3]) <= 1024), "{stored:?}");
    assert!(sim.now() - began >= SECOND * (stored[3] / 512 - 2) as u32);
    sim.run_for(SECOND * 10);
    assert_eq!(stored_kib(&sim), stored, "the moves have come to rest");
    assert_eq!(sim.run_until_tidy(), Ok(()));
    assert_eq!(sim.audit(&topic), Ok(()));
}

#[test]
fn a_new_rack_gets_a_copy_of_every_old_segment_from_the_rack_that_had_two() {
    let setup = Setup::nodes(3).tick(ms(10));
    let setup =
        setup.configure(|node, settings| settings.rack = Some(["a", "a", "b", "c"][node as usize - 1].to_owned()));
    let (mut sim, topic) = setup.start_with_topic("orders", rolling());
    sim.fill(&topic, 0, 300).unwrap();
    sim.add_node();
    sim.run_until("each segment was in three racks", |sim| {
        let range = sim.range(&topic, 0);
        let is_spread = |holders: Vec<u32>| holders.len() == 3 && holders.contains(&3) && holders.contains(&4);
        range.sealed.iter().all(|sealed| is_spread(sim.labels(&sealed.holders)))
    });
}
