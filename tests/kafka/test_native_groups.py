"""One group, used through Kafka's protocol and the native one in turn."""

import pytest
from confluent_kafka import KafkaError

from test_groups import partitions
from wire import batch

pytestmark = pytest.mark.rangelog_only("the native protocol")


@pytest.mark.fixed_only("a native member goes on after Kafka's clients only once the group is reset")
def test_each_protocol_resumes_where_the_other_stopped(
    cluster, leader, topic, group, new_consumer, poll, admin, eventually
):
    leader.produce(topic, batch([b"%d" % number for number in range(6)]))

    def through_kafka():
        member = new_consumer()
        member.subscribe([topic])
        messages = poll(member, 2)
        member.commit(messages[-1], asynchronous=False)
        member.close()
        eventually(lambda: not admin.describe_consumer_groups([group])[group].result(20).members)
        return [message.value() for message in messages]

    assert through_kafka() == [b"0", b"1"]
    assert cluster.run("consume", topic, "--group", group, "--count", 2) == "2\n3\n"
    assert through_kafka() == [b"4", b"5"]


@pytest.mark.fixed_only("it names partitions by their ranges")
def test_rangelog_shows_kafka_members_and_keeps_native_ones_out(cluster, new_topic, group, new_consumer, eventually):
    topic, members = new_topic(2), [new_consumer({"client.id": name}) for name in "ab"]
    for member in members:
        member.subscribe([topic])
    eventually(lambda: [partitions(member) for member in members] == [[0], [1]])
    rows = cluster.ask("group", "describe", group)["ranges"]
    shown = [(row["topic"], row["range"], row["member"].split("-")[0], row["host"]) for row in rows]
    assert shown == [(topic, 0, "a", "127.0.0.1"), (topic, 1, "b", "127.0.0.1")]
    assert "has Kafka clients" in cluster.attempt("consume", topic, "--group", group).stderr


@pytest.mark.elastic_too
def test_kafkas_tools_show_native_members_and_its_clients_are_kept_out(
    cluster, admin, new_topic, group, new_consumer, eventually
):
    topic = new_topic(2)

    def assignments():
        members = admin.describe_consumer_groups([group])[group].result(20).members
        return [sorted((it.topic, it.partition) for it in member.assignment.topic_partitions) for member in members]

    with cluster.launch("consume", topic, "--group", group, "--follow") as native:
        try:
            eventually(lambda: assignments() == [[(topic, 0), (topic, 1)]])
            member = new_consumer()
            member.subscribe([topic])
            assert member.poll(20).error().code() == KafkaError.INCONSISTENT_GROUP_PROTOCOL
        finally:
            native.kill()
