//! The settings of the source's topics, groups and brokers.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_protocol::Result;
use rangelog_wire::messages;

use super::{Source, check, connection::requests};
use crate::conflict;

const RESOURCES_AT_ONCE: usize = 200;
const BUILT_IN_DEFAULT: i8 = 5;

messages! { Encode:
    struct ConfigsRequest { resources: Vec<Wanted>, with_synonyms: bool, with_documentation: bool [3..] }
    struct Wanted { kind: i8, name: String, keys: Option<Vec<String>> }
}

messages! { Decode:
    struct ConfigsResponse { _throttle_ms: i32, resources: Vec<Described> }
    struct Described { error: i16, _why: String, _kind: i8, name: String, entries: Vec<Entry> }
    struct Entry {
        key: String,
        value: String,
        _is_read_only: bool,
        origin: i8,
        _is_sensitive: bool,
        _synonyms: Vec<Synonym>,
        _type: i8 [3..],
        _documentation: String [3..],
    }
    struct Synonym { _key: String, _value: String, _origin: i8 }
}

requests! {
    32 DescribeConfigs [1..=4] flexible 4: ConfigsRequest => ConfigsResponse;
}

/// What has settings, by Kafka's numbers.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Topic = 2,
    Broker = 4,
    Group = 32,
}

/// A setting, with the value that is in force.
#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub key: String,
    pub value: String,
    /// Nobody has chosen it, for this resource or for the whole cluster.
    pub is_default: bool,
}

impl Source {
    /// One for each name, in their order. Only a broker itself can be asked for its own.
    pub async fn settings(
        &mut self,
        broker: Option<&Arc<str>>,
        kind: Resource,
        names: &[&str],
    ) -> Result<Vec<Result<Vec<Setting>>>> {
        let mut found = BTreeMap::new();
        for names in names.chunks(RESOURCES_AT_ONCE) {
            let resources = names.iter().map(|&name| Wanted { kind: kind as i8, name: name.to_owned(), keys: None });
            let request = ConfigsRequest { resources: resources.collect(), ..Default::default() };
            let response = match broker {
                Some(broker) => self.ask(broker, &request).await?,
                None => self.ask_any(&request).await?,
            };
            let setting =
                |Entry { key, value, origin, .. }| Setting { key, value, is_default: origin == BUILT_IN_DEFAULT };
            for Described { error, name, entries, .. } in response.resources {
                found.insert(name, check(error).map(|()| entries.into_iter().map(setting).collect()));
            }
        }
        let untold = || Err(conflict("the source does not give its settings"));
        Ok(names.iter().map(|&name| found.remove(name).unwrap_or_else(untold)).collect())
    }
}
