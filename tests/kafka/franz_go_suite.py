#!/usr/bin/env python3
"""Runs franz-go's own tests against a new cluster, and counts how they end.

It exits with 1 if a test fails that needs nothing that the broker lacks, or if one of transactions is skipped.

The tests are those in its files that use a broker. They come with the Go module, and are not kept here. Each runs in
a process of its own, so that one that hangs or panics takes no other with it.
"""

import argparse
import collections
import contextlib
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.builds import CASES, TARGET, built
from harness.cluster import environment
from harness.plugin import BROKERS, CALM

MODULE = CASES / "go"
PACKAGE = "github.com/twmb/franz-go/pkg/kgo"
USES_A_BROKER = re.compile(r"\b(newTestClient|tmpTopic\w*)\(")
# These need no broker, and dial a port that is not the cluster's.
LEFT_OUT = {"TestGuardSessionChangeAfterClose", "TestMetadataErrReachesPolls"}
# What Rangelog lacks for these. Every other test must pass or be skipped.
LACKING = {
    "Test848RegexBrokerResolves": "the topic __consumer_offsets",
    "TestConsumeRegex": "the topic __consumer_offsets",
    "TestConsumeRegexShareSkipsInternal": "the topic __consumer_offsets",
}
OF_TRANSACTIONS = {"TestTxnEtl"}
OUTCOMES = {"PASS": "passed", "FAIL": "failed", "SKIP": "skipped"}
TESTS_AT_ONCE = 4


def go(*args: object) -> str:
    return subprocess.run(["go", *map(str, args)], cwd=MODULE, check=True, stdout=subprocess.PIPE, text=True).stdout


def compiled() -> Path:
    folder = built("franz-go-suite", [MODULE / "go.sum"], lambda it: go("test", "-c", "-o", it / "kgo.test", PACKAGE))
    return folder / "kgo.test"


def test_names() -> list[str]:
    sources = (file.read_text() for file in Path(go("list", "-f", "{{.Dir}}", PACKAGE).strip()).glob("*_test.go"))
    text = "".join(filter(USES_A_BROKER.search, sources))
    return sorted(set(re.findall(r"(?m)^func (Test\w+)\(\w+ \*testing\.T\)", text)) - LEFT_OUT)


def run(command: list[str], name: str, variables: dict[str, str], log: Path) -> str:
    """Prints and returns how a test ended. With no verdict of its own, it panicked or ran out of time."""
    with open(log, "wb") as output:
        subprocess.run([*command, f"-test.run=^{name}$"], env=variables, stdout=output, stderr=output)
    printed = log.read_text(errors="replace")
    verdict = re.search(rf"(?m)^--- (\w+): {name} ", printed)
    outcome = OUTCOMES[verdict[1] if verdict else "FAIL"]
    failed_parts = re.findall(rf"--- FAIL: {name}/(\S+)", printed)
    print(f"{outcome:8}{name}", *failed_parts, flush=True)
    return outcome


def is_expected(broker: str, name: str, outcome: str) -> bool:
    if outcome == "failed":
        return broker == "rangelog" and name in LACKING
    return outcome == "passed" or name not in OF_TRANSACTIONS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the tests to run; all by default")
    parser.add_argument("--broker", choices=list(BROKERS), default="rangelog")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--records", type=int, default=5000, help="how many each of the large tests sends")
    parser.add_argument("--seconds", type=int, default=300, help="after which a test has failed")
    options = parser.parse_args()

    command = [str(compiled()), "-test.v", f"-test.timeout={options.seconds}s", "-test.parallel=4"]
    logs = TARGET / "kafka" / f"franz-go-suite-on-{options.broker}"
    logs.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        contextlib.closing(BROKERS[options.broker](Path(home), options.nodes, False, CALM[options.broker])) as cluster,
        ThreadPoolExecutor(TESTS_AT_ONCE) as pool,
    ):
        cluster.start(cluster.nodes)
        variables = environment() | {
            "KGO_SEEDS": cluster.bootstrap,
            "KGO_TEST_RF": str(min(3, options.nodes)),
            "KGO_TEST_RECORDS": str(options.records),
        }
        names = options.names or test_names()
        outcomes = dict(zip(names, pool.map(lambda name: run(command, name, variables, logs / f"{name}.log"), names)))
        cluster.check_running()
    counts = collections.Counter(outcomes.values())
    print(f"{options.broker}:", ", ".join(f"{counts[it]} {it}" for it in OUTCOMES.values()) + f". Logs are in {logs}")
    unexpected = [name for name, outcome in outcomes.items() if not is_expected(options.broker, name, outcome)]
    if unexpected:
        print("These should have passed:", *unexpected)
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())
