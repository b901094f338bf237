"""Real clients in groups of both protocols, and those groups as an admin client sees them."""

import contextlib

import pytest
from confluent_kafka import (
    Consumer,
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from consumer_groups import QUICK, Group


@pytest.fixture(params=["classic", "consumer"])
def protocol(request):
    return request.param


@pytest.fixture
def new_consumer(new_consumer, protocol, bootstrap, group):
    """With `group.protocol=consumer`, librdkafka refuses the settings that have become the broker's."""
    if protocol == "classic":
        yield new_consumer
        return
    Group(bootstrap, group).configure(QUICK)
    base = {"bootstrap.servers": bootstrap, "group.id": group, "group.protocol": protocol, "enable.auto.commit": False}
    with contextlib.ExitStack() as cleanup:
        yield lambda settings: cleanup.enter_context(contextlib.closing(Consumer(base | settings)))


def partitions(consumer):
    consumer.poll(0.05)
    return sorted(it.partition for it in consumer.assignment())


def test_a_cooperative_member_gives_up_only_what_moves(new_topic, new_consumer, protocol, eventually):
    topic, revoked = new_topic(4), []
    cooperative = {"partition.assignment.strategy": "cooperative-sticky"} if protocol == "classic" else {}
    first, second = (new_consumer(cooperative) for _ in range(2))
    first.subscribe([topic], on_revoke=lambda _, lost: revoked.extend(it.partition for it in lost))
    eventually(lambda: len(partitions(first)) == 4)
    second.subscribe([topic])
    eventually(lambda: [len(partitions(first)), len(partitions(second))] == [2, 2])
    assert sorted(revoked) == partitions(second)


def test_a_static_member_restarts_without_disturbing_the_other(new_topic, new_consumer, eventually):
    topic, revoked = new_topic(2), []
    first, second, restarted = (new_consumer({"group.instance.id": name}) for name in "aba")
    first.subscribe([topic])
    second.subscribe([topic], on_revoke=lambda _, lost: revoked.extend(lost))
    eventually(lambda: sorted([partitions(first), partitions(second)]) == [[0], [1]])
    shares = [partitions(first), partitions(second)]
    revoked.clear()
    first.close()
    restarted.subscribe([topic])
    eventually(lambda: [partitions(restarted), partitions(second)] == shares)
    assert revoked == []


def test_an_admin_client_lists_describes_moves_and_deletes_a_group(admin, new_topic, group, new_consumer, eventually):
    topic = new_topic(2)
    member = new_consumer({"client.id": "worker"})
    member.subscribe([topic])
    eventually(lambda: partitions(member))
    listed = admin.list_consumer_groups().result(20)
    assert (listed.errors, [it.state for it in listed.valid if it.group_id == group]) == (
        [],
        [ConsumerGroupState.STABLE],
    )
    [described] = admin.describe_consumer_groups([group])[group].result(20).members
    assert (described.client_id, described.assignment.topic_partitions) == (
        "worker",
        [TopicPartition(topic, it) for it in (0, 1)],
    )
    with pytest.raises(KafkaException) as refusal:
        admin.delete_consumer_groups([group])[group].result(20)
    assert refusal.value.args[0].code() == KafkaError.NON_EMPTY_GROUP

    def offsets():
        found = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result(20)
        return [(it.topic, it.offset) for it in found.topic_partitions]

    member.close()
    eventually(lambda: not admin.describe_consumer_groups([group])[group].result(20).members)
    moved = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0, 7)])
    admin.alter_consumer_group_offsets([moved])[group].result(20)
    assert offsets() == [(topic, 7)]
    admin.delete_consumer_groups([group])[group].result(20)
    assert offsets() == []
