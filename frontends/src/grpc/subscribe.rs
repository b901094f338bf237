//! The `Subscriptions` service. Each stream has a task of its own, so that a member keeps its lease, and gives up a
//! recalled range, whether or not its client is reading.

use std::pin::pin;

use futures::{StreamExt, stream};
use prost::Message;
use rangelog_access::{Need, Principal, ReadTurn};
use rangelog_broker::Grant;
use rangelog_delivery::{
    Command, Credit, Event, HeldOffset, Joining, Pushed, Subscribe, Subscription, Target, Window, check_group_name,
};
use rangelog_protocol::{
    Error, ErrorKind, Offset, Result,
    access::Permission::Read,
    api::{
        self, read_request, subscribe_response::Event as Wire, subscription::From, subscriptions_server::Subscriptions,
    },
    cursor::Cursor,
};
use tokio::sync::mpsc;
use tonic::{Request, Streaming};

use super::{
    Answer, Frontend,
    answers::{self, Encoded},
    expiring, invalid, isolation, opened, shutting_down,
};
use crate::native::stored;

#[tonic::async_trait]
impl Subscriptions for Frontend {
    type SubscribeStream = answers::Ending<api::SubscribeResponse>;

    async fn subscribe(&self, request: Request<Streaming<api::SubscribeRequest>>) -> Answer<Self::SubscribeStream> {
        let (who, requests) = opened(request);
        let requests = Box::new(requests);
        let frontend = self.clone();
        Ok(answers::streamed(&self.backend.runtime, "subscription", async move |out| {
            let draining = frontend.draining.child_token();
            tokio::select! {
                biased;
                () = draining.cancelled() => Err(shutting_down()),
                expired = expiring::expiry(&who) => Err(expired),
                ended = frontend.serve_subscription(requests, &who, &out) => ended,
            }
        }))
    }
}

impl Frontend {
    async fn serve_subscription(
        &self,
        mut requests: Box<Streaming<api::SubscribeRequest>>,
        who: &Principal,
        out: &mpsc::Sender<Box<Encoded>>,
    ) -> Result<()> {
        // Boxed, as is the opening, so that an idle stream does not keep the memory that it took.
        let mut first = Box::new(Box::pin(requests.message()).await?.unwrap_or_default());
        let open = first.open.as_ref().ok_or_else(|| invalid("a subscription's first message must have `open`"))?;
        let topic = open.topic.clone();
        let group = open.membership.as_ref().map(|it| it.group.clone());
        let needs = [Need::Topic(Read, &topic), group.as_ref().map_or(Need::Login, |group| Need::Group(Read, group))];

        let opening = Box::pin(self.open(first.open.take().unwrap_or_default(), who, out));
        let Some((mut subscription, mut translator)) = who.while_allowed(&needs, opening).await? else { return Ok(()) };
        let commands = stream::iter([command(*first)]).chain(requests.map(|request| command(request?)));
        let turn = ReadTurn::default();
        let translate = |event, memory| {
            let event = translator.translate(event);
            if let Wire::Records(records) = &event {
                turn.charge(who, || records.encoded_len());
            }
            encoded(event, memory)
        };
        who.while_allowed(&needs, pin!(subscription.run(commands, out, translate, || turn.allowance(who)))).await
    }

    /// Opens the subscription. Gives `None` if the client went away while it waited for the topic.
    async fn open(
        &self,
        mut open: api::Subscription,
        who: &Principal,
        out: &mpsc::Sender<Box<Encoded>>,
    ) -> Result<Option<(Box<Subscription>, Translator)>> {
        let window = Window::new(open.window_records, open.window_bytes)?;
        let has_cursor = matches!(open.from, Some(From::Cursor(_)));
        let target = target(open.membership.take(), open.range, has_cursor, who)?;
        if open.uncommitted && matches!(target, Target::Group(_)) {
            return Err(invalid("a group reads only committed records; ask for either `uncommitted` or a group"));
        }
        self.backend.cluster.readiness()?;

        // A cursor can only be of a topic that has existed.
        if open.wait_for_topic && !has_cursor && self.lacks(&open.topic).await? {
            _ = out.send(encoded(Wire::Waiting(api::Notice {}), Grant::default())).await;
            tokio::select! {
                biased;
                () = out.closed() => return Ok(None),
                created = self.backend.delivery.await_topic(&open.topic) => created?,
            };
            open.from = None;
        }
        let from = open.from.map(|from| match from {
            From::Cursor(cursor) => read_request::From::Cursor(cursor),
            From::Edge(edge) => read_request::From::Edge(edge),
            From::Timestamp(timestamp) => read_request::From::Timestamp(timestamp),
            From::Offset(offset) => read_request::From::Offset(offset),
        });
        let read = api::ReadRequest {
            topic: open.topic,
            from,
            range: open.range,
            uncommitted: open.uncommitted,
            ..Default::default()
        };
        let (topic, start) = Box::pin(self.backend.starting_cursor(&read)).await?;
        if let Some(range) = open.range {
            rangelog_broker::range_id(&topic, range)?;
        }
        if let (Some(range), Some(read_request::From::Offset(offset))) = (open.range, read.from) {
            let end = Box::pin(self.backend.reads.end_offsets(&topic, &[range])).await.remove(0)?;
            if offset > end.0 {
                return Err(Error::past_end(Offset(offset), end).in_range(&topic.name, range));
            }
        }

        // In a group, the cursor follows the group's positions, which arrive as each range is assigned.
        let mut cursor = if matches!(target, Target::Group(_)) { start.at_start() } else { start.clone() };
        let request = Subscribe {
            topic,
            start,
            target,
            window,
            isolation: isolation(open.uncommitted),
            wants_batches: open.batches,
            reports_end: open.report_end,
        };
        let subscription = Box::new(Box::pin(self.backend.delivery.subscribe(request)).await?);
        cursor.set_passes(subscription.passes());
        Ok(Some((subscription, Translator { cursor, omits_cursors: open.omit_cursors })))
    }

