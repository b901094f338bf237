"""Users that are made through Kafka's admin API, with a salted password for each mechanism."""

import base64

import grpc
import pytest
from confluent_kafka import admin as rdkafka

import secured
from acls import ALTER, MECHANISMS, READ, TOPIC, Acl, Session, deletion, fresh, on_cluster, session, upsertion
from harness.cluster import ADMINISTRATOR, Login
from harness.tools import Tools

pytestmark = [pytest.mark.secured, pytest.mark.parametrize("size", [1])]

SHA_256, SHA_512 = MECHANISMS
CLUSTER_REFUSED, UNSUPPORTED_MECHANISM, POLICY_VIOLATION, NOT_FOUND, DUPLICATE, UNACCEPTABLE = 31, 33, 44, 91, 92, 93


@pytest.fixture
def root(cluster):
    return session(cluster)


def test_each_mechanism_has_a_credential_of_its_own(cluster, root, eventually):
    user = fresh("user")
    first, second = Login(user, "first", SHA_256), Login(user, "second", SHA_512)
    assert root.alter([upsertion(first, 4096)]) == {user: 0}
    session(cluster, first)
    assert not Session(cluster).logs_in(first._replace(mechanism=SHA_512))

    assert root.alter([upsertion(second, 16384)]) == {user: 0}
    session(cluster, second)
    assert Session(cluster).logs_in(first) and not Session(cluster).logs_in(second._replace(mechanism=SHA_256))
    assert root.credentials(user) == {user: {1: 4096, 2: 16384}}
    assert root.credentials()[user] == {1: 4096, 2: 16384}

    assert root.alter(deletions=[deletion(first)]) == {user: 0}
    eventually(lambda: root.credentials(user) == {user: {2: 16384}})
    assert not Session(cluster).logs_in(first)
    assert root.alter(deletions=[deletion(first)]) == {user: NOT_FOUND}
    assert root.alter(deletions=[deletion(second)]) == {user: 0}
    eventually(lambda: root.credentials(user) == {user: NOT_FOUND})


def test_a_name_may_have_what_scram_must_escape(cluster, root):
    session(cluster, root.new_user(f"CN={fresh('app')},O=Acme Inc"))


def test_acls_outlive_their_users_credential(root, eventually):
    login = Login(fresh("user"), "a password")
    acl = Acl(f"User:{login.user}", READ, TOPIC, "orders")
    root.create(acl)
    assert root.credentials(login.user) == {login.user: NOT_FOUND} and login.user not in root.credentials()
    assert root.alter([upsertion(login)]) == root.alter(deletions=[deletion(login)]) == {login.user: 0}
    assert root.delete(acl) == [[acl]]


def test_what_is_wrong_is_refused_for_its_user_alone(root, eventually):
    good, few, many, unknown, twice, both, absent = (Login(fresh("user"), "a password") for _ in range(7))
    assert root.alter([upsertion(both)]) == {both.user: 0}
    upsertions = [
        *map(upsertion, (good, twice, twice._replace(mechanism=SHA_256), both, good._replace(user=""))),
        upsertion(few, 4095),
        upsertion(many, 16385),
        upsertion(unknown) | {"Mechanism": 3},
    ]
    assert root.alter(upsertions, [deletion(both), deletion(absent)]) == {
        good.user: 0,
        "": UNACCEPTABLE,
        few.user: UNACCEPTABLE,
        many.user: UNACCEPTABLE,
        unknown.user: UNSUPPORTED_MECHANISM,
        twice.user: DUPLICATE,
        both.user: DUPLICATE,
        absent.user: NOT_FOUND,
    }
    described = {good.user: {2: 4096}, twice.user: NOT_FOUND, both.user: DUPLICATE}
    eventually(lambda: root.credentials(good.user, twice.user, both.user, both.user) == described)


def test_a_user_may_not_change_even_its_own_credential_this_way(cluster, root):
    login = root.new_user()
    own = session(cluster, login)
    assert own.alter([upsertion(login)], [deletion(ADMINISTRATOR)]) == dict.fromkeys([login.user, "admin"], 31)
    answer = own.ask("DescribeUserScramCredentials", 0, Users=[{"Name": login.user}])
    assert [it.ErrorCode for it in [answer, *answer.Results]] == [CLUSTER_REFUSED] * 2


def test_kafka_configs(cluster, root, eventually):
    login = Login(fresh("user"), "a-password", SHA_256)

    def configs(*words):
        return Tools(cluster).run("configs", "--entity-type", "users", "--entity-name", login.user, *words)

    configs("--alter", "--add-config", f"{SHA_256}=[iterations=8192,password={login.password}]")
    session(cluster, login)
    assert f"'{login.user}' are {SHA_256}=iterations=8192" in configs("--describe")
    configs("--alter", "--delete-config", SHA_256)
    eventually(lambda: root.credentials(login.user) == {login.user: NOT_FOUND})


