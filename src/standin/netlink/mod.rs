//! NETLINK_RDMA: the requests that a program sends, and the answers that wait for it.
//!
//! The program's socket is really one of NETLINK_ROUTE, so binding, options, `poll` and waiting are the
//! kernel's. Answers wait in a queue here. While it has any, the socket holds a *token*: the kernel's
//! refusal of a request of ours.

mod devices;
mod numbers;
mod resources;

use crate::host::fork::PerProcess;
use crate::host::interfaces::{self, DeviceInfo};
use crate::host::netlink::{self, Builder, Header};
use crate::host::sync::Mutex;
use crate::host::{Result, ensure, error, log};
use crate::verbs::PORT;
use numbers::*;
use rustc_hash::FxHashMap;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, SendFlags};
use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;

/// A socket takes no request while this many answers are unread.
const MAX_UNREAD: usize = 4096;

/// Each socket's unread answers, a datagram each. Its inode is the same under all its descriptors.
static UNREAD: PerProcess<Mutex<FxHashMap<Inode, VecDeque<Vec<u8>>>>> = PerProcess::new();

type Inode = u64;

fn inode_of(socket: BorrowedFd) -> io::Result<Inode> {
    Ok(rustix::fs::fstat(socket)?.st_ino)
}

/// Drops the answers of the sockets that have been closed, which may have passed no hook.
pub fn forget_closed() {
    let mut all = UNREAD.get().lock();
    all.retain(|_, queue| !queue.is_empty());
    if !all.is_empty()
        && let Ok(entries) = std::fs::read_dir("/proc/thread-self/fd")
    {
        let open: Vec<_> = entries.filter_map(|it| it.ok()?.path().read_link().ok()).collect();
        all.retain(|inode, _| open.contains(&format!("socket:[{inode}]").into()));
    }
}

/// Answers each request in a datagram.
pub fn send(socket: BorrowedFd, datagram: &[u8]) -> Result<()> {
    let inode = inode_of(socket)?;
    let unread = UNREAD.get().lock().get(&inode).map_or(0, VecDeque::len);
    ensure!(unread < MAX_UNREAD, ENOBUFS, "{unread} answers have not been read");
    let (port, mut answers) = (port_of(socket)?, Vec::new());
    for (header, attributes) in netlink::messages(datagram) {
        answers.extend(Request { header, attributes, port, answers: Vec::new() }.execute());
    }
    let mut all = UNREAD.get().lock();
    let queue = all.entry(inode).or_default();
    if queue.is_empty() && !answers.is_empty() {
        ask_for_token(socket)?;
    }
    queue.extend(answers);
    Ok(())
}

/// The next answer, for a caller that has taken a token, or only peeked at one.
pub fn receive(socket: BorrowedFd, peeks: bool) -> Result<Option<Vec<u8>>> {
    let mut all = UNREAD.get().lock();
    let Some(queue) = all.get_mut(&inode_of(socket)?) else { return Ok(None) };
    if peeks {
        return Ok(queue.front().cloned());
    }
    if queue.len() > 1 {
        ask_for_token(socket)?;
    }
    Ok(queue.pop_front())
}

/// As in the kernel, sending binds a socket that has no port yet.
fn port_of(socket: BorrowedFd) -> io::Result<u32> {
    let port = || io::Result::Ok(SocketAddrNetlink::try_from(net::getsockname(socket)?)?.pid());
    if port()? == 0 {
        net::bind(socket, &SocketAddrNetlink::new(0, 0))?;
    }
    port()
}

/// Asks about a link without naming one.
fn ask_for_token(socket: BorrowedFd) -> io::Result<()> {
    let flags = libc::NLM_F_REQUEST as u16;
    let mut request = Builder::new(Header { kind: libc::RTM_GETLINK, flags, ..Header::default() });
    request.push(&[0u8; size_of::<libc::ifinfomsg>()]);
    net::sendto(socket, &request.finish(), SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
    Ok(())
}

struct Request<'a> {
    header: Header,
    attributes: &'a [u8],
    /// Of the program's socket.
    port: u32,
    answers: Vec<Vec<u8>>,
}

