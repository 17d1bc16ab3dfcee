//! Faults that wait for particular requests of a send queue.

use super::cq::Status;
use super::exec::WrError;
use super::qp::Qp;
use super::types::Event;
use crate::host::counters::Counter;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestFault {
    /// Its first packet is lost, once.
    Lose,
    /// It does not leave, and ends with this status.
    End(Status),
}

impl RequestFault {
    /// Only a QP in the error state flushes a request.
    pub const FAIL_QP: Self = Self::End(Status::Flushed);

    /// Reads an error status as `IBV_WC_RETRY_EXC_ERR`, `retry_exc_err` or `12`. Fails with those
    /// that it accepts.
    pub fn ending_with(text: &str) -> Result<Self, String> {
        use Status::*;
        const ERRORS: [Status; 14] = [
            LocalLength,
            LocalQpOperation,
            LocalProtection,
            Flushed,
            MwBind,
            BadResponse,
            LocalAccess,
            RemoteInvalidRequest,
            RemoteAccess,
            RemoteOperation,
            RetryExceeded,
            RnrRetryExceeded,
            RemoteInvalidRdRequest,
            General,
        ];
        let text = text.trim().to_uppercase();
        let name = text.strip_prefix("IBV_WC_").unwrap_or(&text);
        let is_it =
            |&status: &Status| name == status.to_string() || name.parse() == Ok(status as u8);
        let names = || ERRORS.map(|status| status.to_string()).join(", ");
        ERRORS.into_iter().find(is_it).map(Self::End).ok_or_else(names)
    }
}

/// By the number that the send queue gives a request as it is posted. While there is any, the
/// transport passes each request to [`Qp::meet_fault`], and so takes no short cut.
#[derive(Debug, Default)]
pub struct RequestFaults(BTreeMap<u64, RequestFault>);

impl RequestFaults {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For the `nth` request, counted from 1, of those that follow the `posted` ones.
    pub fn insert(&mut self, posted: u64, nth: u64, fault: RequestFault) {
        self.0.insert(posted.saturating_add(nth - 1), fault);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The queue has dropped its `posted` requests, and numbers the next from zero.
    pub fn renumber(&mut self, posted: u64) {
        let later = self.0.split_off(&posted).into_iter();
        self.0 = later.map(|(request, fault)| (request - posted, fault)).collect();
    }
}

impl Qp {
    /// For a request that is about to begin. Returns whether its first packet is to be lost.
    #[inline]
    pub fn meet_fault(&mut self, request: u64) -> Result<bool, WrError> {
        if self.faults.is_empty() { Ok(false) } else { self.take_fault(request) }
    }

    #[cold]
    fn take_fault(&mut self, request: u64) -> Result<bool, WrError> {
        // Those for earlier requests are left if a flush has ended these.
        while let Some(first) = self.faults.0.first_entry().filter(|first| *first.key() < request) {
            first.remove();
        }
        match self.faults.0.remove(&request) {
            None => Ok(false),
            Some(RequestFault::Lose) => Ok(true),
            Some(RequestFault::End(status)) => {
                self.count(Counter::InjectedRequestFailures);
                Err(WrError::new(status, "an injected fault"))
            }
        }
    }

    /// Says why a request is about to complete with an error, and fails the QP if that is the fault.
    #[cold]
    pub fn announce_error(&mut self, wr_id: u64, WrError { status, reason }: &WrError) {
        self.explain(wr_id, *status, format_args!("{reason}"));
        if RequestFault::End(*status) == RequestFault::FAIL_QP {
            self.enter_error();
            self.raise(Event::QpFatal);
        }
    }
}
