//! Faults on real nodes in network namespaces, under the workload and the checker that judge the simulation.

use std::time::{Duration, UNIX_EPOCH};

use rangelog_client::Client;
use rangelog_tests::workload::{Load, Subject, Workload};
use tokio::runtime::Runtime;

use crate::harness::{
    PATIENCE,
    docker::{NODES, Script},
    eventually, http_get,
};

const RANGES: u32 = 6;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

#[test]
fn kills_freezes_cuts_and_a_rolling_restart_break_no_promise() {
    let Some(cluster) = Script::if_namespaces() else { return };
    let run = |verb: &str, node: u32| drop(cluster.run(&format!("{verb} {node}"), "").success());
    cluster.run("up", "").success();
    let cli = cluster.cli();
    cli.run(&format!("topic create chaos --ranges {RANGES} --set segment.bytes=64KiB")).success();

    let subject = Subject::new("chaos", RANGES, UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    let executor = Runtime::new().unwrap();
    let workload = executor.block_on(async {
        let views = [cli.clone()].into_iter().chain(NODES.map(|node| cluster.via(node)));
        let clients =
            views.map(|view| Client::builder(view.servers.split(',')).timeout(CLIENT_TIMEOUT).build().unwrap());
        Workload::start(&subject, clients.collect(), &Load { seed: rand::random(), ..Load::default() })
    });
    let every_range_advances = || {
        let ends = || Vec::from_iter((0..RANGES).map(|range| subject.history.acknowledged_end(range)));
        let before = ends();
        eventually("every range takes writes", || {
            let after = ends();
            let advanced = after.iter().zip(&before).all(|(after, before)| *after >= before + 5);
            if advanced { Ok(()) } else { Err(format!("{before:?}, then {after:?}")) }
        });
    };
    // Each fault hits the Raft leader, which is also a primary, and lasts until the others have taken over.
    let strike_leader = |harm: &str, cure: &dyn Fn(u32)| {
        cli.wait_until_whole(&NODES);
        let status = cli.wait_for_status("there is a leader", |status| status["leader"].is_u64());
        let leader = status["leader"].as_u64().unwrap() as u32;
        run(harm, leader);
        cluster.via(leader % 3 + 1).wait_for_status("the others have written it off", |status| {
            status["nodes"].as_array().unwrap().iter().any(|node| node["id"] == leader && node["alive"] == false)
        });
        every_range_advances();
        cure(leader);
        cluster.wait_until_ready(leader);
    };

    every_range_advances();
    strike_leader("kill", &|node| run("start", node));
    strike_leader("pause", &|node| run("resume", node));
    strike_leader("isolate", &|node| {
        cluster.via(node).run("consume chaos --from end --timeout 1s").assert_failure(1, &["gave up"]);
        eventually("it says that it is cut off", || match cluster.readiness(node) {
            Err(reason) if reason.contains("cut off from a majority") => Ok(()),
            other => Err(format!("{other:?}")),
        });
        eventually("its metrics do not say that all is well", || {
            let (_, metrics) = http_get(&cluster.ports.nodes[node as usize - 1].1.to_string(), "/metrics")?;
            let gauge = metrics.lines().find(|line| line.starts_with("rangelog_under_replicated_segments"));
            gauge.filter(|line| !line.ends_with(" 0")).map(drop).ok_or_else(|| format!("{gauge:?}"))
        });
        run("heal", node);
    });
    for node in NODES {
        cli.wait_until_whole(&NODES);
        let container = format!("{}-node{node}", cluster.name);
        cluster.docker(&format!("kill --signal TERM {container}"));
        assert_eq!(cluster.docker(&format!("wait {container}")), "0\n");
        every_range_advances();
        run("start", node);
        cluster.wait_until_ready(node);
    }

    executor.block_on(workload.finish(PATIENCE)).unwrap();
}
