#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ferrule::transport::uet::fuzz::run_foreign(input));
