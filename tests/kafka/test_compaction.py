"""What compaction leaves of a topic, and the settings and refusals that come with it."""

import gzip
import signal

import pytest
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, KafkaError

import compacted
import specs
import wire
from compacted import APPEND, CODECS, COMPACT, DELETE, EAGER, SET, SUBTRACT, Log, lasting, latest
from elastic import bounds
from harness import reading
from harness.waiting import until

pytestmark = pytest.mark.any_node

HOUR_MS = 3_600_000
NEWEST = -3


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory):
    yield from compacted.clusters(tmp_path_factory)


@pytest.fixture
def new_log(cluster, node, new_topic):
    return lambda settings=COMPACT, partitions=1: Log(cluster, node, new_topic(partitions, config=settings))


def write_rounds(log, partition=0, codec="none"):
    """Cleaning these leaves gaps at the start, and at the start, middle and end of batches, and takes whole batches."""
    for keys in ["ab", "acdbe", "ab", "fagb", "b", "ahb", "bb"]:
        first = log.end(partition)
        log.write([(key, f"{key}-{partition}-{first + index}") for index, key in enumerate(keys)], partition, codec)


def policy_of(node, topic):
    asked = {"ResourceType": compacted.TOPIC, "ResourceName": topic, "ConfigurationKeys": ["cleanup.policy"]}
    return node.ask("DescribeConfigs", 4, Resources=[asked]).Results[0].Configs[0].Value


@pytest.mark.elastic_too
def test_each_keys_last_record_stays_as_it_was_in_every_codec(node, new_log):
    log = new_log(partitions=len(CODECS))
    for partition, codec in enumerate(CODECS):
        write_rounds(log, partition, codec)

    log.compact()

    for partition in range(len(CODECS)):
        assert bounds(node, log.topic, partition) == (0, log.end(partition))
        offsets = (it.offset for it in latest(log.written) if it.partition == partition)
        batches = (it for offset in offsets for it in wire.batches(node.fetch(log.topic, offset, partition).records))
        assert {it.codec for it in batches} == {partition}


def test_keys_are_compared_whole_and_an_empty_key_or_value_is_like_any_other(new_log):
    log = new_log(COMPACT | {"delete.retention.ms": 0})
    keys = ["", "k", "k\0", "k" * 5000 + "1", "k" * 5000 + "2"]
    for value in ["old", ""]:
        log.write([(key, value) for key in keys])
    log.compact()
    # A tombstone would go in the second pass.
    log.write([("another", "old"), ("another", "new")])
    log.compact()


@pytest.mark.elastic_too
def test_survivors_keep_the_time_at_which_they_were_appended(cluster, new_log):
    log = new_log(COMPACT | {"message.timestamp.type": "LogAppendTime"}, partitions=2)
    write_rounds(log, 0)
    write_rounds(log, 1, "lz4")
    log.written = log.stored()
    assert len({it.timestamp for it in latest(log.written)}) > 2

    log.compact()

    assert {it.timestamp()[0] for it in reading.messages(cluster, log.topic)} == {TIMESTAMP_LOG_APPEND_TIME}


@pytest.mark.elastic_too
def test_a_search_by_time_finds_only_survivors(node, new_log):
    log = new_log()
    write_rounds(log, codec="gzip")
    log.compact()

    survivors = latest(log.written)
    for time in sorted({it.timestamp + later for it in log.written for later in (0, 1)}):
        expected = next(((0, it.timestamp, it.offset) for it in survivors if it.timestamp >= time), (0, -1, -1))
        assert node.list_offset(log.topic, time) == expected
    asked = [{"Name": log.topic, "Partitions": [{"Timestamp": NEWEST}]}]
    [row] = node.ask("ListOffsets", 7, ReplicaId=-1, Topics=asked).Topics[0].Partitions
    newest = max(survivors, key=lambda it: it.timestamp)
    assert (row.Timestamp, row.Offset) == (newest.timestamp, newest.offset)


@pytest.mark.elastic_too
def test_a_tombstone_outlasts_its_key_by_its_retention_and_then_goes(node, new_log):
    log = new_log()
    write_rounds(log)
    log.write([("a", None), ("c", None), ("never written", None), ("d", None), ("d", "back again")])
    log.compact()
    log.write([("e", "after another pass")])
    log.compact()

    brief = new_log(COMPACT | {"delete.retention.ms": 100})
    write_rounds(brief)
    brief.write([("a", None), ("c", None), ("never written", None), ("d", None), ("d", "back again")])
    brief.alter(EAGER)

    def have_tombstones_gone(found):
        if found == lasting(brief.written):
            return True
        # Kafka begins another pass only when there is something new to clean.
        if brief.cluster.broker == "kafka" and found == latest(brief.written):
            brief.write([("e", "for another pass")])

    compacted.until_cleaned(brief.cluster, node, brief.topic, have_tombstones_gone)
    assert bounds(node, brief.topic, 0) == (0, brief.end())


