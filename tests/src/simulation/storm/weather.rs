//! Faults that pass, and that may strike any number of nodes. Each is undone after a while, or by the next calm.

use std::{collections::BTreeSet, time::Duration};

use rand::{RngExt, seq::IteratorRandom};
use rangelog_client::TopicOptions;
use rangelog_replication::StoreConfig;

use super::Storm;
use crate::{
    actors::one_of,
    simulation::{CLIENTS, Host, Simulation},
};

const LONGEST_FAULT: Duration = Duration::from_secs(4);
const MOST_NODES: u32 = 6;

/// `ValueEnum` lists the variants, so that no plan can overlook a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Fault {
    Crash,
    PowerCut,
    /// A power cut in the middle of some disk work.
    TornWrite,
    /// A failed write or sync.
    DiskError,
    FullDisk,
    SlowDisk,
    Terminate,
    Freeze,
    Partition,
    OneWayCut,
    Delay,
    Reset,
    ClockJump,
    Join,
    Decommission,
    AlterReplicas,
    /// Another topic comes or goes.
    Churn,
}

#[derive(Clone, Copy, PartialEq)]
enum Relief {
    Start(Host),
    Thaw(Host),
    Mend(Host, Host),
    FreeDisk(Host),
}

#[derive(Default)]
pub(super) struct Weather {
    agenda: Vec<(Duration, Relief)>,
    /// Nodes that have been given a reason to exit with an error.
    excused: BTreeSet<Host>,
    /// Damage has used up the budget, so no other fault may look like damage.
    pub is_damaged: bool,
}

impl Storm {
    /// Causes one of the plan's kinds of fault.
    pub(super) fn strike(&mut self) {
        let fault = one_of(&mut self.random, &self.plan.faults);
        let victims = self.victims();
        let until = self.sim.now() + self.span(LONGEST_FAULT);
        tracing::info!(?fault, ?victims, ?until, "strike");
        let mut links = Vec::new();
        for &node in &victims {
            links.extend(self.sim.others(&victims).into_iter().map(|other| (node, other)));
            self.strike_node(fault, node, until);
        }
        if self.random.random_ratio(1, 4) {
            links.push((victims[0], CLIENTS));
        }
        if self.random.random_ratio(1, 3) {
            links.retain(|_| self.random.random());
        }
        let inbound = self.random.random();
        for (from, to) in links.into_iter().map(|(node, other)| if inbound { (other, node) } else { (node, other) }) {
            self.strike_link(fault, from, to, until);
        }
        self.administer(fault, victims[0]);
    }

    /// Picks the nodes to strike: most often one, and then most often the leader or a primary.
    fn victims(&mut self) -> Vec<Host> {
        let nodes = self.sim.nodes();
        let metadata = self.sim.metadata();
        let primary = metadata.ranges().filter_map(|range| metadata.label_of(range.active.as_ref()?.primary));
        let chosen = match self.random.random_range(0..8) {
            0 => return nodes.collect(),
            1 | 2 => {
                let count = self.random.random_range(nodes.clone());
                return nodes.sample(&mut self.random, count as usize);
            }
            3 | 4 => self.sim.leader(),
            5 | 6 => primary.choose(&mut self.random).map(|label| label.0),
            _ => None,
        };
        vec![chosen.unwrap_or_else(|| self.random.random_range(nodes))]
    }

    fn strike_node(&mut self, fault: Fault, node: Host, until: Duration) {
        let disk = self.sim.disk(node).clone();
        match fault {
            Fault::Crash => self.sim.crash(node),
            Fault::PowerCut => self.sim.power_cut(node),
            Fault::TornWrite => disk.power_cut_after(self.random.random_range(0..40)),
            Fault::DiskError => {
                let path = one_of(&mut self.random, &["", "", "journal", "segments/", "catalog"]);
                // A simulated write may fail within a sector. In the journal, that can look like a flipped bit.
                let may_garble = self.weather.is_damaged && "journal".starts_with(path);
                if self.random.random() || may_garble {
                    disk.fail_next_sync(path)
                } else {
                    disk.fail_next_write(path)
                }
                self.weather.excused.insert(node);
            }
            Fault::FullDisk => {
                let floor = StoreConfig::small().min_free_bytes;
                disk.set_capacity(disk.used() + [0, floor / 2, floor][self.random.random_range(0..3)] + 8192);
                self.weather.excused.insert(node);
                self.weather.agenda.push((until, Relief::FreeDisk(node)));
            }
            Fault::SlowDisk => disk.stall(until - self.sim.now()),
            Fault::Terminate => self.sim.terminate(node),
            Fault::Freeze => {
                self.sim.freeze(node);
                self.weather.agenda.push((until, Relief::Thaw(node)));
            }
            Fault::ClockJump => {
                let reach = 10_i64.pow(self.random.random_range(3..=10));
                self.sim.machine(node).jump_clock(self.random.random_range(-reach..=reach));
            }
            _ => {}
        }
    }

