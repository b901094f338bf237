"""Rangelog's replies, held against those of a real Kafka. `differential/` says how.

`DIFFERENTIAL_SEEDS=100-400` runs those seeds, and `DIFFERENTIAL_SEEDS=7` that one alone.
"""

import contextlib
import os
import textwrap

import pytest

import manual
from differential.allowed import ALLOWED, allowance
from differential.elastic import ElasticSequence
from differential.pair import Pair
from differential.sequence import STEPS, Sequence
from harness.apache_kafka import Kafka
from harness.plugin import CALM
from harness.rangelog import Rangelog
from harness.topics import ELASTIC, Topics

# Enough that every version of every request has its turn.
USUAL_SEEDS = range(10)
ELASTIC_SEEDS = range(2)
# Kafka otherwise holds back each change for some milliseconds, in the hope of another.
PROMPT = {"controller.quorum.append.linger.ms": 0, "group.coordinator.append.linger.ms": 0}
MOST_SHOWN = 20


def seeds(usual=USUAL_SEEDS):
    first, _, last = os.environ.get("DIFFERENTIAL_SEEDS", "").partition("-")
    return range(int(first), int(last or first) + 1) if first else usual


@contextlib.contextmanager
def running(cluster):
    with contextlib.closing(cluster):
        cluster.start(cluster.nodes)
        yield cluster
        cluster.check_running()


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with running(Kafka(tmp_path_factory.mktemp("kafka"), 1, settings=CALM["kafka"] | PROMPT)) as cluster:
        yield cluster.bootstrap


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    with running(Rangelog(tmp_path_factory.mktemp("rangelog"), 1, settings=CALM["rangelog"])) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair(kafka, ours):
    return Pair(kafka, ours.bootstrap)


@pytest.fixture(scope="module")
def exchanges(pair):
    return {seed: Sequence(pair, seed).run() for seed in seeds()}


def unexplained(exchanges):
    return [(it, difference) for it in exchanges for difference in it.differences() if not allowance(it, difference)]


def assert_explained(exchanges):
    found = [
        f"seed {seed}: {it.api} v{it.version} {it.about}: {difference}\n  to {textwrap.shorten(str(it.request), 600)}"
        for seed, sequence in exchanges.items()
        for it, difference in unexplained(sequence)
    ]
    assert not found, f"{len(found)} differences. In each seed, the first may have caused the rest.\n" + "\n".join(
        found[:MOST_SHOWN]
    )


def test_the_replies_differ_only_where_the_manual_says_so(exchanges):
    assert_explained(exchanges)


def test_an_elastic_topic_differs_from_kafkas_no_more_than_a_fixed_one(pair, ours):
    exchanges = {}
    for seed in seeds(ELASTIC_SEEDS):
        with contextlib.closing(Topics(ELASTIC, pause_seconds=0.02)) as topics:
            exchanges[seed] = ElasticSequence(pair, seed, ours, topics).run()
            topics.prove_reshaped()
    assert_explained(exchanges)


def test_every_advertised_request_has_a_step(pair):
    assert {api for apis, _ in STEPS for api in apis} == set(pair.versions)


@pytest.mark.skipif(len(seeds()) < len(USUAL_SEEDS), reason="too few seeds")
def test_every_version_that_both_brokers_have_is_sent(pair, exchanges):
    sent = {(it.api, it.version) for sequence in exchanges.values() for it in sequence}
    assert sent == {(api, version) for api, versions in pair.versions.items() for version in versions}


def test_the_manual_lists_every_allowed_difference():
    text = " ".join(manual.PAGES.split())
    assert [it.words for it in ALLOWED if it.words not in text] == []


@pytest.mark.skipif(len(seeds()) < 100, reason="some differences are too rare for so few seeds")
def test_every_allowed_difference_still_occurs(exchanges):
    every = (it for sequence in exchanges.values() for it in sequence)
    used = {allowance(it, difference) for it in every for difference in it.differences()}
    assert [it for it in ALLOWED if it not in used] == []


def test_a_node_that_answers_otherwise_is_caught(kafka, tmp_path):
    """This one gives a topic that asks for the default three partitions, where Kafka gives one."""
    with running(Rangelog(tmp_path, 1, settings=CALM["rangelog"] | {"topics.default_ranges": 3})) as ours:
        sequence = Sequence(Pair(kafka, ours.bootstrap), 0)
        topic = sequence.create(sequence.topics[0], partitions=-1)
        sequence.ask("ListOffsets", ReplicaId=-1, Topics=[{"Name": topic, "Partitions": [{"PartitionIndex": 2}]}])
    found = [(it.api, *difference) for it, difference in unexplained(sequence.exchanges)]
    assert ("ListOffsets", "Topics.Partitions.ErrorCode", (topic, 2), 3, 0) in found
