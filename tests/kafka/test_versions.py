"""Every advertised version of every request, held against Kafka's specifications and against the manual."""

import re

import pytest

import manual
import specs
import unsupported
from wire import EARLIEST, LATEST, batch, batches

TOPIC, BROKER = 2, 4
MEMBER_ID_REQUIRED = 79
NO_PARTITION = 2
PATIENT = {"TimeoutMs": 60_000}

pytestmark = pytest.mark.any_node


@pytest.fixture
def versions(node):
    return node.advertised()


def holds(row, **expected):
    """Whether each of these fields has its value, if the row's version has the field."""
    return all(getattr(row, name, value) == value for name, value in expected.items())


def nearest(served, wanted):
    return min(served, key=lambda version: abs(version - wanted))


@pytest.mark.rangelog_only("its manual")
def test_the_manual_lists_exactly_the_versions_that_are_advertised(versions):
    listed = {name: [int(it) for it in span.split("–")] for name, span, *_ in manual.part("Requests")}
    served = {name: range(span[0], span[-1] + 1) for name, span in listed.items()}
    assert served | {name: unsupported.versions(name) for name in unsupported.REQUESTS} == versions


@pytest.mark.rangelog_only("its manual")
@pytest.mark.fixed_only("the settings of elastic topics have a page of their own")
def test_the_manual_lists_exactly_the_topic_settings_that_are_described(node, topic):
    [described] = node.ask("DescribeConfigs", 4, Resources=[{"ResourceType": TOPIC, "ResourceName": topic}]).Results
    listed = [name for names, _, _ in manual.table("Topic setting") for name in re.findall("`(.+?)`", names)]
    assert sorted(listed) == [setting.Name for setting in described.Configs]


def test_no_request_is_advertised_beyond_its_specification(node, versions):
    for api, served in versions.items():
        assert specs.includes(specs.spec(f"{api}Request")["validVersions"], served[-1]), api
    for version in versions["ApiVersions"]:
        reply = node.ask("ApiVersions", version, ClientSoftwareName="cases", ClientSoftwareVersion="1")
        assert (reply.ErrorCode, len(reply.ApiKeys)) == (0, len(versions))


def test_metadata(node, nodes, versions, new_topic, leader_epoch):
    topic = new_topic(2)
    topic_id, ids = node.topic_id(topic), sorted(node.metadata([]).brokers)
    assert len(ids) == len(nodes)
    for version in versions["Metadata"]:
        reply = node.ask("Metadata", version, Topics=[{"Name": topic}, {"Name": "not legal"}])
        assert [broker.NodeId for broker in reply.Brokers] == ids
        illegal, found = sorted(reply.Topics, key=lambda row: row.Name)
        assert holds(found, ErrorCode=0, Name=topic, TopicId=topic_id, IsInternal=False), version
        assert holds(illegal, ErrorCode=17, Name="not legal", Partitions=[]), version
        assert sorted(row.PartitionIndex for row in found.Partitions) == [0, 1]
        for row in found.Partitions:
            assert holds(row, ErrorCode=0, LeaderEpoch=leader_epoch, OfflineReplicas=[]), version
            assert row.LeaderId in ids and sorted(row.ReplicaNodes) == sorted(row.IsrNodes) == ids
        everything = node.ask("Metadata", version, Topics=[] if version == 0 else None)
        assert topic in [row.Name for row in everything.Topics]
    by_id = [{"TopicId": topic_id, "Name": None}, {"TopicId": b"\1" * 16, "Name": None}]
    assert {it.Name: it.ErrorCode for it in node.ask("Metadata", 12, Topics=by_id).Topics} == {topic: 0, None: 100}


def test_a_node_without_logins_says_that_sasl_is_out_of_place(node, versions):
    for api in ("SaslHandshake", "SaslAuthenticate"):
        assert {node.ask(api, version).ErrorCode for version in versions[api]} == {34}


def test_describe_cluster(node, versions):
    known = node.metadata([])
    for version in versions["DescribeCluster"]:
        reply = node.ask("DescribeCluster", version)
        assert holds(reply, ErrorCode=0, ClusterId=known.cluster_id, EndpointType=1), version
        assert {it.BrokerId: (it.Host, it.Port) for it in reply.Brokers} == known.brokers
        assert reply.ControllerId in known.brokers


