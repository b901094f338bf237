"""Transactions through real client libraries, each behind the same calls, so that one case serves for all of them.

A library's `ask` takes these orders, and answers with words. Producers and memberships are known by their numbers.

    start TRANSACTIONAL_ID TIMEOUT_MS       A new producer, which has called `initTransactions`.
    begin PRODUCER      commit PRODUCER     abort PRODUCER
    send PRODUCER TOPIC PARTITION KEY VALUE                     Waits until the record is acknowledged.
    send-position PRODUCER MEMBERSHIP TOPIC PARTITION OFFSET
    join GROUP TOPIC...                     The membership that the group's one consumer has once it holds the topics.
    position GROUP TOPIC PARTITION WAIT_MS  What that consumer is told has been committed, or -1.
    read TOPIC PARTITION ISOLATION          The values that a new consumer is given, up to the end that it is told.
    end TOPIC PARTITION ISOLATION           That end.
    forget                                  Drops all producers and consumers, and ends no transaction.
"""

import contextlib
import select
import subprocess
import time

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

from harness import java
from harness.cluster import environment
from harness.drivers import JAVA_PROJECTS
from harness.waiting import PATIENCE
from transactions import fresh_id

# Of these, only the first follows KIP-890.
LIBRARIES = ["java-4.4", "java-3.8", "librdkafka"]
COMMITTED, UNCOMMITTED = "read_committed", "read_uncommitted"


class Failure(Exception):
    """The library gave an error. This has the name of Java's exception, or of librdkafka's code."""


class Jvm:
    """A program that takes one order a line, and answers `ok` with any words, or `error` with an exception's name."""

    def __init__(self, command, log):
        self.log = log
        with open(log, "ab") as errors:
            self._process = subprocess.Popen(
                command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
            )

    def ask(self, *order):
        print(*order, file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], PATIENCE)[0]:
            # A late answer would be taken for that of the next order.
            self.close()
        match self._process.stdout.readline().split():
            case ["ok", *words]:
                return words
            case ["error", name]:
                raise Failure(name)
        raise AssertionError(f"there is no answer to {order}:\n{self.log.read_text()[-3000:]}")

    @property
    def is_running(self):
        return self._process.poll() is None

    def close(self):
        self._process.kill()
        self._process.wait()


class Library:
    """What the cases call."""

    def start(self, name=None, timeout_ms=600_000):
        name = name or fresh_id()
        return Instance(self, name, *self.ask("start", name, timeout_ms))

    def read(self, topic, partition=0, isolation=COMMITTED):
        return self.ask("read", topic, partition, isolation)

    def end(self, topic, partition=0, isolation=COMMITTED):
        return int(*self.ask("end", topic, partition, isolation))

    def join(self, group, *topics):
        return int(*self.ask("join", group, *topics))

    def position(self, group, topic, wait_ms=PATIENCE * 1000):
        return int(*self.ask("position", group, topic, 0, wait_ms))


class Instance:
    """One producer with a transactional id."""

    def __init__(self, library, name, number):
        self.library = library
        self.name = name
        self.number = number

    def begin(self):
        self.library.ask("begin", self.number)

    def send(self, topic, value, partition=0, key="key"):
        self.library.ask("send", self.number, topic, partition, key, value)

    def send_position(self, membership, topic, offset):
        self.library.ask("send-position", self.number, membership, topic, 0, offset)

    def commit(self):
        self.library.ask("commit", self.number)

    def abort(self):
        self.library.ask("abort", self.number)


class Java(Jvm, Library):
    """One JVM, which runs `java/transactor`."""

    def __init__(self, client, cluster):
        self.name = client
        command = java.own_command("transactor", "Transactor", cluster.bootstrap, project=JAVA_PROJECTS[client])
        super().__init__(command, cluster.home / f"transactor-{client}.log")


class Librdkafka(Library):
    """It runs in this process."""

    name = "librdkafka"
    is_running = True

    def __init__(self, cluster):
        self._settings = cluster.librdkafka_settings() | {"log_level": 0, "retry.backoff.ms": 10}
        self._producers = []
        self._members = {}
        self._memberships = []

    def ask(self, verb, *words):
        try:
            return getattr(self, "_" + verb.replace("-", "_"))(*words) or []
        except KafkaException as error:
            raise Failure(error.args[0].name()) from error

    def close(self):
        self._forget()

    def _start(self, name, timeout_ms):
        settings = {"transactional.id": name, "transaction.timeout.ms": timeout_ms, "linger.ms": 0}
        self._producers.append(Producer(self._settings | settings))
        # Without this it has no connection when it first looks for its coordinator, and waits half a second.
        self._producers[-1].list_topics(timeout=PATIENCE)
        self._producers[-1].init_transactions(PATIENCE)
        return [len(self._producers) - 1]

    def _begin(self, producer):
        self._producers[producer].begin_transaction()

    def _commit(self, producer):
        self._producers[producer].commit_transaction(PATIENCE)

    def _abort(self, producer):
        self._producers[producer].abort_transaction(PATIENCE)

    def _send(self, producer, topic, partition, key, value):
        errors = []
        # Left to itself, it asks about a topic that is new to it only once a second.
        self._producers[producer].list_topics(topic, PATIENCE)
        self._producers[producer].produce(topic, value, key, partition, lambda error, _: errors.append(error))
        assert self._producers[producer].flush(PATIENCE) == 0
        if errors != [None]:
            raise KafkaException(*errors)

    def _send_position(self, producer, membership, topic, partition, offset):
        positions = [TopicPartition(topic, partition, offset)]
        self._producers[producer].send_offsets_to_transaction(positions, self._memberships[membership], PATIENCE)

    def _join(self, group, *topics):
        member = self._member(group)
        member.subscribe(list(topics))
        deadline = time.monotonic() + PATIENCE
        while {it.topic for it in member.assignment()} != set(topics):
            assert time.monotonic() < deadline, f"the member of {group} is not given {topics}"
            member.poll(0.02)
        self._memberships.append(member.consumer_group_metadata())
        return [len(self._memberships) - 1]

    def _position(self, group, topic, partition, wait_ms):
        [found] = self._member(group).committed([TopicPartition(topic, partition)], wait_ms / 1000)
        if found.error:
            raise KafkaException(found.error)
        return [max(found.offset, -1)]

    def _read(self, topic, partition, isolation):
        values = []
        with contextlib.closing(self._consumer("unused", isolation)) as reader:
            reader.assign([TopicPartition(topic, partition, OFFSET_BEGINNING)])
            while not (message := reader.poll(PATIENCE)).error():
                values.append(message.value().decode())
        assert message.error().code() == KafkaError._PARTITION_EOF
        return values

    def _end(self, topic, partition, isolation):
        with contextlib.closing(self._consumer("unused", isolation)) as reader:
            return [reader.get_watermark_offsets(TopicPartition(topic, partition), PATIENCE)[1]]

    def _forget(self):
        for member in self._members.values():
            member.close()
        self._producers.clear()
        self._members.clear()
        self._memberships.clear()

    def _member(self, group):
        if group not in self._members:
            self._members[group] = self._consumer(group, COMMITTED)
        return self._members[group]

    def _consumer(self, group, isolation):
        settings = {"group.id": group, "isolation.level": isolation, "enable.auto.commit": False}
        # The end of a partition is reported only when a fetch has waited in vain.
        return Consumer(self._settings | settings | {"enable.partition.eof": True, "fetch.wait.max.ms": 10})
