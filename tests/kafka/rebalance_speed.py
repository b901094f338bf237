"""Measures how long a consumer group of 200 members on 2,000 partitions takes to settle after one more joins.

RANGELOG_BINARY=$PWD/target/release/rangelog tests/kafka/run -s rebalance_speed.py --broker rangelog --broker kafka

The group has the protocol of KIP-848 and its default settings, on three nodes. All members subscribe to the same 20
topics. They send exact requests, at the moments at which real clients do: a heartbeat when the interval that they were
last told is over, and one at once to acknowledge a new assignment. Their first heartbeats are spread over one interval.

Two times run from the newcomer's first heartbeat. The partitions are *shared* once each has an owner and the shares
differ by at most one. The group is *stable* once the broker lists it so, for which every member needs its new epoch.
The newcomer then leaves, and the figures are those of several such turns. The brokers run one after the other.

SCALE=0.05 makes a short run. With `--broker` given once, only that broker is measured.
"""

import contextlib
import os
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from consumer_groups import Group, Member
from harness import java
from harness.plugin import BROKERS, CALM
from harness.topics import FIXED, Topics
from harness.waiting import PATIENCE, until

SCALE = float(os.environ.get("SCALE", "1"))
MEMBERS = max(1, round(200 * SCALE))
TOPICS = [f"topic-{number}" for number in range(20)]
PARTITIONS_EACH = max(1, round(100 * SCALE))
TURNS = 7 if SCALE >= 1 else 1
GROUP = "workers"
DEFAULT_INTERVAL_SECONDS = 5
# Kafka takes minutes to open all the partitions on a small machine.
SETUP_SECONDS = 5 * PATIENCE


class Worker:
    """A member with a thread, and a connection to the coordinator."""

    def __init__(self, coordinator, topic_ids):
        self.member = Member(Group(coordinator, GROUP), *TOPICS)
        self.member.group.topic_ids = topic_ids
        self.reassigned_at = 0.0
        self._leaving = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._running = None

    def start(self, delay_seconds=0.0):
        self._running = self._thread.submit(self._run, delay_seconds)

    def check_running(self):
        assert not self._running.done(), self._running.exception()

    def close(self):
        self._leaving.set()
        self._thread.shutdown()
        self.member.group.nodes[0].close()

    def _run(self, delay_seconds):
        member = self.member
        if self._leaving.wait(delay_seconds):
            return
        code = member.join()
        while code == 0:
            if member.assigned != member.owned:
                self.reassigned_at = time.monotonic()
                code = member.confirm()
            elif self._leaving.wait(member.reply.HeartbeatIntervalMs / 1000):
                member.leave()
                return
            else:
                code = member.heartbeat()
        raise AssertionError(f"a heartbeat was refused with {code}: {member.reply.ErrorMessage}")


def settle(group, workers):
    """The moments at which the partitions were shared, and at which the group was found stable."""

    def is_shared():
        for worker in workers:
            worker.check_running()
        shares = [it.member.owned for it in workers]
        sizes = [len(it) for it in shares]
        is_whole = sum(sizes) == len(set().union(*shares)) == len(TOPICS) * PARTITIONS_EACH
        return is_whole and max(sizes) - min(sizes) <= 1

    until("the group is stable", lambda: is_shared() and group.listed(StatesFilter=["Stable"]), SETUP_SECONDS)
    return max(it.reassigned_at for it in workers), time.monotonic()


def measure(broker, home):
    """The figures of each turn."""
    with contextlib.ExitStack() as cleanup:
        cluster = cleanup.enter_context(contextlib.closing(BROKERS[broker](home, 3, False, CALM[broker])))
        cluster.start(cluster.nodes)
        for topic in TOPICS:
            Topics(FIXED).create(cluster, topic, PARTITIONS_EACH)
        until("the topics have all their copies", cluster.is_whole, SETUP_SECONDS)
        coordinator = cluster.address("kafka", Group(cluster.bootstrap, GROUP).coordinator())
        group = Group(coordinator, GROUP)
        until("the coordinator knows the topics", lambda: set(TOPICS) <= set(group.nodes[0].metadata(None).topics))
        topic_ids = {topic: group.nodes[0].topic_id(topic) for topic in TOPICS}

        workers = [cleanup.enter_context(contextlib.closing(Worker(coordinator, topic_ids))) for _ in range(MEMBERS)]
        draw = random.Random(1)
        for worker in workers:
            worker.start(draw.uniform(0, DEFAULT_INTERVAL_SECONDS))

        turns = []
        for _ in range(TURNS):
            settle(group, workers)
            before = [it.member.owned for it in workers]
            with contextlib.closing(Worker(coordinator, topic_ids)) as newcomer:
                began = time.monotonic()
                newcomer.start()
                shared, stable = settle(group, [*workers, newcomer])
                moved = sum(len(share - it.member.owned) for share, it in zip(before, workers))
            turns.append({"s until shared": shared - began, "s until stable": stable - began, "moved": moved})
            print(f"{broker}: " + "; ".join(f"{value:.3g} {name}" for name, value in turns[-1].items()), flush=True)
        return turns


def test_rebalance_speed(pytestconfig, tmp_path_factory, monkeypatch):
    # The harness's options suit short runs, and would deny Java the optimising compiler and its usual collector.
    java.class_archive()
    monkeypatch.setattr(java, "QUICK_START", ["-XX:+UseG1GC"])
    print()
    turns = {it: measure(it, tmp_path_factory.mktemp(it)) for it in pytestconfig.getoption("--broker") or BROKERS}

    print(f"\nThe medians of {TURNS} turns, with {MEMBERS} members on {len(TOPICS) * PARTITIONS_EACH} partitions:")
    for figure in next(iter(turns.values()))[0]:
        medians = {broker: statistics.median(turn[figure] for turn in it) for broker, it in turns.items()}
        ratio = f"; Rangelog's is {medians['rangelog'] / medians['kafka']:.2f} of Kafka's" if len(medians) > 1 else ""
        print(f"  {figure}: " + ", ".join(f"{broker} {value:.3g}" for broker, value in medians.items()) + ratio)
