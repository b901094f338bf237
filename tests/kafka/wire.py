"""Just enough of the Kafka protocol to send exact requests, independent of any client library."""

import socket
import struct
import time
from collections import namedtuple

import crc32c

PRODUCE, FETCH, LIST_OFFSETS, METADATA = 0, 1, 2, 3
OFFSET_COMMIT, OFFSET_FETCH, FIND_COORDINATOR, JOIN_GROUP = 8, 9, 10, 11
API_VERSIONS, DELETE_RECORDS, INIT_PRODUCER_ID = 18, 21, 22
LATEST, EARLIEST = -1, -2

Produced = namedtuple("Produced", "error offset")
Fetched = namedtuple("Fetched", "error high_watermark records")
Found = namedtuple("Found", "error timestamp offset")
Metadata = namedtuple("Metadata", "brokers cluster_id controller topics")
Batch = namedtuple("Batch", "base_offset count codec")


def pack(layout, *values):
    return struct.pack(">" + layout, *values)


def string(text):
    return pack("h", -1) if text is None else pack("h", len(text.encode())) + text.encode()


def array(items):
    return pack("i", -1) if items is None else pack("i", len(items)) + b"".join(items)


def varint(number):
    rest, out = (number << 1) ^ (number >> 63), b""
    while rest > 0x7F:
        rest, out = rest >> 7, out + bytes([rest & 0x7F | 0x80])
    return out + bytes([rest])


def batch(values, timestamps=None, producer=-1, epoch=-1, sequence=-1, claimed_count=None, keys=None):
    """An uncompressed record batch (magic 2), of keyless records unless it is given `keys`."""
    timestamps = timestamps or [int(time.time() * 1000)] * len(values)
    count = claimed_count or len(values)
    body = pack("hiqqqhii", 0, count - 1, timestamps[0], max(timestamps), producer, epoch, sequence, count)
    for index, (value, at) in enumerate(zip(values, timestamps)):
        key = varint(len(keys[index])) + keys[index] if keys and keys[index] is not None else varint(-1)
        record = b"\0" + varint(at - timestamps[0]) + varint(index) + key + varint(len(value)) + value + b"\0"
        body += varint(len(record)) + record
    return pack("qiibI", 0, len(body) + 9, -1, 2, crc32c.crc32c(body)) + body


def batches(records):
    """The whole batches in a fetch reply; a cut-off last one is left out, as clients do."""
    found = []
    while len(records) >= 61 and len(records) >= (size := 12 + struct.unpack_from(">i", records, 8)[0]):
        found.append(
            Batch(struct.unpack_from(">q", records)[0], struct.unpack_from(">i", records, 57)[0], records[22] & 7)
        )
        records = records[size:]
    return found


class Reply:
    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, layout):
        values = struct.unpack_from(">" + layout, self.data, self.at)
        self.at += struct.calcsize(">" + layout)
        return values[0] if len(values) == 1 else values

    def bytes(self, prefix="i"):
        size = self.take(prefix)
        return None if size < 0 else self.take(f"{size}s")

    def string(self):
        raw = self.bytes("h")
        return None if raw is None else raw.decode()

    def array(self, read):
        return [read() for _ in range(self.take("i"))]

    def only_partition(self, index=0):
        assert self.take("i") == 1, "one topic was asked for"
        self.string()
        assert self.take("ii") == (1, index), "one partition was asked for"
        return self


