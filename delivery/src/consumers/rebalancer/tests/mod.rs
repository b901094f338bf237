//! A rebalancer with a clock that tests turn, and a table that it can be restored from at any step.

mod dynamic;
mod failover;
mod instances;

use std::time::Duration;

use rangelog_peer::messages::{
    ClassicAssignment, ClassicIdentity, ClassicJoinReply, ClassicJoinRequest, ClassicPhase, ClassicProtocol,
    ClassicSyncReply, ClassicSyncRequest, ClassicVerdict as Verdict,
};
use tokio::time::Instant;

use super::{Promise, Rebalancer, Sender, at_once, refused_join, refused_sync};
use crate::table::Table;

const SESSION: u32 = 10_000;
const REBALANCE: u32 = 60_000;

struct Story {
    group: Rebalancer,
    table: Table,
    now: Instant,
    has_room: bool,
}

/// A first join, in a version that needs no invitation. `name` becomes the member's id, and is its metadata.
fn newcomer(name: &str) -> ClassicJoinRequest {
    let request = ClassicJoinRequest {
        fresh_id: name.to_owned(),
        session_timeout_ms: SESSION,
        rebalance_timeout_ms: REBALANCE,
        protocol_type: "consumer".to_owned(),
        ..Default::default()
    };
    offering(&["range"], request)
}

fn again(name: &str) -> ClassicJoinRequest {
    ClassicJoinRequest { member: name.to_owned(), ..newcomer(name) }
}

fn offering(protocols: &[&str], request: ClassicJoinRequest) -> ClassicJoinRequest {
    let protocol = |name: &&str| ClassicProtocol { name: name.to_string(), metadata: request.fresh_id.clone().into() };
    ClassicJoinRequest { protocols: protocols.iter().map(protocol).collect(), ..request }
}

fn as_instance(instance: &str, request: ClassicJoinRequest) -> ClassicJoinRequest {
    ClassicJoinRequest { instance: Some(instance.to_owned()), ..request }
}

#[track_caller]
fn answer<T: Clone>(promise: &Promise<T>) -> T {
    promise.borrow().clone().expect("it has been answered")
}

fn waits<T>(promise: &Promise<T>) -> bool {
    promise.borrow().is_none()
}

impl Story {
    fn new() -> Self {
        Self { group: Rebalancer::default(), table: Table::default(), now: Instant::now(), has_room: true }
    }

    /// Generation 1 of these newcomers, led by the first, before anyone has synced.
    fn syncing(newcomers: impl IntoIterator<Item = ClassicJoinRequest>) -> Self {
        let mut story = Self::new();
        newcomers.into_iter().for_each(|request| _ = story.join(ClassicJoinRequest { gathering_ms: 1, ..request }));
        story.pass(1);
        story
    }

    fn stable(newcomers: impl IntoIterator<Item = ClassicJoinRequest>) -> Self {
        let mut story = Self::syncing(newcomers);
        story.group.ids(|_| true).iter().for_each(|id| _ = story.sync(id));
        assert_eq!(story.state(), (ClassicPhase::Stable, 1));
        story
    }

    fn settle(&mut self) {
        self.group.advance(self.now);
        self.group.store(&mut self.table);
    }

    /// Acts only at the deadlines that the rebalancer names, as its coordinator does.
    fn pass(&mut self, milliseconds: u32) {
        let end = self.now + Duration::from_millis(milliseconds.into());
        while let Some(deadline) = self.group.next_deadline().filter(|&deadline| deadline <= end) {
            assert!(deadline > self.now, "the timer would spin");
            self.now = deadline;
            self.settle();
        }
        self.now = end;
    }

    /// Passes time while these members send heartbeats.
    fn pass_with(&mut self, milliseconds: u32, members: &[&str]) {
        for step in (0..milliseconds).step_by(1000) {
            members.iter().for_each(|member| _ = self.heartbeat(member));
            self.pass((milliseconds - step).min(1000));
        }
    }

    fn fail_over(&mut self) {
        self.group = Rebalancer::restore(&self.table, self.now).unwrap();
        self.settle();
    }

    fn join(&mut self, request: ClassicJoinRequest) -> Promise<ClassicJoinReply> {
        let promise = self.group.join(self.now, &request, |_| self.has_room);
        self.settle();
        promise.unwrap_or_else(|verdict| at_once(refused_join(&request.member, verdict)))
    }

    #[track_caller]
    fn verdict_on(&mut self, request: ClassicJoinRequest) -> Verdict {
        answer(&self.join(request)).verdict()
    }

    /// Assigns each member its id and the generation, which counts only if `member` leads.
    fn sync_request(&self, member: &str) -> ClassicSyncRequest {
        let generation = self.group.generation;
        let assign =
            |id: &String| ClassicAssignment { member: id.clone(), assignment: format!("{id}{generation}").into() };
        let assignments = self.group.members.keys().map(assign).collect();
        ClassicSyncRequest { member: member.to_owned(), generation, assignments, ..Default::default() }
    }

    fn sync(&mut self, member: &str) -> Promise<ClassicSyncReply> {
        self.sync_with(self.sync_request(member))
    }

    fn sync_with(&mut self, request: ClassicSyncRequest) -> Promise<ClassicSyncReply> {
        let promise = self.group.sync(self.now, &request, |_| self.has_room);
        self.settle();
        promise.unwrap_or_else(|verdict| at_once(refused_sync(verdict)))
    }

    fn heartbeat(&mut self, member: &str) -> Result<(), Verdict> {
        self.group.heartbeat(self.now, Sender { member, instance: None, generation: self.group.generation })
    }

    fn commit(&mut self, member: &str, generation: i32) -> Result<(), Verdict> {
        self.group.allow_commit(self.now, Sender { member, instance: None, generation })
    }

    fn leave(&mut self, member: &str, instance: Option<&str>) -> Result<(), Verdict> {
        let who = ClassicIdentity { member: member.to_owned(), instance: instance.map(str::to_owned) };
        let outcome = self.group.leave(self.now, &who, "");
        self.settle();
        outcome
    }

    fn state(&self) -> (ClassicPhase, i32) {
        (self.group.summary().phase(), self.group.generation)
    }

    fn members(&self) -> Vec<String> {
        self.group.ids(|_| true)
    }
}
