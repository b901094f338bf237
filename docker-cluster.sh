#!/usr/bin/env bash
# Runs a Rangelog cluster in Docker, and does harm to it on request. Needs only bash 3.2 and Docker (and on Linux, cargo).
#
# Each node is on two networks. Peers know it only by its name on the first, and its ports are published through the
# second, so a node that is cut off from its peers can still be asked what it makes of that.
set -euo pipefail

usage() {
    cat <<'EOF'
Usage: ./docker-cluster.sh VERB

  up [N]             build the image, start N nodes (3, or as many as before) and wait until they are ready
  status             show each node's state and addresses
  logs [NODE]        show one node's log, or every node's
  cli ARGS...        run `rangelog ARGS...` against the cluster, with this standard input and directory
  bench ARGS...      run `rangelog-bench ARGS...` against the cluster
  kill NODE          end a node with SIGKILL         start NODE     start it again
  pause NODE         freeze a node                   resume NODE    thaw it
  isolate NODE       cut a node off from its peers   heal NODE      connect it again
  down [--volumes]   remove the containers and networks; with --volumes, the data and the image too
  image              only build the image

Variables:
  RANGELOG_PORT_OFFSET     added to every port: node N has gRPC on 7390 + 10N, HTTP on 7392 + 10N, Kafka on 9091 + N
  RANGELOG_CLUSTER_NAME    names the image, containers, networks and volumes (rangelog)
  RANGELOG_BINARY          a Linux `rangelog` to use in place of a release build
  RANGELOG_BENCH_BINARY    a `rangelog-bench` to go with it (the one beside it, if there is one)
  RANGELOG_BUILDER_IMAGE   what builds the binaries when this host is not Linux (rust:1.95)
EOF
}

readonly MAX_NODES=16
readonly READY_SECONDS=120

source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cluster=${RANGELOG_CLUSTER_NAME:-rangelog}
image=$cluster:local
label=rangelog.cluster=$cluster

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

wrong_call() {
    printf 'error: %s\nRun %s --help for the verbs.\n' "$*" "$0" >&2
    exit 2
}

need_docker() {
    command -v docker >/dev/null || fail "Docker is not installed; install it, or run 'cargo run --release --bin rangelog -- dev'"
    docker version >/dev/null 2>&1 || fail "Docker does not answer; start it, and check that 'docker version' works for this user"
}

# --- The image ---

# Copies a program to its place under a root, with the libraries that it loads.
stage_program() {
    local root=$1 program=$2 name=$3 library
    [[ -f $program && -x $program ]] || fail "$program is not a program; name a Linux build of $name"
    cp "$program" "$root/bin/$name"
    chmod 755 "$root/bin/$name"
    # ldd fails on a static binary, which needs nothing.
    { ldd "$program" 2>/dev/null || true; } | sed -n 's|^[^/]*\(/.*\) (0x.*|\1|p' | while IFS= read -r library; do
        mkdir -p "$root$(dirname "$library")"
        cp -L "$library" "$root$library"
    done
}

