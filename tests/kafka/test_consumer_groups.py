"""Real clients and Kafka's tools with `group.protocol=consumer`.

`test_consumer_group_requests.py` has the exact requests, and `test_groups.py` the cases that hold for both protocols.
"""

import contextlib
import re
import signal
import time

import pytest
from confluent_kafka import Producer

import elastic
from bank.job import PARTITIONS, WRITTEN, Job
from bank.ordeal import outcome
from consumer_groups import HEARTBEAT_INTERVAL, QUICK, SESSION_TIMEOUT, Group, Member, whole
from harness.drivers import INCREMENTAL, Change, Driver
from harness.tools import Tools
from harness.topics import FIXED, Topics
from harness.waiting import PATIENCE, meanwhile, until
from operating import table
from test_every_client import use_and_delete_a_group

CONSUMER, CLASSIC = "consumer", "classic"
# The library of a member that is not the one under test. Its driver starts at once.
PARTNER = "franz-go"
# Long enough for the members that are to stay, on a busy machine.
SHORT_SESSION_MS = 3000

pytestmark = pytest.mark.any_node


class Team:
    """The drivers in one group, and the records that they are to read."""

    def __init__(self, cluster, name, cleanup):
        self.cluster = cluster
        self.group = Group(cluster.bootstrap, name).configure(QUICK)
        self.drivers = []
        self.sent = []
        self._ends = {}
        self._failures = []
        self._killed = []
        self._cleanup = cleanup
        quick = {"linger.ms": 0, "retry.backoff.max.ms": 200, "reconnect.backoff.max.ms": 200, "log_level": 0}
        self._producer = Producer(cluster.librdkafka_settings() | {"enable.idempotence": True} | quick)

    def new_driver(self, library):
        self.drivers.append(self._cleanup.enter_context(contextlib.closing(Driver(library, self.cluster))))
        return self.drivers[-1]

    def join(self, library, topic, protocol=CONSUMER, *instance):
        driver = self.new_driver(library)
        driver.ask("join", self.group.name, topic, protocol, *instance)
        return driver

    def kill(self, driver):
        driver.close()
        self._killed.append(driver)
        driver.changes.append(Change(time.time_ns() // 1000, False, driver.owned))

    def until(self, what, condition):
        def attempt():
            for driver in self.drivers:
                if driver not in self._killed:
                    driver.check_running()
            return condition()

        return until(what, attempt)

    def until_shared(self, members, partitions):
        """Returns the type of the group, once it is stable."""

        def attempt():
            shares = [it.owned for it in members]
            sizes = [len(it) for it in shares]
            if frozenset().union(*shares) == partitions and max(sizes) - min(sizes) <= 1:
                return next((kind for kind, _, state in self.group.listed() if state == "Stable"), None)

        return self.until("each member has its share", attempt)

    def write(self, partitions):
        """One record to each, which is acknowledged."""
        for topic in {it[0] for it in partitions - self._ends.keys()}:
            # Left to itself, librdkafka asks about a topic that is new to it only once a second.
            self._producer.list_topics(topic, PATIENCE)
        for topic, number in partitions:
            self.sent.append(f"value-{len(self.sent)}")
            self._ends[topic, number] = self._ends.get((topic, number), 0) + 1
            self._producer.produce(topic, self.sent[-1], None, number, lambda error, _: self._failures.append(error))
        assert self._producer.flush(PATIENCE) == 0 and not any(self._failures)

    def pass_records(self, partitions):
        """Writes to these, and waits until the group has read and committed all that they hold."""
        self.write(partitions)
        ends = {it: self._ends[it] for it in partitions}
        self.until(f"the positions are {ends}", lambda: ends.items() <= self.group.positions().items())

    def read(self):
        return [it.value for driver in self.drivers for it in driver.read]

    def check_history(self, may_repeat=False):
        """No partition ever had two owners, and every record was read."""
        owners = {}
        changes = [(change, driver) for driver in self.drivers for change in driver.changes]
        for change, driver in sorted(changes, key=lambda it: it[0].moment):
            for partition in change.partitions:
                owner = owners.pop(partition, driver)
                assert owner is driver, f"{owner.client} and {driver.client} both had {partition}"
                if change.is_gain:
                    owners[partition] = driver
        self.until("every record is read", lambda: set(self.read()) == set(self.sent))
        assert may_repeat or len(self.read()) == len(self.sent), "a record was read again after its commit"


def revoked(member, since=0):
    """All that it has given up, in its changes from this one on."""
    return [it for change in member.changes[since:] if not change.is_gain for it in change.partitions]


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def team(cluster, group, cleanup):
    return Team(cluster, group, cleanup)


@pytest.fixture
def libraries(pytestconfig):
    wanted = [it for it in INCREMENTAL if it in (pytestconfig.getoption("--client") or INCREMENTAL)]
    return wanted or pytest.skip("other clients were asked for")


@pytest.fixture(params=INCREMENTAL)
def library(request, libraries):
    return request.param if request.param in libraries else pytest.skip("other clients were asked for")


def test_a_group_from_its_first_member_to_its_deletion(team, library, new_topic, group):
    driver = team.new_driver(library)
    use_and_delete_a_group(driver, driver, new_topic(4), group, CONSUMER)


def test_a_member_does_not_pause_while_others_join_and_leave(team, library, new_topic):
    topic = new_topic(8)
    partitions = whole(topic, 8)
    member = team.join(library, topic)
    assert team.until_shared([member], partitions) == CONSUMER
    team.pass_records(partitions)

    # In the classic protocol, nobody would get past a member that does not answer.
    slow = Member(team.group, topic)
    assert slow.join() == 0
    team.until("the slow member has its share", lambda: slow.confirm() == 0 and len(slow.owned) == 4)
    other = team.join(PARTNER, topic)
    team.until("the newcomer has what the member gave up", lambda: other.owned and len(member.owned) < 4)
    kept = member.owned
    team.pass_records(kept | other.owned)
    assert team.group.describe().GroupState == "Reconciling"
    assert sorted(revoked(member)) == sorted(partitions - kept)

    changes = len(member.changes)
    assert slow.leave() == 0
    team.until_shared([member, other], partitions)
    team.pass_records(partitions)
    other.ask("leave")
    team.until_shared([member], partitions)
    team.pass_records(partitions)
    assert (revoked(member, changes), member.warnings) == ([], [])
    team.check_history()


def test_the_broker_matches_an_expression_against_present_and_later_topics(team, library, new_topic, group):
    first, _ = (new_topic(2, f"{group}-{it}") for it in ("1", "other"))
    member = team.join(library, rf"^{group}-\d+$")
    team.until_shared([member], whole(first, 2))
    [shown] = team.group.describe().Members
    assert shown.SubscribedTopicNames == [] and group in shown.SubscribedTopicRegex

    partitions = whole(first, 2) | whole(new_topic(2, f"{group}-2"), 2)
    team.until_shared([member], partitions)
    team.pass_records(partitions)
    assert revoked(member) == []
    team.check_history()


def test_a_static_member_returns_to_its_partitions_and_nobody_else_notices(broker, team, library, new_topic, group):
    if (broker, library) == ("kafka", "franz-go"):
        pytest.skip("franz-go 1.22.3 steps out without its instance id, which Kafka refuses")
    topic = new_topic(4)
    partitions = whole(topic, 4)
    member, other = team.join(library, topic, CONSUMER, "pod-0"), team.join(PARTNER, topic)
    team.until_shared([member, other], partitions)
    team.pass_records(partitions)
    share, others_share, changes = member.owned, other.owned, len(other.changes)

    member.ask("leave")
    team.write(share)
    team.pass_records(others_share)
    member.ask("join", group, topic, CONSUMER, "pod-0")
    team.pass_records(partitions)

    assert (member.owned, other.owned, revoked(other, changes), member.warnings) == (share, others_share, [], [])
    assert {it.InstanceId for it in team.group.describe().Members} == {"pod-0", None}
    team.check_history()


def test_a_running_group_is_rolled_to_the_new_protocol_and_back(team, library, new_topic, group):
    topic = new_topic(4)
    partitions = whole(topic, 4)

    def works_as(kind, *members):
        assert team.until_shared(members, partitions) == kind
        team.pass_records(partitions)

    member = team.join(library, topic, CLASSIC)
    works_as(CLASSIC, member)
    other = team.join(PARTNER, topic)
    works_as(CONSUMER, member, other)
    for protocol, member_types in [(CONSUMER, [1, 1]), (CLASSIC, [0, 1])]:
        member.ask("leave")
        member.ask("join", group, topic, protocol)
        works_as(CONSUMER, member, other)
        assert sorted(it.MemberType for it in team.group.describe().Members) == member_types
    other.ask("leave")
    works_as(CLASSIC, member)
    team.check_history()


def test_each_transfer_is_booked_once_though_an_instance_outlives_its_session(cluster, libraries, group, cleanup):
    """Its transaction is open meanwhile, and the positions that it then sends must be refused."""
    jobs = []
    for library in libraries:
        name = f"{group}-{library}"
        for topic in ("transfers", "entries"):
            Topics(FIXED).create(cluster, f"{name}-{topic}", PARTITIONS)
        Group(cluster.bootstrap, name).configure(QUICK | {SESSION_TIMEOUT: SHORT_SESSION_MS})
        jobs.append(cleanup.enter_context(contextlib.closing(Job(name, cluster, library, [CONSUMER]))))

    def until_each(what, holds):
        for job in jobs:
            until(f"{job.name} {what}", lambda job=job: [it.offer() for it in jobs] and holds(job))

    def until_all_book_again():
        until_each("has both members", lambda job: job.is_shared_by(job.instances))
        marks = {job: len(job.transfers) for job in jobs}
        until_each("books", lambda job: job.has_booked_since(marks[job]))

    until_all_book_again()
    for job in jobs:
        job.instances[0].set_trap(WRITTEN)
    until_each("is trapped", lambda job: job.instances[0].is_trapped())
    for job in jobs:
        job.instances[0].freeze()
    until_each("has dropped its zombie", lambda job: job.is_shared_by(job.instances[1:]))
    assert {it for job in jobs for it, _, _ in Group(cluster.bootstrap, job.name).listed()} == {CONSUMER}
    for job in jobs:
        job.instances[0].thaw()
    until_all_book_again()

    outcomes = {job.name: outcome(job) for job in jobs}
    assert {name: it.anomalies for name, it in outcomes.items() if it.anomalies} == {}
    assert [name for name, it in outcomes.items() if not it.aborted_entries] == [], "a zombie has committed"


@pytest.mark.rangelog_only("elastic topics")
def test_no_member_notices_the_splits_and_merges_of_an_elastic_topic(team, cluster, libraries):
    topic = elastic.create(cluster)
    partitions = whole(topic, len(elastic.PARTITIONS))
    members = [team.join(it, topic) for it in libraries]
    team.until_shared(members, partitions)
    changes = [len(it.changes) for it in members]
    epoch = team.group.describe().GroupEpoch

    for change in elastic.RESHAPES:
        meanwhile(lambda: team.pass_records(partitions), elastic.reshape, cluster, topic, *change)
    team.pass_records(partitions)
    assert [revoked(it, since) + it.warnings for it, since in zip(members, changes)] == [[]] * len(members)
    assert team.group.describe().GroupEpoch == epoch

    team.until_shared([*members, team.join(PARTNER, topic)], partitions)
    team.pass_records(partitions)
    team.check_history()


@pytest.mark.rangelog_only("its failover takes seconds, where Kafka first waits out the session of a broker")
def test_a_killed_coordinator_moves_no_partition_and_a_killed_member_only_its_own(
    own_cluster, group, libraries, cleanup
):
    cluster = own_cluster(3)
    cluster.start(cluster.nodes)
    topic, partitions = "orders", whole("orders", 8)
    Topics(FIXED).create(cluster, topic, 8)
    team = Team(cluster, group, cleanup)
    *survivors, victim = members = [team.join(it, topic) for it in [*libraries, PARTNER]]
    team.until_shared(members, partitions)
    team.pass_records(partitions)
    until("the cluster is whole", cluster.is_whole)
    changes = [len(it.changes) for it in members]
    before = team.group.members()

    coordinator = team.group.coordinator()
    team.write(partitions)
    cluster.stop(coordinator, signal.SIGKILL)
    team.group = Group(",".join(cluster.address("kafka", it) for it in cluster.processes), group)
    team.pass_records(partitions)
    assert team.group.members() == before
    assert [revoked(it, since) for it, since in zip(members, changes)] == [[]] * len(members)

    # The new setting counts from a member's next heartbeat, and a newcomer makes each of them send one.
    team.group.configure({SESSION_TIMEOUT: SHORT_SESSION_MS})
    idle = Member(team.group)
    assert idle.join() == idle.leave() == 0
    team.until_shared(members, partitions)
    team.write(partitions)
    team.kill(victim)
    team.write(partitions)
    team.until_shared(survivors, partitions)
    team.pass_records(partitions)
    assert [revoked(it, since) for it, since in zip(survivors, changes)] == [[]] * len(survivors)
    team.check_history(may_repeat=True)


def test_the_tools_list_and_describe_a_group(team, cluster, new_topic, group):
    topic, tools = new_topic(2), Tools(cluster)
    member = team.join(PARTNER, topic)
    team.until_shared([member], whole(topic, 2))
    team.pass_records(whole(topic, 2))
    described = team.group.describe()
    member_id, epoch = described.Members[0].MemberId, str(described.GroupEpoch)

    def describe(*args):
        return tools.run("consumer-groups", "--describe", "--group", group, *args)

    assert [group, "Consumer", "consumer"] in [it.split() for it in tools.run("groups", "--list").splitlines()]
    listed = table(tools.run("consumer-groups", "--list", "--type", "consumer", "--state", "stable"))
    assert {"GROUP": group, "TYPE": "Consumer", "STATE": "Stable"} in listed
    columns = ["PARTITION", "CURRENT-OFFSET", "LAG", "CONSUMER-ID"]
    rows = sorted([row[name] for name in columns] for row in table(describe()))
    assert rows == [[it, "1", "0", member_id] for it in "01"]
    [row] = table(describe("--members", "--verbose"))
    columns = ["CURRENT-EPOCH", "CURRENT-ASSIGNMENT", "TARGET-EPOCH", "TARGET-ASSIGNMENT"]
    assert [row[name] for name in columns] == [epoch, f"{topic}:0,1"] * 2
    assert re.search(
        rf"{group}\s+\S+\s+\(\d\)\s+uniform\s+Stable\s+{epoch}\s+{epoch}\s+1", describe("--state", "--verbose")
    )

    member.ask("leave")
    tools.run("consumer-groups", "--reset-offsets", "--group", group, "--all-topics", "--to-earliest", "--execute")
    assert team.group.positions() == dict.fromkeys(whole(topic, 2), 0)


def test_kafka_configs_sets_shows_and_deletes_a_groups_settings(cluster, group, soon):
    tools, operator = Tools(cluster), Group(cluster.bootstrap, group)

    def configs(*args):
        return tools.run("configs", "--entity-type", "groups", "--entity-name", group, *args)

    def values():
        return {name: it.Value for name, it in operator.settings([HEARTBEAT_INTERVAL, SESSION_TIMEOUT]).items()}

    configs("--alter", "--add-config", f"{HEARTBEAT_INTERVAL}=6000,{SESSION_TIMEOUT}=50000")
    soon(lambda: values() == {HEARTBEAT_INTERVAL: "6000", SESSION_TIMEOUT: "50000"})
    configs("--alter", "--delete-config", SESSION_TIMEOUT)
    soon(lambda: values() == {HEARTBEAT_INTERVAL: "6000", SESSION_TIMEOUT: "45000"})
    assert re.findall(r"(?m)^\s+(\S+)=(\S*) sensitive", configs("--describe")) == [(HEARTBEAT_INTERVAL, "6000")]
