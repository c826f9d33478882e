//! Connecting, accepting, rejecting and disconnecting.

use zerocopy::FromZeros;

use super::device::Transport;
use super::diagnosis::{self, CLIENT_LEFT, reason};
use super::id::{CallInfo, Identifier};
use super::params::Params;
use super::queue_pair::{Ece, QpAttributes, QpState, QpType, QueuePair};
use super::table::{Phase, Transitions};
use crate::ucma_abi::{Accept, Connect, Disconnect, Exchange, Notify, Reject};
use crate::{Error, ErrorKind, Result};

const CONNECT: CallInfo =
    CallInfo { name: "connect", needs: "a resolved route and an id that never connected" };
const ESTABLISH: CallInfo = CallInfo { name: "establish the connection", needs: "the server's response" };
const ACCEPT: CallInfo = CallInfo { name: "accept", needs: "an unanswered connect request" };
const REJECT: CallInfo = CallInfo { name: "reject", needs: "an unanswered request or response" };
const DISCONNECT: CallInfo = CallInfo { name: "disconnect", needs: "a connection" };
const NOTIFY: CallInfo =
    CallInfo { name: "report early data", needs: "an accepted request on InfiniBand or RoCE" };

/// The messages that carry private data.
#[derive(Clone, Copy)]
pub(super) enum HandshakeMessage {
    Request,
    Response,
    Rejection,
}

