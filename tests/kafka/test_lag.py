"""`kafka-consumer-groups`, `rangelog group describe` and the metric agree on a lag: the number of unread records."""

import pytest
from confluent_kafka import TopicPartition

import elastic
from harness.tools import Tools
from harness.waiting import until
from operating import table
from wire import EARLIEST, LATEST, batch

pytestmark = [pytest.mark.rangelog_only("its commands and metrics"), pytest.mark.elastic_too]


@pytest.fixture
def assert_lag(cluster, node, group):
    def by_kafkas_tool(topic):
        """It gives no lag for a partition without a commit, where all is unread."""
        rows = table(Tools(cluster).run("consumer-groups", "--describe", "--group", group))
        lags = {int(row["PARTITION"]): int(row["LAG"]) for row in rows}
        others = node.metadata([topic]).topics[topic][1].keys() - lags.keys()
        ends = sum(node.list_offset(topic, LATEST, it).offset for it in others)
        return sum(lags.values()) + ends - sum(node.list_offset(topic, EARLIEST, it).offset for it in others)

    def check(topic, unread, with_tool=False):
        assert sum(row["lag"] for row in cluster.ask("group", "describe", group)["ranges"]) == unread
        until(f"the metric is {unread}", lambda: cluster.metric("rangelog_group_lag", group=group) == [unread], 20)
        assert not with_tool or by_kafkas_tool(topic) == unread

    return check


@pytest.fixture
def commit(new_consumer):
    consumer = new_consumer()

    def send(topic, offsets):
        consumer.commit(offsets=[TopicPartition(topic, *it) for it in offsets.items()], asynchronous=False)

    return send


def test_a_consumer_that_has_finished_one_partition_leaves_all_the_others_unread(
    cluster, new_topic, new_consumer, poll, assert_lag
):
    topic = new_topic(64)
    keys = [f"key-{number}" for number in range(6400)]
    cluster.produce(topic, [{"key": key, "value": "v"} for key in keys])
    # Its last record is the last that was written, so the commit is at the very end of an elastic topic's range.
    partition = elastic.partition_of(keys[-1], 64)
    count = sum(elastic.partition_of(key, 64) == partition for key in keys)

    consumer = new_consumer()
    consumer.assign([TopicPartition(topic, partition, 0)])
    consumer.commit(poll(consumer, count)[-1], asynchronous=False)

    assert_lag(topic, len(keys) - count, with_tool=True)


def test_the_lag_follows_commits_and_deletions_down_to_zero(node, new_topic, commit, assert_lag):
    topic = new_topic(8)
    # Partition N has 3 N records, so the first has none.
    for partition in [*range(1, 8)] * 3:
        assert node.produce(topic, batch([b"v"] * partition), partition).error == 0

    commit(topic, {2: 1, 5: 15, 7: 10})
    assert_lag(topic, 84 - 26)
    # What is deleted will never be read, whether its partition has a commit or not.
    assert [node.delete_records(topic, 4, partition) for partition in (2, 3, 7)] == [(0, 4)] * 3
    assert_lag(topic, 84 - 26 - 3 - 4)
    commit(topic, {partition: 3 * partition for partition in range(8)} | {2: 4, 6: 7})
    assert_lag(topic, 2 + 11, with_tool=True)
    commit(topic, {2: 6, 6: 18})
    assert_lag(topic, 0)
    assert node.produce(topic, batch([b"v"])).error == 0
    assert_lag(topic, 1)


def test_a_native_groups_lag_is_the_same_to_kafkas_tool(cluster, new_topic, topics, group, assert_lag):
    topic = new_topic(8)
    for round in range(3):
        elastic.write_natively(cluster, topic, round)
        topics.await_change()

    assert len(cluster.consume(topic, "--group", group, "--count", 53)) == 53

    assert_lag(topic, 3 * len(elastic.KEYS) - 53, with_tool=True)
