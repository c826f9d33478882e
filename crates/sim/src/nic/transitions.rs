//! A queue pair's moves from state to state.

use std::mem;

use libc::EIO;
use ucma::internal::abi::Errno;
use ucma::internal::sys::*;
use ucma_sim_kernel::Stream;

use super::packet::{Effect, Event};
use super::queue_pair::QueuePair;
use super::queues::Completion;
use super::state::Nic;
use super::tcp::ORPHAN_PATIENCE;

impl Nic {
    /// `peer_device` is the one that the given path leads to.
    pub fn modify_queue_pair(
        &mut self,
        number: u32,
        given: &ibv_qp_attr,
        mask: u32,
        peer_device: Option<usize>,
    ) -> Result<(), Errno> {
        let qp = self.queue_pairs.get_mut(&number).ok_or(EIO)?;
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
        take!(IBV_QP_SQ_PSN sq_psn, IBV_QP_RQ_PSN rq_psn);
        if mask & IBV_QP_AV != 0 {
            qp.peer_device = peer_device;
        }
        match state {
            IBV_QPS_RESET => self.reset_queue_pair(number),
            IBV_QPS_ERR => self.fail_queue_pair(number),
            _ => qp.attributes.qp_state = state,
        }
        Ok(())
    }

    /// What an iWARP driver does to a queue pair once its connection stands.
    pub fn start_stream(&mut self, stream: Stream) {
        let is_free = |qp: &&mut QueuePair| qp.state() != IBV_QPS_ERR && qp.id.is_none();
        let Some(qp) = self.queue_pairs.get_mut(&stream.qp).filter(is_free) else {
            return self.effects.push(Effect::Break(stream.id));
        };
        (qp.id, qp.peer_device) = (Some(stream.id), Some(stream.peer_device));
        qp.attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            dest_qp_num: stream.peer_qp,
            sq_psn: stream.psn,
            rq_psn: stream.psn,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
            max_rd_atomic: stream.initiator,
            max_dest_rd_atomic: stream.responder,
            ..qp.attributes
        };
    }

    /// Its device sends nothing more. What has left, or is with TCP, goes on without it.
    fn stop(&mut self, number: u32) {
        let Some(qp) = self.queue_pairs.get(&number).filter(|qp| qp.state() != IBV_QPS_ERR) else { return };
        self.memory.recall_from(number);
        self.effects.extend(qp.id.map(Effect::Break));
        if let Some(flow) = qp.flow()
            && self.sockets.get(&flow).is_some_and(|socket| socket.holds_bytes())
        {
            self.effects.push(Effect::Set(ORPHAN_PATIENCE, Event::Orphaned(flow)));
        }
    }

    /// Forgets its work and its completions.
    pub(super) fn reset_queue_pair(&mut self, number: u32) {
        self.stop(number);
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return };
        qp.attributes = ibv_qp_attr { cap: qp.attributes.cap, ..ibv_qp_attr::zeroed() };
        (qp.requester, qp.responder, qp.posted, qp.freed, qp.peer_device, qp.id) = Default::default();
        qp.receives.posted.clear();
        qp.resets += 1;
        for queue in [qp.send_cq, qp.receive_cq] {
            if let Some(queue) = self.completion_queues.get_mut(&queue) {
                queue.entries.retain(|completion| completion.raw.qp_num != number);
            }
        }
    }

    /// Moves it to the error state, and flushes its work.
    pub fn fail_queue_pair(&mut self, number: u32) {
        self.stop(number);
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return };
        let was_working = mem::replace(&mut qp.attributes.qp_state, IBV_QPS_ERR) != IBV_QPS_ERR;
        let (sends, receives) = (mem::take(&mut qp.requester).queue, mem::take(&mut qp.receives.posted));
        let QueuePair { subject, send_cq, receive_cq, shared_queue, .. } = *qp;
        for work in sends {
            self.complete(send_cq, work.completion(number, IBV_WC_WR_FLUSH_ERR), false);
        }
        for receive in receives {
            self.complete(receive_cq, Completion::new(number, receive.wr_id, IBV_WC_WR_FLUSH_ERR), false);
        }
        if was_working && shared_queue.is_some() {
            self.raise(subject, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
}
