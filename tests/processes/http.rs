//! Producing and consuming with `curl`.

use std::thread;

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, clean_command, eventually, pytest::is_installed};

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Answer {
    #[track_caller]
    fn lines(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body.lines().map(|line| line.parse().unwrap()).collect()
    }

    #[track_caller]
    fn values(&self) -> Value {
        self.lines().iter().map(|line| line["value"].clone()).collect()
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// A POST if there is a body.
fn curl(site: &str, path: &str, headers: &[&str], body: Option<&str>) -> Answer {
    let mut command = clean_command("curl");
    command.args([
        "--silent",
        "--include",
        "--noproxy",
        "*",
        "--header",
        "Expect:",
        &format!("http://{site}/api/{path}"),
    ]);
    command.args(headers.iter().flat_map(|header| ["--header", header]));
    command.args(body.iter().flat_map(|_| ["--data-binary", "@-"]));
    let printed = Process::run(&mut command, body.unwrap_or_default()).success();
    let (head, body) = printed.split_once("\r\n\r\n").unwrap();
    Answer { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
}

fn has_curl() -> bool {
    is_installed("curl", &["--version"], "apt-get install curl")
}

#[test]
fn a_retried_post_is_stored_once_through_any_node_new_ranges_and_a_failover() {
    if !has_curl() {
        return;
    }
    let mut cluster = Cluster::start(3);
    let cli = cluster.cli();
    cli.run("topic create fixed --ranges 3").success();
    cli.run("topic create clicks --elastic").success();
    let keyed = |number| json!({ "key": (number % 4 > 0).then(|| format!("k{number}")), "value": "v" });
    let body = String::from_iter((0..12).map(|number| format!("{}\n", keyed(number))));
    let sites = [1, 2, 3].map(|node| cluster.http(node));
    let post = |site: &str, topic: &str, key: &str, body: &str| {
        curl(site, &format!("topics/{topic}/records"), &[&format!("Idempotency-Key: {key}")], Some(body))
    };

    let firsts = ["fixed", "clicks"].map(|topic| (topic, post(&sites[0], topic, "once", &body).lines().remove(0)));
    cli.run("topic split clicks --range 0").success();
    for ranges in [5, 8] {
        cli.run(&format!("topic alter fixed --ranges {ranges}")).success();
    }
    cluster.kill([1]);
    for (topic, first) in firsts {
        assert_eq!((&first["records"], &first["duplicate"]), (&json!(12), &json!(false)));
        let again = eventually("the retry is answered", || {
            let answer = post(&sites[1], topic, "once", &body);
            if answer.status == 200 { Ok(answer.lines().remove(0)) } else { Err(answer.body) }
        });
        assert_eq!((&again["positions"], &again["duplicate"]), (&first["positions"], &json!(true)), "{topic}");
        for other in
            [body.replace("\"v\"", "\"w\""), body.replace('}', ",\"headers\":[[\"h\",\"1\"]]}"), body.repeat(2)]
        {
            assert_eq!(post(&sites[2], topic, "once", &other).status, 422, "{topic}: {other}");
        }
        thread::scope(|scope| {
            for site in [&sites[1], &sites[2], &sites[1]] {
                scope.spawn(|| {
                    eventually("it is stored", || {
                        (post(site, topic, "twice", &body).status == 200).then_some(()).ok_or_else(String::new)
                    })
                });
            }
        });
        assert_eq!(cli.run(&format!("consume {topic}")).success().lines().count(), 24, "{topic}");
    }
}

#[test]
fn curl_reads_and_writes_the_lines_of_the_commands_and_other_sites_are_kept_out() {
    if !has_curl() {
        return;
    }
    let mut cluster = Cluster::plan(1).with("--set http_origins=https://shop.example");
    cluster.start_nodes([1]);
    let (cli, site) = (cluster.cli(), cluster.http(1));
    let get = |query: &str| curl(&site, &format!("topics/t/records?{query}"), &[], None);
    let post = |query: &str, body: &str| curl(&site, &format!("topics/t/records?{query}"), &[], Some(body));

    post(
        "",
        "\u{feff}{\"key\":\"a\",\"value\":\"one\",\"timestamp\":1798200000000}\r\n\r\n{\"value_base64\":\"/w==\"}",
    )
    .lines();
    post("format=lines&key=b", "two\nthree\n").lines();
    post("format=raw", "{\n \"hook\": 1\n}").lines();
    assert_eq!(get("").body, cli.run("consume t --format json").success());
    assert_eq!(get("key=b").values(), json!(["two", "three"]));
    assert_eq!(get("key=").values(), json!([]));
    assert_eq!(get("text=hook").values(), json!(["{\n \"hook\": 1\n}"]));
    let first = get("count=3");
    let from = format!("from={}", first.header("rangelog-cursor").unwrap());
    assert_eq!((first.lines().len(), get(&from).lines()[0]["offset"].as_u64()), (3, Some(3)));

    let end = get("from=end");
    assert_eq!((end.values(), end.header("rangelog-at-end")), (json!([]), Some("true")));
    let waiting = format!("from={}&wait=30s&text=late", end.header("rangelog-cursor").unwrap());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| get(&waiting).values());
        for value in ["early", "late"] {
            post("format=lines", value).lines();
        }
        assert_eq!(waiter.join().unwrap(), json!(["late"]));
    });

    cli.run("topic alter t --set max.message.bytes=64KiB").success();
    for (answer, status, words) in [
        (post("", "{\"value\":\"kept back\"}\n{\"Value\":1}"), 400, "line 2"),
        (post("", ""), 400, "record"),
        (post("fromat=lines", "x"), 400, "fromat"),
        (post("format=lines&range=7", "x"), 404, "no range 7"),
        (post("format=raw", &"x".repeat(70_000)), 413, "max.message.bytes"),
        (get("from=yesterday"), 400, "or a time"),
        (get("cont="), 400, "cont"),
        (curl(&site, "topics/gone/records", &[], None), 404, "does not exist"),
        (
            curl(&site, "topics/t/records?format=lines", &["Origin: https://evil.example"], Some("x")),
            403,
            "another site",
        ),
        (curl(&site, "topic/delete", &["Sec-Fetch-Site: cross-site"], Some("topic=t")), 403, "another site"),
        (curl(&site, "topic/delete", &["Origin: https://shop.example"], Some("topic=t")), 403, "another site"),
    ] {
        assert!(answer.status == status && answer.body.contains(words), "{words}: {} {}", answer.status, answer.body);
    }
    assert_eq!(curl(&site, "topic/delete?topic=t", &[], None).status, 405);
    assert_eq!(cli.committed("t"), Ok(7));
    let named = curl(&site, "topics/t/records?format=lines", &["Origin: https://shop.example"], Some("x"));
    assert_eq!((named.status, named.header("access-control-allow-origin")), (200, Some("https://shop.example")));
}

#[test]
fn a_user_far_over_its_quota_is_refused_at_once() {
    if !has_curl() {
        return;
    }
    let (cluster, cli) = Cluster::of_one();
    cli.run("quota set --default producer_byte_rate=1KiB").success();
    let post = || curl(&cluster.http(1), "topics/t/records?format=raw", &[], Some(&"x".repeat(60_000)));
    post().lines();
    let refused = post();
    assert!(refused.status == 503 && refused.body.contains("producer_byte_rate"), "{}", refused.body);
}
