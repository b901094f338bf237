"""Managing quotas, and what clients are told when they are over one. The rates are tested in the simulation."""

import json
import math
import re
import uuid

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

import secured
import specs
from harness.cluster import ADMINISTRATOR, Login
from harness.tools import Tools
from harness.waiting import PATIENCE, until
from wire import batch

PRODUCER, CONSUMER = "producer_byte_rate", "consumer_byte_rate"
EXACT, DEFAULT, ANY = 0, 1, 2
UNSUPPORTED_VERSION, INVALID_REQUEST = 35, 42
TOPIC = "orders"


@pytest.fixture
def size():
    return 1


@pytest.fixture
def user():
    return f"CN={uuid.uuid4().hex[:12]},O=Café Ltd"


@pytest.fixture
def alone(own_cluster, topics):
    """A cluster whose every client may be throttled. Kafka saves up a second of a rate here, as Rangelog does."""
    cluster = own_cluster(1, kafka={"quota.window.num": 2})
    cluster.start(cluster.nodes)
    node = connect(cluster)
    topics.create(cluster, TOPIC, 1)
    until("the topic is served", lambda: node.list_offset(TOPIC, -1).error == 0)
    return cluster


def connect(cluster):
    return specs.Connection(*cluster.bootstrap.rsplit(":", 1))


def entry(entity, **rates):
    """A rate of `None` is removed."""
    return {
        "Entity": [{"EntityType": kind, "EntityName": name} for kind, name in entity.items()],
        "Ops": [{"Key": key, "Value": value or 0, "Remove": value is None} for key, value in rates.items()],
    }


def alter(node, *entries, version=1, **more):
    return [it.ErrorCode for it in node.ask("AlterClientQuotas", version, Entries=entries, **more).Entries]


def describe(node, *conditions, version=1, strict=False):
    """The rates by user, or the error code."""
    components = [{"EntityType": kind, "MatchType": how, "Match": name} for kind, how, name in conditions]
    reply = node.ask("DescribeClientQuotas", version, Components=components, Strict=strict)
    if reply.ErrorCode:
        return reply.ErrorCode
    assert all([part.EntityType for part in it.Entity] == ["user"] for it in reply.Entries)
    return {it.Entity[0].EntityName: {rate.Key: rate.Value for rate in it.Values} for it in reply.Entries}


def await_quota(node, user, rates):
    """Kafka's brokers learn of a change a moment after its controller has answered."""
    condition = ("user", DEFAULT if user is None else EXACT, user)
    until(f"{user} has {rates}", lambda: describe(node, condition) == ({user: rates} if rates else {}))


def limit(cluster, user, **rates):
    node = connect(cluster)
    assert alter(node, entry({"user": user}, **rates)) == [0]
    await_quota(node, user, rates)


def test_rates_are_set_changed_and_removed_at_every_version(node, user):
    versions = node.advertised()
    assert versions["AlterClientQuotas"] == versions["DescribeClientQuotas"] == range(2)
    for version in range(2):
        entries = [entry({"user": user}, producer_byte_rate=1000, consumer_byte_rate=2**63)]
        [outcome] = node.ask("AlterClientQuotas", version, Entries=entries).Entries
        assert (outcome.ErrorCode, [(it.EntityType, it.EntityName) for it in outcome.Entity]) == (0, [("user", user)])
        await_quota(node, user, {PRODUCER: 1000, CONSUMER: 2**63})

        assert alter(node, entry({"user": user}, producer_byte_rate=1), version=version, ValidateOnly=True) == [0]
        removal = entry({"user": user}, consumer_byte_rate=None, request_percentage=None)
        assert alter(node, removal, version=version) == [0]
        await_quota(node, user, {PRODUCER: 1000})
        assert describe(node, ("user", EXACT, user), version=version) == {user: {PRODUCER: 1000}}

        assert alter(node, entry({"user": user}, producer_byte_rate=None), version=version) == [0]
        await_quota(node, user, {})


def test_a_wrong_entry_changes_nothing_and_does_not_hold_back_the_next(node, user):
    twice = entry({"user": user}, producer_byte_rate=5)
    twice["Ops"] *= 2
    values = [0, -1, 1.5, 1e19, math.inf]
    wrong = [entry({"user": user}, consumer_byte_rate=5, producer_byte_rate=value) for value in values]
    wrong += [entry(entity, producer_byte_rate=5) for entity in [{}, {"user": ""}, {"group": "a"}]]
    wrong += [entry({"user": user}, bytes=5), twice]
    for number, it in enumerate(wrong):
        right = entry({"user": f"{user}{number}"}, producer_byte_rate=5)
        outcomes = node.ask("AlterClientQuotas", 1, Entries=[it, right]).Entries
        assert sorted((it.ErrorCode, bool(it.ErrorMessage)) for it in outcomes) == [(0, False), (42, True)], it
        await_quota(node, f"{user}{number}", {PRODUCER: 5})
    assert describe(node, ("user", EXACT, user)) == {}


