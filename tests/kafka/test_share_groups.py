"""Share groups as Java's client and Kafka's tools use them. `test_share_requests.py` has the exact requests."""

import contextlib
import re
import signal
import time

import pytest
from confluent_kafka import Producer

import elastic
import wire
from harness import reading
from harness.tools import Tools
from harness.waiting import PATIENCE, until
from operating import table
from share_clients import Consumer, Consumers, confirmed, events, returned, workers_command
from shares import (
    ACCEPT,
    ATTEMPTS,
    EARLIEST,
    LOCK,
    QUICK,
    SESSION_TIMEOUT,
    SHORT_LOCK_MS,
    Delivery,
    Group,
    Member,
    counts,
    values,
)
from test_group_requests import Client as ClassicMember
from test_quotas import limit
from transactional_clients import Failure
from transactions import ABORT, COMMIT, Transactor

pytestmark = pytest.mark.any_node

IMPLICIT = {"share.acknowledgement.mode": "implicit"}
DEAD_LETTER_TOPIC = "errors.deadletterqueue.topic.name"
COPIES_RECORD = "errors.deadletterqueue.copy.record.enable"
TAKES_DEAD_LETTERS = {"errors.deadletterqueue.group.enable": "true"}
# When the records that become dead letters were written.
LONG_AGO_MS = int(time.time() * 1000) - 60_000


@pytest.fixture(scope="module")
def jvms():
    """Those that are running, by cluster, so that a JVM is started only once."""
    running = {}
    yield running
    for jvm in running.values():
        jvm.close()


@pytest.fixture
def jvm(cluster, jvms):
    if cluster not in jvms or not jvms[cluster].is_running:
        jvms[cluster] = Consumers(cluster)
    yield jvms[cluster]
    jvms[cluster].ask("forget")


@pytest.fixture
def workers(bootstrap, group):
    """A group that starts at the oldest record. It has no members yet."""
    return Group(bootstrap, group).configure(QUICK | EARLIEST)


@pytest.fixture
def join(jvm, workers, topic):
    """A consumer that acknowledges explicitly, unless `settings` say otherwise."""
    return lambda settings={}: Consumer(jvm, workers.name, topic, {"share.acknowledgement.mode": "explicit"} | settings)


@pytest.fixture
def write(node, topic):
    """Writes one batch, with a record for each letter."""

    def produce(letters):
        assert node.produce(topic, wire.batch([it.encode() for it in letters])).error == 0

    return produce


class Writer:
    """An idempotent producer, and the values that it has sent."""

    def __init__(self, cluster, topic):
        self.topic, self.sent, self._failures = topic, [], []
        self._producer = Producer(cluster.librdkafka_settings() | {"enable.idempotence": True, "log_level": 0})
        self._producer.list_topics(topic, PATIENCE)

    def send(self, value, key=None, **more):
        self.sent.append(value)
        self._producer.produce(self.topic, value, key, on_delivery=lambda it, _: self._failures.append(it), **more)

    def send_numbers(self, count):
        """Each is its own key, so they go to all partitions."""
        for number in range(len(self.sent), len(self.sent) + count):
            self.send(str(number), str(number))

    def flush(self):
        assert self._producer.flush(PATIENCE) == 0 and not any(self._failures)


def until_confirmed(program, writer):
    """Each value must be confirmed exactly once."""
    writer.flush()
    program.until("all is confirmed", lambda: set(confirmed(program)) >= set(writer.sent))
    assert sorted(confirmed(program)) == sorted(writer.sent)


def test_an_implicit_consumer_accepts_with_its_next_poll_or_a_commit_and_releases_when_it_closes(workers, join, write):
    a = join(IMPLICIT)
    write("ab")
    assert a.take() == [Delivery(0, 1, "a"), Delivery(1, 1, "b")]
    until("they are accepted", lambda: a.poll() == [] and a.outcomes() == {0: "ok", 1: "ok"})
    write("c")
    assert (values(a.take()), a.commit(), workers.lag()) == (["c"], [], 0)
    write("d")
    assert values(a.take()) == ["d"]
    a.ask("close")
    workers.until_assigned(0)
    assert join(IMPLICIT).take() == [Delivery(3, 2, "d")]


