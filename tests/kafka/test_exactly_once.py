"""Four jobs book each transfer exactly once through faults. They share one cluster, so each fault is paid for once.

`--soak-minutes` makes it go on, with longer faults and full disks. `--client` picks jobs; Kafka Streams is `java-4.4`.
"""

import contextlib
import os
import random
import time

import pytest

from bank import audit
from bank.audit import Entry, Transfer
from bank.job import COMMANDS
from bank.ordeal import Ordeal
from harness import java, rangelog
from harness.machines import can_isolate, isolated
from harness.soak import LONG, SHORT
from harness.topics import FIXED, KINDS


def test_each_transfer_is_booked_once_though_nodes_and_instances_fail(own_cluster, pytestconfig):
    if not can_isolate() and os.environ.get("CI") != "true":
        pytest.skip("it needs root and iproute2; `unshare --map-root-user` gives the first")
    clients = pytestconfig.getoption("--client") or list(COMMANDS)
    jobs = [it for it in COMMANDS if ("java-4.4" if it == "streams" else it) in clients]
    if not jobs:
        pytest.skip("none of the clients that were asked for has a job")
    minutes = pytestconfig.getoption("--soak-minutes")
    seed = pytestconfig.getoption("--soak-seed")
    draw = random.Random(seed)
    cluster = own_cluster(3, rangelog={"insecure": "true"})
    wanted = [FIXED] if cluster.broker == "kafka" else pytestconfig.getoption("--topics") or KINDS
    # The kinds of topic take turns, and the next seed gives each job the other kind.
    kinds = {job: wanted[turn % len(wanted)] for turn, job in enumerate(jobs, seed)}
    # Nothing can be fetched from inside the namespaces.
    (java.class_archive if cluster.broker == "kafka" else rangelog.program)()
    for job in jobs:
        COMMANDS[job]()

    def run():
        with contextlib.ExitStack() as cleanup:
            ordeal = Ordeal(cluster, LONG if minutes else SHORT, cleanup)
            ordeal.start(kinds)
            end = time.monotonic() + 60 * (minutes or 0)
            ordeal.run_round(draw, fills_disks=bool(minutes))
            while time.monotonic() < end:
                ordeal.run_round(draw, fills_disks=True)
            return ordeal.finish()

    outcomes = isolated(run)

    print(*(it.summary for it in outcomes.values()), sep="\n")
    found = {(job, kind): (len(it), it[:5]) for job in jobs for kind, it in outcomes[job].anomalies.items()}
    assert found == {}
    assert [job for job in jobs if not outcomes[job].aborted_entries] == [], "no fault struck inside a transaction"


TRANSFERS = [Transfer(0, "a", "b", 5), Transfer(1, "b", "a", 5)]
SOUND = [Entry("a", 0, -5, -5), Entry("b", 0, 5, 5), Entry("b", 1, -5, 0), Entry("a", 1, 5, 0)]
PLAIN = audit.due(TRANSFERS)
# The entries that are stored, those that were watched, and what is wrong with them.
HISTORIES = {
    "sound": (SOUND, SOUND, []),
    "torn": (PLAIN[1:], PLAIN[1:], ["lost", "wrong total"]),
    "doubled with the totals right": (PLAIN * 2, PLAIN * 2, ["booked twice"]),
    "invented": ([*PLAIN, Entry("c", 2, 0)], [*PLAIN, Entry("c", 2, 0)], ["of no transfer"]),
    "state that was not rolled back": (SOUND[::-1], SOUND, ["wrong balance"]),
    "aborted read": (PLAIN, PLAIN + PLAIN[:1], ["read, but not committed"]),
    "hidden for a while": (PLAIN, PLAIN[1:], ["skipped by a reader"]),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_the_audit_finds_just_what_is_wrong(history):
    stored, watched, wrong = HISTORIES[history]
    assert list(audit.anomalies(TRANSFERS, stored, watched)) == wrong
