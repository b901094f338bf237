"""One client's share of a soak: several producers and a group, on a topic of their own."""

from collections.abc import Sequence
from typing import Any

from confluent_kafka import Consumer, TopicPartition

from .cluster import Cluster
from .drivers import IDEMPOTENT, Driver, Record
from .ledger import Ledger, Reading
from .waiting import PATIENCE

PARTITIONS = 8
PRODUCERS = 3
MEMBERS = 2
# A producer waits while it is this far ahead of its outcomes.
MAX_UNSETTLED = 50


class Load:
    """The topic and the group are named for the client."""

    def __init__(self, client: str, cluster: Cluster) -> None:
        self.client = client
        self.drivers = [Driver(client, cluster, careful=True) for _ in range(PRODUCERS)]
        self.members = self.drivers[:MEMBERS]
        self.longest_recovery = 0.0
        self._readings: list[Reading] = []
        self._readings_taken = [0] * MEMBERS
        self._values_read: set[str] = set()
        self._committed = [0] * PARTITIONS
        self._newly_committed = self._committed
        settings = {"group.id": client, "enable.auto.commit": False, "log_level": 0}
        self._observer: Any = Consumer({**cluster.librdkafka_settings(), **settings})

    def join(self) -> None:
        for member in self.members:
            member.ask("join", self.client, self.client)

    def offer(self) -> None:
        """One more record for each producer."""
        for index, driver in enumerate(self.drivers):
            driver.check_running()
            number = len(driver.sent)
            if driver.unsettled < MAX_UNSETTLED:
                driver.send(self.client, f"key-{index}-{number}", f"{index}-{number}")

    def mark(self) -> list[int]:
        """How many records each producer has sent."""
        return [len(driver.sent) for driver in self.drivers]

    def has_advanced(self, mark: Sequence[int]) -> bool:
        """Whether the group has read a record that each producer sent since the mark, and one in each partition."""
        self._take_readings()
        partitions: set[int] = set()
        for driver, sent in zip(self.drivers, mark):
            # Only the latest deliveries can be of records that were sent since.
            latest = driver.delivered[max(0, len(driver.delivered) - (len(driver.sent) - sent)) :]
            fresh = [it for it in latest if int(it.value.split("-")[1]) >= sent and it.value in self._values_read]
            if not fresh:
                return False
            partitions |= {it.partition for it in fresh}
        return len(partitions) == PARTITIONS

    def note_commits(self) -> None:
        """A commit counts from the next call on, since a member that began before it may still be reading."""
        self._take_readings()
        self._committed = self._newly_committed
        self._newly_committed = self.committed()

    def committed(self) -> list[int]:
        partitions = [TopicPartition(self.client, it) for it in range(PARTITIONS)]
        return [max(it.offset, 0) for it in self._observer.committed(partitions, PATIENCE)]

    def is_settled(self) -> bool:
        for driver in self.drivers:
            driver.check_running()
        return not any(driver.unsettled for driver in self.drivers)

    def ledger(self, stored: Sequence[Record]) -> Ledger:
        self._take_readings()
        sent = {value for driver in self.drivers for value in driver.sent}
        delivered = [record for driver in self.drivers for record in driver.delivered]
        return Ledger(sent, delivered, stored, self._readings, self.client in IDEMPOTENT)

    def __str__(self) -> str:
        def describe(driver: Driver) -> str:
            errors = [*driver.failed.values()][-1:] + driver.warnings[-1:]
            counts = f"{len(driver.sent)} sent, {driver.unsettled} unsettled, {len(driver.read)} read"
            return f"{counts}, last errors {errors}, log {driver.log}"

        return "\n    ".join([self.client, *map(describe, self.drivers)])

    def close(self) -> None:
        for driver in self.drivers:
            driver.close()
        self._observer.close()

    def _take_readings(self) -> None:
        for index, member in enumerate(self.members):
            records = member.read[self._readings_taken[index] :]
            self._readings_taken[index] += len(records)
            self._readings += [Reading(it, self._committed[it.partition]) for it in records]
            self._values_read |= {it.value for it in records}
