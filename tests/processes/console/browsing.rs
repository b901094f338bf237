//! Finding records, topics and groups, and keeping one's place among them.

use std::{collections::BTreeSet, ops::Range, thread};

use serde_json::json;

use super::Checks;
use crate::harness::{Cli, Cluster, Process, browser::Browser, eventually};

pub(super) struct Desk {
    pub browser: Browser,
    pub cli: Cli,
    pub site: String,
}

impl Desk {
    pub fn open(&self, page: &str) {
        self.browser.open(&format!("http://{}/#{page}", self.site));
    }

    /// Each line is a record.
    pub fn produce(&self, target: &str, lines: impl IntoIterator<Item = impl ToString>) {
        let input = String::from_iter(lines.into_iter().map(|line| line.to_string() + "\n"));
        self.cli.feed(&format!("produce {target}"), input).success();
    }

    /// Waits until the offsets in the table satisfy `wanted`.
    #[track_caller]
    pub fn offsets(&self, wanted: impl Fn(&[u64]) -> bool) -> Vec<u64> {
        eventually("the table has the offsets", || {
            let cells = "[...document.querySelectorAll('tbody td:nth-child(2)')]";
            let offsets = self.browser.evaluate(&format!("{cells}.map(it => +it.innerText.replaceAll(',', ''))"))?;
            let offsets: Vec<u64> = serde_json::from_value(offsets).map_err(|error| error.to_string())?;
            if wanted(&offsets) { Ok(offsets) } else { Err(format!("{offsets:?}")) }
        })
    }
}

fn padded(numbers: Range<u32>, bytes: usize) -> impl Iterator<Item = String> {
    numbers.map(move |number| format!("number {number} {}", ".".repeat(bytes)))
}

#[test]
fn every_record_and_group_can_be_found_and_updates_leave_the_users_place_alone() {
    let Some(browser) = Browser::if_installed() else { return };
    let mut cluster = Cluster::plan(1).with("--set liveness.timeout=1m");
    cluster.start_nodes([1]);
    let desk = Desk { browser, cli: cluster.cli(), site: cluster.http(1) };
    let mut checks = Checks::default();
    checks.run("a selection stops no update", || a_selection_stops_no_update(&desk));
    checks.run("updates keep the user's place", || updates_keep_the_focus_the_scrolling_and_a_click(&desk));
    checks.run("a deleted topic", || a_deleted_topics_records_go(&desk));
    checks.run("a large record", || a_large_record_hides_no_other(&desk));
    checks.run("paging", || paging_back_reaches_every_record(&desk));
    checks.run("an old timestamp", || a_new_record_shows_whatever_its_timestamp(&desk));
    checks.run("numbers", || the_form_takes_numbers_as_the_page_prints_them(&desk));
    checks.run("many lines", || a_record_of_many_lines_leaves_room_for_others(&desk));
    checks.run("an elastic topic", || an_elastic_topic_shows_its_active_ranges_spans_and_settings(&desk));
    checks.run("the order of groups", || the_group_that_lags_most_is_first_of_all(&desk));
    checks.run("filters", || filters_ignore_letter_case(&desk));
    checks.finish();
}

fn a_selection_stops_no_update(desk: &Desk) {
    desk.produce("notes", ["copy me"]);
    desk.open("records?topic=notes");
    desk.browser.wait_for(&["copy me"]);
    desk.browser.evaluate("getSelection().selectAllChildren(document.querySelector('.field code'))").unwrap();
    desk.produce("notes", ["a later one"]);
    desk.browser.wait_for(&["a later one"]);
    assert_eq!(desk.browser.evaluate("getSelection().toString()"), Ok(json!("copy me")));
}