@pytest.mark.parametrize("commit", ["commit-sync", "commit-async", "poll", "close"])
def test_an_explicit_consumer_is_given_again_only_what_it_released(workers, join, write, commit):
    a = join()
    write("abc")
    assert values(a.take()) == ["a", "b", "c"]
    a.acknowledge(a="ACCEPT", b="RELEASE", c="REJECT")
    if commit != "poll":
        assert a.ask(commit) == []
    if commit in ("commit-sync", "close"):
        assert workers.lag() == 1
    last = join() if commit == "close" else a
    assert (last.take(), last.commit(b="ACCEPT"), workers.lag()) == ([Delivery(1, 2, "b")], [], 0)
    assert a.outcomes() == {0: "ok", 1: "ok", 2: "ok"}


def test_a_consumer_sees_each_delivery_counted_up_to_the_limit(workers, join, write):
    workers.configure({ATTEMPTS: 3})
    a = join()
    write("a")
    for count in (1, 2, 3):
        assert (counts(a.take()), a.commit(a="RELEASE")) == ([(0, count)], [])
    workers.until_lag(0)
    write("b")
    assert a.take() == [Delivery(1, 1, "b")]


def test_a_consumer_keeps_a_record_for_as_long_as_it_renews_it(workers, join, topic, write):
    workers.configure({LOCK: SHORT_LOCK_MS})
    a, other = join(), Member(workers, topic).join()
    write("a")
    assert (counts(a.take()), a.ask("lock")) == ([(0, 1)], [str(SHORT_LOCK_MS)])
    # This one is locked later, and is not renewed.
    write("b")
    assert counts(other.take(1)) == [(1, 1)]

    def renew_and_look():
        # A poll gives a renewed record again.
        assert (a.commit(a="RENEW"), counts(a.take())) == ([], [(0, 1)])
        return other.poll(MaxWaitMs=100)

    assert counts(until("the other lock runs out", renew_and_look)) == [(1, 2)]
    assert (a.commit(a="ACCEPT"), other.acknowledge((1, 1, ACCEPT)), workers.lag()) == ([], 0, 0)


def test_a_consumer_that_was_too_slow_is_told_so_and_goes_on(workers, join, topic, write):
    workers.configure({LOCK: SHORT_LOCK_MS})
    slow, other = join(), Member(workers, topic).join()
    write("a")
    slow.take()
    assert counts(other.take(1)) == [(0, 2)]
    assert (slow.commit(a="ACCEPT"), other.acknowledge((0, 0, ACCEPT))) == (["InvalidRecordStateException"], 0)
    write("b")
    assert (values(slow.take()), slow.commit(b="ACCEPT")) == (["b"], [])
    assert slow.outcomes() == {0: "InvalidRecordStateException", 1: "ok"}


@pytest.mark.parametrize("isolation", ["read_uncommitted", "read_committed"])
def test_a_consumer_gets_past_the_markers_of_transactions(workers, join, nodes, topic, write, isolation):
    workers.configure({"share.isolation.level": isolation})
    producer = Transactor(nodes)
    assert producer.init() == 0
    for value, decision in [(b"aborted", ABORT), (b"committed", COMMIT)]:
        producer.write(topic, [value])
        producer.finish(decision)
    write(["plain"])
    a, taken = join(IMPLICIT), []
    until("the last one has come", lambda: taken.extend(values(a.poll())) or "plain" in taken)
    assert taken == ["aborted", "committed", "plain"][isolation == "read_committed" :]
    until("all is finished", lambda: a.poll() == [] and workers.lag() == 0)


def test_a_consumer_is_told_that_its_group_is_of_another_kind(workers, join, bootstrap):
    assert ClassicMember(bootstrap, workers.name).join().ErrorCode == 0
    with pytest.raises(Failure, match="GroupIdNotFoundException"):
        join().take()


def test_members_share_one_partition_and_each_record_is_accepted_once(cluster, workers, topic, launch):
    program, writer = launch(cluster, workers_command(cluster, workers.name, topic, 3)), Writer(cluster, topic)

    def all_have_worked():
        for number in range(len(writer.sent), len(writer.sent) + 50):
            writer.send(f"{number}{'!' * (number % 7 == 0)}", partition=0)
        return len({it.member for it in events(program)}) == 3

    workers.until_assigned(3)
    program.until("every member has worked", all_have_worked)
    until_confirmed(program, writer)
    expected = [(value, count) for value in writer.sent for count in ([1, 2] if value.endswith("!") else [1])]
    assert sorted((it.value, it.count) for it in events(program, kind="took")) == sorted(expected)
    workers.until_lag(0)


