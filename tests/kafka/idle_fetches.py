"""Measures what a consumer of many idle partitions costs a node, with a fetch session and without.

tests/kafka/run -s idle_fetches.py --broker rangelog --broker kafka
"""

import functools
import os
import time
from pathlib import Path

import pytest

import specs
import wire
from harness.waiting import PATIENCE, until
from sessions import FINAL_EPOCH, INITIAL_EPOCH, Session, from_the_start

PARTITIONS = int(os.environ.get("PARTITIONS", "10000"))
# Each figure is the mean over at least this long, and at least this many fetches.
SECONDS = 10
COUNT = 10
# Each fetch waits in vain, as an idle consumer's does, but briefly, so that many are counted.
WAIT_MS = 5
VERSION = 17


def cpu_seconds(cluster):
    """Those of all nodes, in user and kernel mode."""
    stats = (Path(f"/proc/{it.pid}/stat").read_text().rpartition(")")[2].split() for it in cluster.processes.values())
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def repeat(cluster, step):
    """How often it ran, the seconds that this took, and the nodes' CPU seconds meanwhile."""
    began = time.monotonic()
    used = cpu_seconds(cluster)
    count = 0
    while time.monotonic() - began < SECONDS or count < COUNT:
        step()
        count += 1
    return count, time.monotonic() - began, cpu_seconds(cluster) - used


def measure(cluster, session, offsets):
    """The bytes of a request and of its response, and its CPU seconds beyond what the nodes use at rest."""
    session.fetch(offsets)
    full = session.request(offsets, wait_ms=WAIT_MS)
    sizes = []

    def step():
        request = session.request({}, wait_ms=WAIT_MS) if session.id else full
        sizes[:] = len(request), len(session.node.call(wire.FETCH, VERSION, request).data)
        session.epoch += bool(session.id)

    # The first round is for Java's compiler.
    repeat(cluster, step)
    count, seconds, used = repeat(cluster, step)
    assert session.fetch({} if session.id else offsets).keys() == (set() if session.id else offsets.keys())
    _, resting_seconds, resting = repeat(cluster, lambda: time.sleep(1))
    return *sizes, (used - resting * seconds / resting_seconds) / count, count


def are_served(node, offsets):
    return not any(row.error for row in Session(node, epoch=FINAL_EPOCH).fetch(offsets).values())


@pytest.mark.parametrize("size", [1, 3])
def test_idle_fetches(own_cluster, broker, size):
    if broker == "kafka" and size > 1:
        pytest.skip("a Kafka broker serves only the partitions that it leads")
    cluster = own_cluster(size, rangelog={"liveness.timeout": "1m"}, kafka={"broker.session.timeout.ms": 600_000})
    cluster.start(cluster.nodes)
    node = specs.Connection(*cluster.address("kafka", 1).rsplit(":", 1))
    node.socket.settimeout(PATIENCE)
    # Kafka makes fewer than 10,000 partitions in one request.
    topics = {f"idle-{first}": min(1000, PARTITIONS - first) for first in range(0, PARTITIONS, 1000)}
    offsets = {}
    for topic, partitions in topics.items():
        wanted = [{"Name": topic, "NumPartitions": partitions, "ReplicationFactor": size}]
        assert node.ask("CreateTopics", 7, Topics=wanted, timeoutMs=PATIENCE * 1000).Topics[0].ErrorCode == 0
        its = from_the_start(topic, partitions)
        until(f"{topic} is served", functools.partial(are_served, node, its))
        offsets |= its

    for kind, epoch in {"without a session": FINAL_EPOCH, "asking for a session": INITIAL_EPOCH}.items():
        asked, answered, cpu, count = measure(cluster, Session(node, VERSION, epoch), offsets)
        figures = f"{asked} + {answered} bytes and {cpu * 1000:.2f} ms of CPU, over {count} fetches"
        print(f"\n{broker}, {size} nodes, {kind}: {figures}")
