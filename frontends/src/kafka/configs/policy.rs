//! `cleanup.policy`, the one list that can be empty, be added to and be taken from.

use rangelog_cluster::Topic;
use rangelog_protocol::cleanup::{CLEANUP_POLICY, NO_CLEANUP, words_of};

/// The setting's value for a list that a client has given.
pub(super) fn stored(list: &str) -> String {
    if list.trim().is_empty() { NO_CLEANUP } else { list }.to_owned()
}

/// A topic's policy with the words of `list` added, or else taken away.
pub(super) fn edited(topic: Option<&Topic>, list: &str, adds: bool) -> String {
    let named = Vec::from_iter(words_of(list).into_iter().filter(|word| !word.is_empty()));
    let mut words = words_of(topic.and_then(|topic| topic.overrides.get(CLEANUP_POLICY)).map_or("delete", |it| it));
    if adds {
        words.extend(named);
    } else {
        words.retain(|word| !named.contains(word));
    }
    stored(&words_of(&words.join(",")).join(","))
}
