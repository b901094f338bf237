"""Exact requests about consumer groups of KIP-848, sent to every node in turn, and the codes that clients act on."""

import time

import pytest
from confluent_kafka.admin import NewPartitions

import transactions
import wire
from consumer_groups import (
    ASSIGNMENT_INTERVAL,
    GROUP_RESOURCE,
    HEARTBEAT_INTERVAL,
    LEAVE,
    QUICK,
    SESSION_TIMEOUT,
    STEP_OUT,
    Group,
    Member,
    by_topic,
    named,
    whole,
)
from harness.waiting import PATIENCE, until
from test_group_requests import (
    FENCED,
    GROUP_NOT_FOUND,
    ILLEGAL_GENERATION,
    INCONSISTENT_PROTOCOL,
    INVALID_GROUP,
    MEMBER_ID_REQUIRED,
    NON_EMPTY_GROUP,
    REBALANCING,
    SUBSCRIBED,
    UNKNOWN_MEMBER,
    Client,
)
from transactions import COMMIT, NEW, OLD, Transactor

UNSUPPORTED_VERSION, INVALID_CONFIG, INVALID_REQUEST = 35, 40, 42
FENCED_EPOCH, UNRELEASED_INSTANCE, UNSUPPORTED_ASSIGNOR, STALE_EPOCH, INVALID_REGEX = 110, 111, 112, 113, 128
CLASSIC_MEMBER, CONSUMER_MEMBER = 0, 1
FROM_DEFAULT, FROM_GROUP = 5, 8
# Long enough for a busy machine to send the heartbeats of the member that is to stay.
SHORT_SESSION_MS = 2000

pytestmark = pytest.mark.any_node


@pytest.fixture
def group(bootstrap, group):
    return Group(bootstrap, group).configure(QUICK)


@pytest.fixture
def topic(new_topic):
    return new_topic(4)


@pytest.fixture
def new_client(bootstrap, group):
    """For the requests that are older than these groups."""
    return lambda: Client(bootstrap, group.name)


@pytest.fixture
def commit(new_client):
    """Commits in a member's name, and gives the code."""
    client = new_client()

    def send(member, partition, offset, epoch=None, version=9):
        client.member = member.id
        client.generation = member.epoch if epoch is None else epoch
        topic, number = partition
        return client.commit(topic, [(number, offset, -1, "")], version, client.nodes[0].topic_id(topic))[0]

    return send


def joined(group, *topics, **profile):
    member = Member(group, *topics, **profile)
    assert member.join() == 0, member.reply.ErrorMessage
    return member


def sole_owner(group, topic, **profile):
    member = joined(group, topic, **profile)
    group.settle([member], whole(topic, 4))
    return member


def two_owners(group, topic, **profile_of_the_first):
    members = [sole_owner(group, topic, **profile_of_the_first), joined(group, topic)]
    group.settle(members, whole(topic, 4))
    return members


@pytest.mark.parametrize("version", [0, 1])
def test_a_members_whole_life_in_each_version(group, topic, version):
    a = Member(group, topic, version=version)
    chosen = a.id
    assert a.join() == 0
    assert a.reply.MemberId and chosen in ("", a.reply.MemberId) and a.epoch > 0
    group.settle([a], whole(topic, 4))

    epoch = a.epoch
    assert (a.heartbeat(), a.epoch, a.assigned, a.reply.HeartbeatIntervalMs) == (0, epoch, whole(topic, 4), 100)
    assert [(it.MemberId, it.MemberEpoch) for it in group.describe(version).Members] == [(a.id, epoch)]
    assert (a.leave(), a.reply.MemberId, a.reply.MemberEpoch) == (0, a.id, LEAVE)
    assert a.leave() == a.heartbeat(MemberEpoch=epoch) == UNKNOWN_MEMBER
    assert (group.describe(version).GroupState, group.members()) == ("Empty", {})

    assert a.join() == 0
    group.settle([a], whole(topic, 4))
    assert a.epoch > epoch


