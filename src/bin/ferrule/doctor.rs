//! `ferrule doctor`: what works on this machine and, for the rest, why not and the cure.
//!
//! Everything is tried rather than inferred, and nothing leaves loopback.

use crate::Failure;
use crate::options::Options;
use crate::run;
use ferrule::host::interfaces;
use ferrule::host::settings::{self, Link, Settings};
use ferrule::link::selftest::{self, Abilities};
use ferrule::memory::{Guard, Lender, Stamp};
use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::process::parent_id;
use std::process::Command;
use zerocopy::{FromBytes, IntoBytes};

/// With less, the window of a fast transfer is smaller than it could be.
const AMPLE_BUFFER: u32 = 2 << 20;
const FIREWALL: &str = "let UDP ports 4791 and 4793 through the firewall";

#[derive(clap::Args)]
pub struct Doctor {
    /// Be the process that opens a device through libibverbs
    #[arg(long, hide = true)]
    open_device: bool,
    /// Be the process that reads its parent's memory, at the place that stdin names
    #[arg(long, hide = true)]
    read_parent: bool,
    #[command(flatten)]
    options: Options,
}

/// Why something does not work, and what would help.
struct Ailment {
    reason: String,
    cure: String,
}

fn ailment(reason: impl ToString, cure: &str) -> Ailment {
    Ailment { reason: reason.to_string(), cure: cure.into() }
}

/// Prints a finding, and returns whether it is good.
fn report(subject: &str, finding: Result<String, Ailment>) -> bool {
    let text = match &finding {
        Ok(detail) => format!("ok  {subject:<19}{detail}"),
        Err(Ailment { reason, cure }) => {
            format!("no  {subject:<19}{reason}\n{:23}cure: {cure}", "")
        }
    };
    let _ = writeln!(io::stdout(), "{text}");
    finding.is_ok()
}

impl Doctor {
    pub fn execute(self) -> Result<(), Failure> {
        if self.open_device {
            return open_device().map(|library| println!("{library}"));
        }
        if self.read_parent {
            let lender =
                Lender::of(parent_id(), Stamp::read_from_io(io::stdin())?, Default::default());
            return lender.map(drop).ok_or_else(|| "it is refused".into());
        }
        let settings = self.options.apply()?;
        // An address of our own keeps the checks away from programs that are running.
        let [_, high, middle, low] = std::process::id().to_be_bytes();
        let address = IpAddr::from([127, 128 | high, middle, low]);

        let has_devices = report("devices", devices(&settings));
        let has_loopback = interfaces::scan()?.iter().any(|it| it.running && it.has(address));
        if !has_loopback {
            report("loopback", Err(ailment("it is down or has no address", "ip link set lo up")));
            return Err("nothing can be tried without loopback".into());
        }
        let has_verbs = report("libibverbs", libibverbs(address));
        let links = links(address);
        if links.contains(&Link::Auto) {
            report("single copy", single_copy(&settings));
        }
        let has_link =
            links.iter().any(|&link| settings.link == Link::Auto || settings.link == link);
        if has_devices && has_verbs && has_link {
            return Ok(());
        }
        Err("programs will not work here with these settings".into())
    }
}

fn devices(settings: &Settings) -> Result<String, Ailment> {
    let cure = "bring an interface up, or name one that is with --netdev";
    let devices = interfaces::discover(settings).map_err(|error| ailment(error, cure))?;
    let describe = |device: &interfaces::DeviceInfo| {
        let (name, netdev) = (&device.name, &device.interface.name);
        format!("{name} on {netdev} ({}, MTU {})", device.primary(), device.active_mtu())
    };
    Ok(devices.iter().map(describe).collect::<Vec<_>>().join(", "))
}

/// Reports on each link and on the offloads; returns the links that work.
fn links(address: IpAddr) -> Vec<Link> {
    let attempt = |link, address, cure| {
        let abilities = selftest::try_link(link, address, false);
        abilities.map_err(|error| match error.errno() {
            libc::EPERM | libc::EACCES if link == Link::Raw => ailment(
                "raw sockets need CAP_NET_RAW",
                "run as root or with that capability, or do without: udp needs none",
            ),
            libc::EOPNOTSUPP if link == Link::Raw => {
                ailment("socket filters are ignored", "do without: udp needs none")
            }
            libc::EFBIG => ailment(error, "raise it, or do without: packets then take a socket"),
            libc::EADDRINUSE => ailment(
                "UDP port 4791 is taken on every address",
                "remove the kernel's Soft-RoCE devices (rdma link delete, modprobe -r rdma_rxe), \
                 or use another network namespace",
            ),
            _ => ailment(error, cure),
        })
    };
    let mut working = Vec::new();
    for (link, subject, detail, cure) in [
        (
            Link::Auto,
            "shm link",
            "between processes on one device",
            "use --link udp, or let the sandbox allow memfd_create and Unix sockets",
        ),
        (Link::Udp, "udp link", "RoCEv2 and UET over UDP sockets", FIREWALL),
        (Link::Raw, "raw link", "RoCEv2 and UET over raw sockets", FIREWALL),
    ] {
        if report(subject, attempt(link, address, cure).map(|_| detail.into())) {
            working.push(link);
        }
    }
    if working.contains(&Link::Udp) {
        offloads(address);
        report("IPv6", ipv6());
    }
    working
}

