//! Packets and timers, as they come due.

use ucma::internal::sys::*;

use super::packet::{Answer, Body, Effect, Event, Flow, Packet, Timer};
use super::queue_pair::QueuePair;
use super::state::Nic;
use super::tcp::ORPHAN_PATIENCE;
use crate::network::{Lane, Links};

impl Nic {
    pub fn handle(&mut self, event: Event, links: &Links) {
        match event {
            Event::Packet(packet) => self.take_packet(packet, links),
            Event::Timer { qp: number, resets, kind } => {
                let is_current = |qp: &&mut QueuePair| qp.resets == resets && qp.state() == IBV_QPS_RTS;
                let Some(qp) = self.queue_pairs.get_mut(&number).filter(is_current) else { return };
                match kind {
                    Timer::Timeout(answers) => return self.time_out(number, answers, links),
                    Timer::Doorbell(end) => qp.requester.noticed = end,
                    Timer::Resume => qp.requester.is_resting = false,
                }
                self.transmit(number);
            }
            Event::Orphaned(flow) if links.is_held(flow.route()) => {
                self.effects.push(Effect::Set(ORPHAN_PATIENCE, event));
            }
            Event::Orphaned(flow) => self.abort_socket(flow, links),
        }
    }

    fn take_packet(&mut self, Packet { flow, stream_end, number, body }: Packet, links: &Links) {
        if stream_end.is_some_and(|end| !self.socket(flow).deliver(end)) {
            return;
        }
        let qp = self.queue_pairs.get(&flow.to.qp);
        match body {
            Body::Request(request) if qp.is_some_and(|qp| qp.takes_requests(flow)) => {
                self.take_request(flow, number, &request);
            }
            Body::Answer(answer) if qp.is_some_and(|qp| qp.takes_answers(flow)) => {
                self.take_answer(flow.to.qp, number, answer);
            }
            _ if stream_end.is_some() => self.reset_socket(flow.reversed(), links),
            _ => {}
        }
    }

    /// What a closed socket does when data arrives.
    fn reset_socket(&mut self, flow: Flow, links: &Links) {
        self.abort_socket(flow, links);
        let reset = Packet {
            flow,
            stream_end: None,
            number: 0,
            body: Body::Answer(Answer::Failed(IBV_WC_WR_FLUSH_ERR)),
        };
        self.effects.push(Effect::Send(flow.route(), Lane::Tcp, Event::Packet(reset)));
    }

    /// The device's host has lost power, and its sockets with it.
    pub fn abort_sockets(&mut self, device: usize, links: &Links) {
        for (flow, socket) in self.sockets.iter_mut().filter(|(flow, _)| flow.from.device == device) {
            socket.abort(links.is_cut(flow.route()));
        }
    }
}
