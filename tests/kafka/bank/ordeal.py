"""Keeps all jobs busy on one cluster, while its nodes and their own instances fail."""

import contextlib
import time
from typing import NamedTuple

from harness.faults import FULL_DISK, Faults
from harness.soak import RESHAPE_PAUSE_SECONDS, TOPIC_SETTINGS
from harness.topics import FIXED, KINDS, Topics
from harness.waiting import PATIENCE, meanwhile, until

from . import audit
from .job import PARTITIONS, POSITIONED, WRITTEN, Job


class Outcome(NamedTuple):
    anomalies: dict
    aborted_entries: int
    summary: str


class Ordeal:
    """Must be made and used inside `machines.isolated`."""

    def __init__(self, cluster, pace, cleanup):
        self.cluster = cluster
        self.pace = pace
        self.cleanup = cleanup
        self.jobs = []
        self.topics = {it: cleanup.enter_context(contextlib.closing(Topics(it, RESHAPE_PAUSE_SECONDS))) for it in KINDS}
        self.node_faults = Faults(cluster, self._offer).by_name()
        cluster.start(cluster.nodes)

    def start(self, kinds):
        """Starts these jobs, each of which writes to a topic of its kind."""
        for name, kind in kinds.items():
            self.topics[FIXED].create(self.cluster, f"{name}-transfers", PARTITIONS)
            self.topics[kind].create(self.cluster, f"{name}-entries", PARTITIONS, TOPIC_SETTINGS)
        until("the topics have all their copies", self.cluster.is_whole)
        self.jobs = [self.cleanup.enter_context(contextlib.closing(Job(it, self.cluster))) for it in kinds]
        self._recover("the start")
        for job in self.jobs:
            job.longest_recovery = 0

    def run_round(self, draw, fills_disks):
        """Every fault once."""
        node_faults = [it for it in self.node_faults if fills_disks or it != FULL_DISK]
        instance_faults = {
            "one instance dies and the other outlives its session": self._kill_one_and_evict_the_other,
            "an instance outlives its session with its positions pending": self._evict_with_positions_pending,
            "an instance outlives its transaction": self._outlast_the_timeout,
        }
        names = [*node_faults, *instance_faults]
        for name in draw.sample(names, len(names)):
            if name in instance_faults:
                print(f"{time.strftime('%T')} {name}", flush=True)
                instance_faults[name](*draw.sample(range(2), 2))
            else:
                self._strike_node(name, draw.choice(self.cluster.nodes), draw.choice(self.pace.fault_lengths))
            self._recover(name)

    def finish(self):
        """Lets the jobs catch up, and gives the outcome of each."""
        for topics in self.topics.values():
            topics.prove_reshaped()
        return {job.name: outcome(job) for job in self.jobs}

    def _strike_node(self, fault, node, seconds):
        print(f"{time.strftime('%T')} node {node}: {fault}, for {seconds} s", flush=True)
        with self.node_faults[fault](node):
            for _ in range(seconds * self.pace.offers_per_second):
                self._offer()

    def _kill_one_and_evict_the_other(self, zombie, other):
        """The restart must abort the dead one's transaction, and the zombie's positions must be refused."""
        self._trap({zombie: WRITTEN, other: POSITIONED})
        with self._frozen(zombie):
            for job in self.jobs:
                job.instances[other].kill_and_restart()
            self._until_each("has only its new member", lambda job: job.is_shared_by([job.instances[other]]))

    def _evict_with_positions_pending(self, zombie, other):
        """The zombie may still commit, so the member that gets its partitions must wait to learn where they stand."""
        self._trap({zombie: POSITIONED})
        with self._frozen(zombie):
            self._until_each("has dropped its zombie", lambda job: job.is_shared_by([job.instances[other]]))

    def _outlast_the_timeout(self, zombie, _other):
        """Nothing more can be read until its transaction has been aborted, and then it must not commit."""
        self._trap({zombie: POSITIONED})
        with self._frozen(zombie):
            self._until_all_book("an instance froze")

    def _trap(self, traps):
        """`traps` has one for some of each job's instances, by their numbers."""
        for job in self.jobs:
            for number, trap in traps.items():
                job.instances[number].set_trap(trap)
        self._until_each("is trapped", lambda job: all(job.instances[it].is_trapped() for it in traps))

    @contextlib.contextmanager
    def _frozen(self, number):
        for job in self.jobs:
            job.instances[number].freeze()
        yield
        for job in self.jobs:
            job.instances[number].thaw()

    def _recover(self, fault):
        began = time.monotonic()
        meanwhile(self._offer, until, f"the cluster is whole after {fault}", self.cluster.is_whole)
        self._until_each(f"has both members after {fault}", lambda job: job.is_shared_by(job.instances))
        for job, moment in self._until_all_book(fault).items():
            job.longest_recovery = max(job.longest_recovery, moment - began)

    def _until_all_book(self, since):
        marks = {job: len(job.transfers) for job in self.jobs}
        return self._until_each(f"books again since {since}", lambda job: job.has_booked_since(marks[job]))

    def _until_each(self, what, holds):
        """The load goes on meanwhile. Returns the moment at which each job was found so."""
        deadline = time.monotonic() + PATIENCE
        moments = {}
        while waiting := [job for job in self.jobs if job not in moments]:
            assert time.monotonic() < deadline, "\n".join([f"gave up waiting until each {what}:", *map(str, waiting)])
            self._offer()
            moments |= {job: time.monotonic() for job in waiting if holds(job)}
        return moments

    def _offer(self):
        for job in self.jobs:
            job.offer()
        time.sleep(1 / self.pace.offers_per_second)


def outcome(job):
    until(f"{job.name} has committed the end of its input", job.has_committed_its_input)
    # If it never gets there, the audit says what is missing.
    deadline = time.monotonic() + PATIENCE
    until(f"{job.name} has booked all", lambda: job.has_booked_all() or time.monotonic() > deadline, 2 * PATIENCE)
    stored = job.stored()
    job.watch()
    aborted = len(job.stored("read_uncommitted")) - len(stored)
    summary = (
        f"{job.name}: {len(job.transfers)} transfers, {len(stored)} entries and {aborted} aborted ones; "
        f"the slowest recovery took {job.longest_recovery:.1f} s; it survived {dict(job.errors_survived())}"
    )
    return Outcome(audit.anomalies(job.transfers, stored, job.watched), aborted, summary)
