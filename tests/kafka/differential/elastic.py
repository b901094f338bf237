"""A sequence whose topics are elastic in Rangelog, and split and merge while they are compared with Kafka's."""

from harness.topics import elastic_partitions

from . import groups, records
from .sequence import Sequence


class ElasticSequence(Sequence):
    def __init__(self, pair, seed, cluster, topics):
        super().__init__(pair, seed)
        self.cluster = cluster
        self.elastic = topics

    def steps(self):
        """The others make topics through Kafka's protocol, add partitions or compare placements and settings."""
        return [it for it in super().steps() if it.__module__ in (records.__name__, groups.__name__)]

    def create(self, topic, partitions=1, settings=None):
        configs = [{"Name": name, "Value": value} for name, value in (settings or {}).items()]
        wanted = {"Name": topic, "NumPartitions": elastic_partitions(partitions), "ReplicationFactor": 1}
        self.pair.kafka.ask("CreateTopics", 7, Topics=[wanted | {"Configs": configs}], timeoutMs=60_000)
        self.elastic.create(self.cluster, topic, partitions, settings or {})
        self.pair.settle()
        self.learn_topic_ids([topic])
        return topic
