"""Every operation, tried under each of many sets of ACLs. The expectations are Kafka's, and hold on both brokers."""

import re

import pytest

import acls
import shares
import transactions
from acls import CLUSTER, DENY, GROUP, PREFIXED, TOPIC, TRANSACTIONAL_ID, Acl, fresh, of_user, session, upsertion
from consumer_groups import new_member_id
from harness.cluster import Login
from harness.waiting import until
from wire import batch

pytestmark = [pytest.mark.secured, pytest.mark.parametrize("size", [1])]

REFUSALS = {29, 30, 31, 53}
# A request that would be allowed asks for nothing or for the impossible, so that one topic and one group serve all.
NO_QUOTA = {
    "Entity": [{"EntityType": "user", "EntityName": "nobody"}],
    "Ops": [{"Key": "producer_byte_rate", "Remove": True}],
}
NO_PRODUCER = 1 << 60
SETTING = [{"Name": "retention.ms", "Value": "100000000"}]
GROUP_SETTING = [{"Name": shares.START, "Value": "earliest"}]


def partitions(it, rows, name="Name", key="Partitions"):
    return [{name: it["topic"], key: rows}]


def settings(it, **more):
    return {"Resources": [{"ResourceType": 2, "ResourceName": it["topic"]} | more]}


def nobodys():
    return Acl("User:nobody", acls.READ, CLUSTER, "kafka-cluster")


def stranger(it, prefix=""):
    """Its producer id is not that of the transactional id, so it begins no transaction."""
    fields = {"TransactionalId": it["id"], "ProducerId": NO_PRODUCER, "ProducerEpoch": 0}
    return {prefix + name: value for name, value in fields.items()}


def transactional_write(it):
    rows = [{"Records": transactions.batch([b"v"], NO_PRODUCER, 0, 0)}]
    return {"TransactionalId": it["id"], "Acks": -1, "TopicData": partitions(it, rows, key="PartitionData")}


