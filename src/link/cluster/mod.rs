//! Reaching the hosts of a running `ferrule cluster`.
//!
//! A cluster is a folder. It holds a description, and a socket for each host's agent, which starts
//! and ends the host's processes and asks them questions. A path reaches into any network namespace.

mod channel;

pub use crate::host::identity::host_name;
pub use channel::Channel;

use super::survey::{NoAnswer, Reply};
use crate::host::local::LocalSocket;
use crate::host::tuning::AGENT_WAIT;
use crate::host::{Error, Result, bail, error, publish, thread};
use serde_json::{Value, json};
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

/// Names the folder to the programs in the cluster.
pub const VARIABLE: &str = "FERRULE_CLUSTER";
pub const FOLDER_PREFIX: &str = "ferrule-cluster-";
pub const DESCRIPTION: &str = "cluster.json";
/// An empty file of the cluster's owner, which is locked to change the hosts' faults.
pub const FAULT_LOCK: &str = "faults.lock";
/// Of the description, and of what agents are asked.
const VERSION: u64 = 1;

#[derive(Clone, Debug)]
pub struct Cluster {
    folder: PathBuf,
    /// Whether each host has namespaces of its own, and not only addresses on loopback.
    pub is_isolated: bool,
    /// By rank. The first address is the one that the host's name stands for.
    hosts: Vec<Vec<IpAddr>>,
    /// The names of each host's devices, under the cluster's own settings.
    pub devices: Vec<String>,
}

/// Where clusters keep their folders. A socket's whole path has 107 bytes, and MPI launchers pass
/// paths through a shell unquoted.
pub fn places() -> impl Iterator<Item = PathBuf> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/._-".contains(letter);
    let suits = move |place: &str| place.len() <= 72 && place.chars().all(is_plain);
    let places = publish::places().into_iter().filter_map(|place| place.canonicalize().ok());
    places.filter(move |place| place.to_str().is_some_and(suits))
}

/// This user's folders, with those that a killed cluster has left.
pub fn folders() -> Vec<PathBuf> {
    let entries = places().filter_map(|place| fs::read_dir(place).ok()).flatten().flatten();
    let is_ours = |entry: &fs::DirEntry| {
        entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX)
            && entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == thread::effective_uid())
    };
    let mut found: Vec<_> = entries.filter(is_ours).map(|entry| entry.path()).collect();
    found.sort();
    found.dedup();
    found
}

impl Cluster {
    pub fn new(
        folder: PathBuf,
        is_isolated: bool,
        hosts: Vec<Vec<IpAddr>>,
        devices: Vec<String>,
    ) -> Self {
        Self { folder, is_isolated, hosts, devices }
    }

