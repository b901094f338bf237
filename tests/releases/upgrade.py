#!/usr/bin/env python3
"""Upgrades a loaded cluster of the last release node by node, and puts that release back on the way.

It exits 0 if no record was lost or doubled. The clients are the old release's `rangelog` and librdkafka, so it needs
the packages of tests/kafka/requirements.txt.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from signal import SIGKILL, SIGTERM, Signals

from load import Load
from nodes import IDS, PATIENCE, Nodes, wait_until

RELEASE = "07f2b92"


def version(binary: Path) -> str:
    return subprocess.check_output([binary, "--version"], text=True).split()[1]


def digests(directory: Path) -> dict[Path, bytes]:
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


class Upgrade:
    def __init__(self, nodes: Nodes, old: Path, new: Path) -> None:
        self.nodes = nodes
        self.old = old
        self.new = new
        self.running = dict.fromkeys(IDS, old)
        self.steps = 0
        for node in IDS:
            nodes.start(node, old)
        nodes.wait_until_whole()
        self.load = Load(nodes)

    def run(self) -> None:
        self.load.wait_for_progress()
        self.restart(1, SIGTERM, self.new)
        self.restart(2, SIGTERM, self.new)
        self.restart(1, SIGTERM, self.old)
        self.restart(2, SIGKILL, self.old)
        self.restart(1, SIGKILL, self.new)
        self.restart(2, SIGTERM, self.new)
        self.restart(3, SIGTERM, self.new)
        self.nodes.stop(3, SIGTERM)
        self.check_old_release_is_refused(3)
        self.start(3, self.new)
        self.load.finish()
        print(f"Nothing was lost or doubled. Records sent, stored and read by a group: {self.load.sent}")

    def restart(self, node: int, signal: Signals, binary: Path) -> None:
        print(f"node {node}: {signal.name}, then {version(binary)}", flush=True)
        self.nodes.stop(node, signal)
        self.start(node, binary)

    def start(self, node: int, binary: Path) -> None:
        self.nodes.start(node, binary)
        self.running[node] = binary
        self.nodes.wait_until_whole()
        wait_until("`cluster status` shows each node's release and the level", self.status_is_right)
        self.administer()
        self.load.wait_for_progress()

    def status_is_right(self) -> bool:
        upgraded = [node for node in IDS if self.running[node] == self.new]
        if not upgraded:
            return True
        command = [str(self.new), *self.nodes.command("cluster status --json", upgraded[0])[1:]]
        status = json.loads(subprocess.check_output(command))
        newest = max(node["max_format_level"] for node in status["nodes"])
        expected = [(version(self.running[node]), newest if node in upgraded else newest - 1) for node in IDS]
        shown = [(node["version"], node["max_format_level"]) for node in status["nodes"]]
        return shown == expected and status["format_level"] == min(level for _, level in expected)

    def administer(self) -> None:
        """Changes the metadata through every node, and checks that both releases have applied it alike."""
        self.steps += 1
        for node in IDS:
            name = f"step{self.steps}-node{node}"
            self.nodes.run(f"topic create {name} --set retention.ms=30d", node)
            self.nodes.run(f"topic alter {name} --ranges 2", node)
            self.nodes.run(f"user add {name}", node, "a long password")
            self.nodes.run(f"user password {name}", node, "another password")
        self.nodes.run(f"topic delete step{self.steps}-node1")
        for topic in "elastic", "kafka-elastic":
            ranges = self.nodes.ask(f"topic describe {topic}")["ranges"]
            active = [it["range"] for it in ranges if it["state"] == "active"]
            self.nodes.run(f"topic {'split' if len(active) == 1 else 'merge'} {topic} --range {active[0]}")

        def view(node: int) -> object:
            topics = [(it["name"], it["ranges"], it["replicas"]) for it in self.nodes.ask("topic list", node)]
            return topics, [it["user"] for it in self.nodes.ask("user list", node)]

        wait_until("the nodes agree", lambda: view(1) == view(2) == view(3))

    def check_old_release_is_refused(self, node: int) -> None:
        before = digests(self.nodes.directory(node))
        refused = subprocess.run(self.nodes.serve_command(node, self.old), capture_output=True, timeout=PATIENCE)
        assert refused.returncode == 1 and b"newer release" in refused.stderr, refused
        assert digests(self.nodes.directory(node)) == before, "the old release changed the directory"
        print(f"node {node}: {version(self.old)} is refused now, and changed nothing", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("new", type=Path, help="the rangelog to upgrade to, such as target/debug/rangelog")
    parser.add_argument("--old", type=Path, help=f"a build of {RELEASE}; by default one is made")
    arguments = parser.parse_args()
    build = [str(Path(__file__).parent / "build.sh"), RELEASE]
    old = arguments.old or Path(subprocess.check_output(build, text=True).strip())
    nodes = Nodes(Path(tempfile.mkdtemp(prefix="rangelog-upgrade-")), old)
    upgrade = None
    try:
        upgrade = Upgrade(nodes, old, arguments.new)
        upgrade.run()
    except BaseException:
        print(f"The nodes' directories and logs are in {nodes.home}")
        raise
    finally:
        if upgrade:
            upgrade.load.abandon()
        for process in nodes.processes.values():
            process.kill()
            process.wait()
    shutil.rmtree(nodes.home)


if __name__ == "__main__":
    main()
