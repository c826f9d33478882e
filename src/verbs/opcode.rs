//! The kinds of work.

/// The kind of work that completed. Unlike C's, it is also valid when the work failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_opcode")]
pub enum Opcode {
    /// A send.
    Send = 0,
    /// An RDMA write.
    Write = 1,
    /// An RDMA read.
    Read = 2,
    /// An atomic compare and swap.
    CompareSwap = 3,
    /// An atomic fetch and add.
    FetchAdd = 4,
    /// A receive.
    Receive = 128,
    /// A receive that the peer's write with immediate data took. Its own memory is untouched.
    ReceiveWrite = 129,
}

impl Opcode {
    /// The value of `enum ibv_wc_opcode`.
    pub fn as_raw(self) -> u32 {
        self as u32
    }

    /// Whether the work came from a receive queue.
    #[inline]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveWrite)
    }

    /// Whether the device writes the work's local memory.
    #[inline]
    pub(super) fn fills(self) -> bool {
        !matches!(self, Self::Send | Self::Write)
    }

    #[inline]
    pub(crate) fn operation(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Write => "write the peer's memory",
            Self::Read => "read the peer's memory",
            Self::CompareSwap | Self::FetchAdd => "change the peer's memory atomically",
            Self::Receive | Self::ReceiveWrite => "receive",
        }
    }
}
