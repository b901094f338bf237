"""kafka-consumer-groups."""

import contextlib
import re
import time
from datetime import UTC, datetime

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, TopicPartition

from harness.waiting import PATIENCE, until
from operating import Operator, table

HOUR_MS = 3_600_000


@pytest.fixture
def operator(cluster):
    return Operator(cluster)


@pytest.fixture
def groups(operator):
    return lambda *args: operator.tools.run("consumer-groups", *args)


@pytest.fixture
def positions(admin, group):
    def fetch():
        [listed] = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]).values()
        return {(it.topic, it.partition): it.offset for it in listed.result(PATIENCE).topic_partitions}

    return fetch


def commit(bootstrap, group, *positions):
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": group})

    def attempt():
        # A fresh Kafka has no coordinator until it has made and loaded the topic of its groups.
        with contextlib.suppress(KafkaException):
            return consumer.commit(offsets=[TopicPartition(*position) for position in positions], asynchronous=False)

    until("they are committed", attempt)
    consumer.close()


def test_a_group_with_a_member_is_listed_and_described_and_not_deleted(
    operator, new_topic, groups, group, new_consumer, poll
):
    topic = new_topic(2)
    operator.produce(topic, [b"record"] * 5)
    consumer = new_consumer({"client.id": "the-member"})
    consumer.subscribe([topic])
    poll(consumer, 5, PATIENCE)
    consumer.commit(offsets=[TopicPartition(topic, 0, 2), TopicPartition(topic, 1, 0)], asynchronous=False)

    assert group in groups("--list").split()
    assert {"GROUP": group, "TYPE": "Classic", "STATE": "Stable"} in table(
        groups("--list", "--state", "stable", "--type")
    )
    rows = table(groups("--describe", "--group", group))
    columns = ["PARTITION", "CURRENT-OFFSET", "LOG-END-OFFSET", "LAG", "CLIENT-ID"]
    assert sorted([row[name] for name in columns] for row in rows) == [
        ["0", "2", "5", "3", "the-member"],
        ["1", "0", "0", "0", "the-member"],
    ]
    [member] = table(groups("--describe", "--group", group, "--members", "--verbose"))
    assert (member["CONSUMER-ID"], member["CURRENT-ASSIGNMENT"]) == (consumer.memberid(), f"{topic}:0,1")
    assert re.search(rf"{group}\s+\S+\s+\(\d\)\s+range\s+Stable\s+1", groups("--describe", "--group", group, "--state"))

    refused = operator.tools.attempt("consumer-groups", "--delete", "--group", group)
    assert "GroupNotEmptyException" in refused.stdout + refused.stderr


def test_every_kind_of_reset(operator, new_topic, groups, group, bootstrap, positions, tmp_path):
    topic = new_topic(2)
    now_ms = int(time.time()) * 1000
    for hours_ago in (5, 3, 1):
        operator.produce(topic, [b"record"] * 3, timestamp=now_ms - hours_ago * HOUR_MS)
    commit(bootstrap, group, (topic, 0, 1))
    four_hours_ago = datetime.fromtimestamp(now_ms // 1000 - 4 * 3600, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    reset = ["--reset-offsets", "--group", group]

    exported = groups(*reset, "--all-topics", "--to-offset", 8, "--dry-run", "--export")
    assert exported.split() == [f"{topic},0,8"] and positions() == {(topic, 0): 1}
    (tmp_path / "plan.csv").write_text(exported.strip())
    for how, offset in [
        (["--to-latest"], 9),
        (["--shift-by", -4], 5),
        (["--to-current"], 5),
        (["--to-earliest"], 0),
        (["--to-offset", 7], 7),
        (["--to-datetime", four_hours_ago], 3),
        (["--by-duration", "PT2H"], 6),
        (["--from-file", tmp_path / "plan.csv"], 8),
    ]:
        [row] = table(groups(*reset, "--topic", f"{topic}:0", *how, "--execute"))
        assert (row["NEW-OFFSET"], positions()) == (str(offset), {(topic, 0): offset}), how


def test_positions_and_then_their_group_are_deleted(new_topic, groups, operator, group, bootstrap, positions, admin):
    topic = new_topic(2)
    commit(bootstrap, group, (topic, 0, 0), (topic, 1, 0))
    assert re.search(
        rf"{topic}\s+0\s+Successful", groups("--delete-offsets", "--group", group, "--topic", f"{topic}:0")
    )
    assert positions() == {(topic, 1): 0}
    assert f"('{group}') was successful" in groups("--delete", "--group", group)
    assert group not in [it.group_id for it in admin.list_consumer_groups().result(PATIENCE).valid]
    missing = operator.tools.attempt("consumer-groups", "--describe", "--group", group)
    assert "GroupIdNotFoundException" in missing.stdout + missing.stderr