# By name: the request, its version, its fields, and what its answer must name if it is a list.
OPERATIONS = {
    "produce": (
        "Produce",
        9,
        lambda it: {"Acks": -1, "TopicData": partitions(it, [{"Records": batch([b"v"])}], key="PartitionData")},
    ),
    "fetch": ("Fetch", 12, lambda it: {"Topics": partitions(it, [{}], "Topic")}),
    "offsets": ("ListOffsets", 7, lambda it: {"ReplicaId": -1, "Topics": partitions(it, [{"Timestamp": -1}])}),
    "metadata": ("Metadata", 12, lambda it: {"Topics": [{"Name": it["topic"]}], "AllowAutoTopicCreation": False}),
    "list-topics": ("Metadata", 12, lambda _: {"Topics": None}, "topic"),
    "create": (
        "CreateTopics",
        7,
        lambda it: {"Topics": [{"Name": it["topic"], "NumPartitions": 1, "ReplicationFactor": 1}], "timeoutMs": 30_000},
    ),
    "grow": (
        "CreatePartitions",
        3,
        lambda it: {"Topics": [{"Name": it["topic"], "Count": 1, "Assignments": None}], "TimeoutMs": 30_000},
    ),
    "trim": ("DeleteRecords", 2, lambda it: {"Topics": partitions(it, [{"Offset": 0}]), "TimeoutMs": 30_000}),
    "settings": ("DescribeConfigs", 4, lambda it: settings(it, ConfigurationKeys=["retention.ms"])),
    "set": ("IncrementalAlterConfigs", 1, lambda it: settings(it, Configs=SETTING)),
    "replace": ("AlterConfigs", 2, lambda it: settings(it, Configs=SETTING)),
    "heartbeat": ("Heartbeat", 3, lambda it: {"GroupId": it["group"], "MemberId": "outsider"}),
    "commit": ("OffsetCommit", 8, lambda it: {"GroupId": it["group"], "Topics": partitions(it, [{}])}),
    "positions": (
        "OffsetFetch",
        7,
        lambda it: {"GroupId": it["group"], "Topics": partitions(it, [0], key="PartitionIndexes")},
    ),
    "describe-group": ("DescribeGroups", 5, lambda it: {"Groups": [it["group"]]}),
    "list-groups": ("ListGroups", 4, lambda _: {}, "group"),
    "forget": ("OffsetDelete", 0, lambda it: {"GroupId": it["group"], "Topics": partitions(it, [{}])}),
    "delete-group": ("DeleteGroups", 2, lambda it: {"GroupsNames": [it["group"]]}),
    "acls": ("DescribeAcls", 3, lambda _: nobodys().filter()),
    "create-acls": ("CreateAcls", 3, lambda _: {"Creations": [nobodys()._replace(name="wrong").creation()]}),
    "delete-acls": ("DeleteAcls", 3, lambda _: {"Filters": [nobodys().filter()]}),
    "users": ("DescribeUserScramCredentials", 0, lambda _: {"Users": [{"Name": "admin"}]}),
    "alter-users": ("AlterUserScramCredentials", 0, lambda _: {"Upsertions": [upsertion(Login("nobody", "a"), 1)]}),
    "quorum": (
        "DescribeQuorum",
        1,
        lambda _: {"Topics": [{"TopicName": "__cluster_metadata", "Partitions": [{}]}]},
    ),
    "reassignments": ("ListPartitionReassignments", 0, lambda _: {"Topics": None}),
    "reassign": ("AlterPartitionReassignments", 0, lambda it: {"Topics": partitions(it, [{"Replicas": [1]}])}),
    "elect": ("ElectLeaders", 2, lambda it: {"TopicPartitions": partitions(it, [0], "Topic")}),
    "quotas": ("DescribeClientQuotas", 1, lambda _: {}),
    "set-quota": ("AlterClientQuotas", 1, lambda _: {"Entries": [NO_QUOTA], "ValidateOnly": True}),
    "producers": ("DescribeProducers", 0, lambda it: {"Topics": partitions(it, [0], key="PartitionIndexes")}),
    "start": ("InitProducerId", 4, lambda it: {"TransactionalId": it["id"], "TransactionTimeoutMs": 60_000}),
    "add-partitions": (
        "AddPartitionsToTxn",
        3,
        lambda it: stranger(it, "V3AndBelow") | {"V3AndBelowTopics": partitions(it, [0])},
    ),
    "transact": ("Produce", 12, transactional_write),
    "add-group": ("AddOffsetsToTxn", 3, lambda it: stranger(it) | {"GroupId": it["group"]}),
    "send-position": (
        "TxnOffsetCommit",
        5,
        lambda it: stranger(it) | {"GroupId": it["group"], "Topics": partitions(it, [{}])},
    ),
    "end": ("EndTxn", 5, stranger),
    "describe-transaction": ("DescribeTransactions", 0, lambda it: {"TransactionalIds": [it["id"]]}),
    "list-transactions": ("ListTransactions", 1, lambda _: {}, "id"),
    "delete": ("DeleteTopics", 5, lambda it: {"TopicNames": [it["topic"]], "TimeoutMs": 30_000}),
}

SEE = "offsets metadata list-topics"
SEE_GROUP = "describe-group list-groups"
SEE_ID = "describe-transaction list-transactions"
USE_ID = f"{SEE_ID} start end"
ALL_ON_TOPIC = f"{SEE} produce fetch create grow trim settings set replace delete"
SEE_CLUSTER = "acls users list-groups quorum reassignments"
ALTER_CLUSTER = f"{SEE_CLUSTER} create-acls delete-acls alter-users reassign elect"


def but(everything, *missing):
    return " ".join(set(everything.split()) - set(" ".join(missing).split()))


