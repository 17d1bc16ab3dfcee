//! Asking the processes that have a device open, for what the kernel would know of them.

use crate::host::interfaces::DeviceInfo;
use crate::host::tuning::SURVEY_WAIT;
use crate::host::{Error, Result};
use crate::link::survey::Survey;
use serde_json::{Value, json};

/// Each process's id and answer. One that is stopped, or another user's, is left out.
pub fn ask(device: &DeviceInfo, command: &str) -> Result<Vec<(u32, Value)>> {
    let replies = Survey::new(&json!({ "command": command }), &[])
        .run_on(|address| device.covers(address), SURVEY_WAIT)
        .map_err(|cause| Error::system(&cause, format_args!("cannot ask the processes")))?;
    Ok(replies.into_iter().filter_map(|reply| Some((reply.pid, reply.answer.ok()?))).collect())
}
