//! What runs both on the simulator and on devices.

pub mod cases;
pub mod churn;

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{PATIENCE, assert_offsets, mixed_pieces, offsets};
use ucma_transfer::{Block, Config, Endpoint, Listener, Memory, RailState, Request, Session};

/// One end of a session, in this process.
pub struct End {
    pub endpoint: Endpoint,
    pub session: Session,
}

impl End {
    /// A block of its own memory, with the [`offsets`] of `salt`.
    pub fn block(&self, salt: u64, len: usize) -> Block {
        let mut block = Memory::new(&self.endpoint, len.max(1)).unwrap().block(..len).unwrap();
        block.copy_from_slice(&offsets(salt, 0..len));
        block
    }

    #[track_caller]
    pub fn request(&self) -> Request {
        self.session.next_request_timeout(PATIENCE).unwrap().expect("the session is open")
    }

    /// Waits until exactly that many rails are up.
    #[track_caller]
    pub fn await_rails(&self, count: usize) {
        let started = Instant::now();
        while self.session.rails().iter().filter(|rail| rail.state == RailState::Up).count() != count {
            assert!(started.elapsed() < PATIENCE, "{count} should be up: {:#?}", self.session.rails());
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// A client and a server with these rails, which are all up.
pub fn connect(config: &Config, client: &[IpAddr], server: &[IpAddr]) -> [End; 2] {
    let [near, far] =
        [client, server].map(|rails| Endpoint::with_config(config.clone().rails(rails.to_vec())).unwrap());
    let listener = Listener::bind(&far, (server[0], 0)).unwrap();
    let session = Session::connect(&near, listener.local_addr()).unwrap();
    let ends = [
        End { endpoint: near, session },
        End { endpoint: far, session: listener.accept_timeout(PATIENCE).unwrap() },
    ];
    ends.iter().for_each(|end| end.await_rails(client.len()));
    ends
}

/// Sends `len` bytes, and checks them.
#[track_caller]
pub fn send_checked(from: &End, to: &End, len: usize) {
    let sending = from.session.send(b"checked", vec![from.block(1, len)]);
    let blocks = to.request().receive(vec![to.block(2, len)]).wait().unwrap();
    assert_offsets(1, 0, &blocks[0]);
    sending.wait().unwrap();
}

pub fn fill(blocks: &mut [Block], bytes: &[u8]) {
    let mut rest = bytes;
    for block in blocks {
        let part = rest.split_off(..block.len()).unwrap();
        block.copy_from_slice(part);
    }
}

pub fn gather(blocks: &[Block]) -> Vec<u8> {
    blocks.iter().map(|block| &block[..]).collect::<Vec<_>>().concat()
}

/// `len` bytes of `memory` from `start`, in pieces of mixed sizes and in a shuffled order.
pub fn scatter(
    rng: &mut testkit::Rng,
    memory: &Memory,
    start: usize,
    len: usize,
    longest: usize,
) -> Vec<Block> {
    let mut pieces = mixed_pieces(rng, len, longest);
    rng.shuffle(&mut pieces);
    pieces.into_iter().map(|piece| memory.block(start + piece.start..start + piece.end).unwrap()).collect()
}
