//! Feature flags, which ApiVersions lists, and UpdateFeatures. One is the cluster's format level, and the others come
//! with its second.
//!
//! Kafka's other features are left out, which to a client means that they are off.

use rangelog_cluster::Metadata;
use rangelog_protocol::{FormatLevel, access::Permission};
use rangelog_runtime::Runtime;

use crate::kafka::{
    Call,
    code::{Code, Refusal},
    wire::messages,
};

const FORMAT_LEVEL: &str = "rangelog.format.level";
/// Kafka's, each with its level: the groups of KIP-848, share groups with dead letters, and the transactions of KIP-890.
const SECOND_LEVEL_FEATURES: [(&str, i16); 3] =
    [("group.version", 1), ("share.version", 2), ("transaction.version", 2)];
const ABSENT_FEATURES: [&str; 3] = ["eligible.leader.replicas.version", "kraft.version", "streams.version"];

messages! { Decode:
    struct UpdateFeaturesRequest { _timeout_ms: i32, updates: Vec<Update>, _validate_only: bool [1..] }
    struct Update { name: String, level: i16, _may_downgrade: bool [..=0], _kind: i8 [1..] }
}

messages! { Encode:
    struct Supported { name: String, min: i16, max: i16 }
    struct Finalized { name: String, max: i16, min: i16 }

    struct UpdateFeaturesResponse { throttle_ms: i32, refusal: Refusal, results: Vec<Updated> [..=1] }
    struct Updated { name: String, refusal: Refusal }
}

pub(in crate::kafka) fn supported(runtime: &Runtime, version: i16) -> Vec<Supported> {
    let max = runtime.max_format_level().0 as i16;
    let format = Supported { name: FORMAT_LEVEL.to_owned(), min: FormatLevel::ONE.0 as i16, max };
    let kafkas = SECOND_LEVEL_FEATURES.map(|(name, max)| Supported { name: name.to_owned(), min: 0, max });
    // Java's clients before version 4 of the request fail on a feature that may be at 0 (KAFKA-17011).
    [format].into_iter().chain(kafkas.into_iter().filter(|_| version >= 4)).collect()
}

/// The finalized features and their epoch, which must rise with each change. The level never falls, so it is both.
pub(in crate::kafka) fn finalized(metadata: &Metadata) -> (i64, Vec<Finalized>) {
    let level = metadata.format_level().0 as i16;
    let features = features(metadata).filter(|&(_, level)| level > 0);
    (level.into(), features.map(|(name, level)| Finalized { name: name.to_owned(), max: level, min: level }).collect())
}

/// Those that this release has, each with its present level.
fn features(metadata: &Metadata) -> impl Iterator<Item = (&'static str, i16)> {
    let level = metadata.format_level();
    let kafkas = SECOND_LEVEL_FEATURES.map(|(name, theirs)| (name, if level >= FormatLevel::TWO { theirs } else { 0 }));
    [(FORMAT_LEVEL, level.0 as i16)].into_iter().chain(kafkas)
}

/// No feature can be changed, so a request succeeds only if it asks for what is so already.
pub(in crate::kafka) async fn update(call: &Call, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let metadata = call.fresh_metadata(Permission::Alter).await;
    match metadata.and_then(|metadata| request.updates.iter().try_for_each(|update| check(&metadata, update))) {
        Ok(()) => {
            let results = request.updates.into_iter().map(|it| Updated { name: it.name, ..Default::default() });
            UpdateFeaturesResponse { results: results.collect(), ..Default::default() }
        }
        Err(refusal) => UpdateFeaturesResponse { refusal, ..Default::default() },
    }
}

fn check(metadata: &Metadata, Update { name, level, .. }: &Update) -> Result<(), Refusal> {
    let why = match features(metadata).find(|(known, _)| known == name) {
        Some((_, present)) if present == *level => return Ok(()),
        Some((_, present)) => {
            format!("{name} is {present}; it rises by itself once every node is upgraded, and never falls")
        }
        None if *level == 0 && ABSENT_FEATURES.contains(&&**name) => return Ok(()),
        None => format!("Rangelog does not have the feature {name}"),
    };
    Err(Code::InvalidUpdateVersion.because(why))
}
