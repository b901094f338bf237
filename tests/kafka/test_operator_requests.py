"""The requests that operate a cluster, at every version, and with what the tools would never send."""

import signal
import uuid

import pytest

from harness.waiting import until
from operating import BROKER, TOPIC, Operator

UNKNOWN_PARTITION, REPLICA_NOT_AVAILABLE, INVALID_TOPIC, INVALID_FACTOR, INVALID_ASSIGNMENT = 3, 9, 17, 38, 39
INVALID_CONFIG, INVALID_REQUEST, NO_LOG_DIR, NO_PREFERRED, NO_ELIGIBLE, NOT_NEEDED, NOT_MOVING = (
    40,
    42,
    57,
    80,
    83,
    84,
    85,
)
INVALID_UPDATE, NOT_REGISTERED = 95, 102
PREFERRED, UNCLEAN = 0, 1


@pytest.fixture
def operator(cluster):
    return Operator(cluster)


def elect(operator, topic, partitions, kind=PREFERRED, version=2):
    asked = [{"Topic": topic, "Partitions": partitions}]
    [result] = operator.ask("ElectLeaders", version, ElectionType=kind, TopicPartitions=asked).ReplicaElectionResults
    return [row.ErrorCode for row in sorted(result.PartitionResult, key=lambda row: row.PartitionId)]


@pytest.mark.fixed_only("assignments")
def test_new_partitions_are_where_they_were_assigned(operator):
    topic = operator.create([3, 1, 2], [3, 2, 1])
    assert operator.leaders(topic) == [3, 3]

    def grow(*assignments):
        asked = {"Name": topic, "Count": 4, "Assignments": [{"BrokerIds": nodes} for nodes in assignments]}
        return operator.ask("CreatePartitions", 3, Topics=[asked], TimeoutMs=60_000).Results[0].ErrorCode

    wrong = [[[1, 2, 3]], [[1, 2, 3], [1, 2]], [[1, 2, 3], [1, 2, 2]], [[1, 2, 3], [1, 2, 9]]]
    assert [grow(*assignments) for assignments in wrong] == [INVALID_ASSIGNMENT] * 4
    assert grow([2, 3, 1], [3, 1, 2]) == 0
    operator.wait_for_replicas(topic, [[3, 1, 2], [3, 2, 1], [2, 3, 1], [3, 1, 2]])
    assert operator.leaders(topic) == [3, 3, 2, 3]


@pytest.mark.fixed_only("assignments")
def test_a_new_order_moves_no_leader_until_it_is_elected(operator, node):
    topic = operator.create([1, 2, 3], [1, 2, 3])
    for version in node.advertised()["ElectLeaders"]:
        order = [[2, 3, 1], [3, 1, 2], [1, 2, 3]][version]
        assert operator.reassign(topic, order, version=version % 2) == [0]
        operator.wait_for_replicas(topic, [order, [1, 2, 3]])
        assert operator.leaders(topic)[0] != order[0]
        assert elect(operator, topic, [0, 1, 2], version=version) == [0, NOT_NEEDED, UNKNOWN_PARTITION]
        operator.wait_until_all("it leads", lambda node, first=order[0]: operator.leaders(topic, node) == [first, 1])
    assert elect(operator, topic, [0], UNCLEAN) == [NOT_NEEDED]
    assert elect(operator, "no-such-topic", [0]) == [UNKNOWN_PARTITION]


@pytest.mark.fixed_only("assignments")
def test_a_wrong_reassignment_is_refused_and_the_others_of_its_request_are_made(operator):
    topic = operator.create(*[[1, 2, 3]] * 6)
    codes = operator.reassign(topic, [], [1, 1, 2], [1, 2, 9], [1, 2, -1], None, [3, 2, 1], [1, 2, 3])
    assert codes == [INVALID_ASSIGNMENT] * 4 + [NOT_MOVING, 0, UNKNOWN_PARTITION]
    assert operator.reassign(topic, [1, 2], AllowReplicationFactorChange=False) == [INVALID_FACTOR]
    assert operator.reassign("no-such-topic", [1, 2, 3]) == [UNKNOWN_PARTITION]
    operator.wait_for_replicas(topic, [[1, 2, 3]] * 5 + [[3, 2, 1]])


