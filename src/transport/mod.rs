//! The protocols, as state machines.
//!
//! Each takes packets, work requests and the time, and gives packets, completions and its next
//! deadline. None has a socket, a clock or a thread.
#![forbid(unsafe_code)]

pub mod cm;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod local;
mod pacer;
mod peer;
mod retry;
pub mod roce;
#[cfg(any(test, fuzzing))]
pub mod sim;
mod timers;
pub mod uet;
mod window;

pub use local::{FIRST_LINE, Fill, RingId, Short, ShortSink, ShortWriter};
pub use peer::{Peer, Peers};
pub use timers::TimerQueue;
pub use window::packet_cost;

use crate::host::claim::AnyClaim;
use crate::host::clock::{Clock, Time};
use crate::host::counters::Counter;
use crate::memory::{Chunks, Dest, Lender, Source};
use crate::wire::Slot;
use crate::wire::ip::Envelope;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// How many requests, or responses, a transport sends before others have their turn.
const TURN: u32 = 256;

/// What the engine drives: a RoCE QP, the RU QPs of a PD, XRC's receiving side, or the connection
/// manager.
///
/// [`Transport::poll_transmit`] follows every other call that changes it, and every post, but one
/// may serve a run of packets.
pub trait Transport: Send + 'static {
    fn handle_packet(&mut self, packet: &Packet<'_>, now: Time, cx: &mut impl Context) -> Handled;

    /// Does what is due. All packets that had arrived by `now` have been handled.
    fn handle_timeout(&mut self, now: Time, cx: &mut impl Context);

    /// Sends what may leave, for one turn.
    fn poll_transmit(&mut self, now: Time, cx: &mut impl Context) -> Transmit;

    /// Takes a short descriptor if it is its own and nothing about it is unusual. After `None`,
    /// [`Transport::handle_packet`] can take it as if this had not been called.
    fn handle_short(&mut self, _short: Short<'_>, _now: Time) -> Option<Handled> {
        None
    }

    /// Does the work of `poll_transmit` and `poll_timeout`, as far as that is to send short
    /// descriptors. After `None` those have to follow. It asks for the time as late as it can.
    fn transmit_short(&mut self, _now: impl Clock) -> Option<Time> {
        None
    }

    /// When `handle_timeout` should next be called.
    fn poll_timeout(&self) -> Time;

    /// Tells the peers that the process or its device is going away.
    fn shut_down(&mut self, _now: Time, _cx: &mut impl Context) {}

    /// The device has failed: every QP that is in use goes to the error state.
    fn fail(&mut self) {}

    /// Whether it has no more use, and the engine can let go of it.
    fn is_finished(&self) -> bool {
        false
    }
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handled {
    Done,
    /// It was of a request that gives no completion here, so the program need not be polling for it.
    OneSided,
    /// Offer it again later, and none for this transport until then.
    Later,
}

/// How a turn at sending ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transmit {
    /// All that is left waits for a packet, a time-out or the waker.
    Done,
    /// A link had no room.
    Blocked,
    /// It needs another turn.
    More,
}

/// Names a process at an address.
#[derive(Clone, Copy, Debug)]
pub enum Process {
    InSlot(Slot),
    WithPid(u16),
}

/// What a transport can ask of the engine.
pub trait Context: PacketSink {
    fn count(&self, counter: Counter);

    /// The time that a call is given was read before its packets were. This is later than any of them.
    fn read_clock(&self) -> Time;

    /// What all that send along `path` have in common.
    fn peer(&self, path: &Path) -> Arc<Peer>;

    /// Brings about a call of [`Transport::poll_transmit`].
    fn waker(&self) -> &Waker;

    /// The process that has a PIDonFEP, if a packet that names no slot can be sent straight to it.
    fn slot_with_pid(&self, address: IpAddr, pid_on_fep: u16) -> Option<Slot>;

    /// Asks a process on this host to read its packets. Returns since when it has not, which is now
    /// if it has answered every earlier call; `None` if there is no such process.
    fn stalled_since(&self, address: IpAddr, process: Process) -> Option<Time>;

    /// Whether faults strike some of the packets that we send. They know no descriptors.
    fn has_packet_faults(&self) -> bool {
        false
    }

    /// Whether a partition lies between us and `address`. Then nothing else may tell us of it either.
    fn is_cut_off(&self, _address: IpAddr) -> bool {
        false
    }

    /// How long a stalled process is waited for; zero is for ever.
    fn peer_timeout(&self) -> Duration;

