//! `BrokerServer`: the actor that keeps this frontend's horizons in step with the cluster.
//!
//! On every tick, and whenever the metadata changes, it brings the horizons up to the newest metadata. On every tick it
//! also takes the next batch of a [`Cycle`] over all ranges, and hands it to one task, the [`pass`], which probes the
//! primaries and mails their answers back to be merged.
//!
//! Promises:
//! - It does no I/O, so no peer can delay it; and nothing that serves a client waits for it.
//! - A tick's work is bounded by the batch, however many ranges exist.
//! - One pass runs at a time. A tick that finds one running starts nothing, and ticks never queue.
//! - Its mailbox is bounded by construction: one tick, one notice, and the messages of one pass.

mod cycle;
mod pass;
mod plan;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

pub(crate) use pass::Probe;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use rangelog_cluster::Metadata;
use rangelog_peer::{NodeId, messages::CommitPoints};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::Runtime;
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};

use self::{cycle::Cycle, plan::Planner};
use crate::horizon::{Horizons, Source};

/// The span around all that the actor and its passes do, by which a profiler can tell their cost.
pub const RECONCILE_SPAN: &str = "reconcile";

/// The pace of the reconcile cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReconcileConfig {
    /// The time between ticks.
    pub interval: Duration,
    /// The most ranges that one tick visits.
    pub batch: usize,
    /// The longest that a primary may take over one call.
    pub probe_timeout: Duration,
}

impl Default for ReconcileConfig {
    fn default() -> Self {
        Self { interval: Duration::from_secs(1), batch: 1024, probe_timeout: Duration::from_millis(250) }
    }
}

enum Message {
    Tick,
    /// Answered once the actor has read the metadata. The next notice waits for that, so many changes make one message.
    MetadataChanged(oneshot::Sender<()>),
    Probed(NodeId, Result<CommitPoints>),
    /// Sent however the pass ended, even by a panic.
    PassEnded,
}

/// A message, with the time at which it was mailed.
pub(crate) struct Letter(Message, Instant);

#[derive(Clone)]
struct Mailbox(ActorRef<Letter>);

impl Mailbox {
    fn mail(&self, message: Message) {
        // The actor is gone only when the node is stopping.
        _ = self.0.cast(Letter(message, Instant::now()));
    }
}

pub(crate) struct BrokerServer {
    pub runtime: Runtime,
    pub config: ReconcileConfig,
    pub me: NodeId,
    pub metadata: watch::Receiver<Arc<Metadata>>,
    pub horizons: Arc<Horizons>,
    pub probe: Probe,
}

pub(crate) struct State {
    /// The metadata that the horizons reflect.
    metadata: Arc<Metadata>,
    cycle: Cycle,
    planner: Planner,
    pass: Option<Pass>,
    /// When the cycle's first pass began, and how long its passes have spent probing.
    cycle_began: Option<Instant>,
    cycle_probing: Duration,
    meters: Meters,
}

/// The pass that is running.
struct Pass {
    began: Instant,
    handed_off: Instant,
    ends_cycle: bool,
}

impl BrokerServer {
    /// Runs the actor until the node stops. The horizons must reflect `metadata`.
    pub async fn start(self, metadata: Arc<Metadata>) -> Result<()> {
        /// Kills the actor when the node's tasks end. Ractor spawned its task, so the node's runtime cannot stop it.
        struct KillOnDrop(Mailbox);
        impl Drop for KillOnDrop {
            fn drop(&mut self) {
                self.0.0.kill();
            }
        }

        let runtime = self.runtime.clone();
        let changes = self.metadata.clone();
        // The actor has no name, because names are global to a process, which may hold several nodes.
        let spawned = Actor::spawn(None, self, metadata).await;
        let (actor, exit) = spawned.map_err(|error| ErrorKind::Internal.error(format!("BrokerServer: {error}")))?;
        let actor = KillOnDrop(Mailbox(actor));
        runtime.clone().spawn("BrokerServer", async move {
            let actor = actor;
            tokio::select! {
                biased;
                _ = exit => runtime.fail("the BrokerServer actor stopped; this is a bug in Rangelog"),
                () = give_notice(changes, &actor.0) => {}
            }
        });
        Ok(())
    }

    fn on_message(&self, mailbox: Mailbox, message: Message, state: &mut State) {
        match message {
            Message::Tick => {
                let began = Instant::now();
                self.arm_tick(&mailbox);
                self.refresh(state);
                if state.pass.is_none() && self.horizons.heeds(Source::Reconcile) {
                    self.begin_pass(mailbox, began, state);
                }
            }
            Message::MetadataChanged(taken) => {
                self.refresh(state);
                _ = taken.send(());
            }
            Message::Probed(primary, Ok(points)) => {
                state.planner.on_answer(primary);
                points
                    .watermarks()
                    .for_each(|(range, watermark)| self.horizons.advance(Source::Reconcile, range, watermark));
            }
            Message::Probed(primary, Err(error)) => {
                tracing::debug!(%primary, %error, "a reconcile probe failed");
                state.meters.probe_failures.increment(1);
                state.planner.on_failure(primary, Instant::now());
            }
            Message::PassEnded => state.end_pass(),
        }
    }

