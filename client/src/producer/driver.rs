//! The task behind a producer: it joins the outbox, the send windows and the links, and owns all of their I/O and
//! timing.
//!
//! Invariant: the tries that a send window is waiting for all went over one link. Two links could overtake each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    mem,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use rangelog_protocol::{Error, ErrorKind, Offset, api, batch::Compression};
use tokio::time::{Instant, sleep};

use super::{
    Shared,
    link::{self, Link},
    outbox::{Promise, Stored},
    routes::Routes,
    send_window::{SendWindow, not_stored},
};
use crate::{Client, Position, client::gave_up};

/// How often deadlines are looked at, while anything is unsettled.
const TICK: Duration = Duration::from_millis(20);

pub(super) struct Driver {
    shared: Arc<Shared>,
    routes: Routes,
    links: Vec<Link>,
    /// By range, with the link that each last used.
    send_windows: BTreeMap<u32, (SendWindow<Promise, Stored>, usize)>,
    /// Ranges whose send windows hold batches.
    busy: BTreeSet<u32>,
    /// Ranges whose send windows may have something to do.
    to_advance: Vec<u32>,
    producer: i64,
    compression: Compression,
    timeout: Duration,
}

impl Driver {
    pub(super) fn new(client: &Client, shared: Arc<Shared>, routes: Routes, compression: Compression) -> Self {
        Self {
            links: client.connections().iter().map(|to| Link::new(to.clone(), shared.topic.clone())).collect(),
            shared,
            routes,
            send_windows: BTreeMap::new(),
            busy: BTreeSet::new(),
            to_advance: Vec::new(),
            producer: (client.random() >> 1) as i64,
            compression,
            timeout: client.timeout(),
        }
    }

