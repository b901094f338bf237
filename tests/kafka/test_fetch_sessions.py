"""Fetch sessions (KIP-227): an incremental fetch is told all that has changed, and nothing else."""

import contextlib
import random

import pytest

import secured
import specs
import wire
from harness.drivers import Driver
from harness.waiting import until
from sessions import FINAL_EPOCH, INITIAL_EPOCH, NOT_FOUND, TOPIC_ID_ERROR, WRONG_EPOCH, Row, Session, from_the_start

OUT_OF_RANGE, UNKNOWN_PARTITION, UNAUTHORIZED, UNKNOWN_TOPIC_ID = 1, 3, 29, 100
EMPTY = Row(0, 0, 0)
# Longer than a connection waits for any answer, so a fetch that is not woken fails its case.
FOR_EVER_MS = 120_000


@pytest.fixture
def size():
    return 1


@pytest.fixture
def served(node, new_topic):
    """Makes a topic, and gives offset 0 of each of its partitions."""

    def create(partitions):
        offsets = from_the_start(new_topic(partitions), partitions)
        until("all are served", lambda: set(without_session(node, offsets).values()) == {EMPTY})
        return offsets

    return create


@pytest.fixture
def other(bootstrap):
    """A second connection to the same node."""
    return specs.Connection(*bootstrap.split(",")[0].rsplit(":", 1))


def without_session(node, offsets, version=12):
    return Session(node, version, FINAL_EPOCH).fetch(offsets)


def opened(node, offsets, version=12):
    session = Session(node, version)
    assert session.fetch(offsets).keys() == offsets.keys() and session.id > 0
    return session


def produce(node, partition, value=b"v"):
    data = [{"Name": partition[0], "PartitionData": [{"Index": partition[1], "Records": wire.batch([value])}]}]
    return (
        node.ask("Produce", 9, Acks=-1, TimeoutMs=10_000, TopicData=data).Responses[0].PartitionResponses[0].ErrorCode
    )


def delete_records(node, partition, offset):
    return node.delete_records(partition[0], offset, partition[1])[0]


def test_at_every_version_only_what_has_changed_is_sent(node, served):
    offsets = served(4)
    *_, last = offsets
    for end, version in enumerate(it for it in node.advertised()["Fetch"] if it >= 7):
        session = opened(node, offsets | {last: end}, version)
        assert session.fetch() == {}
        assert produce(node, last) == 0
        # The session's offset moves only when the client moves it.
        assert session.fetch() == session.fetch() == {last: Row(0, 0, end + 1, (end,), end + 1)}
        assert session.fetch({last: end + 1}) == session.fetch() == {}


def test_an_epoch_is_good_once_and_a_wrong_one_leaves_the_session_as_it_was(node, served):
    offsets = served(2)
    session = opened(node, offsets)
    assert session.fetch() == {}
    assert [session.fetch(forget=offsets, SessionEpoch=epoch) for epoch in (1, 3, -2)] == [WRONG_EPOCH] * 3
    assert [session.fetch(SessionId=it) for it in (0, -1, session.id ^ 1)] == [NOT_FOUND] * 3
    assert session.fetch() == {} and session.id > 0


@pytest.mark.parametrize(("first", "then"), [(12, 13), (13, 12)])
def test_a_session_has_names_or_topic_ids_and_never_both(node, served, first, then):
    session = opened(node, served(1), first)
    session.version = then
    assert session.fetch() == TOPIC_ID_ERROR
    session.version = first
    assert session.fetch() == {}


@pytest.mark.parametrize("epoch", [FINAL_EPOCH, INITIAL_EPOCH])
def test_a_full_fetch_closes_the_session_that_it_names(node, served, epoch):
    offsets = served(2)
    session = opened(node, offsets)
    closed = session.id
    session.epoch = epoch
    assert session.fetch(offsets) == dict.fromkeys(offsets, EMPTY)
    assert session.id != closed and (session.id > 0) == (epoch == INITIAL_EPOCH)
    assert session.fetch(SessionId=closed, SessionEpoch=1) == NOT_FOUND


@pytest.mark.parametrize("version", [12, 17])
def test_a_forgotten_partition_is_silent_and_forgetting_the_last_ends_the_session(node, served, version):
    kept, forgotten = offsets = served(2)
    session = opened(node, offsets, version)
    assert session.fetch(forget=[forgotten, (kept[0], 7)]) == {}
    assert produce(node, forgotten) == 0
    assert session.fetch() == {}
    assert session.fetch({forgotten: 1}) == {forgotten: Row(0, 0, 1)}
    ended = session.id
    assert session.fetch(forget=offsets) == {} and session.id == 0
    assert session.fetch(SessionId=ended, SessionEpoch=5) == NOT_FOUND


