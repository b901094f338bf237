"""Sends the same seeded requests to a node of Kafka and a node of Rangelog, and compares the replies.

`pair` sends and `compare` compares. `sequence` draws the steps that the other modules define.
`allowed` lists the differences that are meant.
"""

from . import admin, cluster, groups, members, records, topics, transactions

__all__ = ["admin", "cluster", "groups", "members", "records", "topics", "transactions"]
