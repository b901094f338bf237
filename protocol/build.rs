//! Compiles the `.proto` files with `protox`, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: [&str; 1] = ["rangelog/v1/rangelog.proto"];
const PEER: [&str; 4] = ["peer/connection.proto", "peer/control.proto", "peer/copies.proto", "peer/data.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let public = protox::compile(PUBLIC, ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("public.descriptors"), public.encode_to_vec())?;
    for files in [public, protox::compile(PEER, ["proto"])?] {
        tonic_prost_build::configure().bytes(".").compile_fds(files)?;
    }
    Ok(())
}
