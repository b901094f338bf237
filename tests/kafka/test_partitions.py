"""Produce and Fetch at their edges, through nodes that lead the partition and nodes that do not."""

import time

import pytest

from specs import resigned
from wire import EARLIEST, LATEST, batch, batches, pack

OFFSET_OUT_OF_RANGE, UNKNOWN_TOPIC, NOT_LEADER, MESSAGE_TOO_LARGE, INVALID_REQUIRED_ACKS = 1, 3, 6, 10, 21
OUT_OF_ORDER_SEQUENCE, INVALID_PRODUCER_EPOCH, INVALID_RECORD = 45, 47, 87

pytestmark = pytest.mark.any_node


def produce_to_each(node, topic, records):
    data = [{"Name": topic, "PartitionData": [{"Index": at, "Records": it} for at, it in enumerate(records)]}]
    rows = node.ask("Produce", 9, Acks=-1, TimeoutMs=60_000, TopicData=data).Responses[0].PartitionResponses
    return [row.ErrorCode for row in sorted(rows, key=lambda row: row.Index)]


def fetch_from_each(node, topic, partitions, each=1 << 20, **limits):
    """How many batches each partition gives, from its start."""
    wanted = [
        {"Topic": topic, "Partitions": [{"Partition": at, "PartitionMaxBytes": each} for at in range(partitions)]}
    ]
    rows = node.ask("Fetch", 12, Topics=wanted, **limits).Responses[0].Partitions
    assert [row.ErrorCode for row in rows] == [0] * partitions
    return [len(batches(row.Records)) for row in rows]


def test_what_one_node_acknowledges_every_node_shows_at_once(nodes, topic):
    for offset, writer in enumerate(nodes * 5):
        assert writer.produce(topic, batch([b"v"])) == (0, offset)
        for reader in nodes:
            assert batches(reader.fetch(topic, offset).records) == [(offset, 1, 0)]
            assert reader.fetch(topic, offset + 1) == (0, offset + 1, b"")
            assert reader.list_offset(topic, LATEST).offset == offset + 1


def test_a_batch_is_read_as_it_was_sent_but_for_its_offset_and_leader_epoch(node, topic, leader_epoch):
    sent = batch([b"a", b"b"])
    stored = sent[8:12] + pack("i", leader_epoch) + sent[16:]
    node.produce(topic, sent)
    node.produce(topic, sent[:12] + pack("i", 7) + sent[16:])
    assert node.fetch(topic, 0).records == pack("q", 0) + stored + pack("q", 2) + stored


@pytest.mark.rangelog_only("Kafka fails the whole request for some of these")
def test_a_batch_that_is_untrue_or_not_one_batch_is_refused_and_fails_alone(node, new_topic):
    good = batch([b"a", b"b"])
    bad = [
        None,
        b"",
        good[:-1],
        good + good,
        pack("q", 5) + good[8:],
        batch([b"a", b"b"], claimed_count=3),
        batch([b"a", b"b"], claimed_count=1),
        resigned(good[:16] + b"\1" + good[17:]),
        resigned(good[:22] + b"\x20" + good[23:]),
        resigned(good[:22] + b"\x01" + good[23:]),
    ]
    topic = new_topic(len(bad) + 1)
    assert produce_to_each(node, topic, [*bad, good]) == [INVALID_RECORD] * len(bad) + [0]
    assert fetch_from_each(node, topic, len(bad) + 1) == [0] * len(bad) + [1]


def test_a_batch_over_the_topics_limit_or_with_unknown_acks_is_refused(node, new_topic):
    topic = new_topic(config={"max.message.bytes": "1000"})
    assert node.produce(topic, batch([b"x" * 1000])).error == MESSAGE_TOO_LARGE
    assert node.produced(node.send_produce(topic, batch([b"x"]), acks=2)).error == INVALID_REQUIRED_ACKS
    assert node.produced(node.send_produce(topic, batch([b"x"]), acks=1)) == (0, 0)


def test_a_failure_with_acks_zero_closes_the_connection(node):
    node.send_produce("never-created", batch([b"x"]), acks=0)
    assert node.stream.read(1) == b""


