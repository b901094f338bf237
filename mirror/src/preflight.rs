//! Lists what a source uses that a mirror does not carry over, or that Rangelog does not have.

use std::collections::BTreeMap;

use rangelog_broker::Topics;
use rangelog_cluster::Metadata;
use rangelog_protocol::{Result, quota::Rate};

use crate::{
    positions::group_settings,
    settings::translate,
    some_of,
    source::{Resource, Setting, Source, Survey},
    topics::replicas_for,
};

/// Settings by which a Kafka runs code of its operator's.
const PLUG_INS: [&str; 4] = [
    "create.topic.policy.class.name",
    "alter.config.policy.class.name",
    "principal.builder.class",
    "client.quota.callback.class",
];
/// Only Rangelog's topics have it.
const OWN_SETTING: &str = "queue.max_attempts";

/// One sentence for each. It fails only if the topics' settings cannot be read, since then their retention is not
/// known.
pub(crate) async fn not_honoured(
    source: &mut Source,
    survey: &Survey,
    metadata: &Metadata,
    own: &Topics,
) -> Result<Vec<String>> {
    let mut findings = of_topics(source, survey, metadata).await?;
    let parts = [
        ("groups", of_groups(source, survey).await),
        ("settings of the brokers", of_brokers(source, survey, own).await),
        ("ACLs", of_acls(source).await),
        ("users", of_users(source).await),
        ("quotas", of_quotas(source).await),
    ];
    for (what, found) in parts {
        findings.extend(found.unwrap_or_else(|error| vec![format!("The {what} could not be looked at: {error}.")]));
    }
    Ok(findings)
}

async fn of_topics(source: &mut Source, survey: &Survey, metadata: &Metadata) -> Result<Vec<String>> {
    let names = Vec::from_iter(survey.topics.keys().map(String::as_str));
    let mut refusals = BTreeMap::<_, Vec<_>>::new();
    let mut is_rangelog = false;
    for (&name, settings) in names.iter().zip(source.settings(None, Resource::Topic, &names).await?) {
        let settings = settings.map_err(|error| error.context(format_args!("topic {name}")))?;
        let topic = survey.topic(name)?;
        let replicas = replicas_for(metadata, topic);
        let fewer = (replicas < topic.replicas)
            .then(|| format!("{} replicas become {replicas}, for lack of nodes", topic.replicas));
        let translation = translate(&settings, replicas);
        let brief = "delete.retention.ms is under a minute, so a deleted key could come back; raise it for the move";
        let brief = translation.has_brief_tombstones().then(|| brief.to_owned());
        for refusal in translation.refused.into_iter().chain(fewer).chain(brief) {
            refusals.entry(refusal).or_default().push(name);
        }
        is_rangelog |= settings.iter().any(|setting| setting.key == OWN_SETTING);
    }
    let mut findings =
        Vec::from_iter(refusals.into_iter().map(|(why, names)| format!("Topic {}: {why}.", some_of(names))));
    if is_rangelog {
        let finding =
            "Kafka's protocol does not show queues, so they are not copied. Cursors hold in one cluster only.";
        findings.push(finding.to_owned());
    }
    Ok(findings)
}

async fn of_groups(source: &mut Source, survey: &Survey) -> Result<Vec<String>> {
    let mut groups = BTreeMap::new();
    for broker in survey.brokers.values() {
        groups.extend(source.groups(broker).await?.into_iter().map(|group| (group.name.clone(), group)));
    }
    let mut refusals = BTreeMap::<_, Vec<_>>::new();
    for group in groups.values().filter(|group| group.kind == "streams") {
        let why = "Rangelog has no streams groups. The positions are copied; \
                   start the application with group.protocol=classic";
        refusals.entry(why.to_owned()).or_default().push(format!("{:?}", group.name));
    }
    let names = Vec::from_iter(groups.values().filter(|group| group.has_settings()).map(|group| group.name.as_str()));
    for (name, settings) in names.iter().zip(source.settings(None, Resource::Group, &names).await?) {
        for why in group_settings(&settings.unwrap_or_default()).1 {
            refusals.entry(why).or_default().push(format!("{name:?}"));
        }
    }
    Ok(refusals.into_iter().map(|(why, names)| format!("Group {}: {why}.", some_of(names))).collect())
}

async fn of_brokers(source: &mut Source, survey: &Survey, own: &Topics) -> Result<Vec<String>> {
    let Some((id, address)) = survey.brokers.first_key_value() else { return Ok(Vec::new()) };
    let settings = source.settings(Some(address), Resource::Broker, &[&id.to_string()]).await?.remove(0)?;
    Ok(settings.iter().filter_map(|setting| of_broker_setting(setting, own)).collect())
}

fn of_broker_setting(Setting { key, value, is_default }: &Setting, own: &Topics) -> Option<String> {
    let differs = |setting: &str, here: String| {
        (*value != here).then(|| format!("The brokers have {key}={value}. To have the same here, set {setting}."))
    };
    match key.as_str() {
        "num.partitions" => differs("topics.default_ranges", own.default_ranges.to_string()),
        "auto.create.topics.enable" => differs("topics.auto_create", own.auto_create.to_string()),
        _ if *is_default => None,
        "delegation.token.secret.key" => Some("Rangelog has no delegation tokens.".to_owned()),
        "sasl.enabled.mechanisms" if value.contains("GSSAPI") => Some("Rangelog has no Kerberos logins.".to_owned()),
        _ if PLUG_INS.contains(&key.as_str()) => {
            Some(format!("The brokers have {key}={value}, and Rangelog runs no plug-ins."))
        }
        _ => None,
    }
}

async fn of_acls(source: &mut Source) -> Result<Vec<String>> {
    let principals = source.principals().await?;
    let finding = format!(
        "The ACLs of {} are not copied. Add them here with kafka-acls or `rangelog acl`.",
        some_of(&principals)
    );
    Ok(Vec::from_iter((!principals.is_empty()).then_some(finding)))
}

async fn of_users(source: &mut Source) -> Result<Vec<String>> {
    let users = source.users().await?;
    let finding =
        format!("The passwords of {} cannot be read. Add those users here with `rangelog user add`.", some_of(&users));
    Ok(Vec::from_iter((!users.is_empty()).then_some(finding)))
}

async fn of_quotas(source: &mut Source) -> Result<Vec<String>> {
    let finding =
        |(whom, key): (String, String)| match whom == "user" && Rate::ALL.iter().any(|rate| rate.name() == key) {
            true => format!("The users' {key} is not copied. Set it here with `rangelog quota set`."),
            false => format!("Rangelog has no quota of {key} for each {whom}."),
        };
    Ok(source.quota_kinds().await?.into_iter().map(finding).collect())
}
