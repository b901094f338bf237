"""Keeps clients busy while a cluster's nodes are killed, frozen, cut off, restarted and left without disk."""

import contextlib
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from confluent_kafka.admin import AdminClient, NewTopic

from .cluster import Cluster
from .ledger import Ledger
from .load import PARTITIONS, Load
from .machines import Namespaces
from .waiting import PATIENCE, until

# Each producer is offered this many records a second, so the load is bounded by the length of the soak.
OFFERS_PER_SECOND = 10
# Small segments, so that the faults also meet rolls and sealed segments. Kafka allows no less.
TOPIC_SETTINGS = {"segment.bytes": str(1 << 20), "segment.ms": "10000"}


class Soak:
    """Must be made and used inside `machines.isolated`. Each fault is a context, in which it lasts."""

    def __init__(self, cluster: Cluster, cleanup: contextlib.ExitStack) -> None:
        self.cluster = cluster
        self.cleanup = cleanup
        self.machines = cluster.machines = Namespaces({node: cluster.directory(node) for node in cluster.nodes})
        self.loads: list[Load] = []
        cluster.start(cluster.nodes)

    def start(self, clients: Sequence[str]) -> None:
        admin: Any = AdminClient({**self.cluster.librdkafka_settings(), "log_level": 0})
        topics = [NewTopic(client, PARTITIONS, 3, config=TOPIC_SETTINGS) for client in clients]
        for creation in admin.create_topics(topics).values():
            creation.result(PATIENCE)
        until("the topics have all their copies", self.cluster.is_whole)
        self.loads = [self.cleanup.enter_context(contextlib.closing(Load(it, self.cluster))) for it in clients]
        for load in self.loads:
            load.join()
        self._until_all_advance("the start")
        for load in self.loads:
            load.longest_recovery = 0

    def faults(self) -> dict[str, Callable[[int], contextlib.AbstractContextManager[None]]]:
        return {
            "kill -9": self._killed,
            "freeze": self._frozen,
            "cut from its peers": lambda node: self._cut(node, "peers"),
            "cut from everyone": lambda node: self._cut(node, "peers", "clients"),
            "full disk": self._full,
        }

    def run_round(self, draw: random.Random, lengths: Sequence[int]) -> None:
        """Every fault once, each for one of these numbers of seconds of load, and then a rolling restart."""
        for name, fault in draw.sample(list(self.faults().items()), k=len(self.faults())):
            node = draw.choice(self.cluster.nodes)
            seconds = draw.choice(lengths)
            print(f"{time.strftime('%T')} node {node}: {name}, for {seconds} s", flush=True)
            with fault(node):
                for _ in range(seconds * OFFERS_PER_SECOND):
                    self._offer()
            self._recover(f"node {node}: {name}")
        print(f"{time.strftime('%T')} a rolling restart", flush=True)
        for node in self.cluster.nodes:
            self._under_load(self.cluster.stop, node)
            self._under_load(self.cluster.start, [node])
            self._under_load(until, f"the cluster is whole with node {node}", self.cluster.is_whole)
        self._recover("a rolling restart")

    def finish(self) -> dict[str, Ledger]:
        """Lets the clients catch up, and gives the history of each."""
        for load in self.loads:
            until(f"{load.client} knows the outcome of every record", load.is_settled)
        return {load.client: self._final_ledger(load) for load in self.loads}

    def _final_ledger(self, load: Load) -> Ledger:
        stored = load.stored()
        ends = [sum(it.partition == partition for it in stored) for partition in range(PARTITIONS)]
        until(f"the group of {load.client} has committed {ends}", lambda: load.committed() == ends)
        return load.ledger(stored)

    @contextlib.contextmanager
    def _killed(self, node: int) -> Iterator[None]:
        self.cluster.stop(node, signal.SIGKILL)
        yield
        self._under_load(self.cluster.start, [node])

    @contextlib.contextmanager
    def _frozen(self, node: int) -> Iterator[None]:
        self.cluster.processes[node].send_signal(signal.SIGSTOP)
        yield
        self.cluster.processes[node].send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _cut(self, node: int, *networks: str) -> Iterator[None]:
        for network in networks:
            self.machines.unplug(node, network)
        yield
        for network in networks:
            self.machines.plug(node, network)

    @contextlib.contextmanager
    def _full(self, node: int) -> Iterator[None]:
        self.machines.fill_disk(node)
        yield
        self.machines.free_disk(node)
        # Kafka never uses a directory again after a failed write, until it is restarted.
        if self.cluster.broker == "kafka":
            self.cluster.processes[node].kill()
            self.cluster.processes[node].wait()
        # A node stops when a write fails, and its supervisor starts it again.
        if self.cluster.processes[node].poll() is not None:
            del self.cluster.processes[node]
            self._under_load(self.cluster.start, [node])

    def _recover(self, fault: str) -> None:
        self._until_all_advance(fault)
        self._under_load(until, f"the cluster is whole after {fault}", self.cluster.is_whole)
        for load in self.loads:
            self._under_load(load.note_commits)

    def _until_all_advance(self, since: str) -> None:
        began = time.monotonic()
        marks = {load: load.mark() for load in self.loads}
        while marks:
            waited = time.monotonic() - began
            assert waited < PATIENCE, "\n".join([f"stalled since {since}:", *map(str, marks)])
            for load in marks:
                load.longest_recovery = max(load.longest_recovery, waited)
            self._offer()
            marks = {load: mark for load, mark in marks.items() if not load.has_advanced(mark)}

    def _under_load(self, action: Callable[..., object], *args: object) -> None:
        with ThreadPoolExecutor(1) as thread:
            acting = thread.submit(action, *args)
            while not acting.done():
                self._offer()
            acting.result()

    def _offer(self) -> None:
        for load in self.loads:
            load.offer()
        time.sleep(1 / OFFERS_PER_SECOND)
