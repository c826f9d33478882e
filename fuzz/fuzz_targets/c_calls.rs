//! Sequences of calls of the C library against the model of the kernel.
#![no_main]

#[path = "../../crates/librdmacm/tests/model/driver.rs"]
mod driver;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    driver::c_calls(data);
});
