//! The simulated devices, behind a table of libibverbs' functions.
//!
//! One number names an object of any kind, and is never reused. It is a queue pair's number too.

mod memory;
mod objects;
pub mod provider;
mod queue_pair;
mod queues;
mod responder;
mod transport;

use std::collections::BTreeMap;

pub use transport::Event;

#[derive(Default)]
pub struct Nic {
    /// The process and the kind of each object.
    pub owners: BTreeMap<u32, (usize, &'static str)>,
    objects_made: u32,
    contexts: BTreeMap<u32, queues::Notices<queues::AsyncEvent>>,
    channels: BTreeMap<u32, queues::Notices<u32>>,
    registrations: BTreeMap<u32, memory::Registration>,
    completion_queues: BTreeMap<u32, queues::CompletionQueue>,
    shared_queues: BTreeMap<u32, queues::SharedQueue>,
    queue_pairs: BTreeMap<u32, queue_pair::QueuePair>,
}
