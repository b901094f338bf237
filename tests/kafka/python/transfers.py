"""The bank's job with librdkafka. bank/__init__.py describes its arguments, records and traps."""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

PATIENCE = 30


class Job:
    """A producer and a consumer, which are replaced together when either cannot go on."""

    def __init__(
        self, bootstrap: str, job: str, transactional_id: str, client_id: str, home: str, protocol: str = "classic"
    ) -> None:
        self.job = job
        self.home = Path(home)
        common = {"bootstrap.servers": bootstrap, "client.id": client_id}
        writing = {"transactional.id": transactional_id, "transaction.timeout.ms": 10_000}
        reading = {
            "group.id": job,
            "isolation.level": "read_committed",
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "group.protocol": protocol,
        }
        if protocol == "classic":
            reading |= {"session.timeout.ms": 6000, "heartbeat.interval.ms": 500}
        self.producer: Any = Producer({**common, **writing})
        self.consumer: Any = Consumer({**common, **reading})
        self.transfers: list[Any] = []
        self.membership = None

    def run(self) -> None:
        retried(lambda: self.producer.init_transactions(PATIENCE))
        self.consumer.subscribe([f"{self.job}-transfers"], on_assign=self.on_assign, on_revoke=self.on_revoke)
        while True:
            message = self.consumer.poll(0 if self.transfers else 0.2)
            if message is None and self.transfers:
                self.transact()
                self.transfers.clear()
            elif message is not None and not message.error():
                self.transfers.append(message)

    def on_assign(self, *_: object) -> None:
        # Taken any later, it might be of a generation in which another member has these partitions.
        self.membership = self.consumer.consumer_group_metadata()

    def on_revoke(self, _: object, partitions: Any) -> None:
        revoked = {it.partition for it in partitions}
        self.transfers = [it for it in self.transfers if it.partition() not in revoked]

    def transact(self) -> None:
        self.producer.begin_transaction()
        try:
            self.book()
        except KafkaException as error:
            if not error.args[0].txn_requires_abort():
                raise
            report(error)
            retried(lambda: self.producer.abort_transaction(PATIENCE))
            for first in {it.partition(): it for it in reversed(self.transfers)}.values():
                self.consumer.seek(TopicPartition(first.topic(), first.partition(), first.offset()))

    def book(self) -> None:
        for transfer in self.transfers:
            number, payer, payee, amount = transfer.value().decode().split()
            self.producer.produce(f"{self.job}-entries", f"{number} -{amount}", payer)
            self.producer.produce(f"{self.job}-entries", f"{number} {amount}", payee)
        self.producer.flush(PATIENCE)
        self.pass_trap("written")
        last = {it.partition(): it for it in self.transfers}.values()
        positions = [TopicPartition(it.topic(), it.partition(), it.offset() + 1) for it in last]
        retried(lambda: self.producer.send_offsets_to_transaction(positions, self.membership, PATIENCE))
        self.pass_trap("positioned")
        retried(lambda: self.producer.commit_transaction(PATIENCE))

    def pass_trap(self, trap: str) -> None:
        if (self.home / trap).exists():
            print("trapped", flush=True)
        while (self.home / trap).exists():
            time.sleep(0.02)

    def close(self) -> None:
        self.consumer.close()


def retried(call: Callable[[], object]) -> None:
    while True:
        try:
            call()
            return
        except KafkaException as error:
            if not error.args[0].retriable():
                raise


def report(error: KafkaException) -> None:
    print("survived", error.args[0].name(), flush=True)


def main() -> None:
    while True:
        with contextlib.closing(Job(*sys.argv[1:])) as job:
            try:
                job.run()
            except KafkaException as error:
                report(error)


if __name__ == "__main__":
    main()
