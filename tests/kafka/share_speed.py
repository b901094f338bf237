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

import contextlib
import os
import signal
import statistics
import subprocess
import uuid

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from harness import java
from harness.cluster import environment
from harness.plugin import BROKERS
from harness.waiting import PATIENCE, until
from shares import EARLIEST, Group
from transaction_speed import SETTINGS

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


class Contender:
    """A cluster and its client."""

    def __init__(self, broker, home, cleanup):
        self.cluster = cleanup.enter_context(contextlib.closing(BROKERS[broker](home, 3, False, SETTINGS[broker])))
        self.cluster.start(self.cluster.nodes)
        fill(self.cluster)
        command = java.own_command("share", "Takes", self.cluster.bootstrap)
        self.client = subprocess.Popen(
            command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        cleanup.callback(self.client.wait)
        cleanup.callback(self.client.kill)
        self.turns = []

    def ask(self, *order):
        print(*order, file=self.client.stdin, flush=True)
        answer = self.client.stdout.readline()
        assert answer, "the client has failed"
        return [float(it) for it in answer.split()]

    def signal(self, number):
        for process in [*self.cluster.processes.values(), self.client]:
            process.send_signal(number)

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

    def take_turn(self):
        # What fell due during the freeze is done before the clock starts.
        until("the cluster is whole", self.cluster.is_whole)
        figures = {f"records/s, {it} at once": self.rate(it) for it in MEMBERS}
        self.turns.append(figures)
        shown = "; ".join(f"{value:.0f} {name}" for name, value in figures.items())
        print(f"{self.cluster.broker}: {shown}", flush=True)

    def median(self, figure):
        return statistics.median(turn[figure] for turn in self.turns)


def test_share_speed(pytestconfig, tmp_path_factory, monkeypatch):
    # The harness's options suit short runs, and would deny Java the optimising compiler and its usual collector.
    java.class_archive()
    java.classes("share", "kafka")
    monkeypatch.setattr(java, "QUICK_START", ["-XX:+UseG1GC"])
    contenders = {}
    print()
    with contextlib.ExitStack() as cleanup:
        for broker in pytestconfig.getoption("--broker") or BROKERS:
            contender = contenders[broker] = Contender(broker, tmp_path_factory.mktemp(broker), cleanup)
            for _ in range(WARM_UPS):
                contender.rate(max(MEMBERS))
            contender.signal(signal.SIGSTOP)
        for _ in range(TURNS):
            for contender in contenders.values():
                contender.signal(signal.SIGCONT)
                contender.take_turn()
                contender.signal(signal.SIGSTOP)

    print(f"\nThe medians of {TURNS} turns:")
    for figure in contender.turns[0]:
        medians = {broker: it.median(figure) for broker, it in contenders.items()}
        ratio = f"; Rangelog's is {medians['rangelog'] / medians['kafka']:.2f} of Kafka's" if len(medians) > 1 else ""
        print(f"  {figure}: " + ", ".join(f"{broker} {value:.0f}" for broker, value in medians.items()) + ratio)
