"""What the cases of Kafka's tools, and of the requests that operate a cluster, have in common."""

import uuid
from collections.abc import Iterable

from confluent_kafka import Producer

import specs
from harness.cluster import Cluster
from harness.rangelog import Rangelog
from harness.tools import Tools
from harness.waiting import PATIENCE, until

TOPIC, BROKER = 2, 4
MIB = 1 << 20


class Operator:
    """Arranges and looks at a cluster by plain requests, which is far quicker than by the tools."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.tools = Tools(cluster)

    def node(self, node: int = 1) -> specs.Connection:
        connection = specs.Connection(*self.cluster.address("kafka", node).rsplit(":", 1))
        connection.socket.settimeout(PATIENCE)
        return connection

    def ask(self, api, version, /, **request):
        return self.node().ask(api, version, **request)

    def wait_until_all(self, what, holds):
        """Each of Kafka's brokers hears of a change in its own time."""
        for node in self.cluster.processes:
            until(f"node {node} says that {what}", lambda node=node: holds(node))

    def partitions(self, topic, node=1):
        [row] = self.node(node).ask("Metadata", 12, Topics=[{"Name": topic}], AllowAutoTopicCreation=False).Topics
        return sorted(row.Partitions, key=lambda partition: partition.PartitionIndex)

    def replicas(self, topic, node=1):
        return [partition.ReplicaNodes for partition in self.partitions(topic, node)]

    def leaders(self, topic, node=1):
        return [partition.LeaderId for partition in self.partitions(topic, node)]

    def wait_for_replicas(self, topic, wanted):
        self.wait_until_all(f"{topic} is on {wanted}", lambda node: self.replicas(topic, node) == wanted)

    def create(self, *assignments: list[int], name: str = "", **settings: object) -> str:
        """A topic with one partition for each assignment. Its settings have `_` for `.`."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        settings = {key.replace("_", "."): str(value) for key, value in settings.items()}
        if isinstance(self.cluster, Rangelog) and len(assignments[0]) < min(3, len(self.cluster.nodes)):
            # Only Rangelog's own clients can ask for so few copies.
            shape = ["--ranges", len(assignments), "--replicas", len(assignments[0])]
            self.cluster.run("topic", "create", name, *shape, *(f"--set={k}={v}" for k, v in settings.items()))
            assert self.reassign(name, *assignments) == [0] * len(assignments)
            until("it has arrived", lambda: not self.moves(name))
        else:
            rows = [{"PartitionIndex": index, "BrokerIds": nodes} for index, nodes in enumerate(assignments)]
            configs = [{"Name": key, "Value": value} for key, value in settings.items()]
            topic = {
                "Name": name,
                "NumPartitions": -1,
                "ReplicationFactor": -1,
                "Assignments": rows,
                "Configs": configs,
            }
            assert self.ask("CreateTopics", 7, Topics=[topic]).Topics[0].ErrorCode == 0
        self.wait_for_replicas(name, list(assignments))
        return name

    def produce(self, topic: str, values: Iterable[bytes], partition: int = 0, timestamp: int = 0) -> None:
        failures = []
        producer = Producer({**self.cluster.librdkafka_settings(), "enable.idempotence": True, "batch.size": MIB // 4})
        for value in values:
            producer.produce(
                topic, value, None, partition, lambda error, _: failures.append(error), timestamp=timestamp
            )
        assert producer.flush(PATIENCE) == 0 and not any(failures)

    def reassign(self, topic, *targets, version=1, **more):
        """The error code of each partition. `None` cancels its move."""
        rows = [{"PartitionIndex": index, "Replicas": nodes} for index, nodes in enumerate(targets)]
        reply = self.ask("AlterPartitionReassignments", version, Topics=[{"Name": topic, "Partitions": rows}], **more)
        return [row.ErrorCode for row in reply.Responses[0].Partitions]

    def moves(self, topic):
        listed = self.ask("ListPartitionReassignments", 0).Topics
        return [move for row in listed if row.Name == topic for move in row.Partitions]

    def stored(self, node, topic):
        """The bytes that a node has of each of a topic's partitions."""
        [directory] = self.node(node).ask("DescribeLogDirs", 4, Topics=None).Results
        rows = (row for held in directory.Topics if held.Name == topic for row in held.Partitions)
        return {row.PartitionIndex: row.PartitionSize for row in rows}

    def settings(self, kind, name, node=1):
        """Those that have been set on this very topic or broker."""
        asked = {"ResourceType": kind, "ResourceName": str(name), "ConfigurationKeys": None}
        [described] = self.node(node).ask("DescribeConfigs", 4, Resources=[asked]).Results
        return {it.Name: it.Value for it in described.Configs if it.ConfigSource == {TOPIC: 1, BROKER: 2}[kind]}


def table(printed: str) -> list[dict[str, str]]:
    """The rows of a table whose cells have no spaces."""
    heading, *rows = (line.split() for line in printed.splitlines() if line.strip())
    return [dict(zip(heading, row, strict=True)) for row in rows]
