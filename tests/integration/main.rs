//! Ferrule as its users meet it: installed, under stock libraries and unmodified programs.
//!
//! One module a topic, and one binary for them all. `harness` says how to write a test.

mod harness;

mod c_tests;
mod capture;
mod check;
mod clients;
mod cluster;
mod conda_forge;
mod containers;
mod debugging;
mod devinfo;
mod discovery;
mod dissector;
mod encryption;
mod engine;
mod files;
mod given_up;
mod guest;
mod loading;
mod local;
mod man_pages;
mod middleware;
mod network_rules;
mod networks;
mod packages;
mod perftest;
mod pingpong;
mod plain_provider;
mod profiles;
mod programs;
mod proof;
mod pyverbs;
mod rdma_cm;
mod recipes;
mod ru_succession;
mod ru_tools;
mod sandboxes;
mod sanitizers;
mod settings;
mod sockets;
mod soft_roce;
mod survival;
mod uet_peer;
mod xrc;
