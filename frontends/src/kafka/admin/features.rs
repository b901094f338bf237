//! Feature flags, which ApiVersions lists, and UpdateFeatures. There are two: the cluster's format level, and the version
//! of transactions that comes with it.
//!
//! Kafka's other features are left out, which to a client means that they are off. So no client chooses the new consumer
//! groups or share groups on our word.

use rangelog_cluster::Metadata;
use rangelog_protocol::{FormatLevel, access::Permission};
use rangelog_runtime::Runtime;

use crate::kafka::{
    Call,
    code::{Code, Refusal},
    wire::messages,
};

const FORMAT_LEVEL: &str = "rangelog.format.level";
const TRANSACTION_VERSION: &str = "transaction.version";
/// That of KIP-890.
const TRANSACTION_LEVEL: i16 = 2;
const KAFKAS_FEATURES: [&str; 6] = [
    "eligible.leader.replicas.version",
    "group.version",
    "kraft.version",
    "share.version",
    "streams.version",
    TRANSACTION_VERSION,
];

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
    let transactions = Supported { name: TRANSACTION_VERSION.to_owned(), min: 0, max: TRANSACTION_LEVEL };
    // Java's clients before version 4 of the request fail on a feature that may be at 0 (KAFKA-17011).
    [format].into_iter().chain((version >= 4).then_some(transactions)).collect()
}

/// The finalized features and their epoch, which must rise with each change. The level never falls, so it is both.
pub(in crate::kafka) fn finalized(metadata: &Metadata) -> (i64, Vec<Finalized>) {
    let level = metadata.format_level().0 as i16;
    let levels = [FORMAT_LEVEL, TRANSACTION_VERSION].map(|name| (name, level_of(metadata, name)));
    let features = levels.into_iter().filter(|&(_, level)| level > 0);
    (level.into(), features.map(|(name, level)| Finalized { name: name.to_owned(), max: level, min: level }).collect())
}

fn level_of(metadata: &Metadata, feature: &str) -> i16 {
    match feature {
        FORMAT_LEVEL => metadata.format_level().0 as i16,
        TRANSACTION_VERSION if metadata.format_level() >= FormatLevel::TWO => TRANSACTION_LEVEL,
        _ => 0,
    }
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
    let present = level_of(metadata, name);
    let why = match &**name {
        name if *level == present && (name == FORMAT_LEVEL || KAFKAS_FEATURES.contains(&name)) => return Ok(()),
        FORMAT_LEVEL | TRANSACTION_VERSION => {
            format!("{name} is {present}; it rises by itself once every node is upgraded, and never falls")
        }

        _ => format!("Rangelog does not have the feature {name}"),
    };
    Err(Code::InvalidUpdateVersion.because(why))
}
