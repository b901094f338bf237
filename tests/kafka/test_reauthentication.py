"""Logins that end, and are renewed on their connection (KIP-368)."""

import contextlib
import os
import time

import pytest

import acls
import logins
import specs
from harness.cluster import ADMINISTRATOR
from harness.drivers import Driver
from harness.provider import Provider
from harness.waiting import until
from logins import ILLEGAL_STATE, LOGIN_FAILED, Connection, closed_by_broker
from wire import batch

pytestmark = pytest.mark.secured

LONGEST_MS = 3_600_000
# How each client is made to log a re-authentication, and what it then logs.
JAVA_OPTION = "-Dorg.slf4j.simpleLogger.log.org.apache.kafka.common.network.Selector=debug"
RENEWED = {"java-4.4": "Successfully re-authenticated", "librdkafka": "UP -> REAUTH"}


def settings_for(cluster, provider, longest_ms):
    longest = {"connections.max_reauth": f"{longest_ms}ms"}
    if cluster.broker == "kafka":
        longest = {"connections.max.reauth.ms": longest_ms}
    return logins.token_settings(cluster, f"{provider.url}/keys") | longest


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    provider = Provider(tmp_path_factory.mktemp("provider"))
    with contextlib.closing(provider), pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", logins.java_option_for(provider))
        yield provider


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory, provider):
    yield from logins.clusters_with(tmp_path_factory, lambda cluster: settings_for(cluster, provider, LONGEST_MS))


@pytest.fixture
def size():
    return 1


@pytest.fixture
def app(cluster, provider):
    """A connection that has logged in as `app`."""
    node = Connection(cluster)
    assert node.show(provider.token("app")).ErrorCode == 0
    return node


def test_a_login_lasts_as_long_as_its_token_and_the_setting_allow(cluster, provider):
    def lifetime(seconds):
        return Connection(cluster).show(provider.token("app", exp=int(time.time()) + seconds)).SessionLifetimeMs

    assert 400_000 < lifetime(600) <= 600_000
    assert LONGEST_MS - 200_000 < lifetime(86_400) <= LONGEST_MS


def test_an_expired_login_is_good_only_for_its_renewal(cluster, provider, topic_for):
    topic = topic_for(cluster, "app")
    waiting, late, idle = (Connection(cluster) for _ in range(3))
    logged_in = (node.show(provider.token("app", exp=int(time.time()) + 4)) for node in (late, idle, waiting))
    lifetimes = [answer.SessionLifetimeMs for answer in logged_in]
    assert min(lifetimes) > 0

    # A request that is under way outlasts the login, and this one is also how the case waits for the expiry.
    assert waiting.fetch(topic, 0, wait_ms=max(lifetimes) + 100) == (0, 0, b"")
    with closed_by_broker():
        late.write(topic)
    assert idle.show(provider.token("app")).ErrorCode == 0
    assert idle.produce(topic, batch([b"the first"])) == (0, 0)


def test_produces_on_both_sides_of_a_renewal_are_all_stored_in_order(cluster, provider, app, topic_for):
    topic = topic_for(cluster, "app")

    def send(api, version, **request):
        layout = specs.Layout(api, version)
        return layout, app.send(specs.key_of(api), version, layout.encode(request))

    before = [app.send_produce(topic, batch([b"before"])) for _ in range(20)]
    renewal = [
        send("SaslHandshake", 1, Mechanism="OAUTHBEARER"),
        send("SaslAuthenticate", 2, AuthBytes=logins.bearer_message(provider.token("app"))),
    ]
    after = [app.send_produce(topic, batch([b"after"])) for _ in range(20)]

    assert [app.produced(it) for it in before] == [(0, offset) for offset in range(20)]
    assert [layout.decode(app.receive(sent)).ErrorCode for layout, sent in renewal] == [0, 0]
    assert [app.produced(it) for it in after] == [(0, offset) for offset in range(20, 40)]


def test_a_password_is_renewed_too(cluster, topic_for):
    node = Connection(cluster)
    assert node.logs_in(ADMINISTRATOR) and node.logs_in(ADMINISTRATOR)
    assert node.write(topic_for(cluster, "other")) == 0


@pytest.mark.parametrize("claims", [{"sub": "other"}, {"aud": "mail"}], ids=["another user", "a bad token"])
def test_a_renewal_that_fails_ends_the_connection(provider, app, claims):
    assert app.show(provider.token("app", **claims)).ErrorCode == LOGIN_FAILED
    with closed_by_broker():
        app.metadata([])


def test_a_renewal_cannot_change_the_mechanism(app):
    with closed_by_broker():
        app.logs_in(ADMINISTRATOR)


def test_nothing_is_served_in_the_middle_of_a_renewal(cluster, app, topic_for):
    topic = topic_for(cluster, "app")
    assert app.ask("SaslAuthenticate", 2, AuthBytes=b"with no handshake").ErrorCode == ILLEGAL_STATE
    assert app.ask("SaslHandshake", 1, Mechanism="OAUTHBEARER").ErrorCode == 0
    # Kafka says why before it closes the connection.
    with contextlib.suppress(AssertionError):
        assert app.write(topic) == ILLEGAL_STATE
    with closed_by_broker():
        app.metadata([])
    admin = acls.Session(cluster)
    assert admin.logs_in(ADMINISTRATOR) and admin.list_offset(topic, -1).offset == 0


def test_real_clients_lose_nothing_through_renewals_and_new_tokens(own_cluster, provider, monkeypatch, topic_for):
    cluster = own_cluster(1, secured=True)
    cluster.settings |= settings_for(cluster, provider, LONGEST_MS)
    cluster.start(cluster.nodes)
    topics = {(client, by): topic_for(cluster, "app") for client in RENEWED for by in ("password", "token")}
    # The connection that makes the topics does not renew its login, so only now can logins be short.
    cluster.stop(1)
    cluster.settings |= settings_for(cluster, provider, 2000)
    cluster.start(cluster.nodes)
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", f"{os.environ['JAVA_TOOL_OPTIONS']} {JAVA_OPTION}")
    monkeypatch.setattr(provider, "lifetime", 6)

    def settings(client, by):
        if client == "librdkafka":
            by_password, own = cluster.librdkafka_settings(), {"debug": "broker"}
        else:
            refresh = {"window.factor": 0.5, "min.period.seconds": 0, "buffer.seconds": 0}
            by_password, own = cluster.java_settings(), {f"sasl.login.refresh.{it}": refresh[it] for it in refresh}
        return own | (by_password if by == "password" else logins.client_credentials(cluster, client, provider, "app"))

    with contextlib.ExitStack() as cleanup:
        drivers = {}
        for (client, by), topic in topics.items():
            driver = Driver(client, cluster, careful=True, settings=settings(client, by))
            drivers[topic] = cleanup.enter_context(contextlib.closing(driver))
            driver.ask("join", topic, topic)

        def keeps_sending_until(condition):
            for topic, driver in drivers.items():
                for _ in range(10):
                    driver.send(topic, "key", str(len(driver.sent)))
            return all(map(condition, drivers.values()))

        def has_renewed(driver):
            return driver.log.read_text().count(RENEWED[driver.client]) >= 3

        until("all have read something", lambda: keeps_sending_until(lambda driver: driver.read))
        expiry = time.time() + provider.lifetime
        until("the first tokens are over", lambda: keeps_sending_until(has_renewed) and time.time() > expiry)
        for driver in drivers.values():
            until("all is read", lambda it=driver: it.check_running() or it.failed or len(it.read) >= len(it.sent))
            assert (driver.failed, [record.value for record in driver.read]) == ({}, list(driver.sent))
