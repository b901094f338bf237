//! Turns the names and the regular expressions that members subscribe with into topics.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{
    ErrorKind, Result,
    access::{Permission, Scope, Verdict, Wanted},
};
use rangelog_runtime::Sabotage;
use regex::bytes::{Regex, RegexBuilder};

use super::{
    MAX_MEMBERS, has_room,
    reconciler::{Pattern, Subscription, Topics, World},
};
use crate::coordinator::Context;

/// A coordinator compiles and matches under a lock that other groups share.
const MAX_COMPILED_BYTES: usize = 256 << 10;
/// More than the members of a group can subscribe with.
const MAX_KNOWN_BYTES: usize = 16 << 20;

/// A client's regular expression, which as in Kafka must match the whole of a name. It is matched against bytes, since
/// folding the case of Unicode's classes takes milliseconds for each.
pub fn whole_match(pattern: &str) -> Result<Regex> {
    let mut flags = pattern.split("(?").skip(1).map(|rest| rest.split(|it: char| !it.is_ascii_alphabetic()).next());
    if flags.any(|flags| flags.is_some_and(|flags| flags.contains('u'))) {
        return Err(ErrorKind::InvalidArgument.error("a regular expression cannot have the flag u"));
    }
    let compile = |pattern: &str| RegexBuilder::new(pattern).unicode(false).size_limit(MAX_COMPILED_BYTES).build();
    // Alone first, since the brackets could make sense of one that has none.
    let compiled = compile(pattern).and_then(|_| compile(&format!("^(?:{pattern})$")));
    compiled.map_err(|error| ErrorKind::InvalidArgument.error(error.to_string()))
}

/// The topics of each subscription, kept until a topic or a grant changes.
#[derive(Default)]
pub(super) struct Subscriptions {
    as_of: Option<Metadata>,
    topics: BTreeMap<Subscription, Arc<Topics>>,
    /// Of the subscriptions in `topics`.
    bytes: usize,
    has_changed: bool,
}

pub(super) struct Surroundings<'a> {
    subscriptions: &'a mut Subscriptions,
    cx: &'a Context<'a>,
}

impl Subscriptions {
    pub fn world<'a>(&'a mut self, cx: &'a Context) -> Surroundings<'a> {
        let now = cx.metadata;
        if self.as_of.as_ref().is_none_or(|then| then.index() != now.index()) {
            let then = self.as_of.replace(now.clone());
            if then.is_none_or(|then| now.has_changed_users(&then) || !now.changed_topics(&then).is_empty()) {
                (self.topics, self.bytes, self.has_changed) = (BTreeMap::new(), 0, true);
            }
        }
        // The surplus are subscriptions that were refused, or that no member has any more.
        if self.topics.len() > MAX_MEMBERS || self.bytes > MAX_KNOWN_BYTES {
            (self.topics, self.bytes) = (BTreeMap::new(), 0);
        }
        Surroundings { subscriptions: self, cx }
    }
}

impl World for Surroundings<'_> {
    fn topics_of(&mut self, subscription: &Subscription) -> Arc<Topics> {
        let Subscriptions { topics: known, bytes, .. } = self.subscriptions;
        known.get(subscription).cloned().unwrap_or_else(|| {
            let metadata = self.cx.metadata;
            let named = subscription.names.iter().filter_map(|name| metadata.topic(name));
            let matched = subscription.pattern.iter().flat_map(|pattern| matching(pattern, metadata));
            let topics = Arc::new(Topics::from_iter(named.chain(matched).map(|it| (it.id, it.partition_count()))));
            *bytes += subscription.encoded_len();
            known.insert(subscription.clone(), topics.clone());
            topics
        })
    }

    fn has_changed(&mut self) -> bool {
        std::mem::take(&mut self.subscriptions.has_changed)
    }

    fn has_room(&self, bytes: usize) -> bool {
        has_room(self.cx, bytes)
    }

    fn ignores_holders(&self) -> bool {
        self.cx.runtime.sabotaged(Sabotage::AssignBeforeRelease)
    }
}

fn matching<'a>(Pattern { regex, user, host }: &Pattern, metadata: &'a Metadata) -> Vec<&'a Arc<Topic>> {
    let Ok(regex) = whole_match(regex) else { return Vec::new() };
    let is_visible = |name| {
        let wanted = Wanted::new(Permission::Describe, Scope::Topic, name);
        let allows =
            |user: &String| host.parse().is_ok_and(|from| metadata.judge(user, from, wanted) == Verdict::Allowed);
        user.as_ref().is_none_or(allows)
    };
    metadata.topics().filter(|topic| regex.is_match(topic.name.as_bytes()) && is_visible(&topic.name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_one_that_is_slow_to_compile_is_refused() {
        let pattern = whole_match(r"(?i)orders-\d+|refunds\..*").unwrap();
        let names = ["ORDERS-7", "refunds.eu", "orders-7b", "my-refunds.eu"];
        assert_eq!(names.map(|name| pattern.is_match(name.as_bytes())), [true, true, false, false]);
        for pattern in [r"(?i:\p{Any}){0}", r"(?iu:\p{Any}){0}", "(a{999}){999}", "a)(b"] {
            assert!(whole_match(pattern).is_err(), "{pattern}");
        }
    }
}
