"""Exact requests about transactions, sent to every node in turn, and the codes and epochs that clients act on."""

import struct

import pytest

import compacted
import specs
import transactions
import wire
from harness.waiting import until
from test_group_requests import Client
from transactions import (
    ABORT,
    COMMIT,
    COMMITTED,
    CONTROL,
    NEW,
    OLD,
    TRANSACTION_KEY,
    TRANSACTIONAL,
    UNCOMMITTED,
    Transactor,
    ends,
    fetch,
    list_offset,
    position,
    producers,
    read,
    stable_position,
    until_stable,
    visible,
)

UNKNOWN_TOPIC, INVALID_TOPIC, ILLEGAL_GENERATION, INVALID_GROUP, UNKNOWN_MEMBER = 3, 17, 22, 24, 25
INVALID_REQUEST, OUT_OF_ORDER, STALE_EPOCH, INVALID_STATE, WRONG_PRODUCER_ID, INVALID_TIMEOUT = 42, 45, 47, 48, 49, 50
ID_REFUSED, NOT_ATTEMPTED, UNSTABLE, FENCED, NOT_FOUND, ABORTABLE, INVALID_PATTERN = 53, 55, 88, 90, 105, 120, 128
TRY_AGAIN = 51
NO_PARTITION = 99
NEWEST = -3
# Long enough for a busy machine to begin a transaction that is then left to expire.
SHORT_TIMEOUT_MS = 1500
LAST_EPOCH = 32766

pytestmark = pytest.mark.any_node
both_protocols = pytest.mark.parametrize("protocol", [OLD, NEW], ids=["old", "kip-890"])
both_decisions = pytest.mark.parametrize("decision", [COMMIT, ABORT], ids=["commit", "abort"])


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory):
    yield from transactions.clusters(tmp_path_factory)


@pytest.fixture
def start(nodes):
    """Makes a producer with a transactional id of its own, which has its first epoch."""

    def make(protocol=OLD, **options):
        transactor = Transactor(nodes, protocol)
        assert transactor.init(**options) == 0
        return transactor

    return make


def state(transactor):
    described = transactor.described()
    return described.TransactionState, described.ProducerEpoch


def attempts(transactor, topic, group):
    """The code of each request that adds to a transaction."""
    return {
        "AddPartitionsToTxn": transactor.add({topic: [0]})[topic, 0],
        "AddOffsetsToTxn": transactor.add_group(group),
        "Produce": transactor.produce(topic, [b"refused"]).error,
        "TxnOffsetCommit": transactor.commit_position(group, topic, 1),
    }


# Only the coordinator's own requests have the newer code.
ALL_FENCED = {
    "AddPartitionsToTxn": FENCED,
    "AddOffsetsToTxn": FENCED,
    "Produce": STALE_EPOCH,
    "TxnOffsetCommit": STALE_EPOCH,
}


def test_every_node_names_the_same_coordinator_in_every_version(nodes, start):
    name = start().name
    found = set()
    for node in nodes:
        for version in node.advertised()["FindCoordinator"][1:]:
            reply = node.ask("FindCoordinator", version, KeyType=TRANSACTION_KEY, Key=name, CoordinatorKeys=[name])
            [row] = getattr(reply, "Coordinators", [reply])
            found.add((row.ErrorCode, row.NodeId, (row.Host, row.Port)))
    [(code, number, address)] = found
    assert (code, address) == (0, nodes[0].metadata([]).brokers[number])


def test_a_transactional_id_keeps_its_producer_id_and_each_instance_gets_the_next_epoch(nodes, start):
    first = start()
    assert first.producer >= 0 and first.epoch == 0
    assert first.producer not in (start().producer, nodes[0].new_producer()[0])
    for epoch, version in enumerate(nodes[0].advertised()["InitProducerId"], 1):
        instance = Transactor(nodes, name=first.name)
        assert (instance.init(version=version), instance.producer, instance.epoch) == (0, first.producer, epoch)


