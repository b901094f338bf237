use std::time::Duration;

use super::*;

fn seconds(value: f64) -> Figure {
    Figure::new(Unit::Seconds, value)
}

#[test]
fn a_figure_has_three_digits_in_the_unit_that_suits_it() {
    for (figure, text) in [
        (seconds(0.000_000_42), "0.42 µs"),
        (seconds(0.012_34), "12.3 ms"),
        (seconds(-0.000_25), "-250 µs"),
        (seconds(10.0).cut_off(true), "> 10 s"),
        (Figure::bytes(200 << 20), "200 MiB"),
        (Figure::from(1_234_567_u64), "1,234,567"),
        (Figure::new(Unit::Cores, 1.5), "150%"),
        (Figure::new(Unit::Number, 0.0), "0"),
        (seconds(1.0).over(seconds(0.0)), "-"),
    ] {
        assert_eq!(figure.to_string(), text);
    }
}

#[test]
fn a_target_is_met_only_when_the_measurement_shows_it() {
    let is_met = |measured, bound| Target { what: String::new(), measured, bound }.is_met();
    let ten = seconds(10.0);
    let over_ten = seconds(10.0).cut_off(true);
    assert_eq!([10.0, 9.0].map(|bound| is_met(ten, Bound::AtMost(bound))), [Some(true), Some(false)]);
    assert_eq!([10.0, 11.0].map(|bound| is_met(ten, Bound::AtLeast(bound))), [Some(true), Some(false)]);
    assert_eq!([11.0, 9.0].map(|bound| is_met(over_ten, Bound::AtMost(bound))), [None, Some(false)]);
    assert_eq!([5.0, 6.0].map(|bound| is_met(over_ten.over(seconds(2.0)), Bound::AtLeast(bound))), [Some(true), None]);
    assert_eq!(is_met(ten.over(over_ten), Bound::AtLeast(1.0)), None);
    assert_eq!(is_met(Figure::from(None::<Duration>), Bound::AtMost(1.0)), None);
}

#[test]
fn a_failed_record_fails_the_run_and_a_missed_time_does_not() {
    let mut report = Report::new(String::new());
    report.target("stall", seconds(2.0), Bound::AtMost(1.0));
    report.no_errors("errors", 0);
    assert!(report.outcome().is_ok());
    report.no_errors("errors", 3);
    report.no_errors("errors", 0);
    assert!(report.outcome().unwrap_err().to_string().starts_with("3 records failed"));
}

fn example() -> Report {
    let mut report = Report::new("2 cores".to_owned());
    let row = |name, p99| Row::default().text("load", name).figure("p99.9", p99);
    report.row("Waits", row("light", seconds(0.002)).figures("memory", [Figure::bytes(1024), Figure::bytes(None)]));
    report.row("Waits", row("heavy", seconds(10.0).cut_off(true)).figures("memory", [Figure::bytes(1)]));
    report.target("errors", 3_u32.into(), Bound::AtMost(0.0));
    report
}

#[test]
fn tables_are_aligned_markdown() {
    let expected = "\
2 cores

Waits

| load  |  p99.9 |    memory |
| ----- | -----: | --------: |
| light |   2 ms | 1 KiB / - |
| heavy | > 10 s |       1 B |

Targets

| target | bound     | measured | result |
| ------ | --------- | -------: | ------ |
| errors | at most 0 |        3 | MISSED |
";
    assert_eq!(example().to_string(), expected);
}

#[test]
fn json_has_plain_numbers_under_keys_that_name_their_units() {
    let report = example().to_json();
    let rows = json!([
        {"load": "light", "p99_9_seconds": 0.002, "memory_bytes": [1024, null]},
        {"load": "heavy", "p99_9_seconds": 10.0, "p99_9_cut_off": true, "memory_bytes": [1]},
    ]);
    assert_eq!(report["tables"][0]["rows"], rows);
    let target = json!({"target": "errors", "at_most": 0.0, "measured": 3, "cut_off": false, "met": false});
    assert_eq!(report["targets"][0], target);
}

#[test]
fn a_failed_measurement_fails_the_run_and_leaves_the_others_in_the_report() {
    let mut report = Report::new("2 cores".to_owned());
    let rate = report.unless_failed("single", Ok(7_u64)).unwrap();
    report.row("Writing", Row::default().figure("rate", rate));
    report.outcome().unwrap();

    assert_eq!(report.unless_failed::<u64>("bulk", Err(anyhow::anyhow!("the disk is full"))), None);
    assert_eq!(report.outcome().unwrap_err().to_string(), "1 of the measurements failed; the report says why");
    assert_eq!(report.to_json()["notes"], json!(["FAILED, bulk: the disk is full"]));
    assert_eq!(report.to_json()["tables"][0]["rows"], json!([{"rate": 7}]));
}
