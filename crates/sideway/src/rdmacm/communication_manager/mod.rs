//! sideway's connection manager API, on [`ucma::cm`].
//!
//! The program creates its queue pairs, and moves them with the attributes that their ids give it:
//!
//! ```no_run
//! # use ucma_sideway as sideway;
//! use std::{error::Error, sync::Arc};
//! use sideway::ibverbs::queue_pair::{BasicQueuePair, QueuePair, QueuePairState::*};
//! use sideway::rdmacm::communication_manager::*;
//!
//! /// Connects an id whose route is resolved.
//! fn connect(channel: &Arc<EventChannel>, id: &Identifier, qp: &mut BasicQueuePair) -> Result<(), Box<dyn Error>> {
//!     qp.modify(&id.get_qp_attr(Init)?)?;
//!     let mut parameter = ConnectionParameter::default();
//!     parameter.setup_qp_number(qp.qp_number()).setup_private_data(b"hello");
//!     id.connect(parameter)?;
//!
//!     match channel.get_cm_event()?.event_type() {
//!         EventType::ConnectResponse => {
//!             for state in [Init, ReadyToReceive, ReadyToSend] {
//!                 qp.modify(&id.get_qp_attr(state)?)?;
//!             }
//!             Ok(id.establish()?)
//!         }
//!         // On iWARP, the driver has moved the queue pair.
//!         EventType::Established => Ok(()),
//!         other => Err(format!("not connected: {other:?}").into()),
//!     }
//! }
//! ```
//!
//! Items that sideway 0.4.3 lacks are marked "An addition". They include those of its main branch.

mod channel;
mod error;
mod event;
mod identifier;
mod parameter;

use std::sync::Arc;

pub use channel::{EventChannel, PortSpace};
pub use error::*;
pub use event::{Event, EventType};
pub use identifier::Identifier;
pub use parameter::ConnectionParameter;

use crate::devices;
use crate::ibverbs::device_context::DeviceContext;

/// The context of each device: the same `Arc` that its ids get. An addition.
///
/// A device that cannot be opened is left out. If that leaves none, the error says why.
pub fn get_devices() -> Result<Vec<Arc<DeviceContext>>, GetDevicesError> {
    devices::all().map_err(|error| GetDevicesErrorKind::from(error).into())
}
