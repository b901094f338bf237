"""Steps that ask about the cluster, and for what Rangelog does not support."""

import unsupported

from .records import good_batch
from .sequence import step


@step("ApiVersions", times=2)
def list_versions(it):
    meant = it.mostly(
        (None, -1), (it.pair.cluster_id, 1), (it.pair.cluster_id, 2), ("other", 1), (None, 1), ("other", -1)
    )
    software = {"ClientSoftwareName": "cases", "ClientSoftwareVersion": "1.0"}
    it.ask("ApiVersions", connection=it.scratch(), ClusterId=meant[0], NodeId=meant[1], **software)


@step("SaslHandshake", "SaslAuthenticate")
def log_in_needlessly(it):
    it.ask("SaslHandshake", Mechanism=it.choice(["PLAIN", "unheard of"]))
    it.ask("SaslAuthenticate", AuthBytes=b"\0user\0password")


@step("DescribeCluster")
def describe_cluster(it):
    flags = {"IncludeClusterAuthorizedOperations": it.chance(0.5), "IncludeFencedBrokers": it.chance(0.5)}
    it.ask("DescribeCluster", EndpointType=it.mostly(1, 2, 0), **flags)


@step("DescribeLogDirs", times=2)
def describe_log_dirs(it):
    it.ask("DescribeLogDirs", Topics=it.mostly(it.by_topic(lambda _, index: index, "Topic"), None))


@step("Produce")
def produce_in_an_old_format(it):
    """Few of the other steps' turns fall on these versions."""
    data = [{"Name": it.topics[0], "PartitionData": [{"Records": good_batch(it)}]}]
    it.ask("Produce", it.number % 3, connection="old", Acks=-1, TimeoutMs=60_000, TopicData=data)


@step(*unsupported.REQUESTS)
def ask_for_what_is_not_supported(it):
    """The examples are such that Kafka carries none of them out."""
    for api, example in unsupported.REQUESTS.items():
        fields = example.fields | ({"GroupIds": it.groups} if "GroupIds" in example.fields else {})
        it.ask(api, connection="unsupported", **fields)
