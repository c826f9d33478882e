//! Listeners and sessions with `async` calls.
//!
//! The endpoint's own threads do the I/O, so these need no feature, and work on any other runtime too. Every future is
//! `Send` and cancel-safe. A [`Transfer`] is itself a future.
//!
//! ```no_run
//! # async fn f(endpoint: ucma_transfer::Endpoint, blocks: Vec<ucma_transfer::Block>) -> ucma::Result<()> {
//! let session = ucma_transfer::tokio::Session::connect(&endpoint, "prefill-1:7471").await?;
//! let blocks = session.fetch(b"request 17", blocks).await?;
//! session.close().await
//! # }
//! ```

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use ucma::Result;
use ucma::cm::Key;
use ucma::net::{Lookup, ToAddresses};

use crate::endpoint::Endpoint;
use crate::engine::{SessionRef, accept, dial};
use crate::memory::Block;
use crate::proto::{Direction, RailStats};
use crate::signal::{Signal, Waiters, spawn};
use crate::transfer::{Request, Transfer};

/// The `async` twin of [`crate::Listener`].
pub struct Listener {
    endpoint: Endpoint,
    key: Key,
    local: SocketAddr,
}

impl Listener {
    /// See [`crate::Listener::bind`].
    pub fn bind<A: ToAddresses>(
        endpoint: &Endpoint,
        address: A,
    ) -> impl Future<Output = Result<Self>> + use<A> {
        let (endpoint, lookup) = (endpoint.clone(), Lookup::new(address));
        async move {
            let (lookup, found) = (lookup?, Signal::new(None));
            let signal = Arc::clone(&found);
            spawn("ucma-lookup", move || {
                let mut waiters = Waiters::default();
                signal.set(lookup.resolve(), &mut waiters);
                waiters.wake();
            })?;
            Self::at(endpoint, &poll_fn(|cx| found.poll(cx)).await?)
        }
    }

    pub(crate) fn at(endpoint: Endpoint, addresses: &[ucma::Address]) -> Result<Self> {
        accept::listen(endpoint.shared(), addresses).map(|(key, local)| Self { endpoint, key, local })
    }

    /// See [`crate::Listener::accept`].
    pub async fn accept(&self) -> Result<Session> {
        let shared = self.endpoint.shared();
        let (number, peer) = poll_fn(|cx| shared.with(|engine| engine.poll_accept(self.key, cx))?).await?;
        let session = SessionRef { shared: Arc::clone(shared), number };
        Ok(Session { held: Held { session, _endpoint: self.endpoint.clone() }, peer })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _id = self.endpoint.shared().with(|engine| engine.stop_listening(self.key));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local", &self.local).finish()
    }
}

/// The `async` twin of [`crate::Session`].
///
/// Dropping it closes it in the background. Await [`close`](Self::close) before the process exits, or the peer may
/// never hear that its last transfer has succeeded.
pub struct Session {
    held: Held,
    peer: SocketAddr,
}

/// Keeps a session open, or its first dial going.
struct Held {
    session: SessionRef,
    _endpoint: Endpoint,
}

impl Session {
    /// See [`crate::Session::connect`].
    pub fn connect<A: ToAddresses>(
        endpoint: &Endpoint,
        peer: A,
    ) -> impl Future<Output = Result<Self>> + use<A> {
        let (endpoint, lookup) = (endpoint.clone(), Lookup::new(peer));
        async move {
            let (session, dialled) = dial::connect(endpoint.shared(), lookup?)?;
            let held = Held { session, _endpoint: endpoint };
            let peer = poll_fn(|cx| dialled.poll(cx)).await?;
            poll_fn(|cx| {
                held.session.look(|peer| match peer.session.end() {
                    _ if peer.session.has_begun() => Poll::Ready(Ok(())),
                    Some(_) => Poll::Ready(peer.session.check_open("connect")),
                    None => peer.waiters.add(cx),
                })?
            })
            .await?;
            Ok(Self { held, peer })
        }
    }

    /// See [`crate::Session::send`].
    pub fn send<B: Borrow<Block> + Send + 'static>(&self, tag: &[u8], blocks: Vec<B>) -> Transfer<B> {
        Transfer::start(&self.held.session, Direction::Send, tag, blocks)
    }

    /// See [`crate::Session::fetch`].
    pub fn fetch(&self, tag: &[u8], blocks: Vec<Block>) -> Transfer {
        Transfer::start(&self.held.session, Direction::Receive, tag, blocks)
    }

    /// See [`crate::Session::next_request`].
    pub async fn next_request(&self) -> Result<Option<Request>> {
        let next = poll_fn(|cx| {
            self.held.session.look(|peer| {
                match (peer.session.transfers.next_request(), peer.session.end()) {
                    (None, None) => peer.waiters.add(cx),
                    (None, Some(end)) => Poll::Ready(end.clone().map(|()| None)),
                    (request, _) => Poll::Ready(Ok(request)),
                }
            })?
        });
        Ok(next.await?.map(|announcement| Request::new(self.held.session.clone(), announcement)))
    }

    /// See [`crate::Session::close`].
    pub async fn close(&self) -> Result<()> {
        self.held.session.with(|peer, now| peer.session.close(now))?;
        poll_fn(|cx| {
            self.held
                .session
                .look(|peer| peer.session.end().cloned().map_or_else(|| peer.waiters.add(cx), Poll::Ready))?
        })
        .await
    }

    /// See [`crate::Session::rails`].
    pub fn rails(&self) -> Vec<RailStats> {
        self.held.session.look(|peer| peer.session.stats()).unwrap_or_default()
    }

    /// The peer's end of the first connection.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.session.shared.with(|engine| engine.release(self.session.number));
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("peer", &self.peer).finish_non_exhaustive()
    }
}