    fn strike_link(&mut self, fault: Fault, from: Host, to: Host, until: Duration) {
        let network = self.sim.network().clone();
        match fault {
            Fault::Partition => {
                self.sim.sever(from, to);
                self.weather.agenda.push((until, Relief::Mend(to, from)));
            }
            Fault::OneWayCut => network.cut(from, to),
            Fault::Delay => network.delay(from, to, self.span(Duration::from_secs(1))),
            Fault::Reset => return network.reset(from, to),
            _ => return,
        }
        self.weather.agenda.push((until, Relief::Mend(from, to)));
    }

    /// An operator's changes are not waited for, and may fail.
    fn administer(&mut self, fault: Fault, node: Host) {
        match fault {
            Fault::Decommission => self.decommission(node),
            Fault::Join if *self.sim.nodes().end() < MOST_NODES => _ = self.sim.add_node(),
            Fault::AlterReplicas => {
                let options = TopicOptions::new().replicas(self.random.random_range(1..=self.plan.nodes));
                let client = self.sim.client();
                let topic = self.subject.topic.clone();
                self.sim.spawn(async move { client.alter_topic(&topic, options).await });
            }
            Fault::Churn => {
                let client = self.sim.client();
                let options = TopicOptions::new().replicas(self.plan.replicas);
                self.sim.spawn(async move {
                    if client.create_topic("churn", options).await.is_err() {
                        _ = client.delete_topic("churn").await;
                    }
                });
            }
            _ => {}
        }
    }

    /// Lets time pass, while faults end as they fall due and a supervisor starts whatever is down.
    pub(super) fn pass(&mut self, duration: Duration) {
        self.wipe_if_departed();
        let end = self.sim.now() + duration;
        loop {
            let unattended = |sim: &Simulation, agenda: &[(Duration, Relief)]| {
                sim.nodes().find(|&node| !sim.is_up(node) && agenda.iter().all(|(_, it)| *it != Relief::Start(node)))
            };
            while let Some(node) = unattended(&self.sim, &self.weather.agenda) {
                self.attend(node);
            }
            let now = self.sim.now();
            for (_, relief) in self.weather.agenda.extract_if(.., |(due, _)| *due <= now).collect::<Vec<_>>() {
                self.relieve(relief);
            }
            if now >= end {
                return;
            }
            let agenda = &self.weather.agenda;
            let next = agenda.iter().map(|(due, _)| *due).fold(end, Duration::min);
            self.sim.run_until_or(next - now, |sim| unattended(sim, agenda).is_some());
        }
    }

    /// Ends every fault now.
    pub(super) fn calm(&mut self) {
        tracing::info!("calm");
        self.sim.nodes().for_each(|node| self.sim.disk(node).disarm());
        self.pass(Duration::ZERO);
        self.weather.agenda.iter_mut().for_each(|(due, _)| *due = Duration::ZERO);
        self.pass(Duration::ZERO);
    }

    fn attend(&mut self, node: Host) {
        if let Some(Err(why)) = self.sim.exit(node).cloned()
            && !self.wipe_if_told_to(node, &why)
        {
            let excused = self.plan.reckless || self.weather.excused.contains(&node);
            assert!(excused, "node {node} exited for no good reason: {why}\n{}", self.sim.describe());
        }
        let due = self.sim.now() + self.span(LONGEST_FAULT);
        self.weather.agenda.push((due, Relief::Start(node)));
    }

    fn relieve(&mut self, relief: Relief) {
        match relief {
            Relief::Start(node) if self.sim.is_up(node) => {}
            Relief::Start(node) => self.sim.start(node),
            Relief::Thaw(node) => self.sim.thaw(node),
            Relief::Mend(from, to) => self.sim.network().mend(from, to),
            Relief::FreeDisk(node) => self.sim.disk(node).set_capacity(1 << 40),
        }
    }
}