def test_a_refused_heartbeat_creates_no_group(broker, group, topic, node):
    # Clients take Kafka's code for final, though they need only join again.
    no_group = GROUP_NOT_FOUND if broker == "kafka" else UNKNOWN_MEMBER
    owned = [{"TopicId": node.topic_id(topic), "Partitions": [0]}]
    refusals = {
        "no group": ({"GroupId": ""}, INVALID_REQUEST),
        "no member id": ({"MemberId": ""}, INVALID_REQUEST),
        "an empty instance id": ({"InstanceId": ""}, INVALID_REQUEST),
        "an empty rack": ({"RackId": ""}, INVALID_REQUEST),
        "no rebalance timeout": ({"RebalanceTimeoutMs": -1}, INVALID_REQUEST),
        "no list of partitions": ({"TopicPartitions": None}, INVALID_REQUEST),
        "partitions of its own": ({"TopicPartitions": owned}, INVALID_REQUEST),
        "no subscription": ({"SubscribedTopicNames": None}, INVALID_REQUEST),
        "an epoch without a meaning": ({"MemberEpoch": -3}, INVALID_REQUEST),
        "an unknown assignor": ({"ServerAssignor": "sticky"}, UNSUPPORTED_ASSIGNOR),
        "a broken expression": ({"SubscribedTopicRegex": "("}, INVALID_REGEX),
        "an expression that RE2 lacks": ({"SubscribedTopicRegex": "(?!a).*"}, INVALID_REGEX),
        "an epoch of a member": ({"MemberEpoch": 1}, no_group),
        "leaving": ({"MemberEpoch": LEAVE}, no_group),
    }
    found = {what: Member(group, topic).join(**fields) for what, (fields, _) in refusals.items()}
    assert found == {what: code for what, (_, code) in refusals.items()}
    assert (group.describe().ErrorCode, group.listed()) == (GROUP_NOT_FOUND, [])


def test_a_refused_heartbeat_changes_nothing_for_a_member(group, topic):
    a = sole_owner(group, topic)
    before = group.describe()
    assert a.heartbeat(ServerAssignor="sticky", SubscribedTopicNames=[]) == UNSUPPORTED_ASSIGNOR
    assert a.heartbeat(SubscribedTopicRegex="[", SubscribedTopicNames=[]) == INVALID_REGEX
    assert a.heartbeat(MemberEpoch=a.epoch + 1, SubscribedTopicNames=[]) == FENCED_EPOCH
    assert a.heartbeat(MemberId="made-up") == a.heartbeat(MemberId="made-up", MemberEpoch=LEAVE) == UNKNOWN_MEMBER
    assert (a.heartbeat(), group.describe()) == (0, before)


def test_a_partition_goes_to_a_newcomer_only_once_its_owner_has_confirmed_its_release(group, topic):
    a = sole_owner(group, topic)
    epoch = a.epoch
    b = joined(group, topic)
    moving = a.until_told_to_revoke()
    assert len(moving) == 2

    # Neither silence about its partitions, nor keeping one of those that are to move, is a confirmation.
    for hold_on in (a.heartbeat, lambda: a.claim(a.owned), lambda: a.claim(a.assigned | {min(moving)})):
        assert (hold_on(), a.epoch) == (0, epoch)
        assert b.confirm() == 0 and min(moving) not in b.assigned and not b.assigned & a.assigned
    shown = group.members()
    assert (named(shown[a.id].TargetAssignment), named(shown[b.id].TargetAssignment)) == (a.assigned, moving)
    assert group.describe().GroupState == "Reconciling"

    assert a.confirm() == 0 and a.epoch > epoch
    assert (b.confirm(), b.assigned, b.epoch) == (0, moving, a.epoch)
    assert group.describe().GroupState == "Stable"


def test_a_member_whose_answer_was_lost_may_repeat_its_previous_epoch_and_no_older_one(broker, group, topic):
    a = sole_owner(group, topic)
    previous = a.epoch
    b = joined(group, topic)
    a.until_told_to_revoke()
    assert a.confirm() == 0
    current, kept = a.epoch, a.owned

    assert a.claim(whole(topic, 4), MemberEpoch=previous) == FENCED_EPOCH
    # A node repeats a heartbeat by itself if the coordinator fails over, and cannot add what the member owns.
    assert a.heartbeat(MemberEpoch=previous) == (FENCED_EPOCH if broker == "kafka" else 0)
    a.assigned = set()
    assert (a.claim(kept, MemberEpoch=previous, **a.profile), a.epoch, a.assigned) == (0, current, kept)

    assert b.leave() == 0
    group.settle([a], whole(topic, 4))
    assert a.claim(kept, MemberEpoch=previous) == FENCED_EPOCH


