//! Delegation tokens, which are refused as by a Kafka that has no key to sign them with.

use bytes::Bytes;
use rangelog_access::Authenticator;

use super::NoRows;
use crate::kafka::{Call, code::Code, wire::messages};

messages! { Encode:
    struct CreateResponse {
        error: Code,
        owner_type: String,
        owner: String,
        requester_type: String [3..],
        requester: String [3..],
        issued_ms: i64 = -1,
        expires_ms: i64 = -1,
        renewable_until_ms: i64 = -1,
        id: String,
        hmac: Bytes,
        throttle_ms: i32,
    }
    struct ExpiryResponse { error: Code, expires_ms: i64 = -1, throttle_ms: i32 }
    struct DescribeResponse { error: Code, tokens: NoRows, throttle_ms: i32 }
}

fn refusal(authenticator: &Authenticator) -> Code {
    if authenticator.needs_login() { Code::DelegationTokenAuthDisabled } else { Code::DelegationTokenRequestNotAllowed }
}

pub(in crate::kafka) async fn create(call: &Call, _: ()) -> CreateResponse {
    CreateResponse { error: refusal(&call.frontend.authenticator), ..Default::default() }
}

/// RenewDelegationToken and ExpireDelegationToken.
pub(in crate::kafka) async fn change_expiry(call: &Call, _: ()) -> ExpiryResponse {
    ExpiryResponse { error: refusal(&call.frontend.authenticator), ..Default::default() }
}

pub(in crate::kafka) async fn describe(call: &Call, _: ()) -> DescribeResponse {
    DescribeResponse { error: refusal(&call.frontend.authenticator), ..Default::default() }
}
