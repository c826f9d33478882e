//! The files of the library, the C library, the simulator and xtask import each other one way.
//!
//! A path counts against the file that defines what it names, whatever re-exports lie between. Declaring a
//! module, re-exporting from it, and a module of tests count for nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path. From the crate's root, it names a module.
type Segments = Vec<String>;

/// Each file's module, with the modules that it imports from.
type Graph = BTreeMap<Segments, BTreeSet<Segments>>;

#[derive(Default)]
struct File {
    /// The paths that it uses.
    uses: Vec<Segments>,
    /// The paths of its `use` items, each with the name that it binds, or `*`.
    bindings: Vec<(String, Segments)>,
    /// The names that follow `struct`, `fn` and so on.
    items: BTreeSet<String>,
    modules: BTreeSet<String>,
}

fn text(tokens: &[TokenTree]) -> String {
    tokens.iter().map(|token| token.to_string().replace(' ', "")).collect()
}

/// Reads the path or `use` tree at the start of `tokens`, and returns how many tokens it takes.
fn read_tree(tokens: &[TokenTree], mut path: Segments, found: &mut Vec<(String, Segments)>) -> usize {
    let mut at = 0;
    loop {
        match tokens.get(at) {
            Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                let inner: Vec<_> = group.stream().into_iter().collect();
                for branch in inner.split(|token| token.to_string() == ",").filter(|it| !it.is_empty()) {
                    read_tree(branch, path.clone(), found);
                }
                return at + 1;
            }
            Some(token) if token.to_string() == "self" && !path.is_empty() => {}
            Some(token) => path.push(token.to_string()),
            None => return at,
        }
        if tokens.get(at + 1..at + 3).is_none_or(|next| text(next) != "::") {
            let alias = tokens.get(at + 1..at + 3).filter(|next| next[0].to_string() == "as");
            let name = alias.map_or_else(|| path[path.len() - 1].clone(), |next| next[1].to_string());
            found.push((name, path));
            return at + 1;
        }
        at += 3;
    }
}

impl File {
    /// `depth` counts the inline modules around `stream`.
    fn read(&mut self, stream: TokenStream, depth: usize) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let (mut at, mut item_start) = (0, 0);
        while let Some(token) = tokens.get(at) {
            let next = tokens.get(at + 1).filter(|next| matches!(next, TokenTree::Ident(_)));
            let (next, mut found) = (next.map(TokenTree::to_string), Vec::new());
            let mut is_reexport = false;
            match (token, next) {
                (TokenTree::Ident(word), Some(name)) if word == "mod" => {
                    let is_for_tests = text(&tokens[item_start..at]).contains("#[cfg(test)]");
                    match &tokens[at + 2] {
                        _ if is_for_tests => {}
                        TokenTree::Group(body) => self.read(body.stream(), depth + 1),
                        _ => drop(self.modules.insert(name)),
                    }
                    at += 2;
                    item_start = at;
                }
                (TokenTree::Ident(word), Some(_)) if word == "use" => {
                    is_reexport = tokens[item_start..at].iter().any(|token| token.to_string() == "pub");
                    at += read_tree(&tokens[at + 1..], Vec::new(), &mut found);
                    self.bindings.extend(found.iter().filter(|_| depth == 0).cloned());
                }
                (TokenTree::Ident(word), Some(name)) if ITEMS.iter().any(|item| word == item) => {
                    self.items.insert(name);
                }
                (TokenTree::Ident(_), _) => at += read_tree(&tokens[at..], Vec::new(), &mut found) - 1,
                (TokenTree::Group(group), _) => {
                    self.read(group.stream(), depth);
                    if group.delimiter() == Delimiter::Brace {
                        item_start = at;
                    }
                }
                (TokenTree::Punct(mark), _) if mark.as_char() == ';' => item_start = at,
                _ => {}
            }
            for (_, path) in found.into_iter().filter(|(_, path)| path.len() > 1 && !is_reexport) {
                let inline = path.iter().take(depth).take_while(|segment| *segment == "super").count();
                self.uses.push(path[inline..].to_vec());
            }
            at += 1;
        }
    }
}

const ITEMS: [&str; 7] = ["struct", "enum", "trait", "type", "fn", "const", "static"];

#[derive(Default)]
struct Crate(BTreeMap<Segments, File>);

