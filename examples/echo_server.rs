//! Sends every message back to its client: `echo_server 0.0.0.0:7471`.

use ucma::net::{Connection, Listener};

fn main() -> ucma::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into());
    let listener = Listener::bind(address)?;
    println!("listening on {}", listener.local_addr());
    loop {
        let connection = listener.accept()?;
        std::thread::spawn(move || echo(&connection).inspect_err(|error| eprintln!("{error}")));
    }
}

fn echo(connection: &Connection) -> ucma::Result<()> {
    while let Some(message) = connection.next_message()? {
        connection.send(&message)?;
    }
    connection.close()
}
