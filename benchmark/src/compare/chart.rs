//! Draws a panel of bars for each workload that several systems ran.

use std::collections::BTreeMap;

use super::{
    Results,
    summary::Runs,
    systems::System,
    workload::{BATCHED, BULK, DELIVERY, LATENCY, SINGLE, WIDE, Workload},
};
use crate::report::{Figure, svg};

const WIDTH: f64 = 720.0;
const LABELS: f64 = 190.0;
const LONGEST_BAR: f64 = 430.0;
const LINE: f64 = 22.0;

type Panel = (Workload, &'static str, fn(&Runs) -> Figure);

const PANELS: [Panel; 6] = [
    (BULK, "throughput", Runs::throughput),
    (BATCHED, "records a second", Runs::records_per_second),
    (SINGLE, "records a second", Runs::records_per_second),
    (WIDE, "records a second", Runs::records_per_second),
    (DELIVERY, "p99 from produce to consume, where shorter is better", |runs| runs.delivery(0.99)),
    (LATENCY, "p99, where shorter is better", |runs| runs.latency(0.99)),
];

pub(super) fn draw(results: &Results, backlogs: &[BTreeMap<System, Figure>; 2]) -> String {
    let writing = PANELS.map(|(workload, what, of)| {
        let ran = results.iter().filter(|((name, _), _)| *name == workload.name);
        (format!("{}: {what}", workload.name), ran.map(|(&(_, system), runs)| (system, of(runs))).collect())
    });
    let reading = ["reading a backlog for the first time", "reading it again"].map(str::to_owned);
    let mut parts = Vec::new();
    let mut y = 0.0;
    for (title, figures) in writing.into_iter().chain(reading.into_iter().zip(backlogs.clone())) {
        let bars = Vec::from_iter(figures.into_iter().filter_map(|(system, it)| Some((system, it, it.value?))));
        let Some(longest) = bars.iter().map(|&(.., value)| value).reduce(f64::max) else { continue };
        y += LINE * 1.5;
        parts.push(format!(r#"<text x="16" y="{y}" font-weight="bold">{title}</text>"#));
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