def test_librdkafka(cluster):
    client, login = rdkafka.AdminClient(cluster.librdkafka_settings()), Login(fresh("user"), "a password")
    terms = rdkafka.ScramCredentialInfo(rdkafka.ScramMechanism.SCRAM_SHA_512, 5000)
    change = rdkafka.UserScramCredentialUpsertion(login.user, terms, login.password.encode())
    client.alter_user_scram_credentials([change])[login.user].result(30)
    session(cluster, login)
    [described] = client.describe_user_scram_credentials().result(30)[login.user].scram_credential_infos
    assert (described.mechanism, described.iterations) == (terms.mechanism, 5000)
    change = rdkafka.UserScramCredentialDeletion(login.user, terms.mechanism)
    client.alter_user_scram_credentials([change])[login.user].result(30)


@pytest.mark.rangelog_only("its other frontends")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_such_a_user_logs_in_everywhere_and_can_rotate_its_password(cluster, root, mechanism, tmp_path):
    login = root.new_user(mechanism=mechanism)
    assert secured.Connection().log_in(login[:2]) == 0
    assert secured.get(login[:2], "/api/cluster")[0] == 200
    (tmp_path / "password").write_text(login.password + "\n")
    cluster.run("user", "list", "--password-file", tmp_path / "password", login=login._replace(password=""))

    cluster.run("user", "rotate", login.user, stdin="the next password", login=login)
    assert Session(cluster).logs_in(login) and Session(cluster).logs_in(login._replace(password="the next password"))


@pytest.mark.rangelog_only("Kafka leaves connections open when their credential ends")
def test_a_credential_ends_what_was_begun_with_it_and_nothing_else(cluster, root):
    first = Login(fresh("user"), "first", SHA_256)
    second = Login(first.user, "second", SHA_512)
    kept = upsertion(second)
    root.alter([upsertion(first)])
    root.alter([kept])
    cut, spared = session(cluster, first), session(cluster, second)
    secured.call(first[:2], "ListTopics")

    assert root.alter([upsertion(first._replace(password="third"))]) == root.alter([kept]) == {first.user: 0}
    spared.metadata([])
    with pytest.raises(AssertionError, match="closed the connection"):
        cut.metadata([])
    with pytest.raises(grpc.RpcError, match="password is wrong"):
        secured.call(first[:2], "ListTopics")

    root.alter(deletions=[deletion(second)])
    with pytest.raises(AssertionError, match="closed the connection"):
        spared.metadata([])
    log = cluster.log(1).read_text()
    assert f'delete the SCRAM-SHA-512 credential of "{first.user}" user="admin"' in log
    assert f'set the SCRAM-SHA-256 credential of "{first.user}" user="admin"' in log


@pytest.mark.rangelog_only("Kafka stores a credential that nobody can log in with")
def test_a_credential_that_cannot_work_is_refused(root):
    login = Login(fresh("user"), "a password")
    changes = [{"Name": "*"}, {"Name": "a:b"}, {"Salt": b""}, {"Salt": bytes(257)}, {"SaltedPassword": bytes(32)}]
    for change in changes:
        assert list(root.alter([upsertion(login) | change]).values()) == [UNACCEPTABLE], change


@pytest.mark.rangelog_only("Kafka tells a stranger who exists, and has no administrators")
def test_a_stranger_learns_nothing_and_nobody_locks_the_administrator_out(own_cluster, size):
    cluster = own_cluster(size, secured=True)
    cluster.start(cluster.nodes)
    root, manager = session(cluster), Login("manager", "a password", SHA_256)
    root.alter([upsertion(manager, 5000, b"1q0zj5k3v8m2x7c4b9n6h1g5fd")])

    def salting(user):
        return [Session(cluster).challenge(Login(user, "", it))[2].split(",")[1:] for it in MECHANISMS]

    def looks(user):
        shown = salting(user)
        salt = base64.b64decode(shown[0][0][2:])
        return len(salt), salt.isalnum(), shown[0][1], shown[0] == shown[1]

    root.create(Acl("User:0", READ, TOPIC, "orders"), on_cluster(manager.user, ALTER))
    assert {looks(str(nobody)) for nobody in range(40)} == {looks("admin"), looks(manager.user)}
    assert salting("nobody") == salting("nobody") != salting("somebody")

    usurper = ADMINISTRATOR._replace(password="another")
    assert session(cluster, manager).alter([upsertion(usurper), upsertion(usurper._replace(user="app"))]) == {
        "admin": CLUSTER_REFUSED,
        "app": 0,
    }
    for command in ("password admin", "add heir --administrator", "delete admin"):
        refused = cluster.attempt("user", *command.split(), stdin="a long password", login=manager)
        assert "no administrator" in refused.stderr
    cluster.run("user", "delete", "app", login=manager)

    assert root.alter(deletions=[deletion(ADMINISTRATOR._replace(mechanism=SHA_256))]) == {"admin": 0}
    assert root.alter(deletions=[deletion(ADMINISTRATOR)]) == {"admin": POLICY_VIOLATION}
    assert Session(cluster).logs_in(ADMINISTRATOR)
