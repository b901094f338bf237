"""Every operation of every frontend, tried by nobody, with a wrong password, without each grant, and with just enough.

A row gives what the operation needs and how to try it. An operation that has no row fails the first test.
"""

import os
import re
import uuid
from types import SimpleNamespace

import grpc
import pytest

import acls
import secured
import shares
import transactions
import unsupported
from secured import ADMINISTRATOR, SOURCE, call
from wire import batch

pytestmark = [
    pytest.mark.rangelog_only("its users and grants"),
    pytest.mark.secured,
    pytest.mark.parametrize("size", [1]),
    pytest.mark.usefixtures("cluster"),
]

DONE, REFUSED, NO_LOGIN = "done", "refused", "no login"
ANYONE, USER, ADMINISTRATORS = "anyone", "", "administrator"
PERMISSIONS = ["describe", "read", "write", "admin"]
TOPIC, GROUP = 2, 32


def rpc(fields=lambda _: {}, *, shows=None, fails=None):
    """`shows` is what a list must hold, and `fails` how the call ends once it is let through."""

    def attempt(name, login, it):
        try:
            answer = call(login, name, **fields(it))
        except grpc.RpcError as error:
            outcome = dict(error.trailing_metadata())["rangelog-error-kind"]
        else:
            outcome = getattr(answer, "error", None) and answer.error.kind or None
            if shows and getattr(it, shows) not in str(answer):
                return REFUSED
        return {fails: DONE, "PERMISSION_DENIED": REFUSED, "UNAUTHENTICATED": NO_LOGIN}.get(outcome, outcome)

    return attempt


def request(version, fields=lambda _: {}, *, shows=None, fails=0, first=lambda node, it: None):
    def attempt(name, login, it):
        node = secured.Connection()
        if login and (code := node.log_in(login)):
            assert code == 58
        try:
            first(node, it)
            answer = str(node.ask(name, version, **fields(it)))
        except (AssertionError, OSError) as error:
            assert isinstance(error, OSError) or "closed the connection" in str(error)
            return NO_LOGIN
        codes = {int(code) for code in re.findall(r"ErrorCode=(-?\d+)", answer)} - {0}
        if codes & {29, 30, 31, 53} or (shows and getattr(it, shows) not in answer):
            return REFUSED
        return DONE if codes == {fails} - {0} else codes

    return attempt


def page(query=lambda _: "", *, shows=None, body=lambda _: None, fails=200):
    def attempt(path, login, it):
        status, text = secured.get(login, f"{path.replace('{topic}', it.topic)}?{query(it)}", body(it))
        if status == 200 and shows and getattr(it, shows) not in text:
            return REFUSED
        return {fails: DONE, 401: NO_LOGIN, 403: REFUSED}.get(status, text)

    return attempt


def mirror(it):
    return {"name": it.missing}


def start_mirror(it):
    """Its source is the node itself, which is not spoken to in the clear."""
    return mirror(it) | {"addresses": [os.environ["RANGELOG_KAFKA"]]}


def dead_letter(it):
    origin = {"queue": "q", "topic": it.elastic, "range": 0, "offset": 0, "timestamp": 0, "attempts": 1}
    headers = [{"name": f"rangelog.{name}", "value": str(value).encode()} for name, value in origin.items()]
    call(ADMINISTRATOR, "Produce", topic=it.topic, records=[{"value": b"v", "headers": headers}])
    return f"topic={it.topic}&range=0&offset=2"


def topic(**more):
    return lambda it: {"topic": it.topic} | more


def receipts(it):
    return {"receipts": [it.receipt]}


def grants(it):
    return {"user": it.user, "grants": [secured.grant("read", "topic", it.topic)]}


def quota(it):
    return {"user": it.user, "set": {"producer_byte_rate": 1 << 30}}


def after_quota(fields):
    return lambda it: call(ADMINISTRATOR, "AlterQuota", **quota(it)) and fields


def split(it):
    if not hasattr(it, "split"):
        it.split = call(ADMINISTRATOR, "SplitRange", topic=it.elastic)
    return {"topic": it.elastic, "range": 1}


