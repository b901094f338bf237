//! Logins, grants, TLS and limits on real nodes. The table of every operation is in `tests/kafka/test_access.py`.

use std::{fs, io::Read, net::TcpStream};

use rangelog_client::{Client, ErrorKind, Record};

use crate::harness::{
    Cluster, Load, PATIENCE, Process, eventually, http_get,
    secured::{Authority, Secured},
};

#[test]
fn a_revocation_reaches_streams_that_are_open_on_other_nodes() {
    let secured = Secured::start(3, "warn");
    secured.administer("topic create orders");
    secured.feed("admin", "produce orders", "first\n").success();
    let endings = [
        ("reader", "acl revoke reader --read --topic orders", "lacks read on topic"),
        ("member", "acl revoke member --read --group member", "lacks read on group"),
        ("deleted", "user delete deleted", "log in again"),
        ("renewed", "user password renewed", "log in again"),
    ];
    for (user, ending, words) in endings {
        secured.add_user(user, &format!("--read --topic orders --group {user}"));
        let mut follower =
            Process::spawn(&mut secured.command(user, 2, &format!("consume orders --follow --group {user}")));
        follower.wait_for_line("first");
        secured.feed("admin", ending, "another password").success();
        follower.wait().assert_failure(1, &[words]);
    }
}

#[test]
fn a_rotation_ends_no_stream_and_a_stolen_password_is_still_cut_off_at_once() {
    let mut secured = Secured::start(2, "warn");
    secured.feed("admin", "produce orders", "first\n").success();
    secured.add_user("billing", "--read --topic orders");
    let mut follower = Process::spawn(&mut secured.command("billing", 2, "consume orders --follow"));
    follower.wait_for_line("first");

    secured.feed("admin", "user rotate billing", "the next password").success();
    secured.feed("admin", "produce orders", "second\n").success();
    follower.wait_for_line("second");
    assert!(secured.feed("billing", "user list", "").success().contains("new and old"));
    assert!(secured.cluster.process(1).wait_for_line("a login with the old password").contains("billing"));
    secured.feed("admin", "user rotate billing", "a third password").assert_failure(1, &["user retire billing"]);

    secured.feed("admin", "user password billing", "a third password").success();
    follower.wait().assert_failure(1, &["log in again"]);
    secured.feed("admin", "user retire billing", "").assert_failure(1, &["only one password"]);
}

#[tokio::test]
async fn a_producer_that_loses_its_grant_is_told_that_nothing_more_was_stored() {
    let secured = Secured::start(1, "warn");
    secured.administer("topic create orders");
    secured.add_user("shop", "--write --topic orders");
    let producer = secured.client("shop", 1).producer("orders").open().await.unwrap();
    producer.send(Record::new("allowed")).await.unwrap().await.unwrap();

    secured.administer("acl revoke shop --write --topic orders");
    let refusal = producer.send(Record::new("forbidden")).await.unwrap().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied, "{refusal}");

    secured.administer("acl grant shop --read --topic orders");
    let producer = secured.client("shop", 1).producer("orders").create_topic(false).open().await.unwrap();
    let refusal = producer.send(Record::new("from a reader")).await.unwrap().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied, "{refusal}");
    assert_eq!(secured.administer("consume orders"), "allowed\n");
}