def test_a_bump_that_is_sent_twice_raises_the_epoch_once(start):
    transactor = start()
    retry = transactor.twin()
    very_late = transactor.twin()
    assert (transactor.init(), transactor.epoch) == (0, 1)
    assert (retry.init(), retry.epoch) == (0, 1)
    assert (transactor.init(), transactor.epoch) == (0, 2)
    assert very_late.init() == FENCED
    assert state(transactor) == ("Empty", 2)


def test_only_the_current_instance_can_bump_the_epoch(start):
    replaced = start()
    current = replaced.successor()
    for stranger in [replaced, current.twin(epoch=2), current.twin(producer=current.producer + 1)]:
        assert [stranger.init(version=it) for it in (3, 4, 5)] == [STALE_EPOCH, FENCED, FENCED]
    assert state(current) == ("Empty", 1)


def test_a_producer_whose_transactional_id_was_forgotten_starts_afresh(nodes, start):
    known = start()
    forgotten = known.twin(name=transactions.fresh_id(), epoch=7)
    assert (forgotten.init(), forgotten.epoch) == (0, 0)
    assert forgotten.producer != known.producer


def test_a_start_that_is_wrong_in_itself_is_refused_and_leaves_nothing(nodes):
    transactor = Transactor(nodes)
    assert [transactor.init(timeout_ms=it) for it in (-1, 0, 2**31 - 1)] == [INVALID_TIMEOUT] * 3
    halves = [transactor.twin(producer=5), transactor.twin(epoch=0)]
    assert [it.init() for it in [*halves, transactor.twin(name="")]] == [INVALID_REQUEST] * 3
    assert transactor.described().ErrorCode == NOT_FOUND


@both_protocols
def test_a_new_instance_aborts_the_open_transaction_and_fences_the_old_one(node, start, topic, group, protocol):
    old = start(protocol)
    old.write(topic, [b"old"])
    assert old.send_position(group, topic, 5) == 0

    new = old.successor()

    # The abort takes one epoch, and the new instance the next.
    assert (new.producer, new.epoch) == (old.producer, 2)
    assert attempts(old, topic, group) == ALL_FENCED
    assert [old.end(COMMIT), old.end(ABORT), old.init()] == [FENCED] * 3
    assert (until_stable(node, topic), stable_position(node, group, topic)) == ([], -1)
    new.write(topic, [b"new"])
    new.finish(COMMIT)
    assert until_stable(node, topic) == [b"new"]


@both_protocols
def test_a_producer_that_bumps_its_own_epoch_aborts_its_open_transaction(node, start, topic, protocol):
    transactor = start(protocol)
    transactor.write(topic, [b"given up"])
    retry = transactor.twin()
    assert (transactor.init(), transactor.epoch) == (0, 1)
    assert (retry.init(), retry.epoch) == (0, 1)
    transactor.write(topic, [b"next"])
    transactor.finish(COMMIT)
    assert until_stable(node, topic) == [b"next"]


def test_a_fenced_producer_is_told_so_by_a_code_that_its_version_knows(node, start, topic, group):
    old = start()
    old.successor()
    versions = node.advertised()
    newer = [STALE_EPOCH] * 2 + [FENCED] * 4
    assert [old.add({topic: [0]}, it)[topic, 0] for it in range(4)] == newer[:4]
    assert [old.add_group(group, it) for it in versions["AddOffsetsToTxn"]] == newer[:5]
    assert [old.speaking(end=it).end(COMMIT) for it in versions["EndTxn"]] == newer
    committers = [old.speaking(offset_commit=it) for it in versions["TxnOffsetCommit"]]
    assert {it.commit_position(group, topic, 1) for it in committers} == {STALE_EPOCH}
    writers = [old.speaking(produce=it) for it in range(3, NEW.produce + 1)]
    assert {it.produce(topic, [b"v"]).error for it in writers} == {STALE_EPOCH}
    assert ends(node, topic) == (0, 0)