def stored_run(it):
    call(ADMINISTRATOR, "Produce", topic=it.elastic, records=RECORDS)
    return {"topic": it.elastic}


def restored_run(it):
    return {"topic": it.elastic, "runs": [{"partition": 0, "batch": batch([b"v"])}]}


def partitions(it, rows, name="Name", key="Partitions"):
    return [{name: it.topic, key: rows}]


def resources(it, **more):
    return {"Resources": [{"ResourceType": TOPIC, "ResourceName": it.topic} | more]}


def group_resources(it, **more):
    return {"Resources": [{"ResourceType": GROUP, "ResourceName": it.group} | more]}


def joining(it, group):
    return {"GroupId": group, "MemberId": it.tag, "SubscribedTopicNames": [it.topic]}


def joining_consumers(it, group):
    return joining(it, group) | {"RebalanceTimeoutMs": 60_000, "TopicPartitions": []}


def in_share_session(it, **row):
    return {"GroupId": it.sharers, "MemberId": it.tag, "Topics": [{"TopicId": it.id, "Partitions": [row]}]}


def share_fetch(it):
    return in_share_session(it) | {"MaxWaitMs": 20_000, "MinBytes": 1, "MaxRecords": 2, "BatchSize": 2}


def open_share_session(node, it):
    node.ask("ShareFetch", 2, **share_fetch(it))


def acceptance(it):
    of_offset_0 = {"AcknowledgeTypes": [shares.ACCEPT]}
    return in_share_session(it, AcknowledgementBatches=[of_offset_0]) | {"ShareSessionEpoch": 1}


def share_start(it, group):
    return {"GroupId": group, "Topics": partitions(it, [{"StartOffset": 0}], "TopicName")}


def outsider(it):
    return {"GroupId": it.group, "MemberId": "outsider"}


def stranger(it, prefix=""):
    """Its producer id is not that of the transactional id, so it begins no transaction."""
    fields = {"TransactionalId": it.transactor, "ProducerId": NO_PRODUCER, "ProducerEpoch": 0}
    return {prefix + name: value for name, value in fields.items()}


def native_stranger(it):
    return {"id": it.transactor, "producer_id": NO_PRODUCER}


def native_write(it):
    return {"topic": it.topic, "records": RECORDS, "sequence": {"number": 1}, "transactor": native_stranger(it)}


def native_positions(it):
    return {"transactor": native_stranger(it), "group": it.group, "topic": it.topic, "positions": [{"range": 0}]}


def transactional_id(it):
    return {"id": it.transactor}


def transactional_write(it):
    rows = [{"Records": transactions.batch([b"v"], NO_PRODUCER, 0, 0)}]
    return {"TransactionalId": it.transactor, "Acks": -1, "TopicData": partitions(it, rows, key="PartitionData")}


NO_PRODUCER, WRONG_PRODUCER_ID = 1 << 60, 49
RECORDS, SETTING = [{"value": b"v"}], [{"Name": "retention.ms", "Value": "100000"}]
GROUP_SETTING = [{"Name": shares.START, "Value": "earliest"}]
UNKNOWN_MEMBER, ILLEGAL_SASL_STATE, MEMBER_ID_REQUIRED = 25, 34, 79

