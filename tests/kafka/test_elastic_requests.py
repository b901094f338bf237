"""Exact requests find a partition of an elastic topic to be as one of a fixed topic, through splits and merges."""

import random
import time

import cramjam
import pytest
from kafka.codec import snappy_encode
from kafka.record import MemoryRecords

import elastic
from elastic import KEYS, PARTITIONS, RESHAPES, bounds, partition_of, reshape, write_natively
from sessions import Row, Session, from_the_start
from specs import with_body
from wire import LATEST, batch, batches, pack

pytestmark = pytest.mark.rangelog_only("elastic topics")

OFFSET_OUT_OF_RANGE = 1
NEWEST_TIME = -3
# Each codec's number, and an encoder other than the node's own, so that a batch that was encoded again would differ.
CODECS = {
    "gzip": (1, cramjam.gzip.compress),
    "snappy": (2, lambda raw: snappy_encode(raw, xerial_blocksize=1000)),
    "lz4": (3, cramjam.lz4.compress),
    "zstd": (4, lambda raw: cramjam.zstd.compress(raw, level=9)),
}


@pytest.fixture
def topic(cluster):
    return elastic.create(cluster)


def read(node, topic, partition, offset, **limits):
    """The values from an offset to the end. Each fetch must go on from the last with no gap, and no empty batch."""
    values = []
    while (fetched := node.fetch(topic, offset, partition, **limits)).records:
        assert fetched.error == 0
        for one in MemoryRecords(fetched.records):
            assert one.validate_crc()
            records = list(one)
            assert [it.offset for it in records] == list(range(one.base_offset, one.last_offset + 1))
            assert one.base_offset <= offset <= one.last_offset and not one.is_control_batch
            values += [it.value for it in records if it.offset >= offset]
            offset = one.last_offset + 1
    assert fetched == (0, offset, b"")
    return values


def test_a_record_is_where_its_acknowledgement_says_whatever_its_key(cluster, node):
    topic = elastic.create(cluster, 64)
    values = [key.encode() for key in KEYS]
    for round, change in enumerate(RESHAPES[:3]):
        assert node.produce(topic, batch(values, keys=values), partition=7) == (0, round * len(values))
        reshape(cluster, topic, *change)

    assert {at: found for at in range(64) if (found := read(node, topic, at, 0))} == {7: values * 3}
    assert [it["key"] for it in cluster.consume(topic)] == KEYS * 3


@pytest.mark.parametrize("segment_bytes", ["256MiB", "64KiB"])
def test_offsets_have_no_gaps_and_ends_are_exact_whoever_writes(cluster, nodes, segment_bytes):
    topic = elastic.create(cluster, settings={"segment.bytes": segment_bytes})
    draw = random.Random(segment_bytes)
    logs = {partition: [] for partition in PARTITIONS}

    def write(round):
        # Most partitions are quiet in each round, so that some have nothing at all in a range.
        for partition in draw.choices(draw.sample(PARTITIONS, 3), k=8):
            values = [draw.randbytes(draw.choice([1, 8000])) for _ in range(draw.randint(1, 5))]
            keys = draw.choice([None, [draw.choice(KEYS).encode() for _ in values]])
            assert draw.choice(nodes).produce(topic, batch(values, keys=keys), partition) == (0, len(logs[partition]))
            logs[partition] += values
        records = [{"key": key, "value": f"{key}/{round}"} for key in draw.sample(KEYS, 5)]
        cluster.produce(topic, records)
        for record in records:
            logs[partition_of(record["key"])].append(record["value"].encode())

    def check():
        for partition, log in logs.items():
            node = draw.choice(nodes)
            offset = draw.randint(0, len(log))
            assert bounds(node, topic, partition) == (0, len(log))
            assert read(node, topic, partition, offset, max_bytes=draw.choice([1, 1 << 20])) == log[offset:]
            assert node.fetch(topic, len(log) + 1, partition).error == OFFSET_OUT_OF_RANGE

    for round, change in enumerate(RESHAPES):
        write(round)
        check()
        reshape(cluster, topic, *change)
        check()
    assert {partition: read(nodes[0], topic, partition, 0) for partition in PARTITIONS} == logs


def test_a_quiet_partition_is_sent_nothing_and_a_waiting_fetch_follows_its_range(cluster, nodes, topic):
    session = Session(nodes[0])
    assert set(session.fetch(from_the_start(topic, len(PARTITIONS))).values()) == {Row(0, 0, 0)}
    for end, change in enumerate(RESHAPES):
        waiting = session.send({(topic, 0): end}, wait_ms=120_000)
        reshape(cluster, topic, *change)
        assert nodes[1].produce(topic, batch([b"v"])) == (0, end)
        assert session.receive(waiting) == {(topic, 0): Row(0, 0, end + 1, (end,), end + 1)}
    assert {node.fetch(topic, 0, partition) for node in nodes for partition in PARTITIONS[1:]} == {(0, 0, b"")}


