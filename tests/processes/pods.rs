//! The Kubernetes manifest's configuration, in containers that are replaced as pods are: same name, another address.

use crate::harness::{Load, docker::Script, eventually};

const MANIFEST: &str = include_str!("../../deploy/kubernetes.yaml");

struct Pods(Script);

impl Pods {
    /// Docker gives each container the lowest address that is free, so the order decides who gets which.
    fn create(&self, ordinals: &[usize]) {
        let (name, label) = (&self.0.name, format!("--label rangelog.cluster={}", self.0.name));
        for &ordinal in ordinals {
            let (pod, (grpc, http)) = (format!("rangelog-{ordinal}"), &self.0.ports.nodes[ordinal]);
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
        eventually("all are ready", || (1..=3).try_for_each(|node| self.0.readiness(node)));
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
