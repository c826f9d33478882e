//! What a client asks for, and the listener's reply. Both travel as private data.

use std::time::Duration;

use clap::ValueEnum;
use ucma::net::Config;
use ucma::verbs::RemoteRegion;

use crate::failure::{Exit, Failure, Result};
use crate::units::MAX_SIZE;

/// Ends in the version. Bytes after the known fields are ignored, so fields can be added without a new one.
const MAGIC: &[u8] = b"ucma-bench1";

/// The rounds of `pattern` that the listener's memory starts with, and that a client writes over it.
pub const LISTENER_PATTERN: u64 = 0;
pub const CLIENT_PATTERN: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Test {
    /// Connections made and closed per second, and the time of each step
    Setup = 1,
    /// The round trip of a message
    Latency = 2,
    /// The bandwidth of RDMA writes to the listener
    Write = 3,
    /// The bandwidth of RDMA reads from the listener
    Read = 4,
}

impl Test {
    pub fn name(self) -> &'static str {
        match self {
            Self::Setup => "setup",
            Self::Latency => "latency",
            Self::Write => "write",
            Self::Read => "read",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub test: Test,
    pub size: usize,
    pub busy_poll: bool,
    /// One of the set-up test's many connections, which the listener does not report.
    pub is_repeat: bool,
}

impl Request {
    pub fn encode(self) -> Vec<u8> {
        let choices = [self.test as u8, self.busy_poll.into(), self.is_repeat.into()];
        [MAGIC, &choices, &(self.size as u32).to_be_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let decode = || {
            let (&[test, busy_poll, is_repeat], rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let test = *Test::value_variants().iter().find(|known| **known as u8 == test)?;
            let size = u32::from_be_bytes(*rest.first_chunk()?) as usize;
            let request = Self { test, size, busy_poll: busy_poll != 0, is_repeat: is_repeat != 0 };
            (1..=MAX_SIZE).contains(&size).then_some(request)
        };
        decode().ok_or_else(|| {
            Failure::new(Exit::Data, "ucma bench listens here, and does not know this request")
        })
    }

    /// The settings that both ends need for it. The set-up test keeps the library's default queues.
    pub fn configure(self, config: Config) -> Config {
        let spin = if self.busy_poll { Duration::from_millis(100) } else { Duration::ZERO };
        match self.test {
            Test::Setup => config,
            Test::Latency => config.receive_buffers(2, self.size).busy_poll(spin),
            Test::Write | Test::Read => config.receive_buffers(1, 64).busy_poll(spin),
        }
    }
}

/// `memory` is what the client may write and read.
pub fn encode_reply(memory: Option<RemoteRegion>) -> Vec<u8> {
    [MAGIC, &memory.unwrap_or(RemoteRegion::new(0, 0, 0)).to_bytes()].concat()
}

pub fn decode_reply(bytes: &[u8]) -> Result<RemoteRegion> {
    let memory = bytes.strip_prefix(MAGIC).and_then(|rest| RemoteRegion::from_bytes(rest).ok());
    memory.ok_or_else(|| Failure::new(Exit::Data, "the peer is not `ucma bench --listen`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_padding_but_not_truncation_or_an_absurd_size() {
        let request = Request { test: Test::Read, size: 0x0102, busy_poll: true, is_repeat: false };
        let bytes = request.encode();
        assert_eq!(bytes, b"ucma-bench1\x04\x01\0\0\0\x01\x02");
        assert_eq!(Request::decode(&[&bytes[..], &[0; 38]].concat()).unwrap(), request);
        assert!((0..bytes.len()).all(|len| Request::decode(&bytes[..len]).is_err()));
        for size in [0, MAX_SIZE + 1] {
            assert!(Request::decode(&Request { size, ..request }.encode()).is_err());
        }
    }
}
