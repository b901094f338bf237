"""The requests that are advertised only to be refused: an example of each, and the one code that its reply holds."""

from typing import NamedTuple

import specs

UNSUPPORTED_VERSION = 35
TOKENS_DISABLED = 61
GROUP_NOT_FOUND = 69


class Refused(NamedTuple):
    code: int
    fields: dict = {}
    # How many times the reply has the code, if that is once for each thing that was asked about.
    rows: int = 1


def versions(api):
    first, _, last = specs.spec(f"{api}Request")["validVersions"].partition("-")
    return range(int(first), int(last or first) + 1)


NO_STATE = Refused(UNSUPPORTED_VERSION, {"Topics": [{"Partitions": [{"Partition": 0}, {"Partition": 1}]}]}, 2)

REQUESTS = {
    "StreamsGroupHeartbeat": Refused(UNSUPPORTED_VERSION),
    "StreamsGroupDescribe": Refused(GROUP_NOT_FOUND, {"GroupIds": ["a", "b"]}, 2),
    "StreamsGroupTopologyDescriptionUpdate": Refused(UNSUPPORTED_VERSION),
    "InitializeShareGroupState": NO_STATE,
    "ReadShareGroupState": NO_STATE,
    "WriteShareGroupState": Refused(
        UNSUPPORTED_VERSION, {"Topics": [{"Partitions": [{"StateBatches": [{}]}, {"Partition": 1}]}]}, 2
    ),
    "DeleteShareGroupState": NO_STATE,
    "ReadShareGroupStateSummary": NO_STATE,
    "CreateDelegationToken": Refused(TOKENS_DISABLED),
    "RenewDelegationToken": Refused(TOKENS_DISABLED),
    "ExpireDelegationToken": Refused(TOKENS_DISABLED),
    "DescribeDelegationToken": Refused(TOKENS_DISABLED),
    "AddRaftVoter": Refused(UNSUPPORTED_VERSION),
    "RemoveRaftVoter": Refused(UNSUPPORTED_VERSION),
    "UnregisterController": Refused(UNSUPPORTED_VERSION),
}
