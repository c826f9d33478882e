//! The InfiniBand connection protocol and its datagram lookup, over a network without delay.

use libc::{EINVAL, EISCONN};
use ucma::cm::QpState;
use ucma::internal::abi::{Accept, ConnParam, Errno, EventParam, EventReply, QpAttr, Reject, UdParam};
use zerocopy::FromZeros;

use super::state::Stage::*;
use super::state::{Id, Queued, Stage, State, event, kind};

// Reasons for a rejection.
const TIMEOUT: i32 = 4;
const NO_LISTENER: i32 = 8;
const BY_CONSUMER: i32 = 28;

// Statuses of a datagram lookup.
const NO_SERVICE: i32 = 1;
const SERVICE_REFUSED: i32 = 2;

/// How many bytes of private data a message carries. The receiver always gets that many.
#[derive(Clone, Copy)]
struct Room {
    connected: u8,
    datagram: u8,
}

const REQUEST: Room = Room { connected: 56, datagram: 180 };
const RESPONSE: Room = Room { connected: 196, datagram: 136 };
const REJECTION: Room = Room { connected: 148, datagram: 136 };

/// `sent` as its receiver sees it.
fn received(receiver: &Id, room: Room, sent: &ConnParam) -> EventParam {
    let ConnParam { qp_num, private_data, .. } = *sent;
    if receiver.is_datagram {
        let private_data_len = room.datagram;
        return zerocopy::transmute!(UdParam {
            qp_num,
            private_data,
            private_data_len,
            ..FromZeros::new_zeroed()
        });
    }
    let conn = ConnParam {
        private_data_len: room.connected,
        responder_resources: sent.initiator_depth,
        initiator_depth: sent.responder_resources,
        ..*sent
    };
    EventParam { conn, rest: [0; 32] }
}

impl State {
    pub fn connect(&mut self, client: u32, request: &ConnParam) -> Result<(), Errno> {
        if self.ids[client].stage != RouteResolved {
            return Err(EINVAL);
        }
        self.ids[client].stage = RequestSent;
        self.send_request(client, request);
        Ok(())
    }

    fn send_request(&mut self, client: u32, request: &ConnParam) {
        let Id { space, is_datagram, local, remote, device, .. } = self.ids[client];
        let serves = |id: &Id| {
            let covers = id.local.zip(remote).is_some_and(|(bound, dialled)| {
                bound == dialled || bound.ip().is_unspecified() && bound.port() == dialled.port()
            });
            covers && id.stage == Listening && (id.space, id.is_datagram) == (space, is_datagram)
        };
        let Some(listener) = self.ids.find(serves) else {
            return self.turn_down(client, NO_LISTENER, &FromZeros::new_zeroed());
        };
        let Id { file, uid, backlog, .. } = self.ids[listener];
        if backlog == 0 {
            self.ids[client].unheard = Some(Box::new(*request));
            return;
        }
        self.ids[listener].backlog -= 1;
        let child = self.create(file, 0, space, is_datagram);
        self.ids[client].peer = Some(child);
        let id = &mut self.ids[child];
        (id.stage, id.peer, id.local, id.remote, id.device) =
            (RequestReceived, Some(client), remote, local, device);
        let param = received(id, REQUEST, request);
        let reply = EventReply { uid, id: child, param, ..event(kind::CONNECT_REQUEST, 0) };
        self.queue(Queued { owner: listener, child: Some(child), join: None, reply });
    }

    pub fn accept(&mut self, handle: u32, command: &Accept) -> Result<(), Errno> {
        let Id { stage, peer, is_datagram, .. } = self.ids[handle];
        match (stage, command.conn_param.valid) {
            (RequestReceived, 1) => {
                let (ours, theirs, kind) = match is_datagram {
                    true => (Ended, Ended, kind::ESTABLISHED),
                    false => (ResponseSent, ResponseReceived, kind::CONNECT_RESPONSE),
                };
                (self.ids[handle].stage, self.ids[handle].uid) = (ours, command.uid);
                if let Some(client) = peer {
                    let param = received(&self.ids[client], RESPONSE, &command.conn_param);
                    self.enter(client, theirs, EventReply { param, ..event(kind, 0) });
                }
            }
            (ResponseReceived, 0) => {
                self.ids[handle].stage = Established;
                if let Some(child) = peer.filter(|&child| self.ids[child].stage == ResponseSent) {
                    self.enter(child, Established, event(kind::ESTABLISHED, 0));
                }
            }
            _ => {
                self.refuse(handle);
                return Err(EINVAL);
            }
        }
        Ok(())
    }

