"""Steps on the groups whose coordinator assigns, which are those of KIP-848 and KIP-932, and on a group's settings.

Each step has a group of its own, with one member at most, and leaves it empty, so that no timeout changes it later.
"""

from consumer_groups import GROUP_RESOURCE, JOIN, LEAVE, STEP_OUT, new_member_id
from harness.waiting import until
from shares import ACCEPT, FINAL_EPOCH, FIRST_EPOCH, GAP, REJECT, RELEASE, RENEW

from .pair import PerBroker
from .records import good_batch, produce
from .sequence import UNKNOWN_ID, step

SET, DELETE = 0, 1
CONSUMER, SHARE = "ConsumerGroup", "ShareGroup"
FAULTS = [{"GroupId": ""}, {"RackId": ""}, {"MemberEpoch": -3}, {"SubscribedTopicNames": None}]
CONSUMERS_FAULTS = [{"InstanceId": ""}, {"RebalanceTimeoutMs": -1}, {"TopicPartitions": None}, {"ServerAssignor": "no"}]
# For each, values that both brokers take or both refuse, and then any that only Rangelog takes.
SETTINGS = {
    "consumer.session.timeout.ms": (["50000", "-1", "soon"], ["3600000"]),
    "consumer.heartbeat.interval.ms": (["6000", "0"], ["20"]),
    "share.auto.offset.reset": (["earliest", "by_duration:PT1H", "by_duration:1h", "none"], []),
    "share.isolation.level": (["read_committed", "any"], []),
    "share.delivery.count.limit": (["3", "0"], ["1", "1000"]),
    "share.record.lock.duration.ms": (["20000", "0"], ["3600000"]),
    "share.renew.acknowledge.enable": (["false", "no"], []),
    "no.such.setting": (["1"], []),
}


def resource(group, **more):
    return [{"ResourceType": GROUP_RESOURCE, "ResourceName": group} | more]


def new_group(it, settings):
    name = it.scratch()
    it.newer_groups.append(name)
    configs = [{"Name": name, "Value": value} for name, value in settings.items()]
    it.ask("IncrementalAlterConfigs", Resources=resource(name, Configs=configs))
    return name


class Member:
    """The only one of a new group, which reads a new topic. Each broker counts its epochs in its own way."""

    def __init__(self, it, kind, settings, **profile):
        self.it, self.kind = it, kind
        self.group, self.topic = new_group(it, settings), it.create(it.scratch(), 2)
        self.identity = {"GroupId": self.group, "MemberId": new_member_id()}
        self.profile = {"SubscribedTopicNames": [self.topic], "RackId": it.choice([None, "east"])} | profile
        self.epoch = PerBroker(JOIN, JOIN)

    def heartbeat(self, about="", **fields):
        request = self.identity | {"MemberEpoch": self.epoch} | fields
        return self.it.ask(f"{self.kind}Heartbeat", about=about, **request)

    def join(self, faults):
        """Kafka may assign some time after the join, so each broker is then asked by itself until it has."""
        self.heartbeat(**self.profile | self.it.choice(faults))
        self.heartbeat("no group", MemberEpoch=self.it.choice([1, LEAVE]))
        self.describe()
        self.heartbeat("joining", **self.profile)
        self.epoch = PerBroker(*map(self._epoch_once_assigned, self.it.pair.nodes))

    def _epoch_once_assigned(self, node):
        def attempt():
            [group] = node.ask(f"{self.kind}Describe", 1, GroupIds=[self.group]).Groups
            [member] = group.Members
            if member.Assignment.TopicPartitions and member.MemberEpoch == group.GroupEpoch:
                return member.MemberEpoch
            assert node.ask(f"{self.kind}Heartbeat", 1, **self.identity, MemberEpoch=member.MemberEpoch).ErrorCode == 0
            return None

        return until("the member has its partitions", attempt)

    def describe(self):
        names = [self.group, *self.it.some(lambda: self.it.choice([*self.it.groups, ""]))]
        self.it.ask(f"{self.kind}Describe", GroupIds=names, IncludeAuthorizedOperations=self.it.chance(0.5))

    def look_around(self):
        """What the two kinds have in common, while the group has its member."""
        it = self.it
        self.heartbeat("unchanged")
        self.heartbeat(**it.choice([{"MemberEpoch": 100}, {"MemberId": "stranger"}]))
        self.describe()
        it.ask(f"{CONSUMER if self.kind == SHARE else SHARE}Describe", GroupIds=[self.group])
        it.ask("DescribeGroups", Groups=[self.group])
        it.ask(
            "ListGroups", StatesFilter=it.choice([[], ["Stable"]]), TypesFilter=it.mostly([], ["share"], ["consumer"])
        )
        it.ask("DeleteGroups", GroupsNames=[self.group])

    def leave(self):
        self.heartbeat(MemberEpoch=LEAVE)
        self.heartbeat()
        self.describe()
        if self.it.chance(0.3):
            self.it.ask("DeleteGroups", GroupsNames=[self.group])


