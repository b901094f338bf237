//! Which range takes a record, and which node writes it, as far as the producer has been told.

use rangelog_protocol::{
    Error, ErrorKind, Result, api,
    elastic::KeySpan,
    routing::{key_hash, range_for_key},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Routes(pub api::Routes);

impl Routes {
    pub fn cluster(&self) -> &str {
        &self.0.cluster_id
    }

    pub fn max_batch_bytes(&self) -> usize {
        self.0.max_batch_bytes as usize
    }

    /// Refuses a record that would take `len_alone` bytes in a batch of its own, if the topic would.
    pub fn check_size(&self, len_alone: usize) -> Result<()> {
        let limit = self.max_batch_bytes();
        if len_alone <= limit {
            return Ok(());
        }
        let why = format!(
            "the record takes {len_alone} bytes, and the topic's max.message.bytes is {limit}; raise that or send less"
        );
        Err(Error::too_large(why, limit as u64))
    }

    pub fn is_elastic(&self) -> bool {
        !self.0.spans.is_empty()
    }

    /// Rises with each change of the topic's ranges, so that stale routes can be told from newer ones.
    pub fn version(&self) -> (u64, usize) {
        let newest = self.0.spans.iter().map(|route| route.range as usize + 1).max();
        (self.0.topic_id, newest.unwrap_or(self.0.primaries.len()))
    }

    /// How many ranges take records.
    pub fn count(&self) -> u32 {
        self.0.spans.len().max(self.0.primaries.len()).max(1) as u32
    }

    /// The range at `index` among those that take records, wrapping around.
    pub fn nth(&self, index: u32) -> u32 {
        self.0.spans.get((index % self.count()) as usize).map_or(index % self.count(), |route| route.range)
    }

    pub fn for_key(&self, key: &[u8]) -> u32 {
        if self.0.spans.is_empty() {
            return range_for_key(key, self.count());
        }
        let hash = key_hash(key);
        self.nth(self.0.spans.partition_point(|route| route.span.unwrap_or_default().last < hash) as u32)
    }

    /// The keys of an active range of an elastic topic.
    pub fn span(&self, range: u32) -> Option<KeySpan> {
        let span = self.0.spans.iter().find(|route| route.range == range)?.span?;
        Some(KeySpan::between(span.first, span.last))
    }

    pub fn primary(&self, range: u32) -> Option<u32> {
        let listed = self.0.primaries.get(range as usize).and_then(|&node| u32::try_from(node).ok());
        listed.or_else(|| self.0.spans.iter().find(|route| route.range == range)?.primary)
    }

    pub fn is_active(&self, range: u32) -> bool {
        if self.0.spans.is_empty() { range < self.count() } else { self.span(range).is_some() }
    }

    /// Whether a record may name this range.
    pub fn check(&self, range: u32, has_key: bool) -> Result<()> {
        let is_elastic = self.is_elastic();
        if is_elastic && has_key {
            Err(ErrorKind::InvalidArgument.error("the topic is elastic, so keys choose the ranges; name none"))
        } else if self.is_active(range) {
            Ok(())
        } else if is_elastic {
            Err(ErrorKind::UnknownRange
                .error(format!("the topic is elastic, and has no active range {range}; name none")))
        } else {
            let last = self.count() - 1;
            Err(ErrorKind::UnknownRange.error(format!("the topic has no range {range}; its ranges are 0 to {last}")))
        }
    }
}
