"""Splits and merges an elastic topic in the background, while a case uses it."""

import contextlib
import json
import random
import subprocess
import threading
from collections import Counter
from collections.abc import Mapping

from .rangelog import Rangelog
from .waiting import PATIENCE

HASHES = 1 << 32
# A reshaper stops by itself after this many attempts, which is far below the limit on a topic's ranges.
MAX_ATTEMPTS = 10_000


def possible_changes(spans: Mapping[int, tuple[int, int]], partitions: int) -> list[tuple[str, int]]:
    """What the active ranges allow, given the first and last hash of each. No range gets narrower than a partition."""
    changes = []
    for number, (first, last) in spans.items():
        width = last - first + 1
        other_half = first ^ width
        if width > HASHES // partitions:
            changes.append(("split", number))
        if (other_half, other_half + width - 1) in spans.values():
            changes.append(("merge", number))
    return changes


class Reshaper:
    """Makes one random change after another. One that fails is no error, since the case may be causing faults."""

    def __init__(self, cluster: Rangelog, topic: str, partitions: int, pause_seconds: float) -> None:
        self.cluster = cluster
        self.topic = topic
        self.partitions = partitions
        self.pause_seconds = pause_seconds
        self.made: Counter[str] = Counter()
        self.last_error = ""
        self._is_deleted = False
        self._stopping = threading.Event()
        self._progress = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def await_change(self) -> None:
        """Returns after the next change, or once the topic is deleted."""
        with self._progress:
            before = self.made.total()
            has_changed = self._progress.wait_for(lambda: self._is_deleted or self.made.total() > before, PATIENCE)
        assert has_changed, f"{self.topic} is no longer being reshaped: {self.last_error}"

    def await_split_and_merge(self) -> None:
        while not (self._is_deleted or self.made["split"] and self.made["merge"]):
            self.await_change()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        draw = random.Random(self.topic)
        for _ in range(MAX_ATTEMPTS):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._attempt_change(draw)
            if self._is_deleted or self._stopping.wait(self.pause_seconds):
                return

    def _attempt_change(self, draw: random.Random) -> None:
        if described := self._attempt("describe", "--json"):
            ranges = json.loads(described)["ranges"]
            spans = {it["range"]: (it["span"][0], it["span"][1]) for it in ranges if it["state"] != "sealed"}
            verb, number = draw.choice(possible_changes(spans, self.partitions))
            if self._attempt(verb, "--range", number):
                with self._progress:
                    self.made[verb] += 1
                    self._progress.notify_all()

    def _attempt(self, verb: str, *args: object) -> str:
        """What the command prints, which is nothing if it fails."""
        done = self.cluster.attempt("topic", verb, self.topic, *args)
        if done.returncode:
            with self._progress:
                self.last_error = done.stderr
                self._is_deleted = f"topic {self.topic} does not exist" in done.stderr
                self._progress.notify_all()
        return "" if done.returncode else done.stdout
