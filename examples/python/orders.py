"""Stores a few records over gRPC, reads them back, and then handles them as a member of a group.

Start a node with `rangelog serve`, and then, from the top of the source or of a release:

    python3 -m pip install -r examples/python/requirements.txt
    python3 -m grpc_tools.protoc -I protocol/proto/rangelog/v1 rangelog.proto \
        --python_out=examples/python --pyi_out=examples/python --grpc_python_out=examples/python
    python3 examples/python/orders.py 127.0.0.1:7400
"""

import queue
import random
import sys

import grpc
import rangelog_pb2 as api
import rangelog_pb2_grpc as rpc

TOPIC = "python-orders"


def produce(log: rpc.LogStub) -> None:
    records = [api.Record(key=b"table-4", value=order) for order in (b"two coffees", b"the bill")]
    # With a sequence, the same request may be sent again after any failure, and is stored once.
    sequence = api.Sequence(producer_id=random.randrange(1, 2**63), number=1)
    for position in log.Produce(api.ProduceRequest(topic=TOPIC, records=records, sequence=sequence)).positions:
        print(f"stored at offset {position.offset} of range {position.range}")


def read(log: rpc.LogStub) -> None:
    request = api.ReadRequest(topic=TOPIC)
    while True:
        response = log.Read(request)
        for record in response.records:
            print(f"read {record.value.decode()}")
        if response.at_end:
            return
        # A cursor is plain text: keep it anywhere, and resume from it later through any node.
        request.cursor = response.cursor


def handle(subscriptions: rpc.SubscriptionsStub) -> None:
    """Handles whatever the group has not handled yet. Without `report_end`, it would go on waiting for more."""
    say: queue.SimpleQueue[api.SubscribeRequest | None] = queue.SimpleQueue()
    kitchen = api.Subscription(topic=TOPIC, membership=api.Membership(group="kitchen"), report_end=True)
    say.put(api.SubscribeRequest(open=kitchen))
    for response in subscriptions.Subscribe(iter(say.get, None)):
        if response.HasField("records"):
            pushed = response.records
            for record in pushed.records:
                print(f"handled {record.value.decode()}")
            handled = api.HeldOffset(range=pushed.range, grant=pushed.grant, offset=pushed.next)
            say.put(api.SubscribeRequest(credit=pushed.cost, acknowledge=[handled]))
        elif response.HasField("caught_up"):
            # Closing our side leaves the group. The stream ends once every acknowledgement is durable.
            say.put(None)


def main() -> None:
    address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:7400"
    try:
        with grpc.insecure_channel(address) as channel:
            produce(rpc.LogStub(channel))
            read(rpc.LogStub(channel))
            handle(rpc.SubscriptionsStub(channel))
    except grpc.RpcError as error:
        sys.exit(f"error from {address}: {error.details()}")


if __name__ == "__main__":
    main()
