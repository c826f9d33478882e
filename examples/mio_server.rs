//! An echo server that serves all its clients from one `mio` loop: `mio_server 0.0.0.0:7471`.

use std::collections::HashMap;
use std::error::Error;
use std::os::fd::{AsRawFd, BorrowedFd};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use ucma::ErrorKind;
use ucma::net::{Connection, Listener, Message};

struct Client {
    connection: Connection,
    /// A reply for which there was no room.
    unsent: Option<Message>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let listener = Listener::bind(std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into()))?;
    println!("listening on {}", listener.local_addr());

    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    let listening = register(&poll, listener.poll_fd()?)?;
    let mut clients = HashMap::new();
    loop {
        poll.poll(&mut events, None)?;
        for token in events.iter().map(|event| event.token()) {
            if token == listening {
                while let Some(connection) = listener.try_accept()? {
                    let token = register(&poll, connection.poll_fd()?)?;
                    clients.insert(token, Client { connection, unsent: None });
                }
            } else if let Some(Err(end)) = clients.get_mut(&token).map(Client::echo) {
                if end.kind() != ErrorKind::Disconnected {
                    eprintln!("{end}");
                }
                poll.registry().deregister(&mut SourceFd(&token.0.try_into()?))?;
                clients.remove(&token);
            }
        }
    }
}

/// A descriptor's number serves as its token.
fn register(poll: &Poll, fd: BorrowedFd<'_>) -> Result<Token, Box<dyn Error>> {
    let token = Token(fd.as_raw_fd().try_into()?);
    poll.registry().register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)?;
    Ok(token)
}

impl Client {
    /// Goes on until a call would have to wait.
    fn echo(&mut self) -> ucma::Result<()> {
        while let Some(message) =
            self.unsent.take().map_or_else(|| self.connection.try_recv(), |old| Ok(Some(old)))?
        {
            match self.connection.try_send(&message) {
                Err(error) if error.kind() == ErrorKind::QueueFull => {
                    self.unsent = Some(message);
                    break;
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
