"""What a topic's settings do to the batches that are produced to it."""

import gzip
import random
import time

import pytest
from confluent_kafka import KafkaError

import specs
import wire

HOUR_MS = 3_600_000
UNDATED = -1
GZIP, ZSTD = 1, 4


@pytest.fixture
def size():
    return 1


def produce(node, topic, batch):
    """The error code, and the indices of the records that are blamed."""
    data = [{"Name": topic, "PartitionData": [{"Records": batch}]}]
    [row] = node.ask("Produce", 9, Acks=-1, TimeoutMs=10_000, TopicData=data).Responses[0].PartitionResponses
    assert all(it.BatchIndexErrorMessage for it in row.RecordErrors)
    return row.ErrorCode, [it.BatchIndex for it in row.RecordErrors]


def dated(*hours_from_now):
    now = int(time.time() * 1000)
    return wire.batch([b"v"] * len(hours_from_now), [now + int(hours * HOUR_MS) for hours in hours_from_now])


def gzipped(batch):
    return specs.with_body(batch, GZIP, gzip.compress(batch[61:]))


@pytest.mark.parametrize("encode", [bytes, gzipped])
def test_a_batch_is_refused_whole_and_each_untimely_record_is_named(node, new_topic, encode):
    limits = {"message.timestamp.before.max.ms": 4 * HOUR_MS, "message.timestamp.after.max.ms": 2 * HOUR_MS}
    topic = new_topic(config=limits)
    assert produce(node, topic, encode(dated(0, -5, 1.5, 3, -3))) == (KafkaError.INVALID_TIMESTAMP, [1, 3])
    assert node.produce(topic, encode(dated(0, -5))).error == KafkaError.INVALID_TIMESTAMP
    assert node.produce(topic, encode(dated(-3, 1.5))) == (0, 0)
    assert node.produce(topic, encode(wire.batch([b"v"], [UNDATED]))) == (0, 2)
    stamping = new_topic(config=limits | {"message.timestamp.type": "LogAppendTime"})
    assert produce(node, stamping, encode(dated(-5, 3))) == (0, [])


@pytest.mark.rangelog_only("Kafka 4 has dropped the setting")
def test_the_older_limit_holds_on_both_sides(node, new_topic):
    topic = new_topic(config={"message.timestamp.difference.max.ms": HOUR_MS})
    assert produce(node, topic, dated(-2, -0.5, 0.5, 2)) == (KafkaError.INVALID_TIMESTAMP, [0, 3])


@pytest.mark.rangelog_only("Kafka names them all")
def test_only_the_first_thousand_untimely_records_are_named(node, new_topic):
    topic = new_topic(config={"message.timestamp.before.max.ms": HOUR_MS})
    assert produce(node, topic, dated(*[-2] * 1001)) == (KafkaError.INVALID_TIMESTAMP, list(range(1000)))


@pytest.mark.parametrize("codec", ["producer", "zstd", "uncompressed"])
def test_each_record_of_a_compressed_batch_is_held_to_the_limit_on_inflating(node, new_topic, codec):
    topic = new_topic(config={"max.decompressed.message.bytes": 1000, "compression.type": codec})
    # A record has seven bytes besides such a value.
    fits, too_large = b"x" * 993, b"x" * 994
    assert produce(node, topic, gzipped(wire.batch([fits, too_large]))) == (KafkaError.INVALID_RECORD, [])
    assert node.produce(topic, gzipped(wire.batch([fits, fits]))) == (0, 0)
    assert node.produce(topic, wire.batch([too_large])) == (0, 2)


@pytest.mark.parametrize(("codec", "code", "levels"), [("gzip", GZIP, [1, 9]), ("zstd", ZSTD, [-5, 19])])
def test_a_higher_level_stores_fewer_bytes(node, new_topic, codec, code, levels):
    words = random.Random(1).choices([f"word{it}" for it in range(300)], k=5000)
    sizes = []
    for level in levels:
        topic = new_topic(config={"compression.type": codec, f"compression.{codec}.level": level})
        assert node.produce(topic, wire.batch([" ".join(words).encode()])) == (0, 0)
        stored = node.fetch(topic, 0).records
        assert wire.batches(stored) == [(0, 1, code)]
        sizes.append(len(stored))
    assert sizes[1] < 0.9 * sizes[0]


def test_more_in_sync_replicas_than_a_topic_has_means_all_of_them(node, new_topic):
    assert node.produce(new_topic(config={"min.insync.replicas": 2}), dated(0)) == (0, 0)
