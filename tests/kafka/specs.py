"""Any version of any message, laid out by Apache Kafka's own specifications.

Fields have Kafka's names. A request is a dict, and may hold fields that its version lacks. A response is an object,
and is read strictly: a byte too many, or a null where none is allowed, fails the test. A tagged field is there only if
it was sent.
"""

import functools
import json
import re
import zipfile
from pathlib import PurePath
from types import SimpleNamespace

import crc32c
from kafka.protocol.schemas import load_json

import wire
from harness import java

NUMBERS = {"bool": "?", "int8": "b", "int16": "h", "uint16": "H", "int32": "i", "int64": "q", "float64": "d"}
NO_ID = bytes(16)
# A tag that no version defines, which a broker must skip.
UNKNOWN_TAG = 99, b"xy"


@functools.cache
def current_specs():
    """Those in the jar of Kafka's client, by name."""
    [jar] = java.jars().glob("kafka-clients-*.jar")
    with zipfile.ZipFile(jar) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"common/message/\w+\.json", name)]
        texts = {PurePath(name).stem: archive.read(name).decode() for name in names}
    return {name: json.loads(re.sub(r"(?m)^\s*//.*", "", text)) for name, text in texts.items()}


@functools.cache
def spec(name, version=None):
    """Kafka 4 has dropped the oldest versions of some messages. kafka-python's copy still has them."""
    current = current_specs()[name]
    oldest = current["validVersions"].partition("-")[0]
    return load_json(name) if version is not None and oldest.isdigit() and version < int(oldest) else current


def key_of(api):
    return spec(f"{api}Request")["apiKey"]


@functools.cache
def names_by_key():
    requests = (it for it in current_specs().values() if it["type"] == "request")
    return {it["apiKey"]: it["name"].removesuffix("Request") for it in requests}


@functools.cache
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
        self.request, self.response = spec(f"{api}Request", version), spec(f"{api}Response", version)
        self.flexible = includes(self.request["flexibleVersions"], version)
        shared = self.request.get("commonStructs", []) + self.response.get("commonStructs", [])
        self.common_structs = {it["name"]: it for it in shared}

    def fields(self, parent):
        return [it for it in self._all_fields(parent) if includes(it["versions"], self.version) and "tag" not in it]

    def tagged_fields(self, parent):
        tagged = (it for it in self._all_fields(parent) if "tag" in it)
        return {int(it["tag"]): it for it in tagged if includes(it["taggedVersions"], self.version)}

    def _all_fields(self, parent):
        return (parent if "fields" in parent else self.common_structs[parent["type"].removeprefix("[]")])["fields"]

    def is_nullable(self, field):
        return includes(field.get("nullableVersions", "none"), self.version)

    def encode(self, request):
        """All that follows the client id."""
        return self._tags([]) + self._struct(self.request, request)

    def _struct(self, parent, values):
        strangers = values.keys() - {field["name"] for field in self._all_fields(parent)}
        assert not strangers, f"{parent['name']} has no fields {strangers}"
        fields = (self._value(it, it["type"], values.get(it["name"], default(it))) for it in self.fields(parent))
        given = [(tag, it) for tag, it in sorted(self.tagged_fields(parent).items()) if it["name"] in values]
        return b"".join(fields) + self._tags(
            [(tag, self._value(it, it["type"], values[it["name"]])) for tag, it in given]
        )

    def _tags(self, known):
        tags = [uvarint(tag) + uvarint(len(raw)) + raw for tag, raw in [*known, UNKNOWN_TAG]]
        return uvarint(len(tags)) + b"".join(tags) if self.flexible else b""

    def _value(self, field, kind, value):
        if kind in NUMBERS:
            return wire.pack(NUMBERS[kind], value)
        if kind == "uuid":
            return value
        if is_struct(kind):
            if kind == field["type"] and self.is_nullable(field):
                return b"\xff" if value is None else b"\x01" + self._struct(field, value)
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
            self._read_tags({}, reply)
        response = self._read_struct(self.response, reply)
        assert reply.at == len(reply.data), f"{self.api} v{self.version} goes on past its last field"
        return response

    def _read_struct(self, parent, reply):
        values = {field["name"]: self._read(field, field["type"], reply) for field in self.fields(parent)}
        return SimpleNamespace(**values, **self._read_tags(self.tagged_fields(parent), reply))

    def _read(self, field, kind, reply):
        if kind in NUMBERS:
            return reply.take(NUMBERS[kind])
        if kind == "uuid":
            return reply.take("16s")
        if is_struct(kind):
            is_null = kind == field["type"] and self.is_nullable(field) and reply.take("b") < 0
            return None if is_null else self._read_struct(field, reply)
        size = read_uvarint(reply) - 1 if self.flexible else reply.take("h" if kind == "string" else "i")
        if size < 0:
            assert self.is_nullable(field), f"{field['name']} is null in {self.api} v{self.version}"
            return None
        if kind.startswith("[]"):
            return [self._read(field, kind[2:], reply) for _ in range(size)]
        raw = reply.take(f"{size}s")
        return raw.decode() if kind == "string" else raw

    def _read_tags(self, known, reply):
        values = {}
        for _ in range(read_uvarint(reply) if self.flexible else 0):
            tag = read_uvarint(reply)
            assert tag in known, f"{self.api} v{self.version} has no tag {tag} here"
            raw = wire.Reply(reply.take(f"{read_uvarint(reply)}s"))
            values[known[tag]["name"]] = self._read(known[tag], known[tag]["type"], raw)
        return values


def is_struct(kind):
    return kind[0].isupper()


def read_uvarint(reply):
    byte = reply.take("B")
    return byte if byte < 0x80 else byte & 0x7F | read_uvarint(reply) << 7


def default(field):
    kind, text = field["type"], str(field.get("default", ""))
    if text == "null":
        return None
    if kind in NUMBERS:
        return text.lower() == "true" if kind == "bool" else int(text or "0", 0)
    if is_struct(kind):
        return {}
    return [] if kind.startswith("[]") else {"uuid": NO_ID, "string": text}.get(kind, b"")


class Connection(wire.Connection):
    def ask(self, api, version, /, **request):
        layout = Layout(api, version)
        return layout.decode(self.call(key_of(api), version, layout.encode(request)))

    def advertised(self):
        """The versions of each request that the node lists, by name."""
        listed = self.ask("ApiVersions", 0).ApiKeys
        return {names_by_key()[api.ApiKey]: range(api.MinVersion, api.MaxVersion + 1) for api in listed}

    def topic_id(self, topic):
        return self.ask("Metadata", 12, Topics=[{"Name": topic}], AllowAutoTopicCreation=False).Topics[0].TopicId


def resigned(batch):
    """A changed batch, with a length and a checksum that match."""
    length, checksum = wire.pack("i", len(batch) - 12), wire.pack("I", crc32c.crc32c(batch[21:]))
    return batch[:8] + length + batch[12:17] + checksum + batch[21:]


def with_body(batch, codec, body):
    """A batch with other bytes in place of its records, which claim to be compressed with `codec`."""
    return resigned(batch[:22] + bytes([codec]) + batch[23:61] + body)
