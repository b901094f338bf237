"""What can befall a node that has a network and a disk of its own."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from .cluster import Cluster
from .machines import Namespaces
from .waiting import meanwhile

FULL_DISK = "full disk"


class Faults:
    """Must be made inside `machines.isolated`, before the nodes start. Each fault is a context, in which it lasts."""

    def __init__(self, cluster: Cluster, offer: Callable[[], object]) -> None:
        """`offer` is repeated while a node starts again, so that the load goes on."""
        self.cluster = cluster
        self.machines = cluster.machines = Namespaces({node: cluster.directory(node) for node in cluster.nodes})
        self._offer = offer

    def by_name(self) -> dict[str, Callable[[int], contextlib.AbstractContextManager[None]]]:
        return {
            "kill -9": self._killed,
            "freeze": self._frozen,
            "cut from its peers": lambda node: self._cut(node, "peers"),
            "cut from everyone": lambda node: self._cut(node, "peers", "clients"),
            FULL_DISK: self._full,
        }

    @contextlib.contextmanager
    def _killed(self, node: int) -> Iterator[None]:
        self.cluster.stop(node, signal.SIGKILL)
        yield
        meanwhile(self._offer, self.cluster.start, [node])

    @contextlib.contextmanager
    def _frozen(self, node: int) -> Iterator[None]:
        self.cluster.processes[node].send_signal(signal.SIGSTOP)
        yield
        self.cluster.processes[node].send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _cut(self, node: int, *networks: str) -> Iterator[None]:
        for network in networks:
            self.machines.unplug(node, network)
        yield
        for network in networks:
            self.machines.plug(node, network)

    @contextlib.contextmanager
    def _full(self, node: int) -> Iterator[None]:
        self.machines.fill_disk(node)
        yield
        self.machines.free_disk(node)
        # Kafka never uses a directory again after a failed write, until it is restarted.
        if self.cluster.broker == "kafka":
            self.cluster.processes[node].kill()
            self.cluster.processes[node].wait()
        # A node stops when a write fails, and its supervisor starts it again.
        if self.cluster.processes[node].poll() is not None:
            del self.cluster.processes[node]
            meanwhile(self._offer, self.cluster.start, [node])
