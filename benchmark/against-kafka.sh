#!/usr/bin/env bash
# Measures Rangelog beside Apache Kafka and NATS, prints the tables, and draws docs/compare.svg. It needs Java 17 or later,
# Maven and nats-server. Further arguments go to `rangelog-bench compare`.
set -euo pipefail
cd "$(dirname "$0")/.."

jars=$PWD/target/kafka/libs
mvn --quiet --batch-mode --file tests/kafka/java/kafka/pom.xml \
    org.apache.maven.plugins:maven-dependency-plugin:2.8:copy-dependencies -DoutputDirectory="$jars"
cargo build --locked --profile dist --package rangelog-bench
exec target/dist/rangelog-bench compare --kafka-libs "$jars" --dir target --svg docs/compare.svg \
    --only bulk,batched,single,wide,latency,delivery,tail,backlog,tools --warm-up 1s --duration 2s "$@"
