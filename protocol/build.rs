//! Compiles the `.proto` files with `protox`, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let public = protox::compile(["rangelog/v1/rangelog.proto"], ["proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("public.descriptors"), public.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").btree_map(".").build_server(false).compile_fds(public.clone())?;

    // Servers are generated apart, so that they alone decode with the codec that bounds a request's memory.
    fs::create_dir_all(out.join("server"))?;
    tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".rangelog.v1", "crate::api")
        .codec_path("crate::api::codec::BoundedCodec")
        .out_dir(out.join("server"))
        .compile_fds(public)?;
    Ok(())
}