def test_filters(cluster, node, user):
    limit(cluster, user, producer_byte_rate=5)
    own = ("user", EXACT, user)
    for conditions, strict, is_listed in [
        ([], False, True),
        ([], True, False),
        ([own], True, True),
        ([("user", ANY, None)], True, True),
        ([("user", DEFAULT, None)], False, False),
        ([("user", EXACT, user.lower())], False, False),
        ([own, ("client-id", ANY, None)], False, False),
        ([("client-id", DEFAULT, None)], False, False),
        ([("ip", ANY, None)], False, False),
    ]:
        assert (user in describe(node, *conditions, strict=strict)) == is_listed, (conditions, strict)
    for conditions in [
        [("", ANY, None)],
        [("user", EXACT, None)],
        [("user", DEFAULT, user)],
        [("user", ANY, user)],
        [("user", 3, None)],
        [own, own],
        [own, ("ip", ANY, None)],
    ]:
        assert describe(node, *conditions) == INVALID_REQUEST, conditions
    assert describe(node, ("group", ANY, None)) == UNSUPPORTED_VERSION


@pytest.mark.rangelog_only("it enforces only the byte rates of users")
def test_a_quota_that_would_not_be_enforced_is_refused_with_the_reason(node, user):
    entities = [{"client-id": "a"}, {"client-id": None}, {"user": user, "client-id": "a"}]
    entries = [entry(entity, producer_byte_rate=5) for entity in entities]
    entries.append(entry({"ip": "127.0.0.1"}, connection_creation_rate=5))
    for key in ["request_percentage", "controller_mutation_rate"]:
        entries.append(entry({"user": user}, producer_byte_rate=5, **{key: 5}))
    for outcome in node.ask("AlterClientQuotas", 1, Entries=entries).Entries:
        assert outcome.ErrorCode == INVALID_REQUEST
        assert re.search("only users have quotas|not a quota that is enforced", outcome.ErrorMessage)
    assert user not in describe(node)


def test_kafka_configs_manages_a_users_quota_and_the_default(alone):
    tools, node = Tools(alone), connect(alone)
    users = ["--entity-type", "users"]
    tools.run("configs", "--alter", *users, "--entity-name", "shop", "--add-config", f"{PRODUCER}=1024,{CONSUMER}=2048")
    tools.run("configs", "--alter", *users, "--entity-default", "--add-config", f"{CONSUMER}=4096")
    await_quota(node, None, {CONSUMER: 4096})
    tools.run("configs", "--alter", *users, "--entity-name", "shop", "--delete-config", CONSUMER)
    await_quota(node, "shop", {PRODUCER: 1024})
    assert sorted(tools.run("configs", "--describe", *users).splitlines()) == [
        f"Quota configs for the default user-principal are {CONSUMER}=4096.0",
        f"Quota configs for user-principal 'shop' are {PRODUCER}=1024.0",
    ]


@pytest.mark.parametrize("whose", ["ANONYMOUS", None])
def test_a_produce_over_the_quota_is_stored_and_told_how_long_to_wait(alone, whose):
    node = connect(alone)
    data = [{"Name": TOPIC, "TopicId": node.topic_id(TOPIC), "PartitionData": [{"Records": batch([bytes(900_000)])}]}]
    assert node.ask("Produce", 13, Acks=-1, TimeoutMs=60_000, TopicData=data).ThrottleTimeMs == 0
    limit(alone, whose, producer_byte_rate=1000)
    # The connection is older than the quota. One case is from before KIP-219, and the other from after.
    reply = node.ask("Produce", 13 if whose else 3, Acks=-1, TimeoutMs=60_000, TopicData=data)
    [stored] = reply.Responses[0].PartitionResponses
    assert (stored.ErrorCode, stored.BaseOffset) == (0, 1)
    assert 800_000 < reply.ThrottleTimeMs < 901_000


