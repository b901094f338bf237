"""Kafka's tools for the cluster: those that show it, and those that move partitions and leaders about in it."""

import json
import re
import time

import pytest

from harness.waiting import until
from operating import BROKER, MIB, TOPIC, Operator, table


@pytest.fixture
def operator(cluster):
    return Operator(cluster)


@pytest.fixture
def reassign(operator, tmp_path):
    """Runs kafka-reassign-partitions, on a plan if it is given one."""

    def run(*args, plan=None):
        if plan:
            (tmp_path / "plan.json").write_text(json.dumps(plan))
            args += ("--reassignment-json-file", tmp_path / "plan.json")
        return operator.tools.run("reassign-partitions", *args)

    return run


def plan_of(topic, *targets):
    rows = [{"topic": topic, "partition": index, "replicas": nodes} for index, nodes in enumerate(targets)]
    return {"version": 1, "partitions": rows}


def test_cluster(operator, cluster, node):
    assert operator.tools.run("cluster", "cluster-id") == f"Cluster ID: {node.metadata([]).cluster_id}\n"
    listed = table(operator.tools.run("cluster", "list-endpoints", "--include-fenced-brokers"))
    endpoints = {int(row["ID"]): (f"{row['HOST']}:{row['PORT']}", row["STATE"]) for row in listed}
    assert endpoints == {it: (cluster.address("kafka", it), "unfenced") for it in cluster.nodes}


def test_broker_api_versions(operator, cluster, node):
    printed = operator.tools.run("broker-api-versions")
    assert dict(re.findall(r"(?m)^(\S+) \(id: (\d)", printed)) == {
        cluster.address("kafka", it): str(it) for it in cluster.nodes
    }
    for api in ["Produce", "Fetch", "DescribeTopicPartitions"]:
        assert re.findall(rf"\t{api}\(\d+\): .*usable: (\d+)", printed) == [str(node.advertised()[api][-1])] * 3


def test_features(operator, broker):
    feature = {"kafka": "transaction.version", "rangelog": "rangelog.format.level"}[broker]
    described = operator.tools.run("features", "describe")
    assert re.search(
        rf"Feature: {feature}\s+SupportedMinVersion: \d\s+SupportedMaxVersion: 2\s+FinalizedVersionLevel: 2", described
    )
    for name in ("group.version", "share.version"):
        assert re.search(rf"Feature: {name}\s.*FinalizedVersionLevel: [1-9]", described), name
    assert f"{feature} can be upgraded to 2" in operator.tools.run(
        "features", "upgrade", "--feature", f"{feature}=2", "--dry-run"
    )
    refused = operator.tools.attempt("features", "upgrade", "--feature", f"{feature}=99")
    assert refused.returncode == 1 and f"Could not upgrade {feature} to 99" in refused.stdout


def test_metadata_quorum(operator):
    status = operator.tools.run("metadata-quorum", "describe", "--status")
    status = dict(re.findall(r"(?m)^(\w+):\s+(.*)", status))
    voters = json.loads(status["CurrentVoters"])
    assert sorted(voter["id"] for voter in voters) == [1, 2, 3] and all(voter["endpoints"] for voter in voters)
    assert int(status["HighWatermark"]) > 0 and status["CurrentObservers"] == "[]"

    began_ms = time.time() * 1000
    rows = table(operator.tools.run("metadata-quorum", "describe", "--replication"))
    assert sorted(row["Status"] for row in rows) == ["Follower", "Follower", "Leader"]
    assert all(int(row["LogEndOffset"]) > 0 and int(row["Lag"]) >= 0 for row in rows)
    assert max(int(row["LastFetchTimestamp"]) for row in rows) >= began_ms


@pytest.mark.fixed_only("assignments")
def test_log_dirs(operator, cluster):
    topic = operator.create([1], [3])
    operator.produce(topic, [bytes(10_000)] * 10, partition=1)
    printed = operator.tools.run("log-dirs", "--describe", "--topic-list", topic, "--broker-list", "2,3")
    directories = {it["broker"]: it["logDirs"] for it in json.loads(printed.splitlines()[-1])["brokers"]}
    assert {node: it["logDir"] for node, [it] in directories.items()} == {
        it: str(cluster.directory(it)) for it in (2, 3)
    }
    [held] = directories[3][0]["partitions"]
    assert held["partition"] == f"{topic}-1" and 100_000 < held["size"] < 102_000
    assert directories[2][0]["partitions"] == []


