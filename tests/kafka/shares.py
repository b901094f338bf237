"""Share groups by exact requests: a group as its operator sees it, and a member that fetches and acknowledges."""

import base64
import itertools
import uuid
from typing import NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch

from consumer_groups import AnyGroup, connect
from harness.waiting import until
from transactions import codes, raw_batches

GAP, ACCEPT, RELEASE, REJECT, RENEW = range(5)
# The epochs with which a member joins and leaves, and a session opens and closes.
FIRST_EPOCH, FINAL_EPOCH = 0, -1
GROUP_RESOURCE = 32
HEARTBEAT_MS = 100

START = "share.auto.offset.reset"
LOCK = "share.record.lock.duration.ms"
ATTEMPTS = "share.delivery.count.limit"
SESSION_TIMEOUT = "share.session.timeout.ms"
QUICK = {"share.heartbeat.interval.ms": HEARTBEAT_MS, "share.assignment.interval.ms": 0}
EARLIEST = {START: "earliest"}
# Long enough for a busy machine to answer a few requests while the lock lasts.
SHORT_LOCK_MS = 1500


class Delivery(NamedTuple):
    offset: int
    count: int
    value: str
    partition: int = 0


class Group(AnyGroup):
    def __init__(self, bootstrap, name):
        super().__init__(bootstrap, name)
        self.addresses = itertools.cycle(bootstrap.split(","))

    def configure(self, settings):
        """Returns once every node shows them."""
        wanted = {name: str(value) for name, value in settings.items()}
        resource = {"ResourceType": GROUP_RESOURCE, "ResourceName": self.name}
        configs = [{"Name": name, "Value": value} for name, value in wanted.items()]
        [altered] = self.ask("IncrementalAlterConfigs", 1, Resources=[resource | {"Configs": configs}]).Responses
        assert altered.ErrorCode == 0, altered.ErrorMessage

        def shown_by(node):
            [found] = node.ask("DescribeConfigs", 4, Resources=[resource | {"ConfigurationKeys": [*wanted]}]).Results
            return {it.Name: it.Value for it in found.Configs}

        until(f"{self.name} has {wanted}", lambda: all(shown_by(node) == wanted for node in self.nodes))
        return self

    def describe(self):
        return self.ask("ShareGroupDescribe", 1, GroupIds=[self.name]).Groups[0]

    def until_assigned(self, members):
        """Waits until it has so many members, and each has been told its final share."""

        def is_settled():
            group = self.describe()
            settled = [
                it for it in group.Members if it.MemberEpoch == group.GroupEpoch and it.Assignment.TopicPartitions
            ]
            return len(settled) == len(group.Members) == members

        until(f"{self.name} has {members} members with partitions", is_settled)

    def listed(self, **filters):
        """Its type, protocol and state, once for each node that lists it."""
        rows = [row for node in self.nodes for row in node.ask("ListGroups", 5, **filters).Groups]
        return [(row.GroupType, row.ProtocolType, row.GroupState) for row in rows if row.GroupId == self.name]

    def delete(self):
        return self.ask("DeleteGroups", 2, GroupsNames=[self.name]).Results[0].ErrorCode

    def offsets(self, topics=None, version=1):
        """The rows by topic and partition. `topics` gives the partitions of each, and `None` asks for all."""
        wanted = topics and [{"TopicName": name, "Partitions": partitions} for name, partitions in topics.items()]
        request = {"GroupId": self.name, "Topics": wanted}
        [found] = self.ask("DescribeShareGroupOffsets", version, Groups=[request]).Groups
        assert found.ErrorCode == 0, found.ErrorMessage
        return {(topic.TopicName, row.PartitionIndex): row for topic in found.Topics for row in topic.Partitions}

    def starts(self):
        """Where it has none, it is left out."""
        return {place: row.StartOffset for place, row in self.offsets().items() if row.StartOffset >= 0}

    def lag(self):
        """The sum over its partitions, or `None` while that of none is known."""
        known = [row.Lag for row in self.offsets().values() if row.Lag >= 0]
        return sum(known) if known else None

    def until_lag(self, lag):
        until(f"the lag of {self.name} is {lag}", lambda: self.lag() == lag)

    def alter_offsets(self, starts):
        """`starts` are by topic and partition. Returns the code of the request, or else that of each start."""
        topics = {}
        for (topic, partition), offset in starts.items():
            topics.setdefault(topic, []).append({"PartitionIndex": partition, "StartOffset": offset})
        rows = [{"TopicName": topic, "Partitions": partitions} for topic, partitions in topics.items()]
        reply = self.ask("AlterShareGroupOffsets", 0, GroupId=self.name, Topics=rows)
        found = {(it.TopicName, row.PartitionIndex): row.ErrorCode for it in reply.Responses for row in it.Partitions}
        return reply.ErrorCode or [found[place] for place in starts]

    def delete_offsets(self, *topics):
        """The code of the request, or else that of each topic."""
        reply = self.ask("DeleteShareGroupOffsets", 0, GroupId=self.name, Topics=[{"TopicName": it} for it in topics])
        found = {it.TopicName: it.ErrorCode for it in reply.Responses}
        return reply.ErrorCode or [found[topic] for topic in topics]


