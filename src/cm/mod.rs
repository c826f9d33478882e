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
mod attributes;
mod builder;
mod channel;
mod decode;
mod delivery;
mod device;
mod diagnosis;
mod event;
mod event_error;
mod event_kind;
mod events;
mod handshake;
mod identifier;
mod interfaces;
mod link;
mod multicast;
mod names;
mod options;
mod params;
mod path;
mod port_space;
mod queue_pair;
mod recent;
mod record;
mod request;
mod table;
mod transitions;
pub(crate) mod unstable;

pub use attributes::{AddressVector, Destination, GlobalRoute, QpAttributes, QpState};
pub use builder::IdentifierBuilder;
pub use channel::EventChannel;
pub use device::{DevicePort, Transport};
pub use event::Event;
pub use event_kind::EventKind;
pub use events::Events;
pub use identifier::Identifier;
pub use interfaces::{Interface, interfaces};
pub use multicast::Membership;
pub use params::{Params, PeerParams};
pub use path::PathRecord;
pub use port_space::{PortSpace, QpType};
pub use queue_pair::{Ece, QueuePair, ReadDepths};
pub use recent::Service;
pub use request::{AnswerError, Request};
pub use table::Key;
