#!/usr/bin/env -S python3 -BS
"""A stand-in for the `docker` command, which runs real processes. It needs root, iproute2 and util-linux.

It knows the verbs, options and formats that `docker-cluster.sh` and the tests use, and fails on any other, so a change
to the script cannot pass unexamined.
"""

import argparse
import csv
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import engine
from engine import find, locked_state, path


def parse(args, *names, flags="", values="", lists="", rest=False):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for options, how in [(flags, {"action": "store_true"}), (values, {}), (lists, {"action": "append", "default": []})]:
        for option in options.split():
            parser.add_argument(f"--{option}", **how)
    for name in names:
        parser.add_argument(name, nargs="+" if name == "names" else None)
    if rest:
        parser.add_argument("rest", nargs=argparse.REMAINDER)
    return parser.parse_args(args)


def daemon(_):
    """Waits for the end of its input, which also comes if the test is killed, and then removes all that exists."""
    sys.stdin.read()
    with locked_state() as state:
        existing = [(kind, name) for kind in engine.KINDS for name in state[kind]]
    for kind, name in existing:
        engine.remove(kind, name)
    # A start that was cut short may have made a namespace that the state does not know.
    for left in Path("/run/netns").glob(f"{engine.FOLDER.name}-*"):
        engine.ip(f"netns delete {left.name}")


def build(args):
    it = parse(args, "context", flags="quiet force-rm", values="tag")
    root = path("image", it.tag)
    shutil.rmtree(root, ignore_errors=True)
    image = {"labels": [], "env": ["PATH=/bin"], "user": "0:0"}
    for line in Path(it.context, "Dockerfile").read_text().splitlines():
        match line.split():
            case ["FROM", "scratch"]:
                root.mkdir(0o755)
            case ["COPY", *options, source, target]:
                shutil.copytree(Path(it.context, source), f"{root}{target}", copy_function=os.link, dirs_exist_ok=True)
                if owner := parse(options, values="chown").chown:
                    os.chown(f"{root}{target}", *map(int, owner.split(":")))
            case ["LABEL", label]:
                image["labels"].append(label)
            case ["ENV", *variables]:
                image["env"] += variables
            case ["USER", user]:
                image["user"] = user
            case ["ENTRYPOINT", command]:
                image["entrypoint"] = json.loads(command)
            case _:
                sys.exit(f"the stand-in cannot build {line!r}")
    with locked_state() as state:
        state["image"][it.tag] = image


def create(args):
    flags = "rm detach interactive tty=false init read-only"
    values = "name network dns dns-search log-driver cap-drop user workdir entrypoint"
    lists = "label network-alias volume mount publish env"
    it = parse(args, "image", flags=flags, values=values, lists=lists, rest=True)
    it.name = it.name or f"unnamed-{os.getpid()}"
    with locked_state() as state:
        image = find(state, "image", it.image)
        find(state, "network", it.network)
        root = path("container", it.name)
        shutil.copytree(path("image", it.image), root, copy_function=os.link)
        mounts = {}
        for volume, target in (volume.split(":") for volume in it.volume):
            find(state, "volume", volume)
            mounts[target] = str(path("volume", volume))
            # A volume takes the owner of the image's folder that it covers.
            covered = os.stat(f"{path('image', it.image)}{target}")
            os.chown(mounts[target], covered.st_uid, covered.st_gid)
        for mount in csv.reader(it.mount):
            fields = dict(field.split("=", 1) for field in mount)
            mounts[fields["target"]] = fields["source"]
        for target in ["/proc", *mounts]:
            os.makedirs(f"{root}{target}", exist_ok=True)
        ports = [port.split(":") for port in it.publish]
        state["container"][it.name] = {
            "labels": image["labels"] + it.label,
            "command": ([it.entrypoint] if it.entrypoint else image["entrypoint"]) + it.rest,
            "env": image["env"] + it.env,
            "user": it.user or image["user"],
            "workdir": it.workdir or "/",
            "read_only": it.read_only,
            "mounts": mounts,
            "networks": {it.network: it.network_alias},
            "ports": {inner: [host, int(outer)] for host, outer, inner in ports},
            "status": "created",
            "pid": None,
            "runs": 0,
        }
    return it


def run(args):
    it = create(args)
    supervisor = engine.start(it.name, is_attached=not it.detach)
    if not it.detach:
        supervisor.wait()
        code = engine.wait_for(it.name, lambda container: container["status"] == "exited")["code"]
        if it.rm:
            engine.remove("container", it.name)
        sys.exit(code)


def send(names, number, status=None):
    with locked_state() as state:
        for name in names:
            container = find(state, "container", name)
            os.kill(container["pid"] or sys.exit(f"the container {name} is not running"), number)
            container["status"] = status or container["status"]


