"""Steps on groups and their positions.

A join waits for every other member, so between steps a group has at most one. Only `rebalance` brings in a second.
"""

from harness.waiting import until
from wire import array, pack, string

from .sequence import step

MEMBER_ID_REQUIRED = 79
FIRST_WITH_INSTANCES = 5
STRANGER = {"MemberId": "stranger", "GroupInstanceId": None}
OUTSIDER = {"MemberId": "", "GroupInstanceId": None}


def group(it):
    return it.choices([*it.groups, it.prefix + "never", ""], [10, 4, 1, 1])[0]


def described(node, name):
    return node.ask("DescribeGroups", 5, Groups=[name]).Groups[0]


def exists(it, name):
    return described(it.pair.kafka, name).GroupState != "Dead"


def members(it, name):
    found = described(it.pair.kafka, name).Members
    return [{"MemberId": member.MemberId, "GroupInstanceId": member.GroupInstanceId} for member in found]


def someone(it, name):
    """Mostly the group's member, and otherwise one who is not, or who has only one of its ids right."""
    member = (members(it, name) or [OUTSIDER])[0]
    return it.mostly(
        member, STRANGER, OUTSIDER, member | {"MemberId": "stranger"}, member | {"GroupInstanceId": "other"}
    )


def generation(it, name):
    current = it.memory["generations"].get(name, -1)
    return it.mostly(current, current + 1, current - 1, -1)


def offer(it):
    subscription = pack("h", 0) + array([string(it.choice(it.topics[:2]))]) + pack("i", -1)
    protocols = [{"Name": name, "Metadata": subscription} for name in it.choice([["range"], ["range", "sticky"]])]
    timeouts = {"SessionTimeoutMs": 600_000, "RebalanceTimeoutMs": 600_000}
    return timeouts | {"ProtocolType": "consumer", "Protocols": protocols}


def start_joining(it, name, who, connection="main", **changes):
    """Comes back at once with an id that it is given. Returns a function that waits for the reply to that."""
    version = it.version("JoinGroup")
    if who["GroupInstanceId"] is not None:
        version = max(version, FIRST_WITH_INSTANCES)
    request = {"GroupId": name} | who | offer(it) | changes
    reply = it.send("JoinGroup", version, connection=connection, **request)
    if version >= 4 and who == OUTSIDER:
        first = reply()
        if first.ErrorCode != MEMBER_ID_REQUIRED:
            return lambda: first
        reply = it.send("JoinGroup", version, connection=connection, **request | {"MemberId": first.MemberId})

    def finish():
        joined = reply()
        if joined.ErrorCode == 0:
            it.memory["generations"][name] = joined.GenerationId
        return joined

    return finish


def start_syncing(it, name, who, connection="main", **changes):
    shares = [{"MemberId": member["MemberId"], "Assignment": it.randbytes(3)} for member in members(it, name)]
    agreed = {
        "GenerationId": it.memory["generations"].get(name, -1),
        "ProtocolType": "consumer",
        "ProtocolName": "range",
    }
    return it.send("SyncGroup", connection=connection, GroupId=name, Assignments=shares, **who | agreed | changes)


@step("JoinGroup", times=6)
def join(it):
    name = group(it)
    if present := members(it, name):
        [member] = present
        restarted = member | {"MemberId": ""} if member["GroupInstanceId"] else member
        who = it.mostly(it.choice([member, restarted]), STRANGER, member | {"MemberId": "stranger"})
    else:
        who = it.mostly(it.choice([OUTSIDER, OUTSIDER | {"GroupInstanceId": "pod"}]), STRANGER)
    faults = [{"SessionTimeoutMs": 5999}, {"SessionTimeoutMs": 1_800_001}]
    if exists(it, name):
        # Kafka would keep an empty group, though it refuses these.
        faults += [{"Protocols": []}, {"ProtocolType": ""}]
    joined = start_joining(it, name, who, **it.mostly({}, *faults))()
    if joined.ErrorCode == 0 and it.chance(0.6):
        start_syncing(it, name, who | {"MemberId": joined.MemberId})()


@step("SyncGroup", times=3)
def sync(it):
    name = group(it)
    fault = it.mostly({}, {"ProtocolType": "other"}, {"ProtocolName": "other"}, {"ProtocolName": None})
    start_syncing(it, name, someone(it, name), GenerationId=generation(it, name), **fault)()


@step("Heartbeat", times=4)
def heartbeat(it, name=None):
    name = name or group(it)
    it.ask("Heartbeat", GroupId=name, GenerationId=generation(it, name), **someone(it, name))


@step("LeaveGroup", times=2)
def leave(it):
    name = group(it)
    leavers = [someone(it, name) for _ in range(it.mostly(1, 0, 2))]
    it.ask("LeaveGroup", GroupId=name, MemberId=someone(it, name)["MemberId"], Members=leavers)


