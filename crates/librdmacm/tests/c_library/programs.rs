//! Packaged programs, unmodified, as servers and clients.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use testkit::{Child, Fabric, c_program, eventually, free_port, is_listening, on_both, on_roce};

use crate::library::Library::{self, Ours, Stock};

/// Two command lines, in which `$A`, `$A6`, `$PORT` and `$DEV` stand for the fabric's.
#[derive(Clone, Copy)]
struct Case {
    server: &'static str,
    client: &'static str,
    /// Several of these programs exit with 0 after failing.
    client_says: &'static str,
    listens: Listens,
    server_ends: bool,
    client_speaks_at_once: bool,
    /// A library that closes a race in the client itself.
    client_preload: Option<&'static str>,
}

#[derive(Clone, Copy)]
enum Listens {
    Rdma,
    RdmaOn(u16),
    Tcp,
}

const fn case(server: &'static str, client: &'static str, client_says: &'static str) -> Case {
    Case {
        server,
        client,
        client_says,
        listens: Listens::Rdma,
        server_ends: true,
        client_speaks_at_once: true,
        client_preload: None,
    }
}

const fn rping(server: &'static str, client: &'static str) -> Case {
    Case { client_preload: Some("await_disconnect.so"), ..case(server, client, "rdma-ping-2") }
}

const RPING: Case = rping("rping -s -a $A -p $PORT -C3 -V", "rping -c -a $A -p $PORT -C3 -Vv");
const RPING_IPV6: Case = rping("rping -s -a $A6 -p $PORT -C3", "rping -c -a $A6 -p $PORT -C3 -Vv");
const RPING_OWN_QP: Case = rping("rping -s -q -a $A -p $PORT -C3", "rping -c -q -a $A -p $PORT -C3 -Vv");
const RPING_PERSISTENT: Case =
    Case { server: "rping -s -P -a 0.0.0.0 -p $PORT", server_ends: false, ..RPING };
const UCMATOSE: Case = case(
    "ucmatose -b $A -p $PORT -C3 -c4 -m",
    "ucmatose -s $A -p $PORT -C3 -c4 -m -t32 -a14",
    "return status 0",
);
const UDADDY: Case = Case {
    listens: Listens::RdmaOn(7174),
    ..case("udaddy -b $A -c2 -C3", "udaddy -s $A -c2 -C3", "return status 0")
};
const RDMA_SERVER: Case = case("rdma_server -s $A -p $PORT", "rdma_client -s $A -p $PORT", "end 0");
const RDMA_XSERVER: Case = case("rdma_xserver -p $PORT -c r", "rdma_xclient -s $A -p $PORT -c r", "end 0");
/// In rdma-core 44 its server is endless. In 56 it has threads, ends, and also listens on the same TCP port,
/// so that it cannot run on Soft-iWARP with either library.
static CMTIME: LazyLock<Case> = LazyLock::new(|| {
    let is_newer = testkit::run(Command::new("cmtime").arg("-?")).stdout.contains("num_threads");
    Case {
        server_ends: is_newer,
        listens: if is_newer { Listens::Tcp } else { Listens::Rdma },
        ..case("cmtime -b $A -p $PORT -c 20", "cmtime -s $A -p $PORT -c 20", "resolve route")
    }
});
const PERFTEST: Case = Case {
    // The server listens a second time, and the client does not wait for that.
    client_preload: Some("await_listener.so"),
    ..case(
        "ib_read_bw -R -q4 -d $DEV -p $PORT -F -n20 -s64",
        "ib_read_bw -R -q4 -d $DEV -p $PORT -F -n20 -s64 $A",
        "\n 64 ",
    )
};
const QPERF: Case = Case {
    client_speaks_at_once: false,
    listens: Listens::Tcp,
    server_ends: false,
    ..case("qperf -lp $PORT", "qperf $A -lp $PORT -cm1 -t 1 -to 40 rc_lat", "latency  =")
};
const LIBFABRIC: Case = Case {
    client_speaks_at_once: false,
    listens: Listens::Tcp,
    ..case(
        "fi_pingpong -I5 -S64 -c -p verbs -e msg -d $DEV -B $PORT",
        "fi_pingpong -I5 -S64 -c -p verbs -e msg -d $DEV -P $PORT $A",
        "\n64 ",
    )
};

