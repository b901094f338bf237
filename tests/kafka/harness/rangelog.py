"""A cluster of `rangelog serve` processes."""

import functools
import json
import os
import subprocess
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .builds import SOURCE, TARGET
from .certificates import Identity
from .cluster import ADMINISTRATOR, Cluster, Login, environment
from .waiting import PATIENCE


@functools.cache
def program() -> Path:
    """`cargo test` names the one that it has built."""
    if named := os.environ.get("RANGELOG_BINARY"):
        return Path(named).resolve()
    subprocess.run(["cargo", "build", "--locked", "--package", "rangelog"], cwd=SOURCE, check=True)
    return TARGET / "debug" / "rangelog"


class Rangelog(Cluster):
    broker = "rangelog"

    @functools.cached_property
    def identity(self) -> Identity:
        assert self.authority
        return self.authority.issue("node")

    def prepare(self, node: int) -> list[str]:
        settings = {
            "node_id": node,
            "data_dir": self.directory(node),
            "peers": ",".join(f"{it}={self.address('peer', it)}" for it in self.nodes),
            "listen": self.address("grpc", node),
            **{f"{listener}_listen": self.address(listener, node) for listener in ("peer", "http", "kafka")},
            "disk.min_free": "1MiB",
            "group.initial_rebalance_delay": "0ms",
        }
        if self.authority:
            password_file = self.home / f"node{node}.password"
            password_file.write_text(ADMINISTRATOR.password)
            settings |= {"auth": "true", "admin_password_file": password_file}
            settings |= {"tls_cert": self.identity.certificate, "tls_key": self.identity.key}
        flags = (f"--set={name}={value}" for name, value in (settings | self.settings).items())
        return [str(program()), "serve", *flags]

    def is_ready(self, output: str) -> bool:
        return "is ready" in output

    def is_whole(self) -> bool:
        def sees_it_whole(node: int) -> bool:
            status = self.ask("cluster", "status", "--server", self.address("grpc", node))
            return not status["under_replicated"] and all(it["alive"] for it in status["nodes"])

        return all(map(sees_it_whole, self.nodes))

    def shell(self, login: Login = ADMINISTRATOR) -> dict[str, str]:
        """The environment in which `rangelog` is a client of this cluster."""
        variables = environment() | {"RANGELOG_SERVER": self.addresses("grpc")}
        if self.authority:
            variables["RANGELOG_TLS_CA"] = str(self.authority.own.certificate)
            variables |= {"RANGELOG_USER": login.user, "RANGELOG_PASSWORD": login.password}
        return variables

    def attempt(self, *args: object, stdin: str = "", login: Login = ADMINISTRATOR) -> subprocess.CompletedProcess[str]:
        """Runs a client command, which may fail."""
        command = [str(program()), *map(str, args)]
        shell = self.shell(login)
        return subprocess.run(command, input=stdin, env=shell, capture_output=True, text=True, timeout=PATIENCE)

    def run(self, *args: object, stdin: str = "", login: Login = ADMINISTRATOR) -> str:
        """The output of a client command, which must succeed."""
        done = self.attempt(*args, stdin=stdin, login=login)
        assert done.returncode == 0, f"rangelog {args}: {done.stderr}"
        return done.stdout

    def ask(self, *args: object) -> Any:
        return json.loads(self.run(*args, "--json"))

    def launch(self, *args: object) -> subprocess.Popen[bytes]:
        """Starts a client command, which the caller must end."""
        return subprocess.Popen([str(program()), *map(str, args)], env=self.shell())

    def produce(self, topic: str, records: list[dict[str, Any]], *options: object) -> None:
        """Writes through the native protocol."""
        self.run("produce", topic, "--format", "json", *options, stdin="".join(f"{json.dumps(it)}\n" for it in records))

    def consume(self, topic: str, *options: object) -> list[Any]:
        """Reads through the native protocol."""
        return [json.loads(line) for line in self.run("consume", topic, "--format", "json", *options).splitlines()]

    def create_elastic(self, topic: str, partitions: int, settings: Mapping[str, object] = {}) -> None:
        flags = (f"--set={name}={value}" for name, value in {"kafka.partitions": partitions, **settings}.items())
        self.run("topic", "create", topic, "--elastic", *flags)

    def metric(self, name: str, **labels: str) -> list[float]:
        """The value of each series that has these labels, on any node. The cluster must not be secured."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines: list[str] = []
        for node in self.nodes:
            with opener.open(f"http://{self.address('http', node)}/metrics", timeout=PATIENCE) as page:
                lines += page.read().decode().splitlines()
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        series = (line for line in lines if line.startswith(name + "{") and all(it in line for it in wanted))
        return [float(line.split()[-1]) for line in series]
