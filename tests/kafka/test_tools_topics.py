"""kafka-topics and kafka-configs."""

import re

import pytest

from harness.topics import ELASTIC
from harness.waiting import until
from operating import BROKER, TOPIC, Operator


@pytest.fixture
def operator(cluster):
    return Operator(cluster)


@pytest.mark.fixed_only("CreateTopics and CreatePartitions")
def test_topics(operator, group):
    topic = group

    def topics(*args):
        return operator.tools.run("topics", *args)

    def wait_for_partitions(count):
        operator.wait_until_all(
            f"it has {count} partitions", lambda node: len(operator.partitions(topic, node)) == count
        )

    shape = ["--partitions", 2, "--replication-factor", 3, "--config", "retention.ms=3600000"]
    assert f"Created topic {topic}." in topics("--create", "--topic", topic, *shape)
    wait_for_partitions(2)
    again = operator.tools.attempt("topics", "--create", "--topic", topic)
    assert again.returncode == 1 and "TopicExistsException" in again.stderr
    assert topic in topics("--list").split()

    topics("--alter", "--topic", topic, "--partitions", 3)
    wait_for_partitions(3)
    # A page of two makes the tool follow a cursor.
    described = topics("--describe", "--topic", topic, "--partition-size-limit-per-response", 2)
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 3\s+Configs: \S*retention.ms=3600000", described)
    rows = re.findall(r"Partition: (\d)\s+Leader: (\d)\s+Replicas: (\S+)\s+Isr: (\S+)", described)
    assert [index for index, *_ in rows] == ["0", "1", "2"]
    for _, leader, replicas, in_sync in rows:
        assert leader in replicas and sorted(replicas.split(",")) == sorted(in_sync.split(",")) == ["1", "2", "3"]
    assert topics("--describe", "--topic", topic, "--under-replicated-partitions") == ""

    topics("--delete", "--topic", topic)
    wait_for_partitions(0)


@pytest.mark.fixed_only("assignments")
def test_topics_with_an_assignment(operator, group):
    operator.tools.run("topics", "--create", "--topic", group, "--replica-assignment", "2:3:1,3:1:2")
    operator.wait_for_replicas(group, [[2, 3, 1], [3, 1, 2]])
    assert operator.leaders(group) == [2, 3]


def test_configs_of_a_topic(operator, new_topic, kind):
    topic = new_topic(2, config={"segment.ms": "3600000"})

    def configs(*args):
        return operator.tools.run("configs", "--entity-type", "topics", "--entity-name", topic, *args)

    wanted = {"retention.ms": "60000", "max.message.bytes": "2000"}
    added = ",".join(f"{name}={value}" for name, value in wanted.items())
    assert "Completed updating" in configs("--alter", "--add-config", added, "--delete-config", "segment.ms")
    wanted |= {"kafka.partitions": "2"} if kind == ELASTIC else {}
    operator.wait_until_all("they are changed", lambda node: operator.settings(TOPIC, topic, node) == wanted)
    assert dict(re.findall(r"(?m)^\s+(\S+)=(\S*) sensitive=false", configs("--describe"))) == wanted
    assert "cleanup.policy=delete sensitive=false" in configs("--describe", "--all")
    refused = operator.tools.attempt("configs", "--topic", topic, "--alter", "--add-config", "no.such=1")
    assert refused.returncode == 1 and "InvalidConfigurationException" in refused.stderr


def test_configs_of_brokers(operator):
    def configs(*args):
        return operator.tools.run("configs", "--entity-type", "brokers", *args)

    rate = "follower.replication.throttled.rate"
    assert "Completed updating config for broker 2" in configs(
        "--entity-name", 2, "--alter", "--add-config", f"{rate}=9000000"
    )
    until("it is in force", lambda: operator.settings(BROKER, 2, node=2) == {rate: "9000000"})
    described = dict(re.findall(r"(?s)Dynamic configs for broker (\d) are:(.*?)(?=Dynamic|\Z)", configs("--describe")))
    assert {node: f"{rate}=9000000 " in text for node, text in described.items()} == {"1": False, "2": True, "3": False}
    assert "  num.partitions=1 sensitive=false" in configs("--entity-name", 2, "--describe", "--all")
    configs("--entity-name", 2, "--alter", "--delete-config", rate)
    until("it is lifted", lambda: operator.settings(BROKER, 2, node=2) == {})

    refused = operator.tools.attempt("configs", "--broker", 2, "--alter", "--add-config", "node.id=7")
    assert refused.returncode == 1 and "node.id" in refused.stderr