    pub fn reject(&mut self, handle: u32, command: &Reject) -> Result<(), Errno> {
        let said = ConnParam { private_data: command.private_data, ..FromZeros::new_zeroed() };
        self.abort(handle, command.reason.into(), &said)
    }

    /// What the kernel does of its own accord after a failed ACCEPT.
    pub fn refuse(&mut self, handle: u32) {
        let _ = self.abort(handle, BY_CONSUMER, &FromZeros::new_zeroed());
    }

    fn abort(&mut self, handle: u32, reason: i32, said: &ConnParam) -> Result<(), Errno> {
        let id = &mut self.ids[handle];
        let is_lookup = id.is_datagram && id.stage == RequestSent;
        if is_lookup || !matches!(id.stage, RequestSent | RequestReceived | ResponseSent | ResponseReceived) {
            return Err(EINVAL);
        }
        (id.stage, id.unheard) = (Ended, None);
        if let Some(peer) = self.part(handle) {
            self.turn_down(peer, reason, said);
        }
        Ok(())
    }

    fn turn_down(&mut self, handle: u32, reason: i32, said: &ConnParam) {
        let id = &self.ids[handle];
        let outcome = match (id.is_datagram, reason) {
            (true, NO_LISTENER) => event(kind::UNREACHABLE, NO_SERVICE),
            (true, _) => event(kind::UNREACHABLE, SERVICE_REFUSED),
            (false, _) => event(kind::REJECTED, reason),
        };
        self.enter(handle, Ended, EventReply { param: received(id, REJECTION, said), ..outcome });
    }

    pub fn notify(&mut self, handle: u32) -> Result<(), Errno> {
        match self.ids[handle].stage {
            ResponseSent => self.enter(handle, Established, event(kind::ESTABLISHED, 0)),
            Established => return Err(EISCONN),
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    pub fn disconnect(&mut self, handle: u32) -> Result<(), Errno> {
        let (ours, theirs) = match self.ids[handle].stage {
            Idle | Bound | AddressResolved | RouteResolved => return Err(EINVAL),
            Established => (DisconnectSent, DisconnectReceived),
            DisconnectReceived => (TimeWait, TimeWait),
            _ => return Ok(()),
        };
        self.ids[handle].stage = ours;
        if let Some(peer) = self.ids[handle].peer {
            self.enter(peer, theirs, event(kind::DISCONNECTED, 0));
        }
        Ok(())
    }

    /// What the peer hears when an id is destroyed.
    pub fn hang_up(&mut self, handle: u32) {
        let reason = if self.ids[handle].stage == RequestSent { TIMEOUT } else { BY_CONSUMER };
        let _ = self.abort(handle, reason, &FromZeros::new_zeroed()).or_else(|_| self.disconnect(handle));
        self.part(handle);
    }

    pub fn pass_time(&mut self) {
        for client in self.ids.select(|id| id.unheard.is_some()) {
            if let Some(request) = self.ids[client].unheard.take() {
                self.send_request(client, &request);
            }
        }
        for handle in self.ids.select(|id| id.stage == TimeWait) {
            self.enter(handle, Ended, event(kind::TIMEWAIT_EXIT, 0));
        }
    }

    pub fn qp_attributes(&self, handle: u32, qp_state: u32) -> Result<QpAttr, Errno> {
        let id = &self.ids[handle];
        let has_peer = matches!(id.stage, RequestReceived | ResponseSent | ResponseReceived | Established);
        let is_over = matches!(id.stage, DisconnectSent | DisconnectReceived | TimeWait | Ended);
        let qp_attr_mask = match QpState::from_raw(qp_state) {
            _ if id.device.is_none() => return Err(EINVAL),
            _ if id.is_datagram => 0x71,
            Some(QpState::Init) if !is_over => 0x39,
            Some(QpState::ReadyToReceive) if has_peer => 0x12_9181,
            Some(QpState::ReadyToSend) if has_peer => 0x1_2e01,
            _ => return Err(EINVAL),
        };
        Ok(QpAttr { qp_attr_mask, qp_state, port_num: 1, ..FromZeros::new_zeroed() })
    }

    fn enter(&mut self, handle: u32, stage: Stage, announcement: EventReply) {
        self.ids[handle].stage = stage;
        self.raise(handle, announcement);
    }

    /// Unties an id from its peer, and returns that peer.
    fn part(&mut self, handle: u32) -> Option<u32> {
        let peer = self.ids[handle].peer.take()?;
        self.ids[peer].peer = None;
        Some(peer)
    }
}
