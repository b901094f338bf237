"""Measures how long librdkafka's writes stall when one of three nodes is killed or frozen.

RANGELOG_BINARY=$PWD/target/release/rangelog tests/kafka/run -s stall_speed.py --broker rangelog --broker kafka

The producer is idempotent, and has its defaults otherwise. Each node is struck in turn, so one of them leads Raft.
"""

import functools
import signal
import time

import pytest
from confluent_kafka import Producer

from harness.waiting import PATIENCE, meanwhile, until

TOPIC = "steady"
PARTITIONS = 12
# Each tick writes one record to every partition.
TICK_SECONDS = 0.02
LEAD_IN_SECONDS = 3
# A stall that lasts this long is ended by the node's return.
FAULT_SECONDS = 15


class Writer:
    def __init__(self, bootstrap):
        self.producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True, "log_level": 0})
        self.longest_wait = 0

    def on_delivery(self, sent_at, error, _):
        assert error is None, error
        self.longest_wait = max(self.longest_wait, time.monotonic() - sent_at)

    def tick(self):
        began = time.monotonic()
        for partition in range(PARTITIONS):
            on_delivery = functools.partial(self.on_delivery, began)
            self.producer.produce(TOPIC, b"v" * 100, partition=partition, on_delivery=on_delivery)
        while (left := began + TICK_SECONDS - time.monotonic()) > 0:
            self.producer.poll(left)

    def write_for(self, seconds):
        meanwhile(self.tick, time.sleep, seconds)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
@pytest.mark.parametrize("victim", [1, 2, 3])
def test_stall(own_cluster, topics, broker, fault, victim):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    until("the cluster is whole", cluster.is_whole)
    topics.create(cluster, TOPIC, PARTITIONS)
    writer = Writer(cluster.bootstrap)
    writer.write_for(LEAD_IN_SECONDS)
    assert writer.producer.flush(PATIENCE) == 0
    writer.longest_wait = 0

    if fault == signal.SIGKILL:
        meanwhile(writer.tick, cluster.stop, victim, fault)
        writer.write_for(FAULT_SECONDS)
    else:
        cluster.processes[victim].send_signal(fault)
        writer.write_for(FAULT_SECONDS)
        cluster.processes[victim].send_signal(signal.SIGCONT)
    assert writer.producer.flush(PATIENCE) == 0
    print(f"\n{broker}, {fault.name} to node {victim}: the longest wait was {writer.longest_wait:.2f} s")
