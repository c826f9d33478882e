//! A queue pair's states, and what may be posted in each.

use std::collections::VecDeque;

use libc::{EINVAL, ENOMEM, EOPNOTSUPP};
use ucma::internal::abi::Errno;
use ucma::internal::sys::*;
use ucma_sim_kernel::Name;

use super::memory::total_len;
use super::packet::{Address, Flow, Operation};
use super::queues::{Completion, Receives, Subject};
use crate::adapter::Adapter;

// The attributes that each move needs.
const TO_INIT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
const TO_RTR: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
const TO_RTS: u32 =
    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

pub struct QueuePair {
    pub subject: Subject,
    pub address: Address,
    pub adapter: Adapter,
    pub domain: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub shared_queue: Option<u32>,
    pub receives: Receives,
    /// Its state, its sizes, and all that it was given.
    pub attributes: ibv_qp_attr,
    /// Counted, so that the timers of an earlier connection are not taken for this one's.
    pub resets: u32,
    pub peer_device: Option<usize>,
    /// On iWARP, the id whose connection it has.
    pub id: Option<Name>,
    /// Work is numbered as it is posted. A place stays taken until a completion at or after it is polled.
    pub posted: u64,
    pub freed: u64,
    pub requester: Requester,
    pub responder: Responder,
}

/// The work of a send queue that has not completed.
#[derive(Default)]
pub struct Requester {
    pub queue: VecDeque<Work>,
    /// The device has noticed the work before this number.
    pub noticed: u64,
    /// How many at its front have gone out, and how many of those await data.
    pub begun: usize,
    pub reads: u8,
    /// Requests that TCP has yet to see acknowledged. They may have completed.
    pub unacknowledged: u32,
    /// It waits out "receiver not ready".
    pub is_resting: bool,
    /// Counts the answers that were news, so that a timeout can tell whether any came.
    pub answers: u64,
    pub is_timed: bool,
    pub timeouts: u8,
    pub refusals: u8,
}

impl Requester {
    pub fn pop(&mut self) -> Option<Work> {
        let work = self.queue.pop_front()?;
        if self.begun > 0 {
            self.begun -= 1;
            self.reads -= u8::from(work.operation.fetches());
        }
        Some(work)
    }

    /// RoCE sends all again, from the oldest work on.
    pub fn rewind(&mut self) {
        (self.begun, self.reads) = (0, 0);
    }
}

/// What a queue pair remembers of its peer's requests.
#[derive(Default)]
pub struct Responder {
    /// The number of the next one.
    pub expected: u64,
    /// The peer has been told to go back to that.
    pub has_asked: bool,
    /// The last answers to atomics, which a duplicate must not repeat.
    pub atomics: VecDeque<(u64, Vec<u8>)>,
}

pub struct Work {
    pub number: u64,
    pub wr_id: u64,
    pub operation: Operation,
    pub ranges: Vec<ibv_sge>,
    pub inline: Option<Vec<u8>>,
}

impl Work {
    pub fn completion(&self, qp: u32, status: ibv_wc_status) -> Completion {
        let mut completion = Completion::new(qp, self.wr_id, status);
        completion.frees_up_to = Some(self.number + 1);
        // Of failed work, devices report no more than that.
        if status == IBV_WC_SUCCESS {
            completion.raw.byte_len = self.operation.remote.length;
            completion.raw.opcode = match self.operation.opcode {
                IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => IBV_WC_SEND,
                IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
                IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
                IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
                _ => IBV_WC_RDMA_WRITE,
            };
        }
        completion
    }
}

impl QueuePair {
    pub fn state(&self) -> ibv_qp_state {
        self.attributes.qp_state
    }

    /// The way of its requests.
    pub fn flow(&self) -> Option<Flow> {
        let to = Address { device: self.peer_device?, qp: self.attributes.dest_qp_num };
        Some(Flow { from: self.address, to, psn: self.attributes.sq_psn })
    }

    pub fn takes_requests(&self, flow: Flow) -> bool {
        let expected = self.flow().map(|own| Flow { psn: self.attributes.rq_psn, ..own.reversed() });
        matches!(self.state(), IBV_QPS_RTR | IBV_QPS_RTS) && expected == Some(flow)
    }

    pub fn takes_answers(&self, flow: Flow) -> bool {
        self.state() == IBV_QPS_RTS && self.flow() == Some(flow.reversed())
    }

    /// The work that is to go out now, unless it has to wait for reads.
    pub fn next_to_send(&self) -> Option<&Work> {
        let requester = &self.requester;
        let work = requester.queue.get(requester.begun).filter(|work| work.number < requester.noticed)?;
        let is_fenced = work.operation.flags & IBV_SEND_FENCE != 0;
        let is_too_deep = work.operation.fetches() && requester.reads >= self.attributes.max_rd_atomic;
        let must_wait = requester.is_resting || requester.reads > 0 && (is_fenced || is_too_deep);
        (!must_wait).then_some(work)
    }

    pub fn check_move(&self, state: ibv_qp_state, given: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        let needed = match (self.state(), state) {
            (_, IBV_QPS_RESET | IBV_QPS_ERR) => 0,
            (_, IBV_QPS_SQD) => return Err(EOPNOTSUPP),
            (from, to) if self.adapter.is_iwarp && from <= to && to <= IBV_QPS_RTS => 0,
            (IBV_QPS_RESET, IBV_QPS_INIT) => TO_INIT,
            (IBV_QPS_INIT, IBV_QPS_RTR) => TO_RTR,
            (IBV_QPS_RTR, IBV_QPS_RTS) => TO_RTS,
            (IBV_QPS_INIT, IBV_QPS_INIT) | (IBV_QPS_RTS, IBV_QPS_RTS) => 0,
            _ => return Err(EINVAL),
        };
        let is_too_deep = |bit, depth| mask & bit != 0 && depth > self.adapter.read_depth;
        let is_valid = mask & needed == needed
            && !is_too_deep(IBV_QP_MAX_QP_RD_ATOMIC, given.max_rd_atomic)
            && !is_too_deep(IBV_QP_MAX_DEST_RD_ATOMIC, given.max_dest_rd_atomic);
        if is_valid { Ok(()) } else { Err(EINVAL) }
    }

    pub fn check_work(&self, work: &Work) -> Result<(), Errno> {
        let (operation, sizes) = (&work.operation, &self.attributes.cap);
        let is_supported = operation.opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD
            && (self.adapter.has_atomics || !operation.is_atomic())
            && !(self.adapter.is_iwarp && operation.has_immediate());
        let most_ranges = match operation.opcode {
            IBV_WR_RDMA_READ => sizes.max_send_sge.min(self.adapter.read_ranges),
            _ => sizes.max_send_sge,
        };
        let is_valid = self.state() >= IBV_QPS_RTS
            && work.ranges.len() <= most_ranges as usize
            && work.inline.as_ref().is_none_or(|bytes| bytes.len() <= sizes.max_inline_data as usize)
            && (!operation.is_atomic() || total_len(&work.ranges) == size_of::<u64>());
        match (is_supported, is_valid) {
            (false, _) => Err(EOPNOTSUPP),
            (_, false) => Err(EINVAL),
            _ if self.posted - self.freed >= sizes.max_send_wr.into() => Err(ENOMEM),
            _ => Ok(()),
        }
    }
}
