//! Ferrule: a software RDMA device that stock libibverbs loads as a provider.
//!
//! Each module imports only from those listed before it: `wire`, `host`, `memory`, `verbs`,
//! `transport`, `link`, `engine`, `abi`, `standin`.

pub mod abi;
pub mod engine;
pub mod host;
pub mod link;
pub mod memory;
pub mod standin;
pub mod transport;
pub mod verbs;
pub mod wire;
