//! Arbitrary replies of the kernel, and addresses.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ucma_model::fuzz::decode(data));
