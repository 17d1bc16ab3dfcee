//! Ferrule as its users meet it: installed, under stock libraries and unmodified programs.
//!
//! One module a topic, and one binary for them all. `harness` says how to write a test.

mod harness;

mod c_tests;
mod capture;
mod clients;
mod debugging;
mod devinfo;
mod perftest;
mod pingpong;
mod ru_tools;
mod settings;
