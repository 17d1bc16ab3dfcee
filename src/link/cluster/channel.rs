//! A connection to a host's agent. Each message is a JSON object in a file in memory, which other
//! descriptors may follow. An answer with the member `error` is a refusal.

use crate::host::fd::{self, Fd};
use crate::host::file::File;
use crate::host::local::LocalSocket;
use crate::host::{Error, Result, bail, clock};
use serde_json::{Value, json};
use std::io::{self, ErrorKind};
use std::time::Duration;

#[derive(Debug)]
pub struct Channel(pub LocalSocket);

impl Channel {
    pub fn send(&self, message: &Value, fds: &[&Fd]) -> io::Result<()> {
        let mut file = File::anonymous(c"ferrule-cluster")?;
        file.append(message.to_string().as_bytes())?;
        self.0.send(&[0], &[&[file.fd()], fds].concat())
    }

    /// Fails with `WouldBlock` if no message waits, and with `UnexpectedEof` if none will come.
    pub fn receive(&self) -> io::Result<(Value, Vec<Fd>)> {
        let mut fds = self.0.receive(&mut [0])?.1.into_iter();
        let text = File::read_anonymous(&fds.next().ok_or(ErrorKind::UnexpectedEof)?)?;
        Ok((serde_json::from_str(&text)?, fds.collect()))
    }

    /// Whoever asked may have gone.
    pub fn answer(&self, outcome: Result<Value>) {
        let refusal = |error: Error| json!({ "error": error.to_string(), "errno": error.errno() });
        let _ = self.send(&outcome.unwrap_or_else(refusal), &[]);
    }

    pub fn wait_for_answer(&self, timeout: Duration) -> Result<Value> {
        let deadline = clock::now() + timeout;
        loop {
            let now = clock::now();
            fd::poll(&mut [self.0.fd().readable()], Some(deadline.max(now) - now));
            match self.receive() {
                Ok((answer, _)) => {
                    let Some(reason) = answer["error"].as_str() else { return Ok(answer) };
                    let errno = answer["errno"].as_i64().map_or(libc::EIO, |errno| errno as i32);
                    return Err(Error::new(errno, format_args!("{reason}")));
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    bail!(ECONNRESET, "the cluster has ended")
                }
                Err(_) if now >= deadline => bail!(ETIMEDOUT, "the cluster does not answer"),
                Err(_) => {}
            }
        }
    }
}
