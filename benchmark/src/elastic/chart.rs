//! Draws the ramp: three panels over one axis of time.

use super::ramp::Sample;
use crate::report::{Figure, svg};

const WIDTH: f64 = 720.0;
const LEFT: f64 = 90.0;
const PLOT: f64 = 610.0;
const PANEL: f64 = 130.0;
const LINES: f64 = 90.0;

type Panel = (&'static str, fn(&Sample) -> Figure);

const PANELS: [Panel; 3] =
    [("Throughput", |it| it.throughput), ("Active ranges", |it| it.ranges.into()), ("Produce p99", |it| it.p99)];

pub(super) fn draw(samples: &[Sample]) -> String {
    let mut parts = Vec::new();
    let whole = samples.last().map(|sample| sample.at).unwrap_or_default();
    let label = |x: f64, y: f64, text: Figure| format!(r#"<text x="{x}" y="{y}" text-anchor="end">{text}</text>"#);
    for ((title, of), index) in PANELS.into_iter().zip(1..) {
        let floor = f64::from(index) * PANEL;
        let values = samples.iter().filter_map(|it| Some((it.at, of(it).value?)));
        let Some(most) = values.clone().map(|(_, value)| value).reduce(f64::max).filter(|&most| most > 0.0) else {
            continue;
        };
        let points = values.map(|(at, value)| {
            format!("{:.1},{:.1}", LEFT + PLOT * at.div_duration_f64(whole), floor - LINES * value / most)
        });
        let points = Vec::from_iter(points).join(" ");
        let unit = of(&samples[0]).unit;
        let top = floor - LINES;
        parts.extend([
            format!(r#"<text x="{LEFT}" y="{}" font-weight="bold">{title}</text>"#, top - 10.0),
            format!(r##"<path d="M{LEFT} {floor}h{PLOT}M{LEFT} {top}h{PLOT}" stroke="#d8dee4"/>"##),
            format!(r##"<polyline points="{points}" fill="none" stroke="#0969da" stroke-width="2"/>"##),
            label(LEFT - 8.0, top + 4.0, Figure::new(unit, most)),
            label(LEFT - 8.0, floor + 4.0, 0_u32.into()),
        ]);
    }
    let height = 3.0 * PANEL + 30.0;
    let quarter = |part: u32| label(LEFT + PLOT * f64::from(part) / 4.0, height - 10.0, Some(whole * part / 4).into());
    parts.extend((1..=4).map(quarter));
    svg(WIDTH, height, &parts)
}
