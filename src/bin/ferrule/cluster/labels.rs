//! `--label`: putting its host's name before each line of output.

use std::io::{self, BufRead, BufReader, PipeWriter, Read, Write};
use std::thread::{self, JoinHandle};

/// A longer line is broken.
const MAX_LINE: u64 = 1 << 20;

/// Dropping it waits until the last writer has gone and all lines are out.
#[derive(Default)]
pub struct Labels(Vec<JoinHandle<io::Result<()>>>);

impl Labels {
    /// A pipe whose lines go to `output`, whole. It breaks when `output` does.
    pub fn pipe(
        &mut self,
        host: &str,
        mut output: impl Write + Send + 'static,
    ) -> io::Result<PipeWriter> {
        let ((reader, writer), label) = (io::pipe()?, format!("[{host}] "));
        let mut reader = BufReader::new(reader);
        self.0.push(thread::Builder::new().spawn(move || {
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
        })?);
        Ok(writer)
    }
}

impl Drop for Labels {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}
