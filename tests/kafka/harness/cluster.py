"""What a cluster of either broker offers to the cases: addresses, logins, and nodes to stop and start."""

import abc
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from .certificates import Authority
from .machines import Loopback, Machines
from .waiting import PATIENCE, until


class Login(NamedTuple):
    user: str
    password: str
    mechanism: str = "SCRAM-SHA-512"


ADMINISTRATOR = Login("admin", "the-first-password")


def environment() -> dict[str, str]:
    """This process's, without the variables by which a developer may have set up a cluster of their own."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RANGELOG_")}


class Cluster(abc.ABC):
    """Nodes 1 to `size`. A secured one speaks SASL_SSL, checks permissions, and knows the `ADMINISTRATOR`."""

    broker: str

    def __init__(self, home: Path, size: int, secured: bool = False, settings: Mapping[str, object] = {}) -> None:
        """`settings` have the broker's own names, and are given to every node."""
        self.home = home
        self.nodes = range(1, size + 1)
        self.settings = dict(settings)
        self.authority = Authority(home) if secured else None
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.machines: Machines = Loopback()

    @abc.abstractmethod
    def prepare(self, node: int) -> list[str]:
        """Writes the files that a node needs, and returns the command that runs it."""

    @abc.abstractmethod
    def is_ready(self, output: str) -> bool:
        """Whether a node that has printed this serves clients."""

    @abc.abstractmethod
    def is_whole(self) -> bool:
        """Whether every node is a member, and every partition has all its copies, so that any node may be stopped."""

    def address(self, listener: str, node: int) -> str:
        return self.machines.address(listener, node)

    def addresses(self, listener: str) -> str:
        return ",".join(self.address(listener, node) for node in self.nodes)

    @property
    def bootstrap(self) -> str:
        return self.addresses("kafka")

    def directory(self, node: int) -> Path:
        return self.home / f"node{node}"

    def log(self, node: int) -> Path:
        return self.home / f"node{node}.log"

    def start(self, nodes: Iterable[int]) -> None:
        """Returns once they are ready."""
        logged_before = {}
        for node in nodes:
            assert node not in self.processes, f"node {node} is running"
            with open(self.log(node), "ab") as log:
                logged_before[node] = log.tell()
                command = self.machines.run_on(node, self.prepare(node))
                self.processes[node] = subprocess.Popen(command, stdout=log, stderr=log, env=environment())

        def are_ready() -> bool:
            self.check_running()
            outputs = (self.log(node).read_bytes()[start:] for node, start in logged_before.items())
            return all(self.is_ready(output.decode(errors="replace")) for output in outputs)

        until(f"nodes {list(logged_before)} are ready", are_ready)

    def stop(self, node: int, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns the node's exit status."""
        self.check_running()
        self.processes[node].send_signal(how)
        status = self.processes[node].wait(PATIENCE)
        del self.processes[node]
        return status

    def check_running(self) -> None:
        for node, process in self.processes.items():
            assert process.poll() is None, f"node {node} has exited:\n{self.log(node).read_text()[-4000:]}"

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        self.machines.close()

    def librdkafka_settings(self, login: Login = ADMINISTRATOR) -> dict[str, str]:
        """What a client needs to connect, and no more."""
        if not self.authority:
            return {"bootstrap.servers": self.bootstrap}
        return {
            "bootstrap.servers": self.bootstrap,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.authority.own.certificate),
            "sasl.mechanism": login.mechanism,
            "sasl.username": login.user,
            "sasl.password": login.password,
        }

    def java_settings(self, login: Login = ADMINISTRATOR) -> dict[str, object]:
        """What a client needs to connect, and no more."""
        if not self.authority:
            return {"bootstrap.servers": self.bootstrap}
        kind = "plain.Plain" if login.mechanism == "PLAIN" else "scram.Scram"
        module = f"org.apache.kafka.common.security.{kind}LoginModule"
        return {
            "bootstrap.servers": self.bootstrap,
            "security.protocol": "SASL_SSL",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.authority.own.certificate,
            "sasl.mechanism": login.mechanism,
            "sasl.jaas.config": f'{module} required username="{login.user}" password="{login.password}";',
        }