def test_a_killed_members_records_come_back_and_it_is_removed(cluster, workers, join, topic, write):
    workers.configure({LOCK: 60_000, SESSION_TIMEOUT: SHORT_LOCK_MS})
    with contextlib.closing(Consumers(cluster)) as doomed:
        a = Consumer(doomed, workers.name, topic, {"share.acknowledgement.mode": "explicit"})
        write("abc")
        assert (values(a.take()), a.commit(b="ACCEPT")) == (["a", "b", "c"], [])
    began, heir, taken = time.monotonic(), join(IMPLICIT), []
    until("both have come", lambda: taken.extend(heir.poll()) or len(taken) >= 2)
    assert counts(sorted(taken)) == [(0, 2), (2, 2)]
    assert time.monotonic() - began < 30, "they came back only when their locks ran out"
    workers.until_assigned(1)


@pytest.fixture
def give_up(cluster, workers, join, topic):
    """Of three records, the first is accepted, the second is rejected, and the third runs out of its two attempts."""

    def run(settings, lag=0):
        workers.configure({ATTEMPTS: 2} | settings)
        writer, a = Writer(cluster, topic), join()
        outcomes = {"accepted": "ACCEPT", "rejected": "REJECT", "failing": "RELEASE"}
        for value in outcomes:
            writer.send(value, f"key-{value}", partition=0, headers={"own": value}, timestamp=LONG_AGO_MS)
        writer.flush()
        taken = []
        while len(taken) < 4:
            polled = values(a.take())
            assert a.commit(**{value: outcomes[value] for value in polled}) == []
            taken += polled
        assert sorted(taken) == ["accepted", "failing", "failing", "rejected"]
        workers.until_lag(lag)

    return run


def dead_letters(cluster, topic, offset_header):
    """The key, value and headers of both, in the order of their origins."""
    letters = until("both are there", lambda: (found := reading.messages(cluster, topic))[1:] and found)
    assert all(it.timestamp()[1] > LONG_AGO_MS for it in letters), "a letter has a new timestamp"
    rows = [(it.key(), it.value(), [(name, value.decode()) for name, value in it.headers()]) for it in letters]
    return sorted(rows, key=lambda row: dict(row[2])[offset_header])


@pytest.mark.parametrize("copies", [False, True], ids=["reported", "copied"])
def test_a_record_that_is_given_up_is_reported_in_the_groups_dead_letter_topic(
    cluster, workers, new_topic, topic, give_up, copies
):
    letters = new_topic(name=f"dlq.{topic}", config=TAKES_DEAD_LETTERS)
    give_up({DEAD_LETTER_TOPIC: letters} | ({COPIES_RECORD: "true"} if copies else {}))

    def letter(value, offset, count, why):
        origin = {"topic": topic, "partition": 0, "offset": offset, "group": workers.name}
        fields = origin | {"delivery.count": count, "message": why}
        headers = [(f"__dlq.errors.{name}", str(it)) for name, it in fields.items()]
        return (f"key-{value}".encode(), value.encode(), headers) if copies else (None, None, headers)

    assert dead_letters(cluster, letters, "__dlq.errors.offset") == [
        letter("rejected", 1, 1, "Offset rejected by client."),
        letter("failing", 2, 2, "Offset delivery count exceeded the threshold."),
    ]


@pytest.mark.parametrize("exists", [False, True], ids=["missing", "not-enabled"])
def test_a_dead_letter_topic_that_is_missing_or_not_enabled_gets_nothing(
    broker, cluster, node, workers, new_topic, topic, give_up, exists
):
    """Kafka drops the records. Rangelog keeps them until their letters can be stored."""
    letters = new_topic(name=f"dlq.{topic}") if exists else f"dlq.{topic}"
    give_up({DEAD_LETTER_TOPIC: letters}, lag=0 if broker == "kafka" else 2)
    assert reading.messages(cluster, letters) == [] if exists else letters not in node.metadata(None).topics
    if broker == "rangelog" and not exists:
        new_topic(name=letters, config=TAKES_DEAD_LETTERS)
        assert len(dead_letters(cluster, letters, "__dlq.errors.offset")) == 2
        workers.until_lag(0)


@pytest.mark.rangelog_only("share.dead.letter")
@pytest.mark.fixed_only("it names a partition by its range")
def test_a_record_that_is_given_up_is_copied_beside_its_topic_as_a_queues_is(cluster, workers, node, topic, give_up):
    give_up({"share.dead.letter": "true"})
    letters = f"{topic}.dead-letter"
    until("the topic is there", lambda: letters in node.metadata(None).topics)

    def letter(value, offset, attempts):
        origin = {"queue": workers.name, "topic": topic, "range": 0, "offset": offset}
        fields = origin | {"timestamp": LONG_AGO_MS, "attempts": attempts}
        headers = [("own", value), *((f"rangelog.{name}", str(it)) for name, it in fields.items())]
        return f"key-{value}".encode(), value.encode(), headers

    assert dead_letters(cluster, letters, "rangelog.offset") == [letter("rejected", 1, 1), letter("failing", 2, 2)]