@both_protocols
def test_a_request_with_the_wrong_identity_changes_nothing(node, start, topic, group, protocol):
    transactor = start(protocol)
    transactor.write(topic, [b"v"])
    strangers = [
        (transactor.twin(producer=start().producer), WRONG_PRODUCER_ID),
        (transactor.twin(name=transactions.fresh_id(), producer=start().producer), WRONG_PRODUCER_ID),
        (transactor.twin(name="", producer=start().producer), INVALID_REQUEST),
    ]
    for stranger, code in strangers:
        stranger.sequences.clear()
        assert attempts(stranger, topic, group) == dict.fromkeys(ALL_FENCED, code)
        assert stranger.end(ABORT) == code
    ahead = transactor.twin(epoch=1)
    ahead.sequences.clear()
    assert (attempts(ahead, topic, group), ahead.end(ABORT)) == (ALL_FENCED, FENCED)

    transactor.finish(COMMIT)
    assert until_stable(node, topic) == read(node, topic, isolation=UNCOMMITTED) == [b"v"]


def test_a_transactional_batch_must_come_with_a_transactional_id(node, start, topic):
    transactor = start()
    transactor.add({topic: [0]})
    assert transactor.twin(name=None).produce(topic, [b"v"]).error == ID_REFUSED
    assert ends(node, topic) == (0, 0)


def test_partitions_are_added_all_or_none(start, new_topic):
    topic = new_topic(2)
    transactor = start()
    assert transactor.add({topic: [0, NO_PARTITION], "missing": [0]}) == {
        (topic, 0): NOT_ATTEMPTED,
        (topic, NO_PARTITION): UNKNOWN_TOPIC,
        ("missing", 0): UNKNOWN_TOPIC,
    }
    assert state(transactor) == ("Empty", 0)
    for version in range(4):
        assert transactor.add({topic: [0, 1]}, version) == {(topic, 0): 0, (topic, 1): 0}
    assert state(transactor) == ("Ongoing", 0)


def test_an_older_client_cannot_write_to_a_partition_that_it_has_not_added(node, start, new_topic):
    topic = new_topic(2)
    transactor = start()

    def refusals():
        return [transactor.speaking(produce=it).produce(topic, [b"v"]).error for it in (3, 10, 11)]

    assert refusals() == [INVALID_STATE, INVALID_STATE, ABORTABLE]
    transactor.write(topic, [b"v"], partition=1)
    assert refusals() == [INVALID_STATE, INVALID_STATE, ABORTABLE]
    assert ends(node, topic) == (0, 0)


def test_an_older_client_cannot_send_a_position_to_a_group_that_it_has_not_added(node, start, topic, group):
    transactor = start()
    transactor.write(topic, [b"v"])
    refusals = [transactor.speaking(offset_commit=it).commit_position(group, topic, 1) for it in range(5)]
    assert refusals == [INVALID_STATE] * 4 + [ABORTABLE]
    assert position(node, group, topic) == (0, -1)


def test_a_write_of_kip_890_adds_its_partition(start, new_topic):
    topic = new_topic(2)
    transactor = start(NEW)
    assert transactor.produce(topic, [b"v"], NO_PARTITION).error == UNKNOWN_TOPIC
    assert transactor.produce(topic, [b"v"], 1) == (0, 0)
    described = transactor.described()
    assert described.TransactionState == "Ongoing"
    assert [(it.Topic, it.Partitions) for it in described.Topics] == [(topic, [1])]


@both_protocols
def test_a_batch_is_stored_once_and_in_sequence(node, start, topic, protocol):
    transactor = start(protocol)
    retry = transactor.twin()
    assert transactor.write(topic, [b"a", b"b"]) == 0
    assert retry.produce(topic, [b"a", b"b"]) == (0, 0)
    gap = transactions.batch([b"d"], transactor.producer, 0, sequence=3)
    assert transactor.send(topic, gap).error == OUT_OF_ORDER
    assert transactor.write(topic, [b"c"]) == 2
    transactor.finish(COMMIT)
    assert until_stable(node, topic) == [b"a", b"b", b"c"]


def test_sequences_start_again_with_each_transaction_of_kip_890(start, topic):
    transactor = start(NEW)
    transactor.write(topic, [b"a", b"b"])
    transactor.finish(COMMIT)
    continued = transactions.batch([b"c"], transactor.producer, transactor.epoch, sequence=2)
    assert transactor.send(topic, continued).error == OUT_OF_ORDER
    assert transactor.produce(topic, [b"c"]) == (0, 3)


