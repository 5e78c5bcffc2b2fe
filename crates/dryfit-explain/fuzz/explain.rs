//! The target that `scripts/fuzz` runs.

#![no_main]

#[path = "../tests/reading/promises.rs"]
mod promises;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    promises::check(input);
});
