"""Judges a soak: what producers were told, beside what is stored and what their group read."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .drivers import Record


class Reading(NamedTuple):
    """A record that a member was given, and what its group had long since committed in that partition."""

    record: Record
    committed: int


class Ledger(NamedTuple):
    """One topic's history. A value is `PRODUCER-NUMBER`, and each producer numbers its records as it sends them."""

    sent: set[str]
    delivered: Sequence[Record]
    # In the order of their offsets.
    stored: Sequence[Record]
    readings: Sequence[Reading]
    is_idempotent: bool

    def anomalies(self) -> dict[str, list[Record]]:
        """The records that show each kind of anomaly, for the kinds that are there."""
        return self.anomalies_of_writing() | self.anomalies_of_reading()

    def anomalies_of_writing(self) -> dict[str, list[Record]]:
        stored = set(self.stored)
        values = {it.value for it in stored}
        found = {
            "lost": [it for it in self.delivered if it.value not in values],
            "not where it was said to be": [it for it in self.delivered if it.offset >= 0 and it not in stored],
            "never sent": [it for it in self.stored if it.value not in self.sent],
            "stored twice": self.doubled() if self.is_idempotent else [],
            "reordered": list(overtaken(self.stored)) if self.is_idempotent else [],
        }
        return {kind: records for kind, records in found.items() if records}

    def anomalies_of_reading(self) -> dict[str, list[Record]]:
        stored = set(self.stored)
        read = {it.record for it in self.readings}
        found = {
            "skipped by the group": sorted(stored - read),
            "read, but not stored": sorted(read - stored),
            "read again after its commit": [it.record for it in self.readings if it.record.offset < it.committed],
        }
        return {kind: records for kind, records in found.items() if records}

    def doubled(self) -> list[Record]:
        """Every copy but the first."""
        first = {it.value: it for it in reversed(self.stored)}
        return [it for it in self.stored if first[it.value] != it]


def overtaken(stored: Iterable[Record]) -> Iterator[Record]:
    """The records that lie behind a later one of their producer, in their partition."""
    latest: dict[tuple[str, int], int] = collections.defaultdict(int)
    for record in stored:
        producer, number = record.value.split("-")
        if int(number) < latest[producer, record.partition]:
            yield record
        latest[producer, record.partition] = max(latest[producer, record.partition], int(number))