@both_protocols
def test_a_producer_cannot_write_a_plain_batch_into_its_open_transaction(node, start, topic, protocol):
    transactor = start(protocol)
    transactor.write(topic, [b"v"])
    plain = wire.batch([b"plain"], producer=transactor.producer, epoch=0, sequence=1)
    assert (transactor.send(topic, plain).error, node.produce(topic, plain).error) == (INVALID_STATE, INVALID_STATE)
    assert ends(node, topic) == (0, 1)


@both_protocols
@both_decisions
def test_a_late_batch_cannot_open_a_transaction_that_nobody_will_end(node, start, topic, protocol, decision):
    transactor = start(protocol)
    transactor.write(topic, [b"v"])
    late = transactor.twin()
    transactor.finish(decision)
    assert late.produce(topic, [b"late"]).error == (STALE_EPOCH if protocol.bumps else ABORTABLE)
    until_stable(node, topic)
    assert ends(node, topic) == (2, 2)


@both_protocols
@both_decisions
def test_an_end_can_be_repeated_but_not_reversed(node, start, topic, protocol, decision):
    transactor = start(protocol)
    transactor.write(topic, [b"v"])
    retry = transactor.twin()
    reversal = transactor.twin()
    transactor.finish(decision)

    epoch = 1 if protocol.bumps else 0
    assert (retry.end(decision), retry.producer, retry.epoch) == (0, transactor.producer, epoch)
    assert reversal.end(not decision) == INVALID_STATE
    assert state(transactor) == ("CompleteCommit" if decision else "CompleteAbort", epoch)
    assert until_stable(node, topic) == ([b"v"] if decision else [])
    assert ends(node, topic) == (2, 2), "there is one marker"


def test_an_older_client_cannot_end_a_transaction_that_it_has_not_begun(start):
    transactor = start()
    assert [transactor.end(COMMIT), transactor.end(ABORT)] == [INVALID_STATE] * 2
    assert state(transactor) == ("Empty", 0)


def test_a_client_of_kip_890_can_abort_with_nothing_open_and_so_fence_its_own_late_batches(node, start, topic):
    """It cannot know whether a write that went unanswered has begun a transaction."""
    transactor = start(NEW)
    for epoch in (1, 2):
        late = transactor.twin()
        assert transactor.end(COMMIT) == INVALID_STATE
        assert (transactor.end(ABORT), transactor.epoch) == (0, epoch)
        assert late.produce(topic, [b"late"]).error == STALE_EPOCH
    transactor.write(topic, [b"v"])
    transactor.finish(COMMIT)
    assert transactor.end(COMMIT) == INVALID_STATE
    assert (transactor.end(ABORT), transactor.epoch) == (0, 4)
    assert until_stable(node, topic) == [b"v"]


@both_decisions
def test_a_late_end_of_kip_890_cannot_end_the_next_transaction(node, start, topic, decision):
    transactor = start(NEW)
    transactor.write(topic, [b"first"])
    late = transactor.twin()
    transactor.finish(decision)
    offset = transactor.write(topic, [b"second"])

    assert [late.end(decision), late.end(not decision)] == [FENCED] * 2

    assert state(transactor) == ("Ongoing", 1)
    assert ends(node, topic) == (offset, offset + 1)
    transactor.finish(not decision)
    assert until_stable(node, topic) == [b"first" if decision else b"second"]


@both_protocols
def test_a_transaction_that_has_timed_out_cannot_be_committed(node, start, topic, group, protocol):
    transactor = start(protocol, timeout_ms=SHORT_TIMEOUT_MS)
    node.coordinator(group)
    transactor.write(topic, [b"expired"])
    transactor.until_state("CompleteAbort")

    assert state(transactor) == ("CompleteAbort", 1)
    assert attempts(transactor, topic, group) == ALL_FENCED
    # Unlike an instance that was replaced, this one may go on with the epoch that the abort took.
    if protocol.bumps:
        assert [transactor.end(COMMIT), transactor.end(ABORT)] == [INVALID_STATE, 0]
    else:
        assert [transactor.end(COMMIT), transactor.end(ABORT), transactor.init()] == [FENCED, FENCED, 0]
    assert transactor.epoch == 1
    assert transactor.init() == 0
    transactor.write(topic, [b"next"])
    transactor.finish(COMMIT)
    assert until_stable(node, topic) == [b"next"]


