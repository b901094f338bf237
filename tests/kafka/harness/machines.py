"""Where a cluster's nodes run: on loopback, or each with a network and a disk of its own, which can be made to fail."""

import ctypes
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

T = TypeVar("T")

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


class Machines(Protocol):
    def address(self, listener: str, node: int) -> str: ...

    def run_on(self, node: int, command: list[str]) -> list[str]: ...

    def close(self) -> None: ...


class Loopback:
    def __init__(self) -> None:
        self._claims: dict[tuple[str, int], socket.socket] = {}

    def address(self, listener: str, node: int) -> str:
        """The port stays bound here without listening, so that nobody else is given it while its node is down."""
        if (listener, node) not in self._claims:
            claim = self._claims[listener, node] = socket.socket()
            # Sharing is allowed only after the bind, so that this cannot join another cluster's claim.
            claim.bind(("127.0.0.1", 0))
            claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return "{}:{}".format(*self._claims[listener, node].getsockname())

    def run_on(self, node: int, command: list[str]) -> list[str]:
        return command

    def close(self) -> None:
        for claim in self._claims.values():
            claim.close()


def can_isolate() -> bool:
    return os.geteuid() == 0 and shutil.which("ip") is not None


def isolated(work: Callable[[], T]) -> T:
    """Does `work` in a thread with a network and mounts of its own. It has no route out, and leaves nothing behind."""

    def enter() -> T:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make namespaces")
        run("mount", "--make-rprivate", "/")
        run("ip", "link", "set", "lo", "up")
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter).result()


class Namespaces:
    """A network namespace and a disk in memory for each node. It must be made and used inside `isolated`.

    Nodes reach each other over one bridge, and clients reach them over another, so the two can be cut apart.
    """

    SUBNETS = {"clients": "10.0.0", "peers": "10.0.1"}
    # Nothing else runs in a node's namespace, so these are always free.
    LISTENERS = {
        "kafka": ("clients", 9092),
        "grpc": ("clients", 7400),
        "http": ("clients", 7402),
        "peer": ("peers", 7401),
        "controller": ("peers", 9093),
    }
    DISK_BYTES = 2 << 30

    def __init__(self, directories: Mapping[int, Path]) -> None:
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "this would change the machine's own network"
        self._directories = directories
        self._holders: dict[int, subprocess.Popen[bytes]] = {}
        for network in self.SUBNETS:
            run("ip", "link", "add", network, "up", "type", "bridge")
        run("ip", "address", "add", f"{self.SUBNETS['clients']}.254/24", "dev", "clients")
        for node, directory in directories.items():
            self._connect(node)
            directory.mkdir()
            run("mount", "-t", "tmpfs", "-o", f"size={self.DISK_BYTES}", "disk", directory)

    def _connect(self, node: int) -> None:
        # This process keeps the namespace while the node is down. It prints a line once it is inside.
        holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self._holders[node] = subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert holder.stdout and holder.stdout.readline()
        run(*self.run_on(node, ["ip", "link", "set", "lo", "up"]))
        for network, subnet in self.SUBNETS.items():
            run("ip", "link", "add", f"{network}{node}", "up", "type", "veth", "peer", network, "netns", holder.pid)
            run(*self.run_on(node, ["ip", "address", "add", f"{subnet}.{node}/24", "dev", network]))
            run(*self.run_on(node, ["ip", "link", "set", network, "up"]))
            self.plug(node, network)

    def address(self, listener: str, node: int) -> str:
        network, port = self.LISTENERS[listener]
        return f"{self.SUBNETS[network]}.{node}:{port}"

    def run_on(self, node: int, command: list[str]) -> list[str]:
        return ["nsenter", "--net", f"--target={self._holders[node].pid}", *command]

    def unplug(self, node: int, network: str) -> None:
        """Packets are dropped in silence, as by a dead switch."""
        run("ip", "link", "set", f"{network}{node}", "nomaster")

    def plug(self, node: int, network: str) -> None:
        run("ip", "link", "set", f"{network}{node}", "master", network)

    def fill_disk(self, node: int) -> None:
        ballast = self._directories[node] / "ballast"
        # Shrinking the disk first saves the memory. The ballast then takes the little room that is left.
        self._resize(node, shutil.disk_usage(ballast.parent).used + (16 << 20))
        subprocess.run(["dd", "if=/dev/zero", f"of={ballast}", "bs=4K"], capture_output=True)

    def free_disk(self, node: int) -> None:
        (self._directories[node] / "ballast").unlink()
        self._resize(node, self.DISK_BYTES)

    def _resize(self, node: int, size: int) -> None:
        run("mount", "-o", f"remount,size={size}", self._directories[node])

    def close(self) -> None:
        for holder in self._holders.values():
            holder.kill()
            holder.wait()


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)
