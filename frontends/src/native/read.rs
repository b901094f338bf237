//! Turns a request's starting point into a cursor, and a cursor into positions for the broker to read.

use std::{sync::Arc, time::Duration};

use rangelog_access::{Principal, ReadTurn};
use rangelog_broker::ReadRequest;
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{
    Error, ErrorKind, Offset, Result,
    api::{self, read_request::From},
    cursor::Cursor,
    elastic::Frontier,
};
use tokio::time::Instant;

use super::{
    cluster_id, invalid, isolation,
    page::{Page, Part},
    selected_ranges,
};
use crate::Backend;

const DEFAULT_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 16 << 20;
/// The longest that a read or a take waits for records.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(60);
/// A throttled read waits at least this long before it gives up, so that its client does not spin.
const LEAST_WAIT: Duration = Duration::from_secs(1);

impl Backend {
    /// A page, and how many bytes the request and its user's quota allow for it.
    pub(crate) async fn read_page(
        &self,
        who: &Principal,
        turn: &ReadTurn,
        request: &api::ReadRequest,
    ) -> Result<(Page, usize)> {
        let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);

        let (mut topic, mut cursor) = self.starting_cursor(request).await?;
        let Some(allowance) = turn.wait(who, Some(giving_up(deadline))).await else {
            return Ok((Page::throttled(cursor), 0));
        };
        let max_bytes = max_bytes(request).min(allowance);
        loop {
            let (page, fresh) = self.fetch_once(request, &topic, &mut cursor, max_bytes, deadline).await?;
            match page {
                Some(page) => return Ok((page, max_bytes)),
                None => topic = fresh,
            }
        }
    }

    /// One read, and the topic as it is afterwards. There is no page if a change to the topic or to `cursor` calls for
    /// another read.
    async fn fetch_once(
        &self,
        request: &api::ReadRequest,
        topic: &Arc<Topic>,
        cursor: &mut Cursor,
        max_bytes: usize,
        deadline: Instant,
    ) -> Result<(Option<Page>, Arc<Topic>)> {
        let Plan { cursor: advanced, positions, is_complete } =
            plan(&self.cluster.metadata(), topic, cursor, request.range)?;
        let wait = deadline.saturating_duration_since(Instant::now());
        let passes = Some(cursor.passes());
        let read = ReadRequest {
            topic: topic.clone(),
            positions: positions.clone(),
            passes,
            isolation: isolation(request.uncommitted),
            max_bytes,
            wait,
        };
        let read = self.reads.read(read).await?;
        assert_eq!(read.ranges.len(), positions.len(), "a range with no outcome would count as read to its end");

        let is_at_start = |range| cursor.frontier().map_or(cursor.position(range).is_none(), Frontier::is_empty);
        let lost_a_race_with_retention = positions.iter().zip(&read.ranges).any(|(&(range, _), outcome)| {
            let is_gone = |error: &Error| {
                (is_at_start(range) && error.log_start().is_some()) || read.topic.ranges.get(range).is_none()
            };
            outcome.as_ref().is_err_and(is_gone)
        });
        let lost_a_race_with_compaction = read.ranges.iter().any(Result::is_err) && self.renew(&read.topic, cursor);
        if lost_a_race_with_retention || lost_a_race_with_compaction {
            return Ok((None, read.topic));
        }
        let mut outcomes = positions.iter().zip(&read.ranges);
        let has_moved = outcomes.any(|(&(_, from), outcome)| outcome.as_ref().is_ok_and(|read| read.next > from));
        // The children of a range that an open transaction holds back have nothing for a reader yet.
        let is_sealed = |range| topic.lineage.as_ref().is_some_and(|lineage| lineage.end_of(range).is_some());
        let mut sealed = positions.iter().zip(&read.ranges).filter(|((range, _), _)| is_sealed(*range)).peekable();
        let is_held = sealed.peek().is_some() && sealed.all(|(_, read)| read.as_ref().is_ok_and(|read| read.is_held));
        let is_complete = is_complete || is_held;
        let has_grown = request.range.is_none() && read.topic.ranges.made() > topic.ranges.made();
        let parts = positions.into_iter().zip(read.ranges).map(|((range, from), read)| Part { range, from, read });
        let page = Page::new(advanced, parts)?;
        if has_grown || !is_complete {
            // Only a forged cursor stays short of the active ranges with nothing to read.
            let stuck = || ErrorKind::InvalidCursor.error("the cursor leaves out some keys; read from the start");
            return match page.with_ranges_unread() {
                Ok(page) => Ok((Some(page), read.topic)),
                Err(past_gaps) if has_moved => {
                    *cursor = past_gaps;
                    Ok((None, read.topic))
                }
                Err(_) if read.topic.lineage == topic.lineage && !has_grown => Err(stuck()),
                Err(_) => Ok((None, read.topic)),
            };
        }
        Ok((Some(page), read.topic))
    }

    pub(crate) async fn starting_cursor(&self, request: &api::ReadRequest) -> Result<(Arc<Topic>, Cursor)> {
        if let Some(From::Cursor(text)) = &request.from {
            return self.resume(request, text.parse()?).await;
        }
        // The start and the end are those of the topic as it is now, whichever node changed it last.
        self.catch_up().await;
        let topic = self.topic_with_range(&request.topic, request.range).await?;
        let metadata = self.cluster.metadata();
        let ranges = selected_ranges(&topic, request.range)?;
        let lineage = topic.lineage.as_ref().filter(|_| request.range.is_none());
        let at = |offsets: Vec<Offset>| Frontier::from_iter(ranges.iter().copied().zip(offsets));
        let isolation = isolation(request.uncommitted);
        let positions = match (&request.from, lineage) {
            (&Some(From::Edge(edge)), _) if api::Edge::try_from(edge).is_err() => {
                return Err(invalid(format!("edge {edge} is unknown; use EDGE_START or EDGE_END")));
            }
            (&Some(From::Edge(edge)), lineage) if edge == api::Edge::End as i32 => match lineage {
                Some(lineage) => self.reads.frontier_at_end(&topic, lineage, isolation).await?,
                None => self.reads.ends_by_number(&topic, &ranges, isolation).await?,
            },
            (&Some(From::Timestamp(time)), Some(lineage)) => self.reads.frontier_at_time(&topic, lineage, time).await?,
            (&Some(From::Timestamp(time)), None) => at(self.reads.offsets_for_time(&topic, &ranges, time).await?),
            (Some(From::Offset(_)), _) if request.range.is_none() => {
                return Err(invalid("an offset means something only within one range; name the range too"));
            }
            (&Some(From::Offset(offset)), _) => at(vec![Offset(offset)]),
            _ => Frontier::new(),
        };
        let cluster = cluster_id(&metadata)?;
        let mut cursor = match (topic.lineage.is_some(), request.range) {
            (true, None) => Cursor::lineal(cluster, topic.id, positions),
            (true, Some(range)) => {
                let next = positions.get(&range).copied().unwrap_or_else(|| metadata.start_of(&topic, range));
                Cursor::alone(cluster, topic.id, range, next)
            }
            (false, _) => {
                let mut cursor = Cursor::new(cluster, topic.id);
                positions.into_iter().for_each(|(range, offset)| cursor.set_position(range, offset));
                cursor
            }
        };
        cursor.set_passes(metadata.passes(topic.id));
        Ok((topic, cursor))
    }

    async fn resume(&self, request: &api::ReadRequest, mut cursor: Cursor) -> Result<(Arc<Topic>, Cursor)> {
        let check = |topic: &Topic| {
            let metadata = self.cluster.metadata();
            cursor.check(cluster_id(&metadata)?, topic.id, &topic.name, topic.ranges.made() as usize)?;
            cursor.check_passes(metadata.passes(topic.id))
        };
        let mut topic = self.topic_with_range(&request.topic, request.range).await?;
        if check(&topic).is_err() {
            // The cursor may come from a node that has newer metadata.
            self.cluster.refresh().await?;
            topic = self.topics.get(&request.topic).await?;
            check(&topic)?;
        }
        cursor.check_scope(topic.lineage.is_some(), request.range)?;
        self.renew(&topic, &mut cursor);
        Ok((topic, cursor))
    }

    /// Raises a cursor's passes if it needs none of the tombstones that were cleaned since, and says whether it did.
    fn renew(&self, topic: &Topic, cursor: &mut Cursor) -> bool {
        let metadata = self.cluster.metadata();
        let before = cursor.passes();
        let Some(topic) = metadata.topic_by_id(topic.id).filter(|_| before < metadata.passes(topic.id)) else {
            return false;
        };
        let finished = topic.lineage.as_ref().zip(cursor.frontier()).map(|(lineage, it)| lineage.positions(it));
        let position = |range| cursor.position(range).or_else(|| finished.as_ref()?.get(&range).copied());
        // A cursor that has no frontier yet has read nothing, even if retention has removed ranges.
        let is_unused = cursor.frontier().is_some_and(Frontier::is_empty);
        let passes =
            if is_unused { metadata.passes(topic.id) } else { metadata.renewed_passes(topic.id, before, position) };
        cursor.set_passes(passes);
        passes > before
    }
}

