"""Judges a job's entries against the transfers that it was given."""

from collections import Counter
from typing import NamedTuple


class Transfer(NamedTuple):
    number: int
    payer: str
    payee: str
    amount: int


class Entry(NamedTuple):
    account: str
    number: int
    amount: int
    # Only a job with state gives it.
    balance: int | None = None


def due(transfers):
    """The entries that they call for."""
    return [
        entry
        for it in transfers
        for entry in (Entry(it.payer, it.number, -it.amount), Entry(it.payee, it.number, it.amount))
    ]


def totals(entries):
    sums = Counter()
    for entry in entries:
        sums[entry.account] += entry.amount
    return sums


def wrong_balances(entries):
    balances = Counter()
    for entry in entries:
        balances[entry.account] += entry.amount
        if entry.balance not in (None, balances[entry.account]):
            yield entry


def anomalies(transfers, stored, watched):
    """What shows each kind of anomaly, for the kinds that are there.

    `stored` has the entries that a reader finds in the end, and `watched` those that one was given during the faults.
    """
    expected = Counter(due(transfers))
    booked = Counter(it._replace(balance=None) for it in stored)
    expected_totals = totals(expected)
    found_totals = totals(stored)
    found = {
        "lost": expected - booked,
        "booked twice": [it for it in booked - expected if it in expected],
        "of no transfer": [it for it in booked if it not in expected],
        "wrong total": [it for it in {*expected_totals, *found_totals} if expected_totals[it] != found_totals[it]],
        "wrong balance": list(wrong_balances(stored)),
        "read, but not committed": Counter(watched) - Counter(stored),
        "skipped by a reader": Counter(stored) - Counter(watched),
    }
    return {kind: list(examples) for kind, examples in found.items() if examples}