fn updates_keep_the_focus_the_scrolling_and_a_click(desk: &Desk) {
    let browser = &desk.browser;
    desk.produce("places", ["first"]);
    desk.open("records?topic=places");
    browser.wait_for(&["first"]);
    // The table is made wider than its card, as it is on a phone.
    browser.evaluate("document.querySelector('main').style.width = '400px'").unwrap();
    browser.evaluate("document.querySelector('tbody a').focus()").unwrap();
    browser.evaluate("document.querySelector('.scroll').scrollLeft = 40").unwrap();
    desk.produce("places", ["second"]);
    browser.wait_for(&["second"]);
    let place = browser.evaluate("[document.activeElement.innerText, document.querySelector('.scroll').scrollLeft]");
    browser.evaluate("document.querySelector('main').style.width = ''").unwrap();
    assert_eq!(place, Ok(json!(["0", 40])));

    browser.click_slowly("//tbody/tr[1]//a", || {
        desk.produce("places", ["third"]);
        // The second answer from now was asked for after the produce, and the third after that one was dealt with.
        browser.evaluate("performance.clearResourceTimings()").unwrap();
        browser.wait_until("performance.getEntries().filter(it => it.name.includes('api/records')).length >= 3");
    });
    browser.wait_until("location.hash.endsWith('offset=1')");
}

fn a_deleted_topics_records_go(desk: &Desk) {
    desk.produce("doomed", ["last words"]);
    desk.open("records?topic=doomed");
    desk.browser.wait_for(&["last words", "live"]);
    desk.cli.run("topic delete doomed").success();
    let text = desk.browser.wait_for(&["does not exist"]);
    assert!(!text.contains("last words") && !text.contains("live"), "{text}");

    desk.produce("doomed", ["born again"]);
    assert!(!desk.browser.wait_for(&["born again"]).contains("last words"));
}

fn a_large_record_hides_no_other(desk: &Desk) {
    desk.cli.run("topic create mixed --set max.message.bytes=2MiB").success();
    desk.produce("mixed", padded(0..60, 0));
    desk.produce("mixed", padded(60..61, 1 << 20));
    desk.produce("mixed", padded(61..62, 0));
    desk.open("records?topic=mixed");
    desk.offsets(|offsets| offsets.iter().copied().eq((12..62).rev()));
    desk.browser.wait_for(&["50 of 62 records", "1.05 MB more"]);
    desk.browser.photograph("tail");
}

fn paging_back_reaches_every_record(desk: &Desk) {
    // A page of fifty of the larger records is more than one answer may read.
    desk.produce("bulky", padded(0..45, 500_000).chain(padded(45..105, 100_000)));
    desk.open("records?topic=bulky&range=0&offset=100");
    let mut seen = BTreeSet::from_iter(desk.offsets(|offsets| offsets.first() == Some(&100)));
    while let Some(&oldest @ 1..) = seen.first() {
        desk.browser.click("//a[.='Earlier']");
        let page = desk.offsets(|offsets| offsets.first().is_some_and(|&first| first < oldest));
        assert_eq!(page.last(), Some(&(oldest - 1)), "the page before {oldest}");
        seen.extend(page);
    }
    assert_eq!(seen, BTreeSet::from_iter(0..105));
    desk.open("records?topic=bulky&range=0&offset=0");
    desk.browser.wait_for(&["number 0 ", "this page has fewer"]);
}

fn a_new_record_shows_whatever_its_timestamp(desk: &Desk) {
    let backfill =
        |value: &str| desk.produce("dated --range 1 --format json", [json!({ "value": value, "timestamp": 1 })]);
    desk.cli.run("topic create dated --ranges 2 --set retention.ms=-1").success();
    desk.produce("dated --range 0", padded(0..60, 0));
    backfill("before the visit");
    desk.open("records?topic=dated");
    desk.browser.wait_for(&["number 59", "before the visit"]);
    backfill("during the visit");
    desk.browser.wait_until("document.querySelector('tbody tr').innerText.includes('during the visit')");

    desk.produce("dated --range 0", padded(60..1060, 0));
    desk.browser.wait_for(&["number 1059", "came too fast"]);
}

fn the_form_takes_numbers_as_the_page_prints_them(desk: &Desk) {
    desk.produce("long", padded(0..1001, 0));
    desk.open("records?topic=long&range=0");
    desk.browser.wait_for(&["1,000"]);
    desk.browser.submit("offset", "1,000");
    desk.offsets(|offsets| offsets == [1000]);
    desk.browser.submit("offset", ",5");
    desk.browser.wait_for(&["is not a number"]);
}

fn a_record_of_many_lines_leaves_room_for_others(desk: &Desk) {
    desk.produce("tall --format json", [json!({ "value": format!("top{}bottom", "\n".repeat(1000)) })]);
    desk.open("records?topic=tall");
    desk.browser.wait_for(&["top", "bottom"]);
    let height = desk.browser.evaluate("document.querySelector('tbody tr').offsetHeight").unwrap();
    assert!(height.as_u64().unwrap() < 200, "{height}");
}

