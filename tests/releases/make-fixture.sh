#!/usr/bin/env bash
# Has a release store every kind of state, and keeps that here with what the release says of it. Every later release must
# open it. Run this once for each format level, and never replace the fixture of a release.
#
#   tests/releases/make-fixture.sh COMMIT
#
# It needs the packages of tests/kafka/requirements.txt. RANGELOG_BINARY names a build of that commit, to save making one.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
commit=${1:?name the commit of the release}
rangelog=${RANGELOG_BINARY:-$("$here/build.sh" "$commit")}
version=$("$rangelog" --version)
fixture=$here/${version#rangelog }
[ ! -e "$fixture" ] || { echo "error: $fixture exists; delete it only if that version was never released" >&2 && exit 1; }
work=$(mktemp -d)
node=''
trap '[ -z "$node" ] || kill -KILL "$node"; rm -rf "$work"' EXIT
cd "$work"

start() {
    : >said
    RANGELOG_LOG=warn "$rangelog" serve --data-dir "$1" --listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --http-listen off \
        --kafka-listen 127.0.0.1:0 --set disk.min_free=1MiB >said &
    node=$!
    until grep -q 'is ready' said; do kill -0 "$node" && sleep 0.05 || exit 1; done
    RANGELOG_SERVER=$(sed -n 's/.*gRPC \([0-9.:]*\).*/\1/p' said)
    KAFKA_BOOTSTRAP=$(sed -n 's/.*Kafka \([0-9.:]*\).*/\1/p' said)
    export RANGELOG_SERVER KAFKA_BOOTSTRAP
}

stop() {
    kill "-$1" "$node"
    wait "$node" || true
    node=''
}

kafka() { python3 -B "$here/kafka_side.py" "$@"; }
field() { sed -n "\$s/.*\"$1\":\"\([^\"]*\)\".*/\1/p"; }
keyed() { seq "$1" "$2" | sed 's/.*/{"key":"key &","value":"native &"}/'; }

# Notes a command with what it prints. The test runs them again in this order, and compares.
expect() {
    local file
    printf -v file expected/%02d $((++noted))
    { echo "$*" && if [ "$1" = kafka ]; then "$@"; else "$rangelog" "$@"; fi; } >"$file"
}

start data
forever='--set=retention.ms=-1'
"$rangelog" topic create orders --ranges 2 $forever --set segment.bytes=64KiB
"$rangelog" topic create payments --ranges 2 $forever
"$rangelog" topic create bulk $forever
"$rangelog" topic create deleted
for round in 1 2 3; do seq -f "$round-%0300g" 150 | "$rangelog" produce orders --range 0; done
# Enough for the segment to have an index file.
seq -f %09999g 120 | "$rangelog" produce bulk
echo '{"key":"k","value_base64":"/wA=","headers":[["h",null]],"timestamp":1}' |
    "$rangelog" produce orders --range 1 --format json
for codec in gzip snappy lz4 zstd; do seq -f "$codec-%0100g" 5 | "$rangelog" produce orders --range 1 --compression $codec; done
"$rangelog" topic trim orders --range 0 --before 10
"$rangelog" consume orders --group billing --count 200 >/dev/null

# An elastic topic whose ranges are 0, split into 1 and 2, of which 1 is split into 3 and 4, which are merged into 5.
"$rangelog" topic create clicks --elastic $forever --set split.bytes_per_second=-1 --set kafka.partitions=8
keyed 1 20 | "$rangelog" produce clicks --format json
"$rangelog" topic split clicks --range 0
kafka write
"$rangelog" topic split clicks --range 1
keyed 1 20 | "$rangelog" produce clicks --format json
"$rangelog" topic merge clicks --range 3
keyed 1 20 | "$rangelog" produce clicks --format json
"$rangelog" consume clicks --group reports --count 30 >/dev/null

# Queues with finished records, a dead letter, and leases that are still open.
"$rangelog" queue take workers bulk --count 3 --ack >/dev/null
"$rangelog" topic create jobs $forever --set queue.max_attempts=1
printf '{"key":"%s","value":"%s"}\n' a poison b leased b waiting c finished d fresh | "$rangelog" produce jobs --format json
"$rangelog" queue nack "$("$rangelog" queue take mailers jobs --ordered | field receipt)"
receipt=$("$rangelog" queue take mailers jobs --lease 12h | field receipt)
"$rangelog" queue take mailers jobs --ack >/dev/null
"$rangelog" consume jobs.dead-letter --follow --wait-for-topic --count 1 >/dev/null
"$rangelog" topic alter jobs.dead-letter $forever

echo 'a fixture password' | "$rangelog" user add admin --administrator
echo 'a fixture password' | "$rangelog" user add billing
"$rangelog" acl grant billing --read --topic orders --group-prefix bill
# Enough changes for Raft to take a snapshot.
seq 1030 | xargs -P 2 -I {} "$rangelog" topic alter deleted --set retention.ms={}d >/dev/null
"$rangelog" topic delete deleted
stop TERM

start data
"$rangelog" topic export orders orders.export
after_three() { "$rangelog" consume "$@" --count 3 --format json | field cursor; }
range_cursor=$(after_three orders --range 1)
topic_cursor=$(after_three bulk --range 0 --offset 110)
elastic_cursor=$("$rangelog" consume clicks --count 50 --format json | field cursor)
fixed_cursor=$(after_three jobs)
"$rangelog" acl grant billing --write --topic bulk
echo 'only in the journal' | "$rangelog" produce orders --range 1
stop KILL

# The release is asked about a copy, since some questions change what it holds.
cp -R data copy
start copy
mkdir expected
noted=0
expect user list --json
expect topic list --json
expect group list --json
for group in billing reports audit workers mailers; do expect group describe $group --json; done
for range in 0 1; do expect consume orders --range $range --format json; done
for range in 0 1 2 3 4 5; do expect consume clicks --range $range --format json; done
expect consume jobs.dead-letter --format json
expect consume orders --range 1 --from "$range_cursor" --format json
expect consume bulk --range 0 --from "$topic_cursor" --format json
expect consume jobs --from "$fixed_cursor" --format json
expect consume clicks --from "$elastic_cursor" --format json
expect kafka show
expect consume clicks --group reports --format json
expect kafka retry
expect queue take mailers jobs --count 5 --ack
expect queue ack "$receipt"
expect queue take mailers jobs --count 5 --ack
expect group delete billing --json
expect topic import orders.export --name restored --json
for range in 0 1; do expect consume restored --range $range --format json; done
expect group describe billing --json
stop TERM

mkdir "$fixture"
tar --sparse --owner=0 --group=0 --numeric-owner -czf "$fixture/stored.tar.gz" data orders.export expected

# What the release's nodes can say to each other, against which the simulation checks all that an old node is sent.
git -C "$here/../.." archive "$commit" peer | tar -x
(cd peer/proto && python3 -m grpc_tools.protoc -I . --descriptor_set_out="$fixture/peers.binpb" ./*.proto)
sed -n 's/^ *\([0-9]*\): \([A-Za-z]*\) -> \([A-Za-z]*\) on .*/\1 \2 \3/p' peer/src/messages/*.rs | sort -n >"$fixture/calls.txt"
echo "Wrote $fixture"
