//! The calls of `ferrule/faults.h`, which stands for their manual page.

use super::entry;
use super::handle::Object;
use super::qp::QueuePair;
use super::sys::*;
use crate::engine;
use crate::host::{Result, ensure, error};
use crate::link::cluster::Cluster;
use crate::link::fault::{self, Fault, Injection, PacketFaults, Qps, Sides, Target};
use crate::verbs::RequestFault;
use std::ffi::{CStr, c_char, c_int, c_uint};

/// # Safety
/// The pointer is null or a C string.
unsafe fn optional(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// # Safety
/// As for `optional`.
unsafe fn required(text: *const c_char, name: &str) -> Result<String> {
    // SAFETY: the caller's promise.
    unsafe { optional(text) }.ok_or_else(|| error!(EINVAL, "{name} is NULL"))
}

fn qps(qp: i64) -> Result<Qps> {
    match i32::try_from(qp) {
        Ok(FERRULE_ALL_QPS) => Ok(Qps::All),
        Ok(FERRULE_NEXT_QP) => Ok(Qps::Next),
        _ => qp.try_into().map(Qps::One).map_err(|_| error!(EINVAL, "{qp} is no QP's number")),
    }
}

fn request(qps: Qps, nth: u64, status: c_int) -> Result<Fault> {
    let fault = match status {
        FERRULE_LOSE_REQUEST => RequestFault::Lose,
        FERRULE_FAIL_QP => RequestFault::FAIL_QP,
        status => fault::ending_with(&status.to_string())?,
    };
    Fault::request(qps, nth, fault)
}

/// # Safety
/// As for `optional`.
unsafe fn packets(qps: Qps, faults: *const c_char) -> Result<Fault> {
    // SAFETY: the caller's promise.
    let text = unsafe { optional(faults) }.unwrap_or_default();
    Ok(Fault::Packets { qps, faults: PacketFaults::parse(&text)? })
}

/// # Safety
/// As for `optional`, for both.
unsafe fn on_target(
    call: &str,
    (target, device): (*const c_char, *const c_char),
    fault: impl FnOnce() -> Result<Fault>,
) -> c_int {
    entry::status(call, || {
        // SAFETY: the caller's promise.
        let (target, device) = unsafe { (optional(target), optional(device)) };
        let injection = Injection { fault: fault()?, device };
        match target {
            Some(name) => {
                Target::find(&name, injection.device.as_deref(), None)?.inject(&injection)
            }
            None => engine::inject_here(&injection),
        }
    })
}

/// # Safety
/// The verb's contract.
unsafe fn on_qp(call: &str, qp: *mut ibv_qp, fault: impl FnOnce(Qps) -> Result<Fault>) -> c_int {
    entry::status(call, || {
        // SAFETY: the caller's promise.
        let qp = &unsafe { QueuePair::of(qp) }?.qp;
        qp.inject(fault(Qps::One(qp.number()))?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_port_down(
    target: *const c_char,
    device: *const c_char,
) -> c_int {
    let fault = || Ok(Fault::Port { is_down: true });
    // SAFETY: the verb's contract.
    unsafe { on_target("ferrule_fault_port_down", (target, device), fault) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_port_up(
    target: *const c_char,
    device: *const c_char,
) -> c_int {
    let fault = || Ok(Fault::Port { is_down: false });
    // SAFETY: the verb's contract.
    unsafe { on_target("ferrule_fault_port_up", (target, device), fault) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_packets(
    target: *const c_char,
    device: *const c_char,
    qp: i64,
    faults: *const c_char,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { on_target("ferrule_fault_packets", (target, device), || packets(qps(qp)?, faults)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_qp(
    target: *const c_char,
    device: *const c_char,
    qp: i64,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { on_target("ferrule_fault_qp", (target, device), || Fault::fail_qp(qps(qp)?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_request(
    target: *const c_char,
    device: *const c_char,
    qp: i64,
    nth: u64,
    status: c_int,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        on_target("ferrule_fault_request", (target, device), || request(qps(qp)?, nth, status))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_clear(
    target: *const c_char,
    device: *const c_char,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { on_target("ferrule_fault_clear", (target, device), || Ok(Fault::Clear)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_qp_fault_packets(qp: *mut ibv_qp, faults: *const c_char) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { on_qp("ferrule_qp_fault_packets", qp, |qps| packets(qps, faults)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_qp_fault(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { on_qp("ferrule_qp_fault", qp, Fault::fail_qp) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_qp_fault_request(
    qp: *mut ibv_qp,
    nth: u64,
    status: c_int,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { on_qp("ferrule_qp_fault_request", qp, |qps| request(qps, nth, status)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_partition(
    a: *const c_char,
    b: *const c_char,
    flags: c_uint,
) -> c_int {
    entry::status("ferrule_fault_partition", || {
        ensure!(flags & !FERRULE_RDMA_ONLY == 0, EINVAL, "flags {flags:#x} has unknown bits");
        // SAFETY: the verb's contract.
        let (a, b) = unsafe { (required(a, "a")?, required(b, "b")?) };
        Sides::find(&Cluster::find(None)?, &a, &b)?.partition(flags & FERRULE_RDMA_ONLY != 0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_heal(a: *const c_char, b: *const c_char) -> c_int {
    entry::status("ferrule_fault_heal", || {
        if a.is_null() && b.is_null() {
            return fault::heal_all(&Cluster::find(None)?);
        }
        // SAFETY: the verb's contract.
        let (a, b) = unsafe { (required(a, "a")?, required(b, "b")?) };
        Sides::find(&Cluster::find(None)?, &a, &b)?.heal()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_fault_kill(host: *const c_char) -> c_int {
    entry::status("ferrule_fault_kill", || {
        // SAFETY: the verb's contract.
        let (host, cluster) = (unsafe { required(host, "host") }?, Cluster::find(None)?);
        cluster.kill(cluster.rank(&host)?)
    })
}
