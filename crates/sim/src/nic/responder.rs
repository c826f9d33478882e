//! What a queue pair does with its peer's requests.

use std::cmp::Ordering;
use std::mem;
use std::time::Duration;

use libc::{EINVAL, EIO};
use ucma::internal::abi::Errno;
use ucma::internal::sys::*;

use super::memory::{Bytes, Key, total_len};
use super::packet::{Answer, Body, Flow, Operation, Request};
use super::queue_pair::QueuePair;
use super::queues::{Completion, Receive};
use super::state::Nic;

enum Refusal {
    /// No receive is posted.
    NotReady,
    /// The responder fails, and the requester's work gets this status.
    Fatal(ibv_wc_status),
}

const DENIED: Refusal = Refusal::Fatal(IBV_WC_REM_ACCESS_ERR);
const INVALID: Refusal = Refusal::Fatal(IBV_WC_REM_INV_REQ_ERR);

/// The wait that a value of `min_rnr_timer` stands for. Each is about √2 times the one before, and 0 comes last.
fn rnr_delay(code: u8) -> Duration {
    let steps: u64 = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code & 1)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

impl Nic {
    pub fn post_receive(&mut self, number: u32, receive: Receive) -> Result<(), Errno> {
        let qp = self.queue_pairs.get_mut(&number).ok_or(EIO)?;
        if qp.shared_queue.is_some() || qp.state() == IBV_QPS_RESET && !qp.adapter.is_iwarp {
            return Err(EINVAL);
        }
        qp.receives.post(receive)?;
        if qp.state() == IBV_QPS_ERR {
            self.fail_queue_pair(number);
        }
        Ok(())
    }

    /// Carries out each request once and in order, and answers it.
    pub(super) fn take_request(&mut self, flow: Flow, work: u64, request: &Request) {
        let number = flow.to.qp;
        let responder = &mut self.qp(number).responder;
        let expected = responder.expected;
        let outcome = match work.cmp(&expected) {
            Ordering::Greater if mem::replace(&mut responder.has_asked, true) => return,
            Ordering::Greater => return self.send(flow.reversed(), expected, Body::Answer(Answer::Missed)),
            Ordering::Less if request.operation.is_atomic() => {
                let Some((_, old)) = responder.atomics.iter().find(|(done, _)| *done == work) else { return };
                Ok(Answer::Fetched(Bytes::Copied(old.clone())))
            }
            Ordering::Less if !request.operation.fetches() => Ok(Answer::Done),
            // A read that is repeated gets what the memory holds by then.
            Ordering::Less | Ordering::Equal => self.respond(number, work, request),
        };

        let QueuePair { responder, adapter, attributes, subject, .. } = self.qp(number);
        if work == expected {
            responder.has_asked = outcome.is_err();
            responder.expected += u64::from(outcome.is_ok());
        }
        let subject = *subject;
        let answer = outcome.unwrap_or_else(|refusal| match refusal {
            Refusal::NotReady if adapter.is_iwarp => Answer::Failed(IBV_WC_REM_OP_ERR),
            Refusal::NotReady => Answer::NotReady(rnr_delay(attributes.min_rnr_timer)),
            Refusal::Fatal(status) => Answer::Failed(status),
        });
        let event = match answer {
            Answer::Failed(IBV_WC_REM_ACCESS_ERR) => Some(IBV_EVENT_QP_ACCESS_ERR),
            Answer::Failed(_) => Some(IBV_EVENT_QP_REQ_ERR),
            _ => None,
        };
        self.send(flow.reversed(), work, Body::Answer(answer));
        if let Some(event) = event {
            self.raise(subject, event);
            self.fail_queue_pair(number);
        }
    }

    fn respond(&mut self, number: u32, work: u64, request: &Request) -> Result<Answer, Refusal> {
        let Request { operation, payload, other_reads } = request;
        let qp = &self.queue_pairs[&number];
        let (domain, remote) = (qp.domain, &[operation.remote]);
        let access = match operation.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                return self.receive(number, operation, &payload.read()).map(|()| Answer::Done);
            }
            IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
            _ if operation.is_atomic() => IBV_ACCESS_REMOTE_ATOMIC,
            _ => IBV_ACCESS_REMOTE_WRITE,
        };
        if !qp.adapter.ignores_rights && qp.attributes.qp_access_flags & access == 0
            || operation.fetches() && *other_reads >= qp.attributes.max_dest_rd_atomic
            || operation.is_atomic() && !(qp.adapter.has_atomics && operation.remote.addr.is_multiple_of(8))
        {
            return Err(INVALID);
        }

        if !operation.fetches() {
            self.memory.scatter(domain, Key::Remote, remote, access, &payload.read()).ok_or(DENIED)?;
            if operation.has_immediate() {
                let receive = self.take_receive(number).ok_or(Refusal::NotReady)?;
                self.deliver(number, &receive, operation, IBV_WC_SUCCESS);
            }
            return Ok(Answer::Done);
        }
        let source = self.memory.source(domain, Key::Remote, remote, access).ok_or(DENIED)?;
        // A response is never signalled.
        if qp.adapter.splices(operation.remote.length) {
            return Ok(Answer::Fetched(source.lend(None)));
        }
        let found = source.copy();
        if operation.is_atomic() {
            let old = u64::from_ne_bytes(found[..].try_into().map_err(|_| INVALID)?);
            let new = match operation.opcode {
                IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(operation.compare_add),
                _ if old == operation.compare_add => operation.swap,
                _ => old,
            };
            self.memory.scatter(domain, Key::Remote, remote, access, &new.to_ne_bytes()).ok_or(DENIED)?;
            let QueuePair { responder, attributes, .. } = self.qp(number);
            responder.atomics.push_front((work, found.clone()));
            responder.atomics.truncate(attributes.max_dest_rd_atomic.into());
        }
        Ok(Answer::Fetched(Bytes::Copied(found)))
    }

    fn receive(&mut self, number: u32, operation: &Operation, message: &[u8]) -> Result<(), Refusal> {
        let receive = self.take_receive(number).ok_or(Refusal::NotReady)?;
        let domain = self.queue_pairs[&number].domain;
        let (status, outcome) = if message.len() > total_len(&receive.ranges) {
            (IBV_WC_LOC_LEN_ERR, Err(INVALID))
        } else {
            match self.memory.scatter(domain, Key::Local, &receive.ranges, IBV_ACCESS_LOCAL_WRITE, message) {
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