    /// Takes a claim by which other processes can find this one; `None` if one of them has it.
    fn claim(&self, _name: &str) -> Option<AnyClaim> {
        Some(Box::new(()))
    }

    /// Has another process on this device look for news in the table of XRC receive QPs.
    fn wake_process(&self, _slot: Slot) {}

    /// Passes a packet to another process on its address.
    fn relay(&mut self, slot: Slot, packet: &Packet<'_>);
}

/// Where a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub envelope: Envelope,
    /// The process at the destination, if the packet's own numbers or [`Context::slot_with_pid`]
    /// name it.
    pub slot: Option<Slot>,
}

/// What a record in a ring is. Everything on a socket is a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    #[default]
    Packet,
    /// One of [`crate::wire::local`], with its data.
    Descriptor,
    /// A descriptor with a [`crate::memory::Loan`] in place of its data.
    Loan,
}

/// A packet that has arrived and passed its checksum, or a descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub envelope: Envelope,
    /// A private copy of the start of `bytes`, long enough for any header. Headers are parsed
    /// from here only, since a peer can still change a shared ring.
    pub head: &'a [u8],
    /// From the first transport header up to the trailer.
    pub bytes: Source<'a>,
    /// Another process has passed it on, so it goes no further.
    pub was_relayed: bool,
    pub form: Form,
    /// The ring that it is in, if any.
    pub ring: RingId,
    /// The process that sent it, if we can read that one's memory.
    pub lender: Option<&'a Arc<Lender>>,
}

impl<'a> Packet<'a> {
    /// For bytes that nobody else can change.
    #[inline]
    pub fn new(envelope: Envelope, bytes: &'a [u8]) -> Self {
        Self {
            envelope,
            head: &bytes[..bytes.len().min(crate::wire::MAX_HEADER)],
            bytes: bytes.into(),
            was_relayed: false,
            form: Form::Packet,
            ring: RingId::NONE,
            lender: None,
        }
    }
}

/// Why a packet was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotSent<E = Infallible> {
    /// The link to that peer has no room now. Others may have.
    Blocked,
    /// It could not be made.
    Failed(E),
}

/// Takes the packets that a transport sends. Success promises no delivery.
pub trait PacketSink {
    /// Sends `header` and `payload_len` bytes that `fill` copies straight into the link's
    /// buffer. The link adds RoCE's padding and the trailer.
    ///
    /// The link may take a lock that other senders hold while they lock a PD's keys. So keys are
    /// locked inside `fill`, and never around this call.
    fn send<E>(
        &mut self,
        path: &Path,
        header: &[u8],
        payload_len: usize,
        fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>>;

    /// Offers `fill` room for up to `count` packets of the same flow and length as `header`'s, which need
    /// no padding. Unless that returns false, it has written each one's header and payload, and they are
    /// sent. Returns how many, which is none on a link that takes packets only singly.
    fn send_run(
        &mut self,
        _path: &Path,
        _header: &[u8],
        _payload_len: usize,
        _count: u32,
        _fill: impl FnOnce(Chunks<'_>) -> bool,
    ) -> u32 {
        0
    }

    /// The highest form that the process at the end of `path` takes from us just now.
    fn best_form(&mut self, _path: &Path) -> Form {
        Form::Packet
    }

    /// The ring at the end of `path`, if it takes descriptors.
    fn short_writer(&mut self, _path: &Path) -> Option<Arc<dyn ShortWriter>> {
        None
    }

    /// Like `send`, with no padding. It is `Blocked` too if `form` is above the best.
    fn send_descriptor<E>(
        &mut self,
        _path: &Path,
        _form: Form,
        _descriptor: &[u8],
        _len: usize,
        _fill: impl FnOnce(Dest<'_>) -> Result<(), E>,
    ) -> Result<(), NotSent<E>> {
        Err(NotSent::Blocked)
    }

    /// Says which QP the next packets are from, for the faults that aim at one.
    fn set_sender(&mut self, _qp: Option<u32>) {}

    /// Makes the packets leave that were gathered to share a system call.
    fn flush(&mut self) {}

    /// Lets go of the rings of the peers that it has sent to.
    fn forget_routes(&mut self) {}

    /// Sends a packet whose payload is at hand.
    #[inline]
    fn send_bytes(
        &mut self,
        path: &Path,
        header: &[u8],
        payload: Source<'_>,
    ) -> Result<(), NotSent> {
        self.send(path, header, payload.len(), |dest| {
            dest.copy_from(payload);
            Ok(())
        })
    }
}
