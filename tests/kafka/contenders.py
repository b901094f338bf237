"""Brokers that take turns at a benchmark, each with a Java client of its own. Those that wait are frozen."""

import contextlib
import signal
import statistics
import subprocess

from harness import java
from harness.cluster import environment
from harness.plugin import BROKERS
from harness.waiting import until

HOUR_MS = 3_600_000
# No node may be taken for dead because it was frozen for the other broker's turn.
SETTINGS = {
    "rangelog": {"liveness.timeout": "10m"},
    "kafka": {
        "broker.session.timeout.ms": HOUR_MS,
        "replica.lag.time.max.ms": HOUR_MS,
        "controller.quorum.fetch.timeout.ms": HOUR_MS,
    },
}


class Contender:
    """A cluster of three nodes. A benchmark's own kind has `prepare`, which starts the client, and `measure`."""

    # The folder of its Java programs, and what else it sets for each broker.
    PROGRAMS = ""
    SETTINGS = {}

    def __init__(self, broker, home, cleanup):
        settings = SETTINGS[broker] | self.SETTINGS.get(broker, {})
        self.cluster = cleanup.enter_context(contextlib.closing(BROKERS[broker](home, 3, False, settings)))
        self.cluster.start(self.cluster.nodes)
        self.turns = []
        self._cleanup = cleanup

    def start_client(self, program, *args):
        command = java.own_command(self.PROGRAMS, program, self.cluster.bootstrap, *args)
        self.client = subprocess.Popen(
            command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._cleanup.callback(self.client.wait)
        self._cleanup.callback(self.client.kill)

    def ask(self, *order):
        print(*order, file=self.client.stdin, flush=True)
        answer = self.client.stdout.readline()
        assert answer, "the client has failed"
        return [float(it) for it in answer.split()]

    def signal(self, number):
        for process in [*self.cluster.processes.values(), self.client]:
            process.send_signal(number)

    def take_turn(self):
        self.signal(signal.SIGCONT)
        # What fell due during the freeze is done before the clock starts.
        until("the cluster is whole", self.cluster.is_whole)
        self.turns.append(self.measure())
        self.signal(signal.SIGSTOP)
        shown = "; ".join(f"{value:.1f} {name}" for name, value in self.turns[-1].items())
        print(f"{self.cluster.broker}: {shown}", flush=True)


def compare(kind, turns, pytestconfig, tmp_path_factory, monkeypatch):
    """Prints the medians of each broker's turns."""
    # The harness's options suit short runs, and would deny Java the optimising compiler and its usual collector.
    java.class_archive()
    java.classes(kind.PROGRAMS, "kafka")
    monkeypatch.setattr(java, "QUICK_START", ["-XX:+UseG1GC"])
    contenders = {}
    print()
    with contextlib.ExitStack() as cleanup:
        for broker in pytestconfig.getoption("--broker") or BROKERS:
            contender = contenders[broker] = kind(broker, tmp_path_factory.mktemp(broker), cleanup)
            contender.prepare()
            contender.signal(signal.SIGSTOP)
        for _ in range(turns):
            for contender in contenders.values():
                contender.take_turn()

    print(f"\nThe medians of {turns} turns:")
    for figure in contender.turns[0]:
        medians = {broker: statistics.median(turn[figure] for turn in it.turns) for broker, it in contenders.items()}
        ratio = f"; Rangelog's is {medians['rangelog'] / medians['kafka']:.2f} of Kafka's" if len(medians) > 1 else ""
        print(f"  {figure}: " + ", ".join(f"{broker} {value:.1f}" for broker, value in medians.items()) + ratio)
