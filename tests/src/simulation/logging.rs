//! Shows a simulation's logs, stamped with simulated time, if `RANGELOG_LOG` holds a filter.

use std::{cell::Cell, fmt, sync::Once, time::Duration};

use tracing_subscriber::{
    EnvFilter,
    fmt::{format::Writer, time::FormatTime},
};

use super::Host;

thread_local! {
    static RUNNING: Cell<(Duration, Host)> = const { Cell::new((Duration::ZERO, 0)) };
}

struct Stamp;

impl FormatTime for Stamp {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        let (now, host) = RUNNING.get();
        write!(out, "{:8.3} [{host}]", now.as_secs_f64())
    }
}

pub(super) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if let Ok(filter) = EnvFilter::try_from_env("RANGELOG_LOG") {
            let logs = tracing_subscriber::fmt().with_env_filter(filter).with_timer(Stamp);
            _ = logs.with_ansi(false).with_test_writer().try_init();
        }
    });
    enter(Duration::ZERO, 0);
}

/// Notes the time and the host that runs next, with which its log lines are stamped.
pub(super) fn enter(now: Duration, host: Host) {
    RUNNING.set((now, host));
}