    async fn lacks(&self, topic: &str) -> Result<bool> {
        // The topic may have been deleted, or created, through another node just now.
        Box::pin(self.backend.catch_up()).await;
        match Box::pin(self.backend.topics.get(topic)).await {
            Err(error) if error.kind() == ErrorKind::UnknownTopic => Ok(true),
            found => found.map(|_| false),
        }
    }
}

/// Boxed, since a channel makes room for 32 at once.
fn encoded(event: Wire, memory: Grant) -> Box<Encoded> {
    Box::new(Encoded::new(&api::SubscribeResponse { event: Some(event) }, memory))
}

fn target(
    membership: Option<api::Membership>,
    range: Option<u32>,
    has_cursor: bool,
    who: &Principal,
) -> Result<Target> {
    let Some(api::Membership { group, replaces, resume, host }) = membership else {
        return Ok(range.map_or(Target::All, Target::Range));
    };
    check_group_name(&group)?;
    if range.is_some() {
        return Err(invalid("a group assigns ranges itself; name either a range or a group"));
    }
    let host = if host.is_empty() { who.address().to_string() } else { host };
    let replaces = Some(replaces).filter(|name| !name.is_empty());
    let resume = resume.into_iter().map(held).collect();
    Ok(Target::Group(Joining { group, host, replaces, resume, has_cursor }))
}

fn command(api::SubscribeRequest { open, credit, acknowledge, release }: api::SubscribeRequest) -> Result<Command> {
    if open.is_some() {
        return Err(invalid("only a subscription's first message may have `open`; use another stream"));
    }
    let api::Credit { records, bytes } = credit.unwrap_or_default();
    let [acknowledge, release] = [acknowledge, release].map(|list| list.into_iter().map(held).collect());
    Ok(Command { credit: Credit { records, bytes }, acknowledge, release })
}

pub(super) fn held(api::HeldOffset { range, grant, offset }: api::HeldOffset) -> HeldOffset {
    HeldOffset { range, grant, offset: Offset(offset) }
}

/// Translates events into the API's messages, and keeps the cursor just past all that it has translated.
struct Translator {
    cursor: Cursor,
    omits_cursors: bool,
}

impl Translator {
    fn translate(&mut self, event: Event) -> Wire {
        let held = |HeldOffset { range, grant, offset }| api::HeldOffset { range, grant, offset: offset.0 };
        match event {
            Event::Opened { member, resumed } => Wire::Opened(api::Opened {
                cursor: self.cursor.to_string(),
                member: member.unwrap_or_default(),
                resumed,
            }),
            Event::Pushed(pushed) => Wire::Records(self.records(pushed)),
            Event::Moved { left, entered } => {
                if let Some(frontier) = self.cursor.frontier_mut() {
                    left.iter().for_each(|range| _ = frontier.remove(range));
                    frontier.extend(entered.iter().copied());
                }
                let entered = entered.into_iter().map(|(range, offset)| api::Position { range, offset: offset.0 });
                Wire::Moved(api::Moved { left, entered: entered.collect() })
            }
            Event::CaughtUp => Wire::CaughtUp(api::Notice {}),
            Event::Assigned(at) => {
                self.cursor.set_position(at.range, at.offset);
                Wire::Assigned(held(at))
            }
            Event::Recalled(at) => Wire::Recalled(held(at)),
            Event::Revoked(at) => Wire::Revoked(held(at)),
            Event::Committed(at) => Wire::Committed(held(at)),
            Event::Refused(at, error) => {
                Wire::Refused(api::Refusal { acknowledgement: Some(held(at)), error: Some(error.into()) })
            }
            Event::Skipped(range, offsets) => {
                self.cursor.set_position(range, offsets.end);
                Wire::Skipped(api::Skipped { range, start: offsets.start.0, end: offsets.end.0 })
            }
        }
    }

    fn records(&mut self, Pushed { range, grant, from, next, batches, records, cost }: Pushed) -> api::Pushed {
        self.cursor.set_position(range, next);
        api::Pushed {
            range,
            grant,
            offset: from.0,
            next: next.0,
            records: records.into_iter().map(|(offset, record)| stored(range, offset, record)).collect(),
            batches: batches.iter().map(|batch| batch.bytes().clone()).collect(),
            cost: Some(api::Credit { records: cost.records, bytes: cost.bytes }),
            cursor: if self.omits_cursors { String::new() } else { self.cursor.to_string() },
        }
    }
}
