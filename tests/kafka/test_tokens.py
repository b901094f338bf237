"""Logins by OAuth's access tokens, from a provider on loopback."""

import contextlib
import hmac
import json
import subprocess
import threading
import time

import grpc
import pytest

import acls
import logins
import secured
from harness.cluster import ADMINISTRATOR, environment
from harness.drivers import Driver
from harness.provider import KEY_OPTIONS, Key, Provider, base64url, good_claims, signed_part
from harness.waiting import PATIENCE, until
from logins import LOGIN_FAILED, TOPIC_REFUSED, Connection, closed_by_broker

pytestmark = pytest.mark.secured


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    folder = tmp_path_factory.mktemp("provider")
    with contextlib.closing(Provider(folder)) as provider, pytest.MonkeyPatch.context() as patch:
        provider.keys += [Key(folder, algorithm) for algorithm in KEY_OPTIONS if algorithm != "RS256"]
        patch.setenv("JAVA_TOOL_OPTIONS", logins.java_option_for(provider))
        yield provider


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory, provider):
    yield from logins.clusters_with(tmp_path_factory, lambda it: logins.token_settings(it, f"{provider.url}/keys"))


@pytest.fixture
def size():
    return 1


@pytest.fixture
def node_with(own_cluster):
    """Makes a node of Rangelog's that has these keys and settings, and is not started yet."""

    def make(keys, settings=None):
        cluster = own_cluster(1, secured=True)
        cluster.settings |= logins.token_settings(cluster, keys) | (settings or {})
        return cluster

    return make


def status_of(cluster, token):
    return logins.get(cluster, "/api/cluster", token=token)[0]


@pytest.mark.parametrize("library", ["java-4.4", "librdkafka"])
def test_a_client_fetches_a_token_and_is_its_subject(cluster, provider, library, topic_for):
    topic = topic_for(cluster, "billing")
    settings = logins.client_credentials(cluster, library, provider, "billing")
    with contextlib.closing(Driver(library, cluster, settings=settings)) as driver:
        logins.assert_round_trip(driver, topic)
        driver.send(topic_for(cluster, "shipping"), "key", "refused")
        assert "uthoriz" in until("the record fails", lambda: driver.failed)["refused"]


def test_every_algorithm_and_every_version(cluster, provider, topic_for):
    topic = topic_for(cluster, "app")
    for key in provider.keys:
        for version in range(3):
            node = Connection(cluster)
            claims = good_claims("app") | {"aud": ["mail", "another"], "nbf": int(time.time()) + 10}
            assert node.show(key.token(claims), version=version).ErrorCode == 0, key.algorithm
            assert node.write(topic) == 0

    node, message = Connection(cluster), logins.bearer_message(provider.token("app", groups=["group"] * 900), "app")
    assert node.ask("SaslHandshake", 0, Mechanism="OAUTHBEARER").ErrorCode == 0
    node.socket.sendall(len(message).to_bytes(4, "big") + message)
    assert node.stream.read(4) == bytes(4)
    assert (node.write(topic), node.write(topic_for(cluster, "other"))) == (0, TOPIC_REFUSED)


