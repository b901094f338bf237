"""No batch is acknowledged while an earlier one of its producer is missing."""

import asyncio
import itertools

import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka import Producer

from harness import reading
from specs import Connection
from wire import batch

pytestmark = [pytest.mark.rangelog_only("produces through any node"), pytest.mark.elastic_too]

CORRUPT_MESSAGE, NOT_LEADER, MESSAGE_TOO_LARGE, OUT_OF_ORDER_SEQUENCE, UNKNOWN_PRODUCER = 2, 6, 10, 45, 59
RECORDS = 10


@pytest.fixture
def topic(new_topic):
    return new_topic(config={"max.message.bytes": "50000"})


@pytest.fixture
def numbered(node):
    """Makes a new producer's batches. Each record is its sequence number, and the keys are those of many partitions."""
    producer, _ = node.new_producer()

    def make(first, count=RECORDS, epoch=0, size=0):
        numbers = range(first, first + count)
        values, keys = [b"%0*d" % (size, it) for it in numbers], [b"key-%d" % (it % RECORDS) for it in numbers]
        return batch(values, producer=producer, epoch=epoch, sequence=first, keys=keys)

    return make


def stored(cluster, topic):
    """The numbers, which must fill partition 0 from its first offset."""
    records = reading.stored(cluster, topic)
    assert [(it.partition, it.offset) for it in records] == [(0, offset) for offset in range(len(records))]
    return [int(it.value) for it in records]


def pipeline(node, topic, batches, version=7):
    requests = [node.send_produce(topic, one, version=version) for one in batches]
    return [node.produced(request).error for request in requests]


def test_a_producer_may_send_each_batch_through_another_node(cluster, nodes, topic, numbered):
    """No node may judge a batch by the last one that it saw itself."""
    for first, node in zip(range(0, 90, RECORDS), itertools.cycle([nodes[0], nodes[1], nodes[0], nodes[2]])):
        assert node.produce(topic, numbered(first)) == (0, first)
    assert stored(cluster, topic) == list(range(90))


def test_no_node_takes_a_batch_while_the_one_before_it_is_missing(cluster, bootstrap, topics, topic, numbered):
    """librdkafka would take its acknowledgement for that of the missing one too."""

    def through_each_node(records):
        topics.await_change()
        addresses = [address.rsplit(":", 1) for address in bootstrap.split(",")]
        return {Connection(*address).produce(topic, records) for address in addresses}

    assert through_each_node(numbered(0)) == {(0, 0)}
    for first in (10, 30):
        assert through_each_node(numbered(first + 10)) == {(OUT_OF_ORDER_SEQUENCE, -1)}
        assert through_each_node(numbered(first)) == {(0, first)}
        assert through_each_node(numbered(first + 10)) == {(0, first + 10)}
    assert through_each_node(numbered(0)) == {(0, 0)}, "the last five batches are remembered"
    assert stored(cluster, topic) == list(range(50))


def test_each_partition_has_its_own_sequence_though_they_share_a_range(node, new_topic, numbered):
    topic = new_topic(8)
    for first in (0, 10):
        assert {node.produce(topic, numbered(first), partition) for partition in range(8)} == {(0, first)}
    assert node.produce(topic, numbered(20), partition=4) == (0, 20)
    assert node.produce(topic, numbered(30), partition=0).error == OUT_OF_ORDER_SEQUENCE


def test_a_producer_that_is_not_known_and_can_take_a_new_epoch_must_begin_at_zero(cluster, nodes, topic, numbered):
    data = [{"Name": topic, "PartitionData": [{"Index": 0, "Records": numbered(40)}]}]
    for node in nodes * 2:
        [row] = node.ask("Produce", 9, Acks=-1, TopicData=data).Responses[0].PartitionResponses
        # Without the start, Java's client would retry for ever rather than take a new epoch.
        assert (row.ErrorCode, row.LogStartOffset) == (UNKNOWN_PRODUCER, 0)
    assert nodes[0].produce(topic, numbered(0, epoch=1)).error == 0
    assert stored(cluster, topic) == list(range(10))


def test_one_that_cannot_goes_on_where_it_was_unless_that_would_leave_a_hole(cluster, node, topic, numbered):
    first, second = numbered(40), numbered(50)
    assert pipeline(node, topic, [first.replace(b"key-0", b"key-X"), second]) == [CORRUPT_MESSAGE, NOT_LEADER]
    assert pipeline(node, topic, [first, second, first]) == [0, 0, 0]
    assert pipeline(node, topic, [numbered(70)]) != [0]
    assert stored(cluster, topic) == list(range(40, 60))


def test_one_that_cannot_goes_on_after_a_first_batch_that_was_too_large(node, topic, numbered):
    assert pipeline(node, topic, [numbered(0, 98, size=1000)]) == [MESSAGE_TOO_LARGE]
    assert pipeline(node, topic, [numbered(98)]) == [0]


def test_the_batches_behind_a_failed_one_are_to_be_sent_again_and_not_numbered_afresh(cluster, node, topic, numbered):
    for start in (0, 30):
        batches = [numbered(first) for first in range(start, start + 30, RECORDS)]
        damaged = batches[0].replace(b"key-0", b"key-X")
        assert pipeline(node, topic, [damaged, *batches[1:]]) == [CORRUPT_MESSAGE, NOT_LEADER, NOT_LEADER]
        assert pipeline(node, topic, batches) == [0, 0, 0]
    assert stored(cluster, topic) == list(range(60))


def test_the_parts_of_a_batch_that_was_too_large_are_not_overtaken(cluster, node, topic, numbered):
    """Java's client splits such a batch, and sends the parts again under the numbers that their records had."""
    whole, following = numbered(0, 98, size=1000), numbered(98, 12, size=1000)
    parts = [numbered(0, 48, size=1000), numbered(48, 48, size=1000), numbered(96, 2, size=1000)]
    assert pipeline(node, topic, [whole, following], version=8) == [MESSAGE_TOO_LARGE, NOT_LEADER]
    assert pipeline(node, topic, [*parts, following], version=8) == [0, 0, 0, 0]
    assert stored(cluster, topic) == list(range(110))


def test_librdkafka_goes_on_in_a_topic_that_was_made_anew(cluster, bootstrap, new_topic, topic):
    producer, errors = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True}), []

    def write():
        for number in range(RECORDS):
            producer.produce(topic, b"%d" % number, partition=0, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(30) == 0

    write()
    cluster.run("topic", "delete", topic)
    new_topic(name=topic)
    write()
    assert errors == [None] * 2 * RECORDS
    assert stored(cluster, topic) == list(range(RECORDS))


def test_aiokafka_goes_on_in_a_topic_that_was_made_anew(cluster, bootstrap, new_topic, topic):
    async def write():
        async with AIOKafkaProducer(bootstrap_servers=bootstrap, enable_idempotence=True) as producer:
            await producer.send_and_wait(topic, b"gone", partition=0)
            cluster.run("topic", "delete", topic)
            new_topic(name=topic)
            for number in range(RECORDS):
                await producer.send_and_wait(topic, b"%d" % number, partition=0)

    asyncio.run(asyncio.wait_for(write(), 60))
    assert stored(cluster, topic) == list(range(RECORDS))
