"""One seed's requests. A step is a function that makes a few of them, from what the seed draws and Kafka answers.

The brokers' states must stay alike, or one difference would cause many. So a request that one is known to carry out and
the other to refuse either only validates, or uses a `scratch` name, which nothing looks at again.
"""

import collections
import random
import time
import uuid

import specs

STEPS = []
# Kafka's broker passes these to its controller, and hears of the outcome after the client does.
FORWARDED = {"CreateTopics", "DeleteTopics", "CreatePartitions", "AlterConfigs", "IncrementalAlterConfigs"}
FORWARDED |= {"AlterClientQuotas", "AlterUserScramCredentials", "AlterPartitionReassignments"}
ILLEGAL_TOPICS = ["", ".", "not legal", "x" * 250]
UNKNOWN_ID = b"\7" * 16


def step(*apis, times=1):
    """Registers a function that sends these requests, to be run so many `times` in each sequence."""

    def register(function):
        STEPS.extend([(apis, function)] * times)
        return function

    return register


class Sequence(random.Random):
    def __init__(self, pair, seed):
        super().__init__(seed)
        self.pair, self.number = pair, seed
        self.prefix = f"s{seed}-{uuid.uuid4().hex[:6]}-"
        self.topics = [self.prefix + name for name in "abc"]
        self.groups = [self.prefix + name for name in "gh"]
        self.newer_groups = []
        self.now_ms = int(time.time() * 1000)
        self.topic_ids = {}
        self.memory = collections.defaultdict(dict)
        self.exchanges = []
        self._sent = collections.Counter()

    def run(self):
        for topic in self.topics[:2]:
            self.create(topic, 2)
        steps = self.steps()
        for function in self.sample(steps, len(steps)):
            function(self)
        for node in self.pair.nodes:
            node.hang_up()
        return self.exchanges

    def steps(self):
        return [function for _, function in STEPS]

    def version(self, api):
        """The versions take turns, and each seed starts at another, so that a few seeds try them all."""
        versions = self.pair.versions[api]
        self._sent[api] += 1
        return versions[(self.number + self._sent[api]) % len(versions)]

    def send(self, api, version=None, /, connection="main", about="", **request):
        """Returns a function that waits for both replies, keeps them for comparison, and gives Kafka's.

        `about` says what is special about the request, for the list of allowed differences.
        """
        version = self.version(api) if version is None else version
        replies = self.pair.send(api, version, request, connection)

        def finish():
            kafka, ours = replies()
            if api in FORWARDED and not (request.get("validateOnly") or request.get("ValidateOnly")):
                self.pair.settle()
            if api == "CreateTopics":
                self.learn_topic_ids([it["Name"] for it in request["Topics"]])
            if api == "JoinGroup":
                self.pair.pair_ids(getattr(kafka, "MemberId", ""), getattr(ours, "MemberId", ""))
            if api == "InitProducerId" and request["TransactionalId"] and kafka.ErrorCode == ours.ErrorCode == 0:
                self.pair.producer_ids[kafka.ProducerId] = ours.ProducerId
            for reply in (kafka, ours):
                self._drop_strangers(api, request, reply)
            self.exchanges.append(self.pair.exchange(api, version, about, request, kafka, ours))
            return kafka

        return finish

    def ask(self, api, version=None, /, **request):
        return self.send(api, version, **request)()

    def _drop_strangers(self, api, request, reply):
        """A list of everything also has what other sequences left, and Kafka's own topics."""
        tables = []
        if api == "ListGroups":
            tables = [(reply.Groups, "GroupId")]
        elif api == "ListConfigResources":
            tables = [(reply.ConfigResources, "ResourceName")]
        elif api == "DescribeLogDirs":
            tables = [(directory.Topics, "Name") for directory in reply.Results]
        elif api in ("Metadata", "DescribeTopicPartitions") and not request["Topics"]:
            tables = [(reply.Topics, "Name")]
        elif api == "ListTransactions":
            reply.TransactionStates[:] = [it for it in reply.TransactionStates if self.prefix in it.TransactionalId]
        for rows, name in tables:
            rows[:] = [
                row for row in rows if getattr(row, name) in ["1", *self.topics, *self.groups, *self.newer_groups]
            ]

    def learn_topic_ids(self, names):
        for name in set(names) - set(ILLEGAL_TOPICS):
            asked = {"Topics": [{"Name": name}], "AllowAutoTopicCreation": False}
            kafkas, ours = (node.ask("Metadata", 12, **asked).Topics[0].TopicId for node in self.pair.nodes)
            if kafkas != specs.NO_ID:
                self.topic_ids[name] = self.pair.pair_ids(kafkas, ours)

    def create(self, topic, partitions=1, settings=None):
        configs = [{"Name": name, "Value": value} for name, value in (settings or {}).items()]
        wanted = {"Name": topic, "NumPartitions": partitions, "ReplicationFactor": 1, "Configs": configs}
        self.ask("CreateTopics", Topics=[wanted], timeoutMs=60_000)
        return topic

    def scratch(self):
        return f"{self.prefix}scratch-{self.getrandbits(32)}"

    def chance(self, probability):
        return self.random() < probability

    def mostly(self, usual, *others):
        return self.choice(others) if self.chance(0.2) else usual

    def some(self, draw, most=2):
        """A few distinct results of `draw`, and now and then none."""
        return list(dict.fromkeys(draw() for _ in range(self.mostly(self.randint(1, most), 0, 1, 1))))

    def topic(self):
        return self.choice(ILLEGAL_TOPICS) if self.chance(0.06) else self.choices(self.topics, [5, 2, 1])[0]

    def named(self, topic, field="Name"):
        """By name or by id, whichever the version has. The id of a deleted topic stays in use."""
        return {field: topic, "TopicId": self.topic_ids.get(topic, UNKNOWN_ID)}

    def partition(self):
        return self.choices([0, 1, 2, 50, -1], [10, 4, 1, 1, 1])[0]

    def by_topic(self, row, name="Name", rows="Partitions", with_ids=False):
        """The usual shape of a request: some topics, each with a `row` for some partitions."""
        topics = {self.topic_ids.get(it, UNKNOWN_ID): it for it in self.some(self.topic)}.values()
        return [
            (self.named(topic, name) if with_ids else {name: topic})
            | {rows: [row(topic, index) for index in self.some(self.partition)]}
            for topic in topics
        ]
