//! A `Connection` of the last release, which echoes: `peer listen|connect ADDRESS`.

use ucma::net::{Config, Connection, Listener};

fn main() -> ucma::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let config = Config::new().private_data(b"released");
    let connection = if arguments[1] == "listen" {
        let listener = Listener::bind_with(&arguments[2], &config)?;
        println!("listening on {}", listener.local_addr());
        listener.accept()?
    } else {
        Connection::connect_with(&arguments[2], &config)?
    };
    println!("private data {}", connection.peer_private_data()[..7].escape_ascii());
    while let Some(message) = connection.next_message()? {
        connection.send(&message)?;
    }
    connection.close()
}
