//! The progress thread, and how it shares the work with a program that polls.
//!
//! While the program polls, the thread *naps*: it sleeps on a timer alone, so that packets wake
//! nobody. When a nap ends and the program has stopped polling, the thread *watches*: it sleeps
//! until a packet or a deadline comes. An idle device is watched, and costs nothing.

use super::Engine;
use super::courtesy::Courtesy;
use crate::host::clock::{self, Time};
use crate::host::interfaces::Changes;
use crate::host::log::warning;
use crate::host::thread;
use crate::link::{Links, Switchboard};
use crate::verbs::Cq;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::*};
use std::time::Duration;

/// This many polls since the thread last looked show a program that keeps polling.
const POLLING: u64 = 16;
/// A program that polled this recently will see to whatever has arrived.
const JUST_NOW: Duration = Duration::from_micros(20);
/// Naps double from the first to the longest, which bounds the delay when polling stops.
const FIRST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// After a packet the thread looks for more for this long, if the program is not using the CPU
/// for verbs itself. Being woken takes about a third of that.
const LINGER: Duration = Duration::from_micros(50);
/// How long packets may keep the thread from the switchboard.
const SWITCHBOARD_INTERVAL: Duration = Duration::from_micros(200);

const AWAKE: u8 = 0;
const NAPPING: u8 = 1;
const WATCHING: u8 = 2;

#[derive(Default)]
#[repr(align(64))]
pub struct Progress {
    /// Polls that found their CQ empty. A lost update does no harm, so it is not locked.
    polls: AtomicU64,
    /// Polls up to this count are not a sign that the program is polling now.
    old_polls: AtomicU64,
    /// When the latest poll began, or `NEVER` while it lasts.
    last_poll: AtomicU64,
    courtesy: Courtesy,
    state: AtomicU8,
    stop: AtomicBool,
}

impl Progress {
    #[inline]
    fn recent_polls(&self) -> u64 {
        self.polls.load(Relaxed).saturating_sub(self.old_polls.load(SeqCst))
    }

    /// Whether the program keeps polling. One poll can take long, when an ACK lets it transmit.
    fn is_polling(&self) -> bool {
        self.recent_polls() >= POLLING || self.last_poll.load(Relaxed) == Time::NEVER.0
    }

    fn forget_polls(&self) {
        self.old_polls.store(self.polls.load(Relaxed), SeqCst);
    }

    fn wake_from(&self, state: u8, links: &Links) {
        if self.state.load(SeqCst) == state && self.state.swap(AWAKE, SeqCst) != AWAKE {
            links.bell.ring();
        }
    }

    /// There is a new earliest deadline. During a nap, those who poll see to it.
    pub fn notice_deadline(&self, links: &Links) {
        self.wake_from(WATCHING, links);
    }

    /// The program is about to wait for an event rather than poll.
    pub fn hand_over(&self, links: &Links) {
        self.forget_polls();
        self.wake_from(NAPPING, links);
    }

    pub fn stop(&self, links: &Links) {
        self.stop.store(true, SeqCst);
        links.bell.ring();
    }
}

impl Engine {
    /// The work of a poll that found its CQ empty.
    #[inline]
    pub(super) fn assist(&self, cq: &Cq) {
        let (progress, now) = (&self.progress, clock::now());
        progress.polls.store(progress.polls.load(Relaxed) + 1, Relaxed);
        progress.last_poll.store(Time::NEVER.0, Relaxed);
        let received = self.advance(now, false);
        progress.last_poll.store(now.0, Relaxed);
        if received {
            progress.courtesy.was_useful(now);
            if progress.state.load(Relaxed) == WATCHING && progress.recent_polls() >= POLLING {
                progress.wake_from(WATCHING, &self.links);
            }
        } else if let Some(limit) = progress.courtesy.was_in_vain(now) {
            progress.hand_over(&self.links);
            self.adapter.doze.sleep(limit, || cq.backlog() > 0);
            progress.courtesy.slept(now);
        }
    }

    /// The progress thread's whole life.
    pub(super) fn run(&self, changes: Option<&Changes>) {
        thread::prefer_latency();
        let (progress, links) = (&self.progress, &self.links);
        let (mut switchboard, mut nap) = (Switchboard::default(), FIRST_NAP);
        let courtesy = Courtesy::default();
        while !progress.stop.load(SeqCst) {
            let is_busy = self.work(&courtesy);
            // Announced first, so that a change after we have decided wakes us.
            progress.state.store(NAPPING, SeqCst);
            let (mut timeout, mut watching) = (Some(Duration::ZERO), false);
            if progress.is_polling() {
                (timeout, nap) = (Some(nap), (2 * nap).min(LONGEST_NAP));
            } else if !is_busy {
                nap = FIRST_NAP;
                progress.state.store(WATCHING, SeqCst);
                watching = links.inbox.lock().announce_sleep();
                let deadline = self.timers.earliest();
                timeout = match watching {
                    true => (deadline != Time::NEVER).then(|| deadline - clock::now()),
                    // A packet has just come, or one waits for the program to post a receive.
                    false => Some(if self.advance(clock::now(), true) {
                        Duration::ZERO
                    } else {
                        FIRST_NAP
                    }),
                };
            }
            progress.forget_polls();

            let has_changed = switchboard.wait(links, changes.map(Changes::fd), watching, timeout);
            progress.state.store(AWAKE, SeqCst);
            if switchboard.lost_a_descriptor() {
                return warning!(
                    "the program closed a descriptor of {}, which stops working",
                    self.adapter.info.name
                );
            }
            if watching {
                links.inbox.lock().cancel_sleep();
            }
            switchboard.serve(links, &mut |packet, was_relayed| {
                self.receive_stray(packet, was_relayed, clock::now())
            });
            self.answer_requests();
            if let Some(changes) = changes.filter(|_| has_changed) {
                changes.clear();
                self.refresh_port();
            }
        }
    }

    /// Receives until packets stop or the program takes over. Returns true if they have not
    /// stopped and the switchboard is due.
    fn work(&self, courtesy: &Courtesy) -> bool {
        let start = clock::now();
        if self.progress.is_polling()
            && start - Time(self.progress.last_poll.load(Relaxed)) < JUST_NOW
        {
            return false;
        }
        let (mut now, mut last_packet) = (start, None);
        loop {
            if self.advance(now, now == start) {
                last_packet = Some(now);
                courtesy.was_useful(now);
                self.progress.courtesy.heard_of_packet(now);
            }
            let polls = self.progress.recent_polls();
            // Asleep, the thread can preempt whoever crowds its CPU. Lingering, it cannot.
            let lingers = polls == 0 && !courtesy.is_crowded(now);
            let patience = if lingers { LINGER } else { Duration::ZERO };
            if self.progress.is_polling() || last_packet.is_none_or(|last| now - last > patience) {
                return false;
            }
            if now - start > SWITCHBOARD_INTERVAL {
                return true;
            }
            if last_packet != Some(now) && courtesy.was_in_vain(now).is_some() {
                return false;
            }
            now = clock::now();
        }
    }
}
