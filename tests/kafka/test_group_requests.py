"""Exact group requests, sent to every node in turn, and the codes that clients act on."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import specs
import wire

UNKNOWN_TOPIC, METADATA_TOO_LARGE, ILLEGAL_GENERATION, INCONSISTENT_PROTOCOL, INVALID_GROUP = 3, 12, 22, 23, 24
UNKNOWN_MEMBER, INVALID_SESSION_TIMEOUT, REBALANCING, COMMIT_TOO_LARGE = 25, 26, 27, 28
NON_EMPTY_GROUP, GROUP_NOT_FOUND, MEMBER_ID_REQUIRED, GROUP_FULL, FENCED, SUBSCRIBED = 68, 69, 79, 81, 82, 86

pytestmark = pytest.mark.any_node


class Client:
    """A client of one group that never asks for its coordinator: each request goes to the next node."""

    def __init__(self, bootstrap, group):
        self.nodes = [specs.Connection(*address.rsplit(":", 1)) for address in bootstrap.split(",")]
        self.turns, self.group = itertools.cycle(self.nodes), group
        self.member, self.instance, self.generation = "", None, -1

    def ask(self, api, version, **fields):
        return next(self.turns).ask(api, version, **fields)

    def identity(self):
        return {"GroupId": self.group, "MemberId": self.member, "GroupInstanceId": self.instance}

    def join(self, version=3, metadata=b"", **changes):
        timeouts = {"SessionTimeoutMs": 60_000, "RebalanceTimeoutMs": 60_000}
        offer = {"ProtocolType": "consumer", "Protocols": [{"Name": "range", "Metadata": metadata}]}
        reply = self.ask("JoinGroup", version, **self.identity() | timeouts | offer | changes)
        if reply.ErrorCode in (0, MEMBER_ID_REQUIRED):
            self.member, self.generation = reply.MemberId, reply.GenerationId
        return reply

    def sync(self, shares=None, version=5):
        assignments = [{"MemberId": member, "Assignment": share} for member, share in (shares or {}).items()]
        fields = {"GenerationId": self.generation, "ProtocolType": "consumer", "ProtocolName": "range"}
        reply = self.ask("SyncGroup", version, **self.identity(), **fields, Assignments=assignments)
        return reply.ErrorCode, reply.Assignment

    def heartbeat(self, version=4):
        return self.ask("Heartbeat", version, **self.identity(), GenerationId=self.generation).ErrorCode

    def leave(self, version=1):
        who = {"MemberId": self.member}
        reply = self.ask("LeaveGroup", version, GroupId=self.group, **who, Members=[who])
        return reply.ErrorCode or (reply.Members[0].ErrorCode if version >= 3 else 0)

    def commit(self, topic, rows, version=8, topic_id=specs.NO_ID):
        """`rows` are (partition, offset, leader epoch, metadata)."""
        names = ["PartitionIndex", "CommittedOffset", "CommittedLeaderEpoch", "CommittedMetadata"]
        topics = [{"Name": topic, "TopicId": topic_id, "Partitions": [dict(zip(names, row)) for row in rows]}]
        reply = self.ask(
            "OffsetCommit", version, **self.identity(), GenerationIdOrMemberEpoch=self.generation, Topics=topics
        )
        codes = {it.PartitionIndex: it.ErrorCode for it in reply.Topics[0].Partitions}
        return [codes[row[0]] for row in rows]

    def committed(self):
        """Rows as `commit` takes them, by topic."""
        reply = self.ask("OffsetFetch", 7, GroupId=self.group, Topics=None)
        assert reply.ErrorCode == 0
        return {it.Name: sorted(tuple(vars(row).values())[:4] for row in it.Partitions) for it in reply.Topics}

    def delete_offsets(self, *topics):
        wanted = [{"Name": topic, "Partitions": [{"PartitionIndex": 0}]} for topic in topics]
        reply = self.ask("OffsetDelete", 0, GroupId=self.group, Topics=wanted)
        codes = {topic.Name: topic.Partitions[0].ErrorCode for topic in reply.Topics}
        return reply.ErrorCode or [codes[topic] for topic in topics]

    def describe(self, version=5):
        return self.ask("DescribeGroups", version, Groups=[self.group]).Groups[0]

    def listed(self, version=5, **filters):
        """The group's state, once for each node that lists it."""
        rows = [row for node in self.nodes for row in node.ask("ListGroups", version, **filters).Groups]
        return [getattr(row, "GroupState", None) for row in rows if row.GroupId == self.group]

    def delete(self, version=2):
        return self.ask("DeleteGroups", version, GroupsNames=[self.group]).Results[0].ErrorCode


