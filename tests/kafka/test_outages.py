"""An idempotent producer and a consumer group of librdkafka, while the nodes that they depend on are killed.

$KAFKA_KILLS makes the run longer.
"""

import os
import signal
import threading
import time

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

import wire
from harness.waiting import PATIENCE, meanwhile, until

TOPIC, GROUP, PARTITIONS = "orders", "billing", range(8)
KILLS = int(os.environ.get("KAFKA_KILLS", 4))
# The producer stops by itself when it is this far ahead of its acknowledgements.
MAX_UNACKNOWLEDGED = 3000
CLIENT = {
    "reconnect.backoff.max.ms": 200,
    "retry.backoff.max.ms": 200,
    "log_level": 2,
}


def numbered(number):
    return b"%0200d" % number


class Run:
    """Each partition's records are numbered from 0, so one that is lost, doubled or reordered is not at its offset."""

    def __init__(self, bootstrap):
        self.client = CLIENT | {"bootstrap.servers": bootstrap}
        self.sent, self.acknowledged, self.read, self.committed = ([0 for _ in PARTITIONS] for _ in range(4))
        self.reassigned, self.assignments, self.is_producing = set(), 0, True
        self.producer = Producer(self.client | {"enable.idempotence": True, "linger.ms": 1})
        self.members = [Member(self), Member(self)]

    def on_delivery(self, error, message):
        assert error is None, error
        assert message.value() == numbered(self.acknowledged[message.partition()]), "acknowledged out of order"
        self.acknowledged[message.partition()] += 1

    def on_record(self, message):
        partition, offset = message.partition(), message.offset()
        assert message.value() == numbered(offset), f"offset {offset} of {partition} is record {int(message.value())}"
        # Only a partition's new holder may read anything again, and only what was not committed.
        earliest = self.committed[partition] if partition in self.reassigned else self.read[partition]
        assert earliest <= offset <= self.read[partition], f"{partition} went to {offset}: {self}"
        self.reassigned.discard(partition)
        self.read[partition] = offset + 1

    def step(self):
        if self.is_producing and sum(self.sent) - sum(self.acknowledged) < MAX_UNACKNOWLEDGED:
            for partition in PARTITIONS:
                value = numbered(self.sent[partition])
                self.producer.produce(TOPIC, value, partition=partition, on_delivery=self.on_delivery)
                self.sent[partition] += 1
        self.producer.poll(0)
        for member in self.members:
            member.step()

    def until(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting until {what}: {self}"
            self.step()

    def until_all_advance(self):
        wanted = [sent + 10 for sent in self.sent]
        self.until("new records are committed", lambda: all(a >= b for a, b in zip(self.committed, wanted)))

    def until_shared(self):
        def is_shared():
            shares = [len(it.consumer.assignment()) for it in self.members]
            return sum(shares) == len(PARTITIONS) and max(shares) - min(shares) <= 1

        self.until("all have a share", is_shared)

    def __str__(self):
        return f"sent {self.sent}, acknowledged {self.acknowledged}, read {self.read}, committed {self.committed}"


class Member:
    def __init__(self, run):
        self.run, self.is_committing = run, False
        settings = {"group.id": GROUP, "enable.auto.commit": False, "on_commit": self.on_commit}
        timing = {"heartbeat.interval.ms": 200, "session.timeout.ms": PATIENCE * 1000, "fetch.error.backoff.ms": 100}
        self.consumer = Consumer(run.client | settings | timing | {"auto.offset.reset": "earliest"})
        self.consumer.subscribe([TOPIC], on_assign=self.on_assign)

    def on_assign(self, _, partitions):
        self.run.assignments += 1
        self.run.reassigned |= {it.partition for it in partitions}

    def on_commit(self, error, partitions):
        self.is_committing = False
        for it in partitions:
            if not error and not it.error:
                self.run.committed[it.partition] = max(self.run.committed[it.partition], it.offset)

    def step(self):
        for message in self.consumer.consume(1000, 0.005):
            assert not message.error(), message.error()
            self.run.on_record(message)
        held = {it.partition for it in self.consumer.assignment()} - self.run.reassigned
        ahead = [
            TopicPartition(TOPIC, it, self.run.read[it]) for it in held if self.run.read[it] > self.run.committed[it]
        ]
        # One at a time, or the client's own retry of an older commit could overtake a newer one.
        if ahead and not self.is_committing:
            self.is_committing = True
            self.consumer.commit(offsets=ahead)


@pytest.mark.rangelog_only("a failover that starts no rebalance")
def test_kills_of_the_primary_and_of_the_groups_owner_lose_double_and_reorder_nothing(own_cluster, topics):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    topics.create(cluster, TOPIC, len(PARTITIONS), {"segment.bytes": 65536})
    run = Run(cluster.bootstrap)
    run.until_shared()
    run.until_all_advance()
    assignments = run.assignments

    def any_node():
        return wire.Connection(*cluster.address("kafka", 1).rsplit(":", 1))

    def owner():
        return any_node().call(wire.FIND_COORDINATOR, 0, wire.string(GROUP)).take("hi")[1]

    def primary():
        return any_node().metadata([TOPIC]).topics[TOPIC][1][0]

    for kill in range(1, KILLS + 1):
        victim = owner() if (KILLS - kill) % 2 == 0 else primary()
        if kill == KILLS:
            assert run.assignments == assignments, "a failover cost the members their generation"
            run.members.append(Member(run))
        meanwhile(run.step, cluster.stop, victim, signal.SIGKILL)
        run.until_shared()
        run.until_all_advance()
        meanwhile(run.step, cluster.start, [victim])
        meanwhile(run.step, until, "the cluster is whole", cluster.is_whole)

    run.is_producing = False
    run.until("all is committed", lambda: run.sent == run.acknowledged == run.committed)
    partitions, consumer = [TopicPartition(TOPIC, it) for it in PARTITIONS], run.members[0].consumer
    assert [it.offset for it in consumer.committed(partitions, PATIENCE)] == run.sent
    assert [consumer.get_watermark_offsets(it, PATIENCE) for it in partitions] == [(0, sent) for sent in run.sent]
    for member in run.members:
        member.consumer.close()


@pytest.mark.rangelog_only("librdkafka hangs for good once Kafka has dropped the coordinator from its brokers")
def test_a_transactional_producer_goes_on_sending_positions_when_the_groups_coordinator_dies(own_cluster, topics):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    topics.create(cluster, TOPIC, 3)
    settings = CLIENT | {"bootstrap.servers": cluster.bootstrap, "topic.metadata.refresh.interval.ms": 100}
    producer = Producer(settings | {"transactional.id": "billing-1"})
    consumer = Consumer(settings | {"group.id": GROUP})
    producer.init_transactions(PATIENCE)

    def book(position):
        producer.begin_transaction()
        for partition in range(3):
            producer.produce(TOPIC, b"bill", partition=partition)
        producer.flush(PATIENCE)
        positions = [TopicPartition(TOPIC, 0, position)]
        producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata(), PATIENCE)
        producer.commit_transaction(PATIENCE)

    def ask(node):
        return wire.Connection(*cluster.address("kafka", node).rsplit(":", 1))

    book(1)
    victim = ask(1).call(wire.FIND_COORDINATOR, 0, wire.string(GROUP)).take("hi")[1]
    cluster.stop(victim, signal.SIGKILL)

    def has_noticed():
        brokers = producer.list_topics(TOPIC, PATIENCE).brokers.values()
        return cluster.address("kafka", victim) not in [f"{it.host}:{it.port}" for it in brokers]

    until("the producer has heard that the node is down", has_noticed)
    # The hang ignores the call's own timeout.
    booking = threading.Thread(target=book, args=[2], daemon=True)
    booking.start()
    until("the second transaction is committed", lambda: not booking.is_alive())
    assert consumer.committed([TopicPartition(TOPIC, 0)], PATIENCE)[0].offset == 2
    consumer.close()
