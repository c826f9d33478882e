//! The commands of a handshake, and its timeouts: InfiniBand's protocol with its datagram lookup, and iWARP's.

use std::time::Duration;

use libc::{ECONNRESET, EINVAL, EISCONN, ETIMEDOUT};
use ucma::internal::abi::{Accept, ConnParam, Errno, EventReply, Reject};
use zerocopy::FromZeros;

use crate::name::Name;
use crate::packet::{Alarm, BY_CONSUMER, Body, Effect, Packet, Request, Stream, TIMEOUT};
use crate::stage::Stage::{self, *};
use crate::state::{State, Terms, event, kind};

// As measured on Linux 6.12.
const RESEND: Duration = Duration::from_millis(4600);
const UNHEARD_TRIES: u32 = 16;
const UNANSWERED_TRIES: u32 = 200;
const SILENCE: Duration = Duration::from_secs(75);
const TIMEWAIT: Duration = Duration::from_millis(500);
const IWARP_HANDSHAKE: Duration = Duration::from_secs(10);

impl State {
    pub(crate) fn connect(&mut self, client: u32, param: &ConnParam) -> Result<(), Errno> {
        let id = &mut self.ids[client];
        if id.stage != RouteResolved {
            return Err(EINVAL);
        }
        id.ours = Terms::of(param);
        id.unheard = Some(Box::new(Request {
            space: id.space,
            is_datagram: id.is_datagram,
            source: id.local,
            destination: id.remote,
            ack_timeout: id.ack_timeout,
            param: *param,
        }));
        self.advance(client, RequestSent);
        self.send_request(client);
        Ok(())
    }

    fn send_request(&mut self, client: u32) {
        if let Some(request) = self.ids[client].unheard.clone() {
            self.send(client, Body::Request(request));
        }
    }

    pub(crate) fn accept(&mut self, handle: u32, command: &Accept) -> Result<(), Errno> {
        let is_iwarp = self.is_iwarp(handle);
        let id = &mut self.ids[handle];
        match (id.stage, command.conn_param.valid) {
            (RequestReceived, 1) => {
                (id.uid, id.ours) = (command.uid, Terms::of(&command.conn_param));
                if id.is_datagram {
                    self.advance(handle, Ended);
                } else if is_iwarp {
                    self.start_queue_pair(handle);
                    self.enter(handle, Established, event(kind::ESTABLISHED, 0));
                } else {
                    self.advance(handle, ResponseSent);
                }
                self.send(handle, Body::Response(Box::new(command.conn_param)));
            }
            (ResponseReceived, 0) => {
                self.advance(handle, Established);
                self.send(handle, Body::Ready);
            }
            (Ended, 1) if is_iwarp => return Err(ECONNRESET),
            _ => {
                self.refuse(handle);
                return Err(EINVAL);
            }
        }
        Ok(())
    }

    pub(crate) fn start_queue_pair(&mut self, handle: u32) {
        let id = &self.ids[handle];
        let Some(peer_device) = id.peer_device else { return };
        self.effects.push(Effect::Start(Stream {
            id: self.name(handle),
            qp: id.ours.qp,
            peer_qp: id.theirs.qp,
            peer_device,
            psn: id.psn(),
            initiator: id.ours.initiator.min(id.theirs.responder),
            responder: id.ours.responder,
        }));
    }

    pub(crate) fn reject(&mut self, handle: u32, command: &Reject) -> Result<(), Errno> {
        let Reject { private_data, private_data_len, .. } = *command;
        let said = ConnParam { private_data, private_data_len, ..FromZeros::new_zeroed() };
        self.abort(handle, command.reason.into(), said)
    }

    /// What the kernel does of its own accord after a failed ACCEPT.
    pub(crate) fn refuse(&mut self, handle: u32) {
        let _ = self.abort(handle, BY_CONSUMER, FromZeros::new_zeroed());
    }

    fn abort(&mut self, handle: u32, reason: i32, said: ConnParam) -> Result<(), Errno> {
        let id = &self.ids[handle];
        let is_lookup = id.is_datagram && id.stage == RequestSent;
        if is_lookup || !matches!(id.stage, RequestSent | RequestReceived | ResponseSent | ResponseReceived) {
            return Err(EINVAL);
        }
        self.advance(handle, Ended);
        self.send(handle, Body::Rejection(reason, Box::new(said)));
        Ok(())
    }