def test_retention_applies_only_while_the_policy_has_delete(node, new_log):
    log = new_log(COMPACT | {"retention.ms": 1, "retention.bytes": 1})
    both = new_log({"cleanup.policy": "compact,delete"})
    for each in (log, both):
        write_rounds(each)
        each.compact()

    both.alter({"retention.ms": 1})
    until("all has expired", lambda: bounds(node, both.topic, 0) == (both.end(), both.end()))
    assert log.stored() == latest(log.written)

    log.alter({"cleanup.policy": "delete"})
    until("all has expired", lambda: bounds(node, log.topic, 0) == (log.end(), log.end()))


def await_a_pass(new_log):
    """For a case that expects a topic to be left alone. By the end, a topic that was written later is clean."""
    later = new_log()
    write_rounds(later)
    later.compact()


@pytest.mark.elastic_too
def test_the_policy_of_a_live_topic_changes_both_ways(node, new_log, soon):
    log = new_log({})
    write_rounds(log)
    log.alter(COMPACT)
    log.compact()
    survivors = latest(log.written)
    assert node.produce(log.topic, wire.batch([b"no key"])).error == KafkaError.INVALID_RECORD

    log.alter({"cleanup.policy": "delete"})
    soon(lambda: policy_of(node, log.topic) == "delete")
    written_before = len(log.written)
    write_rounds(log)
    log.write([(None, "no key")])
    log.until_it_holds(survivors + log.written[written_before:])
    await_a_pass(new_log)
    assert log.stored() == survivors + log.written[written_before:]


@pytest.mark.rangelog_only("Kafka's cleaner drops them")
def test_records_without_keys_from_before_the_change_of_policy_are_kept(new_log):
    log = new_log({})
    log.write([(None, "first"), ("a", "old"), (None, "second"), (None, None), ("a", "new")])
    log.alter(COMPACT | EAGER)
    log.until_it_holds([it for it in log.written if it.value != "old"])


def test_records_younger_than_the_least_lag_are_left_alone(new_log):
    log = new_log(COMPACT | EAGER | {"min.compaction.lag.ms": HOUR_MS})
    write_rounds(log)
    log.until_it_holds(log.written)
    await_a_pass(new_log)
    assert log.stored() == log.written

    log.alter({"min.compaction.lag.ms": 500})
    log.until_it_holds(latest(log.written))


def test_the_greatest_lag_rolls_and_cleans_a_topic_that_is_not_dirty_enough(new_log):
    log = new_log(COMPACT | {"min.cleanable.dirty.ratio": 1, "max.compaction.lag.ms": 300})
    for _ in range(2):
        write_rounds(log)
        log.until_it_holds(latest(log.written))


@pytest.mark.elastic_too
@pytest.mark.parametrize("policy", ["compact", "delete,compact"])
def test_a_batch_is_refused_whole_and_each_record_without_a_key_is_named(node, new_topic, policy):
    topic = new_topic(config={"cleanup.policy": policy})
    plain = wire.batch([b"v"] * 4, keys=[b"a", None, b"", None])
    for batch in (plain, specs.with_body(plain, CODECS.index("gzip"), gzip.compress(plain[61:]))):
        data = [{"Name": topic, "PartitionData": [{"Records": batch}]}]
        [row] = node.ask("Produce", 9, Acks=-1, TimeoutMs=10_000, TopicData=data).Responses[0].PartitionResponses
        assert (row.ErrorCode, row.BaseOffset) == (KafkaError.INVALID_RECORD, -1)
        assert [it.BatchIndex for it in row.RecordErrors] == [1, 3]
        assert all("key" in it.BatchIndexErrorMessage for it in row.RecordErrors)
        assert node.produce(topic, batch).error == KafkaError.INVALID_RECORD
    assert bounds(node, topic, 0) == (0, 0)


@pytest.mark.elastic_too
def test_records_can_be_deleted_only_if_the_policy_has_delete(node, new_log, soon):
    log = new_log()
    write_rounds(log)
    log.compact()
    assert node.delete_records(log.topic, 8) == (KafkaError.POLICY_VIOLATION, -1)
    assert bounds(node, log.topic, 0) == (0, log.end())

    log.alter({"cleanup.policy": "compact,delete"})
    assert 8 not in [it.offset for it in latest(log.written)], "the new start is in a gap"
    soon(lambda: node.delete_records(log.topic, 8) == (0, 8))
    assert bounds(node, log.topic, 0) == (8, log.end())
    assert node.fetch(log.topic, 8).error == 0
    assert log.stored() == [it for it in latest(log.written) if it.offset >= 8]


