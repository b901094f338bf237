"""The differences that are meant. Each quotes the words with which the manual lists it."""

import re
from typing import Any, NamedTuple

import unsupported

from .compare import ABSENT

ANY = object()
# Kafka has no such groups either, and refuses tokens too.
ALIKE = ("ConsumerGroupDescribe", "ShareGroupDescribe", "StreamsGroupDescribe", "Token")
REFUSED = "|".join(api for api in unsupported.REQUESTS if not api.endswith(ALIKE))
SETTINGS = "CreateTopics|DescribeConfigs"
CHANGE = "IncrementalAlterConfigs"
WIDER = [
    r"(segment|segment\.index|index\.interval|retention)\.bytes",
    r"(retention|segment)\.ms",
    r"min\.insync\.replicas",
]
CODE = r"(.*\.)?ErrorCode"


class Allowed(NamedTuple):
    """`api`, `field`, `row` and `about` are patterns. `row` is for the innermost, and `when` is given the exchange."""

    words: str
    api: str
    field: str
    kafka: Any = ANY
    ours: Any = ANY
    row: str = ".*"
    about: str = ".*"
    when: Any = lambda _: True

    def covers(self, exchange, difference):
        row = str(difference.rows[-1]) if difference.rows else ""
        texts = [
            (self.api, exchange.api),
            (self.field, difference.field),
            (self.row, row),
            (self.about, exchange.about),
        ]
        return (
            all(re.fullmatch(pattern, text) for pattern, text in texts)
            and self.kafka in (ANY, difference.kafka)
            and self.ours in (ANY, difference.ours)
            and self.when(exchange)
        )


def is_rebalancing(exchange):
    return any(group.GroupState.endswith("Rebalance") for group in exchange.kafka.Groups)


def has_unknown_operation(exchange):
    return "'ConfigOperation': 9" in str(exchange.request)


def has_unknown_partition(exchange):
    return any(row.ErrorCode == 3 for topic in exchange.kafka.Responses for row in topic.Partitions)


