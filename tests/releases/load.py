"""Programs that keep working through an upgrade, and the proof that they lost and doubled nothing."""

import json
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer
from nodes import PATIENCE, Nodes, wait_until

KEYS = 16
PACE = 0.01
# A producer ends by itself after this many, whatever becomes of the script.
MAX_RECORDS = 200_000
TOPICS = {
    "native": "--ranges 3",
    "elastic": "--elastic",
    "kafka": "--ranges 3",
    "kafka-elastic": "--elastic --set kafka.partitions=8",
    "jobs": "--ranges 2",
}
# What a producer of each topic must set. Release 0.1 moves a record to the partition that Java's client would choose,
# and may lose one that is overtaken on its way to an elastic topic.
KAFKA_TOPICS: dict[str, dict[str, str]] = {
    "kafka": {},
    "kafka-elastic": {"partitioner": "murmur2_random", "max.in.flight": "1"},
}


def check_once_in_order(topic: str, numbers: list[int], count: int) -> None:
    seen = Counter(numbers)
    lost = [number for number in range(count) if number not in seen]
    doubled = [number for number, times in seen.items() if times > 1]
    assert not lost and not doubled and len(numbers) == count, f"{topic}: lost {lost[:9]}, doubled {doubled[:9]}"
    for key in range(KEYS):
        of_key = [number for number in numbers if number % KEYS == key]
        assert of_key == sorted(of_key), f"{topic}: key {key} is out of order"


class Load:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        self.sent = dict.fromkeys(TOPICS, 0)
        self.read: dict[str, list[int]] = {topic: [] for topic in TOPICS}
        self.programs: list[subprocess.Popen[Any]] = []
        self.stop_writing = threading.Event()
        self.stop_reading = threading.Event()
        for topic, options in TOPICS.items():
            nodes.run(f"topic create {topic} {options} --set segment.bytes=64KiB --set queue.max_attempts=-1")
        pool = ThreadPoolExecutor(2 * len(TOPICS))
        self.writers = [pool.submit(self.produce, topic) for topic in ("native", "elastic", "jobs")]
        self.writers += [pool.submit(self.produce_as_kafka, topic) for topic in KAFKA_TOPICS]
        self.readers = [pool.submit(self.consume, topic) for topic in ("native", "elastic")]
        self.readers += [pool.submit(self.consume_as_kafka, topic) for topic in KAFKA_TOPICS]
        self.readers.append(pool.submit(self.work))

    def may_send(self, topic: str) -> bool:
        return not self.stop_writing.wait(PACE) and self.sent[topic] < MAX_RECORDS

    def produce(self, topic: str) -> None:
        command = self.nodes.command(f"produce {topic} --format json")
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as producer:
            self.programs.append(producer)
            while self.may_send(topic):
                number = self.sent[topic]
                print(
                    json.dumps({"key": str(number % KEYS), "value": f"{number:0200}"}), file=producer.stdin, flush=True
                )
                self.sent[topic] += 1
        assert producer.returncode == 0, f"the producer of {topic} failed"

    def produce_as_kafka(self, topic: str) -> None:
        errors: list[KafkaError] = []

        def on_delivery(error: KafkaError | None, _: Message) -> None:
            errors.extend([error] if error else [])

        settings = {"bootstrap.servers": self.nodes.addresses("kafka"), "enable.idempotence": True, "log_level": 2}
        producer = Producer(settings | KAFKA_TOPICS[topic])
        while self.may_send(topic):
            number = self.sent[topic]
            producer.produce(topic, f"{number:0200}", str(number % KEYS), on_delivery=on_delivery)
            producer.poll(0)
            self.sent[topic] += 1
        assert producer.flush(PATIENCE) == 0 and not errors, f"librdkafka failed: {errors[:3]}"

    def consume(self, topic: str) -> None:
        command = self.nodes.command(f"consume {topic} --group {topic} --follow")
        with subprocess.Popen(command, stdout=subprocess.PIPE) as consumer:
            self.programs.append(consumer)
            assert consumer.stdout is not None
            reading = threading.Thread(target=self.read[topic].extend, args=[map(int, consumer.stdout)])
            reading.start()
            self.stop_reading.wait()
            assert consumer.poll() is None, f"the consumer of {topic} failed"
            consumer.send_signal(signal.SIGTERM)
            reading.join()

    def consume_as_kafka(self, topic: str) -> None:
        settings = {
            "group.id": topic,
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 100,
            "log_level": 2,
        }
        consumer = Consumer({"bootstrap.servers": self.nodes.addresses("kafka")} | settings)
        consumer.subscribe([topic])
        while not self.stop_reading.is_set():
            self.read[topic] += [int(it.value() or b"") for it in consumer.consume(1000, 0.1) if not it.error()]
        consumer.close()

    def work(self) -> None:
        command = self.nodes.command("queue take jobs jobs --count 1000 --wait 200ms --lease 5m --ack")
        while not self.stop_reading.wait(0.2):
            taken = subprocess.run(command, capture_output=True, text=True)
            assert taken.returncode in (0, 3), f"the worker failed: {taken.stderr}"
            self.read["jobs"] += [int(json.loads(line)["value"]) for line in taken.stdout.splitlines()]

    def wait_until_read(self, topic: str, count: int, working: list[Future[None]]) -> None:
        def is_read() -> bool:
            self.nodes.check_running()
            for ended in (it for it in working if it.done()):
                ended.result()
            return len(set(self.read[topic])) >= count

        wait_until(f"the group of {topic} has read {count} records", is_read)

    def wait_for_progress(self) -> None:
        """Waits until every group has read records that were sent after this call."""
        for topic, sent in self.sent.copy().items():
            self.wait_until_read(topic, sent + 2 * KEYS, self.writers + self.readers)

    def abandon(self) -> None:
        self.stop_writing.set()
        self.stop_reading.set()
        for program in self.programs:
            program.kill()

    def finish(self) -> None:
        """Checks that each record was acknowledged, is stored once, and came to its group once, in its key's order."""
        self.stop_writing.set()
        for writer in self.writers:
            writer.result()
        for topic, sent in self.sent.items():
            self.wait_until_read(topic, sent, self.readers)
        self.stop_reading.set()
        for reader in self.readers:
            reader.result()
        for topic, count in self.sent.items():
            check_once_in_order(topic, [int(line) for line in self.nodes.run(f"consume {topic}").split()], count)
            check_once_in_order(f"the group of {topic}", self.read[topic], count)
