//! The Kubernetes manifest's configuration, in containers that are replaced as pods are: same name, another address.

use crate::harness::{Cluster, Load, docker::Script, eventually, http_get};

const MANIFEST: &str = include_str!("../../deploy/kubernetes.yaml");

/// Ok if the manifest's readiness probe passes at this address.
fn probe(address: &str) -> Result<(), String> {
    let path = MANIFEST.split_once("readinessProbe:").and_then(|(_, rest)| rest.split_once("path: ")).unwrap().1;
    let (status, reason) = http_get(address, path.split(',').next().unwrap().trim_matches('"'))?;
    if status == 200 { Ok(()) } else { Err(reason) }
}

struct Pods(Script);

impl Pods {
    /// Docker gives each container the lowest address that is free, so the order decides who gets which.
    fn create(&self, ordinals: &[usize]) {
        let name = &self.0.name;
        let label = format!("--label rangelog.cluster={}", self.0.name);
        for &ordinal in ordinals {
            let pod = format!("rangelog-{ordinal}");
            let (grpc, http) = &self.0.ports.nodes[ordinal];
            let variables = MANIFEST.lines().filter_map(|line| line.split_once("name: ")?.1.split_once(", value: \""));
            let variables = variables.map(|(name, rest)| format!(" --env {name}={}", rest.split('"').next().unwrap()));
            let variables = String::from_iter(variables).replace("$(POD)", &pod).replace("$(NAMESPACE)", "default");
            self.0.docker(&format!("volume create {label} {name}-{pod}"));
            self.0.docker(&format!(
                "run --detach --name {name}-{pod} {label} --network {name} --network-alias {pod}.rangelog-nodes \
                 --dns 127.0.0.1 --dns-search . --read-only --cap-drop ALL --volume {name}-{pod}:/data \
                 --publish {grpc}:7400 --publish {http}:7402 {variables} --env RANGELOG_DISK_MIN_FREE=1MiB \
                 {name}:local serve"
            ));
        }
        eventually("all are ready", || self.0.ports.nodes.iter().try_for_each(|(_, http)| probe(&http.to_string())));
        self.0.cli().wait_until_whole(&[0, 1, 2]);
    }

    fn each(&self, command: &str, ordinals: &[usize]) -> Vec<String> {
        let names = String::from_iter(ordinals.iter().map(|ordinal| format!(" {}-rangelog-{ordinal}", self.0.name)));
        self.0.docker(&format!("{command}{names}")).lines().map(str::to_owned).collect()
    }

    fn addresses(&self) -> Vec<String> {
        self.each("inspect --format {{range.NetworkSettings.Networks}}{{.IPAddress}}{{end}}", &[0, 1, 2])
    }

    /// Replaces these pods, and asserts that each has another address.
    fn replace(&self, ordinals: &[usize]) {
        let before = self.addresses();
        self.each("rm --force", ordinals);
        self.create(ordinals);
        let after = self.addresses();
        assert!(ordinals.iter().all(|&ordinal| before[ordinal] != after[ordinal]), "{before:?} became {after:?}");
    }
}

#[test]
fn pods_with_one_configuration_find_each_other_again_when_their_addresses_change() {
    let Some(pods) = Script::if_namespaces().map(Pods) else { return };
    pods.0.run("image", "").success();
    pods.0.docker(&format!("network create --label rangelog.cluster={0} {0}", pods.0.name));
    pods.create(&[0, 1, 2]);
    assert_eq!(pods.each("inspect --format {{.Config.User}}", &[0]), ["65532:65532"]);

    // The one that stays finds each of its peers at the address that it knew for the other.
    let mut load = Load::start(pods.0.cli(), "orders");
    pods.replace(&[2, 1]);
    load.wait_for_progress();
    pods.replace(&[1, 0, 2]);
    load.wait_for_progress();
    let acknowledged = load.finish();
    (1..=3).for_each(|node| acknowledged.assert_read_by(&pods.0.via(node)));
}

#[test]
fn a_restarted_pod_is_not_ready_while_anything_is_under_replicated_but_clients_always_have_a_pod() {
    let mut cluster = Cluster::start(3);
    cluster.cli().feed("produce orders", "one\n").success();
    eventually("all are ready", || (1..=3).try_for_each(|node| probe(&cluster.http(node))));
    cluster.kill([1]);
    cluster.via(2).wait_for_status("a copy is missing", |status| status["nodes"][0]["alive"] == false);
    eventually("the others stay ready", || probe(&cluster.http(2)).and(probe(&cluster.http(3))));

    cluster.kill([3]);
    cluster.start_nodes([3]);
    eventually("the pod that has stayed up is ready", || probe(&cluster.http(2)));
    eventually("the restarted pod serves, and holds back an update", || {
        let refusal = probe(&cluster.http(3)).expect_err("an update would go on to the next pod");
        if refusal.contains("stop no other node") { Ok(()) } else { Err(refusal) }
    });

    cluster.kill([2]);
    cluster.start_nodes([2]);
    eventually("some pod is ready, though none has caught up", || probe(&cluster.http(2)).or(probe(&cluster.http(3))));

    cluster.start_nodes([1]);
    eventually("the pod that was away is ready", || probe(&cluster.http(1)));
    eventually("the others are too", || probe(&cluster.http(2)).and(probe(&cluster.http(3))));
}
