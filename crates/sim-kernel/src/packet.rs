//! What one connection manager says to another, and asks of the world around it.

use std::net::SocketAddr;
use std::time::Duration;

use ucma::internal::abi::ConnParam;

use crate::name::Name;
use crate::stage::Stage;

// Reasons for a rejection.
pub(crate) const TIMEOUT: i32 = 4;
pub(crate) const NO_LISTENER: i32 = 8;
pub(crate) const BY_CONSUMER: i32 = 28;

#[derive(Debug)]
pub struct Packet {
    /// The devices at its two ends.
    pub from: usize,
    pub to: usize,
    pub(crate) sender: Option<Name>,
    /// A client does not know it until the server's kernel has answered.
    pub(crate) receiver: Option<Name>,
    pub(crate) body: Body,
}

#[derive(Debug)]
pub(crate) enum Body {
    Request(Box<Request>),
    /// The request is with the listener, and need not be sent again.
    Receipt,
    Response(Box<ConnParam>),
    Ready,
    Rejection(i32, Box<ConnParam>),
    Disconnect,
    DisconnectReply,
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub space: u16,
    pub is_datagram: bool,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub ack_timeout: u8,
    pub param: ConnParam,
}

/// The timeout of one stage of an id. It does nothing once the id has moved on.
#[derive(Clone, Copy, Debug)]
pub struct Alarm {
    pub(crate) id: Name,
    pub(crate) stage: Stage,
    /// The id's device and its peer's.
    pub link: (usize, usize),
    pub delay: Duration,
}

#[derive(Debug)]
pub enum Effect {
    Send(Packet),
    Set(Alarm),
    /// An iWARP driver ties a queue pair to the id's connection, and makes it ready to send.
    Start(Stream),
    /// It moves the queue pair to the error state.
    Stop {
        qp: u32,
    },
}

/// An iWARP connection, as one end's queue pair needs to know it.
#[derive(Debug)]
pub struct Stream {
    pub id: Name,
    pub qp: u32,
    pub peer_qp: u32,
    pub peer_device: usize,
    pub psn: u32,
    pub initiator: u8,
    pub responder: u8,
}