@pytest.mark.rangelog_only("Kafka refuses it at once, which is fatal to Java's producer")
def test_a_commit_that_overtakes_its_batches_is_to_be_repeated(node, start, topic):
    transactor = start(NEW)

    def commit():
        return node.ask("EndTxn", NEW.end, **transactor.identity(), Committed=COMMIT).ErrorCode

    assert [commit(), commit()] == [TRY_AGAIN, INVALID_STATE]
    transactor.write(topic, [b"overtaken"])
    assert commit() == 0


def test_a_producer_that_runs_out_of_epochs_gets_a_new_id(node, start, topic, pytestconfig):
    if not pytestconfig.getoption("--soak-minutes"):
        pytest.skip("it makes 32,766 requests, so it runs only with --soak-minutes")
    transactor = start(NEW)
    for _ in range(LAST_EPOCH):
        assert transactor.init() == 0
    transactor.write(topic, [b"last"])
    retry = transactor.twin()
    exhausted = transactor.producer
    assert transactor.epoch == LAST_EPOCH

    transactor.finish(COMMIT)

    assert transactor.producer != exhausted and transactor.epoch == 0
    assert (retry.end(COMMIT), retry.producer, retry.epoch) == (0, transactor.producer, 0)
    assert producers(node, topic)[exhausted].ProducerEpoch == LAST_EPOCH + 1
    transactor.write(topic, [b"first"])
    transactor.finish(COMMIT)
    assert until_stable(node, topic) == [b"last", b"first"]


@both_protocols
@both_decisions
def test_a_marker_is_a_control_batch_of_one_record(node, start, topic, protocol, decision):
    transactor = start(protocol)
    transactor.write(topic, [b"v"])
    began = compacted.now_ms()
    transactor.finish(decision)
    until_stable(node, topic)

    *_, marker = transactions.raw_batches(fetch(node, topic, 1, UNCOMMITTED).Records)

    assert marker == specs.resigned(marker)
    assert (struct.unpack_from(">q", marker)[0], marker[16]) == (1, 2)
    attributes, last_delta, first_time, last_time, *numbering, count = struct.unpack_from(">hiqqqhii", marker, 21)
    assert (attributes, last_delta, count) == (TRANSACTIONAL | CONTROL, 0, 1)
    assert began <= first_time == last_time <= compacted.now_ms()
    assert numbering == [transactor.producer, 1 if protocol.bumps else 0, -1]
    # The key is a version and the decision. The value is a version and the coordinator's epoch, which is its own.
    key = wire.pack("hh", 0, decision)
    value = wire.pack("h", 0) + marker[-5:-1]
    record = bytes(3) + wire.varint(len(key)) + key + wire.varint(len(value)) + value + wire.varint(0)
    assert marker[61:] == wire.varint(len(record)) + record


def test_the_oldest_open_transaction_sets_the_stable_offset_on_every_node(nodes, start, topic, eventually):
    older = start(OLD)
    younger = start(NEW)
    nodes[0].produce(topic, wire.batch([b"before"]))
    older.write(topic, [b"older"])
    nodes[0].produce(topic, wire.batch([b"between"]))
    younger.write(topic, [b"younger"])
    older.write(topic, [b"older again"])

    def assert_stable(stable, end, values):
        for node in nodes:
            eventually(lambda node=node: ends(node, topic) == (stable, end))
            for isolation in (COMMITTED, UNCOMMITTED):
                row = fetch(node, topic, 0, isolation)
                assert (row.LastStableOffset, row.HighWatermark) == (stable, end)
            assert read(node, topic) == values
            assert {fetch(node, topic, offset).Records for offset in range(stable, end + 1)} == {b""}

    assert_stable(1, 5, [b"before"])
    older.finish(COMMIT)
    assert_stable(3, 6, [b"before", b"older", b"between"])
    younger.finish(ABORT)
    assert_stable(7, 7, [b"before", b"older", b"between", b"older again"])