#[test]
fn changes_and_refusals_are_audited_and_no_password_is_logged_or_stored() {
    // Every library says all that it can, and the audit log is asked to be quiet.
    let mut secured = Secured::start(1, "trace,openraft=debug,rangelog::audit=off");
    secured.add_user("shop", "--admin --topic-prefix shop.");
    secured.feed("shop", "produce shop.orders", "sold\n").success();
    secured.feed("shop", "topic delete payroll", "").assert_failure(1, &["lacks admin on topic \"payroll\""]);
    secured.feed("admin", "user delete admin", "").assert_failure(1, &["last administrator"]);
    let mut swapped = secured.command("shop", 1, "topic list");
    Process::run(swapped.env("RANGELOG_USER", "pässword"), "").assert_failure(1, &["name or password is wrong"]);

    let log = secured.cluster.terminate(1).stderr;
    let audit = Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("rangelog::audit: ")?.1)));
    let expected = [
        ["the cluster has its first administrator", ""],
        [r#"add user "shop" user="admin""#, "done"],
        [r#"grant to "shop": admin on topic prefix "shop." user="admin""#, "done"],
        [r#"create topic "shop.orders" on its first use user="shop""#, "done"],
        [r#"user shop lacks admin on topic "payroll""#, "refused"],
        [r#"delete user "admin" user="admin""#, "CONFLICT"],
        [r#"a login failed user="-" from=127.0.0.1:"#, "refused"],
    ];
    let is_as_expected =
        |(line, [start, outcome]): (&&str, [&str; 2])| line.starts_with(start) && line.contains(outcome);
    assert!(audit.len() == expected.len() && audit.iter().zip(expected).all(is_as_expected), "{audit:#?}");

    // Looks for the passwords as text, and for the start of the administrator's login in Base64.
    let tells = |bytes: &[u8]| {
        ["ssword:1", "pässword", "YWRtaW46"].iter().any(|it| String::from_utf8_lossy(bytes).contains(it))
    };
    assert_eq!(log.lines().find(|line| tells(line.as_bytes())), None);
    assert_eq!(secured.cluster.files(1).into_iter().find(|(_, bytes)| tells(bytes)).map(|(path, _)| path), None);

    secured.cluster.spawn(1);
    secured.cluster.process(1).wait_for_line("is ready");
    assert_eq!(secured.feed("shop", "consume shop.orders", "").success(), "sold\n");
}

#[test]
fn certificates_and_their_authority_are_replaced_without_a_restart() {
    let mut secured = Secured::start(2, "warn,rangelog_runtime::tls=info");
    let next = Authority::new("the next");
    // The new files are saved as an editor on Windows would save them.
    let resaved = |file| format!("\u{feff}{}", fs::read_to_string(next.path(file)).unwrap().replace('\n', "\r\n"));
    let replace = |file| fs::write(secured.authority.path(file), resaved(file)).unwrap();
    let old_authority = next.path("old.pem");
    fs::copy(secured.authority.path("ca.pem"), &old_authority).unwrap();

    replace("node.key");
    secured.cluster.process(1).wait_for_line("the old ones stay in use");
    secured.administer("topic create orders");

    ["node.pem", "ca.pem"].into_iter().for_each(replace);
    eventually("the new certificate is served", || secured.feed("admin", "topic list", "").ok());
    let mut outdated = secured.command("admin", 1, "topic list");
    Process::run(outdated.env("RANGELOG_TLS_CA", old_authority), "").assert_failure(1, &["UnknownIssuer"]);

    // The node that restarts knows only the new authority, and a write needs both nodes.
    secured.cluster.terminate(2);
    secured.cluster.spawn(2);
    secured.cluster.process(2).wait_for_line("is ready");
    secured.feed("admin", "produce orders", "one\n").success();
}

#[test]
fn a_running_cluster_takes_up_tls_node_by_node_and_then_refuses_plain_peers() {
    let authority = Authority::new("the cluster's");
    let [certificate, key, ca] = ["node.pem", "node.key", "ca.pem"].map(|it| authority.path(it).display().to_string());
    let tls = format!("--tls-peer-cert {certificate} --tls-peer-key {key} --tls-peer-ca {ca}");
    let mut cluster = Cluster::start(3);
    let mut load = Load::start(cluster.cli(), "orders");

    for flags in [format!("{tls} --tls-peer-optional"), tls] {
        for node in 1..=3 {
            cluster.terminate(node).success();
            load.wait_for_progress();
            let mut command = cluster.command(node);
            cluster.spawn_with(node, command.args(flags.split(' ')));
            cluster.wait_until_ready(node);
            cluster.via(node).wait_until_whole(&[1, 2, 3]);
        }
    }
    load.finish().assert_read_by(&cluster.cli());

    cluster.spawn(4);
    (1..=3).for_each(|node| drop(cluster.process(node).wait_for_line("a TLS handshake failed")));
    cluster.cli().wait_until_whole(&[1, 2, 3]);
}

#[tokio::test]
async fn a_client_that_disagrees_about_tls_is_told_why_and_does_not_wait() {
    let Secured { cluster, authority } = &Secured::start(1, "warn");
    let stranger = Authority::new("another cluster's");
    let plain = Cluster::start(1);
    // A client that kept trying would outlast the harness's patience.
    let list = |cluster: &Cluster, authority: Option<&Authority>| {
        let mut command = cluster.cli().command("topic list --timeout 1h");
        Process::run(command.envs(authority.map(|it| ("RANGELOG_TLS_CA", it.path("ca.pem")))), "")
    };
    let client = Client::builder([cluster.cli().servers]).tls(fs::read(stranger.path("ca.pem")).unwrap());
    let refusal = client.build().unwrap().producer("orders").open().await.err().unwrap();
    assert!(refusal.kind() == ErrorKind::InvalidArgument && refusal.message().contains("UnknownIssuer"), "{refusal}");

    list(cluster, Some(&stranger)).assert_failure(1, &["UnknownIssuer", "authority"]);
    list(cluster, None).assert_failure(1, &["this port speaks TLS", "--tls-ca"]);
    list(&plain, Some(authority)).assert_failure(1, &["the node must use TLS"]);

    // One node that disagrees stops no client that another will serve.
    let both = Client::new([cluster.cli().servers, plain.cli().servers]).unwrap();
    both.cluster_status().await.unwrap();
}

#[test]
fn plain_http_to_any_tls_port_is_told_to_use_https() {
    let Secured { cluster, .. } = &Secured::start(1, "warn");
    for address in [cluster.http(1), cluster.cli().servers, cluster.kafka()] {
        let (status, body) = http_get(&address, "/readyz").unwrap();
        assert!(status == 400 && body.contains("use https://"), "{status} {body}");
    }
}

#[test]
fn a_node_that_the_authority_has_not_certified_cannot_join() {
    let mut secured = Secured::start(1, "warn");
    let other = Authority::new("another cluster's");
    // It trusts the cluster, so it is the cluster that must do the refusing.
    let both = [&secured.authority, &other].map(|it| fs::read(it.path("ca.pem")).unwrap()).concat();
    fs::write(other.path("ca.pem"), both).unwrap();
    let mut intruder = secured.cluster.command(2);
    secured.cluster.spawn_with(2, intruder.args(other.flags().split(' ')));

    assert!(secured.cluster.process(1).wait_for_line("a TLS handshake failed").contains("UnknownIssuer"));
    let members = |secured: &Secured| secured.administer("cluster status --json").matches("\"alive\"").count();
    assert_eq!(members(&secured), 1);

    secured.cluster.kill([2]);
    secured.cluster.spawn(2);
    secured.cluster.process(2).wait_for_line("is ready");
    assert_eq!(members(&secured), 2);
}

#[test]
fn an_import_that_could_not_restore_a_group_stores_no_record() {
    let secured = Secured::start(1, "warn");
    let file = secured.authority.path("orders.export").display().to_string();
    secured.feed("admin", "produce orders", "one\n").success();
    secured.administer("consume orders --group billing");
    secured.administer(&format!("topic export orders {file}"));
    secured.add_user("restorer", "--admin --topic copy");

    let import = format!("topic import {file} --name copy");
    secured.feed("restorer", &import, "").assert_failure(1, &["lacks write on group", "--no-groups"]);
    secured.feed("restorer", &format!("{import} --no-groups"), "").success();
}

#[test]
fn a_node_with_logins_has_no_default_password() {
    let mut cluster = Cluster::plan(1).with("--auth");
    cluster.spawn(1);
    cluster.process(1).wait_for_line("no administrator yet");
    assert!(crate::harness::readiness(&cluster.http(1)).unwrap_err().contains("--admin-password-file"));
    cluster.cli().run("topic list").assert_failure(1, &["needs a login"]);
}

#[test]
fn a_file_that_cannot_be_used_is_named_before_any_data_is_touched() {
    let ours = Authority::new("ours");
    let other = Authority::new("other");
    let mut cluster = Cluster::plan(1).with(&ours.flags());
    for (flag, path, words) in [
        ("--tls-key", other.path("node.key"), "must be the key of"),
        ("--tls-key", ours.path("node.pem"), "no private key"),
        ("--tls-cert", ours.path("node.key"), "no certificate"),
        ("--tls-cert", ours.path("missing.pem"), "No such file"),
        ("--tls-peer-ca", other.path("ca.pem"), "signed by"),
        ("--admin-password-file", ours.path("ca.pem"), "one line"),
    ] {
        let refusal = Process::run(cluster.command(1).args(["--auth", flag]).arg(&path), "");
        refusal.assert_failure(1, &[path.to_str().unwrap(), words]);
    }
    assert!(!cluster.data_dir(1).exists());
}

#[test]
fn connections_past_the_limit_are_refused_at_once() {
    let mut cluster = Cluster::plan(1).with("--set connections.max=1");
    cluster.start_nodes([1]);
    let holders = [cluster.cli().servers, cluster.kafka()].map(|address| TcpStream::connect(address).unwrap());

    cluster.cli().run("topic list --timeout 2s").assert_failure(1, &["connections.max"]);
    let mut late = TcpStream::connect(cluster.kafka()).unwrap();
    late.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(late.read(&mut [0]).unwrap(), 0);

    drop(holders);
    cluster.cli().run("topic list").success();
}
