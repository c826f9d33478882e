//! A session of `ucma-transfer`, against a peer that sends anything.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    ucma_transfer::fuzz(data);
});