def test_a_search_by_time_finds_no_record_past_the_stable_offset(node, start, topic):
    earlier = compacted.now_ms() - 60_000
    node.produce(topic, wire.batch([b"before"], [earlier]))
    start().write(topic, [b"open"])
    times = [earlier, earlier + 1, NEWEST]
    assert [list_offset(node, topic, UNCOMMITTED, it) for it in times] == [0, 1, 1]
    assert [list_offset(node, topic, COMMITTED, it) for it in times] == [0, -1, -1]


def test_a_fetch_that_waits_behind_a_transaction_is_answered_when_it_commits(nodes, start, topic):
    transactor = start(NEW)
    transactor.write(topic, [b"v"])
    layout = specs.Layout("Fetch", 12)
    wanted = [{"Topic": topic, "Partitions": [{"PartitionMaxBytes": 1000}]}]
    # The wait is longer than the socket's patience, so only being woken can end it.
    request = layout.encode({"IsolationLevel": COMMITTED, "MinBytes": 1, "MaxWaitMs": 60_000, "Topics": wanted})
    readers = [specs.Connection(*node.socket.getpeername()) for node in nodes]
    sent = [reader.send(wire.FETCH, 12, request) for reader in readers]

    transactor.write(topic, [b"w"])
    assert transactor.end(COMMIT) == 0

    for reader, request_id in zip(readers, sent):
        assert visible(layout.decode(reader.receive(request_id)).Responses[0].Partitions[0])[0][:1] == [b"v"]


@pytest.mark.elastic_too
@both_protocols
def test_no_aborted_record_is_read_from_any_offset_or_in_fetches_of_any_size(nodes, start, topic, protocol):
    """Two producers take turns, so that each has aborted and committed records on both sides of the other's markers."""
    transactors = {"a": start(protocol), "b": start(protocol)}
    pending = {"a": {}, "b": {}}
    written = {}
    committed = {}
    for number, step in enumerate("a b a a- b a b+ b a+ a b a- a b- b a- b+ a a+ b b-".split()):
        who, ending = step[0], step[1:]
        if ending:
            transactors[who].finish(ending == "+")
            committed |= pending[who] if ending == "+" else {}
            pending[who] = {}
        else:
            values = [b"%d-%d" % (number, it) for it in range(2)]
            pending[who] |= dict(enumerate(values, transactors[who].write(topic, values)))
            written |= pending[who]

    for node in nodes:
        until_stable(node, topic)
        assert read(node, topic, isolation=UNCOMMITTED) == list(written.values())
    for offset in range(ends(nodes[0], topic)[1] + 1):
        expected = [value for at, value in sorted(committed.items()) if at >= offset]
        for max_bytes in (1, 200, 1 << 20):
            node = nodes[offset % len(nodes)]
            assert read(node, topic, offset, max_bytes=max_bytes) == expected, (offset, max_bytes)


def test_an_aborted_transaction_stays_hidden_when_its_first_records_have_been_deleted(node, start, topic):
    transactor = start()
    for value in (b"deleted", b"aborted"):
        transactor.write(topic, [value])
    node.produce(topic, wire.batch([b"plain"]))
    transactor.finish(ABORT)
    until_stable(node, topic)
    assert node.delete_records(topic, 1) == (0, 1)
    assert read(node, topic, 1) == [b"plain"]


