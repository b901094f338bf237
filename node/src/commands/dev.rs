//! `rangelog dev`: a throw-away cluster of real nodes in one process.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::{Context, anyhow, bail};
use futures::future::{join_all, select_all, try_join_all};
use rangelog_protocol::NodeLabel;
use rangelog_runtime::{Runtime, disk::Directory};

use super::process::{self, say};
use crate::{
    Node, Settings,
    listeners::{Listeners, Unbound},
    settings::{
        listeners::UNNAMED,
        sources::{Flags, Override},
    },
};

const MAX_NODES: i64 = 16;
/// Node N listens ten ports above node N - 1, and node 1 where `serve` does.
const GRPC_PORT_BASE: i64 = 7390;
const HTTP_PORT_BASE: i64 = 7392;
/// Node N listens one port above node N - 1.
const KAFKA_PORT_BASE: i64 = 9091;

#[derive(clap::Args)]
#[command(after_help = "Node N has gRPC on 127.0.0.1 at 7390 + 10N, HTTP at 7392 + 10N and Kafka at 9091 + N, \
                        plus RANGELOG_PORT_OFFSET.\n\n\
                        Example:\n  rangelog dev --nodes 5 --set reconcile.interval=200ms")]
pub(super) struct Dev {
    /// How many nodes to run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=MAX_NODES))]
    nodes: u32,
    /// A setting for every node; may be repeated. `rangelog serve --help` lists them
    #[arg(long, value_name = "KEY=VALUE", value_parser = Override::tuning)]
    set: Vec<Override>,
}

impl Dev {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let shared = Flags { config: None, overrides: self.set }.settings(|name| std::env::var_os(name))?;
        if shared.security.auth || shared.security.tls_cert.is_some() {
            bail!("`dev` has neither logins nor TLS; unset RANGELOG_AUTH and RANGELOG_TLS_CERT, or use `serve`");
        }
        let offset = port_offset(&std::env::var("RANGELOG_PORT_OFFSET").unwrap_or_default(), self.nodes)?;
        let mut stop = process::prepare(tracing::Level::WARN, &shared)?;
        let plans = bind(&shared, self.nodes, offset).await?;

        let root = tempfile::Builder::new().prefix("rangelog-dev-").tempdir();
        let root = root.context("cannot make a temporary directory; name a writable one in TMPDIR")?;
        let objects = Settings { data_dir: root.path().to_owned(), ..shared }.objects()?;
        let mut runtimes = Vec::new();
        for (settings, _) in &plans {
            let directory = Directory::lock(&root.path().join(format!("node{}", settings.node_id)));
            let directory = directory.with_context(|| format!("cannot write in {:?}", root.path()))?;
            runtimes.push(Runtime::real(settings.node_id, Arc::new(directory), objects.clone()));
        }

        let failures = runtimes.iter().map(|runtime| Box::pin(runtime.failed()));
        let outcome = tokio::select! {
            outcome = serve(&runtimes, plans, root.path()) => outcome,
            (reason, index, _) = select_all(failures) => Err(anyhow!("node {} cannot go on: {reason}", index + 1)),
            () = stop.next() => Ok(()),
        };
        // Nobody is left to hand over to, and nothing is kept.
        join_all(runtimes.iter().map(Runtime::stop)).await;
        outcome
    }
}

fn port_offset(text: &str, nodes: u32) -> anyhow::Result<i64> {
    let bounds = 1 - (GRPC_PORT_BASE + 10)..=i64::from(u16::MAX) - (KAFKA_PORT_BASE + i64::from(nodes));
    match text.trim() {
        "" => Ok(0),
        digits => digits.parse().ok().filter(|offset| bounds.contains(offset)).with_context(|| {
            format!("RANGELOG_PORT_OFFSET is {text:?}; use a whole number from {} to {}", bounds.start(), bounds.end())
        }),
    }
}

/// Binds every node's addresses, and gives each its settings. Of the `shared` settings, only the tuning is used.
async fn bind(shared: &Settings, nodes: u32, offset: i64) -> anyhow::Result<Vec<(Settings, Listeners)>> {
    let mut plans = Vec::new();
    for number in 1..=nodes {
        let address = |base: i64| format!("127.0.0.1:{}", base + 10 * i64::from(number) + offset);
        let kafka = format!("127.0.0.1:{}", KAFKA_PORT_BASE + i64::from(number) + offset);
        let settings = Settings {
            node_id: NodeLabel(number),
            listen: address(GRPC_PORT_BASE),
            peer_listen: "127.0.0.1:0".to_owned(),
            http_listen: Some(address(HTTP_PORT_BASE)),
            kafka_listen: [(UNNAMED.to_owned(), kafka)].into(),
            kafka_groups: shared.kafka_groups,
            max_connections: shared.max_connections,
            tier_url: shared.tier_url.clone(),
            store: shared.store.clone(),
            broker: shared.broker.clone(),
            cluster: shared.cluster.clone(),
            ..Settings::default()
        };
        match Listeners::bind_tcp(&settings).await {
            Ok(listeners) => plans.push((settings, listeners)),
            Err(Unbound { address, cause, .. }) => bail!(
                "cannot listen on {address}: {cause}; \
                 stop the program that has the port, or move the cluster's ports with RANGELOG_PORT_OFFSET={}",
                offset + 1000
            ),
        }
    }
    let founders: BTreeMap<_, _> =
        plans.iter().map(|(settings, listeners)| (settings.node_id, listeners.addresses.peer.to_string())).collect();
    plans.iter_mut().for_each(|(settings, _)| settings.peers = founders.clone());
    Ok(plans)
}

/// Starts the nodes and says how to use them. It returns only if one cannot start.
async fn serve(runtimes: &[Runtime], plans: Vec<(Settings, Listeners)>, root: &Path) -> anyhow::Result<()> {
    let starts = runtimes.iter().zip(plans).map(|(runtime, plan)| Node::start_on(runtime, plan.0, plan.1));
    let nodes = try_join_all(starts).await?;
    for node in &nodes {
        node.ready().await;
        say(format_args!("node {} listens on {}", node.backend().runtime.label(), node.addresses()));
    }
    let servers: Vec<_> = nodes.iter().map(|node| node.addresses().grpc.to_string()).collect();
    say(format_args!(
        "\nThe cluster is ready. Ctrl-C stops it, and erases its data in {}. In another terminal, try:\n\n  \
         export RANGELOG_SERVER={}\n  \
         echo hello | rangelog produce orders\n  \
         rangelog consume orders\n  \
         rangelog cluster status\n\n\
         The console is at http://{}/",
        root.display(),
        servers.join(","),
        nodes[0].addresses().http.expect("every node was given an HTTP address")
    ));
    std::future::pending().await
}
