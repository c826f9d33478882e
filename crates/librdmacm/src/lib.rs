//! `librdmacm.so.1`: librdmacm's C interface on top of [`ucma::cm`]. See `docs/c-library.md`.
//!
//! The connection manager is `cm`'s. This crate adds what the C contract asks for: structs that the
//! program reads, acknowledgements, synchronous ids, and queue pairs that move as events are fetched.
//!
//! # Layers
//!
//! Each row uses only those below it. `socket` stands beside them, on `device` and `entry`.
//!
//! | Files | Job |
//! |---|---|
//! | `addressing`, `handshake`, `multicast`, `queues`, `lookup`, `migration`, `endpoint` | The calls on an id |
//! | `fetch`, `translation` | Waiting for an event, and acting on it |
//! | `lifetime`, `synthetic`, `event`, `route`, `queue_pair`, `id` | Ids and their events |
//! | `channel`, `acknowledgements`, `services`, `addrinfo`, `trigger`, `device` | What ids are made of |
//! | `abi`, `ibv`, `entry`, `kernel` | The edges: C, libibverbs and the kernel |
//!
//! # Safety
//!
//! Every exported function trusts its pointers to be null or as its manual page describes them. Where
//! it can, it takes them as `Option<&T>`, which has the same representation.
//!
//! # Locks
//!
//! An id's lock comes first; those of its unacknowledged events, a channel and the device registry come last. None is held while
//! waiting for an event or for the program. An object that came through a fork is never locked.

mod abi;
mod acknowledgements;
mod addressing;
mod addrinfo;
mod channel;
mod device;
mod endpoint;
mod entry;
mod event;
mod fetch;
mod handshake;
mod ibv;
mod id;
mod kernel;
mod lifetime;
mod lookup;
mod migration;
mod multicast;
mod queue_pair;
mod queues;
mod route;
mod services;
mod socket;
mod synthetic;
mod translation;
mod trigger;

pub use kernel::stand_in_for_the_kernel;
