"""Kafka's tool for transactions, and the feature flag by which clients learn of KIP-890."""

import re

import pytest
from confluent_kafka import KafkaError

import compacted
import transactions
import wire
from harness.tools import Tools
from transactions import COMMIT, NEW, Transactor, until_stable

pytestmark = pytest.mark.any_node


@pytest.fixture
def tool(cluster):
    """Runs kafka-transactions, and returns the rows of the table that it prints."""

    def run(*args):
        printed = Tools(cluster).run("transactions", *args)
        lines = [[cell.strip() for cell in line.split("\t")] for line in printed.splitlines()]
        return [dict(zip(lines[0], line)) for line in lines[1:]]

    return run


@pytest.fixture
def transactor(nodes, topic):
    """Its second transaction is open, from offset 2."""
    transactor = Transactor(nodes, NEW)
    assert transactor.init(timeout_ms=600_000) == 0
    transactor.write(topic, [b"committed"])
    transactor.finish(COMMIT)
    transactor.write(topic, [b"open"] * 3)
    return transactor


def has(row, **cells):
    return {name: row[name] for name in cells} == {name: str(value) for name, value in cells.items()}


def test_an_operator_finds_the_transaction_that_holds_readers_back(tool, transactor, topic):
    [producer] = tool("describe-producers", "--topic", topic, "--partition", 0)
    assert has(producer, ProducerId=transactor.producer, ProducerEpoch=1, LastSequence=2)
    assert has(producer, CurrentTransactionStartOffset=2)

    [listed] = [it for it in tool("list") if it["ProducerId"] == producer["ProducerId"]]
    assert has(listed, TransactionalId=transactor.name, TransactionState="Ongoing")

    [described] = tool("describe", "--transactional-id", transactor.name)
    assert has(described, ProducerId=transactor.producer, ProducerEpoch=1, CoordinatorId=listed["Coordinator"])
    assert has(described, TransactionState="Ongoing", TransactionTimeoutMs=600_000, TopicPartitions=f"{topic}-0")


def test_an_old_transaction_that_its_coordinator_knows_is_not_taken_for_hanging(tool, nodes, topic):
    """The tool asks the coordinator only about a transaction whose last record is older than the limit."""
    transactor = Transactor(nodes, NEW)
    assert transactor.init() == 0
    old = transactions.batch([b"v"], transactor.producer, 0, 0, [compacted.now_ms() - 600_000])
    assert transactor.send(topic, old).error == 0
    assert tool("find-hanging", "--topic", topic, "--max-transaction-timeout", 1) == []


def test_an_operator_can_end_a_transaction_by_force(tool, node, transactor, topic):
    node.produce(topic, wire.batch([b"held back"]))
    tool("forceTerminateTransaction", "--transactionalId", transactor.name)
    assert until_stable(node, topic) == [b"committed", b"held back"]
    assert transactor.end(COMMIT) == KafkaError.PRODUCER_FENCED


def test_the_cluster_offers_the_second_version_of_transactions(cluster):
    levels = r"SupportedMinVersion: 0\s+SupportedMaxVersion: 2\s+FinalizedVersionLevel: 2"
    assert re.search(rf"Feature: transaction\.version\s+{levels}", Tools(cluster).run("features", "describe"))
