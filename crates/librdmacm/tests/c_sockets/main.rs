//! Tests of the socket calls in `target/dist`.

mod ending;
#[path = "../c_library/library.rs"]
mod library;
mod parity;
mod preloaded;
mod programs;
mod trials;
