//! The harm that a test can do. None of it lets time pass, unless it says so.

use rangelog_runtime::simulation::{Machine, SimDisk};

use super::{Host, SimNetwork, Simulation};

impl Simulation {
    /// The network, to cut, delay and heal single links.
    pub fn network(&self) -> &SimNetwork {
        &self.network
    }

    /// A node's machine, whose clock can be made to jump.
    pub fn machine(&self, node: Host) -> &Machine {
        &self.sites[&node].machine
    }

    /// A node's disk, to inspect or to damage.
    pub fn disk(&self, node: Host) -> &SimDisk {
        &self.machine(node).disk
    }

    /// `kill -9`: the kernel closes the node's connections, and keeps its page cache.
    pub fn crash(&mut self, node: Host) {
        tracing::info!(node, "crash");
        // The world is cut off first, so that no destructor can say goodbye or save anything.
        self.network.kill(node);
        self.disk(node).crash();
        self.site(node).run = None;
    }

    /// The machine goes silent until it is started again. Any part of what it had not synced may be lost.
    pub fn power_cut(&mut self, node: Host) {
        tracing::info!(node, "power cut");
        self.network.power_off(node);
        self.disk(node).power_cut();
        self.site(node).run = None;
    }

    /// Crashes a node and starts it again.
    pub fn restart(&mut self, node: Host) {
        self.crash(node);
        self.start(node);
    }

    /// Crashes a node and empties its disk.
    pub fn wipe(&mut self, node: Host) {
        self.crash(node);
        tracing::info!(node, "wipe");
        self.disk(node).wipe();
    }

    /// SIGTERM. The node is down once it has handed over.
    pub fn terminate(&mut self, node: Host) {
        tracing::info!(node, "SIGTERM");
        if let Some(run) = &mut self.site(node).run {
            run.terminate.notify_one();
            run.is_stopping = true;
        }
    }

    /// SIGSTOP: the node does nothing, while its kernel accepts connections and buffers what arrives.
    pub fn freeze(&mut self, node: Host) {
        tracing::info!(node, "freeze");
        self.site(node).run.iter_mut().for_each(|run| run.process.frozen = true);
    }

    /// SIGCONT: the node goes on, and finds that time has passed.
    pub fn thaw(&mut self, node: Host) {
        tracing::info!(node, "thaw");
        self.site(node).run.iter_mut().for_each(|run| run.process.frozen = false);
    }

    /// Cuts both directions between two hosts.
    pub fn sever(&self, a: Host, b: Host) {
        self.network.cut(a, b);
        self.network.cut(b, a);
    }

    /// Cuts `side` off from the other nodes. Clients still reach them all.
    pub fn partition(&self, side: &[Host]) {
        tracing::info!(?side, "partition");
        for other in self.nodes().filter(|other| !side.contains(other)) {
            side.iter().for_each(|node| self.sever(*node, other));
        }
    }

    /// Cuts a node off from the others. Clients still reach it.
    pub fn isolate(&self, node: Host) {
        self.partition(&[node]);
    }

    /// Ends every cut and delay.
    pub fn heal(&self) {
        tracing::info!("heal");
        self.network.heal();
    }
}
