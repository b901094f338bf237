//! Where an export goes: a file, which appears only once it is whole and durable, or a pipe.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::Context;
use tempfile::NamedTempFile;

pub(super) enum Output {
    /// Only its owner may read it. It is removed if it is dropped.
    Draft {
        draft: NamedTempFile,
        path: PathBuf,
    },
    Stream(File),
}

impl Output {
    /// `-` is standard output.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let opened = if path.as_os_str() == "-" {
            io::stdout().as_fd().try_clone_to_owned().map(|out| Self::Stream(out.into()))
        } else if path.starts_with("/dev/fd") || path == "/dev/stdout" || path.metadata().is_ok_and(|it| !it.is_file())
        {
            File::options().append(true).open(path).map(Self::Stream)
        } else {
            let draft = tempfile::Builder::new().suffix(".partial").tempfile_in(folder_of(path));
            draft.map(|draft| Self::Draft { draft, path: path.to_owned() })
        };
        opened.with_context(|| format!("cannot write {path:?}; name a file in a writable directory, or - for a pipe"))
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Draft { draft, .. } => draft.as_file(),
            Self::Stream(file) => file,
        }
    }

    /// Where to say how it went, so that this does not get into the export.
    pub fn aside(&self) -> Box<dyn Write> {
        match self {
            Self::Draft { .. } => Box::new(io::stdout()),
            Self::Stream(_) => Box::new(io::stderr()),
        }
    }

    pub fn keep(self) -> io::Result<()> {
        match self {
            Self::Draft { draft, path } => {
                draft.as_file().sync_all()?;
                draft.persist(&path)?;
                File::open(folder_of(&path))?.sync_all()
            }
            Self::Stream(file) if file.metadata()?.is_file() => file.sync_all(),
            Self::Stream(_) => Ok(()),
        }
    }
}

/// Other commands end quietly when their reader goes away. An export that was cut short must not pass for a backup.
pub(super) fn unexcused(error: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("{error:#}")
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
