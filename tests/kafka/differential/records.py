"""Steps that write, read and delete records."""

import gzip

from specs import resigned, with_body
from wire import batch, pack

from .sequence import step

GZIP = 1
TRANSACTIONAL, CONTROL = b"\x10", b"\x20"
# What may be asked for in place of a time. The last is not defined.
TIMES = [-1, -1, -2, -2, -3, -4, -5, -6, -7]


def good_batch(it, **numbering):
    values = [it.randbytes(it.choice([0, 5, 300])) for _ in range(it.randint(1, 4))]
    keys = it.choice([None, [b"key"] * len(values)])
    made = batch(values, [it.now_ms + it.randrange(100) for _ in values], keys=keys, **numbering)
    return with_body(made, GZIP, gzip.compress(made[61:], mtime=0)) if it.chance(0.2) else made


def bad_batch(it):
    """None is null, since Kafka never answers that."""
    good = batch([b"first", b"second"], [it.now_ms] * 2)
    faults = {
        "empty": b"",
        "cut short": good[:-1],
        "only part of a header": good[:30],
        "two batches": good + good,
        "wrong checksum": good.replace(b"first", b"frost"),
        "base offset": pack("q", 5) + good[8:],
        "fewer records than claimed": batch([b"a", b"b"], [it.now_ms] * 2, claimed_count=3),
        "more records than claimed": batch([b"a", b"b"], [it.now_ms] * 2, claimed_count=1),
        "no records": resigned(good[:23] + pack("i", -1) + good[27:57] + pack("i", 0)),
        "wrong last offset": resigned(good[:23] + pack("i", 7) + good[27:]),
        "old magic": resigned(good[:16] + b"\1" + good[17:]),
        "future magic": resigned(good[:16] + b"\3" + good[17:]),
        "control": resigned(good[:22] + CONTROL + good[23:]),
        "unknown codec": resigned(good[:22] + b"\7" + good[23:]),
        "not gzip": with_body(good, GZIP, good[61:]),
        "negative sequence": batch([b"a"], [it.now_ms], producer=7, epoch=0, sequence=-5),
    }
    return it.choice(list(faults.items()))


def produce(it, topic, index, records, about="", **changes):
    """Returns Kafka's row."""
    data = [it.named(topic) | {"PartitionData": [{"Index": index, "Records": records}]}]
    request = {"TransactionalId": None, "Acks": it.choice([-1, 1]), "TimeoutMs": 60_000, "TopicData": data}
    version = next(version for version in iter(lambda: it.version("Produce"), None) if version >= 3)
    reply = it.ask("Produce", version, about=about, **request | changes)
    return reply.Responses[0].PartitionResponses[0] if hasattr(reply, "Responses") else reply


@step("Produce", times=8)
def produce_to_several(it):
    data = it.by_topic(
        lambda _, index: {"Index": index, "Records": good_batch(it)}, rows="PartitionData", with_ids=True
    )
    it.ask("Produce", TransactionalId=None, Acks=it.choice([-1, 1]), TimeoutMs=60_000, TopicData=data)


@step("Produce")
def produce_with_unknown_acks(it):
    produce(it, it.topics[0], 0, good_batch(it), Acks=it.choice([2, -2]))


@step("Produce", times=4)
def produce_a_bad_batch(it):
    fault, records = bad_batch(it)
    produce(it, it.topics[0], 0, records, fault)


@step("Produce")
def produce_as_an_idempotent_producer(it):
    """It has a connection of its own, since Rangelog explains a gap by what failed before it on the connection."""
    topic, producer = it.create(it.scratch(), settings={"max.message.bytes": "2000"}), it.getrandbits(60)
    epoch, sequence, stored = 1, 0, []
    for _ in range(14):
        move = it.choice(["next"] * 4 + ["retry"] * 3 + ["gap", "new epoch", "late epoch", "old epoch"])
        move = move if stored else "next"
        numbering = {
            "gap": (epoch, sequence + 1),
            "new epoch": (epoch + 1, 0),
            "late epoch": (epoch + 1, sequence),
            "old epoch": (epoch - 1, sequence),
        }.get(move, (epoch, sequence))
        fresh = good_batch(it, producer=producer, epoch=numbering[0], sequence=numbering[1])
        records = it.choice(stored) if move == "retry" else fresh
        if produce(it, topic, 0, records, move, connection=topic).ErrorCode == 0 and move != "retry":
            stored.append(records)
            epoch, sequence = numbering[0], numbering[1] + int.from_bytes(records[57:61], "big")
    produce(it, topic, 0, batch([bytes(2000)], [it.now_ms]), "too large", connection=topic)
    fetch(it, [it.named(topic, "Topic") | {"Partitions": [{"PartitionMaxBytes": 1 << 20}]}])


