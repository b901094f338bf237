//! What earlier releases stored. `tests/releases/make-fixture.sh` keeps that of a release.

use std::{fs, path::PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Cli, Process, SMALL, clean_command, pytest::Pytest, rangelog};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/releases");

fn files(folder: PathBuf) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

/// A command's lines. Records of different ranges may come in any order, so they are put in that of their ranges.
fn parse(text: &str) -> Value {
    let mut lines = Vec::from_iter(text.lines().map(|line| line.parse().unwrap_or_else(|_| Value::from(line))));
    lines.sort_by_key(|line| line["range"].as_u64());
    Vec::from_iter(lines.iter().map(|line| resolve_position(line, &lines))).into()
}

/// Offsets may have gaps, so a position that `kafka show` prints stands for the record that its group would read next.
fn resolve_position(line: &Value, lines: &[Value]) -> Value {
    let Some(position) = line[3].as_u64().filter(|_| line[2] == "position") else { return line.clone() };
    let offsets = lines.iter().filter(|it| it[0] == line[0] && it[1] == line[1]).filter_map(|it| it[2].as_u64());
    let mut line = line.clone();
    line[3] = offsets.filter(|&offset| offset >= position).min().into();
    line
}

/// A later release may add fields, and spell a cursor or a receipt in another way.
fn still_says(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (_, Value::Object(fields)) => {
            fields.iter().all(|(key, it)| matches!(&**key, "cursor" | "receipt") || still_says(&found[key], it))
        }
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len() && found.iter().zip(expected).all(|(found, it)| still_says(found, it))
        }
        _ => found == expected,
    }
}

/// Release 0.1 took one partition's position for its whole range's, so the lag that it gave for a Kafka group in an
/// elastic topic was too low. The positions themselves are held to the answer of `kafka show`.
fn without_wrong_lags(mut expected: Value) -> Value {
    let groups = expected.as_array_mut().into_iter().flatten().filter(|line| line["kind"] == "kafka");
    let rows = groups.filter_map(|group| group.get_mut("ranges")?.as_array_mut()).flatten();
    for row in rows.filter(|row| row["topic"] == "clicks") {
        row.as_object_mut().unwrap().retain(|field, _| field != "committed" && field != "lag");
    }
    expected
}

/// Starts a node on the directory in `home`, and gives it with a client and its Kafka address.
fn serve(home: &TempDir, flags: &str) -> (Process, Cli, String) {
    let addresses = "--listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --kafka-listen 127.0.0.1:0 --http-listen off";
    let mut command = rangelog(&format!("serve --data-dir data {addresses} {SMALL} {flags}"));
    let mut node = Process::spawn(command.current_dir(home));
    let listens = node.wait_for_line("listens on");
    let address = |kind| listens.split_once(kind).unwrap().1.split(',').next().unwrap().to_owned();
    node.wait_for_line("is ready");
    (node, Cli::new([address("gRPC ")]), address("Kafka "))
}

#[test]
fn all_that_a_release_stored_opens_and_says_what_that_release_said() {
    let Some(_) = Pytest::if_installed() else { return };
    let mut fixtures = Vec::from_iter(files(FOLDER.into()).into_iter().map(|release| release.join("stored.tar.gz")));
    fixtures.retain(|path| path.exists());
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let home = TempDir::new().unwrap();
        Process::run(clean_command("tar").arg("-xzf").arg(&fixture).current_dir(&home), "").success();
        Process::run(rangelog("inspect data").current_dir(&home), "").success();

        let (node, cli, kafka) = serve(&home, "");
        let questions = files(home.path().join("expected"));
        assert!(questions.len() > 30, "{fixture:?} has lost its questions");
        for path in questions {
            let noted = fs::read_to_string(path).unwrap();
            let (args, expected) = noted.split_once('\n').unwrap();
            let mut command = args.strip_prefix("kafka ").map_or_else(
                || cli.command(args),
                |step| {
                    let mut python = clean_command("python3");
                    python.args(["-B", &format!("{FOLDER}/kafka_side.py"), step]).env("KAFKA_BOOTSTRAP", &kafka);
                    python
                },
            );
            let found = Process::run(command.current_dir(&home), "").success();
            let expected = without_wrong_lags(parse(expected));
            assert!(still_says(&parse(&found), &expected), "{fixture:?}: {args} now prints\n{found}");
        }
        drop(node);

        // What this release has made of the directory opens too, and the stored passwords and grants hold.
        let (_node, cli, _) = serve(&home, "--auth");
        let login = [("RANGELOG_USER", "billing"), ("RANGELOG_PASSWORD", "a fixture password")];
        Process::run(cli.command("produce bulk").envs(login), "new\n").success();
        Process::run(cli.command("produce orders").envs(login), "new\n").assert_failure(1, &["billing"]);
    }
}
