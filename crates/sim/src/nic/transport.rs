//! Reliable connections, from the requester's side.
//!
//! Each transport takes the least forgiving course that it may. RoCE reads a request's memory only as the request
//! arrives, so a buffer that is reused early shows. iWARP completes a send as soon as it has left, and loses it if
//! the connection closes before it arrives.

use std::time::Duration;

use ucma::internal::sys::*;

use super::memory::Key;
use super::queue_pair::{Operation, Pace, QueuePair};
use super::responder::Refusal;
use crate::network::Lane;
use crate::world::{self, World};

const ENDLESS_RNR_RETRIES: u8 = 7;
/// How long Linux resends TCP data that is not acknowledged.
const TCP_PATIENCE: Duration = Duration::from_secs(924);
/// From a post until an iWARP device reads the memory.
const DOORBELL: Duration = Duration::from_micros(2);

/// A packet or a timer of one requester. It counts only while that is ready to send, on the same connection.
pub struct Event {
    qp: u32,
    epoch: u32,
    kind: Kind,
}

enum Kind {
    /// On RoCE the requests before this number arrive. On iWARP they leave.
    Requests(u64),
    Segment(Request),
    Answer(u64, Answer),
    /// With the count of answers when it was set.
    Timeout(u64),
    Resume,
}

struct Request {
    number: u64,
    operation: Operation,
    /// `None` if the local memory is not registered for it.
    payload: Option<Vec<u8>>,
    other_reads: u8,
}

enum Answer {
    Done(Vec<u8>),
    NotReady(Duration),
    Failed(ibv_wc_status),
}

/// The wait that a value of `min_rnr_timer` stands for. Each is about √2 times the one before, and 0 comes last.
fn rnr_delay(code: u8) -> Duration {
    let steps: u64 = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code & 1)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

impl World {
    fn qp(&mut self, number: u32) -> &mut QueuePair {
        self.nic.queue_pairs.get_mut(&number).expect("checked when the step began")
    }

    fn event(&mut self, qp: u32, kind: Kind) -> world::Event {
        world::Event::Nic(Event { qp, epoch: self.qp(qp).epoch, kind })
    }

    fn set_timer(&mut self, qp: u32, delay: Duration, kind: Kind) {
        let event = self.event(qp, kind);
        self.network.set_timer(delay, event);
    }

    fn send(&mut self, qp: u32, kind: Kind) {
        let QueuePair { host, peer_host: Some(peer), .. } = *self.qp(qp) else { return };
        let route = if matches!(kind, Kind::Answer(..)) { (peer, host) } else { (host, peer) };
        let event = self.event(qp, kind);
        self.network.send(route, Lane::Data, event);
    }

    /// Sends the work that has not gone out yet.
    pub(super) fn transmit(&mut self, number: u32) {
        let qp = self.qp(number);
        if qp.requester.begun == qp.requester.queue.len() {
            return;
        }
        let requests = Kind::Requests(qp.posted);
        if qp.adapter.is_iwarp {
            self.set_timer(number, DOORBELL, requests)
        } else {
            self.send(number, requests)
        }
        self.start_timeout(number);
    }

    fn start_timeout(&mut self, number: u32) {
        let qp = self.qp(number);
        let delay = match qp.attributes.timeout {
            _ if qp.requester.is_timed => return,
            _ if qp.adapter.is_iwarp => TCP_PATIENCE,
            0 => return,
            exponent => Duration::from_nanos(4096 << exponent.min(31)),
        };
        qp.requester.is_timed = true;
        let timeout = Kind::Timeout(qp.requester.answers);
        self.set_timer(number, delay, timeout);
    }

    pub fn handle(&mut self, Event { qp: number, epoch, kind }: Event) {
        let is_current = |qp: &&QueuePair| qp.epoch == epoch && qp.state() == IBV_QPS_RTS;
        let Some(qp) = self.nic.queue_pairs.get(&number).filter(is_current) else { return };
        match kind {
            Kind::Requests(end) if qp.adapter.is_iwarp => self.write_segments(number, end),
            Kind::Requests(end) => {
                // With nobody to answer, they are lost.
                while self.responder(number).is_some()
                    && let Some(request) = self.begin(number, end)
                {
                    self.serve(number, request);
                }
            }
            Kind::Segment(request) => self.serve(number, request),
            Kind::Answer(work, answer) => self.take_answer(number, work, answer),
            Kind::Timeout(answers) => self.time_out(number, answers),
            Kind::Resume => {
                self.qp(number).requester.pace = Pace::Going;
                self.transmit(number);
            }
        }
    }

