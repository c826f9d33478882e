//! Sequences of calls against the model of the kernel.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    ucma_model::fuzz::calls(data);
});
