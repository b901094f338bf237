//! A node that reaches the leader but not a range's primary hears of no commit there, and must not look quiet.

use rangelog_client::{ErrorKind, TopicOptions};
use rangelog_tests::{
    simulation::{Host, Setup, Simulation},
    workload::Subject,
};

use crate::{
    queues,
    subscribers::{EVENTUALLY, Subscriber},
    support::{SECOND, ms},
};

/// Three nodes, each with the only copy of one range.
struct Stage {
    sim: Simulation,
    topic: Subject,
    leader: Host,
    /// The reader's node, which is to be cut off from `primary`.
    frontend: Host,
    primary: Host,
}

impl Stage {
    fn new() -> Self {
        let mut sim = Setup::nodes(3).tick(ms(2)).start();
        let topic = sim.create_topic("orders", TopicOptions::new().ranges(3).replicas(1));
        let leader = sim.leader().unwrap();
        let [frontend, primary] = sim.others(&[leader])[..] else { unreachable!() };
        Self { sim, topic, leader, frontend, primary }
    }

    fn range_on(&self, node: Host) -> u32 {
        (0..3).find(|&range| self.sim.primary(&self.topic, range) == node).expect("primaries are spread")
    }

    fn produce_on(&mut self, node: Host) {
        let range = self.range_on(node);
        self.sim.produce_through(&[node], &self.topic, range).unwrap();
    }

    fn group_owned_by(&mut self, node: Host) -> String {
        Subscriber::open(&mut self.sim, &[node], "orders", |it| it.group("first")).unwrap();
        self.sim.run_until_healthy();
        let coordinator = |name: &String| self.sim.label(self.sim.backend(node).delivery.coordinator_of(name).unwrap());
        (0..100).map(|number| format!("group-{number}")).find(|name| coordinator(name) == node).unwrap()
    }

    fn cut(&mut self) {
        self.sim.run_for(SECOND);
        self.sim.sever(self.frontend, self.primary);
    }
}

#[test]
fn subscribers_and_members_leave_a_node_that_is_cut_off_from_a_primary_and_get_each_record_once() {
    let mut stage = Stage::new();
    let group = stage.group_owned_by(stage.leader);
    let nodes = [stage.frontend, stage.leader];
    let alone = Subscriber::open(&mut stage.sim, &nodes, "orders", |it| it).unwrap();
    let member = Subscriber::open(&mut stage.sim, &nodes, "orders", |it| it.group(group)).unwrap();
    let mut subscribers = [alone, member];
    stage.produce_on(stage.primary);
    let first = subscribers.each_mut().map(|subscriber| subscriber.take(&mut stage.sim, 1));

    stage.cut();
    stage.produce_on(stage.primary);
    for subscriber in &mut subscribers {
        assert_eq!(subscriber.take(&mut stage.sim, 1)[0].offset, 1);
        assert_eq!(subscriber.drain(&mut stage.sim), []);
    }
    subscribers[1].commit(&mut stage.sim, &first[1]).unwrap();
}

#[test]
fn a_subscriber_that_knows_no_other_node_is_told_which_link_is_cut() {
    let mut stage = Stage::new();
    let mut subscriber = Subscriber::open(&mut stage.sim, &[stage.frontend], "orders", |it| it).unwrap();
    stage.cut();
    let error = subscriber.next(&mut stage.sim, EVENTUALLY).unwrap_err();
    let cause = format!("range {}: this node is cut off from node {}", stage.range_on(stage.primary), stage.primary);
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains(&cause), "{error}");
}

#[test]
fn a_primary_that_is_dead_for_everybody_holds_up_only_its_own_range() {
    let mut stage = Stage::new();
    let mut subscriber = Subscriber::open(&mut stage.sim, &[stage.frontend], "orders", |it| it).unwrap();
    stage.sim.power_cut(stage.primary);
    stage.sim.run_for(SECOND * 8);
    stage.produce_on(stage.frontend);
    assert_eq!(subscriber.drain(&mut stage.sim).len(), 1);
}

#[test]
fn a_busy_range_does_not_hide_from_a_following_reader_that_another_is_cut_off() {
    let mut stage = Stage::new();
    let silent = stage.range_on(stage.primary);
    let reader = stage.sim.client_of(&[stage.frontend, stage.leader], EVENTUALLY).reader("orders").follow(true);
    let found = stage.sim.spawn(async move {
        let mut reader = reader.open().await.unwrap();
        while reader.next().await.unwrap().unwrap().range != silent {}
    });
    stage.cut();
    stage.produce_on(stage.primary);
    for _ in 0..40 {
        stage.produce_on(stage.frontend);
        stage.sim.run_until_or(ms(250), |_| found.is_finished());
    }
    assert!(found.is_finished());
    stage.sim.wait(found);
}

#[test]
fn a_queue_whose_coordinator_is_cut_off_from_a_primary_fails_its_takes_until_the_link_is_mended() {
    let mut stage = Stage::new();
    let name = stage.group_owned_by(stage.frontend);
    let queue = stage.sim.client_of(&[stage.leader], EVENTUALLY / 2).queue(name, ["orders"]);
    let take = |sim: &mut Simulation| queues::take(sim, &queue, SECOND);
    assert_eq!(take(&mut stage.sim), Ok(None));
    stage.cut();
    stage.produce_on(stage.primary);
    let error = take(&mut stage.sim).unwrap_err();
    assert!(error.message().contains(&format!("cut off from node {}", stage.primary)), "{error}");

    stage.sim.heal();
    assert!(take(&mut stage.sim).unwrap().is_some());
}