@step("ConsumerGroupHeartbeat", "ConsumerGroupDescribe")
def consume(it):
    instance = it.choice([None, "pod"])
    profile = {"RebalanceTimeoutMs": 600_000, "TopicPartitions": [], "InstanceId": instance}
    profile["ServerAssignor"] = it.choice([None, "uniform", "range"])
    member = Member(it, CONSUMER, {"consumer.assignment.interval.ms": "0"}, **profile)
    member.join(FAULTS + CONSUMERS_FAULTS)
    owned = [{"TopicId": it.topic_ids[member.topic], "Partitions": [0, 1]}]
    member.heartbeat(**member.profile | {"TopicPartitions": owned})
    member.look_around()

    named = it.named(member.topic)
    position = member.identity | {"Topics": [named | {"Partitions": [{"CommittedOffset": 1}]}]}
    for epoch in (member.epoch, 100):
        it.ask("OffsetCommit", it.choice([9, 10]), GenerationIdOrMemberEpoch=epoch, **position)
    # It commits the same again, so the positions stay alike though only one broker takes it.
    it.ask("OffsetCommit", 8, about="new member", GenerationIdOrMemberEpoch=member.epoch, **position)
    asked = {"GroupId": member.group, "Topics": [named | {"PartitionIndexes": [0, 1]}]}
    it.ask("OffsetFetch", it.choice([9, 10]), Groups=[asked])
    it.ask("OffsetFetch", 9, about="stranger", Groups=[asked | {"MemberId": "stranger", "MemberEpoch": 1}])
    it.ask("OffsetDelete", GroupId=member.group, Topics=[{"Name": member.topic, "Partitions": [{}]}])

    if instance:
        it.ask("ConsumerGroupHeartbeat", **member.identity | member.profile | {"MemberId": new_member_id()})
        member.heartbeat(MemberEpoch=STEP_OUT, InstanceId=instance)
        member.heartbeat("no instance", MemberEpoch=STEP_OUT)
        member.describe()
    member.leave()


class Session:
    """A member's share session, on partition 0."""

    def __init__(self, member):
        self.member, self.it = member, member.it
        self.epoch = FIRST_EPOCH

    def ask(self, api, acknowledgements, version=None, **fields):
        """An acknowledgement is a first offset, a last one, and types."""
        batches = [{"FirstOffset": a, "LastOffset": b, "AcknowledgeTypes": types} for a, b, types in acknowledgements]
        named = {"TopicId": self.it.topic_ids[self.member.topic], "Partitions": [{"AcknowledgementBatches": batches}]}
        request = self.member.identity | {"ShareSessionEpoch": self.epoch, "Topics": [named]} | fields
        reply = self.it.ask(api, version, **request)
        if reply.ErrorCode == 0:
            self.epoch += 1

    def fetch(self, acknowledgements=(), **fields):
        """It waits, so there must be a record to take, or a fault."""
        limits = {"MaxWaitMs": 60_000, "MinBytes": 1, "MaxRecords": 500, "BatchSize": 500}
        self.ask("ShareFetch", acknowledgements, **limits | fields)

    def acknowledge(self, *acknowledgements, **fields):
        self.ask("ShareAcknowledge", acknowledgements, **fields)


