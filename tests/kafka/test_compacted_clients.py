"""Every client reads a compacted topic once, whatever its gaps, and then goes on with what is written later.

All of them read one topic at the same time, each in a group of its own.
"""

import asyncio
import contextlib
import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import aiokafka
import kafka
import pytest

import compacted
import elastic
from applications import committed
from compacted import COMPACT, Log, lasting
from harness.drivers import CLIENTS, NO_VALUE, Driver, Record
from harness.topics import ELASTIC
from harness.waiting import PATIENCE, until

pytestmark = [pytest.mark.any_node, pytest.mark.elastic_too]


class Shape(NamedTuple):
    """The keys of a partition's batches in three stages, between which an elastic topic is reshaped.

    A capital is a tombstone. `gap` is an offset that will hold nothing.
    """

    stages: list[str]
    gap: int


SHAPES = {
    "gaps everywhere": Shape(["ab acdbe ab", "fagb b", "ahb bb"], gap=5),
    "nothing before the last stage": Shape(["ab abc", "ab C", "ab ba"], gap=3),
    "ends early, in a gap and a tombstone": Shape(["ab acdbe", "fa fbe AB FE", ""], gap=9),
    "nothing but the last tombstone": Shape(["ab abc", "ab C", "a AB"], gap=6),
}
# KafkaJS has no other codec.
PARTITIONS = list(itertools.product(SHAPES.values(), ["none", "gzip"], ["from the start", "from the gap"]))
STARTS = {index: shape.gap for index, (shape, _, start) in enumerate(PARTITIONS) if start == "from the gap"}


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory):
    yield from compacted.clusters(tmp_path_factory)


@pytest.fixture
def log(kind, cluster, node, request):
    """The reshapes are the case's own, so that the gaps lie across them."""
    settings = COMPACT | {"delete.retention.ms": 0}
    if kind == ELASTIC:
        topic = elastic.create(cluster, len(PARTITIONS), settings)
    else:
        topic = request.getfixturevalue("new_topic")(len(PARTITIONS), config=settings)
    log = Log(cluster, node, topic)
    for stage, reshapes in enumerate([[], [("split", 0), ("split", 1)], [("merge", 3), ("split", 2)]]):
        for verb, number in reshapes if kind == ELASTIC else []:
            elastic.reshape(cluster, topic, verb, number)
        for partition, (shape, codec, _) in enumerate(PARTITIONS):
            for keys in shape.stages[stage].split():
                write(log, partition, keys, codec)
    if cluster.broker == "kafka":
        # It removes a tombstone only in a pass that has a later record to clean.
        log.compact()
        write_to_all(log, "Y")
    log.alter(compacted.EAGER)
    log.until_it_holds(lasting(log.written))
    return log


def write(log, partition, keys, codec="none"):
    values = (f"{partition}/{offset}" for offset in itertools.count(log.end(partition)))
    log.write([(key.lower(), value if key.islower() else None) for key, value in zip(keys, values)], partition, codec)


def write_to_all(log, key):
    for partition in range(len(PARTITIONS)):
        write(log, partition, key)


def wanted(records):
    ahead = (it for it in records if it.offset >= STARTS.get(it.partition, 0))
    return [Record(it.value or NO_VALUE, it.partition, it.offset) for it in ahead]


def by_partition(records):
    return sorted(records, key=lambda it: it.partition)


class PythonMember:
    """Stands in for a `Driver`, for a library that runs in a thread of this process."""

    def __init__(self, consume, bootstrap, group, topic):
        self.read = []
        self.warnings = []
        self.is_leaving = threading.Event()
        settings = {"bootstrap_servers": bootstrap.split(","), "group_id": group, "auto_offset_reset": "earliest"}
        self.consuming = ThreadPoolExecutor(1).submit(consume, self, topic, settings)

    def take(self, polled):
        records = itertools.chain(*polled.values())
        self.read += [Record(compacted.decoded(it.value) or NO_VALUE, it.partition, it.offset) for it in records]

    def check_running(self):
        assert not self.consuming.done(), self.consuming.exception()

    def close(self):
        self.is_leaving.set()
        self.consuming.result(PATIENCE)


