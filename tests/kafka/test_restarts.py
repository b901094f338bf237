"""Idempotent librdkafka producers with their default settings, while every node is restarted in turn.

What was reported delivered must be stored, once and in order. For each restart the case also prints how long a record
of each topic waited at most, which means something only on a quiet machine. $KAFKA_RESTARTS makes the run longer.
"""

import collections
import json
import os
import time

import pytest
from confluent_kafka import Producer

from harness.waiting import PATIENCE, meanwhile, until

RESTARTS = int(os.environ.get("KAFKA_RESTARTS", 5))
KEYS = [b"key-%d" % number for number in range(64)]
# librdkafka pipelines a partition's batches only while they are small, so records are written one by one.
STEP_SECONDS = 0.02
# A producer stops by itself when it is this far ahead of its acknowledgements.
MAX_UNACKNOWLEDGED = 10
# librdkafka's partitioner is not the one that elastic topics place keys by, so their batches are divided among ranges.
TOPICS = {
    "elastic": ["--elastic", "--ranges", "4", "--set", "split.bytes_per_second=-1", "--set", "kafka.partitions=8"],
    "wide": ["--ranges", "6"],
    # Its producer is connected to one node only, and has nobody else to ask for the way when that one stops.
    "narrow": ["--ranges", "1"],
}


class Writer:
    """Numbers its records from 0, and gives them the keys in turn."""

    def __init__(self, bootstrap, topic, name):
        self.topic, self.name = topic, name
        self.sent, self.delivered, self.longest_wait = 0, 0, 0.0
        self.producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True, "log_level": 2})

    def on_delivery(self, error, message):
        assert error is None, f"{self.name}: {error}"
        self.delivered += 1
        self.longest_wait = max(self.longest_wait, message.latency() or 0)

    def step(self):
        if self.sent - self.delivered < MAX_UNACKNOWLEDGED:
            key, value = KEYS[self.sent % len(KEYS)], f"{self.name} {self.sent}"
            self.producer.produce(self.topic, value, key, on_delivery=self.on_delivery)
            self.sent += 1
        self.producer.poll(0)

    def check(self, stored):
        missing = sorted(set(range(self.sent)) - set(stored))
        assert not missing, f"{self.name}: {len(missing)} delivered records are not stored, such as {missing[:10]}"
        assert len(stored) == self.sent, f"{self.name}: {len(stored) - self.sent} records are stored twice"
        by_key = sorted(stored, key=lambda number: number % len(KEYS))
        assert by_key == sorted(range(self.sent), key=lambda number: number % len(KEYS)), f"{self.name}: reordered"


def step(writers):
    for writer in writers:
        writer.step()
    time.sleep(STEP_SECONDS)


def write_some(writers):
    wanted = {writer: writer.sent + 3 * MAX_UNACKNOWLEDGED for writer in writers}
    until("all producers advance", lambda: step(writers) or all(it.delivered >= wanted[it] for it in writers))


def restart(cluster, node):
    def is_missed():
        return any(it["id"] == node and not it["alive"] for it in cluster.ask("cluster", "status")["nodes"])

    assert cluster.stop(node) == 0
    # Partitions change their leaders when a node is given up, and again when it returns.
    until(f"node {node} is missed", is_missed)
    cluster.start([node])
    until("the cluster is whole", cluster.is_whole)


@pytest.mark.rangelog_only("elastic topics")
def test_rolling_restarts_of_five_nodes_lose_and_double_nothing_that_librdkafka_delivered(own_cluster):
    cluster = own_cluster(5)
    cluster.start(cluster.nodes)
    for topic, options in TOPICS.items():
        cluster.run("topic", "create", topic, *options)
    writers = [Writer(cluster.bootstrap, topic, f"{topic}-{index}") for index, topic in enumerate([*TOPICS, "elastic"])]
    write_some(writers)

    for done in range(RESTARTS):
        node = cluster.nodes[done % len(cluster.nodes)]
        for writer in writers:
            writer.longest_wait = 0.0
        meanwhile(lambda: step(writers), restart, cluster, node)
        write_some(writers)
        waits = {topic: max(it.longest_wait for it in writers if it.topic == topic) for topic in TOPICS}
        print(f"node {node}:", ", ".join(f"{topic} {wait:.3f} s" for topic, wait in waits.items()))

    assert [writer.producer.flush(PATIENCE) for writer in writers] == [0] * len(writers)
    stored = collections.defaultdict(list)
    for topic in TOPICS:
        for line in cluster.run("consume", topic, "--format", "json").splitlines():
            name, number = json.loads(line)["value"].split()
            stored[name].append(int(number))
    for writer in writers:
        writer.check(stored[writer.name])
