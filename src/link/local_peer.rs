//! Talking to another process on one of our addresses, through its slot's socket.

use super::addressee::{Addressee, Answers, MAX_QUESTIONS, Presence};
use super::message::Message;
use super::ring::{self, Label, Writer};
use crate::host::clock::{self, Time};
use crate::host::counters::{Counter, Counters, OwnedShard};
use crate::host::fd::Fd;
use crate::host::local::LocalSocket;
use crate::host::log::warning;
use crate::host::mapping::Mapping;
use crate::host::sync::{self, Mutex, MutexGuard};
use crate::host::thread;
use crate::host::tuning::{self, RING_PASSING, STOPPED};
use crate::memory::{CopyRun, Guard};
use crate::transport::{FIRST_LINE, Fill, Form, Packet, ShortSink, ShortWriter};
use crate::wire::Slot;
use crate::wire::ip::{Envelope, Protocol};
use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Root and our own user can read this process's memory anyway.
pub fn is_trusted(socket: &LocalSocket) -> bool {
    socket.peer().is_ok_and(|(_, uid)| uid == 0 || uid == thread::effective_uid())
}

/// Whether the process that has called us on `address` was root when it opened its device. The kernel
/// keeps a listener's user, so its slot's socket still says so.
pub fn was_root(caller: &LocalSocket, address: IpAddr) -> bool {
    let Ok((pid @ 1.., _)) = caller.peer() else { return false };
    Slot::all().filter_map(|slot| call(address, slot).ok()?.peer().ok()).any(|it| it == (pid, 0))
}

/// Connects to the process that has `slot` on `address`.
pub fn call(address: IpAddr, slot: Slot) -> io::Result<LocalSocket> {
    let socket = LocalSocket::sequenced()?;
    socket.connect(&super::slot::name(address, slot))?;
    Ok(socket)
}

/// Whether an error says that nobody has the slot, or that its holder has just left.
pub fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), ConnectionRefused | ConnectionReset | BrokenPipe | NotConnected)
}

/// What a sender locks.
pub struct Outbox {
    pub ring: Writer<Arc<Mapping>>,
    pub counters: OwnedShard,
}

impl Outbox {
    /// See [`Writer::push_short`].
    #[inline(always)]
    fn push_short(&mut self, bytes: &[u8], len: usize) -> bool {
        // A descriptor says itself what it is.
        const LABEL: Label = Label {
            protocol: Protocol::Roce,
            form: Form::Descriptor,
            src_port: 0,
            traffic_class: 0,
            hop_limit: 0,
        };
        let is_pushed = self.ring.push_short(LABEL, bytes, len);
        self.counters.add(Counter::ShmTxPackets, is_pushed.into());
        is_pushed
    }
}

impl ShortSink for RefCell<&mut Outbox> {
    fn push(&self, bytes: &[u8]) -> bool {
        self.borrow_mut().push_short(bytes, bytes.len())
    }

    fn push_line(&self, line: &[u8; FIRST_LINE], len: usize) -> bool {
        self.borrow_mut().push_short(line, len.min(FIRST_LINE))
    }
}

/// Our way to one peer. It has a ring of its own for the way back, so nobody waits for an
/// answer before sending.
pub struct LocalPeer {
    pub socket: LocalSocket,
    /// `ulimit -f` has left no room for a ring that the peer could read.
    pub only_relays: bool,
    outbox: Mutex<Outbox>,
    /// The ring's.
    memory: Arc<Mapping>,
    /// The ring's when it was last unlocked.
    position: AtomicU64,
    /// How much of that `counters` have.
    counted: AtomicU64,
    counters: &'static Counters,
    /// The message and the descriptor that hand the ring over, until the kernel has taken them.
    unpassed: Mutex<Option<(Message<'static>, Fd)>>,
    is_passed: AtomicBool,
    /// When the ring was found full, or zero if it has had room since.
    full_since: AtomicU64,
    gone: AtomicBool,
    /// Only if it is another user's.
    answers: Option<Mutex<Answers>>,
    /// By which it tries whether it can read our memory. No other process has the same, should the
    /// kernel name the wrong one as its peer, as gVisor does.
    _sample: Box<Guard>,
}

/// The kernel lets a user have only as many descriptors in flight as `ulimit -n` says, so one refusal
/// stands for all our rings. These are the first since it last took one, or zero, and the next try.
static REFUSED_SINCE: AtomicU64 = AtomicU64::new(0);
static NEXT_TRY: AtomicU64 = AtomicU64::new(0);

/// Whether it has taken none for so long that waiting is of no use.
fn is_passing_hopeless(now: Time) -> bool {
    let since = REFUSED_SINCE.load(Relaxed);
    since != 0 && now - Time(since) > RING_PASSING
}

impl LocalPeer {
    pub fn connect(
        src: IpAddr,
        dst: IpAddr,
        slot: Slot,
        counters: &'static Counters,
    ) -> io::Result<Self> {
        let socket = call(dst, slot)?;
        let has_room = Mapping::fits_limit(ring::BYTES);
        let (mapping, file) = if has_room {
            Mapping::create(c"ferrule-ring", ring::BYTES)
                .map(|(mapping, file)| (mapping, Some(file)))?
        } else {
            (Mapping::private(ring::BYTES)?, None)
        };
        let (salt, sample) = (crate::host::random() | 1, Box::new(Guard::unique()));
        let unpassed = Mutex::new(
            file.map(|file| (Message::Ring { src, salt, sample: sample.stamp() }, file)),
        );
        let memory = Arc::new(mapping);
        let ring = Writer::new(memory.clone(), salt);
        let outbox = Mutex::new(Outbox { ring, counters: counters.own_shard() });
        let (position, is_passed, full_since, gone) = Default::default();
        let answers = (!is_trusted(&socket)).then(Mutex::default);
        let peer = Self {
            socket,
            only_relays: !has_room,
            outbox,
            memory,
            position,
            counted: 0.into(),
            counters,
            unpassed,
            is_passed,
            full_since,
            gone,
            answers,
            _sample: sample,
        };
        peer.pass_ring();
        Ok(peer)
    }