# Each ACL is `[deny] OPERATION RESOURCE [VARIANT]`.
MATRIX = {
    "": "",
    "read topic": f"{SEE} fetch",
    "write topic": f"{SEE} produce",
    "create topic": "create",
    "delete topic": f"{SEE} trim delete",
    "alter topic": f"{SEE} grow",
    "describe topic": SEE,
    "describe_configs topic": "settings",
    "alter_configs topic": "settings set replace",
    "cluster_action topic, idempotent_write topic": "",
    "all topic": ALL_ON_TOPIC,
    "read group": f"{SEE_GROUP} heartbeat",
    "describe group, describe topic": f"{SEE} {SEE_GROUP} positions",
    "read group, describe topic": f"{SEE} {SEE_GROUP} heartbeat positions",
    "read group, read topic": f"{SEE} {SEE_GROUP} fetch heartbeat positions commit",
    "write group, read topic": f"{SEE} {SEE_GROUP} fetch positions",
    "delete group, read topic": f"{SEE} {SEE_GROUP} fetch positions forget delete-group",
    "create group, alter_configs group": "",
    "all group": f"{SEE_GROUP} heartbeat delete-group",
    "describe cluster": SEE_CLUSTER,
    "alter cluster": ALTER_CLUSTER,
    "create cluster": "create",
    "delete cluster": f"{SEE_CLUSTER} delete",
    "describe_configs cluster": "quotas",
    "alter_configs cluster": "quotas set-quota",
    "cluster_action cluster, idempotent_write cluster": "",
    "all cluster": f"{ALTER_CLUSTER} create delete quotas set-quota",
    "all topic, deny read topic": but(ALL_ON_TOPIC, "fetch"),
    "all topic, deny describe topic": but(ALL_ON_TOPIC, SEE, "delete"),
    "all topic, deny alter_configs topic": but(ALL_ON_TOPIC, "set replace"),
    "all topic, deny delete topic, deny create topic": but(ALL_ON_TOPIC, "trim delete create"),
    "read topic, deny all topic": "",
    "create cluster, deny all topic": "create",
    "all cluster, deny alter cluster": f"{SEE_CLUSTER} create delete quotas set-quota",
    "all group, read topic, deny read group": f"{SEE} {SEE_GROUP} fetch positions forget delete-group",
    "read topic star, read group star": f"{SEE} {SEE_GROUP} fetch heartbeat positions commit",
    "read topic prefix, write topic longer": f"{SEE} fetch",
    "read topic everyone": f"{SEE} fetch",
    "read topic here, write topic elsewhere": f"{SEE} fetch",
    "read topic block, write topic other_block": f"{SEE} fetch",
    "all topic, deny read topic everyone, deny write topic prefix": but(ALL_ON_TOPIC, "fetch produce"),
    "all topic, deny read topic here, deny write topic elsewhere": but(ALL_ON_TOPIC, "fetch"),
    "describe id": SEE_ID,
    "read id": SEE_ID,
    "write id": USE_ID,
    "write id prefix, write topic": f"{USE_ID} {SEE} produce add-partitions transact",
    "write id longer, write topic": f"{SEE} produce",
    "write id, read group": f"{USE_ID} {SEE_GROUP} heartbeat add-group",
    "write id, describe group, read topic": f"{USE_ID} {SEE} {SEE_GROUP} fetch positions",
    "all id, read group, read topic": (
        f"{USE_ID} {SEE} {SEE_GROUP} fetch heartbeat positions commit add-group send-position"
    ),
    "all id, deny write id, write topic, read group": f"{SEE_ID} {SEE} {SEE_GROUP} produce heartbeat positions",
    "all topic prefix, deny write topic star, deny read topic block": but(ALL_ON_TOPIC, "fetch produce"),
}


def heartbeat(it):
    return {"GroupId": it["group"], "MemberId": it["member"], "MemberEpoch": 1, "SubscribedTopicNames": [it["topic"]]}


