"""Creating, describing and deleting ACLs. What they allow is in `test_acl_matrix.py`."""

import json

import pytest
from confluent_kafka import admin as rdkafka

from acls import (
    ALL,
    ALLOW,
    ALTER,
    ANY,
    CLUSTER,
    CREATE,
    DENY,
    DESCRIBE,
    GROUP,
    IDEMPOTENT_WRITE,
    LITERAL,
    MATCH,
    PREFIXED,
    READ,
    TOPIC,
    TRANSACTIONAL_ID,
    WRITE,
    Acl,
    fresh,
    of_user,
    on_cluster,
    session,
)
from harness.tools import Tools
from secured import get
from wire import batch

pytestmark = pytest.mark.parametrize("size", [1])
secured = pytest.mark.secured

TOPIC_REFUSED, CLUSTER_REFUSED, INVALID_REQUEST, POLICY_VIOLATION, SECURITY_DISABLED = 29, 31, 42, 44, 54


@pytest.fixture
def root(cluster):
    return session(cluster)


@pytest.fixture
def user():
    return fresh("user")


@secured
@pytest.mark.parametrize("version", [1, 2, 3])
def test_what_was_created_is_described_and_deleted_exactly(root, version):
    user = f"CN={fresh('billing')},O=Acme Inc"
    who = f"User:{user}"
    acls = [
        *(Acl(who, operation, TOPIC, "orders") for operation in range(ALL, IDEMPOTENT_WRITE + 1)),
        *(Acl(who, READ, TOPIC, "orders", host=it) for it in ("10.0.0.7", "10.1.2.3/16", "0:0:0:0:0:0:0:1", "::1")),
        *(Acl(who, READ, GROUP, name, pattern) for name in ("*", "a*", "é b") for pattern in (LITERAL, PREFIXED)),
        Acl(who, READ, TOPIC, "orders", PREFIXED, DENY),
        Acl(who, WRITE, TOPIC, "*"),
        Acl(who, WRITE, TRANSACTIONAL_ID, "billing-", PREFIXED),
        on_cluster(user, IDEMPOTENT_WRITE),
    ]
    assert root.advertised()["CreateAcls"] == root.advertised()["DeleteAcls"] == range(1, 4)
    root.create(*acls, acls[0], version=version)
    root.create(acls[1], version=version)
    assert root.described(of_user(user), version) == sorted(acls)
    assert root.delete(acls[0], of_user(user), of_user("nobody"), version=version) == [[acls[0]], sorted(acls), []]


@secured
def test_filters_find_what_they_do_in_kafka(root, user):
    who, name = f"User:{user}", fresh("orders")
    literal, prefixed, same_prefix, longer, every, group, denial, everyones = acls = [
        Acl(who, READ, TOPIC, name),
        Acl(who, READ, TOPIC, name[:-2], PREFIXED),
        Acl(who, ALL, TOPIC, name, PREFIXED),
        Acl(who, READ, TOPIC, name + "x", PREFIXED),
        Acl(who, DESCRIBE, TOPIC, "*"),
        Acl(who, READ, GROUP, name),
        Acl(who, WRITE, TOPIC, name, effect=DENY, host="10.0.0.7"),
        Acl("User:*", READ, TOPIC, name),
    ]
    root.create(*acls)

    def found(**fields):
        return set(root.described(of_user(user)._replace(**fields)))

    assert found(resource=TOPIC, name=name, pattern=MATCH) == {literal, prefixed, same_prefix, every, denial}
    assert found(resource=TOPIC, name=name) == {literal, same_prefix, denial}
    assert found(name=name, pattern=LITERAL, effect=ALLOW) == {literal, group}
    assert found(pattern=PREFIXED) == {prefixed, same_prefix, longer}
    assert found(pattern=MATCH) == set(acls) - {everyones}
    assert found(name="*") == found(operation=DESCRIBE) == {every}
    assert found(operation=ALL) == {same_prefix}
    assert found(host="10.0.0.7") == found(effect=DENY) == {denial}
    assert found(principal=None, name=name, operation=READ, resource=TOPIC, host="*") == {literal, everyones}
    assert found(principal="User:*", name=name) == {everyones}
    assert found(principal=user) == found(name="") == found(resource=7) == set()

    matching = of_user(user)._replace(resource=TOPIC, name=name, pattern=MATCH, operation=READ)
    assert root.delete(matching, everyones) == [sorted([literal, prefixed]), [everyones]]
    assert found() == {same_prefix, longer, every, group, denial}


@secured
def test_a_wrong_acl_is_refused_and_those_beside_it_are_made(root, user):
    right = Acl(f"User:{user}", READ, TOPIC, "orders")
    changes = [{"name": ""}, {"resource": CLUSTER}, {"principal": user}, {"host": ""}, {"host": "10.0.0.0/33"}]
    results = root.try_to_create(*(right._replace(**change) for change in changes), right)
    assert [(it.ErrorCode, bool(it.ErrorMessage)) for it in results] == [(INVALID_REQUEST, True)] * 5 + [(0, False)]
    assert root.delete(of_user(user)) == [[right]]


