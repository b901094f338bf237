"""Kafka's tools that write, read and delete records."""

import csv
import json
import re
import time

import pytest

from operating import Operator


@pytest.fixture
def operator(cluster):
    return Operator(cluster)


def test_the_console_producer_and_consumer(operator, new_topic, group):
    topic = new_topic(2)
    lines = [f"colour:{colour}\tkey-{number}\tvalue {number}" for number, colour in enumerate(["red", "green", "blue"])]
    parsed = ["--reader-property", "parse.key=true", "--reader-property", "parse.headers=true"]
    operator.tools.run("console-producer", "--topic", topic, *parsed, stdin="".join(f"{line}\n" for line in lines))

    shown = ["--formatter-property", "print.key=true", "--formatter-property", "print.headers=true"]
    reading = ["--topic", topic, "--group", group, "--from-beginning", *shown]
    assert sorted(operator.tools.run("console-consumer", *reading, "--max-messages", 3).splitlines()) == sorted(lines)

    operator.produce(topic, [b"later"], partition=1)
    assert operator.tools.run("console-consumer", *reading, "--max-messages", 1) == "NO_HEADERS\tnull\tlater\n"


def test_get_offsets_and_delete_records(operator, new_topic, tmp_path):
    topic = new_topic(2)
    start_ms = int(time.time()) * 1000 - 60_000
    for timestamp in (start_ms, start_ms + 9000, start_ms + 5000):
        operator.produce(topic, [b"first", b"second"], timestamp=timestamp)

    def offsets(*args):
        printed = operator.tools.run("get-offsets", "--topic", topic, *args)
        return [line.removeprefix(f"{topic}:") for line in printed.splitlines()]

    assert offsets() == ["0:6", "1:0"]
    assert offsets("--time", start_ms + 1) == offsets("--time", "max-timestamp") == ["0:2"]

    file = tmp_path / "offsets.json"
    file.write_text(json.dumps({"version": 1, "partitions": [{"topic": topic, "partition": 0, "offset": 3}]}))
    assert f"partition: {topic}-0\tlow_watermark: 3" in operator.tools.run("delete-records", "--offset-json-file", file)
    assert offsets("--time", "earliest") == ["0:3", "1:0"]
    reading = ["--topic", topic, "--partition", 0, "--offset", "earliest", "--max-messages", 2]
    assert operator.tools.run("console-consumer", *reading) == "second\nfirst\n"


@pytest.mark.rangelog_only("Kafka has no object store without a plugin")
@pytest.mark.fixed_only("it counts the segments of one partition")
@pytest.mark.parametrize("size", [1])
def test_a_tiered_topic_is_read_whole_and_tells_where_its_local_part_begins(operator, new_topic, node, eventually):
    config = {"remote.storage.enable": "true", "local.retention.bytes": "0", "segment.bytes": str(2**20)}
    topic = new_topic(config=config)
    values = [letter * 600_000 for letter in "abcde"]
    for value in values:
        operator.produce(topic, [value.encode()])

    def offset(time):
        return int(operator.tools.run("get-offsets", "--topic", topic, "--time", time).rsplit(":", 1)[1])

    eventually(lambda: offset("earliest-local") == 4, 60)
    assert (node.list_offset(topic, -2).offset, offset("latest-tiered")) == (0, 3)
    reading = ["--topic", topic, "--partition", 0, "--offset", "earliest", "--max-messages", 5]
    assert operator.tools.run("console-consumer", *reading).split() == values


def test_the_performance_tests(operator, new_topic, group):
    topic = new_topic(2)
    load = ["--topic", topic, "--num-records", 2000]
    assert re.search(
        r"(?m)^2000 records sent",
        operator.tools.run("producer-perf-test", *load, "--record-size", 512, "--throughput", -1),
    )
    printed = operator.tools.run("consumer-perf-test", *load, "--group", group, "--timeout", 100_000)
    [result] = csv.DictReader(printed.splitlines(), skipinitialspace=True)
    assert (result["data.consumed.in.nMsg"], result["data.consumed.in.MB"]) == ("2000", f"{2000 * 512 / 2**20:.4f}")


def test_the_verifiable_producer_and_consumer(operator, new_topic, group):
    topic = new_topic(2)

    def events(tool, *args):
        printed = operator.tools.run(tool, "--topic", topic, "--max-messages", 100, *args)
        return [json.loads(line) for line in printed.splitlines()]

    def records(events, name):
        return sorted((it["partition"], it["offset"], it["value"]) for it in events if it["name"] == name)

    sent = records(events("verifiable-producer", "--repeating-keys", 7), "producer_send_success")
    assert sorted(int(value) for _, _, value in sent) == list(range(100))
    consumed = events("verifiable-consumer", "--group-id", group, "--verbose")
    assert records(consumed, "record_data") == sent
    commits = [it for it in consumed if it["name"] == "offsets_committed"]
    positions = {row["partition"]: row["offset"] for commit in commits for row in commit["offsets"]}
    assert all(commit["success"] for commit in commits) and sum(positions.values()) == 100
