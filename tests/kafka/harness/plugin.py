"""Makes the broker and the kind of topic parameters of the cases, and gives them their clusters."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest

from .apache_kafka import Kafka
from .cluster import Cluster
from .drivers import CLIENTS
from .rangelog import Rangelog
from .topics import ELASTIC, FIXED, KINDS, Topics

BROKERS: dict[str, type[Cluster]] = {"rangelog": Rangelog, "kafka": Kafka}
# No node of a shared cluster dies, so a busy machine must not be taken for a reason to fail over.
CALM: dict[str, dict[str, object]] = {
    "rangelog": {"liveness.timeout": "1m"},
    "kafka": {"broker.session.timeout.ms": 60_000},
}
LOG_LINES_SHOWN = 30

RUNNING = pytest.StashKey[list[Cluster]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--broker", action="append", choices=list(BROKERS), help="may be repeated; rangelog by default")
    parser.addoption("--client", action="append", choices=CLIENTS, help="may be repeated; all of them by default")
    parser.addoption(
        "--topics",
        action="append",
        choices=KINDS,
        help="may be repeated; by default fixed, and both in the cases that are marked elastic_too",
    )
    parser.addoption(
        "--soak-minutes", type=float, help="for how long each soak goes on; once through its faults by default"
    )
    parser.addoption("--soak-seed", type=int, default=1, help="picks the faults of a soak, and whom they strike")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rangelog_only(reason): the case is about something that Kafka does not have")
    config.addinivalue_line("markers", "fixed_only(reason): the case is about something that an elastic topic refuses")
    config.addinivalue_line("markers", "elastic_too: the case is run on both kinds of topic by default")
    config.addinivalue_line("markers", "any_node: the case sends requests to nodes that need not lead what they name")
    config.addinivalue_line("markers", "secured: the case's cluster has TLS, logins and permissions")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "broker" in metafunc.fixturenames:
        metafunc.parametrize("broker", metafunc.config.getoption("--broker") or ["rangelog"])
    if "client" in metafunc.fixturenames:
        metafunc.parametrize("client", metafunc.config.getoption("--client") or CLIENTS)
    if "kind" in metafunc.fixturenames:
        metafunc.parametrize("kind", metafunc.config.getoption("--topics") or KINDS)


def parameter(item: pytest.Item, name: str) -> object:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(name) if callspec else None


def broker_of(item: pytest.Item) -> object:
    return parameter(item, "broker") or "rangelog"


def is_wanted(item: pytest.Item) -> bool:
    if parameter(item, "kind") != ELASTIC:
        return True
    is_asked_for = item.config.getoption("--topics") or item.get_closest_marker("elastic_too")
    return broker_of(item) == "rangelog" and bool(is_asked_for)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = filter(is_wanted, items)
    wants_fixed = FIXED in (config.getoption("--topics") or KINDS)
    for item in items:
        if (parameter(item, "kind") == ELASTIC or not wants_fixed) and (only := item.get_closest_marker("fixed_only")):
            item.add_marker(pytest.mark.skip(reason=f"Fixed topics only: {only.args[0]}"))
        if broker_of(item) == "kafka" and (only := item.get_closest_marker("rangelog_only")):
            item.add_marker(pytest.mark.skip(reason=f"Rangelog only: {only.args[0]}"))
    # Kafka's brokers are busy even when idle, so they start only after Rangelog's turn.
    items.sort(key=lambda item: broker_of(item) == "kafka")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Any:
    report = yield
    for cluster in item.stash.get(RUNNING, []) if report.failed else []:
        for log in filter(os.path.exists, map(cluster.log, cluster.nodes)):
            lines = log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
            report.sections.append((f"the end of {log}", "\n".join(lines)))
    return report


@pytest.fixture(scope="session")
def shared_clusters(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Cluster]]:
    """One for each broker and shape, started when a case first asks for it."""
    clusters: dict[tuple[str, int, bool], Cluster] = {}
    with contextlib.ExitStack() as cleanup:

        def get(broker: str, size: int, secured: bool) -> Cluster:
            if (broker, size, secured) not in clusters:
                cluster = BROKERS[broker](tmp_path_factory.mktemp(broker), size, secured, CALM[broker])
                cleanup.callback(cluster.close)
                cluster.start(cluster.nodes)
                clusters[broker, size, secured] = cluster
            return clusters[broker, size, secured]

        yield get


@pytest.fixture
def size(request: pytest.FixtureRequest, broker: str) -> int:
    """How many nodes `cluster` has, unless the case has a parameter or a fixture of this name.

    Kafka's nodes do not forward, so only a lone one answers every request.
    """
    return 1 if broker == "kafka" and request.node.get_closest_marker("any_node") else 3


@pytest.fixture
def cluster(
    request: pytest.FixtureRequest,
    broker: str,
    size: int,
    shared_clusters: Callable[..., Cluster],
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator[Cluster]:
    """A cluster that other cases use too, so its nodes must be left running and its names must be fresh."""
    cluster = shared_clusters(broker, size, secured=bool(request.node.get_closest_marker("secured")))
    request.node.stash.setdefault(RUNNING, []).append(cluster)
    if isinstance(cluster, Rangelog):
        # Whatever native client the case starts is then the administrator's client of this cluster.
        for name, value in cluster.shell().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RANGELOG_HTTP", cluster.address("http", 1))
        monkeypatch.setenv("RANGELOG_KAFKA", cluster.address("kafka", 1))
    yield cluster
    cluster.check_running()


@pytest.fixture
def own_cluster(
    request: pytest.FixtureRequest, broker: str, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Cluster]]:
    """Makes a cluster for one case, which starts its nodes itself. `settings` has those of each broker by its name."""
    with contextlib.ExitStack() as cleanup:

        def make(size: int, secured: bool = False, **settings: Mapping[str, object]) -> Cluster:
            cluster = BROKERS[broker](tmp_path_factory.mktemp(broker), size, secured, settings.get(broker, {}))
            cleanup.callback(cluster.close)
            request.node.stash.setdefault(RUNNING, []).append(cluster)
            return cluster

        yield make


@pytest.fixture
def topics(kind: str, own_cluster: object) -> Iterator[Topics]:
    """It names `own_cluster` so that it ends first, while the nodes still run."""
    with contextlib.closing(Topics(kind)) as topics:
        yield topics
        topics.prove_reshaped()
