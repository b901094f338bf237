"""Moving in from a real Kafka of three brokers, which speaks TLS and needs a login."""

import collections
import contextlib
import itertools
import re
import signal
import subprocess
import threading
import uuid

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from harness import java
from harness.apache_kafka import Kafka
from harness.builds import SOURCE
from harness.rangelog import program
from harness.reading import messages
from harness.waiting import PATIENCE, until

pytestmark = pytest.mark.rangelog_only("mirrors")

QUIET = {"log_level": 0}
SETTINGS = {
    "log.retention.hours": 720,
    "log.cleaner.backoff.ms": 200,
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    # Whoever shows a certificate must have one of the authority's.
    "listener.name.kafka.ssl.client.auth": "requested",
}


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    with contextlib.closing(Kafka(tmp_path_factory.mktemp("source"), 3, True, SETTINGS)) as cluster:
        cluster.settings |= {"ssl.truststore.type": "PEM", "ssl.truststore.location": cluster.authority.own.certificate}
        yield cluster


@pytest.fixture
def kafka(brokers):
    brokers.start(it for it in brokers.nodes if it not in brokers.processes)
    until("the source is whole", brokers.is_whole)
    return brokers


@pytest.fixture
def source_admin(kafka):
    return AdminClient(kafka.librdkafka_settings() | QUIET)


@pytest.fixture
def target(own_cluster):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    return cluster


@pytest.fixture
def source_topic(source_admin):
    def create(partitions, settings=None):
        name = f"topic-{uuid.uuid4().hex[:8]}"
        source_admin.create_topics([NewTopic(name, partitions, config=settings or {})])[name].result(PATIENCE)
        return name

    return create


def contents(cluster, topic):
    fields = ("partition", "offset", "timestamp", "key", "value", "headers")
    return [[getattr(message, field)() for field in fields] for message in messages(cluster, topic)]


