//! Steps that many tests share.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use testkit::{Fabric, PATIENCE, free_port};

use super::sideway::ibverbs::queue_pair::{BasicQueuePair, QueuePair, QueuePairState};
use super::sideway::rdmacm::communication_manager::*;

pub fn is_readable(channel: &EventChannel, within: Duration) -> bool {
    // SAFETY: the channel is borrowed, so its descriptor stays open.
    let fd = unsafe { BorrowedFd::borrow_raw(channel.as_raw_fd()) };
    poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::try_from(within).unwrap()).unwrap() == 1
}

#[track_caller]
pub fn expect(channel: &Arc<EventChannel>, expected: EventType) -> Event {
    assert!(is_readable(channel, PATIENCE), "no event came, and {expected:?} was expected");
    let event = channel.get_cm_event().unwrap();
    assert_eq!(event.event_type(), expected, "status {}", event.status());
    event
}

#[track_caller]
pub fn assert_no_event(channel: &Arc<EventChannel>) {
    let error = channel.get_cm_event().map(|event| event.event_type()).unwrap_err();
    assert!(matches!(error.0, GetEventErrorKind::NoEvent), "{error:?}");
}

/// An id on a channel of its own.
pub struct End {
    pub id: Arc<Identifier>,
    pub channel: Arc<EventChannel>,
}

impl End {
    pub fn new(space: PortSpace) -> Self {
        let channel = EventChannel::new().unwrap();
        Self { id: channel.create_id(space).unwrap(), channel }
    }

    /// A listener, and a client that has resolved its route to it.
    pub fn listener_and_client(fabric: Fabric) -> (Self, Self) {
        Self::listener_and_client_in(fabric, || PortSpace::Tcp)
    }

    /// `space` is a function because sideway's `PortSpace` cannot be copied.
    pub fn listener_and_client_in(fabric: Fabric, space: fn() -> PortSpace) -> (Self, Self) {
        let (listener, address) = (Self::new(space()), fabric.v4(free_port()));
        listener.id.bind_addr(address).unwrap();
        listener.id.listen(8).unwrap();
        (listener, Self::routed(address, space()))
    }

    fn routed(peer: SocketAddr, space: PortSpace) -> Self {
        let end = Self::new(space);
        end.id.resolve_addr(None, peer, PATIENCE).unwrap();
        expect(&end.channel, EventType::AddressResolved);
        end.id.resolve_route(PATIENCE).unwrap();
        expect(&end.channel, EventType::RouteResolved);
        end
    }
}

/// A queue pair on the id's device, moved through `states`, and the default parameter with its number.
pub fn queue_pair(id: &Identifier, states: &[QueuePairState]) -> (BasicQueuePair, ConnectionParameter) {
    let device = id.get_device_context().unwrap();
    let cq = device.create_cq_builder().setup_cqe(4).build().unwrap();
    let mut builder = device.alloc_pd().unwrap().create_qp_builder();
    let mut qp = builder.setup_send_cq(cq.clone()).setup_recv_cq(cq).build().unwrap();
    for &state in states {
        qp.modify(&id.get_qp_attr(state).unwrap()).unwrap();
    }
    let mut parameter = ConnectionParameter::default();
    parameter.setup_qp_number(qp.qp_number());
    (qp, parameter)
}

pub const TO_INIT: &[QueuePairState] = &[QueuePairState::Init];
pub const TO_READY: &[QueuePairState] =
    &[QueuePairState::Init, QueuePairState::ReadyToReceive, QueuePairState::ReadyToSend];

/// The `io::Error` in the kind of an error.
macro_rules! os_error {
    ($kind:ident, $value:expr) => {
        match $value {
            $kind::Rdmacm(error) => error,
            other => panic!("{other:?} is not an error of the system"),
        }
    };
}
pub(crate) use os_error;

pub fn errno(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or_else(|| panic!("{error:?} has no errno"))
}
