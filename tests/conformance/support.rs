//! The steps that most tests begin with.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use testkit::PATIENCE;
use ucma::cm::{Event, EventChannel, EventKind, Identifier, Params, PortSpace, Request};
use ucma::{Address, Error, ErrorKind};

pub fn channel() -> EventChannel {
    EventChannel::open().unwrap()
}

/// The next event, which must be of this kind.
#[track_caller]
pub fn expect(channel: &EventChannel, kind: EventKind) -> Event {
    channel.next_timeout(PATIENCE).unwrap().require(kind).unwrap()
}

/// The failure that the next event, which must be of this kind, reports.
#[track_caller]
pub fn expect_failure(channel: &EventChannel, kind: EventKind) -> Error {
    expect(channel, kind).error().unwrap()
}

#[track_caller]
pub fn assert_no_event(channel: &EventChannel) {
    let event = channel.try_next().unwrap();
    assert!(event.is_none(), "{event:?}");
}

/// Checks an error's kind, and that its message has each of `words`.
#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    let message = error.to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

#[track_caller]
pub fn assert_fails(outcome: ucma::Result<impl Debug>, kind: ErrorKind, words: &[&str]) {
    assert_says(&outcome.unwrap_err(), kind, words);
}

/// Private data without the zeros that InfiniBand and RoCE pad it with.
pub fn unpadded(data: &[u8]) -> &[u8] {
    &data[..data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

/// Bytes that are never zero, and differ from their neighbours.
pub fn pattern(length: usize) -> Vec<u8> {
    (1..=u8::MAX).cycle().take(length).collect()
}

/// A number for a handshake with no queue pair behind it, which RoCE allows. Two live connections
/// must not share one.
pub fn phantom_qp() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0x80_0000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Waits until the channel's descriptor is readable.
#[track_caller]
pub fn wait_readable(channel: &EventChannel) {
    assert!(is_readable(channel, PATIENCE.as_millis() as u16), "no event came");
}

pub fn is_readable(channel: &EventChannel, milliseconds: u16) -> bool {
    use nix::poll::{PollFd, PollFlags, poll};
    use std::os::fd::AsFd;
    poll(&mut [PollFd::new(channel.as_fd(), PollFlags::POLLIN)], milliseconds).unwrap() == 1
}

/// An id on `channel` whose address is resolved.
#[track_caller]
pub fn resolved(channel: &EventChannel, space: PortSpace, peer: impl Into<Address>) -> Identifier {
    let id = channel.id_builder(space).resolve_addr(None, peer, PATIENCE).unwrap();
    expect(channel, EventKind::AddressResolved);
    id
}

#[track_caller]
pub fn route(channel: &EventChannel, id: &Identifier) {
    id.resolve_route(PATIENCE).unwrap();
    expect(channel, EventKind::RouteResolved);
}

/// A listener with a channel of its own.
#[derive(Debug)]
pub struct Server {
    pub channel: EventChannel,
    pub listener: Identifier,
    pub address: SocketAddr,
}

impl Server {
    #[track_caller]
    pub fn new(address: SocketAddr) -> Self {
        Self::in_space(PortSpace::Tcp, address)
    }

    #[track_caller]
    pub fn in_space(space: PortSpace, address: SocketAddr) -> Self {
        let channel = channel();
        let listener = channel.create_id(space).unwrap();
        Self::listening(channel, listener, address)
    }

    #[track_caller]
    pub fn listening(channel: EventChannel, listener: Identifier, address: SocketAddr) -> Self {
        listener.bind(address).unwrap();
        listener.listen(0).unwrap();
        let address = listener.local_addr().unwrap().as_socket_addr().unwrap();
        Self { channel, listener, address }
    }

    #[track_caller]
    pub fn request(&self) -> Request {
        expect(&self.channel, EventKind::ConnectRequest).into_request().unwrap()
    }
}

/// An id whose route is resolved, with a channel of its own.
#[derive(Debug)]
pub struct Client {
    pub channel: EventChannel,
    pub id: Identifier,
}

impl Client {
    #[track_caller]
    pub fn new(server: SocketAddr) -> Self {
        Self::in_space(PortSpace::Tcp, server)
    }

    #[track_caller]
    pub fn in_space(space: PortSpace, server: SocketAddr) -> Self {
        let channel = channel();
        let id = resolved(&channel, space, server);
        route(&channel, &id);
        Self { channel, id }
    }

    /// A RoCE client that has sent its request, with no queue pair.
    #[track_caller]
    pub fn phantom(server: SocketAddr) -> Self {
        let client = Self::new(server);
        client.id.connect_manual(phantom_qp(), &Params::new()).unwrap();
        client
    }
}

/// A change to the guest that is undone when this is dropped, after a failure too.
#[derive(Debug)]
#[must_use]
pub struct Change(String);

impl Change {
    #[track_caller]
    pub fn new(script: &str, undo: &str) -> Self {
        testkit::require_guest();
        let change = Self(undo.to_owned());
        testkit::shell(script);
        change
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let status = std::process::Command::new("sh").args(["-c", &self.0]).status();
        assert!(std::thread::panicking() || status.unwrap().success(), "cannot run {}", self.0);
    }
}