/// `local` is the device that the program itself uses.
fn command(line: &str, fabric: Fabric, local: Fabric, port: u16) -> Command {
    let mut words = line.split(' ').map(|word| match word {
        "$A" => fabric.v4(0).ip().to_string(),
        "$A6" => fabric.v6(0).ip().to_string(),
        "$PORT" => port.to_string(),
        "$DEV" => local.device.to_owned(),
        word => word.to_owned(),
    });
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env("FI_VERBS_IFACE", local.interface.name);
    command
}

fn listens_on_tcp(port: u16) -> bool {
    let tables =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    tables.concat().lines().any(|line| line.contains(&format!(":{port:04X} ")) && line.contains(":0000 0A "))
}

impl Case {
    fn run(self, fabric: Fabric, server_library: Library, client_library: Library) {
        let port = free_port();
        let outgoing = if fabric.is_iwarp() { fabric } else { Fabric::roce_peer() };
        // Soft-iWARP answers a request before it watches the socket, and never reads a message that
        // arrives in between. On one CPU, a client cannot overtake a real-time server.
        let (server_prefix, client_prefix) = match fabric.is_iwarp() && self.client_speaks_at_once {
            true => ("taskset 1 chrt 1 ", "taskset 1 "),
            false => ("", ""),
        };
        let (server, client) =
            (format!("{server_prefix}{}", self.server), format!("{client_prefix}{}", self.client));
        let mut server = server_library.spawn(&mut command(&server, fabric, fabric, port));
        eventually("the server listens", || {
            assert!(server.is_running());
            match self.listens {
                Listens::Rdma => is_listening(port),
                Listens::RdmaOn(fixed) => is_listening(fixed),
                Listens::Tcp => listens_on_tcp(port),
            }
        });
        let mut client = command(&client, fabric, outgoing, port);
        if let Some(library) = self.client_preload {
            client.env("LD_PRELOAD", c_program(library).get_program());
        }
        let client = client_library.run(&mut client).success();
        assert!(client.stdout.contains(self.client_says), "{client:?}");
        if self.server_ends {
            server.wait().assert_success();
        } else {
            assert!(server.is_running());
            let _ = server.end(Child::kill);
        }
    }
}

/// Our library serves the stock one, and the other way round.
macro_rules! mixed {
    ($on:ident: $($name:ident $case:ident)*) => {
        $on!(guest: $($name),*);
        $(fn $name(fabric: Fabric) {
            $case.run(fabric, Ours, Stock);
            $case.run(fabric, Stock, Ours);
        })*
    };
}

macro_rules! ours {
    ($on:ident: $($name:ident $case:ident)*) => {
        $on!(guest: $($name),*);
        $(fn $name(fabric: Fabric) {
            $case.run(fabric, Ours, Ours);
        })*
    };
}

mixed!(on_both: rping_with_stock RPING rdma_server_with_stock RDMA_SERVER);
mixed!(on_roce: udaddy_with_stock UDADDY ucmatose_with_stock UCMATOSE);
ours!(on_both: rping_over_ipv6 RPING_IPV6);
ours!(on_roce: rping_with_its_own_qp RPING_OWN_QP rping_persistent RPING_PERSISTENT rdma_xserver RDMA_XSERVER);
ours!(on_roce: cmtime CMTIME perftest PERFTEST qperf QPERF libfabric LIBFABRIC);

mod long {
    use super::*;

    ours!(on_roce: ucmatose UCMATOSE);
    mixed!(on_roce: perftest PERFTEST);
    mixed!(on_both: qperf QPERF libfabric LIBFABRIC cmtime CMTIME);
}
