//! Every request that is served, once: ApiVersions, the dispatch and the test of the documentation follow from it.

use std::ops::RangeInclusive;

use bytes::Bytes;
use futures::future::BoxFuture;
use rangelog_protocol::NodeLabel;

use super::{
    Call,
    admin::{self, features},
    brokers,
    code::Code,
    configs, epochs, fetch, groups, metadata, offsets, partitions, quotas, sasl, security, share, topics, transactions,
    unsupported::{self, always},
    wire::{Layout, Malformed, Reader, Writer, messages},
};

/// Decodes a request's body. The future does the work, and encodes the response.
type Handler = for<'a> fn(&'a mut Call, Reader, Writer) -> Result<BoxFuture<'a, Writer>, Malformed>;

pub(super) struct Api {
    pub key: i16,
    pub name: &'static str,
    pub versions: RangeInclusive<i16>,
    flexible_from: i16,
    /// `None` for Produce, which the connection pipelines.
    pub handler: Option<Handler>,
}

macro_rules! apis {
    (@handler) => { None };
    (@handler $handler:path) => {
        Some(|call, mut reader, mut writer| {
            let request = reader.read()?;
            Ok(Box::pin(async move {
                writer.write(&$handler(call, request).await);
                writer
            }))
        })
    };
    ($($key:literal $name:ident [$versions:expr] flexible $flexible:literal $(=> $handler:path)?;)*) => {
        pub(super) static APIS: &[Api] = &[$(Api {
            key: $key,
            name: stringify!($name),
            versions: $versions,
            flexible_from: $flexible,
            handler: apis!(@handler $($handler)?),
        }),*];
    };
}

