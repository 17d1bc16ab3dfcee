//! The life of each work request, from its post to its completion, for `--trace`.

use super::cq::{Completion, CompletionOpcode, Status};
use super::send::{Operation, SendWqe};
use super::types::Sge;
use crate::host::Result;
use crate::host::sync::Mutex;
use crate::host::trace::{SliceId, Trace};
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

/// The status of a request that ends without a completion: its queue was reset or destroyed, or
/// another request of its `ibv_wr_*` batch was refused.
const DISCARDED: &str = "DISCARDED";

struct Request {
    /// A send's address, or a receive's `wr_id`. Of those with one key, the oldest ends first.
    key: u64,
    wr_id: u64,
    opcode: &'static str,
    slice: SliceId,
}

/// The requests of one queue that have not ended.
pub(super) struct QueueTrace {
    trace: Arc<Trace>,
    name: String,
    requests: Mutex<VecDeque<Request>>,
}

impl QueueTrace {
    pub fn new(trace: &Arc<Trace>, name: String) -> Self {
        Self { trace: trace.clone(), name, requests: Mutex::default() }
    }

    #[cold]
    pub fn post_send(&self, wqe: &SendWqe, qp: u32, is_signaled: bool) {
        let (opcode, len) = (opcode_name(&wqe.wr.operation), wqe.len);
        let args = format_args!(r#""qp":{qp},"bytes":{len},"signaled":{is_signaled}"#);
        self.requests.lock().push_back(self.begin(key_of(wqe), wqe.wr.wr_id, opcode, args));
    }

    #[cold]
    pub fn complete_send(&self, wqe: &SendWqe, status: Status) {
        self.end(key_of(wqe), format_args!(r#""status":"{status}""#));
    }

    #[cold]
    pub fn discard_send(&self, wqe: &SendWqe) {
        self.end(key_of(wqe), format_args!(r#""status":"{DISCARDED}""#));
    }

    /// Another thread may complete the receive as soon as `post` has queued it.
    #[cold]
    pub fn post_receive(
        &self,
        wr_id: u64,
        sges: &[Sge],
        post: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (mut requests, capacity) = (self.requests.lock(), Sge::total(sges));
        post()?;
        let args = format_args!(r#""capacity":{capacity}"#);
        requests.push_back(self.begin(wr_id, wr_id, "RECV", args));
        Ok(())
    }

    #[cold]
    pub fn complete_receive(&self, completion: &Completion) {
        let &Completion { wr_id, qp_num, byte_len, status, opcode, .. } = completion;
        let is_write = opcode == CompletionOpcode::ReceiveWriteImmediate;
        let opcode = if is_write { "RECV_RDMA_WITH_IMM" } else { "RECV" };
        let args = format_args!(
            r#""opcode":"{opcode}","qp":{qp_num},"bytes":{byte_len},"status":"{status}""#
        );
        self.end(wr_id, args);
    }

    pub fn discard_all(&self) {
        for request in self.requests.lock().drain(..) {
            self.write_end(&request, format_args!(r#""status":"{DISCARDED}""#));
        }
    }

    /// Viewers would round a `wr_id` that is a number.
    fn begin(&self, key: u64, wr_id: u64, opcode: &'static str, args: fmt::Arguments) -> Request {
        let args = format_args!(r#""wr_id":"{wr_id:#x}","opcode":"{opcode}",{args}"#);
        let slice = self.trace.begin(format_args!("{} {opcode}", self.name), args);
        Request { key, wr_id, opcode, slice }
    }

    fn end(&self, key: u64, args: fmt::Arguments<'_>) {
        let mut requests = self.requests.lock();
        let index = requests.iter().position(|request| request.key == key);
        index.and_then(|index| requests.remove(index)).inspect(|it| self.write_end(it, args));
    }

    fn write_end(&self, &Request { wr_id, opcode, slice, .. }: &Request, args: fmt::Arguments) {
        let args = format_args!(r#""wr_id":"{wr_id:#x}",{args}"#);
        self.trace.end(slice, format_args!("{} {opcode}", self.name), args);
    }
}

impl Drop for QueueTrace {
    fn drop(&mut self) {
        self.discard_all();
    }
}

/// A posted request never moves.
fn key_of(wqe: &SendWqe) -> u64 {
    std::ptr::from_ref(wqe).addr() as u64
}

/// As in `IBV_WR_*`.
fn opcode_name(operation: &Operation) -> &'static str {
    match operation {
        Operation::Send { immediate: None } => "SEND",
        Operation::Send { .. } => "SEND_WITH_IMM",
        Operation::SendInvalidate { .. } => "SEND_WITH_INV",
        Operation::Write { immediate: None, .. } => "RDMA_WRITE",
        Operation::Write { .. } => "RDMA_WRITE_WITH_IMM",
        Operation::Read { .. } => "RDMA_READ",
        Operation::CompareSwap { .. } => "ATOMIC_CMP_AND_SWP",
        Operation::FetchAdd { .. } => "ATOMIC_FETCH_AND_ADD",
        Operation::AtomicWrite { .. } => "ATOMIC_WRITE",
        Operation::Flush { .. } => "FLUSH",
        Operation::LocalInvalidate { .. } => "LOCAL_INV",
        Operation::Bind(_) => "BIND_MW",
    }
}
