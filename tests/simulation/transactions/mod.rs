//! Transactions (T1 to T7), written by Kafka's producers, and read by its consumers and by the Rust client.
//!
//! Each record's value is one letter. A story that has a planted fault returns the promise that it found broken.

mod coordinators;
mod elastic;
mod late;
mod positions;
mod readers;
mod stage;

use rangelog_client::TopicOptions;
use rangelog_runtime::Sabotage;
use rangelog_tests::simulation::Setup;

use crate::support::ms;

const TOPIC: &str = "payments";
const ID: &str = "bank";
const PARTITIONS: u32 = 2;

type Verdict = Result<(), String>;

/// Three nodes that merge no segments.
fn setup() -> Setup {
    Setup::nodes(3).tick(ms(10)).configure(|_, settings| settings.broker.cleaner.merge_delay = ms(3_600_000))
}

fn partitioned() -> TopicOptions {
    TopicOptions::new().ranges(PARTITIONS)
}

/// Checks that a story passes as the product is, and that with the fault it fails for the reason given.
#[track_caller]
fn catches(sabotage: Sabotage, reason: &str, story: impl Fn(Setup) -> Verdict) {
    assert_eq!(story(setup()), Ok(()), "with the safeguard");
    let verdict = story(setup().sabotage(Some(sabotage)));
    assert!(verdict.as_ref().is_err_and(|why| why.contains(reason)), "{sabotage:?} gave {verdict:?}");
}
