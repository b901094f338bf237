//! An object store in memory, which can be slow or down, fail, lose its answers, and damage what it is sent.

use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::sleep;

use crate::objects::{Multipart, ObjectError, ObjectStore, Reply};

/// Small, so that a small segment takes several.
const PART_BYTES: usize = 24 << 10;
/// How long a request to a store that is down takes to fail.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A simulated object store. Clones share it.
#[derive(Clone)]
pub struct SimObjects(Arc<Mutex<State>>);

/// How a [`SimObjects`] misbehaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObjectFaults {
    /// No request is answered.
    pub is_down: bool,
    /// Each request takes up to this long on its way there, and as long again on its way back.
    pub delay: Duration,
    /// The share of requests that fail. Half of those take effect all the same.
    pub failures: f64,
    /// The share of stored pieces that have a bit flipped on their way.
    pub flips: f64,
    /// Deletions fail, whatever becomes of other requests.
    pub fails_deletions: bool,
}

struct State {
    objects: BTreeMap<String, Bytes>,
    /// The parts of each unfinished upload, by its id.
    parts: BTreeMap<String, Vec<Bytes>>,
    /// How often each name has been stored.
    stored: BTreeMap<String, u32>,
    fetched_bytes: u64,
    faults: ObjectFaults,
    random: StdRng,
}

impl SimObjects {
    /// An empty store in good order. Its faults will follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            objects: BTreeMap::new(),
            parts: BTreeMap::new(),
            stored: BTreeMap::new(),
            fetched_bytes: 0,
            faults: ObjectFaults::default(),
            random: StdRng::seed_from_u64(seed),
        })))
    }

    /// Changes how it misbehaves.
    pub fn set_faults(&self, faults: ObjectFaults) {
        self.0.lock().faults = faults;
    }

    /// The names of all that takes up space: the objects, and the unfinished uploads that have parts.
    pub fn contents(&self) -> Vec<String> {
        let state = self.0.lock();
        let unfinished = state.parts.iter().filter(|(_, parts)| !parts.is_empty()).map(|(id, _)| id);
        state.objects.keys().chain(unfinished).cloned().collect()
    }

    /// How often each name has been stored, whether or not it is still there.
    pub fn stored(&self) -> BTreeMap<String, u32> {
        self.0.lock().stored.clone()
    }

    /// How much has been downloaded.
    pub fn fetched_bytes(&self) -> u64 {
        self.0.lock().fetched_bytes
    }

    /// Changes an object behind the cluster's back, or with `None` removes it. Returns what it was.
    pub fn replace(&self, name: &str, bytes: Option<Bytes>) -> Option<Bytes> {
        let mut state = self.0.lock();
        match bytes {
            Some(bytes) => state.objects.insert(name.to_owned(), bytes),
            None => state.objects.remove(name),
        }
    }

    fn request<'a, T: Send + 'a>(
        &'a self,
        effect: impl FnOnce(&mut State) -> Result<T, ObjectError> + Send + 'a,
    ) -> Reply<'a, T> {
        Box::pin(async move {
            let (faults, delay, luck) = {
                let state = &mut *self.0.lock();
                (state.faults, state.faults.delay.mul_f64(state.random.random()), state.random.random::<f64>())
            };
            sleep(if faults.is_down { TIMEOUT } else { delay }).await;
            if faults.is_down || luck < faults.failures / 2.0 {
                return Err(failure());
            }
            let outcome = effect(&mut self.0.lock());
            sleep(delay).await;
            if luck < faults.failures { Err(failure()) } else { outcome }
        })
    }
}

impl State {
    fn object(&self, name: &str) -> Result<&Bytes, ObjectError> {
        self.objects.get(name).ok_or_else(|| missing(name))
    }

    fn store(&mut self, name: &str, bytes: Bytes) {
        *self.stored.entry(name.to_owned()).or_default() += 1;
        self.objects.insert(name.to_owned(), bytes);
    }

    fn as_received(&mut self, bytes: Bytes) -> Bytes {
        let mut bytes = Vec::from(bytes);
        if !bytes.is_empty() && self.random.random_bool(self.faults.flips) {
            let at = self.random.random_range(0..bytes.len());
            bytes[at] ^= 1;
        }
        bytes.into()
    }
}

fn failure() -> ObjectError {
    ObjectError::Unavailable("the simulated object store is failing".to_owned())
}

fn missing(name: &str) -> ObjectError {
    ObjectError::Missing(format!("object {name} is missing from the simulated object store"))
}

impl fmt::Display for SimObjects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("s3://simulated")
    }
}

impl ObjectStore for SimObjects {
    fn part_bytes(&self) -> usize {
        PART_BYTES
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Bytes) -> Reply<'a, ()> {
        self.request(move |state| {
            let bytes = state.as_received(bytes);
            state.store(name, bytes);
            Ok(())
        })
    }

    fn put_in_parts<'a>(&'a self, name: &'a str) -> Reply<'a, Box<dyn Multipart>> {
        self.request(move |state| {
            let id = format!("parts {} of {name}", state.random.random::<u64>());
            state.parts.insert(id.clone(), Vec::new());
            Ok(Box::new(Upload { store: self.clone(), name: name.to_owned(), id }) as _)
        })
    }

    fn get<'a>(&'a self, name: &'a str, within: Option<Range<u64>>) -> Reply<'a, Bytes> {
        self.request(move |state| {
            let object = state.object(name)?;
            let clamped = |at: u64| object.len().min(at as usize);
            let bytes = object.slice(within.map_or(0..object.len(), |it| clamped(it.start)..clamped(it.end)));
            state.fetched_bytes += bytes.len() as u64;
            Ok(bytes)
        })
    }

    fn size_of<'a>(&'a self, name: &'a str) -> Reply<'a, u64> {
        self.request(move |state| Ok(state.object(name)?.len() as u64))
    }

    fn copy<'a>(&'a self, from: &'a str, to: &'a str) -> Reply<'a, ()> {
        self.request(move |state| state.object(from).cloned().map(|bytes| state.store(to, bytes)))
    }

    fn delete<'a>(&'a self, name: &'a str, multipart: Option<&'a str>) -> Reply<'a, ()> {
        self.request(move |state| {
            if state.faults.fails_deletions {
                return Err(failure());
            }
            multipart.and_then(|id| state.parts.remove(id));
            state.objects.remove(name);
            Ok(())
        })
    }

    fn list<'a>(&'a self, directory: &'a str) -> Reply<'a, Vec<String>> {
        self.request(move |state| {
            let prefix = if directory.is_empty() { String::new() } else { format!("{directory}/") };
            let within = state.objects.keys().filter_map(|name| name.strip_prefix(&prefix)?.split('/').next());
            let mut names = Vec::from_iter(within.map(str::to_owned));
            names.dedup();
            Ok(names)
        })
    }
}

struct Upload {
    store: SimObjects,
    name: String,
    id: String,
}

impl Multipart for Upload {
    fn id(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn add(&mut self, part: Bytes) -> Reply<'_, ()> {
        self.store.request(|state| {
            let part = state.as_received(part);
            let parts = state.parts.get_mut(&self.id).ok_or_else(|| missing(&self.id))?;
            assert!(parts.iter().all(|earlier| earlier.len() == PART_BYTES), "only the last part may be short");
            parts.push(part);
            Ok(())
        })
    }

    fn finish(&mut self) -> Reply<'_, ()> {
        self.store.request(|state| {
            let parts = state.parts.remove(&self.id).ok_or_else(|| missing(&self.id))?;
            state.store(&self.name, parts.concat().into());
            Ok(())
        })
    }
}
