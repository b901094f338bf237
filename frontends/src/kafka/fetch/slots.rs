//! Divides the room for fetch sessions among clients.
//!
//! Invariant: the sessions' weights add up to no more than the capacity. One client may use all of it, but only until
//! another wants some: a session is evicted for a client that would then still hold less than its owner does now.

use std::{collections::BTreeMap, net::IpAddr};

use tokio::time::Instant;

/// Whose a session is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Client {
    User(String),
    /// On a node without logins.
    Host(IpAddr),
}

/// Sessions by id, each with a `T`. Methods hand back the `T`s that they remove, to be dropped outside any lock.
pub(super) struct Slots<T> {
    capacity: usize,
    used: usize,
    used_by: BTreeMap<Client, usize>,
    slots: BTreeMap<i32, Slot<T>>,
}

pub(super) struct Slot<T> {
    client: Client,
    weight: usize,
    pub last_used: Instant,
    pub value: T,
}

impl<T> Slots<T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, used_by: BTreeMap::new(), slots: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn contains(&self, id: i32) -> bool {
        self.slots.contains_key(&id)
    }

    /// Another client's session is not found, as if there were none.
    pub fn get(&mut self, client: &Client, id: i32) -> Option<&mut Slot<T>> {
        self.slots.get_mut(&id).filter(|slot| slot.client == *client)
    }

    /// Makes room for a session, and adds it. If there is none to be had, `value` is put in `evicted` instead.
    pub fn insert(&mut self, client: &Client, id: i32, weight: usize, value: T, now: Instant, evicted: &mut Vec<T>) {
        assert!(!self.contains(id), "session {id} exists");
        while self.used + weight > self.capacity {
            let Some(victim) = self.victim_for(client, weight) else { return evicted.push(value) };
            evicted.push(self.take(victim));
        }
        self.used += weight;
        *self.used_by.entry(client.clone()).or_default() += weight;
        self.slots.insert(id, Slot { client: client.clone(), weight, last_used: now, value });
        debug_assert_eq!(self.used, self.used_by.values().sum::<usize>(), "the clients' weights must add up");
    }

    pub fn remove(&mut self, client: &Client, id: i32) -> Option<T> {
        self.get(client, id).is_some().then(|| self.take(id))
    }

    pub fn remove_if(&mut self, is_due: impl Fn(&Slot<T>) -> bool) -> Vec<T> {
        let due = Vec::from_iter(self.slots.iter().filter(|(_, slot)| is_due(slot)).map(|(&id, _)| id));
        due.into_iter().map(|id| self.take(id)).collect()
    }

    /// The least recently used session of the client that holds most, if that is more than `client` would hold.
    fn victim_for(&self, client: &Client, weight: usize) -> Option<i32> {
        let wanted = self.used_by.get(client).unwrap_or(&0) + weight;
        let (richest, _) = self.used_by.iter().filter(|(_, used)| **used > wanted).max_by_key(|(_, used)| **used)?;
        let theirs = self.slots.iter().filter(|(_, slot)| slot.client == *richest);
        theirs.min_by_key(|(_, slot)| slot.last_used).map(|(&id, _)| id)
    }

    fn take(&mut self, id: i32) -> T {
        let Slot { client, weight, value, .. } = self.slots.remove(&id).expect("it was just seen");
        self.used -= weight;
        let used = self.used_by.get_mut(&client).expect("every session is counted");
        *used -= weight;
        if *used == 0 {
            self.used_by.remove(&client);
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn user(name: &str) -> Client {
        Client::User(name.to_owned())
    }

    /// Gives the ids that were evicted or refused. A higher id was used later.
    fn open(slots: &mut Slots<i32>, name: &str, id: i32, weight: usize) -> Vec<i32> {
        let mut evicted = Vec::new();
        slots.insert(&user(name), id, weight, id, Instant::now() + Duration::from_secs(id as u64), &mut evicted);
        evicted
    }

    #[test]
    fn a_client_that_has_filled_the_room_gives_way_until_the_shares_are_even() {
        let mut slots = Slots::new(100);
        assert!((1..=10).all(|id| open(&mut slots, "greedy", id, 10).is_empty()));
        assert_eq!(open(&mut slots, "greedy", 11, 10), [11]);
        let evicted = Vec::from_iter((12..=17).flat_map(|id| open(&mut slots, "late", id, 10)));
        assert_eq!(evicted, [1, 2, 3, 4, 5, 17]);
        assert_eq!(open(&mut slots, "greedy", 18, 10), [18]);
    }

    #[test]
    fn a_large_session_evicts_no_smaller_client() {
        let mut slots = Slots::new(100);
        assert!(open(&mut slots, "small", 1, 10).is_empty());
        assert_eq!([open(&mut slots, "large", 2, 95), open(&mut slots, "large", 3, 101)], [[2], [3]]);
        assert!(open(&mut slots, "large", 4, 90).is_empty());
        assert_eq!(open(&mut slots, "small", 5, 10), [4]);
    }

    #[test]
    fn only_its_owner_finds_or_removes_a_session_and_its_room_is_then_free() {
        let mut slots = Slots::new(100);
        open(&mut slots, "owner", 1, 50);
        open(&mut slots, "owner", 2, 50);
        assert!(slots.get(&user("other"), 1).is_none());
        assert_eq!([slots.remove(&user("other"), 1), slots.remove(&user("owner"), 1)], [None, Some(1)]);
        assert_eq!(slots.remove_if(|slot| slot.value == 2), [2]);
        assert_eq!((slots.used, slots.used_by.len(), slots.len()), (0, 0, 0));
    }
}
