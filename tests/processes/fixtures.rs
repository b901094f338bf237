//! Data directories that releases have written. `tests/fixtures/make.sh` makes one.

use std::{fs, path::PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Cli, Process, SMALL, clean_command, rangelog};

fn files(folder: PathBuf) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

/// A later release may add fields, and spell a cursor in another way.
fn still_says(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, it)| key == "cursor" || still_says(&found[key], it)),
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len() && found.iter().zip(expected).all(|(found, it)| still_says(found, it))
        }
        _ => found == expected,
    }
}

#[test]
fn the_data_directory_of_every_release_opens_and_holds_what_it_held() {
    let mut fixtures = files(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures").into());
    fixtures.retain(|path| path.extension().is_some_and(|it| it == "gz"));
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let home = TempDir::new().unwrap();
        Process::run(clean_command("tar").arg("-xzf").arg(&fixture).current_dir(&home), "").success();
        Process::run(rangelog("inspect data").current_dir(&home), "").success();

        let addresses = "--listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --http-listen off";
        let mut node =
            Process::spawn(rangelog(&format!("serve --auth --data-dir data {addresses} {SMALL}")).current_dir(&home));
        let cli = Cli::new(node.wait_for_line("listens on").split_once("gRPC ").unwrap().1.split(',').take(1));
        node.wait_for_line("is ready");
        let run = |args: &str, input| {
            let login = [("RANGELOG_USER", "admin"), ("RANGELOG_PASSWORD", "a fixture password")];
            Process::run(cli.command(args).envs(login), input).success()
        };
        for path in files(home.path().join("expected")) {
            let noted = fs::read_to_string(path).unwrap();
            let (args, expected) = noted.split_once('\n').unwrap();
            let found = run(args, "");
            let parse = |text: &str| Value::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
            assert!(still_says(&parse(&found), &parse(expected)), "{fixture:?}: {args} now prints\n{found}");
        }
        run("produce orders", "new\n");
    }
}
