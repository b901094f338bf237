//! Records as lines of text, as `rangelog produce` and `consume` and the HTTP routes take and give them.

mod input;
mod json;

pub use input::{Format, Input};
pub use json::{Line, Tail, Written, parse};
