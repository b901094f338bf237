"""Lets the cases use librdkafka, with the settings that its argument has in JSON.

harness/drivers.py describes what it reads and prints.
"""

import functools
import json
import os
import sys
import threading
import time
from typing import Any

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, Producer, TopicCollection
from confluent_kafka import admin as kafka

SETTINGS = json.loads(sys.argv[1])
PRINTING = threading.Lock()


def say(*words: object) -> None:
    with PRINTING:
        print(" ".join(map(str, words)).replace("\n", " "), flush=True)


def on_error(error: Any) -> None:
    if error.fatal():
        say("fatal", error)


def report(change: str, _: object, partitions: Any) -> None:
    say(change, time.time_ns() // 1000, *(f"{it.topic}:{it.partition}" for it in partitions))


def quick_settings(protocol: str, instance: str | None = None) -> dict[str, object]:
    settings: dict[str, object] = {"group.protocol": protocol, "auto.commit.interval.ms": 100, "fetch.wait.max.ms": 100}
    if protocol == "classic":
        settings["heartbeat.interval.ms"] = 100
    if instance:
        settings["group.instance.id"] = instance
    return settings


def only(futures: Any) -> Any:
    [future] = futures.values()
    return future.result()


class Driver:
    """Each order is the method of its name."""

    def __init__(self) -> None:
        self.is_leaving = threading.Event()

    @functools.cached_property
    def producer(self) -> Producer:
        producer = Producer(SETTINGS | {"enable.idempotence": "CAREFUL" in os.environ, "error_cb": on_error})

        def report_deliveries() -> None:
            while True:
                producer.poll(1)

        threading.Thread(target=report_deliveries, daemon=True).start()
        return producer

    @functools.cached_property
    def admin(self) -> Any:
        return kafka.AdminClient(SETTINGS)

    def send(self, topic: str, key: str, value: str) -> None:
        def on_delivery(error: Any, message: Any) -> None:
            if error:
                say("failed", value, error)
            else:
                say("delivered", value, message.partition(), -1 if message.offset() is None else message.offset())

        self.producer.produce(topic, value, key, on_delivery=on_delivery)

    def join(self, group: str, topic: str, *terms: str) -> None:
        self.is_leaving.clear()
        self.member = threading.Thread(target=self._consume, args=(group, topic, *terms))
        self.member.start()

    def _consume(self, group: str, topic: str, *terms: str) -> None:
        settings = SETTINGS | {"group.id": group, "auto.offset.reset": "earliest", "error_cb": on_error}
        listeners = {}
        if terms:
            settings |= quick_settings(*terms)
            listeners["on_assign"] = functools.partial(report, "assigned")
            listeners["on_revoke"] = functools.partial(report, "revoked")
        consumer: Any = Consumer(settings)
        consumer.subscribe([topic], **listeners)
        while not self.is_leaving.is_set():
            if (message := consumer.poll(0.2)) is None:
                continue
            if message.error():
                say("warning", message.error())
            else:
                say("read", (message.value() or b"NULL").decode(), message.partition(), message.offset())
        consumer.close()

    def leave(self) -> None:
        self.is_leaving.set()
        self.member.join()

    def create_topic(self, topic: str, partitions: str) -> None:
        only(self.admin.create_topics([kafka.NewTopic(topic, int(partitions))]))

    def delete_topic(self, topic: str) -> None:
        only(self.admin.delete_topics([topic]))

    def add_partitions(self, topic: str, total: str) -> None:
        only(self.admin.create_partitions([kafka.NewPartitions(topic, int(total))]))

    def partitions(self, topic: str) -> int:
        return len(only(self.admin.describe_topics(TopicCollection([topic]))).partitions)

    def set_config(self, topic: str, name: str, value: str) -> None:
        entry = kafka.ConfigEntry(name, value, incremental_operation=kafka.AlterConfigOpType.SET)
        only(self.admin.incremental_alter_configs([kafka.ConfigResource("topic", topic, incremental_configs=[entry])]))

    def config(self, topic: str, name: str) -> Any:
        return only(self.admin.describe_configs([kafka.ConfigResource("topic", topic)]))[name].value

    def groups(self) -> str:
        return " ".join(group.group_id for group in self.admin.list_consumer_groups().result().valid)

    def members(self, group: str) -> int:
        return len(only(self.admin.describe_consumer_groups([group])).members)

    def committed(self, group: str, topic: str) -> Any:
        offsets = only(self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]))
        return sum(max(it.offset, 0) for it in offsets.topic_partitions if it.topic == topic)

    def delete_group(self, group: str) -> None:
        only(self.admin.delete_consumer_groups([group]))

    def allow_reading(self, principal: str, topic: str) -> None:
        only(self.admin.create_acls([reading(kafka.AclBinding, topic, principal)]))

    def readers(self, topic: str) -> str:
        acls = self.admin.describe_acls(reading(kafka.AclBindingFilter, topic, None)).result()
        return " ".join(acl.principal for acl in acls)


def reading(kind: Any, topic: str, principal: str | None) -> Any:
    return kind("topic", topic, "literal", principal, "*", "read", "allow")


def main() -> None:
    driver = Driver()
    for verb, *args in map(str.split, sys.stdin):
        try:
            answer = getattr(driver, verb.replace("-", "_"))(*args)
        except KafkaException as error:
            say("fatal" if verb == "send" else "error", error)
        else:
            if verb != "send":
                say("ok", "" if answer is None else answer)
    os._exit(0)


if __name__ == "__main__":
    main()
