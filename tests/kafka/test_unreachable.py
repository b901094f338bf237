"""Consumers of every client ask for their position while the group's owner has no majority, and must wait for it."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiokafka
import confluent_kafka
import kafka
import pytest

import specs
import wire
from harness.waiting import PATIENCE

TOPIC, GROUP, RECORDS, POSITION = "orders", "billing", 100, 40
NOT_COORDINATOR = 16
# A client that is told that nothing is committed goes back to 0.
SETTINGS = {"group_id": GROUP, "auto_offset_reset": "earliest", "enable_auto_commit": False}


# Each finds its coordinator, waits for the outage, and gives the offset of the first record that it then reads.
def librdkafka(isolation, bootstrap, await_outage):
    settings = {key.replace("_", "."): value for key, value in SETTINGS.items()}
    consumer = confluent_kafka.Consumer(settings | {"bootstrap.servers": bootstrap, "isolation.level": isolation})
    partitions = [confluent_kafka.TopicPartition(TOPIC, 0)]
    consumer.committed([confluent_kafka.TopicPartition(TOPIC, 1)], PATIENCE)
    consumer.list_topics(TOPIC, PATIENCE)
    await_outage()
    consumer.assign(partitions)
    message = consumer.poll(PATIENCE)
    consumer.close()
    return message is not None and (message.error() or message.offset())


def kafka_python(bootstrap, await_outage):
    consumer = kafka.KafkaConsumer(bootstrap_servers=bootstrap, consumer_timeout_ms=PATIENCE * 1000, **SETTINGS)
    consumer.committed(kafka.TopicPartition(TOPIC, 1))
    await_outage()
    consumer.assign([kafka.TopicPartition(TOPIC, 0)])
    offset = next(consumer).offset
    consumer.close()
    return offset


def aio_kafka(bootstrap, await_outage):
    async def consume():
        async with aiokafka.AIOKafkaConsumer(bootstrap_servers=bootstrap, **SETTINGS) as consumer:
            await consumer.committed(aiokafka.TopicPartition(TOPIC, 1))
            await asyncio.to_thread(await_outage)
            consumer.assign([aiokafka.TopicPartition(TOPIC, 0)])
            return (await asyncio.wait_for(consumer.getone(), PATIENCE)).offset

    return asyncio.run(consume())


CLIENTS = {
    "librdkafka": partial(librdkafka, "read_committed"),
    "librdkafka, uncommitted": partial(librdkafka, "read_uncommitted"),
    "kafka-python": kafka_python,
    "aiokafka": aio_kafka,
}


@pytest.mark.rangelog_only("an owner without a majority, which gives no positions")
def test_every_client_waits_for_an_unreachable_owner_and_resumes_at_its_position(own_cluster, topics):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    node = specs.Connection(*cluster.address("kafka", 1).rsplit(":", 1))
    topics.create(cluster, TOPIC, 2)
    assert node.produce(TOPIC, wire.batch([b"v"] * RECORDS)).error == 0
    assert node.commit(GROUP, TOPIC, POSITION, "") == 0
    owner = node.ask("FindCoordinator", 0, Key=GROUP)
    others = sorted(node.metadata([]).brokers.keys() - {owner.NodeId})

    outage = threading.Barrier(len(CLIENTS) + 1, timeout=PATIENCE)

    def await_outage():
        outage.wait()
        outage.wait()

    with ThreadPoolExecutor(len(CLIENTS)) as threads:
        reads = {
            name: threads.submit(read, f"{owner.Host}:{owner.Port}", await_outage) for name, read in CLIENTS.items()
        }
        outage.wait()
        for other in others:
            cluster.stop(other, signal.SIGKILL)
        outage.wait()
        # The node gives up on this request when it gives up on the clients', which were sent with it.
        witness = wire.Connection(owner.Host, owner.Port)
        witness.socket.settimeout(PATIENCE)
        refusal = witness.committed(GROUP, [TOPIC])
        cluster.start(others)
        offsets = {name: read.exception() or read.result() for name, read in reads.items()}
    assert offsets == dict.fromkeys(CLIENTS, POSITION), offsets
    assert refusal == (NOT_COORDINATOR, {TOPIC: [(0, -1, "", NOT_COORDINATOR)]}), refusal