def test_a_fenced_member_joins_again_with_its_id_and_disturbs_nobody(group, topic):
    a, b = two_owners(group, topic)
    shares = [a.owned, b.owned]
    assert (a.heartbeat(MemberEpoch=a.epoch + 1), a.join()) == (FENCED_EPOCH, 0)
    group.settle([a, b], whole(topic, 4))
    assert ([a.owned, b.owned], set(group.members())) == (shares, {a.id, b.id})


def test_a_member_that_leaves_frees_its_partitions_even_while_it_is_to_revoke_some(group, topic):
    a = sole_owner(group, topic)
    b = joined(group, topic)
    a.until_told_to_revoke()
    assert a.leave() == 0
    group.settle([b], whole(topic, 4))


def test_a_member_that_is_silent_or_has_stepped_out_is_removed_after_the_session_timeout(group, topic):
    silent, absent, survivor = members = [joined(group, topic, instance=it) for it in (None, "pod-0", None)]
    group.settle(members, whole(topic, 4))
    group.configure({SESSION_TIMEOUT: SHORT_SESSION_MS})
    share = survivor.owned
    began = time.monotonic()
    assert silent.heartbeat() == absent.heartbeat() == absent.leave(STEP_OUT) == 0

    until("the survivor is given more", lambda: survivor.confirm() or survivor.assigned != share)
    assert time.monotonic() - began >= SHORT_SESSION_MS / 1000
    group.settle([survivor], whole(topic, 4))
    assert (silent.heartbeat(), list(group.members())) == (UNKNOWN_MEMBER, [survivor.id])


def test_a_member_that_keeps_its_partitions_past_its_rebalance_timeout_is_removed(group, topic):
    a = sole_owner(group, topic, RebalanceTimeoutMs=700)
    began = time.monotonic()
    b = joined(group, topic)
    assert until("its heartbeats are refused", lambda: a.claim(a.owned), 20) == UNKNOWN_MEMBER
    assert time.monotonic() - began >= 0.7
    group.settle([b], whole(topic, 4))


def test_a_static_member_steps_out_and_returns_to_its_partitions(group, topic):
    earlier, other = two_owners(group, topic, instance="pod-0")
    share, epoch = earlier.owned, earlier.epoch
    later = Member(group, topic, instance="pod-0")
    assert later.join() == UNRELEASED_INSTANCE
    assert later.heartbeat(MemberEpoch=epoch) == later.leave(STEP_OUT) == FENCED
    assert later.heartbeat(MemberEpoch=epoch, InstanceId="pod-1") == UNKNOWN_MEMBER

    assert (earlier.leave(STEP_OUT), earlier.reply.MemberEpoch) == (0, STEP_OUT)
    shown = group.members()[earlier.id]
    assert (shown.InstanceId, shown.MemberEpoch, named(shown.Assignment)) == ("pod-0", STEP_OUT, share)
    assert (other.confirm(), other.assigned) == (0, whole(topic, 4) - share)

    assert (later.join(), later.assigned) == (0, share)
    assert (other.confirm(), other.assigned) == (0, whole(topic, 4) - share)
    assert set(group.members()) == {later.id, other.id}
    assert earlier.heartbeat(MemberEpoch=epoch) == FENCED

    assert later.leave() == 0
    group.settle([other], whole(topic, 4))


def test_the_uniform_assignor_is_the_default_and_moves_no_more_than_it_must(group, new_topic):
    topics = [new_topic(3) for _ in range(2)]
    partitions = whole(topics[0], 3) | whole(topics[1], 3)
    members = []
    for each in (6, 3, 2):
        before = [it.owned for it in members]
        members.append(joined(group, *topics))
        group.settle(members, partitions)
        assert {len(it.owned) for it in members} == {each}
        assert all(it.owned < share for it, share in zip(members, before))
    assert group.describe().AssignorName == "uniform"

    assert members.pop(0).leave() == 0
    before = [it.owned for it in members]
    group.settle(members, partitions)
    assert [(len(it.owned), it.owned > share) for it, share in zip(members, before)] == [(3, True)] * 2


