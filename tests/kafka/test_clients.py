"""Three independent client libraries, with ordinary settings."""

import asyncio

import aiokafka
import kafka
import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from wire import LATEST, batch

pytestmark = pytest.mark.parametrize("size", [1, 3])

VALUES = [b"record %d " % n * 20 for n in range(500)]


def send(bootstrap, topic, values, settings=None):
    """To partition 0."""
    producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True} | (settings or {}))
    errors = []
    for value in values:
        producer.produce(topic, value, key=value[:12], partition=0, on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(30) == 0
    assert errors == [None] * len(values)


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_librdkafka_reads_what_it_wrote(bootstrap, topic, new_consumer, poll, codec):
    send(bootstrap, topic, VALUES, {"compression.type": codec})
    consumer = new_consumer({"check.crcs": True})
    consumer.assign([TopicPartition(topic, 0, 0)])
    assert [(m.offset(), m.value()) for m in poll(consumer, len(VALUES))] == list(enumerate(VALUES))


@pytest.mark.elastic_too
def test_kafka_python_produces_and_consumes_in_a_group(bootstrap, new_topic, group):
    topic = new_topic(3)
    producer = kafka.KafkaProducer(bootstrap_servers=bootstrap.split(","), compression_type="snappy")
    for sent in [producer.send(topic, value, key=value[:12]) for value in VALUES]:
        sent.get(20)
    producer.close()
    consumer = kafka.KafkaConsumer(
        topic,
        bootstrap_servers=bootstrap.split(","),
        group_id=group,
        auto_offset_reset="earliest",
        consumer_timeout_ms=20_000,
    )
    received = [next(consumer).value for _ in VALUES]
    consumer.close()
    assert sorted(received) == sorted(VALUES)


@pytest.mark.elastic_too
def test_aiokafka_produces_and_consumes_in_a_group(bootstrap, new_topic, group):
    topic = new_topic(3)

    async def round_trip():
        async with aiokafka.AIOKafkaProducer(bootstrap_servers=bootstrap, enable_idempotence=True) as producer:
            await asyncio.gather(*[await producer.send(topic, value, key=value[:12]) for value in VALUES])
        member = aiokafka.AIOKafkaConsumer(
            topic, bootstrap_servers=bootstrap, group_id=group, auto_offset_reset="earliest"
        )
        async with member:
            return [(await member.getone()).value for _ in VALUES]

    assert sorted(asyncio.run(asyncio.wait_for(round_trip(), 40))) == sorted(VALUES)


def test_null_and_empty_stay_distinct(bootstrap, topic, new_consumer, poll):
    pairs = [(None, None), (b"", b""), (b"key", None), (None, b"")]
    producer = Producer({"bootstrap.servers": bootstrap})
    for key, value in pairs:
        producer.produce(topic, value, key=key, partition=0)
    assert producer.flush(20) == 0
    consumer = new_consumer()
    consumer.assign([TopicPartition(topic, 0, 0)])
    assert [(m.key(), m.value()) for m in poll(consumer, 4)] == pairs


def test_a_group_resumes_at_its_commit(bootstrap, topic, new_consumer, poll):
    send(bootstrap, topic, VALUES)
    first = new_consumer()
    first.subscribe([topic])
    first.commit(poll(first, 200)[-1], asynchronous=False)
    first.close()
    second = new_consumer()
    second.subscribe([topic])
    assert [m.value() for m in poll(second, 300)] == VALUES[200:]


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_members_share_partitions_and_take_over_from_one_that_leaves(new_topic, new_consumer, eventually, strategy):
    topic = new_topic(4)
    members = [new_consumer({"partition.assignment.strategy": strategy}) for _ in range(2)]
    for member in members:
        member.subscribe([topic])

    def shares():
        for member in members:
            member.poll(0.05)
        return [sorted(p.partition for p in member.assignment()) for member in members]

    eventually(lambda: [len(share) for share in shares()] == [2, 2], 30)
    assert sorted(sum(shares(), [])) == [0, 1, 2, 3]
    members.pop().close()
    eventually(lambda: shares() == [[0, 1, 2, 3]])


def test_creating_a_topic_twice_or_with_too_many_replicas_is_refused(admin, topic):
    for wanted, code in [
        (NewTopic(topic, 1, 1), KafkaError.TOPIC_ALREADY_EXISTS),
        (NewTopic("too-wide", 1, 50), KafkaError.INVALID_REPLICATION_FACTOR),
    ]:
        with pytest.raises(KafkaException) as refusal:
            admin.create_topics([wanted])[wanted.topic].result(20)
        assert refusal.value.args[0].code() == code


def test_topic_settings_can_be_read_and_changed(admin, new_topic, eventually):
    topic = new_topic(config={"retention.ms": "3600000"})

    def retention():
        [described] = admin.describe_configs([ConfigResource("topic", topic)]).values()
        return described.result(20)["retention.ms"].value

    eventually(lambda: retention() == "3600000")
    change = ConfigEntry("retention.ms", "7200000", incremental_operation=AlterConfigOpType.SET)
    [changed] = admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[change])]).values()
    changed.result(20)
    eventually(lambda: retention() == "7200000")


def test_a_recreated_topic_starts_empty(admin, node, new_topic, leader_of, eventually):
    topic = new_topic()
    assert leader_of(topic).produce(topic, batch([b"old"] * 10)).error == 0
    admin.delete_topics([topic])[topic].result(20)
    eventually(lambda: topic not in node.metadata(None).topics)
    new_topic(name=topic)
    assert leader_of(topic).list_offset(topic, LATEST).offset == 0
