//! What a queue pair does with its peer's requests.

use ucma::internal::sys::*;

use super::Nic;
use super::memory::{Key, total_len};
use super::queue_pair::Operation;
use super::queues::{Completion, Receive};

pub enum Refusal {
    /// No receive is posted.
    NotReady,
    /// The responder fails, and the requester's work gets this status.
    Fatal(ibv_wc_status),
}

const DENIED: Refusal = Refusal::Fatal(IBV_WC_REM_ACCESS_ERR);
const INVALID: Refusal = Refusal::Fatal(IBV_WC_REM_INV_REQ_ERR);

impl Nic {
    /// Gives the data of the answer. `reads` counts the requester's other reads and atomics in flight.
    pub(super) fn respond(
        &mut self,
        number: u32,
        operation: &Operation,
        payload: &[u8],
        reads: u8,
    ) -> Result<Vec<u8>, Refusal> {
        let qp = &self.queue_pairs[&number];
        let (domain, remote) = (qp.domain, &[operation.remote]);
        let access = match operation.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                return self.receive(number, operation, payload).map(|()| Vec::new());
            }
            IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
            _ if operation.is_atomic() => IBV_ACCESS_REMOTE_ATOMIC,
            _ => IBV_ACCESS_REMOTE_WRITE,
        };
        if qp.attributes.qp_access_flags & access == 0
            || operation.fetches() && reads >= qp.attributes.max_dest_rd_atomic
            || operation.is_atomic() && !(qp.adapter.has_atomics && operation.remote.addr.is_multiple_of(8))
        {
            return Err(INVALID);
        }

        if !operation.fetches() {
            self.scatter(domain, Key::Remote, remote, access, payload).ok_or(DENIED)?;
            if operation.has_immediate() {
                let receive = self.take_receive(number).ok_or(Refusal::NotReady)?;
                self.deliver(number, &receive, operation, IBV_WC_SUCCESS);
            }
            return Ok(Vec::new());
        }
        let found = self.gather(domain, Key::Remote, remote, access).ok_or(DENIED)?;
        if operation.is_atomic() {
            let old = u64::from_ne_bytes(found[..].try_into().map_err(|_| INVALID)?);
            let new = match operation.opcode {
                IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(operation.compare_add),
                _ if old == operation.compare_add => operation.swap,
                _ => old,
            };
            self.scatter(domain, Key::Remote, remote, access, &new.to_ne_bytes()).ok_or(DENIED)?;
        }
        Ok(found)
    }

    fn receive(&mut self, number: u32, operation: &Operation, message: &[u8]) -> Result<(), Refusal> {
        let receive = self.take_receive(number).ok_or(Refusal::NotReady)?;
        let domain = self.queue_pairs[&number].domain;
        let (status, outcome) = if message.len() > total_len(&receive.ranges) {
            (IBV_WC_LOC_LEN_ERR, Err(INVALID))
        } else {
            match self.scatter(domain, Key::Local, &receive.ranges, IBV_ACCESS_LOCAL_WRITE, message) {
                Some(()) => (IBV_WC_SUCCESS, Ok(())),
                None => (IBV_WC_LOC_PROT_ERR, Err(Refusal::Fatal(IBV_WC_REM_OP_ERR))),
            }
        };
        self.deliver(number, &receive, operation, status);
        outcome
    }

    fn deliver(&mut self, number: u32, receive: &Receive, operation: &Operation, status: ibv_wc_status) {
        let qp = &self.queue_pairs[&number];
        let mut completion = Completion::new(number, receive.wr_id, status);
        if status == IBV_WC_SUCCESS {
            let raw = &mut completion.raw;
            let is_write = operation.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
            raw.opcode = if is_write { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV };
            (raw.byte_len, raw.src_qp) = (operation.remote.length, qp.attributes.dest_qp_num);
            if operation.has_immediate() {
                (raw.wc_flags, raw.__bindgen_anon_1.imm_data) = (IBV_WC_WITH_IMM, operation.immediate);
            }
        }
        self.complete(qp.receive_cq, completion, operation.flags & IBV_SEND_SOLICITED != 0);
    }
}
