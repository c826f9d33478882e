//! Counters of connections and listeners.

use std::collections::HashSet;
use std::ops::AddAssign;
use std::sync::{Arc, Weak};

use slab::Slab;

use crate::cm::ReadDepths;
use crate::sync::Mutex;
use crate::verbs::ProtectionDomain;
use crate::{Address, Error, ErrorKind};

/// What a connection has moved, and what it holds now. Bytes are the caller's, without the protocol's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The messages that were queued whole.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// The messages that have arrived whole, whether or not the program has taken them.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// The bytes of the RDMA writes that this end has posted.
    pub bytes_written: u64,
    /// The bytes of the RDMA reads that this end has posted.
    pub bytes_read: u64,
    /// How often sending has stopped because the peer had no receive buffer free.
    pub credit_waits: u64,
    /// The sends that are not known to have arrived, and the operations and batches that are unfinished.
    pub work_in_flight: usize,
    /// The messages that wait for the program.
    pub unread_messages: usize,
    /// The [locked bytes](ProtectionDomain::locked_bytes) of its protection domain, with your own memory in it.
    /// An adapter may lock its queues as well, which this leaves out.
    pub locked_bytes: usize,
}

impl AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.bytes_written += other.bytes_written;
        self.bytes_read += other.bytes_read;
        self.credit_waits += other.credit_waits;
        self.work_in_flight += other.work_in_flight;
        self.unread_messages += other.unread_messages;
        self.locked_bytes += other.locked_bytes;
    }
}

/// What the handshake and the device allow one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionLimits {
    /// The longest message that the peer takes. A [plain](super::Protocol::Plain) peer tells neither this nor the next two.
    pub max_message_size: Option<usize>,
    /// The longest that fits one of its receive buffers, and so travels as one send.
    pub peer_buffer_size: Option<usize>,
    /// How many sends may be on their way before the peer has to free a buffer.
    pub window: Option<u16>,
    /// The longest message that travels inside its request.
    pub max_inline: usize,
    /// How many sends, writes and reads may be in flight.
    pub queue_depth: u32,
    /// How many of those may be reads, at this end and at the peer.
    pub read_depths: ReadDepths,
}

/// What a listener has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenerStats {
    /// The clients that have asked to connect. Those that are neither accepted nor pending were rejected, or left.
    pub requests: u64,
    /// Those that wait for the program to take them.
    pub pending: usize,
    /// Those that were accepted.
    pub accepted: u64,
    /// Those of them that are not yet closed.
    pub open: usize,
    /// Those that the listener itself has turned away.
    pub rejected: Rejections,
    /// The sum over all accepted connections, open or closed. A shared protection domain counts once.
    pub connections: Stats,
}

/// How many clients a listener has turned away, by cause. The feature `tracing` logs each with its reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejections {
    /// Locked memory, descriptors or the device's objects had run out.
    pub exhausted: u64,
    /// More than [`max_pending`](super::Config::max_pending) were waiting.
    pub overloaded: u64,
    /// The client did not suit the listener's settings, or those did not suit its device.
    pub unsuitable: u64,
    /// The client or its device was gone before the answer, or the handshake failed in another way.
    pub failed: u64,
}

/// A connection, as its listener's statistics see it.
pub trait Counted: Send + Sync {
    /// Its counters, less the locked bytes, and the domain that has those.
    fn count(&self) -> (Stats, &ProtectionDomain);
}

/// What has become of one listener's clients.
#[derive(Default)]
pub struct Accepted(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    count: u64,
    open: Slab<Weak<dyn Counted>>,
    closed: Stats,
    rejected: Rejections,
}

/// A connection's place among them.
pub struct Entry(Arc<Accepted>, usize);

impl Accepted {
    pub fn insert(self: Arc<Self>, connection: Weak<dyn Counted>) -> Entry {
        let mut totals = self.0.lock();
        totals.count += 1;
        let key = totals.open.insert(connection);
        drop(totals);
        Entry(self, key)
    }

    /// Counts a client that was turned away for this reason.
    #[cfg_attr(not(feature = "tracing"), expect(unused_variables))]
    pub fn count_rejection(&self, peer: Option<Address>, reason: &Error) {
        use ErrorKind::*;
        let mut totals = self.0.lock();
        let Rejections { exhausted, overloaded, unsuitable, failed } = &mut totals.rejected;
        *match reason.kind() {
            ResourceExhausted => exhausted,
            QueueFull => overloaded,
            InvalidInput | NotInstalled | PermissionDenied | Protocol | TooLarge | Unsupported => unsuitable,
            _ => failed,
        } += 1;
        drop(totals);
        #[cfg(feature = "tracing")]
        super::reactor::isolate(|| {
            let peer = peer.map(tracing::field::display);
            tracing::warn!(target: "ucma", peer, kind = ?reason.kind(), cause = %reason.cause(), "a client was rejected");
        });
    }

    pub fn sum(&self) -> ListenerStats {
        let totals = self.0.lock();
        let open: Vec<_> = totals.open.iter().filter_map(|(_, connection)| connection.upgrade()).collect();
        let (accepted, rejected, mut connections) = (totals.count, totals.rejected, totals.closed);
        drop(totals);

        let mut domains = HashSet::new();
        for connection in &open {
            let (stats, pd) = connection.count();
            let locked_bytes = if domains.insert(pd.id()) { pd.locked_bytes() } else { 0 };
            connections += Stats { locked_bytes, ..stats };
        }
        ListenerStats { accepted, open: open.len(), rejected, connections, ..ListenerStats::default() }
    }
}

impl Entry {
    /// Adds what the connection has moved to the listener's totals, for good.
    pub fn close(self, stats: Stats) {
        let mut totals = self.0.0.lock();
        totals.open.remove(self.1);
        totals.closed += Stats { work_in_flight: 0, unread_messages: 0, locked_bytes: 0, ..stats };
    }
}
