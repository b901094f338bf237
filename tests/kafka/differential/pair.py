"""A node of each broker, which are asked the same.

Each makes up its own ids for the cluster, topics and members. Steps know only Kafka's: they are replaced by Rangelog's
in what is sent to it, and put back in what it answers. A transactional producer's id is only replaced.
"""

import itertools
import time
import uuid
from types import SimpleNamespace
from typing import Any, NamedTuple

import specs
import transactions
from harness.waiting import PATIENCE, until

from .compare import differences

CLOSED = SimpleNamespace(ErrorCode="closed")
TOPIC = 2


class Exchange(NamedTuple):
    api: str
    version: int
    about: str
    request: dict
    kafka: Any
    ours: Any

    def differences(self):
        return list(differences(self.kafka, self.ours))


class PerBroker(NamedTuple):
    """The value of a request's field, where each broker must be sent its own."""

    kafka: Any
    ours: Any


class Node:
    """Its connections have names, so that one request can wait while others are answered."""

    def __init__(self, address):
        self.address = address.rsplit(":", 1)
        self.connections = {}

    def send(self, api, version, request, connection):
        """Returns a function that waits for the reply."""
        if connection not in self.connections:
            self.connections[connection] = specs.Connection(*self.address)
            self.connections[connection].socket.settimeout(PATIENCE)
        link, layout = self.connections[connection], specs.Layout(api, version)
        sent = link.send(specs.key_of(api), version, layout.encode(request))

        def reply():
            if not link.stream.peek(1):
                self.connections.pop(connection).close()
                return CLOSED
            return layout.decode(link.receive(sent))

        return reply

    def hang_up(self):
        while self.connections:
            self.connections.popitem()[1].close()

    def ask(self, api, version, /, **request):
        """A question of the test's own, whose reply is not compared."""
        return self.send(api, version, request, "aside")()


class Pair:
    def __init__(self, kafka_address, our_address):
        self.kafka, self.ours = Node(kafka_address), Node(our_address)
        self.nodes = self.kafka, self.ours
        kafkas, ours = (specs.Connection(*node.address).advertised() for node in self.nodes)
        self.versions = {api: [it for it in served if it in kafkas[api]] for api, served in ours.items()}
        self.our_ids, self.kafkas_ids = {}, {}
        self.producer_ids = {}
        self.cluster_id = self.pair_ids(*(node.ask("DescribeCluster", 0).ClusterId for node in self.nodes))
        self._marker = {"ResourceType": TOPIC, "ResourceName": f"marker-{uuid.uuid4().hex}"}
        self._marks = itertools.count(1)
        wanted = {"Name": self._marker["ResourceName"], "NumPartitions": 1, "ReplicationFactor": 1}
        self.kafka.ask("CreateTopics", 7, Topics=[wanted], timeoutMs=60_000)
        self._await_kafkas_coordinators()

    def _await_kafkas_coordinators(self):
        def are_loaded():
            self.kafka.ask("FindCoordinator", 0, Key="any")
            groups = self.kafka.ask("DescribeGroups", 5, Groups=[str(it) for it in range(50)]).Groups
            return not any(it.ErrorCode for it in groups)

        until("Kafka has loaded its coordinators", are_loaded)
        self.kafka.ask("FindCoordinator", 1, Key="any", KeyType=transactions.TRANSACTION_KEY)
        transactions.settled(self.kafka, "DescribeTransactions", 0, TransactionalIds=[str(it) for it in range(50)])
        # It refuses to give a producer id until it has a block of them, and the first that it gives is 0.
        until(
            "Kafka has producer ids", lambda: self.kafka.ask("InitProducerId", 1, TransactionalId=None).ProducerId > 0
        )

    def pair_ids(self, kafkas, ours):
        if kafkas and ours and kafkas not in self.our_ids and ours not in self.kafkas_ids:
            self.our_ids[kafkas], self.kafkas_ids[ours] = ours, kafkas
        return kafkas

    def send(self, api, version, request, connection="main"):
        """Returns a function that waits for both replies."""
        kafkas_reply = self.kafka.send(api, version, meant_for("kafka", request), connection)
        ours = with_producer_ids(translated(meant_for("ours", request), self.our_ids), self.producer_ids)
        our_reply = self.ours.send(api, version, ours, connection)
        return lambda: (kafkas_reply(), our_reply())

    def exchange(self, api, version, about, request, kafka, ours):
        return Exchange(api, version, about, request, kafka, translated(ours, self.kafkas_ids))

    def settle(self):
        """Waits until Kafka's broker has acted on all that its controller has answered.

        It applies changes in order, and shows each before it acts on it. So once it shows a second change that was made
        after a first was shown, it has acted on all before the first.
        """
        for mark in itertools.islice(map(str, self._marks), 2):
            change = self._marker | {"Configs": [{"Name": "retention.bytes", "Value": mark}]}
            self.kafka.ask("IncrementalAlterConfigs", 1, Resources=[change])
            # That takes about as long as one question, so a pause between them would be most of the test's time.
            deadline = time.monotonic() + PATIENCE
            while self._shown_mark() != [mark]:
                assert time.monotonic() < deadline, "Kafka's broker has fallen behind its controller"

    def _shown_mark(self):
        asked = self._marker | {"ConfigurationKeys": ["retention.bytes"]}
        return [it.Value for it in self.kafka.ask("DescribeConfigs", 4, Resources=[asked]).Results[0].Configs]


def meant_for(broker, request):
    return {name: getattr(it, broker) if isinstance(it, PerBroker) else it for name, it in request.items()}


def with_producer_ids(request, ids):
    if not request.get("TransactionalId", request.get("V3AndBelowTransactionalId")):
        return request
    return {name: ids.get(it, it) if name.endswith("ProducerId") else it for name, it in request.items()}


def translated(value, ids):
    match value:
        case SimpleNamespace():
            return SimpleNamespace(**translated(vars(value), ids))
        case dict():
            return {name: translated(it, ids) for name, it in value.items()}
        case list():
            return [translated(it, ids) for it in value]
        case str() | bytes():
            return ids.get(value, value)
    return value