GRPC = {
    "Produce": ("write topic", rpc(topic(records=RECORDS))),
    "Produce to a new topic": ("admin missing", rpc(lambda it: {"topic": it.missing, "records": RECORDS})),
    "ProduceStream": ("write topic", rpc(topic(records=RECORDS))),
    "ProduceBatches": ("write topic", rpc(topic())),
    "GetRoutes": ("describe topic", rpc(topic())),
    "GetRoutes of a new topic": ("admin missing", rpc(lambda it: {"topic": it.missing, "create": True})),
    "GetOffsets": ("describe topic", rpc(topic())),
    "Read": ("read topic", rpc(topic())),
    "ReadBatches": ("read topic", rpc(topic())),
    "Subscribe": ("read topic", rpc(lambda it: {"open": {"topic": it.topic}})),
    "Subscribe in a group": (
        "read topic, read group",
        rpc(lambda it: {"open": {"topic": it.topic, "membership": {"group": it.group}}}),
    ),
    "ListGroups": ("describe group", rpc(shows="group")),
    "DescribeGroup": ("describe group, describe topic", rpc(lambda it: {"group": it.group}, shows="topic")),
    "ResetGroup": ("write group, read topic", rpc(lambda it: {"group": it.group, "topic": it.topic, "offset": 0})),
    "GetPositions": ("describe group, describe topic", rpc(lambda it: {"group": it.group, "topic": it.topic})),
    "SetPositions": (
        "write group, read topic",
        rpc(lambda it: {"group": it.group, "topic": it.topic, "positions": [{"range": 0}]}),
    ),
    "AlterGroup": ("admin group", rpc(lambda it: {"group": it.group, "settings": shares.EARLIEST})),
    "DeleteGroup": ("admin group", rpc(lambda it: {"group": it.group})),
    "Take": (
        "read queue, read topic, read elastic",
        rpc(lambda it: {"group": it.queue, "topics": [it.topic, it.elastic]}),
    ),
    "TakeEach": ("read queue, read topic", rpc(lambda it: {"group": it.queue, "topics": [it.topic]})),
    "Ack": ("read queue", rpc(receipts)),
    "Nack": ("read queue", rpc(receipts)),
    "Extend": ("read queue", rpc(receipts)),
    "CancelTake": ("read queue", rpc(lambda it: {"group": it.queue, "take_id": 1}, fails="UNKNOWN_GROUP")),
    "ClaimTransactionalId": ("write transactor", rpc(transactional_id)),
    "BeginTransaction": ("write transactor", rpc(native_stranger, fails="UNKNOWN_TRANSACTION")),
    "Produce with a transactor": ("write transactor, write topic", rpc(native_write, fails="UNKNOWN_TRANSACTION")),
    "SendPositions": ("write transactor, read group, read topic", rpc(native_positions, fails="UNKNOWN_TRANSACTION")),
    "CommitTransaction": ("write transactor", rpc(native_stranger, fails="UNKNOWN_TRANSACTION")),
    "AbortTransaction": ("write transactor", rpc(native_stranger, fails="UNKNOWN_TRANSACTION")),
    "ListTransactions": ("describe transactor", rpc(shows="transactor")),
    "DescribeTransaction": ("describe transactor", rpc(transactional_id)),
    "ForceAbort": ("write transactor", rpc(transactional_id, fails="INVALID_TRANSACTION_STATE")),
    "CreateTopic": ("admin missing", rpc(lambda it: {"topic": it.missing})),
    "ListTopics": ("describe topic", rpc(shows="topic")),
    "DescribeTopic": ("describe topic", rpc(topic())),
    "AlterTopic": ("admin topic", rpc(topic(ranges=2))),
    "SplitRange": ("admin elastic", rpc(lambda it: {"topic": it.elastic})),
    "MergeRange": ("admin elastic", rpc(split)),
    "CompactTopic": ("admin topic", rpc(topic(), fails="CONFLICT")),
    "DeleteTopic": ("admin topic", rpc(topic())),
    "AdvanceStart": ("admin topic", rpc(topic(start=1))),
    "AdvanceEnd": ("admin topic", rpc(topic(end=100))),
    "AdvancePurge": ("admin topic", rpc(topic(purged_to=0))),
    "GetPartitions": ("describe elastic", rpc(lambda it: {"topic": it.elastic})),
    "GetRuns": ("read elastic", rpc(stored_run)),
    "ProduceRuns": ("admin elastic", rpc(restored_run)),
    "RestorePartitions": ("admin elastic", rpc(lambda it: {"topic": it.elastic, "partitions": [{"end": 5}]})),
    "Unassign": (ADMINISTRATORS, rpc(topic())),
    "GetClusterStatus": (USER, rpc()),
    "Decommission": (ADMINISTRATORS, rpc(lambda _: {"node": 1}, fails="CONFLICT")),
    "Recover": (ADMINISTRATORS, rpc(lambda _: {"lost_nodes": [1]}, fails="CONFLICT")),
    "ListRestorable": (ADMINISTRATORS, rpc()),
    "RestoreTopic": (ADMINISTRATORS, rpc(lambda _: {"manifest": "1/manifests/1"}, fails="DAMAGED")),
    "AddUser": (ADMINISTRATORS, rpc(lambda it: {"user": it.missing, "password": "long enough"})),
    "ListUsers": (ADMINISTRATORS, rpc(shows="user")),
    "ChangePassword": (ADMINISTRATORS, rpc(lambda it: {"user": it.user, "password": "long enough"})),
    "ChangePassword of oneself": (USER, rpc(lambda it: {"user": it.caller, "password": "long enough"})),
    "RotatePassword": (ADMINISTRATORS, rpc(lambda it: {"user": it.user, "password": "long enough"})),
    "RotatePassword of oneself": (USER, rpc(lambda it: {"user": it.caller, "password": "long enough"})),
    "RetirePassword": (ADMINISTRATORS, rpc(lambda it: {"user": it.user}, fails="CONFLICT")),
    "RetirePassword of oneself": (USER, rpc(lambda it: {"user": it.caller}, fails="CONFLICT")),
    "DeleteUser": (ADMINISTRATORS, rpc(lambda it: {"user": it.user})),
    "AddGrants": (ADMINISTRATORS, rpc(grants)),
    "RevokeGrants": (ADMINISTRATORS, rpc(grants, fails="CONFLICT")),
    "AlterQuota": (ADMINISTRATORS, rpc(quota)),
    "ListQuotas": (ADMINISTRATORS, rpc(after_quota({}), shows="user")),
    "SaveUsers": (ADMINISTRATORS, rpc()),
    "RestoreUser": (ADMINISTRATORS, rpc(lambda it: {"user": it.missing})),
    "GetSizes": ("describe topic", rpc(topic())),
    "GetSizes of all": ("describe topic", rpc(shows="topic")),
    "StartMirror": (ADMINISTRATORS, rpc(start_mirror, fails="CONFLICT")),
    "ListMirrors": (ADMINISTRATORS, rpc()),
    "DescribeMirror": (ADMINISTRATORS, rpc(mirror, fails="CONFLICT")),
    "PromoteMirror": (ADMINISTRATORS, rpc(mirror, fails="CONFLICT")),
    "StopMirror": (ADMINISTRATORS, rpc(mirror, fails="CONFLICT")),
}

