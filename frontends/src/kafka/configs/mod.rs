//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs. Values are given as Kafka's plain numbers, however they
//! were written. A node's settings are read-only, but for its throttles.

mod groups;
mod policy;
pub(super) mod resources;
mod throttles;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rangelog_access::Need;
use rangelog_cluster::{Metadata, Topic, TopicChange};
use rangelog_protocol::{
    FormatLevel,
    access::Permission,
    cleanup::CLEANUP_POLICY,
    elastic::Elasticity,
    group::GROUP_SETTINGS,
    kafka_settings::{KAFKA_SETTINGS, MIN_INSYNC_REPLICAS, Takes},
    majority,
    topic::{TopicSettings, check_name},
};

use super::{
    Call,
    code::{Code, Refusal, if_invalid, invalid},
    names::{Name, View, once_each},
    wire::messages,
};
use crate::shared;

/// The topics whose settings one response lists. Each takes about a hundred times the bytes that asked for it.
const MAX_DESCRIBED: usize = 20_000;

mod resource {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
    pub const GROUP: i8 = 32;
}

mod source {
    pub const TOPIC: i8 = 1;
    pub const NODE: i8 = 2;
    pub const EVERY_NODE: i8 = 3;
    pub const DEFAULT: i8 = 5;
    pub const GROUP: i8 = 8;
}

mod operation {
    pub const SET: i8 = 0;
    pub const DELETE: i8 = 1;
    pub const APPEND: i8 = 2;
    pub const SUBTRACT: i8 = 3;
}

