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

import contextlib
import os
import signal
import statistics
import subprocess

from confluent_kafka.admin import AdminClient, NewTopic

from harness import java
from harness.cluster import environment
from harness.plugin import BROKERS
from harness.waiting import PATIENCE, until

SCALE = float(os.environ.get("SCALE", "1"))
BACKOFF_MS = os.environ.get("BACKOFF_MS")
TURNS = 5 if SCALE >= 1 else 2
TURN_MS = round(5000 * SCALE)
# Enough for the optimising compiler to have seen Kafka's paths some thousand times.
WARM_UP_MS = round(60_000 * SCALE)
PRODUCERS = [1, 8]
HOUR_MS = 3_600_000
# No node may be taken for dead because it was frozen for the other broker's turn.
SETTINGS = {
    "rangelog": {"liveness.timeout": "10m"},
    "kafka": {
        "broker.session.timeout.ms": HOUR_MS,
        "replica.lag.time.max.ms": HOUR_MS,
        "controller.quorum.fetch.timeout.ms": HOUR_MS,
        **({"add.partitions.to.txn.retry.backoff.ms": BACKOFF_MS} if BACKOFF_MS else {}),
    },
}


class Contender:
    """A cluster and its client."""

    def __init__(self, broker, home, cleanup):
        self.cluster = cleanup.enter_context(contextlib.closing(BROKERS[broker](home, 3, False, SETTINGS[broker])))
        self.cluster.start(self.cluster.nodes)
        admin = AdminClient(self.cluster.librdkafka_settings() | {"log_level": 0})
        for creation in admin.create_topics([NewTopic(it, 3, 3) for it in ("rate", "delay")]).values():
            creation.result(PATIENCE)
        until("the topics have all their copies", self.cluster.is_whole)
        command = java.own_command("commits", "Commits", self.cluster.bootstrap, BACKOFF_MS or 100)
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

    def warm_up(self, milliseconds):
        self.ask("rate", "rate", max(PRODUCERS), milliseconds * 3 // 4)
        self.ask("delay", "delay", milliseconds // 4)

    def take_turn(self):
        # What fell due during the freeze is done before the clock starts.
        until("the cluster is whole", self.cluster.is_whole)
        self.warm_up(TURN_MS // 2)
        figures = {f"commits/s, {it} at once": self.ask("rate", "rate", it, TURN_MS)[0] for it in PRODUCERS}
        delays = sorted(self.ask("delay", "delay", 2 * TURN_MS))
        figures |= {f"ms to a reader, p{it}": delays[len(delays) * it // 100] / 1000 for it in (50, 99)}
        self.turns.append(figures)
        shown = "; ".join(f"{value:.1f} {name}" for name, value in figures.items())
        print(f"{self.cluster.broker}: {shown} of {len(delays)}", flush=True)

    def median(self, figure):
        return statistics.median(turn[figure] for turn in self.turns)


def test_transaction_speed(pytestconfig, tmp_path_factory, monkeypatch):
    # The harness's options suit short runs, and would deny Java the optimising compiler and its usual collector.
    java.class_archive()
    java.classes("commits", "kafka")
    monkeypatch.setattr(java, "QUICK_START", ["-XX:+UseG1GC"])
    contenders = {}
    print()
    with contextlib.ExitStack() as cleanup:
        for broker in pytestconfig.getoption("--broker") or BROKERS:
            contender = contenders[broker] = Contender(broker, tmp_path_factory.mktemp(broker), cleanup)
            contender.warm_up(WARM_UP_MS)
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
        print(f"  {figure}: " + ", ".join(f"{broker} {value:.1f}" for broker, value in medians.items()) + ratio)