def test_an_error_is_repeated_at_once_and_its_end_is_told(node, served):
    _, partition = offsets = served(2)
    session = opened(node, offsets)
    assert session.fetch({partition: 1}).get(partition).error == OUT_OF_RANGE
    assert session.fetch(wait_ms=FOR_EVER_MS).get(partition).error == OUT_OF_RANGE
    assert session.fetch({partition: 0}) == {partition: EMPTY}
    assert session.fetch() == {}


def test_new_bounds_are_sent_once_though_there_are_no_records(node, served):
    *_, first, crowded_out = offsets = served(5)
    session = opened(node, offsets)
    assert produce(node, first) == produce(node, crowded_out) == 0
    assert session.fetch(MaxBytes=1) == {first: Row(0, 0, 1, (0,), 1), crowded_out: Row(0, 0, 1)}
    assert session.fetch({first: 1, crowded_out: 1}) == {}
    assert delete_records(node, crowded_out, 1) == 0
    assert [session.fetch(), session.fetch()] == [{crowded_out: Row(0, 1, 1)}, {}]


def test_partitions_take_turns_at_the_room_in_a_response(node, served):
    offsets = served(4)
    session = opened(node, offsets)
    assert [produce(node, partition) for partition in offsets] == [0] * 4
    turns = [[it for it, row in session.fetch(MaxBytes=1).items() if row.batches] for _ in range(8)]
    assert turns == [[partition] for partition in offsets] * 2


@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.rangelog_only("any node serves a partition"))])
@pytest.mark.elastic_too
def test_a_record_in_any_partition_ends_the_wait(nodes, other, served):
    offsets = served(30)
    session = opened(other, offsets)
    moved = {}
    for partition in list(offsets)[:-7:-1]:
        waiting = session.send(moved, wait_ms=FOR_EVER_MS)
        assert produce(nodes[-1], partition) == 0
        assert session.receive(waiting) == {partition: Row(0, 0, 1, (0,), 1)}
        moved = {partition: 1}


def test_records_in_several_partitions_add_up_to_min_bytes(node, other, served):
    *_, one, another = offsets = served(5)
    session = opened(other, offsets)
    waiting = session.send(wait_ms=FOR_EVER_MS, MinBytes=1000)
    assert produce(node, one, b"x" * 600) == produce(node, another, b"x" * 600) == 0
    assert session.receive(waiting) == dict.fromkeys([one, another], Row(0, 0, 1, (0,), 1))


@pytest.mark.parametrize("version", [12, 17])
def test_a_deleted_topic_ends_the_wait_and_is_reported_in_every_fetch(broker, admin, node, served, version):
    # Kafka's session remembers the name that an id had.
    code = UNKNOWN_TOPIC_ID if version >= 13 and broker == "rangelog" else UNKNOWN_PARTITION
    kept, doomed = served(3), served(3)
    topic, _ = next(iter(doomed))
    session = opened(node, kept | doomed, version)
    waiting = session.send(wait_ms=FOR_EVER_MS)
    admin.delete_topics([topic])[topic].result(20)
    assert {row.error for row in session.receive(waiting).values()} - {0}

    def errors():
        return {partition: row.error for partition, row in session.fetch().items()}

    until("the node has heard", lambda: errors() == dict.fromkeys(doomed, code), 20)
    assert errors() == dict.fromkeys(doomed, code)


def test_a_client_that_reconnects_goes_on_or_begins_again(node, other, served):
    _, partition = offsets = served(2)
    session = opened(node, offsets)
    node.stream.close()
    node.socket.close()
    session.node = other
    assert produce(other, partition) == 0
    lost = session.fetch()
    assert lost == {partition: Row(0, 0, 1, (0,), 1)}
    # Had that answer been lost, the client would repeat its epoch, be refused, and make a full fetch.
    assert session.fetch(SessionEpoch=1) == WRONG_EPOCH
    session.epoch = INITIAL_EPOCH
    assert session.fetch(offsets) == dict.fromkeys(offsets, EMPTY) | lost