/// What one read asks the broker for.
struct Plan {
    /// The request's cursor, moved on from the ranges of an elastic topic that it had finished.
    cursor: Cursor,
    positions: Vec<(u32, Offset)>,
    /// False if `positions` stops short of some of the active ranges that the request covers.
    is_complete: bool,
}

fn plan(metadata: &Metadata, topic: &Topic, cursor: &Cursor, range: Option<u32>) -> Result<Plan> {
    let mut cursor = cursor.clone();
    let mut is_complete = true;
    let ranges = match topic.lineage.as_ref().zip(cursor.frontier_mut()).filter(|_| range.is_none()) {
        Some((lineage, frontier)) => {
            if frontier.is_empty() {
                *frontier = lineage.beginning(|range| metadata.start_of(topic, range));
            }
            lineage.advance(frontier).map_err(|error| error.context(format_args!("topic {}", topic.name)))?;
            is_complete = lineage.active().all(|(range, _)| frontier.contains_key(&range));
            frontier.iter().filter(|&(&range, &next)| lineage.has_more(range, next)).map(|(&range, _)| range).collect()
        }
        None => selected_ranges(topic, range)?,
    };
    let position = |range| (range, cursor.position(range).unwrap_or_else(|| metadata.start_of(topic, range)));
    Ok(Plan { positions: cursor.serving_order(ranges).into_iter().map(position).collect(), cursor, is_complete })
}

fn max_bytes(request: &api::ReadRequest) -> usize {
    if request.max_bytes == 0 { DEFAULT_BYTES } else { MAX_BYTES.min(request.max_bytes as usize) }
}

/// When a throttled read that was to wait until `deadline` gives up.
pub(crate) fn giving_up(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + LEAST_WAIT)
}
