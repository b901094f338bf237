"""Whatever arrives on the Kafka port, the node goes on serving, in bounded memory.

Each has a node of its own, whose memory is read from `/proc`. $FUZZ_REQUESTS and $FUZZ_SEED make a longer run.
"""

import contextlib
import gzip
import math
import os
import random
import re
import socket
import ssl
from pathlib import Path

import cramjam
import pytest
from confluent_kafka import TopicPartition

import specs
from harness.waiting import until
from specs import Layout, key_of, resigned, with_body
from wire import LATEST, METADATA, Reply, batch, batches, pack, string

pytestmark = pytest.mark.rangelog_only("its own limits")

FUZZ_REQUESTS, FUZZ_SEED = int(os.environ.get("FUZZ_REQUESTS", 1000)), int(os.environ.get("FUZZ_SEED", 1))
MIB = 1 << 20
MISTAKES = ["the client speaks TLS", "the client speaks HTTP"]
MESSAGE_TOO_LARGE, INVALID_RECORD = 10, 87
COMPRESSORS = {
    1: gzip.compress,
    2: cramjam.snappy.compress_raw,
    3: cramjam.lz4.compress,
    4: cramjam.zstd.compress,
}


@pytest.fixture
def cluster(own_cluster):
    cluster = own_cluster(1, rangelog={"liveness.timeout": "1m"})
    cluster.start([1])
    yield cluster
    assert "panic" not in cluster.log(1).read_text()


@contextlib.contextmanager
def growth_under(limit, cluster):
    """Holds the node's peak memory, from now on, to `limit` above its present memory."""
    process = Path(f"/proc/{cluster.processes[1].pid}")

    def memory(field):
        return int(re.search(rf"{field}:\s*(\d+) kB", (process / "status").read_text())[1]) << 10

    (process / "clear_refs").write_text("5")
    before = memory("VmRSS")
    yield
    assert memory("VmHWM") - before < limit


@pytest.fixture
def connect(bootstrap):
    return lambda: specs.Connection(*bootstrap.rsplit(":", 1))


@pytest.fixture(autouse=True)
def still_serves(connect, topic):
    yield
    node = connect()
    error, offset = node.produce(topic, batch([b"still here"]))
    assert error == 0 and b"still here" in node.fetch(topic, offset).records


def framed(key, version, body):
    frame = pack("hhi", key, version, 1) + string("cases") + body
    return pack("i", len(frame)) + frame


def answer_to(node, raw):
    """The first response to these bytes, or None if the node closes the connection."""
    with contextlib.suppress(ConnectionError):
        node.socket.sendall(raw)
        if head := node.stream.read(4):
            return node.stream.read(int.from_bytes(head))
    return None


def tls_hello():
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="broker").do_handshake()
    return outgoing.read()


NONSENSE = {
    "a length of 2 GiB": pack("i", 2**31 - 1),
    "a negative length": pack("i", -1),
    "an empty frame": pack("i", 0),
    "half a header": pack("ih", 2, METADATA),
    "HTTP": b"GET / HTTP/1.1\r\nHost: broker\r\n\r\n",
    "gRPC": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "TLS": tls_hello(),
    "an unknown request": framed(999, 0, b""),
    "an unknown version": framed(METADATA, 99, b""),
    "two billion topics": framed(METADATA, 1, pack("i", 2**31 - 1)),
    "four billion topics, as a varint": framed(METADATA, 12, b"\0\xff\xff\xff\xff\x0f"),
    "four billion tags": framed(METADATA, 12, b"\xff\xff\xff\xff\x0f"),
    "a million empty names": framed(METADATA, 1, pack("i", MIB) + bytes(2 * MIB)),
    "a string that is longer than its frame": framed(METADATA, 1, pack("ih", 1, 30_000)),
}


def test_nonsense_closes_the_connection(cluster, connect):
    with growth_under(32 * MIB, cluster):
        assert {name for name, raw in NONSENSE.items() if answer_to(connect(), raw) is not None} == set()
    until("the log names both mistakes", lambda: all(it in cluster.log(1).read_text() for it in MISTAKES))


def test_a_frame_that_is_cut_off_anywhere_stores_nothing(connect, topic):
    data = [{"Name": topic, "PartitionData": [{"Records": batch([b"v"])}]}]
    whole = framed(key_of("Produce"), 9, Layout("Produce", 9).encode({"Acks": -1, "TopicData": data}))
    for size in range(4, len(whole)):
        hung_up, relabelled = connect(), connect()
        hung_up.socket.sendall(whole[:size])
        hung_up.socket.shutdown(socket.SHUT_WR)
        assert hung_up.stream.read() == b""
        assert answer_to(relabelled, pack("i", size - 4) + whole[4:size]) is None
    assert connect().produce(topic, batch([b"first"])) == (0, 0)


def test_a_length_that_is_only_claimed_takes_no_memory_and_delays_nobody(cluster, connect, topic):
    with growth_under(32 * MIB, cluster):
        liars = [connect() for _ in range(200)]
        for liar in liars:
            liar.socket.sendall(pack("i", 100 * MIB) + bytes(20_000))
        assert connect().produce(topic, batch([b"x" * MIB])).error == 0


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_batch_that_inflates_past_the_limit_is_refused(cluster, node, topic, codec):
    bomb = with_body(batch([b"v"]), codec, bytes(COMPRESSORS[codec](bytes(200 * MIB))))
    with growth_under(160 * MIB, cluster):
        assert node.produce(topic, bomb).error == MESSAGE_TOO_LARGE


