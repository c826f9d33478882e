//! Tests of `target/dist`, most of them C programs that run on the stock library too.

mod interface;
mod library;
mod package;
mod parity;
mod programs;
mod trials;
