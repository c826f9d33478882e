//! What a connection asks of the protocol on it.

use crate::net::proto::lifecycle::End;
use crate::net::reactor::Interest;
use crate::net::stats::Stats;
use crate::verbs::ring::{Received, Rings};
use crate::verbs::{Buffer, Completion, Opcode};
use crate::{Error, Result};

/// What travels over a connection. Every call is made under the connection's lock.
///
/// An [`Interest`] says whom a change concerns. An error ends the connection.
pub trait Traffic: Send + Sized + 'static {
    /// Whether the protocol itself needs the peer to write to this end.
    const IS_WRITTEN_TO: bool;

    /// From now on it may post to the send queue.
    fn start_sending(&mut self, rings: &mut Rings);

    fn on_received(&mut self, received: Received<'_>) -> Result<Interest>;

    /// The ring's post with this tag has completed, and all before it.
    fn on_sent(&mut self, tag: u64) -> Interest;

    /// Work of a ring has failed. Gives what that means for the connection.
    fn on_failure(&mut self, opcode: Opcode, error: Error) -> Error;

    /// The caller's own work has succeeded or failed.
    fn on_work(&mut self, _completion: Completion) -> Interest {
        Interest::NONE
    }

    /// A probe has shown that all before this position has arrived.
    fn on_delivered(&mut self, position: u64);

    /// Posts what is due. It follows every other change, for as long as the connection lasts.
    fn advance(&mut self, rings: &mut Rings) -> Result<Interest>;

    /// Whether it has more to post as soon as a completion makes room, with no caller waiting to do that.
    fn has_backlog(&self) -> bool;

    /// Comes ten times a second while the connection is in use or [needs it](Self::needs_ticks).
    fn tick(&mut self, _rings: &mut Rings) -> Result<()> {
        Ok(())
    }

    fn needs_ticks(&self) -> bool {
        false
    }

    /// Says goodbye, after all that was sent.
    fn finish(&mut self, rings: &mut Rings);

    fn progress(&self) -> Progress;

    fn stats(&self) -> Stats {
        Stats::default()
    }

    /// After the end, whether something failed that the caller was told is on its way, or has not asked about.
    fn has_lost_data(&self) -> bool;

    /// The error for an end that the peer caused without a fault, or that it may have.
    fn explain(&self, end: &End) -> Option<Error>;

    /// The queue pair has stopped, with `posted` of the caller's buffers still on it.
    fn release(&mut self, posted: Vec<Buffer>);
}

/// Positions in all that this end sends, writes and reads, in order. Like TCP's, they count bytes and one for the end.
///
/// Flush, close and "was anything lost" all compare `delivered` with `sent`.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub sent: u64,
    /// Up to here all is posted and no completion is awaited, so only a probe can tell more.
    pub settled: u64,
    /// Up to here all is known to have arrived.
    pub delivered: u64,
    /// The end of the latest data of which a call has said that it is on its way.
    pub promised: u64,
    /// Whether the peer has closed first, and is to disconnect first.
    pub is_peers_turn: bool,
}