# Lays out the image's files under a directory. Runs on Linux: on this host, or in the builder image.
stage() {
    local root=$1 binary=${RANGELOG_BINARY:-} bench target
    if [ -z "$binary" ]; then
        command -v cargo >/dev/null || fail "cargo is not installed; install Rust, or name a binary in RANGELOG_BINARY"
        (cd "$source_dir" && cargo build --profile dist --locked)
        target=$(cd "$source_dir" && cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
        binary=$target/dist/rangelog
    fi
    bench=${RANGELOG_BENCH_BINARY:-$(dirname "$binary")/rangelog-bench}
    umask 022
    mkdir -p "$root/bin" "$root/etc"
    echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
    stage_program "$root" "$binary" rangelog
    if [ -n "${RANGELOG_BENCH_BINARY:-}" ] || [ -e "$bench" ]; then stage_program "$root" "$bench" rangelog-bench; fi
}

build_image() (
    context=$(mktemp -d)
    trap 'rm -rf "$context"' EXIT
    mkdir "$context/data"
    if [ "$(uname -s)" = Linux ] || [ -n "${RANGELOG_BINARY:-}" ]; then
        stage "$context/root"
    else
        docker volume create --label "$label" "$cluster-build" >/dev/null
        mkdir -m 755 "$context/root"
        docker run --rm --volume "$source_dir:/source:ro" --volume "$cluster-build:/build" \
            --env CARGO_TARGET_DIR=/build/target --env CARGO_HOME=/build/cargo "${RANGELOG_BUILDER_IMAGE:-rust:1.95}" \
            bash -c '. /source/docker-cluster.sh && stage /staged >&2 && tar -C /staged -c .' | tar -C "$context/root" -xpf -
    fi
    cat >"$context/Dockerfile" <<EOF
FROM scratch
LABEL $label
COPY root /
COPY --chown=65532:65532 data /data
COPY --chown=65532:65532 data /tier
USER 65532:65532
ENV RANGELOG_DATA_DIR=/data RANGELOG_LISTEN=0.0.0.0:7400 RANGELOG_PEER_LISTEN=0.0.0.0:7401 RANGELOG_HTTP_LISTEN=0.0.0.0:7402
ENV RANGELOG_KAFKA_LISTEN=0.0.0.0:9092
ENTRYPOINT ["/bin/rangelog"]
EOF
    docker build --quiet --force-rm --tag "$image" "$context" >/dev/null 2>"$context/errors" ||
        fail "Docker could not build the image: $(cat "$context/errors")"
    echo "Built the image $image."
)

# --- What exists ---

nodes() {
    docker ps --all --filter "label=$label" --filter label=rangelog.node --format '{{.Label "rangelog.node"}}' | sort -n
}

need_nodes() {
    [ -n "$(nodes)" ] || fail "the cluster $cluster is not up; run $0 up"
}

# Checks that the arguments name one node.
need_node() {
    [ $# -eq 1 ] || wrong_call "name one node by its number, such as 2"
    need_nodes
    nodes | grep -Fx -- "$1" >/dev/null || wrong_call "there is no node '$1'; the nodes are $(nodes | xargs)"
}

# Checks that nothing listens on a port, unless it is one of this cluster's nodes.
need_port() {
    case $(docker ps --filter "label=$label" --format '{{.Ports}}') in *":$1->"*) return ;; esac
    if (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; then
        fail "port $1 is in use; stop the program that has it, or move the cluster's ports with RANGELOG_PORT_OFFSET"
    fi
}

# The highest node that has a volume, or 0.
last_node_with_data() {
    { echo 0 && docker volume ls --filter "label=$label" --format '{{.Label "rangelog.node"}}'; } | sort -n | tail -n 1
}

inspect() { docker container inspect --format "$2" "$cluster-node$1"; }
state() { inspect "$1" '{{.State.Status}}'; }
host_port() { inspect "$1" "{{(index (index .HostConfig.PortBindings \"$2/tcp\") 0).HostPort}}"; }
is_connected() { [ -n "$(inspect "$1" "{{if index .NetworkSettings.Networks \"$cluster-peers\"}}yes{{end}}")" ]; }

# The nodes' addresses, as seen from this host or from a container, for gRPC unless another port is given.
servers() {
    local node list='' port=${2:-7400}
    for node in $(nodes); do
        if [ "$1" = host ]; then list=$list,127.0.0.1:$(host_port "$node" "$port"); else list=$list,$cluster-node$node:$port; fi
    done
    echo "${list#,}"
}

# What a node's /readyz says: "ready", or why not.
readiness() {
    local port answer
    port=$(host_port "$1" 7402)
    answer=$(
        exec 2>/dev/null
        exec 3<>"/dev/tcp/127.0.0.1/$port"
        printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3
        while IFS= read -r -t 2 line <&3; do printf '%s\n' "$line"; done | tail -n 1
    ) || true
    echo "${answer:-no answer}"
}

wait_until_ready() {
    local node=$1 deadline=$((SECONDS + READY_SECONDS)) reason
    until reason=$(readiness "$node") && [ "$reason" = ready ]; do
        if [ "$(state "$node")" != running ]; then
            docker logs --tail 10 "$cluster-node$node" >&2
            fail "node $node stopped; its last words are above"
        fi
        [ $SECONDS -lt $deadline ] || fail "node $node is not ready after ${READY_SECONDS}s: $reason; see $0 logs $node"
        sleep 0.2
    done
}

# --- Verbs ---

connect() { docker network connect --alias "peer$1" "$cluster-peers" "$cluster-node$1"; }

create_node() {
    local node=$1 offset=$2 peers=$3
    local grpc=$((7390 + 10 * node + offset)) http=$((7392 + 10 * node + offset)) kafka=$((9091 + node + offset))
    docker volume create --label "$label" --label "rangelog.node=$node" "$cluster-data$node" >/dev/null
    docker volume create --label "$label" "$cluster-tier" >/dev/null
    # The networks are private and the ports are on loopback, so the nodes need no passwords or certificates.
    # With no outer name server, looking up a peer that is gone fails at once.
    docker create --name "$cluster-node$node" --label "$label" --label "rangelog.node=$node" \
        --network "$cluster-clients" --dns 127.0.0.1 --dns-search . --volume "$cluster-data$node:/data" \
        --volume "$cluster-tier:/tier" --env RANGELOG_TIER_URL=file:///tier \
        --publish "127.0.0.1:$grpc:7400" --publish "127.0.0.1:$http:7402" --publish "127.0.0.1:$kafka:19092" "$image" \
        serve --insecure --node-id "$node" --peers "$peers" --peer-advertise "peer$node:7401" --advertise "127.0.0.1:$grpc" \
        --kafka-listen containers=0.0.0.0:9092 --kafka-advertise "containers=$cluster-node$node:9092" \
        --kafka-listen host=0.0.0.0:19092 --kafka-advertise "host=127.0.0.1:$kafka" \
        >/dev/null 2>&1 || fail "cannot create the container $cluster-node$node; if that name is taken, set RANGELOG_CLUSTER_NAME"
    connect "$node"
}

start_node() {
    local said
    said=$(docker start "$cluster-node$1" 2>&1) || fail "Docker could not start node $1: $said"
}

remove_containers() {
    local containers
    containers=$(docker ps --all --quiet --filter "label=$label")
    [ -n "$containers" ] || return 0
    # A node that is killed loses nothing, and nodes that all leave at once have nobody to hand over to.
    echo "$containers" | xargs docker rm --force >/dev/null
}

up() {
    [ $# -le 1 ] || wrong_call "up takes only the number of nodes"
    local offset=${RANGELOG_PORT_OFFSET:-0} before count node peers='' number='^(0|-?[1-9][0-9]{0,4})$'
    before=$(last_node_with_data)
    count=${1:-$((before > 0 ? before : 3))}
    [[ $count =~ $number && $count -ge 1 && $count -le $MAX_NODES ]] ||
        wrong_call "'$count' is not a number of nodes; use 1 to $MAX_NODES"
    [[ $offset =~ $number && $offset -gt -7400 && $offset -le $((65535 - 9091 - count)) ]] ||
        fail "RANGELOG_PORT_OFFSET is '$offset'; use a whole number that keeps the ports within 1 to 65535, such as 100"
    [ "$count" -ge "$before" ] ||
        fail "the cluster's data is on $before nodes; run '$0 up $before', or erase it with '$0 down --volumes'"

    for node in $(seq "$count"); do
        need_port $((7390 + 10 * node + offset))
        need_port $((7392 + 10 * node + offset))
        need_port $((9091 + node + offset))
    done

    build_image
    remove_containers
    docker network inspect "$cluster-peers" >/dev/null 2>&1 ||
        docker network create --label "$label" --internal "$cluster-peers" >/dev/null
    docker network inspect "$cluster-clients" >/dev/null 2>&1 ||
        docker network create --label "$label" "$cluster-clients" >/dev/null
    for node in $(seq "$count"); do peers=$peers,$node=peer$node:7401; done
    for node in $(seq "$count"); do create_node "$node" "$offset" "${peers#,}"; done
    for node in $(seq "$count"); do start_node "$node"; done
    for node in $(seq "$count"); do wait_until_ready "$node"; done

    echo
    status
    local me=$0
    [ "$cluster" = rangelog ] || me="RANGELOG_CLUSTER_NAME=$cluster $0"
    cat <<EOF

The cluster is ready. Try:

  $me cli topic create orders --ranges 3
  echo hello | $me cli produce orders
  $me kill $count
  $me cli consume orders
  $me start $count
  $me cli cluster status
  $me down --volumes

Programs on this host reach it with RANGELOG_SERVER=$(servers host)
Kafka clients on this host reach it at $(servers host 19092)
and those in containers on the network $cluster-clients at $(servers container 9092)
EOF
}

status() {
    local node said format='%-5s %-16s %-16s %-23s %s\n'
    need_nodes
    # shellcheck disable=SC2059
    printf "$format" NODE GRPC KAFKA HTTP STATE
    for node in $(nodes); do
        said=$(state "$node")
        if [ "$said" = running ]; then said=$(readiness "$node"); fi
        is_connected "$node" || said="isolated, $said"
        # shellcheck disable=SC2059
        printf "$format" "$node" "127.0.0.1:$(host_port "$node" 7400)" "127.0.0.1:$(host_port "$node" 19092)" \
            "http://127.0.0.1:$(host_port "$node" 7402)" "$said"
    done
}

logs() {
    local node
    if [ $# -gt 0 ]; then
        need_node "$@"
        docker logs "$cluster-node$1" 2>&1
    else
        need_nodes
        for node in $(nodes); do
            docker logs --timestamps "$cluster-node$node" 2>&1 | sed "s/ / node$node | /"
        done | sort -s -k1,1 | cut -d' ' -f2-
    fi
}

# Runs one of the image's programs beside the cluster, as this user and in this directory.
run_beside() {
    local program=$1 terminal=--tty=false quote='"' here
    shift
    # Docker reads a mount as a line of CSV.
    here="type=bind,${quote}source=${PWD//$quote/$quote$quote}$quote,target=/work"
    # A terminal would mangle piped bytes, so there is one only when nothing is piped.
    if [ -t 0 ] && [ -t 1 ] && [ -t 2 ]; then terminal=--tty; fi
    exec docker run --rm --interactive "$terminal" --init --log-driver none --network "$cluster-clients" \
        --user "$(id -u):$(id -g)" --mount "$here" --workdir /work \
        --env "RANGELOG_SERVER=$(servers container)" --entrypoint "/bin/$program" "$image" "$@"
}

bench() {
    need_nodes
    docker cp "$cluster-node$(nodes | sed -n 1p):/bin/rangelog-bench" - >/dev/null 2>&1 ||
        fail "the image has no rangelog-bench; run up again without RANGELOG_BINARY, or with RANGELOG_BENCH_BINARY"
    if [ $# -eq 0 ]; then run_beside rangelog-bench --help; fi
    run_beside rangelog-bench "$@" --server "$(servers container)"
}

# Does one thing to one node, unless it is so already.
change() {
    local verb=$1 node
    shift
    need_node "$@"
    node=$1
    case $verb:$(state "$node") in
        kill:running | kill:paused) docker kill "$cluster-node$node" >/dev/null && docker wait "$cluster-node$node" >/dev/null ;;
        start:exited | start:created) start_node "$node" ;;
        start:paused | resume:paused) docker unpause "$cluster-node$node" >/dev/null ;;
        pause:running) docker pause "$cluster-node$node" >/dev/null ;;
        pause:exited | resume:exited) fail "node $node is not running; run $0 start $node" ;;
        isolate:*) if is_connected "$node"; then docker network disconnect "$cluster-peers" "$cluster-node$node"; fi ;;
        heal:*) is_connected "$node" || connect "$node" ;;
    esac
    echo "Node $node: $(state "$node")$(is_connected "$node" || echo ', and cut off from its peers')."
}

down() {
    local name
    [ $# -eq 0 ] || [ "$*" = --volumes ] || wrong_call "down takes only --volumes"
    remove_containers
    for name in $(docker network ls --quiet --filter "label=$label"); do docker network rm "$name" >/dev/null; done
    if [ $# -eq 0 ]; then
        echo "The cluster is down. Its data is kept for the next up; down --volumes erases it."
        return
    fi
    for name in $(docker volume ls --quiet --filter "label=$label"); do docker volume rm "$name" >/dev/null; done
    for name in $(docker images --quiet --filter "label=$label"); do docker rmi "$name" >/dev/null; done
    echo "The cluster is down, and its data is erased."
}

main() {
    local verb=${1:-} name='^[a-z0-9]+([-_][a-z0-9]+)*$'
    case $verb in
        -h | --help | help) usage && exit ;;
        up | status | logs | cli | bench | kill | start | pause | resume | isolate | heal | down | image) shift ;;
        '') usage >&2 && exit 2 ;;
        *) wrong_call "there is no verb '$verb'" ;;
    esac
    [[ $cluster =~ $name && ${#cluster} -le 48 ]] ||
        fail "RANGELOG_CLUSTER_NAME is '$cluster'; use up to 48 lower-case letters and digits, joined by '-' or '_'"
    case $verb in status | image) [ $# -eq 0 ] || wrong_call "$verb takes no arguments" ;; esac
    need_docker
    case $verb in
        up | status | logs | bench | down) "$verb" "$@" ;;
        image) build_image ;;
        cli) need_nodes && run_beside rangelog "$@" ;;
        *) change "$verb" "$@" ;;
    esac
}

# The builder image sources this file for `stage`.
if [ "${BASH_SOURCE[0]}" = "$0" ]; then main "$@"; fi