def in_share_session(it, epoch, **row):
    topics = [{"TopicId": it["topic id"], "Partitions": [row]}]
    return {"GroupId": it["group"], "MemberId": it["member"], "ShareSessionEpoch": epoch, "Topics": topics}


def group_settings(it, **more):
    return {"Resources": [{"ResourceType": shares.GROUP_RESOURCE, "ResourceName": it["group"]} | more]}


# Those of KIP-848 and KIP-932 have a matrix of their own, in which the group is a share group with no members.
NEWER_OPERATIONS = {
    "consumer-heartbeat": ("ConsumerGroupHeartbeat", 1, heartbeat),
    "share-heartbeat": ("ShareGroupHeartbeat", 1, heartbeat),
    "describe-consumers": ("ConsumerGroupDescribe", 1, lambda it: {"GroupIds": [it["group"]]}),
    "describe-sharers": ("ShareGroupDescribe", 1, lambda it: {"GroupIds": [it["group"]]}),
    "share-fetch": ("ShareFetch", 2, lambda it: in_share_session(it, shares.FIRST_EPOCH) | {"MaxRecords": 1}),
    "acknowledge": (
        "ShareAcknowledge",
        2,
        lambda it: in_share_session(it, 1, AcknowledgementBatches=[{"AcknowledgeTypes": [shares.ACCEPT]}]),
    ),
    "starts": (
        "DescribeShareGroupOffsets",
        1,
        lambda it: {"Groups": [{"GroupId": it["group"], "Topics": partitions(it, [0], "TopicName")}]},
    ),
    "move-start": (
        "AlterShareGroupOffsets",
        0,
        lambda it: {"GroupId": it["group"], "Topics": partitions(it, [{}], "TopicName")},
    ),
    "forget-start": (
        "DeleteShareGroupOffsets",
        0,
        lambda it: {"GroupId": it["group"], "Topics": [{"TopicName": it["topic"]}]},
    ),
    "settings": ("DescribeConfigs", 4, lambda it: group_settings(it, ConfigurationKeys=[shares.START])),
    "set": ("IncrementalAlterConfigs", 1, lambda it: group_settings(it, Configs=GROUP_SETTING)),
}

SEE_MEMBERS = "describe-consumers describe-sharers"
BE_MEMBER = f"{SEE_MEMBERS} starts consumer-heartbeat share-heartbeat"
NEWER_MATRIX = {
    "all topic": "",
    "read group": SEE_MEMBERS,
    "describe group, read topic": f"{SEE_MEMBERS} starts",
    "write group, read topic": f"{SEE_MEMBERS} starts",
    "read group, describe topic": BE_MEMBER,
    "read group, read topic": f"{BE_MEMBER} share-fetch acknowledge move-start",
    "delete group, read topic": f"{SEE_MEMBERS} starts forget-start",
    "describe_configs group": "settings",
    "alter_configs group": "settings set",
    "all group, all topic, deny read topic": f"{BE_MEMBER} settings set",
    "all group, all topic, deny read group": f"{SEE_MEMBERS} starts forget-start settings set",
}


def parsed(text, user, names):
    words = text.split()
    is_denial = words[0] == "deny"
    operation, resource, *variant = words[is_denial:]
    name = names[resource]
    kind = {"topic": TOPIC, "group": GROUP, "cluster": CLUSTER, "id": TRANSACTIONAL_ID}[resource]
    acl = Acl(f"User:{user}", getattr(acls, operation.upper()), kind, name)
    variants = {
        "": {},
        "star": {"name": "*"},
        "prefix": {"name": name[:-1], "pattern": PREFIXED},
        "longer": {"name": name + "x", "pattern": PREFIXED},
        "everyone": {"principal": "User:*"},
        "here": {"host": "127.0.0.1"},
        "elsewhere": {"host": "127.0.0.2"},
        "block": {"host": "127.0.0.0/8"},
        "other_block": {"host": "127.1.0.0/16"},
    }
    return acl._replace(**variants["".join(variant)], **({"effect": DENY} if is_denial else {}))


