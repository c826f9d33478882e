//! Byte streams, on real devices.
#![cfg(feature = "verbs")]

mod pair;
mod pieces;
mod stock;