@pytest.mark.rangelog_only("share.key.ordered")
def test_a_keys_next_record_waits_for_the_one_before_and_other_keys_go_on(cluster, workers, join, topic):
    workers.configure({"share.key.ordered": "true"})
    writer, a, other = Writer(cluster, topic), join(), Member(workers, topic).join()

    def write(*written):
        for value in written:
            writer.send(value, value[0], partition=0)
        writer.flush()

    write("a1", "a2", "a3")
    assert values(a.take()) == ["a1"]
    write("b1")
    assert (values(other.take(1)), other.poll(MaxWaitMs=100)) == (["b1"], [])
    assert (a.commit(a1="RELEASE"), other.take(1)) == ([], [Delivery(0, 2, "a1")])
    assert (other.acknowledge((0, 0, ACCEPT)), a.take()) == (0, [Delivery(1, 1, "a2")])
    assert (a.commit(a2="REJECT"), other.take(1)) == ([], [Delivery(2, 1, "a3")])


@pytest.mark.rangelog_only("share.key.ordered")
@pytest.mark.elastic_too
def test_members_work_on_a_keys_records_in_order_and_one_at_a_time(cluster, workers, new_topic, launch):
    workers.configure({"share.key.ordered": "true"})
    topic, keys = new_topic(2), [f"key{number}" for number in range(12)]
    program, writer = launch(cluster, workers_command(cluster, workers.name, topic, 3)), Writer(cluster, topic)
    workers.until_assigned(3)
    expected = {key: [] for key in keys}
    for number in range(10):
        for index, key in enumerate(keys):
            fails = (number + index) % 5 == 0
            value = f"{key}-{number}{'!' * fails}"
            writer.send(value, key)
            expected[key] += [(kind, value) for kind in ["took", "releasing"] * fails + ["took", "accepting"]]
    until_confirmed(program, writer)

    history = events(program, kind="took|releasing|accepting")
    assert {key: [(it.kind, it.value) for it in history if it.value.split("-")[0] == key] for key in keys} == expected
    assert len({it.member for it in history}) > 1


@pytest.mark.rangelog_only("elastic topics")
def test_each_record_is_accepted_once_while_ranges_split_and_merge(cluster, workers, launch):
    topic = elastic.create(cluster)
    writer = Writer(cluster, topic)
    # The group finds some of its records in ranges that are sealed.
    for number, reshape in enumerate(elastic.RESHAPES):
        if number == 2:
            program = launch(cluster, workers_command(cluster, workers.name, topic, 2))
            workers.until_assigned(2)
        writer.send_numbers(100)
        writer.flush()
        elastic.reshape(cluster, topic, *reshape)
    writer.send_numbers(100)
    until_confirmed(program, writer)
    assert sorted((it.value, it.count) for it in events(program, kind="took")) == sorted((it, 1) for it in writer.sent)
    workers.until_lag(0)


