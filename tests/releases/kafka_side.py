"""The half of a release's fixture that only Kafka's clients can write or see.

kafka_side.py write   stores records, positions and an idempotent producer's batches
kafka_side.py show    prints, as JSON lines, every record and position that Kafka's clients are given
kafka_side.py retry   sends that producer's last batches again, then its next, and prints the answers
"""

import json
import os
import sys
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition

sys.path.insert(0, str(Path(__file__).parent.parent / "kafka"))
import wire

BOOTSTRAP = os.environ["KAFKA_BOOTSTRAP"]
TOPICS = ["payments", "clicks"]
GROUP = "audit"
PRODUCER_ID = 4242
PATIENCE = 60


def consumer() -> Consumer:
    settings = {"group.id": GROUP, "enable.auto.commit": False, "enable.partition.eof": True}
    return Consumer({"bootstrap.servers": BOOTSTRAP, "fetch.wait.max.ms": 10} | settings)


def partitions(client: Consumer, topic: str) -> list[int]:
    return sorted(client.list_topics(topic, PATIENCE).topics[topic].partitions)


def send_numbered(topic: str, sequence: int) -> list[int]:
    """Sends one batch of the idempotent producer, and gives its error code and its offset."""
    batch = wire.batch([b"numbered %d" % sequence], [1], producer=PRODUCER_ID, epoch=0, sequence=sequence)
    return list(wire.Connection(*BOOTSTRAP.rsplit(":", 1)).produce(topic, batch))


def write() -> None:
    settings = {"enable.idempotence": True, "compression.type": "lz4", "partitioner": "murmur2_random"}
    producer = Producer({"bootstrap.servers": BOOTSTRAP} | settings)
    for topic in TOPICS:
        for number in range(40):
            producer.produce(topic, f"kafka {number}", f"key {number % 8}", headers=[("number", str(number))])
    assert producer.flush(PATIENCE) == 0
    client = consumer()
    for topic in TOPICS:
        assert [send_numbered(topic, sequence)[0] for sequence in range(3)] == [0, 0, 0]
        positions = [TopicPartition(topic, it, 3 + it, f"note {it}") for it in partitions(client, topic)[:2]]
        client.commit(offsets=positions, asynchronous=False)
    client.close()


def show() -> None:
    client = consumer()
    for topic in TOPICS:
        for partition in partitions(client, topic):
            (position,) = client.committed([TopicPartition(topic, partition)], PATIENCE)
            print(json.dumps([topic, partition, "position", position.offset, position.metadata]))
            client.assign([TopicPartition(topic, partition, wire.EARLIEST)])
            while True:
                record = client.poll(PATIENCE)
                assert record is not None, f"{topic} {partition} stalled"
                if (error := record.error()) is not None:
                    assert error.code() == KafkaError._PARTITION_EOF, error
                    break
                fields = [record.timestamp(), record.key(), record.value(), record.headers()]
                print(json.dumps([topic, partition, record.offset(), repr(fields)]))
    client.close()


def retry() -> None:
    for topic in TOPICS:
        for sequence in 1, 2, 3:
            print(json.dumps([topic, sequence, send_numbered(topic, sequence)]))


if __name__ == "__main__":
    {"write": write, "show": show, "retry": retry}[sys.argv[1]]()
