//! Programs that know nothing of RDMA, under `librspreload.so`. They work only if they end up on TCP.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use testkit::{Fabric, Interface, in_guest};

use crate::library::Library::Ours;

in_guest!(interpreters_talk_to_themselves, netcat_reaches_a_tcp_server);
in_guest!(a_nonblocking_connect_falls_back_where_there_is_no_device, a_blocking_connect_always_falls_back);

pub fn preload_library() -> PathBuf {
    let folders =
        [format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
    let mut candidates = folders.iter().map(|folder| Path::new(folder).join("rsocket/librspreload.so"));
    candidates.find(|path| path.exists()).expect("librspreload.so is installed")
}

fn output_of(program: &str, arguments: &[&str]) -> String {
    Ours.run(Command::new(program).args(arguments).env("LD_PRELOAD", preload_library())).success().stdout
}

const PYTHON: &str = "
import asyncio, socket, sys

listener = socket.create_server((sys.argv[1], 0))
client = socket.create_connection(listener.getsockname())
listener.accept()[0].sendall(b'blocking')
print(client.recv(8).decode())

async def main() -> None:
    await asyncio.start_server(lambda _, writer: writer.write(b'asyncio'), sock=listener)
    reader, _ = await asyncio.open_connection(*listener.getsockname())
    print((await reader.readexactly(7)).decode())

asyncio.run(main())
";

const PERL: &str = r#"
my $listener = IO::Socket::INET->new(LocalAddr => $ARGV[0], Listen => 1) or die $!;
my $client = IO::Socket::INET->new(PeerAddr => $ARGV[0], PeerPort => $listener->sockport) or die $!;
$listener->accept->print("perl\n");
print scalar <$client>;
"#;

/// They ask for `SOCK_CLOEXEC`, and then use `accept4` and epoll.
fn interpreters_talk_to_themselves() {
    let host = Fabric::roce().v4(0).ip().to_string();
    assert_eq!(output_of("/usr/bin/python3", &["-c", PYTHON, &host]), "blocking\nasyncio\n");
    assert_eq!(output_of("perl", &["-MIO::Socket::INET", "-e", PERL, &host]), "perl\n");
}

/// A TCP server that says `+PONG` to one client, which is a reply in both Redis's protocol and HTTP/0.9.
fn serve_pong(ip: IpAddr) -> SocketAddr {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        client.write_all(b"+PONG\r\n").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        io::copy(&mut client, &mut io::sink())
    });
    address
}

fn host_and_port(address: SocketAddr) -> [String; 2] {
    [address.ip().to_string(), address.port().to_string()]
}

fn wget(address: SocketAddr) -> String {
    output_of("wget", &["--no-proxy", "--tries=1", "-qO-", &format!("http://{address}")])
}

fn hosts_without_rdma() -> [IpAddr; 4] {
    let plain = Interface::without_rdma();
    [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), plain.v4(0).ip(), plain.v6(0).ip()]
}

/// It asks for `SOCK_NONBLOCK`.
fn netcat_reaches_a_tcp_server() {
    let [host, port] = host_and_port(serve_pong(Fabric::roce().v4(0).ip()));
    assert_eq!(output_of("nc.openbsd", &["-d", &host, &port]), "+PONG\r\n");
}

fn a_nonblocking_connect_falls_back_where_there_is_no_device() {
    for ip in hosts_without_rdma() {
        let [host, port] = host_and_port(serve_pong(ip));
        assert_eq!(output_of("redis-cli", &["-h", &host, "-p", &port, "ping"]), "PONG\n");
    }
}

fn a_blocking_connect_always_falls_back() {
    for ip in hosts_without_rdma().into_iter().chain([Fabric::roce().v4(0).ip()]) {
        assert_eq!(wget(serve_pong(ip)), "+PONG\r\n");
    }
}

mod long {
    use testkit::on_iwarp;

    use super::*;

    on_iwarp!(guest: a_silent_tcp_server_gets_one_iwarp_request_before_the_fallback);

    fn a_silent_tcp_server_gets_one_iwarp_request_before_the_fallback(fabric: Fabric) {
        let listener = TcpListener::bind(fabric.v4(0)).unwrap();
        let address = listener.local_addr().unwrap();
        let client = thread::spawn(move || wget(address));
        let [_request, mut fallback] = [b"MPA", b"GET"].map(|expected| {
            let (mut connection, mut start) = (listener.accept().unwrap().0, [0; 3]);
            connection.read_exact(&mut start).unwrap();
            assert_eq!(&start, expected);
            connection
        });
        fallback.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok").unwrap();
        assert_eq!(client.join().unwrap(), "ok");
    }
}
