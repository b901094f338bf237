"""Logins by a client's certificate. Kafka needs a listener of its own for them, and Rangelog has one for all."""

import contextlib
import ssl

import pytest

import acls
import logins
from harness.certificates import Authority, Identity
from harness.cluster import ADMINISTRATOR
from harness.drivers import Driver
from harness.provider import openssl
from harness.waiting import until
from logins import TOPIC_REFUSED, Connection, closed_by_broker

pytestmark = pytest.mark.secured

RULES = r"RULE:^CN=(.*?),OU=Services$/$1/, RULE:^CN=([^,]*),OU=(.{1,3})$/$1_x@$2\/9/L, DEFAULT"
SUBJECTS = {
    "/C=DE/ST=NRW/L=Köln/street=Ring 1/O=Acme Inc/CN=billing": "CN=billing,O=Acme Inc,STREET=Ring 1,L=Köln,ST=NRW,C=DE",
    "/DC=com/DC=example/CN=app+UID=7": "CN=app+UID=7,DC=example,DC=com",
    "/serialNumber=42/CN=mailer/emailAddress=a@b": "1.2.840.113549.1.9.1=#1603614062,CN=mailer,2.5.4.5=#13023432",
    r'/O= x  /CN=a,b=c\+<d>#;"\\': r"CN=a\,b\=c\+\<d\>\#\;\"\\,O=\ x\ \ ",
    "/OU=Services/CN=Orders": "Orders",
    "/OU=OPS/CN=Ann": "ann_x@ops/9",
}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("clients"), "clients")


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory, clients):
    def settings_of(cluster):
        if cluster.broker == "rangelog":
            peers = cluster.authority.own.certificate
            return {"tls_client_ca": clients.own.certificate, "tls_client_names": RULES, "tls_peer_ca": peers}
        names = "kafka", "peer", "controller", "mutual"
        return {
            "listeners": ",".join(f"{name.upper()}://{cluster.address(name, 1)}" for name in names),
            "listener.security.protocol.map": "KAFKA:SASL_SSL,PEER:PLAINTEXT,CONTROLLER:PLAINTEXT,MUTUAL:SSL",
            "listener.name.mutual.ssl.client.auth": "required",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": clients.own.certificate,
            "ssl.principal.mapping.rules": RULES,
        }

    yield from logins.clusters_with(tmp_path_factory, settings_of)


@pytest.fixture
def size():
    return 1


@pytest.fixture
def address(cluster):
    """Where clients log in by certificate."""
    return cluster.address("mutual" if cluster.broker == "kafka" else "kafka", 1)


@pytest.fixture
def signed(clients, tmp_path):
    """Makes a certificate for `CN=app` with only the extension that is given."""
    key, request = tmp_path / "plain.key", tmp_path / "plain.request"
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key]
    openssl("req", "-new", "-subj", "/CN=app", *new_key, "-out", request)

    def sign(extension=None, days=1):
        certificate = tmp_path / acls.fresh("certificate")
        options = ["-CA", clients.own.certificate, "-CAkey", clients.own.key, "-days", days, "-out", certificate]
        if extension:
            (tmp_path / "extension").write_text(extension)
            options += ["-extfile", tmp_path / "extension"]
        openssl("x509", "-req", "-in", request, *options)
        return Identity(certificate, key)

    return sign


@pytest.fixture
def impostors(cluster, signed, tmp_path):
    """Certificates for `CN=app` that are no login, by what Rangelog says of each."""
    return {
        "not from an authority in --tls-client-ca": Authority(tmp_path, "clients").issue("app"),
        "from the authority of the nodes": cluster.authority.issue("app"),
        "expired": signed("basicConstraints=CA:FALSE", days=-1),
        "extended key usage": signed("extendedKeyUsage=serverAuth"),
    }


def key_store(client, identity):
    if client == "librdkafka":
        return {"ssl.certificate.location": str(identity.certificate), "ssl.key.location": str(identity.key)}
    store = identity.key.with_suffix(".p12")
    openssl("pkcs12", "-export", "-in", identity.certificate, "-inkey", identity.key, "-passout=pass:pw", "-out", store)
    return {"ssl.keystore.type": "PKCS12", "ssl.keystore.location": store, "ssl.keystore.password": "pw"}


@pytest.mark.parametrize("library", ["java-4.4", "librdkafka"])
def test_a_client_with_a_key_store_is_its_subject(cluster, address, clients, library, topic_for):
    topic = topic_for(cluster, "CN=billing,O=Acme Inc")
    settings = logins.settings_without_login(cluster, library) | {"bootstrap.servers": address}
    settings |= {"security.protocol": "SSL"} | key_store(library, clients.issue("billing", "/O=Acme Inc/CN=billing"))
    with contextlib.closing(Driver(library, cluster, settings=settings)) as driver:
        logins.assert_round_trip(driver, topic)


@pytest.mark.parametrize("library", ["java-4.4", "librdkafka"])
def test_a_client_that_holds_a_certificate_still_logs_in_by_scram(cluster, clients, library, topic_for):
    topic = topic_for(cluster, "someone else")
    settings = cluster.librdkafka_settings() if library == "librdkafka" else cluster.java_settings()
    settings |= key_store(library, clients.issue("nobody"))
    with contextlib.closing(Driver(library, cluster, settings=settings)) as driver:
        logins.assert_round_trip(driver, topic)


