//! Transactional ids, those with the oldest open transactions first.

use std::cmp::Reverse;

use rangelog_access::Principal;
use rangelog_protocol::Result;
use serde_json::{Value, json};

use super::query::Query;
use crate::{Backend, shared::list_transactions};

pub(super) async fn list(backend: &Backend, who: &Principal, query: &Query) -> Result<Value> {
    let filter = query.text("filter").to_lowercase();
    let mut all = list_transactions(backend, who).await?;
    all.retain(|transaction| transaction.id.to_lowercase().contains(&filter));
    all.sort_by_key(|transaction| Reverse(transaction.age_ms));
    let (shown, paging) = query.page()?.of(&all);
    let rows = shown.iter().map(|it| {
        json!({
            "id": it.id,
            "state": it.state().as_str_name().trim_start_matches("TRANSACTION_STATE_").to_lowercase(),
            // As text, since JavaScript would round a large number.
            "number": it.number.to_string(),
            "age_ms": it.age_ms,
            "timeout_ms": it.timeout_ms,
        })
    });
    Ok(json!({ "transactions": Vec::from_iter(rows), "paging": paging }))
}
