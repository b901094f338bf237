//! Members that are known only by the ids that they were given.

use ClassicPhase::{Empty, Joining, Stable, Syncing};

use super::{super::member::EXPECTED_MS, *};
use crate::consumers::MAX_MEMBERS;

fn invited(name: &str) -> ClassicJoinRequest {
    ClassicJoinRequest { takes_invitation: true, ..newcomer(name) }
}

#[test]
fn the_leader_alone_sees_the_members_and_each_gets_its_own_assignment() {
    let mut story = Story::stable([newcomer("b")]);
    let a = story.join(newcomer("a"));
    assert!(waits(&a));
    assert_eq!(story.heartbeat("b"), Err(Verdict::Rebalancing));

    let b = answer(&story.join(again("b")));
    let a = answer(&a);
    assert_eq!((a.generation, &*a.leader, &*a.protocol, a.members.len()), (2, "b", "range", 0));
    assert_eq!(Vec::from_iter(b.members.iter().map(|it| (&*it.id, &it.metadata[..]))), [("a", &b"a"[..]), ("b", b"b")]);
    let a = story.sync("a");
    assert!(waits(&a));
    assert_eq!(story.heartbeat("a"), Ok(()));
    assert_eq!(answer(&story.sync("b")).assignment, "b2");
    assert_eq!(answer(&a).assignment, "a2");
    assert_eq!(answer(&story.sync("a")).assignment, "a2");
}

#[test]
fn a_member_that_the_leader_leaves_out_gets_nothing_rather_than_its_old_assignment() {
    let mut story = Story::stable([newcomer("a"), newcomer("b")]);
    _ = (story.join(again("a")), story.join(again("b")));
    story.sync_with(ClassicSyncRequest { assignments: Vec::new(), ..story.sync_request("a") });
    let assignment = answer(&story.sync("b"));
    assert_eq!((assignment.verdict(), assignment.assignment.len()), (Verdict::Accepted, 0));
}

#[test]
fn an_empty_group_gathers_newcomers_but_not_past_the_rebalance_timeout() {
    let gathering = |name: &str| ClassicJoinRequest { gathering_ms: 3000, ..newcomer(name) };
    let mut story = Story::new();
    let first = story.join(gathering("a"));
    story.pass(2999);
    story.join(gathering("b"));
    story.pass(2999);
    assert!(waits(&first));
    story.pass(1);
    assert_eq!(answer(&first).members.len(), 2);

    let mut story = Story::new();
    for number in 0..REBALANCE / 2000 {
        assert!(waits(&story.join(gathering(&number.to_string()))));
        story.pass(2000);
    }
    assert_eq!(story.state(), (Syncing, 1));
}

#[test]
fn an_invitation_starts_no_rebalance_but_holds_one_up_for_a_moment() {
    let mut story = Story::stable([newcomer("a")]);
    let invitation = answer(&story.join(invited("b")));
    assert_eq!((invitation.verdict(), &*invitation.member, story.state()), (Verdict::Invited, "b", (Stable, 1)));
    story.join(invited("c"));
    _ = (story.join(again("b")), story.join(again("a")));
    story.pass(EXPECTED_MS - 1);
    assert_eq!(story.state(), (Joining, 1));
    story.pass(1);
    assert_eq!((story.state(), story.members()), ((Syncing, 2), vec!["a".into(), "b".into()]));
}

#[test]
fn an_invitation_is_good_for_a_session() {
    let mut story = Story::stable([newcomer("a")]);
    _ = (story.join(invited("b")), story.join(invited("c")));
    story.pass_with(SESSION - 1, &["a"]);
    assert!(waits(&story.join(again("b"))));
    story.pass(1);
    assert_eq!(story.verdict_on(again("c")), Verdict::UnknownMember);
}

#[test]
fn an_invitation_whose_answer_died_with_the_coordinator_does_not_stop_the_group_for_a_session() {
    let mut story = Story::stable([newcomer("a")]);
    story.join(invited("lost"));
    story.fail_over();
    _ = (story.join(invited("b")), story.join(again("b")), story.join(again("a")));
    story.pass(EXPECTED_MS);
    assert_eq!(story.state(), (Syncing, 2));
}

