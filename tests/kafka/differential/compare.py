"""Finds where two replies differ, leaving aside what no two brokers would agree on."""

import collections
import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

ABSENT = "absent"
# The protocol gives rows no order, so they are matched by these fields.
IDENTITY = (
    *("ApiKey", "GroupId", "Key", "MemberId", "NodeId", "BrokerId", "ReplicaId", "ResourceName"),
    *("Name", "Topic", "TopicName", "TopicId", "Index", "Partition", "PartitionIndex", "PartitionId"),
    *("TransactionalId", "User", "Mechanism", "Feature", "Entity"),
)
# Words for people, and what depends on the machine.
IGNORED = {
    "ErrorMessage",
    "Documentation",
    "Port",
    "LogDir",
    "PartitionSize",
    "TotalBytes",
    "UsableBytes",
    "ThrottleTimeMs",
}
# Of a clock's reading, a new id or an epoch in a group, only whether there is one can be compared.
SIGN_ONLY = {"LogAppendTimeMs", "ProducerId", "TransactionStartTimeMs", "LastFetchTimestamp", "LastCaughtUpTimestamp"}
SIGN_ONLY |= {"MemberEpoch", "GroupEpoch", "AssignmentEpoch"}
PARTITIONS = ("Partitions", "PartitionResponses", "PartitionResult")
# Beside an error, clients read nothing else.
READ_DESPITE_AN_ERROR = {"MemberId"}


class Difference(NamedTuple):
    """`field` is a path such as `Topics.Partitions.ErrorCode`, and `rows` has the identity of each row on the way."""

    field: str
    rows: tuple
    kafka: Any
    ours: Any


def differences(kafka, ours, field="", rows=()):
    if isinstance(kafka, SimpleNamespace) and isinstance(ours, SimpleNamespace):
        for name in compared_fields(kafka, ours):
            values = (normal(name, getattr(it, name, ABSENT)) for it in (kafka, ours))
            yield from differences(*values, f"{field}.{name}".lstrip("."), rows)
    elif is_table(kafka) and is_table(ours):
        kafkas, our_rows = by_identity(kafka), by_identity(ours)
        for key in kafkas | our_rows:
            yield from differences(kafkas.get(key, ABSENT), our_rows.get(key, ABSENT), field, (*rows, key))
    elif kafka != ours:
        yield Difference(field, rows, kafka, ours)


def compared_fields(kafka, ours):
    names = [name for name in vars(kafka) | vars(ours) if name not in IGNORED]
    codes = {getattr(it, "ErrorCode", 0) for it in (kafka, ours)}
    if len(codes) > 1:
        return ["ErrorCode"]
    return names if codes == {0} else [name for name in names if name in READ_DESPITE_AN_ERROR]


def normal(name, value):
    if name in SIGN_ONLY and value != ABSENT:
        return min(value, 1)
    if name == "Records":
        return without_leader_epochs(value or b"")
    if name == "Partitions" and isinstance(value, list) and not is_table(value):
        return sorted(value)
    if is_table(value):
        # Kafka mostly leaves out a topic that was named with no partitions.
        return [
            row for row in value if all(getattr(row, it, None) != [] for it in PARTITIONS) or hasattr(row, "ErrorCode")
        ]
    if name == "SubscribedTopicRegex":
        return value or None
    # To every client, a null list is an empty one.
    return [] if value is None and name in ("AbortedTransactions", "Configs") else value


def without_leader_epochs(records):
    """The whole batches. Kafka may cut the last one short, and clients drop that."""
    batches = []
    while len(records) >= 12 and len(records) >= (size := 12 + struct.unpack_from(">i", records, 8)[0]):
        batches.append(records[:12] + records[16:size])
        records = records[size:]
    return batches


def is_table(value):
    return isinstance(value, list) and all(isinstance(row, SimpleNamespace) for row in value)


def by_identity(table):
    """A row's key is its first field of identity that is set, and a count if an earlier row had the same."""
    seen, keyed = collections.Counter(), {}
    for row in table:
        values = (getattr(row, name) for name in IDENTITY if hasattr(row, name))
        key = next((str(it) if isinstance(it, list) else it for it in values if it is not None), None)
        keyed[(key, seen[key]) if seen[key] else key] = row
        seen[key] += 1
    return keyed
