//! `librdmacm.so.1`: librdmacm's C interface on top of [`ucma::cm`]. See `docs/c-library.md`.
//!
//! The connection manager is `cm`'s. This crate adds what the C contract asks for: structs that the
//! program reads, acknowledgements, synchronous ids, and queue pairs that move as events are fetched.
//!
//! # Safety
//!
//! Every exported function trusts its pointers to be null or as its manual page describes them. Where
//! it can, it takes them as `Option<&T>`, which has the same representation.
//!
//! # Locks
//!
//! An id's lock comes first; a channel's and the device registry's are taken last. None is held while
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
mod handshake;
mod ibv;
mod id;
mod kernel;
mod lookup;
mod migration;
mod multicast;
mod notice;
mod queue_pair;
mod queues;
mod route;
mod socket;
mod translation;

pub use kernel::stand_in_for_the_kernel;
