use ucma::net::{Connection, Listener};

fn main() -> ucma::Result<()> {
    let listener = Listener::bind("0.0.0.0:7471")?;
    loop {
        let connection = listener.accept()?;
        std::thread::spawn(move || echo(connection).inspect_err(|error| eprintln!("{error}")));
    }
}

fn echo(connection: Connection) -> ucma::Result<()> {
    while let Some(message) = connection.next_message()? {
        connection.send(&message)?;
    }
    connection.close()
}

#[test]
fn a_message_comes_back() {
    ucma_sim::run(|fabric| {
        fabric.host("server").spawn(main);
        let client = Connection::connect("server:7471").unwrap();
        client.send(b"hello").unwrap();
        assert_eq!(*client.recv().unwrap(), *b"hello");
    });
}
