//! Subscribers that stories drive step by step: through the Rust client, and through the bare API.

use std::time::Duration;

use futures::channel::mpsc;
use hyper_util::rt::TokioIo;
use rangelog_client::{Position, Result, Subscription, SubscriptionBuilder};
use rangelog_protocol::{
    Error,
    api::{self, subscribe_response::Event, subscriptions_client::SubscriptionsClient},
};
use rangelog_tests::{
    simulation::{CLIENTS, Host, Simulation},
    workload::Subject,
};
use tokio::time::timeout;
use tonic::{Streaming, transport::Endpoint};

use crate::support::{SECOND, ms};

/// A wait far longer than a delivery, and shorter than any timer that could make up for a lost wake-up.
pub const PROMPTLY: Duration = Duration::from_millis(200);
/// A wait that outlasts a lease.
pub const EVENTUALLY: Duration = Duration::from_secs(30);

/// Produces `records` records to each range, each in a batch of its own.
pub fn produce(sim: &mut Simulation, topic: &Subject, records: usize) {
    for range in 0..topic.ranges {
        let witness = topic.through(sim.client());
        sim.wait(sim.spawn_produce(witness, range, records, 0)).unwrap();
    }
}

/// A subscription of the Rust client.
pub struct Subscriber(Option<Subscription>);

impl Subscriber {
    pub fn open(
        sim: &mut Simulation,
        nodes: &[Host],
        topic: &str,
        set_up: impl FnOnce(SubscriptionBuilder) -> SubscriptionBuilder,
    ) -> Result<Self> {
        let builder = set_up(sim.client_of(nodes, SECOND * 20).subscription(topic));
        sim.run(builder.open()).map(|subscription| Self(Some(subscription)))
    }

    /// The next record, if one comes in time.
    pub fn next(&mut self, sim: &mut Simulation, limit: Duration) -> Result<Option<Position>> {
        let mut subscription = self.0.take().unwrap();
        let (next, subscription) = sim.run(async move { (timeout(limit, subscription.next()).await, subscription) });
        self.0 = Some(subscription);
        Ok(next.unwrap_or(Ok(None))?.map(|record| record.position()))
    }

    /// Waits for `count` records.
    #[track_caller]
    pub fn take(&mut self, sim: &mut Simulation, count: usize) -> Vec<Position> {
        (0..count).map(|_| self.next(sim, EVENTUALLY).unwrap().expect("a record came")).collect()
    }

    /// Every record that comes promptly.
    pub fn drain(&mut self, sim: &mut Simulation) -> Vec<Position> {
        std::iter::from_fn(|| self.next(sim, PROMPTLY).unwrap()).collect()
    }

    pub fn acknowledge(&mut self, records: &[Position]) {
        records.iter().for_each(|&record| self.0.as_mut().unwrap().acknowledge(record));
    }

    pub fn commit(&mut self, sim: &mut Simulation, records: &[Position]) -> Result<()> {
        self.acknowledge(records);
        let mut subscription = self.0.take().unwrap();
        let (outcome, subscription) = sim.run(async move { (subscription.commit().await, subscription) });
        self.0 = Some(subscription);
        outcome
    }

    pub fn close(mut self, sim: &mut Simulation) -> Result<()> {
        sim.run(self.0.take().unwrap().close())
    }

    /// Waits for `count` records, commits them, and closes.
    #[track_caller]
    pub fn commit_and_leave(mut self, sim: &mut Simulation, count: usize) {
        let handled = self.take(sim, count);
        self.commit(sim, &handled).unwrap();
        self.close(sim).unwrap();
    }

    pub fn client(&self) -> &Subscription {
        self.0.as_ref().unwrap()
    }
}

pub fn offsets(records: &[Position]) -> Vec<u64> {
    records.iter().map(|record| record.offset).collect()
}

/// A stream of the bare API, as a program in any language would have.
pub struct Bare {
    requests: mpsc::UnboundedSender<api::SubscribeRequest>,
    responses: Option<Streaming<api::SubscribeResponse>>,
}

impl Bare {
    pub fn open(sim: &mut Simulation, node: Host, open: api::Subscription) -> Self {
        let network = sim.network().interface(CLIENTS);
        let (requests, outgoing) = mpsc::unbounded();
        let connect = tower::service_fn(move |_| {
            let network = network.clone();
            async move { network.connect(&format!("node{node}:7400")).await.map(TokioIo::new) }
        });
        let responses = sim.run(async move {
            let channel = Endpoint::from_static("http://node").connect_with_connector_lazy(connect);
            SubscriptionsClient::new(channel).subscribe(outgoing).await.unwrap().into_inner()
        });
        let bare = Self { requests, responses: Some(responses) };
        bare.say(api::SubscribeRequest { open: Some(open), ..Default::default() });
        bare
    }

    pub fn say(&self, request: api::SubscribeRequest) {
        _ = self.requests.unbounded_send(request);
    }

    pub fn acknowledge(&self, held: api::HeldOffset) {
        self.say(api::SubscribeRequest { acknowledge: vec![held], ..Default::default() });
    }

    /// What the node says until it has been silent for a while, or the error with which it ends the stream.
    pub fn hear(&mut self, sim: &mut Simulation) -> Result<Vec<Event>> {
        let mut responses = self.responses.take().unwrap();
        let (heard, responses) = sim.run(async move {
            let mut events = Vec::new();
            let heard = loop {
                match timeout(ms(500), responses.message()).await {
                    Ok(Ok(Some(response))) => events.extend(response.event),
                    Ok(Err(status)) => break Err(Error::from(status)),
                    _ => break Ok(events),
                }
            };
            (heard, responses)
        });
        self.responses = Some(responses);
        heard
    }
}

pub fn pushed(events: &[Event]) -> impl Iterator<Item = &api::Pushed> {
    events.iter().filter_map(|event| if let Event::Records(pushed) = event { Some(pushed) } else { None })
}
