"""Exact requests, and the replies that clients depend on."""

import time

import pytest

from wire import API_VERSIONS, EARLIEST, LATEST, batch, batches

pytestmark = pytest.mark.parametrize("size", [1, 3])

OFFSET_OUT_OF_RANGE, CORRUPT_MESSAGE, UNKNOWN_TOPIC, UNSUPPORTED_VERSION, OUT_OF_ORDER_SEQUENCE = 1, 2, 3, 35, 45


def test_a_too_new_api_versions_request_is_told_what_to_use(node):
    reply = node.call(API_VERSIONS, 99, b"\0\x02x\x021\0")
    assert reply.take("h") == UNSUPPORTED_VERSION
    assert API_VERSIONS in [key for key, _, _ in reply.array(lambda: reply.take("hhh"))]
    assert node.call(API_VERSIONS, 0, b"").take("h") == 0


def test_metadata_names_the_cluster_and_a_live_controller(node):
    cluster = node.metadata([])
    assert cluster.cluster_id
    assert cluster.controller in cluster.brokers


def test_null_asks_for_all_topics_and_empty_for_none(node, topic):
    assert topic in node.metadata(None).topics
    assert node.metadata([]).topics == {}


def test_metadata_creates_nothing_unless_allowed(node):
    assert node.metadata(["never-created"]).topics["never-created"] == (UNKNOWN_TOPIC, {})
    assert "never-created" not in node.metadata(None).topics


def test_an_empty_log_starts_and_ends_at_zero(leader, topic):
    assert leader.list_offset(topic, EARLIEST).offset == 0
    assert leader.list_offset(topic, LATEST).offset == 0


def test_acks_zero_is_stored_and_gets_no_reply(leader, topic):
    leader.send_produce(topic, batch([b"quiet"]), acks=0)
    assert leader.produce(topic, batch([b"loud"])) == (0, 1)


def test_pipelined_produces_are_stored_and_answered_in_order(leader, topic):
    requests = [leader.send_produce(topic, batch([b"x"] * 3)) for _ in range(50)]
    assert [leader.produced(request) for request in requests] == [(0, 3 * n) for n in range(50)]


def test_a_batch_with_a_wrong_checksum_is_refused(leader, topic):
    damaged = batch([b"value"]).replace(b"value", b"valuf")
    assert leader.produce(topic, damaged).error == CORRUPT_MESSAGE
    assert leader.produce(topic, batch([b"value"])) == (0, 0)


def test_a_retry_of_any_of_the_last_five_batches_returns_its_first_offset(leader, topic):
    producer, epoch = leader.new_producer()
    sent = [batch([b"a", b"b"], producer=producer, epoch=epoch, sequence=2 * n) for n in range(5)]
    expected = [(0, 2 * n) for n in range(5)]
    assert [leader.produce(topic, one) for one in sent] == expected
    assert [leader.produce(topic, one) for one in sent] == expected
    assert leader.list_offset(topic, LATEST).offset == 10


def test_a_gap_in_a_producers_sequence_is_refused(leader, topic):
    producer, epoch = leader.new_producer()
    assert leader.produce(topic, batch([b"a"], producer=producer, epoch=epoch, sequence=0)).error == 0
    assert (
        leader.produce(topic, batch([b"c"], producer=producer, epoch=epoch, sequence=2)).error == OUT_OF_ORDER_SEQUENCE
    )


def test_a_first_batch_over_the_fetch_limit_comes_whole(leader, topic):
    leader.produce(topic, batch([b"x" * 50_000]))
    assert [b.count for b in batches(leader.fetch(topic, 0, max_bytes=100).records)] == [1]


def test_a_fetch_from_inside_a_batch_returns_that_batch(leader, topic):
    leader.produce(topic, batch([b"0", b"1"]))
    leader.produce(topic, batch([b"2", b"3"]))
    assert batches(leader.fetch(topic, 1).records)[0].base_offset == 0
    assert batches(leader.fetch(topic, 3).records)[0].base_offset == 2


def test_an_idle_fetch_waits_and_returns_empty_not_null(leader, topic):
    started = time.monotonic()
    assert leader.fetch(topic, 0, wait_ms=600) == (0, 0, b"")
    assert time.monotonic() - started >= 0.5


def test_a_produce_wakes_a_waiting_fetch(leader, leader_of, topic):
    waiting = leader.send_fetch(topic, 0, wait_ms=60_000)
    leader_of(topic).produce(topic, batch([b"now"]))
    assert len(batches(leader.fetched(waiting).records)) == 1


def test_a_fetch_past_the_end_is_out_of_range(leader, topic):
    leader.produce(topic, batch([b"only"]))
    fetched = leader.fetch(topic, 5)
    assert (fetched.error, fetched.records) == (OFFSET_OUT_OF_RANGE, b"")


def test_a_timestamp_finds_the_first_record_at_or_after_it(leader, topic):
    now = int(time.time() * 1000)
    leader.produce(topic, batch([b"v"] * 4, [now + 20, now + 40, now + 60, now + 80]))
    assert leader.list_offset(topic, now + 30) == (0, now + 40, 1)


def test_a_partition_with_no_commit_still_gets_a_row(node, topic, group):
    assert node.coordinator(group).committed(group, [topic]) == (0, {topic: [(0, -1, "", 0)]})
