//! Static members, which keep their place across restarts.

use ClassicPhase::{Empty, Joining, Stable, Syncing};

use super::*;

/// Instance A leads as member a, and instance B follows as member b.
fn pair() -> [ClassicJoinRequest; 2] {
    [as_instance("A", newcomer("a")), as_instance("B", newcomer("b"))]
}

#[test]
fn a_static_newcomer_needs_no_invitation() {
    let request = ClassicJoinRequest { takes_invitation: true, ..as_instance("A", newcomer("a")) };
    assert_eq!(answer(&Story::new().join(request)).members[0].instance.as_deref(), Some("A"));
}

#[test]
fn a_restart_keeps_the_assignment_and_fences_the_earlier_self_in_every_request() {
    let mut story = Story::stable(pair());
    let joined = answer(&story.join(as_instance("B", newcomer("c"))));
    assert_eq!((&*joined.member, &*joined.leader, story.state()), ("c", "a", (Stable, 1)));
    assert_eq!(answer(&story.sync("c")).assignment, "b1");

    let earlier = Sender { member: "b", instance: Some("B"), generation: 1 };
    assert_eq!(story.group.heartbeat(story.now, earlier), Err(Verdict::Fenced));
    assert_eq!(story.group.allow_commit(story.now, earlier), Err(Verdict::Fenced));
    assert_eq!(story.leave("b", Some("B")), Err(Verdict::Fenced));
    assert_eq!(story.verdict_on(as_instance("B", again("b"))), Verdict::Fenced);
    let sync = ClassicSyncRequest { instance: Some("B".into()), ..story.sync_request("b") };
    assert_eq!(answer(&story.sync_with(sync)).verdict(), Verdict::Fenced);
    assert_eq!(story.verdict_on(as_instance("C", again("c"))), Verdict::UnknownMember);
}

#[test]
fn a_restarted_leader_is_told_to_skip_assigning_or_else_not_that_it_leads() {
    let mut story = Story::stable(pair());
    let old = answer(&story.join(as_instance("A", newcomer("c"))));
    assert_eq!((&*old.leader, old.skip_assignment, old.members.len()), ("a", false, 0));
    let new = answer(&story.join(ClassicJoinRequest { can_skip_assignment: true, ..as_instance("A", newcomer("d")) }));
    assert_eq!((&*new.leader, new.skip_assignment, new.members.len()), ("d", true, 2));
    assert_eq!((answer(&story.sync("d")).assignment, story.state()), ("a1".into(), (Stable, 1)));
}

#[test]
fn a_restart_rebalances_if_the_leader_is_assigning_or_the_vote_changes() {
    let mut story = Story::syncing(pair());
    let earlier = story.sync("b");
    assert!(waits(&story.join(as_instance("B", newcomer("c")))));
    assert_eq!((answer(&earlier).verdict(), story.state()), (Verdict::Fenced, (Joining, 1)));

    let [a, b] = pair();
    let mut story = Story::stable([offering(&["sticky", "range"], a), b]);
    assert!(waits(&story.join(offering(&["sticky", "range"], as_instance("B", newcomer("c"))))));
}

#[test]
fn a_static_member_that_misses_a_rebalance_is_in_the_next_generation_but_does_not_lead_it() {
    let mut story = Story::stable(pair());
    let b = story.join(offering(&["range", "new"], as_instance("B", again("b"))));
    story.pass_with(REBALANCE, &["a"]);
    assert_eq!((&*answer(&b).leader, answer(&b).members.len(), story.state()), ("b", 2, (Syncing, 2)));
}

#[test]
fn with_nobody_to_lead_a_rebalance_goes_on_until_the_sessions_end() {
    let mut story = Story::stable(pair());
    assert_eq!((story.leave("", Some("A")), story.leave("", Some("A"))), (Ok(()), Err(Verdict::UnknownMember)));
    story.pass_with(2 * REBALANCE, &["b"]);
    assert_eq!(story.state(), (Joining, 1));
    story.pass(SESSION);
    assert_eq!(story.state(), (Empty, 2));
}