@pytest.mark.parametrize("name", CODECS)
def test_a_compressed_batch_is_fetched_byte_for_byte_as_it_was_produced(cluster, nodes, topic, name):
    keys = [key.encode() for key in KEYS]
    plain = batch([key * 50 for key in keys], keys=keys)
    codec, encode = CODECS[name]
    sent = with_body(plain, codec, bytes(encode(plain[61:])))
    for change in RESHAPES[:4]:
        assert [nodes[0].produce(topic, sent, partition).error for partition in (0, 4, 5)] == [0] * 3
        reshape(cluster, topic, *change)

    for node, partition in zip(nodes, (0, 4, 5)):
        fetched = b""
        while more := node.fetch(topic, len(batches(fetched)) * len(keys), partition).records:
            fetched += more
        assert fetched == b"".join(pack("q", round * len(keys)) + sent[8:] for round in range(4))


def test_the_leader_of_a_partition_is_the_primary_of_the_range_that_covers_it(cluster, node, topic):
    for change in RESHAPES[:3]:
        reshape(cluster, topic, *change)
    write_natively(cluster, topic, 0)
    primaries = {it["range"]: it["primary"] for it in cluster.ask("topic", "describe", topic)["ranges"]}
    expected = {partition_of(it["key"]): primaries[it["range"]] for it in cluster.consume(topic)}
    assert node.metadata([topic]).topics[topic] == (0, expected) and len(set(expected.values())) > 1


def assert_starts_at(nodes, topic, partition, start, values):
    for node in nodes:
        assert bounds(node, topic, partition) == (start, start + len(values))
        assert read(node, topic, partition, start) == values
        assert node.list_offset(topic, 0, partition).offset == (start if values else -1)
        assert start == 0 or node.fetch(topic, start - 1, partition).error == OFFSET_OUT_OF_RANGE


def test_a_trim_moves_the_start_of_each_partition_past_its_own_records(cluster, nodes, topic):
    # The range holds a0 a1 b0 a2 b1 b2, and nothing of partition 2.
    for partition, values in [(0, [b"a0", b"a1"]), (1, [b"b0"]), (0, [b"a2"]), (1, [b"b1", b"b2"])]:
        assert nodes[0].produce(topic, batch(values), partition).error == 0
    reshape(cluster, topic, "split", 0)
    assert nodes[0].produce(topic, batch([b"a3"])) == (0, 3)

    for before, a_start, b_start in [(1, 1, 0), (3, 2, 1), (5, 3, 2), (6, 3, 3)]:
        cluster.run("topic", "trim", topic, "--range", 0, "--before", before)
        assert_starts_at(nodes, topic, 0, a_start, [b"a0", b"a1", b"a2", b"a3"][a_start:])
        assert_starts_at(nodes, topic, 1, b_start, [b"b0", b"b1", b"b2"][b_start:])
        assert_starts_at(nodes, topic, 2, 0, [])
    assert nodes[0].produce(topic, batch([b"b3"]), partition=1) == (0, 3)


def test_delete_records_moves_the_start_of_one_partition_and_no_other(cluster, nodes, topic):
    values = [b"%d" % number for number in range(9)]
    for first, change in zip((0, 3, 6), [("split", 0), ("merge", 1), ("split", 3)]):
        for partition in (0, 4):
            assert nodes[0].produce(topic, batch(values[first : first + 3]), partition) == (0, first)
        reshape(cluster, topic, *change)

    assert nodes[0].delete_records(topic, 10) == (OFFSET_OUT_OF_RANGE, -1)
    for before, start in [(2, 2), (1, 2), (7, 7), (LATEST, 9)]:
        assert nodes[1].delete_records(topic, before) == (0, start)
        assert_starts_at(nodes, topic, 0, start, values[start:])
        assert_starts_at(nodes, topic, 4, 0, values)
    reshape(cluster, topic, "merge", 4)
    assert nodes[2].produce(topic, batch([b"next"])) == (0, 9)
    assert_starts_at(nodes, topic, 0, 9, [b"next"])


def test_a_time_finds_the_partitions_own_record(cluster, nodes, topic):
    now = int(time.time() * 1000)
    # Partition 4 shares a range with partition 0 throughout, and each of its batches is stored first and dated later.
    times = {4: [], 0: []}
    for round, change in enumerate([("split", 0), ("split", 1), ("merge", 3)]):
        for partition, delays in [(4, [15, 55, 35]), (0, [10, 50, 30])]:
            dated = [now + 100 * round + delay for delay in delays]
            assert nodes[0].produce(topic, batch([b"v"] * 3, dated), partition).error == 0
            times[partition] += dated
        reshape(cluster, topic, *change)

    for node, (partition, dated) in zip(nodes, [*times.items(), (2, [])]):
        for wanted in range(now, now + 300, 5):
            expected = next(((0, at, offset) for offset, at in enumerate(dated) if at >= wanted), (0, -1, -1))
            assert node.list_offset(topic, wanted, partition) == expected
        asked = [{"Name": topic, "Partitions": [{"PartitionIndex": partition, "Timestamp": NEWEST_TIME}]}]
        [row] = node.ask("ListOffsets", 7, ReplicaId=-1, Topics=asked).Topics[0].Partitions
        assert (row.Timestamp, row.Offset) == ((max(dated), 7) if dated else (-1, -1))
