"""No batch is acknowledged while an earlier one of its producer is missing."""

import asyncio
import itertools
import json
import uuid

import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka import Producer

from specs import Connection
from test_elastic import reshape, succeed
from wire import batch

pytestmark = [
    pytest.mark.rangelog_only("elastic topics, and produces through any node"),
    pytest.mark.usefixtures("cluster"),
]

CORRUPT_MESSAGE, NOT_LEADER, MESSAGE_TOO_LARGE, OUT_OF_ORDER_SEQUENCE, UNKNOWN_PRODUCER = 2, 6, 10, 45, 59
KINDS = {"partitioned": [], "elastic": ["--elastic", "--ranges", "2", "--set", "split.bytes_per_second=-1"]}
RECORDS = 10


def create(name, kind):
    succeed("topic", "create", name, "--set", "max.message.bytes=50000", *KINDS[kind])


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def topic(kind):
    name = f"{kind}-{uuid.uuid4().hex[:12]}"
    create(name, kind)
    return name


@pytest.fixture
def numbered(node):
    """Makes a new producer's batches. Each record is its sequence number, and the keys span all ranges."""
    producer, _ = node.new_producer()

    def make(first, count=RECORDS, epoch=0, size=0):
        numbers = range(first, first + count)
        values, keys = [b"%0*d" % (size, it) for it in numbers], [b"key-%d" % (it % RECORDS) for it in numbers]
        return batch(values, producer=producer, epoch=epoch, sequence=first, keys=keys)

    return make


def assert_stored_in_order(topic, count):
    numbers = [int(json.loads(line)["value"]) for line in succeed("consume", topic, "--format", "json").splitlines()]
    assert sorted(numbers, key=lambda it: it % RECORDS) == sorted(range(count), key=lambda it: it % RECORDS)


def pipeline(node, topic, batches, version=7):
    requests = [node.send_produce(topic, one, version=version) for one in batches]
    return [node.produced(request).error for request in requests]


def test_a_producer_may_send_each_batch_through_another_node(nodes, topic, numbered):
    for first, node in zip(range(0, 90, RECORDS), itertools.cycle(nodes)):
        assert node.produce(topic, numbered(first)).error == 0
    assert_stored_in_order(topic, 90)


def test_no_node_takes_a_batch_while_the_one_before_it_is_missing(bootstrap, kind, topic, numbered):
    def through_each_node(records):
        addresses = [address.rsplit(":", 1) for address in bootstrap.split(",")]
        return {Connection(*address).produce(topic, records).error for address in addresses}

    assert through_each_node(numbered(0)) == {0}
    for first, change in zip((10, 30, 50), [None, ("split", 0), ("merge", 2)]):
        if change and kind == "elastic":
            reshape(topic, *change)
        assert through_each_node(numbered(first + 10)) == {NOT_LEADER if kind == "elastic" else OUT_OF_ORDER_SEQUENCE}
        assert through_each_node(numbered(first)) == through_each_node(numbered(first + 10)) == {0}
    assert_stored_in_order(topic, 70)


def test_a_producer_that_is_not_known_and_can_take_a_new_epoch_must_begin_at_zero(nodes, topic, numbered):
    data = [{"Name": topic, "PartitionData": [{"Index": 0, "Records": numbered(40)}]}]
    for node in nodes * 2:
        [row] = node.ask("Produce", 9, Acks=-1, TopicData=data).Responses[0].PartitionResponses
        # Without the start, Java's client would retry for ever rather than take a new epoch.
        assert (row.ErrorCode, row.LogStartOffset) == (UNKNOWN_PRODUCER, 0)
    assert nodes[0].produce(topic, numbered(0, epoch=1)).error == 0
    assert_stored_in_order(topic, 10)


def test_one_that_cannot_goes_on_where_it_was_unless_that_would_leave_a_hole(node, topic, numbered):
    first, second = numbered(40), numbered(50)
    assert pipeline(node, topic, [first.replace(b"key-0", b"key-X"), second]) == [CORRUPT_MESSAGE, NOT_LEADER]
    assert pipeline(node, topic, [first, second, first]) == [0, 0, 0]
    assert pipeline(node, topic, [numbered(70)]) != [0]
    assert len(succeed("consume", topic).split()) == 2 * RECORDS


def test_one_that_cannot_goes_on_after_a_first_batch_that_was_too_large(node, topic, numbered):
    assert pipeline(node, topic, [numbered(0, 98, size=1000)]) == [MESSAGE_TOO_LARGE]
    assert pipeline(node, topic, [numbered(98)]) == [0]


def test_the_batches_behind_a_failed_one_are_to_be_sent_again_and_not_numbered_afresh(node, topic, numbered):
    for start in (0, 30):
        batches = [numbered(first) for first in range(start, start + 30, RECORDS)]
        damaged = batches[0].replace(b"key-0", b"key-X")
        assert pipeline(node, topic, [damaged, *batches[1:]]) == [CORRUPT_MESSAGE, NOT_LEADER, NOT_LEADER]
        assert pipeline(node, topic, batches) == [0, 0, 0]
    assert_stored_in_order(topic, 60)


def test_the_parts_of_a_batch_that_was_too_large_are_not_overtaken(node, topic, numbered):
    """Java's client splits such a batch, and sends the parts again under the numbers that their records had."""
    whole, following = numbered(0, 98, size=1000), numbered(98, 12, size=1000)
    parts = [numbered(0, 48, size=1000), numbered(48, 48, size=1000), numbered(96, 2, size=1000)]
    assert pipeline(node, topic, [whole, following], version=8) == [MESSAGE_TOO_LARGE, NOT_LEADER]
    assert pipeline(node, topic, [*parts, following], version=8) == [0, 0, 0, 0]
    assert_stored_in_order(topic, 110)


def test_librdkafka_goes_on_in_a_topic_that_was_made_anew(bootstrap, kind, topic):
    producer, errors = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True}), []

    def write():
        for number in range(RECORDS):
            producer.produce(topic, b"%d" % number, partition=0, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(30) == 0

    write()
    succeed("topic", "delete", topic)
    create(topic, kind)
    write()
    assert errors == [None] * 2 * RECORDS
    assert_stored_in_order(topic, RECORDS)


def test_aiokafka_goes_on_in_a_topic_that_was_made_anew(bootstrap, kind, topic):
    async def write():
        async with AIOKafkaProducer(bootstrap_servers=bootstrap, enable_idempotence=True) as producer:
            await producer.send_and_wait(topic, b"gone", partition=0)
            succeed("topic", "delete", topic)
            create(topic, kind)
            for number in range(RECORDS):
                await producer.send_and_wait(topic, b"%d" % number, partition=0)

    asyncio.run(asyncio.wait_for(write(), 60))
    assert_stored_in_order(topic, RECORDS)
