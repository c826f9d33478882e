//! The connection manager: channels, ids and events. It needs no C library.
//!
//! This is the layer of librdmacm's `rdma_*` calls, for programs with an event loop of their own or
//! queue pairs from another crate. Most programs want `net` instead.
//!
//! ```no_run
//! use std::time::Duration;
//! use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace, QueuePair};
//! use ucma::{Address, Result};
//!
//! fn client<Q: QueuePair>(server: Address, new_qp: fn(&Identifier) -> Q) -> Result<(Identifier, Q)> {
//!     let timeout = Duration::from_secs(2);
//!     let channel = EventChannel::open()?;
//!     let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, server, timeout)?;
//!     channel.next()?.require(EventKind::AddressResolved)?;
//!     id.resolve_route(timeout)?;
//!     channel.next()?.require(EventKind::RouteResolved)?;
//!
//!     let mut qp = new_qp(&id);
//!     id.connect(&mut qp, &Params::new().private_data(b"hello"))?;
//!     channel.next_timeout(timeout)?.require(EventKind::ConnectResponse)?;
//!     id.establish(&mut qp)?;
//!     Ok((id, qp))
//! }
//!
//! fn server<Q: QueuePair>(address: Address, new_qp: fn(&Identifier) -> Q) -> Result<()> {
//!     let channel = EventChannel::open()?;
//!     let listener = channel.create_id(PortSpace::Tcp)?;
//!     listener.bind(address)?;
//!     listener.listen(1024)?;
//!
//!     let mut connections = std::collections::HashMap::new();
//!     loop {
//!         let event = channel.next()?;
//!         if event.kind() == EventKind::Disconnected || event.error().is_some() {
//!             connections.remove(&event.key());
//!         } else if let Some(request) = event.into_request() {
//!             let mut qp = new_qp(request.id());
//!             match request.accept(&mut qp, &Params::new()) {
//!                 Ok(id) => drop(connections.insert(id.key(), (id, qp))),
//!                 Err(failure) => eprintln!("{failure}"),
//!             }
//!         }
//!     }
//! }
//! ```

mod addressing;
mod channel;
pub(crate) mod device;
mod diagnosis;
pub(crate) mod event;
mod file;
mod handshake;
mod id;
mod multicast;
mod params;
mod queue_pair;
mod request;
mod route;
pub(crate) mod table;
mod transitions;

pub use addressing::Service;
pub use channel::{EventChannel, Events};
pub use device::{DevicePort, Interface, Transport, interfaces};
pub use event::{Event, EventKind};
pub use id::{Identifier, IdentifierBuilder, PortSpace};
pub use multicast::Membership;
pub use params::{Params, PeerParams};
pub use queue_pair::{
    AddressVector, Destination, Ece, GlobalRoute, QpAttributes, QpState, QpType, QueuePair, ReadDepths,
};
pub use request::{AnswerError, Request};
pub use route::PathRecord;
pub use table::Key;