def codes(answer):
    return {int(code) for code in re.findall(r"ErrorCode=(-?\d+)", str(answer))}


def is_allowed(client, names, api, version, fields, listed=None):
    answer = client.ask(api, version, **fields(names))
    return names[listed] in str(answer) if listed else not codes(answer) & REFUSALS


def carry_out(root, names, api, version, fields):
    until(f"{api} is done", lambda: codes(root.ask(api, version, **fields(names))) == {0})


def allowed_by(row, operations, root, names):
    """Those of the operations that a new user may do, who has the ACLs of this row."""
    login = root.new_user()
    held = [parsed(text, login.user, names) for text in row.split(", ") if text]
    root.create(*held or [nobodys()._replace(principal=f"User:{login.user}-other")])
    client = session(root.cluster, login)
    allowed = {name for name, operation in operations.items() if is_allowed(client, names, *operation)}
    root.delete(of_user(f"{login.user}-other"), *held)
    return allowed


@pytest.mark.parametrize("row", MATRIX)
def test_acls_allow_what_they_do_in_kafka(cluster, row):
    root = session(cluster)
    names = {"topic": fresh("topic"), "group": fresh("group"), "cluster": "kafka-cluster", "id": fresh("id")}
    root.ask("FindCoordinator", 3, Key=names["group"])
    root.ask("FindCoordinator", 3, Key=names["id"], KeyType=transactions.TRANSACTION_KEY)
    for setup in ("create", "produce", "commit", "start"):
        carry_out(root, names, *OPERATIONS[setup])

    # Describing a partition's producers needs just what a fetch does.
    assert allowed_by(row, OPERATIONS, root, names) == set(MATRIX[row].replace("fetch", "fetch producers").split())


@pytest.mark.parametrize("row", NEWER_MATRIX)
def test_acls_allow_the_newer_kinds_of_group_what_they_do_in_kafka(cluster, row):
    root = session(cluster)
    names = {"topic": fresh("topic"), "group": fresh("group"), "member": new_member_id()}
    root.ask("FindCoordinator", 3, Key=names["group"])
    for setup in (OPERATIONS["create"], OPERATIONS["produce"], NEWER_OPERATIONS["move-start"]):
        carry_out(root, names, *setup)
    names["topic id"] = root.topic_id(names["topic"])

    assert allowed_by(row, NEWER_OPERATIONS, root, names) == set(NEWER_MATRIX[row].split())


def test_an_expression_matches_only_the_topics_that_the_member_may_describe(broker, cluster):
    root, group = session(cluster), fresh("group")
    shown, hidden = topics = [f"{group}-{it}" for it in ("shown", "hidden")]
    root.ask("FindCoordinator", 3, Key=group)
    for topic in topics:
        carry_out(root, {"topic": topic}, *OPERATIONS["create"])
        carry_out(root, {"topic": topic}, *OPERATIONS["produce"])
    names = {root.topic_id(topic): topic for topic in topics}
    quick = [{"Name": "consumer.assignment.interval.ms", "Value": "0"}]
    carry_out(root, {"group": group}, "IncrementalAlterConfigs", 1, lambda it: group_settings(it, Configs=quick))
    login = root.new_user()
    sight = {topic: Acl(f"User:{login.user}", acls.DESCRIBE, TOPIC, topic) for topic in topics}
    root.create(Acl(f"User:{login.user}", acls.READ, GROUP, group), sight[shown])
    client = session(cluster, login)
    member = {"GroupId": group, "MemberId": new_member_id(), "MemberEpoch": 0, "RebalanceTimeoutMs": 60_000}

    def assigned():
        """A heartbeat that has every field is told the assignment, changed or not."""
        reply = client.ask(
            "ConsumerGroupHeartbeat", 1, **member, SubscribedTopicRegex=f"{group}-.*", TopicPartitions=[]
        )
        if reply.ErrorCode in transactions.RETRIED:
            return set()
        assert reply.ErrorCode == 0, reply.ErrorMessage
        member["MemberEpoch"] = reply.MemberEpoch
        return {names[it.TopicId] for it in reply.Assignment.TopicPartitions}

    assert until("it is assigned something", assigned) == {shown}
    # Kafka matches again only after minutes, unless a topic is created.
    if broker == "rangelog":
        root.create(sight[hidden])
        root.delete(sight[shown])
        until("the assignment follows the ACLs", lambda: assigned() == {hidden})


