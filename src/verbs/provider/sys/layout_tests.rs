//! Has the C compiler compare the bindings with the system's header.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::bindings::*;

/// Later releases append fields to it, which the function that we call does not fill.
const GROWS: &str = "ibv_port_attr";

struct Layout {
    keyword: &'static str,
    name: &'static str,
    size: usize,
    /// Paths, offsets and sizes.
    fields: Vec<(&'static str, usize, usize)>,
}

fn size_of_field<T, F>(_: fn(&T) -> *const F) -> usize {
    size_of::<F>()
}

macro_rules! layouts {
    ($($keyword:ident $name:ident { $($($path:ident).+,)* })*) => {
        #[allow(unused_unsafe, reason = "only some paths go through a union")]
        fn layouts() -> Vec<Layout> {
            vec![$(Layout {
                keyword: stringify!($keyword),
                name: stringify!($name),
                size: size_of::<$name>(),
                fields: vec![$((
                    stringify!($($path).+),
                    offset_of!($name, $($path).+),
                    // SAFETY: the closure is never called.
                    size_of_field(|value: &$name| unsafe { &raw const value.$($path).+ }),
                )),*],
            }),*]
        }
    };
}
include!("fields.rs");

fn layout_claims() -> Vec<String> {
    let mut claims = Vec::new();
    for Layout { keyword, name, size, fields } in layouts() {
        claims.push(format!("sizeof({keyword} {name}) {} {size}", if name == GROWS { ">=" } else { "==" }));
        for (path, offset, size) in fields {
            let named = path.split('.').map(str::trim).filter(|part| !part.starts_with("__bindgen_anon"));
            let path = named.collect::<Vec<_>>().join(".");
            claims.push(format!("offsetof({keyword} {name}, {path}) == {offset}"));
            claims.push(format!("sizeof((({keyword} {name} *)0)->{path}) == {size}"));
        }
    }
    claims
}

fn constant_claims() -> Vec<String> {
    let claim = |line: &str| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        Some(format!("{name} == {}", rest.split_once("= ")?.1.trim_end_matches(';')))
    };
    include_str!("bindings.rs").lines().filter_map(claim).collect()
}

/// Gives the compiler's complaints if any claim is false.
fn verify(claims: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()))
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler; run `cargo xtask setup`");
    let mut input = compiler.stdin.take().unwrap();
    let feeder = std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    feeder.join().unwrap().map_err(|error| error.to_string())
}

#[test]
fn every_size_offset_and_constant_matches_the_header() {
    let (layouts, constants) = (layout_claims(), constant_claims());
    assert!(layouts.iter().any(|claim| claim.starts_with("offsetof(struct ibv_send_wr, wr.atomic.rkey)")));
    assert!(constants.iter().any(|claim| claim == "IBV_WC_RECV == 128"));
    if let Err(complaints) = verify(&[layouts, constants].concat()) {
        panic!("{complaints}");
    }
}

#[test]
fn a_false_claim_is_caught() {
    let complaints = verify(&["sizeof(struct ibv_sge) == 1".to_owned()]).unwrap_err();
    assert!(complaints.contains("sizeof(struct ibv_sge) == 1"), "{complaints}");
}
