//! What a benchmark found, as Markdown for people and as JSON for programs.
//!
//! Promise: what was not measured is shown as missing and meets no target, and a figure that was cut off says so.

mod figure;
mod repeats;
#[cfg(test)]
mod tests;

use std::fmt;

pub use figure::{Figure, Unit};
pub use repeats::{median, spread};
use serde_json::{Map, Value, json};

pub struct Report {
    machine: String,
    tables: Vec<Table>,
    targets: Vec<Target>,
    notes: Vec<String>,
    failed_records: u64,
    failed_measurements: u64,
}

struct Table {
    title: String,
    rows: Vec<Row>,
}

/// Cells under their headings. The rows of one table all have the same headings.
#[derive(Clone, Default)]
pub struct Row(Vec<(&'static str, Cell)>);

#[derive(Clone)]
enum Cell {
    Text(String),
    Figure(Figure),
    /// A figure for each node.
    Figures(Vec<Figure>),
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

struct Target {
    what: String,
    measured: Figure,
    bound: Bound,
}

impl Report {
    pub fn new(machine: String) -> Self {
        Self {
            machine,
            tables: Vec::new(),
            targets: Vec::new(),
            notes: Vec::new(),
            failed_records: 0,
            failed_measurements: 0,
        }
    }

    /// Adds a row to the table with this title, which its first row creates.
    pub fn row(&mut self, title: &str, row: Row) {
        match self.tables.iter_mut().find(|table| table.title == title) {
            Some(table) => table.rows.push(row),
            None => self.tables.push(Table { title: title.to_owned(), rows: vec![row] }),
        }
    }

    /// Holds `measured` against a bound in the same unit.
    pub fn target(&mut self, what: impl Into<String>, measured: Figure, bound: Bound) {
        self.targets.push(Target { what: what.into(), measured, bound });
    }

    /// Sets the target that no record failed. Unlike a missed time, missing it fails the run: see [`Report::outcome`].
    pub fn no_errors(&mut self, what: &str, failed_records: u64) {
        self.target(what, failed_records.into(), Bound::AtMost(0.0));
        self.failed_records += failed_records;
    }

    /// Gives the result of a measurement. If there is none, notes why, and fails the run once its report is out.
    pub fn unless_failed<T>(&mut self, what: &str, outcome: anyhow::Result<T>) -> Option<T> {
        self.failed_measurements += u64::from(outcome.is_err());
        outcome.map_err(|error| self.note(format!("FAILED, {what}: {error:#}"))).ok()
    }

    /// Whether the run that this reports on succeeded.
    pub fn outcome(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.failed_records == 0, "{} records failed; the report says why", self.failed_records);
        let failed = self.failed_measurements;
        anyhow::ensure!(failed == 0, "{failed} of the measurements failed; the report says why");
        Ok(())
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn to_json(&self) -> Value {
        let table = |table: &Table| json!({"title": table.title, "rows": Value::from_iter(table.rows.iter().map(Row::to_json))});
        json!({
            "machine": self.machine,
            "tables": Value::from_iter(self.tables.iter().map(table)),
            "targets": Value::from_iter(self.targets.iter().map(Target::to_json)),
            "notes": self.notes,
        })
    }
}

impl Row {
    pub fn text(self, heading: &'static str, text: impl ToString) -> Self {
        self.with(heading, Cell::Text(text.to_string()))
    }

    pub fn figure(self, heading: &'static str, figure: impl Into<Figure>) -> Self {
        self.with(heading, Cell::Figure(figure.into()))
    }

    pub fn figures(self, heading: &'static str, figures: impl IntoIterator<Item = Figure>) -> Self {
        self.with(heading, Cell::Figures(figures.into_iter().collect()))
    }

    fn with(mut self, heading: &'static str, cell: Cell) -> Self {
        self.0.push((heading, cell));
        self
    }

    fn to_json(&self) -> Value {
        let mut object = Map::new();
        for (heading, cell) in &self.0 {
            let key = heading.to_lowercase().replace("/s", " per second").replace([' ', '.'], "_");
            let with_unit =
                |unit: Unit| if key.contains(unit.suffix()) { key.clone() } else { key.clone() + unit.suffix() };
            match cell {
                Cell::Text(text) => _ = object.insert(key, json!(text)),
                Cell::Figure(figure) => {
                    object.insert(with_unit(figure.unit), figure.to_json());
                    object.extend(figure.is_cut_off.then(|| (format!("{key}_cut_off"), json!(true))));
                }
                Cell::Figures(figures) => {
                    let unit = figures.first().map_or(Unit::Count, |figure| figure.unit);
                    object.insert(with_unit(unit), figures.iter().map(|figure| figure.to_json()).collect());
                }
            }
        }
        object.into()
    }
}

impl Target {
    /// Whether the figure is within its bound, or `None` if the measurement cannot tell.
    fn is_met(&self) -> Option<bool> {
        let measured = self.measured.value?;
        let may_be_more = self.measured.is_cut_off;
        match self.bound {
            Bound::AtMost(bound) if measured > bound => Some(false),
            Bound::AtLeast(bound) if measured >= bound => Some(true),
            _ if may_be_more => None,
            Bound::AtMost(_) => Some(true),
            Bound::AtLeast(_) => Some(false),
        }
    }

    fn to_row(&self) -> Row {
        let bound = match self.bound {
            Bound::AtMost(bound) => format!("at most {}", Figure::new(self.measured.unit, bound)),
            Bound::AtLeast(bound) => format!("at least {}", Figure::new(self.measured.unit, bound)),
        };
        let result = self.is_met().map_or("unknown", |is_met| if is_met { "met" } else { "MISSED" });
        let row = Row::default().text("target", &self.what).text("bound", bound);
        row.figure("measured", self.measured).text("result", result)
    }

    fn to_json(&self) -> Value {
        let (kind, bound) = match self.bound {
            Bound::AtMost(bound) => ("at_most", bound),
            Bound::AtLeast(bound) => ("at_least", bound),
        };
        let measured = self.measured.to_json();
        let cut_off = self.measured.is_cut_off;
        json!({"target": self.what, kind: bound, "measured": measured, "cut_off": cut_off, "met": self.is_met()})
    }
}

/// An SVG picture of these elements, on white.
pub fn svg(width: f64, height: f64, elements: &[String]) -> String {
    let elements = elements.join("\n");
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#24292f">
<rect width="{width}" height="{height}" fill="white"/>
{elements}
</svg>
"##
    )
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.machine)?;
        let targets = Table { title: "Targets".to_owned(), rows: self.targets.iter().map(Target::to_row).collect() };
        self.tables.iter().chain([&targets]).try_for_each(|table| table.fmt(f))?;
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Row(first)) = self.rows.first() else { return Ok(()) };
        let mut lines = vec![String::new(); self.rows.len() + 2];
        for (column, (heading, cell)) in first.iter().enumerate() {
            let mut texts: Vec<String> = self.rows.iter().map(|Row(cells)| cells[column].1.to_string()).collect();
            let width = texts.iter().map(|text| text.chars().count()).fold(heading.len().max(3), usize::max);
            let is_text = matches!(cell, Cell::Text(_));
            let rule = "-".repeat(width - 1) + if is_text { "-" } else { ":" };
            texts.splice(..0, [heading.to_string(), rule]);
            for (line, text) in lines.iter_mut().zip(texts) {
                *line += &if is_text { format!("| {text:<width$} ") } else { format!("| {text:>width$} ") };
            }
        }
        writeln!(f, "\n{}\n", self.title)?;
        lines.iter().try_for_each(|line| writeln!(f, "{line}|"))
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Figure(figure) => figure.fmt(f),
            Self::Figures(figures) => f.write_str(&Vec::from_iter(figures.iter().map(Figure::to_string)).join(" / ")),
        }
    }
}