class Shop:
    """An application that knows only its clients' settings: a producer, and a member of a group that bills."""

    def __init__(self, topic, group):
        self.topic, self.group = topic, group
        self.numbers = itertools.count()
        self.acknowledged, self.billed, self.failures = [], [], []

    @contextlib.contextmanager
    def running(self, cluster):
        self.stopping = threading.Event()
        settings = cluster.librdkafka_settings() | QUIET
        threads = [threading.Thread(target=work, args=[settings]) for work in (self.sell, self.bill)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.stopping.set()
            for thread in threads:
                thread.join()
        assert self.failures == []

    def sell(self, settings):
        def on_delivery(error, message):
            self.failures.append(error) if error else self.acknowledged.append(int(message.value()))

        producer = Producer(settings | {"enable.idempotence": True, "compression.type": "lz4"})
        while not self.stopping.wait(0.02):
            for number in itertools.islice(self.numbers, 40):
                producer.produce(self.topic, str(number), str(number % 97), headers={"h": "1"}, on_delivery=on_delivery)
            producer.poll(0)
        self.failures += ["unsent"] * producer.flush(PATIENCE)

    def bill(self, settings):
        """It is slower than the producer, so it is behind when it moves."""
        settings = settings | {"group.id": self.group, "auto.offset.reset": "earliest", "auto.commit.interval.ms": 200}
        with contextlib.closing(Consumer(settings)) as consumer:
            consumer.subscribe([self.topic])
            while not self.stopping.wait(0.02):
                self.billed += [int(it.value()) for it in consumer.consume(20, 0.02) if not it.error()]

    def goes_on(self):
        sold, billed = len(self.acknowledged), len(self.billed)
        until("it sells and bills", lambda: len(self.acknowledged) > sold + 500 and len(self.billed) > billed + 500)


def test_settings_gaps_transactions_and_new_partitions_come_over(kafka, source_admin, source_topic, target, group):
    eager = {"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0}
    brief = source_topic(1, {"cleanup.policy": "compact", "delete.retention.ms": 500})
    prices, ledger = source_topic(1, eager), source_topic(2, {"unclean.leader.election.enable": "true"})
    settings = kafka.librdkafka_settings() | QUIET
    producer, rounds = Producer(settings | {"compression.type": "zstd"}), itertools.count()

    def is_compacted():
        for key in range(5):
            producer.produce(prices, None if key == 3 else str(next(rounds)), str(key))
        assert producer.flush(PATIENCE) == 0
        return messages(kafka, prices)[0].offset() > 0

    until("the source has compacted the topic", is_compacted)
    transactor = Producer(settings | {"transactional.id": group})
    transactor.init_transactions(PATIENCE)

    def transact(end, partitions=2):
        transactor.begin_transaction()
        for partition in range(partitions):
            transactor.produce(ledger, str(next(rounds)), partition=partition)
        assert transactor.flush(PATIENCE) == 0
        end(PATIENCE)

    transact(transactor.commit_transaction)
    transact(transactor.abort_transaction)
    position = ConsumerGroupTopicPartitions(group, [TopicPartition(ledger, 1, 2, metadata="a note")])
    source_admin.alter_consumer_group_offsets([position])[group].result(PATIENCE)

    file = java.write_properties(target.home / "client.properties", kafka.java_settings())
    start = ["--from", kafka.bootstrap, "--client-config", file, "--topic", prices, "--topic", ledger, "--topic", brief]
    findings = " ".join(target.ask("mirror", "start", "old", *start)["not_honoured"])
    assert f"Topic {ledger}: unclean.leader.election.enable=true" in findings and "passwords of" in findings
    assert f"Topic {brief}: delete.retention.ms is under a minute" in findings
    assert "mirror promote old" in target.attempt("produce", ledger, stdin="mine\n").stderr

    source_admin.create_partitions([NewPartitions(ledger, 3)])[ledger].result(PATIENCE)
    until("the producer sees the partition", lambda: len(transactor.list_topics(ledger).topics[ledger].partitions) == 3)
    transact(transactor.commit_transaction, 3)

    def refuse_and_abort(patience):
        assert "open transaction" in target.attempt("mirror", "promote", "old").stderr
        transactor.abort_transaction(patience)

    transact(refuse_and_abort, 3)
    for protocol in "classic", "consumer":
        reader = {"group.id": f"{group}-{protocol}", "group.protocol": protocol, "enable.auto.commit": False}
        with contextlib.closing(Consumer(settings | reader | {"auto.offset.reset": "earliest"})) as consumer:
            consumer.subscribe([ledger])
            assert not consumer.poll(PATIENCE).error()
            assert f'{protocol}" is still reading' in target.attempt("mirror", "promote", "old").stderr
    assert target.ask("mirror", "promote", "old")["state"] == "promoted"

    assert len(contents(target, ledger)) == 5 and contents(target, ledger) == contents(kafka, ledger)
    # Each side compacts by itself, so only the last record of each key is sure to be on both.
    copy, original = ({record[3]: record for record in contents(side, prices)} for side in (target, kafka))
    assert len(copy) == 5 and copy == original
    kept = {topic["name"]: topic["settings"] for topic in target.ask("topic", "list")}
    assert (kept[prices]["cleanup.policy"], kept[ledger]["retention.ms"]) == ("compact", "30d")
    with contextlib.closing(Consumer(target.librdkafka_settings() | {"group.id": group})) as consumer:
        [found] = consumer.committed([TopicPartition(ledger, 1)], PATIENCE)
    assert (found.offset, found.metadata) == (2, "a note")


def test_a_clients_own_file_logs_in_whatever_its_stores_are(kafka, own_cluster, tmp_path):
    def keytool(*args):
        subprocess.run(["keytool", *map(str, args), "-noprompt"], check=True, capture_output=True, cwd=tmp_path)

    def attempt(properties):
        file = java.write_properties(tmp_path / "client.properties", properties)
        return target.attempt("mirror", "start", "old", "--from", kafka.bootstrap, "--client-config", file, "--dry-run")

    def stores(kind):
        files = {"truststore": f"trust.{kind}", "keystore": f"own.{kind}"}
        locations = {f"ssl.{store}.location": tmp_path / file for store, file in files.items()}
        return usual | locations | {f"ssl.{store}.password": "changeit" for store in files}

    target = own_cluster(1)
    target.start(target.nodes)
    usual, authority = kafka.java_settings(), kafka.authority.own.certificate
    own, stranger = kafka.authority.issue("mover"), type(kafka.authority)(tmp_path).own
    bundle = ["openssl", "pkcs12", "-export", "-in", own.certificate, "-inkey", own.key, "-out", tmp_path / "own.p12"]
    subprocess.run([*bundle, "-passout", "pass:changeit"], check=True)
    passwords = ["-srcstorepass", "changeit", "-deststorepass", "changeit"]
    keytool(
        "-importkeystore", "-srckeystore", "own.p12", "-destkeystore", "own.jks", "-deststoretype", "jks", *passwords
    )
    for kind, name in ("p12", "pkcs12"), ("jks", "jks"):
        keytool(
            "-importcert",
            "-file",
            authority,
            "-keystore",
            f"trust.{kind}",
            "-storetype",
            name,
            "-storepass",
            "changeit",
        )
    inline = usual | {"ssl.truststore.certificates": " ".join(authority.read_text().split())}
    pems = kafka.librdkafka_settings() | {"ssl.certificate.location": own.certificate, "ssl.key.location": own.key}

    for properties in stores("p12"), stores("jks"), inline, pems, usual | {"ssl.endpoint.identification.algorithm": ""}:
        assert attempt(properties).stderr == "", properties
    for properties, cause in [
        ({}, "speaks TLS"),
        (usual | {"ssl.truststore.location": stranger.certificate}, "TLS failed"),
        (stores("jks") | {"ssl.truststore.password": "hush-hush"}, "check its password"),
        (pems | {"sasl.password": "hush-hush"}, "login"),
    ]:
        refusal = attempt(properties).stderr
        assert cause in refusal and "hush" not in refusal, refusal
    assert target.ask("mirror", "status") == []


def test_the_guide_moves_a_running_application_through_the_death_of_a_node_on_each_side(
    kafka, source_topic, target, group
):
    guide = (SOURCE / "docs/moving.md").read_text().split("\n## Reference")[0]
    look, start, watch, promote, finish = re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)
    java.write_properties(target.home / "client.properties", kafka.java_settings())
    shell = target.shell()
    shell["PATH"] = f"{program().parent}:{shell['PATH']}"

    def follow(step):
        command = ["bash", "-euc", step.replace("kafka1:9092,kafka2:9092", kafka.bootstrap)]
        done = subprocess.run(command, env=shell, cwd=target.home, capture_output=True, text=True, timeout=PATIENCE)
        return done.stdout + done.stderr

    shop = Shop(source_topic(6), group)
    with shop.running(kafka):
        shop.goes_on()
        assert shop.topic in follow(look) and target.ask("topic", "list") == []
        assert "Mirror old copies" in follow(start)
        shop.goes_on()
        assert kafka.stop(2, signal.SIGKILL)
        shop.goes_on()
        assert "running" in follow(watch)
        assert "was not promoted" in follow(promote)
        leader = target.ask("cluster", "status")["leader"]
        assert target.stop(leader, signal.SIGKILL)
    assert "Promoted mirror old" in follow(promote)
    at_the_move = len(shop.billed)
    assert contents(target, shop.topic) == contents(kafka, shop.topic) and at_the_move < len(shop.acknowledged)

    with shop.running(target):
        shop.goes_on()
        assert re.search(f"{group} +kafka +1 ", follow(finish))
    rest = target.run("consume", shop.topic).split()
    assert sorted(map(int, rest)) == sorted(shop.acknowledged)
    with contextlib.closing(Consumer(target.librdkafka_settings() | QUIET | {"group.id": group})) as consumer:
        consumer.subscribe([shop.topic])

        def has_billed_all():
            shop.billed += [int(it.value()) for it in consumer.consume(10_000, 0.2) if not it.error()]
            return set(shop.billed) >= set(shop.acknowledged)

        until("all is billed", has_billed_all)
    assert [number for number, times in collections.Counter(shop.billed).items() if times > 1] == []