def produce_to_two(node, version, topic):
    named = {"Name": topic, "TopicId": node.topic_id(topic)}
    data = [named | {"PartitionData": [{"Index": index, "Records": batch([b"x"])} for index in (0, NO_PARTITION)]}]
    [result] = node.ask("Produce", version, Acks=-1, TopicData=data, **PATIENT).Responses
    assert holds(result, **named), version
    return sorted(result.PartitionResponses, key=lambda row: row.Index)


def test_produce(node, versions, topic):
    for version in versions["Produce"][3:]:
        stored, missing = produce_to_two(node, version, topic)
        assert holds(stored, ErrorCode=0, BaseOffset=version - 3, LogAppendTimeMs=-1, LogStartOffset=0), version
        assert holds(missing, Index=NO_PARTITION, ErrorCode=3, BaseOffset=-1), version


@pytest.mark.rangelog_only("Kafka lists these versions too, and closes the connection")
def test_a_produce_in_a_format_before_kafka_0_11_is_refused(node, topic):
    assert {row.ErrorCode for version in range(3) for row in produce_to_two(node, version, topic)} == {35}


def test_fetch(node, versions, topic):
    node.produce(topic, batch([b"a", b"b"]))
    named = {"Topic": topic, "TopicId": node.topic_id(topic)}
    wanted = [named | {"Partitions": [{"Partition": index, "PartitionMaxBytes": 1000} for index in (0, NO_PARTITION)]}]
    for version in versions["Fetch"]:
        reply = node.ask("Fetch", version, IsolationLevel=1, SessionEpoch=-1, Topics=wanted, RackId="rack")
        found, missing = sorted(reply.Responses[0].Partitions, key=lambda row: row.PartitionIndex)
        assert holds(reply, ErrorCode=0, SessionId=0) and holds(reply.Responses[0], **named), version
        assert holds(found, ErrorCode=0, HighWatermark=2, LastStableOffset=2, LogStartOffset=0), version
        assert holds(found, PreferredReadReplica=-1) and batches(found.Records) == [(0, 2, 0)], version
        assert holds(missing, PartitionIndex=NO_PARTITION, ErrorCode=3, Records=b""), version


def test_list_offsets(node, versions, new_topic, leader_epoch):
    topic = new_topic(config={"retention.ms": "-1"})
    node.produce(topic, batch([b"v"] * 3, [10, 30, 20]))
    # What is asked, the version that introduced it, and the offset and timestamp that answer it.
    cases = [(LATEST, 0, 3, -1), (EARLIEST, 0, 0, -1), (15, 1, 1, 30), (31, 1, -1, -1), (-3, 7, 1, 30), (-4, 8, 0, -1)]
    cases += [(-5, 9, -1, -1), (-6, 11, -1, -1)]
    for version in versions["ListOffsets"]:
        for asked, _, offset, timestamp in (case for case in cases if case[1] <= version):
            wanted = [{"Name": topic, "Partitions": [{"Timestamp": asked}]}]
            [row] = node.ask("ListOffsets", version, ReplicaId=-1, Topics=wanted).Topics[0].Partitions
            expected = {"OldStyleOffsets": [offset], "Offset": offset, "Timestamp": timestamp}
            assert holds(row, ErrorCode=0, LeaderEpoch=leader_epoch if offset >= 0 else -1, **expected), (
                version,
                asked,
            )


def test_offset_for_leader_epoch(node, versions, topic):
    node.produce(topic, batch([b"v"] * 3))
    wanted = [{"Topic": topic, "Partitions": [{"Partition": index, "LeaderEpoch": 0} for index in (0, NO_PARTITION)]}]
    for version in versions["OffsetForLeaderEpoch"]:
        rows = node.ask("OffsetForLeaderEpoch", version, ReplicaId=-1, Topics=wanted).Topics[0].Partitions
        assert [(it.ErrorCode, it.LeaderEpoch, it.EndOffset) for it in rows] == [(0, 0, 3), (3, -1, -1)], version


def test_a_client_that_means_another_node_or_cluster_is_sent_back_to_its_bootstrap_list(node):
    known = node.metadata([])
    [me] = [number for number, address in known.brokers.items() if address == node.socket.getpeername()]

    def code(cluster, number):
        software = {"ClientSoftwareName": "cases", "ClientSoftwareVersion": "1"}
        return node.ask("ApiVersions", 5, ClusterId=cluster, NodeId=number, **software).ErrorCode

    assert [code(known.cluster_id, me), code(known.cluster_id, me + 1), code("other", me)] == [0, 129, 129]
    assert [code(None, me), code(known.cluster_id, -1)] == [42, 42]


