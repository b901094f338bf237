"""Three nodes on loopback, each of which runs whichever release it is told to."""

import json
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

IDS = (1, 2, 3)
PATIENCE = 90


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


class Nodes:
    def __init__(self, home: Path, cli: Path) -> None:
        self.home = home
        self.cli = cli
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.reserved: dict[tuple[str, int], socket.socket] = {}

    def address(self, kind: str, node: int) -> str:
        """A port stays bound here without listening, so that nobody else is given it while its node is down."""
        if (kind, node) not in self.reserved:
            self.reserved[kind, node] = socket.socket()
            self.reserved[kind, node].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.reserved[kind, node].bind(("127.0.0.1", 0))
        return f"127.0.0.1:{self.reserved[kind, node].getsockname()[1]}"

    def addresses(self, kind: str) -> str:
        return ",".join(self.address(kind, node) for node in IDS)

    def directory(self, node: int) -> Path:
        return self.home / f"node{node}"

    def serve_command(self, node: int, binary: Path) -> list[str]:
        flags = {
            "node-id": node,
            "data-dir": self.directory(node),
            "listen": self.address("grpc", node),
            "peer-listen": self.address("peer", node),
            "kafka-listen": self.address("kafka", node),
            "http-listen": "off",
            "peers": ",".join(f"{it}={self.address('peer', it)}" for it in IDS),
            "set": "disk.min_free=1MiB",
        }
        return [str(binary), "serve", *(f"--{flag}={value}" for flag, value in flags.items())]

    def start(self, node: int, binary: Path) -> None:
        with open(self.home / f"node{node}.log", "ab") as log:
            self.processes[node] = subprocess.Popen(self.serve_command(node, binary), stdout=log, stderr=log)

    def stop(self, node: int, signal: int) -> None:
        self.check_running()
        process = self.processes.pop(node)
        process.send_signal(signal)
        process.wait(PATIENCE)

    def check_running(self) -> None:
        for node, process in self.processes.items():
            assert process.poll() is None, f"node {node} has exited; see {self.home}/node{node}.log"

    def command(self, args: str, node: int | None = None) -> list[str]:
        servers = self.address("grpc", node) if node else self.addresses("grpc")
        return [str(self.cli), *args.split(), "--server", servers, "--timeout", f"{PATIENCE}s"]

    def run(self, args: str, node: int | None = None, stdin: str = "") -> str:
        done = subprocess.run(self.command(args, node), input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, f"rangelog {args}: {done.stderr}"
        return done.stdout

    def ask(self, args: str, node: int | None = None) -> Any:
        return json.loads(self.run(f"{args} --json", node))

    def wait_until_whole(self) -> None:
        """The documented condition for restarting the next node, as every node sees it."""

        def is_whole() -> bool:
            self.check_running()
            return all(self.ask("cluster status", node)["under_replicated"] == 0 for node in IDS)

        wait_until("nothing is under-replicated", is_whole)
