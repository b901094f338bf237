//! DescribeClientQuotas, AlterClientQuotas, and the throttle times of Produce and Fetch.
//!
//! Only users have quotas. A client chooses its own id and native ones have none, so no quota on that would hold.

pub(super) mod alter;
pub(super) mod describe;

use std::time::Duration;

use rangelog_protocol::Error;
use tokio::time::Instant;

use super::{
    Call,
    code::{Code, Refusal},
    wire::{Encode, Writer, messages},
};

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
const IP: &str = "ip";

/// A throttled fetch waits at least this long before it is answered, so that a client which asks again does not spin.
const LEAST_FETCH_WAIT: Duration = Duration::from_millis(250);
/// Some clients send nothing at all for as long as they are told, not even their group's heartbeats. One that comes
/// back too early keeps its turn, and is told again.
const MAX_FETCH_THROTTLE_TIME: Duration = Duration::from_secs(2);

messages! { Decode:
    /// One part of an entity. The default entity's has no name.
    struct Component { kind: String, name: Option<String> }
}

impl Encode for Component {
    fn encode(&self, writer: &mut Writer) {
        writer.write(&self.kind);
        writer.write(&self.name);
        writer.no_tagged_fields();
    }
}

/// Waits for the connection's turn to fetch, and says how many bytes it may have. A fetch that gets none by its
/// `deadline` is to be answered with no partitions.
pub(super) async fn fetch_allowance(call: &Call, deadline: Instant) -> Option<usize> {
    call.read_turn.wait(&call.who, Some(deadline.max(Instant::now() + LEAST_FETCH_WAIT))).await
}

/// Charges the records of a response to a fetch, and gives its throttle time.
pub(super) fn charge_fetch(call: &Call, bytes: impl FnOnce() -> usize) -> i32 {
    throttle_ms(call.read_turn.charge(&call.who, bytes).min(MAX_FETCH_THROTTLE_TIME))
}

pub(super) fn throttle_ms(time: Duration) -> i32 {
    time.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX)
}

fn refusal(error: Error) -> Refusal {
    // Clients send these requests to any node, so `NotController` would tell them nothing.
    if error.kind().is_transient() {
        return Code::RequestTimedOut.because(error.message());
    }
    Refusal::on_cluster(error)
}
