"""Kafka's command-line tools. Its jars come without the scripts, each of which only runs one class."""

import subprocess
import uuid

from . import java
from .cluster import ADMINISTRATOR, Cluster, Login
from .waiting import PATIENCE

# By the script's name, without `kafka-` and `.sh`.
CLASSES = {
    "acls": "AclCommand",
    "broker-api-versions": "BrokerApiVersionsCommand",
    "cluster": "ClusterTool",
    "configs": "ConfigCommand",
    "console-consumer": "consumer.ConsoleConsumer",
    "console-producer": "ConsoleProducer",
    "console-share-consumer": "consumer.ConsoleShareConsumer",
    "consumer-groups": "consumer.group.ConsumerGroupCommand",
    "consumer-perf-test": "ConsumerPerformance",
    "delete-records": "DeleteRecordsCommand",
    "features": "FeatureCommand",
    "get-offsets": "GetOffsetShell",
    "groups": "GroupsCommand",
    "leader-election": "LeaderElectionCommand",
    "log-dirs": "LogDirsCommand",
    "metadata-quorum": "MetadataQuorumCommand",
    "producer-perf-test": "ProducerPerformance",
    "reassign-partitions": "reassign.ReassignPartitionsCommand",
    "share-groups": "consumer.group.ShareGroupCommand",
    "topics": "TopicCommand",
    "transactions": "TransactionsCommand",
    "verifiable-consumer": "VerifiableConsumer",
    "verifiable-producer": "VerifiableProducer",
}


class Tools:
    """Runs them against a cluster, as one user."""

    def __init__(self, cluster: Cluster, login: Login = ADMINISTRATOR) -> None:
        self.connection = ["--bootstrap-server", cluster.bootstrap]
        if cluster.authority:
            file = java.write_properties(cluster.home / f"{uuid.uuid4()}.properties", cluster.java_settings(login))
            self.connection += ["--command-config", str(file)]

    def command(self, tool: str, *args: object) -> list[str]:
        # `kafka-cluster` takes the address after its verb, and the other tools with verbs take it before.
        words = [*args, *self.connection] if tool == "cluster" else [*self.connection, *args]
        return java.command(f"org.apache.kafka.tools.{CLASSES[tool]}", *words)

    def attempt(self, tool: str, *args: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs a tool, which may fail."""
        return subprocess.run(self.command(tool, *args), input=stdin, capture_output=True, text=True, timeout=PATIENCE)

    def run(self, tool: str, *args: object, stdin: str = "") -> str:
        """The output of a tool, which must succeed. Some print an exception, and exit with 0 all the same."""
        done = self.attempt(tool, *args, stdin=stdin)
        printed = done.stdout + done.stderr
        assert done.returncode == 0 and "Exception" not in printed, f"kafka-{tool} {args}:\n{printed}"
        return done.stdout