@step("JoinGroup", "SyncGroup")
def rebalance(it):
    """A second member joins. While it waits, the first makes other requests, and then joins again or leaves."""
    name = it.scratch()
    first = OUTSIDER | {"GroupInstanceId": it.choice([None, "first"])}
    first["MemberId"] = start_joining(it, name, first)().MemberId
    if it.chance(0.7):
        start_syncing(it, name, first)()
    start_joining(it, name, OUTSIDER, **it.choice([{"ProtocolType": "other"}, {"Protocols": [{"Name": "other"}]}]))()
    second = OUTSIDER | {"GroupInstanceId": it.choice([None, "second"])}
    waiting = start_joining(it, name, second, connection="second")
    until("both have the second member", lambda: all(len(described(node, name).Members) == 2 for node in it.pair.nodes))

    current = {"GroupId": name} | first
    position = [it.named(it.topics[0]) | {"Partitions": [{"CommittedOffset": 1}]}]
    it.ask("Heartbeat", GenerationId=1, **current)
    it.ask("OffsetCommit", GenerationIdOrMemberEpoch=1, Topics=position, **current)
    it.ask("DeleteGroups", GroupsNames=[name])
    start_syncing(it, name, first)()
    if it.chance(0.3):
        it.ask("LeaveGroup", GroupId=name, MemberId=first["MemberId"], Members=[first])
        second["MemberId"] = waiting().MemberId
        start_syncing(it, name, second)()
    else:
        # The leader's reply names the second member, whose ids are paired only by its own.
        leading = start_joining(it, name, first)
        second["MemberId"] = waiting().MemberId
        leading()
        following = start_syncing(it, name, second, connection="second")
        start_syncing(it, name, first)()
        following()
        it.ask("Heartbeat", GenerationId=1, **current)
    it.ask("DescribeGroups", Groups=[name])
    it.ask("LeaveGroup", GroupId=name, MemberId=second["MemberId"], Members=[second])
    it.ask("Heartbeat", GenerationId=2, **current)
    it.ask("DescribeGroups", Groups=[name])


@step("OffsetCommit", times=8)
def commit(it):
    def row(_, index):
        position = {
            "CommittedOffset": it.mostly(it.randrange(9), 2**63 - 1, -2),
            "CommittedLeaderEpoch": it.choice([-1, 3]),
        }
        return {"PartitionIndex": index, "CommittedMetadata": it.mostly("", *notes)} | position

    name = it.choice(it.groups)
    # Kafka would keep an empty group, though it refuses a note that is too long.
    notes = ["note", None] + ["x" * 4097] * exists(it, name)
    who = someone(it, name)
    epoch = -1 if who == OUTSIDER and it.chance(0.8) else generation(it, name)
    it.ask("OffsetCommit", GroupId=name, GenerationIdOrMemberEpoch=epoch, Topics=it.by_topic(row, with_ids=True), **who)


@step("OffsetFetch", times=6)
def fetch_positions(it):
    def wanted(with_ids):
        everything = None if version >= 2 else []
        return it.mostly(it.by_topic(lambda _, index: index, rows="PartitionIndexes", with_ids=with_ids), everything)

    version = it.version("OffsetFetch")
    groups = [{"GroupId": name, "Topics": wanted(True)} for name in it.some(lambda: group(it))]
    it.ask("OffsetFetch", version, GroupId=group(it), Topics=wanted(False), Groups=groups, RequireStable=it.chance(0.5))


@step("OffsetDelete", times=2)
def delete_positions(it):
    name = group(it)
    about = "static member" if any(member["GroupInstanceId"] for member in members(it, name)) else ""
    it.ask("OffsetDelete", about=about, GroupId=name, Topics=it.by_topic(lambda _, index: {"PartitionIndex": index}))


@step("FindCoordinator", times=2)
def find_coordinators(it):
    it.ask("FindCoordinator", Key=group(it), CoordinatorKeys=it.some(lambda: group(it)))


@step("DescribeGroups", times=4)
def describe_groups(it):
    it.ask("DescribeGroups", Groups=it.some(lambda: group(it)), IncludeAuthorizedOperations=it.chance(0.5))


@step("ListGroups", times=2)
def list_groups(it):
    states = it.mostly([], ["Stable"], ["empty", "CompletingRebalance"], ["unheard of"])
    it.ask("ListGroups", StatesFilter=states, TypesFilter=it.mostly([], ["classic"], ["Consumer"], ["unheard of"]))


@step("DeleteGroups")
def delete_groups(it):
    names = it.some(lambda: group(it))
    it.ask("DeleteGroups", GroupsNames=it.mostly(names, names * 2))
