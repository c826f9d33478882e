//! Event channels, and how an event finds its `Arc<Identifier>`.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::{fmt, io};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use ucma::internal::ProcessLocal;
use ucma::internal::abi::Mode;
use ucma::{cm, internal};

use super::{
    CreateEventChannelError, CreateIdentifierError, Event, EventType, GetEventError, GetEventErrorKind,
    Identifier,
};

/// A set of port numbers, which also decides the type of queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortSpace {
    /// Reliable connections, named by InfiniBand service ids.
    InfiniBand = cm::PortSpace::InfiniBand as isize,
    /// Datagrams that interoperate with IP over InfiniBand.
    IpOverInfiniBand = cm::PortSpace::IpOverIb as isize,
    /// Reliable connections.
    Tcp = cm::PortSpace::Tcp as isize,
    /// Unreliable datagrams.
    Udp = cm::PortSpace::Udp as isize,
}

/// The queue of events for the ids created on it. Its descriptor is readable while any are queued.
pub struct EventChannel {
    /// Opened as librdmacm opens it, so the descriptor's own `O_NONBLOCK` decides whether a fetch
    /// waits, however the program sets it.
    pub(super) inner: cm::EventChannel,
}

// As in sideway. No code of the user's runs while the channel's state is half changed.
impl UnwindSafe for EventChannel {}
impl RefUnwindSafe for EventChannel {}

impl EventChannel {
    /// Opens a channel whose fetches block.
    pub fn new() -> Result<Arc<EventChannel>, CreateEventChannelError> {
        let inner = internal::open_channel(Mode::Blocking).map_err(CreateEventChannelError::new)?;
        Ok(Arc::new(Self { inner }))
    }

    /// Creates an id, which keeps the channel alive.
    pub fn create_id(
        self: &Arc<Self>,
        port_space: PortSpace,
    ) -> Result<Arc<Identifier>, CreateIdentifierError> {
        let space = match port_space {
            PortSpace::InfiniBand => cm::PortSpace::InfiniBand,
            PortSpace::IpOverInfiniBand => cm::PortSpace::IpOverIb,
            PortSpace::Tcp => cm::PortSpace::Tcp,
            PortSpace::Udp => cm::PortSpace::Udp,
        };
        Ok(self.list(self.inner.create_id(space).map_err(CreateIdentifierError::new)?))
    }

    /// Takes the next event. If there is none it waits, or on a nonblocking channel fails with
    /// [`GetEventErrorKind::NoEvent`].
    ///
    /// Events for ids that were dropped are passed over, as are kinds that [`EventType`] lacks. So a
    /// descriptor that polled as readable may yield nothing: make it nonblocking if you poll it.
    pub fn get_cm_event(self: &Arc<Self>) -> Result<Event, GetEventError> {
        let mut slot = internal::abi::Exchange::blank();
        loop {
            let reply = internal::fetch_raw(&self.inner, &mut slot).map_err(|errno| match errno {
                libc::EAGAIN => GetEventErrorKind::NoEvent,
                _ => io::Error::from_raw_os_error(errno).into(),
            })?;
            if let Some(event) = internal::deliver(&self.inner, reply).and_then(|event| self.route(event)) {
                return Ok(event);
            }
        }
    }

    /// Chooses whether [`get_cm_event`](Self::get_cm_event) waits.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        let mut flags = OFlag::from_bits_retain(fcntl(self, FcntlArg::F_GETFL)?);
        flags.set(OFlag::O_NONBLOCK, nonblocking);
        fcntl(self, FcntlArg::F_SETFL(flags))?;
        Ok(())
    }

    /// `None` discards the event, which rejects the client if it is a request.
    fn route(self: &Arc<Self>, event: cm::Event) -> Option<Event> {
        // The kernel's own kind: `cm` renames the "established" that an iWARP client gets.
        let event_type = EventType::known(event.raw_kind())?;
        let owner = ids().get(&event.key())?.upgrade()?;
        let (status, private_data) = (event.status(), event.private_data().into());
        let (id, listener) = match event.into_request() {
            Some(request) => (self.list(internal::into_identifier(request)), Some(owner)),
            None => (owner, None),
        };
        Some(Event { id, listener, event_type, status, private_data })
    }

    fn list(self: &Arc<Self>, inner: cm::Identifier) -> Arc<Identifier> {
        let key = inner.key();
        let id = Arc::new(Identifier::new(inner, Arc::clone(self)));
        ids().insert(key, Arc::downgrade(&id));
        id
    }
}

/// The ids of all channels, so that an event finds its id even while that migrates.
pub(super) fn ids() -> MutexGuard<'static, Ids> {
    static IDS: ProcessLocal<Mutex<Ids>> = ProcessLocal::new();
    internal::lock(IDS.get())
}

type Ids = HashMap<cm::Key, Weak<Identifier>>;

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.inner.as_raw_fd()
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventChannel").field("fd", &self.as_raw_fd()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use testkit::{Fabric, PATIENCE, on_roce};

    use super::*;

    on_roce!(a_kind_from_a_newer_kernel_is_passed_over);

    /// The guest's kernels raise no such kind, so a real event gets another number.
    fn a_kind_from_a_newer_kernel_is_passed_over(fabric: Fabric) {
        let channel = EventChannel::new().unwrap();
        let id = channel.create_id(PortSpace::Tcp).unwrap();
        id.resolve_addr(None, fabric.v4(1), PATIENCE).unwrap();
        let mut reply = *internal::fetch_raw(&channel.inner, &mut internal::abi::Exchange::blank()).unwrap();
        for (kind, expected) in [(15, Some(EventType::TimewaitExit)), (16, None), (u32::MAX, None)] {
            reply.event = kind;
            let event = channel.route(internal::deliver(&channel.inner, &reply).unwrap());
            assert_eq!(event.map(|event| event.event_type()), expected);
        }
        drop(id);
        assert!(ids().is_empty());
    }
}