ALLOWED = [
    Allowed("An unknown operation in IncrementalAlterConfigs", CHANGE, CODE, -1, when=has_unknown_operation),
    Allowed("An unknown partition in a Fetch", "Fetch", "Responses", ours=ABSENT, when=has_unknown_partition),
    Allowed("An unknown partition in a Fetch", "Fetch", "Responses.Partitions", ABSENT, when=has_unknown_partition),
    Allowed("which of two faults in one row", "CreateTopics", CODE, 38, 37),
    Allowed("which of two faults in one row", "AlterReplicaLogDirs", CODE, 17, 57),
    Allowed("so does a commit with no open transaction", "EndTxn", CODE, 48, 51, when=lambda it: it.version >= 5),
    Allowed("An abort with nothing open has no start time", "DescribeTransactions", ".*StartTimeMs", 1, -1),
    Allowed(
        "A reassignment of no partitions",
        "AlterPartitionReassignments",
        "AllowReplicationFactorChange",
        when=lambda it: not it.request["Topics"],
    ),
    Allowed("listed at Kafka's versions only to be answered at once", REFUSED, ".*"),
    Allowed(
        "Leader epochs are -1 everywhere", "Metadata|ListOffsets|DescribeTopicPartitions", ".*LeaderEpoch", ours=-1
    ),
    Allowed("Versions that Kafka 4 has dropped", "ApiVersions", "ApiKeys.MinVersion", ours=0, row="2|8|9|19|20|32|35"),
    Allowed("The only feature flags are", "ApiVersions", "(Supported|Finalized)Features(Epoch)?"),
    Allowed("Versions 0 to 2 are refused", "Produce", "ErrorCode", "closed", when=lambda it: it.version < 3),
    Allowed("A batch that is wrong in itself", "Produce", CODE, -1, 87, about="not gzip|unknown codec"),
    Allowed("A batch that is wrong in itself", "Produce", CODE, 2, 87, about="future magic"),
    Allowed("A batch that is wrong in itself", "Produce", CODE, 53, 87, about="transactional"),
    Allowed("claims to have the broker's time", "Produce", CODE, 0, 87, about="claims append time"),
    Allowed("Is of a producer that the partition", "Produce", CODE, 0, 59, about="unknown producer"),
    Allowed("Neither has a limit by default", "Produce", CODE, 32, 0, about="dated tomorrow"),
    Allowed("A retry of a stored batch is answered with no time", "Produce", ".*LogAppendTimeMs", 1, -1, about="retry"),
    Allowed("A partition that ListOffsets names twice", "ListOffsets", CODE, 42, about="twice"),
    Allowed("A partition that ListOffsets names twice", "ListOffsets", "Topics.Partitions", ABSENT, about="twice"),
    Allowed("Every epoch ends where", "OffsetForLeaderEpoch", ".*(LeaderEpoch|EndOffset)", -1, about="epoch 9"),
    Allowed("A topic that it creates is in the same response", "Metadata", CODE, 3, 0, about="new topic"),
    Allowed(
        "A new topic that is only validated",
        "CreateTopics",
        "Topics.TopicId",
        ours=bytes(16),
        when=lambda it: it.request.get("validateOnly"),
    ),
    Allowed("A resource that a change names twice", CHANGE, "Responses", ours=ABSENT, row=r"\(.*, 1\)"),
    Allowed("Rangelog's own, for queues", SETTINGS, r".*\.Configs", ABSENT, row=r"queue\.max_attempts"),
    Allowed(
        "Settings that Kafka 4 has dropped",
        SETTINGS,
        r".*\.Configs",
        ABSENT,
        row=r"message\.(downconversion\.enable|format\.version|timestamp\.difference\.max\.ms)",
    ),
    Allowed("256 MiB by default", SETTINGS, r".*\.Value", "1073741824", "268435456", r"segment\.bytes"),
    Allowed("64 KiB to 4 GiB", SETTINGS, r".*\.ConfigType", 3, 5, r"segment\.bytes"),
    Allowed("6 hours by default", SETTINGS, r".*\.Value", "604800000", "21600000", r"segment\.ms"),
    Allowed("8 MiB by default", SETTINGS, r".*\.Value", "1048588", "8388608", r"max\.message\.bytes"),
    Allowed(
        "Neither has a limit by default", SETTINGS, r".*\.Value", "3600000", row=r"message\.timestamp\.after\.max\.ms"
    ),
    Allowed("every write is synced before", SETTINGS, r".*\.Value", str(2**63 - 1), row=r"flush\.(ms|messages)"),
    Allowed("A majority always syncs a write", SETTINGS, r".*\.ConfigSource", ours=5, row=r"min\.insync\.replicas"),
    Allowed("a setting's only synonym is itself", "DescribeConfigs", r".*\.Synonyms(\.Source)?"),
    Allowed(
        "A node's other settings are given when it starts",
        "DescribeConfigs",
        r".*\.(ReadOnly|ConfigSource)",
        about="broker",
    ),
    Allowed(
        "a rebalance that starts again", "DescribeGroups", "Groups.Members.MemberAssignment", b"", when=is_rebalancing
    ),
    Allowed(
        "Offsets are indexes in its log",
        "DescribeQuorum",
        r".*\.(LeaderEpoch|HighWatermark|LogEndOffset|ReplicaDirectoryId)",
    ),
    Allowed("the endpoints are the nodes' peer addresses", "DescribeQuorum", "Nodes.Listeners"),
    Allowed("A value past the range of Kafka's", CHANGE, CODE, 40, 0, about=f"({'|'.join(WIDER)})=({2**31}|{2**63})"),
    Allowed("A value past the range of Kafka's", CHANGE, CODE, 40, 0, about=r"compression\.gzip\.level=0"),
    Allowed("any text as a list of throttled replicas", CHANGE, CODE, 40, 0, about=r".*\.throttled\.replicas=.*"),
    Allowed("128 B to 32 MiB", CHANGE, CODE, 0, 40, about=r"max\.message\.bytes=[01]"),
    Allowed("Only -1 means no limit", CHANGE, CODE, 0, 40, about=r"retention\.bytes=-2"),
    Allowed("recover` accepts a loss", CHANGE, CODE, 0, 40, about=r"unclean\.leader\.election\.enable=true"),
]


def allowance(exchange, difference):
    return next((it for it in ALLOWED if it.covers(exchange, difference)), None)