@both_protocols
@both_decisions
def test_a_position_is_pending_until_its_transaction_ends(nodes, start, new_topic, group, protocol, decision):
    topic = new_topic(2)
    assert nodes[0].coordinator(group).commit(group, topic, 3, "") == 0
    transactor = start(protocol)
    assert [transactor.send_position(group, topic, it) for it in (5, 7)] == [0, 0]
    assert state(transactor) == ("Ongoing", 0)

    for node in nodes:
        assert position(node, group, topic) == (UNSTABLE, -1)
        assert position(node, group, topic, is_stable=False) == (0, 3)
        assert position(node, group, topic, partition=1) == (0, -1)
        [of_all] = node.ask("OffsetFetch", 9, Groups=[{"GroupId": group, "Topics": None}], RequireStable=True).Groups
        assert transactions.codes(of_all) == [UNSTABLE, 0]

    assert transactor.end(decision) == 0
    assert stable_position(nodes[-1], group, topic) == (7 if decision else 3)


def test_a_position_is_sent_in_every_version(node, start, topic, group):
    for version in node.advertised()["TxnOffsetCommit"]:
        transactor = start((NEW if version >= NEW.offset_commit else OLD)._replace(offset_commit=version))
        assert transactor.send_position(group, topic, version + 1) == 0
        assert transactor.end(COMMIT) == 0
        assert stable_position(node, group, topic) == version + 1


def test_a_position_stays_pending_while_any_transaction_has_one(node, start, topic, group):
    first = start()
    second = start()
    assert [first.send_position(group, topic, 1), second.send_position(group, topic, 2)] == [0, 0]
    first.finish(COMMIT)
    assert position(node, group, topic) == (UNSTABLE, -1)
    second.finish(ABORT)
    assert stable_position(node, group, topic) == 1


def test_the_position_that_was_sent_last_wins_though_another_is_committed_later(node, start, topic, group):
    transactor = start()
    assert transactor.send_position(group, topic, 5) == 0
    assert node.commit(group, topic, 9, "") == 0
    transactor.finish(COMMIT)
    assert stable_position(node, group, topic) == 9


@both_protocols
def test_a_position_for_no_partition_or_no_group_is_refused(start, topic, group, protocol):
    transactor = start(protocol)
    assert transactor.send_position(group, topic, 1, NO_PARTITION) == UNKNOWN_TOPIC
    assert transactor.commit_position("", topic, 1) == INVALID_GROUP


@both_protocols
def test_only_a_member_of_the_current_generation_can_send_a_position(bootstrap, node, start, topic, group, protocol):
    node.coordinator(group)
    member = Client(bootstrap, group)
    for wish in (b"first", b"second"):
        assert member.join(metadata=wish).ErrorCode == 0 and member.sync()[0] == 0
    transactor = start(protocol)

    def send(offset, generation, member_id):
        return transactor.send_position(group, topic, offset, GenerationIdOrMemberEpoch=generation, MemberId=member_id)

    # A client from before KIP-447 names no member, and is let through.
    assert send(1, -1, "") == 0
    assert send(2, member.generation, member.member) == 0
    assert send(3, member.generation - 1, member.member) == ILLEGAL_GENERATION
    assert send(4, member.generation, "stranger") == UNKNOWN_MEMBER
    transactor.finish(COMMIT)
    assert stable_position(node, group, topic) == 2


def test_a_transaction_is_described_as_it_goes(start, new_topic):
    topics = sorted([new_topic(2), new_topic(2)])
    transactor = start(timeout_ms=123_456)

    def described():
        it = transactor.described()
        assert (it.ErrorCode, it.TransactionalId, it.ProducerId) == (0, transactor.name, transactor.producer)
        assert (it.ProducerEpoch, it.TransactionTimeoutMs) == (0, 123_456)
        partitions = sorted((row.Topic, sorted(row.Partitions)) for row in it.Topics)
        return it.TransactionState, it.TransactionStartTimeMs, partitions

    assert described() == ("Empty", -1, [])
    before = compacted.now_ms()
    transactor.add({topics[0]: [0, 1]})
    began = described()[1]
    assert before <= began <= compacted.now_ms()
    transactor.write(topics[1], [b"v"], 1)
    assert described() == ("Ongoing", began, [(topics[0], [0, 1]), (topics[1], [1])])
    transactor.finish(COMMIT)
    assert described() == ("CompleteCommit", began, [])

    rows = transactor.ask("DescribeTransactions", 0, TransactionalIds=["unknown", ""]).TransactionStates
    assert {it.TransactionalId: it.ErrorCode for it in rows} == {"unknown": NOT_FOUND, "": INVALID_REQUEST}


