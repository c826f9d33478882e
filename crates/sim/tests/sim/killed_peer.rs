use std::{thread, time::Duration};
use ucma::net::{Connection, Listener};

fn echo_server() -> ucma::Result<()> {
    let connection = Listener::bind("0.0.0.0:7471")?.accept()?;
    loop {
        connection.send(&connection.recv()?)?;
    }
}

#[test]
fn the_server_notices_a_killed_client() {
    ucma_sim::run(|fabric| {
        let server = fabric.host("server").spawn(echo_server);
        let client = fabric.host("client").spawn(|| {
            let connection = Connection::connect("server:7471").unwrap();
            while connection.send(b"hello").is_ok() && *connection.recv().unwrap() == *b"hello" {}
        });
        thread::sleep(Duration::from_millis(2));
        client.kill();
        assert_eq!(server.join().unwrap_err().kind(), ucma::ErrorKind::ConnectionReset);
    });
}