class Connection:
    """One socket. Requests that name a topic address its partition 0 by default."""

    def __init__(self, host, port):
        self.socket = socket.create_connection((host, int(port)), timeout=20)
        self.stream = self.socket.makefile("rb")
        self.last_id = 0

    def close(self):
        self.stream.close()
        self.socket.close()

    def send(self, key, version, body, client="cases"):
        self.last_id += 1
        frame = pack("hhi", key, version, self.last_id) + string(client) + body
        self.socket.sendall(pack("i", len(frame)) + frame)
        return self.last_id

    def receive(self, request_id):
        head = self.stream.read(4)
        assert len(head) == 4, "the broker closed the connection"
        reply = Reply(self.stream.read(struct.unpack(">i", head)[0]))
        assert reply.take("i") == request_id, "replies must come in request order"
        return reply

    def call(self, key, version, body, client="cases"):
        return self.receive(self.send(key, version, body, client))

    def send_produce(self, topic, records, acks=-1, version=7, partition=0):
        partitions = array([pack("ii", partition, len(records)) + records])
        body = string(None) + pack("hi", acks, 10_000) + array([string(topic) + partitions])
        return self.send(PRODUCE, version, body)

    def produced(self, request_id, partition=0):
        return Produced(*self.receive(request_id).only_partition(partition).take("hq"))

    def produce(self, topic, records, partition=0):
        return self.produced(self.send_produce(topic, records, partition=partition), partition)

    def send_fetch(self, topic, offset, wait_ms=0, min_bytes=1, max_bytes=1 << 20, partition=0):
        partitions = array([pack("iiqqi", partition, -1, offset, -1, max_bytes)])
        head = pack("iiiibii", -1, wait_ms, min_bytes, max_bytes, 0, 0, -1)
        return self.send(FETCH, 10, head + array([string(topic) + partitions]) + array([]))

    def fetched(self, request_id, partition=0):
        reply = self.receive(request_id)
        assert reply.take("ihi")[1] == 0
        error, high_watermark, _, _ = reply.only_partition(partition).take("hqqq")
        reply.array(lambda: reply.take("qq"))
        return Fetched(error, high_watermark, reply.bytes())

    def fetch(self, topic, offset, partition=0, **limits):
        return self.fetched(self.send_fetch(topic, offset, partition=partition, **limits), partition)

    def list_offset(self, topic, timestamp, partition=0):
        body = pack("i", -1) + array([string(topic) + array([pack("iq", partition, timestamp)])])
        return Found(*self.call(LIST_OFFSETS, 1, body).only_partition(partition).take("hqq"))

    def delete_records(self, topic, before, partition=0):
        """The error code, and the partition's start."""
        body = array([string(topic) + array([pack("iq", partition, before)])]) + pack("i", 60_000)
        reply = self.call(DELETE_RECORDS, 1, body)
        reply.take("i")
        start, error = reply.only_partition(partition).take("qh")
        return error, start

    def metadata(self, topics):
        """`topics` in the result maps a name to (error, {partition: leader})."""
        reply = self.call(METADATA, 4, array(topics and [string(t) for t in topics]) + b"\0")
        reply.take("i")

        def broker():
            node, host, port, _ = reply.take("i"), reply.string(), reply.take("i"), reply.string()
            return node, (host, port)

        def partition():
            _, index, leader = reply.take("hii")
            reply.array(lambda: reply.take("i"))
            reply.array(lambda: reply.take("i"))
            return index, leader

        def topic():
            error, name, _ = reply.take("h"), reply.string(), reply.take("b")
            return name, (error, dict(reply.array(partition)))

        return Metadata(dict(reply.array(broker)), reply.string(), reply.take("i"), dict(reply.array(topic)))

    def new_producer(self):
        """A fresh (producer id, epoch); a cluster that has just started may ask for a retry."""
        for _ in range(50):
            _, error, producer, epoch = self.call(INIT_PRODUCER_ID, 1, string(None) + pack("i", 60_000)).take("ihqh")
            if error == 0:
                return producer, epoch
            time.sleep(0.2)
        raise AssertionError(f"InitProducerId kept failing with error {error}")

    def coordinator(self, group):
        """A connection to the group's coordinator, once it has loaded."""
        for _ in range(100):
            reply = self.call(FIND_COORDINATOR, 0, string(group))
            if reply.take("hi")[0] == 0:
                found = Connection(reply.string(), reply.take("i"))
                if found.committed(group, None)[0] == 0:
                    return found
            time.sleep(0.2)
        raise AssertionError("no coordinator within 20 s")

    def commit(self, group, topic, offset, note):
        partitions = array([pack("iq", 0, offset) + string(note)])
        body = string(group) + pack("i", -1) + string("") + pack("q", -1) + array([string(topic) + partitions])
        return self.call(OFFSET_COMMIT, 2, body).only_partition().take("h")

    def committed(self, group, topics):
        """(error, {topic: [(partition, offset, note, error)]}); `None` asks for every topic."""
        wanted = topics and [string(t) + array([pack("i", 0)]) for t in topics]
        reply = self.call(OFFSET_FETCH, 2, string(group) + array(wanted))
        rows = reply.array(
            lambda: (reply.string(), reply.array(lambda: (*reply.take("iq"), reply.string(), reply.take("h"))))
        )
        return reply.take("h"), dict(rows)
