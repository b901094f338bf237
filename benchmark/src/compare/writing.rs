//! Rangelog against its rivals: the loads that they all take, and what Rangelog is to reach beside them.

use anyhow::{Context, Result};

use super::{
    Session,
    limits::{self, Writing},
    summary::Runs,
    systems::{Route, System},
    workload::{BATCHED, BULK, DELIVERY, LATENCY, NARROW, PACED, SINGLE, WIDE, Workload},
};
use crate::report::Bound;

impl Session<'_> {
    pub(super) async fn bulk(&mut self) -> Result<()> {
        let dir = &self.bench.options.dir;
        let duration = self.span.measured;
        let mut limits = [(Writing::Overwrite, "overwrite", Vec::new()), (Writing::Append, "append", Vec::new())];
        let measure_disk = || {
            for (writing, _, rates) in &mut limits {
                rates.push(limits::disk(dir, *writing, duration)?);
            }
            Ok(())
        };
        self.take_turns(&self.systems(), &[(BULK, Route::ToPrimary)], measure_disk).await?;
        for (_, verb, rates) in limits {
            let writers = format!("three writers that {verb} and sync, each");
            let limit = self.report_rates("The machine", ("limit", &writers), rates);
            let what = format!("throughput over the disk's limit to {verb}");
            self.hold((BULK, &what), Runs::throughput, |_, _| limit, Bound::AtLeast(0.85));
        }
        self.hold_to_kafka(BULK, 2.5);
        Ok(())
    }

    pub(super) async fn batched(&mut self) -> Result<()> {
        self.measure(&self.systems(), &[BATCHED]).await?;
        self.hold_to_kafka(BATCHED, 2.0);
        self.hold_to(System::Nats, (BATCHED, "rate"), Runs::records_per_second, Bound::AtLeast(5.0));
        Ok(())
    }

    pub(super) async fn single(&mut self) -> Result<()> {
        self.measure(&self.systems(), &[SINGLE]).await?;
        self.hold_to_kafka(SINGLE, 3.0);
        self.hold_to(System::Nats, (SINGLE, "rate"), Runs::records_per_second, Bound::AtLeast(3.0));
        Ok(())
    }

    pub(super) async fn wide(&mut self) -> Result<()> {
        // NATS would need a Raft group for each of the ranges.
        self.measure(&self.systems_but(&[System::Nats]), &[WIDE, NARROW]).await?;
        self.hold_to_kafka(WIDE, 3.0);
        self.hold_rate(WIDE, NARROW, 0.8);
        Ok(())
    }

    pub(super) async fn latency(&mut self) -> Result<()> {
        self.measure(&self.systems(), &[LATENCY, PACED]).await?;
        for workload in [LATENCY, PACED] {
            for (what, quantile, times) in [("p50", 0.5, 1.5), ("p99", 0.99, 2.0)] {
                self.hold_to(System::Nats, (workload, what), |runs| runs.latency(quantile), Bound::AtMost(times));
            }
        }
        Ok(())
    }

    /// NATS and a Kafka that syncs are left out, since they fall behind at this rate.
    pub(super) async fn delivery(&mut self) -> Result<()> {
        if !self.results.contains_key(&(BATCHED.name, System::Apache)) {
            self.measure(&[System::Apache], &[BATCHED]).await?;
        }
        let top = self.figure(BATCHED, System::Apache, Runs::records_per_second).value.context("Kafka has no rate")?;
        let rate = (top / 2.0) as u32 / (BATCHED.batch * BATCHED.connections);
        let workload = Workload { rate: Some(rate.max(1)), ..DELIVERY };
        self.measure(&self.systems_but(&[System::Nats, System::ApacheSynced]), &[workload]).await?;
        for (what, quantile) in [("p50 to the consumer", 0.5), ("p99 to the consumer", 0.99)] {
            self.hold_to(System::Apache, (workload, what), |runs| runs.delivery(quantile), Bound::AtMost(0.5));
        }
        Ok(())
    }

    pub(super) async fn tail(&mut self) -> Result<()> {
        let alone = Workload { name: "batched, with no readers", ..BATCHED };
        let followed = Workload { name: "batched, with 20 readers", readers: 20, ..BATCHED };
        self.measure(&self.systems_but(&[System::Nats, System::ApacheSynced]), &[alone, followed]).await?;
        self.hold_rate(followed, alone, 0.8);
        Ok(())
    }

    /// Sets the targets of so many `times` Kafka's rate, for half of its CPU time.
    fn hold_to_kafka(&mut self, workload: Workload, times: f64) {
        if self.apache.is_some() {
            self.hold_to(System::Apache, (workload, "rate"), Runs::records_per_second, Bound::AtLeast(times));
            self.hold_to(System::Apache, (workload, "CPU per GB"), Runs::cpu_per_record, Bound::AtMost(0.5));
        }
    }
}
