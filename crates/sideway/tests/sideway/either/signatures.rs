//! Every public item and trait implementation of sideway 0.4.3's `rdmacm`. Compiling is most of the test.

use std::any::Any;
use std::error::Error;
use std::fmt::Debug;
use std::io;
use std::mem::needs_drop;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

// The verbs types are named through sideway itself, which shows that both crates have the same ones.
use stock::ibverbs::device_context::DeviceContext;
use stock::ibverbs::queue_pair::{QueuePairAttribute, QueuePairState};

use super::sideway::rdmacm::communication_manager::*;

type Fallible<Argument, Error> = fn(&Identifier, Argument) -> Result<(), Error>;
type Created<T, Error> = Result<Arc<T>, Error>;
type Attribute = Result<QueuePairAttribute, GetQueuePairAttributeError>;
type Resolved = Result<(), ResolveAddressError>;

const _: fn() -> Created<EventChannel, CreateEventChannelError> = EventChannel::new;
const _: fn(&Arc<EventChannel>, PortSpace) -> Created<Identifier, CreateIdentifierError> =
    EventChannel::create_id;
const _: fn(&Arc<EventChannel>) -> Result<Event, GetEventError> = EventChannel::get_cm_event;
const _: fn(&EventChannel, bool) -> io::Result<()> = EventChannel::set_nonblocking;

const _: fn(&Event) -> Option<Arc<Identifier>> = Event::cm_id;
const _: fn(&Event) -> Option<Arc<Identifier>> = Event::listener_id;
const _: fn(&Event) -> EventType = Event::event_type;
const _: fn(&Event) -> i32 = Event::status;
const _: fn(Event) -> Result<(), AcknowledgeEventError> = Event::ack;

const _: fn(&Identifier) -> u8 = Identifier::port;
const _: Fallible<SocketAddr, BindAddressError> = Identifier::bind_addr;
const _: fn(&Identifier, Option<SocketAddr>, SocketAddr, Duration) -> Resolved = Identifier::resolve_addr;
const _: Fallible<Duration, ResolveRouteError> = Identifier::resolve_route;
const _: Fallible<i32, ListenError> = Identifier::listen;
const _: fn(&Identifier) -> Option<Arc<DeviceContext>> = Identifier::get_device_context;
const _: Fallible<ConnectionParameter, ConnectError> = Identifier::connect;
const _: Fallible<ConnectionParameter, AcceptError> = Identifier::accept;
const _: fn(&Identifier) -> Result<(), DisconnectError> = Identifier::disconnect;
const _: fn(&Identifier) -> Result<(), EstablishError> = Identifier::establish;
const _: fn(&Identifier, QueuePairState) -> Attribute = Identifier::get_qp_attr;

const _: fn() -> ConnectionParameter = ConnectionParameter::new;
const _: fn() -> ConnectionParameter = Default::default;
const _: fn(&mut ConnectionParameter, u32) -> &mut ConnectionParameter = ConnectionParameter::setup_qp_number;

const _: fn(BindAddressError) -> (SocketAddr, BindAddressErrorKind) =
    |BindAddressError { addr, source, .. }| (addr, source);
const _: fn(ResolveAddressError) -> (Option<SocketAddr>, SocketAddr, ResolveAddressErrorKind) =
    |ResolveAddressError { src_addr, dst_addr, source, .. }| (src_addr, dst_addr, source);

const fn has_contexts_of<C: Any + Send + Sync>() {
    let _: fn(&Identifier, C) = Identifier::setup_context::<C>;
    let _: fn(&Identifier) -> Option<Arc<C>> = Identifier::get_context::<C>;
}

const fn is_plain<T: Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
const fn is_shared<T: Send + Sync>() {}
const fn is_ordered<T: Debug + Ord + From<u32>>() {}
const fn is_pollable<T: AsRawFd>() {}
const fn is_error<T: Error + Send + Sync + Unpin + 'static>() {}

