//! Copies the library's examples for `tests/examples.rs`, in a form that a simulated process can call.

use std::path::Path;
use std::{env, fs, io};

const EXAMPLES: [&str; 8] = [
    "cm_client",
    "cm_server",
    "echo_client",
    "echo_server",
    "file_transfer",
    "key_value",
    "mio_server",
    "tokio_server",
];

fn main() -> io::Result<()> {
    let mut modules = String::new();
    for name in EXAMPLES {
        let path = format!("../../examples/{name}.rs");
        println!("cargo::rerun-if-changed={path}");
        let source = fs::read_to_string(path)?
            .replace("std::env::args()", "crate::arguments()")
            .replace("\nfn main(", "\npub fn main(")
            .replace("\nasync fn main(", "\npub async fn main(");
        modules += &format!("mod {name} {{\n{source}}}\n");
    }
    let folder = env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?;
    fs::write(Path::new(&folder).join("examples.rs"), modules)
}
