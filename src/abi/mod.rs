//! The C boundary: the provider's functions, the Ultra Ethernet entry points and those for faults.
//!
//! An entry point converts its arguments, calls safe code and converts the result. The rules of
//! the verbs live in `verbs`.
//!
//! # Safety
//! Every `unsafe extern "C"` function here has the contract of its verb's manual page: a pointer
//! is null or leads to what its type says, and an object is not used after it was destroyed. A
//! comment that says "the verb's contract" means this.

mod ah;
pub(crate) mod armings;
mod builder;
mod context;
mod cq;
mod cq_ex;
mod dm;
mod dmah;
pub(crate) mod entry;
mod events;
mod faults;
pub(crate) mod gids;
mod handle;
pub mod identity;
mod job;
mod leaks;
mod library;
mod mlx5;
mod mr;
mod mw;
mod pd;
mod plain;
mod post;
mod provider;
mod qp;
mod qp_attr;
mod resources;
mod ru;
mod sanitized;
mod section;
mod srq;
pub mod sys;
mod users;
mod vtable;
mod xrc;

pub(crate) use context::Context;
pub use library::PRIVATE_ABIS;
pub use provider::MODALIAS;
pub(crate) use provider::{note_discovery, register};

/// Each exported function has the type that its header in `include/ferrule` declares.
const _: () = {
    macro_rules! declared {
        ($($module:ident: $($function:ident)+;)+) => {
            $($(let _ = [sys::$function, $module::$function];)+)+
        };
    }
    declared! {
        ah: ibv_create_ah_ex ibv_ah_to_ah_ex;
        builder: ferrule_wr_atomic_write ferrule_wr_flush;
        cq: ferrule_create_cq_ex;
        faults: ferrule_fault_port_down ferrule_fault_port_up ferrule_fault_packets ferrule_fault_qp;
        faults: ferrule_fault_request ferrule_fault_clear ferrule_fault_partition ferrule_fault_heal;
        faults: ferrule_fault_kill ferrule_qp_fault ferrule_qp_fault_packets ferrule_qp_fault_request;
        job: ibv_alloc_job ibv_dealloc_job ibv_query_job ibv_export_job ibv_import_job;
        job: ibv_insert_addr ibv_remove_addr ibv_query_addr ibv_create_jkey ibv_destroy_jkey;
        mr: ferrule_reg_mr_ex;
        post: ibv_post_recv64;
        ru: ibv_query_qp_semantics ibv_attach_mr ibv_detach_mr;
    }
};
