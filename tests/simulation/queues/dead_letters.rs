//! Where dead letters go, and how long they stay.

use std::collections::BTreeSet;

use super::*;
use crate::support::let_days_pass;

fn fail_one(sim: &mut Simulation, topic: &str, value: &str) {
    produce(sim, topic, &[value]);
    let queue = workers(sim, &[topic]);
    let job = expect(sim, &queue, NOW, value);
    nack(sim, &job, None).unwrap();
    sim.run_for(SECOND);
}

fn one_attempt() -> TopicOptions {
    TopicOptions::new().set("queue.max_attempts", "1")
}

#[test]
fn dead_letters_stay_unless_their_topic_is_given_a_retention() {
    let mut sim = stage(one_attempt(), &[]);
    sim.set_tick(ms(10));
    // This dead-letter topic has the settings that a queue gave it at format level 1.
    sim.create_topic("old.dead-letter", TopicOptions::new().set("max.message.bytes", "32MiB"));
    sim.create_topic("brief.dead-letter", TopicOptions::new().set("retention.ms", "7d"));
    sim.create_topic("old", one_attempt());
    sim.create_topic("brief", one_attempt());
    ["jobs", "old", "brief"].into_iter().for_each(|topic| fail_one(&mut sim, topic, "J1"));
    // This seals the letters' segments.
    sim.nodes().for_each(|node| sim.restart(node));
    sim.run_until_healthy();

    let_days_pass(&mut sim, 365);

    for (topic, wanted) in [("jobs.dead-letter", "J1"), ("old.dead-letter", "J1"), ("brief.dead-letter", "-")] {
        let dead = sim.client().queue("post-mortem", [topic]);
        assert_eq!(shown(&take(&mut sim, &dead, NOW).unwrap()), wanted, "{topic}");
    }
}

#[test]
fn topics_with_long_names_that_begin_alike_have_dead_letter_topics_of_their_own() {
    let mut sim = Simulation::with_nodes(1);
    let names = ["", "a", "b"].map(|ending| format!("{}{ending}", "x".repeat(237)));
    for name in names.clone() {
        let created = name.clone();
        sim.ask(|client| async move { client.create_topic(&created, one_attempt()).await }).unwrap();
        fail_one(&mut sim, &name, &name);
    }

    let metadata = sim.metadata();
    let mut found = BTreeSet::new();
    for topic in metadata.topics().filter(|topic| topic.name.contains(".dead-letter")) {
        assert_eq!(topic.settings.retention_age, None);
        let dead = sim.client().queue("post-mortem", [&topic.name]);
        found.insert(shown(&take(&mut sim, &dead, NOW).unwrap()));
        expect_none(&mut sim, &dead, NOW);
    }
    assert_eq!(found, names.into());
}