// Versions 0 to 2 of Produce are refused, but older librdkafka compresses only for a broker that lists them.
apis! {
    0 Produce [0..=13] flexible 9;
    1 Fetch [4..=18] flexible 12 => fetch::fetch;
    2 ListOffsets [0..=11] flexible 6 => offsets::list;
    3 Metadata [0..=13] flexible 9 => metadata::describe;
    8 OffsetCommit [0..=10] flexible 8 => groups::commit::commit;
    9 OffsetFetch [0..=10] flexible 6 => groups::committed::fetch;
    10 FindCoordinator [0..=6] flexible 3 => groups::coordinator::find;
    11 JoinGroup [0..=9] flexible 6 => groups::membership::join;
    12 Heartbeat [0..=4] flexible 4 => groups::membership::heartbeat;
    13 LeaveGroup [0..=5] flexible 4 => groups::membership::leave;
    14 SyncGroup [0..=5] flexible 4 => groups::membership::sync;
    15 DescribeGroups [0..=6] flexible 5 => groups::admin::describe;
    16 ListGroups [0..=5] flexible 3 => groups::admin::list;
    17 SaslHandshake [0..=1] flexible 2 => sasl::handshake;
    18 ApiVersions [0..=5] flexible 3 => api_versions;
    19 CreateTopics [0..=7] flexible 5 => topics::create;
    20 DeleteTopics [0..=6] flexible 4 => topics::delete;
    21 DeleteRecords [0..=2] flexible 2 => offsets::delete_records;
    22 InitProducerId [0..=5] flexible 2 => transactions::init::init_producer_id;
    23 OffsetForLeaderEpoch [2..=4] flexible 4 => epochs::find_ends;
    24 AddPartitionsToTxn [0..=5] flexible 3 => transactions::enlist::add_partitions;
    25 AddOffsetsToTxn [0..=4] flexible 3 => transactions::enlist::add_offsets;
    26 EndTxn [0..=5] flexible 3 => transactions::end::end;
    27 WriteTxnMarkers [1..=2] flexible 1 => transactions::producers::write_markers;
    28 TxnOffsetCommit [0..=6] flexible 3 => groups::commit::commit_in_transaction;
    29 DescribeAcls [1..=3] flexible 2 => security::acls::describe;
    30 CreateAcls [1..=3] flexible 2 => security::acls::create;
    31 DeleteAcls [1..=3] flexible 2 => security::acls::delete;
    32 DescribeConfigs [0..=4] flexible 4 => configs::describe;
    33 AlterConfigs [0..=2] flexible 2 => configs::replace;
    34 AlterReplicaLogDirs [1..=2] flexible 2 => admin::log_dirs::alter;
    35 DescribeLogDirs [0..=5] flexible 2 => admin::log_dirs::describe;
    36 SaslAuthenticate [0..=2] flexible 2 => sasl::authenticate;
    37 CreatePartitions [0..=3] flexible 2 => topics::add_partitions;
    42 DeleteGroups [0..=3] flexible 2 => groups::admin::delete;
    43 ElectLeaders [0..=2] flexible 2 => admin::elections::elect;
    44 IncrementalAlterConfigs [0..=1] flexible 1 => configs::amend;
    45 AlterPartitionReassignments [0..=1] flexible 0 => admin::reassignments::alter;
    46 ListPartitionReassignments [0..=0] flexible 0 => admin::reassignments::list;
    47 OffsetDelete [0..=0] flexible 1 => groups::commit::delete;
    48 DescribeClientQuotas [0..=1] flexible 1 => quotas::describe::describe;
    49 AlterClientQuotas [0..=1] flexible 1 => quotas::alter::alter;
    50 DescribeUserScramCredentials [0..=0] flexible 0 => security::credentials::describe;
    51 AlterUserScramCredentials [0..=0] flexible 0 => security::credentials::alter;
    55 DescribeQuorum [0..=2] flexible 0 => admin::quorum::describe;
    57 UpdateFeatures [0..=2] flexible 0 => admin::features::update;
    60 DescribeCluster [0..=2] flexible 0 => brokers::describe_cluster;
    61 DescribeProducers [0..=0] flexible 0 => transactions::producers::describe;
    64 UnregisterBroker [0..=0] flexible 0 => admin::unregister::unregister;
    65 DescribeTransactions [0..=0] flexible 0 => transactions::admin::describe;
    66 ListTransactions [0..=2] flexible 0 => transactions::admin::list;
    68 ConsumerGroupHeartbeat [0..=1] flexible 0 => groups::heartbeats::consumer;
    69 ConsumerGroupDescribe [0..=1] flexible 0 => groups::assigned::describe_consumers;
    74 ListConfigResources [0..=1] flexible 0 => configs::resources::list;
    75 DescribeTopicPartitions [0..=0] flexible 0 => partitions::describe;
    76 ShareGroupHeartbeat [1..=1] flexible 0 => groups::heartbeats::share;
    77 ShareGroupDescribe [1..=1] flexible 0 => groups::assigned::describe_shares;
    78 ShareFetch [1..=2] flexible 0 => share::fetch;
    79 ShareAcknowledge [1..=2] flexible 0 => share::acknowledge;
    90 DescribeShareGroupOffsets [0..=1] flexible 0 => groups::share_offsets::describe;
    91 AlterShareGroupOffsets [0..=0] flexible 0 => groups::share_offsets::alter;
    92 DeleteShareGroupOffsets [0..=0] flexible 0 => groups::share_offsets::delete;

    38 CreateDelegationToken [1..=3] flexible 2 => unsupported::tokens::create;
    39 RenewDelegationToken [1..=2] flexible 2 => unsupported::tokens::change_expiry;
    40 ExpireDelegationToken [1..=2] flexible 2 => unsupported::tokens::change_expiry;
    41 DescribeDelegationToken [1..=3] flexible 2 => unsupported::tokens::describe;
    80 AddRaftVoter [0..=1] flexible 0 => unsupported::change_voters;
    81 RemoveRaftVoter [0..=0] flexible 0 => unsupported::change_voters;
    83 InitializeShareGroupState [0..=0] flexible 0 => unsupported::groups::initialize_state::refuse;
    84 ReadShareGroupState [0..=0] flexible 0 => unsupported::groups::read_state::refuse;
    85 WriteShareGroupState [0..=1] flexible 0 => unsupported::groups::write_state::refuse;
    86 DeleteShareGroupState [0..=0] flexible 0 => unsupported::groups::delete_state::refuse;
    87 ReadShareGroupStateSummary [0..=1] flexible 0 => unsupported::groups::summarize_state::refuse;
    88 StreamsGroupHeartbeat [0..=1] flexible 0 => always::<unsupported::groups::StreamsHeartbeatResponse>;
    89 StreamsGroupDescribe [0..=1] flexible 0 => unsupported::groups::describe_streams;
    93 StreamsGroupTopologyDescriptionUpdate [0..=0] flexible 0 => unsupported::groups::update_topology;
    94 UnregisterController [0..=0] flexible 0 => unsupported::change_voters;
}