@pytest.mark.rangelog_only("topics.min_replicas, elastic topics and its own commands")
def test_an_assignment_costs_no_copy_and_can_be_seen_and_removed(operator, cluster, group):
    asked = {"Name": group, "NumPartitions": -1, "ReplicationFactor": -1, "Assignments": [{"BrokerIds": [2]}]}
    assert operator.ask("CreateTopics", 7, Topics=[asked]).Topics[0].ReplicationFactor == 3
    grown = {"Name": group, "Count": 2, "Assignments": [{"BrokerIds": [3]}]}
    assert operator.ask("CreatePartitions", 3, Topics=[grown]).Results[0].ErrorCode == 0
    assert [(nodes[0], len(nodes)) for nodes in operator.replicas(group)] == [(2, 3), (3, 3)]
    assert operator.reassign(group, [1, 2]) == [INVALID_ASSIGNMENT]

    def assignments():
        return [it.get("assignment") for it in cluster.ask("topic", "describe", group)["ranges"]]

    assert assignments() == [{"nodes": [2], "moving": False}, {"nodes": [3], "moving": False}]
    assert "RANGE ASSIGNED MOVING 0 2 no 1 3 no" in " ".join(cluster.run("topic", "describe", group).split())
    assert cluster.ask("topic", "unassign", group, "--range", 1)["unassigned"] == [1]
    assert cluster.run("topic", "unassign", group) == f"Unassigned 1 range of topic {group}.\n"
    assert assignments() == [None, None]
    assert "has no range 2" in cluster.attempt("topic", "unassign", group, "--range", 2).stderr

    cluster.run("topic", "create", f"{group}-elastic", "--elastic")
    assert operator.reassign(f"{group}-elastic", [1, 2, 3], None) == [INVALID_ASSIGNMENT, NOT_MOVING]
    assert elect(operator, f"{group}-elastic", [0, 63, 64]) == [NOT_NEEDED, NOT_NEEDED, UNKNOWN_PARTITION]


@pytest.mark.fixed_only("assignments")
def test_with_a_node_gone_no_election_is_won_and_it_can_be_unregistered(own_cluster):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    operator = Operator(cluster)
    lone, shared = operator.create([3]), operator.create([3, 1], [1, 2])
    operator.produce(lone, [b"only here"])
    cluster.stop(3, signal.SIGKILL)
    until("its only replica is missed", lambda: operator.leaders(lone) == [-1])
    assert elect(operator, lone, [0], UNCLEAN) == [NO_ELIGIBLE]
    assert elect(operator, lone, [0]) + elect(operator, shared, [0]) == [NO_PREFERRED] * 2

    assert operator.reassign(shared, [3, 1], [1, 3]) == [0, 0]
    [move] = [it for it in operator.moves(shared) if it.PartitionIndex == 1]
    assert (move.Replicas, move.AddingReplicas, move.RemovingReplicas) == ([1, 3, 2], [3], [2])
    operator.produce(shared, [b"it is still written"], partition=1)

    assert operator.ask("UnregisterBroker", 0, BrokerId=9).ErrorCode == NOT_REGISTERED
    assert "Broker 3 is no longer registered" in operator.tools.run("cluster", "unregister", "--id", 3)
    if cluster.broker == "rangelog":
        assert operator.ask("UnregisterBroker", 0, BrokerId=2).ErrorCode == INVALID_REQUEST
        assert [node["leaving"] for node in cluster.ask("cluster", "status")["nodes"]] == [False, False, True]


@pytest.mark.fixed_only("assignments")
def test_topics_are_described_a_page_at_a_time(operator):
    prefix = uuid.uuid4().hex
    first, missing, last = (f"{prefix}-{letter}" for letter in "abc")
    operator.create(*[[2, 3, 1]] * 3, name=first)
    operator.create(*[[1, 2, 3]] * 2, name=last)

    def describe(names, limit=2000, cursor=None):
        topics = [{"Name": name} for name in names]
        return operator.ask("DescribeTopicPartitions", 0, Topics=topics, ResponsePartitionLimit=limit, Cursor=cursor)

    def pages(names, limit):
        cursor = {"TopicName": first, "PartitionIndex": 0}
        while cursor and cursor["TopicName"].startswith(prefix):
            reply = describe(names, limit, cursor)
            ours = (it for it in reply.Topics if it.Name.startswith(prefix))
            yield [(it.Name[-1], it.ErrorCode, [row.PartitionIndex for row in it.Partitions]) for it in ours]
            cursor = reply.NextCursor and vars(reply.NextCursor)

    assert list(pages([last, first], 3)) == [[("a", 0, [0, 1, 2])], [("c", 0, [0, 1])]]
    assert list(pages([], 2)) == [[("a", 0, [0, 1])], [("a", 0, [2]), ("c", 0, [0])], [("c", 0, [1])]]
    assert list(pages([first, missing, last], 9)) == [
        [("a", 0, [0, 1, 2]), ("b", UNKNOWN_PARTITION, []), ("c", 0, [0, 1])]
    ]
    assert describe(["not legal"]).Topics[0].ErrorCode == INVALID_TOPIC
    for cursor in [{"TopicName": last, "PartitionIndex": 0}, {"TopicName": first, "PartitionIndex": -1}]:
        assert describe([first], cursor=cursor).Topics[0].ErrorCode == INVALID_REQUEST
    [topic] = describe([first], limit=0).Topics
    [row] = topic.Partitions
    assert (row.LeaderId, row.ReplicaNodes, row.IsrNodes, row.OfflineReplicas) == (2, [2, 3, 1], [2, 3, 1], [])
    assert topic.TopicId == operator.node().topic_id(first)