def with_kafka_python(member, topic, settings):
    with contextlib.closing(kafka.KafkaConsumer(topic, **settings)) as consumer:
        # It can stall for good if a poll times out while it joins again, which it does once it knows the partitions.
        member.take(consumer.poll(PATIENCE * 1000))
        while not member.is_leaving.is_set():
            member.take(consumer.poll(200))


def with_aiokafka(member, topic, settings):
    async def consume():
        async with aiokafka.AIOKafkaConsumer(topic, **settings) as consumer:
            while not member.is_leaving.is_set():
                member.take(await consumer.getmany(timeout_ms=200))

    asyncio.run(consume())


IN_PYTHON = {"kafka-python": with_kafka_python, "aiokafka": with_aiokafka}


def start_in_the_gaps(node, group, topic):
    rows = [{"PartitionIndex": partition, "CommittedOffset": offset} for partition, offset in STARTS.items()]
    node.coordinator(group).close()
    reply = node.ask("OffsetCommit", 8, GroupId=group, Topics=[{"Name": topic, "Partitions": rows}])
    assert {it.ErrorCode for it in reply.Topics[0].Partitions} == {0}


def join(client, cluster, group, topic):
    if client in IN_PYTHON:
        return PythonMember(IN_PYTHON[client], cluster.bootstrap, group, topic)
    driver = Driver(client, cluster)
    driver.ask("join", group, topic)
    return driver


def read_with_kcat(cluster, group, topic):
    """It exits only when its position in every partition is the end."""
    options = ["-X", "auto.offset.reset=earliest", "-e", "-q", "-Z", "-f", r"%s %p %o\n"]
    command = ["kcat", "-b", cluster.bootstrap, *options, "-G", group, topic]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE).stdout.splitlines()
    return [Record(value, int(partition), int(offset)) for value, partition, offset in map(str.split, lines)]


def assert_all_read(members, expected):
    def have_read():
        for member in members.values():
            member.check_running()
        return all(len(it.read) >= len(expected) for it in members.values())

    # What each has read says more than that the wait was given up.
    try:
        until("every client has read all", have_read)
    finally:
        read = {client: by_partition(it.read) for client, it in members.items()}
        assert read == dict.fromkeys(members, expected)


def test_every_client_reads_each_survivor_once_and_then_what_follows(cluster, node, admin, log, group, pytestconfig):
    survivors = lasting(log.written)
    assert not {(it.partition, it.offset) for it in survivors} & STARTS.items()
    ends = {partition: log.end(partition) for partition in range(len(PARTITIONS))}
    clients = [*(pytestconfig.getoption("--client") or CLIENTS), *IN_PYTHON]
    groups = {client: f"{group}-{client}" for client in [*clients, "kcat"]}
    for name in groups.values():
        start_in_the_gaps(node, name, log.topic)

    with contextlib.ExitStack() as cleanup:
        members = {
            client: cleanup.enter_context(contextlib.closing(join(client, cluster, groups[client], log.topic)))
            for client in clients
        }
        by_kcat = read_with_kcat(cluster, groups["kcat"], log.topic)
        assert_all_read(members, wanted(survivors))
        for client in groups:
            until(f"{client} is at the end", lambda it=groups[client]: committed(admin, it, log.topic) == ends)

        written_before = len(log.written)
        write_to_all(log, "z")
        expected = wanted(sorted(survivors + log.written[written_before:]))
        assert_all_read(members, expected)
        assert by_partition(by_kcat + read_with_kcat(cluster, groups["kcat"], log.topic)) == expected
        assert {client: it.warnings for client, it in members.items() if it.warnings} == {}
