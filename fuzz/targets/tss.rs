#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ferrule::link::fuzz::tss(input));
