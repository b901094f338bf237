"""Clusters of either broker that take certificates or tokens, and clients that log in with those."""

import contextlib
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

import acls
import specs
from harness.cluster import ADMINISTRATOR, environment
from harness.plugin import BROKERS, CALM
from harness.provider import AUDIENCE, ISSUER
from harness.rangelog import program
from harness.waiting import PATIENCE, until
from wire import batch

OAUTH = "org.apache.kafka.common.security.oauthbearer"
UNSUPPORTED_MECHANISM, ILLEGAL_STATE, LOGIN_FAILED = 33, 34, 58
TOPIC_REFUSED = 29


def clusters_with(tmp_path_factory, settings_of):
    """Stands in for the fixture `shared_clusters` in a module whose clusters need `settings_of(cluster)`."""
    clusters = {}
    with contextlib.ExitStack() as cleanup:

        def get(broker, size, secured):
            if broker not in clusters:
                cluster = BROKERS[broker](tmp_path_factory.mktemp(broker), size, secured, CALM[broker])
                cleanup.callback(cluster.close)
                cluster.settings |= settings_of(cluster)
                cluster.start(cluster.nodes)
                clusters[broker] = cluster
            return clusters[broker]

        yield get


def token_settings(cluster, keys):
    """Those with which a broker takes the tokens of `harness/provider.py`, whose keys are at this URL."""
    if cluster.broker == "rangelog":
        return {"oauth_jwks": keys, "oauth_issuer": ISSUER, "oauth_audience": f"another, {AUDIENCE}"}
    mechanism = "listener.name.kafka.oauthbearer.sasl"
    return {
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,SCRAM-SHA-256,OAUTHBEARER",
        f"{mechanism}.jaas.config": f"{OAUTH}.OAuthBearerLoginModule required;",
        f"{mechanism}.server.callback.handler.class": f"{OAUTH}.OAuthBearerValidatorCallbackHandler",
        "sasl.oauthbearer.jwks.endpoint.url": keys,
        "sasl.oauthbearer.expected.issuer": ISSUER,
        "sasl.oauthbearer.expected.audience": f"another,{AUDIENCE}",
    }


def java_option_for(provider):
    """Kafka's broker and its client each call only the URLs that are allowed in this way."""
    return f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={provider.url}/keys,{provider.url}/token"


def settings_without_login(cluster, client):
    settings = cluster.librdkafka_settings() if client == "librdkafka" else cluster.java_settings()
    return {name: value for name, value in settings.items() if not name.startswith("sasl.")}


def client_credentials(cluster, client, provider, name):
    """The settings with which a client fetches its own tokens."""
    settings = settings_without_login(cluster, client) | {"sasl.mechanism": "OAUTHBEARER"}
    settings["sasl.oauthbearer.token.endpoint.url"] = f"{provider.url}/token"
    if client == "librdkafka":
        login = {"method": "oidc", "client.id": name, "client.secret": "secret", "extensions": "trace=on"}
        return settings | {f"sasl.oauthbearer.{key}": value for key, value in login.items()}
    login = f'clientId="{name}" clientSecret="secret" extension_trace="on"'
    return settings | {
        "sasl.login.callback.handler.class": f"{OAUTH}.OAuthBearerLoginCallbackHandler",
        "sasl.jaas.config": f"{OAUTH}.OAuthBearerLoginModule required {login};",
    }


@pytest.fixture
def topic_for(topics):
    """Makes a topic. The users may do anything with it, and with the group of the same name."""

    def create(cluster, *users):
        topic = acls.fresh("topic")
        admin = acls.Session(cluster)
        assert admin.logs_in(ADMINISTRATOR)
        topics.create(cluster, topic, 1)
        kinds = acls.TOPIC, acls.GROUP
        admin.create(*(acls.Acl(f"User:{user}", acls.ALL, kind, topic) for user in users for kind in kinds))
        until("the topic has a leader", lambda: admin.list_offset(topic, -1).error == 0)
        return topic

    return create


def assert_round_trip(driver, topic):
    driver.send(topic, "key", "value")
    driver.ask("join", topic, topic)
    until("the record is read", lambda: driver.check_running() or driver.read or driver.failed)
    assert ([it.value for it in driver.read], driver.failed) == (["value"], {})


def tls(cluster, identity=None):
    context = ssl.create_default_context(cafile=cluster.authority.own.certificate)
    if identity:
        context.load_cert_chain(*identity)
    return context


class Connection(acls.Session):
    """To node 1, showing the certificate of `identity`."""

    def __init__(self, cluster, identity=None, address=None, context=None, session=None):
        host, port = (address or cluster.address("kafka", 1)).rsplit(":", 1)
        specs.Connection.__init__(self, host, port)
        context = context or tls(cluster, identity)
        self.socket = context.wrap_socket(self.socket, server_hostname=host, session=session)
        self.stream = self.socket.makefile("rb")

    def show(self, token, acting_as="", version=2):
        """The last answer of a login by OAUTHBEARER."""
        assert self.ask("SaslHandshake", 1, Mechanism="OAUTHBEARER").ErrorCode == 0
        answer = self.ask("SaslAuthenticate", version, AuthBytes=bearer_message(token, acting_as))
        if answer.AuthBytes:
            assert (answer.ErrorCode, answer.AuthBytes) == (0, b'{"status":"invalid_token"}')
            answer = self.ask("SaslAuthenticate", version, AuthBytes=b"\x01")
        return answer

    def write(self, topic):
        """The error code of a produce."""
        return self.produce(topic, batch([b"v"])).error


def bearer_message(token, acting_as=""):
    return f"n,{acting_as and 'a=' + acting_as},\x01auth=Bearer {token}\x01\x01".encode()


@contextlib.contextmanager
def closed_by_broker():
    with pytest.raises((AssertionError, ConnectionError, ssl.SSLError)) as ending:
        yield
    assert ending.type is not AssertionError or "closed the connection" in str(ending.value)


def get(cluster, path, identity=None, token=None):
    """The status and the body of an answer by HTTP."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"https://{cluster.address('http', 1)}{path}", headers=headers)
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls(cluster, identity))
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=PATIENCE) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def command(cluster, *args):
    """A command of Rangelog's, with no login but the one in `args`."""
    connection = ["--server", cluster.addresses("grpc"), "--tls-ca", cluster.authority.own.certificate]
    return [str(it) for it in (program(), *args, *connection)]


def attempt(cluster, *args, stdin=""):
    line = command(cluster, *args)
    return subprocess.run(line, input=stdin, env=environment(), capture_output=True, text=True, timeout=PATIENCE)


def refusal_to_start(cluster, **settings):
    """What a node of Rangelog's says as it exits."""
    line = cluster.prepare(1) + [f"--set={name}={value}" for name, value in settings.items()]
    done = subprocess.run(line, env=environment(), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode != 0
    return done.stderr
