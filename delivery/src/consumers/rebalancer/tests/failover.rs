//! A new coordinator, and the requests that frontends repeat to it.

use ClassicPhase::{Empty, Stable, Syncing};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

#[test]
fn a_stable_generation_carries_on_and_its_sessions_begin_afresh() {
    let mut story = Story::stable([newcomer("a"), as_instance("B", newcomer("b"))]);
    story.pass(SESSION - 1);
    story.fail_over();
    story.pass(SESSION - 1);
    assert_eq!((story.heartbeat("a"), story.commit("b", 1)), (Ok(()), Ok(())));
    story.join(as_instance("B", newcomer("c")));
    assert_eq!((answer(&story.sync("c")).assignment, story.state()), ("b1".into(), (Stable, 1)));
}

#[test]
fn a_rebalance_goes_through_although_every_answer_is_lost_with_a_coordinator() {
    let mut story = Story::stable([newcomer("a")]);
    story.join(newcomer("b"));
    story.fail_over();
    assert_eq!(story.heartbeat("a"), Err(Verdict::Rebalancing));
    _ = (story.join(again("a")), story.join(newcomer("b")));
    story.fail_over();
    assert_eq!((story.state(), story.members().len()), ((Syncing, 2), 2));
    assert_eq!(answer(&story.join(newcomer("b"))).generation, 2);
    for member in ["b", "a"] {
        story.sync(member);
        story.fail_over();
    }
    assert_eq!(["a", "b"].map(|member| answer(&story.sync(member)).assignment), ["a2", "b2"]);
}

#[test]
fn a_request_that_is_repeated_while_it_waits_shares_the_answer() {
    let mut story = Story::stable([newcomer("a")]);
    let first = story.join(newcomer("b"));
    let second = story.join(again("b"));
    story.join(again("a"));
    assert_eq!((answer(&first).generation, answer(&second).generation), (2, 2));
}

#[derive(Clone, Debug)]
enum Step {
    Join(ClassicJoinRequest),
    Sync(&'static str),
    Heartbeat(&'static str),
    Leave(&'static str, Option<&'static str>),
    Pass(u32),
    FailOver,
}

fn step() -> impl Strategy<Value = Step> {
    let name = || proptest::sample::select(&["a", "b", "A1", "A2", "B1"][..]);
    let instance = || proptest::option::weighted(0.3, proptest::sample::select(&["A", "B"][..]));
    let offer = proptest::sample::subsequence(&["range", "sticky"][..], 1..=2);
    let join = (name(), instance(), offer, any::<[bool; 3]>()).prop_map(|(name, instance, offer, flags)| {
        let [is_new, takes_invitation, gathers] = flags;
        let request = offering(&offer, if is_new { newcomer(name) } else { again(name) });
        // A fresh id comes twice only in a repeated request, and so with the same instance.
        let instance = if is_new { (name.len() == 2).then(|| &name[..1]) } else { instance };
        let instance = instance.map(str::to_owned);
        let gathering_ms = if gathers { 3000 } else { 0 };
        Step::Join(ClassicJoinRequest { instance, takes_invitation, gathering_ms, ..request })
    });
    prop_oneof![
        8 => join,
        6 => name().prop_map(Step::Sync),
        2 => name().prop_map(Step::Heartbeat),
        1 => (name(), instance()).prop_map(|(name, instance)| Step::Leave(name, instance)),
        2 => (0..SESSION).prop_map(Step::Pass),
        1 => Just(Step::FailOver),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 256, failure_persistence: None, ..Config::default() })]

    #[test]
    fn in_any_order_of_events_the_table_has_the_whole_state_and_every_request_is_answered(steps in vec(step(), 1..60)) {
        let mut story = Story::new();
        let mut joins = Vec::new();
        let mut syncs = Vec::new();
        for step in steps {
            let generation = story.group.generation;
            match step {
                Step::Join(request) => joins.push(story.join(request)),
                Step::Sync(member) => syncs.push(story.sync(member)),
                Step::Heartbeat(member) => _ = story.heartbeat(member),
                Step::Leave(member, instance) => _ = story.leave(member, instance),
                Step::Pass(milliseconds) => story.pass(milliseconds),
                Step::FailOver => {
                    story.fail_over();
                    joins.clear();
                    syncs.clear();
                }
            }
            let live = &story.group;
            let restored = Rebalancer::restore(&story.table, story.now).unwrap();
            prop_assert!(live.generation >= generation);
            prop_assert_eq!(live.has_members(), story.state().0 != Empty);
            prop_assert_eq!(live.description(), restored.description());
            prop_assert_eq!((live.generation, &live.leader), (restored.generation, &restored.leader));
            prop_assert_eq!(&live.instances, &restored.instances);
            prop_assert!(live.profiles().eq(restored.profiles()) && live.invitations.keys().eq(restored.invitations.keys()));
        }
        story.pass(10 * REBALANCE);
        prop_assert!(!joins.iter().any(waits) && !syncs.iter().any(waits));
        prop_assert_eq!((story.state().0, story.group.next_deadline()), (Empty, None));
        prop_assert!(story.table.entries(&[]).count() <= 1);
    }
}
