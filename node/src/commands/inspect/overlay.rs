//! A data directory that can be recovered without being changed: what is written to it stays in memory.
//!
//! So `inspect` runs the node's own recovery, and cannot disagree with it. Only pages that come to differ from the disk
//! are kept, which is about as much as the journal holds.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use rangelog_runtime::disk::{Disk, File, Space};

const PAGE: u64 = 4096;

pub(super) struct Overlay {
    root: PathBuf,
    /// The files that have been opened or made, and `None` for those that have been removed.
    names: Mutex<BTreeMap<String, Option<Arc<Mutex<Contents>>>>>,
    _lock: fs::File,
}

#[derive(Default)]
struct Contents {
    /// The real file, of which the first `kept` bytes still count. All after them are zeros, but for `pages`.
    real: Option<PathBuf>,
    kept: u64,
    size: u64,
    pages: BTreeMap<u64, Vec<u8>>,
}

struct Opened {
    real: Option<fs::File>,
    contents: Arc<Mutex<Contents>>,
}

impl Overlay {
    /// Keeps nodes out of the directory. Fails with [`ErrorKind::WouldBlock`] if one is running in it.
    pub(super) fn lock(root: &Path) -> io::Result<Self> {
        let lock = fs::File::open(root)?;
        lock.try_lock_shared()?;
        Ok(Self { root: root.to_owned(), names: Mutex::default(), _lock: lock })
    }

    fn contents(&self, path: &str) -> io::Result<Arc<Mutex<Contents>>> {
        let mut names = self.names.lock();
        if !names.contains_key(path) {
            let real = self.root.join(path);
            let size = real.metadata()?.len();
            let contents = Contents { real: Some(real), kept: size, size, pages: BTreeMap::new() };
            names.insert(path.to_owned(), Some(Arc::new(Mutex::new(contents))));
        }
        names[path].clone().ok_or_else(|| ErrorKind::NotFound.into())
    }
}

impl Disk for Overlay {
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        let contents = self.contents(path)?;
        let real = contents.lock().real.as_ref().map(fs::File::open).transpose()?;
        Ok(Arc::new(Opened { real, contents }))
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.names.lock().insert(path.to_owned(), Some(Arc::default()));
        self.open(path)
    }

    fn create_dir(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        let mut exists = BTreeMap::new();
        match fs::read_dir(self.root.join(dir)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entries => {
                for entry in entries? {
                    exists.insert(entry?.file_name().to_string_lossy().into_owned(), true);
                }
            }
        }
        for (path, contents) in self.names.lock().iter() {
            let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
            exists.extend((parent == dir).then(|| (name.to_owned(), contents.is_some())));
        }
        Ok(exists.into_iter().filter_map(|(name, exists)| exists.then_some(name)).collect())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let contents = self.contents(from)?;
        self.names.lock().extend([(from.to_owned(), None), (to.to_owned(), Some(contents))]);
        Ok(())
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.contents(path)?;
        self.names.lock().insert(path.to_owned(), None);
        Ok(())
    }

    fn sync_dir(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(Space { free: u64::MAX, total: u64::MAX })
    }
}

impl Opened {
    /// Fills `buffer` from `position`, with zeros past the end.
    fn fill(&self, contents: &Contents, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let end = position + buffer.len() as u64;
        let (real, zeros) = buffer.split_at_mut(contents.kept.min(end).saturating_sub(position) as usize);
        zeros.fill(0);
        self.real.iter().try_for_each(|file| file.read_exact_at(real, position))?;
        for (&start, page) in contents.pages.range(position - position % PAGE..end) {
            let from = start.max(position);
            let to = end.min(start + PAGE);
            let part = &page[(from - start) as usize..(to - start) as usize];
            buffer[(from - position) as usize..(to - position) as usize].copy_from_slice(part);
        }
        Ok(())
    }
}

impl File for Opened {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let contents = self.contents.lock();
        if !buffer.is_empty() && position + buffer.len() as u64 > contents.size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.fill(&contents, buffer, position)
    }

    fn write_at(&self, mut bytes: &[u8], mut position: u64) -> io::Result<()> {
        let mut contents = self.contents.lock();
        while !bytes.is_empty() {
            let start = position - position % PAGE;
            let mut page = vec![0; PAGE as usize];
            let (part, rest) = bytes.split_at(bytes.len().min((start + PAGE - position) as usize));
            self.fill(&contents, &mut page, start)?;
            let target = &mut page[(position - start) as usize..][..part.len()];
            if target != part {
                target.copy_from_slice(part);
                contents.pages.insert(start, page);
            }
            bytes = rest;
            position += part.len() as u64;
            contents.size = contents.size.max(position);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.lock().size)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let mut contents = self.contents.lock();
        contents.size = size;
        contents.kept = contents.kept.min(size);
        drop(contents.pages.split_off(&size));
        if let Some(last) = contents.pages.get_mut(&(size - size % PAGE)) {
            last[(size % PAGE) as usize..].fill(0);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_are_seen_through_the_overlay_and_not_on_the_disk() {
        let root = tempfile::tempdir().unwrap();
        let before = vec![7; 3 * PAGE as usize];
        fs::write(root.path().join("old"), &before).unwrap();
        let overlay = Overlay::lock(root.path()).unwrap();

        let file = overlay.open("old").unwrap();
        file.write_at(&[1; 4], PAGE - 2).unwrap();
        file.resize(PAGE + 1).unwrap();
        file.write_at(&[2], 2 * PAGE).unwrap();
        overlay.rename("old", "new").unwrap();

        let expected = [&before[..PAGE as usize - 2], &[1; 3], &[0; PAGE as usize - 1], &[2]].concat();
        assert_eq!(overlay.read_whole("new").unwrap(), Some(expected));
        assert_eq!(overlay.list("").unwrap(), ["new"]);
        assert_eq!(fs::read(root.path().join("old")).unwrap(), before);
    }
}
