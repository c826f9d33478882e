//! The data path: devices, queues and registered memory, on libibverbs.
//!
//! The device works on memory while the program runs on, so no post borrows. A [`Buffer`] moves
//! into a post and comes back in its [`Completion`]. Memory that a peer can reach is a [`Region`],
//! which is only copied in and out. Each object keeps alive what it was made from, so they can be
//! dropped in any order, and all are `Send` and `Sync`.
//!
//! ```no_run
//! use ucma::verbs::{Buffer, CompletionQueue, Device, ProtectionDomain, QueuePair, Work};
//!
//! # fn connect(_: &QueuePair) {}
//! let device = Device::open_by_name("rxe0")?;
//! let pd = ProtectionDomain::new(&device)?;
//! let cq = CompletionQueue::new(&device, 32)?;
//! let qp = QueuePair::builder(&pd, &cq).send_depth(16).receive_depth(16).build()?;
//! connect(&qp); // with `ucma::cm`
//!
//! let mut buffer = Buffer::new(&pd, 4096)?;
//! buffer.extend_from_slice(b"hello")?;
//! qp.post(Work::send(buffer))?;
//! let completion = loop {
//!     if let Some(completion) = cq.poll()? {
//!         break completion;
//!     }
//! };
//! completion.result()?;
//! let buffer = completion.into_buffer();
//! # Ok::<(), ucma::Error>(())
//! ```

mod address_handle;
mod async_event;
#[allow(missing_docs, reason = "exported for the C library only")]
pub(crate) mod attributes;
mod batch;
mod bounds;
mod buffer;
mod claims;
mod completion;
mod completion_channel;
mod completion_queue;
mod copying;
pub(crate) mod deferral;
mod device;
mod diagnosis;
mod discovery;
mod drain;
pub(crate) mod fork_gate;
mod handshake;
mod held;
mod ledger;
mod local;
mod multicast;
mod opcode;
mod ops;
mod port;
mod post;
mod protection_domain;
pub(crate) mod provider;
mod queue_key;
mod queue_pair;
mod queue_pair_builder;
mod receive;
mod region;
mod register_error;
mod registration;
mod remote_region;
mod request;
pub(crate) mod ring;
mod route;
mod shared_receive_queue;
mod wait;
mod work;
mod work_error;

pub use address_handle::AddressHandle;
pub use async_event::{AsyncEvent, AsyncEventKind};
pub use batch::Batch;
pub use buffer::Buffer;
pub use completion::{Completion, GRH_LEN};
pub use completion_channel::CompletionChannel;
pub use completion_queue::CompletionQueue;
pub use device::{Device, Limits};
pub use discovery::DeviceInfo;
pub use local::Local;
pub use opcode::Opcode;
pub use port::{LinkLayer, Port, PortState};
pub use protection_domain::ProtectionDomain;
pub use queue_key::QueueKey;
pub use queue_pair::QueuePair;
pub use queue_pair_builder::QueuePairBuilder;
pub use region::{Access, Region};
pub use register_error::RegisterError;
pub use remote_region::RemoteRegion;
pub use shared_receive_queue::SharedReceiveQueue;
pub use work::Work;
pub use work_error::WorkError;

pub(crate) use completion_queue::RawCompletion;
pub(crate) use handshake::Resending;
pub(crate) use provider::sys;

use crate::sync::lock;
