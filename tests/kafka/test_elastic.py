"""Real clients on an elastic topic, while it splits and merges. `test_elastic_requests.py` has the exact requests."""

import collections
import contextlib
import time

import pytest
from confluent_kafka import KafkaException, Producer, TopicPartition
from confluent_kafka.admin import ConfigResource, NewPartitions

import elastic
from elastic import KEYS, PARTITIONS, RESHAPES, partition_of, reshape, write_natively
from harness import reading
from harness.drivers import Driver
from harness.waiting import PATIENCE, meanwhile, until
from test_groups import partitions
from wire import batch

pytestmark = pytest.mark.rangelog_only("elastic topics")

POLICY_VIOLATION = 44
REFUSAL_SECONDS = 0.5


@pytest.fixture
def topic(cluster):
    return elastic.create(cluster)


def rounds_by_key(values):
    rounds = collections.defaultdict(list)
    for key, round in (value.split("/") for value in values):
        rounds[key].append(int(round))
    return dict(rounds)


def test_mixed_writers_and_readers_keep_each_keys_order_and_no_member_is_disturbed(
    cluster, bootstrap, topic, new_consumer, eventually
):
    members = [new_consumer({"fetch.wait.max.ms": 50}) for _ in range(2)]
    read = []
    revoked = []
    for member in members:
        member.subscribe([topic], on_revoke=lambda _, lost: revoked.extend(lost))

    def consume():
        for member in members:
            read.extend(member.consume(500, 0.005))
        return len(read)

    eventually(lambda: consume() == 0 and all(member.assignment() for member in members))
    revoked.clear()
    settings = {"enable.idempotence": True, "partitioner": "murmur2", "linger.ms": 1, "compression.type": "lz4"}
    producer = Producer({"bootstrap.servers": bootstrap, **settings})
    reports = []
    rounds = 0

    def write_through_kafka():
        nonlocal rounds
        if len(producer) < 10 * len(KEYS):
            for key in KEYS:
                producer.produce(topic, f"{key}/{rounds}", key, on_delivery=lambda *report: reports.append(report))
            rounds += 1
        producer.poll(0)
        consume()

    for change in RESHAPES:
        write_through_kafka()
        meanwhile(write_through_kafka, reshape, cluster, topic, *change)
        assert producer.flush(PATIENCE) == 0
        write_natively(cluster, topic, rounds)
        rounds += 1
    eventually(lambda: consume() >= rounds * len(KEYS))

    expected = {key: list(range(rounds)) for key in KEYS}
    assert [it.error() for it in read if it.error()] + [error for error, _ in reports if error] + revoked == []
    assert rounds_by_key(it.value().decode() for it in read) == expected
    assert rounds_by_key(it["value"] for it in cluster.consume(topic)) == expected
    assert all(it.partition() == partition_of(it.key().decode()) for it in read)
    for partition in PARTITIONS:
        offsets = [it.offset() for it in read if it.partition() == partition]
        assert offsets == list(range(len(offsets)))
    places = {it.value(): (it.partition(), it.offset()) for it in read}
    assert all(places[it.value()] == (it.partition(), it.offset()) for _, it in reports)


@pytest.mark.parametrize("library", ["kafka-go", "kafkajs"])
def test_a_client_that_cannot_take_an_empty_batch_reads_each_record_once(cluster, group, library):
    """Given one, kafka-go reads its partition again and KafkaJS stalls, and neither reports an error."""
    topic = elastic.create(cluster, 16)
    written = []

    def write(keys):
        """Through the native protocol, since kafka-go waits a second before it sends a batch that is not full."""
        records = [{"key": key, "value": str(number)} for number, key in enumerate(keys, len(written))]
        cluster.produce(topic, records)
        written.extend(it["value"] for it in records)
        until("all are read", lambda: driver.check_running() or {it.value for it in driver.read} >= set(written))

    with contextlib.closing(Driver(library, cluster)) as driver:
        driver.ask("join", group, topic)
        write(f"key-{number}" for number in range(500))
        # The other partitions are quiet, while their range grows and is then sealed.
        write(["busy"] * 70)
        reshape(cluster, topic, "split", 0)
        write(f"key-{number}" for number in range(500))
        write(["busy"] * 70)
        reshape(cluster, topic, "merge", 1)
        write(f"key-{number}" for number in range(100))

    assert (sorted(driver.read), driver.warnings) == (sorted(reading.stored(cluster, topic)), [])


@pytest.mark.parametrize("stop", [15, len(KEYS) + 7, 2 * len(KEYS) + 25], ids=["parent", "child", "merged"])
def test_a_consumer_goes_on_where_a_native_group_stopped_in_the_middle_of_a_range(
    cluster, topic, group, new_consumer, poll, stop
):
    for round, change in enumerate([("split", 0), ("merge", 1), ("split", 3)]):
        write_natively(cluster, topic, round)
        reshape(cluster, topic, *change)
    write_natively(cluster, topic, 3)
    first = [it["value"] for it in cluster.consume(topic, "--group", group, "--count", stop)]

    member = new_consumer()
    member.subscribe([topic])
    rest = [it.value().decode() for it in poll(member, 4 * len(KEYS) - stop)]

    assert rounds_by_key(first + rest) == {key: [0, 1, 2, 3] for key in KEYS}


