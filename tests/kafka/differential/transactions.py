"""Steps that take a transactional id through its states. They write no records, whose producer ids would differ."""

from harness.waiting import until

from .sequence import step

# From this version on, AddPartitionsToTxn is what Kafka's brokers send each other.
BROKERS_VERSION = 4
NO_PRODUCER = 1 << 60
CHANGES = ["InitProducerId", "AddPartitionsToTxn", "AddOffsetsToTxn", "TxnOffsetCommit", "EndTxn"]


def await_markers(it, name):
    """Until a transaction has ended everywhere, a broker may ask the client to try again, or may not."""

    def has_ended(node):
        [row] = node.ask("DescribeTransactions", 0, TransactionalIds=[name]).TransactionStates
        return not row.TransactionState.startswith("Prepare")

    until(f"{name} has its markers", lambda: all(map(has_ended, it.pair.nodes)))


def add_partitions(it, identity, topic):
    topics = [{"Name": topic, "Partitions": it.mostly([0], [0, 1], [0, 50])}]
    version = it.version("AddPartitionsToTxn")
    if version >= BROKERS_VERSION:
        unknown = {"TransactionalId": it.scratch(), "ProducerId": NO_PRODUCER, "VerifyOnly": it.chance(0.5)}
        it.ask("AddPartitionsToTxn", version, Transactions=[unknown | {"Topics": [{"Name": topic, "Partitions": [0]}]}])
    else:
        fields = {f"V3AndBelow{name}": value for name, value in identity.items()}
        it.ask("AddPartitionsToTxn", version, **fields, V3AndBelowTopics=topics)


@step(*CHANGES, "DescribeTransactions", "ListTransactions")
def transact(it):
    name, group, topic = it.scratch(), it.scratch(), it.create(it.scratch(), 2)
    started = it.ask("InitProducerId", TransactionalId=name, TransactionTimeoutMs=600_000)
    current = {"TransactionalId": name, "ProducerId": started.ProducerId, "ProducerEpoch": started.ProducerEpoch}

    def identity():
        others = [{"ProducerId": NO_PRODUCER}, {"ProducerEpoch": current["ProducerEpoch"] + 5}]
        return current | it.mostly({}, *others)

    def end(fields, about):
        ended = it.ask("EndTxn", about=about, **fields, Committed=it.chance(0.5))
        if ended.ErrorCode == 0:
            current["ProducerEpoch"] = getattr(ended, "ProducerEpoch", current["ProducerEpoch"])
        await_markers(it, name)
        return ended.ErrorCode

    for _ in range(2):
        add_partitions(it, identity(), topic)
        # No group has been added, which Kafka would show as a partition of its own topic of positions.
        it.ask("DescribeTransactions", TransactionalIds=[name, it.scratch()])
        it.ask("ListTransactions", StateFilters=it.choice([[], ["Ongoing", "unheard of"], ["Empty"]]))
        about = "no group added" if it.ask("AddOffsetsToTxn", **identity(), GroupId=group).ErrorCode else ""
        position = [it.named(topic) | {"Partitions": [{"CommittedOffset": it.randrange(9)}]}]
        it.ask("TxnOffsetCommit", **identity(), GroupId=group, Topics=position)
        if end(identity(), about):
            end(current, about)


@step("DescribeProducers", "WriteTxnMarkers")
def describe_producers(it):
    """No step writes to these topics with a producer id."""
    it.ask("DescribeProducers", Topics=it.by_topic(lambda _, index: index, rows="PartitionIndexes"))
    # Kafka would store a marker in a topic that exists, even with no transaction open.
    topics = [{"Name": "never-created", "PartitionIndexes": [0, 1]}]
    it.ask("WriteTxnMarkers", Markers=[{"ProducerId": NO_PRODUCER, "Topics": topics}])
