"""An elastic topic that a case reshapes itself, at the moments that it chooses."""

import uuid

from kafka.partitioner import murmur2

from harness.rangelog import Rangelog
from wire import EARLIEST, LATEST, Connection

PARTITIONS = range(8)
# Down to a range of one partition on one side, and back to a single range.
RESHAPES = [
    ("split", 0),
    ("split", 1),
    ("split", 3),
    ("merge", 5),
    ("split", 2),
    ("merge", 7),
    ("merge", 8),
    ("merge", 10),
]
KEYS = [f"key-{number}" for number in range(40)]


def partition_of(key: str, partitions: int = len(PARTITIONS)) -> int:
    """As Java's client and native producers choose it."""
    return (murmur2(key.encode()) & 0x7FFFFFFF) % partitions


def create(cluster: Rangelog, partitions: int = len(PARTITIONS), settings: dict[str, object] | None = None) -> str:
    name = f"elastic-{uuid.uuid4().hex[:12]}"
    cluster.create_elastic(name, partitions, {"split.bytes_per_second": -1} | (settings or {}))
    return name


def reshape(cluster: Rangelog, topic: str, verb: str, number: int) -> None:
    cluster.run("topic", verb, topic, "--range", number)


def bounds(node: Connection, topic: str, partition: int) -> tuple[int, int]:
    """A partition's start and end."""
    return node.list_offset(topic, EARLIEST, partition).offset, node.list_offset(topic, LATEST, partition).offset


def write_natively(cluster: Rangelog, topic: str, round: int) -> None:
    """One record for each key, whose value is the key and the round."""
    cluster.produce(topic, [{"key": key, "value": f"{key}/{round}"} for key in KEYS])