def test_the_range_assignor_gives_a_member_the_same_run_of_each_topic(group, new_topic):
    left, right = new_topic(3), new_topic(3)
    members = [joined(group, left, right, ServerAssignor="range") for _ in range(2)]
    group.settle(members, whole(left, 3) | whole(right, 3))
    shares = [by_topic(it.owned) for it in members]
    assert sorted((it[left], it[right]) for it in shares) == [([0, 1], [0, 1]), ([2], [2])]
    assert group.describe().AssignorName == "range"


@pytest.mark.parametrize("assignor", ["uniform", "range"])
def test_a_member_is_given_only_what_it_subscribes_to(group, new_topic, assignor):
    left, right = new_topic(2), new_topic(2)
    a, b = members = [joined(group, it, ServerAssignor=assignor) for it in (left, right)]
    group.settle(members, whole(left, 2) | whole(right, 2))
    assert (a.owned, b.owned) == (whole(left, 2), whole(right, 2))

    assert a.heartbeat(SubscribedTopicNames=[right]) == 0
    group.settle(members, whole(right, 2))
    assert len(a.owned) == len(b.owned) == 1
    assert b.heartbeat(SubscribedTopicNames=[]) == 0
    group.settle(members, whole(right, 2))
    assert b.owned == set()


@pytest.mark.fixed_only("it adds partitions")
def test_the_assignment_follows_a_topic_that_is_created_grown_and_deleted(group, new_topic, admin):
    topic = f"{group.name}-later"
    members = [joined(group, topic) for _ in range(2)]
    group.settle(members, set())

    new_topic(2, topic)
    group.settle(members, whole(topic, 2))
    before = [it.owned for it in members]
    admin.create_partitions([NewPartitions(topic, 4)])[topic].result(PATIENCE)
    group.settle(members, whole(topic, 4))
    assert [(len(it.owned), it.owned > share) for it, share in zip(members, before)] == [(2, True)] * 2

    admin.delete_topics([topic])[topic].result(PATIENCE)
    group.settle(members, set())


def test_an_expression_must_match_a_whole_name_and_takes_in_later_topics(group, new_topic):
    first, _, _, by_name = (new_topic(2, it.format(group.name)) for it in ("{}-1", "{}-1x", "x{}-1", "{}-named"))
    expression = rf"{group.name}-\d+"
    a = joined(group, SubscribedTopicNames=None, SubscribedTopicRegex=expression)
    group.settle([a], whole(first, 2))
    [shown] = group.describe().Members
    assert (shown.SubscribedTopicNames, shown.SubscribedTopicRegex) == ([], expression)

    # Kafka looks for new topics at most once in ten seconds.
    later = new_topic(2, f"{group.name}-22")
    assert a.heartbeat(SubscribedTopicNames=[by_name]) == 0
    group.settle([a], whole(first, 2) | whole(later, 2) | whole(by_name, 2))
    assert a.heartbeat(SubscribedTopicRegex="") == 0
    group.settle([a], whole(by_name, 2))


@pytest.mark.parametrize("version", [0, 1])
def test_a_description_has_all_that_a_member_has_said(group, topic, node, version):
    a = sole_owner(group, topic, instance="pod-0", RackId="rack-0")
    described = group.describe(version)
    assert (described.ErrorCode, described.GroupId, described.GroupState) == (0, group.name, "Stable")
    assert (described.GroupEpoch, described.AssignmentEpoch) == (a.epoch, a.epoch)
    [shown] = described.Members
    assert (shown.MemberId, shown.InstanceId, shown.RackId, shown.MemberEpoch) == (a.id, "pod-0", "rack-0", a.epoch)
    assert (shown.ClientId, shown.ClientHost, shown.SubscribedTopicNames) == ("cases", "/127.0.0.1", [topic])
    assert not shown.SubscribedTopicRegex and getattr(shown, "MemberType", CONSUMER_MEMBER) == CONSUMER_MEMBER
    for assignment in (shown.Assignment, shown.TargetAssignment):
        assert [it.TopicId for it in assignment.TopicPartitions] == [node.topic_id(topic)]
        assert named(assignment) == whole(topic, 4)

    read, delete, describe = 1 << 3, 1 << 6, 1 << 8
    allowed = group.describe(version, IncludeAuthorizedOperations=True).AuthorizedOperations
    assert (described.AuthorizedOperations, ~allowed & (read | delete | describe)) == (-(2**31), 0)