    pub(super) async fn run(mut self) {
        let shared = self.shared.clone();
        let mut tick = pin!(sleep(TICK));
        while !shared.outbox.lock().is_finished() {
            let mut woken = pin!(shared.wake.notified());
            poll_fn(|context| {
                let mut acted = self.poll_links(context) | woken.as_mut().poll(context).is_ready();
                if !self.busy.is_empty() && tick.as_mut().poll(context).is_ready() {
                    let now = Instant::now();
                    tick.as_mut().reset(now + TICK);
                    self.check_deadlines(now);
                    acted = true;
                }
                if acted { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
            self.advance_send_windows(Instant::now());
        }
    }

    /// Takes in all that the links have to say, and tells whether there was anything.
    fn poll_links(&mut self, context: &mut Context<'_>) -> bool {
        let mut acted = false;
        for index in 0..self.links.len() {
            while let Poll::Ready(response) = self.links[index].poll_response(context) {
                acted = true;
                match response {
                    Ok(response) => self.on_response(index, response, Instant::now()),
                    Err(error) => self.reopen(index, error),
                }
            }
        }
        acted
    }

    fn on_response(&mut self, link: usize, response: api::ProduceBatchesResponse, now: Instant) {
        if let Some(routes) = response.routes {
            if routes.cluster_id != self.routes.cluster() {
                let fault = format!("it is in cluster {}, not {}", routes.cluster_id, self.routes.cluster());
                return self.reopen(link, ErrorKind::Unavailable.error(fault));
            }
            self.links[link].health.node = Some(routes.node);
            // A node that lags must not take back ranges that another has shown, or keys would move to and fro.
            let routes = Routes(routes);
            if routes.version() >= self.routes.version() {
                self.shared.needs_keys.store(routes.0.needs_keys, Relaxed);
                self.shared.outbox.lock().routes = routes.clone();
                self.routes = routes;
                self.forget_sealed_ranges();
            }
            self.to_advance.extend(&self.busy);
        }
        if response.throttled {
            let waiting = self.send_windows.values_mut().filter(|(_, used)| *used == link);
            waiting.for_each(|(send_window, _)| send_window.on_throttled(now));
        }
        for result in response.results {
            let range = (result.request_id >> 32) as u32;
            let try_number = result.request_id as u32;
            let Some((send_window, _)) = self.send_windows.get_mut(&range) else { continue };
            let positions = result.positions.iter().map(|&api::Position { range, offset }| Position { range, offset });
            let outcome = match result.error {
                Some(error) => Err(Error::from(error)),
                None if result.positions.is_empty() => Ok(Stored::At(Offset(result.offset))),
                None => Ok(Stored::Divided(positions.collect())),
            };
            match &outcome {
                Ok(_) => self.links[link].on_stored(now),
                Err(error) if error.kind().is_transient() => {
                    if error.kind() != ErrorKind::Overloaded {
                        self.links[link].avoid(now);
                    }
                    self.links[link].note_error(error.clone());
                }
                Err(_) => {}
            }
            if let Some(error) = send_window.answer(try_number, outcome, now) {
                self.fail_waiting(range, &error);
            }
            self.to_advance.push(range);
        }
    }

    /// No record is routed to a sealed range again, so its send window is not needed once its batches are settled.
    fn forget_sealed_ranges(&mut self) {
        let outbox = self.shared.outbox.lock();
        let is_needed = |range| self.routes.is_active(range) || outbox.span(range).is_some();
        self.send_windows.retain(|&range, _| is_needed(range) || self.busy.contains(&range));
    }

    fn reopen(&mut self, link: usize, cause: Error) {
        self.links[link].reopen(cause);
        for range in &self.busy {
            let (send_window, used) = self.send_windows.get_mut(range).expect("a busy range has a send window");
            if *used == link && send_window.is_waiting_for_answers() {
                send_window.retry_all();
                self.to_advance.push(*range);
            }
        }
    }

    fn check_deadlines(&mut self, now: Instant) {
        let has_choice = self.links.iter().filter(|link| link.health.open).count() > 1;
        let denial = self.denial();
        for range in Vec::from_iter(self.busy.iter().copied()) {
            self.to_advance.push(range);
            let (send_window, link) = self.send_windows.get_mut(&range).expect("a busy range has a send window");
            let link = *link;
            if denial.is_some() || send_window.stuck_for(now) >= self.timeout {
                let failures = self.links.iter().filter_map(|link| link.last_error.clone());
                let error = denial.clone().unwrap_or_else(|| gave_up(self.timeout, failures));
                send_window.fail(&error);
                self.fail_waiting(range, &error);
            } else if has_choice && send_window.is_stalled(self.links[link].health.patience(now), now) {
                send_window.retry_all();
                self.links[link].avoid(now);
            } else {
                continue;
            }
            // What the link still holds no longer counts against the buffer, so it must not be left to pile up.
            if self.links[link].has_backlog() {
                self.reopen(link, ErrorKind::Unavailable.error("the node has stopped reading"));
            }
        }
    }

    /// Why no link is open, if that is the user's fault. Waiting would not mend it.
    fn denial(&self) -> Option<Error> {
        let is_denial =
            |error: &&Error| matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unauthenticated);
        let denial = self.links.iter().filter_map(|link| link.last_error.as_ref()).find(is_denial);
        denial.filter(|_| self.links.iter().all(|link| !link.health.open)).cloned()
    }

    /// Fails the batches that wait behind a send window that has failed.
    fn fail_waiting(&mut self, range: u32, cause: &Error) {
        let mut outbox = self.shared.outbox.lock();
        let settled =
            self.send_windows.get_mut(&range).into_iter().flat_map(|(send_window, _)| send_window.take_settled());
        let descendants = outbox.span(range).map(|span| outbox.descendants(range, span)).unwrap_or_default();
        let mut permits: usize = settled.map(|(promise, outcome)| outbox.settle(promise, outcome)).sum();
        for range in [range].into_iter().chain(descendants) {
            for promise in outbox.take_all(range) {
                permits += outbox.settle(promise, Err(not_stored(cause)));
            }
        }
        self.shared.room.add_permits(permits);
    }

    fn advance_send_windows(&mut self, now: Instant) {
        let mut ranges = mem::take(&mut self.to_advance);
        ranges.extend(self.shared.outbox.lock().take_ready());
        ranges.sort_unstable();
        ranges.dedup();
        ranges.drain(..).for_each(|range| self.advance(range, now));
        // Settling a range's last batch lets its descendants send.
        if self.shared.outbox.lock().has_ready() {
            self.shared.wake.notify_one();
        }
        self.to_advance = ranges;
        self.links.iter_mut().for_each(Link::flush);
    }

    /// Reports what the range's send window has settled, refills it, and sends what is due.
    fn advance(&mut self, range: u32, now: Instant) {
        let Shared { outbox, room, .. } = &*self.shared;
        let first_link = self.producer as usize % self.links.len();
        let (send_window, used) =
            self.send_windows.entry(range).or_insert_with(|| (SendWindow::new(self.producer, now), first_link));
        for (promise, outcome) in send_window.take_settled() {
            room.add_permits(outbox.lock().settle(promise, outcome));
        }

        let primary = self.routes.primary(range);
        let best = link::choose(self.links.iter().map(|link| link.health), primary, *used, now);
        if best != Some(*used) && send_window.is_waiting_for_answers() {
            return;
        }
        while send_window.has_room() {
            let Some((builder, promise)) = outbox.lock().take(range) else { break };
            send_window.push(builder, self.compression, promise, now);
        }
        if let Some(best) = best {
            *used = best;
            let keyless_hash = outbox.lock().span(range).map_or(0, |span| span.first());
            send_window.send_due(now, |try_number, batch| {
                let request_id = u64::from(range) << 32 | u64::from(try_number);
                let batch = batch.bytes().clone();
                self.links[best].gather(api::RangeBatch { request_id, range, batch, keyless_hash });
            });
        }
        if send_window.is_idle() {
            self.busy.remove(&range);
        } else {
            self.busy.insert(range);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.outbox.lock().abandon();
    }
}