@step("ShareGroupHeartbeat", "ShareGroupDescribe", "ShareFetch", "ShareAcknowledge")
def share(it):
    member = Member(it, SHARE, {"share.assignment.interval.ms": "0", "share.auto.offset.reset": "earliest"})
    for _ in range(3):
        last_batch = produce(it, member.topic, 0, good_batch(it)).BaseOffset
    member.join(FAULTS)
    member.look_around()

    session = Session(member)
    session.acknowledge((0, 0, [ACCEPT]), ShareSessionEpoch=it.choice([FIRST_EPOCH, 1, FINAL_EPOCH]))
    session.fetch(ShareSessionEpoch=1)
    session.fetch()
    session.fetch(ShareSessionEpoch=9)
    session.acknowledge(it.choice([(1, 0, [ACCEPT]), (0, 0, []), (0, 0, [9]), (0, 0, [RENEW]), (0, 2, [ACCEPT] * 2)]))
    session.acknowledge((100, 100, [ACCEPT]), about="never handed out")
    session.acknowledge((0, 0, [RENEW]), version=2, IsRenewAck=True)
    outcomes = [RELEASE, *it.choices([ACCEPT, RELEASE, REJECT, GAP], k=last_batch - 1)]
    session.acknowledge((0, last_batch - 1, outcomes))
    session.acknowledge((0, 0, [ACCEPT]))
    session.fetch([(last_batch, last_batch, [ACCEPT])])
    unknown = [{"TopicId": UNKNOWN_ID, "Partitions": [{"AcknowledgementBatches": [{"AcknowledgeTypes": [ACCEPT]}]}]}]
    session.acknowledge(Topics=unknown)
    move_starts(it, member.group, member.topic, [0])
    forget_starts(it, member.group, member.topic)
    session.acknowledge((0, 0, [ACCEPT]), ShareSessionEpoch=FINAL_EPOCH)
    member.leave()


def move_starts(it, group, topic, partitions):
    rows = [{"PartitionIndex": index, "StartOffset": it.randrange(2)} for index in partitions]
    topics = [{"TopicName": name, "Partitions": rows} for name in [topic, *it.mostly([], ["never-created"])]]
    it.ask("AlterShareGroupOffsets", GroupId=group, Topics=topics)


def forget_starts(it, group, topic):
    topics = [{"TopicName": name} for name in [topic, *it.mostly([], ["never-created"])]]
    it.ask("DeleteShareGroupOffsets", GroupId=group, Topics=topics)


@step("DescribeShareGroupOffsets", "AlterShareGroupOffsets", "DeleteShareGroupOffsets")
def manage_starts(it):
    def describe(about):
        topics = [{"TopicName": name, "Partitions": [0, 1]} for name in [topic, *it.mostly([], ["never-created"])]]
        asked = {"GroupId": group, "Topics": it.choice([topics, None])}
        it.ask("DescribeShareGroupOffsets", about=about, Groups=[asked])

    group, topic = it.scratch(), it.create(it.scratch(), 2)
    for index in range(2):
        produce(it, topic, index, good_batch(it))
    forget_starts(it, group, topic)
    describe("no group")
    moved = it.choice([[0], [0, 1], [0, 1, 50]])
    move_starts(it, group, topic, moved)
    describe("all moved" if 1 in moved else "one moved")
    forget_starts(it, group, topic)
    describe("forgotten")


@step("IncrementalAlterConfigs", "AlterConfigs", "DescribeConfigs", "ListConfigResources")
def change_a_groups_settings(it):
    group = new_group(it, {"share.isolation.level": "read_committed"})
    for name in it.sample(list(SETTINGS), 4):
        alike, wider = SETTINGS[name]
        edit = {"Name": name, "Value": it.choice(alike)}
        if it.chance(0.2):
            it.ask("AlterConfigs", Resources=resource(group, Configs=[edit]))
        else:
            edit["ConfigOperation"] = it.mostly(SET, DELETE)
            it.ask("IncrementalAlterConfigs", Resources=resource(group, Configs=[edit]), ValidateOnly=it.chance(0.2))
        if wider:
            change = resource(group, Configs=[{"Name": name, "Value": it.choice(wider)}])
            it.ask("IncrementalAlterConfigs", about="wider", Resources=change, ValidateOnly=True)
    asked = resource(it.mostly(group, it.scratch(), ""), ConfigurationKeys=it.choice([None, list(SETTINGS)]))
    it.ask("DescribeConfigs", Resources=asked)
    it.ask("ListConfigResources", 1, ResourceTypes=[GROUP_RESOURCE])