pub(super) const PRODUCE: i16 = 0;
pub(super) const METADATA: i16 = 3;
pub(super) const API_VERSIONS: i16 = 18;

/// A request whose header has been read.
pub(super) struct Request {
    pub api: &'static Api,
    pub version: i16,
    pub client_id: String,
    pub body: Reader,
    /// The response's header has been written.
    pub response: Writer,
}

impl Request {
    /// Nothing can be said to a request of an unknown kind or version, since its response's layout is unknown too.
    pub fn open(frame: Bytes) -> Result<Self, String> {
        let mut body = Reader::new(frame, Layout { version: 0, flexible: false });
        let mut header = || Ok((body.read::<i16>()?, body.read()?, body.read::<i32>()?, body.read()?));
        let (key, version, correlation_id, client_id) = header().map_err(|Malformed(why)| why)?;
        let api = APIS.iter().find(|api| api.key == key).ok_or_else(|| format!("request {key} is not served"))?;
        if api.versions.contains(&version) {
            body.layout = Layout { version, flexible: version >= api.flexible_from };
        } else if key != API_VERSIONS {
            return Err(format!("version {version} of {} is not served; use {:?}", api.name, api.versions));
        }
        body.skip_tagged_fields().map_err(|Malformed(why)| why)?;

        let mut response = Writer::new(body.layout);
        response.write(&correlation_id);
        // A client reads this response before it knows what the node can do, so its header never changed.
        if key != API_VERSIONS {
            response.no_tagged_fields();
        }
        Ok(Self { api, version, client_id, body, response })
    }
}

messages! { Decode:
    struct ApiVersionsRequest {
        software_name: String [3..],
        _software_version: String [3..],
        cluster_id: Option<String> [5..],
        node: i32 [5..] = -1,
    }
}

messages! { Encode:
    struct ApiVersionsResponse {
        error: Code,
        apis: Vec<ApiVersions>,
        throttle_ms: i32 [1..];
        0 => supported_features: Vec<features::Supported>,
        1 => features_epoch: i64,
        2 => finalized_features: Vec<features::Finalized>,
    }
    struct ApiVersions { key: i16, min: i16, max: i16 }
}

async fn api_versions(call: &mut Call, request: ApiVersionsRequest) -> ApiVersionsResponse {
    call.drain.on_api_versions(call.version, &request.software_name);
    if let Err(error) = check_destination(call, &request) {
        return ApiVersionsResponse { error, ..Default::default() };
    }
    let (epoch, finalized) = features::finalized(&call.backend.cluster.metadata());
    ApiVersionsResponse {
        supported_features: Some(features::supported(&call.backend.runtime, call.version)),
        features_epoch: Some(epoch),
        finalized_features: Some(finalized),
        ..listed_versions(call.version)
    }
}

/// A client may say whom it means to reach, since an address can pass to another node or cluster (KIP-1242).
fn check_destination(call: &Call, request: &ApiVersionsRequest) -> Result<(), Code> {
    if request.cluster_id.is_none() != (request.node == -1) {
        return Err(Code::InvalidRequest);
    }
    let cluster = &call.backend.cluster;
    let metadata = cluster.metadata();
    // Any node may have been named to librdkafka in place of one that is down.
    let is_meant = |label: NodeLabel| request.node == label.0 as i32 || call.drain.is_librdkafka();
    // A node that has not joined yet cannot tell.
    let me = metadata.cluster_id().zip(metadata.label_of(cluster.me()));
    match (&request.cluster_id, me) {
        (Some(meant), Some((id, label))) if *meant != id.to_string() || !is_meant(label) => {
            Err(Code::RebootstrapRequired)
        }
        _ => Ok(()),
    }
}

/// A version that is too new is answered in version 0, with the list from which the client picks another.
pub(super) fn listed_versions(version: i16) -> ApiVersionsResponse {
    let is_known = APIS.iter().any(|api| api.key == API_VERSIONS && api.versions.contains(&version));
    let versions = |api: &Api| ApiVersions { key: api.key, min: *api.versions.start(), max: *api.versions.end() };
    ApiVersionsResponse {
        error: if is_known { Code::None } else { Code::UnsupportedVersion },
        apis: APIS.iter().map(versions).collect(),
        ..Default::default()
    }
}
