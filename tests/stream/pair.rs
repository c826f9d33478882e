//! What the tests share.

use std::io::{self, Read};

use testkit::{Fabric, PATIENCE, Rng};
use ucma::net::{Config, Stream, StreamListener};

/// The defaults, with deadlines that suit a busy machine and still end a hung test.
pub fn config() -> Config {
    Config::new().io_timeout(PATIENCE).connect_timeout(PATIENCE).close_timeout(PATIENCE)
}

/// A client and its server.
pub fn pair(fabric: Fabric) -> (Stream, Stream) {
    pair_with(fabric, &config())
}

pub fn pair_with(fabric: Fabric, config: &Config) -> (Stream, Stream) {
    let listener = StreamListener::bind_with(fabric.v4(0), config).unwrap();
    let client = Stream::connect_with(listener.local_addr(), config).unwrap();
    (client, listener.accept_timeout(PATIENCE).unwrap())
}

pub fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// All that can be read, and how the stream then ended.
pub fn read_out(mut stream: impl Read) -> (Vec<u8>, Result<(), io::ErrorKind>) {
    let mut bytes = Vec::new();
    let end = stream.read_to_end(&mut bytes).map(drop).map_err(|error| error.kind());
    (bytes, end)
}

/// Fails unless the stream holds exactly `expected`, and then ends in good order.
#[track_caller]
pub fn assert_delivers(stream: impl Read, expected: &[u8]) {
    let (bytes, end) = read_out(stream);
    assert_eq!((bytes.len(), end), (expected.len(), Ok(())));
    assert!(bytes == expected, "wrong bytes arrived");
}

/// Fails unless a write failed because the stream was closed. One that races the close is reset, as with TCP.
#[track_caller]
pub fn assert_closed(error: &io::Error) {
    assert!(matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset), "{error}");
}
