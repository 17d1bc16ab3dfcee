//! Finding the processes that have a device open in this network namespace, and asking them.

use super::control::{self, Call, Status};
use crate::host::clock;
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

/// What one of a process's devices made of a request.
pub struct Reply {
    pub pid: u32,
    pub uid: u32,
    pub answer: Result<Value, NoAnswer>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NoAnswer {
    Forbidden,
    Silent,
}

impl NoAnswer {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Forbidden => "belongs to another user; ask as that user or as root",
            Self::Silent => "does not answer; it may be stopped",
        }
    }
}

/// Puts one request to processes, once or repeatedly.
pub struct Survey {
    request: String,
    /// The processes to ask; all if there is none.
    pids: Vec<u32>,
    /// By socket. Calling a stopped process again and again would fill its backlog.
    unanswered: BTreeMap<String, Call>,
}

impl Survey {
    pub fn new(request: &Value, pids: &[u32]) -> Self {
        Self { request: request.to_string(), pids: pids.into(), unanswered: BTreeMap::new() }
    }

    /// Asks them all at once, so that those that are stopped cost `timeout` only once.
    pub fn run(&mut self, timeout: Duration) -> io::Result<Vec<Reply>> {
        self.run_on(|_| true, timeout)
    }

    /// The same for the devices whose primary address is `wanted`.
    pub fn run_on(
        &mut self,
        wanted: impl Fn(IpAddr) -> bool,
        timeout: Duration,
    ) -> io::Result<Vec<Reply>> {
        let sockets = control::sockets(wanted).map_err(|cause| {
            io::Error::other(format!("cannot read {}: {cause}", control::SOCKET_TABLE))
        })?;
        let mut earlier = std::mem::take(&mut self.unanswered);
        let mut calls = Vec::new();
        for name in sockets {
            match earlier.remove(&name) {
                Some(call) => calls.push((name, call)),
                None => calls.extend(self.call(&name)?.map(|call| (name, call))),
            }
        }
        let (deadline, mut replies) = (clock::now() + timeout, Vec::new());
        for (name, call) in calls {
            let Call { pid, uid, .. } = call;
            let answer = match call.answer(deadline - clock::now().min(deadline)) {
                Ok((Status::Done, text)) => Ok(serde_json::from_str(&text)?),
                Ok((Status::Forbidden, _)) => Err(NoAnswer::Forbidden),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.unanswered.insert(name, call);
                    Err(NoAnswer::Silent)
                }
                // It answers on another address, or it has just closed the device.
                Ok((Status::Elsewhere, _)) | Err(_) => continue,
            };
            // GVisor gives a socket's own process as its peer.
            let stated = answer.as_ref().ok().and_then(|answer: &Value| answer["pid"].as_u64());
            let pid = stated.filter(|_| pid == std::process::id()).map_or(pid, |pid| pid as u32);
            replies.push(Reply { pid, uid, answer });
        }
        replies.sort_by_key(|reply| (reply.pid, reply.answer.is_err()));
        Ok(replies)
    }

    fn call(&self, name: &str) -> io::Result<Option<Call>> {
        let call = match Call::connect(name) {
            Ok(call) => call,
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                return Err(io::Error::other(
                    "there are too many processes to ask; raise `ulimit -n`",
                ));
            }
            Err(_) => return Ok(None),
        };
        let is_wanted = self.pids.is_empty() || self.pids.contains(&call.pid);
        Ok((is_wanted && call.ask(&self.request).is_ok()).then_some(call))
    }
}

pub fn not_found(pid: u32) -> String {
    format!("process {pid} has no Ferrule device open in this network namespace")
}
