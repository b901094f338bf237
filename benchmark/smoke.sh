#!/usr/bin/env bash
# Runs the benchmarks at sizes that measure nothing, to show that they still work: each starts its nodes, and fails
# unless it reads back all that was acknowledged. A missed target is no failure, so a slow machine passes.
set -euo pipefail

bench=${1:?usage: $0 PATH-OF-RANGELOG-BENCH}

run() {
    echo "rangelog-bench $*"
    "$bench" "$@" --dir "$(dirname "$bench")" >/dev/null
}

run produce --nodes 3 --producers 4 --duration 200ms
run consume --nodes 1 --bytes 1MiB --record-bytes 1KiB
run latency --nodes 3 --rates 100 --duration 200ms
run reconcile --only cycle,baseline,probe --primaries healthy,frozen --ranges 10 --duration 200ms
run failover --only faults,restart --faults kill --ranges 6 --trials 1 --restart-bytes 1MiB
run queue --workers 4 --take 2 --records 200 --no-nats
run elastic --step 100ms --splits 2 --repeats 1 --peak 1MiB
run partitions --nodes 1 --bytes 1MiB --duration 1ms --repeats 1
run scale --beside 20x2 --busy 4 --duration 50ms --repeats 1
run compare --only batched,tail,backlog --systems grpc,kafka --warm-up 1ms --duration 100ms --repeats 1 --backlog 1MiB
run tier --bytes 1MiB --repeats 1
