use std::{collections::BTreeSet, ffi::OsString, time::Duration};

use clap::{Args, Command, FromArgMatches};

use super::{sources::Flags, *};

fn flags(args: &[&str]) -> std::result::Result<Flags, clap::Error> {
    let matches = Flags::augment_args(Command::new("serve").no_binary_name(true)).try_get_matches_from(args)?;
    Flags::from_arg_matches(&matches)
}

fn gather(args: &[&str], variables: &[(&str, &str)]) -> Result<Settings> {
    let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| OsString::from(value));
    flags(args).unwrap().settings(variable)
}

fn from_file(bytes: impl AsRef<[u8]>) -> Result<Settings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    gather(&["--config", file.path().to_str().unwrap()], &[])
}

/// The error for a file, without the path that it begins with.
fn file_refusal(bytes: impl AsRef<[u8]>) -> String {
    from_file(bytes).unwrap_err().message().split_once("\": ").unwrap().1.to_owned()
}

fn values(settings: &Settings) -> Vec<String> {
    TABLE.iter().map(|setting| (setting.get)(settings)).collect()
}

fn refusal(key: &str, value: &str) -> String {
    let mut settings = Settings::default();
    let error = settings.set(key, value).expect_err(value);
    assert_eq!(values(&settings), values(&Settings::default()));
    error.to_string()
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "node_id = 2\nrack = 'file'\n[reconcile]\nbatch = 2\ninterval = '2s'").unwrap();
    let variables = [
        ("RANGELOG_CONFIG", file.path().to_str().unwrap()),
        ("RANGELOG_NODE_ID", "3"),
        ("RANGELOG_RECONCILE_BATCH", "3"),
        ("RANGELOG_RECONCILE_INTERVAL", "3s"),
    ];
    let settings = gather(&["--node-id", "4", "--set", "reconcile.batch=4"], &variables).unwrap();

    assert_eq!((settings.node_id, settings.broker.reconcile.batch), (NodeLabel(4), 4));
    assert_eq!(settings.broker.reconcile.interval, Duration::from_secs(3));
    assert_eq!(settings.rack.as_deref(), Some("file"));
}

#[test]
fn unknown_and_empty_variables_are_ignored_but_a_bad_one_is_named() {
    let injected = [("RANGELOG_PORT", "tcp://10.0.0.1:7400"), ("RANGELOG_SERVICE_HOST", "x"), ("RANGELOG_LISTEN", "")];
    assert_eq!(values(&gather(&[], &injected).unwrap()), values(&Settings::default()));

    let error = gather(&[], &[("RANGELOG_SCRUB_INTERVAL", "soon")]).unwrap_err().to_string();
    assert!(error.starts_with("RANGELOG_SCRUB_INTERVAL: \"soon\" is not a duration"), "{error}");
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    let by_flag = flags(&["--set", "reconcile.intervall=1s"]).unwrap_err().to_string();
    assert!(by_flag.contains("did you mean reconcile.interval?"), "{by_flag}");
    let by_file = file_refusal("[topics]\nautocreate = true");
    assert!(by_file.contains("did you mean topics.auto_create?"), "{by_file}");
    assert!(refusal("retention.ms", "1d").contains("a setting of a topic"));
}

#[test]
fn a_bad_value_changes_nothing_and_is_told_what_would_do() {
    for (key, value, remedy) in [
        ("reconcile.interval", "0ms", "use 1ms to 1h"),
        ("reconcile.interval", "500", "like 250ms"),
        ("reconcile.batch", "-1", "use 1 to 100000"),
        ("reconcile.batch", "1.5", "not a whole number"),
        ("journal.bytes", "1KiB", "use 80MiB to 16GiB"),
        ("topics.auto_create", "maybe", "use true or false"),
        ("node_id", "2147483648", "use 0 to 2147483647"),
        ("node_id", "-1", "use 0 to 2147483647"),
        ("node_id", "broker.eu-1", "a host name like rangelog-2"),
        ("log.format", "xml", "use text or json"),
        ("data_dir", "~/data", "in full"),
        ("rack", "a\nb", "printable"),
        ("listen", "7400", "use HOST:PORT"),
        ("listen", ":7400", "use HOST:PORT"),
        ("listen", "host:70000", "use HOST:PORT"),
        ("advertise", "http://host:7400", "use HOST:PORT"),
        ("advertise", "host:0", "name its port"),
        ("peer_advertise", "0.0.0.0:7401", "wildcard"),
        ("peer_advertise", "[::]:7401", "wildcard"),
        ("peer_advertise", "0:7401", "use HOST:PORT"),
        ("peers", "a:7401,b:7401", "use ID=HOST:PORT"),
        ("peers", "1=a:7401,1=b:7401", "its own id"),
        ("peers", "1=a:7401,2=a:7401", "its own peer address"),
    ] {
        let message = refusal(key, value);
        assert!(message.starts_with(key) && message.contains(remedy), "{message}");
    }
}

