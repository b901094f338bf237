//! Shows on standard error what is being measured: as a bar on a terminal, and otherwise as a line for each step.

use std::{
    io::{self, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{elapsed:>4} [{bar:20}] {pos}/{len} {wide_msg}");
        let style = style.expect("the template is valid").progress_chars("=> ");
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_secs(1));
        Self(bar)
    }

    /// Announces `steps` more steps.
    pub fn plan(&self, steps: usize) {
        self.0.inc_length(steps as u64);
    }

    pub fn step(&self, what: String) {
        self.0.inc(1);
        if self.0.is_hidden() {
            let seconds = self.0.elapsed().as_secs();
            let steps = self.0.length().unwrap_or_default();
            _ = writeln!(io::stderr(), "{seconds:>4}s {}/{steps} {what}", self.0.position());
        }
        self.0.set_message(what);
    }

    /// Names the step in which `error` came, if one had begun.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let step = self.0.message();
        if step.is_empty() { error } else { error.context(step) }
    }
}