def test_a_bad_token_is_refused_and_is_in_no_log(cluster, provider, tmp_path):
    key, forger = provider.keys[0], Key(tmp_path, "ES256")
    now, claims = int(time.time()), good_claims("app")
    head, _, signature = key.token(claims).split(".")
    as_secret = signed_part({"alg": "HS256", "kid": key.id}, claims)
    bad = [
        ("expired", provider.token("app", exp=now - 60)),
        ("not valid for another", provider.token("app", nbf=now + 600)),
        ("--oauth-issuer", provider.token("app", iss="https://another.test/")),
        ("--oauth-audience", provider.token("app", aud="mail")),
        *((f'lacks the claim "{it}"', provider.token("app", **{it: None})) for it in ("exp", "iss", "aud", "sub")),
        ("signature", f"{head}.{provider.token('other').split('.')[1]}.{signature}"),
        ("signature", forger.token(claims, kid=key.id)),
        ("signature", forger.token(claims, kid=provider.keys[2].id, jwk=forger.jwk)),
        ("signature", key.token(claims, crit=["unheard-of"])),
        ("not a JWT", signed_part({"alg": "none", "kid": key.id}, claims) + "."),
        ("not a JWT", f"{as_secret}.{base64url(hmac.digest(key.jwk['n'].encode(), as_secret.encode(), 'sha256'))}"),
        ("not a JWT", "an-opaque-token"),
    ]
    for why, token in bad:
        node = Connection(cluster)
        refusal = node.show(token)
        assert refusal.ErrorCode == LOGIN_FAILED, why
        assert cluster.broker == "kafka" or why in refusal.ErrorMessage
        with closed_by_broker():
            node.metadata([])

    assert Connection(cluster).show(provider.token("app"), acting_as=ADMINISTRATOR.user).ErrorCode == LOGIN_FAILED
    if cluster.broker == "rangelog":
        log = cluster.log(1).read_text()
        parts = (part for token in [*provider.issued, *(token for _, token in bad)] for part in token.split("."))
        assert "the token is no login" in log and [part for part in parts if part and part in log] == []


@pytest.mark.rangelog_only("in Kafka, all logins share one set of names")
def test_a_token_is_never_a_user_with_a_password_nor_gives_itself_one(cluster, provider, topic_for):
    with_password, _ = secured.new_user()
    for name in (ADMINISTRATOR.user, with_password, "*", "", "line\nbreak", "long" * 200):
        assert status_of(cluster, provider.token(name)) == 401, name
    assert "longer than" in logins.get(cluster, "/api/cluster", token=provider.token("app", pad="x" * 10_000))[1]

    name = acls.fresh("user")
    topic_for(cluster, name)
    change = secured.api.ChangePasswordRequest(user=name, password="for ever and ever")
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        bearer = [("authorization", f"Bearer {provider.token(name)}")]
        secured.stubs.UsersStub(secured.channel()).ChangePassword(change, metadata=bearer, timeout=PATIENCE)


@pytest.mark.rangelog_only("its settings")
def test_mixed_logins_and_another_claim_for_the_name(node_with, provider):
    cluster = node_with(f"{provider.url}/keys", {"mixed_logins": "true", "oauth_name_claim": "azp"})
    cluster.start(cluster.nodes)
    cluster.run("user", "add", "app", stdin="a password of its own")
    cluster.run("user", "add", "boss", "--administrator", stdin="a password of its own")
    statuses = [status_of(cluster, provider.token("7", azp=name)) for name in ("app", "boss", "admin", None)]
    assert statuses == [200, 401, 401, 401]


@pytest.mark.rangelog_only("its own protocols")
def test_a_stream_ends_with_its_token_unless_the_client_has_the_next(cluster, provider, tmp_path, topic_for):
    topic = topic_for(cluster, "app")
    files = {name: tmp_path / name for name in ("renewed", "stale")}
    have_begun = threading.Event()

    def hand_out_brief_tokens():
        token = provider.token("app", exp=time.time() + 3)
        for file in files.values():
            (tmp_path / "next").write_text(f"{token}\r\n")
            (tmp_path / "next").replace(file)

    def keep_handing_out():
        while not have_begun.wait(0.2):
            hand_out_brief_tokens()

    hand_out_brief_tokens()
    renewing = threading.Thread(target=keep_handing_out)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(have_begun.set)
        renewing.start()

        def start(verb, file):
            line = logins.command(cluster, *verb.split(), topic, "--token-file", files[file])
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = cleanup.enter_context(subprocess.Popen(line, env=environment(), text=True, **pipes))
            cleanup.callback(process.kill)
            return process

        writers = {name: start("produce", name) for name in files}
        readers = {name: start("consume --follow", name) for name in files}
        for name, writer in writers.items():
            print(f"{name} before", file=writer.stdin, flush=True)
        for reader in readers.values():
            assert {reader.stdout.readline(), reader.stdout.readline()} == {"renewed before\n", "stale before\n"}

        have_begun.set()
        renewing.join()
        files["renewed"].write_text(provider.token("app"))
        assert readers["stale"].wait(PATIENCE) != 0 and "expired" in readers["stale"].stderr.read()
        assert "expired" in writers["stale"].communicate("stale after\n", PATIENCE)[1]
        writers["renewed"].communicate("renewed after\n", PATIENCE)
        assert (writers["renewed"].returncode, readers["renewed"].stdout.readline()) == (0, "renewed after\n")
    assert "stale after" not in cluster.run("consume", topic)


