//! Checks that an echo server sends its messages back: `echo_client 192.0.2.1:7471`.

use ucma::net::Connection;

fn main() -> ucma::Result<()> {
    let connection = Connection::connect(std::env::args().nth(1).unwrap_or_default())?;
    println!("connected from {} to {}", connection.local_addr(), connection.peer_addr());
    for size in [1, 64, 4096] {
        let message: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        connection.send(&message)?;
        assert_eq!(*connection.recv()?, *message);
        println!("a message of {size} B came back unchanged");
    }
    connection.close()
}
