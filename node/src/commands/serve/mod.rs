//! `rangelog serve`: runs one node until it is told to stop.
//!
//! After a failed write or sync, nothing in memory can be trusted to match the disk (R4). So the run ends, and a new
//! one recovers from what is really there, exactly as after a crash. Any other failure ends the process.

mod disk;
mod restarts;

use std::sync::Arc;

use anyhow::{anyhow, bail};
use rangelog_protocol::Error;
use rangelog_runtime::{Runtime, disk::Disk};
use tokio::time::{Instant, sleep};

use self::{disk::Watched, restarts::Restarts};
use super::process::{self, StopRequests, say};
use crate::{Node, Settings, listeners::Listeners, secrets::Secrets, settings::sources::Flags};

pub(super) async fn run(flags: &Flags) -> anyhow::Result<()> {
    let mut settings = flags.settings(|name| std::env::var_os(name))?;
    settings.check()?;
    // Each run loads the secrets again. This first load stops a node with a bad file before it touches anything.
    Secrets::load(&settings.security)?;
    let objects = settings.objects()?;
    let mut stop = process::prepare(tracing::Level::INFO, &settings)?;
    let mut listeners = Listeners::bind_tcp(&settings).await.map_err(Error::from)?;
    listeners.addresses.pin(&mut settings);
    // The lock is held from run to run, so that no other process can slip in between two.
    let directory: Arc<dyn Disk> = Arc::new(disk::lock(&settings.data_dir)?);

    let mut restarts = Restarts::default();
    loop {
        let disk = Arc::new(Watched::new(directory.clone()));
        let began = Instant::now();
        let runtime = Runtime::real(settings.node_id, disk.clone(), objects.clone());
        let outcome = one_run(&runtime, &settings, listeners, &mut stop).await;
        runtime.stop().await;

        let Err(reason) = outcome else {
            say(format_args!("node {} has stopped", settings.node_id));
            return Ok(());
        };
        if !disk.has_failed() {
            return Err(reason);
        }
        let Some(delay) = restarts.after(began.elapsed()) else {
            bail!(
                "the disk under {:?} keeps failing: {reason}; free space on it or mend it and start the node again, \
                 or start it with an empty directory on another disk to have its data copied from its peers",
                settings.data_dir
            );
        };
        tracing::error!("{reason}; recovering from the disk in {delay:?}");
        tokio::select! {
            () = sleep(delay) => listeners = Listeners::bind_tcp(&settings).await.map_err(Error::from)?,
            () = stop.next() => return Ok(()),
        }
    }
}

/// Runs the node until it is told to stop or fails. The caller stops the runtime.
async fn one_run(
    runtime: &Runtime,
    settings: &Settings,
    listeners: Listeners,
    stop: &mut StopRequests,
) -> anyhow::Result<()> {
    let label = settings.node_id;
    let refused = |reason| anyhow!("node {label} cannot start in {:?}: {reason}", settings.data_dir);
    let node = tokio::select! {
        started = Node::start_on(runtime, settings.clone(), listeners) => started.map_err(|error| refused(error.to_string()))?,
        reason = runtime.failed() => return Err(refused(reason)),
        () = stop.next() => return Ok(()),
    };
    say(format_args!("node {label} listens on {}", node.addresses()));

    let announce = async {
        node.ready().await;
        say(format_args!("node {label} is ready"));
        node.backend().cluster.decommissioned().await;
        // The node stays up, since whoever is watching it leave may be watching through it.
        say(format_args!("node {label} has left the cluster, and may be stopped"));
        std::future::pending().await
    };
    tokio::select! {
        reason = runtime.failed() => bail!("node {label} cannot go on: {reason}"),
        () = stop.next() => {}
        () = announce => {}
    }

    tracing::info!("handing over to the other nodes; a second signal stops at once");
    tokio::select! {
        () = node.shutdown() => {}
        () = stop.next() => {}
    }
    Ok(())
}
