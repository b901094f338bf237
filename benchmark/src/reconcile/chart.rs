//! Draws a cycle's probing time against the number of ranges: a panel for each state of the primaries, on
//! logarithmic axes that they share.

use std::collections::BTreeSet;

use super::{Design, Primaries, Results, baseline::CUT_OFF};
use crate::report::{Figure, Unit};

const PANEL_WIDTH: f64 = 250.0;
const PANEL_HEIGHT: f64 = 250.0;
const GAP: f64 = 28.0;
const LEFT: f64 = 66.0;
const TOP: f64 = 92.0;
const BOTTOM: f64 = 52.0;
/// Keeps the outermost points, and their labels, off a panel's edges.
const INSET: f64 = 24.0;
/// The legend needs this much, however few panels there are.
const MIN_WIDTH: f64 = 560.0;

const INK: &str = "#24292f";
const FAINT_INK: &str = "#57606a";
const GRID: &str = "#d8dee4";

/// Maps values onto a stretch of the picture, by their logarithms.
#[derive(Clone, Copy)]
struct Axis {
    /// The powers of ten at its ends.
    decades: (i32, i32),
    pixels: (f64, f64),
}

impl Axis {
    fn around(values: impl Iterator<Item = f64> + Clone, pixels: (f64, f64)) -> Self {
        let low = values.clone().reduce(f64::min).map_or(0, |it| it.log10().floor() as i32);
        let high = values.reduce(f64::max).map_or(0, |it| it.log10().ceil() as i32);
        Self { decades: (low, high.max(low + 1)), pixels }
    }

    fn at(self, value: f64) -> f64 {
        let Self { decades: (low, high), pixels: (from, to) } = self;
        from + (to - from) * (value.log10() - f64::from(low)) / f64::from(high - low)
    }

    fn ticks(self) -> impl Iterator<Item = f64> {
        (self.decades.0..=self.decades.1).map(|power| 10_f64.powi(power))
    }
}

pub(super) fn draw(results: &Results) -> String {
    let panels: BTreeSet<Primaries> = results.keys().map(|&(primaries, ..)| primaries).collect();
    let width = MIN_WIDTH.max(LEFT + panels.len() as f64 * (PANEL_WIDTH + GAP));
    let height = TOP + PANEL_HEIGHT + BOTTOM;
    let times = results.values().filter_map(|measured| measured.probing.value).filter(|&seconds| seconds > 0.0);
    let y = Axis::around(times, (TOP + PANEL_HEIGHT, TOP));

    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
        ),
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        format!(
            r#"<text x="16" y="26" font-size="15" font-weight="bold" fill="{INK}">Time spent probing in one reconcile cycle</text>"#
        ),
    ];
    let cut_off = format!("cut off after {}", Figure::from(Some(CUT_OFF)));
    for (x, design, is_cut_off, label) in [
        (20.0, Design::Rangelog, false, "Rangelog"),
        (120.0, Design::Baseline, false, "baseline: one probe per range, in turn"),
        (390.0, Design::Baseline, true, &cut_off),
    ] {
        svg.extend([point(x, 46.0, design, is_cut_off), text(x + 10.0, 50.0, "start", INK, label)]);
    }
    for tick in y.ticks() {
        svg.push(text(LEFT - 8.0, y.at(tick) + 4.0, "end", FAINT_INK, Figure::new(Unit::Seconds, tick)));
    }
    for (index, &primaries) in panels.iter().enumerate() {
        svg.extend(panel(results, primaries, LEFT + index as f64 * (PANEL_WIDTH + GAP), y));
    }
    svg.join("\n") + "\n</svg>\n"
}

fn panel(results: &Results, primaries: Primaries, left: f64, y: Axis) -> Vec<String> {
    let right = left + PANEL_WIDTH;
    let middle = left + PANEL_WIDTH / 2.0;
    let bottom = TOP + PANEL_HEIGHT;
    let x = Axis::around(results.keys().map(|&(_, ranges, _)| f64::from(ranges)), (left + INSET, right - INSET));
    let mut svg = vec![
        text(middle, TOP - 12.0, "middle", INK, format_args!("primaries: {}", primaries.name())),
        text(middle, bottom + 38.0, "middle", FAINT_INK, "ranges"),
    ];
    svg.extend(y.ticks().map(|tick| format!(r#"<path d="M{left} {:.1}H{right}" stroke="{GRID}"/>"#, y.at(tick))));
    let label = |tick| text(x.at(tick), bottom + 20.0, "middle", FAINT_INK, Figure::new(Unit::Count, tick));
    svg.extend(x.ticks().map(label));

    for (design, label_offset) in [(Design::Baseline, -10.0), (Design::Rangelog, 19.0)] {
        let series = results.iter().filter(|&(&(of, _, by), _)| (of, by) == (primaries, design));
        let points = Vec::from_iter(series.filter_map(|(&(_, ranges, _), measured)| {
            let seconds = measured.probing.value.filter(|&seconds| seconds > 0.0)?;
            Some((x.at(ranges.into()), y.at(seconds), measured.probing))
        }));
        let path = Vec::from_iter(points.iter().map(|(x, y, _)| format!("{x:.1},{y:.1}"))).join(" ");
        svg.push(format!(r#"<polyline points="{path}" fill="none" stroke="{}" stroke-width="2"/>"#, colour(design)));
        svg.extend(points.iter().map(|&(x, y, figure)| point(x, y, design, figure.is_cut_off)));
        svg.extend(points.last().map(|&(x, y, figure)| text(x, y + label_offset, "middle", colour(design), figure)));
    }
    svg
}

fn colour(design: Design) -> &'static str {
    match design {
        Design::Rangelog => "#0969da",
        Design::Baseline => "#bc4c00",
    }
}

fn point(x: f64, y: f64, design: Design, is_cut_off: bool) -> String {
    let stroke = colour(design);
    let fill = if is_cut_off { "white" } else { colour(design) };
    format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{fill}" stroke="{stroke}" stroke-width="2"/>"#)
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, text: impl ToString) -> String {
    let text = text.to_string().replace('>', "&gt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_spans_whole_decades_around_its_values_even_if_there_is_only_one() {
        let axis = Axis::around([30.0, 2000.0].into_iter(), (300.0, 0.0));
        assert_eq!(Vec::from_iter(axis.ticks()), [10.0, 100.0, 1000.0, 10_000.0]);
        assert_eq!([10.0, 1000.0].map(|value| axis.at(value)), [300.0, 100.0]);
        assert_eq!(Axis::around([100.0].into_iter(), (0.0, 50.0)).at(100.0), 0.0);
    }
}
