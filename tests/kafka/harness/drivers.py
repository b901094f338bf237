"""Each client library is wrapped in a small program, its driver, so that one case serves for all of them.

A driver is one producer, one member of a group and one admin client. All have their library's default settings, except
that a new group starts at the oldest record. A *careful* driver also asks for `acks=all`, and for idempotence if it is
one of `IDEMPOTENT`. On a secured cluster kafka-go and KafkaJS make shorter fetches, so that they leave a group sooner.
A driver reads one order a line, and ends when its input does.

    send TOPIC KEY VALUE            Later: `delivered VALUE PARTITION OFFSET`, with -1 for what it was not told, or
                                    `failed VALUE WHY`.
    join GROUP TOPIC                Until `leave`: `read VALUE PARTITION OFFSET`. An error that the library gives to the
                                    application is `warning WHY`, or `fatal WHY` if the application cannot go on.
    create-topic TOPIC PARTITIONS   delete-topic TOPIC          add-partitions TOPIC TOTAL      partitions TOPIC
    set-config TOPIC NAME VALUE     config TOPIC NAME           groups                          members GROUP
    committed GROUP TOPIC           delete-group GROUP          allow-reading PRINCIPAL TOPIC   readers TOPIC

Every order but `send` is answered with `ok` and the words that were asked for, or with `error WHY`. `committed` gives
the sum of the group's positions. A tombstone is read with the value `NULL`.

A driver that is one of `INCREMENTAL` also takes this order, with the `group.protocol` `consumer` or `classic`:

    join GROUP TOPIC PROTOCOL [INSTANCE_ID]

Its member then commits, ends a fetch and sends a classic heartbeat every 100 ms, and takes a `TOPIC` that begins with
`^` for a regular expression. It reports `assigned MOMENT TOPIC:PARTITION...` before it reads from those, and likewise
`revoked` before it lets go of them or once it has lost them. The moment is in microseconds since 1970.
"""

import functools
import json
import queue
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from . import go, java
from .builds import CASES, built
from .cluster import ADMINISTRATOR, Cluster, Login, environment
from .waiting import PATIENCE

CLIENTS = ["java-4.4", "java-3.8", "librdkafka", "franz-go", "sarama", "kafka-go", "kafkajs"]
# kafka-go has no idempotence, and sarama and KafkaJS leave it off.
IDEMPOTENT = ["java-4.4", "java-3.8", "librdkafka", "franz-go"]
# Those that can join a consumer group of KIP-848.
INCREMENTAL = ["java-4.4", "librdkafka", "franz-go"]
NO_VALUE = "NULL"
JAVA_PROJECTS = {"java-4.4": "kafka", "java-3.8": "older-client"}


class Record(NamedTuple):
    value: str
    partition: int
    offset: int


class Change(NamedTuple):
    """A member has been given these partitions, or has them no longer."""

    moment: int
    is_gain: bool
    partitions: frozenset[tuple[str, int]]


class Refused(Exception):
    """The library gave an error for an order."""


class Driver:
    """A running driver, and all that it has said so far."""

    def __init__(
        self,
        client: str,
        cluster: Cluster,
        login: Login = ADMINISTRATOR,
        careful: bool = False,
        settings: dict[str, object] | None = None,
    ) -> None:
        """Java's client and librdkafka can be given `settings` in place of those for `login`."""
        self.client = client
        self.sent: dict[str, float] = {}
        self.delivered: list[Record] = []
        self.failed: dict[str, str] = {}
        self.read: list[Record] = []
        self.changes: list[Change] = []
        self.warnings: list[str] = []
        self.longest_delivery = 0.0
        self.log = cluster.home / f"{client}-{uuid.uuid4().hex[:8]}.log"
        self._fatal: str | None = None
        self._answers: queue.Queue[list[str]] = queue.Queue()

        variables = {"BOOTSTRAP": cluster.bootstrap} | ({"CAREFUL": "1"} if careful else {})
        if cluster.authority:
            variables["AUTHORITY"] = str(cluster.authority.own.certificate)
            variables |= {"SCRAM_USER": login.user, "SCRAM_PASSWORD": login.password}
        with open(self.log, "wb") as log:
            self._process = subprocess.Popen(
                command(client) + arguments(client, cluster, login, settings),
                env=environment() | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def unsettled(self) -> int:
        """How many records are neither delivered nor failed."""
        return len(self.sent) - len(self.delivered) - len(self.failed)

    @property
    def owned(self) -> frozenset[tuple[str, int]]:
        owned: frozenset[tuple[str, int]] = frozenset()
        for change in self.changes:
            owned = owned | change.partitions if change.is_gain else owned - change.partitions
        return owned

    def send(self, topic: str, key: str, value: str) -> None:
        assert value not in self.sent, "a record is known by its value"
        self.sent[value] = time.monotonic()
        self._order("send", topic, key, value)

    def ask(self, *order: object) -> str:
        self._order(*order)
        kind, *words = self._answers.get(timeout=PATIENCE)
        self.check_running()
        if kind == "error":
            raise Refused(" ".join(words))
        return " ".join(words)

    def check_running(self) -> None:
        assert self._fatal is None, f"{self.client}: {self._fatal}\n{self.log.read_text(errors='replace')[-3000:]}"

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _order(self, *words: object) -> None:
        self.check_running()
        print(*words, file=self._process.stdin, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            match line.split():
                case ["delivered", value, partition, offset]:
                    self.longest_delivery = max(self.longest_delivery, time.monotonic() - self.sent[value])
                    self.delivered.append(Record(value, int(partition), int(offset)))
                case ["failed", value, *why]:
                    self.failed[value] = " ".join(why)
                case ["read", value, partition, offset]:
                    self.read.append(Record(value, int(partition), int(offset)))
                case ["assigned" | "revoked" as kind, moment, *names]:
                    partitions = frozenset((topic, int(number)) for topic, number in (it.split(":") for it in names))
                    self.changes.append(Change(int(moment), kind == "assigned", partitions))
                case ["warning", *why]:
                    self.warnings.append(" ".join(why))
                case ["ok" | "error", *_] as answer:
                    self._answers.put(answer)
                case _:
                    self._fatal = self._fatal or line
        self._fatal = self._fatal or "the driver has exited"
        self._answers.put(["error"])


def command(client: str) -> list[str]:
    """Fetches and compiles what the driver needs, the first time."""
    if client in JAVA_PROJECTS:
        return java.own_command("driver", "Driver", project=JAVA_PROJECTS[client])
    if client == "librdkafka":
        return [sys.executable, str(CASES / "python/driver.py")]
    if client == "kafkajs":
        return ["node", str(node_driver())]
    return [str(go.program("driver")), client]


def arguments(client: str, cluster: Cluster, login: Login, settings: dict[str, object] | None) -> list[str]:
    """Two libraries take their settings by name. The drivers of the others look at their environment."""
    if client in JAVA_PROJECTS:
        file = cluster.home / f"{uuid.uuid4()}.properties"
        return [str(java.write_properties(file, settings or cluster.java_settings(login)))]
    return [json.dumps(settings or cluster.librdkafka_settings(login))] if client == "librdkafka" else []


@functools.cache
def node_driver() -> Path:
    sources = list((CASES / "node").iterdir())

    def install(folder: Path) -> None:
        for source in sources:
            shutil.copy(source, folder)
        subprocess.run(
            ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=folder, check=True
        )

    return built("node", sources, install) / "driver.js"
