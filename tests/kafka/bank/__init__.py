"""Jobs that book a bank's transfers exactly once, through faults of the nodes and of their own instances.

`job` feeds and watches one job, `ordeal` brings the faults upon all of them, and `audit` judges what they booked.

An instance of a job is a program with the arguments `BOOTSTRAP JOB TRANSACTIONAL_ID CLIENT_ID HOME`. In the group
`JOB` it reads `NUMBER PAYER PAYEE AMOUNT` from `JOB-transfers`. To `JOB-entries` it writes `NUMBER -AMOUNT` with the
payer as key and `NUMBER AMOUNT` with the payee, and Kafka Streams adds the account's balance to each. Its session
lasts 6 s and its transactions 10 s. It never exits, and prints `survived WHY` for an error that it has got over.

Given a last argument `consumer`, any instance but that of Kafka Streams joins by the protocol of KIP-848. The length of
its session is then a setting of the group.

Traps let a fault strike in the middle of a transaction. The instance passes `written` when its entries are stored, and
`positioned` when it has sent its positions too. If `HOME` has a file of that name, it prints `trapped` and waits until
the file is gone.
"""
