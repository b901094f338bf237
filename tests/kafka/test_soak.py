"""Every client loses nothing through faults. They all work on one cluster, so that each fault is paid for once."""

import contextlib
import os
import random
import time

import pytest

from harness import drivers, java, rangelog
from harness.machines import can_isolate, isolated
from harness.soak import LONG, SHORT, Soak
from harness.topics import ELASTIC, FIXED, KINDS

SIZES = [3, 5]


@pytest.mark.parametrize("nodes", SIZES)
def test_what_a_client_called_delivered_is_stored_and_read_by_its_group(own_cluster, nodes, pytestconfig):
    if not can_isolate() and os.environ.get("CI") != "true":
        pytest.skip("the soak needs root and iproute2; `unshare --map-root-user` gives the first")
    minutes = pytestconfig.getoption("--soak-minutes")
    draw = random.Random(f"{pytestconfig.getoption('--soak-seed')} {nodes}")
    cluster = own_cluster(nodes, rangelog={"insecure": "true"})
    clients = pytestconfig.getoption("--client") or drivers.CLIENTS
    wanted = [FIXED] if cluster.broker == "kafka" else pytestconfig.getoption("--topics") or KINDS
    # The kinds of topic take turns, so that each cluster has both and each client meets both.
    kinds = {client: wanted[turn % len(wanted)] for turn, client in enumerate(clients, SIZES.index(nodes))}
    # Nothing can be fetched from inside the namespaces.
    (java.jars if cluster.broker == "kafka" else rangelog.program)()
    for client in clients:
        drivers.command(client)

    def run():
        with contextlib.ExitStack() as cleanup:
            soak = Soak(cluster, LONG if minutes else SHORT, cleanup)
            soak.start(kinds)
            end = time.monotonic() + 60 * (minutes or 0)
            soak.run_round(draw)
            while time.monotonic() < end:
                soak.run_round(draw)
            ledgers = soak.finish()
            print(*(summary(load, kinds[load.client], ledgers[load.client]) for load in soak.loads), sep="\n")
            print(f"splits and merges of each elastic topic: {soak.topics[ELASTIC].changes()}")
            return ledgers

    found = {client: ledger.anomalies() for client, ledger in isolated(run).items()}

    shown = {f"{client}: {kind}": (len(it), it[:5]) for client in found for kind, it in found[client].items()}
    assert shown == {}


def summary(load, kind, ledger):
    failed = sum(len(driver.failed) for driver in load.drivers)
    longest_delivery = max(driver.longest_delivery for driver in load.drivers)
    return (
        f"{load.client}, {kind}: {len(ledger.delivered)} delivered, {failed} failed, "
        f"{len(ledger.doubled())} stored twice, "
        f"{len(ledger.readings) - len(ledger.stored)} read twice; the slowest delivery took {longest_delivery:.1f} s, "
        f"and the slowest recovery {load.longest_recovery:.1f} s"
    )
