//! ListConfigResources: the names of all that has settings, which is topics, brokers and some groups.

use rangelog_protocol::access::Permission;

use super::resource::{BROKER, GROUP, TOPIC};
use crate::kafka::{Call, code::Code, wire::messages};

const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const KINDS: [i8; 5] = [TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP];

messages! { Decode:
    struct ListRequest { kinds: Vec<i8> [1..] = vec![CLIENT_METRICS] }
}

messages! { Encode:
    struct ListResponse { throttle_ms: i32, error: Code, resources: Vec<Resource> }
    struct Resource { name: String, kind: i8 [1..] }
}

pub(in crate::kafka) async fn list(call: &Call, request: ListRequest) -> ListResponse {
    let metadata = match call.fresh_metadata(Permission::DescribeConfigs).await {
        Ok(metadata) if request.kinds.iter().all(|kind| KINDS.contains(kind)) => metadata,
        Ok(_) => return ListResponse { error: Code::UnsupportedVersion, ..Default::default() },
        Err(refusal) => return ListResponse { error: refusal.code, ..Default::default() },
    };
    let is_wanted = |kind| request.kinds.is_empty() || request.kinds.contains(&kind);
    let mut resources = Vec::new();
    if is_wanted(BROKER) {
        let mut labels = Vec::from_iter(metadata.members().map(|member| member.label));
        labels.sort_unstable();
        resources.extend(labels.iter().map(|label| Resource { name: label.to_string(), kind: BROKER }));
    }
    if is_wanted(TOPIC) {
        resources.extend(metadata.topics().map(|topic| Resource { name: topic.name.clone(), kind: TOPIC }));
    }
    if is_wanted(GROUP) {
        resources.extend(metadata.groups_with_settings().map(|name| Resource { name: name.clone(), kind: GROUP }));
    }
    ListResponse { resources, ..Default::default() }
}