/// A child tries to read us, since Yama lets any process read itself and its children.
fn single_copy(settings: &Settings) -> Result<String, Ailment> {
    let by_ring = |cause| format!("{cause}, so long messages go through the ring");
    if settings.no_single_copy {
        return Err(ailment(by_ring("it is turned off"), "use --single-copy on"));
    }
    let (guard, cure) = (
        Guard::unique(),
        "none is needed, but it is often faster with CAP_SYS_PTRACE, or with \
         kernel.yama.ptrace_scope=0 and a seccomp profile that allows the call",
    );
    let attempt = || {
        let (stdin, mut pipe) = io::pipe()?;
        guard.stamp().write_to_io(&mut pipe)?;
        Command::new(std::env::current_exe()?)
            .args(["doctor", "--read-parent"])
            .stdin(stdin)
            .output()
    };
    // An emulator may lack the call, and does not follow us into the child.
    let has_call = Lender::of(std::process::id(), guard.stamp(), Default::default()).is_some();
    match has_call
        && attempt().map_err(|error| ailment(error, "install Ferrule again"))?.status.success()
    {
        true => Ok("process_vm_readv, between processes of one user".into()),
        false => Err(ailment(by_ring("process_vm_readv is refused"), cure)),
    }
}

fn ipv6() -> Result<String, Ailment> {
    let address = IpAddr::from(Ipv6Addr::LOCALHOST);
    if !interfaces::scan().is_ok_and(|all| all.iter().any(|interface| interface.has(address))) {
        let cure = "sysctl net.ipv6.conf.lo.disable_ipv6=0, or keep to IPv4 GIDs";
        return Err(ailment("loopback has no ::1", cure));
    }
    let tried = selftest::try_link(Link::Udp, address, false);
    tried.map(|_| "on ::1".into()).map_err(|error| ailment(error, FIREWALL))
}

fn offloads(address: IpAddr) {
    let Abilities { sends_bursts, receives_bursts, steers, receive_buffer } =
        match selftest::try_link(Link::Udp, address, true) {
            Ok(abilities) => abilities,
            Err(error) => {
                report("bursts", Err(ailment(error, "use --offload off")));
                return;
            }
        };
    let slower = "none is needed, but Linux 5.0 or later, without gVisor or qemu-user, is faster";
    for (subject, works, option, effect) in [
        ("send offload", sends_bursts, "UDP_SEGMENT", "each packet is sent alone"),
        ("receive offload", receives_bursts, "UDP_GRO", "each packet is read alone"),
        ("steering", steers, "SO_ATTACH_REUSEPORT_CBPF", "processes relay each other's packets"),
    ] {
        let refused = || ailment(format!("{option} is refused or ignored, so {effect}"), slower);
        report(subject, works.then(|| option.into()).ok_or_else(refused));
    }
    let size = format!("{} KiB", receive_buffer >> 10);
    let small = || {
        let reason = format!("only {size}, which slows large transfers");
        ailment(reason, "sysctl net.core.rmem_max=4194304 net.core.wmem_max=4194304")
    };
    report(
        "socket buffers",
        (receive_buffer >= AMPLE_BUFFER).then(|| size.clone()).ok_or_else(small),
    );
}

/// Has a process with the library preloaded open a device, as a program would.
fn libibverbs(address: IpAddr) -> Result<String, Ailment> {
    let reinstall = |failure: Failure| ailment(failure.message, "install Ferrule again");
    let mut command =
        Command::new(std::env::current_exe().map_err(|error| reinstall(error.into()))?);
    command.envs(crate::library::find().and_then(|path| run::preload(&path)).map_err(reinstall)?);
    for setting in settings::ALL {
        command.env_remove(setting.variable());
    }
    command.args(["doctor", "--open-device"]).env("FERRULE_NETDEV", address.to_string());
    let output = command.output().map_err(|error| reinstall(error.into()))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if output.status.success() {
        let carried = |why| format!(", with the library that the command carries, since {why}");
        let with = crate::library::passed_over().map(carried).unwrap_or_default();
        return Ok(format!("{} has a known layout and opens a device{with}", stdout.trim()));
    }
    // The library's own explanation comes first.
    let reason = stderr.lines().next().map(|line| line.split_once(": ").map_or(line, |it| it.1));
    let cure = "install libibverbs from rdma-core 36 to 65 (libibverbs1 on Debian), or name its \
                folder in LD_LIBRARY_PATH";
    Err(ailment(reason.map_or_else(|| output.status.to_string(), Into::into), cure))
}

/// Returns the path of the libibverbs that opened it.
fn open_device() -> Result<String, Failure> {
    type GetDeviceList = unsafe extern "C" fn(*mut c_int) -> *mut *mut c_void;
    type OpenDevice = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
    // SAFETY: the names are C strings, the functions have these types in every release, and each
    // pointer is checked before it is followed.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
        let [list, open] = [c"ibv_get_device_list", c"ibv_open_device"]
            .map(|name| libc::dlsym(library, name.as_ptr()));
        let mut place: libc::Dl_info = std::mem::zeroed();
        if list.is_null() || open.is_null() || libc::dladdr(open, &mut place) == 0 {
            return Err("libibverbs.so.1 has no verbs".into());
        }
        let path = CStr::from_ptr(place.dli_fname).to_string_lossy();
        let devices = std::mem::transmute::<*mut c_void, GetDeviceList>(list)(&mut 0);
        let device = devices.as_ref().filter(|device| !device.is_null());
        let device = device.ok_or_else(|| format!("{path} lists no device"))?;
        if std::mem::transmute::<*mut c_void, OpenDevice>(open)(*device).is_null() {
            return Err(format!("{path}: {}", io::Error::last_os_error()).into());
        }
        Ok(std::fs::canonicalize(&*path)?.display().to_string())
    }
}
