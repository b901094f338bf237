"""Kafka Connect in distributed mode, which keeps its connectors, offsets and statuses in compacted topics."""

import contextlib
import json
import signal
import urllib.error
import urllib.request

import compacted
import specs
from applications import output
from harness import java
from harness.waiting import PATIENCE, until

GROUP = "connect"
WORKERS = [1, 2]
TOPIC = "lines"
INTERNAL_TOPICS = {kind: f"connect-{kind}" for kind in ["config", "offset", "status"]}
STRINGS = "org.apache.kafka.connect.storage.StringConverter"
SETTINGS = {
    "group.id": GROUP,
    "key.converter": STRINGS,
    "value.converter": STRINGS,
    **{f"{kind}.storage.topic": topic for kind, topic in INTERNAL_TOPICS.items()},
    # Scanning every jar for plugins takes many seconds.
    "plugin.discovery": "service_load",
    "offset.flush.interval.ms": 200,
    "heartbeat.interval.ms": 1000,
    "scheduled.rebalance.max.delay.ms": 0,
    # A source's lines are written once only if retries are recognised, and no task is abandoned before it commits.
    "producer.enable.idempotence": "true",
    "session.timeout.ms": 60_000,
    "offset.flush.timeout.ms": 60_000,
    "task.shutdown.graceful.timeout.ms": 60_000,
}


class Connect:
    """Two workers that copy files from one folder to another through a topic."""

    def __init__(self, cluster, launch, home):
        self.cluster = cluster
        self.launch = launch
        self.home = home
        self.workers = []
        self.lines = {}
        for folder in ("in", "out"):
            (home / folder).mkdir()

    def start(self):
        self.workers = [self.launch(self.cluster, self.command(it)) for it in WORKERS]
        for worker in WORKERS:
            self.until(f"worker {worker} is ready", lambda worker=worker: self.attempt("GET", "health", worker=worker))

    def stop(self):
        """The first worker takes over all tasks before it stops too."""
        self.workers.pop().stop()
        self.until_all_work()
        self.workers.pop().stop()

    def command(self, worker):
        listener = {"listeners": f"http://{self.cluster.address('worker', worker)}"}
        file = java.write_properties(
            self.home / f"{worker}.properties", self.cluster.java_settings() | SETTINGS | listener
        )
        return java.own_command("connect", "Worker", file)

    def until(self, what, attempt):
        return self.workers[0].until(what, lambda: self.workers[-1].check_running() or attempt())

    def attempt(self, method, path, body=None, worker=1):
        """The answer in a list, which is empty if the worker is not listening yet, is rebalancing or refuses."""
        url = f"http://{self.cluster.address('worker', worker)}/{path}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), method=method)
        request.add_header("Content-Type", "application/json")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(urllib.error.URLError), opener.open(request, timeout=PATIENCE) as response:
            return [json.loads(response.read() or "null")]
        return []

    def ask(self, method, path, body=None):
        [answer] = self.until(f"{method} {path} is answered", lambda: self.attempt(method, path, body))
        return answer

    def follow(self, *files):
        for file in files:
            (self.home / "in" / file).touch()
            self.lines.setdefault(file, [])
        paths = ",".join(str(self.home / "in" / file) for file in self.lines)
        source = {"connector.class": "LineSource", "tasks.max": len(self.lines), "files": paths, "topic": TOPIC}
        self.ask("PUT", "connectors/source/config", source)

    def add_sink(self, name, topic):
        sink = {"connector.class": "LineSink", "tasks.max": 2, "topics": topic, "folder": str(self.home / "out")}
        self.ask("PUT", f"connectors/{name}/config", sink)

    def append(self, count=50):
        for file, lines in self.lines.items():
            new = [f"{file}-{len(lines) + it}" for it in range(count)]
            with open(self.home / "in" / file, "a") as end:
                end.writelines(f"{it}\n" for it in new)
            lines += new

    def copies(self):
        return {file.name: file.read_text().splitlines() for file in (self.home / "out").iterdir()}

    def until_copied(self):
        def are_copied():
            copies = self.copies()
            return all(lines[-1] in copies.get(file, []) for file, lines in self.lines.items())

        def offsets():
            listed = self.ask("GET", "connectors/source/offsets")["offsets"]
            return {it["partition"]["file"]: it["offset"]["lines"] for it in listed}

        self.until("the last lines are copied", are_copied)
        self.until("the offsets are stored", lambda: offsets() == {file: len(it) for file, it in self.lines.items()})

    def until_all_work(self):
        def do_all_work():
            connectors = self.ask("GET", "connectors?expand=status").values()
            tasks = [task for it in connectors for task in it["status"]["tasks"]]
            assert [it for it in tasks if it["state"] == "FAILED"] == []
            running = [it["worker_id"] for it in tasks if it["state"] == "RUNNING"]
            return len(running) == len(self.lines) + 2 and len(set(running)) == len(self.workers)

        self.until("all tasks run, some on each worker", do_all_work)


def is_cleaned(cluster, topic):
    """Kafka never cleans its last segment, so there a gap has to do."""
    records = compacted.stored(cluster, topic)
    return compacted.has_gaps(records) and (cluster.broker == "kafka" or records == compacted.latest(records))


def test_two_workers_copy_files_through_their_restart_and_a_killed_node(own_cluster, topics, launch, tmp_path):
    cluster = own_cluster(3, **compacted.PROMPT_CLEANERS)
    cluster.start(cluster.nodes)
    node = specs.Connection(*cluster.address("kafka", 1).rsplit(":", 1))
    topics.create(cluster, TOPIC, 4)
    topics.create(cluster, "unused", 1)
    connect = Connect(cluster, launch, tmp_path)
    connect.start()
    for topic in INTERNAL_TOPICS.values():
        assert compacted.alter(node, topic, compacted.EAGER) == 0

    connect.add_sink("removed", "unused")
    connect.add_sink("sink", TOPIC)
    for file in ["a", "b", "c"]:
        connect.follow(file)
        connect.append()
        connect.until_copied()
    connect.ask("DELETE", "connectors/removed")
    connect.until_all_work()
    connect.stop()
    assert connect.copies() == connect.lines

    for topic in INTERNAL_TOPICS.values():
        until(f"{topic} is cleaned", lambda topic=topic: is_cleaned(cluster, topic))
    connect.append()
    connect.start()
    assert sorted(connect.ask("GET", "connectors")) == ["sink", "source"]
    connect.until_copied()
    connect.until_all_work()
    assert connect.copies() == connect.lines

    connect.until("every partition has all its copies", cluster.is_whole)
    coordinator = node.ask("FindCoordinator", 3, Key=GROUP).NodeId
    connect.append()
    cluster.stop(coordinator, signal.SIGKILL)
    connect.append()
    connect.follow("d")
    connect.append()
    connect.until_copied()
    connect.until_all_work()

    assert output(cluster, TOPIC) == connect.lines
    # A sink whose commit met the failure is given those records again.
    assert {file: list(dict.fromkeys(lines)) for file, lines in connect.copies().items()} == connect.lines
