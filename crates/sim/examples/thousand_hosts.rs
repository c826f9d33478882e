//! A benchmark: 1,000 hosts connect to one server, and each exchanges ten messages with it.
//!
//! `cargo run -p ucma-sim --example thousand_hosts` prints the real time that this takes.

use std::sync::{Arc, Barrier};
use std::time::Instant;

use ucma::net::Connection;
use ucma::net::tokio::Listener;

const HOSTS: usize = 1000;
const MESSAGES: usize = 10;

#[tokio::main(flavor = "current_thread")]
async fn serve() -> ucma::Result<()> {
    let listener = Listener::bind("0.0.0.0:7471").await?;
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(async move {
            while let Some(message) = connection.next_message().await? {
                connection.send(&message).await?;
            }
            connection.close().await
        });
    }
}

fn talk(number: usize, all_connected: &Barrier) -> ucma::Result<()> {
    let connection = Connection::connect("server:7471")?;
    all_connected.wait();
    for round in 0..MESSAGES {
        let message = format!("message {round} of host {number}");
        connection.send(message.as_bytes())?;
        assert_eq!(*connection.recv()?, *message.as_bytes());
    }
    connection.close()
}

fn main() {
    let start = Instant::now();
    ucma_sim::run(|fabric| {
        fabric.host("server").spawn(|| serve().unwrap());
        let all_connected = Arc::new(Barrier::new(HOSTS));
        let start_client = |number| {
            let all_connected = Arc::clone(&all_connected);
            fabric.host(&format!("client-{number}")).spawn(move || talk(number, &all_connected).unwrap())
        };
        let clients: Vec<_> = (0..HOSTS).map(start_client).collect();
        clients.into_iter().for_each(ucma_sim::Process::join);
    });
    println!("{HOSTS} hosts, {MESSAGES} round trips each: {:.2?}", start.elapsed());
}
