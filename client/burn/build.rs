//! Generates the protocol's messages, with `protoc`.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=../../proto/stepwell/v1");
    tonic_prost_build::configure()
        .build_server(false)
        .bytes(".")
        .disable_comments(["."])
        .compile_protos(&["../../proto/stepwell/v1/service.proto"], &["../../proto"])
}