def test_init_producer_id(node, versions):
    node.new_producer()
    given = [node.ask("InitProducerId", version, TransactionalId=None) for version in versions["InitProducerId"]]
    assert all(it.ErrorCode == 0 and it.ProducerId >= 0 and it.ProducerEpoch == 0 for it in given)
    assert len({it.ProducerId for it in given}) == len(given)


@pytest.mark.fixed_only("CreateTopics")
def test_create_and_delete_topics(node, nodes, versions, group, leader_of):
    deletions = versions["DeleteTopics"]
    for version in versions["CreateTopics"]:
        name, settings = f"{group}-{version}", [{"Name": "retention.ms", "Value": "1000"}]
        wanted = [{"Name": name, "NumPartitions": 2, "ReplicationFactor": len(nodes), "Configs": settings}]
        [made] = node.ask("CreateTopics", version, Topics=wanted, timeoutMs=60_000).Topics
        topic_id = leader_of(name).topic_id(name)
        assert holds(made, Name=name, ErrorCode=0, TopicId=topic_id, NumPartitions=2, ReplicationFactor=len(nodes))
        if version >= 5:
            assert [(it.Name, it.Value) for it in made.Configs if it.ConfigSource == 1] == [("retention.ms", "1000")]

        version = deletions[version % len(deletions)]
        doomed = {"TopicNames": [name], "Topics": [{"TopicId": topic_id}]} | PATIENT
        [deleted] = node.ask("DeleteTopics", version, **doomed).Responses
        assert holds(deleted, Name=name, TopicId=topic_id, ErrorCode=0), version
        assert node.ask("DeleteTopics", version, **doomed).Responses[0].ErrorCode == (100 if version >= 6 else 3)


@pytest.mark.fixed_only("CreatePartitions")
def test_create_partitions(node, versions, topic, soon):
    for version in versions["CreatePartitions"]:
        wanted = [{"Name": topic, "Count": version + 2, "Assignments": None}]
        errors = [
            node.ask("CreatePartitions", version, Topics=wanted, **PATIENT).Results[0].ErrorCode for _ in range(2)
        ]
        assert errors == [0, 37]
        soon(lambda count=version + 2: len(node.metadata([topic]).topics[topic][1]) == count)


def test_delete_records(node, versions, topic):
    node.produce(topic, batch([b"v"] * 10))
    for version in versions["DeleteRecords"]:
        wanted = [{"Name": topic, "Partitions": [{"Offset": version + 1}]}]
        [row] = node.ask("DeleteRecords", version, Topics=wanted, **PATIENT).Topics[0].Partitions
        assert (row.ErrorCode, row.LowWatermark) == (0, version + 1)


def test_configs(node, versions, topic, soon):
    resource = {"ResourceType": TOPIC, "ResourceName": topic}
    broker = {"ResourceType": BROKER, "ResourceName": str(min(node.metadata([]).brokers))}
    keys = {"ConfigurationKeys": ["retention.ms", "num.partitions"]}

    def describe(version):
        return node.ask("DescribeConfigs", version, Resources=[resource | keys, broker | keys]).Results

    changes = [(api, version) for api in ("AlterConfigs", "IncrementalAlterConfigs") for version in versions[api]]
    for value, (api, version) in enumerate(changes, 1000):
        change = resource | {"Configs": [{"Name": "retention.ms", "Value": str(value)}]}
        assert holds(node.ask(api, version, Resources=[change]).Responses[0], ErrorCode=0, **resource)
        soon(lambda value=value: describe(4)[0].Configs[0].Value == str(value))
        for version in versions["DescribeConfigs"]:
            ours, its = describe(version)
            assert holds(ours.Configs[0], Value=str(value), IsDefault=False, ConfigSource=1, ConfigType=5), version
            assert holds(its.Configs[0], Name="num.partitions", Value="1", ReadOnly=True), version


