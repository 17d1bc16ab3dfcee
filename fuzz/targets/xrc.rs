#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ferrule::transport::roce::xrc::fuzz::run(input));
