"""Measures how fast three nodes compact one partition, with how much memory, and at what cost to other producers.

RANGELOG_BINARY=$PWD/target/release/rangelog tests/kafka/run -s cleaner_speed.py --broker rangelog --broker kafka

Both brokers are sent the same batches, and seal them all while the topic is not compacted. The time runs from the
request that changes its policy until every replica is done: in Rangelog when the pass is recorded, which is after all
replicas have the new segments, and in Kafka when each node's checkpoint is at the end. The rate is the size of the
batches as they were sent, over that time. The segments are in the page cache. SCALE=0.01 makes a short run.
"""

import contextlib
import itertools
import os
import random
import re
import struct
import time
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cramjam
import crc32c
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

import wire
from harness import java
from harness.waiting import PATIENCE, until

SCALE = float(os.environ.get("SCALE", "1"))
BATCH_RECORDS = 1000
VALUE_BYTES = 50
IN_FLIGHT = 16
PROBES_PER_SECOND = 200
# Kafka serves one request of a connection at a time, so a single one could not keep that rate.
PROBE_CONNECTIONS = 20
BASELINE_SECONDS = 4 * min(1, 10 * SCALE)
LONGEST_CLEANING = 900
# Kafka rolls a segment when a record is `segment.ms` later than its first, so the data is dated this far back.
AGE_MS = 30 * 86_400_000
ZSTD = 4
# Where a batch's fields begin.
ATTRIBUTES = 21
MAX_TIMESTAMP = 35
RECORD_COUNT = 57
RECORDS = 61
# The bytes that Rangelog puts before a segment, and before each batch in it.
FILE_HEADER = 44
FRAME_HEADER = 20

# Each cleaner has its default of 128 MiB for keys, and looks for work as often as the other.
RANGELOG = {"cleaner.interval": "50ms", "liveness.timeout": "1m"}
KAFKA = {"log.cleaner.backoff.ms": 50, "log.segment.delete.delay.ms": 0, "broker.session.timeout.ms": 600_000}
TOPIC = {"segment.bytes": 256 << 20, "segment.ms": 86_400_000, "retention.ms": -1}


