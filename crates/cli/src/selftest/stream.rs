//! The scenario on streams.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use ucma::net::{Config, Connection, Stream, StreamListener};

use super::dialogue::{SIZES, any_port, ask_port, drain, reversed, tell};
use crate::failure::Result;
use crate::pattern;

/// More than a stream's buffers hold, so that they wrap.
const STREAM_LEN: usize = 320 << 10;

pub fn send(connection: &Connection, host: SocketAddr, config: &Config) -> Result {
    let mut stream = Stream::connect_with(ask_port(connection, host)?, config)?;

    let sent = pattern::generate(0, STREAM_LEN);
    let mut rest = &sent[..];
    for len in SIZES {
        let (piece, later) = rest.split_at(len);
        stream.write_all(piece)?;
        rest = later;
    }
    stream.write_all(rest)?;
    stream.shutdown(Shutdown::Write)?;

    pattern::check(&reversed(&sent), &read_to_end(&mut stream)?)?;
    stream.close()?;
    Ok(connection.close()?)
}

pub fn echo(connection: &Connection, config: &Config, timeout: Duration) -> Result {
    let listener = StreamListener::bind_with(any_port(connection)?, config)?;
    tell(connection, &listener.local_addr().port().to_be_bytes())?;

    let mut stream = listener.accept_timeout(timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    let received = read_to_end(&mut stream)?;
    stream.write_all(&reversed(&received))?;
    stream.close()?;
    drain(connection)
}

/// Takes a byte more than is due, and no more, whatever the peer sends.
fn read_to_end(stream: &mut Stream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(STREAM_LEN as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
