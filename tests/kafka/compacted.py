"""Compacted topics: what a case wrote to one, what should be left of that, and how to have it cleaned."""

import struct
import time
from collections import Counter
from typing import NamedTuple

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from confluent_kafka import KafkaError

import logins
import wire
from harness import reading
from harness.waiting import until

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
TOPIC = 2
SET, DELETE, APPEND, SUBTRACT = range(4)
COMPACT = {"cleanup.policy": "compact"}
# With these, all that a topic holds is soon sealed and cleaned.
EAGER = {"segment.ms": 200, "min.cleanable.dirty.ratio": 0}
PROMPT_CLEANERS = {
    "rangelog": {"cleaner.interval": "100ms", "retention.interval": "100ms"},
    "kafka": {"log.cleaner.backoff.ms": 100, "log.retention.check.interval.ms": 200, "log.initial.task.delay.ms": 0},
}


class Stored(NamedTuple):
    partition: int
    offset: int
    key: str | None
    value: str | None
    timestamp: int
    headers: list[tuple[str, bytes]]


def clusters(tmp_path_factory):
    """Stands in for the fixture `shared_clusters`, with clusters whose cleaners look for work often."""
    return logins.clusters_with(tmp_path_factory, lambda cluster: PROMPT_CLEANERS[cluster.broker])


def now_ms():
    return int(time.time() * 1000)


def encoded(text):
    return None if text is None else text.encode()


def decoded(raw):
    """Bytes that are not UTF-8 are kept, since the keys and values of a changelog are not text."""
    return None if raw is None else raw.decode(errors="surrogateescape")


def stored(cluster, topic):
    return [
        Stored(
            it.partition(), it.offset(), decoded(it.key()), decoded(it.value()), it.timestamp()[1], it.headers() or []
        )
        for it in reading.messages(cluster, topic)
    ]


def latest(records):
    """The last record of each key in each partition, tombstones too, in the order of `stored`."""
    return sorted({(it.partition, it.key): it for it in records}.values())


def lasting(records):
    """What is left once the tombstones have expired. A partition's last record stays, even if it is one."""
    last = {it.partition: it for it in records}
    return [it for it in latest(records) if it.value is not None or it == last[it.partition]]


def has_gaps(records):
    counts = Counter(it.partition for it in records)
    return any(it.offset >= counts[it.partition] for it in records)


def alter(node, topic, settings, operation=SET):
    """Returns the error code."""
    edits = [{"Name": name, "ConfigOperation": operation, "Value": str(value)} for name, value in settings.items()]
    change = {"ResourceType": TOPIC, "ResourceName": topic, "Configs": edits}
    return node.ask("IncrementalAlterConfigs", 1, Resources=[change]).Responses[0].ErrorCode


def roll_kafkas_segments(node, topic):
    """Kafka rolls a segment only for a later batch, but does so before it refuses one that is out of sequence.

    So this rolls without storing anything, in each partition that an idempotent producer wrote to last.
    """
    for partition in node.metadata([topic]).topics[topic][1]:
        end = node.list_offset(topic, wire.LATEST, partition).offset
        if last := node.fetch(topic, end - 1, partition).records:
            producer, epoch = struct.unpack_from(">qh", last, 43)
            late = wire.batch([b""], [now_ms() + 60_000], producer, epoch, sequence=1 << 30, keys=[b""])
            assert node.produce(topic, late, partition).error == KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER


def until_cleaned(cluster, node, topic, is_done):
    """Waits until `is_done` holds for the topic's records, and returns them. With Kafka, `node` must lead the topic."""
    found = []

    def attempt():
        if cluster.broker == "kafka":
            roll_kafkas_segments(node, topic)
        found[:] = stored(cluster, topic)
        return is_done(found)

    try:
        until(f"{topic} is cleaned", attempt)
    except AssertionError as error:
        error.add_note(f"It has {[(it.partition, it.offset, it.key) for it in found]}")
        raise
    return found


class Log:
    """A topic that one idempotent producer writes to, and the records that were acknowledged."""

    def __init__(self, cluster, node, topic):
        self.cluster = cluster
        self.node = node
        self.topic = topic
        self.written = []
        self.producer, _ = node.new_producer()
        self.sequences = Counter()

    def write(self, pairs, partition=0, codec="none"):
        """Stores keys and values as one batch, which it returns. Each record has its own timestamp and headers."""
        builder = DefaultRecordBatchBuilder(
            2, CODECS.index(codec), False, self.producer, 0, self.sequences[partition], 1 << 20
        )
        records = []
        now = now_ms()
        for index, (key, value) in enumerate(pairs):
            number = len(self.written) + index
            # The timestamps go back and forth, so that a survivor may be older than the first of its batch.
            timestamp = now - number * 37 % 100
            headers = [("number", b"%d" % number), ("padding", b"-" * 40)]
            builder.append(index, timestamp, encoded(key), encoded(value), headers)
            records.append(Stored(partition, index, key, value, timestamp, headers))
        batch = bytes(builder.build())
        error, base_offset = self.node.produce(self.topic, batch, partition)
        assert error == 0
        self.sequences[partition] += len(records)
        self.written += [it._replace(offset=base_offset + it.offset) for it in records]
        return batch

    def stored(self):
        return stored(self.cluster, self.topic)

    def alter(self, settings):
        assert alter(self.node, self.topic, settings) == 0

    def until_it_holds(self, expected):
        until_cleaned(self.cluster, self.node, self.topic, lambda found: found == expected)

    def compact(self):
        """Returns once only the last record of each key is left."""
        self.alter(EAGER)
        self.until_it_holds(latest(self.written))

    def end(self, partition=0):
        return self.sequences[partition]