class Case(namedtuple("Case", "name full_records half_survives is_compressed")):
    """Either every batch has the same keys, or every other record of a batch is displaced by the next batch."""

    @property
    def batches(self):
        return max(2, round(self.full_records * SCALE / BATCH_RECORDS))

    @property
    def keys(self):
        return (self.batches + 1) * BATCH_RECORDS // 2 if self.half_survives else BATCH_RECORDS

    def encode(self, timestamp):
        noise = random.Random(1)
        values = [noise.randbytes(VALUE_BYTES // 2).hex().encode() for _ in range(BATCH_RECORDS)]
        keys = [b"%s-%03d" % (b"NEXTNEXT" if at % 2 else b"THISTHIS", at // 2) for at in range(BATCH_RECORDS)]
        model = wire.batch(values, [timestamp] * BATCH_RECORDS, keys=keys)
        for index in range(self.batches):
            number = index if self.half_survives else 0
            records = (
                model[RECORDS:].replace(b"THISTHIS", b"%08d" % number).replace(b"NEXTNEXT", b"%08d" % (number + 1))
            )
            if self.is_compressed:
                records = bytes(cramjam.zstd.compress(records, level=3))
            body = wire.pack("h", ZSTD if self.is_compressed else 0) + model[ATTRIBUTES + 2 : RECORDS] + records
            yield wire.pack("qiibI", 0, len(body) + 9, -1, 2, crc32c.crc32c(body)) + body


WARM_UP = Case("warm-up", 1_000_000, True, False)
FEW = Case("half-survives", 600_000, True, False)
MANY = Case("half-survives-tenfold", 6_000_000, True, False)
CASES = [WARM_UP, Case("nearly-all-goes", 10_000_000, False, False), FEW, MANY, Case("zstd", 2_000_000, True, True)]


def create(cluster, admin, topic):
    admin.create_topics([NewTopic(topic, 1, len(cluster.nodes), config=TOPIC)])[topic].result(PATIENCE)


def leader_of(cluster, topic):
    node = wire.Connection(*cluster.address("kafka", 1).rsplit(":", 1))

    def connect():
        metadata = node.metadata([topic])
        address = metadata.brokers.get(metadata.topics[topic][1].get(0))
        leader = address and wire.Connection(*address)
        return leader if leader and leader.list_offset(topic, wire.LATEST).error == 0 else None

    leader = until(f"{topic} is served", connect)
    leader.socket.settimeout(PATIENCE)
    return leader


def alter(admin, topic, name, value):
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    (altering,) = admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=[entry])]
    ).values()
    altering.result(PATIENCE)


def write(leader, topic, batches):
    """Returns their size."""
    size = 0
    sent = deque()
    for batch in batches:
        size += len(batch)
        sent.append(leader.send_produce(topic, batch))
        if len(sent) == IN_FLIGHT:
            assert leader.produced(sent.popleft()).error == 0
    assert not any(leader.produced(request).error for request in sent)
    return size


def probe(connections, is_over):
    """The latencies of writes at a fixed rate. Each counts from when it was due, so that a stall is not hidden."""
    batch = wire.batch([bytes(VALUE_BYTES)])
    began = time.monotonic()

    def take_turns(first, connection):
        latencies = []
        for turn in itertools.count(first, len(connections)):
            due = began + turn / PROBES_PER_SECOND
            time.sleep(max(0, due - time.monotonic()))
            if turn and is_over(due):
                return latencies
            assert connection.produce("probe", batch).error == 0
            latencies.append(time.monotonic() - due)

    with ThreadPoolExecutor(len(connections)) as threads:
        return [it for latencies in threads.map(take_turns, itertools.count(), connections) for it in latencies]


def p99(latencies):
    return sorted(latencies)[len(latencies) * 99 // 100]


def resident(cluster):
    """Each node's resident memory, without the files that it has mapped."""
    statuses = (Path(f"/proc/{cluster.processes[node].pid}/status").read_text() for node in cluster.nodes)
    return [int(re.search(r"RssAnon:\s*(\d+) kB", status)[1]) << 10 for status in statuses]


def peak_resident(cluster, is_over):
    peaks = resident(cluster)
    while not is_over(time.monotonic()):
        time.sleep(0.05)
        peaks = list(map(max, peaks, resident(cluster)))
    return peaks


class RangelogCleaner:
    def __init__(self, cluster, admin, topic):
        self.cluster = cluster
        self.admin = admin
        self.topic = topic
        self.read_before = self.by_node("rangelog_cleaner_read_bytes_total")

    def by_node(self, metric):
        return [sum(self.cluster.metric(metric, node=str(node))) for node in self.cluster.nodes]

    def range(self):
        return self.cluster.ask("topic", "describe", self.topic)["ranges"][0]

    def seal(self, _leader, end):
        alter(self.admin, self.topic, "segment.ms", 1000)
        until("the records are sealed", lambda: self.range()["segments"][-1]["base"] == end)
        alter(self.admin, self.topic, "segment.ms", TOPIC["segment.ms"])

    def wait(self, _end):
        assert self.cluster.launch("topic", "compact", self.topic).wait(LONGEST_CLEANING) == 0

    def account(self, grown):
        read = self.by_node("rangelog_cleaner_read_bytes_total")
        cleaner = max(range(len(read)), key=lambda at: read[at] - self.read_before[at])
        keys = self.by_node("rangelog_cleaner_keys")[cleaner]
        memory = self.by_node("rangelog_cleaner_memory_bytes")[cleaner]
        return (
            f"{memory / keys:.1f} bytes for each of {keys:,.0f} keys by its gauges, which is {memory / 1e6:.1f} MB; "
            f"that node grew by {grown[cleaner] / 1e6:.1f} MB"
        )

    @staticmethod
    def batches_in(data):
        """Where each batch of a segment's file begins."""
        at = FILE_HEADER
        while at + FRAME_HEADER <= len(data):
            lead, size = struct.unpack_from("<II", data, at + 4)
            yield at + FRAME_HEADER + lead
            at += FRAME_HEADER + lead + size


class KafkaCleaner:
    def __init__(self, cluster, _admin, topic):
        self.cluster = cluster
        self.topic = topic

    def seal(self, leader, _end):
        assert leader.produce(self.topic, wire.batch([b"rolls the segment"], keys=[b"last"])).error == 0

    def wait(self, end):
        files = [self.cluster.directory(node) / "cleaner-offset-checkpoint" for node in self.cluster.nodes]
        line = f"{self.topic} 0 {end}"
        until("all are done", lambda: all(line in it.read_text().splitlines() for it in files), LONGEST_CLEANING)

    def account(self, grown):
        report = re.compile(rf"cleaned log {self.topic}-0 .*\n.* of log processed in .* seconds \((.*) MB/sec\)")
        rates = ["+".join(report.findall(self.cluster.log(node).read_text())) for node in self.cluster.nodes]
        return f"its cleaners log {', '.join(rates)} MiB/s; a node grew by {max(grown) / 1e6:.1f} MB at most"

    @staticmethod
    def batches_in(data):
        """Where each batch of a segment's file begins."""
        at = 0
        while at + 12 <= len(data):
            yield at
            at += 12 + struct.unpack_from(">i", data, at + 8)[0]


def on_disk(cleaner, node, timestamp):
    """How many records with this timestamp a node's files have, and the size of those files."""
    records = 0
    size = 0
    for file in cleaner.cluster.directory(node).glob("*/*.log"):
        try:
            data = file.read_bytes()
        except FileNotFoundError:
            continue
        whole = (at for at in cleaner.batches_in(data) if at + RECORDS <= len(data))
        ours = (at for at in whole if struct.unpack_from(">q", data, at + MAX_TIMESTAMP)[0] == timestamp)
        count = sum(struct.unpack_from(">i", data, at + RECORD_COUNT)[0] for at in ours)
        records += count
        size += len(data) if count else 0
    return records, size


def measure(cluster, admin, probers, case):
    """Prints the figures of one case, and returns the seconds that its cleaning took."""
    create(cluster, admin, case.name)
    leader = leader_of(cluster, case.name)
    cleaner = {"rangelog": RangelogCleaner, "kafka": KafkaCleaner}[cluster.broker](cluster, admin, case.name)
    timestamp = int(time.time() * 1000) - AGE_MS
    end = case.batches * BATCH_RECORDS
    size = write(leader, case.name, case.encode(timestamp))
    cleaner.seal(leader, end)
    until(
        "every replica has the records", lambda: all(on_disk(cleaner, it, timestamp)[0] == end for it in cluster.nodes)
    )
    # Kafka leaves its writes to the kernel, whose flushing would be taken for the cost of cleaning.
    for file in cluster.home.glob("node*/*/*.log"):
        sync(file)
    quiet_until = time.monotonic() + BASELINE_SECONDS
    quiet = probe(probers, lambda now: now > quiet_until)

    before = resident(cluster)
    ended = float("inf")
    with ThreadPoolExecutor() as threads:
        probing = threads.submit(probe, probers, lambda now: now > ended)
        watching = threads.submit(peak_resident, cluster, lambda now: now > ended)
        began = time.monotonic()
        try:
            alter(admin, case.name, "cleanup.policy", "compact")
            cleaner.wait(end)
        finally:
            ended = time.monotonic()
    busy = probing.result()
    grown = [peak - was for peak, was in zip(watching.result(), before)]

    def left():
        found = [on_disk(cleaner, node, timestamp) for node in cluster.nodes]
        return found if all(records == case.keys for records, _ in found) else None

    replicas = until(f"each replica's disk has {case.keys} records", left)
    seconds = ended - began
    print(f"\n{cluster.broker}, {case.name}: {end:,} records of {case.keys:,} keys")
    print(f"  {size / 1e6:.1f} MB in {seconds:.2f} s: {size / 1e6 / seconds:.1f} MB/s")
    print(f"  {cleaner.account(grown)}")
    print(
        f"  produce p99 {p99(busy) * 1000:.1f} ms over {len(busy)} writes, and {p99(quiet) * 1000:.1f} ms without "
        f"cleaning: {p99(busy) / p99(quiet):.2f} times"
    )
    print("  on disk: " + "; ".join(f"{records:,} records in {size:,} bytes" for records, size in replicas))
    admin.delete_topics([case.name])[case.name].result(PATIENCE)
    return seconds


def sync(file):
    with contextlib.suppress(FileNotFoundError), open(file, "rb") as opened:
        os.fsync(opened)


def test_cleaner_speed(own_cluster, broker, monkeypatch):
    if broker == "kafka":
        # The harness's options suit short runs, and would deny Kafka the optimising compiler and its usual collector.
        java.class_archive()
        monkeypatch.setattr(java, "QUICK_START", ["-XX:+UseG1GC"])
    cluster = own_cluster(3, rangelog=RANGELOG, kafka=KAFKA)
    cluster.start(cluster.nodes)
    admin = AdminClient(cluster.librdkafka_settings())
    create(cluster, admin, "probe")
    probers = [leader_of(cluster, "probe") for _ in range(PROBE_CONNECTIONS)]
    seconds = {case: measure(cluster, admin, probers, case) for case in CASES}
    print(
        f"\n{broker}: {MANY.keys / FEW.keys:.1f} times the keys take {seconds[MANY] / seconds[FEW]:.1f} times as long"
    )
