//! The connection manager.

mod attributes;
mod device;
mod queue_pair;

pub use attributes::{AddressVector, Destination, GlobalRoute, QpAttributes, QpState};
pub use device::{DevicePort, Transport};
pub use queue_pair::{Ece, QueuePair, ReadDepths};
