"""Steps that describe, make, change and delete topics."""

from pathlib import Path

from .records import good_batch, produce
from .sequence import ILLEGAL_TOPICS, UNKNOWN_ID, step

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND, SUBTRACT = range(4)
DEFAULTS = dict(it.split("=") for it in (Path(__file__).parents[1] / "kafka_topic_settings.txt").read_text().split())
# Those that both brokers take, and that leave the records of a sequence as they are.
HARMLESS = {
    "retention.ms": ["-1", "86400000"],
    "retention.bytes": ["-1", "1000000000"],
    "segment.bytes": ["2000000"],
    "cleanup.policy": ["delete"],
    "flush.ms": ["5"],
    "message.timestamp.type": ["CreateTime"],
}
WRONG = [("retention.ms", "soon"), ("retention.ms", None), ("no.such.setting", "1"), ("cleanup.policy", "burn")]


def settings(it, may_be_wrong=True):
    """Which of two faults is reported is not promised, so they may be wrong only where all else is right."""
    chosen = [(name, it.choice(HARMLESS[name])) for name in it.sample(list(HARMLESS), it.randrange(3))]
    if may_be_wrong and it.chance(0.25):
        chosen = [it.choice(WRONG)]
    return [{"Name": name, "Value": value} for name, value in chosen]


def now_and_then_twice(it, rows):
    return rows + rows[:1] if it.chance(0.1) else rows


@step("Metadata", times=5)
def describe_topics(it):
    version = it.version("Metadata")
    topics = now_and_then_twice(it, [{"Name": name} for name in it.some(it.topic, 3)])
    if version < 4:
        # These versions create what they name.
        listed = [row.Name for row in it.pair.kafka.ask("Metadata", 1, Topics=None).Topics]
        topics = [row for row in topics if row["Name"] in listed or row["Name"] not in it.topics]
    elif version >= 12 and it.chance(0.5):
        topics = [it.named(name) | {"Name": None} for name in it.some(it.topic, 3)]
    flags = {"IncludeClusterAuthorizedOperations": it.chance(0.5), "IncludeTopicAuthorizedOperations": it.chance(0.5)}
    everything = [] if version == 0 else None
    it.ask("Metadata", version, Topics=it.mostly(topics, everything), AllowAutoTopicCreation=False, **flags)


@step("Metadata")
def create_by_asking(it):
    it.ask("Metadata", about="new topic", Topics=[{"Name": it.scratch()}], AllowAutoTopicCreation=True)


@step("CreateTopics", times=4)
def create_topics(it):
    def wanted(name):
        counts = {"NumPartitions": it.mostly(2, -1, 0, -2), "ReplicationFactor": it.mostly(1, -1, 0, 2, -2)}
        if it.chance(0.2):
            layouts = [{0: [1]}, {0: [1], 1: [1]}, {1: [1]}, {0: [2]}, {0: [1, 1]}, {0: []}]
            placed = [{"PartitionIndex": index, "BrokerIds": nodes} for index, nodes in it.choice(layouts).items()]
            counts = it.mostly({"NumPartitions": -1, "ReplicationFactor": -1}, counts) | {"Assignments": placed}
            return {"Name": name} | counts
        is_plain = counts == {"NumPartitions": 2, "ReplicationFactor": 1}
        return {"Name": name, "Configs": settings(it, is_plain and name not in ILLEGAL_TOPICS)} | counts

    names = it.some(lambda: it.choice([it.topic(), it.topics[2], it.scratch()]))
    topics = now_and_then_twice(it, [wanted(name) for name in names])
    it.ask("CreateTopics", Topics=topics, timeoutMs=60_000, validateOnly=it.chance(0.3))


@step("DeleteTopics", times=2)
def delete_topics(it):
    names = now_and_then_twice(it, it.some(lambda: it.choice([*it.topics[1:], it.scratch(), "not legal"])))
    forms = [lambda name: {"Name": name}, lambda name: it.named(name) | {"Name": None}]
    form = it.mostly(it.choice(forms), lambda name: {"Name": name, "TopicId": UNKNOWN_ID}, lambda _: {"Name": None})
    it.ask("DeleteTopics", TopicNames=names, Topics=[form(name) for name in names], TimeoutMs=60_000)