def test_a_native_member_is_kept_from_positions_that_kafkas_clients_have_moved(
    cluster, topic, group, new_consumer, poll, admin, eventually
):
    write_natively(cluster, topic, 0)
    reshape(cluster, topic, "split", 0)
    assert len(cluster.consume(topic, "--group", group)) == len(KEYS)
    write_natively(cluster, topic, 1)

    # With a position in every partition, it has no use for this setting.
    member = new_consumer({"auto.offset.reset": "latest"})
    member.subscribe([topic])
    assert rounds_by_key(it.value().decode() for it in poll(member, len(KEYS))) == {key: [1] for key in KEYS}
    member.commit(asynchronous=False)
    member.close()
    eventually(lambda: not admin.describe_consumer_groups([group])[group].result(20).members)

    assert "rangelog group reset" in cluster.attempt("consume", topic, "--group", group).stderr
    assert cluster.ask("group", "describe", group)["kind"] == "kafka"
    moves = cluster.ask("group", "reset", group, "--topic", topic, "--to", "start")
    assert sum(row["before"] for row in moves["ranges"]) == 2 * len(KEYS)
    assert len(cluster.consume(topic, "--group", group)) == 2 * len(KEYS)


def test_a_reset_to_the_start_leads_to_what_each_partition_has_kept(cluster, node, topic, group, new_consumer):
    for partition in (0, 1):
        assert node.produce(topic, batch([b"v"] * 10), partition).error == 0
    consumer = new_consumer()
    consumer.commit(offsets=[TopicPartition(topic, partition, 10) for partition in (0, 1)], asynchronous=False)
    assert node.delete_records(topic, 6, 1) == (0, 6)

    cluster.run("group", "reset", group, "--topic", topic, "--to", "start")

    assert positions(consumer, topic)[:2] == [0, 6]
    assert sum(row["lag"] for row in cluster.ask("group", "describe", group)["ranges"]) == 14


def test_a_native_group_whose_ranges_are_gone_stands_at_the_starts(cluster, node, topic, group, new_consumer):
    write_natively(cluster, topic, 0)
    assert len(cluster.consume(topic, "--group", group, "--count", 5)) == 5
    reshape(cluster, topic, "split", 0)
    write_natively(cluster, topic, 1)

    cluster.run("topic", "trim", topic, "--range", 0, "--before", len(KEYS))
    until("range 0 is gone", lambda: cluster.ask("topic", "describe", topic)["ranges"][0]["range"] != 0)

    assert positions(new_consumer(), topic) == [elastic.bounds(node, topic, it)[0] for it in PARTITIONS]


def positions(consumer, topic):
    return [it.offset for it in consumer.committed([TopicPartition(topic, it) for it in PARTITIONS], PATIENCE)]


def test_a_range_of_one_partition_is_shown_with_that_partitions_member(cluster, group, new_consumer, eventually):
    topic = elastic.create(cluster, 2)
    reshape(cluster, topic, "split", 0)
    members = [new_consumer({"client.id": name}) for name in "ab"]
    for member in members:
        member.subscribe([topic])
    eventually(lambda: [partitions(member) for member in members] == [[0], [1]])

    rows = cluster.ask("group", "describe", group)["ranges"]
    assert {row["range"]: row["member"].split("-")[0] for row in rows if row["member"]} == {1: "a", 2: "b"}
    assert "has Kafka clients" in cluster.attempt("consume", topic, "--group", group).stderr


def test_the_settings_are_listed_and_can_be_replaced_but_the_partitions_stay(topic, admin):
    def described():
        [entries] = admin.describe_configs([ConfigResource("topic", topic)]).values()
        return entries.result(20)

    before = described()
    assert (before["split.bytes_per_second"].value, before["merge.after.ms"].value) == ("-1", "30000")
    assert [name for name, entry in before.items() if entry.is_read_only] == ["kafka.partitions"]
    change = ConfigResource("topic", topic, set_config={"split.after.ms": "9s"})
    admin.alter_configs([change])[change].result(20)
    given = {name: entry.value for name, entry in described().items() if not entry.is_default}
    assert given == {"kafka.partitions": "8", "split.after.ms": "9000"}
    with pytest.raises(KafkaException, match="is elastic"):
        admin.create_partitions([NewPartitions(topic, 16)])[topic].result(20)


def test_no_range_gets_narrower_than_a_partition_unless_that_is_asked_for_by_name(cluster, group):
    topic = elastic.create(cluster, 2)
    reshape(cluster, topic, "split", 0)
    creation = ["topic", "create", group, "--elastic", "--ranges", 4, "--set", "kafka.partitions=2"]

    for refused in (cluster.attempt("topic", "split", topic, "--range", 1), cluster.attempt(*creation)):
        assert refused.returncode == 1 and "split.within_partitions" in refused.stderr

    write_natively(cluster, topic, 0)
    assert len(reading.stored(cluster, topic)) == len(KEYS)
    cluster.run(*creation, "--set", "split.within_partitions=true")


def test_a_fetch_from_a_narrower_range_is_refused_slowly_and_logged(cluster, nodes, group):
    topic = elastic.create(cluster, 2, {"split.within_partitions": "true"})
    reshape(cluster, topic, "split", 0)
    reshape(cluster, topic, "split", 1)
    write_natively(cluster, topic, 0)
    assert len(cluster.consume(topic)) == len(KEYS)

    began = time.monotonic()
    assert nodes[0].fetch(topic, 0).error == POLICY_VIOLATION
    assert time.monotonic() - began >= REFUSAL_SECONDS
    assert [line for line in cluster.log(1).read_text().splitlines() if "WARN" in line and topic in line]

    # franz-go asks again as soon as it is refused.
    began = time.monotonic()
    with contextlib.closing(Driver("franz-go", cluster)) as driver:
        driver.ask("join", group, topic)
        readable = sum(partition_of(key, 2) == 1 for key in KEYS)
        until("the other partition is read", lambda: len(driver.warnings) >= 2 and len(driver.read) >= readable)
    assert len(driver.warnings) <= (time.monotonic() - began) / REFUSAL_SECONDS
    assert [it.partition for it in driver.read] == [1] * readable