    #[cold]
    pub fn count_bytes(&self) {
        let position = self.position.load(Relaxed);
        let counted = self.counted.fetch_max(position, Relaxed);
        self.counters.add(Counter::TxBytes, position.saturating_sub(counted));
    }

    /// Hands the ring over, unless it has been.
    #[inline]
    pub fn has_ring(&self) -> bool {
        self.is_passed.load(Relaxed) || self.pass_ring()
    }

    #[cold]
    fn pass_ring(&self) -> bool {
        let (mut unpassed, now) = (self.unpassed.lock(), clock::now());
        let next_try = Time(NEXT_TRY.load(Relaxed));
        if let Some((message, file)) = unpassed.as_ref().filter(|_| now >= next_try) {
            if self.tell(message, &[file]) {
                *unpassed = None;
                REFUSED_SINCE.store(0, Relaxed);
            } else if !self.is_gone() {
                if REFUSED_SINCE.load(Relaxed) == 0 || now - next_try > RING_PASSING {
                    REFUSED_SINCE.store(now.0, Relaxed);
                }
                let waited = now - Time(REFUSED_SINCE.load(Relaxed));
                NEXT_TRY.store((now + tuning::retry_delay(waited)).0, Relaxed);
            }
        }
        self.is_passed.store(unpassed.is_none(), Relaxed);
        unpassed.is_none()
    }

    /// Whether packets may be waiting for the ring: to be handed over, or for a thread that has it and
    /// is not running.
    pub fn lacks_ring(&self, now: Time) -> bool {
        self.lock_ring(false).is_none()
            || self.full_since.load(Relaxed) != 0 && !self.has_ring() && !is_passing_hopeless(now)
    }

    /// Another user's process is first asked whether it has a packet's QP, so it gets only packets.
    #[inline(always)]
    pub fn takes(&self, form: Form) -> bool {
        self.answers.is_none() && ring::takes(&self.memory, form)
    }

    /// Whether a packet with this header may go to it.
    #[inline]
    pub fn presence(&self, envelope: &Envelope, header: &[u8], has_payload: bool) -> Presence {
        let Some(answers) = &self.answers else { return Presence::Present };
        Addressee::of(envelope, header, has_payload).map_or(Presence::Present, |addressee| {
            let ask = || self.tell(&Message::WantPresence(addressee), &[]);
            answers.lock().look_up(addressee, clock::now(), ask)
        })
    }

    /// Its socket is readable: it has answered, or hung up.
    pub fn read_answers(&self) {
        let Some(answers) = &self.answers else { return self.mark_gone() };
        let mut buffer = [0; 32];
        for _ in 0..MAX_QUESTIONS {
            let received = self.socket.receive(&mut buffer);
            match received.map(|(len, _)| Message::parse(&buffer[..len], [0; 4].into())) {
                Ok(Ok(Message::Presence { addressee, is_present })) => {
                    answers.lock().record(addressee, is_present, clock::now())
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => return self.mark_gone(),
            }
        }
    }

    /// `None` if the caller may not wait, and the thread that has the ring is not running.
    #[inline(always)]
    pub fn lock_ring(&self, may_wait: bool) -> Option<MutexGuard<'_, Outbox>> {
        if may_wait { Some(self.outbox.lock()) } else { self.outbox.try_lock_briefly() }
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone.load(Relaxed)
    }