@pytest.mark.parametrize("subject", SUBJECTS, ids=range(len(SUBJECTS)))
def test_a_subject_has_the_name_that_kafka_gives_it(cluster, address, clients, subject, topic_for):
    name = SUBJECTS[subject]
    node = Connection(cluster, clients.issue("subject", subject), address)
    assert node.write(topic_for(cluster, name)) == 0
    assert node.write(topic_for(cluster, f"{name}2")) == TOPIC_REFUSED


def test_a_first_request_may_be_large_and_no_sasl_follows_it(cluster, address, clients, topic_for):
    node = Connection(cluster, clients.issue("app"), address)
    assert node.produce(topic_for(cluster, "CN=app"), logins.batch([bytes(100_000)])).error == 0
    assert node.ask("SaslHandshake", 1, Mechanism="SCRAM-SHA-512").ErrorCode == logins.ILLEGAL_STATE


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def test_a_resumed_session_is_still_its_certificates(cluster, address, clients, version, topic_for):
    topic = topic_for(cluster, "CN=app")
    context = logins.tls(cluster, clients.issue("app"))
    context.maximum_version = version
    first = Connection(cluster, address=address, context=context)
    assert first.write(topic) == 0
    second = Connection(cluster, address=address, context=context, session=first.socket.session)
    assert second.write(topic) == 0
    # Kafka makes a whole handshake each time.
    assert second.socket.session_reused or cluster.broker == "kafka"


def test_no_other_certificate_is_a_login_and_none_hinders_a_password(cluster, address, impostors, topic_for):
    topic = topic_for(cluster, "CN=app")
    for identity in [None, *impostors.values()]:
        with closed_by_broker():
            Connection(cluster, identity, address).write(topic)
        node = Connection(cluster, identity)
        assert node.logs_in(ADMINISTRATOR) and node.write(topic) == 0


def test_a_certificate_does_not_make_up_for_a_wrong_password(cluster, clients, topic_for):
    topic = topic_for(cluster, "CN=app")
    node = Connection(cluster, clients.issue("app"))
    assert not node.logs_in(ADMINISTRATOR._replace(user="app"))
    with closed_by_broker():
        node.write(topic)


@pytest.mark.rangelog_only("Kafka takes certificates of version 1")
def test_a_certificate_of_version_1_is_told_so_and_hinders_no_password(cluster, signed):
    old = signed()
    if b"Version: 1" not in openssl("x509", "-in", old.certificate, "-text"):
        pytest.skip("this OpenSSL makes only version 3")
    assert "version 3" in logins.get(cluster, "/api/cluster", old)[1]
    assert Connection(cluster, old).logs_in(ADMINISTRATOR)


@pytest.mark.rangelog_only("its own protocols")
def test_the_commands_and_http_log_in_by_certificate(cluster, clients, impostors, topic_for):
    topic = topic_for(cluster, "CN=app")
    app = clients.issue("app")
    login = "--cert-file", app.certificate, "--key-file", app.key
    assert logins.attempt(cluster, "produce", topic, *login, stdin="hello\n").returncode == 0
    assert "user CN=app lacks" in logins.attempt(cluster, "produce", "other", *login, stdin="hello\n").stderr
    assert "two logins" in cluster.attempt("topic", "list", *login).stderr

    assert logins.get(cluster, f"/api/topic?topic={topic}", app)[0] == 200
    assert logins.get(cluster, "/api/topic?topic=other", app)[0] == 403
    for why, identity in impostors.items():
        status, body = logins.get(cluster, "/api/cluster", identity)
        assert (status, why in body.lower()) == (401, True), body


@pytest.mark.rangelog_only("in Kafka, all logins share one set of names")
def test_a_certificate_is_never_a_user_with_a_password(cluster, clients, topic_for):
    def holder(name):
        return clients.issue(name, f"/OU=Services/CN={name}")

    status, body = logins.get(cluster, "/api/cluster", holder(ADMINISTRATOR.user))
    assert (status, "only by password" in body) == (401, True), body

    name = acls.fresh("user")
    node = Connection(cluster, holder(name))
    assert node.write(topic_for(cluster, name)) == 0
    cluster.run("user", "password", name, stdin="a password of its own")
    with closed_by_broker():
        node.metadata([])


@pytest.mark.rangelog_only("its settings")
def test_the_authority_of_nodes_cannot_be_that_of_clients(own_cluster):
    cluster = own_cluster(1, secured=True)
    shared = cluster.authority.own.certificate
    said = logins.refusal_to_start(cluster, tls_peer_ca=shared, tls_client_ca=shared)
    assert str(shared) in said and "a client could act as one" in said


@pytest.mark.rangelog_only("its peers")
def test_a_client_is_no_node_even_if_the_nodes_authority_has_signed_its_own(own_cluster, tmp_path):
    cluster = own_cluster(1, secured=True)
    clients = Authority(tmp_path, "clients", signer=cluster.authority)
    cluster.settings |= {"tls_peer_ca": cluster.authority.own.certificate, "tls_client_ca": clients.own.certificate}
    cluster.start(cluster.nodes)
    app = clients.issue("app")
    assert logins.get(cluster, "/api/cluster", app)[0] == 200

    with open(app.certificate, "a") as chain:
        chain.write(clients.own.certificate.read_text())
    with closed_by_broker():
        Connection(cluster, app, cluster.address("peer", 1)).metadata([])
    until("the node says why", lambda: "from the authority of the clients" in cluster.log(1).read_text())
