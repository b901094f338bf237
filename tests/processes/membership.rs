//! Nodes join and leave a running cluster, and it is rebuilt from a lone survivor.

use std::fs;

use crate::harness::{Cluster, Load};

#[test]
fn a_node_joins_and_another_is_decommissioned_under_load() {
    let mut cluster = Cluster::start(3);
    let mut load = Load::start(cluster.cli(), "orders");

    cluster.start_nodes([4]);
    cluster.via(4).wait_for_status("the new node has its share of primaries", |status| {
        status["nodes"].as_array().unwrap().iter().any(|node| node["id"] == 4 && node["primaries"] != 0)
    });

    cluster.via(4).run("cluster decommission 1").success();
    cluster.via(4).wait_until_whole(&[2, 3, 4]);
    cluster.process(1).wait_for_line("may be stopped");
    cluster.terminate(1).success();

    // The cluster can spare another node only if the new one really has taken the old one's place.
    cluster.kill([2]);
    load.wait_for_progress();
    load.finish().assert_read_by(&cluster.via(4));
}

#[test]
fn a_lone_survivor_serves_again_only_once_the_loss_is_accepted_by_name() {
    let mut cluster = Cluster::start(3);
    let survivor = cluster.via(1);
    let archive = Load::start(cluster.cli(), "archive").finish();
    survivor.feed("produce orders", "before\n").success();
    survivor.wait_until_whole(&[1, 2, 3]);
    survivor.run("cluster recover --lost 2,3 --accept-loss").assert_failure(1, &["answers"]);

    for node in [2, 3] {
        cluster.kill([node]);
        fs::remove_dir_all(cluster.data_dir(node)).unwrap();
    }
    let report = survivor.run("cluster recover --lost 2,3");
    assert!(report.stdout.contains("orders") && format!("{report:?}").contains("--accept-loss"), "{report:#?}");
    survivor.feed("produce orders --timeout 1s", "refused\n").assert_failure(1, &["error"]);

    survivor.run("cluster recover --lost 2,3 --accept-loss").success();
    cluster.wait_until_ready(1);
    cluster.start_nodes([2, 3]);
    survivor.feed("produce orders", "after\n").success();
    survivor.wait_until_whole(&[1, 2, 3]);

    let orders = cluster.via(3).run("consume orders").success();
    assert!(orders.starts_with("before\n") && orders.ends_with("after\n"), "{orders}");
    archive.assert_read_by(&cluster.via(2));
}

#[test]
fn founders_that_began_anew_and_the_member_that_has_their_data_both_say_so() {
    let mut cluster = Cluster::start(1);
    cluster.start_nodes([2]);
    cluster.via(2).feed("produce orders", "kept\n").success();
    cluster.via(2).wait_until_whole(&[1, 2]);
    cluster.kill([1, 2]);
    fs::remove_dir_all(cluster.data_dir(1)).unwrap();

    cluster.start_nodes([1]);
    cluster.spawn(2);
    assert!(cluster.process(1).wait_for_line("still has its data").contains("node 2"));
    cluster.process(2).wait_for_line("rangelog cluster recover --lost 1");

    cluster.via(2).run("cluster recover --lost 1 --accept-loss").success();
    cluster.wait_until_ready(2);
    assert_eq!(cluster.via(2).run("consume orders").success(), "kept\n");
}
