"""ACLs and SCRAM users of a secured cluster of either broker, by bare requests."""

import base64
import hashlib
import hmac
import os
import ssl
import uuid
from typing import NamedTuple

import specs
from harness.cluster import ADMINISTRATOR, Login
from harness.waiting import until

ANY = 1
TOPIC, GROUP, CLUSTER, TRANSACTIONAL_ID = range(2, 6)
MATCH, LITERAL, PREFIXED = range(2, 5)
DENY, ALLOW = 2, 3
ALL, READ, WRITE, CREATE, DELETE, ALTER, DESCRIBE, CLUSTER_ACTION, DESCRIBE_CONFIGS, ALTER_CONFIGS = range(2, 12)
IDEMPOTENT_WRITE = 12
MECHANISMS = {"SCRAM-SHA-256": (1, "sha256"), "SCRAM-SHA-512": (2, "sha512")}


def fresh(kind):
    return f"{kind}-{uuid.uuid4().hex[:12]}"


class Acl(NamedTuple):
    """As a filter, it may have `ANY` and `None`."""

    principal: str | None
    operation: int
    resource: int
    name: str | None
    pattern: int = LITERAL
    effect: int = ALLOW
    host: str | None = "*"

    def creation(self):
        fields = "Principal Operation ResourceType ResourceName ResourcePatternType PermissionType Host"
        return dict(zip(fields.split(), self, strict=True))

    def filter(self):
        fields = "PrincipalFilter Operation ResourceTypeFilter ResourceNameFilter PatternTypeFilter PermissionType"
        return dict(zip([*fields.split(), "HostFilter"], self, strict=True))


def of_user(user):
    return Acl(f"User:{user}", ANY, ANY, None, ANY, ANY, None)


def on_cluster(user, operation, effect=ALLOW):
    return Acl(f"User:{user}", operation, CLUSTER, "kafka-cluster", effect=effect)


def read_back(resource, entry):
    return Acl(
        entry.Principal,
        entry.Operation,
        resource.ResourceType,
        resource.ResourceName,
        resource.PatternType,
        entry.PermissionType,
        entry.Host,
    )


def upsertion(login, iterations=4096, salt=None):
    number, digest = MECHANISMS[login.mechanism]
    salt = os.urandom(32) if salt is None else salt
    salted = hashlib.pbkdf2_hmac(digest, login.password.encode(), salt, iterations)
    return {"Name": login.user, "Mechanism": number, "Iterations": iterations, "Salt": salt, "SaltedPassword": salted}


def deletion(login):
    return {"Name": login.user, "Mechanism": MECHANISMS[login.mechanism][0]}


class Session(specs.Connection):
    """A connection over TLS, which has not logged in yet."""

    def __init__(self, cluster, node=1):
        host, port = cluster.address("kafka", node).rsplit(":", 1)
        super().__init__(host, port)
        tls = ssl.create_default_context(cafile=cluster.authority.own.certificate)
        self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self.stream = self.socket.makefile("rb")
        self.cluster = cluster

    def challenge(self, login):
        """The error code of SCRAM's first step, what was sent, and the answer."""
        assert self.ask("SaslHandshake", 1, Mechanism=login.mechanism).ErrorCode == 0
        opening = f"n={login.user.replace('=', '=3D').replace(',', '=2C')},r={uuid.uuid4().hex}"
        answer = self.ask("SaslAuthenticate", 2, AuthBytes=f"n,,{opening}".encode())
        return answer.ErrorCode, opening, answer.AuthBytes.decode()

    def logs_in(self, login):
        error, opening, challenge = self.challenge(login)
        if error:
            return False
        digest = MECHANISMS[login.mechanism][1]
        told = dict(field.split("=", 1) for field in challenge.split(","))
        salted = hashlib.pbkdf2_hmac(digest, login.password.encode(), base64.b64decode(told["s"]), int(told["i"]))
        key = hmac.digest(salted, b"Client Key", digest)
        signed = f"c=biws,r={told['r']}"
        mask = hmac.digest(hashlib.new(digest, key).digest(), f"{opening},{challenge},{signed}".encode(), digest)
        proof = base64.b64encode(bytes(a ^ b for a, b in zip(key, mask, strict=True))).decode()
        return self.ask("SaslAuthenticate", 2, AuthBytes=f"{signed},p={proof}".encode()).ErrorCode == 0

    def described(self, wanted, version=3):
        answer = self.ask("DescribeAcls", version, **wanted.filter())
        assert answer.ErrorCode == 0, answer
        return sorted(read_back(resource, entry) for resource in answer.Resources for entry in resource.Acls)

    def try_to_create(self, *acls, version=3):
        return self.ask("CreateAcls", version, Creations=[acl.creation() for acl in acls]).Results

    def create(self, *acls, version=3):
        """Kafka's brokers learn of a change after it has been answered, so this waits for them."""
        assert [it.ErrorCode for it in self.try_to_create(*acls, version=version)] == [0] * len(acls)
        until("the ACLs are there", lambda: all(self.described(acl) == [acl] for acl in acls))

    def delete(self, *filters, version=3):
        """What each filter has deleted."""
        results = self.ask("DeleteAcls", version, Filters=[it.filter() for it in filters]).FilterResults
        assert {it.ErrorCode for result in results for it in [result, *result.MatchingAcls]} == {0}
        until("the ACLs are gone", lambda: not any(map(self.described, filters)))
        return [sorted(read_back(it, it) for it in result.MatchingAcls) for result in results]

    def alter(self, upsertions=(), deletions=()):
        """The error code for each user."""
        answer = self.ask("AlterUserScramCredentials", 0, Upsertions=list(upsertions), Deletions=list(deletions))
        return {it.User: it.ErrorCode for it in answer.Results}

    def credentials(self, *users):
        """For each user, the iterations by mechanism, or the error code."""
        answer = self.ask("DescribeUserScramCredentials", 0, Users=[{"Name": user} for user in users] or None)
        assert answer.ErrorCode == 0, answer
        return {
            it.User: it.ErrorCode or {info.Mechanism: info.Iterations for info in it.CredentialInfos}
            for it in answer.Results
        }

    def new_user(self, name=None, mechanism="SCRAM-SHA-512"):
        login = Login(name or fresh("user"), "short", mechanism)
        assert self.alter([upsertion(login)]) == {login.user: 0}
        return login


def session(cluster, login=ADMINISTRATOR, node=1):
    """One that has logged in, as soon as the node knows the credential."""

    def attempt():
        connection = Session(cluster, node)
        return connection if connection.logs_in(login) else None

    return until(f"{login.user} can log in", attempt)
