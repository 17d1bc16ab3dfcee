//! Packet layouts and checksums. No state.
#![forbid(unsafe_code)]

pub mod uet;
