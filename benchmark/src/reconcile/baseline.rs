//! The design that `BrokerServer` replaces: one probe per range, one after another, inside the actor's loop.
//!
//! It differs in nothing else. It has the same connections, probe, timeout and horizons, gets the same notices of
//! change, leaves out the ranges that its own node leads, and arms a tick only when the last one is done.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use rangelog::Backend;
use rangelog_broker::{ReconcileConfig, Source};
use rangelog_peer::{Peers, RangeId, messages::ProbeRequest};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::instruments::Instruments;

pub const CUT_OFF: Duration = Duration::from_secs(10);

/// A running baseline. Dropping it stops the actor.
pub struct Baseline {
    /// The baseline has instruments of its own, since the node's idle `BrokerServer` still reports to the global ones.
    pub instruments: Instruments,
    actor: ActorRef<Letter>,
    _notices: AbortOnDropHandle<()>,
}

enum Message {
    Tick,
    MetadataChanged(oneshot::Sender<()>),
}

/// A message, with the time at which it was mailed.
struct Letter(Message, Instant);

struct Sequential {
    backend: Backend,
    peers: Peers,
    config: ReconcileConfig,
    instruments: Instruments,
}

impl Baseline {
    /// Starts the actor on the caller's executor, which must be the node's for the comparison to be fair.
    pub async fn start(backend: Backend, peers: Peers, config: ReconcileConfig) -> Result<Self> {
        let instruments = Instruments::default();
        let mut changes = backend.cluster.subscribe();
        let sequential = Sequential { backend, peers, config, instruments: instruments.clone() };
        let (actor, _) = Actor::spawn(None, sequential, ()).await?;
        let mailbox = actor.clone();
        let notices = tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                let (taken, is_taken) = oneshot::channel();
                _ = mailbox.cast(Letter(Message::MetadataChanged(taken), Instant::now()));
                _ = is_taken.await;
            }
        });
        Ok(Self { instruments, actor, _notices: AbortOnDropHandle::new(notices) })
    }
}

impl Drop for Baseline {
    fn drop(&mut self) {
        self.actor.kill();
    }
}

impl Sequential {
    async fn probe_every_range(&self, probed: &mut u64) {
        let metadata = self.backend.cluster.metadata();
        let peers = &self.peers;
        let active =
            metadata.ranges_from(RangeId::default()).filter_map(|range| Some((range.id, range.active.as_ref()?)));
        let remote = active.filter(|(_, active)| active.primary != peers.me());
        for (range, primary) in remote.map(|(range, active)| (range, active.primary)).collect::<Vec<_>>() {
            let request = ProbeRequest { ranges: vec![range.0], ..Default::default() };
            if let Ok(points) = peers.call(primary, &request, self.config.probe_timeout).await {
                // The source is `Local`, since `Source::Reconcile` is switched off on the baseline's node.
                points.watermarks().for_each(|(range, watermark)| {
                    self.backend.reads.horizons.advance(Source::Local, range, watermark)
                });
            }
            *probed += 1;
        }
    }
}

impl Actor for Sequential {
    type Msg = Letter;
    /// The length of the last pass, and the ranges that it probed.
    type State = Option<(Duration, u64)>;
    type Arguments = ();

    async fn pre_start(&self, me: ActorRef<Letter>, (): ()) -> Result<Self::State, ActorProcessingErr> {
        me.cast(Letter(Message::Tick, Instant::now()))?;
        Ok(None)
    }

    async fn handle(
        &self,
        me: ActorRef<Letter>,
        letter: Letter,
        last: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let Letter(message, mailed) = letter;
        let Instruments { pass, cycle, probing, mailbox_delay, probed_ranges, was_cut_off, .. } = &self.instruments;
        mailbox_delay.push(mailed.elapsed());
        match message {
            Message::MetadataChanged(taken) => _ = taken.send(()),
            Message::Tick => {
                // The last pass is recorded only now, when the messages that it held up have had their delays counted.
                if let Some((elapsed, probed)) = last.take() {
                    probed_ranges.fetch_add(probed, Relaxed);
                    [pass, probing, cycle].into_iter().for_each(|series| series.push(elapsed));
                }
                let began = Instant::now();
                let mut probed = 0;
                let is_cut_off = timeout(CUT_OFF, self.probe_every_range(&mut probed)).await.is_err();
                was_cut_off.fetch_or(is_cut_off, Relaxed);
                *last = Some((began.elapsed(), probed));
                me.send_after(self.config.interval, || Letter(Message::Tick, Instant::now()));
            }
        }
        Ok(())
    }
}
