//! `--label`: putting its host's name before each line of output.

use crate::child;
use crate::signals::Signals;
use ferrule::host::fd;
use ferrule::host::tuning::SIGNAL_GRACE;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::thread;

/// A longer line is broken.
const MAX_LINE: u64 = 1 << 20;

pub struct Labels {
    /// Each thread holds it, so the other end becomes ready when they have all finished.
    working: Arc<PipeWriter>,
    finished: PipeReader,
}

impl Labels {
    pub fn new() -> io::Result<Self> {
        io::pipe().map(|(finished, working)| Self { working: working.into(), finished })
    }

    /// A pipe whose lines go to `output`, whole. It breaks when `output` does.
    pub fn pipe(
        &self,
        host: &str,
        mut output: impl Write + Send + 'static,
    ) -> io::Result<PipeWriter> {
        let ((reader, writer), label) = (io::pipe()?, format!("[{host}] "));
        let (mut reader, working) = (BufReader::new(reader), self.working.clone());
        thread::Builder::new().spawn(move || -> io::Result<()> {
            let _working = working;
            loop {
                let mut line = label.clone().into_bytes();
                if reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                    return Ok(());
                }
                if !line.ends_with(b"\n") {
                    line.push(b'\n');
                }
                output.write_all(&line)?;
            }
        })?;
        Ok(writer)
    }

    /// Waits until the last writer has gone and all lines are out. A reader that has stalled gets
    /// only a while, once we have been asked to end.
    pub fn finish(self, signals: &Signals) {
        drop(self.working);
        let mut fds = [child::readable(&self.finished), signals.readable()];
        while fds[0].revents == 0 && !signals.was_asked_to_end() {
            fd::poll(&mut fds, None);
            signals.take_ending();
        }
        fd::poll(&mut fds[..1], Some(SIGNAL_GRACE));
    }
}