    pub fn mark_gone(&self) {
        self.gone.store(true, Relaxed);
    }

    /// Records whether the ring had room; returns whether it has been full for too long.
    #[inline(always)]
    pub fn is_stuck(&self, had_room: bool, now: Time) -> bool {
        (!had_room || self.full_since.load(Relaxed) != 0) && self.note_room(had_room, now)
    }

    #[cold]
    fn note_room(&self, had_room: bool, now: Time) -> bool {
        match (had_room, self.full_since.load(Relaxed)) {
            (true, _) => self.full_since.store(0, Relaxed),
            (false, 0) => self.full_since.store(now.0, Relaxed),
            (false, since) if self.is_passed.load(Relaxed) => return now - Time(since) > STOPPED,
            (false, _) if is_passing_hopeless(now) => {
                warning!("cannot pass a ring to another process; raise `ulimit -n`");
                return true;
            }
            (false, _) => {}
        }
        false
    }

    /// Gives the reader what has been written so far.
    pub fn publish(&self, outbox: &mut Outbox) {
        if outbox.ring.publish() {
            self.wake();
        }
    }

    /// How every writer lets go of the ring.
    #[inline(always)]
    pub fn publish_and_unlock(&self, mut outbox: MutexGuard<'_, Outbox>) {
        self.position.store(outbox.ring.position(), Relaxed);
        if outbox.counters.is_shared() {
            self.count_bytes();
        }
        outbox.ring.show();
        sync::unlock_and_fence(outbox);
        if ring::finds_reader_watching(&self.memory) {
            self.wake();
        }
    }

    #[inline(never)]
    fn wake(&self) {
        self.tell(&Message::Wake, &[]);
    }

    /// `None` unless short records can go now.
    #[inline(always)]
    fn lock_for_short(&self) -> Option<MutexGuard<'_, Outbox>> {
        if self.is_gone() || self.full_since.load(Relaxed) != 0 {
            return None;
        }
        self.outbox.try_lock()
    }

    #[inline(always)]
    fn push_one(&self, bytes: &[u8], len: usize) -> bool {
        let Some(mut outbox) = self.lock_for_short() else { return false };
        let is_pushed = outbox.push_short(bytes, len);
        self.publish_and_unlock(outbox);
        is_pushed
    }

    pub fn wake_if_napping(&self, keeps_polling: bool) {
        let Some(mut outbox) = self.outbox.try_lock() else { return };
        let ring = &mut outbox.ring;
        let must_wake = !(keeps_polling && ring.finds_reader_busy()) && ring.finds_reader_napping();
        drop(outbox);
        if must_wake {
            self.wake();
        }
    }

    pub fn relay(&self, packet: &Packet<'_>) -> bool {
        let (envelope, bytes) = (packet.envelope, &packet.bytes.to_vec());
        self.presence(&envelope, bytes, true) == Presence::Present
            && self.tell(&Message::Relay { envelope, bytes }, &[])
    }

    fn tell(&self, message: &Message<'_>, fds: &[&Fd]) -> bool {
        let sent = message.send(&self.socket, fds);
        if sent.as_ref().is_err_and(is_absent) {
            self.mark_gone();
        }
        sent.is_ok()
    }
}

impl ShortSink for LocalPeer {
    fn push(&self, bytes: &[u8]) -> bool {
        self.push_one(bytes, bytes.len())
    }

    fn push_line(&self, line: &[u8; FIRST_LINE], len: usize) -> bool {
        self.push_one(line, len.min(FIRST_LINE))
    }
}

impl ShortWriter for LocalPeer {
    fn prefetch(&self) {
        ring::prefetch(&self.memory, self.position.load(Relaxed));
    }

    fn push_many(&self, fill: Fill<'_>) -> bool {
        let Some(mut outbox) = self.lock_for_short() else { return false };
        let is_pushed = fill(&RefCell::new(&mut *outbox), Some(&mut CopyRun::default()));
        self.publish_and_unlock(outbox);
        is_pushed
    }

    fn is_gone(&self) -> bool {
        self.is_gone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_leaves_in_the_middle_of_our_call_is_absent() {
        let address = crate::host::claim::unused_address();
        let (slot, listeners) = crate::link::slot::claim(&[address]).unwrap();
        let socket = call(address, slot).unwrap();
        drop(listeners);
        // The first attempt and later ones fail differently.
        for _ in 0..2 {
            assert!(Message::Wake.send(&socket, &[]).is_err_and(|error| is_absent(&error)));
        }
        assert!(call(address, slot).is_err_and(|error| is_absent(&error)));
    }
}
