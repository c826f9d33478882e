//! A peer that breaks the protocol, played by a plain `Connection`. `rsocket/wire.rs` has its bytes.

use std::io::{ErrorKind, Write};

use testkit::{Fabric, PATIENCE, Resources, eventually_eq, on_both};
use ucma::net::{Connection, Stream, StreamListener};
use ucma::verbs::{RemoteRegion, Work};

use crate::pair::{config, read_out};

on_both!(impossible_messages_end_the_stream, impossible_memory_ends_the_stream);

const HALF: u32 = 4096;
const CREDITS: u16 = 16;
const CREDIT: u32 = 4 << 29;
const MAPPED: u32 = 6 << 29;
const SHUTDOWN: u32 = 7 << 29 | 2;

struct Rogue {
    connection: Connection,
    is_iwarp: bool,
    targets: RemoteRegion,
    buffer: RemoteRegion,
}

/// Well-formed private data, which names memory that does not exist.
fn hello() -> Vec<u8> {
    let entry =
        |len: u32| [&0x1000_u64.to_be_bytes()[..], &0x7777_u32.to_be_bytes(), &len.to_be_bytes()].concat();
    let flags = cfg!(target_endian = "big").into();
    [&[1, flags][..], &CREDITS.to_be_bytes(), &[0; 4], &entry(2), &entry(HALF)].concat()
}

fn listen(fabric: Fabric) -> StreamListener {
    StreamListener::bind_with(fabric.v4(0), &config().stream_buffers(0, 2 * HALF as usize)).unwrap()
}

impl Rogue {
    fn connect(fabric: Fabric, listener: &StreamListener) -> (Self, Stream) {
        let connection =
            Connection::connect_with(listener.local_addr(), &config().private_data(hello())).unwrap();
        let region = |at: usize, len| {
            let entry = &connection.peer_private_data()[at..];
            let address = u64::from_be_bytes(entry[..8].try_into().unwrap());
            RemoteRegion::new(address, len, u32::from_be_bytes(entry[8..12].try_into().unwrap()))
        };
        let (targets, buffer) = (region(8, 32), region(24, HALF.into()));
        let rogue = Self { connection, is_iwarp: fabric.is_iwarp(), targets, buffer };
        (rogue, listener.accept_timeout(PATIENCE).unwrap())
    }

    /// The victim may have hung up already, so the outcome says nothing.
    fn tell(&self, message: u32) {
        let bytes = message.to_ne_bytes();
        let work =
            if self.is_iwarp { Work::send(&bytes) } else { Work::write((), self.buffer).immediate(message) };
        let _ = self.connection.start(work).map(|mut posted| posted.wait());
    }

    /// Fails unless the stream breaks like this, and the victim disconnects by itself.
    #[track_caller]
    fn assert_breaks(self, stream: Stream, kinds: &[ErrorKind], words: &str) {
        let (bytes, end) = read_out(&stream);
        assert!(
            bytes.is_empty() && kinds.iter().any(|&kind| end == Err(kind)),
            "{end:?}: {:?}",
            stream.error()
        );
        let error = stream.error().unwrap();
        assert!(error.to_string().contains(words), "{error}");
        assert_ne!(self.connection.recv().unwrap_err().kind(), ucma::ErrorKind::TimedOut);
    }
}

fn impossible_messages_end_the_stream(fabric: Fabric) {
    let listener = listen(fabric);
    let cases: [(&[u32], &str); 6] = [
        (&[HALF + 1], "put 4097 bytes where 4096 fit"),
        (&[0], "put 0 bytes"),
        (&[3 << 29], "unknown message"),
        (&[CREDIT | u32::from(CREDITS + 1)], "took our credits"),
        (&[MAPPED | 0xFFFF], "announced mapping 65535"),
        (&[SHUTDOWN, 1], "after ending the stream"),
    ];
    for (messages, words) in cases {
        let (rogue, stream) = Rogue::connect(fabric, &listener);
        messages.iter().for_each(|&message| rogue.tell(message));
        testkit::eventually("the stream breaks", || stream.error().is_some());
        rogue.assert_breaks(stream, &[ErrorKind::InvalidData], words);
    }

    let refused = Connection::connect_with(listener.local_addr(), &config().private_data([0xFF; 40]));
    assert_eq!(refused.unwrap_err().kind(), ucma::ErrorKind::Rejected);
    drop(listener);
    eventually_eq(Resources::current, Resources::default());
}

fn impossible_memory_ends_the_stream(fabric: Fabric) {
    let listener = listen(fabric);
    let broken = [ErrorKind::ConnectionReset, ErrorKind::InvalidData];

    // It offers a buffer that wraps around.
    let (rogue, stream) = Rogue::connect(fabric, &listener);
    rogue.connection.write(&[0xFF; 16], rogue.targets.slice(16..).unwrap()).unwrap();
    rogue.tell(CREDIT | u32::from(CREDITS));
    rogue.assert_breaks(stream, &[ErrorKind::InvalidData], "wraps around");

    // It writes beyond the receive region.
    let (rogue, stream) = Rogue::connect(fabric, &listener);
    let beyond = RemoteRegion::new(rogue.buffer.address() + (1 << 20), 8, rogue.buffer.key());
    let _ = rogue.connection.write(b"overstep", beyond);
    rogue.assert_breaks(stream, &broken, "cannot use the stream");

    // It sends a long message in place of 4 bytes.
    let (rogue, stream) = Rogue::connect(fabric, &listener);
    let _ = rogue.connection.send(&[0; 64]);
    rogue.assert_breaks(stream, &[ErrorKind::InvalidData], "in place of a message");

    // It has lied about its own buffer.
    let (rogue, mut stream) = Rogue::connect(fabric, &listener);
    stream.write_all(b"hello").unwrap();
    rogue.assert_breaks(stream, &broken, "cannot use the stream");
}
