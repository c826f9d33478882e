//! sideway's devices and queue pairs, for programs that use [`ucma::cm`] directly.
//!
//! The connection manager then moves the queue pair through its states, on every transport.
//! `examples/cm_with_sideway.rs` is a whole program.
//!
//! ```no_run
//! use ucma_sideway::bridge::{device_context, drive};
//! use ucma_sideway::ucma::cm::{Params, Request};
//!
//! fn accept(request: Request) -> Result<(), Box<dyn std::error::Error>> {
//!     let device = device_context(request.id().device()?)?;
//!     let cq = device.create_cq_builder().build()?;
//!     let mut builder = device.alloc_pd()?.create_qp_builder();
//!     let mut qp = builder.setup_send_cq(cq.clone()).setup_recv_cq(cq).build()?;
//!     let id = request.accept(drive(&mut qp, &device), &Params::new())?;
//!     // The connection lasts as long as `id`.
//!     Ok(())
//! }
//! ```

use std::io;

use ucma::cm::{self, QpAttributes, ReadDepths};

pub use crate::devices::device_context;
use crate::ibverbs::device_context::DeviceContext;
use crate::ibverbs::queue_pair::{ModifyQueuePairErrorKind, QueuePair};
use crate::{attributes, devices};

/// Lends a queue pair to a call of [`ucma::cm`]. `device` is the one that it was created on.
pub fn drive<'a>(qp: &'a mut impl QueuePair, device: &'a DeviceContext) -> impl cm::QueuePair + 'a {
    Driven { qp, device }
}

struct Driven<'a, Q> {
    qp: &'a mut Q,
    device: &'a DeviceContext,
}

impl<Q: QueuePair> cm::QueuePair for Driven<'_, Q> {
    fn number(&self) -> u32 {
        self.qp.qp_number()
    }

    fn modify(&mut self, transition: &QpAttributes) -> io::Result<()> {
        self.qp.modify(&attributes::convert(transition)).map_err(|error| match error.0 {
            ModifyQueuePairErrorKind::Ibverbs(source) => source,
            // These explain which transition or attribute was wrong, which says more than EINVAL.
            other => io::Error::other(other),
        })
    }

    fn max_read_depths(&self) -> ReadDepths {
        devices::max_read_depths(self.device)
    }
}
