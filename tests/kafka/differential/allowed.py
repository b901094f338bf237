"""The differences that are meant. Each quotes the words with which the manual lists it."""

import re
from typing import Any, NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch

import unsupported
from transactions import raw_batches

from .compare import ABSENT

ANY = object()
# Kafka has no such groups either, and refuses tokens too.
ALIKE = ("StreamsGroupDescribe", "Token")
REFUSED = "|".join(api for api in unsupported.REQUESTS if not api.endswith(ALIKE))
SETTINGS = "CreateTopics|DescribeConfigs"
CHANGE = "IncrementalAlterConfigs"
WIDER = [
    r"(segment|segment\.index|index\.interval|retention)\.bytes",
    r"(retention|segment)\.ms",
    r"min\.insync\.replicas",
]
HEARTBEATS = "(Consumer|Share)GroupHeartbeat"
STARTS = "DescribeShareGroupOffsets"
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


def acquired_records(reply):
    return [
        (record.offset, record.timestamp, record.key, record.value)
        for topic in reply.Responses
        for row in topic.Partitions
        for raw in raw_batches(row.Records)
        for record in DefaultRecordBatch(raw)
        if any(span.FirstOffset <= record.offset <= span.LastOffset for span in row.AcquiredRecords)
    ]


def acquires_alike(exchange):
    return acquired_records(exchange.kafka) == acquired_records(exchange.ours)


ALLOWED = [
    Allowed("An unknown operation in IncrementalAlterConfigs", CHANGE, CODE, -1, when=has_unknown_operation),
    Allowed("An unknown partition in a Fetch", "Fetch", "Responses", ours=ABSENT, when=has_unknown_partition),
    Allowed("An unknown partition in a Fetch", "Fetch", "Responses.Partitions", ABSENT, when=has_unknown_partition),
    Allowed("which of two faults in one row", "CreateTopics", CODE, 38, 37),
    Allowed("which of two faults in one row", "AlterReplicaLogDirs", CODE, 17, 57),
    Allowed("so does a commit with no open transaction", "EndTxn", CODE, 48, 51, when=lambda it: it.version >= 5),
    Allowed(
        "one on a connection that has not seen the transaction",
        "EndTxn",
        CODE,
        0,
        51,
        about="no group added",
        when=lambda it: it.version < 5,
    ),
    Allowed("A static member that returns with other topics", "OffsetDelete", CODE, 86, 0, about="static member"),
    Allowed(
        "Several topics with neither name nor id",
        "DeleteTopics",
        "Responses",
        ours=ABSENT,
        row=r"\(b'(\\x00){16}', \d\)",
    ),
    Allowed("An abort with nothing open has no start time", "DescribeTransactions", ".*StartTimeMs", 1, -1),
    Allowed(
        "A reassignment of no partitions",
        "AlterPartitionReassignments",
        "AllowReplicationFactorChange",
        when=lambda it: not it.request["Topics"],
    ),
    Allowed("listed at Kafka's versions only to be answered at once", REFUSED, ".*"),
    Allowed(
        "Leader epochs are -1 everywhere",
        f"Metadata|ListOffsets|DescribeTopicPartitions|ShareFetch|ShareAcknowledge|{STARTS}",
        ".*LeaderEpoch",
        ours=-1,
    ),
    Allowed("A member of a group that no longer exists", HEARTBEATS, CODE, 69, 25, about="no group"),
    Allowed("Every answer has the assignment", HEARTBEATS, "Assignment", None, about="unchanged"),
    Allowed(
        "The first answer to a share group's member", "ShareGroupHeartbeat", r"Assignment\..*", ABSENT, about="joining"
    ),
    Allowed("need not repeat its instance id", "ConsumerGroupHeartbeat", CODE, 42, 0, about="no instance"),
    Allowed("may commit at any version", "OffsetCommit", CODE, 35, 0, about="new member"),
    Allowed("The member and its epoch are not checked", "OffsetFetch", CODE, 25, 0, about="stranger"),
    Allowed("Only acquired records are sent", "ShareFetch", r".*\.Records", when=acquires_alike),
    Allowed("An offset that was never handed out", "ShareAcknowledge", CODE, 42, 121, about="never handed out"),
    Allowed("A leader that has not changed", "ShareFetch|ShareAcknowledge", r".*\.CurrentLeader\.LeaderId", 0, -1),
    Allowed("The other partitions of a topic", STARTS, r".*\.(StartOffset|Lag)", -1, row="1", about="one moved"),
    Allowed("The other partitions of a topic", STARTS, r".*\.Partitions", ABSENT, row="1", about="one moved"),
    Allowed("A group's setting past Kafka's limits", CHANGE, CODE, 40, 0, about="wider"),
    Allowed("A group's `streams.*` settings", "DescribeConfigs", "Results.Configs", ours=ABSENT, row=r"streams\..*"),
    Allowed(
        "`share.key.ordered` and `share.dead.letter`",
        "DescribeConfigs",
        "Results.Configs",
        ABSENT,
        row=r"share\.(key\.ordered|dead\.letter)",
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
