//! Progress bars. They are drawn on standard error, only if that is a terminal, and leave nothing behind.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(super) fn of_bytes(total: u64, doing: &'static str) -> ProgressBar {
    bar(total, "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left").with_message(doing)
}

pub(super) fn of_count(total: u64, what: &'static str) -> ProgressBar {
    bar(total, "{wide_bar} {human_pos}/{human_len} {msg}, {eta} left").with_message(what)
}

fn bar(total: u64, template: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are those above");
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}
