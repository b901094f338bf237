//! Compiles the `.proto` files with `protox`, so that building needs no `protoc`.

use std::error::Error;

const FILES: &[&str] = &[
    "classic.proto",
    "connection.proto",
    "control.proto",
    "copies.proto",
    "data.proto",
    "groups.proto",
    "members.proto",
    "queues.proto",
    "shares.proto",
    "transactions.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    Ok(tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(FILES, ["proto"])?)?)
}