@pytest.mark.fixed_only("assignments")
def test_leader_election(operator):
    topic = operator.create([1, 2, 3], [1, 2, 3])
    assert operator.reassign(topic, [2, 3, 1], [3, 1, 2]) == [0, 0]
    operator.wait_for_replicas(topic, [[2, 3, 1], [3, 1, 2]])

    def elect(kind, *which):
        return operator.tools.run("leader-election", "--election-type", kind, *which)

    one = ["--topic", topic, "--partition", 0]
    assert f"Successfully completed leader election (PREFERRED) for partitions {topic}-0" in elect("preferred", *one)
    until("the first has its leader", lambda: operator.leaders(topic) == [2, 1])
    assert f"Valid replica already elected for partitions {topic}-0" in elect("unclean", *one)
    printed = elect("preferred", "--all-topic-partitions")
    assert f"{topic}-1" in printed and f"{topic}-0" not in printed
    until("the second has its leader", lambda: operator.leaders(topic) == [2, 3])


@pytest.mark.fixed_only("assignments")
def test_reassign_partitions_by_a_generated_plan_and_back(operator, reassign, tmp_path):
    topic = operator.create([1], segment_bytes=MIB)
    operator.produce(topic, [bytes(100_000)] * 30)
    (tmp_path / "topics.json").write_text(json.dumps({"version": 1, "topics": [{"topic": topic}]}))
    generated = reassign("--generate", "--topics-to-move-json-file", tmp_path / "topics.json", "--broker-list", 2)
    rollback, plan = (json.loads(line) for line in generated.splitlines() if line.startswith("{"))
    assert [[row["replicas"] for row in it["partitions"]] for it in (rollback, plan)] == [[[1]], [[2]]]

    for step, old, new in [(plan, 1, 2), (rollback, 2, 1)]:
        assert f"Successfully started partition reassignment for {topic}-0" in reassign("--execute", plan=step)
        until("the move is over", lambda: not operator.moves(topic))
        operator.wait_for_replicas(topic, [[new]])
        assert operator.stored(new, topic)[0] > 3_000_000
        until("the old node has nothing", lambda old=old: operator.stored(old, topic) == {})
    assert f"Reassignment of partition {topic}-0 is completed" in reassign("--verify", plan=rollback)


@pytest.mark.fixed_only("assignments")
def test_reassign_partitions_with_a_throttle(operator, reassign):
    # With so many, the list of throttled replicas is longer than other settings may be.
    topic = operator.create(*[[1]] * 12, segment_bytes=MIB, min_insync_replicas=1)
    operator.produce(topic, [bytes(100_000)] * 200)
    plan = plan_of(topic, *[[2, 3]] * 12)
    slow = ["--execute", "--throttle", 1000]
    assert "throttle limit was set to 1000 B/s" in reassign(*slow, plan=plan)
    assert "11:3" in operator.settings(TOPIC, topic)["follower.replication.throttled.replicas"]
    assert f"{topic}-0: replicas: 2,3,1. adding: 2,3. removing: 1." in reassign("--list")
    assert f"Reassignment of partition {topic}-0 is still in progress" in reassign("--verify", plan=plan)
    moving = operator.partitions(topic)[0]
    assert moving.ReplicaNodes == [2, 3, 1] and 3 not in moving.IsrNodes

    first = plan_of(topic, [2, 3])
    assert f"Successfully cancelled partition reassignment for: {topic}-0" in reassign(
        "--cancel", "--preserve-throttles", plan=first
    )
    until("it is back", lambda: operator.replicas(topic)[0] == [1] and operator.leaders(topic)[0] == 1)

    assert "limit was set to 1000000000 B/s" in reassign("--execute", "--additional", "--throttle", 10**9, plan=plan)
    until("the move is over", lambda: not operator.moves(topic))
    operator.wait_for_replicas(topic, [[2, 3]] * 12)
    assert all(operator.stored(node, topic)[0] > 20_000_000 for node in (2, 3))
    verified = reassign("--verify", plan=plan)
    assert verified.count("is completed") == 12 and "Clearing broker-level throttles" in verified
    operator.wait_until_all("it has no throttle", lambda node: operator.settings(BROKER, node, node) == {})
    until(
        "the topic has none",
        lambda: sorted(operator.settings(TOPIC, topic)) == ["min.insync.replicas", "segment.bytes"],
    )
