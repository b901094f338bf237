"""A cluster of Apache Kafka's brokers, each of which is a controller too."""

import functools
import subprocess
from pathlib import Path

from confluent_kafka.admin import AdminClient

from . import java
from .cluster import ADMINISTRATOR, Cluster
from .waiting import PATIENCE

CLUSTER_ID = "UmFuZ2Vsb2cncyBqdWRnZQ"
SCRAM = ("SCRAM-SHA-512", "SCRAM-SHA-256")
LISTENERS = ("kafka", "peer", "controller")


class Kafka(Cluster):
    broker = "kafka"

    def prepare(self, node: int) -> list[str]:
        properties = self._properties(node) | self._security() | self.settings
        file = java.write_properties(self.home / f"node{node}.properties", properties)
        if not (self.directory(node) / "meta.properties").exists():
            user = f"[name={ADMINISTRATOR.user},password={ADMINISTRATOR.password}]"
            users = [f"--add-scram={mechanism}={user}" for mechanism in SCRAM if self.authority]
            formatting = java.command("kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", file, *users)
            subprocess.run(formatting, check=True, stdout=subprocess.DEVNULL, timeout=PATIENCE)
        return java.command("kafka.Kafka", file, log_level="info")

    def is_ready(self, output: str) -> bool:
        return "Kafka Server started" in output

    def is_whole(self) -> bool:
        metadata = AdminClient({**self.librdkafka_settings(), "log_level": 0}).list_topics(timeout=PATIENCE)
        partitions = (it for topic in metadata.topics.values() for it in topic.partitions.values())
        return len(metadata.brokers) == len(self.nodes) and all(len(it.isrs) == len(it.replicas) for it in partitions)

    def _properties(self, node: int) -> dict[str, object]:
        """Topics are replicated as Rangelog's are by default, so that both brokers promise the same."""
        replicas = min(3, len(self.nodes))
        majority = replicas // 2 + 1
        protocol = "SASL_SSL" if self.authority else "PLAINTEXT"
        return {
            "node.id": node,
            "log.dirs": self.directory(node),
            "process.roles": "broker,controller",
            "listeners": ",".join(f"{name.upper()}://{self.address(name, node)}" for name in LISTENERS),
            "listener.security.protocol.map": f"KAFKA:{protocol},PEER:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "PEER",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{it}@{self.address('controller', it)}" for it in self.nodes),
            "default.replication.factor": replicas,
            "min.insync.replicas": majority,
            "offsets.topic.num.partitions": 4,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.num.partitions": 4,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": majority,
            "share.coordinator.state.topic.num.partitions": 4,
            "share.coordinator.state.topic.replication.factor": replicas,
            "share.coordinator.state.topic.min.isr": majority,
            "group.initial.rebalance.delay.ms": 0,
            # A case may then give its group the quick settings that Rangelog allows.
            **{f"group.{kind}.min.heartbeat.interval.ms": 100 for kind in ("consumer", "share")},
            **{f"group.{kind}.min.session.timeout.ms": 1000 for kind in ("consumer", "share")},
            "group.share.min.record.lock.duration.ms": 1000,
        }

    def _security(self) -> dict[str, object]:
        if not self.authority:
            return {}
        module = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self._key_store,
            "sasl.enabled.mechanisms": ",".join(SCRAM),
            **{f"listener.name.kafka.{mechanism.lower()}.sasl.jaas.config": module for mechanism in SCRAM},
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            # Only the nodes themselves are anonymous.
            "super.users": f"User:{ADMINISTRATOR.user};User:ANONYMOUS",
        }

    @functools.cached_property
    def _key_store(self) -> Path:
        assert self.authority
        identity = self.authority.issue("node")
        store = self.home / "node.keystore"
        store.write_text(identity.key.read_text() + identity.certificate.read_text())
        return store
