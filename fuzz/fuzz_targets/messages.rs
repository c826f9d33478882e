//! The message protocol, between two honest ends and against a peer that sends anything.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ucma::internal::fuzz_messages(data));
