//! The directory tree, as a process sees it and as the disk holds it.
//!
//! Invariant: the durable names with every pending change applied in order are the visible names.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    mem,
    sync::Arc,
};

use parking_lot::Mutex;
use rand::rngs::StdRng;

use super::contents::{Contents, Luck};

pub(super) type Inode = Arc<Mutex<Contents>>;

#[derive(Clone)]
enum Entry {
    Directory,
    File(Inode),
}

type Tree = BTreeMap<String, Entry>;

/// Names that are set or removed together, or not at all.
type Change = Vec<(String, Option<Entry>)>;

#[derive(Default)]
pub(super) struct Names {
    visible: Tree,
    durable: Tree,
    pending: Vec<Change>,
}

impl Names {
    pub(super) fn file(&self, path: &str) -> io::Result<Inode> {
        match self.visible.get(path) {
            Some(Entry::File(inode)) => Ok(inode.clone()),
            Some(Entry::Directory) => Err(ErrorKind::IsADirectory.into()),
            None => Err(ErrorKind::NotFound.into()),
        }
    }

    pub(super) fn files(&self) -> impl Iterator<Item = (&str, &Inode)> {
        self.visible.iter().filter_map(|(path, entry)| match entry {
            Entry::File(inode) => Some((path.as_str(), inode)),
            Entry::Directory => None,
        })
    }

    pub(super) fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        self.require_directory(dir)?;
        let paths = self.visible.keys().map(|path| split(path));
        Ok(paths.filter(|(parent, _)| *parent == dir).map(|(_, name)| name.to_owned()).collect())
    }

    /// As `O_CREAT | O_TRUNC` does, this empties a file that exists and leaves its name alone.
    pub(super) fn create(&mut self, path: &str) -> io::Result<Inode> {
        self.require_directory(split(path).0)?;
        if !self.visible.contains_key(path) {
            self.change(vec![(path.to_owned(), Some(Entry::File(Inode::default())))]);
        }
        self.file(path).inspect(|inode| inode.lock().resize(0))
    }

    pub(super) fn create_dir(&mut self, path: &str) -> io::Result<()> {
        if !path.is_empty() && !self.visible.contains_key(path) {
            self.create_dir(split(path).0)?;
            self.change(vec![(path.to_owned(), Some(Entry::Directory))]);
        }
        self.require_directory(path)
    }

    pub(super) fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.require_directory(split(to).0)?;
        let file = Entry::File(self.file(from)?);
        self.change(vec![(from.to_owned(), None), (to.to_owned(), Some(file))]);
        Ok(())
    }

    pub(super) fn remove(&mut self, path: &str) -> io::Result<()> {
        self.file(path)?;
        self.change(vec![(path.to_owned(), None)]);
        Ok(())
    }

    pub(super) fn lose(&mut self, path: &str) {
        assert!(self.visible.remove(path).is_some(), "there is no file {path} to lose");
        self.durable.remove(path);
        self.pending.iter_mut().flatten().filter(|(name, _)| name == path).for_each(|(_, entry)| *entry = None);
    }

    /// Makes durable the changes in `dir`, and the earlier ones elsewhere that a rename into it builds on.
    pub(super) fn sync(&mut self, dir: &str) -> io::Result<()> {
        self.require_directory(dir)?;
        let mut needed = BTreeSet::new();
        let mut landing = Vec::new();
        for change in mem::take(&mut self.pending).into_iter().rev() {
            if change.iter().any(|(path, _)| split(path).0 == dir || needed.contains(path)) {
                needed.extend(change.iter().map(|(path, _)| path.clone()));
                landing.push(change);
            } else {
                self.pending.push(change);
            }
        }
        self.pending.reverse();
        landing.iter().rev().for_each(|change| apply(&mut self.durable, change));
        Ok(())
    }

    /// Changes to one name keep their order, so that losing one loses the later ones. The others land as they like.
    pub(super) fn power_cut(&mut self, luck: Luck, random: &mut StdRng) {
        let mut lost = BTreeSet::new();
        for change in mem::take(&mut self.pending) {
            if luck.lands(random) && !change.iter().any(|(path, _)| lost.contains(path)) {
                apply(&mut self.durable, &change);
            } else {
                lost.extend(change.into_iter().map(|(path, _)| path));
            }
        }
        // A directory sorts before its entries, which are lost with it.
        self.visible.clear();
        for (path, entry) in mem::take(&mut self.durable) {
            if self.require_directory(split(&path).0).is_ok() {
                self.visible.insert(path, entry);
            }
        }
        self.durable = self.visible.clone();
    }

    fn change(&mut self, change: Change) {
        apply(&mut self.visible, &change);
        self.pending.push(change);
    }

    fn require_directory(&self, dir: &str) -> io::Result<()> {
        match self.visible.get(dir) {
            Some(Entry::File(_)) => Err(ErrorKind::NotADirectory.into()),
            None if !dir.is_empty() => Err(ErrorKind::NotFound.into()),
            _ => Ok(()),
        }
    }
}

fn apply(tree: &mut Tree, change: &Change) {
    for (path, entry) in change {
        match entry {
            Some(entry) => tree.insert(path.clone(), entry.clone()),
            None => tree.remove(path),
        };
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}
