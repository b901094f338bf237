//! A replicated log broker: its [`Settings`], the [`Node`] that wires its parts together, and its command line.

mod commands;
mod listeners;
mod node;
mod secrets;
mod settings;

pub use commands::main;
pub use listeners::Addresses;
pub use node::Node;
pub use rangelog_frontends::Backend;
pub use settings::{LogFormat, Security, Settings};
