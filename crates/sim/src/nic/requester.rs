//! Reliable connections, from the requester's side.
//!
//! Each transport takes the least forgiving course that it may. RoCE reads a request's memory as late as it can, so
//! a buffer that is reused early shows. iWARP completes a send as soon as TCP has it.

use std::time::Duration;

use libc::EIO;
use ucma::internal::abi::Errno;
use ucma::internal::sys::*;

use super::memory::{Bytes, Key};
use super::packet::{Answer, Body, Request, Timer};
use super::queue_pair::{QueuePair, Work};
use super::state::Nic;
use super::tcp;
use crate::network::Links;

const ENDLESS_RNR_RETRIES: u8 = 7;
/// From a post until the device notices it.
const DOORBELL: Duration = Duration::from_micros(2);

impl Nic {
    pub fn post_send(&mut self, number: u32, work: Work) -> Result<(), Errno> {
        let qp = self.queue_pairs.get_mut(&number).ok_or(EIO)?;
        qp.check_work(&work)?;
        qp.requester.queue.push_back(Work { number: qp.posted, ..work });
        qp.posted += 1;
        let doorbell = Timer::Doorbell(qp.posted);
        if qp.state() == IBV_QPS_ERR {
            self.fail_queue_pair(number)
        } else {
            self.set_timer(number, DOORBELL, doorbell)
        }
        Ok(())
    }

    /// Sends the work that has not gone out, as far as it may go now.
    pub(super) fn transmit(&mut self, number: u32) {
        while let Some(work) = self.qp(number).next_to_send().map(|work| work.number) {
            let request = match self.next_request(number) {
                Ok(request) => request,
                // The work before it completes first.
                Err(_) if self.qp(number).requester.begun > 0 => break,
                Err(status) => return self.fail_work(number, work, status),
            };
            let qp = self.qp(number);
            qp.requester.begun += 1;
            qp.requester.reads += u8::from(request.operation.fetches());
            if qp.adapter.is_iwarp {
                qp.requester.unacknowledged += 1;
                self.complete_before(number, work + 1);
            }
            // A path that names no device leads nowhere.
            if let Some(flow) = self.qp(number).flow() {
                self.send(flow, work, Body::Request(request));
            }
            self.start_timeout(number);
        }
    }

    fn next_request(&mut self, number: u32) -> Result<Request, ibv_wc_status> {
        let qp = &self.queue_pairs[&number];
        let work = &qp.requester.queue[qp.requester.begun];
        let operation = work.operation;
        let payload = match &work.inline {
            Some(bytes) => Bytes::Copied(bytes.clone()),
            None if operation.fetches() && qp.attributes.max_rd_atomic == 0 => {
                return Err(IBV_WC_LOC_QP_OP_ERR);
            }
            None if operation.fetches() => Bytes::Copied(Vec::new()),
            None => {
                let source = self.memory.source(qp.domain, Key::Local, &work.ranges, 0);
                let source = source.ok_or(IBV_WC_LOC_PROT_ERR)?;
                if !qp.adapter.is_iwarp {
                    source.lend(Some(number))
                } else if !operation.is_signalled() && qp.adapter.splices(operation.remote.length) {
                    source.lend(None)
                } else {
                    Bytes::Copied(source.copy())
                }
            }
        };
        Ok(Request { operation, payload, other_reads: qp.requester.reads })
    }

    pub(super) fn take_answer(&mut self, number: u32, work: u64, answer: Answer) {
        let qp = self.qp(number);
        if qp.adapter.is_iwarp {
            qp.requester.answers += 1;
            qp.requester.unacknowledged = qp.requester.unacknowledged.saturating_sub(1);
            match answer {
                Answer::Fetched(data) => self.complete_fetch(number, &data),
                Answer::Failed(status) => self.fail_work(number, work, status),
                _ => return,
            }
            // What was sent behind a read has waited to complete.
            let requester = &self.qp(number).requester;
            let unsent = requester.queue.get(requester.begun).map_or(u64::MAX, |work| work.number);
            self.complete_before(number, unsent);
        } else {
            self.take_roce_answer(number, work, answer);
        }
        self.transmit(number);
    }

