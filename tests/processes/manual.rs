//! The manual's commands and examples, run as a new user would run them.

use std::path::Path;

use tempfile::TempDir;

use crate::harness::{
    Cluster, PROGRAM, Port, PortOffset, Process, SOURCE, clean_command, http_get, pytest::is_installed,
};

/// The shell blocks of a page that use a running cluster: all but the one that installs and starts it.
fn sessions(page: &str) -> impl Iterator<Item = &str> {
    let blocks = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.filter(|block| !block.contains("cargo install"))
}

#[test]
fn the_quick_start_and_the_tour_work_word_for_word_from_a_release_archive() {
    if !is_installed("kcat", &["-V"], "apt-get install kcat") {
        return;
    }
    let home = TempDir::new().unwrap();
    let ports = PortOffset::reserve(3);
    let shell = |script: &str| {
        let mut command = clean_command("bash");
        let path = format!("{}/bin:{}", home.path().display(), std::env::var("PATH").unwrap());
        let script = script.replace("127.0.0.1:9092", &ports.kafka[0].to_string());
        command.args(["-euo", "pipefail", "-c", &script]).current_dir(&home);
        command.env("PATH", path).env("TMPDIR", home.path());
        command.env("RANGELOG_PORT_OFFSET", ports.to_string()).env("RANGELOG_SERVER", ports.nodes[0].0.to_string());
        command.env("RANGELOG_DISK_MIN_FREE", "1MiB");
        command
    };
    let unpack = "archive=$(\"$SOURCE/deploy/release.sh\" .); sha256sum -c \"$archive.sha256\"
                  tar -xzf \"$archive\" --strip-components 1; source completions/rangelog; complete -p rangelog";
    Process::run(shell(unpack).env("SOURCE", SOURCE).env("RANGELOG_BINARY", PROGRAM), "").success();

    let page = |name| std::fs::read_to_string(home.path().join(name)).unwrap();
    let readme = page("README.md");
    let tour = page("docs/getting-started.md");
    let start = readme.lines().find(|line| line.starts_with("rangelog dev")).unwrap();
    let mut dev = Process::spawn(&mut shell(&format!("exec {start}")));
    assert!(dev.wait_for_line("The console is at").ends_with(&format!("http://{}/", ports.nodes[0].1)));
    assert!(http_get(&ports.nodes[0].1.to_string(), "/").unwrap().1.contains("<title>Rangelog"));

    let run = |page| String::from_iter(sessions(page).map(|block| Process::run(&mut shell(block), "").success()));
    let printed = run(&readme);
    assert_eq!(printed.lines().filter(|&line| line == "hello").count(), 2, "once for each protocol: {printed}");
    let printed = run(&tour);
    let shown =
        Vec::from_iter(tour.split("```text\n").skip(1).flat_map(|rest| rest.split("```").next().unwrap().lines()));
    assert!(shown.len() > 5 && shown.iter().all(|line| printed.contains(line)), "{shown:#?}\n{printed}");
}

#[test]
fn a_node_is_secured_word_for_word() {
    let tools = [("kcat", "-V"), ("curl", "--version"), ("openssl", "version")];
    if !tools.iter().all(|(tool, arg)| is_installed(tool, &[arg], "apt-get install kcat curl openssl")) {
        return;
    }
    let home = TempDir::new().unwrap();
    let ports = [(); 4].map(|()| Port::reserve());
    let [grpc, peer, http, kafka] = ports.each_ref().map(Port::to_string);
    std::os::unix::fs::symlink(PROGRAM, home.path().join("rangelog")).unwrap();
    let shell = |script: &str| {
        let script = script.replace("127.0.0.1:7402", &http).replace("127.0.0.1:9092", &kafka);
        let mut command = clean_command("bash");
        command.args(["-euo", "pipefail", "-c", &script]).current_dir(&home).env("no_proxy", "*");
        command.env("PATH", format!("{}:{}", home.path().display(), std::env::var("PATH").unwrap()));
        let listeners = [("LISTEN", &grpc), ("PEER_LISTEN", &peer), ("HTTP_LISTEN", &http), ("KAFKA_LISTEN", &kafka)];
        command.envs(listeners.map(|(key, address)| (format!("RANGELOG_{key}"), address)));
        command.env("RANGELOG_SERVER", &grpc).env("RANGELOG_DISK_MIN_FREE", "1MiB");
        command
    };
    let blocks = Vec::from_iter(sessions(include_str!("../../docs/security.md")));
    Process::run(&mut shell(blocks[0]), "").success();
    let mut node = Process::spawn(&mut shell(&format!("exec {}", blocks[1])));
    node.wait_for_line("is ready");
    let printed = Process::run(&mut shell(&blocks[2..].concat()), "").success();
    assert!(printed.matches("hello\n").count() == 2 && printed.contains(r#""name":"orders""#), "{printed}");
}

#[test]
fn the_rust_example_runs() {
    let cluster = Cluster::start(1);
    let mut example = clean_command(env!("CARGO_BIN_EXE_orders-example"));
    let printed = Process::run(example.arg(cluster.cli().servers), "").success();
    assert_eq!([printed.matches("then:").count(), printed.matches("billed").count()], [3, 4], "{printed}");
    assert_eq!(cluster.cli().json("group describe billing").unwrap()["ranges"][0]["lag"], 0);
}

#[test]
fn the_python_example_runs_as_its_first_lines_say() {
    let install = "python3 -m pip install -r examples/python/requirements.txt";
    if !is_installed("python3", &["-c", "import grpc_tools"], install) {
        return;
    }
    let cluster = Cluster::start(1);
    let home = TempDir::new().unwrap();
    let parts = ["examples", "protocol"].map(|part| Path::new(SOURCE).join(part));
    Process::run(clean_command("cp").arg("-R").args(parts).arg(home.path()), "").success();
    let after_installing = include_str!("../../examples/python/orders.py").split_once(install).unwrap().1;
    let script = after_installing.split("\"\"\"").next().unwrap().replace("127.0.0.1:7400", &cluster.cli().servers);
    let printed = Process::run(clean_command("bash").args(["-ec", &script]).current_dir(&home), "").success();
    assert!(printed.ends_with("read the bill\nhandled two coffees\nhandled the bill\n"), "{printed}");
    assert_eq!(cluster.cli().json("group describe kitchen").unwrap()["ranges"][0]["lag"], 0);
}
