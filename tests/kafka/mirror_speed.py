"""Measures how fast a mirror copies a filled topic, beside a Java consumer that feeds a Java producer.

RANGELOG_BINARY=$PWD/target/release/rangelog tests/kafka/run -s mirror_speed.py

Both copy six partitions from one Kafka broker to three Rangelog nodes, with three replicas. They take turns, and the
figures are the medians of the turns. The Java program is warm, and has batches of 256 KiB, polls of 10,000 records and
the system's socket buffers. The mirror's time runs from before `mirror start` until the copy ends where the source
does, so it includes looking the source over and making the topic. SCALE=0.02 makes a short run.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import time

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from harness import java
from harness.apache_kafka import Kafka
from harness.rangelog import Rangelog
from harness.waiting import PATIENCE, until

SCALE = float(os.environ.get("SCALE", "1"))
TURNS = 3 if SCALE >= 1 else 1
PARTITIONS = 6
# The records, their size, and the compression.
TOPICS = {"small": (6_000_000, 100, "none"), "large": (800_000, 1000, "none"), "zstd": (2_000_000, 1000, "zstd")}
FLUSH_EVERY = 50_000


def fill(kafka, topic, records, size, compression):
    """The values are JSON with fields of random numbers."""
    admin = AdminClient(kafka.librdkafka_settings())
    admin.create_topics([NewTopic(topic, PARTITIONS, 1)])[topic].result(PATIENCE)
    draw = random.Random(1)
    values = [json.dumps({f"field{it}": draw.randrange(10**6) for it in range(size // 10)})[:size] for _ in range(5003)]
    producer = Producer(kafka.librdkafka_settings() | {"compression.type": compression, "batch.size": 64 << 10})
    for number in range(records):
        producer.produce(topic, values[number % len(values)], partition=number % PARTITIONS)
        if number % FLUSH_EVERY == 0 or number == records - 1:
            assert producer.flush(PATIENCE) == 0


def test_mirror_speed(tmp_path_factory, monkeypatch):
    def stored(topic):
        return sum(it["end"] or 0 for it in rangelog.ask("topic", "describe", topic)["ranges"])

    def by_mirror(topic, records, _):
        began = time.monotonic()
        rangelog.run("mirror", "start", "old", "--from", kafka.bootstrap, "--topic", topic)
        until("the topic is copied", lambda: stored(topic) == records)
        seconds = time.monotonic() - began
        rangelog.run("mirror", "promote", "old")
        rangelog.run("mirror", "stop", "old")
        return seconds

    def by_java(topic, records, compression):
        rangelog.run("topic", "create", topic, "--ranges", PARTITIONS)
        print(topic, records, compression, file=copier.stdin, flush=True)
        return float(copier.stdout.readline())

    def turn(way, topic, records, compression):
        seconds = way(topic, records, compression)
        assert stored(topic) == records
        rangelog.run("topic", "delete", topic)
        until(
            "its room is free", lambda: all(it["used_bytes"] == 0 for it in rangelog.ask("cluster", "status")["nodes"])
        )
        os.sync()
        return records / seconds

    # The harness's options suit short runs, and would deny Java the optimising compiler and its usual collector.
    java.class_archive()
    java.classes("copier", "kafka")
    monkeypatch.setattr(java, "QUICK_START", ["-XX:+UseG1GC"])
    with contextlib.ExitStack() as cleanup:
        kafka = cleanup.enter_context(contextlib.closing(Kafka(tmp_path_factory.mktemp("kafka"), 1)))
        rangelog = cleanup.enter_context(contextlib.closing(Rangelog(tmp_path_factory.mktemp("rangelog"), 3)))
        for cluster in kafka, rangelog:
            cluster.start(cluster.nodes)
        command = java.own_command("copier", "Copier", kafka.bootstrap, rangelog.bootstrap)
        copier = cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        cleanup.callback(copier.kill)
        for topic, (records, size, compression) in TOPICS.items():
            records = round(records * SCALE)
            fill(kafka, topic, records, size, compression)
            turn(by_java, topic, records, compression)
            turns = [[turn(way, topic, records, compression) for way in (by_mirror, by_java)] for _ in range(TURNS)]
            mirror, plain = map(statistics.median, zip(*turns, strict=True))
            ratios = ", ".join(f"{ours / theirs:.2f}" for ours, theirs in turns)
            print(
                f"\n{topic}: mirror {mirror:,.0f} records/s, Java {plain:,.0f}: {mirror / plain:.2f} times ({ratios})"
            )
