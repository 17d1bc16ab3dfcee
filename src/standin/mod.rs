//! What the kernel would supply: RDMA's part of sysfs, NETLINK_RDMA, and the uverbs and rdma_cm
//! device files.
//!
//! The libc hooks in `hooks/` are C and exist in `libferrule.so` alone. They pass what concerns us
//! to the functions of `edge`.

mod edge;
mod live;
mod netlink;
mod paths;
mod pci;
mod port;
mod processes;
mod rdma_cm;
mod sysfs;
pub mod tree;
mod uverbs;
