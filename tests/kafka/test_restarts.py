"""Idempotent producers with their default settings and partitioners, while every node is restarted in turn.

What was reported delivered must be stored once, in order, and where it was said to be. For each restart the case also
prints how long a record of each topic waited at most, which means something only on a quiet machine. $KAFKA_RESTARTS
is the number of nodes that are restarted, one after another.
"""

import contextlib
import os
import statistics
import time

import pytest
from confluent_kafka import Producer

from harness import reading
from harness.drivers import Driver, Record
from harness.ledger import Ledger
from harness.topics import ELASTIC, FIXED, Topics
from harness.waiting import meanwhile, until

RESTARTS = int(os.environ.get("KAFKA_RESTARTS", 5))
PARTITIONS = 8
LIBRDKAFKA_PRODUCERS = 6
KEYS = [f"key-{number}" for number in range(64)]
# The producer of this fixed topic is connected to one node only, and has nobody else to ask for the way when it stops.
NARROW = "narrow"
# librdkafka pipelines a partition's batches only while they are small, so records are written one by one.
STEP_SECONDS = 0.02
# A producer stops by itself when it is this far ahead of its acknowledgements.
MAX_UNSETTLED = 10
RESHAPE_PAUSE_SECONDS = 0.25


class Librdkafka:
    """As much of a `Driver` as the case needs, in this process, since thirteen processes would crowd the machine."""

    def __init__(self, cluster):
        self.sent = set()
        self.delivered = []
        self.failed = {}
        self.longest_delivery = 0.0
        self._producer = Producer({**cluster.librdkafka_settings(), "enable.idempotence": True, "log_level": 2})

    @property
    def unsettled(self):
        self._producer.poll(0)
        return len(self.sent) - len(self.delivered) - len(self.failed)

    def send(self, topic, key, value):
        self.sent.add(value)
        self._producer.produce(topic, value, key, on_delivery=self._on_delivery)

    def _on_delivery(self, error, message):
        value = message.value().decode()
        if error:
            self.failed[value] = str(error)
        else:
            offset = -1 if message.offset() is None else message.offset()
            self.delivered.append(Record(value, message.partition(), offset))
            self.longest_delivery = max(self.longest_delivery, message.latency())


class Writers:
    """The producers of one topic. Each numbers its records from 0, and gives them the keys in turn."""

    def __init__(self, topic, producers):
        self.topic = topic
        self.producers = producers
        self.longest_waits = []

    def step(self):
        for index, producer in enumerate(self.producers):
            assert not producer.failed, f"{self.topic}: {producer.failed}"
            if producer.unsettled < MAX_UNSETTLED:
                number = len(producer.sent)
                producer.send(self.topic, KEYS[number % len(KEYS)], f"{index}-{number}")

    def take_longest_wait(self):
        longest = max(it.longest_delivery for it in self.producers)
        for producer in self.producers:
            producer.longest_delivery = 0.0
        return longest

    def check(self, cluster):
        until(f"all of {self.topic} is settled", lambda: not any(it.unsettled for it in self.producers))
        sent = {value for it in self.producers for value in it.sent}
        delivered = [record for it in self.producers for record in it.delivered]
        ledger = Ledger(sent, delivered, reading.stored(cluster, self.topic), readings=[], is_idempotent=True)
        assert {kind: records[:10] for kind, records in ledger.anomalies_of_writing().items()} == {}, self.topic
        assert len(delivered) == len(sent)
        waits = f"median {statistics.median(self.longest_waits):.3f} s, worst {max(self.longest_waits):.3f} s"
        print(f"{self.topic}: {len(delivered)} delivered; the longest wait in a restart: {waits}")


def step(all_writers):
    for writers in all_writers:
        writers.step()
    time.sleep(STEP_SECONDS)


def write_some(all_writers):
    wanted = {it: len(it.sent) + 3 * MAX_UNSETTLED for writers in all_writers for it in writers.producers}
    until("all producers advance", lambda: step(all_writers) or all(len(it.delivered) >= wanted[it] for it in wanted))


def restart(cluster, node):
    def is_missed():
        return any(it["id"] == node and not it["alive"] for it in cluster.ask("cluster", "status")["nodes"])

    assert cluster.stop(node) == 0
    # Partitions change their leaders when a node is given up, and again when it returns.
    until(f"node {node} is missed", is_missed)
    cluster.start([node])
    until("the cluster is whole", cluster.is_whole)


@pytest.mark.rangelog_only("elastic topics")
def test_rolling_restarts_of_five_nodes_lose_and_double_nothing_that_was_delivered(own_cluster):
    cluster = own_cluster(5)
    cluster.start(cluster.nodes)
    with contextlib.ExitStack() as cleanup:
        fixed = Topics(FIXED)
        elastic = cleanup.enter_context(contextlib.closing(Topics(ELASTIC, RESHAPE_PAUSE_SECONDS)))
        fixed.create(cluster, NARROW, 1)
        all_writers = [Writers(NARROW, [Librdkafka(cluster)])]
        for topics in (fixed, elastic):
            topics.create(cluster, topics.kind, PARTITIONS)
            java = cleanup.enter_context(contextlib.closing(Driver("java-4.4", cluster)))
            all_writers.append(
                Writers(topics.kind, [java, *(Librdkafka(cluster) for _ in range(LIBRDKAFKA_PRODUCERS))])
            )
        write_some(all_writers)
        for writers in all_writers:
            writers.take_longest_wait()

        for done in range(RESTARTS):
            node = cluster.nodes[done % len(cluster.nodes)]
            meanwhile(lambda: step(all_writers), restart, cluster, node)
            meanwhile(lambda: step(all_writers), elastic.await_change)
            write_some(all_writers)
            for writers in all_writers:
                writers.longest_waits.append(writers.take_longest_wait())
            print(f"node {node}:", ", ".join(f"{it.topic} {it.longest_waits[-1]:.3f} s" for it in all_writers))

        elastic.prove_reshaped()
        print(f"{sum(elastic.changes())} splits and merges")
        for writers in all_writers:
            writers.check(cluster)
