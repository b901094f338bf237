"""What docs/elastic.md promises to Kafka's clients."""

import collections
import json
import subprocess
import uuid

import kafka
import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import ConfigResource, NewPartitions

from test_native_groups import command, rangelog

pytestmark = [pytest.mark.rangelog_only("elastic topics"), pytest.mark.usefixtures("cluster")]

KEYS = [b"key-%d" % number for number in range(40)]
RESHAPES = [("split", 0), ("split", 1), ("merge", 3), ("split", 2), ("merge", 6), ("merge", 5)]


def succeed(*args):
    done = rangelog(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reshape(topic, verb, number):
    succeed("topic", verb, topic, "--range", str(number))


@pytest.fixture
def elastic():
    name = f"elastic-{uuid.uuid4().hex[:12]}"
    succeed("topic", "create", name, "--elastic", "--set", "split.bytes_per_second=-1", "--set", "kafka.partitions=8")
    return name


def by_key(pairs):
    values = collections.defaultdict(list)
    for key, value in pairs:
        values[key].append(int(value))
    return dict(values)


def write_rounds(bootstrap, topic, rounds, settings=None):
    reports = []
    producer = Producer({"bootstrap.servers": bootstrap} | (settings or {}))
    for number in rounds:
        for key in KEYS:
            producer.produce(topic, b"%d" % number, key, on_delivery=lambda *report: reports.append(report))
    assert producer.flush(30) == 0 and [error for error, _ in reports if error] == []
    return [message for _, message in reports]


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_a_producer_and_two_members_keep_each_keys_order_across_splits_and_merges(
    codec, bootstrap, elastic, new_consumer, eventually, admin, group
):
    members, seen, reports = [new_consumer({"enable.auto.commit": True}) for _ in range(2)], [], []
    for member in members:
        member.subscribe([elastic])

    def consume():
        for member in members:
            seen.extend((member, message) for message in member.consume(500, 0.01))
        return len(seen)

    eventually(lambda: consume() == 0 and all(member.assignment() for member in members))
    settings = {"bootstrap.servers": bootstrap, "enable.idempotence": True, "linger.ms": 1, "compression.type": codec}
    producer, rounds = Producer(settings), 0
    for verb, number in RESHAPES:
        with subprocess.Popen(command("topic", verb, elastic, "--range", str(number))) as change:
            for _ in range(2000):
                for key in KEYS:
                    producer.produce(elastic, b"%d" % rounds, key, on_delivery=lambda error, _: reports.append(error))
                rounds += 1
                producer.poll(0)
                consume()
                if change.poll() is not None:
                    break
        assert change.returncode == 0
    assert producer.flush(30) == 0 and set(reports) == {None}

    eventually(lambda: consume() >= rounds * len(KEYS))
    expected = {key: list(range(rounds)) for key in KEYS}
    assert [message.error() for _, message in seen if message.error()] == []
    assert by_key((message.key(), message.value()) for _, message in seen) == expected
    assert len({(message.key(), message.partition(), id(member)) for member, message in seen}) == len(KEYS)
    assert {id(member) for member, _ in seen} == {id(member) for member in members}
    assert len(admin.list_topics(elastic, 20).topics[elastic].partitions) == 8

    native = [json.loads(line) for line in succeed("consume", elastic, "--format", "json").splitlines()]
    assert by_key((line["key"].encode(), line["value"]) for line in native) == expected
    for member in members:
        try:
            member.commit(asynchronous=False)
        except KafkaException as failure:
            assert failure.args[0].code() == KafkaError._NO_OFFSET, "only an automatic commit may have come first"
    assert {row["lag"] for row in json.loads(succeed("group", "describe", group, "--json"))["ranges"]} == {0}


def test_a_quiet_partition_moves_past_the_others_records_without_an_error(bootstrap, elastic, new_consumer, poll):
    producer = Producer({"bootstrap.servers": bootstrap, "linger.ms": 0})
    consumer = new_consumer({"fetch.wait.max.ms": 20})
    consumer.assign([TopicPartition(elastic, number, 0) for number in range(8)])
    for number in range(40):
        producer.produce(elastic, b"%d" % number, b"the only key")
        assert producer.flush(30) == 0
        assert [message.value() for message in poll(consumer, 1)] == [b"%d" % number]


def test_with_javas_partitioner_a_record_is_read_where_its_producer_was_told(bootstrap, elastic):
    told = []
    for number, (verb, which) in enumerate(RESHAPES[:3]):
        told += write_rounds(bootstrap, elastic, [number], {"partitioner": "murmur2"})
        reshape(elastic, verb, which)
    consumer = kafka.KafkaConsumer(bootstrap_servers=bootstrap, auto_offset_reset="earliest")
    partitions = [kafka.TopicPartition(elastic, number) for number in range(8)]
    consumer.assign(partitions)
    ends, read = consumer.end_offsets(partitions), []
    for _ in range(200):
        read += [record for records in consumer.poll(200).values() for record in records]
        if all(consumer.position(partition) == ends[partition] for partition in partitions):
            break
    else:
        pytest.fail("the consumer never reached the ends")
    consumer.close()
    found = sorted((record.partition, record.offset, record.key, record.value) for record in read)
    assert found == sorted((it.partition(), it.offset(), it.key(), it.value()) for it in told)


def test_a_consumer_goes_on_from_where_a_native_group_stopped_and_not_the_reverse(
    bootstrap, elastic, group, new_consumer, poll, admin, eventually
):
    write_rounds(bootstrap, elastic, [0])
    reshape(elastic, "split", 0)
    write_rounds(bootstrap, elastic, [1])
    assert len(succeed("consume", elastic, "--group", group).split()) == 2 * len(KEYS)
    reshape(elastic, "merge", 1)
    write_rounds(bootstrap, elastic, [2])

    member = new_consumer({"auto.offset.reset": "latest"})
    member.subscribe([elastic])
    messages = poll(member, len(KEYS))
    assert {message.value() for message in messages} == {b"2"}
    member.commit(asynchronous=False)
    member.close()
    eventually(lambda: not admin.describe_consumer_groups([group])[group].result(20).members)
    assert "rangelog group reset" in rangelog("consume", elastic, "--group", group).stderr
    succeed("group", "reset", group, "--topic", elastic, "--to", "start")
    assert len(succeed("consume", elastic, "--group", group).split()) == 3 * len(KEYS)


def test_the_settings_are_listed_and_can_be_replaced(elastic, admin):
    def described():
        [entries] = admin.describe_configs([ConfigResource("topic", elastic)]).values()
        return entries.result(20)

    before = described()
    assert (before["split.bytes_per_second"].value, before["merge.after.ms"].value) == ("-1", "30000")
    assert [name for name, entry in before.items() if entry.is_read_only] == ["kafka.partitions"]
    change = ConfigResource("topic", elastic, set_config={"split.after.ms": "9s"})
    admin.alter_configs([change])[change].result(20)
    given = {name: entry.value for name, entry in described().items() if not entry.is_default}
    assert given == {"kafka.partitions": "8", "split.after.ms": "9000"}


def test_what_cannot_be_made_safe_is_refused(bootstrap, elastic, admin, new_consumer):
    with pytest.raises(KafkaException, match="is elastic"):
        admin.create_partitions([NewPartitions(elastic, 16)])[elastic].result(20)
    for number in (0, 1, 3, 5):
        reshape(elastic, "split", number)
    consumer = new_consumer()
    consumer.assign([TopicPartition(elastic, 0, 0)])
    assert consumer.poll(20).error().code() == KafkaError.POLICY_VIOLATION
