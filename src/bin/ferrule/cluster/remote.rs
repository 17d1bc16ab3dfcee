//! A command that a host's agent runs for us, and the messages between the two.

use super::inherited::Inherited;
use crate::Failure;
use crate::run::{self, Variables};
use crate::signals::Caught;
use ferrule::host::clock::Time;
use ferrule::host::fd::Fd;
use ferrule::host::tuning::AGENT_WAIT;
use ferrule::link::cluster::{Channel, Cluster};
use rustix::process::getpgrp;
use serde_json::{Value, from_value, json};
use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub const CLUSTER_ENDED: &str = "the cluster has ended before its command";

/// What to run. The three standard streams follow as descriptors.
pub struct Start {
    pub words: Vec<OsString>,
    pub variables: Variables,
    /// The variables of the settings that were given as options.
    pub options: Vec<String>,
    pub folder: OsString,
    pub inherited: Inherited,
    /// The process group to join, with its session. Only the terminal's foreground group may read it.
    pub group: Option<(i32, i32)>,
}

pub struct Ending {
    pub status: ExitStatus,
    /// `ferrule fault kill` has ended it.
    pub with_host: bool,
    pub time: Time,
}

pub struct Remote {
    channel: Channel,
    /// It gets the terminal's signals without our help.
    pub shares_terminal: bool,
}

impl Remote {
    /// Runs it in our folder and environment, with `variables` added. It is killed if we end first.
    pub fn start(
        cluster: &Cluster,
        rank: usize,
        words: &[OsString],
        variables: &Variables,
        options: &[String],
        streams: [BorrowedFd; 3],
    ) -> Result<Self, Failure> {
        let group = session().filter(|_| streams[0].is_terminal());
        let start = Start {
            words: words.into(),
            variables: env::vars_os().chain(variables.iter().cloned()).collect(),
            options: options.into(),
            inherited: Inherited::ours(),
            folder: env::current_dir().map_or_else(|_| ".".into(), Into::into),
            group: group.map(|session| (getpgrp().as_raw_pid(), session)),
        };
        let [stdin, stdout, stderr] = streams.map(|stream| Fd::duplicate(stream.as_raw_fd()));
        let channel = cluster.connect(rank)?;
        channel.send(&start.to_json(), &[&stdin?, &stdout?, &stderr?])?;
        let answer = channel.wait_for_answer(AGENT_WAIT).map_err(|error| match error.errno() {
            libc::ENODEV => Failure { message: error.to_string(), status: 2 },
            libc::ECONNRESET | libc::ETIMEDOUT => error.into(),
            errno => run::cannot_run(&words[0], &io::Error::from_raw_os_error(errno)),
        })?;
        Ok(Self { channel, shares_terminal: answer["joined"] == true })
    }

    pub fn readable(&self) -> libc::pollfd {
        self.channel.0.fd().readable()
    }

    pub fn signal(&self, Caught { signal, is_from_terminal }: Caught) {
        if signal != libc::SIGCHLD && !(is_from_terminal && self.shares_terminal) {
            // SIGTSTP would not stop a process group that has no terminal.
            let signal = if signal == libc::SIGTSTP { libc::SIGSTOP } else { signal };
            let _ = self.channel.send(&json!({ "signal": signal }), &[]);
        }
    }

    /// `None` while it runs.
    pub fn ending(&self) -> Result<Option<Ending>, Failure> {
        match self.channel.receive() {
            Ok((message, _)) => {
                let status = ExitStatus::from_raw(from_value(message["status"].clone())?);
                let time = Time(from_value(message["time"].clone())?);
                Ok(Some(Ending { status, with_host: message["with_host"] == true, time }))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            // The agent has closed with a signal unread. Its last message may still wait.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => self.ending(),
            Err(_) => Err(CLUSTER_ENDED.into()),
        }
    }
}

/// `None` if its leader is outside our PID namespace.
pub fn session() -> Option<i32> {
    // SAFETY: the call takes no pointer.
    Some(unsafe { libc::getsid(0) }).filter(|&session| session > 0)
}

pub fn started(has_joined_group: bool) -> Value {
    json!({ "joined": has_joined_group })
}

pub fn signal_in(message: &Value) -> i32 {
    message["signal"].as_i64().unwrap_or(0) as i32
}

impl Ending {
    pub fn to_json(&self) -> Value {
        json!({ "status": self.status.into_raw(), "with_host": self.with_host, "time": self.time.0 })
    }
}

// Words and variables need not be UTF-8, so they go as arrays of bytes.
impl Start {
    fn to_json(&self) -> Value {
        let words: Vec<_> = self.words.iter().map(|word| word.as_bytes()).collect();
        let variables: Vec<_> = self
            .variables
            .iter()
            .map(|(name, value)| [name.as_bytes(), value.as_bytes()])
            .collect();
        let (folder, Inherited { umask, ignored_signals }) =
            (self.folder.as_bytes(), self.inherited);
        let start = (words, variables, &self.options, folder, umask, ignored_signals, self.group);
        json!({ "command": "start", "start": start })
    }

    pub fn from_json(request: &Value) -> serde_json::Result<Self> {
        type Fields =
            (Vec<Vec<u8>>, Vec<[Vec<u8>; 2]>, Vec<String>, Vec<u8>, u32, u32, Option<(i32, i32)>);
        let (words, variables, options, folder, umask, ignored_signals, group): Fields =
            from_value(request["start"].clone())?;
        let variables = variables.into_iter().map(|pair| pair.map(OsString::from_vec).into());
        Ok(Self {
            words: words.into_iter().map(OsString::from_vec).collect(),
            variables: variables.collect(),
            options,
            folder: OsString::from_vec(folder),
            inherited: Inherited { umask, ignored_signals },
            group,
        })
    }
}
