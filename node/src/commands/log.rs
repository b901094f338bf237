//! A node's log, on standard error. In either format an event is one line, whatever text a client has put into it.

use std::{
    fmt::{self, Write},
    io::{self, IsTerminal},
};

use anyhow::anyhow;
use rangelog_access::AUDIT_TARGET;
use tracing::field::Field;
use tracing_subscriber::{
    EnvFilter,
    field::MakeExt,
    fmt::format::{Writer, debug_fn},
};

use super::text::printable;
use crate::{LogFormat, Settings};

/// openraft logs every failed call to a dead peer as an error, which would bury all else.
const QUIET_LIBRARIES: &str = "warn,openraft=off";

/// Starts the log, with Rangelog's own events at `level` unless `RANGELOG_LOG` says otherwise.
pub(super) fn start(level: tracing::Level, settings: &Settings) -> anyhow::Result<()> {
    let chosen = std::env::var("RANGELOG_LOG").ok().filter(|filter| !filter.is_empty());
    // Every line is to name its node, and the span that does so is the runtime's.
    let filter = chosen.unwrap_or_else(|| format!("{QUIET_LIBRARIES},rangelog={level},rangelog_runtime::tasks=info"));
    let mut filter = EnvFilter::try_new(&filter)
        .map_err(|error| anyhow!("RANGELOG_LOG: {error}; write it like debug, or warn,rangelog_cluster=debug"))?;
    if settings.security.auth {
        // Whoever makes the log quieter does not mean to lose the audit log.
        filter = filter.add_directive(format!("{AUDIT_TARGET}=info").parse()?);
    }
    // A program that embeds this one may have a log of its own, and a log that cannot be written must not stop a node.
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).log_internal_errors(false);
    _ = match settings.log_format {
        LogFormat::Text => {
            log.with_ansi(io::stderr().is_terminal()).fmt_fields(debug_fn(write_field).delimited(" ")).try_init()
        }
        LogFormat::Json => log.json().flatten_event(true).with_current_span(false).try_init(),
    };
    Ok(())
}

fn write_field(line: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(line, "{field}=")?;
    }
    Write::write_str(line, &printable(&format!("{value:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_text_cannot_start_a_line_or_steer_the_terminal() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).with_ansi(false);
        let log = log.fmt_fields(debug_fn(write_field).delimited(" ")).finish();
        let name = "a\nb\x1b";
        tracing::subscriber::with_default(log, || tracing::info!(client = %name, "refused {name}"));
        let text = std::fs::read_to_string(file).unwrap();
        assert!(text.ends_with("refused a\\nb\\u{1b} client=a\\nb\\u{1b}\n"), "{text}");
    }
}