@pytest.fixture
def new_client(bootstrap, node, group):
    node.coordinator(group)
    return lambda name=group: Client(bootstrap, name)


def test_a_rebalance_goes_through_any_nodes_and_shows_each_state(new_client, eventually):
    a, b, operator = new_client(), new_client(), new_client()
    assert (a.join(9).ErrorCode, operator.listed()) == (MEMBER_ID_REQUIRED, ["Empty"])
    assert a.member.startswith("cases-")
    assert (a.join(9, b"of a").Leader, operator.listed()) == (a.member, ["CompletingRebalance"])
    assert a.sync({a.member: b"all"}) == (0, b"all")

    b_joined = ThreadPoolExecutor().submit(b.join, 0, b"of b")
    eventually(lambda: a.heartbeat() == REBALANCING)
    assert operator.describe().GroupState == "PreparingRebalance"
    assert sorted(it.Metadata for it in a.join(9, b"of a").Members) == [b"of a", b"of b"]
    assert (b_joined.result().Members, b.generation) == ([], 2)
    assert (a.sync({b.member: b"all"}), b.sync()) == ((0, b""), (0, b"all"))

    described = operator.describe()
    assert (described.GroupState, described.ProtocolType, described.ProtocolData) == ("Stable", "consumer", "range")
    shown = [(it.ClientId, it.ClientHost, it.MemberMetadata, it.MemberAssignment) for it in described.Members]
    assert sorted(shown) == [("cases", "/127.0.0.1", b"of a", b""), ("cases", "/127.0.0.1", b"of b", b"all")]
    assert operator.listed(StatesFilter=["STABLE"], TypesFilter=["Classic"]) == ["Stable"]
    assert operator.listed(StatesFilter=["Empty"]) == operator.listed(TypesFilter=["consumer"]) == []
    assert (operator.delete(), a.leave(), b.leave(), b.leave()) == (NON_EMPTY_GROUP, 0, 0, UNKNOWN_MEMBER)
    assert (operator.listed(), operator.delete(), operator.delete()) == (["Empty"], 0, GROUP_NOT_FOUND)


def test_a_join_waits_out_the_rebalance_timeout_for_a_member_that_does_not_come(new_client):
    a, b = new_client(), new_client()
    # Longer than an owner keeps one call from a frontend.
    a.join(RebalanceTimeoutMs=3500)
    assert [it.MemberId for it in b.join(RebalanceTimeoutMs=3500).Members] == [b.member]
    assert a.heartbeat() == UNKNOWN_MEMBER


def test_a_refused_request_creates_no_group(new_client, topic):
    a = new_client()
    assert new_client("").join(SessionTimeoutMs=1).ErrorCode == INVALID_GROUP
    for timeout in [-1, 5999, 1_800_001]:
        assert a.join(SessionTimeoutMs=timeout).ErrorCode == INVALID_SESSION_TIMEOUT
    assert a.commit("never-created", [(0, 1, -1, "")]) == [UNKNOWN_TOPIC]
    a.member, a.generation = "made-up", 1
    assert [a.join().ErrorCode, a.sync()[0], a.heartbeat(), a.leave()] == [UNKNOWN_MEMBER] * 4
    assert [a.commit(topic, [(0, 1, -1, "")], it) for it in (8, 9)] == [[ILLEGAL_GENERATION], [GROUP_NOT_FOUND]]
    assert (a.describe(5).ErrorCode, a.describe(5).GroupState, a.describe(6).ErrorCode) == (
        0,
        "Dead",
        GROUP_NOT_FOUND,
    )
    assert (a.listed(), a.committed(), a.delete_offsets(topic)) == ([], {}, GROUP_NOT_FOUND)


