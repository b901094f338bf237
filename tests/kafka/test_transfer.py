"""Kafka's clients see an imported topic as they saw the exported one."""

import pytest
from confluent_kafka import Producer, TopicPartition

import elastic
import wire
from elastic import KEYS, PARTITIONS, RESHAPES
from harness import reading

pytestmark = [pytest.mark.rangelog_only("exports"), pytest.mark.parametrize("size", [1])]


def view(cluster, node, consumer, topic):
    """Every record with its place, every position with its metadata, and every partition's start and end."""
    messages = reading.messages(cluster, topic)
    partitions = sorted(node.metadata([topic]).topics[topic][1])
    positions = consumer.committed([TopicPartition(topic, partition) for partition in partitions], 30)
    return (
        [(it.partition(), it.offset(), it.key(), it.value(), it.timestamp()) for it in messages],
        [(it.partition, it.offset, it.metadata) for it in positions],
        [elastic.bounds(node, topic, it) for it in partitions],
    )


def unread(cluster, topic, group):
    return sorted((str(it["key"]), it["value"], it["offset"]) for it in cluster.consume(topic, "--group", group))


@pytest.mark.parametrize("trimmed", [[], [0, 1, 3]])
def test_an_elastic_topic_keeps_its_offsets_and_its_groups(cluster, node, new_consumer, group, tmp_path, trimmed):
    topic = elastic.create(cluster)
    copy = f"{topic}-copy"
    producer = Producer(cluster.librdkafka_settings())
    for round, change in enumerate([*RESHAPES[:4], None]):
        elastic.write_natively(cluster, topic, round)
        # Some have no key, and the keys of the others belong in other partitions.
        for partition in PARTITIONS:
            producer.produce(topic, b"%d" % round, KEYS[round] if round % 2 else None, partition)
        assert producer.flush(30) == 0
        if change:
            elastic.reshape(cluster, topic, *change)
    cluster.consume(topic, "--group", f"{group}-native", "--count", 180)
    ends = {it["range"]: it["end"] for it in cluster.ask("topic", "describe", topic)["ranges"]}
    for number in trimmed:
        cluster.run("topic", "trim", topic, "--range", number, "--before", ends[number])
    consumer = new_consumer()
    consumer.commit(offsets=[TopicPartition(topic, it, 10 + it, f"note {it}") for it in (1, 6)], asynchronous=False)

    cluster.run("topic", "export", topic, tmp_path / "export")
    cluster.run("topic", "import", tmp_path / "export", "--name", copy, "--existing-groups")

    records, positions, bounds = view(cluster, node, consumer, topic)
    assert len(records) == sum(end for number, end in ends.items() if number not in trimmed)
    assert (6, 16, "note 6") in positions
    assert view(cluster, node, consumer, copy) == (records, positions, bounds)
    assert unread(cluster, copy, f"{group}-native") == unread(cluster, topic, f"{group}-native") != []
    for partition in PARTITIONS:
        assert len({node.produce(it, wire.batch([b"next"]), partition) for it in (topic, copy)}) == 1


def test_an_elastic_topic_keeps_each_partitions_records_start_and_end(cluster, node, new_consumer, tmp_path):
    topic = elastic.create(cluster, 16)
    copy = f"{topic}-copy"
    # Its partitioner is not that of native producers, so a copy that placed records by key would differ.
    producer = Producer(cluster.librdkafka_settings())
    for change in [*RESHAPES[:4], None]:
        for key in KEYS[:10]:
            producer.produce(topic, b"keyed", key)
        assert producer.flush(30) == 0
        for partition in (3, 5):
            assert node.produce(topic, wire.batch([b"keyless"] * 2), partition).error == 0
        if change:
            elastic.reshape(cluster, topic, *change)
    assert node.delete_records(topic, 3, partition=3) == (0, 3)
    assert node.delete_records(topic, wire.LATEST, partition=5)[0] == 0

    cluster.run("topic", "export", topic, tmp_path / "export")
    cluster.run("topic", "import", tmp_path / "export", "--name", copy)

    consumer = new_consumer()
    records, positions, bounds = view(cluster, node, consumer, topic)
    assert (0, 0) in bounds, "some partition is empty"
    assert view(cluster, node, consumer, copy) == (records, positions, bounds)


def test_a_commits_metadata_and_a_missing_timestamp_are_kept(cluster, node, new_topic, leader_of, group, tmp_path):
    topic, file = new_topic(), str(tmp_path / "export")
    assert leader_of(topic).produce(topic, wire.batch([b"undated"], [-1])).error == 0
    coordinator = node.coordinator(group)
    assert coordinator.commit(group, topic, 1, "a note") == 0

    cluster.run("topic", "export", topic, file)
    cluster.run("topic", "delete", topic)
    cluster.run("topic", "import", file)

    assert coordinator.committed(group, [topic]) == (0, {topic: [(0, 1, "a note", 0)]})
    assert [it["timestamp"] for it in cluster.consume(topic)] == [-1]