def test_each_transaction_is_listed_by_one_node_if_it_passes_the_filters(nodes, start, topic):
    made = {name: start() for name in ("Empty", "Ongoing", "CompleteCommit", "CompleteAbort")}
    for name, transactor in list(made.items())[1:]:
        transactor.write(topic, [b"v"])
        if name != "Ongoing":
            transactor.finish(name == "CompleteCommit")
    states = {(it.name, it.producer): name for name, it in made.items()}

    def listed(version=2, **filters):
        """Tools ask every node, and join the answers."""
        replies = [transactions.settled(node, "ListTransactions", version, **filters) for node in nodes]
        assert {it.ErrorCode for it in replies} == {0}
        rows = [it for reply in replies for it in reply.TransactionStates]
        ours = [it for it in rows if (it.TransactionalId, it.ProducerId) in states]
        assert all(it.TransactionState == states[it.TransactionalId, it.ProducerId] for it in ours)
        return sorted(it.TransactionState for it in ours)

    assert [listed(version) for version in range(3)] == [sorted(made)] * 3
    assert listed(StateFilters=["Ongoing", "CompleteAbort", "unheard of"]) == ["CompleteAbort", "Ongoing"]
    assert listed(StateFilters=["ongoing"]) == []
    two = [made["Empty"].producer, made["Ongoing"].producer]
    assert listed(ProducerIdFilters=two) == ["Empty", "Ongoing"]
    assert listed(ProducerIdFilters=two, StateFilters=["Empty", "CompleteAbort"]) == ["Empty"]
    until("a millisecond has passed", lambda: listed(StateFilters=["Ongoing"], DurationFilter=0) == ["Ongoing"])
    assert listed(StateFilters=["Ongoing"], DurationFilter=transactions.HOUR_MS) == []
    ending = made["Ongoing"].name[-12:]
    patterns = [f".*{ending}", ending, ""]
    assert [listed(TransactionalIdPattern=it) for it in patterns] == [["Ongoing"], [], sorted(made)]

    reply = nodes[0].ask("ListTransactions", 2, StateFilters=["PrepareCommit", "PrepareAbort", "ongoing"])
    assert reply.UnknownStateFilters == ["ongoing"]
    assert nodes[0].ask("ListTransactions", 2, TransactionalIdPattern="(").ErrorCode == INVALID_PATTERN


@both_protocols
def test_a_partition_describes_its_producers_and_where_their_transactions_begin(nodes, start, topic, protocol):
    idempotent, _ = nodes[0].new_producer()
    began = compacted.now_ms()
    nodes[0].produce(topic, wire.batch([b"v"] * 3, producer=idempotent, epoch=0, sequence=0))
    transactor = start(protocol)
    for _ in range(2):
        transactor.write(topic, [b"v"] * 2)

    def described(node):
        found = producers(node, topic)
        assert all(began <= it.LastTimestamp <= compacted.now_ms() for it in found.values())
        return {number: (it.ProducerEpoch, it.LastSequence, it.CurrentTxnStartOffset) for number, it in found.items()}

    for node in nodes:
        assert described(node) == {idempotent: (0, 2, -1), transactor.producer: (0, 3, 3)}
    transactor.finish(COMMIT)
    until_stable(nodes[0], topic)
    assert described(nodes[0])[transactor.producer] == ((1, -1, -1) if protocol.bumps else (0, 3, -1))


def test_a_partition_that_does_not_exist_has_no_producers_to_describe(node, topic):
    asked = {topic: NO_PARTITION, "missing": 0, "not legal": 0}
    reply = node.ask("DescribeProducers", 0, Topics=[{"Name": k, "PartitionIndexes": [v]} for k, v in asked.items()])
    found = {it.Name: it.Partitions[0].ErrorCode for it in reply.Topics}
    assert found == {topic: UNKNOWN_TOPIC, "missing": UNKNOWN_TOPIC, "not legal": INVALID_TOPIC}
