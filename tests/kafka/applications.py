"""Feeding an application, and seeing how far it has got."""

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, Producer

import compacted
from harness import reading
from harness.waiting import PATIENCE


def feed(cluster, topic, records):
    """Each is a key and a value, and perhaps a timestamp. Keys are placed as Java's client places them."""
    settings = {"enable.idempotence": True, "partitioner": "murmur2_random"}
    producer = Producer({**cluster.librdkafka_settings(), **settings})
    errors = []
    for key, value, *timestamp in records:
        dating = {"timestamp": timestamp[0]} if timestamp else {}
        producer.produce(topic, value, key, on_delivery=lambda error, _: errors.append(error), **dating)
    assert producer.flush(PATIENCE) == 0
    assert errors == [None] * len(records)


def by_key(pairs):
    """Each key's values, in order."""
    values = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return values


def output(cluster, topic):
    return by_key((it.key, it.value) for it in compacted.stored(cluster, topic))


def committed(admin, group, topic):
    """The group's position in each partition for which it has one."""
    try:
        found = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result(PATIENCE)
    except KafkaException as refusal:
        # Kafka makes its topic of positions when the first group is asked about.
        assert refusal.args[0].code() in (KafkaError.COORDINATOR_LOAD_IN_PROGRESS, KafkaError.NOT_COORDINATOR)
        return {}
    return {it.partition: it.offset for it in found.topic_partitions if it.topic == topic and it.offset >= 0}


def until_processed(program, cluster, admin, group, topic):
    """An application commits a position only after its results and its changelog have been acknowledged."""
    ends = {it.partition(): it.offset() + 1 for it in reading.messages(cluster, topic)}
    program.until(f"{topic} is processed", lambda: ends.items() <= committed(admin, group, topic).items())


def compact_changelog(cluster, node, topic):
    """Returns its records once it has one for each key, which must be fewer than it had."""
    before = compacted.stored(cluster, topic)
    expected = compacted.latest(before)
    assert len(expected) < len(before) / 2
    assert compacted.alter(node, topic, compacted.EAGER) == 0
    return compacted.until_cleaned(cluster, node, topic, lambda found: found == expected)
