//! Decides which batches a request of plain records becomes, and what its answer is.

use std::collections::BTreeMap;

use rangelog_broker::Appended;
use rangelog_delivery::Instance;
use rangelog_protocol::{
    Error, ErrorKind, Result, api,
    batch::{Batch, BatchBuilder, Header, MAX_HEADERS, Record, Sequence},
    routing::{range_for_key, range_for_sequence},
    topic::{TopicSettings, keyless_refusal},
};

use super::{check_range, instance_of, invalid};

/// A request with nothing wrong in itself.
pub(super) struct Checked {
    request_id: u64,
    records: Vec<Record>,
    pub range: Option<u32>,
    sequence: Option<Sequence>,
    /// Chooses the range for keyless records if there is no sequence to do so.
    random: u64,
}

/// The answer to a request, with each offset still counted from the start of its batch.
pub(super) struct PendingResponse(api::ProduceResponse);

impl Checked {
    pub(super) fn new(request: api::ProduceRequest, now_ms: i64, random: u64) -> Result<Self> {
        let api::ProduceRequest { topic: _, records, range, sequence, request_id, transactor } = request;
        if records.is_empty() {
            return Err(invalid("the request has no records; send at least one"));
        }
        let records = records.into_iter().enumerate().map(|(index, record)| {
            checked_record(record, now_ms).map_err(|error| error.context(format_args!("records[{index}]")))
        });
        let records = records.collect::<Result<_>>()?;
        let sequence = match transactor {
            Some(transactor) => Some(sequence_in_transaction(instance_of(&transactor)?, sequence)?),
            None => sequence.map(checked_sequence).transpose()?,
        };
        Ok(Self { request_id, records, range, sequence, random })
    }

    /// The request's id, and all of its records as one batch.
    pub(super) fn into_batch(self) -> (u64, Batch) {
        (self.request_id, Batch::of(&self.records, self.sequence))
    }

    /// The producer, if it sends only this request and leaves the ranges to its keys.
    pub(super) fn sole_producer(&self) -> Option<i64> {
        self.sequence
            .filter(|it| *it == Sequence::of_one_request(it.producer) && self.range.is_none())
            .map(|it| it.producer)
    }

    /// Whether an attempt that was divided among so many ranges could have left these numbers of records in some of
    /// them.
    pub(super) fn could_leave(&self, ranges: u32, shares: &BTreeMap<u32, u32>) -> bool {
        let mut counts = BTreeMap::<u32, u32>::new();
        self.routes(ranges).for_each(|range| *counts.entry(range).or_default() += 1);
        shares.iter().all(|(range, records)| counts.get(range) == Some(records))
    }

    fn routes(&self, ranges: u32) -> impl Iterator<Item = u32> {
        let keyless = match self.sequence {
            Some(sequence) => range_for_sequence(sequence, ranges),
            None => (self.random % u64::from(ranges)) as u32,
        };
        self.records.iter().map(move |record| record.key.as_ref().map_or(keyless, |key| range_for_key(key, ranges)))
    }

    /// A batch for each range that takes a record. It fails if the topic would refuse any of them.
    pub(super) fn divide(
        &self,
        topic: &str,
        ranges: u32,
        settings: &TopicSettings,
    ) -> Result<(Vec<(u32, Batch)>, PendingResponse)> {
        // Checked here too, so that no range stores its part of a request that another refuses.
        if settings.batch_rules.needs_keys && self.records.iter().any(|record| record.key.is_none()) {
            return Err(keyless_refusal(topic));
        }
        let named = self.range.map(|range| check_range(topic, range, ranges)).transpose()?;
        let mut builders = BTreeMap::new();
        let mut positions = Vec::with_capacity(self.records.len());
        for (record, range) in self.records.iter().zip(self.routes(ranges)) {
            let range = named.unwrap_or(range);
            let builder = builders.entry(range).or_insert_with(|| BatchBuilder::with_capacity(0));
            let len = builder.len_with(record);
            let limit = settings.max_message_bytes;
            if len as u64 > limit {
                let why = format!(
                    "the records for range {range} take at least {len} bytes, and the max.message.bytes of topic \
                     {topic} is {limit}; send less at a time, or raise it"
                );
                return Err(Error::too_large(why, limit));
            }
            positions.push(api::Position { range, offset: builder.count().into() });
            builder.push(record);
        }
        let batches = builders.into_iter().map(|(range, builder)| (range, builder.finish(self.sequence))).collect();
        let response = api::ProduceResponse { request_id: self.request_id, positions, ..Default::default() };
        Ok((batches, PendingResponse(response)))
    }
}

fn checked_record(record: api::Record, now_ms: i64) -> Result<Record> {
    let api::Record { key, value, headers, timestamp } = record;
    if let Some(timestamp @ ..0) = timestamp {
        return Err(invalid(format!("the timestamp {timestamp} is negative; give milliseconds since 1970, or none")));
    }
    if headers.len() > MAX_HEADERS {
        return Err(invalid(format!("it has {} headers; send at most {MAX_HEADERS}", headers.len())));
    }
    let headers = headers.into_iter().map(|api::Header { name, value }| Header { name, value }).collect();
    Ok(Record { timestamp: timestamp.unwrap_or(now_ms), key, value, headers })
}

/// An id of 0 is refused because it is what a client sends that forgot to draw one, and all of those would collide.
fn checked_sequence(api::Sequence { producer_id, number }: api::Sequence) -> Result<Sequence> {
    if producer_id < 1 || number < 0 {
        let why = "a sequence needs a producer_id drawn at random from 1 to 2^63 - 1, and a number from 0 up";
        return Err(invalid(why));
    }
    Ok(Sequence { producer: producer_id, epoch: Sequence::DIVIDED_EPOCH, first: number })
}