KAFKA = {
    "ApiVersions": (ANYONE, request(3, lambda _: {"ClientSoftwareName": "a", "ClientSoftwareVersion": "1"})),
    "SaslHandshake": (ANYONE, request(1, lambda _: {"Mechanism": "PLAIN"})),
    "SaslAuthenticate": (USER, request(2, fails=ILLEGAL_SASL_STATE)),
    "Produce": (
        "write topic",
        request(
            9, lambda it: {"Acks": -1, "TopicData": partitions(it, [{"Records": batch([b"v"])}], key="PartitionData")}
        ),
    ),
    "Fetch": ("read topic", request(12, lambda it: {"Topics": partitions(it, [{}], "Topic")})),
    "Fetch by id": ("read topic", request(13, lambda it: {"Topics": [{"TopicId": it.id, "Partitions": [{}]}]})),
    "ListOffsets": ("describe topic", request(7, lambda it: {"Topics": partitions(it, [{"Timestamp": -1}])})),
    "OffsetForLeaderEpoch": ("describe topic", request(4, lambda it: {"Topics": partitions(it, [{}], "Topic")})),
    "Metadata": ("describe topic", request(12, lambda it: {"Topics": [{"Name": it.topic}]})),
    "Metadata by id": ("describe topic", request(12, lambda it: {"Topics": [{"TopicId": it.id}]}, shows="topic")),
    "Metadata of all": ("describe topic", request(12, lambda _: {"Topics": None}, shows="topic")),
    "Metadata of a new topic": (
        "admin missing",
        request(12, lambda it: {"Topics": [{"Name": it.missing}]}, shows="leader"),
    ),
    "InitProducerId": (USER, request(4, lambda _: {"TransactionalId": None})),
    "InitProducerId of a transactional id": (
        "write transactor",
        request(4, lambda it: {"TransactionalId": it.transactor, "TransactionTimeoutMs": 60_000}),
    ),
    "AddPartitionsToTxn": (
        "write transactor, write topic",
        request(
            3,
            lambda it: stranger(it, "V3AndBelow") | {"V3AndBelowTopics": partitions(it, [0])},
            fails=WRONG_PRODUCER_ID,
        ),
    ),
    "Produce in a transaction": (
        "write transactor, write topic",
        request(12, transactional_write, fails=WRONG_PRODUCER_ID),
    ),
    "AddOffsetsToTxn": (
        "write transactor, read group",
        request(3, lambda it: stranger(it) | {"GroupId": it.group}, fails=WRONG_PRODUCER_ID),
    ),
    "TxnOffsetCommit": (
        "write transactor, read group, read topic",
        request(
            5, lambda it: stranger(it) | {"GroupId": it.group, "Topics": partitions(it, [{}])}, fails=WRONG_PRODUCER_ID
        ),
    ),
    "EndTxn": ("write transactor", request(5, stranger, fails=WRONG_PRODUCER_ID)),
    "DescribeTransactions": ("describe transactor", request(0, lambda it: {"TransactionalIds": [it.transactor]})),
    "ListTransactions": ("describe transactor", request(1, shows="transactor")),
    "DescribeProducers": ("read topic", request(0, lambda it: {"Topics": partitions(it, [0], key="PartitionIndexes")})),
    "WriteTxnMarkers": (
        ADMINISTRATORS,
        request(1, lambda it: {"Markers": [{"Topics": partitions(it, [0], key="PartitionIndexes")}]}),
    ),
    "FindCoordinator": (USER, request(3, lambda it: {"Key": it.group})),
    "OffsetCommit": (
        "read group, read topic",
        request(8, lambda it: {"GroupId": it.group, "Topics": partitions(it, [{}])}),
    ),
    "OffsetFetch": (
        "describe group, describe topic",
        request(7, lambda it: {"GroupId": it.group, "Topics": partitions(it, [0], key="PartitionIndexes")}),
    ),
    "OffsetFetch of all": (
        "describe group, describe topic",
        request(8, lambda it: {"Groups": [{"GroupId": it.group, "Topics": None}]}, shows="topic"),
    ),
    "OffsetDelete": (
        "write group, read topic",
        request(0, lambda it: {"GroupId": it.group, "Topics": partitions(it, [{}])}),
    ),
    "JoinGroup": (
        "read group",
        request(
            5,
            lambda it: {
                "GroupId": it.group,
                "SessionTimeoutMs": 60_000,
                "ProtocolType": "a",
                "Protocols": [{"Name": "b"}],
            },
            fails=MEMBER_ID_REQUIRED,
        ),
    ),
    "SyncGroup": ("read group", request(3, outsider, fails=UNKNOWN_MEMBER)),
    "Heartbeat": ("read group", request(3, outsider, fails=UNKNOWN_MEMBER)),
    "LeaveGroup": ("read group", request(2, outsider, fails=UNKNOWN_MEMBER)),
    "ListGroups": ("describe group", request(4, shows="group")),
    "DescribeGroups": ("describe group", request(5, lambda it: {"Groups": [it.group]})),
    "DeleteGroups": ("admin group", request(2, lambda it: {"GroupsNames": [it.group]})),
    "ConsumerGroupHeartbeat": ("read group, describe topic", request(1, lambda it: joining_consumers(it, it.group))),
    "ConsumerGroupDescribe": (
        "describe consumers, describe topic",
        request(1, lambda it: {"GroupIds": [it.consumers]}, shows="topic"),
    ),
    "ShareGroupHeartbeat": ("read queue, describe topic", request(1, lambda it: joining(it, it.queue))),
    "ShareGroupDescribe": (
        "describe sharers, describe topic",
        request(1, lambda it: {"GroupIds": [it.sharers]}, shows="topic"),
    ),
    "ShareFetch": ("read sharers, read topic", request(2, share_fetch, shows="first_delivery")),
    "ShareAcknowledge": ("read sharers, read topic", request(2, acceptance, first=open_share_session)),
    "ShareFetch that acknowledges": ("read sharers, read topic", request(2, acceptance, first=open_share_session)),
    "DescribeShareGroupOffsets": (
        "describe idle, describe topic",
        request(1, lambda it: {"Groups": [{"GroupId": it.idle, "Topics": partitions(it, [0], "TopicName")}]}),
    ),
    "DescribeShareGroupOffsets of all": (
        "describe idle, describe topic",
        request(1, lambda it: {"Groups": [{"GroupId": it.idle, "Topics": None}]}, shows="topic"),
    ),
    "AlterShareGroupOffsets": ("write idle, read topic", request(0, lambda it: share_start(it, it.idle))),
    "DeleteShareGroupOffsets": (
        "write idle, read topic",
        request(0, lambda it: {"GroupId": it.idle, "Topics": [{"TopicName": it.topic}]}),
    ),
    "CreateTopics": (
        "admin missing",
        request(7, lambda it: {"Topics": [{"Name": it.missing, "NumPartitions": 1, "ReplicationFactor": 1}]}),
    ),
    "CreateTopics as a dry run": (
        "admin missing",
        request(
            7,
            lambda it: {
                "Topics": [{"Name": it.missing, "NumPartitions": 1, "ReplicationFactor": 1}],
                "validateOnly": True,
            },
        ),
    ),
    "DeleteTopics": ("admin topic", request(5, lambda it: {"TopicNames": [it.topic]})),
    "DeleteTopics by id": ("admin topic", request(6, lambda it: {"Topics": [{"TopicId": it.id}]})),
    "CreatePartitions": ("admin topic", request(3, lambda it: {"Topics": [{"Name": it.topic, "Count": 2}]})),
    "DeleteRecords": ("admin topic", request(2, lambda it: {"Topics": partitions(it, [{"Offset": 1}])})),
    "DescribeConfigs": ("describe topic", request(4, resources)),
    "AlterConfigs": ("admin topic", request(2, lambda it: resources(it, Configs=SETTING))),
    "IncrementalAlterConfigs": ("admin topic", request(1, lambda it: resources(it, Configs=SETTING))),
    "DescribeConfigs of a group": ("describe group", request(4, group_resources)),
    "AlterConfigs of a group": ("admin group", request(2, lambda it: group_resources(it, Configs=GROUP_SETTING))),
    "IncrementalAlterConfigs of a group": (
        "admin group",
        request(1, lambda it: group_resources(it, Configs=GROUP_SETTING)),
    ),
    "DescribeLogDirs": ("describe topic", request(4, lambda _: {"Topics": None}, shows="topic")),
    "DescribeAcls": (ADMINISTRATORS, request(3, lambda it: acls.of_user(it.user).filter())),
    "CreateAcls": (
        ADMINISTRATORS,
        request(3, lambda it: {"Creations": [acls.on_cluster(it.user, acls.READ).creation()]}),
    ),
    "DeleteAcls": (ADMINISTRATORS, request(3, lambda it: {"Filters": [acls.of_user(it.user).filter()]})),
    "DescribeUserScramCredentials": (ADMINISTRATORS, request(0, lambda it: {"Users": [{"Name": it.user}]})),
    "AlterUserScramCredentials": (
        ADMINISTRATORS,
        request(0, lambda it: {"Deletions": [{"Name": it.user, "Mechanism": 1}]}),
    ),
    "DescribeTopicPartitions": ("describe topic", request(0, lambda it: {"Topics": [{"Name": it.topic}]})),
    "DescribeTopicPartitions of all": ("describe topic", request(0, shows="topic")),
    "AlterReplicaLogDirs": (
        ADMINISTRATORS,
        request(2, lambda it: {"Dirs": [{"Path": "/none", "Topics": partitions(it, [0])}]}, fails=57),
    ),
    "ElectLeaders": (ADMINISTRATORS, request(2, lambda _: {"TopicPartitions": None})),
    "AlterPartitionReassignments": (
        ADMINISTRATORS,
        request(1, lambda it: {"Topics": partitions(it, [{"Replicas": [1]}])}),
    ),
    "ListPartitionReassignments": (ADMINISTRATORS, request(0)),
    "IncrementalAlterConfigs of a node": (ADMINISTRATORS, request(1, lambda _: {"Resources": [{"ResourceType": 4}]})),
    "ListConfigResources": (ADMINISTRATORS, request(1, shows="topic")),
    "DescribeQuorum": (ADMINISTRATORS, request(2)),
    "UpdateFeatures": (ADMINISTRATORS, request(2)),
    "UnregisterBroker": (ADMINISTRATORS, request(0, lambda _: {"BrokerId": 9}, fails=102)),
    "DescribeClientQuotas": (ADMINISTRATORS, request(1, after_quota({}), shows="user")),
    "AlterClientQuotas": (
        ADMINISTRATORS,
        request(1, lambda it: {"Entries": [{"Entity": [{"EntityType": "user", "EntityName": it.user}]}]}),
    ),
    "DescribeCluster": (USER, request(1)),
}
KAFKA |= {
    name: (USER, request(unsupported.versions(name)[-1], lambda _, it=it: it.fields, fails=it.code))
    for name, it in unsupported.REQUESTS.items()
}