def test_each_group_of_a_description_fails_alone(group, topic, bootstrap):
    joined(group, topic)
    classic = Client(bootstrap, Group(bootstrap, f"{group.name}-classic").name)
    assert classic.join().ErrorCode == 0
    expected = {group.name: 0, classic.group: GROUP_NOT_FOUND, f"{group.name}-none": GROUP_NOT_FOUND, "": INVALID_GROUP}
    described = group.ask("ConsumerGroupDescribe", 1, GroupIds=list(expected)).Groups
    assert {it.GroupId: it.ErrorCode for it in described} == expected


def test_a_group_is_listed_by_its_type_and_state_and_deleted_only_when_empty(group, topic, new_client, commit):
    operator = new_client()
    a = sole_owner(group, topic)
    stable = [("consumer", "consumer", "Stable")]
    assert group.listed() == group.listed(TypesFilter=["Consumer"], StatesFilter=["STABLE"]) == stable
    assert group.listed(TypesFilter=["classic", "share"]) == group.listed(StatesFilter=["Empty"]) == []
    assert len(operator.listed(0)) == 1
    # An admin client takes these answers to mean that the group is of another type.
    older, newer = operator.describe(5), operator.describe(6)
    assert (older.ErrorCode, older.GroupState, older.Members, newer.ErrorCode) == (0, "Dead", [], GROUP_NOT_FOUND)

    b = joined(group, topic)
    a.until_told_to_revoke()
    assert group.listed(StatesFilter=["reconciling"]) == [("consumer", "consumer", "Reconciling")]
    assert (commit(a, (topic, 0), 1), operator.delete(), a.leave(), b.leave()) == (0, NON_EMPTY_GROUP, 0, 0)
    assert (group.listed(), group.positions()) == ([("consumer", "consumer", "Empty")], {(topic, 0): 1})
    assert (operator.delete(), operator.delete(), group.describe().ErrorCode) == (0, GROUP_NOT_FOUND, GROUP_NOT_FOUND)
    assert (group.listed(), group.positions()) == ([], {})


def test_offsets_are_deleted_only_in_topics_that_no_member_reads(group, new_topic, new_client):
    by_name, matched, unread = topics = [new_topic(2) for _ in range(3)]
    operator = new_client()
    assert [operator.commit(it, [(0, 1, -1, "")]) for it in topics] == [[0]] * 3
    a = joined(group, by_name, SubscribedTopicRegex=matched)
    group.settle([a], whole(by_name, 2) | whole(matched, 2))

    assert operator.delete_offsets(by_name, matched, unread) == [SUBSCRIBED, SUBSCRIBED, 0]
    assert group.positions() == {(by_name, 0): 1, (matched, 0): 1}
    assert (a.leave(), operator.delete_offsets(by_name, matched), group.positions()) == (0, [0, 0], {})


def test_only_a_member_commits_while_there_are_members(group, topic, new_client, commit):
    a = sole_owner(group, topic)
    outsider, partition, row = new_client(), (topic, 0), [(0, 99, -1, "")]
    assert [commit(a, partition, version, version=version) for version in (9, 10)] == [0, 0]
    assert commit(a, partition, 99, a.epoch + 1) == STALE_EPOCH
    assert [commit(Member(group), partition, 99, a.epoch), *outsider.commit(topic, row, 9)] == [UNKNOWN_MEMBER] * 2
    asked = {"GroupId": group.name, "MemberId": a.id, "MemberEpoch": a.epoch, "Topics": None}
    [fetched] = group.ask("OffsetFetch", 9, Groups=[asked]).Groups
    assert (fetched.ErrorCode, [it.CommittedOffset for it in fetched.Topics[0].Partitions]) == (0, [10])

    epoch = a.epoch
    assert (a.leave(), commit(a, partition, 99, epoch), group.positions()) == (0, UNKNOWN_MEMBER, {partition: 10})
    assert (outsider.commit(topic, row), group.positions()) == ([0], {partition: 99})


