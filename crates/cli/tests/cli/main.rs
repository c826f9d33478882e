//! The `ucma` program, run as its users run it.

mod bench;
mod doctor;
mod interface;
mod ping;
mod selftest;
mod support;
