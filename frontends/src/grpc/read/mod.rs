//! Turns a request's starting place into a cursor, and a cursor into positions for the broker to read.

mod page;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use rangelog_broker::ReadRequest;
use rangelog_cluster::Topic;
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    api::{self, read_request::From},
    cursor::Cursor,
};
use tokio::time::Instant;

pub(super) use self::page::stored;
use self::page::{Page, Part};
use super::{Frontend, check_range, cluster_id, invalid, range_count, selected_ranges, shutting_down, start_of};

const DEFAULT_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 16 << 20;
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Seeks by time that one request makes at once. They share their probes.
const SEEKS_AT_ONCE: usize = 64;

impl Frontend {
    pub(super) async fn read_records(&self, request: api::ReadRequest) -> Result<api::ReadResponse> {
        let page = self.fetch(&request).await?;
        let is_compressed = page.is_compressed();
        let decode = move || page.into_records(max_bytes(&request), request.max_records);
        // Inflating may take long enough to delay heartbeats.
        if is_compressed { self.broker.runtime().blocking(decode).await } else { decode() }
    }

    pub(super) async fn fetch(&self, request: &api::ReadRequest) -> Result<Page> {
        let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);
        let fetching = async {
            let (mut topic, cursor) = self.starting_place(request).await?;
            loop {
                let (page, fresh) = self.fetch_once(request, &topic, &cursor, deadline).await?;
                match page {
                    Some(page) => return Ok(page),
                    None => topic = fresh,
                }
            }
        };
        self.draining.child_token().run_until_cancelled(fetching).await.unwrap_or_else(|| Err(shutting_down()))
    }

    /// One read, and the topic as it is afterwards. There is no page if a change to the topic calls for another read.
    async fn fetch_once(
        &self,
        request: &api::ReadRequest,
        topic: &Arc<Topic>,
        cursor: &Cursor,
        deadline: Instant,
    ) -> Result<(Option<Page>, Arc<Topic>)> {
        let metadata = self.broker.cluster().metadata();
        let order: Vec<u32> = match request.range {
            Some(range) => vec![check_range(&topic.name, range, range_count(topic))?],
            None => cursor.serving_order(range_count(topic)).collect(),
        };
        let position = |range| cursor.position(range).unwrap_or_else(|| start_of(&metadata, topic, range));
        let positions: Vec<_> = order.into_iter().map(|range| (range, position(range))).collect();
        let wait = deadline.saturating_duration_since(Instant::now());
        let read =
            ReadRequest { topic: topic.clone(), positions: positions.clone(), max_bytes: max_bytes(request), wait };
        let read = self.broker.read(read).await?;

        let metadata = self.broker.cluster().metadata();
        let lost_a_race_with_retention = positions.iter().zip(&read.ranges).any(|(&(range, from), read)| {
            read.as_ref().is_err_and(|error| error.kind() == ErrorKind::OffsetOutOfRange)
                && cursor.position(range).is_none()
                && from < start_of(&metadata, topic, range)
        });
        if lost_a_race_with_retention {
            return Ok((None, read.topic));
        }
        let has_grown = request.range.is_none() && range_count(&read.topic) > range_count(topic);
        let parts = positions.into_iter().zip(read.ranges).map(|((range, from), read)| Part { range, from, read });
        let page = Page::new(cursor.clone(), parts)?;
        Ok((if has_grown { page.with_ranges_unread() } else { Some(page) }, read.topic))
    }

    pub(super) async fn starting_place(&self, request: &api::ReadRequest) -> Result<(Arc<Topic>, Cursor)> {
        if let Some(From::Cursor(text)) = &request.from {
            return self.resume(request, text.parse()?).await;
        }
        // The start and the end are those of the topic as it is now, whichever node changed it last.
        self.catch_up().await;
        let topic = self.topic_with_range(&request.topic, request.range).await?;
        let ranges = selected_ranges(&topic, request.range)?;
        let offsets = match request.from {
            Some(From::Edge(edge)) if edge == api::Edge::End as i32 => {
                self.broker.end_offsets(&topic, &ranges).await.into_iter().collect::<Result<_>>()?
            }
            Some(From::Edge(edge)) if api::Edge::try_from(edge).is_err() => {
                return Err(invalid(format!("edge {edge} is unknown; use EDGE_START or EDGE_END")));
            }
            Some(From::Timestamp(timestamp)) => {
                let seeks =
                    stream::iter(ranges.clone()).map(|range| self.broker.offset_for_time(&topic, range, timestamp));
                seeks.buffered(SEEKS_AT_ONCE).try_collect().await?
            }
            Some(From::Offset(_)) if request.range.is_none() => {
                return Err(invalid("an offset means something only within one range; name the range too"));
            }
            Some(From::Offset(offset)) => vec![Offset(offset)],
            _ => Vec::new(),
        };
        let mut cursor = Cursor::new(cluster_id(&self.broker.cluster().metadata())?, topic.id);
        ranges.into_iter().zip(offsets).for_each(|(range, offset)| cursor.set_position(range, offset));
        Ok((topic, cursor))
    }

    async fn resume(&self, request: &api::ReadRequest, cursor: Cursor) -> Result<(Arc<Topic>, Cursor)> {
        let check = |topic: &Topic| {
            cursor.check(cluster_id(&self.broker.cluster().metadata())?, topic.id, &topic.name, topic.ranges.len())
        };
        let mut topic = self.topic_with_range(&request.topic, request.range).await?;
        if check(&topic).is_err() {
            // The cursor may come from a node that has newer metadata.
            self.broker.cluster().refresh().await?;
            topic = self.broker.topic(&request.topic).await?;
            check(&topic)?;
        }
        Ok((topic, cursor))
    }
}

fn max_bytes(request: &api::ReadRequest) -> usize {
    if request.max_bytes == 0 { DEFAULT_BYTES } else { MAX_BYTES.min(request.max_bytes as usize) }
}
