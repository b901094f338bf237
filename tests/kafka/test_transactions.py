"""Transactions as applications make and read them. `test_transaction_requests.py` has the exact requests."""

import pytest
from confluent_kafka import KafkaError

import compacted
import elastic
import specs
import transactions
import wire
from compacted import COMPACT, EAGER
from harness.waiting import PATIENCE, until
from transactional_clients import LIBRARIES, UNCOMMITTED, Failure, Java, Librdkafka
from transactions import ABORT, COMMIT, HOUR_MS, NEW, OLD, Transactor, until_stable

pytestmark = pytest.mark.any_node
both_decisions = pytest.mark.parametrize("decision", [COMMIT, ABORT], ids=["commit", "abort"])

# The least that each broker allows.
SEGMENT_BYTES = {"rangelog": 64 << 10, "kafka": 1 << 20}
# Long enough for a busy machine to store the first record of a transaction.
SHORT_TIMEOUT_MS = 1500
# What each library calls the same refusal.
FENCED = {"java-4.4": "ProducerFencedException", "java-3.8": "ProducerFencedException", "librdkafka": "_FENCED"}
STALE_EPOCH = FENCED | dict.fromkeys(["java-4.4", "java-3.8"], "InvalidProducerEpochException")


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory):
    yield from transactions.clusters(tmp_path_factory)


@pytest.fixture(scope="module")
def libraries():
    """Those that are running, by client and cluster, so that a JVM is started only once."""
    running = {}
    yield running
    for library in running.values():
        library.close()


@pytest.fixture(params=LIBRARIES)
def library(request, cluster, libraries):
    client = request.param
    if client not in (request.config.getoption("--client") or LIBRARIES):
        pytest.skip("other clients were asked for")
    if (client, cluster) not in libraries or not libraries[client, cluster].is_running:
        libraries[client, cluster] = Librdkafka(cluster) if client == "librdkafka" else Java(client, cluster)
    yield libraries[client, cluster]
    libraries[client, cluster].ask("forget")


def failure(action, *args):
    with pytest.raises(Failure) as raised:
        action(*args)
    return str(raised.value)


def committed(library, node, topic, partition=0):
    """What the library reads, once the markers have been written."""
    until_stable(node, topic, partition)
    return library.read(topic, partition)


def transact(producer, decision, topic, *values):
    producer.begin()
    for value in values:
        producer.send(topic, value)
    (producer.commit if decision else producer.abort)()


def test_all_partitions_show_a_committed_transaction_and_none_an_aborted_one(library, node, new_topic):
    places = [(topic, partition) for topic in (new_topic(2), new_topic(2)) for partition in range(2)]
    producer = library.start()
    for value, end in [("first", producer.commit), ("aborted", producer.abort), ("last", producer.commit)]:
        producer.begin()
        for topic, partition in places:
            producer.send(topic, value, partition)
        end()

    assert [until_stable(node, *place) for place in places] == [[b"first", b"last"]] * len(places)
    assert library.read(*places[-1]) == ["first", "last"]
    assert library.read(*places[-1], UNCOMMITTED) == ["first", "aborted", "last"]


def test_a_transaction_with_nothing_in_it_can_be_committed_or_aborted(library, node, topic):
    producer = library.start()
    for values in [(), ("first",), (), (), ("second",)]:
        transact(producer, COMMIT, topic, *values)
        transact(producer, ABORT, topic)
    assert committed(library, node, topic) == ["first", "second"]


@both_decisions
def test_an_open_transaction_holds_back_all_that_follows_it_in_its_partition(library, node, topic, decision):
    node.produce(topic, wire.batch([b"before"]))
    producer = library.start()
    producer.begin()
    producer.send(topic, "open")
    node.produce(topic, wire.batch([b"plain"]))
    transact(library.start(), COMMIT, topic, "younger")
    until("the younger transaction has its marker", lambda: transactions.ends(node, topic)[1] == 5)

    assert (library.read(topic), library.end(topic)) == (["before"], 1)
    assert library.read(topic, 0, UNCOMMITTED) == ["before", "open", "plain", "younger"]
    assert library.end(topic, 0, UNCOMMITTED) == 5

    (producer.commit if decision else producer.abort)()
    assert committed(library, node, topic) == ["before", *["open"] * decision, "plain", "younger"]
    assert library.end(topic) == library.end(topic, 0, UNCOMMITTED) == 6


