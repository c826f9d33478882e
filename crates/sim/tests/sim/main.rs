//! The simulator's promises, its likeness to real devices, and `net` under it.

mod corners;
mod devices;
mod endings;
mod explore;
mod faults;
mod killed_peer;
mod overload;
mod packing;
mod readme;
mod runs;
mod scenarios;
mod support;
