//! Making the namespaces of an isolated cluster, and all else by which programs tell hosts apart.

use super::folder;
use super::layout::Layout;
use super::network::{HostNetwork, Interfaces};
use ferrule::host::random;
use ferrule::link::cluster::host_name;
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::{self, CapabilitySet, UnshareFlags};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const CGROUPS: &str = "/sys/fs/cgroup";
pub const SHARED_MEMORY: &str = "/dev/shm";

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only a table of descriptors that is unshared could surprise another thread.
    Ok(unsafe { thread::unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

fn failed(what: &str) -> impl Fn(io::Error) -> String {
    move |error| format!("cannot make {what}: {error}")
}

/// Moves this process to a network namespace with the cluster's bridges. If that takes a user
/// namespace, we are the same user there, so our commands get no privilege.
pub fn enter_cluster(layout: Layout) -> Result<(), String> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let may_connect = |it: thread::CapabilitySets| it.effective.contains(CapabilitySet::NET_ADMIN);
    if !thread::capabilities(None).is_ok_and(may_connect) || unshare(UnshareFlags::NEWNET).is_err()
    {
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)
            .and_then(|()| fs::write("/proc/self/setgroups", "deny"))
            .and_then(|()| fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))
            .and_then(|()| fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))
            .map_err(failed("a user namespace"))?;
    }
    let bridges = Interfaces::of_this_namespace().map_err(failed("a bridge"))?;
    (0..layout.nics).try_for_each(|nic| bridges.add_bridge(nic)).map_err(failed("a bridge"))
}

/// Moves this process from the cluster's namespaces to new ones for a host.
pub fn enter_host(layout: Layout, rank: u8) -> Result<HostNetwork, String> {
    let bridges = Interfaces::of_this_namespace().map_err(failed("a host's network"))?;
    let others = UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | UnshareFlags::NEWNS;
    unshare(UnshareFlags::NEWNET | others).map_err(failed("a host's namespaces"))?;
    let name = host_name(rank.into());
    rustix::system::sethostname(name.as_bytes()).map_err(|it| failed("a host name")(it.into()))?;
    // Our mounts must not show outside.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .map_err(|error| failed("a host's mounts")(error.into()))?;
    HostNetwork::connect(&bridges, layout, rank).map_err(failed("a host's network"))
}

/// Gives the host its own of the files that describe a machine. Returns those that stay shared.
pub fn mount_host_files(
    layout: Layout,
    rank: u8,
    folder: &Path,
    keep_shared_memory: bool,
) -> Vec<&'static str> {
    let replace = |target: &str, text: String| {
        let name = target.rsplit('/').next().unwrap_or_default();
        let file = folder::write(folder, &format!("{name}-{rank}"), &text)?;
        Ok(mount::mount_bind(file, target)?)
    };
    let id = format!("{:016x}{:016x}", random(), random());
    let uuid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
    let mut outcomes = vec![
        (BOOT_ID, replace(BOOT_ID, uuid + "\n")),
        ("/etc/hosts", replace("/etc/hosts", hosts_file(layout))),
        ("/etc/hostname", replace("/etc/hostname", host_name(rank.into()) + "\n")),
        ("/etc/machine-id", replace("/etc/machine-id", id + "\n")),
        ("/sys", mount_sysfs()),
    ];
    if !keep_shared_memory {
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        let mounted = mount::mount("tmpfs", SHARED_MEMORY, "tmpfs", flags, None);
        outcomes.push((SHARED_MEMORY, mounted.map_err(Into::into)));
    }
    let is_shared =
        |(path, outcome): &(&str, io::Result<()>)| outcome.is_err() && Path::new(path).exists();
    outcomes.into_iter().filter(is_shared).map(|(path, _)| path).collect()
}

/// Ours come first, in case the machine knows other hosts by these names.
fn hosts_file(layout: Layout) -> String {
    let line = |rank| format!("{}\t{}\n", layout.ipv4(rank, 0), host_name(rank.into()));
    let machine = fs::read("/etc/hosts").unwrap_or_default();
    (0..layout.size).map(line).collect::<String>() + &String::from_utf8_lossy(&machine)
}

/// A sysfs lists the interfaces of the namespace in which it was mounted. Runtimes read their limits
/// from the cgroups, which it would cover.
fn mount_sysfs() -> io::Result<()> {
    let cgroups = File::open(CGROUPS);
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    flags.set(MountFlags::RDONLY, statvfs("/sys")?.f_flag.contains(StatVfsMountFlags::RDONLY));
    mount::mount("sysfs", "/sys", "sysfs", flags, None)?;
    if let Ok(cgroups) = cgroups {
        let _ =
            mount::mount_bind_recursive(format!("/proc/self/fd/{}", cgroups.as_raw_fd()), CGROUPS);
    }
    Ok(())
}

/// Lets our commands open raw sockets on their host's own interfaces, whoever the user is.
pub fn pass_on_net_raw() -> io::Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable |= CapabilitySet::NET_RAW;
    thread::set_capabilities(None, sets)?;
    Ok(thread::configure_capability_in_ambient_set(CapabilitySet::NET_RAW, true)?)
}