@pytest.mark.rangelog_only("its limits; and Kafka keeps an empty group after a join without protocols")
def test_a_join_past_a_limit_or_without_protocols_creates_no_group(new_client):
    a = new_client()
    assert a.join(Protocols=[]).ErrorCode == a.join(ProtocolType="").ErrorCode == INCONSISTENT_PROTOCOL
    assert new_client("g" * 256).join().ErrorCode == INVALID_GROUP
    assert a.join(metadata=bytes(9 << 20)).ErrorCode == a.join(metadata=bytes(17 << 20)).ErrorCode == GROUP_FULL
    assert a.listed() == []


def test_a_static_member_is_fenced_by_its_restart_and_removed_by_its_instance_id(new_client):
    earlier, later = new_client(), new_client()
    earlier.instance = later.instance = "pod-0"
    earlier.join(5)
    earlier.sync({earlier.member: b"all"})
    assert (later.join(9).SkipAssignment, later.generation, later.sync()) == (True, 1, (0, b"all"))
    assert earlier.heartbeat() == earlier.join(5).ErrorCode == FENCED
    leavers = [{"MemberId": "", "GroupInstanceId": it} for it in ["pod-1", "pod-0"]]
    reply = later.ask("LeaveGroup", 5, GroupId=later.group, Members=leavers)
    assert (reply.ErrorCode, [it.ErrorCode for it in reply.Members]) == (0, [UNKNOWN_MEMBER, 0])
    assert later.heartbeat() == UNKNOWN_MEMBER


def test_a_commit_keeps_its_metadata_and_epoch_and_each_partition_fails_alone(new_client, new_topic):
    topic, a = new_topic(4), new_client()
    rows = [(0, 2**63 - 1, 7, "é" * 4096), (1, 5, -1, None), (2, 5, -1, "x" * 4097), (4, 5, -1, ""), (-1, 5, -1, "")]
    assert a.commit(topic, rows) == [0, 0, METADATA_TOO_LARGE, UNKNOWN_TOPIC, UNKNOWN_TOPIC]
    assert [a.committed() for _ in a.nodes] == [{topic: [rows[0], (1, 5, -1, "")]}] * len(a.nodes)
    assert (a.describe().GroupState, a.describe().ProtocolType) == ("Empty", "")


@pytest.mark.rangelog_only("Kafka keeps a row with the offset -1, which means no position too")
def test_a_commit_of_minus_one_removes_the_position(new_client, new_topic):
    topic, a = new_topic(2), new_client()
    assert a.commit(topic, [(0, 5, -1, ""), (1, 5, -1, "")]) == [0, 0]
    assert a.commit(topic, [(0, 0, -1, ""), (1, -1, -1, "")]) == [0, 0]
    assert a.committed() == {topic: [(0, 0, -1, "")]}


def test_a_commit_that_asks_for_the_earliest_offset_is_given_back_as_it_was(new_client, topic):
    """KafkaJS resets a group by committing -2, and would take -1 for the latest offset."""
    a = new_client()
    for row in [(0, 7, -1, ""), (0, -2, -1, "reset"), (0, 3, -1, "")]:
        assert (a.commit(topic, [row]), a.committed()) == ([0], {topic: [row]})
        assert a.nodes[0].committed(a.group, [topic]) == (0, {topic: [(0, row[1], row[3], 0)]})


@pytest.mark.rangelog_only("its limits")
def test_a_commit_too_large_for_a_group_changes_nothing(new_client, topic):
    a = new_client()
    assert a.commit(topic, [(0, 1, -1, "")]) == [0]
    assert set(a.commit(topic, [(0, 2, -1, "x" * 4096)] * 2100)) == {COMMIT_TOO_LARGE}
    assert a.committed() == {topic: [(0, 1, -1, "")]}


def test_only_the_current_generation_commits_while_there_are_members(new_client, topic):
    member, outsider, row = new_client(), new_client(), [(0, 1, -1, "")]
    member.join()
    assert member.commit(topic, row) == [REBALANCING]
    member.sync()
    assert (outsider.commit(topic, row), member.commit(topic, row)) == ([UNKNOWN_MEMBER], [0])
    member.generation += 1
    assert member.commit(topic, [(0, 9, -1, "")]) == [ILLEGAL_GENERATION]
    assert outsider.committed() == {topic: row}


