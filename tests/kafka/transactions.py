"""Transactions by exact requests: a producer that sends them, and a reader that filters as Kafka's clients do."""

import copy
import itertools
import struct
import uuid
from collections import Counter
from typing import NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch

import compacted
import logins
import specs
import wire
from harness.waiting import PATIENCE, until

# The coordinator is loading, absent or elsewhere, or is still ending the last transaction. Clients try again.
RETRIED = {14, 15, 16, 51}
TRANSACTION_KEY = 1
UNCOMMITTED, COMMITTED = 0, 1
TRANSACTIONAL = 0x10
CONTROL = 0x20
ABORT, COMMIT = False, True
HOUR_MS = 3_600_000
# Kafka looks for expired transactions every 10 s, and allows none to ask for more than 15 minutes.
SETTINGS = {
    "rangelog": {},
    "kafka": {
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
        "transaction.max.timeout.ms": HOUR_MS,
    },
}


class Protocol(NamedTuple):
    """The versions by which a client shows whether it follows KIP-890."""

    produce: int
    offset_commit: int
    end: int

    @property
    def bumps(self):
        """Whether each transaction has an epoch of its own, and takes in partitions and groups unasked."""
        return self.end >= 5


OLD, NEW = Protocol(11, 4, 4), Protocol(12, 5, 5)


def clusters(tmp_path_factory):
    """Stands in for the fixture `shared_clusters`, with clusters that look often for work to clean up."""
    return logins.clusters_with(tmp_path_factory, lambda it: SETTINGS[it.broker] | compacted.PROMPT_CLEANERS[it.broker])


def fresh_id():
    return f"transactor-{uuid.uuid4().hex[:12]}"


def batch(values, producer, epoch, sequence, timestamps=None):
    plain = wire.batch(values, timestamps, producer, epoch, sequence)
    return specs.resigned(plain[:22] + bytes([TRANSACTIONAL]) + plain[23:])


def codes(reply):
    """Every error code in a reply, in order."""
    if isinstance(reply, list):
        return [code for row in reply for code in codes(row)]
    fields = getattr(reply, "__dict__", {}).items()
    return [code for name, it in fields for code in ([it] if name.endswith("ErrorCode") else codes(it))]


def settled(node, api, version, /, **request):
    """The first reply that does not tell the client to try again."""

    def attempt():
        reply = node.ask(api, version, **request)
        return None if RETRIED.intersection(codes(reply)) else reply

    return until(f"{api} is answered for good", attempt)


class Transactor:
    """One instance of a transactional producer. Each request goes to the next node, and most return their code."""

    def __init__(self, nodes, protocol=OLD, name=None):
        self.protocol = protocol
        self.name = fresh_id() if name is None else name
        self.producer = -1
        self.epoch = -1
        self.sequences = Counter()
        self.connect(nodes)

    def connect(self, nodes):
        self.nodes = nodes
        self._turns = itertools.cycle(nodes)
        for node in nodes:
            node.socket.settimeout(PATIENCE)
        # Kafka makes its topic of transactions when it is first asked for a coordinator.
        self.ask("FindCoordinator", 3, Key="any", KeyType=TRANSACTION_KEY)

    def ask(self, api, version, /, **request):
        return settled(next(self._turns), api, version, **request)

    def twin(self, **changes):
        """A copy whose requests are those of this moment, however late they are sent."""
        twin = copy.copy(self)
        vars(twin).update(changes, sequences=self.sequences.copy())
        return twin

    def speaking(self, **versions):
        return self.twin(protocol=self.protocol._replace(**versions))

    def successor(self):
        """A new instance with the same transactional id, which has started."""
        successor = Transactor(self.nodes, self.protocol, self.name)
        assert successor.init() == 0
        return successor

    def identity(self):
        return {"TransactionalId": self.name, "ProducerId": self.producer, "ProducerEpoch": self.epoch}

    def init(self, timeout_ms=600_000, version=5):
        """One that has started already asks for its next epoch."""
        reply = self.ask("InitProducerId", version, **self.identity(), TransactionTimeoutMs=timeout_ms)
        self._adopt(reply)
        return reply.ErrorCode

    def add(self, topics, version=3):
        """`topics` gives the partitions of each. Returns the code of each topic and partition."""
        fields = {f"V3AndBelow{name}": value for name, value in self.identity().items()}
        rows = [{"Name": topic, "Partitions": list(partitions)} for topic, partitions in topics.items()]
        results = self.ask("AddPartitionsToTxn", version, **fields, V3AndBelowTopics=rows).ResultsByTopicV3AndBelow
        return {
            (it.Name, row.PartitionIndex): row.PartitionErrorCode for it in results for row in it.ResultsByPartition
        }

    def send(self, topic, records, partition=0):
        data = [{"Name": topic, "PartitionData": [{"Index": partition, "Records": records}]}]
        request = {"TransactionalId": self.name, "Acks": -1, "TimeoutMs": 60_000, "TopicData": data}
        [row] = self.ask("Produce", self.protocol.produce, **request).Responses[0].PartitionResponses
        return wire.Produced(row.ErrorCode, row.BaseOffset)

    def produce(self, topic, values, partition=0):
        """Sends the next batch, without adding its partition first."""
        records = batch(values, self.producer, self.epoch, self.sequences[topic, partition])
        produced = self.send(topic, records, partition)
        self.sequences[topic, partition] += 0 if produced.error else len(values)
        return produced

    def write(self, topic, values, partition=0):
        """Does all that its protocol asks for, which must succeed. Returns the first record's offset."""
        if not self.protocol.bumps:
            assert self.add({topic: [partition]}) == {(topic, partition): 0}
        error, offset = self.produce(topic, values, partition)
        assert error == 0
        return offset

    def add_group(self, group, version=3):
        return self.ask("AddOffsetsToTxn", version, **self.identity(), GroupId=group).ErrorCode

    def commit_position(self, group, topic, offset, partition=0, **member):
        """Sends a position, without adding its group first."""
        self.ask("FindCoordinator", 3, Key=group)
        rows = [{"PartitionIndex": partition, "CommittedOffset": offset}]
        named = {"Name": topic, "TopicId": self.nodes[0].topic_id(topic), "Partitions": rows}
        request = self.identity() | member | {"GroupId": group, "Topics": [named]}
        [code] = codes(self.ask("TxnOffsetCommit", self.protocol.offset_commit, **request))
        return code

    def send_position(self, group, topic, offset, partition=0, **member):
        """Does all that its protocol asks for."""
        if not self.protocol.bumps:
            self.ask("FindCoordinator", 3, Key=group)
            assert self.add_group(group) == 0
        return self.commit_position(group, topic, offset, partition, **member)

    def end(self, decision):
        reply = self.ask("EndTxn", self.protocol.end, **self.identity(), Committed=decision)
        if self.protocol.bumps:
            self._adopt(reply)
        return reply.ErrorCode

    def finish(self, decision):
        """Ends the transaction, and waits until its markers are written."""
        assert self.end(decision) == 0
        self.until_state("CompleteCommit" if decision else "CompleteAbort")

    def described(self):
        return self.ask("DescribeTransactions", 0, TransactionalIds=[self.name]).TransactionStates[0]

    def until_state(self, state):
        until(f"{self.name} is {state}", lambda: self.described().TransactionState == state)

    def _adopt(self, reply):
        if reply.ErrorCode == 0 and (reply.ProducerId, reply.ProducerEpoch) != (self.producer, self.epoch):
            self.producer, self.epoch = reply.ProducerId, reply.ProducerEpoch
            self.sequences.clear()