def test_a_fetch_over_the_quota_is_empty_and_keeps_its_session(alone):
    node = connect(alone)
    assert [node.produce(TOPIC, batch([bytes(size)])).error for size in (1, 500_000, 1)] == [0] * 3

    def fetch(connection, offset, version=12, **session):
        topics = [{"Topic": TOPIC, "Partitions": [{"FetchOffset": offset, "PartitionMaxBytes": 1}]}]
        return connection.ask("Fetch", version, MaxBytes=1, Topics=topics, **session)

    session = fetch(node, 0, SessionEpoch=0).SessionId
    limit(alone, "ANONYMOUS", consumer_byte_rate=1000)
    # Kafka never lets so large a batch through, and Rangelog does once. Either way there is then no room for it.
    assert fetch(connect(alone), 1).ThrottleTimeMs > 0
    for version in (4, 8, 12):
        reply = fetch(connect(alone), 1, version)
        assert (reply.Responses, reply.ThrottleTimeMs > 0) == ([], True), version
    reply = fetch(node, 1, SessionId=session, SessionEpoch=1)
    assert (reply.ErrorCode, reply.SessionId, reply.Responses, reply.ThrottleTimeMs > 0) == (0, session, [], True)

    limit(alone, "ANONYMOUS", consumer_byte_rate=2**40)
    reply = connect(alone).ask("Fetch", 12, MaxBytes=1, SessionId=session, SessionEpoch=2)
    assert len(reply.Responses[0].Partitions[0].Records) > 500_000


def test_librdkafka_is_told_that_it_is_throttled_and_loses_nothing(alone):
    limit(alone, None, producer_byte_rate=100_000, consumer_byte_rate=100_000)
    values = [b"%05d" % number * 2000 for number in range(30)]
    errors, throttles = [], []
    settings = alone.librdkafka_settings() | {"error_cb": errors.append, "throttle_cb": throttles.append}

    producer = Producer(settings | {"batch.size": 20_000})
    for value in values:
        producer.produce(TOPIC, value, partition=0, on_delivery=lambda error, _: error and errors.append(error))
    assert producer.flush(PATIENCE) == 0
    assert any(it.throttle_time > 0 for it in throttles)

    throttles.clear()
    consumer = Consumer(settings | {"group.id": "billing", "fetch.wait.max.ms": 100})
    consumer.assign([TopicPartition(TOPIC, 0, 0)])
    assert [it.value() for it in consumer.consume(len(values), PATIENCE)] == values
    consumer.close()
    assert any(it.throttle_time > 0 for it in throttles)
    assert errors == []


@pytest.mark.rangelog_only("its commands, metrics and audit log")
@pytest.mark.secured
def test_an_operator_sets_a_quota_and_sees_who_is_throttled(cluster, topics):
    topic = f"topic-{uuid.uuid4().hex[:12]}"
    topics.create(cluster, topic, 1)
    tenant = secured.new_user(secured.grant("admin", "topic", topic))
    neighbour = secured.new_user()
    name = tenant[0]

    cluster.run("quota", "set", "--user", name, f"{PRODUCER}=1KiB", "--login", ADMINISTRATOR.user)
    both = {"user": name, "default": False, PRODUCER: 1024, CONSUMER: 1}
    assert cluster.ask("quota", "set", "--user", name, f"{CONSUMER}=1") == both
    assert re.search(rf"^{name} +1KiB/s +1B/s$", cluster.run("quota", "list"), re.MULTILINE)
    listed = [json.loads(cluster.run("quota", "list", "--json", login=Login(*it))) for it in (tenant, neighbour)]
    assert listed == [[both], []]
    for wrong in [[f"{PRODUCER}=1"], ["--default", "--user", name, f"{PRODUCER}=1"], ["--default", "rate=1"]]:
        assert cluster.attempt("quota", "set", *wrong).returncode == 2
    assert cluster.attempt("quota", "delete", "--user", name, login=Login(*tenant)).returncode == 1

    secured.call(tenant, "Produce", topic=topic, records=[{"value": bytes(500_000)}])
    pages = [secured.get(tenant, f"/api/records?topic={topic}") for _ in range(2)]
    assert [status for status, _ in pages] == [200, 503] and CONSUMER in pages[1][1]
    series = f'rangelog_user_throttled_seconds{{node="1",user="{name}",quota="{PRODUCER}"}}'
    is_shown = [series in secured.get(it, "/metrics")[1] for it in (secured.ADMINISTRATOR, tenant, neighbour)]
    assert is_shown == [True, True, False]

    assert cluster.ask("quota", "delete", "--user", name, PRODUCER) == both | {PRODUCER: None}
    assert series not in secured.get(secured.ADMINISTRATOR, "/metrics")[1]
    cluster.run("quota", "delete", "--user", name)
    assert cluster.ask("quota", "list", "--user", name) == []
    until("it is audited", lambda: f'quota of user "{name}": {PRODUCER}=1024' in cluster.log(1).read_text())
