//! Regenerating the checked-in bindings to libibverbs.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::{packages, paths};

const HEADER: &str = "/usr/include/infiniband/verbs.h";
const NOTICE: &str = "// Written by `cargo xtask bindings` from <infiniband/verbs.h>. Do not edit.";

/// The types that the library names. Those that they contain follow by themselves.
const WANTED: &str = "ibv_(context|device_attr|port_attr|async_event|comp_channel|pd|mr|cq|wc|qp|qp_init_attr\
    |qp_attr|srq_init_attr|ah_attr|ece|grh|send_flags|wc_flags|access_flags|qp_attr_mask|srq_attr_mask)";

/// Types that differ between platforms, or that are only ever pointed to.
const UNWANTED: &str = "(.*pthread.*|__atomic_wide_counter.*|ibv_(wq|wq_.*|mw|mw_bind))";
const STAND_INS: &str = "use libc::{pthread_cond_t, pthread_mutex_t};

type ibv_mw = core::ffi::c_void;
type ibv_mw_bind = core::ffi::c_void;
type ibv_wq = core::ffi::c_void;";

/// Writes the bindings, and the list of their fields that the layout test goes through.
pub fn run() -> Result<()> {
    packages::install(&["bindgen", "libibverbs-dev"])?;
    let bindings = Command::new("bindgen")
        .args([HEADER, "--allowlist-type", WANTED, "--blocklist-type", UNWANTED, "--generate", "types"])
        .args(["--use-core", "--ctypes-prefix", "core::ffi", "--no-prepend-enum-name"])
        .args(["--no-layout-tests", "--no-doc-comments", "--no-derive-debug"])
        .read()?;
    write("bindings.rs", &format!("{STAND_INS}\n\n{bindings}"))?;
    write("fields.rs", &field_list(&bindings))
}

fn write(name: &str, text: &str) -> Result<()> {
    let path = paths::workspace().join("src/verbs/provider/sys").join(name);
    fs::write(&path, format!("{NOTICE}\n\n{text}"))
        .with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("==> Wrote {}", path.display());
    Command::new("rustfmt").args(["--edition", "2024"]).arg(path).run()
}

/// A struct or a union.
struct Record<'a> {
    keyword: &'a str,
    /// Names and types.
    fields: Vec<(&'a str, &'a str)>,
}

type Records<'a> = BTreeMap<&'a str, Record<'a>>;

fn records(bindings: &str) -> Records<'_> {
    let mut records = Records::new();
    let mut current = "";
    for line in bindings.lines() {
        if let ["pub", keyword @ ("struct" | "union"), name, "{"] = line.split(' ').collect::<Vec<_>>()[..] {
            records.insert(name, Record { keyword, fields: Vec::new() });
            current = name;
        } else if let Some((name, kind)) =
            line.strip_prefix("    pub ").and_then(|field| field.split_once(':'))
            && let Some(record) = records.get_mut(current)
        {
            record.fields.push((name, kind.trim_matches([' ', ','])));
        }
    }
    records
}

/// A type that has no name in C, so that its fields can be reached only through its parent.
fn is_anonymous(name: &str) -> bool {
    name.contains("__bindgen_ty")
}

fn field_paths(records: &Records<'_>, name: &str) -> Vec<String> {
    let paths_of = |&(field, kind): &(&str, &str)| match is_anonymous(kind) {
        true => field_paths(records, kind).iter().map(|path| format!("{field}.{path}")).collect(),
        false => vec![field.to_owned()],
    };
    records.get(name).into_iter().flat_map(|record| &record.fields).flat_map(paths_of).collect()
}

fn field_list(bindings: &str) -> String {
    let records = records(bindings);
    let mut text = String::from("layouts! {\n");
    for (name, record) in
        records.iter().filter(|(name, record)| !is_anonymous(name) && !record.fields.is_empty())
    {
        let fields = field_paths(&records, name).into_iter().map(|path| format!("        {path},\n"));
        text += &format!("    {} {name} {{\n{}    }}\n", record.keyword, fields.collect::<String>());
    }
    text + "}\n"
}