@pytest.mark.rangelog_only("Kafka's provider is tried as seldom as once an hour")
def test_keys_follow_a_provider_through_an_outage_and_a_rotation(node_with, tmp_path):
    cluster = node_with(None, {"oauth.refresh_interval": "1s"})
    with contextlib.closing(Provider(tmp_path, cluster.authority.issue("provider"))) as provider:
        cluster.settings |= {"oauth_jwks": f"{provider.url}/keys", "oauth_ca": cluster.authority.own.certificate}
        provider.is_down = True
        cluster.start(cluster.nodes)
        assert f"{provider.url}/keys" in cluster.log(1).read_text()
        old = provider.token("app")
        with closed_by_broker():
            Connection(cluster).show(old)

        provider.is_down = False
        until("the keys have come", lambda: status_of(cluster, old) == 200)
        provider.is_down = True
        asked = provider.key_requests
        until("a read has failed", lambda: provider.key_requests >= asked + 2)
        provider.keys = [Key(tmp_path, "ES256")]
        new = provider.token("app")
        assert [status_of(cluster, old), status_of(cluster, new)] == [200, 503]
        metrics = logins.get(cluster, "/metrics", token=old)[1]
        assert int(metrics.split('rangelog_access_key_read_failures_total{node="1"} ')[1].split()[0]) >= 2

        provider.is_down = False
        until("the new key has come", lambda: status_of(cluster, new) == 200)
        assert status_of(cluster, old) == 401


@pytest.mark.rangelog_only("its settings")
def test_a_new_key_in_a_file_counts_at_once_and_half_a_file_changes_nothing(node_with, provider, tmp_path):
    file, added = tmp_path / "keys.json", Key(tmp_path, "EdDSA")
    for_encryption = provider.keys[2].jwk | {"use": "enc"}
    others = [{"kty": "oct", "k": "c2VjcmV0"}, {"kty": "of the future", "kid": 7}, for_encryption]
    file.write_text(json.dumps({"keys": [*others, provider.keys[0].jwk]}), encoding="utf-8-sig")
    cluster = node_with(file)
    cluster.start(cluster.nodes)
    assert status_of(cluster, provider.keys[0].token(good_claims("app"), kid=None)) == 200
    assert status_of(cluster, provider.keys[2].token(good_claims("app"), kid=None)) == 401

    (tmp_path / "next").write_text(json.dumps({"keys": [added.jwk]}))
    (tmp_path / "next").replace(file)
    assert [status_of(cluster, it) for it in (added.token(good_claims("app")), provider.token("app"))] == [200, 401]
    file.write_text('{"keys": [')
    until("the node warns", lambda: "cannot read the keys" in cluster.log(1).read_text())
    assert status_of(cluster, added.token(good_claims("app"))) == 200


@pytest.mark.rangelog_only("its settings")
def test_a_wrong_file_or_url_stops_a_node_and_is_named(node_with, provider, tmp_path):
    short = {"kty": "RSA", "e": "AQAB", "n": base64url(b"\xff" * 128)}
    contents = {
        "not a JWKS": json.dumps({"issuer": "this is the discovery document"}),
        "no key for checking": '{"keys": []}',
        "1024 bits": json.dumps({"keys": [short]}),
        "larger than 1MiB": " " * (2 << 20),
    }
    sources = {"404": f"{provider.url}/wrong", "No such file": tmp_path / "missing"}
    for number, (why, text) in enumerate(contents.items()):
        sources[why] = tmp_path / str(number)
        sources[why].write_text(text)
    cluster = node_with(None)
    for why, source in sources.items():
        said = logins.refusal_to_start(cluster, oauth_jwks=source)
        assert str(source) in said and why in said, said