#[test]
fn a_node_takes_its_id_from_the_end_of_a_host_name() {
    for host in ["rangelog-12", "eu-1-log-12.zone-3.example.com"] {
        assert_eq!(gather(&["--node-id", host], &[]).unwrap().node_id, NodeLabel(12));
    }
}

#[test]
fn listening_to_peers_on_a_wildcard_needs_an_address_to_advertise() {
    let mut settings = gather(&["--peer-listen", "0.0.0.0:7401", "--peers", "1=a:7401,2=b:7401"], &[]).unwrap();
    assert!(settings.check().unwrap_err().to_string().ends_with("--peer-advertise a:7401"));
    settings.set("peer_advertise", "a:7401").unwrap();
    settings.set("insecure", "true").unwrap();
    assert_eq!(settings.check(), Ok(()));
}

#[test]
fn every_way_of_writing_a_file_means_the_same() {
    let expected =
        gather(&["--peers", "1=a:1,2=[::1]:2", "--node-id", "2", "--set", "reconcile.batch=9"], &[]).unwrap();
    for text in [
        "peers = '1=a:1, 2=[::1]:2'\nnode_id = 2\nreconcile.batch = 9",
        "peers = ['1=a:1', '2=[::1]:2']\nnode-id = '2'\n'reconcile.batch' = 9\n",
        "node_id = 2\n[peers]\n1 = 'a:1'\n2 = '[::1]:2'\n[reconcile]\nbatch = 9",
    ] {
        for text in [text.to_owned(), format!("\u{feff}{text}"), text.replace('\n', "\r\n")] {
            assert_eq!(values(&from_file(&text).unwrap()), values(&expected), "{text:?}");
        }
    }
}

#[test]
fn a_file_that_is_not_utf8_is_told_so() {
    let mut files = vec![b"rack = 'caf\xe9'".to_vec()];
    for text in ["node_id = 2\n", "\u{feff}node_id = 2\n"] {
        files.extend([u16::to_le_bytes, u16::to_be_bytes].map(|unit| text.encode_utf16().flat_map(unit).collect()));
    }
    for bytes in files {
        assert_eq!(file_refusal(&bytes), "it is not UTF-8; save it as UTF-8", "{bytes:?}");
    }
}

#[test]
fn a_file_may_have_one_mebibyte() {
    assert!(from_file("#".repeat(1 << 20)).is_ok());
    // The read stops in the middle of the last character, which must not be blamed on the encoding.
    assert!(file_refusal("#".repeat(1 << 20) + "é").starts_with("it is larger than 1MiB"));
    assert!(gather(&["--config", "/dev/zero"], &[]).unwrap_err().to_string().contains("larger than 1MiB"));
}

#[test]
fn a_bad_file_is_refused_with_the_place_of_the_fault() {
    assert!(file_refusal("node_id = 1\n\nrack = a").starts_with("line 3, \"rack = a\", is not TOML"));
    assert_eq!(file_refusal("\u{feff}rack = a\r\n"), file_refusal("rack = a\n"));
    assert!(file_refusal("node_id =\u{a0}1").contains("=\\u{a0}1"));
    assert!(file_refusal("node_id = 1\nnode-id = 2").starts_with("node_id is set twice"));
    assert!(file_refusal("rack = ['a', 'b']").starts_with("rack cannot take this array"));
}

#[test]
fn every_default_is_within_its_bounds_and_every_variable_is_distinct() {
    let mut settings = Settings::default();
    for setting in TABLE {
        assert_eq!(settings.set(setting.key, &(setting.get)(&Settings::default())), Ok(()));
    }
    assert_eq!(values(&settings), values(&Settings::default()));
    assert_eq!(TABLE.iter().map(Setting::variable).collect::<BTreeSet<_>>().len(), TABLE.len());
}

#[test]
fn the_manual_lists_exactly_the_settings_that_exist() {
    let defaults = Settings::default();
    let mut table = "| key | default | values | meaning |\n|---|---|---|---|\n".to_owned();
    for Setting { key, get, accepts, meaning, .. } in TABLE {
        let default = Some(get(&defaults)).filter(|text| !text.is_empty());
        let default = default.map_or_else(|| "none".to_owned(), |text| format!("`{text}`"));
        table += &format!("| `{key}` | {default} | {} | {meaning} |\n", accepts());
    }
    let manual = include_str!("../../../docs/settings.md");
    assert!(manual.contains(&format!("\n{table}\n")), "docs/settings.md should have this table:\n\n{table}");
}