    fn take_roce_answer(&mut self, number: u32, work: u64, answer: Answer) {
        self.complete_before(number, work);
        let QueuePair { requester, attributes, .. } = self.qp(number);
        // It answers a duplicate, or the data of an earlier read was lost and the timeout will ask for it again.
        if requester.queue.front().is_none_or(|front| front.number != work) {
            return;
        }
        match answer {
            Answer::Done => self.complete_front(number),
            Answer::Fetched(data) => self.complete_fetch(number, &data),
            Answer::Missed => requester.rewind(),
            Answer::NotReady(_) if requester.is_resting => {}
            Answer::NotReady(_) if requester.refusals >= attributes.rnr_retry => {
                self.fail_work(number, work, IBV_WC_RNR_RETRY_EXC_ERR);
            }
            Answer::NotReady(delay) => {
                requester.refusals += u8::from(attributes.rnr_retry != ENDLESS_RNR_RETRIES);
                requester.answers += 1;
                requester.is_resting = true;
                requester.rewind();
                self.set_timer(number, delay, Timer::Resume);
            }
            Answer::Failed(status) => self.fail_work(number, work, status),
        }
    }

    /// Completes the sends and writes before the number `end`, unless they are behind a read.
    fn complete_before(&mut self, number: u32, end: u64) {
        let is_done = |work: &Work| work.number < end && !work.operation.fetches();
        while self.qp(number).requester.queue.front().is_some_and(is_done) {
            self.complete_front(number);
        }
    }

    fn complete_fetch(&mut self, number: u32, data: &Bytes) {
        let qp = &self.queue_pairs[&number];
        let Some(work) = qp.requester.queue.front() else { return };
        // On iWARP the answer to a read is a write by the peer.
        let access = if qp.adapter.is_iwarp { IBV_ACCESS_REMOTE_WRITE } else { IBV_ACCESS_LOCAL_WRITE };
        match self.memory.scatter(qp.domain, Key::Local, &work.ranges, access, &data.read()) {
            Some(()) => self.complete_front(number),
            None => self.fail_work(number, work.number, IBV_WC_LOC_PROT_ERR),
        }
    }

    fn complete_front(&mut self, number: u32) {
        let QueuePair { requester, send_cq, adapter, .. } = self.qp(number);
        let Some(work) = requester.pop() else { return };
        if !adapter.is_iwarp {
            requester.answers += 1;
            requester.refusals = 0;
        }
        let send_cq = *send_cq;
        if work.operation.is_signalled() {
            self.complete(send_cq, work.completion(number, IBV_WC_SUCCESS), false);
        }
    }

    /// Fails the work with that status, if it has not completed, and flushes all else.
    fn fail_work(&mut self, number: u32, failed: u64, status: ibv_wc_status) {
        let QueuePair { requester, send_cq, .. } = self.qp(number);
        let (count, send_cq) = (requester.queue.partition_point(|work| work.number <= failed), *send_cq);
        for work in requester.queue.drain(..count).collect::<Vec<_>>() {
            let status = if work.number == failed { status } else { IBV_WC_WR_FLUSH_ERR };
            self.complete(send_cq, work.completion(number, status), false);
        }
        self.fail_queue_pair(number);
    }

    fn start_timeout(&mut self, number: u32) {
        let qp = self.qp(number);
        let delay = match qp.attributes.timeout {
            _ if qp.requester.is_timed => return,
            _ if qp.adapter.is_iwarp => tcp::PATIENCE,
            0 => return,
            exponent => Duration::from_nanos(4096 << exponent.min(31)),
        };
        qp.requester.is_timed = true;
        let timeout = Timer::Timeout(qp.requester.answers);
        self.set_timer(number, delay, timeout);
    }

    pub(super) fn time_out(&mut self, number: u32, answers: u64, links: &Links) {
        let flow = self.qp(number).flow();
        let QueuePair { requester, attributes, adapter, .. } = self.qp(number);
        requester.is_timed = false;
        if requester.begun == 0 && requester.unacknowledged == 0 {
            requester.timeouts = 0;
        } else if requester.answers != answers || flow.is_some_and(|flow| links.is_held(flow.route())) {
            requester.timeouts = 0;
            self.start_timeout(number);
        } else if !adapter.is_iwarp && requester.timeouts < attributes.retry_cnt {
            requester.timeouts += 1;
            requester.rewind();
            self.transmit(number);
        } else {
            let first = requester.queue.front().map_or(0, |work| work.number);
            flow.into_iter().for_each(|flow| self.abort_socket(flow, links));
            self.fail_work(number, first, IBV_WC_RETRY_EXC_ERR);
        }
    }
}
