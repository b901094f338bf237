//! The checker must notice each broken promise, and nothing in a sound diary.

use super::*;

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn record(offset: u64) -> Entry {
    Entry { place: Place { topic: "t".to_owned(), range: 0, offset }, key: Some("k".into()), value: None }
}

/// Asked for at `at`, received 10 ms later, and acknowledged within another 40.
fn handled(offset: u64, attempt: u32, at: u64) -> Delivery {
    let asked = ms(at);
    let received = ms(at + 10);
    let held_until = ms(at + 40);
    let acked = Some(ms(at + 50));
    Delivery { entry: record(offset), attempt, asked, received, held_until, ack_sent: Some(held_until), acked }
}

fn dropped(offset: u64, attempt: u32, at: u64) -> Delivery {
    Delivery { ack_sent: None, acked: None, ..handled(offset, attempt, at) }
}

/// The verdict on two records of one key.
fn verdict(deliveries: &[Delivery], dead: &[u64]) -> Result<usize, String> {
    let logs = Logs { entries: vec![record(0), record(1)], dead: dead.iter().map(|&at| record(at).place).collect() };
    Diary { is_ordered: true, max_attempts: 2, deliveries: deliveries.to_vec() }.check(Some(&logs))
}

#[test]
fn a_record_may_come_again_until_it_is_acknowledged_or_dead() {
    assert_eq!(verdict(&[dropped(0, 1, 0), handled(0, 2, 100), handled(1, 1, 200)], &[]), Ok(3));
    assert_eq!(verdict(&[dropped(0, 1, 0), dropped(0, 2, 100), handled(1, 1, 200)], &[0]), Ok(3));
}

#[test]
fn each_broken_promise_is_noticed() {
    let changed = Delivery { entry: Entry { value: Some("x".into()), ..record(1) }, ..handled(1, 1, 100) };
    for (promise, deliveries) in [
        ("skipped", vec![handled(0, 1, 0)]),
        ("skipped", vec![dropped(0, 1, 0), handled(1, 1, 100)]),
        ("came again", vec![handled(0, 1, 0), handled(0, 2, 100), handled(1, 1, 200)]),
        ("two workers", vec![dropped(0, 1, 0), handled(0, 2, 5), handled(1, 1, 200)]),
        ("out of order", vec![handled(1, 1, 0), handled(0, 1, 100)]),
        ("overtook", vec![dropped(0, 1, 0), handled(1, 1, 100), handled(0, 2, 105)]),
        ("not counted", vec![dropped(0, 1, 0), handled(0, 1, 100), handled(1, 1, 200)]),
        ("too many attempts", vec![handled(0, 3, 0), handled(1, 1, 100)]),
        ("not what the log holds", vec![handled(0, 1, 0), changed]),
    ] {
        assert!(verdict(&deliveries, &[]).is_err_and(|why| why.contains(promise)), "{promise}");
    }
}
