"""Records cross between Kafka's protocol and the native one unchanged."""

import base64
import time

import kafka
import pytest
from confluent_kafka import Producer

from harness import reading
from harness.topics import FIXED
from wire import batches

pytestmark = [
    pytest.mark.rangelog_only("the native protocol"),
    pytest.mark.parametrize("size", [1]),
]

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
NOW = int(time.time() * 1000)
# Key, value, headers and timestamp. The long value makes compression worth while.
RECORDS = [
    (None, None, [], NOW),
    (b"", b"", [("empty", b""), ("null", None)], NOW - 5000),
    (b"key", None, [("twice", b"1"), ("twice", b"2")], 1),
    (b"\xff\x00", b"\xfe\n\x00", [("bytes", b"\xff"), ("naïve", "é".encode())], NOW + 5000),
    (None, b"long " * 20_000, [], NOW),
]
KEYS = [b"", b"\xff\xfe\xfd", *(b"k" * (n % 9) + b"%d" % n for n in range(100))]


def spelled(raw):
    return None if raw is None else base64.b64encode(raw).decode()


def to_json(key, value, headers=(), timestamp=None):
    line = {"value": None} if value is None else {"value_base64": spelled(value)}
    headers = [[name, None if raw is None else {"base64": spelled(raw)}] for name, raw in headers]
    return line | {"key_base64": spelled(key), "headers": headers, "timestamp": timestamp}


def from_json(line):
    def raw(text):
        return base64.b64decode(text["base64"]) if isinstance(text, dict) else None if text is None else text.encode()

    key, value = (raw(line[it] if it in line else {"base64": line[f"{it}_base64"]}) for it in ("key", "value"))
    return key, value, [(name, raw(text)) for name, text in line["headers"]], line["timestamp"]


def read_natively(cluster, topic):
    return [from_json(line) for line in cluster.consume(topic)]


def stored_codecs(node, topic):
    partitions = node.metadata([topic]).topics[topic][1]
    return {CODECS[it.codec] for at in partitions for it in batches(node.fetch(topic, 0, at).records)}


@pytest.mark.parametrize("codec", CODECS)
def test_what_librdkafka_writes_is_read_natively(cluster, bootstrap, node, topic, codec):
    producer = Producer({"bootstrap.servers": bootstrap, "compression.type": codec})
    producer.list_topics(topic, 20)
    for key, value, headers, timestamp in RECORDS:
        producer.produce(topic, value, key, partition=0, headers=headers, timestamp=timestamp)
    assert producer.flush(20) == 0
    assert codec in stored_codecs(node, topic)
    assert read_natively(cluster, topic) == RECORDS


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.elastic_too
def test_what_is_written_natively_is_read_by_librdkafka(cluster, node, topic, codec):
    cluster.produce(topic, [to_json(*record) for record in RECORDS], "--compression", codec)
    assert codec in stored_codecs(node, topic)
    read = reading.messages(cluster, topic)
    numbers = [RECORDS.index((m.key(), m.value(), m.headers() or [], m.timestamp()[1])) for m in read]
    assert sorted(numbers) == list(range(len(RECORDS)))
    places = [(message.partition(), number) for message, number in zip(read, numbers)]
    assert places == sorted(places), "each partition has its records in the order in which they were written"


def test_snappy_in_javas_framing_is_read_natively(cluster, bootstrap, node, topic):
    key, value, headers, timestamp = RECORDS[-1]
    producer = kafka.KafkaProducer(bootstrap_servers=bootstrap.split(","), compression_type="snappy")
    producer.send(topic, value, key, headers, partition=0, timestamp_ms=timestamp).get(20)
    producer.close()
    assert node.fetch(topic, 0).records[61:].startswith(b"\x82SNAPPY\0")
    assert read_natively(cluster, topic) == RECORDS[-1:]


@pytest.mark.elastic_too
def test_a_key_lands_in_the_same_partition_whoever_writes_it(cluster, bootstrap, new_topic, kind):
    # A count that is no power of two would show a mask in place of a remainder.
    partitions = 7 if kind == FIXED else 8
    topic = new_topic(partitions)
    cluster.produce(topic, [to_json(key, b"native") for key in KEYS])
    python = kafka.KafkaProducer(bootstrap_servers=bootstrap.split(","))
    librdkafka = Producer({"bootstrap.servers": bootstrap, "partitioner": "murmur2_random"})
    for key in KEYS:
        python.send(topic, b"kafka-python", key)
        librdkafka.produce(topic, b"librdkafka", key)
    python.close(20)
    assert librdkafka.flush(20) == 0
    places = {"native": {}, "kafka-python": {}, "librdkafka": {}}
    for message in reading.messages(cluster, topic):
        places[message.value().decode()][message.key()] = message.partition()
    assert places["native"] == places["kafka-python"] == places["librdkafka"]
    assert (len(places["native"]), len(set(places["native"].values()))) == (len(KEYS), partitions)


def test_log_append_time_holds_for_native_clients_too(cluster, new_topic):
    topic, before = new_topic(config={"message.timestamp.type": "LogAppendTime"}), time.time() * 1000 - 1
    cluster.produce(topic, [to_json(b"k", b"v", timestamp=1234)])
    assert before <= read_natively(cluster, topic)[0][3] <= time.time() * 1000