@step("CreatePartitions", times=2)
def add_partitions(it):
    def wanted(name):
        placed = it.mostly(None, [[1]], [[1]], [[2]], [[1], [1]], [[1, 1]], [])
        # An empty list is left out, since only one broker would then add the partitions.
        assignments = [{"BrokerIds": nodes} for nodes in placed] if placed else None
        return {"Name": name, "Count": it.mostly(3, 4, 2, 1, 0, -1), "Assignments": assignments}

    topics = now_and_then_twice(it, [wanted(name) for name in it.some(it.topic)])
    it.ask("CreatePartitions", Topics=topics, TimeoutMs=60_000, ValidateOnly=it.chance(0.3))


def resources(it):
    kind = it.mostly(TOPIC, TOPIC, TOPIC, 0, 3)
    return [{"ResourceType": kind, "ResourceName": name} for name in it.some(it.topic)]


@step("DescribeConfigs", times=4)
def describe_settings(it):
    keys = it.mostly(it.sample(list(HARMLESS), 2), None, [], ["no.such.setting"])
    asked = [resource | {"ConfigurationKeys": keys} for resource in resources(it)]
    it.ask("DescribeConfigs", Resources=asked, IncludeSynonyms=it.chance(0.3), IncludeDocumentation=it.chance(0.3))


@step("DescribeConfigs")
def describe_a_brokers_settings(it):
    keys = ["num.partitions", "auto.create.topics.enable", "node.id", "log.cleanup.policy"]
    asked = {"ResourceType": BROKER, "ResourceName": it.mostly("1", "", "2", "one"), "ConfigurationKeys": keys}
    it.ask("DescribeConfigs", about="broker", Resources=[asked])


def changes_of(it, resource):
    """The first topic is never deleted."""
    is_sound = resource == {"ResourceType": TOPIC, "ResourceName": it.topics[0]}
    if is_sound and it.chance(0.1):
        return settings(it, may_be_wrong=False) * 2
    return settings(it, is_sound)


@step("AlterConfigs", times=2)
def replace_settings(it):
    """No resource is named twice, since Kafka never answers that."""
    changes = [resource | {"Configs": changes_of(it, resource)} for resource in resources(it)]
    it.ask("AlterConfigs", Resources=changes, ValidateOnly=it.chance(0.3))


@step("IncrementalAlterConfigs", times=3)
def amend_settings(it):
    def edits(resource):
        others = [DELETE, APPEND, 9] if resource["ResourceName"] == it.topics[0] else [DELETE]
        operation = it.mostly(SET, DELETE, *others)
        return [edit | {"ConfigOperation": operation} for edit in changes_of(it, resource)]

    changes = [resource | {"Configs": edits(resource)} for resource in resources(it)]
    it.ask("IncrementalAlterConfigs", Resources=now_and_then_twice(it, changes), ValidateOnly=it.chance(0.3))


@step("IncrementalAlterConfigs", "Produce", "DeleteRecords")
def change_the_cleanup_policy(it):
    """The topic never rolls, so nothing is cleaned. About half of the batches have no keys."""
    # Kafka appends to and subtracts from the text as it was given, so odd spellings are left to test_compaction.py.
    policies = ["compact", "delete", "compact,delete", "delete,compact"]
    topic = it.create(it.scratch(), settings={"cleanup.policy": it.choice(policies)})
    resource = {"ResourceType": TOPIC, "ResourceName": topic}
    for _ in range(4):
        produce(it, topic, 0, good_batch(it))
        it.ask("DeleteRecords", Topics=[{"Name": topic, "Partitions": [{"Offset": -1}]}], TimeoutMs=60_000)
        value = it.mostly(it.choice(policies), "burn", "Compact")
        edit = {"Name": "cleanup.policy", "ConfigOperation": it.choice([SET, APPEND, SUBTRACT]), "Value": value}
        it.ask("IncrementalAlterConfigs", Resources=[resource | {"Configs": [edit]}])
        it.ask("DescribeConfigs", Resources=[resource | {"ConfigurationKeys": ["cleanup.policy"]}])


@step("IncrementalAlterConfigs", times=6)
def validate_any_setting(it):
    name = it.choice(list(DEFAULTS))
    value = it.choice([DEFAULTS[name], "-2", "-1", "0", "1", "2000000", str(2**31), str(2**63), "0.5", "true", "word"])
    change = {"ResourceType": TOPIC, "ResourceName": it.topics[0], "Configs": [{"Name": name, "Value": value}]}
    it.ask("IncrementalAlterConfigs", about=f"{name}={value}", Resources=[change], ValidateOnly=True)