impl Identifier {
    /// Asks the peer for a connection, or looks up its datagram service.
    ///
    /// A connection's outcome is [`ConnectResponse`](super::EventKind::ConnectResponse), a lookup's
    /// [`Established`](super::EventKind::Established), or else an event with an
    /// [`error`](super::Event::error). There is no deadline: a server may hold a request for many minutes.
    ///
    /// On iWARP this call itself makes the TCP connection. It blocks for that long, and reports a
    /// refusal directly.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, mut qp: impl QueuePair, params: &Params<'_>) -> Result<()> {
        self.check_connect(params)?;
        self.ensure_prepared(&mut qp)?;
        let mut params = params.for_queue_pair(&qp);
        params.ece = params.ece.or_else(|| qp.ece());
        self.send_request(qp.number(), &params)
    }

    /// [`connect`](Self::connect), for a caller who moves the queue pair with
    /// [`qp_attributes`](Self::qp_attributes), and keeps the read depths within its device's limits.
    pub fn connect_manual(&self, qp_number: u32, params: &Params<'_>) -> Result<()> {
        self.check_connect(params)?;
        self.send_request(qp_number, params)
    }

    fn check_connect(&self, params: &Params<'_>) -> Result<()> {
        let (phase, is_native) = self.update(|state| {
            (state.phase, state.endpoints.peer.is_some_and(|peer| peer.as_infiniband().is_some()))
        });
        if is_native && matches!(params.private_data, [1..=u8::MAX, ..]) {
            let cause = "with an InfiniBand address the kernel overwrites the first byte of the private data; \
                         start it with a 0";
            return Err(self.addressed(Error::new(ErrorKind::InvalidInput, CONNECT.name, cause)));
        }
        // The event that would say "resolved" may simply not be fetched yet.
        if !(Phase::ResolvingRoute..=Phase::RouteResolved).contains(&phase) {
            return Err(self.wrong_state(CONNECT));
        }
        self.check_private_data(HandshakeMessage::Request, params.private_data)
    }

    fn send_request(&self, qp_number: u32, params: &Params<'_>) -> Result<()> {
        let mut connect = Exchange::<Connect>::blank();
        let command = connect.request();
        command.id = self.handle.number;
        params.encode(qp_number, &mut command.conn_param, &mut command.ece);
        self.update(|state| state.rnr_timer = params.rnr_timer);
        self.call(CONNECT, connect.call()).map_err(|error| self.explain_connect(error))?;
        self.advance(Phase::Connecting);
        Ok(())
    }

    #[cold]
    fn explain_connect(&self, error: Error) -> Error {
        if error.raw_os_error() != Some(libc::EINVAL) || self.phase() != Phase::RouteResolved {
            return error;
        }
        let other_cause = match self.transport() {
            Ok(Transport::Iwarp) => "it has no queue pair with that number",
            _ => "it has lost the local address",
        };
        diagnosis::refused_though_ready(error, other_cause)
    }

    /// Finishes a client's handshake after [`ConnectResponse`](super::EventKind::ConnectResponse).
    /// When it returns, the queue pair is ready to send.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self, mut qp: impl QueuePair) -> Result<()> {
        if self.needs_confirmation()? {
            let mut transitions = Transitions::unanswered(self.handle.number);
            self.ask_transitions(&mut transitions).map_err(server_left)?;
            if let Some(timer) = self.update(|state| state.rnr_timer) {
                transitions.receive.reply.min_rnr_timer = timer;
            }
            self.make_ready(&mut qp, &mut transitions)?;
            self.confirm()?;
        }
        self.advance(Phase::Connected);
        Ok(())
    }

    /// [`establish`](Self::establish), for a caller who has moved the queue pair to RTS. On iWARP,
    /// the driver has.
    pub fn establish_manual(&self) -> Result<()> {
        if self.needs_confirmation()? {
            self.confirm()?;
        }
        self.advance(Phase::Connected);
        Ok(())
    }

    /// In any other phase, the kernel would answer a confirmation by rejecting the peer.
    fn needs_confirmation(&self) -> Result<bool> {
        match self.update(|state| (state.phase, state.has_response)) {
            (Phase::Responded, _) => Ok(self.transport()? == Transport::InfiniBand),
            // The connection stood before it ended, and what the server sent has arrived.
            (Phase::Ended, true) if self.transport()? == Transport::Iwarp => Ok(false),
            // Another thread has already fetched the event that ended the handshake.
            (Phase::Ended, true) => Err(server_left(self.wrong_state(ESTABLISH))),
            _ => Err(self.wrong_state(ESTABLISH)),
        }
    }

    fn confirm(&self) -> Result<()> {
        let mut accept = Exchange::<Accept>::blank();
        accept.request().id = self.handle.number;
        self.call(ESTABLISH, accept.call()).map_err(server_left)
    }

    pub(crate) fn accept(&self, mut qp: impl QueuePair, params: Params<'_>) -> Result<()> {
        let params = self.ready_to_accept(&mut qp, params)?;
        self.send_response(qp.number(), &params).inspect_err(|_| {
            // Hands back the receives. A datagram queue pair serves other clients too.
            if self.qp_type() != QpType::UnreliableDatagram {
                let _ = self.modify(&mut qp, &QpAttributes::state_only(QpState::Error));
            }
        })
    }

    pub(crate) fn accept_manual(&self, qp_number: u32, params: Params<'_>) -> Result<()> {
        self.check_accept(&params)?;
        self.send_response(qp_number, &params)
    }

    /// The bytes in each packet of the connection that a request asks for.
    #[cfg(feature = "verbs")]
    pub(crate) fn path_mtu(&self) -> Result<u32> {
        let transitions = self.transitions().map_err(|error| self.request_error(error))?;
        let mtu = 128 << transitions.receive.reply.path_mtu.min(5);
        self.update(|state| state.transitions = Some(transitions));
        Ok(mtu)
    }

    /// Everything before the ACCEPT command. After an error here, the request can still be answered.
    fn ready_to_accept<'a>(&self, qp: &mut impl QueuePair, params: Params<'a>) -> Result<Params<'a>> {
        self.check_accept(&params)?;
        let mut params = params.for_queue_pair(qp);
        if self.qp_type() == QpType::UnreliableDatagram {
            self.ensure_prepared(qp)?;
            return Ok(params);
        }
        // The kernel's attributes hold what the client asked for, not what it is granted.
        let mut transitions = self.transitions().map_err(|error| self.request_error(error))?;
        let (receive, send) = (&mut transitions.receive.reply, &mut transitions.send.reply);
        receive.max_dest_rd_atomic = params.read_depths.responder;
        receive.min_rnr_timer = params.rnr_timer.unwrap_or(receive.min_rnr_timer);
        send.max_rd_atomic = params.read_depths.initiator;

        self.make_ready(qp, &mut transitions)?;
        if let (None, Some(peer)) = (params.ece, self.update(|state| state.peer_ece)) {
            params.ece = qp.ece().map(|agreed| Ece::new(peer.vendor_id, agreed.options));
        }
        Ok(params)
    }

    /// The kernel answers a failed ACCEPT by rejecting the client, so whatever can be is checked first.
    fn check_accept(&self, params: &Params<'_>) -> Result<()> {
        if self.phase() != Phase::Requested {
            return Err(self.wrong_state(ACCEPT));
        }
        self.check_private_data(HandshakeMessage::Response, params.private_data)
    }

    fn send_response(&self, qp_number: u32, params: &Params<'_>) -> Result<()> {
        let mut accept = Exchange::<Accept>::blank();
        let command = accept.request();
        (command.uid, command.id) = (self.key().0, self.handle.number);
        params.encode(qp_number, &mut command.conn_param, &mut command.ece);
        let outcome = self.call(ACCEPT, accept.call()).map_err(|error| self.request_error(error));
        self.update(|state| {
            state.advance(if outcome.is_ok() { Phase::Connecting } else { Phase::Ended });
            state.transitions = None;
        });
        outcome
    }

    /// Turns down the server's response, in place of [`establish`](Self::establish). iWARP cannot:
    /// its connection stands by then. A server rejects with [`Request::reject`](super::Request::reject).
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.send_rejection(reason::CONSUMER_DEFINED, private_data)
    }

    /// [`reject`](Self::reject), giving the peer's vendor options as the reason.
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_ece(&self, private_data: &[u8]) -> Result<()> {
        self.send_rejection(reason::VENDOR_OPTION_NOT_SUPPORTED, private_data)
    }

    fn send_rejection(&self, reason: i32, private_data: &[u8]) -> Result<()> {
        // On iWARP a misplaced REJECT fails, but also makes the kernel forget that a connect is in
        // progress. Destroying the id would then hit a BUG().
        if self.phase() != Phase::Requested && matches!(self.transport(), Ok(Transport::Iwarp)) {
            return Err(self.wrong_state(REJECT));
        }
        self.check_private_data(HandshakeMessage::Rejection, private_data)?;
        let (id, private_data_len, reason) = (self.handle.number, private_data.len() as u8, reason as u8);
        let mut command = Reject { id, private_data_len, reason, ..FromZeros::new_zeroed() };
        command.private_data[..private_data.len()].copy_from_slice(private_data);
        self.execute(REJECT, command).map_err(|error| self.request_error(error))?;
        self.advance(Phase::Ended);
        Ok(())
    }

    /// Ends the connection, or answers the peer's ending it, and flushes the queue pair's work.
    /// Repeating it does no harm.
    ///
    /// The peer gets [`Disconnected`](super::EventKind::Disconnected) at once. On InfiniBand and RoCE
    /// this end gets its own only when the peer answers, or after more than a minute. There is no need
    /// to wait for it: dropping the id disconnects too.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self, mut qp: impl QueuePair) -> Result<()> {
        if self.phase() < Phase::Requested {
            return Err(self.wrong_state(DISCONNECT));
        }
        // An iWARP driver moves the queue pair itself, and an error state would reset the connection.
        let flushed = match self.transport() {
            Ok(Transport::Iwarp) => Ok(()),
            _ => self.modify(&mut qp, &QpAttributes::state_only(QpState::Error)),
        };
        self.disconnect_manual().and(flushed)
    }

    /// [`disconnect`](Self::disconnect), leaving the queue pair alone. On InfiniBand and RoCE, nothing
    /// is flushed until the caller moves it to the error state.
    pub fn disconnect_manual(&self) -> Result<()> {
        self.execute(DISCONNECT, Disconnect { id: self.handle.number })
    }

    /// Reports that data arrived on an accepted connection before the client's confirmation did.
    /// [`Established`](super::EventKind::Established) then comes at once, unless it already has.
    ///
    /// Call it only if the confirmation is overdue. Should either end disconnect before that event is
    /// raised, the kernel goes on resending its response, and dropping the id blocks for over a minute.
    #[doc(alias = "rdma_notify")]
    pub fn notify_established(&self) -> Result<()> {
        const COMMUNICATION_ESTABLISHED: u32 = 4;
        match self.execute(NOTIFY, Notify { id: self.handle.number, event: COMMUNICATION_ESTABLISHED }) {
            Err(error) if error.raw_os_error() == Some(libc::EISCONN) => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn check_private_data(&self, message: HandshakeMessage, data: &[u8]) -> Result<()> {
        /// Fits everywhere, so there is no need to find out the transport.
        const SMALLEST_LIMIT: usize = 56;
        /// The addresses that a request carries in front of the caller's bytes.
        const IP_HEADER: usize = 36;
        if data.len() <= SMALLEST_LIMIT {
            return Ok(());
        }
        let is_datagram = self.qp_type() == QpType::UnreliableDatagram;
        let header = || self.peer_addr().map(|peer| if peer.ip().is_some() { IP_HEADER } else { 0 });
        let (limit, transport) = match (self.transport()?, message) {
            // siw takes 252 to 255 as well, and then corrupts the handshake.
            (Transport::Iwarp, _) => (251, "iWARP"),
            (_, HandshakeMessage::Request) => {
                (if is_datagram { 216 } else { 92 } - header()?, "InfiniBand and RoCE")
            }
            (_, _) if is_datagram => (136, "InfiniBand and RoCE"),
            (_, HandshakeMessage::Response) => (196, "InfiniBand and RoCE"),
            (_, HandshakeMessage::Rejection) => (148, "InfiniBand and RoCE"),
        };
        if data.len() <= limit {
            return Ok(());
        }
        let operation = match message {
            HandshakeMessage::Request => CONNECT,
            HandshakeMessage::Response => ACCEPT,
            HandshakeMessage::Rejection => REJECT,
        };
        let cause =
            format!("the private data is {} bytes, and the limit on {transport} is {limit}", data.len());
        Err(self.addressed(Error::new(ErrorKind::TooLarge, operation.name, cause).with_errno(libc::EINVAL)))
    }

    /// No event tells a server that the client of an unanswered request has left; commands just fail.
    pub(super) fn request_error(&self, error: Error) -> Error {
        match error.raw_os_error() {
            Some(libc::EINVAL | libc::ECONNRESET | libc::EPIPE) if self.phase() == Phase::Requested => {
                error.because(ErrorKind::ConnectionAborted, CLIENT_LEFT)
            }
            _ => error,
        }
    }
}

fn server_left(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidState => {
            error.because(ErrorKind::ConnectionAborted, "the server left before the handshake ended")
        }
        _ => error,
    }
}