def test_clients_that_never_read_hold_bounded_memory_and_stop_nobody(cluster, connect, node, topic, eventually):
    for _ in range(8):
        assert node.produce(topic, batch([b"x" * MIB])).error == 0
    # They ask for over 3 GiB. The node holds 256 MiB of records, and its allocator keeps some more.
    with growth_under(768 * MIB, cluster):
        deaf = [connect() for _ in range(150)]
        for client in deaf:
            for _ in range(3):
                client.send_fetch(topic, 0, max_bytes=16 * MIB)
        # One that has had the start of a response has had its share of the memory, whether or not it reads on.
        for client in deaf:
            with contextlib.suppress(ConnectionError):
                client.socket.recv(1, socket.MSG_PEEK)
        eventually(lambda: batches(node.fetch(topic, 7).records), 60)


def test_a_refusal_is_not_explained_once_for_every_partition(node):
    data = [{"Name": "x" * 249, "PartitionData": [{"Records": None}] * 5000}]
    request = Layout("Produce", 8).encode({"Acks": -1, "TopicData": data})
    assert len(answer_to(node, framed(key_of("Produce"), 8, request))) < 6 * len(request)


class Fuzzer:
    """Makes requests that are laid out rightly but hold odd values, and batches that are nearly right."""

    # No number here is a long wait, or a count of partitions that is large and yet allowed.
    NUMBERS = [-2, -1, -1, 0, 0, 0, 1, 1, 2, 3, 4, 7]

    def __init__(self, seed, topics):
        self.random = random.Random(seed)
        self.words = [*topics, *topics, "", "g", "1", "\0é", "x" * 300, "retention.ms", "cleanup.policy", "consumer"]
        self.ids = [*topics.values(), specs.NO_ID, b"\xff" * 16]

    def struct(self, layout, parent):
        return {field["name"]: self.value(layout, field, field["type"]) for field in layout.fields(parent)}

    def value(self, layout, field, kind):
        pick = self.random.choice
        if field["name"] == "SessionTimeoutMs" and layout.version > 0:
            return pick([-1, 6000, 6000])
        if kind == "float64":
            return pick([*self.NUMBERS, 0.5, math.inf, math.nan])
        if kind == "uint16":
            return pick([0, 1, 2**16 - 1])
        if kind in specs.NUMBERS:
            most = 1 if kind == "bool" else 2 ** (int(kind[3:]) - 1) - 1
            is_wait = re.search("wait|timeout", field["name"], re.IGNORECASE)
            return pick(self.NUMBERS + [-most - 1] + ([] if is_wait else [most, most - 1]))
        if kind == "uuid":
            return pick(self.ids)
        if specs.is_struct(kind):
            return self.struct(layout, field)
        if self.random.random() < 0.1:
            return None
        if kind.startswith("[]"):
            return [self.value(layout, field, kind[2:]) for _ in range(pick([0, 1, 1, 2, 3]))]
        return pick(self.words) if kind == "string" else self.batch()

    def batch(self):
        pick = self.random.choice
        numbers = {name: pick([-1, 0, 0, 1, 2**15 - 1]) for name in ("producer", "epoch", "sequence")}
        made = batch([b"value" * pick([0, 1, 30])] * pick([1, 3]), **numbers)
        if codec := pick([0, 0, *COMPRESSORS]):
            made = with_body(made, codec, bytes(COMPRESSORS[codec](made[61:])))
        return pick([made, resigned(made[:21] + self.damaged(made[21:]))])

    def damaged(self, raw):
        raw = bytearray(raw)
        for _ in range(self.random.randint(1, 3)):
            at, length = self.random.randint(0, len(raw)), self.random.choice([0, 1, 1, 1, 4])
            raw[at : at + length] = self.random.choice([b"", b"\0", b"\x7f", b"\xff", b"\x7f\xff\xff\xff", b"\x80" * 5])
        return bytes(raw)


@pytest.fixture
def fuzzer(node, new_topic):
    topics = [new_topic(3) for _ in range(2)]
    return Fuzzer(FUZZ_SEED, {topic: node.topic_id(topic) for topic in topics})


def requests(node, fuzzer):
    """Each version of each request in turn. Deletions come last, so that the others have topics to work on."""
    served = node.advertised()
    layouts = [Layout(api, version) for api in served for version in served[api]]
    for layout in sorted(
        (layouts[n % len(layouts)] for n in range(FUZZ_REQUESTS)), key=lambda it: it.api == "DeleteTopics"
    ):
        request = fuzzer.struct(layout, layout.request)
        # With no answer wanted, a closed connection could not be told from a slow one.
        yield layout, layout.encode(request | ({"Acks": -1} if request.get("Acks") == 0 else {}))


def test_every_well_formed_request_gets_a_well_formed_response(node, fuzzer):
    for layout, body in requests(node, fuzzer):
        layout.decode(node.call(key_of(layout.api), layout.version, body))


def test_damaged_requests_are_answered_or_closed(connect, node, fuzzer):
    for layout, body in requests(node, fuzzer):
        client = connect()
        client.socket.sendall(framed(key_of(layout.api), layout.version, fuzzer.damaged(body)))
        # The node lingers for a few seconds at most over a client that has finished, whatever wait it asked for.
        client.socket.shutdown(socket.SHUT_WR)
        if response := client.stream.read():
            layout.decode(Reply(response[8:]))


def test_a_damaged_batch_is_refused_or_else_is_sound(node, topic, new_consumer, poll, fuzzer):
    errors = {node.produce(topic, fuzzer.batch()).error for _ in range(FUZZ_REQUESTS // 3)}
    assert {0, INVALID_RECORD} <= errors
    consumer, end = new_consumer({"check.crcs": True}), node.list_offset(topic, LATEST).offset
    consumer.assign([TopicPartition(topic, 0, 0)])
    assert [message.offset() for message in poll(consumer, end)] == list(range(end))
