"""Topics and their settings, as librdkafka's users meet them."""

import time
from pathlib import Path

import pytest
from confluent_kafka import (
    TIMESTAMP_LOG_APPEND_TIME,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, ConfigSource, NewPartitions, NewTopic

import wire

# What Apache Kafka 4.4.0 describes for a topic that was given no settings.
KAFKAS_DEFAULTS = Path(__file__).with_name("kafka_topic_settings.txt")

pytestmark = pytest.mark.any_node
KAFKA_HONOURS_IT = pytest.mark.rangelog_only("Kafka honours this setting")


def refusal(futures):
    with pytest.raises(KafkaException) as raised:
        next(iter(futures.values())).result(20)
    return raised.value.args[0]


def settings_of(admin, topic):
    [described] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
    given = {name: entry.value for name, entry in described.result(20).items() if entry.source == own}
    # An elastic topic is given this when it is made, and keeps it.
    given.pop("kafka.partitions", None)
    return given


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cleanup.policy", "burn"),
        pytest.param("min.insync.replicas", "3", marks=KAFKA_HONOURS_IT),
        ("retention.ms", "soon"),
        pytest.param("unclean.leader.election.enable", "true", marks=KAFKA_HONOURS_IT),
        ("no.such.setting", "1"),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused_by_name(admin, node, group, name, value):
    error = refusal(admin.create_topics([NewTopic(group, 1, 1, config={name: value})]))
    assert error.code() == KafkaError.INVALID_CONFIG and name in error.str()
    assert group not in node.metadata(None).topics


def test_a_topic_that_kafka_describes_can_be_made_here_and_reads_back_the_same(admin, new_topic):
    kafkas = dict(line.split("=") for line in KAFKAS_DEFAULTS.read_text().splitlines())
    [described] = admin.describe_configs([ConfigResource("topic", new_topic(config=kafkas))]).values()
    ours = {name: entry.value for name, entry in described.result(20).items()}
    assert {name: ours[name] for name in kafkas} == kafkas
    assert settings_of(admin, new_topic(config=ours))


def test_a_record_dated_too_far_ahead_is_refused_only_where_the_topic_says_so(node, new_topic):
    def code(topic, minutes_ahead):
        return node.produce(topic, wire.batch([b"v"], [int(time.time() + minutes_ahead * 60) * 1000])).error

    limit = {"message.timestamp.after.max.ms": "3600000"}
    limited, stamping = new_topic(config=limit), new_topic(config=limit | {"message.timestamp.type": "LogAppendTime"})
    assert [code(limited, 30), code(limited, 90)] == [0, KafkaError.INVALID_TIMESTAMP]
    unlimited = new_topic(config={"message.timestamp.after.max.ms": str(2**63 - 1)})
    assert [code(stamping, 90), code(unlimited, 90)] == [0, 0]


@pytest.mark.rangelog_only("Kafka's default is one hour")
def test_by_default_a_record_may_be_dated_any_time_ahead(node, topic):
    assert node.produce(topic, wire.batch([b"v"], [int(time.time() + 86_400) * 1000])).error == 0


@pytest.mark.rangelog_only("Kafka makes as few replicas as it is asked for")
def test_a_topic_gets_no_fewer_replicas_than_the_default_and_the_reply_says_so(node, group):
    wanted = [{"Name": group, "NumPartitions": 1, "ReplicationFactor": 1}]
    for is_rehearsal in [True, False]:
        [made] = node.ask("CreateTopics", 7, Topics=wanted, validateOnly=is_rehearsal).Topics
        assert (made.ErrorCode, made.ReplicationFactor) == (0, 3)
    [topic] = node.ask("Metadata", 12, Topics=[{"Name": group}]).Topics
    assert len(topic.Partitions[0].ReplicaNodes) == 3


def test_each_fault_in_a_new_topic_has_its_own_code(broker, node):
    def codes(*topics):
        wanted = [{"Name": "never-created", "NumPartitions": 1, "ReplicationFactor": 1} | it for it in topics]
        return [row.ErrorCode for row in node.ask("CreateTopics", 7, Topics=wanted, timeoutMs=60_000).Topics]

    assert codes({"Name": "a/b"}, {"Name": ""}, {"Name": "x" * 250}) == [KafkaError.TOPIC_EXCEPTION] * 3
    assert codes({"NumPartitions": 0}) == [KafkaError.INVALID_PARTITIONS]
    too_many = {"rangelog": KafkaError.INVALID_PARTITIONS, "kafka": KafkaError.POLICY_VIOLATION}[broker]
    assert codes({"NumPartitions": 2**31 - 1}) == [too_many]
    assert codes({"ReplicationFactor": 0}) == [KafkaError.INVALID_REPLICATION_FACTOR]
    assert codes({}, {}) == [KafkaError.INVALID_REQUEST]
    placed = {"NumPartitions": -1, "ReplicationFactor": -1, "Assignments": [{"BrokerIds": [99]}]}
    assert codes(placed) == [KafkaError.INVALID_REPLICA_ASSIGNMENT]


@pytest.mark.fixed_only("CreatePartitions")
def test_validating_changes_nothing(admin, node, topic, group):
    change = ConfigResource("topic", topic, set_config={"retention.ms": "1"})
    for futures in [
        admin.create_topics([NewTopic(group, 1, 1)], validate_only=True),
        admin.create_partitions([NewPartitions(topic, 5)], validate_only=True),
        admin.alter_configs([change], validate_only=True),
    ]:
        next(iter(futures.values())).result(20)
    topics = node.metadata(None).topics
    assert (group in topics, len(topics[topic][1]), settings_of(admin, topic)) == (False, 1, {})


def test_replacing_settings_resets_those_that_are_not_named(admin, new_topic, soon):
    topic = new_topic(config={"retention.ms": "3600000", "flush.ms": "5"})
    assert settings_of(admin, topic) == {"retention.ms": "3600000", "flush.ms": "5"}
    [replaced] = admin.alter_configs([ConfigResource("topic", topic, set_config={"segment.ms": "9000"})]).values()
    replaced.result(20)
    soon(lambda: settings_of(admin, topic) == {"segment.ms": "9000"})


@pytest.mark.rangelog_only("Kafka takes no units")
def test_a_setting_that_was_given_with_a_unit_is_described_as_kafkas_number(admin, new_topic):
    assert settings_of(admin, new_topic(config={"retention.ms": "1h"})) == {"retention.ms": "3600000"}


@pytest.mark.rangelog_only("Kafka creates it after it has answered")
def test_a_topic_that_metadata_creates_is_at_once_known_to_every_node(nodes, group):
    [made] = nodes[0].ask("Metadata", 12, Topics=[{"Name": group}], AllowAutoTopicCreation=True).Topics
    assert (made.ErrorCode, len(made.Partitions)) == (0, 1)
    assert {node.topic_id(group) for node in nodes} == {made.TopicId}


@pytest.mark.rangelog_only("Kafka has them")
def test_metadata_does_not_create_kafkas_internal_topics(node):
    [row] = node.ask("Metadata", 12, Topics=[{"Name": "__consumer_offsets"}], AllowAutoTopicCreation=True).Topics
    assert row.ErrorCode == KafkaError.UNKNOWN_TOPIC_OR_PART and row.Name not in node.metadata(None).topics


def test_a_recreated_topic_is_not_reached_by_the_old_ones_id(admin, node, new_topic, soon):
    topic = new_topic()
    old = node.topic_id(topic)
    admin.delete_topics([topic])[topic].result(20)
    soon(lambda: topic not in node.metadata(None).topics)
    assert node.topic_id(new_topic(name=topic)) != old
    [row] = node.ask("Fetch", 13, Topics=[{"TopicId": old, "Partitions": [{}]}]).Responses[0].Partitions
    assert row.ErrorCode == KafkaError.UNKNOWN_TOPIC_ID


def test_log_append_time_replaces_the_producers_timestamps(bootstrap, node, new_topic, new_consumer, poll):
    topic, before, reports = new_topic(config={"message.timestamp.type": "LogAppendTime"}), time.time() * 1000 - 1, []
    producer = Producer({"bootstrap.servers": bootstrap, "compression.type": "lz4"})
    producer.produce(
        topic, b"v" * 500, partition=0, timestamp=1234, on_delivery=lambda _, sent: reports.append(sent.timestamp())
    )
    assert producer.flush(20) == 0
    consumer = new_consumer({"check.crcs": True})
    consumer.assign([TopicPartition(topic, 0, 0)])
    [(kind, stamp)] = reports
    assert kind == TIMESTAMP_LOG_APPEND_TIME and before <= stamp <= time.time() * 1000
    assert poll(consumer, 1)[0].timestamp() == (kind, stamp)
    assert node.list_offset(topic, 5000) == (0, stamp, 0)