def test_an_older_epoch_commits_just_the_partitions_that_the_member_has_had_ever_since(group, topic, commit):
    """KIP-1251."""
    a = sole_owner(group, topic)
    old = a.epoch
    b = joined(group, topic)
    moved = min(a.until_told_to_revoke())
    kept = min(a.assigned)
    assert commit(a, moved, 1) == 0, "a member commits a partition before it gives it up"

    group.settle([a, b], whole(topic, 4))
    assert [commit(a, kept, 2, old), commit(a, moved, 99, old)] == [0, STALE_EPOCH]
    assert commit(b, moved, 99, old) == STALE_EPOCH

    between = a.epoch
    assert b.leave() == 0
    group.settle([a], whole(topic, 4))
    assert [commit(a, kept, 3, old), commit(a, kept, 4, between)] == [0, 0]
    assert [commit(a, moved, 99, old), commit(a, moved, 99, between)] == [STALE_EPOCH] * 2
    assert group.positions() == {kept: 4, moved: 1}


def test_one_stale_partition_fails_a_whole_commit_but_the_current_epoch_may_commit_any(group, topic, new_client):
    a = sole_owner(group, topic)
    client = new_client()
    client.member, client.generation = a.id, a.epoch
    b = joined(group, topic)
    group.settle([a, b], whole(topic, 4))
    rows = [(min(it.owned)[1], 1, -1, "") for it in (a, b)]
    assert (client.commit(topic, rows, 9), group.positions()) == ([STALE_EPOCH] * 2, {})
    client.generation = a.epoch
    assert client.commit(topic, rows, 9) == [0, 0]


@pytest.mark.parametrize(
    ("protocol", "stale"),
    [(OLD, ILLEGAL_GENERATION), (NEW, ILLEGAL_GENERATION), (NEW._replace(offset_commit=6), STALE_EPOCH)],
    ids=["v4", "v5", "v6"],
)
def test_a_transactions_positions_are_checked_by_the_members_epoch(group, topic, nodes, protocol, stale):
    a = sole_owner(group, topic)
    old = a.epoch
    b = joined(group, topic)
    group.settle([a, b], whole(topic, 4))
    kept, also_kept = sorted(a.owned)
    moved, also_moved = sorted(b.owned)
    producer = Transactor(nodes, protocol)
    assert producer.init() == 0

    def send(partition, offset, epoch, member=a.id):
        identity = {"MemberId": member, "GenerationIdOrMemberEpoch": epoch}
        return producer.send_position(group.name, topic, offset, partition[1], **identity)

    assert [send(kept, 1, a.epoch), send(also_kept, 2, old)] == [0, 0]
    assert [send(moved, 99, old), send(kept, 99, a.epoch + 1)] == [stale] * 2
    assert send(kept, 99, a.epoch, "made-up") == UNKNOWN_MEMBER
    # A producer that was not told its consumer's membership is not checked.
    assert send(also_moved, 3, -1, "") == 0
    assert group.positions() == {}
    producer.finish(COMMIT)
    until("the positions are stable", lambda: transactions.position(nodes[0], group.name, topic, True, kept[1])[0] == 0)
    assert group.positions() == {kept: 1, also_kept: 2, also_moved: 3}


def listing(partitions):
    topics = by_topic(partitions).items()
    return wire.array([wire.string(topic) + wire.array([wire.pack("i", n) for n in it]) for topic, it in topics])


def assignment(partitions, user_data=b""):
    return wire.pack("h", 1) + listing(partitions) + wire.pack("i", len(user_data)) + user_data


class Classic(Client):
    """A consumer of one topic, in the classic protocol."""

    def __init__(self, bootstrap, group, topic):
        super().__init__(bootstrap, group.name)
        self.topic = topic
        self.owned = set()

    def rejoin(self, version=3, **changes):
        topics = wire.array([wire.string(self.topic)])
        return self.join(version, wire.pack("h", 1) + topics + wire.pack("i", -1) + listing(self.owned), **changes)

    def take_share(self, shares=None):
        error, raw = self.sync(shares)
        assert error == 0
        reply = wire.Reply(raw)
        reply.take("h")
        topics = reply.array(lambda: (reply.string(), reply.array(lambda: reply.take("i"))))
        self.owned = {(topic, number) for topic, numbers in topics for number in numbers}

    def lead_alone(self):
        assert self.rejoin().Leader == self.member
        self.take_share({self.member: assignment(whole(self.topic, 4))})

    def follow(self):
        """One round of joining and syncing, in a group whose coordinator assigns."""
        reply = self.rejoin()
        assert (reply.ErrorCode, reply.ProtocolName, reply.Leader, reply.Members) == (0, "range", "", [])
        self.take_share()

    def until_told_to_rejoin(self):
        assert until("its heartbeat is refused", self.heartbeat) == REBALANCING


