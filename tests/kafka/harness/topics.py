"""Makes a case's topics, which are fixed or elastic. An elastic one splits and merges until the case ends."""

from collections.abc import Mapping
from typing import Any

from confluent_kafka.admin import AdminClient, NewTopic

from .cluster import Cluster
from .rangelog import Rangelog
from .reshaper import Reshaper
from .waiting import PATIENCE

FIXED = "fixed"
ELASTIC = "elastic"
KINDS = [FIXED, ELASTIC]


def elastic_partitions(least: int) -> int:
    """An elastic topic has a power of two, and with one it could not split."""
    return max(2, 1 << (least - 1).bit_length())


class Topics:
    def __init__(self, kind: str, pause_seconds: float = 0.05) -> None:
        """The pause is between the changes of an elastic topic."""
        self.kind = kind
        self.pause_seconds = pause_seconds
        self.reshapers: dict[str, Reshaper] = {}

    def create(self, cluster: Cluster, name: str, partitions: int, settings: Mapping[str, object] = {}) -> None:
        """An elastic topic may get more partitions than were asked for, and has been split once already."""
        if self.kind == FIXED:
            admin: Any = AdminClient({**cluster.librdkafka_settings(), "log_level": 0})
            config = {key: str(value) for key, value in settings.items()}
            wanted = NewTopic(name, partitions, min(3, len(cluster.nodes)), config=config)
            admin.create_topics([wanted])[name].result(PATIENCE)
            return
        assert isinstance(cluster, Rangelog)
        if name in self.reshapers:
            self.reshapers[name].stop()
        partitions = elastic_partitions(partitions)
        cluster.create_elastic(name, partitions, settings)
        cluster.run("topic", "split", name, "--range", 0)
        self.reshapers[name] = Reshaper(cluster, name, partitions, self.pause_seconds)

    def changes(self) -> list[int]:
        """How many each elastic topic has had since it was handed over."""
        return [reshaper.made.total() for reshaper in self.reshapers.values()]

    def have_changed(self, earlier_changes: list[int]) -> bool:
        return all(now > earlier for now, earlier in zip(self.changes(), earlier_changes))

    def await_change(self) -> None:
        for reshaper in self.reshapers.values():
            reshaper.await_change()

    def prove_reshaped(self) -> None:
        """Fails unless each elastic topic that is left has been split and merged. After a quick case it waits."""
        for reshaper in self.reshapers.values():
            reshaper.await_split_and_merge()

    def close(self) -> None:
        for reshaper in self.reshapers.values():
            reshaper.stop()
