//! What one connection manager says to another, and asks of the world around it.

use std::net::SocketAddr;
use std::time::Duration;

use ucma::internal::abi::ConnParam;

use super::state::{Serial, Stage};

// Reasons for a rejection.
pub(super) const TIMEOUT: i32 = 4;
pub(super) const NO_LISTENER: i32 = 8;
pub(super) const BY_CONSUMER: i32 = 28;

/// Names an id for good. Its handle alone would be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    pub(super) handle: u32,
    pub(super) serial: Serial,
}

#[derive(Debug)]
pub struct Packet {
    /// The devices at its two ends.
    pub from: usize,
    pub to: usize,
    pub(super) sender: Option<Name>,
    /// A client does not know it until the server's kernel has answered.
    pub(super) receiver: Option<Name>,
    pub(super) body: Body,
}

#[derive(Debug)]
pub(super) enum Body {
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
pub(super) struct Request {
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
    pub(super) id: Name,
    pub(super) stage: Stage,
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
