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
//!
//! # Coming from librdmacm
//!
//! - Nothing is acknowledged or destroyed by a call. Events and ids are values, dropped in any order.
//! - An id does not own a queue pair. Pass yours to the calls that move it from state to state.
//! - Fetching an event changes no queue pair. A client gets `ConnectResponse` on every transport, and calls
//!   `establish`. Only a server, and a datagram lookup, gets `Established`.
//! - There are no synchronous ids. Wait with `channel.next()?.require(kind)?`, or let `net` do the whole handshake.
//! - [`Params::new`] has read depths of 16 and the most retries, where a zeroed `rdma_conn_param` has none.
//!
//! In the tables, `id` is an [`Identifier`], `channel` an [`EventChannel`] and `request` a [`Request`].
//!
//! ## Channels and events
//!
//! | C | Rust |
//! |---|---|
//! | `rdma_create_event_channel` | `EventChannel::open()` |
//! | `rdma_destroy_event_channel` | Drop it. `channel.shutdown()` first wakes the threads that wait on it. |
//! | `rdma_get_cm_event` | `channel.next()`, `next_timeout`, `try_next`, or `fetch` for a batch |
//! | `rdma_ack_cm_event` | Nothing |
//! | `rdma_event_str` | `EventKind` is `Display`. `event.error()` explains a failure. |
//! | `rdma_write_cm_event` | `id.write_event(status, argument)` |
//! | `channel->fd` | `channel.as_fd()` |
//! | `event->id`, `event->listen_id` | `event.key()`; `request.id()` and `request.listener()` after `event.into_request()` |
//! | `event->param.conn`, `event->param.ud` | `event.private_data()`, `peer_params()`, `destination()` |
//!
//! ## Ids and addresses
//!
//! | C | Rust |
//! |---|---|
//! | `rdma_create_id` | `channel.create_id(space)`, or `channel.id_builder(space)` |
//! | `rdma_destroy_id` | Drop it. For thousands, `channel.destroy_all(ids)`. |
//! | `rdma_migrate_id` | `id.migrate(&channel)`, `request.migrate(&channel)`. A listener cannot move. |
//! | `rdma_bind_addr` | `id.bind(address)` |
//! | `rdma_listen` | `id.listen(backlog)` |
//! | `rdma_resolve_addr` | `id.resolve_addr(source, peer, timeout)` |
//! | `rdma_resolve_route` | `id.resolve_route(timeout)` |
//! | `rdma_get_local_addr`, `rdma_get_peer_addr` | `id.local_addr()`, `id.peer_addr()` |
//! | `rdma_get_src_port`, `rdma_get_dst_port` | `port()` of those, in native byte order |
//! | `rdma_getaddrinfo`, `rdma_freeaddrinfo` | `str::parse::<Address>`, `std::net::ToSocketAddrs` or `Address::infiniband`. The `ibacm` service is not asked. |
//! | `rdma_resolve_addrinfo`, `rdma_query_addrinfo` | `id.resolve_service(service)`, `id.services()`, for InfiniBand services |
//! | `rdma_get_devices`, `rdma_free_devices` | `verbs::Device::list()`, or `cm::interfaces()` for their addresses |
//! | `id->context` | `id.set_context(value)`, `id.context()`, `event.context()` |
//! | `id->verbs`, `id->port_num` | `verbs::Device::open(id.device()?)`, `id.device()?.port()` |
//! | `id->route.path_rec` | `id.paths()` |
//!
//! | `rdma_set_option` with | Rust |
//! |---|---|
//! | `RDMA_OPTION_ID_TOS` | `id.set_type_of_service(value)` |
//! | `RDMA_OPTION_ID_REUSEADDR` | `id.set_reuse_address(true)` |
//! | `RDMA_OPTION_ID_AFONLY` | `id.set_only_v6(true)` |
//! | `RDMA_OPTION_ID_ACK_TIMEOUT` | `id.set_ack_timeout(exponent)` |
//! | `RDMA_OPTION_IB_PATH` | `id.set_path(&record)` |
//!
//! ## Connections
//!
//! Each handshake call that takes a queue pair has a `_manual` twin, for programs that move theirs themselves.
//!
//! | C | Rust |
//! |---|---|
//! | `rdma_create_qp`, `rdma_create_qp_ex` | `verbs::QueuePair::builder(&pd, &cq).build()`, then `id.prepare(&qp)`. Any `cm::QueuePair` will do. |
//! | `rdma_destroy_qp` | Drop it. |
//! | `rdma_init_qp_attr` | `id.qp_attributes(state)` |
//! | `rdma_connect` | `id.connect(&qp, &params)` |
//! | `rdma_establish` | `id.establish(&qp)` |
//! | `rdma_accept` | `request.accept(&qp, &params)` |
//! | `rdma_reject`, `rdma_reject_ece` | `request.reject(data)`, `reject_ece`, or drop the request. A client calls them on its id. |
//! | `rdma_set_local_ece` | `params.ece(options)`. Without it, the queue pair's own are sent. |
//! | `rdma_get_remote_ece` | `request.peer_params().ece`, or the same of the response's event |
//! | `rdma_notify` | `id.notify_established()` |
//! | `rdma_disconnect` | `id.disconnect(&qp)`, or drop the id. |
//! | `rdma_create_ep`, `rdma_destroy_ep` | `net::Connection::connect(target)`, `net::Listener::bind(address)`; drop them. |
//! | `rdma_get_request` | `listener.next()` |
//!
//! ## Multicast
//!
//! | C | Rust |
//! |---|---|
//! | `rdma_join_multicast`, `rdma_join_multicast_ex` | `id.join_multicast(group, membership)`, then `qp.attach_multicast(&destination)` to receive |
//! | `rdma_leave_multicast` | `qp.detach_multicast(&destination)`, then `id.leave_multicast(group)` |
//!
//! ## `<rdma/rdma_verbs.h>`
//!
//! These types are in `ucma::verbs`.
//!
//! | C | Rust |
//! |---|---|
//! | `rdma_create_srq`, `rdma_create_srq_ex`, `rdma_destroy_srq` | `SharedReceiveQueue::new(&pd, depth)`; drop it. There are no XRC queues. |
//! | `rdma_reg_msgs` | `Buffer::new(&pd, capacity)` |
//! | `rdma_reg_read`, `rdma_reg_write` | `Region::new(&pd, len, access)` with `Access::REMOTE_READ` or `REMOTE_WRITE` |
//! | `rdma_dereg_mr` | Drop it. |
//! | `rdma_post_recv` | `qp.post_receive(token, buffer)` |
//! | `rdma_post_send`, `rdma_post_ud_send` | `qp.post(Work::send(..))`, `Work::send_to` |
//! | `rdma_post_read`, `rdma_post_write` | `qp.post(Work::read(..))`, `Work::write` |
//! | `rdma_post_recvv`, `rdma_post_sendv`, `rdma_post_readv`, `rdma_post_writev` | The same, with `Local::list(parts)` as the memory |
//! | `rdma_get_send_comp`, `rdma_get_recv_comp` | `cq.poll()`; to sleep, `cq.arm()` and the completion channel's `next_timeout` |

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