    /// Each tick arms the next. A repeating timer would pile its ticks up behind a stall.
    fn arm_tick(&self, mailbox: &Mailbox) {
        mailbox.0.send_after(self.config.interval, || Letter(Message::Tick, Instant::now()));
    }

    fn refresh(&self, state: &mut State) {
        let newest = self.metadata.borrow().clone();
        if !Arc::ptr_eq(&newest, &state.metadata) {
            self.horizons.follow(&state.metadata, &newest);
            state.planner.retain_primaries(|primary| newest.member(primary).is_some());
            state.metadata = newest;
        }
    }

    fn begin_pass(&self, mailbox: Mailbox, began: Instant, state: &mut State) {
        let batch = state.cycle.next_batch(&state.metadata, self.config.batch);
        let calls = state.planner.plan(&batch.ranges, |range| self.horizons.refreshed(range), began);
        state.meters.probe_calls.increment(calls.len() as u64);
        state.meters.probed_ranges.increment(calls.values().map(|ranges| ranges.len() as u64).sum());

        state.cycle_began.get_or_insert(began);
        state.pass = Some(Pass { began, handed_off: Instant::now(), ends_cycle: batch.ends_cycle });
        self.runtime.spawn("reconcile pass", pass::run(calls, self.probe.clone(), self.config.probe_timeout, mailbox));
    }
}

impl State {
    fn end_pass(&mut self) {
        let pass = self.pass.take().expect("a pass ends once");
        self.meters.pass.record(pass.began.elapsed());
        self.cycle_probing += pass.handed_off.elapsed();
        if let Some(began) = self.cycle_began.take_if(|_| pass.ends_cycle) {
            self.meters.cycle.record(began.elapsed());
            self.meters.cycle_probing.record(std::mem::take(&mut self.cycle_probing));
        }
    }
}

async fn give_notice(mut changes: watch::Receiver<Arc<Metadata>>, mailbox: &Mailbox) {
    loop {
        let (taken, is_taken) = oneshot::channel();
        mailbox.mail(Message::MetadataChanged(taken));
        _ = is_taken.await;
        if changes.changed().await.is_err() {
            // The metadata will not change again, but the actor lives as long as this future does.
            return std::future::pending().await;
        }
    }
}

impl Actor for BrokerServer {
    type Msg = Letter;
    type State = State;
    type Arguments = Arc<Metadata>;

    async fn pre_start(&self, me: ActorRef<Letter>, metadata: Arc<Metadata>) -> Result<State, ActorProcessingErr> {
        self.arm_tick(&Mailbox(me));
        Ok(State {
            metadata,
            cycle: Cycle::default(),
            planner: Planner::new(self.me, self.config.interval),
            pass: None,
            cycle_began: None,
            cycle_probing: Duration::ZERO,
            meters: Meters::new(&self.runtime),
        })
    }

    async fn handle(&self, me: ActorRef<Letter>, letter: Letter, state: &mut State) -> Result<(), ActorProcessingErr> {
        let Letter(message, mailed) = letter;
        state.meters.mailbox_delay.record(mailed.elapsed());
        tracing::trace_span!(RECONCILE_SPAN).in_scope(|| self.on_message(Mailbox(me), message, state));
        Ok(())
    }
}

struct Meters {
    pass: metrics::Histogram,
    cycle: metrics::Histogram,
    cycle_probing: metrics::Histogram,
    mailbox_delay: metrics::Histogram,
    probed_ranges: metrics::Counter,
    probe_calls: metrics::Counter,
    probe_failures: metrics::Counter,
}

impl Meters {
    fn new(runtime: &Runtime) -> Self {
        Self {
            pass: runtime.histogram("rangelog_reconcile_pass_seconds"),
            cycle: runtime.histogram("rangelog_reconcile_cycle_seconds"),
            cycle_probing: runtime.histogram("rangelog_reconcile_cycle_probing_seconds"),
            mailbox_delay: runtime.histogram("rangelog_broker_mailbox_delay_seconds"),
            probed_ranges: runtime.counter("rangelog_reconcile_probed_ranges_total"),
            probe_calls: runtime.counter("rangelog_reconcile_probe_calls_total"),
            probe_failures: runtime.counter("rangelog_reconcile_probe_failures_total"),
        }
    }
}
