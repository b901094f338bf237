//! `rangelog topic export` and `import`: a topic in one file, with its settings, its offsets and its groups' positions.

mod export;
mod file;
mod import;
mod manifest;
mod plan;

pub(super) use export::Export;
pub(super) use import::Import;
