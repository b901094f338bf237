"""What clients make of the list of requests, and of the features that are listed only to be refused."""

import re
import subprocess

import pytest
from confluent_kafka import TopicPartition

import manual
import specs
import unsupported
from harness import go, java
from harness.waiting import PATIENCE
from wire import batch

TOKENS_NEED_A_LOGIN = 64

pytestmark = pytest.mark.any_node
refused = pytest.mark.rangelog_only("Kafka supports it")


def output(command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=5 * PATIENCE).stdout.strip()


@pytest.fixture
def franz_go(bootstrap, topic, group):
    return lambda probe: output([go.program("probe"), bootstrap, probe, topic, group])


def test_franz_go_takes_a_node_for_kafka_4_4(franz_go):
    assert franz_go("release") == "v4.4"


def test_a_node_lists_the_newest_version_of_every_request_of_a_broker(node):
    """But for telemetry, which Kafka lists only if it has a plugin for it."""
    newest = {}
    for api in specs.names_by_key().values():
        spec = specs.spec(f"{api}Request")
        if "broker" in spec.get("listeners", []) and "Telemetry" not in api:
            newest[api] = unsupported.versions(api)[-2 if spec.get("latestVersionUnstable") else -1]
    assert {api: served[-1] for api, served in node.advertised().items()} == newest


@pytest.mark.rangelog_only("its manual")
def test_the_manual_lists_exactly_the_requests_that_are_refused():
    listed = [name for _, names, _ in manual.table("Feature") for name in re.findall(r"\w+", names)]
    assert sorted(listed) == sorted(unsupported.REQUESTS)


@refused
def test_every_version_of_each_is_refused_for_all_that_it_names(node):
    for api, (code, fields, rows) in unsupported.REQUESTS.items():
        code = TOKENS_NEED_A_LOGIN if code == unsupported.TOKENS_DISABLED else code
        for version in unsupported.versions(api):
            reply = node.ask(api, version, **fields)
            assert re.findall(r"ErrorCode=(\d+)", str(reply)) == [str(code)] * rows, (api, version)


@refused
def test_javas_clients_report_each_refusal(bootstrap):
    printed = output(java.own_command("probe", "Probe", bootstrap))
    assert dict(line.split() for line in printed.splitlines()) == {
        "describe-streams-groups": "GroupIdNotFoundException",
        "create-token": "UnsupportedByAuthenticationException",
    }


def test_a_position_that_has_a_leader_epoch_is_resumed_from(broker, franz_go, node, topic, group, new_consumer, poll):
    """A client checks such a position with OffsetForLeaderEpoch. One that was copied from Kafka may have any epoch."""
    node.produce(topic, batch([b"v"] * 5))
    position = {"CommittedOffset": 3, "CommittedLeaderEpoch": 7 if broker == "rangelog" else 0}
    node.coordinator(group)
    commit = node.ask("OffsetCommit", 8, GroupId=group, Topics=[{"Name": topic, "Partitions": [position]}])
    assert commit.Topics[0].Partitions[0].ErrorCode == 0

    consumer = new_consumer()
    consumer.assign([TopicPartition(topic, 0)])
    consumer.commit(poll(consumer, 1)[0], asynchronous=False)
    assert consumer.committed([TopicPartition(topic, 0)], PATIENCE)[0].offset == 4
    node.ask("OffsetCommit", 8, GroupId=group, Topics=[{"Name": topic, "Partitions": [position]}])
    assert franz_go("resume") == "offset 3"