    /// The peer's queue pair, if it takes this one's packets.
    fn responder(&self, number: u32) -> Option<u32> {
        let qp = &self.nic.queue_pairs[&number];
        let peer = self.nic.queue_pairs.get(&qp.attributes.dest_qp_num)?;
        let is_ready = matches!(peer.state(), IBV_QPS_RTR | IBV_QPS_RTS);
        let is_ours = Some(peer.host) == qp.peer_host && peer.attributes.dest_qp_num == number;
        (is_ready && is_ours).then_some(qp.attributes.dest_qp_num)
    }

    /// Takes the next work before the number `end`, unless it has to wait for reads.
    fn begin(&mut self, number: u32, end: u64) -> Option<Request> {
        let qp = &self.nic.queue_pairs[&number];
        let requester = &qp.requester;
        let work = requester.queue.get(requester.begun).filter(|work| work.number < end)?;
        let (operation, other_reads) = (work.operation, requester.reads);
        let is_fenced = operation.flags & IBV_SEND_FENCE != 0;
        let is_too_deep = operation.fetches() && other_reads >= qp.attributes.max_rd_atomic;
        if requester.pace != Pace::Going || other_reads > 0 && (is_fenced || is_too_deep) {
            return None;
        }
        let payload = match &work.inline {
            Some(bytes) => Some(bytes.clone()),
            None if operation.fetches() => Some(Vec::new()),
            None => self.nic.gather(qp.domain, Key::Local, &work.ranges, 0),
        };
        let request = Request { number: work.number, operation, payload, other_reads };

        let requester = &mut self.qp(number).requester;
        requester.begun += 1;
        requester.unanswered += 1;
        requester.reads += u8::from(operation.fetches());
        Some(request)
    }

    fn write_segments(&mut self, number: u32, end: u64) {
        while let Some(request) = self.begin(number, end) {
            if request.payload.is_none() {
                return self.fail_work(number, request.number, IBV_WC_LOC_PROT_ERR);
            }
            if !request.operation.fetches() {
                self.finish(number, request.number, &[]);
            }
            self.send(number, Kind::Segment(request));
        }
    }

    /// Has the peer carry out a request, and sends its answer back.
    fn serve(&mut self, number: u32, request: Request) {
        let is_iwarp = self.qp(number).adapter.is_iwarp;
        let may_fetch = self.qp(number).attributes.max_rd_atomic > 0;
        let mut failed_peer = None;
        let answer = match (self.responder(number), request.payload) {
            (None, _) => Answer::Failed(IBV_WC_WR_FLUSH_ERR),
            (_, None) => Answer::Failed(IBV_WC_LOC_PROT_ERR),
            _ if request.operation.fetches() && !may_fetch => Answer::Failed(IBV_WC_LOC_QP_OP_ERR),
            (Some(peer), Some(payload)) => {
                match self.nic.respond(peer, &request.operation, &payload, request.other_reads) {
                    Ok(data) => Answer::Done(data),
                    Err(Refusal::NotReady) if !is_iwarp => {
                        Answer::NotReady(rnr_delay(self.qp(peer).attributes.min_rnr_timer))
                    }
                    Err(refusal) => {
                        let status =
                            if let Refusal::Fatal(status) = refusal { status } else { IBV_WC_REM_OP_ERR };
                        failed_peer = Some((peer, status));
                        Answer::Failed(status)
                    }
                }
            }
        };
        if !matches!(answer, Answer::Done(_)) {
            self.qp(number).requester.pace = Pace::Halted;
        }
        self.send(number, Kind::Answer(request.number, answer));

        if let Some((peer, status)) = failed_peer {
            let is_denied = status == IBV_WC_REM_ACCESS_ERR;
            let subject = self.qp(peer).subject;
            self.nic.raise(subject, if is_denied { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR });
            self.fail_queue_pair(peer);
        }
    }

