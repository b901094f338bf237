//! The settings of a group.

use std::collections::BTreeMap;

use rangelog_access::Need;
use rangelog_cluster::Metadata;
use rangelog_protocol::{
    Error, ErrorKind,
    access::Permission,
    group::GROUP_SETTINGS,
    kafka_settings::{SWITCH, Takes},
};

use super::{Setting, Type, source};
use crate::{
    kafka::{
        Call,
        code::{Code, Refusal, if_invalid, invalid},
    },
    shared,
};

pub(super) fn describe(call: &Call, metadata: &Metadata, group: &str) -> Result<Vec<Setting>, Refusal> {
    call.who.check_now(Need::Group(Permission::DescribeConfigs, group)).map_err(refusal)?;
    check_named(group)?;
    let settings = metadata.group_settings(group);
    let rows = settings.values().map(|(setting, value)| {
        let kind = match setting.takes {
            SWITCH => Type::Boolean,
            Takes::Age(_) | Takes::Between(..) => Type::Int,
            _ => Type::Text,
        };
        let source = if settings.overrides.contains_key(setting.key) { source::GROUP } else { source::DEFAULT };
        Setting { name: setting.key, value, kind, source }
    });
    Ok(rows.collect())
}

/// An empty value brings back a default, and so does leaving the setting out if `resets_others`.
pub(super) async fn alter(
    call: &Call,
    group: &str,
    mut settings: BTreeMap<String, String>,
    validate_only: bool,
    resets_others: bool,
) -> Result<(), Refusal> {
    check_named(group)?;
    // As with topics, a name that no setting has can be deleted.
    settings.retain(|key, value| !value.is_empty() || GROUP_SETTINGS.iter().any(|setting| setting.key == key));
    for setting in GROUP_SETTINGS.iter().filter(|_| resets_others) {
        settings.entry(setting.key.to_owned()).or_default();
    }
    shared::alter_group(&call.backend.cluster, &call.who, group, &settings, validate_only).await.map_err(refusal)
}

fn check_named(group: &str) -> Result<(), Refusal> {
    if group.is_empty() { Err(invalid("only brokers have a default; name a group")) } else { Ok(()) }
}

fn refusal(error: Error) -> Refusal {
    match error.kind() {
        ErrorKind::PermissionDenied => Code::GroupAuthorizationFailed.because(error.message()),
        _ => if_invalid(Code::InvalidConfig)(error),
    }
}
