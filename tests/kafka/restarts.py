"""Idempotent librdkafka producers with their default settings, while every node is restarted in turn.

`python3 restarts.py RESTARTS` prints `restart N`, and waits for a line in reply: its caller owns the nodes. It fails
unless what was reported delivered is stored, once and in order. For each restart it also prints how long a record of
each topic waited at most, which means something only on a quiet machine.
"""

import collections
import json
import os
import select
import subprocess
import sys
import time

from confluent_kafka import Producer

from test_native_groups import command

BOOTSTRAP = os.environ["KAFKA_BOOTSTRAP"]
PATIENCE = 120
KEYS = [b"key-%d" % number for number in range(64)]
# librdkafka pipelines a partition's batches only while they are small, so records are written one by one.
STEP_SECONDS = 0.02
# A producer stops by itself when it is this far ahead of its acknowledgements.
MAX_UNACKNOWLEDGED = 10
# librdkafka's partitioner is not the one that elastic topics place keys by, so their batches are divided among ranges.
TOPICS = {
    "elastic": ["--elastic", "--ranges", "4", "--set", "split.bytes_per_second=-1", "--set", "kafka.partitions=8"],
    "wide": ["--ranges", "6"],
    # Its producer is connected to one node only, and has nobody else to ask for the way when that one stops.
    "narrow": ["--ranges", "1"],
}


def rangelog(*args):
    return subprocess.run(command(*args), check=True, stdout=subprocess.PIPE, timeout=PATIENCE).stdout


class Writer:
    """Numbers its records from 0, and gives them the keys in turn."""

    def __init__(self, topic, name):
        self.topic, self.name = topic, name
        self.sent, self.delivered, self.longest_wait = 0, 0, 0.0
        self.producer = Producer({"bootstrap.servers": BOOTSTRAP, "enable.idempotence": True, "log_level": 2})

    def on_delivery(self, error, message):
        assert error is None, f"{self.name}: {error}"
        self.delivered += 1
        self.longest_wait = max(self.longest_wait, message.latency() or 0)

    def step(self):
        if self.sent - self.delivered < MAX_UNACKNOWLEDGED:
            key, value = KEYS[self.sent % len(KEYS)], f"{self.name} {self.sent}"
            self.producer.produce(self.topic, value, key, on_delivery=self.on_delivery)
            self.sent += 1
        self.producer.poll(0)

    def check(self, stored):
        missing = sorted(set(range(self.sent)) - set(stored))
        assert not missing, f"{self.name}: {len(missing)} delivered records are not stored, such as {missing[:10]}"
        assert len(stored) == self.sent, f"{self.name}: {len(stored) - self.sent} records are stored twice"
        by_key = sorted(stored, key=lambda number: number % len(KEYS))
        assert by_key == sorted(range(self.sent), key=lambda number: number % len(KEYS)), f"{self.name}: reordered"


def write_until(writers, what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        for writer in writers:
            writer.step()
        time.sleep(STEP_SECONDS)


def write_some(writers):
    wanted = {writer: writer.sent + 3 * MAX_UNACKNOWLEDGED for writer in writers}
    write_until(writers, "all producers advance", lambda: all(it.delivered >= wanted[it] for it in writers))


def main(restarts):
    for topic, options in TOPICS.items():
        rangelog("topic", "create", topic, *options)
    writers = [Writer(topic, f"{topic}-{index}") for index, topic in enumerate([*TOPICS, "elastic"])]
    write_some(writers)

    for restart in range(restarts):
        node = restart % len(BOOTSTRAP.split(",")) + 1
        for writer in writers:
            writer.longest_wait = 0.0
        print(f"restart {node}", flush=True)
        write_until(writers, f"node {node} is back", lambda: select.select([sys.stdin], [], [], 0)[0])
        assert sys.stdin.readline(), "the caller has gone"
        write_some(writers)
        waits = {topic: max(it.longest_wait for it in writers if it.topic == topic) for topic in TOPICS}
        print(f"node {node}:", ", ".join(f"{topic} {wait:.3f} s" for topic, wait in waits.items()), file=sys.stderr)

    assert [writer.producer.flush(PATIENCE) for writer in writers] == [0] * len(writers)
    stored = collections.defaultdict(list)
    for topic in TOPICS:
        for line in rangelog("consume", topic, "--format", "json").splitlines():
            name, number = json.loads(line)["value"].split()
            stored[name].append(int(number))
    for writer in writers:
        writer.check(stored[writer.name])
    print(f"{sum(writer.sent for writer in writers)} records came through {restarts} restarts", file=sys.stderr)


if __name__ == "__main__":
    main(int(sys.argv[1]))