@pytest.mark.parametrize(("seed", "version"), [(1, 12), pytest.param(2, 17, marks=pytest.mark.elastic_too)])
def test_a_consumer_with_a_session_sees_what_one_without_sees(node, served, seed, version):
    chance = random.Random(seed)
    partitions = [*served(16), *served(8)]
    partitions.append((partitions[0][0], 16))
    ends = dict.fromkeys(partitions, 0)
    offsets = dict.fromkeys(partitions, 0)
    session = Session(node, version)
    known = session.fetch(offsets)
    moved = {}
    for step in range(150):
        forgotten = set()
        for _ in range(chance.randrange(4)):
            partition = chance.choice(partitions)
            match chance.choices(["produce", "trim", "seek", "forget"], [5, 1, 3, 1])[0]:
                case "produce":
                    ends[partition] += produce(node, partition) == 0
                case "trim":
                    delete_records(node, partition, chance.randint(0, ends[partition]))
                case "seek" if partition not in forgotten:
                    moved[partition] = max(0, ends[partition] + chance.choice([-2, -1, 0, 0, 0, 1]))
                case "forget" if partition in offsets and len(offsets) > 5:
                    forgotten.add(partition)
        offsets = {it: offset for it, offset in (offsets | moved).items() if it not in forgotten}
        known = {it: row._replace(batches=(), next=None) for it, row in known.items() if it not in forgotten}

        news = session.fetch(moved, forget=sorted(forgotten))
        assert known | news == without_session(node, offsets, version), f"step {step}"
        assert not [it for it, row in news.items() if row == known.get(it) and not row.error], f"step {step}"
        known |= news
        moved = {it: row.next for it, row in news.items() if row.batches and chance.random() < 0.8}


@pytest.mark.rangelog_only("its metrics")
@pytest.mark.parametrize("library", ["java-4.4", "franz-go"])
def test_real_clients_read_through_one_session(cluster, node, served, group, library):
    offsets = served(20)
    topic, _ = next(iter(offsets))
    before = sum(cluster.metric("rangelog_kafka_incremental_fetches_total"))
    with contextlib.closing(Driver(library, cluster)) as driver:
        driver.ask("join", group, topic)
        for count, partition in enumerate(offsets, 1):
            assert produce(node, partition, str(count).encode()) == 0
            until("it is read", lambda count=count: len(driver.read) >= count)
        assert driver.read == [(str(index + 1), index, 0) for index in range(20)] and driver.warnings == []
    assert sum(cluster.metric("rangelog_kafka_incremental_fetches_total")) - before >= 19


@pytest.mark.rangelog_only("Kafka has one limit, for all connections together")
def test_a_connection_keeps_only_its_newest_sessions(node, served):
    offsets = served(1)
    assert [session.fetch() for session in [opened(node, offsets) for _ in range(10)]] == [NOT_FOUND] * 2 + [{}] * 8


def logged_in(login):
    node = secured.Connection()
    assert node.log_in(login) == 0
    return node


@pytest.fixture
def secured_topic(cluster, topics):
    def create(name, partitions):
        topics.create(cluster, name, partitions)
        return from_the_start(name, partitions)

    return create


@pytest.mark.secured
@pytest.mark.rangelog_only("in Kafka, whoever has a session's id may use it")
def test_a_session_is_its_own_users_and_ends_with_each_grant(secured_topic, group):
    kept, lost = secured_topic(f"{group}-kept", 3), secured_topic(f"{group}-lost", 3)
    grants = [secured.grant("read", "topic", f"{group}-{it}") for it in ("kept", "lost")]
    login = secured.new_user(*grants)
    session = opened(logged_in(login), kept | lost)

    stranger = Session(logged_in(secured.ADMINISTRATOR))
    assert stranger.fetch(SessionId=session.id, SessionEpoch=1) == NOT_FOUND
    assert stranger.fetch(SessionId=session.id, SessionEpoch=FINAL_EPOCH) == {}
    assert session.fetch() == {}

    waiting = session.send(wait_ms=FOR_EVER_MS)
    secured.call(secured.ADMINISTRATOR, "RevokeGrants", user=login[0], grants=grants[1:])
    assert produce(stranger.node, list(lost)[-1]) == 0
    refused = Row(UNAUTHORIZED, -1, -1)
    assert set(session.receive(waiting).values()) == {refused}
    assert session.fetch() == dict.fromkeys(lost, refused)

    secured.call(secured.ADMINISTRATOR, "AddGrants", user=login[0], grants=grants[1:])
    assert session.fetch() == dict.fromkeys(lost, EMPTY) | {list(lost)[-1]: Row(0, 0, 1, (0,), 1)}


@pytest.mark.secured
@pytest.mark.rangelog_only("how its cache is shared")
def test_a_user_who_fills_the_cache_takes_no_session_from_another(secured_topic, group):
    offsets = secured_topic(group, 1)
    earlier = opened(logged_in(secured.ADMINISTRATOR), offsets)

    def huge(partitions):
        """With so long a name, each counts as 101."""
        return from_the_start("x" * 25_600, partitions)

    greedy = logged_in(secured.new_user())
    large = opened(greedy, huge(4900))
    refused = Session(greedy)
    assert len(refused.fetch(huge(100))) == 100 and refused.id == 0
    assert earlier.fetch() == {}

    later = opened(logged_in(secured.ADMINISTRATOR), huge(100))
    assert large.fetch() == NOT_FOUND
    assert later.fetch(huge(5000)) == NOT_FOUND
    assert earlier.fetch() == {}