def test_a_transaction_is_described_without_the_topics_that_the_client_may_not_see(cluster):
    root = session(cluster)
    shown, hidden = fresh("topic"), fresh("topic")
    for topic in (shown, hidden):
        root.ask("CreateTopics", 7, **OPERATIONS["create"][2]({"topic": topic}))
    transactor = transactions.Transactor([root])
    assert transactor.init() == 0
    until("both are added", lambda: not any(transactor.add({shown: [0], hidden: [0]}).values()))
    login = root.new_user()
    visible = [(TOPIC, shown), (TRANSACTIONAL_ID, transactor.name)]
    root.create(*(Acl(f"User:{login.user}", acls.DESCRIBE, *it) for it in visible))

    answer = session(cluster, login).ask("DescribeTransactions", 0, TransactionalIds=[transactor.name])

    assert [it.Topic for it in answer.TransactionStates[0].Topics] == [shown]


@pytest.mark.parametrize("operation", range(acls.ALL, acls.IDEMPOTENT_WRITE + 1))
def test_a_client_is_told_the_operations_that_its_acls_allow(cluster, operation):
    root, topic = session(cluster), fresh("topic")
    login = root.new_user()
    resources = [(TOPIC, topic), (GROUP, topic), (CLUSTER, "kafka-cluster")]
    root.create(
        *(Acl(f"User:{login.user}", it, *resource) for resource in resources for it in {operation, acls.DESCRIBE})
    )
    root.ask("CreateTopics", 7, **OPERATIONS["create"][2]({"topic": topic}))
    root.ask("FindCoordinator", 3, Key=topic)
    client = session(cluster, login)

    def answered(api, version, **fields):
        return until(f"{api} is done", lambda: codes(it := client.ask(api, version, **fields)) == {0} and it)

    def expected(*meaningful):
        implied = {acls.ALL: meaningful, acls.ALTER_CONFIGS: [acls.DESCRIBE_CONFIGS]}.get(operation, [])
        return sum(1 << it for it in {operation, acls.DESCRIBE, *implied} & set(meaningful))

    common = acls.DESCRIBE, acls.DESCRIBE_CONFIGS, acls.ALTER_CONFIGS
    [row] = answered("Metadata", 12, Topics=[{"Name": topic}], IncludeTopicAuthorizedOperations=True).Topics
    assert row.TopicAuthorizedOperations == expected(*common, *range(acls.READ, acls.ALTER + 1))
    [row] = answered("DescribeGroups", 5, Groups=[topic], IncludeAuthorizedOperations=True).Groups
    assert row.AuthorizedOperations == expected(*common, acls.READ, acls.DELETE)
    row = answered("DescribeCluster", 1, IncludeClusterAuthorizedOperations=True)
    changes = acls.CREATE, acls.ALTER, acls.CLUSTER_ACTION, acls.IDEMPOTENT_WRITE
    assert row.ClusterAuthorizedOperations == expected(*common, *changes)


def test_a_nodes_settings_can_be_denied(cluster):
    root = session(cluster)
    login = root.new_user()
    root.create(acls.on_cluster(login.user, acls.ALL), acls.on_cluster(login.user, acls.DESCRIBE_CONFIGS, DENY))
    node = {"Resources": [{"ResourceType": 4, "ResourceName": "1"}]}
    assert codes(session(cluster, login).ask("DescribeConfigs", 4, **node)) == {31}
