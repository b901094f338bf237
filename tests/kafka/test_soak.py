"""Every client loses nothing through faults. They all work on one cluster, so that each fault is paid for once."""

import contextlib
import os
import random
import time

import pytest

from harness import drivers, java, rangelog
from harness.machines import can_isolate, isolated
from harness.soak import LONG, SHORT, Soak


@pytest.mark.parametrize("nodes", [3, 5])
def test_what_a_client_called_delivered_is_stored_and_read_by_its_group(own_cluster, nodes, pytestconfig):
    if not can_isolate() and os.environ.get("CI") != "true":
        pytest.skip("the soak needs root and iproute2; `unshare --map-root-user` gives the first")
    minutes = pytestconfig.getoption("--soak-minutes")
    draw = random.Random(f"{pytestconfig.getoption('--soak-seed')} {nodes}")
    cluster = own_cluster(nodes, rangelog={"insecure": "true"})
    clients = pytestconfig.getoption("--client") or drivers.CLIENTS
    # Nothing can be fetched from inside the namespaces.
    (java.jars if cluster.broker == "kafka" else rangelog.program)()
    for client in clients:
        drivers.command(client)

    def run():
        with contextlib.ExitStack() as cleanup:
            soak = Soak(cluster, LONG if minutes else SHORT, cleanup)
            soak.start(clients)
            end = time.monotonic() + 60 * (minutes or 0)
            soak.run_round(draw)
            while time.monotonic() < end:
                soak.run_round(draw)
            ledgers = soak.finish()
            print(*(summary(load, ledgers[load.client]) for load in soak.loads), sep="\n")
            return ledgers

    found = {client: ledger.anomalies() for client, ledger in isolated(run).items()}

    shown = {f"{client}: {kind}": (len(it), it[:5]) for client in found for kind, it in found[client].items()}
    assert shown == {}


def summary(load, ledger):
    failed = sum(len(driver.failed) for driver in load.drivers)
    longest_delivery = max(driver.longest_delivery for driver in load.drivers)
    return (
        f"{load.client}: {len(ledger.delivered)} delivered, {failed} failed, {len(ledger.doubled())} stored twice, "
        f"{len(ledger.readings) - len(ledger.stored)} read twice; the slowest delivery took {longest_delivery:.1f} s, "
        f"and the slowest recovery {load.longest_recovery:.1f} s"
    )