const _: () = {
    has_contexts_of::<String>();
    is_plain::<(EventChannel, Identifier, Event, ConnectionParameter, EventType, PortSpace)>();
    is_shared::<(EventChannel, Identifier, EventType, PortSpace)>();
    is_ordered::<EventType>();
    is_pollable::<EventChannel>();
    is_error::<BindAddressError>();
    is_error::<ResolveAddressError>();
    assert!(needs_drop::<EventChannel>() && needs_drop::<Identifier>() && needs_drop::<Event>());
    assert!(size_of::<EventType>() == size_of::<u32>());
};

#[test]
fn event_types_have_the_kernels_numbers() {
    use EventType::*;
    // No wildcard: programs may match on all sixteen.
    let number = |event_type| match event_type {
        AddressResolved => 0,
        AddressError => 1,
        RouteResolved => 2,
        RouteError => 3,
        ConnectRequest => 4,
        ConnectResponse => 5,
        ConnectError => 6,
        Unreachable => 7,
        Rejected => 8,
        Established => 9,
        Disconnected => 10,
        DeviceRemoval => 11,
        MulticastJoin => 12,
        MulticastError => 13,
        AddressChange => 14,
        TimewaitExit => 15,
    };
    for raw in 0..16 {
        assert_eq!((number(raw.into()), EventType::from(raw) as u32), (raw, raw));
    }
    assert!(AddressResolved < TimewaitExit);
}

#[test]
fn port_spaces_have_the_kernels_numbers() {
    use PortSpace::*;
    let number = |space| match space {
        InfiniBand => 0x13f,
        IpOverInfiniBand => 2,
        Tcp => 0x106,
        Udp => 0x111,
    };
    assert_eq!([InfiniBand, IpOverInfiniBand, Tcp, Udp].map(|space| space as u32), [0x13f, 2, 0x106, 0x111]);
    assert_eq!([InfiniBand, IpOverInfiniBand, Tcp, Udp].map(number), [0x13f, 2, 0x106, 0x111]);
}

#[test]
fn errors_convert_and_chain() {
    let cause = || io::Error::from_raw_os_error(libc::EINVAL);
    macro_rules! check_kind {
        ($kind:ident) => {
            is_error::<$kind>();
            let _: fn(io::Error) -> $kind = $kind::Rdmacm;
            let kind = $kind::from(cause());
            assert_eq!(kind.to_string(), cause().to_string());
            assert!(kind.source().is_none());
            assert!(matches!(kind, $kind::Rdmacm(error) if error.raw_os_error() == Some(libc::EINVAL)));
        };
    }
    macro_rules! check {
        ($($error:ident($kind:ident)),*) => {$(
            check_kind!($kind);
            is_error::<$error>();
            let error = $error::from($kind::from(cause()));
            assert!(error.source().unwrap().is::<$kind>());
            assert!(!error.to_string().is_empty());
            assert!(matches!(error, $error { 0: $kind::Rdmacm(_), .. }));
        )*};
    }
    check!(
        CreateEventChannelError(CreateEventChannelErrorKind),
        CreateIdentifierError(CreateIdentifierErrorKind),
        GetEventError(GetEventErrorKind),
        AcknowledgeEventError(AcknowledgeEventErrorKind),
        ResolveRouteError(ResolveRouteErrorKind),
        ListenError(ListenErrorKind),
        ConnectError(ConnectErrorKind),
        AcceptError(AcceptErrorKind),
        EstablishError(EstablishErrorKind),
        DisconnectError(DisconnectErrorKind),
        GetQueuePairAttributeError(GetQueuePairAttributeErrorKind)
    );
    check_kind!(BindAddressErrorKind);
    check_kind!(ResolveAddressErrorKind);
    assert!(matches!(GetEventError::from(GetEventErrorKind::NoEvent).0, GetEventErrorKind::NoEvent));
}
