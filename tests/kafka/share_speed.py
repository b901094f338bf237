"""Measures how many records a second a share group takes and acknowledges from a filled topic on three nodes.

RANGELOG_BINARY=$PWD/target/release/rangelog tests/kafka/run -s share_speed.py --broker rangelog --broker kafka

The records have 100 bytes, in batches of the 16 KiB that Java's producer makes. They lie in three partitions, which
have three replicas and a leader each. The members are Java's `KafkaShareConsumer` with its default settings, so a poll
accepts what the last one gave. Each measurement has a new group, with the broker's default settings but for
`share.auto.offset.reset=earliest`. The clock starts once every member has its assignment. It stops when three quarters
of the records are taken and their acknowledgements confirmed, so that no fetch waits at the end of the topic. The
group's lag must then show them as finished.

The brokers take turns, each with a client of its own, and the figures are the medians of the turns. While one has its
turn, the other's nodes and client are frozen, since Kafka's are busy even when idle. Each broker has its default
durability: Rangelog syncs every write on a majority, and Kafka syncs no acknowledgement. SCALE=0.02 makes a short run.
With `--broker` given once, only that broker is measured.
"""

import os
import uuid

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from contenders import Contender, compare
from harness.waiting import PATIENCE, until
from shares import EARLIEST, Group

SCALE = float(os.environ.get("SCALE", "1"))
TURNS = 3 if SCALE >= 1 else 1
# Enough for the optimising compiler to have seen Kafka's paths some ten thousand times.
WARM_UPS = 4 if SCALE >= 1 else 0
RECORDS = round(1_600_000 * SCALE)
MEMBERS = [1, 6]
TOPIC = "jobs"
PARTITIONS = 3
VALUE = bytes(100)
# Half of what librdkafka's queue holds.
FLUSH_EVERY = 50_000


def fill(cluster):
    settings = cluster.librdkafka_settings() | {"log_level": 0}
    admin = AdminClient(settings)
    admin.create_topics([NewTopic(TOPIC, PARTITIONS, 3)])[TOPIC].result(PATIENCE)
    until("the topic has all its copies", cluster.is_whole)
    failures = []
    settings |= {"delivery.report.only.error": True, "on_delivery": lambda error, _: failures.append(error)}
    producer = Producer(settings | {"enable.idempotence": True, "batch.size": 16 << 10, "linger.ms": 100})
    for first in range(0, RECORDS, FLUSH_EVERY):
        for number in range(first, min(first + FLUSH_EVERY, RECORDS)):
            producer.produce(TOPIC, VALUE, partition=number % PARTITIONS)
        assert producer.flush(PATIENCE) == 0 and failures == []


class Taker(Contender):
    PROGRAMS = "share"

    def prepare(self):
        fill(self.cluster)
        self.start_client("Takes")
        for _ in range(WARM_UPS):
            self.rate(max(MEMBERS))

    def rate(self, members):
        group = Group(self.cluster.bootstrap, f"group-{uuid.uuid4().hex[:12]}").configure(EARLIEST)
        self.ask("join", group.name, TOPIC, members)
        group.until_assigned(members)
        taken, seconds = self.ask("take", RECORDS * 3 // 4)

        def is_recorded():
            lags = {partition: row.Lag for (_, partition), row in group.offsets().items() if row.Lag >= 0}
            return sum(len(range(it, RECORDS, PARTITIONS)) - lag for it, lag in lags.items()) >= taken

        until("all that was taken is finished", is_recorded)
        return taken / seconds

    def measure(self):
        return {f"records/s, {it} at once": self.rate(it) for it in MEMBERS}


def test_share_speed(pytestconfig, tmp_path_factory, monkeypatch):
    compare(Taker, TURNS, pytestconfig, tmp_path_factory, monkeypatch)