/// A device and its index.
#[derive(Clone, Copy)]
struct Device(u32, &'static DeviceInfo);

impl Request<'_> {
    /// Returns the answers, with the acknowledgement or the end of the dump.
    fn execute(mut self) -> Vec<Vec<u8>> {
        let is_request =
            self.has(libc::NLM_F_REQUEST) && i32::from(self.header.kind) >= libc::NLMSG_MIN_TYPE;
        match if is_request { self.dispatch() } else { Ok(()) } {
            Err(error) => {
                let errno = error.errno();
                log::refusal("NETLINK_RDMA", &error);
                self.answers.clear();
                self.acknowledge(errno);
            }
            Ok(()) if is_request && self.is_dump() => {
                self.add(libc::NLMSG_DONE as u16, libc::NLM_F_MULTI, |done| done.push(&0i32));
            }
            Ok(()) if self.has(libc::NLM_F_ACK) => self.acknowledge(0),
            Ok(()) => {}
        }
        self.answers
    }

    fn dispatch(&mut self) -> Result<()> {
        match self.header.kind {
            CMD_GET => devices::describe(self),
            CMD_PORT_GET => devices::describe_port(self),
            CMD_SYS_GET => devices::describe_system(self),
            CMD_GET_CHARDEV => devices::describe_file(self),
            CMD_STAT_GET | CMD_STAT_GET_STATUS => devices::describe_counters(self),
            CMD_RES_GET => resources::count(self),
            command => resources::list(self, command),
        }
    }

    fn has(&self, flags: i32) -> bool {
        i32::from(self.header.flags) & flags != 0
    }

    fn is_dump(&self) -> bool {
        self.has(libc::NLM_F_DUMP)
    }

    fn number(&self, attribute: u16) -> Option<u32> {
        netlink::value(self.attributes, attribute)
    }

    /// The device that the request names. A port that it names exists too.
    fn device(&self) -> Result<Device> {
        let refuse = |what| error!(EINVAL, "the request names no {what} that exists").expected();
        let index = self.number(DEV_INDEX).ok_or_else(|| refuse("device"))?;
        let info = interfaces::devices().get(index as usize).ok_or_else(|| refuse("device"))?;
        match self.number(PORT_INDEX) {
            None | Some(PORT) => Ok(Device(index, info)),
            Some(_) => Err(refuse("port")),
        }
    }

    /// All for a dump, or else the one that is named.
    fn devices(&self) -> Result<Vec<Device>> {
        if !self.is_dump() {
            return Ok(vec![self.device()?]);
        }
        Ok((0..).zip(interfaces::devices()).map(|(index, info)| Device(index, info)).collect())
    }

    fn answer(&mut self, fill: impl FnOnce(&mut Builder) -> &mut Builder) {
        self.add(self.header.kind, if self.is_dump() { libc::NLM_F_MULTI } else { 0 }, fill);
    }

    fn answer_about(&mut self, device: Device, fill: impl FnOnce(&mut Builder) -> &mut Builder) {
        let Device(index, info) = device;
        self.answer(|it| fill(it.attribute(DEV_INDEX, &index).string(DEV_NAME, &info.name)));
    }

    fn acknowledge(&mut self, errno: i32) {
        /// The request's attributes are not repeated.
        const NLM_F_CAPPED: i32 = 0x100;
        let header = self.header;
        self.add(libc::NLMSG_ERROR as u16, NLM_F_CAPPED, |it| it.push(&-errno).push(&header));
    }

    fn add(&mut self, kind: u16, flags: i32, fill: impl FnOnce(&mut Builder) -> &mut Builder) {
        let header = Header { kind, flags: flags as u16, port: self.port, ..self.header };
        let mut message = Builder::new(header);
        fill(&mut message);
        self.answers.push(message.finish());
    }
}