@pytest.mark.rangelog_only("Kafka takes far longer than the rate demands")
def test_a_member_over_its_quota_is_slowed_down_and_loses_nothing(own_cluster, topics, group, launch):
    cluster, rate = own_cluster(1), 100_000
    cluster.start(cluster.nodes)
    topics.create(cluster, "jobs", 1)
    workers, writer = Group(cluster.bootstrap, group).configure(QUICK | EARLIEST), Writer(cluster, "jobs")
    limit(cluster, None, consumer_byte_rate=rate)
    # They are worth four seconds, and each is a batch.
    for number in range(80):
        writer.send(str(number), bytes(rate // 20), partition=0)
        writer.flush()

    program = launch(cluster, workers_command(cluster, workers.name, "jobs", 1))
    until_confirmed(program, writer)
    first, *_, last = events(program, kind="took")
    assert (last.time - first.time) / 1e9 > 1


@pytest.mark.rangelog_only("its commands")
def test_rangelog_shows_a_share_group_with_its_members_and_its_lag(cluster, workers, join, topic, write):
    a = join()
    write("abc")
    assert (values(a.take()), a.commit(a="ACCEPT")) == (["a", "b", "c"], [])
    assert re.search(rf"(?m)^{workers.name} +share +1\b", cluster.run("group", "list"))
    described = cluster.ask("group", "describe", workers.name)
    assert (described["kind"], len(described["members"])) == ("share", 1)
    assert {row["topic"] for row in described["ranges"]} == {topic}
    assert sum(row["lag"] for row in described["ranges"]) == 2


@pytest.mark.rangelog_only("Kafka takes long to fail over")
def test_a_killed_coordinator_and_a_killed_member_lose_no_record_and_bring_no_accepted_one_back(
    own_cluster, topics, group, launch
):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    topics.create(cluster, "jobs", 3)
    # No record may run out of attempts.
    workers = Group(cluster.bootstrap, group).configure(QUICK | EARLIEST | {LOCK: 2000, ATTEMPTS: 10})
    workers.configure({SESSION_TIMEOUT: 3000})
    survivor, doomed = (launch(cluster, workers_command(cluster, group, "jobs", 2)) for _ in range(2))
    writer = Writer(cluster, "jobs")

    def until_advanced(*programs):
        """The load goes on until each has finished 50 records that are sent from now on."""
        mark = len(writer.sent)

        def step():
            for program in programs:
                program.check_running()
            writer.send_numbers(20)
            return all(sum(int(value) >= mark for value in confirmed(it)) >= 50 for it in programs)

        until("the members advance", step)

    workers.until_assigned(4)
    until_advanced(survivor, doomed)
    victim = workers.coordinator()
    writer.send_numbers(200)
    cluster.stop(victim, signal.SIGKILL)
    until_advanced(survivor, doomed)
    writer.send_numbers(200)
    doomed.close()
    until_advanced(survivor)
    writer.flush()

    workers = Group(",".join(cluster.address("kafka", it) for it in cluster.processes), group)
    # Once nothing is unfinished, whatever the faults have brought back has been delivered.
    workers.until_lag(0)
    history = events(survivor, doomed)
    assert {it.value for it in history if it.kind == "accepting"} == set(writer.sent)
    assert returned(history) == []
    workers.until_assigned(2)


def test_the_tools_list_and_describe_a_group_with_a_member(cluster, workers, join, topic, write):
    tools, name = Tools(cluster), workers.name
    a = join({"client.id": "the-member"})
    write("abcde")
    a.take()
    assert a.commit(a="ACCEPT", b="ACCEPT") == a.commit(d="ACCEPT") == []

    def describe(*args):
        return tools.run("share-groups", "--describe", "--group", name, *args)

    assert {"GROUP": name, "STATE": "Stable"} in table(tools.run("share-groups", "--list", "--state"))
    assert {"GROUP": name, "TYPE": "Share", "PROTOCOL": "share"} in table(tools.run("groups", "--list", "--share"))
    offsets = {"GROUP": name, "TOPIC": topic, "PARTITION": "0", "START-OFFSET": "2", "LAG": "2"}
    assert offsets in table(describe("--offsets"))
    [member] = table(describe("--members"))
    assert (member["CONSUMER-ID"], member["CLIENT-ID"]) == (workers.describe().Members[0].MemberId, "the-member")
    assert member["HOST"] == "/127.0.0.1" and member["ASSIGNMENT"].startswith(f"{topic}:0")
    assert re.search(rf"{name}\s+\S+\s+\(\d\)\s+Stable\s+1", describe("--state"))


def test_the_console_consumers_group_is_reset_and_its_offsets_and_then_itself_are_deleted(
    cluster, workers, topic, write
):
    tools, name = Tools(cluster), workers.name
    write("abc")
    options = ["--topic", topic, "--group", name, "--max-messages", 3, "--formatter-property", "print.delivery=true"]
    assert tools.run("console-share-consumer", *options).splitlines() == [f"Delivery:1\t{it}" for it in "abc"]
    workers.until_assigned(0)
    workers.until_lag(0)

    reset = ["--reset-offsets", "--group", name, "--topic", f"{topic}:0", "--to-earliest", "--execute"]
    [row] = table(tools.run("share-groups", *reset))
    assert (row["NEW-OFFSET"], workers.starts()[topic, 0]) == ("0", 0)
    a = Member(workers, topic).join()
    assert counts(a.take(3)) == [(0, 1), (1, 1), (2, 1)]
    a.leave()

    deleted = tools.run("share-groups", "--delete-offsets", "--group", name, "--topic", topic)
    assert re.search(rf"{topic}\s+Successful", deleted) and workers.starts() == {}
    assert f"('{name}') was successful" in tools.run("share-groups", "--delete", "--group", name)
    assert workers.listed() == []
