//! A cluster under turmoil's scheduler and network, which shows that nodes depend on nothing peculiar to ours.

use std::time::Duration;

use rangelog::{Node, Settings};
use rangelog_client::{Client, TopicOptions};
use rangelog_protocol::NodeLabel;
use rangelog_replication::StoreConfig;
use rangelog_runtime::simulation::{EPOCH_MS, Machine};
use rangelog_tests::workload::{Load, Subject, Workload};

use crate::support::SECOND;

fn settings(node: u32) -> Settings {
    let mut settings = Settings {
        node_id: NodeLabel(node),
        listen: "0.0.0.0:7400".to_owned(),
        peer_listen: "0.0.0.0:7401".to_owned(),
        advertise: Some(format!("node{node}:7400")),
        peer_advertise: Some(format!("node{node}:7401")),
        http_listen: None,
        kafka_listen: [].into(),
        peers: (1..=3).map(|peer| (NodeLabel(peer), format!("node{peer}:7401"))).collect(),
        store: StoreConfig::small(),
        ..Settings::default()
    };
    settings.security.insecure = true;
    settings
}

#[test]
fn a_cluster_keeps_its_promises_through_a_restart_under_turmoil() -> turmoil::Result {
    let machines: Vec<_> = (1..=3).map(|node| Machine::new(NodeLabel(node), node.into())).collect();
    let mut builder = turmoil::Builder::new();
    builder.rng_seed(0).simulation_duration(SECOND * 120).tcp_capacity(4096);
    let mut sim = builder.max_message_latency(Duration::from_millis(2)).build();
    for machine in &machines {
        sim.host(format!("node{}", machine.label), || {
            let machine = machine.clone();
            async move {
                let runtime = machine.boot();
                let _node = Node::start(runtime.clone(), settings(machine.label.0)).await?;
                Err(runtime.failed().await.into())
            }
        });
    }
    let subject = Subject::new("orders", 3, EPOCH_MS);
    let history = subject.history.clone();
    sim.client("client", async move {
        let client = Client::builder((1..=3).map(|node| format!("node{node}:7400")));
        let client = client.connector(turmoil::net::TcpStream::connect).seed(0).build()?;
        client.create_topic("orders", TopicOptions::new().ranges(3)).await?;
        let workload = Workload::start(&subject, vec![client], &Load::default());
        tokio::time::sleep(SECOND * 3).await;
        Ok(workload.finish(SECOND * 60).await?)
    });

    while history.acknowledged() < 50 {
        sim.step()?;
    }
    machines[0].disk.power_cut();
    sim.bounce("node1");
    sim.run()
}
