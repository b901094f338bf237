//! Kafka's own clients, and exact requests, against real nodes. The cases are in `tests/kafka`.

use crate::harness::{
    Process, clean_command,
    docker::Script,
    pytest::{Pytest, is_installed},
};

#[test]
fn the_kafka_cases_pass() {
    let Some(pytest) = Pytest::if_installed() else { return };
    pytest.assert_passes(&[]);
}

#[test]
fn kcat_reaches_the_docker_cluster_from_the_host_and_from_a_container() {
    let Some(cluster) = Script::if_docker().filter(|_| has_kcat()) else { return };
    // The script makes an image of any program and its libraries, and removes it again.
    let Some(mut kcat) = Script::if_docker() else { return };
    kcat.program = Process::run(clean_command("sh").args(["-c", "command -v kcat"]), "").success().trim().to_owned();
    kcat.run("image", "").success();
    cluster.run("up", "").success();
    cluster.cli().run("topic create orders --ranges 3").success();

    let (name, image) = (&cluster.name, &kcat.name);
    let on_the_host = format!("kcat -b {}", cluster.ports.kafka[0]);
    let in_a_container = format!(
        "docker run --rm --interactive --label rangelog.cluster={name} --network {name}-clients --dns 127.0.0.1 \
         {image}:local -b {name}-node1:9092"
    );
    let run = |kcat: &str, args: &str, input: &str| {
        let mut words = kcat.split(' ').chain(args.split(' '));
        Process::run(clean_command(words.next().unwrap()).args(words), input).success()
    };
    // The partitions have different leaders, so each client has to reach every node at the address that it is given.
    for (writer, reader, first) in [(&on_the_host, &in_a_container, 0), (&in_a_container, &on_the_host, 30)] {
        let numbers = first..first + 30;
        run(writer, "-P -t orders -K:", &numbers.clone().map(|it| format!("{it}:{it}\n")).collect::<String>());
        let read = run(reader, "-X auto.offset.reset=earliest -e -G billing orders", "");
        let mut read: Vec<u32> = read.lines().map(|line| line.parse().unwrap()).collect();
        read.sort_unstable();
        assert_eq!(read, Vec::from_iter(numbers));
    }
}

fn has_kcat() -> bool {
    is_installed("kcat", &["-V"], "apt-get install kcat")
}
