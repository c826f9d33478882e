//! An echo server that serves all its clients on one thread: `tokio_server 0.0.0.0:7471`.

use ucma::net::tokio::{Connection, Listener};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ucma::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into());
    let listener = Listener::bind(address).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(async move { echo(&connection).await.inspect_err(|error| eprintln!("{error}")) });
    }
}

async fn echo(connection: &Connection) -> ucma::Result<()> {
    while let Some(message) = connection.next_message().await? {
        connection.send(&message).await?;
    }
    connection.close().await
}