/// The id must be 0, so that a node which is too old to know `transactor` refuses the request, and does not store it.
fn sequence_in_transaction(Instance { producer, epoch }: Instance, given: Option<api::Sequence>) -> Result<Sequence> {
    match given {
        Some(api::Sequence { producer_id: 0, number: first @ 0.. }) => Ok(Sequence { producer, epoch, first }),
        _ => {
            Err(invalid("in a transaction, a request needs a sequence with a producer_id of 0, and a number from 0 up"))
        }
    }
}

impl PendingResponse {
    /// The answer, given what became of each range's batch. Only a request that stored nothing may say so.
    pub(super) fn complete(self, outcomes: BTreeMap<u32, Result<Appended>>) -> Result<api::ProduceResponse> {
        let failures = || outcomes.values().filter_map(|outcome| outcome.as_ref().err());
        let worst = failures().find(|error| error.kind() == ErrorKind::OutcomeUnknown).or_else(|| failures().next());
        if let Some(error) = worst {
            return Err(match outcomes.len() - failures().count() {
                0 => error.clone(),
                // No retry could overcome this, and this attempt has stored nothing.
                _ if failures().all(|it| it.kind() == ErrorKind::OutOfSequence)
                    && outcomes.values().flatten().all(|it| it.duplicate) =>
                {
                    error.clone()
                }
                stored => ErrorKind::OutcomeUnknown
                    .error(format!("only {stored} of {} ranges stored their records: {error}", outcomes.len())),
            });
        }
        let mut response = api::ProduceResponse { duplicate: true, ..self.0 };
        for position in &mut response.positions {
            let appended = outcomes[&position.range].as_ref().map_err(Error::clone)?;
            position.offset += appended.offset().expect("it was sent to a range of a partitioned topic").0;
            response.duplicate &= appended.duplicate;
        }
        Ok(response)
    }
}

#[cfg(test)]
mod tests {
    use rangelog_broker::Placement;
    use rangelog_protocol::Offset;

    use super::*;

    fn request(keys: &[Option<&'static str>]) -> api::ProduceRequest {
        let records = keys.iter().map(|key| api::Record { key: key.map(Into::into), ..Default::default() });
        api::ProduceRequest { records: records.collect(), ..Default::default() }
    }

    fn divided(request: api::ProduceRequest, random: u64) -> Result<(Vec<(u32, Batch)>, PendingResponse)> {
        Checked::new(request, 1, random)?.divide("t", 1000, &TopicSettings::default())
    }

    /// The keys go to ranges 340, 107 and 340.
    fn answer(range_107: Result<u64, ErrorKind>, range_340: Result<u64, ErrorKind>) -> Result<api::ProduceResponse> {
        let (_, pending) = divided(request(&[Some("21"), Some("abc"), Some("21")]), 0).unwrap();
        let outcome = |outcome: Result<u64, ErrorKind>| {
            outcome
                .map(|base| Appended { placement: Placement::At(Offset(base)), duplicate: false, stamp: None })
                .map_err(|kind| kind.error("why"))
        };
        pending.complete([(107, outcome(range_107)), (340, outcome(range_340))].into())
    }

    #[test]
    fn each_record_learns_its_own_position_in_the_order_of_the_request() {
        let positions = answer(Ok(70), Ok(5)).unwrap().positions.into_iter().map(|at| (at.range, at.offset));
        assert_eq!(Vec::from_iter(positions), [(340, 5), (107, 70), (340, 6)]);
    }

    #[test]
    fn only_a_request_that_stored_nothing_is_reported_as_refused() {
        use ErrorKind::{DiskFull, OutcomeUnknown};
        assert_eq!(answer(Err(DiskFull), Err(DiskFull)).unwrap_err().kind(), DiskFull);
        assert_eq!(answer(Err(DiskFull), Ok(5)).unwrap_err().kind(), OutcomeUnknown);
        assert_eq!(answer(Err(DiskFull), Err(OutcomeUnknown)).unwrap_err().kind(), OutcomeUnknown);
    }

    #[test]
    fn keyless_records_go_the_same_way_on_a_retry_and_spread_otherwise() {
        let range =
            |sequence, random| divided(api::ProduceRequest { sequence, ..request(&[None]) }, random).unwrap().0[0].0;
        let sequence = Some(api::Sequence { producer_id: 9, number: 4 });
        assert_eq!(range(sequence, 1), range(sequence, 2));
        assert_ne!(range(None, 1), range(None, 2));
    }

    #[test]
    fn one_bad_part_refuses_the_whole_request() {
        let kind = |spoil: fn(&mut api::ProduceRequest)| {
            let mut request = request(&[Some("21"), Some("abc")]);
            spoil(&mut request);
            divided(request, 0).err().map(|error| error.kind())
        };
        assert_eq!(kind(|it| it.records.clear()), Some(ErrorKind::InvalidArgument));
        assert_eq!(kind(|it| it.records[1].timestamp = Some(-1)), Some(ErrorKind::InvalidArgument));
        assert_eq!(kind(|it| it.sequence = Some(Default::default())), Some(ErrorKind::InvalidArgument));
        assert_eq!(kind(|it| it.range = Some(1000)), Some(ErrorKind::UnknownRange));
        assert_eq!(kind(|it| it.records[1].value = Some(vec![0; 8 << 20].into())), Some(ErrorKind::RecordTooLarge));
    }
}
