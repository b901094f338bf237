"""Measures how many small transactions three nodes commit a second, and how soon a reader sees a commit.

RANGELOG_BINARY=$PWD/target/release/rangelog tests/kafka/run -s transaction_speed.py --broker rangelog --broker kafka

A transaction has one record of 100 bytes for each of three partitions, which have three replicas and a leader each.
The client is Java's, with `linger.ms=0`. The brokers take turns, each with a client of its own, and the figures are the
medians of the turns. While one has its turn, the other's nodes and client are frozen, since Kafka's are busy even when
idle. The delay runs from calling commit, with the records acknowledged, until a `read_committed` reader has all three.

Each broker has its default durability: Rangelog syncs every write on a majority, and Kafka syncs no record. SCALE=0.05
makes a short run. While Kafka is still ending a producer's last transaction, it and the client wait and try again, by
default after 20 and 100 ms. BACKOFF_MS=1 sets both, which shows how much of the difference is only that waiting.
With `--broker` given once, only that broker is measured.
"""

import os

from confluent_kafka.admin import AdminClient, NewTopic

from contenders import Contender, compare
from harness.waiting import PATIENCE, until

SCALE = float(os.environ.get("SCALE", "1"))
BACKOFF_MS = os.environ.get("BACKOFF_MS")
TURNS = 5 if SCALE >= 1 else 2
TURN_MS = round(5000 * SCALE)
# Enough for the optimising compiler to have seen Kafka's paths some thousand times.
WARM_UP_MS = round(60_000 * SCALE)
PRODUCERS = [1, 8]


class Committer(Contender):
    PROGRAMS = "commits"
    SETTINGS = {"kafka": {"add.partitions.to.txn.retry.backoff.ms": BACKOFF_MS} if BACKOFF_MS else {}}

    def prepare(self):
        admin = AdminClient(self.cluster.librdkafka_settings() | {"log_level": 0})
        for creation in admin.create_topics([NewTopic(it, 3, 3) for it in ("rate", "delay")]).values():
            creation.result(PATIENCE)
        until("the topics have all their copies", self.cluster.is_whole)
        self.start_client("Commits", BACKOFF_MS or 100)
        self.warm_up(WARM_UP_MS)

    def warm_up(self, milliseconds):
        self.ask("rate", "rate", max(PRODUCERS), milliseconds * 3 // 4)
        self.ask("delay", "delay", milliseconds // 4)

    def measure(self):
        self.warm_up(TURN_MS // 2)
        figures = {f"commits/s, {it} at once": self.ask("rate", "rate", it, TURN_MS)[0] for it in PRODUCERS}
        delays = sorted(self.ask("delay", "delay", 2 * TURN_MS))
        return figures | {f"ms to a reader, p{it}": delays[len(delays) * it // 100] / 1000 for it in (50, 99)}


def test_transaction_speed(pytestconfig, tmp_path_factory, monkeypatch):
    compare(Committer, TURNS, pytestconfig, tmp_path_factory, monkeypatch)
