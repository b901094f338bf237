"""Real clients over SASL_SSL, and the corners of a login."""

import os
import uuid

import confluent_kafka
import grpc
import kafka
import pytest

import secured
from secured import ADMINISTRATOR, authority, call, grant
from wire import batch, pack

pytestmark = [
    pytest.mark.rangelog_only("its users and grants"),
    pytest.mark.secured,
    pytest.mark.usefixtures("cluster"),
]

MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
# More than a socket holds, so that some of it waits inside TLS.
LARGE = bytes(range(256)) * 3500


@pytest.fixture
def topic(cluster, topics):
    name = f"topic-{uuid.uuid4().hex[:12]}"
    topics.create(cluster, name, 4)
    return name


@pytest.fixture
def login(topic, group):
    return secured.new_user(
        grant("read", "topic", topic), grant("write", "topic", topic), grant("read", "group", group)
    )


def librdkafka(bootstrap, mechanism, login):
    return {
        "bootstrap.servers": bootstrap,
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": authority(),
        "sasl.mechanism": mechanism,
        "sasl.username": login[0],
        "sasl.password": login[1],
    }


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_librdkafka(bootstrap, mechanism, login, topic, new_consumer, poll):
    settings = librdkafka(bootstrap, mechanism, login)
    producer = confluent_kafka.Producer(settings | {"enable.idempotence": True})
    for partition in range(4):
        producer.produce(topic, LARGE, partition=partition)
    assert producer.flush(30) == 0

    consumer = new_consumer(settings)
    consumer.subscribe([topic])
    assert [message.value() == LARGE for message in poll(consumer, 4)] == [True] * 4
    assert [(it.offset, it.error) for it in consumer.commit(asynchronous=False)] == [(1, None)] * 4


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_kafka_python(bootstrap, mechanism, login, topic, group):
    settings = {
        "bootstrap_servers": bootstrap.split(","),
        "security_protocol": "SASL_SSL",
        "ssl_cafile": authority(),
        "sasl_mechanism": mechanism,
        "sasl_plain_username": login[0],
        "sasl_plain_password": login[1],
    }
    producer = kafka.KafkaProducer(**settings)
    producer.send(topic, b"hello").get(30)
    producer.close()

    consumer = kafka.KafkaConsumer(
        topic, group_id=group, auto_offset_reset="earliest", consumer_timeout_ms=30_000, **settings
    )
    assert next(consumer).value == b"hello"
    consumer.close()


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("known", [True, False])
def test_a_wrong_password_and_an_unknown_user_get_one_answer(bootstrap, mechanism, known, eventually):
    errors, user = [], secured.new_user()[0] if known else f"nobody-{mechanism}"
    producer = confluent_kafka.Producer(librdkafka(bootstrap, mechanism, (user, "wrong")) | {"error_cb": errors.append})
    eventually(lambda: producer.poll(0.1) is None or any("name or password is wrong" in it.str() for it in errors))


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_librdkafka_logs_in_with_either_password_during_a_rotation(bootstrap, mechanism, login, topic):
    new = login[0], "the next password"
    call(ADMINISTRATOR, "RotatePassword", user=new[0], password=new[1])
    for either in (login, new):
        outcomes, producer = [], confluent_kafka.Producer(librdkafka(bootstrap, mechanism, either))
        producer.produce(topic, b"v", on_delivery=lambda error, _, outcomes=outcomes: outcomes.append(error))
        assert (producer.flush(30), outcomes) == (0, [None])


def test_retiring_a_password_cuts_off_only_the_clients_that_have_it(login, topic):
    def open_clients(login):
        node = secured.Connection()
        assert node.log_in(login) == 0
        return login, node

    def assert_served(login, node):
        assert node.produce(topic, batch([b"v"])).error == 0
        call(login, "DescribeTopic", topic=topic)
        assert secured.get(login, f"/api/topic?topic={topic}")[0] == 200

    old = open_clients(login)
    call(login, "RotatePassword", user=login[0], password="the next password")
    new = open_clients((login[0], "the next password"))
    assert_served(*old)
    assert_served(*new)
    assert [it.has_old_password for it in call(login, "ListUsers").users] == [True]

    call(ADMINISTRATOR, "RetirePassword", user=login[0])
    assert_served(*new)
    with pytest.raises(AssertionError, match="closed the connection"):
        old[1].metadata([])
    with pytest.raises(grpc.RpcError, match="password is wrong"):
        call(login, "DescribeTopic", topic=topic)
    assert secured.get(login, "/api/cluster")[0] == 401


def test_a_plain_grpc_client_is_told_to_use_tls():
    address = os.environ["RANGELOG_SERVER"].split(",")[0]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for _ in range(4):
            with pytest.raises(grpc.RpcError, match="this port speaks TLS"):
                secured.stubs.AdminStub(channel).ListTopics(secured.api.ListTopicsRequest(), timeout=60)


def test_every_version_of_a_login(login, topic):
    for version in secured.Connection().advertised()["SaslAuthenticate"]:
        assert secured.Connection().log_in(login, version) == 0

    node, token = secured.Connection(), "\0".join([login[0], *login]).encode()
    assert node.ask("SaslHandshake", 0, Mechanism="PLAIN").ErrorCode == 0
    node.socket.sendall(pack("i", len(token)) + token)
    assert node.stream.read(4) == bytes(4)
    assert list(node.metadata(None).topics) == [topic]


def test_what_is_no_login_is_refused(login):
    refusal = secured.Connection().ask("SaslHandshake", 1, Mechanism="GSSAPI")
    assert (refusal.ErrorCode, sorted(refusal.Mechanisms)) == (33, MECHANISMS)

    node = secured.Connection()
    node.ask("SaslHandshake", 1, Mechanism="PLAIN")
    assert node.ask("SaslAuthenticate", 2, AuthBytes="\0".join(["admin", *login]).encode()).ErrorCode == 58

    node = secured.Connection()
    node.socket.sendall(pack("i", 1 << 20))
    assert node.stream.read(1) == b""


def test_a_fetch_that_waits_returns_nothing_once_its_grant_is_gone(login, topic):
    reader, writer = secured.Connection(), secured.Connection()
    assert (reader.log_in(login), writer.log_in(ADMINISTRATOR)) == (0, 0)
    waiting = reader.send_fetch(topic, 0, wait_ms=15_000)
    call(ADMINISTRATOR, "RevokeGrants", user=login[0], grants=[grant("read", "topic", topic)])
    assert writer.produce(topic, batch([b"secret"])).error == 0
    assert reader.fetched(waiting) == (29, -1, b"")

    call(ADMINISTRATOR, "DeleteUser", user=login[0])
    with pytest.raises(AssertionError, match="closed the connection"):
        reader.metadata([])


def test_a_stranger_cannot_park_a_large_request_in_the_health_service():
    name = b"\x0a\x80\x10" + b"x" * 2048
    with pytest.raises(grpc.RpcError, match="too large"):
        next(secured.channel().unary_stream("/grpc.health.v1.Health/Watch")(name, timeout=60))


def test_a_client_is_told_what_it_may_do(login, topic):
    node = secured.Connection()
    node.log_in(login)
    [row] = node.ask("Metadata", 12, Topics=[{"Name": topic}], IncludeTopicAuthorizedOperations=True).Topics
    read, write, describe, describe_configs = 3, 4, 8, 10
    assert row.TopicAuthorizedOperations == sum(1 << it for it in (read, write, describe, describe_configs))