fn an_elastic_topic_shows_its_active_ranges_spans_and_settings(desk: &Desk) {
    desk.cli.run("topic create clicks --elastic --set split.max_ranges=17").success();
    desk.produce("clicks", ["before"]);
    desk.cli.run("topic split clicks --range 0").success();
    desk.open("topic?topic=clicks");
    desk.browser.wait_for(&["\nRanges\n2\n", "Sealed ranges\n1\n", "80000000-ffffffff", "split.max_ranges\n17"]);
}

fn the_group_that_lags_most_is_first_of_all(desk: &Desk) {
    desk.produce("little", padded(0..2, 0));
    desk.produce("much", padded(0..778, 0));
    thread::scope(|scope| {
        for numbers in [0..35, 35..70, 70..105] {
            let join = |number| desk.cli.run(&format!("consume little --count 1 --group group-{number:03}")).success();
            scope.spawn(move || numbers.map(join).count());
        }
    });
    desk.cli.run("consume much --count 1 --group last-by-name").success();
    desk.open("groups");
    let text = desk.browser.wait_for(&["1 to 100 of 106", "group-000"]);
    assert!(text.contains("Behind\nlast-by-name\t") && text.contains("777"), "{text}");
    desk.browser.click("//a[.='Next']");
    let text = desk.browser.wait_for(&["101 to 106 of 106", "group-099", "group-104"]);
    assert!(!text.contains("group-098"), "{text}");
}

fn filters_ignore_letter_case(desk: &Desk) {
    desk.produce("Invoices", ["one"]);
    desk.cli.run("consume Invoices --group Ärger").success();
    for (page, typed, found) in [("topics", "iNV", "Invoices"), ("groups", "äRG", "Ärger")] {
        desk.open(page);
        desk.browser.wait_for(&["Kind"]);
        desk.browser.submit("filter", typed);
        desk.browser
            .wait_until("location.hash.includes('filter') && document.querySelectorAll('tbody tr').length === 1");
        desk.browser.wait_for(&[found]);
    }
}

#[test]
fn a_user_is_told_of_a_lag_that_it_may_not_see_and_of_a_changed_password() {
    let Some(browser) = Browser::if_installed() else { return };
    let mut cluster = Cluster::plan(1).with("--auth --set liveness.timeout=1m");
    let mut command = cluster.command(1);
    cluster.spawn_with(1, command.env("RANGELOG_ADMIN_PASSWORD", "the first password"));
    cluster.wait_until_ready(1);
    let administer = |args: &str, input: &str| {
        let mut command = cluster.cli().command(args);
        command.env("RANGELOG_USER", "admin").env("RANGELOG_PASSWORD", "the first password");
        Process::run(&mut command, input).success()
    };
    administer("produce secret", &"hush\n".repeat(778));
    administer("produce open", "one\ntwo\n");
    administer("consume secret --count 1 --group team-a", "");
    administer("consume open --count 1 --group team-b", "");
    administer("consume open --count 1 --group rival", "");
    administer("user add viewer", "a-password");
    administer("acl grant viewer --describe --group-prefix team-", "");
    administer("acl grant viewer --describe --topic open", "");

    browser.open(&format!("http://viewer:a-password@{}/", cluster.http(1)));
    browser.open(&format!("http://{}/#groups", cluster.http(1)));
    let mut checks = Checks::default();
    checks.run("a hidden lag is unknown", || {
        let text = browser.wait_for(&["team-a", "team-b"]);
        assert!(text.contains("unknown") && text.contains("a topic that you may not see"), "{text}");
        assert!(text.find("team-b") < text.find("team-a"), "the order gives the hidden lag away: {text}");
        assert!(["secret", "777", "rival"].iter().all(|hidden| !text.contains(hidden)), "{text}");
        browser.photograph("hidden-lag");
        browser.click("//a[.='team-a']");
        browser.wait_for(&["Lag\nunknown"]);
    });
    administer("user password viewer", "another password");
    checks.run("a changed password is named", || {
        let text = browser.wait_for(&["password has changed", "Log in again"]);
        assert!(!text.contains("Members"), "{text}");
        browser.photograph("logged-out");
    });
    checks.finish();
}
