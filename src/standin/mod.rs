//! What the kernel would supply: RDMA's part of sysfs, and the uverbs device file.
//!
//! The libc hooks in `hooks/` are C and exist in `libferrule.so` alone. They pass what concerns us
//! to the functions of `edge`.

mod edge;
mod sysfs;
pub mod tree;
mod uverbs;