    /// Lets others find it, once its agents listen.
    pub fn publish(&self) -> std::io::Result<()> {
        let Self { is_isolated, hosts, devices, .. } = self;
        let description = json!({ "version": VERSION, "isolated": is_isolated, "hosts": hosts, "devices": devices });
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.folder.join(FAULT_LOCK))?;
        let draft = self.folder.join("draft");
        fs::write(&draft, description.to_string())?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
        fs::rename(draft, self.folder.join(DESCRIPTION))
    }

    /// The one in the folder that is named, or that we are in, or the user's only one.
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let ours = || env::var_os(VARIABLE).filter(|folder| !folder.is_empty()).map(Into::into);
        if let Some(folder) = named.map(PathBuf::from).or_else(ours) {
            return Self::open(&folder);
        }
        let all = folders().into_iter().filter_map(|folder| Self::open(&folder).ok());
        let mut running: Vec<_> = all.filter(Self::is_running).collect();
        if running.len() > 1 {
            let names: Vec<_> = running.iter().map(|it| it.folder.to_string_lossy()).collect();
            bail!(EINVAL, "several clusters run; give --cluster one of {}", names.join(", "));
        }
        running.pop().ok_or_else(|| error!(ENOENT, "no cluster runs; see `ferrule cluster`"))
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let absent = || error!(ENOENT, "no cluster runs in {folder:?}");
        let text = fs::read(folder.join(DESCRIPTION)).map_err(|_| absent())?;
        let mut description: Value = serde_json::from_slice(&text).map_err(|_| absent())?;
        if description["version"] != VERSION {
            bail!(EPROTO, "the cluster in {folder:?} is of another release of Ferrule");
        }
        let hosts = serde_json::from_value(description["hosts"].take()).map_err(|_| absent())?;
        let devices =
            serde_json::from_value(description["devices"].take()).map_err(|_| absent())?;
        Ok(Self::new(folder.canonicalize()?, description["isolated"] == true, hosts, devices))
    }

    pub fn is_running(&self) -> bool {
        self.connect(0).is_ok()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    pub fn addresses(&self, rank: usize) -> &[IpAddr] {
        &self.hosts[rank]
    }

    /// The host that a user means by a rank, a name or an address.
    pub fn rank(&self, text: &str) -> Result<usize> {
        let word = text.trim().to_lowercase();
        let by_address = || {
            let address: IpAddr = word.trim_matches(['[', ']']).parse().ok()?;
            self.hosts.iter().position(|addresses| addresses.contains(&address))
        };
        let found = word.strip_prefix("host").unwrap_or(&word).parse().ok().or_else(by_address);
        let (text, last) = (text.escape_debug(), self.size().saturating_sub(1));
        found.filter(|&rank| rank < self.size()).ok_or_else(|| {
            error!(
                EINVAL,
                "there is no host '{text}'; accepted: 0 to {last}, host0 to host{last}, or an \
                 address of one"
            )
        })
    }

    pub fn socket_path(&self, rank: usize) -> PathBuf {
        self.folder.join(host_name(rank))
    }

    pub fn connect(&self, rank: usize) -> Result<Channel> {
        let socket = LocalSocket::sequenced()?;
        match socket.connect_path(&self.socket_path(rank)) {
            Ok(()) => Ok(Channel(socket)),
            Err(cause) if cause.raw_os_error() == Some(libc::EACCES) => {
                bail!(EACCES, "the cluster belongs to another user; ask as that user")
            }
            Err(cause) => {
                Err(Error::system(&cause, format_args!("cannot reach {}", host_name(rank))))
            }
        }
    }

    fn send(&self, rank: usize, request: &Value) -> Result<Channel> {
        let channel = self.connect(rank)?;
        channel.send(request, &[])?;
        Ok(channel)
    }

    /// Has the agents each run a [`super::survey::Survey`] of their host's processes, all at once.
    /// The replies are in the order of `ranks`.
    pub fn survey(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        request: &Value,
        pids: &[u32],
        timeout: Duration,
    ) -> Result<Vec<Vec<Reply>>> {
        let seconds = timeout.as_secs_f64();
        let survey =
            json!({ "command": "survey", "request": request, "pids": pids, "seconds": seconds });
        let channels = ranks.into_iter().map(|rank| self.send(rank, &survey));
        let replies = |channel: Channel| {
            let answer = channel.wait_for_answer(timeout + AGENT_WAIT)?;
            Ok(answer["replies"].as_array().into_iter().flatten().map(reply_from_json).collect())
        };
        channels.collect::<Result<Vec<_>>>()?.into_iter().map(replies).collect()
    }

    /// Returns once every process of the host has died.
    pub fn kill(&self, rank: usize) -> Result<()> {
        self.send(rank, &json!({ "command": "kill" }))?.wait_for_answer(AGENT_WAIT).map(drop)
    }

    /// Has the kernel lose what the host sends to these others, and to no other. Hosts that are not
    /// isolated have no such means.
    pub fn cut(&self, rank: usize, others: &[usize]) -> Result<()> {
        let request = json!({ "command": "cut", "hosts": others });
        self.send(rank, &request)?.wait_for_answer(AGENT_WAIT).map(drop)
    }
}

pub fn reply_to_json(Reply { pid, uid, answer }: Reply) -> Value {
    let is_forbidden = answer == Err(NoAnswer::Forbidden);
    json!({ "pid": pid, "uid": uid, "forbidden": is_forbidden, "answer": answer.ok() })
}

fn reply_from_json(reply: &Value) -> Reply {
    let [pid, uid] = ["pid", "uid"].map(|key| reply[key].as_u64().unwrap_or(0) as u32);
    let answer = match &reply["answer"] {
        Value::Null if reply["forbidden"] == true => Err(NoAnswer::Forbidden),
        Value::Null => Err(NoAnswer::Silent),
        answer => Ok(answer.clone()),
    };
    Reply { pid, uid, answer }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_named_by_rank_name_or_address() {
        let hosts = [["10.0.0.1", "fe80::1"], ["10.0.0.2", "fe80::2"]];
        let hosts = hosts.map(|host| host.map(|text| text.parse().unwrap()).to_vec());
        let cluster = Cluster::new(PathBuf::new(), true, hosts.into(), Vec::new());
        for text in ["1", " 1 ", "host1", "Host1", "10.0.0.2", "[FE80::2]"] {
            assert_eq!(cluster.rank(text).unwrap(), 1, "{text}");
        }
        for text in ["2", "-1", "", "host", "host2", "10.0.0.3", "node1"] {
            assert!(cluster.rank(text).unwrap_err().to_string().contains("0 to 1"), "{text}");
        }
    }
}
