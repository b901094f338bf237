"""Every client library produces, consumes in a group and administers: with its defaults, and with TLS and SCRAM."""

import contextlib
import uuid

import pytest
from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from harness.cluster import ADMINISTRATOR, Login
from harness.drivers import Driver, Refused
from harness.topics import FIXED
from harness.waiting import PATIENCE, until

PLAIN_AND_SECURED = pytest.mark.parametrize(
    "_", ["plain", pytest.param("secured", marks=[pytest.mark.secured, pytest.mark.elastic_too])]
)


@pytest.fixture
def new_driver(client, cluster):
    with contextlib.ExitStack() as cleanup:
        yield lambda login=ADMINISTRATOR: cleanup.enter_context(contextlib.closing(Driver(client, cluster, login)))


@pytest.fixture
def name():
    return f"topic-{uuid.uuid4().hex[:12]}"


def answer(driver, *order):
    """The driver's answer, or None if its library gave an error."""
    with contextlib.suppress(Refused):
        return driver.ask(*order)


def until_answered(driver, order, expected):
    """A change takes a moment to reach every one of Kafka's brokers."""
    until(f"`{order}` gives {expected}", lambda: answer(driver, *order.split()) == expected)


def create(driver, cluster, topics, name, partitions):
    """Kafka's protocol has no way to ask for an elastic topic."""
    if topics.kind == FIXED:
        driver.ask("create-topic", name, partitions)
    else:
        topics.create(cluster, name, partitions)


def produce(driver, topic, numbers):
    for number in numbers:
        driver.send(topic, f"key-{number % 20}", f"value-{number}")
    until("all records are settled", lambda: driver.check_running() or not driver.unsettled)


def until_read(driver, count):
    until(f"{count} records are read", lambda: driver.check_running() or len(driver.read) >= count)


def use_and_delete_a_group(driver, user, name, group, *terms):
    """The topic has four partitions. `driver` administers, and `user` produces and joins on these terms."""
    for done in (100, 200):
        produce(user, name, range(done - 100, done))
        user.ask("join", group, name, *terms)
        until_read(user, done)
        assert driver.ask("members", group) == "1"
        user.ask("leave")
        assert driver.ask("committed", group, name) == str(done)

    assert (user.failed, user.warnings) == ({}, [])
    assert sorted(it.value for it in user.read) == sorted(user.sent), "each is read once, across both memberships"
    assert {it for it in user.delivered if it.offset >= 0} <= set(user.read), "each is where it was said to be"
    assert {it.partition for it in user.read} == {0, 1, 2, 3}

    assert group in driver.ask("groups").split()
    driver.ask("delete-group", group)
    assert group not in driver.ask("groups").split()


@PLAIN_AND_SECURED
def test_a_topic_and_its_group_from_creation_to_deletion(new_driver, cluster, topics, name, group, _):
    driver = new_driver()

    create(driver, cluster, topics, name, 4)
    until_answered(driver, f"partitions {name}", "4")
    assert answer(driver, "create-topic", name, 4) is None
    driver.ask("set-config", name, "retention.ms", 86_400_000)
    until_answered(driver, f"config {name} retention.ms", "86400000")

    # A client that has cached the cluster's topics may not know the new one yet, so another one uses it.
    use_and_delete_a_group(driver, new_driver(), name, group)
    if topics.kind == FIXED:
        driver.ask("add-partitions", name, 5)
        until_answered(driver, f"partitions {name}", "5")
    else:
        assert answer(driver, "add-partitions", name, 8) is None
    driver.ask("delete-topic", name)
    until_answered(driver, f"config {name} retention.ms", None)


@pytest.mark.secured
def test_a_new_user_may_do_what_an_acl_allows_and_no_more(new_driver, cluster, topics, name):
    login = Login(f"user-{uuid.uuid4().hex[:12]}", "a password of its own")
    credential = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
    admin = AdminClient(cluster.librdkafka_settings())
    upsertion = UserScramCredentialUpsertion(login.user, credential, login.password.encode())
    admin.alter_user_scram_credentials([upsertion])[login.user].result(PATIENCE)
    driver = new_driver()
    create(driver, cluster, topics, name, 2)

    driver.ask("allow-reading", f"User:{login.user}", name)

    until_answered(driver, f"readers {name}", f"User:{login.user}")
    reader = new_driver(login)
    until_answered(reader, f"partitions {name}", "2")
    assert answer(reader, "delete-topic", name) is None
    produce(reader, name, [0])
    assert driver.ask("partitions", name) == "2"
    # kafka-go asks for no answer by default, and so cannot be told.
    assert list(reader.failed) == ["value-0"] or reader.client == "kafka-go"