@pytest.mark.elastic_too
def test_an_aborted_record_is_hidden_though_its_marker_lies_segments_later(library, broker, nodes, new_topic):
    size = SEGMENT_BYTES[broker]
    topic = new_topic(config={"segment.bytes": size})
    producer = library.start()
    producer.begin()
    producer.send(topic, "aborted-first")
    fillers = [f"{number}-" + "x" * (size * 2 // 3) for number in range(6)]
    for number, filler in enumerate(fillers):
        assert nodes[0].produce(topic, wire.batch([filler.encode()])).error == 0
        if number == 2:
            producer.send(topic, "aborted-midway")
    producer.abort()
    transact(producer, COMMIT, topic, "committed")

    def beginnings(values):
        return [it[:10] for it in values]

    expected = beginnings([*fillers, "committed"])
    assert beginnings(committed(library, nodes[0], topic)) == expected
    # A fetch of one batch ends long before the marker.
    for node in nodes:
        assert beginnings(it.decode() for it in transactions.read(node, topic, max_bytes=1)) == expected


def test_a_new_instance_aborts_the_old_ones_transaction_and_fences_it(library, node, topic):
    old = library.start()
    old.begin()
    old.send(topic, "old")

    new = library.start(old.name)
    transact(new, COMMIT, topic, "new")

    assert failure(old.commit) == FENCED[library.name]
    assert committed(library, node, topic) == ["new"]


def test_an_instance_that_was_replaced_cannot_write_or_recover(library, node, topic):
    old = library.start()
    old.begin()
    old.send(topic, "old")
    new = library.start(old.name)

    assert (failure(old.send, topic, "zombie"), failure(old.abort)) == (STALE_EPOCH[library.name], FENCED[library.name])

    transact(new, COMMIT, topic, "new")
    assert committed(library, node, topic) == ["new"]
    assert library.read(topic, 0, UNCOMMITTED) == ["old", "new"]


def test_a_transaction_that_times_out_is_aborted_and_its_producer_is_told(library, node, topic):
    sender, committer = (library.start(timeout_ms=SHORT_TIMEOUT_MS) for _ in range(2))
    for producer in (sender, committer):
        producer.begin()
        producer.send(topic, "expired")
    node.produce(topic, wire.batch([b"plain"]))
    assert committed(library, node, topic) == ["plain"]

    assert failure(sender.send, topic, "late") == STALE_EPOCH[library.name]
    if library.name == "java-4.4":
        # Under KIP-890 an abort is answered with the epoch that the timeout took, so the same producer can go on.
        sender.abort()
        assert failure(committer.commit) == "InvalidTxnStateException"
    else:
        assert [failure(sender.abort), failure(committer.commit)] == [FENCED[library.name]] * 2
        sender = library.start(sender.name)
    transact(sender, COMMIT, topic, "next")
    assert committed(library, node, topic) == ["plain", "next"]


def test_a_position_is_committed_or_dropped_with_its_transaction(library, topic, group):
    membership = library.join(group, topic)
    producer = library.start()
    assert library.position(group, topic) == -1
    for offset, end, expected in [(3, producer.abort, -1), (5, producer.commit, 5), (7, producer.abort, 5)]:
        producer.begin()
        producer.send_position(membership, topic, offset)
        # A consumer that took the old position now would process the transaction's input again.
        assert failure(library.position, group, topic, 200) in ("TimeoutException", "_TIMED_OUT")
        end()
        assert library.position(group, topic) == expected


def test_a_member_from_before_a_rebalance_cannot_commit_what_it_has_processed(library, node, new_topic, group):
    source, another, results = new_topic(), new_topic(), new_topic()
    stale = library.join(group, source)
    producer = library.start()
    producer.begin()
    producer.send(results, "stale")
    current = library.join(group, source, another)

    refusal = "ILLEGAL_GENERATION" if library.name == "librdkafka" else "CommitFailedException"
    assert [failure(producer.send_position, stale, source, 1), failure(producer.commit)] == [refusal] * 2
    producer.abort()

    producer.begin()
    producer.send(results, "current")
    producer.send_position(current, source, 2)
    producer.commit()
    assert (committed(library, node, results), library.position(group, source)) == (["current"], 2)


@both_decisions
def test_a_transaction_ends_though_one_of_its_topics_was_deleted(library, admin, node, new_topic, decision):
    kept, doomed = new_topic(), new_topic()
    producer = library.start()
    producer.begin()
    producer.send(doomed, "deleted")
    producer.send(kept, "first")
    admin.delete_topics([doomed])[doomed].result(PATIENCE)

    (producer.commit if decision else producer.abort)()

    # The next one can begin only when the last has ended everywhere.
    transact(producer, COMMIT, kept, "second")
    assert committed(library, node, kept) == [*["first"] * decision, "second"]


@pytest.mark.fixed_only("it looks at the segments of a partition's own range")
def test_compaction_lets_no_aborted_or_undecided_record_replace_a_committed_one(library, cluster, node, new_topic):
    topic = new_topic(config={"segment.ms": EAGER["segment.ms"]})
    log = compacted.Log(cluster, node, topic)
    producer = library.start()

    def begin(*values):
        """A value's key is its first letter."""
        producer.begin()
        for value in values:
            producer.send(topic, value, key=value[0])

    def seal(key):
        log.write([(key, key)])
        if cluster.broker == "kafka":
            compacted.roll_kafkas_segments(node, topic)
        else:
            end = transactions.ends(node, topic)[1]
            until("all is sealed", lambda: segments()[-1]["base"] == end)

    def segments():
        return cluster.ask("topic", "describe", topic)["ranges"][0]["segments"]

    def until_gone(*values):
        def stored():
            return {it.decode() for it in transactions.read(node, topic, isolation=transactions.UNCOMMITTED)}

        until(f"{values} are cleaned away", lambda: stored().isdisjoint(values))

    for values, end in [(["a1", "b1"], producer.commit), (["a2"], producer.commit), (["a3", "b3"], producer.abort)]:
        begin(*values)
        end()
    until_stable(node, topic)
    seal("x")
    begin("a4", "b4")
    seal("y")

    log.alter(COMPACT | EAGER)
    until_gone("a1", "a3", "b3")
    assert library.read(topic) == ["b1", "a2", "x"]

    producer.abort()
    until_gone("a4", "b4")
    assert library.read(topic) == ["b1", "a2", "x", "y"]

    begin("b5")
    producer.commit()
    until_stable(node, topic)
    seal("z")
    until_gone("b1")
    assert library.read(topic) == ["a2", "x", "y", "b5", "z"]


def test_a_transaction_can_be_committed_from_a_new_connection_with_a_saved_id_and_epoch(library, nodes, topic):
    """Flink keeps these in a checkpoint, and commits after a crash by a producer that has not been initialised.

    Such a producer has not learnt of KIP-890. It may crash too, and then commits again.
    """
    producer = library.start(timeout_ms=HOUR_MS)
    transact(producer, COMMIT, topic, "earlier")
    producer.begin()
    producer.send(topic, "checkpointed")
    restored = Transactor(nodes, OLD, producer.name)
    saved = restored.described()
    restored.producer, restored.epoch = saved.ProducerId, saved.ProducerEpoch
    library.ask("forget")
    assert (saved.TransactionTimeoutMs, restored.described().TransactionState) == (HOUR_MS, "Ongoing")

    restored.finish(COMMIT)
    assert restored.end(COMMIT) == 0

    assert committed(library, nodes[0], topic) == ["earlier", "checkpointed"]


@pytest.mark.rangelog_only("elastic topics")
def test_a_transaction_stays_whole_while_its_ranges_split_and_merge(library, cluster, node):
    topic = elastic.create(cluster)
    reshapes = iter(elastic.RESHAPES)
    producer = library.start()
    expected = []

    def replace_producer():
        nonlocal producer
        fenced, producer = producer, library.start(producer.name)
        assert failure(fenced.commit) == FENCED[library.name]

    for ending in ["commit", "abort", "fence", "commit"]:
        producer.begin()
        # One reshape is between writes, and the other leaves the marker to a range that has none of them.
        values = [f"{ending}-{len(expected)}-{step}" for step in range(2)]
        for value in values:
            for partition in elastic.PARTITIONS:
                producer.send(topic, value, partition)
            elastic.reshape(cluster, topic, *next(reshapes))
        for partition in elastic.PARTITIONS:
            stable, end = transactions.ends(node, topic, partition)
            assert end - stable == len(values)
            assert [it.decode() for it in transactions.read(node, topic, partition=partition)] == expected

        {"commit": producer.commit, "abort": producer.abort, "fence": replace_producer}[ending]()
        expected += values if ending == "commit" else []
        for partition in elastic.PARTITIONS:
            assert [it.decode() for it in until_stable(node, topic, partition)] == expected

    assert library.read(topic) == expected
    assert sorted(it["value"] for it in cluster.consume(topic)) == sorted(expected * len(elastic.PARTITIONS))


@pytest.mark.fixed_only("the reshaper needs running nodes")
def test_open_and_aborted_transactions_outlive_a_crash_of_every_node(own_cluster, size, topics, group):
    cluster = own_cluster(size)

    def connect():
        nodes = [specs.Connection(*cluster.address("kafka", it).rsplit(":", 1)) for it in cluster.nodes]
        for node in nodes:
            until("the topic is served", lambda node=node: node.list_offset("kept", wire.LATEST).error == 0)
        return nodes

    cluster.start(cluster.nodes)
    topics.create(cluster, "kept", 1)
    nodes = connect()
    before = [Transactor(nodes, protocol) for protocol in (OLD, NEW)]
    for transactor in before:
        assert transactor.init() == 0
        transactor.write("kept", [b"aborted"])
        transactor.finish(ABORT)
    for offset, transactor in enumerate(before):
        transactor.write("kept", [b"open-%d" % offset])
        assert transactor.send_position(group, "kept", offset) == 0

    for node in cluster.nodes:
        cluster.processes[node].kill()
    for node in cluster.nodes:
        cluster.processes.pop(node).wait()
    cluster.start(cluster.nodes)

    nodes = connect()
    assert (transactions.ends(nodes[0], "kept"), transactions.read(nodes[0], "kept")) == ((4, 6), [])
    assert transactions.position(nodes[0], group, "kept")[0] == KafkaError.UNSTABLE_OFFSET_COMMIT
    for transactor, decision in zip(before, [COMMIT, ABORT]):
        transactor.connect(nodes)
        transactor.write("kept", [b"resumed"])
        transactor.finish(decision)
    assert until_stable(nodes[0], "kept") == [b"open-0", b"resumed"]
    assert transactions.stable_position(nodes[0], group, "kept") == 0