@pytest.mark.parametrize(
    ("before", "operation", "value", "after"),
    [
        (None, SET, "compact", "compact"),
        (None, SET, "compact,delete", "compact,delete"),
        (None, SET, " delete , compact", "delete,compact"),
        (None, SET, "compact,compact", "compact"),
        (None, SET, "", ""),
        (None, SET, "Compact", None),
        (None, SET, "compact,", None),
        (None, SET, "compact,burn", None),
        (None, SET, "[compact]", None),
        (None, APPEND, "compact", "delete,compact"),
        (None, APPEND, "burn", None),
        (None, SUBTRACT, "delete", ""),
        ("compact", APPEND, "delete", "compact,delete"),
        ("compact", APPEND, "compact", "compact"),
        ("compact", APPEND, "delete,compact", "compact,delete"),
        ("compact", SUBTRACT, "delete", "compact"),
        ("compact", SUBTRACT, "burn", "compact"),
        ("compact,delete", SUBTRACT, "delete", "compact"),
        ("compact,delete", SUBTRACT, "compact", "delete"),
        ("compact,delete", SUBTRACT, "delete,compact", ""),
        ("compact", DELETE, "", "delete"),
    ],
)
def test_the_policy_is_a_list(node, new_topic, soon, before, operation, value, after):
    topic = new_topic(config={"cleanup.policy": before} if before else {})
    error = compacted.alter(node, topic, {"cleanup.policy": value}, operation)
    assert error == (KafkaError.INVALID_CONFIG if after is None else 0)
    soon(lambda: policy_of(node, topic) == ("delete" if after is None else after))


def test_with_an_empty_policy_nothing_is_ever_removed(node, new_log):
    log = new_log(EAGER | {"cleanup.policy": "", "retention.ms": 1})
    write_rounds(log)
    log.write([(None, "no key")])
    log.until_it_holds(log.written)
    await_a_pass(new_log)
    assert log.stored() == log.written
    assert node.delete_records(log.topic, 1) == (0, 1)


def test_the_least_lag_may_not_be_above_the_greatest(node, new_topic, group):
    crossed = {"min.compaction.lag.ms": "2000", "max.compaction.lag.ms": "1000"}
    settings = [{"Name": name, "Value": value} for name, value in (COMPACT | crossed).items()]
    wanted = {"Name": group, "NumPartitions": 1, "ReplicationFactor": -1, "Configs": settings}
    [row] = node.ask("CreateTopics", 7, Topics=[wanted], timeoutMs=10_000).Topics
    assert row.ErrorCode == KafkaError.INVALID_CONFIG and all(name in row.ErrorMessage for name in crossed)

    topic = new_topic(config=COMPACT | {"max.compaction.lag.ms": 1000})
    assert compacted.alter(node, topic, {"min.compaction.lag.ms": 1001}) == KafkaError.INVALID_CONFIG
    assert compacted.alter(node, topic, {"min.compaction.lag.ms": 1000}) == 0
    assert compacted.alter(node, topic, {"max.compaction.lag.ms": 999}) == KafkaError.INVALID_CONFIG
    assert compacted.alter(node, topic, {"min.compaction.lag.ms": 3000, "max.compaction.lag.ms": 4000}) == 0


@pytest.mark.elastic_too
def test_a_producer_is_remembered_after_its_records_are_cleaned_away_and_the_nodes_restart(own_cluster, size, topics):
    cluster = own_cluster(size, **compacted.PROMPT_CLEANERS)

    def connect():
        node = specs.Connection(*cluster.address("kafka", 1).rsplit(":", 1))
        until("the partition is served", lambda: node.list_offset("accounts", wire.LATEST).error == 0)
        return node

    cluster.start(cluster.nodes)
    topics.create(cluster, "accounts", 1, COMPACT)
    early = Log(cluster, connect(), "accounts")
    batches = [early.write([("a", "early"), ("b", "early")]) for _ in range(3)]
    late = Log(cluster, early.node, "accounts")
    late.write([("a", "late"), ("b", "late")])
    late.compact()

    for node in cluster.nodes:
        cluster.stop(node, signal.SIGKILL)
    cluster.start(cluster.nodes)

    early.node = connect()
    assert early.node.produce("accounts", batches[2]) == (0, 4)
    # Kafka's snapshots have only the last batch of each producer.
    if cluster.broker == "rangelog":
        assert [early.node.produce("accounts", it) for it in batches[:2]] == [(0, 0), (0, 2)]
    skipping = wire.batch([b"v"], producer=early.producer, epoch=0, sequence=7, keys=[b"c"])
    assert early.node.produce("accounts", skipping).error == KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER
    early.write([("c", "early")])
    assert early.stored() == [*late.written, early.written[-1]]
