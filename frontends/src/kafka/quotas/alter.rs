//! AlterClientQuotas. Each entity succeeds or fails alone, and wholly.

use std::collections::BTreeMap;

use rangelog_protocol::quota::{QuotaChange, QuotaEntity, Rate};

use super::{Component, USER, refusal};
use crate::kafka::{
    Call,
    code::{MAX_EXPLAINED, Refusal, invalid},
    wire::messages,
};

messages! { Decode:
    struct AlterRequest { entries: Vec<Entry>, validate_only: bool }
    struct Entry { entity: Vec<Component>, operations: Vec<Operation> }
    struct Operation { key: String, value: f64, remove: bool }
}

messages! { Encode:
    struct AlterResponse { throttle_ms: i32, entries: Vec<Outcome> }
    struct Outcome { refusal: Refusal, entity: Vec<Component> }
}

pub(in crate::kafka) async fn alter(call: &Call, request: AlterRequest) -> AlterResponse {
    let allowed = call.who.check_alters_quotas().await.map_err(refusal);
    let changes = Vec::from_iter(request.entries.iter().map(change));
    let mut mentions = BTreeMap::<_, usize>::new();
    changes.iter().flatten().for_each(|change| *mentions.entry(change.entity()).or_default() += 1);

    let mut response = AlterResponse::default();
    let mut refusals = 0;
    for (entry, change) in request.entries.into_iter().zip(&changes) {
        let outcome = match allowed.as_ref().and(change.as_ref()) {
            Err(refusal) => Err(refusal.clone()),
            Ok(change) if mentions[change.entity()] > 1 => Err(invalid("the request names this entity twice")),
            Ok(change) if request.validate_only => {
                call.backend.cluster.metadata().could_alter_quota(change).map_err(refusal)
            }
            Ok(change) => call.who.alter_quota(change).await.map(drop).map_err(refusal),
        };
        refusals += usize::from(outcome.is_err());
        let mut refusal = outcome.err().unwrap_or_default();
        refusal.message.take_if(|_| refusals > MAX_EXPLAINED);
        response.entries.push(Outcome { refusal, entity: entry.entity });
    }
    response
}

fn change(Entry { entity, operations }: &Entry) -> Result<QuotaChange, Refusal> {
    let entity = match &entity[..] {
        [Component { kind, name }] if kind == USER => QuotaEntity::named(name.clone()),
        _ => return Err(invalid("only users have quotas; name one user or the default, and no client id or address")),
    };
    let mut rates = Vec::new();
    for Operation { key, value, remove } in operations {
        match key.parse::<Rate>() {
            Ok(rate) if *remove => rates.push((rate, None)),
            // A value that is out of range becomes the nearest that fits, which is refused too.
            Ok(rate) if value.fract() == 0.0 => rates.push((rate, Some(bytes_per_second(*value)))),
            Ok(rate) => return Err(invalid(format!("{rate} is a whole number of bytes a second"))),
            // Tools remove all that they do not set, and what is never stored is gone already.
            Err(_) if *remove => {}
            Err(unknown) => return Err(refusal(unknown)),
        }
    }
    QuotaChange::new(entity, rates).map_err(refusal)
}

/// Java's largest `long`, which people write for no limit, arrives rounded up.
fn bytes_per_second(value: f64) -> u64 {
    if value == i64::MAX as f64 { i64::MAX as u64 } else { value as u64 }
}
