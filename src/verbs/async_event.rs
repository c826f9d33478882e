//! What a device reports outside of completions.

use std::os::fd::AsFd;
use std::time::Duration;

use super::sys::{self, Zeroed};
use super::{Device, QueueKey, wait};
use crate::Result;

/// What an [`AsyncEvent`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_event_type")]
pub enum AsyncEventKind {
    /// A completion queue overflowed or broke.
    CompletionQueueError,
    /// A queue pair broke.
    QueuePairFatal,
    /// The peer sent a queue pair an invalid request.
    QueuePairRequestError,
    /// The peer tried an access that it is not allowed.
    QueuePairAccessError,
    /// A packet reached a queue pair before the handshake ended.
    CommunicationEstablished,
    /// A send queue has drained.
    SendQueueDrained,
    /// A queue pair moved to its alternate path.
    PathMigrated,
    /// A queue pair could not move to its alternate path.
    PathMigrationError,
    /// A failed queue pair will take no more from its shared receive queue.
    LastReceiveReached,
    /// A shared receive queue broke.
    SharedQueueError,
    /// A shared receive queue fell below its [limit](super::SharedReceiveQueue::arm).
    SharedQueueLimitReached,
    /// The device broke or was removed.
    DeviceFatal,
    /// A port came up.
    PortActive,
    /// A port went down.
    PortError,
    /// A port's local identifier changed.
    LidChanged,
    /// A port's partition table changed.
    PkeyChanged,
    /// A port's table of GIDs changed.
    GidChanged,
    /// A port has a new subnet manager.
    SubnetManagerChanged,
    /// The subnet manager asks a port's clients to register again.
    ClientReregister,
    /// Something that this release has no name for. See [`AsyncEvent::raw_kind`].
    Unknown,
}

/// An event of a device. It is an owned value, and holds up no object's destruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_async_event")]
pub struct AsyncEvent {
    kind: AsyncEventKind,
    raw_kind: u32,
    subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subject {
    Device,
    Port(u8),
    QueuePair(u32),
    Queue(QueueKey),
}

impl AsyncEvent {
    /// # Safety
    /// The event was fetched and is not yet acknowledged, which keeps its object alive.
    unsafe fn from_raw(raw: &sys::ibv_async_event) -> Self {
        use AsyncEventKind::*;
        // SAFETY: each closure is called only for the kinds that fill its arm of the union.
        let (qp, cq, srq, port) = unsafe {
            (
                || Subject::QueuePair((*raw.element.qp).qp_num),
                || Subject::Queue(QueueKey::from_context((*raw.element.cq).cq_context)),
                || Subject::Queue(QueueKey::from_context((*raw.element.srq).srq_context)),
                || Subject::Port(raw.element.port_num as u8),
            )
        };
        let (kind, subject) = match raw.event_type {
            sys::IBV_EVENT_CQ_ERR => (CompletionQueueError, cq()),
            sys::IBV_EVENT_QP_FATAL => (QueuePairFatal, qp()),
            sys::IBV_EVENT_QP_REQ_ERR => (QueuePairRequestError, qp()),
            sys::IBV_EVENT_QP_ACCESS_ERR => (QueuePairAccessError, qp()),
            sys::IBV_EVENT_COMM_EST => (CommunicationEstablished, qp()),
            sys::IBV_EVENT_SQ_DRAINED => (SendQueueDrained, qp()),
            sys::IBV_EVENT_PATH_MIG => (PathMigrated, qp()),
            sys::IBV_EVENT_PATH_MIG_ERR => (PathMigrationError, qp()),
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => (LastReceiveReached, qp()),
            sys::IBV_EVENT_SRQ_ERR => (SharedQueueError, srq()),
            sys::IBV_EVENT_SRQ_LIMIT_REACHED => (SharedQueueLimitReached, srq()),
            sys::IBV_EVENT_DEVICE_FATAL => (DeviceFatal, Subject::Device),
            sys::IBV_EVENT_PORT_ACTIVE => (PortActive, port()),
            sys::IBV_EVENT_PORT_ERR => (PortError, port()),
            sys::IBV_EVENT_LID_CHANGE => (LidChanged, port()),
            sys::IBV_EVENT_PKEY_CHANGE => (PkeyChanged, port()),
            sys::IBV_EVENT_GID_CHANGE => (GidChanged, port()),
            sys::IBV_EVENT_SM_CHANGE => (SubnetManagerChanged, port()),
            sys::IBV_EVENT_CLIENT_REREGISTER => (ClientReregister, port()),
            _ => (Unknown, Subject::Device),
        };
        Self { kind, raw_kind: raw.event_type, subject }
    }

    /// What happened.
    pub fn kind(&self) -> AsyncEventKind {
        self.kind
    }

    /// The value of `enum ibv_event_type`.
    pub fn raw_kind(&self) -> u32 {
        self.raw_kind
    }

    /// The port that it is about, if any.
    pub fn port(&self) -> Option<u8> {
        if let Subject::Port(port) = self.subject { Some(port) } else { None }
    }

    /// The number of the queue pair that it is about, if any.
    pub fn qp_number(&self) -> Option<u32> {
        if let Subject::QueuePair(number) = self.subject { Some(number) } else { None }
    }

    /// The key of the completion queue or shared receive queue that it is about, if any.
    pub fn key(&self) -> Option<QueueKey> {
        if let Subject::Queue(key) = self.subject { Some(key) } else { None }
    }
}

impl Device {
    /// The next asynchronous event, if one waits. The whole process shares one queue of them.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_ack_async_event")]
    pub fn try_next_event(&self) -> Result<Option<AsyncEvent>> {
        const FETCH: &str = "fetch the device's event";
        let library = self.library(FETCH)?;
        let mut raw = sys::ibv_async_event::zeroed();
        // SAFETY: the context is open, and the struct is the one that the call fills.
        if !wait::fetched(FETCH, unsafe { (library.ibv_get_async_event)(self.raw(), &mut raw) })? {
            return Ok(None);
        }
        // SAFETY: destroying the event's object waits for the acknowledgement, which comes last.
        unsafe {
            let event = AsyncEvent::from_raw(&raw);
            (library.ibv_ack_async_event)(&mut raw);
            Ok(Some(event))
        }
    }

    /// Waits for the next asynchronous event, or fails with [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn next_event_timeout(&self, timeout: Duration) -> Result<AsyncEvent> {
        wait::fetch_within("wait for the device's event", self.as_fd(), timeout, || self.try_next_event())
    }
}
