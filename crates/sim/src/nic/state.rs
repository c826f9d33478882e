//! The objects of all devices, and how packets, completions and events leave them.

use std::collections::BTreeMap;
use std::time::Duration;

use ucma::internal::abi::Errno;
use ucma::internal::sys::*;

use super::memory::Memory;
use super::packet::{Answer, Body, Effect, Event, Flow, Packet, Request, Timer};
use super::queue_pair::QueuePair;
use super::queues::{
    Arming, AsyncEvent, Completion, CompletionQueue, Notices, Receive, SharedQueue, Subject,
};
use super::tcp::Socket;
use crate::network::{Lane, Links};

#[derive(Default)]
pub struct Nic {
    pub objects: BTreeMap<u32, Object>,
    pub(super) objects_made: u32,
    pub contexts: BTreeMap<u32, Notices<AsyncEvent>>,
    pub channels: BTreeMap<u32, Notices<u32>>,
    pub memory: Memory,
    pub completion_queues: BTreeMap<u32, CompletionQueue>,
    pub shared_queues: BTreeMap<u32, SharedQueue>,
    pub queue_pairs: BTreeMap<u32, QueuePair>,
    pub(super) sockets: BTreeMap<Flow, Socket>,
    /// What its owner has yet to do.
    pub effects: Vec<Effect>,
}

/// What objects of all kinds have.
#[derive(Clone, Copy)]
pub struct Object {
    pub process: usize,
    pub device: usize,
    pub kind: &'static str,
}

impl Nic {
    pub(super) fn qp(&mut self, number: u32) -> &mut QueuePair {
        self.queue_pairs.get_mut(&number).expect("checked when the step began")
    }

    pub(super) fn set_timer(&mut self, qp: u32, delay: Duration, kind: Timer) {
        let resets = self.qp(qp).resets;
        self.effects.push(Effect::Set(delay, Event::Timer { qp, resets, kind }));
    }

    pub(super) fn socket(&mut self, flow: Flow) -> &mut Socket {
        self.sockets.entry(flow).or_default()
    }

    pub(super) fn abort_socket(&mut self, flow: Flow, links: &Links) {
        self.sockets.entry(flow).and_modify(|socket| socket.abort(links.is_cut(flow.route())));
    }

    pub(super) fn send(&mut self, flow: Flow, number: u64, body: Body) {
        let is_iwarp = self.qp(flow.from.qp).adapter.is_iwarp;
        let len = match &body {
            Body::Request(Request { payload: bytes, .. }) | Body::Answer(Answer::Fetched(bytes)) => {
                Some(bytes.len())
            }
            Body::Answer(Answer::Failed(_)) => Some(0),
            Body::Answer(_) => None,
        };
        let stream_end = len.filter(|_| is_iwarp).map(|len| self.socket(flow).write(len));
        // This will reset the peer's closed socket sooner than an acknowledgement could open its window.
        let is_open = |peer: &QueuePair| peer.takes_requests(flow);
        if stream_end.is_some() && !self.queue_pairs.get(&flow.to.qp).is_some_and(is_open) {
            self.sockets.entry(flow.reversed()).and_modify(|socket| socket.abort(false));
        }
        let lane = if is_iwarp { Lane::Tcp } else { Lane::Roce };
        self.effects.push(Effect::Send(
            flow.route(),
            lane,
            Event::Packet(Packet { flow, stream_end, number, body }),
        ));
    }

    pub(super) fn raise(&mut self, subject: Subject, kind: ibv_event_type) {
        if let Some(events) = self.contexts.get_mut(&subject.context) {
            events.push(AsyncEvent { kind, address: subject.address });
        }
    }

    pub(super) fn complete(&mut self, handle: u32, completion: Completion, is_solicited: bool) {
        let Some(queue) = self.completion_queues.get_mut(&handle).filter(|queue| !queue.is_overrun) else {
            return;
        };
        if queue.entries.len() == queue.capacity {
            queue.is_overrun = true;
            let subject = queue.subject;
            return self.raise(subject, IBV_EVENT_CQ_ERR);
        }
        let is_urgent = is_solicited || completion.raw.status != IBV_WC_SUCCESS;
        queue.entries.push_back(completion);
        if queue.arming == Arming::Any || queue.arming == Arming::Solicited && is_urgent {
            queue.arming = Arming::None;
            if let Some(channel) = queue.channel.and_then(|channel| self.channels.get_mut(&channel)) {
                channel.push(handle);
            }
        }
    }

    pub fn poll(&mut self, handle: u32, most: usize) -> Result<Vec<ibv_wc>, Errno> {
        let queue = self.completion_queues.get_mut(&handle).ok_or(libc::EIO)?;
        if queue.is_overrun {
            return Err(libc::EOVERFLOW);
        }
        let take = |completion: Completion| {
            if let Some(count) = completion.frees_up_to
                && let Some(qp) = self.queue_pairs.get_mut(&completion.raw.qp_num)
            {
                qp.freed = count;
            }
            completion.raw
        };
        Ok(queue.entries.drain(..most.min(queue.entries.len())).map(take).collect())
    }

    pub(super) fn take_receive(&mut self, number: u32) -> Option<Receive> {
        let qp = self.queue_pairs.get_mut(&number)?;
        let Some(shared) = qp.shared_queue else { return qp.receives.posted.pop_front() };
        let shared = self.shared_queues.get_mut(&shared)?;
        let receive = shared.receives.posted.pop_front()?;
        if shared.receives.posted.len() < shared.limit as usize {
            shared.limit = 0;
            let subject = shared.subject;
            self.raise(subject, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        Some(receive)
    }
}
