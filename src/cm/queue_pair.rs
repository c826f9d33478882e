//! What the connection manager needs from a queue pair.

use std::io;

use super::QpAttributes;

/// A queue pair that the connection manager can drive, from this crate or any other.
///
/// Calls take it by reference: `&qp` for this crate's, `&mut qp` for any.
pub trait QueuePair {
    /// The queue pair's number.
    fn number(&self) -> u32;

    /// Applies the attributes that their mask selects, as `ibv_modify_qp` does.
    fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()>;

    /// Whether it takes its receives from a shared receive queue.
    fn has_shared_receive_queue(&self) -> bool {
        false
    }

    /// Whether it was already moved to [`ReadyToSend`](super::QpState::ReadyToSend). A datagram queue
    /// pair that says so is left as it is, and so can serve many lookups.
    fn is_ready_to_send(&self) -> bool {
        false
    }

    /// The most that its device allows. Requested depths are lowered to these.
    fn max_read_depths(&self) -> ReadDepths {
        ReadDepths::new(u8::MAX, u8::MAX)
    }

    /// The vendor options that it offers, as `ibv_query_ece` gives them, if the device has any.
    fn ece(&self) -> Option<Ece> {
        None
    }

    /// Takes the peer's vendor options, as `ibv_set_ece` does. Only called if [`ece`](Self::ece)
    /// gives a value, and before the move to [`ReadyToReceive`](super::QpState::ReadyToReceive).
    fn set_ece(&mut self, peer: Ece) -> io::Result<()> {
        let _ = peer;
        Ok(())
    }
}

impl<Q: QueuePair + ?Sized> QueuePair for &mut Q {
    fn number(&self) -> u32 {
        (**self).number()
    }

    fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()> {
        (**self).modify(attributes)
    }

    fn has_shared_receive_queue(&self) -> bool {
        (**self).has_shared_receive_queue()
    }

    fn is_ready_to_send(&self) -> bool {
        (**self).is_ready_to_send()
    }

    fn max_read_depths(&self) -> ReadDepths {
        (**self).max_read_depths()
    }

    fn ece(&self) -> Option<Ece> {
        (**self).ece()
    }

    fn set_ece(&mut self, peer: Ece) -> io::Result<()> {
        (**self).set_ece(peer)
    }
}

/// How many RDMA reads and atomics may be in flight on a connection, seen from this end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ReadDepths {
    /// Those that this end issues.
    #[doc(alias = "initiator_depth", alias = "max_rd_atomic")]
    pub initiator: u8,
    /// Those that this end serves.
    #[doc(alias = "responder_resources", alias = "max_dest_rd_atomic")]
    pub responder: u8,
}

impl ReadDepths {
    /// Depths for issuing and for serving.
    pub const fn new(initiator: u8, responder: u8) -> Self {
        Self { initiator, responder }
    }

    pub(crate) fn at_most(self, limit: Self) -> Self {
        Self::new(self.initiator.min(limit.initiator), self.responder.min(limit.responder))
    }
}

/// Enhanced connection establishment: options that two devices of one vendor agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Ece {
    /// The vendor's IEEE number. Its low 24 bits are transmitted.
    pub vendor_id: u32,
    /// Bits whose meaning the vendor defines.
    pub options: u32,
}

impl Ece {
    /// The given vendor's options.
    pub const fn new(vendor_id: u32, options: u32) -> Self {
        Self { vendor_id, options }
    }
}
