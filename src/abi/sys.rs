//! The C definitions: our own `infiniband/verbs.h` and the kernel's uverbs interface.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code)]
#![allow(unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]

use libc::{pthread_cond_t, pthread_mutex_t, timespec};

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
