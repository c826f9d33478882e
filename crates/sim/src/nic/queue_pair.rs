//! A queue pair's states, and what may be posted in each.

use std::collections::VecDeque;
use std::mem;

use libc::{EINVAL, EIO, ENOMEM, EOPNOTSUPP};
use ucma::internal::abi::Errno;
use ucma::internal::sys::*;

use super::memory::total_len;
use super::queues::{Completion, Receive, Receives, Subject};
use crate::adapter::Adapter;
use crate::kernel::Name;
use crate::world::World;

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
    pub host: usize,
    pub adapter: Adapter,
    pub domain: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub shared_queue: Option<u32>,
    pub receives: Receives,
    /// Its state, its sizes, and all that it was given.
    pub attributes: ibv_qp_attr,
    /// Counts its resets, so that what an earlier connection sent is not taken for this one's.
    pub epoch: u32,
    pub peer_host: Option<usize>,
    /// On iWARP, the id whose connection it has.
    pub id: Option<Name>,
    /// Work is numbered as it is posted. A place stays taken until a completion at or after it is polled.
    pub posted: u64,
    pub freed: u64,
    pub requester: Requester,
}

/// The work of a send queue that has not completed.
#[derive(Default)]
pub struct Requester {
    pub queue: VecDeque<Work>,
    /// How many at its front have gone out, and how many of those await data.
    pub begun: usize,
    pub reads: u8,
    /// Requests that the peer has yet to acknowledge. On iWARP they may have completed.
    pub unanswered: u32,
    pub pace: Pace,
    /// Counts answers, so that a timeout can tell whether any came.
    pub answers: u64,
    pub is_timed: bool,
    pub timeouts: u8,
    pub refusals: u8,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Pace {
    #[default]
    Going,
    /// A refusal is on its way back.
    Halted,
    /// It waits out "receiver not ready".
    Resting,
}

pub struct Work {
    pub number: u64,
    pub wr_id: u64,
    pub operation: Operation,
    pub ranges: Vec<ibv_sge>,
    pub inline: Option<Vec<u8>>,
    pub is_done: bool,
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

    pub fn has_immediate(&self) -> bool {
        matches!(self.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM)
    }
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

    fn check_move(&self, state: ibv_qp_state, given: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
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

    fn check_work(&self, work: &Work) -> Result<(), Errno> {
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

impl World {
    pub(super) fn modify_queue_pair(
        &mut self,
        number: u32,
        given: &ibv_qp_attr,
        mask: u32,
    ) -> Result<(), Errno> {
        let qp = self.nic.queue_pairs.get_mut(&number).ok_or(EIO)?;
        let state = if mask & IBV_QP_STATE == 0 { qp.state() } else { given.qp_state };
        qp.check_move(state, given, mask)?;

        macro_rules! take {
            ($($bit:ident $field:ident),*) => {$(
                if mask & $bit != 0 {
                    qp.attributes.$field = given.$field;
                }
            )*};
        }
        take!(IBV_QP_ACCESS_FLAGS qp_access_flags, IBV_QP_PORT port_num, IBV_QP_AV ah_attr);
        take!(IBV_QP_PATH_MTU path_mtu, IBV_QP_DEST_QPN dest_qp_num, IBV_QP_MIN_RNR_TIMER min_rnr_timer);
        take!(IBV_QP_TIMEOUT timeout, IBV_QP_RETRY_CNT retry_cnt, IBV_QP_RNR_RETRY rnr_retry);
        take!(IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic);
        if mask & IBV_QP_AV != 0 {
            // SAFETY: both arms of the union are plain bytes.
            let gid = unsafe { given.ah_attr.grh.dgid.raw };
            qp.peer_host = self.kernel.devices.iter().position(|device| device.gid() == gid);
        }
        match state {
            IBV_QPS_RESET => self.reset_queue_pair(number),
            IBV_QPS_ERR => self.fail_queue_pair(number),
            _ => qp.attributes.qp_state = state,
        }
        Ok(())
    }

    /// What an iWARP driver does to a queue pair once its connection stands.
    pub fn start_stream(&mut self, id: Name, number: u32, peer: (usize, u32), initiator: u8, responder: u8) {
        let is_free = |qp: &&mut QueuePair| qp.state() != IBV_QPS_ERR && qp.id.is_none();
        let Some(qp) = self.nic.queue_pairs.get_mut(&number).filter(is_free) else {
            return self.kernel.break_connection(id);
        };
        (qp.id, qp.peer_host) = (Some(id), Some(peer.0));
        qp.attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            dest_qp_num: peer.1,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
            max_rd_atomic: initiator,
            max_dest_rd_atomic: responder,
            ..qp.attributes
        };
    }

    /// Forgets its work and its completions.
    pub(super) fn reset_queue_pair(&mut self, number: u32) {
        let Some(qp) = self.nic.queue_pairs.get_mut(&number) else { return };
        qp.attributes = ibv_qp_attr { cap: qp.attributes.cap, ..ibv_qp_attr::zeroed() };
        (qp.requester, qp.freed, qp.peer_host) = (Requester::default(), qp.posted, None);
        qp.receives.posted.clear();
        qp.epoch += 1;
        for queue in [qp.send_cq, qp.receive_cq] {
            if let Some(queue) = self.nic.completion_queues.get_mut(&queue) {
                queue.entries.retain(|completion| completion.raw.qp_num != number);
            }
        }
        qp.id.take().into_iter().for_each(|id| self.kernel.break_connection(id));
    }

    /// Moves it to the error state, and flushes its work.
    pub fn fail_queue_pair(&mut self, number: u32) {
        let Some(qp) = self.nic.queue_pairs.get_mut(&number) else { return };
        let was_working = mem::replace(&mut qp.attributes.qp_state, IBV_QPS_ERR) != IBV_QPS_ERR;
        let (sends, receives) = (mem::take(&mut qp.requester).queue, mem::take(&mut qp.receives.posted));
        let QueuePair { subject, send_cq, receive_cq, shared_queue, id, .. } = *qp;
        for work in sends {
            self.nic.complete(send_cq, work.completion(number, IBV_WC_WR_FLUSH_ERR), false);
        }
        for receive in receives {
            self.nic.complete(receive_cq, Completion::new(number, receive.wr_id, IBV_WC_WR_FLUSH_ERR), false);
        }
        if was_working && shared_queue.is_some() {
            self.nic.raise(subject, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        id.into_iter().for_each(|id| self.kernel.break_connection(id));
    }

    pub(super) fn post_send(&mut self, number: u32, work: Work) -> Result<(), Errno> {
        let qp = self.nic.queue_pairs.get_mut(&number).ok_or(EIO)?;
        qp.check_work(&work)?;
        qp.requester.queue.push_back(Work { number: qp.posted, ..work });
        qp.posted += 1;
        if qp.state() == IBV_QPS_ERR {
            self.fail_queue_pair(number)
        } else {
            self.transmit(number)
        }
        Ok(())
    }

    pub(super) fn post_receive(&mut self, number: u32, receive: Receive) -> Result<(), Errno> {
        let qp = self.nic.queue_pairs.get_mut(&number).ok_or(EIO)?;
        if qp.shared_queue.is_some() || qp.state() == IBV_QPS_RESET && !qp.adapter.is_iwarp {
            return Err(EINVAL);
        }
        qp.receives.post(receive)?;
        if qp.state() == IBV_QPS_ERR {
            self.fail_queue_pair(number);
        }
        Ok(())
    }
}