    fn take_answer(&mut self, number: u32, work: u64, answer: Answer) {
        let QueuePair { requester, attributes, .. } = self.qp(number);
        requester.answers += 1;
        requester.unanswered -= 1;
        match answer {
            Answer::Done(data) => {
                requester.refusals = 0;
                let had_reads = requester.reads > 0;
                self.finish(number, work, &data);
                if had_reads {
                    self.transmit(number);
                }
            }
            Answer::NotReady(_) if requester.refusals >= attributes.rnr_retry => {
                self.fail_work(number, work, IBV_WC_RNR_RETRY_EXC_ERR);
            }
            Answer::NotReady(delay) => {
                requester.refusals += u8::from(attributes.rnr_retry != ENDLESS_RNR_RETRIES);
                requester.begun -= 1;
                requester.pace = Pace::Resting;
                self.set_timer(number, delay, Kind::Resume);
            }
            Answer::Failed(status) => self.fail_work(number, work, status),
        }
    }

    /// Notes that the work has succeeded, unless that is known, and completes all that is then due.
    fn finish(&mut self, number: u32, finished: u64, data: &[u8]) {
        let qp = &self.nic.queue_pairs[&number];
        let Some(index) = qp.requester.queue.iter().position(|work| work.number >= finished) else { return };
        let work = &qp.requester.queue[index];
        if work.number != finished {
            return;
        }
        // On iWARP the answer to a read is a write by the peer.
        let access = if qp.adapter.is_iwarp { IBV_ACCESS_REMOTE_WRITE } else { IBV_ACCESS_LOCAL_WRITE };
        if self.nic.scatter(qp.domain, Key::Local, &work.ranges, access, data).is_none() {
            return self.fail_work(number, finished, IBV_WC_LOC_PROT_ERR);
        }
        let QueuePair { requester, send_cq, .. } = self.qp(number);
        requester.reads -= u8::from(requester.queue[index].operation.fetches());
        requester.queue[index].is_done = true;

        let (count, send_cq) = (requester.queue.iter().take_while(|work| work.is_done).count(), *send_cq);
        requester.begun -= count;
        for work in requester.queue.drain(..count).collect::<Vec<_>>() {
            if work.operation.flags & IBV_SEND_SIGNALED != 0 {
                self.nic.complete(send_cq, work.completion(number, IBV_WC_SUCCESS), false);
            }
        }
    }

    /// Fails the work with that status, if it has not completed, and flushes all else.
    fn fail_work(&mut self, number: u32, failed: u64, status: ibv_wc_status) {
        let QueuePair { requester, send_cq, .. } = self.qp(number);
        let (count, send_cq) = (requester.queue.partition_point(|work| work.number <= failed), *send_cq);
        for work in requester.queue.drain(..count).collect::<Vec<_>>() {
            let status = if work.number == failed { status } else { IBV_WC_WR_FLUSH_ERR };
            self.nic.complete(send_cq, work.completion(number, status), false);
        }
        self.fail_queue_pair(number);
    }

    fn time_out(&mut self, number: u32, answers: u64) {
        let QueuePair { host, peer_host, .. } = *self.qp(number);
        let is_held = peer_host.is_some_and(|peer| self.network.is_held((host, peer)));
        let QueuePair { requester, attributes, .. } = self.qp(number);
        requester.is_timed = false;
        if requester.queue.is_empty() && requester.unanswered == 0 {
            requester.timeouts = 0;
            return;
        }
        if requester.answers != answers || requester.pace == Pace::Resting || is_held {
            requester.timeouts = 0;
        } else if requester.timeouts < attributes.retry_cnt {
            requester.timeouts += 1;
            self.transmit(number);
        } else if let Some(first) = requester.queue.front().map(|work| work.number) {
            return self.fail_work(number, first, IBV_WC_RETRY_EXC_ERR);
        } else {
            return self.fail_queue_pair(number);
        }
        self.start_timeout(number);
    }
}
