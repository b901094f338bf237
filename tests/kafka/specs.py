"""Any version of any message, laid out by Apache Kafka's own specifications, of which kafka-python has a copy.

Fields have Kafka's names. A request is a dict, and may hold fields that its version lacks. A response is an object,
and is read strictly: a byte too many, or a null where none is allowed, fails the test.
"""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import crc32c
from kafka.protocol.schemas import load_json

import wire

INTEGERS = {"bool": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q"}
NO_ID = bytes(16)
# A tag that no version defines, which a broker must skip.
UNKNOWN_TAG = b"\x01\x63\x02xy"

REQUESTS = """
    AlterConfigs ApiVersions ConsumerGroupHeartbeat CreatePartitions CreateTopics DeleteGroups DeleteRecords
    DeleteTopics DescribeCluster DescribeConfigs DescribeGroups DescribeLogDirs Fetch FindCoordinator Heartbeat
    IncrementalAlterConfigs InitProducerId JoinGroup LeaveGroup ListGroups ListOffsets Metadata OffsetCommit
    OffsetDelete OffsetFetch Produce SaslAuthenticate SaslHandshake SyncGroup
""".split()


@functools.cache
def spec(name):
    """kafka-python lacks the messages of KIP-848, so the one that is advertised is outlined in a file here."""
    own = Path(__file__).with_name(f"{name}.json")
    return json.loads(own.read_text()) if own.exists() else load_json(name)


def key_of(api):
    return spec(f"{api}Request")["apiKey"]


def includes(versions, version):
    if versions == "none":
        return False
    first, _, last = versions.rstrip("+").partition("-")
    return int(first) <= version and (versions.endswith("+") or version <= int(last or first))


def uvarint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + uvarint(number >> 7)


class Layout:
    """One version of one kind of request, and of its response."""

    def __init__(self, api, version):
        self.api, self.version = api, version
        self.request, self.response = spec(f"{api}Request"), spec(f"{api}Response")
        self.flexible = includes(self.request["flexibleVersions"], version)

    def fields(self, parent):
        return [it for it in parent["fields"] if includes(it["versions"], self.version) and "tag" not in it]

    def is_nullable(self, field):
        return includes(field.get("nullableVersions", "none"), self.version)

    def encode(self, request):
        """All that follows the client id."""
        return (UNKNOWN_TAG if self.flexible else b"") + self._struct(self.request, request)

    def _struct(self, parent, values):
        strangers = values.keys() - {field["name"] for field in parent["fields"]}
        assert not strangers, f"{parent['name']} has no fields {strangers}"
        fields = (self._value(it, it["type"], values.get(it["name"], default(it))) for it in self.fields(parent))
        return b"".join(fields) + (UNKNOWN_TAG if self.flexible else b"")

    def _value(self, field, kind, value):
        if kind in INTEGERS:
            return wire.pack(INTEGERS[kind], value)
        if kind == "uuid":
            return value
        if not kind.startswith("[]") and "fields" in field:
            return self._struct(field, value)
        value = value.encode() if isinstance(value, str) else value
        size = -1 if value is None else len(value)
        prefix = uvarint(size + 1) if self.flexible else wire.pack("h" if kind == "string" else "i", size)
        if kind.startswith("[]"):
            return prefix + b"".join(self._value(field, kind[2:], item) for item in value or [])
        return prefix + (value or b"")

    def decode(self, reply):
        """All that follows the correlation id."""
        if self.api != "ApiVersions":
            self._skip_tags(reply)
        response = self._read_struct(self.response, reply)
        assert reply.at == len(reply.data), f"{self.api} v{self.version} goes on past its last field"
        return response

    def _read_struct(self, parent, reply):
        values = {field["name"]: self._read(field, field["type"], reply) for field in self.fields(parent)}
        self._skip_tags(reply)
        return SimpleNamespace(**values)

    def _read(self, field, kind, reply):
        if kind in INTEGERS:
            return reply.take(INTEGERS[kind])
        if kind == "uuid":
            return reply.take("16s")
        if not kind.startswith("[]") and "fields" in field:
            return self._read_struct(field, reply)
        size = read_uvarint(reply) - 1 if self.flexible else reply.take("h" if kind == "string" else "i")
        if size < 0:
            assert self.is_nullable(field), f"{field['name']} is null in {self.api} v{self.version}"
            return None
        if kind.startswith("[]"):
            return [self._read(field, kind[2:], reply) for _ in range(size)]
        raw = reply.take(f"{size}s")
        return raw.decode() if kind == "string" else raw

    def _skip_tags(self, reply):
        for _ in range(read_uvarint(reply) if self.flexible else 0):
            read_uvarint(reply)
            reply.take(f"{read_uvarint(reply)}s")


def read_uvarint(reply):
    byte = reply.take("B")
    return byte if byte < 0x80 else byte & 0x7F | read_uvarint(reply) << 7


def default(field):
    kind, text = field["type"], str(field.get("default", ""))
    if text == "null":
        return None
    if kind in INTEGERS:
        return text.lower() == "true" if kind == "bool" else int(text or "0", 0)
    return [] if kind.startswith("[]") else {"uuid": NO_ID, "string": text}.get(kind, b"")


class Connection(wire.Connection):
    def ask(self, api, version, /, **request):
        layout = Layout(api, version)
        return layout.decode(self.call(key_of(api), version, layout.encode(request)))

    def advertised(self):
        """The versions of each request that the node lists, by name."""
        names = {key_of(api): api for api in REQUESTS}
        listed = self.ask("ApiVersions", 0).ApiKeys
        return {names[api.ApiKey]: range(api.MinVersion, api.MaxVersion + 1) for api in listed}

    def topic_id(self, topic):
        return self.ask("Metadata", 12, Topics=[{"Name": topic}], AllowAutoTopicCreation=False).Topics[0].TopicId


def resigned(batch):
    """A changed batch, with a length and a checksum that match."""
    length, checksum = wire.pack("i", len(batch) - 12), wire.pack("I", crc32c.crc32c(batch[21:]))
    return batch[:8] + length + batch[12:17] + checksum + batch[21:]


def with_body(batch, codec, body):
    """A batch with other bytes in place of its records, which claim to be compressed with `codec`."""
    return resigned(batch[:22] + bytes([codec]) + batch[23:61] + body)
