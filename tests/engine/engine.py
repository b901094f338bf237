"""Containers without Docker: each is a process in a network namespace and a root directory of its own.

A network is a bridge in a namespace of its own, and a container is joined to it by a veth pair. No namespace has a
route out. Every namespace's name starts with that of the engine's folder, so runs never meet.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import datetime
from pathlib import Path

FOLDER = Path(os.environ["STAND_IN_FOLDER"])
KINDS = ("container", "network", "volume", "image")
PATIENCE_SECONDS = 60


@contextlib.contextmanager
def locked_state():
    """All that exists, by kind and name. Changes are kept if the block ends well."""
    with open(FOLDER / "state.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        state = json.loads(file.read() or "null") or {kind: {} for kind in KINDS}
        yield state
        file.truncate(0)
        json.dump(state, file)


def find(state, kind, name):
    return state[kind].get(name) or sys.exit(f"No such {kind}: {name}")


def wait_for(name, is_reached):
    """The container, once it satisfies a condition."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with locked_state() as state:
            if is_reached(container := find(state, "container", name)):
                return container
        time.sleep(0.02)
    sys.exit(f"gave up waiting for the container {name}")


def path(kind, name):
    return FOLDER / f"{kind}-{name.replace(':', '-')}"


def namespace(kind, name):
    return f"{FOLDER.name}-{kind}-{name}"


def ip(*commands, inside=None):
    where = ["-netns", inside] if inside else []
    subprocess.run(["ip", *where, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


# --- Networks ---


def least_free(taken):
    return next(number for number in itertools.count(2) if number not in taken)


def add_network(state, name, labels):
    subnet = least_free([network["subnet"] for network in state["network"].values()])
    state["network"][name] = {"labels": labels, "subnet": subnet, "hosts": {}}
    ip(f"netns add {namespace('network', name)}")
    ip("link add name switch up type bridge", inside=namespace("network", name))


def address(state, network_name, name):
    network = state["network"][network_name]
    return f"10.0.{network['subnet']}.{network['hosts'][name]}"


def plug_in(state, network_name, name):
    """Gives a running container the lowest address that is free, as Docker does."""
    network = state["network"][network_name]
    host = network["hosts"][name] = least_free(network["hosts"].values())
    inner = namespace("container", name)
    link = f"eth{network['subnet']}"
    # The hardware address follows the IP address, so that no neighbour's cache is ever stale.
    peer = f"name {link} address 02:00:00:00:00:{host:02x} netns {inner}"
    ip(f"link add name port{host} up master switch type veth peer {peer}", inside=namespace("network", network_name))
    ip(f"address add {address(state, network_name, name)}/24 dev {link}", f"link set {link} up", inside=inner)
    publish_names(state)


def unplug(state, network_name, name):
    host = state["network"][network_name]["hosts"].pop(name)
    ip(f"link delete port{host}", inside=namespace("network", network_name))
    publish_names(state)


def publish_names(state):
    """Stands for Docker's name server: a container knows the names of those that share a network with it."""
    for name, container in state["container"].items():
        lines = [
            " ".join([address(state, network, other), other, *state["container"][other]["networks"][network]])
            for network in container["networks"]
            for other in state["network"][network]["hosts"]
        ]
        fresh = path("container", name) / "etc/hosts.new"
        fresh.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        fresh.replace(fresh.with_suffix(""))


# --- Containers ---


def start(name, is_attached):
    """Starts a container's supervisor, and returns it once the container has begun to run."""
    with locked_state() as state:
        container = find(state, "container", name)
        listeners = {inner: socket.create_server(tuple(outer)) for inner, outer in container["ports"].items()}
        ip(f"netns add {namespace('container', name)}")
        ip("link set lo up", inside=namespace("container", name))
        for network in container["networks"]:
            plug_in(state, network, name)
    # The sockets were made outside the namespace, and so go on listening there.
    descriptors = {inner: listener.fileno() for inner, listener in listeners.items()}
    enter = ["nsenter", f"--net=/run/netns/{namespace('container', name)}"]
    command = [*enter, sys.executable, "-BS", __file__, name, json.dumps(descriptors), json.dumps(is_attached)]
    streams = {} if is_attached else dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    supervisor = subprocess.Popen(command, pass_fds=descriptors.values(), **streams)
    wait_for(name, lambda it: it["runs"] > container["runs"])
    return supervisor


def confined(name, container, command):
    """Wraps a command so that it sees only the container's files, as the container's user."""
    root = path("container", name)
    mounts = [["--bind", "-o", "ro" if container["read_only"] else "rw", root, root]]
    mounts += [["--bind", source, f"{root}{target}"] for target, source in container["mounts"].items()]
    mounts += [["-t", "proc", "proc", root / "proc"]]
    user, group = container["user"].split(":")
    drop = [shutil.which("unshare"), f"--root={root}", f"--wd={container['workdir']}", f"-S{user}", f"-G{group}"]
    steps = [["mount", *mount] for mount in mounts] + [["exec", "env", "-i", *container["env"], *drop, *command]]
    return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]


def supervise(name, descriptors, is_attached):
    """Runs a container to its end, from inside its network namespace."""
    listeners = {int(inner): socket.socket(fileno=descriptor) for inner, descriptor in descriptors.items()}
    streams = {} if is_attached else {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with locked_state() as state:
        container = state["container"][name]
        child = subprocess.Popen(confined(name, container, container["command"]), **streams)
        container.update(status="running", pid=child.pid, runs=container["runs"] + 1)
        host = address(state, next(iter(container["networks"])), name)
    for port, listener in listeners.items():
        threading.Thread(target=forward, args=(listener, (host, port)), daemon=True).start()
    with open(path("log", name), "ab", buffering=0) as log:
        for line in child.stdout or []:
            log.write(f"{datetime.now().isoformat(timespec='microseconds')} ".encode() + line)
    # The child is not reaped before the state says so, or its id could be signalled after another process got it.
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    for listener in listeners.values():
        listener.shutdown(socket.SHUT_RDWR)
    with locked_state() as state:
        container = state["container"][name]
        for network in container["networks"]:
            unplug(state, network, name)
        ip(f"netns delete {namespace('container', name)}")
        code = child.wait()
        container.update(status="exited", pid=None, code=code if code >= 0 else 128 - code)


def forward(listener, target):
    """Stands for Docker's proxy of a published port."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def serve(outer):
        with contextlib.suppress(OSError), outer, socket.create_connection(target) as inner:
            for end in (outer, inner):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=copy, args=(outer, inner), daemon=True).start()
            copy(inner, outer)

    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


def remove(kind, name):
    if kind == "container":
        with locked_state() as state:
            if pid := find(state, kind, name)["pid"]:
                os.kill(pid, signal.SIGKILL)
        wait_for(name, lambda it: it["pid"] is None)
        path("log", name).unlink(missing_ok=True)
    with locked_state() as state:
        if find(state, kind, name).get("hosts"):
            sys.exit(f"the network {name} has active endpoints")
        del state[kind][name]
        if kind == "network":
            ip(f"netns delete {namespace(kind, name)}")
        else:
            shutil.rmtree(path(kind, name))


if __name__ == "__main__":
    supervise(sys.argv[1], *map(json.loads, sys.argv[2:]))
