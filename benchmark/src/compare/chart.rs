//! Draws a panel of bars for each workload that several systems ran.

use super::{
    Results,
    summary::Runs,
    systems::System,
    workload::{BATCHED, BULK, LATENCY, SINGLE, Workload},
};
use crate::report::{Figure, svg};

const WIDTH: f64 = 720.0;
const LABELS: f64 = 190.0;
const LONGEST_BAR: f64 = 430.0;
const LINE: f64 = 22.0;

type Panel = (Workload, &'static str, fn(&Runs) -> Figure);

const PANELS: [Panel; 4] = [
    (BULK, "throughput", Runs::throughput),
    (BATCHED, "records a second", Runs::records_per_second),
    (SINGLE, "records a second", Runs::records_per_second),
    (LATENCY, "p99, where shorter is better", |runs| runs.latency(0.99)),
];

pub(super) fn draw(results: &Results) -> String {
    let mut parts = Vec::new();
    let mut y = 0.0;
    for (workload, what, of) in PANELS {
        let ran = results.iter().filter(|((name, _), _)| *name == workload.name);
        let bars = Vec::from_iter(ran.filter_map(|(&(_, system), runs)| Some((system, of(runs), of(runs).value?))));
        let Some(longest) = bars.iter().map(|&(.., value)| value).reduce(f64::max) else { continue };
        y += LINE * 1.5;
        parts.push(format!(r#"<text x="16" y="{y}" font-weight="bold">{}: {what}</text>"#, workload.name));
        for (system, figure, value) in bars {
            y += LINE;
            let length = LONGEST_BAR * value / longest;
            let colour = if System::RANGELOG.contains(&system) { "#0969da" } else { "#8c959f" };
            parts.extend([
                format!(r#"<text x="{}" y="{y}" text-anchor="end">{}</text>"#, LABELS - 8.0, system.name()),
                format!(r#"<rect x="{LABELS}" y="{}" width="{length:.1}" height="16" fill="{colour}"/>"#, y - 12.0),
                format!(r#"<text x="{:.1}" y="{y}">{figure}</text>"#, LABELS + length + 6.0),
            ]);
        }
    }
    svg(WIDTH, y + LINE, &parts)
}
