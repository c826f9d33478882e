//! An echo server that serves all its clients on one thread: `tokio_server 0.0.0.0:7471`.

use ucma::net::tokio::{Connection, Listener};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ucma::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into());
    let listener = Listener::bind(address).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let incoming = listener.next().await?;
        tokio::spawn(async move {
            match incoming.accept().await {
                Ok(connection) => eprintln!("{:?}", echo(&connection).await),
                Err(failure) => eprintln!("{failure}"),
            }
        });
    }
}

async fn echo(connection: &Connection) -> ucma::Error {
    loop {
        let echoed = async { connection.send(&connection.recv().await?).await };
        if let Err(end) = echoed.await {
            return end;
        }
    }
}