@pytest.fixture
def classic(bootstrap, group, topic):
    return Classic(bootstrap, group, topic)


@pytest.mark.parametrize("is_cooperative", [False, True], ids=["eager", "cooperative"])
def test_a_classic_group_converts_while_it_runs_and_converts_back(group, topic, classic, is_cooperative):
    classic.lead_alone()
    first_generation = classic.generation
    assert classic.commit(topic, [(0, 1, -1, "")]) == [0]

    b = joined(group, topic)
    shown = group.members()
    assert {it: shown[it].MemberType for it in shown} == {classic.member: CLASSIC_MEMBER, b.id: CONSUMER_MEMBER}
    assert (shown[classic.member].SubscribedTopicNames, group.listed()[0][0]) == ([topic], "consumer")
    assert named(shown[classic.member].Assignment) == whole(topic, 4)
    classic.until_told_to_rejoin()
    assert classic.commit(topic, [(0, 2, -1, "")]) == [0]
    assert (b.confirm(), b.assigned) == (0, set())

    if is_cooperative:
        # It joins with all that it has, learns what to give up, and joins again without that.
        classic.follow()
        assert (len(classic.owned), b.confirm(), b.assigned) == (2, 0, set())
    else:
        classic.owned = set()
    classic.follow()
    group.settle([b], whole(topic, 4) - classic.owned)
    assert (len(classic.owned), classic.heartbeat(), classic.generation > first_generation) == (2, 0, True)

    assert b.leave() == 0
    assert (group.listed()[0][:2], group.describe().ErrorCode) == (("classic", "consumer"), GROUP_NOT_FOUND)
    classic.until_told_to_rejoin()
    classic.lead_alone()
    assert (classic.describe().GroupState, classic.heartbeat(), group.positions()) == ("Stable", 0, {(topic, 0): 2})


def test_a_classic_member_joins_and_leaves_a_consumer_group(group, topic, classic):
    a = sole_owner(group, topic)
    assert classic.rejoin(9).ErrorCode == MEMBER_ID_REQUIRED
    classic.follow()
    assert classic.owned == set()
    moving = a.until_told_to_revoke()
    assert a.confirm() == 0
    classic.until_told_to_rejoin()
    classic.follow()
    assert (classic.owned, classic.heartbeat(), group.describe().GroupState) == (moving, 0, "Stable")

    row = [(min(moving)[1], 1, -1, "")]
    assert classic.commit(topic, row) == [0]
    classic.generation += 1
    assert [classic.heartbeat(), classic.sync()[0], *classic.commit(topic, row)] == [ILLEGAL_GENERATION] * 3
    classic.generation -= 1

    assert [classic.leave(5), classic.leave(5), classic.heartbeat(), classic.sync()[0]] == [0] + [UNKNOWN_MEMBER] * 3
    group.settle([a], whole(topic, 4))
    assert group.listed() == [("consumer", "consumer", "Stable")]


def test_a_consumer_group_refuses_classic_requests_that_do_not_fit(group, topic, classic):
    a = sole_owner(group, topic)
    assert classic.rejoin(ProtocolType="connect").ErrorCode == INCONSISTENT_PROTOCOL
    classic.member, classic.generation = a.id, a.epoch
    assert [classic.heartbeat(), classic.sync()[0]] == [UNKNOWN_MEMBER] * 2
    assert (a.heartbeat(), a.assigned, list(group.members())) == (0, whole(topic, 4), [a.id])