impl Crate {
    fn add(&mut self, module: Segments, source_of: &impl Fn(&Segments) -> String) {
        let mut file = File::default();
        file.read(source_of(&module).parse().unwrap(), 0);
        for child in &file.modules {
            self.add([&module[..], std::slice::from_ref(child)].concat(), source_of);
        }
        self.0.insert(module, file);
    }

    /// The module that defines what `path` names in `module`. `None` if it is another crate's.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<Segments> {
        let Some((first, rest)) = path.split_first() else { return Some(module.to_vec()) };
        let file = &self.0[module];
        let bound = |name| file.bindings.iter().filter(move |(bound, _)| bound == name).map(|(_, to)| to);
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "super" => self.resolve(module.split_last()?.1, rest),
            "self" => self.resolve(module, rest),
            "*" => Some(module.to_vec()),
            _ if file.modules.contains(first) => self.resolve(&[module, &path[..1]].concat(), rest),
            name => match bound(name).find(|to| to[0] != name) {
                Some(to) => self.resolve(module, &[to, rest].concat()),
                None if file.items.contains(first) => Some(module.to_vec()),
                None => bound("*").find_map(|glob| {
                    let is_ours = file.modules.contains(&glob[0]) || ["crate", "super"].contains(&&*glob[0]);
                    self.resolve(&self.resolve(module, glob.get(..).filter(|_| is_ours)?)?, path)
                }),
            },
        }
    }

    fn graph(&self) -> Graph {
        let imports = |module: &Segments, file: &File| {
            let sources = file.uses.iter().filter_map(|path| self.resolve(module, path));
            sources.filter(|source| source != module).collect()
        };
        self.0.iter().map(|(module, file)| (module.clone(), imports(module, file))).collect()
    }
}

/// The imports that lie on a circle.
fn circular_imports(source_of: impl Fn(&Segments) -> String) -> Vec<String> {
    let mut files = Crate::default();
    files.add(Vec::new(), &source_of);
    let graph = files.graph();
    let leads_to = |start: &Segments, end: &Segments| {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
        while let Some(module) = pending.pop() {
            pending.extend(graph[module].iter().filter(|source| seen.insert(*source)));
        }
        seen.contains(end)
    };
    let imports = graph.iter().flat_map(|(module, sources)| sources.iter().map(move |it| (module, it)));
    let circular = imports.filter(|(module, source)| leads_to(source, module));
    circular.map(|(module, source)| format!("{} -> {}", module.join("::"), source.join("::"))).collect()
}

fn assert_one_way(folder: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let circular = circular_imports(|module| {
        let top = if root.join("lib.rs").exists() { "lib" } else { "main" };
        let path = if module.is_empty() { root.join(top) } else { root.join(module.join("/")) };
        let source = fs::read_to_string(path.with_extension("rs"));
        source.or_else(|_| fs::read_to_string(path.join("mod.rs"))).unwrap()
    });
    assert!(circular.is_empty(), "these imports form circles:\n{}", circular.join("\n"));
}

#[test]
fn the_library_has_no_import_circle() {
    assert_one_way("src");
}

#[test]
fn the_c_library_has_no_import_circle() {
    assert_one_way("crates/librdmacm/src");
}

#[test]
fn the_simulator_has_no_import_circle() {
    assert_one_way("crates/sim/src");
    assert_one_way("crates/sim-kernel/src");
}

#[test]
fn transfers_have_no_import_circle() {
    assert_one_way("crates/transfer/src");
}

#[test]
fn xtask_has_no_import_circle() {
    assert_one_way("xtask/src");
}

#[test]
fn a_circle_is_found_through_reexports_and_not_through_tests() {
    let circular = circular_imports(|module| {
        let source = match &*module.join("::") {
            "" => "mod a; mod b; mod c; mod d; pub use a::A; pub use b::*;",
            "a" => "use crate::{B, d::D}; pub struct A;",
            "b" => "pub struct B; fn f() { super::c::g() }",
            "c" => "use super::A as Other; pub fn g() {}",
            _ => "pub struct D; #[cfg(test)] mod tests { use crate::A; }",
        };
        source.to_owned()
    });
    assert_eq!(circular, ["a -> b", "b -> c", "c -> a"]);
}