@step("Produce")
def produce_what_only_one_may_store(it):
    topic = it.create(it.scratch())
    good = batch([b"v"], [it.now_ms])
    produce(it, topic, 0, good)
    doubtful = {
        "unknown producer": batch([b"v"], [it.now_ms], producer=it.getrandbits(60), epoch=0, sequence=3),
        "dated tomorrow": batch([b"v"], [it.now_ms + 86_400_000]),
        "no timestamp": batch([b"v"], [-1]),
        "wrong newest timestamp": resigned(good[:35] + pack("q", it.now_ms + 9) + good[43:]),
        "claims append time": resigned(good[:22] + b"\x08" + good[23:]),
        "transactional": resigned(good[:22] + TRANSACTIONAL + good[23:]),
    }
    about, records = list(doubtful.items())[it.number % len(doubtful)]
    produce(it, topic, 0, records, about)


def fetch(it, topics, **request):
    it.ask("Fetch", Topics=topics, IsolationLevel=it.choice([0, 1]), **request)


@step("Fetch", times=8)
def fetch_from_several(it):
    def row(_, index):
        offset = it.choice([0, 0, 0, 1, 2, 3, 5, 1000, -1])
        return {"Partition": index, "FetchOffset": offset, "PartitionMaxBytes": 1 << 20}

    session = it.mostly({}, {}, {"SessionId": 12345, "SessionEpoch": 1}, {"SessionId": 12345, "SessionEpoch": -1})
    fetch(it, it.by_topic(row, "Topic", with_ids=True), MinBytes=it.choice([0, 1]), **session)


@step("Fetch", times=2)
def fetch_with_little_room(it):
    row = {"FetchOffset": it.randrange(3), "PartitionMaxBytes": it.choice([0, 1, 200, 700, 1 << 20])}
    fetch(it, [it.named(it.topics[0], "Topic") | {"Partitions": [row]}], MaxBytes=it.choice([0, 1, 500, 1 << 20]))


@step("ListOffsets", times=8)
def list_offsets(it):
    def row(_, index):
        time = it.choice(TIMES) if it.chance(0.6) else it.mostly(it.now_ms + it.randrange(110), 0)
        return {"PartitionIndex": index, "Timestamp": time}

    topics = it.by_topic(row)
    about = "twice" if topics and topics[0]["Partitions"] and it.chance(0.1) else ""
    if about:
        topics[0]["Partitions"].append(topics[0]["Partitions"][0])
    it.ask("ListOffsets", about=about, ReplicaId=-1, IsolationLevel=it.choice([0, 1]), Topics=topics, TimeoutMs=60_000)


@step("OffsetForLeaderEpoch", times=2)
def find_the_end_of_an_epoch(it):
    epoch = it.mostly(0, -1, 9)
    topics = it.by_topic(lambda _, index: {"Partition": index, "LeaderEpoch": epoch}, "Topic")
    it.ask("OffsetForLeaderEpoch", about=f"epoch {epoch}", ReplicaId=-1, Topics=topics)


@step("DeleteRecords", times=2)
def delete_records(it):
    topics = it.by_topic(lambda _, index: {"PartitionIndex": index, "Offset": it.choice([0, 1, 2, 3, 1000, -1, -2])})
    it.ask("DeleteRecords", Topics=topics, TimeoutMs=60_000)


@step("InitProducerId", times=2)
def ask_for_a_producer_id(it):
    earlier = it.mostly((-1, -1), (5, 0), (5, -1), (-1, 0))
    name = it.mostly(None, "")
    request = {"TransactionalId": name, "ProducerId": earlier[0], "ProducerEpoch": earlier[1]}
    it.ask("InitProducerId", TransactionTimeoutMs=it.choice([-1, 60_000]), **request)
