"""Clients of each frontend of a node with logins and TLS. The environment has what an administrator's shell would."""

import base64
import functools
import os
import ssl
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import grpc

import specs
from harness import cluster
from harness.builds import SOURCE

sys.path.append(str(SOURCE / "protocol/proto/rangelog/v1"))
api, stubs = grpc.protos_and_services("rangelog.proto")

ADMINISTRATOR = cluster.ADMINISTRATOR.user, cluster.ADMINISTRATOR.password
METHODS = {it.name: it for service in api.DESCRIPTOR.services_by_name.values() for it in service.methods}


def authorization(login):
    return [("authorization", "Basic " + base64.b64encode(":".join(login).encode()).decode())] if login else []


def authority():
    return os.environ["RANGELOG_TLS_CA"]


def tls():
    return ssl.create_default_context(cafile=authority())


def channel():
    return channel_to(os.environ["RANGELOG_SERVER"].split(",")[0])


@functools.cache
def channel_to(address):
    """All users share it, so a node that took one call's user for the next one's would be found out."""
    credentials = grpc.ssl_channel_credentials(Path(authority()).read_bytes())
    return grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)])


def call(login, name, /, **fields):
    """The answer to a gRPC call, or the first one if it is a stream."""
    method = METHODS[name]
    stub = getattr(getattr(stubs, f"{method.containing_service.name}Stub")(channel()), name)
    request = getattr(api, method.input_type.name)(**fields)
    if not method.client_streaming:
        return stub(request, metadata=authorization(login), timeout=60)
    answers = stub(iter([request]), metadata=authorization(login), timeout=60)
    first = next(answers)
    answers.cancel()
    return first


def grant(permission, scope, name):
    """On a transactional id there are only ACLs."""
    allowed = f"PERMISSION_{permission.upper()}"
    terms = {"acl": {"operation": allowed}} if scope == "transactional_id" else {"permission": allowed}
    return terms | {"scope": f"SCOPE_{scope.upper()}", "name": name}


def new_user(*grants):
    """Its login."""
    user, password = f"user-{uuid.uuid4().hex[:12]}", "a,pass=word é"
    call(ADMINISTRATOR, "AddUser", user=user, password=password)
    if grants:
        call(ADMINISTRATOR, "AddGrants", user=user, grants=grants)
    return user, password


def get(login, path, body=None):
    """The status and the body. With a body, the request is a POST."""
    address = f"https://{os.environ['RANGELOG_HTTP']}{path}"
    request = urllib.request.Request(address, body and body.encode(), dict(authorization(login)))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls()))
    try:
        with opener.open(request, timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


class Connection(specs.Connection):
    """To the first Kafka address."""

    def __init__(self):
        host, port = os.environ["RANGELOG_KAFKA"].rsplit(":", 1)
        super().__init__(host, port)
        self.socket = tls().wrap_socket(self.socket, server_hostname=host)
        self.stream = self.socket.makefile("rb")

    def log_in(self, login, version=2):
        """The error code."""
        assert self.ask("SaslHandshake", 1, Mechanism="PLAIN").ErrorCode == 0
        return self.ask("SaslAuthenticate", version, AuthBytes="\0".join(["", *login]).encode()).ErrorCode
