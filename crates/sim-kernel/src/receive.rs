//! What a connection manager does with the packets of another.

use libc::{ECONNREFUSED, ECONNRESET};
use ucma::internal::abi::{ConnParam, EventParam, EventReply, UdParam};
use zerocopy::FromZeros;

use crate::packet::{BY_CONSUMER, Body, Effect, NO_LISTENER, Packet, Request};
use crate::stage::Stage::*;
use crate::state::{Id, Queued, State, Terms, event, kind};

// Statuses of a datagram lookup.
const NO_SERVICE: i32 = 1;
const SERVICE_REFUSED: i32 = 2;

/// How many bytes of private data a message carries. Except on iWARP, the receiver always gets that many.
#[derive(Clone, Copy)]
struct Room {
    connected: u8,
    datagram: u8,
}

const REQUEST: Room = Room { connected: 56, datagram: 180 };
const RESPONSE: Room = Room { connected: 196, datagram: 136 };
const REJECTION: Room = Room { connected: 148, datagram: 136 };

impl State {
    pub fn receive(&mut self, packet: &Packet) {
        let device = &self.devices[packet.to];
        if device.is_unplugged || device.is_iwarp != self.devices[packet.from].is_iwarp {
            return;
        }
        let receiver = match packet.receiver {
            Some(name) => self.stage_of(name).map(|_| name.handle),
            None => self.ids.find(|id| id.is_child && id.peer == packet.sender),
        };
        match (&packet.body, receiver.map(|handle| (handle, self.ids[handle].stage))) {
            (Body::Request(request), None) => self.take_request(packet, request),
            (Body::Receipt, Some((client, RequestSent))) => {
                (self.ids[client].peer, self.ids[client].unheard) = (packet.sender, None);
            }
            (Body::Response(param), Some((client, RequestSent))) => self.take_response(client, param),
            (Body::Ready, Some((child, ResponseSent))) => {
                self.enter(child, Established, event(kind::ESTABLISHED, 0));
            }
            (Body::Rejection(..) | Body::Disconnect, Some((handle, Established))) if device.is_iwarp => {
                self.end_stream(handle);
            }
            (
                Body::Rejection(reason, said),
                Some((handle, RequestSent | RequestReceived | ResponseSent | ResponseReceived | Established)),
            ) => self.turn_down(handle, *reason, said),
            (Body::Disconnect, Some((handle, ResponseSent | ResponseReceived | Established))) => {
                self.enter(handle, DisconnectReceived, event(kind::DISCONNECTED, 0));
            }
            (Body::Disconnect, Some((handle, DisconnectSent))) => {
                self.answer(packet, Body::DisconnectReply);
                self.enter(handle, TimeWait, event(kind::DISCONNECTED, 0));
            }
            (Body::Disconnect, None | Some((_, TimeWait | Ended))) => {
                self.answer(packet, Body::DisconnectReply)
            }
            (Body::DisconnectReply, Some((handle, DisconnectSent))) => {
                self.enter(handle, TimeWait, event(kind::DISCONNECTED, 0));
            }
            _ => {}
        }
    }

    /// Answers in the name of no id.
    fn answer(&mut self, packet: &Packet, body: Body) {
        let Packet { from, to, sender, .. } = *packet;
        self.effects.push(Effect::Send(Packet { from: to, to: from, sender: None, receiver: sender, body }));
    }

    fn take_request(&mut self, packet: &Packet, request: &Request) {
        let Request { space, is_datagram, source, destination, ack_timeout, ref param } = *request;
        let (host, is_iwarp) = (self.devices[packet.to].host, self.devices[packet.to].is_iwarp);
        let serves = |id: &Id| {
            let covers = id.local.zip(destination).is_some_and(|(bound, dialled)| {
                bound == dialled || bound.ip().is_unspecified() && bound.port() == dialled.port()
            });
            covers && (id.stage, id.host, id.space, id.is_datagram) == (Listening, host, space, is_datagram)
        };
        let rejection = |reason| Body::Rejection(reason, Box::new(FromZeros::new_zeroed()));
        let Some(listener) = self.ids.find(serves) else {
            return self.answer(packet, rejection(NO_LISTENER));
        };
        let Id { file, uid, backlog, .. } = self.ids[listener];
        match backlog {
            0 if is_iwarp => return self.answer(packet, rejection(BY_CONSUMER)),
            // The client will ask again.
            0 => return,
            _ => self.ids[listener].backlog -= 1,
        }

        let child = self.create(file, 0, space, is_datagram);
        let id = &mut self.ids[child];
        (id.stage, id.is_child, id.local, id.remote) = (RequestReceived, true, destination, source);
        (id.device, id.peer_device, id.peer) = (Some(packet.to), Some(packet.from), packet.sender);
        (id.theirs, id.ack_timeout) = (Terms::of(param), ack_timeout);
        self.send(child, Body::Receipt);

        let param = self.as_received(child, REQUEST, param);
        let reply = EventReply { uid, id: child, param, ..event(kind::CONNECT_REQUEST, 0) };
        self.queue(Queued { owner: listener, child: Some(child), join: None, reply });
    }

    fn take_response(&mut self, client: u32, response: &ConnParam) {
        self.ids[client].theirs = Terms::of(response);
        let mut param = self.as_received(client, RESPONSE, response);
        let (stage, kind) = if self.ids[client].is_datagram {
            (Ended, kind::ESTABLISHED)
        } else if self.is_iwarp(client) {
            self.start_queue_pair(client);
            (Established, kind::ESTABLISHED)
        } else {
            (ResponseReceived, kind::CONNECT_RESPONSE)
        };
        if self.ids[client].device.is_some_and(|device| self.devices[device].swaps_depths) {
            std::mem::swap(&mut param.conn.initiator_depth, &mut param.conn.responder_resources);
        }
        self.enter(client, stage, EventReply { param, ..event(kind, 0) });
    }

    fn turn_down(&mut self, handle: u32, reason: i32, said: &ConnParam) {
        let outcome = match (self.ids[handle].is_datagram, self.is_iwarp(handle), reason) {
            (true, _, NO_LISTENER) => event(kind::UNREACHABLE, NO_SERVICE),
            (true, _, _) => event(kind::UNREACHABLE, SERVICE_REFUSED),
            (_, true, NO_LISTENER) => event(kind::REJECTED, -ECONNREFUSED),
            (_, true, _) => event(kind::REJECTED, -ECONNRESET),
            _ => event(kind::REJECTED, reason),
        };
        let param = self.as_received(handle, REJECTION, said);
        self.enter(handle, Ended, EventReply { param, ..outcome });
    }

    /// `sent` as its receiver sees it.
    fn as_received(&self, receiver: u32, room: Room, sent: &ConnParam) -> EventParam {
        let ConnParam { qp_num, private_data, private_data_len, .. } = *sent;
        if self.ids[receiver].is_datagram {
            let private_data_len = room.datagram;
            return zerocopy::transmute!(UdParam {
                qp_num,
                private_data,
                private_data_len,
                ..FromZeros::new_zeroed()
            });
        }
        let carried = match self.is_iwarp(receiver) {
            true => ConnParam { private_data, private_data_len, ..FromZeros::new_zeroed() },
            false => ConnParam { private_data_len: room.connected, ..*sent },
        };
        let (responder_resources, initiator_depth) = (sent.initiator_depth, sent.responder_resources);
        EventParam { conn: ConnParam { responder_resources, initiator_depth, ..carried }, rest: [0; 32] }
    }
}
