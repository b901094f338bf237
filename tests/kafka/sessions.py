"""A client's side of a fetch session (KIP-227), in exact requests. A partition is a topic's name and an index."""

import itertools
import struct
from collections import namedtuple

import specs
import wire

FINAL_EPOCH, INITIAL_EPOCH = -1, 0
NOT_FOUND, WRONG_EPOCH, TOPIC_ID_ERROR = 70, 71, 106

# `batches` are their base offsets, and `next` is the offset after the last.
Row = namedtuple("Row", "error start end batches next", defaults=[(), None])


class Session:
    """Its first fetch is a full one, and the others are incremental."""

    def __init__(self, node, version=12, epoch=INITIAL_EPOCH):
        self.node = node
        self.version = version
        self.id = 0
        self.epoch = epoch
        self.topic_ids = {}

    def request(self, offsets, forget=(), wait_ms=0, **fields):
        """The next one, encoded."""
        topics = [
            self._named(topic)
            | {
                "Partitions": [
                    {"Partition": it[1], "FetchOffset": offsets[it], "PartitionMaxBytes": 1 << 20} for it in its
                ]
            }
            for topic, its in itertools.groupby(offsets, lambda it: it[0])
        ]
        forgotten = [self._named(topic) | {"Partitions": [index]} for topic, index in forget]
        request = {"SessionId": self.id, "SessionEpoch": self.epoch, "MaxWaitMs": wait_ms, "MinBytes": 1}
        request |= {"Topics": topics, "ForgottenTopicsData": forgotten}
        return specs.Layout("Fetch", self.version).encode(request | fields)

    def send(self, offsets=None, **more):
        return self.node.send(wire.FETCH, self.version, self.request(offsets or {}, **more))

    def receive(self, request_id):
        """The rows by partition, or the error code of the whole fetch."""
        reply = specs.Layout("Fetch", self.version).decode(self.node.receive(request_id))
        if reply.ErrorCode:
            assert (reply.SessionId, reply.Responses) == (0, [])
            return reply.ErrorCode
        self.id = reply.SessionId
        self.epoch = self.epoch + 1 if self.id else FINAL_EPOCH
        names = {topic_id: name for name, topic_id in self.topic_ids.items()}
        return {
            (names[topic.TopicId] if self.version >= 13 else topic.Topic, row.PartitionIndex): row_of(row)
            for topic in reply.Responses
            for row in topic.Partitions
        }

    def fetch(self, offsets=None, **more):
        return self.receive(self.send(offsets, **more))

    def _named(self, topic):
        if self.version >= 13 and topic not in self.topic_ids:
            self.topic_ids[topic] = self.node.topic_id(topic)
        return {"Topic": topic, "TopicId": self.topic_ids.get(topic, specs.NO_ID)}


def row_of(row):
    bases, after, rest = [], None, row.Records or b""
    while len(rest) >= 61:
        base, length, last_offset_delta = struct.unpack_from(">qi11xi", rest)
        # Kafka may cut off the last batch.
        if len(rest) >= 12 + length:
            bases.append(base)
            after = base + last_offset_delta + 1
        rest = rest[12 + length :]
    return Row(row.ErrorCode, row.LogStartOffset, row.HighWatermark, tuple(bases), after)


def from_the_start(topic, partitions):
    return {(topic, index): 0 for index in range(partitions)}
