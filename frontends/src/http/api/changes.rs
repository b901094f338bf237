//! The changes that the console makes. Each takes the same permission, and leaves the same line in the audit log, as
//! through any other protocol.

use std::collections::BTreeMap;

use rangelog_access::{Need, Principal};
use rangelog_cluster::{NewTopic, TopicChange};
use rangelog_delivery::Reset;
use rangelog_protocol::{ErrorKind, Result, access::Permission::Describe, start::parse_to};
use serde_json::{Value, json};

use super::{letters, query::Query};
use crate::{Backend, native::invalid, shared};

#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    CreateTopic,
    AlterTopic,
    DeleteTopic,
    ResetGroup,
    DeleteGroup,
    ResendLetter,
    AbortTransaction,
}

impl Change {
    pub async fn make(self, backend: &Backend, who: &Principal, form: &Query) -> Result<Value> {
        let Backend { cluster, delivery, .. } = backend;
        match self {
            Self::CreateTopic => {
                let elastic = form.flag("elastic")?;
                let spec = NewTopic {
                    name: form.name("topic")?.trim().to_owned(),
                    ranges: form.number("ranges")?.or((!elastic).then_some(backend.topics.default_ranges)),
                    replicas: form.number("replicas")?,
                    settings: settings(form.text("settings"))?,
                    elastic,
                    ..NewTopic::default()
                };
                shared::create_topic(cluster, who, spec).await?;
            }
            Self::AlterTopic => {
                let change = TopicChange {
                    ranges: form.number("ranges")?,
                    replicas: form.number("replicas")?,
                    settings: settings(form.text("settings"))?,
                    assignments: Vec::new(),
                };
                shared::alter_topic(cluster, who, same_topic(backend, who, form).await?, change).await?;
            }
            Self::DeleteTopic => shared::delete_topic(cluster, who, same_topic(backend, who, form).await?).await?,
            Self::ResetGroup => return reset(backend, who, form).await,
            Self::DeleteGroup => shared::delete_group(delivery, who, form.name("group")?).await?,
            Self::ResendLetter => return letters::resend(backend, who, form).await,
            Self::AbortTransaction => {
                shared::abort_transaction(delivery, who, form.name("id")?, form.number("number")?).await?
            }
        }
        Ok(json!({}))
    }
}

/// The topic's name, unless the page that sent the form showed an earlier topic of that name.
async fn same_topic<'a>(backend: &Backend, who: &Principal, form: &'a Query) -> Result<&'a str> {
    let name = form.name("topic")?;
    let Some(shown) = form.number::<u64>("topic_id")? else { return Ok(name) };
    who.check(Need::Topic(Describe, name)).await?;
    if backend.cluster.refresh().await?.topic(name).is_some_and(|topic| topic.id.0 != shown) {
        return Err(
            ErrorKind::Conflict.error(format!("topic {name} has been deleted and created again; look at it first"))
        );
    }
    Ok(name)
}

async fn reset(backend: &Backend, who: &Principal, form: &Query) -> Result<Value> {
    let reset = Reset {
        group: form.name("group")?.to_owned(),
        topic: form.name("topic")?.trim().to_owned(),
        range: form.number("range")?,
        to: shared::reset_target(Some(parse_to(form.text("to"), backend.runtime.now_ms())?))?,
        dry_run: form.flag("dry_run")?,
        create: None,
    };
    let moved = shared::reset_group(&backend.delivery, who, reset).await?;
    let ranges = moved.iter().map(|it| json!({ "range": it.range, "before": it.from, "after": it.to }));
    Ok(json!({ "ranges": Vec::from_iter(ranges) }))
}

/// One `KEY=VALUE` a line.
fn settings(text: &str) -> Result<BTreeMap<String, String>> {
    let setting = |line: &str| {
        let (key, value) =
            line.split_once('=').ok_or_else(|| invalid("write each setting as KEY=VALUE, on a line of its own"))?;
        Ok((key.trim().to_owned(), value.trim().to_owned()))
    };
    text.lines().filter(|line| !line.trim().is_empty()).map(setting).collect()
}