#[derive(Clone, Copy, Debug)]
enum Type {
    Boolean = 1,
    Text = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

messages! { Decode:
    struct DescribeConfigsRequest { resources: Vec<Asked>, with_synonyms: bool [1..], _with_documentation: bool [3..] }
    struct Asked { kind: i8, name: String, keys: Vec<String> }

    struct AlterConfigsRequest { resources: Vec<Replacement>, validate_only: bool }
    struct Replacement { kind: i8, name: String, settings: Vec<ConfigEntry> }
    struct ConfigEntry { name: String, value: Option<String> }

    struct IncrementalAlterConfigsRequest { resources: Vec<Amendment>, validate_only: bool }
    struct Amendment { kind: i8, name: String, edits: Vec<Edit> }
    struct Edit { name: String, operation: i8, value: Option<String> }
}

messages! { Encode:
    struct DescribeConfigsResponse { throttle_ms: i32, resources: Vec<Described> }
    struct Described { refusal: Refusal, kind: i8, name: String, settings: Vec<SettingRow> }
    struct SettingRow {
        name: String,
        value: String,
        is_read_only: bool,
        is_default: bool [..=0],
        source: i8 [1..],
        is_sensitive: bool,
        synonyms: Vec<Synonym> [1..],
        kind: i8 [3..],
        documentation: Option<String> [3..],
    }
    struct Synonym { name: String, value: String, source: i8 }

    struct AlterConfigsResponse { throttle_ms: i32, resources: Vec<Altered> }
    struct Altered { refusal: Refusal, kind: i8, name: String }
}

pub(super) struct Setting {
    pub name: &'static str,
    pub value: String,
    kind: Type,
    pub source: i8,
}

fn source_in(overrides: &BTreeMap<String, String>, name: &str) -> i8 {
    if overrides.contains_key(name) { source::TOPIC } else { source::DEFAULT }
}

fn ms(duration: Duration) -> String {
    duration.as_millis().min(i64::MAX as u128).to_string()
}

/// Every setting that a partitioned topic with these overrides has in a cluster at `level`, by name.
pub(super) fn of_topic(overrides: &BTreeMap<String, String>, replicas: u32, level: FormatLevel) -> Vec<Setting> {
    let settings = TopicSettings::from_overrides(overrides).unwrap_or_default();
    let own = [
        ("max.message.bytes", settings.max_message_bytes.to_string(), Type::Int),
        ("queue.max_attempts", settings.queue_max_attempts.map_or("-1".into(), |most| most.to_string()), Type::Int),
        ("retention.bytes", settings.retention_bytes.map_or("-1".into(), |bytes| bytes.to_string()), Type::Long),
        ("retention.ms", settings.retention_age.map_or("-1".into(), ms), Type::Long),
        ("segment.bytes", settings.segment_bytes.to_string(), Type::Long),
        ("segment.ms", ms(settings.segment_age), Type::Long),
    ];
    let kafkas = KAFKA_SETTINGS.iter().filter(|setting| setting.since <= level).map(|setting| {
        let value = overrides.get(setting.key).map(|value| setting.plain(value)).unwrap_or_else(|| match setting.key {
            MIN_INSYNC_REPLICAS => majority(replicas as usize).to_string(),
            _ => setting.default.to_owned(),
        });
        let kind = match setting.takes {
            Takes::Ratio => Type::Double,
            Takes::Between(..) => Type::Int,
            _ if [MIN_INSYNC_REPLICAS, "index.interval.bytes", "segment.index.bytes"].contains(&setting.key) => {
                Type::Int
            }
            _ if setting.key == CLEANUP_POLICY || setting.default.is_empty() => Type::List,
            _ if setting.default.parse::<bool>().is_ok() => Type::Boolean,
            _ if setting.default.parse::<i64>().is_ok() => Type::Long,
            _ => Type::Text,
        };
        (setting.key, value, kind)
    });
    let setting = |(name, value, kind)| Setting { name, value, kind, source: source_in(overrides, name) };
    let mut all: Vec<_> = own.into_iter().chain(kafkas).map(setting).collect();
    all.sort_by_key(|setting| setting.name);
    all
}

/// Every setting of a topic of either kind, by name.
fn of_existing(topic: &Topic, level: FormatLevel) -> Vec<Setting> {
    let elasticity = topic.settings.elasticity;
    let hot = elasticity.hot_bytes_per_second.map_or("-1".into(), |bytes| bytes.to_string());
    let elastic = [
        (Elasticity::PARTITIONS, elasticity.partitions.count().to_string(), Type::Int),
        ("merge.after.ms", ms(elasticity.merge_after), Type::Long),
        ("split.after.ms", ms(elasticity.split_after), Type::Long),
        ("split.bytes_per_second", hot, Type::Long),
        ("split.max_ranges", elasticity.max_ranges.to_string(), Type::Long),
        ("split.min_ranges", elasticity.min_ranges.to_string(), Type::Long),
        (Elasticity::WITHIN_PARTITIONS, elasticity.splits_within_partitions.to_string(), Type::Boolean),
    ];
    let setting = |(name, value, kind)| Setting { name, value, kind, source: source_in(&topic.overrides, name) };
    let mut all = of_topic(&topic.overrides, topic.replicas, level);
    all.extend(elastic.into_iter().filter(|_| topic.lineage.is_some()).map(setting));
    all.sort_by_key(|setting| setting.name);
    all
}

/// What tools ask of a broker, under Kafka's names. The empty name stands for what is set for every node.
fn of_node(call: &Call, metadata: &Metadata, name: &str) -> Result<Vec<Setting>, Refusal> {
    call.who.check_now(Need::NodeSettings).map_err(|it| Code::ClusterAuthorizationFailed.because(it.message()))?;
    let node = throttles::node_named(metadata, name)?;
    let throttles = throttles::in_force(metadata, node);
    if node.is_none() {
        return Ok(throttles.collect());
    }
    let replicas = metadata.default_replicas();
    let own = [
        ("auto.create.topics.enable", call.backend.topics.auto_create.to_string(), Type::Boolean),
        ("broker.id", name.to_owned(), Type::Int),
        ("default.replication.factor", replicas.to_string(), Type::Int),
        ("delete.topic.enable", true.to_string(), Type::Boolean),
        ("node.id", name.to_owned(), Type::Int),
        ("num.partitions", call.backend.topics.default_ranges.to_string(), Type::Int),
    ];
    let defaults = of_topic(&BTreeMap::new(), replicas, metadata.format_level()).into_iter().filter_map(|setting| {
        let name = match setting.name {
            CLEANUP_POLICY => "log.cleanup.policy",
            "max.message.bytes" => "message.max.bytes",
            "message.timestamp.type" => "log.message.timestamp.type",
            "retention.bytes" => "log.retention.bytes",
            "retention.ms" => "log.retention.ms",
            "segment.bytes" => "log.segment.bytes",
            "segment.ms" => "log.roll.ms",
            same @ ("compression.type" | MIN_INSYNC_REPLICAS) => same,
            _ => return None,
        };
        Some(Setting { name, ..setting })
    });
    let own = own.into_iter().map(|(name, value, kind)| Setting { name, value, kind, source: source::DEFAULT });
    Ok(own.chain(defaults).chain(throttles).collect())
}

pub(super) async fn describe(call: &Call, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let mut view = View::fresh(call, Permission::DescribeConfigs).await;
    let mut resources = Vec::new();
    // What is named twice is described once, so that the response is no larger than the cluster makes it.
    for (Asked { kind, name, keys }, _) in once_each(request.resources, |asked| (asked.kind, asked.name.clone())) {
        let found = match kind {
            _ if resources.len() >= MAX_DESCRIBED => Err(invalid("ask for fewer at a time")),
            resource::BROKER => of_node(call, &view.metadata, &name),
            resource::GROUP => groups::describe(call, &view.metadata, &name),
            _ => topic(&mut view, kind, &name).await.map(|topic| of_existing(&topic, view.metadata.format_level())),
        };
        let row = |Setting { name, value, kind: value_type, source }| {
            let synonym = || Synonym { name: name.to_owned(), value: value.clone(), source };
            SettingRow {
                synonyms: request.with_synonyms.then(synonym).into_iter().collect(),
                name: name.to_owned(),
                value,
                is_read_only: kind == resource::BROKER && source == source::DEFAULT || name == Elasticity::PARTITIONS,
                is_default: source == source::DEFAULT,
                source,
                kind: value_type as i8,
                ..Default::default()
            }
        };
        let is_wanted = |setting: &Setting| keys.is_empty() || keys.iter().any(|key| key == setting.name);
        let (settings, refusal) = match found {
            Ok(settings) => (settings.into_iter().filter(is_wanted).map(row).collect(), Refusal::default()),
            Err(refusal) => (Vec::new(), refusal),
        };
        resources.push(Described { refusal, kind, name, settings });
    }
    DescribeConfigsResponse { throttle_ms: 0, resources }
}

async fn topic(view: &mut View, kind: i8, name: &str) -> Result<Arc<Topic>, Refusal> {
    if kind != resource::TOPIC {
        return Err(invalid("only topics, groups and brokers have settings"));
    }
    check_name(name).map_err(if_invalid(Code::InvalidTopic))?;
    view.topic(Name::Text(name)).await.map_err(Refusal::for_admin_client)
}

/// The settings that a list gives values to.
pub(super) fn assigned(settings: &[ConfigEntry]) -> Result<BTreeMap<String, String>, Refusal> {
    distinct(settings.iter().map(|ConfigEntry { name, value }| Ok((name.clone(), given(name, value)?))))
}

fn distinct(
    changes: impl Iterator<Item = Result<(String, String), Refusal>>,
) -> Result<BTreeMap<String, String>, Refusal> {
    let mut all = BTreeMap::new();
    for change in changes {
        let (name, value) = change?;
        if all.insert(name, value).is_some() {
            return Err(invalid("a setting is named more than once"));
        }
    }
    Ok(all)
}

/// To the cluster an empty value means the default. So a client may give one only where the default is empty too.
fn given(name: &str, value: &Option<String>) -> Result<String, Refusal> {
    if let (CLEANUP_POLICY, Some(list)) = (name, value) {
        return Ok(policy::stored(list));
    }
    let may_be_empty = KAFKA_SETTINGS.iter().chain(GROUP_SETTINGS).any(|it| it.key == name && it.default.is_empty());
    let value = value.clone().filter(|value| may_be_empty || !value.trim().is_empty());
    value.ok_or_else(|| Code::InvalidConfig.because(format!("setting {name:?} needs a value")))
}

/// Kafka takes a null in a change for a faulty request, and one in a new topic for a faulty setting.
fn check_not_null(name: &str, value: &Option<String>) -> Result<(), Refusal> {
    value.as_ref().map(drop).ok_or_else(|| invalid(format!("setting {name:?} needs a value")))
}

/// AlterConfigs: a setting that is not named goes back to its default, unless it is read-only.
pub(super) async fn replace(call: &Call, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let checked = |settings: &[ConfigEntry]| {
        settings.iter().try_for_each(|it| check_not_null(&it.name, &it.value)).and_then(|()| assigned(settings))
    };
    let changes = request.resources.into_iter().map(|it| (it.kind, it.name, checked(&it.settings)));
    alter(call, changes.collect(), request.validate_only, true).await
}

/// IncrementalAlterConfigs.
pub(super) async fn amend(call: &Call, request: IncrementalAlterConfigsRequest) -> AlterConfigsResponse {
    // What is added to a list, or taken from it, must meet the list as it is now.
    let view = View::fresh(call, Permission::AlterConfigs).await;
    let edited = |topic: &str, Edit { name, operation, value }: Edit| {
        if operation != operation::DELETE {
            check_not_null(&name, &value)?;
        }
        let value = match (operation, &*name) {
            (operation::SET, _) => given(&name, &value)?,
            (operation::DELETE, _) => String::new(),
            (operation::APPEND | operation::SUBTRACT, CLEANUP_POLICY) => {
                let topic = view.metadata.topic(topic).map(|topic| &**topic);
                policy::edited(topic, value.as_deref().unwrap_or_default(), operation == operation::APPEND)
            }
            (operation::APPEND | operation::SUBTRACT, _) => {
                return Err(Code::InvalidConfig.because(format!("setting {name:?} can only be set or deleted")));
            }
            _ => return Err(invalid(format!("there is no operation {operation}"))),
        };
        Ok((name, value))
    };
    let changes = request.resources.into_iter().map(|Amendment { kind, name, edits }| {
        let settings = distinct(edits.into_iter().map(|edit| edited(&name, edit)));
        (kind, name, settings)
    });
    alter(call, changes.collect(), request.validate_only, false).await
}

type Change = (i8, String, Result<BTreeMap<String, String>, Refusal>);

async fn alter(call: &Call, changes: Vec<Change>, validate_only: bool, resets_others: bool) -> AlterConfigsResponse {
    let mut view = View::fresh(call, Permission::AlterConfigs).await;
    let mut resources = Vec::new();
    for ((kind, name, settings), once) in once_each(changes, |(kind, name, _)| (*kind, name.clone())) {
        let outcome = async {
            once?;
            if kind == resource::BROKER {
                return throttles::alter(call, &name, settings?, validate_only, resets_others).await;
            }
            if kind == resource::GROUP {
                return groups::alter(call, &name, settings?, validate_only, resets_others).await;
            }
            if name.is_empty() {
                return Err(invalid("only brokers have a default; name a topic"));
            }
            let topic = topic(&mut view, kind, &name).await?;
            let mut change = TopicChange { settings: settings?, ..TopicChange::default() };
            // As in Kafka, a name that no setting has can be deleted. A tool may know settings that we do not.
            let known = of_existing(&topic, view.metadata.format_level());
            change.settings.retain(|key, value| !value.is_empty() || known.iter().any(|setting| setting.name == key));
            for key in topic.overrides.keys().filter(|key| resets_others && *key != Elasticity::PARTITIONS) {
                change.settings.entry(key.clone()).or_default();
            }
            view.metadata.could_alter(&name, &change).map_err(if_invalid(Code::InvalidConfig))?;
            if !validate_only {
                let altered = shared::alter_topic(&call.backend.cluster, &call.who, &name, change).await;
                altered.map_err(if_invalid(Code::InvalidConfig))?;
            }
            Ok(())
        };
        let refusal = outcome.await.err().unwrap_or_default();
        resources.push(Altered { refusal, kind, name });
    }
    AlterConfigsResponse { throttle_ms: 0, resources }
}
