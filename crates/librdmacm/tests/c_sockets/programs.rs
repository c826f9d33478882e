//! rdma-core's socket programs, unmodified, as servers and clients.

use std::process::Command;
use std::{env, fs};

use testkit::{Child, Fabric, free_port, on_both, on_iwarp, on_roce, rng};

use crate::library::Library::{self, Ours, Stock};
use crate::preloaded::preload_library;

/// The server's library and the client's.
type Ends = [Library; 2];

const OURS: Ends = [Ours, Ours];
const MIXED: [Ends; 2] = [[Ours, Stock], [Stock, Ours]];

/// A program that takes `rstream`'s arguments, with one `-T` for each letter of `modes`.
#[derive(Clone, Copy)]
struct Tool {
    name: &'static str,
    modes: &'static str,
}

impl Tool {
    fn command(self, role: &str, fabric: Fabric, port: u16) -> Command {
        let mut command = Command::new(self.name);
        command.args(self.modes.chars().map(|mode| format!("-T{mode}")));
        command.args([role, &fabric.v4(0).ip().to_string(), "-p", &port.to_string()]);
        command.args(["-S70000", "-C3", "-I1"]);
        // It calls plain sockets in this mode.
        if self.modes.contains('s') {
            command.env("LD_PRELOAD", preload_library());
        }
        command
    }

    fn exchange(self, fabric: Fabric, [serving, dialling]: Ends) {
        let port = free_port();
        let mut server = serving.spawn(&mut self.command("-b", fabric, port));
        // This looks at RDMA's ports, so a preloaded program has not fallen back to TCP.
        server.wait_until_listening(port);
        let client = dialling.run(&mut self.command("-s", fabric, port)).success();
        assert!(client.stdout.contains("\ncustom"), "{client:?}");
        server.wait().assert_success();
    }
}

const fn rstream(modes: &'static str) -> Tool {
    Tool { name: "rstream", modes }
}

const RIOSTREAM: Tool = Tool { name: "riostream", modes: "b" };

on_both!(guest: rstream_with_stock, preload);
on_roce!(guest: rstream_with_rpoll, riostream_with_stock);
on_iwarp!(guest: riostream, rcopy);

fn rstream_with_stock(fabric: Fabric) {
    MIXED.into_iter().for_each(|ends| rstream("vb").exchange(fabric, ends));
}

fn rstream_with_rpoll(fabric: Fabric) {
    rstream("var").exchange(fabric, OURS);
}

fn riostream_with_stock(fabric: Fabric) {
    MIXED.into_iter().for_each(|ends| RIOSTREAM.exchange(fabric, ends));
}

fn riostream(fabric: Fabric) {
    RIOSTREAM.exchange(fabric, OURS);
}

fn preload(fabric: Fabric) {
    rstream("sva").exchange(fabric, OURS);
}

fn rcopy(fabric: Fabric) {
    let port = free_port();
    let [from, to] = ["from", "to"].map(|name| env::temp_dir().join(format!("rcopy-{port}-{name}")));
    let mut bytes = vec![0; 300_000];
    rng().fill(&mut bytes);
    fs::write(&from, &bytes).unwrap();
    let mut server = Ours.spawn(Command::new("rcopy").args(["-p", &port.to_string()]));
    server.wait_until_listening(port);
    let target = format!("{}:{}", fabric.v4(0).ip(), to.display());
    Ours.run(Command::new("rcopy").arg(&from).args([&target, "-p", &port.to_string()])).assert_success();
    assert!(fs::read(&to).unwrap() == bytes);
    let _ = server.end(Child::kill);
}
