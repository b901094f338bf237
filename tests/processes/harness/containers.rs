//! Nodes under testcontainers, laid out as `docker-cluster.sh` does it: peers on one network, and clients on another.

use std::{collections::HashMap, sync::LazyLock};

use testcontainers::{
    ContainerAsync, GenericImage, ImageExt,
    bollard::{
        Docker,
        models::{EndpointSettings, NetworkConnectRequest, NetworkCreateRequest, PortBinding, VolumeCreateRequest},
        query_parameters::KillContainerOptionsBuilder,
    },
    core::{Mount, client::docker_client_instance},
    runners::AsyncRunner,
};
use tokio::runtime::Runtime;

use super::{
    SMALL,
    docker::{NODES, Script},
    eventually,
};

/// Three nodes under testcontainers.
pub struct Containers {
    containers: Vec<ContainerAsync<GenericImage>>,
    docker: Docker,
    pub script: Script,
}

/// testcontainers shares one Docker client among all tests, so the executor of its connections must outlive each.
static EXECUTOR: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

impl Containers {
    /// Three nodes, ready. `None` as for [`Script::if_docker`].
    pub fn if_docker() -> Option<Self> {
        let script = Script::if_docker()?;
        script.run("image", "").success();
        let docker = EXECUTOR.block_on(docker_client_instance()).unwrap();
        let mut cluster = Self { containers: Vec::new(), docker, script };
        for (network, internal) in [("peers", true), ("clients", false)] {
            let name = cluster.name(network);
            let labels = Some(cluster.labels());
            let request = NetworkCreateRequest { name, labels, internal: Some(internal), ..Default::default() };
            EXECUTOR.block_on(cluster.docker.create_network(request)).unwrap();
        }
        for node in NODES {
            let container = EXECUTOR.block_on(cluster.create(node));
            cluster.containers.push(container);
            cluster.join_peers(node);
        }
        NODES.into_iter().for_each(|node| cluster.script.wait_until_ready(node));
        Some(cluster)
    }

    async fn create(&self, node: u32) -> ContainerAsync<GenericImage> {
        let volume = self.name(&format!("data{node}"));
        let request =
            VolumeCreateRequest { name: Some(volume.clone()), labels: Some(self.labels()), ..Default::default() };
        self.docker.create_volume(request).await.unwrap();

        let (grpc, http) = &self.script.ports.nodes[node as usize - 1];
        let bindings: HashMap<_, _> = [("7400/tcp", grpc), ("7402/tcp", http)]
            .map(|(inner, outer)| {
                let host_ip = Some("127.0.0.1".to_owned());
                let host_port = Some(outer.number().to_string());
                (inner.to_owned(), Some(vec![PortBinding { host_ip, host_port }]))
            })
            .into();
        let args = format!(
            "serve --insecure --node-id {node} --advertise {grpc} --peer-advertise peer{node}:7401 \
             --peers 1=peer1:7401,2=peer2:7401,3=peer3:7401 {SMALL}"
        );
        GenericImage::new(self.script.name.as_str(), "local")
            .with_exposed_port(7400.into())
            .with_exposed_port(7402.into())
            .with_cmd(args.split_whitespace())
            .with_labels(self.labels())
            .with_network(self.name("clients"))
            .with_mount(Mount::volume_mount(volume, "/data"))
            .with_host_config_modifier(move |host| {
                host.port_bindings = Some(bindings.clone());
                host.publish_all_ports = Some(false);
                host.dns = Some(vec!["127.0.0.1".to_owned()]);
                host.dns_search = Some(vec![".".to_owned()]);
            })
            .start()
            .await
            .unwrap()
    }

    fn name(&self, part: &str) -> String {
        format!("{}-{part}", self.script.name)
    }

    /// By this label the script finds what it is to remove.
    fn labels(&self) -> HashMap<String, String> {
        [("rangelog.cluster".to_owned(), self.script.name.clone())].into()
    }

    fn container(&self, node: u32) -> &ContainerAsync<GenericImage> {
        &self.containers[node as usize - 1]
    }

    /// Sends a signal to all these nodes at once, and gives the codes that they exit with.
    pub fn end(&self, nodes: &[u32], signal: &str) -> Vec<i64> {
        let options = || Some(KillContainerOptionsBuilder::new().signal(signal).build());
        let signals = nodes.iter().map(|&node| self.docker.kill_container(self.container(node).id(), options()));
        EXECUTOR.block_on(futures::future::try_join_all(signals)).unwrap();
        let code =
            |node| EXECUTOR.block_on(self.container(node).exit_code()).unwrap().ok_or_else(|| "running".to_owned());
        nodes.iter().map(|&node| eventually("the container exits", || code(node))).collect()
    }

    /// Starts these nodes again, and waits until they are ready.
    pub fn start(&self, nodes: &[u32]) {
        for &node in nodes {
            EXECUTOR.block_on(self.container(node).start()).unwrap();
        }
        nodes.iter().for_each(|&node| self.script.wait_until_ready(node));
    }

    fn join_peers(&self, node: u32) {
        let endpoint = EndpointSettings { aliases: Some(vec![format!("peer{node}")]), ..Default::default() };
        let container = self.container(node).id().to_owned();
        let request = NetworkConnectRequest { container, endpoint_config: Some(endpoint) };
        EXECUTOR.block_on(self.docker.connect_network(&self.name("peers"), request)).unwrap();
    }
}

impl Drop for Containers {
    fn drop(&mut self) {
        EXECUTOR.block_on(async {
            for (container, node) in self.containers.drain(..).zip(NODES) {
                if std::thread::panicking() {
                    let log = container.stderr_to_vec().await.unwrap_or_default();
                    eprintln!("---- node {node}\n{}", String::from_utf8_lossy(&log));
                }
                _ = container.rm().await;
            }
        });
    }
}