@secured
@pytest.mark.rangelog_only("Kafka stores these and never applies them, or answers with no cause")
def test_what_could_never_apply_is_refused_with_its_cause(root, user):
    right = Acl(f"User:{user}", READ, TOPIC, "orders")
    for change, cause in [
        ({"principal": "Group:staff"}, "User:NAME"),
        ({"principal": "User:"}, "a user's name"),
        ({"host": "billing.example.com"}, "IP address"),
        ({"name": "orders*"}, "no wildcard"),
        ({"name": "a b"}, "not a legal topic name"),
        ({"resource": 6}, "topics, groups"),
        ({"operation": 13}, "operation 13"),
        ({"operation": ANY}, "operation 1"),
        ({"pattern": MATCH}, "literal or prefixed"),
        ({"effect": ANY}, "allows or denies"),
    ]:
        [result] = root.try_to_create(right._replace(**change))
        assert result.ErrorCode == INVALID_REQUEST and cause in result.ErrorMessage, change

    unknown = of_user(user)._replace(pattern=0).filter()
    assert root.ask("DescribeAcls", 3, **unknown).ErrorCode == INVALID_REQUEST
    assert root.ask("DeleteAcls", 3, Filters=[unknown]).FilterResults[0].ErrorCode == INVALID_REQUEST
    for count, cause in [(1001, "at most 1000 grants"), (10_001, "at most 10000 changes")]:
        results = root.try_to_create(*(right._replace(name=f"t{it}") for it in range(count)))
        assert {(it.ErrorCode, cause in it.ErrorMessage) for it in results} == {(POLICY_VIOLATION, True)}
    assert root.described(of_user(user)) == []


def test_a_cluster_without_logins_takes_no_acls(node):
    acl = Acl("User:app", READ, TOPIC, "orders")
    assert node.ask("DescribeAcls", 3, **acl.filter()).ErrorCode == SECURITY_DISABLED
    assert node.ask("CreateAcls", 3, Creations=[acl.creation()]).Results[0].ErrorCode == SECURITY_DISABLED
    assert node.ask("DeleteAcls", 3, Filters=[acl.filter()]).FilterResults[0].ErrorCode == SECURITY_DISABLED


@secured
def test_a_request_may_take_away_its_senders_own_right(cluster, root):
    manager = root.new_user("a-" + fresh("manager"))
    others = [Acl(f"User:{fresh('user')}", READ, TOPIC, manager.user) for _ in range(40)]
    root.create(on_cluster(manager.user, ALTER), *others)
    filters = [of_user(manager.user).filter(), others[0]._replace(principal=None).filter()]
    own = session(cluster, manager)
    results = own.ask("DeleteAcls", 3, Filters=filters).FilterResults
    assert [[it.ErrorCode for it in result.MatchingAcls] for result in results] == [[0], [0] * 40]
    root.delete(of_user(manager.user))
    assert own.try_to_create(others[0])[0].ErrorCode == CLUSTER_REFUSED


@secured
def test_kafka_acls(cluster, root, user, eventually):
    def acls(*words):
        return Tools(cluster).run("acls", *words)

    who, name = f"User:{user}", fresh("orders")
    acls("--add", "--allow-principal", who, "--producer", "--topic", name[:-2], "--resource-pattern-type", "prefixed")
    acls("--add", "--allow-principal", who, "--consumer", "--topic", name, "--group", "*")
    producers = {Acl(who, operation, TOPIC, name[:-2], PREFIXED) for operation in (WRITE, DESCRIBE, CREATE)}
    consumers = {Acl(who, READ, TOPIC, name), Acl(who, DESCRIBE, TOPIC, name), Acl(who, READ, GROUP, "*")}
    eventually(lambda: set(root.described(of_user(user))) == producers | consumers)

    listed = acls("--list", "--principal", who, "--topic", name, "--resource-pattern-type", "match")
    assert listed.count(f"principal={who}, host=*") == 5 and f"name={name[:-2]}, patternType=PREFIXED" in listed
    acls("--remove", "--force", "--allow-principal", who, "--consumer", "--topic", name, "--group", "*")
    eventually(lambda: set(root.described(of_user(user))) == producers)


@secured
def test_librdkafka(cluster, user, eventually):
    client = rdkafka.AdminClient(cluster.librdkafka_settings())
    terms = [rdkafka.ResourcePatternType.PREFIXED, f"User:{user}", "*", rdkafka.AclOperation.READ]
    acl = rdkafka.AclBinding(rdkafka.ResourceType.TOPIC, "orders", *terms, rdkafka.AclPermissionType.DENY)
    wanted = rdkafka.AclBindingFilter(rdkafka.ResourceType.ANY, None, *terms, rdkafka.AclPermissionType.ANY)
    client.create_acls([acl])[acl].result(30)
    eventually(lambda: client.describe_acls(wanted).result(30) == [acl])
    assert client.delete_acls([wanted])[wanted].result(30) == [acl]


