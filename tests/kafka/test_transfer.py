"""Kafka's clients see an imported topic as they saw the exported one."""

import json
import uuid

import pytest
from confluent_kafka import KafkaError, Producer, TopicPartition

import wire
from test_elastic import RESHAPES, reshape, succeed, write_rounds

pytestmark = [
    pytest.mark.rangelog_only("exports"),
    pytest.mark.parametrize("size", [1]),
    pytest.mark.usefixtures("cluster"),
]

PARTITIONS = range(8)


def view(consumer, topic):
    """Every record with its place, and every position with its metadata."""
    consumer.assign([TopicPartition(topic, partition, wire.EARLIEST) for partition in PARTITIONS])
    records, ended = [], set()
    while len(ended) < len(PARTITIONS):
        it = consumer.poll(30)
        assert it is not None and (not it.error() or it.error().code() == KafkaError._PARTITION_EOF)
        if it.error():
            ended.add(it.partition())
        else:
            records.append((it.partition(), it.offset(), it.key(), it.value(), it.timestamp()))
    positions = consumer.committed([TopicPartition(topic, partition) for partition in PARTITIONS], 30)
    return sorted(records), [(it.partition, it.offset, it.metadata) for it in positions]


def unread(topic, group):
    lines = succeed("consume", topic, "--group", group, "--format", "json").splitlines()
    return sorted((str(it["key"]), it["value"], it["offset"]) for it in map(json.loads, lines))


@pytest.mark.parametrize("trimmed", [[], [0, 1, 3]])
def test_an_elastic_topic_keeps_its_offsets_and_its_groups(bootstrap, new_consumer, group, tmp_path, trimmed):
    topic, file = f"elastic-{uuid.uuid4().hex[:12]}", str(tmp_path / "export")
    succeed("topic", "create", topic, "--elastic", "--set", "kafka.partitions=8")
    keyless = Producer({"bootstrap.servers": bootstrap})
    for round, change in enumerate([*RESHAPES[:4], None]):
        write_rounds(bootstrap, topic, [round])
        for partition in PARTITIONS:
            keyless.produce(topic, b"%d" % round, partition=partition)
        assert keyless.flush(30) == 0
        if change:
            reshape(topic, *change)
    succeed("consume", topic, "--group", f"{group}-native", "--count", "180")
    ends = {it["range"]: it["end"] for it in json.loads(succeed("topic", "describe", topic, "--json"))["ranges"]}
    for number in trimmed:
        succeed("topic", "trim", topic, "--range", str(number), "--before", str(ends[number]))
    consumer = new_consumer({"enable.partition.eof": True})
    consumer.commit(offsets=[TopicPartition(topic, it, 90 + it, f"note {it}") for it in (1, 6)], asynchronous=False)

    succeed("topic", "export", topic, file)
    succeed("topic", "import", file, "--name", f"{topic}-copy", "--existing-groups")

    records, positions = view(consumer, topic)
    assert len(records) == sum(end for number, end in ends.items() if number not in trimmed)
    assert (6, 96, "note 6") in positions
    assert view(consumer, f"{topic}-copy") == (records, positions)
    assert unread(f"{topic}-copy", f"{group}-native") == unread(topic, f"{group}-native") != []


def test_a_commits_metadata_and_a_missing_timestamp_are_kept(node, new_topic, leader_of, group, tmp_path):
    topic, file = new_topic(), str(tmp_path / "export")
    assert leader_of(topic).produce(topic, wire.batch([b"undated"], [-1])).error == 0
    coordinator = node.coordinator(group)
    assert coordinator.commit(group, topic, 1, "a note") == 0

    succeed("topic", "export", topic, file)
    succeed("topic", "delete", topic)
    succeed("topic", "import", file)

    assert coordinator.committed(group, [topic]) == (0, {topic: [(0, 1, "a note", 0)]})
    assert json.loads(succeed("consume", topic, "--format", "json"))["timestamp"] == -1