def test_an_operator_removes_a_static_member_by_its_instance_id(group, topic):
    a, b = two_owners(group, topic, instance="pod-0")
    leavers = [{"MemberId": "", "GroupInstanceId": it} for it in ["pod-1", "pod-0"]]
    reply = group.ask("LeaveGroup", 5, GroupId=group.name, Members=leavers)
    assert (reply.ErrorCode, [it.ErrorCode for it in reply.Members]) == (0, [UNKNOWN_MEMBER, 0])
    assert a.heartbeat() == UNKNOWN_MEMBER
    group.settle([b], whole(topic, 4))


@pytest.mark.parametrize("obstacle", ["another protocol", "user data"])
def test_a_classic_group_that_does_more_than_share_partitions_is_not_converted(group, topic, classic, obstacle):
    protocol = "connect" if obstacle == "another protocol" else "consumer"
    classic.rejoin(ProtocolType=protocol)
    shares = [{"MemberId": classic.member, "Assignment": assignment(whole(topic, 4), b"tasks")}]
    synced = classic.ask("SyncGroup", 3, **classic.identity(), GenerationId=classic.generation, Assignments=shares)
    assert (synced.ErrorCode, Member(group, topic).join()) == (0, GROUP_NOT_FOUND)
    assert (classic.heartbeat(), group.listed()) == (0, [("classic", protocol, "Stable")])


def test_an_empty_group_takes_either_protocol_and_keeps_its_positions(group, topic, classic):
    classic.lead_alone()
    assert (classic.commit(topic, [(0, 1, -1, "")]), classic.leave()) == ([0], 0)
    assert sole_owner(group, topic).leave() == 0
    assert (group.listed(), group.positions()) == ([("consumer", "consumer", "Empty")], {(topic, 0): 1})
    classic.member = ""
    classic.lead_alone()
    assert (group.listed(), group.positions()) == ([("classic", "consumer", "Stable")], {(topic, 0): 1})


def timing(group):
    rows = group.settings([HEARTBEAT_INTERVAL, SESSION_TIMEOUT, ASSIGNMENT_INTERVAL])
    return {name: (it.Value, it.ConfigSource) for name, it in rows.items()}


def test_settings_are_given_before_a_group_exists_reach_its_members_and_outlast_it(group, topic, new_client, soon):
    def has_settings():
        listed = group.ask("ListConfigResources", 1, ResourceTypes=[GROUP_RESOURCE]).ConfigResources
        return group.name in [it.ResourceName for it in listed]

    quick = {name: (str(value), FROM_GROUP) for name, value in QUICK.items()}
    assert timing(group) == quick | {SESSION_TIMEOUT: ("45000", FROM_DEFAULT)}
    assert (set(timing(group)) < set(group.settings()), group.listed()) == (True, [])
    a = sole_owner(group, topic)
    assert has_settings()

    assert group.alter({HEARTBEAT_INTERVAL: None}) == 0
    soon(lambda: timing(group)[HEARTBEAT_INTERVAL] == ("5000", FROM_DEFAULT))
    until("the member is told the default", lambda: a.heartbeat() == 0 and a.reply.HeartbeatIntervalMs == 5000)
    assert (a.leave(), new_client().delete()) == (0, 0)
    assert timing(group)[ASSIGNMENT_INTERVAL] == quick[ASSIGNMENT_INTERVAL]


def test_a_change_of_settings_that_is_refused_or_only_validated_changes_none(group):
    before = timing(group)
    refused = [
        {"no.such.setting": 1},
        {SESSION_TIMEOUT: "soon"},
        {SESSION_TIMEOUT: -1},
        {HEARTBEAT_INTERVAL: 0},
        {HEARTBEAT_INTERVAL: 6000, SESSION_TIMEOUT: 6000},
    ]
    assert [group.alter({ASSIGNMENT_INTERVAL: 7} | it) for it in refused] == [INVALID_CONFIG] * len(refused)
    assert [group.alter({SESSION_TIMEOUT: it}, ValidateOnly=True) for it in (50_000, -1)] == [0, INVALID_CONFIG]
    unnamed = {"ResourceType": GROUP_RESOURCE, "ResourceName": "", "ConfigurationKeys": None}
    assert group.ask("DescribeConfigs", 4, Resources=[unnamed]).Results[0].ErrorCode == INVALID_REQUEST
    assert timing(group) == before