def test_offsets_are_deleted_only_in_topics_that_no_member_reads(new_client, new_topic):
    read, unread, a, row = new_topic(), new_topic(), new_client(), [(0, 1, -1, "")]
    assert a.commit(read, row) == a.commit(unread, row) == [0]
    a.join(metadata=wire.pack("h", 0) + wire.array([wire.string(read)]) + wire.pack("i", -1))
    assert a.delete_offsets(read, unread, "never-created") == [SUBSCRIBED, 0, UNKNOWN_TOPIC]
    assert a.committed() == {read: row}
    a.leave()
    a.join(MemberId="", ProtocolType="connect")
    assert a.delete_offsets(read) == NON_EMPTY_GROUP
    a.leave()
    assert (a.delete_offsets(read), a.committed()) == ([0], {})


def test_a_recreated_topic_has_no_offsets(new_client, admin, node, new_topic, soon):
    topic, a = new_topic(), new_client()
    assert a.commit(topic, [(0, 1, -1, "")]) == [0]
    admin.delete_topics([topic])[topic].result(20)
    soon(lambda: topic not in node.metadata(None).topics and a.committed() == {})
    new_topic(name=topic)
    assert [node.committed(a.group, [topic]) for node in a.nodes] == [(0, {topic: [(0, -1, "", 0)]})] * len(a.nodes)
    assert a.committed() == {}


def test_every_node_names_the_same_coordinators(new_client, eventually):
    a, keys = new_client(), [f"group {number}" for number in range(20)]

    def found():
        reply = a.ask("FindCoordinator", 6, CoordinatorKeys=keys)
        return tuple((it.Key, it.ErrorCode, it.NodeId) for it in reply.Coordinators)

    eventually(lambda: len({found() for _ in a.nodes}) == 1)
    assert [(key, error) for key, error, _ in found()] == [(key, 0) for key in keys]


@pytest.mark.parametrize("wanted", range(11))
def test_a_members_whole_life_in_each_version(new_client, node, topic, wanted):
    a, topic_id = new_client(), node.topic_id(topic)
    version = {api: min(max(wanted, served[0]), served[-1]) for api, served in node.advertised().items()}
    found = a.ask("FindCoordinator", version["FindCoordinator"], Key=a.group, CoordinatorKeys=[a.group])
    found = found.Coordinators[0] if wanted >= 4 else found
    assert (found.ErrorCode, (found.Host, found.Port)) == (0, node.metadata([]).brokers[found.NodeId])
    if wanted >= 4:
        assert a.join(version["JoinGroup"]).ErrorCode == MEMBER_ID_REQUIRED
    joined = a.join(version["JoinGroup"], b"of a")
    assert (joined.ProtocolName, [(it.MemberId, it.Metadata) for it in joined.Members]) == (
        "range",
        [(a.member, b"of a")],
    )
    assert (a.sync({a.member: b"all"}, version["SyncGroup"]), a.heartbeat(version["Heartbeat"])) == ((0, b"all"), 0)
    assert [it.MemberAssignment for it in a.describe(version["DescribeGroups"]).Members] == [b"all"]
    assert len(a.listed(version["ListGroups"])) == 1
    assert [a.leave(version["LeaveGroup"]) for _ in range(2)] == [0, UNKNOWN_MEMBER]

    a.member, a.generation = "", -1
    assert a.commit(topic, [(0, 7, 3, "note")], version["OffsetCommit"], topic_id) == [0]
    named = {"Name": topic, "PartitionIndexes": [0, 1]}
    groups = [{"GroupId": a.group, "Topics": [named | {"TopicId": topic_id}]}]
    fetched = a.ask("OffsetFetch", version["OffsetFetch"], GroupId=a.group, Topics=[named], Groups=groups)
    rows = (fetched.Groups[0] if wanted >= 8 else fetched).Topics[0].Partitions
    assert [(it.CommittedOffset, it.Metadata, it.ErrorCode) for it in rows] == [(7, "note", 0), (-1, "", 0)]
    assert getattr(rows[0], "CommittedLeaderEpoch", -1) == (3 if wanted >= 6 else -1)
    assert a.delete(version["DeleteGroups"]) == 0


@pytest.mark.rangelog_only("its limits")
def test_a_few_bytes_of_keys_cannot_ask_for_a_huge_response(node):
    assert len(node.ask("FindCoordinator", 6, CoordinatorKeys=[""] * 10_001).Coordinators) == 10_000