def fetch(node, topic, offset=0, isolation=COMMITTED, partition=0, max_bytes=1 << 20, **request):
    """The partition's row."""
    wanted = {"Partition": partition, "FetchOffset": offset, "PartitionMaxBytes": max_bytes}
    reply = node.ask(
        "Fetch", 12, IsolationLevel=isolation, Topics=[{"Topic": topic, "Partitions": [wanted]}], **request
    )
    [row] = reply.Responses[0].Partitions
    assert row.ErrorCode == 0
    return row


def raw_batches(records):
    """The bytes of each whole batch."""
    while len(records) >= 12 and len(records) >= (size := 12 + struct.unpack_from(">i", records, 8)[0]):
        yield records[:size]
        records = records[size:]


def visible(row, start=0):
    """The values that a client takes from one fetch, and the offset at which it goes on.

    A broker may leave an aborted batch out or list its transaction, and a client cannot tell which it did.
    """
    listed = sorted((it.FirstOffset, it.ProducerId) for it in row.AbortedTransactions or [])
    aborting = set()
    values = []
    position = start
    for raw in raw_batches(row.Records or b""):
        found = DefaultRecordBatch(raw)
        position = found.next_offset
        while listed and listed[0][0] < position:
            aborting.add(listed.pop(0)[1])
        if found.is_control_batch:
            if any(record.key == wire.pack("hh", 0, ABORT) for record in found):
                aborting.discard(found.producer_id)
        elif not (found.is_transactional and found.producer_id in aborting):
            values += [record.value for record in found if record.offset >= start]
    return values, position


def read(node, topic, offset=0, isolation=COMMITTED, partition=0, max_bytes=1 << 20):
    """All the values that a client is given from `offset` on. It must get to the end without standing still."""
    found = []
    while True:
        row = fetch(node, topic, offset, isolation, partition, max_bytes)
        if offset >= (row.LastStableOffset if isolation == COMMITTED else row.HighWatermark):
            assert not row.Records
            return found
        values, position = visible(row, offset)
        assert position > offset, f"a reader is stuck at {offset}"
        found += values
        offset = position


def list_offset(node, topic, isolation, timestamp=wire.LATEST, partition=0):
    wanted = [{"Name": topic, "Partitions": [{"PartitionIndex": partition, "Timestamp": timestamp}]}]
    [row] = node.ask("ListOffsets", 7, ReplicaId=-1, IsolationLevel=isolation, Topics=wanted).Topics[0].Partitions
    assert row.ErrorCode == 0
    return row.Offset


def ends(node, topic, partition=0):
    """The stable offset, and the end."""
    return tuple(list_offset(node, topic, it, partition=partition) for it in (COMMITTED, UNCOMMITTED))


def until_stable(node, topic, partition=0):
    """Waits until no transaction is open in a partition, and returns what a client reads there."""
    until(f"no transaction is open in {topic}", lambda: len(set(ends(node, topic, partition))) == 1)
    return read(node, topic, partition=partition)


def position(node, group, topic, is_stable=True, partition=0):
    """The error code and the offset."""
    wanted = [{"Name": topic, "PartitionIndexes": [partition]}]
    reply = settled(node, "OffsetFetch", 7, GroupId=group, Topics=wanted, RequireStable=is_stable)
    [row] = reply.Topics[0].Partitions
    return row.ErrorCode, row.CommittedOffset


def stable_position(node, group, topic):
    """The offset, once no transaction has another pending."""
    until(f"the position of {group} is stable", lambda: position(node, group, topic)[0] == 0)
    return position(node, group, topic)[1]


def producers(node, topic, partition=0):
    """Those that a partition knows, by their ids."""
    reply = node.ask("DescribeProducers", 0, Topics=[{"Name": topic, "PartitionIndexes": [partition]}])
    [row] = reply.Topics[0].Partitions
    assert row.ErrorCode == 0
    return {it.ProducerId: it for it in row.ActiveProducers}