def test_describe_log_dirs(leader, versions, topic):
    leader.produce(topic, batch([b"x" * 5000]))
    for version in versions["DescribeLogDirs"]:
        [directory] = leader.ask("DescribeLogDirs", version, Topics=[{"Topic": topic, "Partitions": [0]}]).Results
        [held] = directory.Topics
        assert (directory.ErrorCode, held.Name) == (0, topic) and 5000 < held.Partitions[0].PartitionSize < 6000
        assert version < 4 or 0 < directory.UsableBytes <= directory.TotalBytes


@pytest.mark.parametrize("newest", range(11))
def test_a_groups_whole_life(node, versions, topic, group, newest):
    def ask(api, **request):
        return node.ask(api, nearest(versions[api], newest), **request)

    assert max(served[-1] for api, served in versions.items() if "Group" in api or api.startswith("Offset")) <= 10
    node.coordinator(group)
    found = ask("FindCoordinator", Key=group, CoordinatorKeys=[group])
    [found] = getattr(found, "Coordinators", [found])
    assert found.ErrorCode == 0 and node.metadata([]).brokers[found.NodeId] == (found.Host, found.Port)

    offer = {"ProtocolType": "cases", "Protocols": [{"Name": "plain", "Metadata": b"wish"}]}
    offer |= {"GroupId": group, "SessionTimeoutMs": 60_000, "RebalanceTimeoutMs": 60_000}
    joined = ask("JoinGroup", **offer)
    if newest >= 4:
        assert joined.ErrorCode == MEMBER_ID_REQUIRED
        joined = ask("JoinGroup", **offer, MemberId=joined.MemberId)
    me, generation = {"MemberId": joined.MemberId}, joined.GenerationId
    assert holds(joined, ErrorCode=0, ProtocolType="cases", ProtocolName="plain", Leader=joined.MemberId)
    assert holds(joined.Members[0], **me, GroupInstanceId=None, Metadata=b"wish")

    shares = [me | {"Assignment": b"share"}]
    agreed = {"ProtocolType": "cases", "ProtocolName": "plain"}
    synced = ask("SyncGroup", GroupId=group, GenerationId=generation, **me, **agreed, Assignments=shares)
    assert holds(synced, ErrorCode=0, **agreed, Assignment=b"share")
    assert ask("Heartbeat", GroupId=group, GenerationId=generation, **me).ErrorCode == 0
    [described] = ask("DescribeGroups", Groups=[group]).Groups
    assert holds(described, ErrorCode=0, GroupId=group, GroupState="Stable", ProtocolType="cases", ProtocolData="plain")
    assert holds(described.Members[0], **me, ClientId="cases", MemberMetadata=b"wish", MemberAssignment=b"share")
    assert holds(ask("LeaveGroup", GroupId=group, **me, Members=[me]), ErrorCode=0)

    named, position = (
        {"Name": topic, "TopicId": node.topic_id(topic)},
        {"CommittedOffset": 7, "CommittedLeaderEpoch": 3},
    )
    commit = [named | {"Partitions": [position | {"CommittedMetadata": "note"}]}]
    assert ask("OffsetCommit", GroupId=group, Topics=commit).Topics[0].Partitions[0].ErrorCode == 0
    wanted = {"GroupId": group, "Topics": [named | {"PartitionIndexes": [0]}]}
    fetched = ask("OffsetFetch", GroupId=group, Topics=[{"Name": topic, "PartitionIndexes": [0]}], Groups=[wanted])
    [[row]] = [it.Partitions for it in getattr(fetched, "Groups", [fetched])[0].Topics]
    assert holds(row, ErrorCode=0, CommittedOffset=7, CommittedLeaderEpoch=3 if newest >= 6 else -1, Metadata="note")

    doomed = [{"Name": topic, "Partitions": [{"PartitionIndex": 0}]}]
    assert ask("OffsetDelete", GroupId=group, Topics=doomed).Topics[0].Partitions[0].ErrorCode == 0
    assert holds(ask("DeleteGroups", GroupsNames=[group]).Results[0], GroupId=group, ErrorCode=0)


def test_list_groups(nodes, versions, topic, group):
    assert nodes[0].coordinator(group).commit(group, topic, 1, "") == 0
    for version in versions["ListGroups"]:
        # Tools ask every node, and join the answers.
        [listed] = [it for node in nodes for it in node.ask("ListGroups", version).Groups if it.GroupId == group]
        assert holds(listed, GroupState="Empty", GroupType="classic"), version
