"""Kafka Streams and Quix Streams rebuild their state from changelogs that have been compacted."""

import itertools
import json
import random
import re
import shutil
from collections import Counter

import pytest

import compacted
from applications import by_key, compact_changelog, feed, output, until_processed
from harness import java
from harness.builds import CASES
from harness.programs import quix_python

pytestmark = pytest.mark.any_node

PARTITIONS = 2
MINUTE_MS = 60_000
USERS = [f"user-{number}" for number in range(20)]


@pytest.fixture(scope="module")
def shared_clusters(tmp_path_factory):
    yield from compacted.clusters(tmp_path_factory)


def counts_after_each(visits):
    counts = Counter()
    for _, page, time in visits:
        window = f"{page}@{time - time % MINUTE_MS}"
        counts[window] += 1
        yield window, str(counts[window])


def table(updates):
    return {key: value for key, value in dict(updates).items() if value is not None}


def test_kafka_streams_counts_in_windows_and_joins_tables(cluster, node, admin, new_topic, group, launch, tmp_path):
    names = ["visits", "addresses", "plans", "counts", "customers"]
    topic = {name: new_topic(PARTITIONS, f"{group}-{name}") for name in names}
    settings = cluster.java_settings() | {
        "application.id": group,
        "state.dir": tmp_path / "state",
        "commit.interval.ms": 100,
        # Without a cache every update is written, so the results do not depend on timing.
        "statestore.cache.max.bytes": 0,
    }
    command = java.own_command("streams", "Shop", java.write_properties(tmp_path / "shop.properties", settings))
    draw = random.Random(1)
    start = compacted.now_ms() - 10 * MINUTE_MS

    def new_visits():
        times = (start + draw.randrange(5 * MINUTE_MS) for _ in range(600))
        return [(draw.choice(USERS), f"page-{draw.randrange(8)}", time) for time in times]

    def run(**inputs):
        """Returns how many records it restored from each changelog."""
        for name, records in inputs.items():
            feed(cluster, topic[name], records)
        shop = launch(cluster, command)
        for name in [*inputs, "pages-repartition"]:
            until_processed(shop, cluster, admin, group, f"{group}-{name}")
        shop.stop()
        restored = Counter()
        for changelog, records in re.findall(r"(?m)^restored (\S+) (\d+)$", shop.output):
            restored[changelog] += int(records)
        return restored

    visits = new_visits()
    addresses = [(user, f"street-{number}") for number in range(5) for user in USERS]
    addresses += [(user, None) for user in USERS[:5]]
    plans = [(user, f"plan-{number}") for number in range(5) for user in USERS[:-3]]
    run(visits=visits, addresses=addresses, plans=plans)

    assert output(cluster, topic["counts"]) == by_key(counts_after_each(visits))
    # How the two tables interleave is left open, so only the last result for each user is known.
    joined = output(cluster, topic["customers"])
    expected = {user: f"{table(addresses)[user]}+{table(plans)[user]}" for user in USERS[5:-3]}
    assert table((user, values[-1]) for user, values in joined.items()) == expected

    changelogs = [f"{group}-{store}-changelog" for store in ["counts", "addresses", "plans"]]
    left = {it: len(compact_changelog(cluster, node, it)) for it in changelogs}
    shutil.rmtree(tmp_path / "state")

    # No user changes in both tables, so each result has one half from the state that was restored.
    more_visits = new_visits()
    moves = [(user, "new-street") for user in USERS[::2]]
    upgrades = [(user, "new-plan") for user in USERS[1::2]]
    assert run(visits=more_visits, addresses=moves, plans=upgrades) == left

    assert output(cluster, topic["counts"]) == by_key(counts_after_each(visits + more_visits))
    addresses = table(addresses + moves)
    plans = table(plans + upgrades)
    for user in addresses.keys() & plans.keys():
        joined.setdefault(user, []).append(f"{addresses[user]}+{plans[user]}")
    assert output(cluster, topic["customers"]) == joined


def balances_after_each(payments):
    balances = Counter()
    for account, payment in payments:
        balances[account] = 0 if payment.get("closes") else balances[account] + payment["amount"]
        yield account, str(balances[account])


def test_quix_streams_keeps_balances(cluster, node, admin, new_topic, group, launch, tmp_path):
    source = new_topic(PARTITIONS)
    results = new_topic(PARTITIONS)
    state = tmp_path / "state"
    arguments = [quix_python(), CASES / "quix/balances.py", cluster.bootstrap, group, state, source, results]
    changelog = f"changelog__{group}--{source}--default"
    amounts = itertools.count(1)
    sent = []

    def run(*rounds):
        application = launch(cluster, list(map(str, arguments)))
        for payments in rounds:
            feed(cluster, source, [(account, json.dumps(payment)) for account, payment in payments])
            until_processed(application, cluster, admin, group, source)
            sent.extend(payments)
        application.stop()
        assert output(cluster, results) == by_key(balances_after_each(sent))

    def new_payments():
        return [(user, {"amount": next(amounts)}) for _ in range(10) for user in USERS]

    run(new_payments(), [(user, {"closes": True}) for user in USERS[:8]])

    records = compact_changelog(cluster, node, changelog)
    last_values = {it.partition: it.value for it in records}
    assert last_values == dict.fromkeys(range(PARTITIONS)), "each partition ends with a tombstone"
    if cluster.broker == "rangelog":
        # Quix recovers until its position is the end, and only a record moves librdkafka's position.
        assert compacted.alter(node, changelog, {"delete.retention.ms": 0}) == 0
        compacted.until_cleaned(cluster, node, changelog, lambda found: found == compacted.lasting(records))
    shutil.rmtree(state)

    run(new_payments())