#[test]
fn leaving_gives_up_an_invitation() {
    let mut story = Story::stable([newcomer("a")]);
    _ = (story.join(invited("b")), story.join(again("a")));
    assert_eq!((story.leave("b", None), story.state()), (Ok(()), (Syncing, 2)));
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends_and_a_commit_counts_as_a_sign_of_life() {
    let mut story = Story::stable([newcomer("a"), newcomer("b")]);
    story.pass(SESSION - 1);
    assert_eq!((story.commit("b", 1), story.state()), (Ok(()), (Stable, 1)));
    story.pass(1);
    assert_eq!((story.heartbeat("a"), story.heartbeat("b")), (Err(Verdict::UnknownMember), Err(Verdict::Rebalancing)));
    assert_eq!(answer(&story.join(again("b"))).leader, "b");
}

#[test]
fn a_member_that_beats_but_does_not_join_has_until_the_rebalance_timeout_and_those_who_wait_do_not_expire() {
    let mut story = Story::stable([newcomer("a")]);
    let b = story.join(newcomer("b"));
    story.pass_with(REBALANCE - 1, &["a"]);
    assert!(waits(&b));
    story.pass(1);
    assert_eq!((&*answer(&b).leader, story.members()), ("b", vec!["b".into()]));
    story.pass(SESSION - 1);
    assert_eq!(story.heartbeat("b"), Ok(()));
}

#[test]
fn a_member_that_beats_but_never_syncs_is_removed_whether_or_not_it_leads() {
    let mut story = Story::syncing([newcomer("a"), newcomer("b")]);
    let b = story.sync("b");
    story.pass_with(REBALANCE, &["a"]);
    assert_eq!((answer(&b).verdict(), story.members()), (Verdict::Rebalancing, vec!["b".into()]));

    let mut story = Story::syncing([newcomer("a"), newcomer("b")]);
    story.sync("a");
    story.pass_with(REBALANCE, &["a", "b"]);
    assert_eq!((story.state(), story.members()), ((Joining, 1), vec!["a".into()]));
}

#[test]
fn joining_again_rebalances_only_for_the_leader_or_with_news() {
    let stable = || Story::stable([newcomer("a"), newcomer("b")]);
    assert_eq!(answer(&stable().join(again("b"))).generation, 1);
    assert!(waits(&stable().join(again("a"))));
    // A cooperative member that has given up ranges says so in its metadata (KIP-429).
    assert!(waits(&stable().join(ClassicJoinRequest { member: "b".into(), ..newcomer("fewer") })));
    let repeated = answer(&Story::syncing([newcomer("a"), newcomer("b")]).join(again("a")));
    assert_eq!((repeated.generation, repeated.members.len()), (1, 2));
}

#[test]
fn a_member_that_leaves_is_answered_and_the_last_one_empties_the_group() {
    let mut story = Story::stable([newcomer("a"), newcomer("b")]);
    let a = story.join(again("a"));
    assert_eq!((story.leave("a", None), story.leave("a", None)), (Ok(()), Err(Verdict::UnknownMember)));
    assert_eq!(answer(&a).verdict(), Verdict::UnknownMember);
    assert_eq!((story.leave("b", None), story.state()), (Ok(()), (Empty, 2)));
    assert_eq!((story.group.protocol_type(), story.group.next_deadline()), ("consumer", None));
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_have_and_the_leader_breaks_a_tie() {
    let chosen = |offers: &[&[&str]]| {
        let newcomers = offers.iter().zip(["z", "y", "x"]).map(|(offer, name)| offering(offer, newcomer(name)));
        Story::syncing(newcomers).group.protocol
    };
    assert_eq!(chosen(&[&["sticky", "range"], &["sticky", "range"], &["range"]]), "range");
    assert_eq!(chosen(&[&["sticky", "range"], &["range", "sticky"], &["own", "range", "sticky"]]), "range");
    assert_eq!(chosen(&[&["sticky", "range"], &["range", "sticky"]]), "sticky");
}

#[test]
fn a_join_with_nothing_in_common_is_refused_and_disturbs_nobody() {
    let typed = |name: &str| ClassicJoinRequest { protocol_type: name.to_owned(), ..newcomer("b") };
    let mut story = Story::new();
    for request in [typed(""), offering(&[], newcomer("b")), offering(&["range"; 17], newcomer("b"))] {
        assert_eq!(story.verdict_on(request), Verdict::WrongProtocol);
    }
    assert!(story.table.is_blank());

    let mut story = Story::stable([newcomer("a")]);
    for request in [typed("connect"), offering(&["sticky"], newcomer("b")), offering(&["sticky"], again("stranger"))] {
        assert_eq!((story.verdict_on(request), story.state()), (Verdict::WrongProtocol, (Stable, 1)));
    }
    assert_eq!(answer(&story.join(offering(&["sticky"], again("a")))).protocol, "sticky");
    story.leave("a", None).unwrap();
    assert_eq!(answer(&story.join(typed("connect"))).protocol_type, "connect");
}

#[test]
fn a_sync_is_refused_for_its_member_then_its_generation_then_its_protocol_then_the_rebalance() {
    let mut story = Story::stable([newcomer("a"), newcomer("b")]);
    story.join(again("a"));
    let mut verdict = |member: &str, generation, protocol: &str| {
        let request = ClassicSyncRequest { generation, protocol: Some(protocol.into()), ..story.sync_request(member) };
        answer(&story.sync_with(request)).verdict()
    };
    assert_eq!(verdict("c", 7, "sticky"), Verdict::UnknownMember);
    assert_eq!(verdict("b", 7, "sticky"), Verdict::WrongGeneration);
    assert_eq!(verdict("b", 1, "sticky"), Verdict::WrongProtocol);
    assert_eq!(verdict("b", 1, "range"), Verdict::Rebalancing);
}

#[test]
fn members_commit_until_their_generation_ends_and_outsiders_only_while_there_are_none() {
    assert_eq!(Story::new().commit("", -1), Ok(()));
    assert_eq!(Story::new().commit("a", 1), Err(Verdict::UnknownMember));
    let mut story = Story::stable([newcomer("a")]);
    assert_eq!(story.commit("", -1), Err(Verdict::UnknownMember));
    assert_eq!(story.commit("a", -1), Err(Verdict::WrongGeneration));
    story.join(newcomer("b"));
    assert_eq!(story.commit("a", 1), Ok(()));
    story.join(again("a"));
    assert_eq!(story.commit("a", 1), Err(Verdict::WrongGeneration));
    assert_eq!(story.commit("a", 2), Err(Verdict::Rebalancing));
    story.sync("a");
    assert_eq!(story.commit("a", 2), Ok(()));
}

#[test]
fn a_full_group_turns_away_newcomers_and_growth_but_not_its_members() {
    let mut story = Story::stable([newcomer("a")]);
    story.has_room = false;
    assert_eq!(story.verdict_on(newcomer("b")), Verdict::Full);
    assert_eq!(story.verdict_on(offering(&["range", "sticky"], again("a"))), Verdict::Full);
    assert_eq!(story.verdict_on(again("a")), Verdict::Accepted);
    let assignments = vec![ClassicAssignment { member: "a".into(), assignment: "larger".into() }];
    let refused = story.sync_with(ClassicSyncRequest { assignments, ..story.sync_request("a") });
    assert_eq!((answer(&refused).verdict(), story.state()), (Verdict::Full, (Joining, 2)));

    let mut story = Story::new();
    (0..MAX_MEMBERS).for_each(|number| _ = story.group.join(story.now, &invited(&number.to_string()), |_| true));
    assert_eq!(story.verdict_on(invited("late")), Verdict::Full);
    assert!(waits(&story.join(again("7"))));
}

#[test]
fn a_description_keeps_its_assignments_in_a_rebalance_and_loses_its_metadata() {
    let shown = |story: &Story| {
        let description = story.group.description();
        (description.protocol, description.members[0].metadata.clone(), description.members[0].assignment.clone())
    };
    let mut story = Story::stable([newcomer("a")]);
    assert_eq!(shown(&story), ("range".into(), "a".into(), "a1".into()));
    story.join(newcomer("b"));
    assert_eq!(shown(&story), ("".into(), "".into(), "a1".into()));
}
