//! What one device says to another, and asks of the world around it.

use std::time::Duration;

use ucma::internal::sys::*;
use ucma_sim_kernel::Name;

use super::memory::Bytes;
use crate::network::{Lane, Route};

pub enum Effect {
    Send(Route, Lane, Event),
    Set(Duration, Event),
    /// An iWARP queue pair has stopped, which ends the connection of this id.
    Break(Name),
}

pub enum Event {
    Packet(Packet),
    /// It counts only while its queue pair is ready to send, and has not been reset since.
    Timer {
        qp: u32,
        resets: u32,
        kind: Timer,
    },
    /// TCP gives up on what a closed socket still holds.
    Orphaned(Flow),
}

pub enum Timer {
    /// The device notices the work before this number.
    Doorbell(u64),
    /// With the count of answers when it was set.
    Timeout(u64),
    /// It has waited out "receiver not ready".
    Resume,
}

/// A queue pair, as the network knows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub device: usize,
    pub qp: u32,
}

/// One direction of a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub from: Address,
    pub to: Address,
    /// The requester's first sequence number, which tells this connection from others of the same queue pairs.
    pub psn: u32,
}

impl Flow {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub fn route(self) -> Route {
        (self.from.device, self.to.device)
    }
}

pub struct Packet {
    pub flow: Flow,
    /// Where it ends in TCP's stream of bytes. RoCE has none, and a bare acknowledgement is no part of it.
    pub stream_end: Option<u64>,
    /// The number of the work.
    pub number: u64,
    pub body: Body,
}

pub enum Body {
    Request(Request),
    Answer(Answer),
}

pub struct Request {
    pub operation: Operation,
    pub payload: Bytes,
    /// The requester's other reads and atomics in flight.
    pub other_reads: u8,
}

/// Each also acknowledges the sends and writes before its own.
pub enum Answer {
    Done,
    Fetched(Bytes),
    NotReady(Duration),
    /// Later work has come, and this has not.
    Missed,
    Failed(ibv_wc_status),
}

/// What the peer learns of a piece of work.
#[derive(Clone, Copy)]
pub struct Operation {
    pub opcode: ibv_wr_opcode,
    pub flags: u32,
    pub immediate: u32,
    /// The peer's memory, with its remote key.
    pub remote: ibv_sge,
    pub compare_add: u64,
    pub swap: u64,
}

impl Operation {
    pub fn is_atomic(&self) -> bool {
        matches!(self.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
    }

    /// Whether its answer has data.
    pub fn fetches(&self) -> bool {
        self.opcode == IBV_WR_RDMA_READ || self.is_atomic()
    }

    pub fn is_signalled(&self) -> bool {
        self.flags & IBV_SEND_SIGNALED != 0
    }

    pub fn has_immediate(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM)
    }
}
