//! A newer bindgen under the version number that rdma-sys asks for.

pub use newer::*;