@secured
@pytest.mark.rangelog_only("its command line")
def test_the_command_line_and_kafkas_tools_share_one_set_of_grants(cluster, root, user):
    who = f"User:{user}"
    denial = Acl(who, ALL, TOPIC, "a", PREFIXED, DENY, "10.0.0.0/8")
    root.create(Acl(who, READ, TOPIC, "b"), denial, on_cluster(user, DESCRIBE))
    cluster.run("user", "add", user, "--no-password")
    cluster.run("acl", "grant", user, "--read", "--topic", "b", "--group-prefix=")
    cluster.run("acl", "grant", user, "--operation", "Write", "--transactional-id", "t")

    rows = [{key: value for key, value in row.items() if key != "user"} for row in cluster.ask("acl", "list", user)]
    assert rows == [
        {"scope": "topic", "name": "a", "prefix": True, "permission": "deny-admin", "acl": True, "host": "10.0.0.0/8"},
        {"scope": "topic", "name": "b", "prefix": False, "permission": "read"},
        {"scope": "topic", "name": "b", "prefix": False, "permission": "read", "acl": True},
        {"scope": "group", "name": "", "prefix": True, "permission": "read"},
        {"scope": "cluster", "name": "kafka-cluster", "prefix": False, "permission": "describe", "acl": True},
        {"scope": "transactional-id", "name": "t", "prefix": False, "permission": "write", "acl": True},
    ]
    assert "ACL from 10.0.0.0/8" in cluster.run("acl", "list", user)
    assert len(root.described(of_user(user))) == 5

    assert cluster.attempt("acl", "revoke", user, "--admin", "--topic-prefix", "a").returncode == 1
    assert cluster.attempt("acl", "grant", user, "--deny", "--read", "--topic", "b").returncode == 2
    cluster.run("acl", "revoke", user, "--deny", "--operation=all", "--topic-prefix=a", "--host=10.0.0.0/8")
    cluster.run("acl", "revoke", user, "--operation=describe", "--cluster")
    cluster.run("acl", "revoke", user, "--read", "--topic", "b")
    assert root.delete(of_user(user)) == [[Acl(who, READ, GROUP, "*"), Acl(who, WRITE, TRANSACTIONAL_ID, "t")]]
    assert cluster.ask("acl", "list", user) == []

    log = cluster.log(1).read_text()
    assert f'grant to "{user}": read on topic "b" (ACL), deny-admin on topic prefix "a" from 10.0.0.0/8 (ACL)' in log
    assert f'revoke from "{user}": read on group prefix "", write on transactional-id "t" (ACL) user="admin"' in log


@secured
@pytest.mark.rangelog_only("its other frontends")
def test_acls_hold_on_every_frontend(cluster, root):
    login, topic, group = root.new_user(), fresh("topic"), fresh("group")
    who = f"User:{login.user}"

    def may(command):
        done = cluster.attempt(*command.split(), stdin="a record\n", login=login)
        assert done.returncode == 0 or "ACL" in done.stderr or "lacks" in done.stderr, done.stderr
        return done.returncode == 0

    root.create(Acl(who, CREATE, TOPIC, topic), Acl(who, WRITE, TOPIC, topic), Acl(who, WRITE, GROUP, group))
    assert may(f"produce {topic}")
    for command in ("consume {}", "topic delete {}", "topic describe {}", "topic alter {} --ranges 2"):
        assert not may(command.format(topic)), command
    [listed] = json.loads(cluster.run("topic", "list", "--json", login=login))
    assert (listed["name"], listed["settings"]) == (topic, {})
    assert json.loads(get(login[:2], f"/api/topic?topic={topic}")[1])["settings"] == {}
    assert get(login[:2], f"/api/records?topic={topic}")[0] == 403

    root.create(Acl(who, READ, TOPIC, topic), Acl(who, ALTER, TOPIC, topic))
    cluster.run("consume", topic, "--group", group)
    assert may(f"topic alter {topic} --ranges 2")
    assert not may(f"topic alter {topic} --ranges 3 --set retention.ms=100000")
    assert not may(f"topic alter {topic} --replicas 1")
    assert not may(f"group reset {group} --topic {topic} --to start")
    root.create(Acl(who, READ, GROUP, group))
    assert may(f"group reset {group} --topic {topic} --to start")

    root.create(Acl(who, ALL, GROUP, group, effect=DENY, host="127.0.0.1"))
    assert json.loads(get(login[:2], f"/api/groups?filter={group}")[1])["groups"] == []

    cluster.run("acl", "grant", login.user, "--admin", "--topic", topic)
    cluster.run("acl", "grant", "*", "--deny", "--operation", "write", "--topic", topic, "--host", "127.0.0.0/8")
    assert "an ACL denies" in cluster.attempt("produce", topic, stdin="a record\n", login=login).stderr
    assert session(cluster, login).produce(topic, batch([b"v"])).error == TOPIC_REFUSED
    assert may(f"topic delete {topic}")
    root.delete(Acl("User:*", ANY, TOPIC, topic, effect=DENY, host=None))
