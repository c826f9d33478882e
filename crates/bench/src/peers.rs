//! A server that holds many connections on shared queues, with a tokio task for each.

use std::env;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use testkit::open_descriptors;
use ucma::Address;
use ucma::net::{Config, Connection, Protocol, tokio::Listener};

use crate::{Figures, Result};

/// In each round. They go to the connections in turn.
const REQUESTS: usize = 2500;

/// Asks the server what it holds. Anything else is echoed.
const REPORT: &[u8] = b"report";

/// The client. The server is another process, so that what it holds is its alone.
pub fn hold(local: Address, count: usize, is_shared: bool) -> Result<Figures> {
    let ip = local.as_socket_addr().ok_or("the address is not one of IP")?.ip();
    let mut command = Command::new(env::current_exe()?);
    command.args(["peers-server", &ip.to_string(), &usize::from(is_shared).to_string()]);
    let mut server = command.stdout(Stdio::piped()).spawn()?;
    let port = BufReader::new(server.stdout.take().ok_or("no pipe")?).lines().next().ok_or("no port")??;
    let figures = ask(local, SocketAddr::new(ip, port.parse()?), count);
    server.kill().and_then(|()| server.wait())?;
    figures
}

fn ask(local: Address, server: SocketAddr, count: usize) -> Result<Figures> {
    let config = Config::new().local_addr(local).shared_queues(true).protocol(Protocol::Ucma);
    let clients = Connection::connect_many(vec![server; count], &config, 32);
    let clients = clients.into_iter().collect::<ucma::Result<Vec<_>>>()?;
    let mut turns = clients.iter().cycle();
    let mut figures = Figures::of_rounds(REQUESTS, || {
        for client in turns.by_ref().take(REQUESTS) {
            client.send(&[1; 64])?;
            client.recv()?;
        }
        Ok(())
    })?;

    std::thread::sleep(Duration::from_secs(2));
    clients[0].send(REPORT)?;
    let report = String::from_utf8(clients[0].recv()?.into())?;
    for (name, number) in ["locked", "descriptors"].into_iter().zip(report.split(' ')) {
        figures.add(name, number.parse()?);
    }
    // The server is about to be killed, which is quicker than so many goodbyes.
    std::mem::forget(clients);
    Ok(figures)
}

pub fn serve(local: Address, is_shared: bool) -> Result<Figures> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let listener = Listener::bind_with(local, &Config::new().shared_queues(is_shared)).await?;
        println!("{}", listener.local_addr().port());
        loop {
            let connection = listener.accept().await?;
            tokio::spawn(async move {
                while let Some(request) = connection.next_message().await? {
                    let report = (*request == *REPORT).then(report).transpose()?;
                    connection.send(report.as_ref().map_or(&request[..], String::as_bytes)).await?;
                }
                Result::Ok(())
            });
        }
    })
}

/// The mebibytes that the kernel counts as pinned, and the open descriptors.
fn report() -> Result<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next());
    Ok(format!("{} {}", pinned.ok_or("no VmPin")?.parse::<f64>()? / 1024.0, open_descriptors()))
}
