"""Steps that an operator's tools take: on placement, quotas, users and features.

The nodes ask for no login, so both refuse to manage ACLs. `test_acls.py` holds those against Kafka.
"""

from .sequence import step

SHA_256, SHA_512 = 1, 2
EXACTLY, DEFAULT, ANY = range(3)
RATES = ["producer_byte_rate", "consumer_byte_rate"]


def index_alone(_, index):
    return index


@step("DescribeTopicPartitions", times=3)
def describe_a_page_of_partitions(it):
    # For an empty name, Kafka fails the whole request with `UNKNOWN_SERVER_ERROR`.
    names = [name for name in it.some(it.topic, 3) if name] or it.topics
    cursor = it.mostly(
        None, *({"TopicName": it.choice([*names, "other"]), "PartitionIndex": at} for at in (0, 1, 9, -1))
    )
    limit = it.choice([1, 2, 3, 2000])
    it.ask(
        "DescribeTopicPartitions",
        Topics=[{"Name": name} for name in names],
        ResponsePartitionLimit=limit,
        Cursor=cursor,
    )


@step("ElectLeaders", times=2)
def elect_leaders(it):
    it.ask("ElectLeaders", ElectionType=it.choice([0, 1]), TopicPartitions=it.by_topic(index_alone, "Topic"))


@step("AlterPartitionReassignments", "ListPartitionReassignments", times=2)
def reassign(it):
    def row(_, index):
        return {"PartitionIndex": index, "Replicas": it.choice(targets)}

    may_resize = it.chance(0.7)
    targets = [[1], [1], None, [2], [-1]] + [[], [1, 1], [1, 2]] * may_resize
    it.ask("AlterPartitionReassignments", AllowReplicationFactorChange=may_resize, Topics=it.by_topic(row))
    it.ask("ListPartitionReassignments", Topics=it.mostly(it.by_topic(index_alone, rows="PartitionIndexes"), None))


@step("AlterReplicaLogDirs")
def move_to_an_unknown_directory(it):
    it.ask("AlterReplicaLogDirs", Dirs=[{"Path": "/no/such/directory", "Topics": it.by_topic(index_alone)}])


@step("ListConfigResources")
def list_what_has_settings(it):
    it.ask("ListConfigResources", ResourceTypes=it.choice([[2], [4], [2, 4], [16], [99]]))


@step("DescribeQuorum")
def describe_the_quorum(it):
    asked = {"TopicName": it.mostly("__cluster_metadata", "other"), "Partitions": [{"PartitionIndex": it.mostly(0, 1)}]}
    it.ask("DescribeQuorum", Topics=[asked])


@step("UpdateFeatures")
def enable_an_unknown_feature(it):
    update = {"Feature": "no.such.feature", "MaxVersionLevel": it.choice([1, 2])}
    it.ask("UpdateFeatures", FeatureUpdates=[update], ValidateOnly=it.chance(0.5))


@step("UnregisterBroker")
def unregister_a_stranger(it):
    it.ask("UnregisterBroker", BrokerId=it.choice([77, -1]))


@step("DescribeAcls", "CreateAcls", "DeleteAcls")
def manage_acls(it):
    granted = {"Operation": 3, "PermissionType": 3}
    acl = {"ResourceType": 2, "ResourceName": it.topics[0], "Principal": "User:someone", "Host": "*"} | granted
    match = {"ResourceTypeFilter": 2, "ResourceNameFilter": None, "PrincipalFilter": None, "HostFilter": None} | granted
    it.ask("CreateAcls", Creations=[acl])
    it.ask("DescribeAcls", **match)
    it.ask("DeleteAcls", Filters=[match])


def user(it):
    return it.prefix + it.choice("uv")


@step("AlterClientQuotas", "DescribeClientQuotas", times=3)
def change_quotas(it):
    def change():
        rate = it.mostly(1e6, 5e9, 0.0, -1.0, 0.5, 1e30)
        return {"Key": it.mostly(it.choice(RATES), "unheard of"), "Value": rate, "Remove": it.chance(0.25)}

    entity = {"EntityType": it.mostly("user", "user", "unheard of"), "EntityName": it.mostly(user(it), user(it), "")}
    entry = {"Entity": it.mostly([entity], [entity], []), "Ops": [change() for _ in range(it.randint(1, 2))]}
    it.ask("AlterClientQuotas", Entries=[entry], ValidateOnly=it.chance(0.2))

    named = {"EntityType": "user", "MatchType": EXACTLY, "Match": user(it)}
    faults = [{"Match": None}, {"MatchType": DEFAULT}, {"MatchType": ANY}, {"MatchType": 9}, {"EntityType": "other"}]
    asked = named | it.mostly({}, {"MatchType": DEFAULT, "Match": None}, *faults)
    it.ask("DescribeClientQuotas", Components=it.mostly([asked], [asked], [asked] * 2), Strict=it.chance(0.5))


@step("AlterUserScramCredentials", "DescribeUserScramCredentials", times=3)
def change_credentials(it):
    def credential():
        return {"Name": it.mostly(user(it), user(it), ""), "Mechanism": it.mostly(it.choice([SHA_256, SHA_512]), 0, 9)}

    def upsertion():
        named = credential()
        secret = {"Salt": it.randbytes(16), "SaltedPassword": it.randbytes(64 if named["Mechanism"] == SHA_512 else 32)}
        return named | secret | {"Iterations": it.mostly(4096, 8192, 4095, 16385)}

    if it.chance(0.3):
        it.ask("AlterUserScramCredentials", Deletions=[credential()])
    else:
        it.ask("AlterUserScramCredentials", Upsertions=[upsertion()])
    it.ask("DescribeUserScramCredentials", Users=[{"Name": user(it)} for _ in range(it.randint(1, 2))])