def test_a_retry_through_another_node_is_stored_once_and_a_new_epoch_fences_the_old(nodes, topic):
    producer, _ = nodes[0].new_producer()

    def send(node, epoch, sequence):
        return node.produce(topic, batch([b"v"], producer=producer, epoch=epoch, sequence=sequence))

    assert [send(node, 0, 0) for node in nodes] == [(0, 0)] * len(nodes)
    assert send(nodes[-1], 1, 1).error == OUT_OF_ORDER_SEQUENCE
    assert send(nodes[-1], 1, 0) == (0, 1)
    assert send(nodes[0], 0, 1).error == INVALID_PRODUCER_EPOCH


def test_a_fetch_waits_for_min_bytes_and_no_longer(nodes, leader, topic):
    leader.produce(topic, batch([b"x" * 600]))
    started = time.monotonic()
    assert len(batches(nodes[-1].fetch(topic, 0, wait_ms=300, min_bytes=1000).records)) == 1
    assert time.monotonic() - started >= 0.25
    waiting = [node.send_fetch(topic, 0, wait_ms=60_000, min_bytes=1000) for node in nodes]
    leader.produce(topic, batch([b"x" * 600]))
    assert {len(batches(node.fetched(it).records)) for node, it in zip(nodes, waiting)} == {2}


def test_a_fetch_keeps_both_size_limits(node, new_topic):
    topic, one = new_topic(3), batch([b"x" * 1000])
    for _ in range(4):
        assert produce_to_each(node, topic, [one] * 3) == [0] * 3
    assert fetch_from_each(node, topic, 3, each=2 * len(one)) == [2, 2, 2]
    assert sum(fetch_from_each(node, topic, 3, MaxBytes=5 * len(one))) in (3, 4, 5)


@pytest.mark.rangelog_only("Kafka's partitions take turns only within a session")
def test_a_fetch_with_little_room_gives_each_partition_its_turn(node, new_topic):
    topic = new_topic(3)
    assert produce_to_each(node, topic, [batch([b"x"])] * 3) == [0] * 3
    turns = [fetch_from_each(node, topic, 3, MaxBytes=1) for _ in range(3)]
    assert sorted(turns) == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]


def test_deleting_a_topic_ends_the_fetches_that_wait_on_it(admin, broker, nodes, topic):
    waiting = [node.send_fetch(topic, 0, wait_ms=60_000) for node in nodes]
    admin.delete_topics([topic])[topic].result(20)
    # Kafka gives up a partition before it forgets the topic.
    codes = {UNKNOWN_TOPIC, NOT_LEADER} if broker == "kafka" else {UNKNOWN_TOPIC}
    assert {node.fetched(it).error for node, it in zip(nodes, waiting)} <= codes


def test_deleted_records_are_out_of_range_on_every_node(nodes, new_topic):
    topic = new_topic(config={"retention.ms": "-1"})
    nodes[0].produce(topic, batch([b"v"] * 5, [10, 20, 30, 40, 50]))
    assert [nodes[0].delete_records(topic, offset) for offset in (6, 3, 1)] == [
        (OFFSET_OUT_OF_RANGE, -1),
        (0, 3),
        (0, 3),
    ]
    for node in nodes:
        assert (node.list_offset(topic, EARLIEST).offset, node.list_offset(topic, 0)) == (3, (0, 40, 3))
        assert [node.fetch(topic, offset).error for offset in (2, 3)] == [OFFSET_OUT_OF_RANGE, 0]
    assert nodes[0].delete_records(topic, LATEST) == (0, 5)
    assert nodes[-1].produce(topic, batch([b"next"])) == (0, 5)


@pytest.mark.rangelog_only("Kafka's segments are at least 1 MiB, and a fetch ends with one")
def test_offsets_and_times_are_found_across_segments(nodes, new_topic):
    topic, now = new_topic(config={"segment.bytes": "65536"}), int(time.time() * 1000)
    requests = [nodes[0].send_produce(topic, batch([b"x" * 30_000], [now + 10 * n])) for n in range(12)]
    assert [nodes[0].produced(it) for it in requests] == [(0, n) for n in range(12)]
    for node in nodes:
        assert [it.base_offset for it in batches(node.fetch(topic, 1).records)] == list(range(1, 12))
        assert [node.list_offset(topic, now + 10 * n - 5).offset for n in range(13)] == [*range(12), -1]


def test_a_topic_with_a_codec_compresses_what_it_is_sent(node, new_topic):
    topic = new_topic(config={"compression.type": "gzip"})
    node.produce(topic, batch([b"x" * 1000] * 2))
    assert batches(node.fetch(topic, 0).records) == [(0, 2, 1)]
