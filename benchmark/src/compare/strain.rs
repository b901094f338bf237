//! Rangelog against itself: each part runs a load with and without some strain, in turns.

use anyhow::Result;
use rustix::process::Signal;

use super::{
    Session,
    generator::Generator,
    reading::stored_backlog,
    settle_disk,
    summary::Runs,
    systems::{Route, Running, System, grpc},
    workload::{BATCHED, BULK, SINGLE, WIDE, Workload},
};
use crate::{
    cluster::Cluster,
    report::{Bound, Figure, Unit},
};

const MAX_IDLE_BYTES: f64 = (24 << 20) as f64;

impl Session<'_> {
    pub(super) async fn forwarded(&mut self) -> Result<()> {
        let direct = Workload { name: "bulk, direct", ..BULK };
        let forwarded = Workload { name: "bulk, forwarded", ..BULK };
        let cases = [(direct, Route::ToPrimary), (forwarded, Route::PastPrimary)];
        self.take_turns(&self.rangelog_systems(), &cases, || Ok(())).await?;
        self.hold_rate(forwarded, direct, 0.7);
        Ok(())
    }

    pub(super) async fn overload(&mut self) -> Result<()> {
        let bulk = Workload { name: "bulk, as usual", ..BULK };
        let single = Workload { name: "single, as usual", ..SINGLE };
        let deep = Workload { name: "bulk, 10× in flight", in_flight: BULK.in_flight * 10, ..BULK };
        let many = Workload { name: "bulk, 10× connections", connections: BULK.connections * 10, ..BULK };
        let crowd = Workload { name: "single, 10× connections", connections: SINGLE.connections * 10, ..SINGLE };
        self.measure(&self.rangelog_systems(), &[bulk, deep, many]).await?;
        self.measure(&self.rangelog_systems(), &[single, crowd]).await?;
        self.hold_to_peak(&[bulk, deep, many]);
        self.hold_to_peak(&[single, crowd]);
        Ok(())
    }

    /// Only ranges that the frozen node does not lead are written, so that this measures a follower and no failover.
    pub(super) async fn frozen(&mut self) -> Result<()> {
        let mut cases = ["bulk, on two primaries", "bulk, a follower frozen"]
            .map(|name| Runs { workload: Workload { name, ..BULK }, runs: Vec::new() });
        for _ in 0..self.args.repeats {
            for (is_frozen, Runs { workload, runs }) in [false, true].into_iter().zip(&mut cases) {
                let mut cluster = Cluster::open(self.bench, 3).await?;
                let victim = cluster.leader().await? % 3 + 1;
                let mut topic = grpc::Topic::create(&cluster, BULK.ranges / 2 * 3, Route::ToPrimary).await?;
                let ranges = topic.avoid(&cluster.nodes[victim as usize - 1].grpc);
                let generator = Generator::new(topic, Workload { ranges, ..*workload });
                settle_disk();
                cluster.process(victim)?.signal(if is_frozen { Signal::STOP } else { Signal::CONT })?;
                runs.push(generator.run(self.span, || cluster.usage()).await?);
                cluster.process(victim)?.signal(Signal::CONT)?;
                generator.verify().await?;
                self.note_memory(&cluster);
            }
        }
        let [healthy, frozen] = cases.each_ref().map(|runs| runs.workload);
        self.keep(System::Grpc, cases);
        self.hold_rate(frozen, healthy, 1.0);
        Ok(())
    }

    pub(super) async fn growth(&mut self) -> Result<()> {
        let few = Workload { name: "wide, on 24 ranges", ranges: WIDE.ranges / 10, ..WIDE };
        let many = Workload { name: "wide, 10× ranges", ..WIDE };
        self.measure(&self.rangelog_systems(), &[few, many]).await?;
        self.hold_cost(many, few);

        let mut cases = Vec::new();
        let backlog = self.args.backlog;
        for (name, bytes) in [("batched, beside a backlog", backlog / 10), ("batched, 10× stored", backlog)] {
            let cluster = Cluster::open(self.bench, 3).await?;
            if cases.is_empty() {
                let idle = cluster.usage().into_iter().flatten().map(|usage| usage.peak_resident_bytes).max();
                self.report.target("an idle node's memory", Figure::bytes(idle), Bound::AtMost(MAX_IDLE_BYTES));
            }
            stored_backlog(&cluster, bytes).await?;
            cases.push((Running::Grpc(cluster), Runs { workload: Workload { name, ..BATCHED }, runs: Vec::new() }));
        }
        for _ in 0..self.args.repeats {
            for (running, Runs { workload, runs }) in &mut cases {
                settle_disk();
                runs.push(running.measure(*workload, Route::ToPrimary, self.span).await?);
            }
        }
        let small = cases[0].1.workload;
        let large = cases[1].1.workload;
        self.keep(System::Grpc, cases.into_iter().map(|(_, runs)| runs));
        self.hold_cost(large, small);
        Ok(())
    }

    /// Sets the target that each overload keeps most of the best rate of all `loads`. The first is the usual load.
    fn hold_to_peak(&mut self, loads: &[Workload]) {
        let peak = |session: &Self, system| {
            let rates = loads.iter().filter_map(|&load| session.figure(load, system, Runs::records_per_second).value);
            Figure::new(Unit::Count, rates.reduce(f64::max))
        };
        for &load in &loads[1..] {
            self.hold((load, "rate over the peak"), Runs::records_per_second, peak, Bound::AtLeast(0.7));
        }
    }

    fn hold_cost(&mut self, workload: Workload, base: Workload) {
        let what = format!("CPU per record over that of \"{}\"", base.name);
        let cost = Runs::cpu_per_record;
        self.hold((workload, &what), cost, |it, system| it.figure(base, system, cost), Bound::AtMost(1.0));
    }
}