    pub(crate) fn notify(&mut self, handle: u32) -> Result<(), Errno> {
        match self.ids[handle].stage {
            ResponseSent => self.enter(handle, Established, event(kind::ESTABLISHED, 0)),
            Established => return Err(EISCONN),
            _ => return Err(EINVAL),
        }
        Ok(())
    }

    pub(crate) fn disconnect(&mut self, handle: u32) -> Result<(), Errno> {
        match self.ids[handle].stage {
            Idle | Bound | AddressResolved | RouteResolved => return Err(EINVAL),
            Established => {
                self.send(handle, Body::Disconnect);
                if self.is_iwarp(handle) {
                    self.end_stream(handle)
                } else {
                    self.advance(handle, DisconnectSent)
                }
            }
            DisconnectReceived => {
                self.send(handle, Body::DisconnectReply);
                self.advance(handle, TimeWait);
            }
            _ => {}
        }
        Ok(())
    }

    /// The TCP connection under an iWARP id has closed.
    pub(crate) fn end_stream(&mut self, handle: u32) {
        self.effects.push(Effect::Stop { qp: self.ids[handle].ours.qp });
        self.enter(handle, Ended, event(kind::DISCONNECTED, 0));
    }

    /// An iWARP queue pair has failed or was destroyed, which ends its connection.
    pub fn break_connection(&mut self, id: Name) {
        if self.stage_of(id) == Some(Established) {
            let _ = self.disconnect(id.handle);
        }
    }

    /// What the peer hears when an id is destroyed.
    pub(crate) fn hang_up(&mut self, handle: u32) {
        let reason = if self.ids[handle].stage == RequestSent { TIMEOUT } else { BY_CONSUMER };
        let _ = self.abort(handle, reason, FromZeros::new_zeroed()).or_else(|_| self.disconnect(handle));
    }

    /// Sends the requests again that no listener has taken, and ends the time-waits.
    pub fn pass_time(&mut self) {
        for client in self.ids.select(|id| id.unheard.is_some()) {
            self.send_request(client);
        }
        for handle in self.ids.select(|id| id.stage == TimeWait) {
            self.enter(handle, Ended, event(kind::TIMEWAIT_EXIT, 0));
        }
    }

    pub fn ring(&mut self, alarm: Alarm) {
        if self.stage_of(alarm.id) != Some(alarm.stage) {
            return;
        }
        let handle = alarm.id.handle;
        let is_iwarp = self.is_iwarp(handle);
        let id = &mut self.ids[handle];
        id.tries += 1;
        let most_tries = if id.unheard.is_some() { UNHEARD_TRIES } else { UNANSWERED_TRIES };
        match alarm.stage {
            RequestSent if !is_iwarp && id.tries < most_tries => {
                self.send_request(handle);
                self.effects.push(Effect::Set(alarm));
            }
            DisconnectSent => self.enter(handle, TimeWait, event(kind::DISCONNECTED, -ETIMEDOUT)),
            TimeWait => self.enter(handle, Ended, event(kind::TIMEWAIT_EXIT, 0)),
            _ => {
                let _ = self.abort(handle, TIMEOUT, FromZeros::new_zeroed());
                self.enter(handle, Ended, event(kind::UNREACHABLE, -ETIMEDOUT));
            }
        }
    }

    pub(crate) fn enter(&mut self, handle: u32, stage: Stage, announcement: EventReply) {
        self.advance(handle, stage);
        self.raise(handle, announcement);
    }

    fn advance(&mut self, handle: u32, stage: Stage) {
        let id = &mut self.ids[handle];
        id.stage = stage;
        id.unheard.take_if(|_| stage != RequestSent);
        let Some(link) = id.device.zip(id.peer_device) else { return };
        let delay = match stage {
            RequestSent if self.is_iwarp(handle) => IWARP_HANDSHAKE,
            RequestSent => RESEND,
            ResponseSent | DisconnectSent => SILENCE,
            TimeWait => TIMEWAIT,
            _ => return,
        };
        self.effects.push(Effect::Set(Alarm { id: self.name(handle), stage, link, delay }));
    }

    pub(crate) fn send(&mut self, handle: u32, body: Body) {
        let id = &self.ids[handle];
        if let Some((from, to)) = id.device.zip(id.peer_device) {
            let packet = Packet { from, to, sender: Some(self.name(handle)), receiver: id.peer, body };
            self.effects.push(Effect::Send(packet));
        }
    }
}