ASSETS = [path.name for path in (SOURCE / "frontends/src/http/console").iterdir() if path.stem not in ("mod", "index")]
HTTP = {f"/assets/{file}": (USER, page()) for file in ASSETS} | {
    "/healthz": (ANYONE, page()),
    "/readyz": (ANYONE, page()),
    "/": (USER, page()),
    "/metrics": (USER, page()),
    "/metrics of lag": ("describe group, describe topic", page(shows="group")),
    "/api/cluster": (USER, page()),
    "/api/history": (USER, page()),
    "/api/topics": ("describe topic", page(lambda it: f"filter={it.topic}", shows="topic")),
    "/api/topic": ("describe topic", page(lambda it: f"topic={it.topic}")),
    "/api/records": ("read topic", page(lambda it: f"topic={it.topic}")),
    "/api/groups": ("describe group, describe topic", page(lambda it: f"filter={it.group}", shows="topic")),
    "/api/group": ("describe group, describe topic", page(lambda it: f"group={it.group}", shows="topic")),
    "/api/record": ("read topic", page(lambda it: f"topic={it.topic}&range=0&offset=0")),
    "/api/search": ("read topic", page(lambda it: f"topic={it.topic}&text=v")),
    "/api/transactions": ("describe transactor", page(lambda it: f"filter={it.transactor}", shows="transactor")),
    "/api/mirrors": (ADMINISTRATORS, page()),
    "/api/topics/{topic}/records": ("read topic", page()),
    "/api/topics/{topic}/records by POST": ("write topic", page(body=lambda _: '{"value":"v"}')),
    "/api/topic/create": ("admin missing", page(body=lambda it: f"topic={it.missing}")),
    "/api/topic/alter": ("admin topic", page(body=lambda it: f"topic={it.topic}&ranges=2")),
    "/api/topic/delete": ("admin topic", page(body=lambda it: f"topic={it.topic}")),
    "/api/group/reset": ("write group, read topic", page(body=lambda it: f"group={it.group}&topic={it.topic}&to=0")),
    "/api/group/delete": ("admin group", page(body=lambda it: f"group={it.group}")),
    "/api/letter/resend": ("read topic, write elastic", page(body=dead_letter)),
    "/api/transaction/abort": ("write transactor", page(body=lambda it: f"id={it.transactor}", fails=409)),
}