@pytest.mark.fixed_only("assignments")
def test_a_replica_can_be_sent_only_to_the_directory_that_it_is_in(operator, cluster, node):
    topic = operator.create([1], [2])
    until("it is there", lambda: 0 in operator.stored(1, topic))
    [directory] = node.ask("DescribeLogDirs", 5, Topics=[]).Results
    assert (directory.LogDir, directory.IsCordoned) == (str(cluster.directory(1)), False)

    def send(version, path, partition):
        asked = {"Path": path, "Topics": [{"Name": topic, "Partitions": [partition]}]}
        return node.ask("AlterReplicaLogDirs", version, Dirs=[asked]).Results[0].Partitions[0].ErrorCode

    for version in node.advertised()["AlterReplicaLogDirs"]:
        codes = [send(version, directory.LogDir, 0), send(version, directory.LogDir, 1), send(version, "/other", 0)]
        assert codes == [0, REPLICA_NOT_AVAILABLE, NO_LOG_DIR]


def test_the_quorums_log_grows_with_each_change(operator, node):
    def describe(version, topic="__cluster_metadata"):
        asked = [{"TopicName": topic, "Partitions": [{"PartitionIndex": 0}]}]
        return node.ask("DescribeQuorum", version, Topics=asked).Topics[0].Partitions[0]

    committed = 0
    for version in node.advertised()["DescribeQuorum"]:
        operator.create([1, 2, 3])
        quorum = describe(version)
        ends = {voter.ReplicaId: voter.LogEndOffset for voter in quorum.CurrentVoters}
        assert (quorum.ErrorCode, sorted(ends), quorum.Observers) == (0, [1, 2, 3], [])
        assert committed < quorum.HighWatermark <= min(sorted(ends.values())[1], ends[quorum.LeaderId])
        committed = quorum.HighWatermark
        assert describe(version, "another").ErrorCode == UNKNOWN_PARTITION


def test_a_feature_can_be_set_to_the_level_that_it_has_unless_it_is_unknown(node):
    flags = node.ask("ApiVersions", 4, ClientSoftwareName="cases", ClientSoftwareVersion="1").FinalizedFeatures
    known = next(flag for flag in flags if flag.Name != "metadata.version")
    updates = [(known.Name, known.MaxVersionLevel, 0), ("no.such", 0, INVALID_UPDATE), ("no.such", 1, INVALID_UPDATE)]
    for version in node.advertised()["UpdateFeatures"]:
        for name, level, code in updates:
            update = {"Feature": name, "MaxVersionLevel": level, "AllowDowngrade": True, "UpgradeType": 2}
            assert node.ask("UpdateFeatures", version, FeatureUpdates=[update]).ErrorCode == code, (version, update)


@pytest.mark.rangelog_only("it lacks some of Kafka's features")
def test_no_flag_invites_a_client_to_use_what_is_missing(node, cluster):
    level = cluster.ask("cluster", "status")["format_level"]
    kafkas = {"group.version": 1, "share.version": 2, "transaction.version": 2}
    for version in node.advertised()["ApiVersions"][3:]:
        reply = node.ask("ApiVersions", version, ClientSoftwareName="cases", ClientSoftwareVersion="1")
        supported = {it.Name: (it.MinVersion, it.MaxVersion) for it in reply.SupportedFeatures}
        # Clients of version 3 fail on a feature that begins at 0, so Kafka shows them none.
        shown = {name: (0, newest) for name, newest in kafkas.items()} if version >= 4 else {}
        assert supported == {"rangelog.format.level": (1, level)} | shown
        finalized = {it.Name: it.MaxVersionLevel for it in reply.FinalizedFeatures}
        assert finalized == {"rangelog.format.level": level} | kafkas
        assert reply.FinalizedFeaturesEpoch >= 0


def test_what_has_settings_is_listed(node, topic):
    def listed(*kinds):
        reply = node.ask("ListConfigResources", 1, ResourceTypes=list(kinds))
        return reply.ErrorCode or {(it.ResourceType, it.ResourceName) for it in reply.ConfigResources}

    assert listed(BROKER) == {(BROKER, name) for name in "123"}
    assert (TOPIC, topic) in listed(TOPIC) and listed(BROKER, TOPIC) <= listed()
    assert listed(99) == 35
    assert node.ask("ListConfigResources", 0).ConfigResources == []


def test_a_throttle_is_a_number_and_goes_when_a_brokers_settings_are_replaced(operator, node):
    def replace(settings, **more):
        configs = [{"Name": name, "Value": value} for name, value in settings.items()]
        asked = {"ResourceType": BROKER, "ResourceName": "1", "Configs": configs}
        return node.ask("AlterConfigs", 2, Resources=[asked], **more).Responses[0].ErrorCode

    leader, follower = (f"{side}.replication.throttled.rate" for side in ("leader", "follower"))
    assert {replace({leader: value}) for value in ("fast", "-1")} <= {INVALID_CONFIG, INVALID_REQUEST}
    for settings in [{leader: "1000000"}, {follower: "2000000"}, {}]:
        assert replace({leader: "5"}, ValidateOnly=True) == replace(settings) == 0
        until("they are in force", lambda settings=settings: operator.settings(BROKER, 1) == settings)
