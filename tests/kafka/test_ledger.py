"""The soak's judge finds each anomaly, and nothing in a sound history."""

import pytest

from harness.drivers import Record
from harness.ledger import Ledger, Reading

FIRST, SECOND = Record("a-0", 0, 0), Record("a-1", 0, 1)


def ledger(stored=(FIRST, SECOND), delivered=(), read=None, committed=0, is_idempotent=True):
    readings = [Reading(it, committed) for it in (stored if read is None else read)]
    return Ledger({"a-0", "a-1"}, delivered, stored, readings, is_idempotent)


ANOMALIES = {
    "lost": ledger(stored=[FIRST], delivered=[Record("a-1", 0, -1)]),
    "not where it was said to be": ledger(delivered=[Record("a-1", 0, 0)]),
    "never sent": ledger(stored=[Record("b-0", 0, 0)]),
    "stored twice": ledger(stored=[FIRST, Record("a-0", 0, 1)]),
    "reordered": ledger(stored=[Record("a-1", 0, 0), Record("a-0", 0, 1)]),
    "skipped by the group": ledger(read=[SECOND]),
    "read, but not stored": ledger(stored=[FIRST], read=[FIRST, SECOND]),
    "read again after its commit": ledger(committed=1),
}


@pytest.mark.parametrize("anomaly", ANOMALIES)
def test_an_anomaly_is_found(anomaly):
    assert list(ANOMALIES[anomaly].anomalies()) == [anomaly]


def test_a_sound_history_has_none():
    assert ledger(delivered=[FIRST, SECOND], read=[FIRST, FIRST, SECOND]).anomalies() == {}


def test_a_producer_without_idempotence_may_double_and_reorder():
    stored = [Record("a-1", 0, 0), Record("a-0", 0, 1), Record("a-1", 0, 2)]
    assert ledger(stored=stored, is_idempotent=False).anomalies() == {}
