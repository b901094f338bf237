"""The exact requests of share groups (KIP-932). `test_share_groups.py` has Java's client and Kafka's tools."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

import wire
from harness.waiting import PATIENCE, until
from shares import (
    ACCEPT,
    ATTEMPTS,
    EARLIEST,
    FINAL_EPOCH,
    FIRST_EPOCH,
    GAP,
    HEARTBEAT_MS,
    LOCK,
    QUICK,
    REJECT,
    RELEASE,
    RENEW,
    SESSION_TIMEOUT,
    SHORT_LOCK_MS,
    START,
    Delivery,
    Group,
    Member,
    counts,
    only_row,
    values,
)
from test_group_requests import Client as ClassicMember
from transactions import ABORT, COMMIT, HOUR_MS, Transactor

UNKNOWN_TOPIC, INCONSISTENT_PROTOCOL, UNKNOWN_MEMBER, INVALID_REQUEST = 3, 23, 25, 42
NON_EMPTY_GROUP, GROUP_NOT_FOUND, UNKNOWN_TOPIC_ID, FENCED_EPOCH = 68, 69, 100, 110
INVALID_RECORD_STATE, SESSION_NOT_FOUND, INVALID_SESSION_EPOCH = 121, 122, 123
RECORD_LIMIT = 1
# A fetch that renews locks must ask for nothing.
RENEWING = {"IsRenewAck": True, "MinBytes": 0, "MaxBytes": 0, "MaxRecords": 0, "BatchSize": 0}

pytestmark = pytest.mark.any_node
both_versions = pytest.mark.parametrize("version", [1, 2], ids=["v1", "v2"])


@pytest.fixture
def workers(bootstrap, group):
    """A group that starts at the oldest record. It has no members yet."""
    return Group(bootstrap, group).configure(QUICK | EARLIEST)


@pytest.fixture
def join(workers, topic):
    return lambda version=2: Member(workers, topic, version).join()


@pytest.fixture
def write(node, topic):
    """Writes one batch, with a record for each letter."""

    def produce(letters, topic=topic, partition=0, **more):
        assert node.produce(topic, wire.batch([it.encode() for it in letters], **more), partition).error == 0

    return produce


def assert_finished(member):
    member.group.until_lag(0)
    assert member.poll() == []


def test_the_versions(node):
    wanted = {"ShareGroupHeartbeat": [1], "ShareGroupDescribe": [1], "ShareFetch": [1, 2], "ShareAcknowledge": [1, 2]}
    wanted |= {"DescribeShareGroupOffsets": [0, 1], "AlterShareGroupOffsets": [0], "DeleteShareGroupOffsets": [0]}
    assert {api: list(versions) for api, versions in node.advertised().items() if api in wanted} == wanted


def test_a_group_is_described_and_listed_from_its_first_member_until_it_is_deleted(workers, new_topic):
    topic = new_topic(2)
    a, b = Member(workers, topic), Member(workers, topic)
    assert (workers.describe().ErrorCode, workers.listed(), workers.delete()) == (GROUP_NOT_FOUND, [], GROUP_NOT_FOUND)
    joined = a.heartbeat(RackId="east")
    assert (joined.ErrorCode, joined.MemberId, joined.HeartbeatIntervalMs) == (0, a.id, HEARTBEAT_MS)
    assert joined.MemberEpoch > 0 and a.join().assignment == {a.topic_id: [0, 1]}

    described = workers.describe()
    [shown] = described.Members
    assert (described.GroupId, described.GroupState, described.AssignorName) == (workers.name, "Stable", "simple")
    assert (shown.MemberId, shown.MemberEpoch, shown.RackId) == (a.id, a.epoch, "east")
    assert (shown.ClientId, shown.ClientHost, shown.SubscribedTopicNames) == ("cases", "/127.0.0.1", [topic])
    assigned = [(it.TopicId, it.TopicName, sorted(it.Partitions)) for it in shown.Assignment.TopicPartitions]
    assert assigned == [(a.topic_id, topic, [0, 1])]
    stable = [("share", "share", "Stable")]
    assert workers.listed() == workers.listed(TypesFilter=["Share"], StatesFilter=["STABLE"]) == stable
    assert workers.listed(TypesFilter=["classic", "consumer"]) == workers.listed(StatesFilter=["Empty"]) == []

    b.join()
    a.beat_until("all is shared out", lambda: {*a.assignment[a.topic_id], *b.assignment[a.topic_id]} == {0, 1})
    left = a.heartbeat(MemberEpoch=FINAL_EPOCH)
    assert (left.ErrorCode, left.MemberEpoch, workers.delete()) == (0, FINAL_EPOCH, NON_EMPTY_GROUP)
    b.beat_until("the one that is left has all", lambda: b.assignment == {b.topic_id: [0, 1]})
    b.leave()
    assert (workers.describe().Members, workers.listed()) == ([], [("share", "share", "Empty")])
    assert (workers.delete(), workers.describe().ErrorCode, workers.listed()) == (0, GROUP_NOT_FOUND, [])


def test_a_refused_heartbeat_creates_no_group(broker, workers, topic):
    a = Member(workers, topic)
    malformed = [{"GroupId": ""}, {"MemberId": ""}, {"MemberEpoch": -2}, {"RackId": ""}]
    malformed += [{"SubscribedTopicNames": None}, {"SubscribedTopicNames": []}]
    assert [a.heartbeat(**it).ErrorCode for it in malformed] == [INVALID_REQUEST] * len(malformed)
    no_group = GROUP_NOT_FOUND if broker == "kafka" else UNKNOWN_MEMBER
    assert [a.heartbeat(MemberEpoch=it).ErrorCode for it in (1, FINAL_EPOCH)] == [no_group] * 2
    assert workers.listed() == []


def test_a_stranger_and_a_wrong_epoch_are_refused_and_a_fenced_member_joins_again(workers, join):
    a = join()
    strangers = [a.heartbeat(MemberId="made-up", MemberEpoch=it).ErrorCode for it in (a.epoch, FINAL_EPOCH)]
    assert (strangers, a.heartbeat(MemberEpoch=a.epoch + 100).ErrorCode) == ([UNKNOWN_MEMBER] * 2, FENCED_EPOCH)
    a.epoch, a.assignment = FIRST_EPOCH, {}
    a.join()
    assert [it.MemberId for it in workers.describe().Members] == [a.id]


def test_a_silent_member_is_removed(workers, join):
    workers.configure({SESSION_TIMEOUT: SHORT_LOCK_MS})
    silent, lively = join(), join()
    lively.beat_until("it is alone", lambda: [it.MemberId for it in workers.describe().Members] == [lively.id])
    assert silent.heartbeat().ErrorCode == UNKNOWN_MEMBER


@pytest.mark.fixed_only("it adds a partition")
def test_an_assignment_follows_the_subscription_and_its_topics(join, admin, node, new_topic, topic):
    a, later = join(), f"{topic}-later"
    assert a.heartbeat(SubscribedTopicNames=[topic, later]).ErrorCode == 0
    later_id = node.topic_id(new_topic(name=later))
    a.beat_until("it has the new topic", lambda: a.assignment == {a.topic_id: [0], later_id: [0]})
    admin.create_partitions([NewPartitions(later, 2)])[later].result(PATIENCE)
    a.beat_until("it has the new partition", lambda: a.assignment == {a.topic_id: [0], later_id: [0, 1]})
    assert a.heartbeat(SubscribedTopicNames=[later]).ErrorCode == 0
    a.beat_until("it has lost the first topic", lambda: a.assignment == {later_id: [0, 1]})
    admin.delete_topics([later])[later].result(PATIENCE)
    a.beat_until("it has nothing", lambda: a.assignment == {})


def test_a_consumer_groups_name_is_refused_even_if_it_has_only_positions(workers, bootstrap, topic):
    classic, a = ClassicMember(bootstrap, workers.name), Member(workers, topic)

    def refusals():
        operations = [workers.alter_offsets({(topic, 0): 0}), workers.delete_offsets(topic)]
        return [a.heartbeat().ErrorCode, workers.describe().ErrorCode, *operations]

    assert workers.describe().ErrorCode == GROUP_NOT_FOUND
    assert classic.commit(topic, [(0, 1, -1, "")]) == [0]
    assert refusals() == [GROUP_NOT_FOUND] * 4
    assert classic.join().ErrorCode == 0
    assert refusals() == [GROUP_NOT_FOUND] * 4
    assert (classic.leave(), classic.committed(), classic.delete()) == (0, {topic: [(0, 1, -1, "")]}, 0)
    a.join()


def test_a_share_groups_name_is_refused_to_consumers(workers, join, bootstrap, topic):
    a, classic = join(), ClassicMember(bootstrap, workers.name)
    joining = {"MemberId": a.id, "RebalanceTimeoutMs": 60_000, "SubscribedTopicNames": [topic], "TopicPartitions": []}

    def refusals():
        heartbeat = workers.ask("ConsumerGroupHeartbeat", 1, GroupId=workers.name, **joining)
        [committed] = classic.commit(topic, [(0, 1, -1, "")], 9)
        return [classic.join().ErrorCode, heartbeat.ErrorCode, committed, classic.describe(6).ErrorCode]

    with_a_member = refusals()
    a.leave()
    assert [with_a_member, refusals()] == [[INCONSISTENT_PROTOCOL, *[GROUP_NOT_FOUND] * 3]] * 2
    assert workers.listed() == [("share", "share", "Empty")]


@both_versions
def test_fetches_and_acknowledgements_count_one_epoch_up_from_the_opening_to_the_close(join, version):
    a = join(version)

    def answers(epoch):
        return a.fetch(ShareSessionEpoch=epoch).ErrorCode, a.acknowledge(ShareSessionEpoch=epoch)

    assert [answers(1), answers(FINAL_EPOCH)] == [(SESSION_NOT_FOUND, SESSION_NOT_FOUND)] * 2
    assert (a.acknowledge(), a.fetch((0, 0, ACCEPT)).ErrorCode) == (INVALID_SESSION_EPOCH, INVALID_REQUEST)

    assert [a.fetch().ErrorCode, a.acknowledge(), a.fetch().ErrorCode, a.session_epoch] == [0, 0, 0, 3]
    assert [answers(2), answers(4)] == [(INVALID_SESSION_EPOCH, INVALID_SESSION_EPOCH)] * 2
    assert a.fetch().ErrorCode == 0, "a wrong epoch leaves the session as it was"

    assert a.fetch(ShareSessionEpoch=FIRST_EPOCH).ErrorCode == 0
    assert (answers(4), a.acknowledge()) == ((INVALID_SESSION_EPOCH, INVALID_SESSION_EPOCH), 0)
    assert a.acknowledge(ShareSessionEpoch=FINAL_EPOCH) == 0
    assert answers(2) == (SESSION_NOT_FOUND, SESSION_NOT_FOUND)


def test_a_request_without_a_group_or_a_member_is_refused(join):
    a = join()
    nameless = [{"GroupId": None}, {"MemberId": None}, {"MemberId": ""}]
    assert [a.fetch(**it).ErrorCode for it in nameless] == [INVALID_REQUEST] * 3
    assert a.poll() == []
    assert [a.acknowledge(**it) for it in nameless] == [INVALID_REQUEST] * 3


@both_versions
@pytest.mark.elastic_too
def test_of_the_four_outcomes_only_a_release_brings_a_record_back(join, write, version):
    a, b = join(version), join(version)
    write("abcde")
    assert a.take(5) == [Delivery(offset, 1, value) for offset, value in enumerate("abcde")]
    assert b.poll() == []
    assert a.acknowledge((0, 2, ACCEPT, RELEASE, REJECT), (3, 3, GAP), (4, 4, RELEASE)) == 0
    assert b.take(2) == [Delivery(1, 2, "b"), Delivery(4, 2, "e")]
    assert b.acknowledge((1, 1, ACCEPT), (4, 4, ACCEPT)) == 0
    assert_finished(a)


@both_versions
def test_a_fetch_carries_acknowledgements_and_their_failure_does_not_fail_it(join, write, version):
    a = join(version)
    write("ab")
    a.take(2)
    reply = a.fetch((0, 1, ACCEPT))
    row = only_row(reply)
    assert (reply.AcquisitionLockTimeoutMs, reply.Responses[0].TopicId) == (30_000, a.topic_id)
    assert (row.ErrorCode, row.AcknowledgeErrorCode, row.AcquiredRecords) == (0, 0, [])
    assert_finished(a)

    write("c")
    row = only_row(a.fetch((2, 1, ACCEPT), MaxWaitMs=10_000))
    assert (row.ErrorCode, row.AcknowledgeErrorCode) == (0, INVALID_REQUEST)
    assert [(it.FirstOffset, it.LastOffset, it.DeliveryCount) for it in row.AcquiredRecords] == [(2, 2, 1)]


@pytest.mark.parametrize("limit", [None, 2])
def test_a_record_is_given_up_after_its_last_delivery(workers, join, write, limit):
    if limit:
        workers.configure({ATTEMPTS: limit})
    members = [join(), join()]
    write("a")
    for count in range(1, (limit or 5) + 1):
        member = members[count % 2]
        assert (counts(member.take(1)), member.acknowledge((0, 0, RELEASE))) == ([(0, count)], 0)
    assert_finished(member)


def test_a_lock_that_runs_out_passes_the_record_on_and_counts_as_a_delivery(workers, join, write):
    workers.configure({LOCK: SHORT_LOCK_MS, ATTEMPTS: 2})
    slow, other = join(), join()
    assert slow.fetch().AcquisitionLockTimeoutMs == SHORT_LOCK_MS
    write("ab")
    began = time.monotonic()
    slow.take(2)
    assert counts(other.take(2)) == [(0, 2), (1, 2)]
    assert time.monotonic() - began > 0.9 * SHORT_LOCK_MS / 1000
    assert (slow.acknowledge((0, 0, ACCEPT)), other.acknowledge((0, 0, ACCEPT))) == (INVALID_RECORD_STATE, 0)
    assert_finished(slow)


@pytest.mark.parametrize("api", ["ShareAcknowledge", "ShareFetch"])
def test_a_renewed_lock_outlasts_its_neighbour(workers, join, write, api):
    workers.configure({LOCK: SHORT_LOCK_MS})
    a, b = join(), join()
    write("ab")
    a.take(2)

    def renew_and_look():
        if api == "ShareFetch":
            reply = a.fetch((0, 0, RENEW), **RENEWING)
            assert (only_row(reply).AcknowledgeErrorCode, only_row(reply).AcquiredRecords) == (0, [])
        else:
            reply = a.ask(api, IsRenewAck=True, Topics=a.naming([0], [(0, 0, RENEW)]))
        assert (only_row(reply).ErrorCode, reply.AcquisitionLockTimeoutMs) == (0, SHORT_LOCK_MS)
        return b.poll(MaxWaitMs=100)

    assert counts(until("the other lock runs out", renew_and_look)) == [(1, 2)]
    assert (b.poll(), a.acknowledge((0, 0, ACCEPT))) == ([], 0)


def test_a_renewal_must_be_announced_and_allowed(workers, join, write):
    workers.configure({"share.renew.acknowledge.enable": "false"})
    a, renewal = join(), (0, 0, RENEW)
    write("a")
    a.take(1)
    assert [a.acknowledge(renewal, IsRenewAck=it) for it in (False, True)] == [INVALID_REQUEST, INVALID_RECORD_STATE]
    assert a.acknowledge((0, 0, ACCEPT)) == 0
    assert a.fetch(renewal, **RENEWING | {"MaxRecords": 1}).ErrorCode == INVALID_REQUEST


def test_only_its_holder_acknowledges_a_record(join, write):
    a, b = join(), join()
    write("ab")
    a.take(2)
    assert b.poll() == []
    assert [b.acknowledge((0, 0, it)) for it in (ACCEPT, RELEASE, REJECT)] == [INVALID_RECORD_STATE] * 3
    assert b.acknowledge((0, 0, RENEW), IsRenewAck=True) == INVALID_RECORD_STATE
    assert only_row(b.fetch((0, 0, ACCEPT))).AcknowledgeErrorCode == INVALID_RECORD_STATE

    assert [a.acknowledge((1, 1, it)) for it in (RELEASE, ACCEPT)] == [0, INVALID_RECORD_STATE]
    write("c")
    assert a.acknowledge((2, 2, ACCEPT)) in (INVALID_REQUEST, INVALID_RECORD_STATE), "it has not been handed out"
    assert (a.acknowledge((0, 0, ACCEPT)), counts(b.take(2))) == (0, [(1, 2), (2, 1)])


def test_a_partitions_acknowledgements_fail_together(join, write):
    a, b = join(), join()
    write("a")
    a.take(1)
    write("b")
    b.take(1)
    assert a.acknowledge((0, 0, ACCEPT), (1, 1, ACCEPT)) == INVALID_RECORD_STATE
    assert (a.acknowledge((0, 0, RELEASE)), counts(b.take(1))) == (0, [(0, 2)])


@both_versions
def test_malformed_acknowledgements_change_nothing(join, write, version):
    a = join(version)
    write("abcd")
    a.take(4)
    malformed = {
        "backwards": [(1, 0, ACCEPT)],
        "no type": [(0, 1)],
        "too few types": [(0, 2, ACCEPT, ACCEPT)],
        "too many types": [(0, 0, ACCEPT, ACCEPT)],
        "unknown type": [(0, 0, 5)],
        "negative type": [(0, 0, -1)],
        "a renewal that is not announced": [(0, 0, RENEW)],
        "out of order": [(2, 3, ACCEPT), (0, 1, ACCEPT)],
        "overlapping": [(0, 2, ACCEPT), (1, 3, ACCEPT)],
    }
    assert {why: a.acknowledge(*it) for why, it in malformed.items()} == dict.fromkeys(malformed, INVALID_REQUEST)
    assert a.acknowledge((0, 3, RELEASE)) == 0
    assert counts(a.take(4)) == [(offset, 2) for offset in range(4)]


@pytest.mark.parametrize("ending", ["ShareAcknowledge", "ShareFetch", "disconnection"])
def test_the_end_of_a_session_releases_what_it_holds(workers, join, write, ending):
    workers.configure({LOCK: 60_000})
    a, b = join(), join()
    write("abc")
    a.take(3)
    began = time.monotonic()
    if ending == "ShareAcknowledge":
        assert a.acknowledge((1, 1, ACCEPT), ShareSessionEpoch=FINAL_EPOCH) == 0
    elif ending == "ShareFetch":
        assert a.poll((1, 1, ACCEPT), ShareSessionEpoch=FINAL_EPOCH) == []
    else:
        assert a.acknowledge((1, 1, ACCEPT)) == 0
        a.node.close()
    assert counts(b.take(2)) == [(0, 2), (2, 2)]
    assert time.monotonic() - began < 30, "they came back only when their locks ran out"


def test_a_session_that_is_opened_anew_keeps_its_records(join, write):
    a, b = join(), join()
    write("a")
    a.take(1)
    assert a.poll(ShareSessionEpoch=FIRST_EPOCH) == b.poll(MaxWaitMs=200) == []
    assert a.acknowledge((0, 0, ACCEPT)) == 0


def test_a_session_keeps_its_partitions_until_they_are_forgotten(workers, new_topic, write):
    a = Member(workers, new_topic(2)).join()
    assert a.poll() == a.poll(Topics=a.naming([1])) == []
    write("a", a.topic, 0)
    write("b", a.topic, 1)
    assert a.take(2) == [Delivery(0, 1, "a", 0), Delivery(0, 1, "b", 1)]

    assert a.poll(ForgottenTopicsData=[{"TopicId": a.topic_id, "Partitions": [1]}]) == []
    write("c", a.topic, 1)
    write("d", a.topic, 0)
    assert (values(a.take(1)), a.poll(MaxWaitMs=100)) == (["d"], [])
    assert a.acknowledge((0, 0, ACCEPT), partition=1) == 0, "it still holds what it had there"
    assert a.take(1, Topics=a.naming([1])) == [Delivery(1, 1, "c", 1)]


def test_an_unknown_topic_or_partition_fails_alone(join, write):
    a, unknown = join(), uuid.uuid4().bytes
    write("a")
    a.take(1)

    def by_place(api, acknowledgements):
        topics = a.naming([0, 99], acknowledgements) + [a.naming([0], acknowledgements)[0] | {"TopicId": unknown}]
        reply = a.ask(api, Topics=topics) if acknowledgements else a.fetch(Topics=topics)
        rows = ((it.TopicId, row) for it in reply.Responses for row in it.Partitions)
        return {(topic, row.PartitionIndex): row.ErrorCode for topic, row in rows if row.ErrorCode}

    expected = {(a.topic_id, 99): UNKNOWN_TOPIC, (unknown, 0): UNKNOWN_TOPIC_ID}
    assert [by_place("ShareAcknowledge", [(0, 0, ACCEPT)]), by_place("ShareFetch", [])] == [expected] * 2
    a.group.until_lag(0)


def woken(waiter, other, cause):
    """What a long fetch is given once `cause` is called."""
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(waiter.poll, MaxWaitMs=25_000)
        # This gives the long fetch the time to arrive.
        began = time.monotonic()
        assert other.poll(MaxWaitMs=300) == []
        assert time.monotonic() - began > 0.25 and not waiting.done()
        cause()
        return waiting.result(20)


def test_a_fetch_waits_out_its_time_unless_a_record_is_written(join, write):
    assert counts(woken(join(), join(), lambda: write("a"))) == [(0, 1)]


@pytest.mark.rangelog_only("Kafka may leave the fetch waiting")
def test_a_release_wakes_a_waiting_fetch(join, write):
    a, b = join(), join()
    write("a")
    a.take(1)
    assert counts(woken(b, a, lambda: a.acknowledge((0, 0, RELEASE)))) == [(0, 2)]


def test_with_a_record_limit_members_share_one_batch(join, write):
    a, b = join(), join()
    write("abcdefg")
    taken = [it.take(count, MaxRecords=count, ShareAcquireMode=RECORD_LIMIT) for it, count in [(a, 1), (b, 3), (a, 2)]]
    assert ["".join(values(it)) for it in taken] == ["a", "bcd", "ef"]
    assert a.acknowledge((0, 0, RELEASE), (4, 5, ACCEPT)) == b.acknowledge((1, 3, ACCEPT)) == 0
    assert counts(b.take(2)) == [(0, 2), (6, 1)]


@both_versions
def test_a_fetch_stops_at_a_batch_that_reaches_its_limit_and_always_gets_one(join, write, version):
    a = join(version)
    for letters in ["ab", "cd", "ef", "gh"]:
        write(letters)
    assert values(a.take(4, MaxRecords=4)) == list("abcd")
    assert values(a.take(1, MaxBytes=1)) in (["e"], ["e", "f"])


def test_no_more_records_of_a_partition_are_locked_than_the_group_allows(workers, join, write):
    workers.configure({"share.partition.max.record.locks": 100})
    a, b = join(), join()
    for _ in range(3):
        write("x" * 50)
    assert counts(a.take(100)) == [(offset, 1) for offset in range(100)]
    assert b.poll(MaxWaitMs=200) == []
    assert a.acknowledge((0, 99, ACCEPT)) == 0
    assert counts(b.take(50)) == [(offset, 1) for offset in range(100, 150)]


def test_by_default_a_group_starts_at_the_end(bootstrap, group, topic, write):
    write("old")
    a = Member(Group(bootstrap, group).configure(QUICK), topic).join()
    # Kafka looks for the end some time after the first fetch.
    taken = until("a record comes", lambda: write("N") or a.poll(MaxWaitMs=100))
    assert set(values(taken)) == {"N"}


def test_each_group_has_its_own_start_and_its_own_locks(bootstrap, group, node, topic, write):
    now_ms = int(time.time() * 1000)
    for letter, hours_ago in zip("abcd", (7, 5, 3, 1)):
        write(letter, timestamps=[now_ms - hours_ago * HOUR_MS])
    assert node.delete_records(topic, 1) == (0, 1)
    for start, expected in [("earliest", "bcd"), ("by_duration:PT4H", "cd"), ("by_duration:P1D", "bcd")]:
        a = Member(Group(bootstrap, f"{group}-{start}").configure(QUICK | {START: start}), topic).join()
        assert [(it.value, it.count) for it in a.take(len(expected))] == [(it, 1) for it in expected], start


def test_a_group_passes_over_records_that_are_deleted(join, node, nodes, topic, write):
    a = join()
    write("a")
    assert (values(a.take(1)), a.acknowledge((0, 0, ACCEPT))) == (["a"], 0)
    for letter in "bcd":
        write(letter)
    assert node.delete_records(topic, 3) == (0, 3)
    # The other nodes learn of a deletion a moment after its answer, and at the latest when they are asked for metadata.
    for other in nodes:
        other.metadata([topic])
    assert a.take(1) == [Delivery(3, 1, "d")]


@pytest.mark.parametrize("isolation", [None, "read_committed"])
def test_only_a_group_that_reads_committed_is_spared_open_and_aborted_transactions(
    workers, join, nodes, topic, write, isolation
):
    if isolation:
        workers.configure({"share.isolation.level": isolation})
    a, producer = join(), Transactor(nodes)
    assert producer.init() == 0
    for value, decision in [(b"aborted", ABORT), (b"committed", COMMIT)]:
        producer.write(topic, [value])
        producer.finish(decision)
    producer.write(topic, [b"open"])
    write(["plain"])

    taken = a.take(1 if isolation else 4)
    assert values(taken) == (["committed"] if isolation else ["aborted", "committed", "open", "plain"])
    assert a.poll(MaxWaitMs=100) == []
    producer.finish(ABORT)
    write(["last"])
    later = a.take(2 if isolation else 1)
    assert values(later) == (["plain", "last"] if isolation else ["last"])

    # A broker may hand out the offsets of markers, and a client reports them as gaps.
    outcomes = [(it.offset, it.offset, ACCEPT) for it in taken + later] + [(it, it, GAP) for it in a.gaps]
    assert a.acknowledge(*sorted(outcomes)) == 0
    assert_finished(a)


def test_single_records_of_compressed_batches_are_taken_and_released(join, bootstrap, node, topic):
    a, codecs = join(), ["gzip", "snappy", "lz4", "zstd"]
    written = {codec: [f"{codec}-{number}" * 50 for number in range(3)] for codec in codecs}
    for codec in codecs:
        producer = Producer({"bootstrap.servers": bootstrap, "compression.type": codec, "linger.ms": 10_000})
        producer.list_topics(topic, PATIENCE)
        for value in written[codec]:
            producer.produce(topic, value, partition=0)
        assert producer.flush(PATIENCE) == 0
    assert {it.codec for it in wire.batches(node.fetch(topic, 0).records)} == {1, 2, 3, 4}

    assert values(a.take(12)) == [value for codec in codecs for value in written[codec]]
    assert a.acknowledge((0, 11, *[ACCEPT, RELEASE, ACCEPT] * 4)) == 0
    assert a.take(4) == [Delivery(3 * index + 1, 2, written[codec][1]) for index, codec in enumerate(codecs)]


def test_the_start_is_the_oldest_unfinished_record_and_the_lag_counts_only_unfinished_ones(workers, join, topic, write):
    a = join()
    write("abcdef")
    a.take(6)
    assert a.acknowledge((0, 1, ACCEPT)) == a.acknowledge((3, 4, ACCEPT, REJECT)) == 0
    workers.until_lag(2)
    assert workers.starts()[topic, 0] == 2

    for version in range(2):
        rows = workers.offsets({topic: [0], "never-created": [0]}, version)
        found = {place: (row.ErrorCode, row.StartOffset) for place, row in rows.items()}
        assert found == {(topic, 0): (0, 2), ("never-created", 0): (0, -1)}


def test_a_group_that_does_not_exist_has_no_offsets(workers, topic):
    row = workers.offsets({topic: [0]})[topic, 0]
    assert (workers.offsets(), row.ErrorCode, row.StartOffset, row.Lag) == ({}, 0, -1, -1)
    assert (workers.delete_offsets(topic), workers.listed()) == (GROUP_NOT_FOUND, [])


def test_an_empty_group_is_moved_and_forgets_its_outcomes_and_counts(workers, join, topic, write):
    a = join()
    write("abcd")
    a.take(4)
    assert a.acknowledge((0, 3, ACCEPT, ACCEPT, RELEASE, REJECT)) == 0
    assert workers.alter_offsets({(topic, 0): 1}) == NON_EMPTY_GROUP
    a.leave()

    starts = {(topic, 0): 1, (topic, 99): 1, ("never-created", 0): 1}
    assert workers.alter_offsets(starts) == [0, UNKNOWN_TOPIC, UNKNOWN_TOPIC]
    assert workers.starts()[topic, 0] == 1
    assert counts(join().take(3)) == [(1, 1), (2, 1), (3, 1)]


def test_setting_a_start_creates_the_group(workers, join, topic, write):
    write("abc")
    assert workers.alter_offsets({(topic, 0): 2}) == [0]
    assert (workers.listed(), workers.starts()[topic, 0]) == ([("share", "share", "Empty")], 2)
    assert values(join().take(1)) == ["c"]


@pytest.mark.parametrize("deleted", ["nothing", "offsets", "group"])
def test_an_empty_group_goes_on_where_it_was_unless_that_is_deleted(workers, join, topic, write, deleted):
    a = join()
    write("abc")
    a.take(3)
    assert a.acknowledge((0, 2, ACCEPT, RELEASE, ACCEPT)) == 0
    assert workers.delete_offsets(topic) == workers.delete() == NON_EMPTY_GROUP
    a.leave()
    if deleted == "nothing":
        assert counts(join().take(1)) == [(1, 2)]
        return
    if deleted == "offsets":
        assert workers.delete_offsets(topic, "never-created") == [0, UNKNOWN_TOPIC]
    else:
        assert workers.delete() == 0
    assert workers.starts() == {}
    workers.configure(QUICK | EARLIEST)
    assert counts(join().take(3)) == [(0, 1), (1, 1), (2, 1)]


def test_no_partition_starves_when_fetches_and_acknowledgements_alternate(workers, new_topic, write):
    topic = new_topic(2)
    for partition in (0, 1) * 40:
        write("x", topic, partition)
    a = Member(workers, topic).join()
    taken = a.poll(Topics=a.naming([0, 1]), MaxRecords=1, BatchSize=1)
    for _ in range(35):
        [one, *_] = a.take(1, MaxRecords=1, BatchSize=1)
        assert a.acknowledge((one.offset, one.offset, ACCEPT), partition=one.partition) == 0
        taken.append(one)
    assert {it.partition for it in taken[5:]} == {0, 1}


@pytest.mark.rangelog_only("Kafka begins it at its end")
def test_a_topic_that_any_member_has_awaited_is_read_from_its_start(bootstrap, group, topic, new_topic, write):
    workers, late = Group(bootstrap, group).configure(QUICK), f"{topic}-late"
    assert Member(workers, topic).heartbeat(SubscribedTopicNames=[late]).ErrorCode == 0
    write("ab", new_topic(name=late))
    assert values(Member(workers, late).join().take(2)) == values([Delivery(0, 1, "a", 0), Delivery(1, 1, "b", 0)])


@pytest.mark.rangelog_only("its limits")
def test_a_long_id_and_a_partition_that_is_acknowledged_twice_over_are_refused(join, write):
    write("a")
    a = join()
    a.take(1)
    assert a.heartbeat(MemberId="x" * 513, MemberEpoch=FIRST_EPOCH).ErrorCode == INVALID_REQUEST
    assert only_row(a.ask("ShareAcknowledge", Topics=a.naming([0, 0], [(0, 0, ACCEPT)]))).ErrorCode == INVALID_REQUEST


@pytest.mark.rangelog_only("its commands")
@pytest.mark.fixed_only("it names a range")
def test_a_share_group_is_reset_in_a_whole_topic_and_is_exported_with_its_settings(
    cluster, workers, join, topic, new_topic, write, tmp_path
):
    write("abc")
    join().leave()
    unread = ["group", "reset", workers.name, "--topic", new_topic(2), "--to", "start", "--range", 1]
    assert "reset the whole topic" in cluster.attempt(*unread).stderr
    cluster.run("group", "reset", workers.name, "--topic", topic, "--to", 2)
    cluster.run("group", "alter", workers.name, "--set", "share.key.ordered=true")
    cluster.run("topic", "export", topic, tmp_path / "export")
    cluster.run("group", "delete", workers.name)
    cluster.run("group", "alter", workers.name, "--set", "share.key.ordered=")

    cluster.run("topic", "import", tmp_path / "export", "--name", f"{topic}-copy")
    assert workers.starts() == {(f"{topic}-copy", 0): 2}
    assert cluster.ask("group", "describe", workers.name)["settings"]["share.key.ordered"] == "true"