def test_every_operation_has_a_row():
    def operations(table):
        return {row.split()[0] for row in table}

    sources = "".join(
        path.read_text() for path in (SOURCE / "frontends/src/http").rglob("*.rs") if path.stem != "tests"
    )
    assert operations(GRPC) == set(secured.METHODS)
    assert operations(KAFKA) == set(secured.Connection().advertised())
    assert operations(HTTP) == set(re.findall(r'\(\s*"(/[^"]*)",', sources))


def administrator():
    node = secured.Connection()
    node.log_in(ADMINISTRATOR)
    return node


class Scene(SimpleNamespace):
    """What one row works on: a topic with two records, a group that has a position in it, and the rest on demand."""

    def __init__(self):
        super().__init__(tag=uuid.uuid4().hex[:12], leader="LeaderId", first_delivery="DeliveryCount=1")
        self.topic, self.group, self.queue, self.missing = (f"{it}-{self.tag}" for it in "tgqm")
        call(ADMINISTRATOR, "Produce", topic=self.topic, records=RECORDS * 2)
        call(ADMINISTRATOR, "ResetGroup", group=self.group, topic=self.topic, offset=1, create="GROUP_KIND_KAFKA")

    def __getattr__(self, name):
        if name == "elastic":
            value = call(ADMINISTRATOR, "CreateTopic", topic=f"e-{self.tag}", elastic=True).name
        elif name == "receipt":
            value = (
                call(ADMINISTRATOR, "Take", group=self.queue, topics=[self.topic], wait_ms=20_000).records[0].receipt
            )
        elif name == "user":
            value = secured.new_user()[0]
        elif name == "id":
            value = administrator().topic_id(self.topic)
        elif name == "consumers":
            value = f"c-{self.tag}"
            assert administrator().ask("ConsumerGroupHeartbeat", 1, **joining_consumers(self, value)).ErrorCode == 0
        elif name == "sharers":
            value = f"s-{self.tag}"
            call(ADMINISTRATOR, "AlterGroup", group=value, settings=shares.EARLIEST)
            assert administrator().ask("ShareGroupHeartbeat", 1, **joining(self, value)).ErrorCode == 0
        elif name == "idle":
            # A share group with a start and no members.
            value = f"i-{self.tag}"
            assert administrator().ask("AlterShareGroupOffsets", 0, **share_start(self, value)).ErrorCode == 0
        elif name == "transactor":
            started = transactions.Transactor([administrator()])
            assert started.init() == 0
            value = started.name
        else:
            raise AttributeError(name)
        setattr(self, name, value)
        return value

    def grant(self, permission, what, suffix=""):
        groups = dict.fromkeys(["group", "queue", "consumers", "sharers", "idle"], "group")
        scope = (groups | {"transactor": "transactional_id"}).get(what, "topic")
        return secured.grant(permission, scope, getattr(self, what) + suffix)

    def near_misses(self, permission, what):
        """All that comes close to a grant, and must not count for it."""
        others = [it for it in PERMISSIONS[:-1] if it != permission and permission != "describe"]
        wrong_scope = self.grant("admin", what)
        wrong_scope["scope"] = "SCOPE_GROUP" if wrong_scope["scope"] == "SCOPE_TOPIC" else "SCOPE_TOPIC"
        return [self.grant(it, what) for it in others] + [self.grant("admin", what, "-other"), wrong_scope]