def kill(args):
    it = parse(args, "names", values="signal")
    send(it.names, signal.Signals[f"SIG{it.signal or 'KILL'}"])


def wait(args):
    for name in parse(args, "names").names:
        print(engine.wait_for(name, lambda container: container["status"] == "exited")["code"])


def logs(args):
    it = parse(args, "name", flags="timestamps", values="tail")
    for line in path("log", it.name).read_text().splitlines()[-int(it.tail or 0) :]:
        print(line if it.timestamps else line.partition(" ")[2])


def render(state, name, thing, template):
    """What one of Go's templates comes to."""
    match template.split('"'):
        case ["{{.Label ", key, "}}"]:
            return dict(label.split("=") for label in thing["labels"]).get(key, "")
        case ["{{.Ports}}"]:
            return ", ".join(f"{host}:{outer}->{inner}/tcp" for inner, (host, outer) in thing["ports"].items())
        case ["{{.State.Status}}"]:
            return thing["status"]
        case ["{{.Config.User}}"]:
            return thing["user"]
        case ["{{(index (index .HostConfig.PortBindings ", port, ") 0).HostPort}}"]:
            return thing["ports"][port.removesuffix("/tcp")][1]
        case ["{{if index .NetworkSettings.Networks ", network, "}}yes{{end}}"]:
            return "yes" if network in thing["networks"] else ""
        case ["{{range.NetworkSettings.Networks}}{{.IPAddress}}{{end}}"]:
            return "".join(engine.address(state, network, name) for network in thing["networks"])
    sys.exit(f"the stand-in does not know the format {template}")


def inspect(kind, args):
    it = parse(args, "names", values="format")
    with locked_state() as state:
        for name in it.names:
            thing = find(state, kind, name)
            print(render(state, name, thing, it.format) if it.format else json.dumps(thing))


def ls(kind, args):
    it = parse(args, flags="all quiet", values="format", lists="filter")
    with locked_state() as state:
        for name, thing in state[kind].items():
            known = [f"label={text}" for label in thing["labels"] for text in (label, label.split("=")[0])]
            is_listed = it.all or kind != "container" or thing["pid"]
            if is_listed and all(wanted in known for wanted in it.filter):
                print(render(state, name, thing, it.format) if it.format else name)


def rm(kind, args):
    for name in parse(args, "names", flags="force").names:
        engine.remove(kind, name)


def create_volume(args):
    it = parse(args, "name", lists="label")
    with locked_state() as state:
        state["volume"].setdefault(it.name, {"labels": it.label})
        path("volume", it.name).mkdir(exist_ok=True)


def create_network(args):
    it = parse(args, "name", flags="internal", lists="label")
    with locked_state() as state:
        engine.add_network(state, it.name, it.label)


def connect(args):
    it = parse(args, "network", "name", lists="alias")
    with locked_state() as state:
        find(state, "network", it.network)
        container = find(state, "container", it.name)
        container["networks"][it.network] = it.alias
        if container["pid"]:
            engine.plug_in(state, it.network, it.name)


def disconnect(args):
    it = parse(args, "network", "name")
    with locked_state() as state:
        container = find(state, "container", it.name)
        if container["pid"]:
            engine.unplug(state, it.network, it.name)
        del container["networks"][it.network]
        engine.publish_names(state)


SHORT_FORMS = {
    "ps": "container ls",
    "rm": "container rm",
    "inspect": "container inspect",
    "images": "image ls",
    "rmi": "image rm",
}
VERBS = {verb.__name__: verb for verb in (daemon, build, create, run, kill, wait, logs)}
VERBS_OF_ANY_KIND = {verb.__name__: verb for verb in (inspect, ls, rm)}


def main(verb, *args):
    match [*SHORT_FORMS.get(verb, verb).split(), *args]:
        case ["version"]:
            print("a stand-in")
        case ["start", name]:
            engine.start(name, is_attached=False)
        case ["pause", name]:
            send([name], signal.SIGSTOP, "paused")
        case ["unpause", name]:
            send([name], signal.SIGCONT, "running")
        case ["volume", "create", *rest]:
            create_volume(rest)
        case ["network", "create", *rest]:
            create_network(rest)
        case ["network", "connect", *rest]:
            connect(rest)
        case ["network", "disconnect", *rest]:
            disconnect(rest)
        case [kind, action, *rest] if kind in engine.KINDS and action in VERBS_OF_ANY_KIND:
            VERBS_OF_ANY_KIND[action](kind, rest)
        case [action, *rest] if action in VERBS:
            VERBS[action](rest)
        case unknown:
            sys.exit(f"the stand-in does not know: docker {' '.join(unknown)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
