//! DescribeClientQuotas. A filter on client ids or addresses is valid, and matches nothing.

use std::collections::BTreeMap;

use rangelog_protocol::quota::{Quota, QuotaEntity};

use super::{CLIENT_ID, Component, IP, USER, refusal};
use crate::kafka::{
    Call,
    code::{Code, Refusal, invalid},
    wire::messages,
};

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

messages! { Decode:
    struct DescribeRequest { conditions: Vec<Condition>, strict: bool }
    struct Condition { kind: String, how: i8, name: Option<String> }
}

messages! { Encode:
    struct DescribeResponse { throttle_ms: i32, refusal: Refusal, entries: Option<Vec<Entry>> }
    struct Entry { entity: Vec<Component>, values: Vec<Value> }
    struct Value { key: String, value: f64 }
}

enum Filter {
    Nothing,
    Only(QuotaEntity),
    All,
}

pub(in crate::kafka) async fn describe(call: &Call, request: DescribeRequest) -> DescribeResponse {
    match entries(call, request).await {
        Ok(entries) => DescribeResponse { entries: Some(entries), ..Default::default() },
        Err(refusal) => DescribeResponse { refusal, ..Default::default() },
    }
}

async fn entries(call: &Call, request: DescribeRequest) -> Result<Vec<Entry>, Refusal> {
    let mut quotas = call.who.all_quotas().await.map_err(refusal)?;
    match filter(request)? {
        Filter::Nothing => quotas.clear(),
        Filter::Only(wanted) => quotas.retain(|(entity, _)| *entity == wanted),
        Filter::All => {}
    }
    Ok(quotas.into_iter().map(|(entity, quota)| entry(&entity, quota)).collect())
}

/// An entity must have each kind of part that the request names, and if that is strict, no other.
fn filter(DescribeRequest { conditions, strict }: DescribeRequest) -> Result<Filter, Refusal> {
    let mut filters = BTreeMap::new();
    for Condition { kind, how, name } in conditions {
        let kind = match [USER, CLIENT_ID, IP].into_iter().find(|&known| known == kind) {
            Some(known) => known,
            None if kind.is_empty() => return Err(invalid("an entity type is empty")),
            None => return Err(Code::UnsupportedVersion.because("the entity types are user, client-id and ip")),
        };
        let filter = match (how, name) {
            (MATCH_EXACT, Some(name)) => Filter::Only(QuotaEntity::User(name)),
            (MATCH_DEFAULT, None) => Filter::Only(QuotaEntity::Default),
            (MATCH_ANY, None) => Filter::All,
            _ => return Err(invalid("match type 0 needs a name, 1 and 2 take none, and there are no others")),
        };
        if filters.insert(kind, filter).is_some() {
            return Err(invalid(format!("the filter names the entity type {kind} twice")));
        }
    }
    match filters.len() {
        0 if strict => Ok(Filter::Nothing),
        0 => Ok(Filter::All),
        1 => Ok(filters.remove(USER).unwrap_or(Filter::Nothing)),
        _ if filters.contains_key(IP) => Err(invalid("a filter on ip cannot name another entity type")),
        _ => Ok(Filter::Nothing),
    }
}

fn entry(entity: &QuotaEntity, quota: Quota) -> Entry {
    Entry {
        entity: vec![Component { kind: USER.to_owned(), name: entity.user().map(str::to_owned) }],
        values: quota.rates().map(|(rate, value)| Value { key: rate.to_string(), value: value as f64 }).collect(),
    }
}