@pytest.mark.parametrize("row", [*GRPC.items(), *KAFKA.items(), *HTTP.items()], ids=lambda row: row[0])
def test_an_operation_is_for_those_who_may(row, eventually):
    (title, (needs, operation)), scene = row, Scene()

    def attempt(login):
        scene.caller = login[0] if login else "nobody"
        return operation(title.split()[0], login, scene)

    if needs == ANYONE:
        assert attempt(None) == DONE
        return
    assert attempt(None) == NO_LOGIN
    needed = [need.split() for need in needs.split(", ") if " " in need]
    enough = secured.new_user(*(scene.grant(*need) for need in needed))
    assert attempt((enough[0], "not the password")) == NO_LOGIN

    if title == "/metrics of lag":
        # It appears a moment after the commit, and until then would seem to be hidden.
        eventually(lambda: attempt(ADMINISTRATOR) == DONE)
    for lacking in needed:
        others = [scene.grant(*need) for need in needed if need != lacking]
        assert attempt(secured.new_user(*others, *scene.near_misses(*lacking))) == REFUSED, lacking
    if needs == ADMINISTRATORS:
        everything = [secured.grant("admin", scope, "") | {"prefix": True} for scope in ("topic", "group")]
        assert attempt(secured.new_user(*everything)) == REFUSED
    assert attempt(ADMINISTRATOR if needs == ADMINISTRATORS else enough) == DONE
