"""One job's share of the bank: its instances, the transfers that it is fed, and a reader of what it commits."""

import contextlib
import itertools
import random
import re
import signal
import sys
from collections import Counter

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from harness import go, java, reading
from harness.builds import CASES
from harness.programs import Program
from harness.waiting import PATIENCE

from . import audit
from .audit import Entry, Transfer

# Each builds its program, the first time.
COMMANDS = {
    "java-4.4": lambda: java.own_command("bank", "Transfers"),
    "librdkafka": lambda: [sys.executable, str(CASES / "python/transfers.py")],
    "franz-go": lambda: [str(go.program("transfers"))],
    "streams": lambda: java.own_command("bank", "Balances"),
}
PARTITIONS = 4
ACCOUNTS = [f"account-{number}" for number in range(20)]
WRITTEN, POSITIONED = "written", "positioned"


class Instance:
    """A job's program, which keeps its transactional id and its files when it is killed and started again."""

    def __init__(self, job, number):
        self._job = job
        self._name = f"{job.name}-{number}"
        self._home = job.cluster.home / self._name
        self._home.mkdir()
        self._lives = itertools.count()
        self._earlier_output = ""
        self._times_trapped = 0
        self._start()

    @property
    def output(self):
        return self._earlier_output + self.program.output

    def set_trap(self, trap):
        self._times_trapped = self.output.count("trapped\n")
        (self._home / trap).touch()

    def is_trapped(self):
        return self.output.count("trapped\n") > self._times_trapped

    def freeze(self):
        self.program.send_signal(signal.SIGSTOP)
        self._clear_traps()

    def thaw(self):
        self.program.send_signal(signal.SIGCONT)

    def kill_and_restart(self):
        self.program.close()
        self._earlier_output = self.output
        self._clear_traps()
        self._start()

    def _start(self):
        self.client_id = f"{self._name}-life-{next(self._lives)}"
        arguments = [self._job.cluster.bootstrap, self._job.name, self._name, self.client_id, str(self._home)]
        self.program = Program(self._job.cluster, self._job.command + arguments + self._job.terms)

    def _clear_traps(self):
        for trap in (WRITTEN, POSITIONED):
            (self._home / trap).unlink(missing_ok=True)


class Job:
    """Its topics must exist. Transfer number N goes to partition N modulo `PARTITIONS`."""

    def __init__(self, name, cluster, program=None, terms=()):
        """It is named after its program, unless it is given another. `terms` are its instances' last arguments."""
        self.name = name
        self.command = COMMANDS[program or name]()
        self.terms = list(terms)
        self.cluster = cluster
        self.transfers = []
        self.watched = []
        self.longest_recovery = 0.0
        self._draw = random.Random(name)
        self._newest_booked = [-1] * PARTITIONS
        self._failures = []
        settings = cluster.librdkafka_settings() | {"log_level": 0}
        self._admin = AdminClient(settings)
        self._feeder = Producer(settings | {"enable.idempotence": True})
        self._watcher = Consumer(settings | {"group.id": "unused", "enable.auto.commit": False})
        self._watcher.assign([TopicPartition(f"{name}-entries", it, OFFSET_BEGINNING) for it in range(PARTITIONS)])
        self.instances = [Instance(self, number) for number in range(2)]

    def offer(self):
        """One more transfer for each partition."""
        for partition in range(PARTITIONS):
            transfer = Transfer(len(self.transfers), *self._draw.sample(ACCOUNTS, 2), self._draw.randrange(1, 1000))
            self.transfers.append(transfer)
            value = " ".join(map(str, transfer))
            self._feeder.produce(f"{self.name}-transfers", value, "any", partition, self._note_delivery)
        self.watch()

    def watch(self):
        self._feeder.poll(0)
        assert self._failures == [], f"{self.name} could not be fed"
        for instance in self.instances:
            instance.program.check_running()
        for message in self._watcher.consume(10_000, 0):
            if not message.error():
                self.watched.append(entry := parsed(message))
                source = entry.number % PARTITIONS
                self._newest_booked[source] = max(self._newest_booked[source], entry.number)

    def has_booked_since(self, transfers):
        """Whether one from each partition has been committed that came after so many `transfers`."""
        return min(self._newest_booked) >= transfers

    def is_shared_by(self, instances):
        """Whether these are the members of its group, and each has partitions."""
        try:
            group = self._admin.describe_consumer_groups([self.name], request_timeout=2)[self.name].result()
        except KafkaException:
            # librdkafka's admin client keeps asking a coordinator that has left the list of brokers.
            self._admin = AdminClient(self.cluster.librdkafka_settings() | {"log_level": 0})
            return False
        # Kafka Streams adds the name of its thread to a client id.
        busy = [re.sub("-StreamThread.*", "", it.client_id) for it in group.members if it.assignment.topic_partitions]
        return len(group.members) == len(busy) and sorted(busy) == sorted(it.client_id for it in instances)

    def has_booked_all(self):
        self.watch()
        return {it._replace(balance=None) for it in self.watched} >= set(audit.due(self.transfers))

    def has_committed_its_input(self):
        """After this no transfer is left to be booked again."""
        partitions = [TopicPartition(f"{self.name}-transfers", it) for it in range(PARTITIONS)]
        reader = Consumer(self.cluster.librdkafka_settings() | {"group.id": self.name, "log_level": 0})
        with contextlib.closing(reader):
            return {it.offset for it in reader.committed(partitions, PATIENCE)} == {len(self.transfers) // PARTITIONS}

    def stored(self, isolation="read_committed"):
        return [parsed(it) for it in reading.messages(self.cluster, f"{self.name}-entries", isolation)]

    def errors_survived(self):
        return Counter(why for it in self.instances for why in re.findall(r"(?m)^survived (.{1,60})", it.output))

    def __str__(self):
        logs = "".join(f"\n  {it.client_id}: {it.program.output[-1500:]}" for it in self.instances)
        return (
            f"{self.name}: {len(self.transfers)} transfers, of which the newest booked are {self._newest_booked}{logs}"
        )

    def close(self):
        for instance in self.instances:
            instance.program.close()
        self._watcher.close()

    def _note_delivery(self, error, _):
        if error:
            self._failures.append(error)


def parsed(message):
    return Entry(message.key().decode(), *map(int, message.value().split()))
