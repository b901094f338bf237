"""Java's `KafkaShareConsumer`, unmodified: called step by step, or left to work. The programs are in `java/share`."""

import re
from typing import NamedTuple

from harness import java
from harness.waiting import until
from shares import Delivery
from transactional_clients import Jvm


class Consumers(Jvm):
    """`Consumers.java` describes its orders."""

    def __init__(self, cluster):
        super().__init__(
            java.own_command("share", "Consumers", cluster.bootstrap), cluster.home / "share-consumers.log"
        )


class Consumer:
    """One member. After a poll that gives nothing, it goes on fetching in the background until it has records."""

    def __init__(self, jvm, group, topic, settings):
        self.jvm = jvm
        [self.number] = jvm.ask("join", group, topic, *(f"{name}={value}" for name, value in settings.items()))

    def ask(self, verb, *words):
        return self.jvm.ask(verb, self.number, *words)

    def poll(self):
        rows = (word.split(":") for word in self.ask("poll"))
        return [Delivery(int(offset), int(count), value, int(partition)) for offset, count, value, partition in rows]

    def take(self):
        """The records of the first poll that has any."""
        return until("a poll has records", self.poll)

    def acknowledge(self, **outcomes):
        """Gives each value its `AcknowledgeType`."""
        for value, outcome in outcomes.items():
            self.ask("acknowledge", value, outcome)

    def commit(self, **outcomes):
        """Acknowledges and calls `commitSync`. Returns the names of the exceptions."""
        self.acknowledge(**outcomes)
        return self.ask("commit-sync")

    def outcomes(self):
        """The last that its callback has heard of each offset. It hears only during other calls."""
        return {int(offset): outcome for offset, outcome in (word.split(":") for word in self.ask("outcomes"))}


class Event(NamedTuple):
    """`Workers.java` describes them."""

    time: int
    kind: str
    member: str
    count: int
    value: str


def workers_command(cluster, group, topic, members):
    return java.own_command("share", "Workers", cluster.bootstrap, group, topic, members)


def events(*programs, kind=r"\w+"):
    """All that these workers have printed, in order. A line that is still being written is left out."""
    rows = (row for it in programs for row in re.findall(rf"(?m)^event ({kind}) (\d+) (\S+) (\d+) (\S+)\n", it.output))
    return sorted(Event(int(time), kind, member, int(count), value) for kind, time, member, count, value in rows)


def confirmed(*programs):
    """The values whose acceptance the broker has confirmed, once for each time."""
    return [it.value for it in events(*programs, kind="confirmed")]


def returned(history):
    """The deliveries of records whose acceptance had been confirmed.

    One with a lower count is no such thing: it lay in a client's buffer while its lock ran out.
    """
    confirmed_counts, found = {}, []
    for event in history:
        if event.kind == "confirmed":
            confirmed_counts.setdefault(event.value, event.count)
        elif event.kind == "took" and event.count >= confirmed_counts.get(event.value, event.count + 1):
            found.append(event)
    return found
