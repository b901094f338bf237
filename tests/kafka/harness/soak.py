"""Keeps clients busy while a cluster's nodes are killed, frozen, cut off, restarted and left without disk."""

import contextlib
import random
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import reading
from .cluster import Cluster
from .faults import Faults
from .ledger import Ledger
from .load import PARTITIONS, Load
from .topics import ELASTIC, KINDS, Topics
from .waiting import PATIENCE, meanwhile, until

# Small segments, so that the faults also meet rolls and sealed segments. Kafka allows no less.
TOPIC_SETTINGS = {"segment.bytes": str(1 << 20), "segment.ms": "10000"}
# Short enough that every fault meets splits and merges.
RESHAPE_PAUSE_SECONDS = 0.5


class Pace(NamedTuple):
    # Each producer is offered this many records a second, so the load is bounded by the length of the soak.
    offers_per_second: int
    # A fault lasts for one of these numbers of seconds of that load.
    fault_lengths: Sequence[int]


# Its faults outlast Rangelog's failover.
SHORT = Pace(5, [3])
# Its longest faults outlast the timeouts and the sessions of the clients.
LONG = Pace(10, [1, 3, 3, 8, 15, 35, 50])


class Soak:
    """Must be made and used inside `machines.isolated`."""

    def __init__(self, cluster: Cluster, pace: Pace, cleanup: contextlib.ExitStack) -> None:
        self.cluster = cluster
        self.pace = pace
        self.cleanup = cleanup
        self.faults = Faults(cluster, self._offer).by_name()
        self.loads: list[Load] = []
        self.topics = {it: cleanup.enter_context(contextlib.closing(Topics(it, RESHAPE_PAUSE_SECONDS))) for it in KINDS}
        cluster.start(cluster.nodes)

    def start(self, kinds: Mapping[str, str]) -> None:
        """Starts these clients, each on a topic of its kind."""
        for client, kind in kinds.items():
            self.topics[kind].create(self.cluster, client, PARTITIONS, TOPIC_SETTINGS)
        until("the topics have all their copies", self.cluster.is_whole)
        self.loads = [self.cleanup.enter_context(contextlib.closing(Load(it, self.cluster))) for it in kinds]
        for load in self.loads:
            load.join()
        self._until_all_advance("the start")
        for load in self.loads:
            load.longest_recovery = 0

    def run_round(self, draw: random.Random) -> None:
        """Every fault once, and then a rolling restart."""
        for name, fault in draw.sample(list(self.faults.items()), k=len(self.faults)):
            node = draw.choice(self.cluster.nodes)
            seconds = draw.choice(self.pace.fault_lengths)
            print(f"{time.strftime('%T')} node {node}: {name}, for {seconds} s", flush=True)
            with fault(node):
                for _ in range(seconds * self.pace.offers_per_second):
                    self._offer()
            self._recover(f"node {node}: {name}")
        print(f"{time.strftime('%T')} a rolling restart", flush=True)
        for node in self.cluster.nodes:
            meanwhile(self._offer, self.cluster.stop, node)
            meanwhile(self._offer, self.cluster.start, [node])
            meanwhile(self._offer, until, f"the cluster is whole with node {node}", self.cluster.is_whole)
        self._recover("a rolling restart")

    def finish(self) -> dict[str, Ledger]:
        """Lets the clients catch up, and gives the history of each."""
        for topics in self.topics.values():
            topics.prove_reshaped()
        for load in self.loads:
            until(f"{load.client} knows the outcome of every record", load.is_settled)
        return {load.client: self._final_ledger(load) for load in self.loads}

    def _final_ledger(self, load: Load) -> Ledger:
        stored = reading.stored(self.cluster, load.client)
        ends = [sum(it.partition == partition for it in stored) for partition in range(PARTITIONS)]
        until(f"the group of {load.client} has committed {ends}", lambda: load.committed() == ends)
        return load.ledger(stored)

    def _recover(self, fault: str) -> None:
        changes = self.topics[ELASTIC].changes()
        self._until_all_advance(fault)
        meanwhile(
            self._offer, until, f"reshaping goes on after {fault}", lambda: self.topics[ELASTIC].have_changed(changes)
        )
        meanwhile(self._offer, until, f"the cluster is whole after {fault}", self.cluster.is_whole)
        for load in self.loads:
            meanwhile(self._offer, load.note_commits)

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

    def _offer(self) -> None:
        for load in self.loads:
            load.offer()
        time.sleep(1 / self.pace.offers_per_second)
