"""What a topic holds, as librdkafka reads it."""

import contextlib
import time
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from .cluster import Cluster
from .drivers import Record
from .waiting import PATIENCE


def messages(cluster: Cluster, topic: str, isolation: str = "read_committed") -> list[Any]:
    """All of them, by partition and then in the order in which they came."""
    settings = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True, "check.crcs": True}
    settings["isolation.level"] = isolation
    # The end of a partition is reported only when a fetch has waited in vain.
    consumer: Any = Consumer({**cluster.librdkafka_settings(), **settings, "fetch.wait.max.ms": 10, "log_level": 0})
    found = []
    with contextlib.closing(consumer):
        unfinished = set(consumer.list_topics(topic, PATIENCE).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, it, OFFSET_BEGINNING) for it in unfinished])
        deadline = time.monotonic() + PATIENCE
        while unfinished:
            assert time.monotonic() < deadline, f"cannot read partitions {unfinished} of {topic} to their ends"
            for message in consumer.consume(10_000, 0.05):
                if not message.error():
                    found.append(message)
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
    return sorted(found, key=lambda it: it.partition())


def stored(cluster: Cluster, topic: str) -> list[Record]:
    return [Record(it.value().decode(), it.partition(), it.offset()) for it in messages(cluster, topic)]
