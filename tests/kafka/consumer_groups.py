"""Consumer groups of KIP-848 by exact requests: a group as its operator sees it, and a member that sends heartbeats.

A partition is a pair of its topic's name and its number.
"""

import base64
import itertools
import uuid

import specs
from harness.waiting import PATIENCE, until
from transactions import RETRIED, codes

# The epochs with which a member joins, leaves, and leaves for a while.
JOIN, LEAVE, STEP_OUT = 0, -1, -2
GROUP_RESOURCE = 32
SET, DELETE = 0, 1

HEARTBEAT_INTERVAL = "consumer.heartbeat.interval.ms"
SESSION_TIMEOUT = "consumer.session.timeout.ms"
ASSIGNMENT_INTERVAL = "consumer.assignment.interval.ms"
QUICK = {HEARTBEAT_INTERVAL: 100, ASSIGNMENT_INTERVAL: 0}


def connect(address):
    node = specs.Connection(*address.rsplit(":", 1))
    node.socket.settimeout(PATIENCE)
    return node


def new_member_id():
    """As Java's client makes one."""
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


def whole(topic, partitions):
    return {(topic, number) for number in range(partitions)}


def by_topic(partitions):
    topics = {}
    for topic, number in sorted(partitions):
        topics.setdefault(topic, []).append(number)
    return topics


def named(assignment):
    """The partitions of one in a group's description."""
    return {(it.TopicName, number) for it in assignment.TopicPartitions for number in it.Partitions}


class AnyGroup:
    """Each request goes to the next node, until one answers it for good."""

    def __init__(self, bootstrap, name):
        self.name = name
        self.nodes = [connect(address) for address in bootstrap.split(",")]
        self._turns = itertools.cycle(self.nodes)
        # Kafka makes its topic of groups when it is first asked for a coordinator.
        self.coordinator()

    def ask(self, api, version, /, **request):
        def attempt():
            reply = next(self._turns).ask(api, version, **request)
            return None if RETRIED.intersection(codes(reply)) else reply

        return until(f"{api} is answered for good", attempt)

    def coordinator(self):
        return self.ask("FindCoordinator", 3, Key=self.name).NodeId


class Group(AnyGroup):
    def __init__(self, bootstrap, name):
        super().__init__(bootstrap, name)
        self.topic_ids = {}
        self._resource = {"ResourceType": GROUP_RESOURCE, "ResourceName": name}
        # Kafka has to load its topic of groups.
        self.describe()

    def alter(self, settings, **request):
        """Returns the code. `None` brings back a default."""
        configs = [
            {"Name": name, "ConfigOperation": DELETE, "Value": None}
            if value is None
            else {"Name": name, "ConfigOperation": SET, "Value": str(value)}
            for name, value in settings.items()
        ]
        resources = [self._resource | {"Configs": configs}]
        return self.ask("IncrementalAlterConfigs", 1, Resources=resources, **request).Responses[0].ErrorCode

    def settings(self, names=None):
        """Their rows by name."""
        [found] = self.ask("DescribeConfigs", 4, Resources=[self._resource | {"ConfigurationKeys": names}]).Results
        assert found.ErrorCode == 0, found.ErrorMessage
        return {it.Name: it for it in found.Configs}

    def configure(self, settings):
        """Returns once every node shows them."""
        assert self.alter(settings) == 0
        wanted = {name: str(value) for name, value in settings.items()}

        def next_node_shows_them():
            return {name: it.Value for name, it in self.settings(list(wanted)).items()} == wanted

        until(f"{self.name} has {wanted}", lambda: all(next_node_shows_them() for _ in self.nodes))
        return self

    def describe(self, version=1, **request):
        return self.ask("ConsumerGroupDescribe", version, GroupIds=[self.name], **request).Groups[0]

    def members(self):
        """Their descriptions by id."""
        return {it.MemberId: it for it in self.describe().Members}

    def listed(self, **filters):
        """Its type, protocol and state, once for each node that lists it."""
        rows = [row for node in self.nodes for row in node.ask("ListGroups", 5, **filters).Groups]
        return [(row.GroupType, row.ProtocolType, row.GroupState) for row in rows if row.GroupId == self.name]

    def positions(self):
        """The committed offset of each partition that has one."""
        reply = self.ask("OffsetFetch", 7, GroupId=self.name, Topics=None)
        assert reply.ErrorCode == 0
        return {(it.Name, row.PartitionIndex): row.CommittedOffset for it in reply.Topics for row in it.Partitions}

    def topic_name(self, topic_id):
        def attempt():
            if topic_id not in self.topic_ids.values():
                self.topic_ids |= {it.Name: it.TopicId for it in self.ask("Metadata", 12, Topics=None).Topics}
            return next((name for name, it in self.topic_ids.items() if it == topic_id), None)

        return until(f"a topic has the id {topic_id.hex()}", attempt)

    def settle(self, members, partitions):
        """The members do as they are told, until the group is stable and they own just these partitions."""

        def is_settled():
            for member in members:
                assert member.confirm() == 0
                for other in members:
                    assert other is member or not member.assigned & other.owned, "a partition has two owners"
            group = self.describe()
            is_known = all(it.owned == it.assigned and it.epoch == group.GroupEpoch for it in members)
            return (
                group.GroupState == "Stable" and is_known and set().union(*(it.owned for it in members)) == partitions
            )

        until(f"{self.name} has shared out {partitions}", is_settled)


class Member:
    """It sends a heartbeat only when told to, and gives the code. `profile` has fields for the one that joins."""

    def __init__(self, group, *topics, version=1, instance=None, **profile):
        self.group = group
        self.version = version
        self.instance = instance
        self.profile = {"RebalanceTimeoutMs": 300_000, "SubscribedTopicNames": list(topics)} | profile
        self.id = new_member_id() if version >= 1 else ""
        self.epoch = JOIN
        # What it was last told to own, and what it last said that it owns.
        self.assigned = set()
        self.owned = set()
        self.reply = None

    def heartbeat(self, **fields):
        identity = {"GroupId": self.group.name, "MemberId": self.id, "InstanceId": self.instance}
        request = identity | {"MemberEpoch": self.epoch} | fields
        self.reply = reply = self.group.ask("ConsumerGroupHeartbeat", self.version, **request)
        if reply.ErrorCode == 0:
            assert reply.MemberEpoch >= self.epoch or request["MemberEpoch"] <= JOIN, "its epoch fell"
            self.id = reply.MemberId or self.id
            self.epoch = reply.MemberEpoch
            if reply.Assignment:
                topics = reply.Assignment.TopicPartitions
                self.assigned = {(self.group.topic_name(it.TopicId), n) for it in topics for n in it.Partitions}
        return reply.ErrorCode

    def join(self, **changes):
        self.assigned = set()
        self.owned = set()
        return self.heartbeat(**self.profile | {"MemberEpoch": JOIN, "TopicPartitions": []} | changes)

    def claim(self, partitions, **fields):
        """Says that it owns these."""
        rows = [
            {"TopicId": self.group.topic_ids[topic], "Partitions": it} for topic, it in by_topic(partitions).items()
        ]
        return self.heartbeat(TopicPartitions=rows, **fields)

    def confirm(self):
        self.owned = self.assigned
        return self.claim(self.owned)

    def leave(self, epoch=LEAVE):
        self.owned = set()
        return self.heartbeat(MemberEpoch=epoch)

    def until_told_to_revoke(self):
        """Returns what it has to give up, and has not yet."""

        def attempt():
            assert self.heartbeat() == 0
            return self.owned - self.assigned

        return until("it is told to give up partitions", attempt)
