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
//! Items that sideway 0.4.3 lacks are marked "An addition".

mod channel;
mod error;
mod event;
mod identifier;
mod parameter;

pub use channel::{EventChannel, PortSpace};
pub use error::*;
pub use event::{Event, EventType};
pub use identifier::Identifier;
pub use parameter::ConnectionParameter;