class Member:
    """It sends a heartbeat only when told to. Its share session is on a connection of its own, to the next node.

    An acknowledgement is a tuple of the first offset, the last, and one type for all of them or one for each.
    """

    def __init__(self, group, topic, version=2):
        self.group, self.topic, self.version = group, topic, version
        self.id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self.node = connect(next(group.addresses))
        self.topic_id = self.node.topic_id(topic)
        self.epoch = self.session_epoch = FIRST_EPOCH
        self.assignment = {}
        # The offsets that it has acquired, and for which it got no record.
        self.gaps = []

    def heartbeat(self, **changes):
        request = {"GroupId": self.group.name, "MemberId": self.id, "MemberEpoch": self.epoch}
        request["SubscribedTopicNames"] = [self.topic] if self.epoch == FIRST_EPOCH else None
        reply = self.group.ask("ShareGroupHeartbeat", 1, **request | changes)
        if reply.ErrorCode == 0:
            self.epoch = reply.MemberEpoch
            if reply.Assignment:
                self.assignment = {it.TopicId: sorted(it.Partitions) for it in reply.Assignment.TopicPartitions}
        return reply

    def beat_until(self, what, holds):
        def attempt():
            reply = self.heartbeat()
            assert reply.ErrorCode == 0, reply.ErrorMessage
            return holds()

        until(what, attempt)

    def join(self):
        self.beat_until(f"{self.id} is given {self.topic}", lambda: self.assignment.get(self.topic_id))
        return self

    def leave(self):
        """As a client does. Kafka takes no notice of a group's new starts until its members have disconnected."""
        if self.session_epoch != FIRST_EPOCH:
            assert self.acknowledge(ShareSessionEpoch=FINAL_EPOCH) == 0
        self.node.close()
        assert self.heartbeat(MemberEpoch=FINAL_EPOCH).ErrorCode == 0

    def naming(self, partitions, acknowledgements=()):
        """The field `Topics`."""
        batches = [{"FirstOffset": a, "LastOffset": b, "AcknowledgeTypes": types} for a, b, *types in acknowledgements]
        rows = [{"PartitionIndex": it, "AcknowledgementBatches": batches} for it in partitions]
        return [{"TopicId": self.topic_id, "Partitions": rows}] if rows else []

    def ask(self, api, **fields):
        """Sends the session's next request, unless `fields` have another epoch."""
        request = {"GroupId": self.group.name, "MemberId": self.id, "ShareSessionEpoch": self.session_epoch} | fields
        reply = self.node.ask(api, self.version, **request)
        if reply.ErrorCode == 0:
            self.session_epoch = request["ShareSessionEpoch"] + 1
        return reply

    def fetch(self, *acknowledgements, **fields):
        """The reply. It names partition 0 only to open the session, or to acknowledge."""
        opens = fields.get("ShareSessionEpoch", self.session_epoch) == FIRST_EPOCH
        topics = self.naming([0] if opens or acknowledgements else [], acknowledgements)
        limits = {"MaxWaitMs": 0, "MinBytes": 1, "MaxRecords": 500, "BatchSize": 500}
        return self.ask("ShareFetch", **limits | {"Topics": topics} | fields)

    def acknowledge(self, *acknowledgements, partition=0, **fields):
        """The code of the request, or else that of the partition."""
        topics = self.naming([partition] if acknowledgements else [], acknowledgements)
        reply = self.ask("ShareAcknowledge", Topics=topics, **fields)
        if reply.ErrorCode or not acknowledgements:
            return reply.ErrorCode
        return only_row(reply).ErrorCode

    def poll(self, *acknowledgements, **fields):
        """What one fetch acquires. It must succeed."""
        reply = self.fetch(*acknowledgements, **fields)
        assert not any(codes(reply)), reply
        deliveries = []
        for row in (row for topic in reply.Responses for row in topic.Partitions):
            batches = (DefaultRecordBatch(raw) for raw in raw_batches(row.Records))
            values = {it.offset: it.value.decode() for batch in batches if not batch.is_control_batch for it in batch}
            for span in row.AcquiredRecords:
                for offset in range(span.FirstOffset, span.LastOffset + 1):
                    if offset in values:
                        deliveries.append(Delivery(offset, span.DeliveryCount, values[offset], row.PartitionIndex))
                    else:
                        self.gaps.append(offset)
        return deliveries

    def take(self, count, **fields):
        """Fetches until it has so many records, and gives them by offset."""
        taken = []

        def has_enough():
            taken.extend(self.poll(**{"MaxWaitMs": 200} | fields))
            return len(taken) >= count

        until(f"{self.id} has {count} records", has_enough)
        return sorted(taken)


def only_row(reply):
    [topic] = reply.Responses
    [row] = topic.Partitions
    return row


def counts(deliveries):
    """The offset and the delivery count of each."""
    return [(it.offset, it.count) for it in deliveries]


def values(deliveries):
    return [it.value for it in deliveries]
