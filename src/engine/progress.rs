//! The progress thread, and how it shares the work with a program that polls.
//!
//! While the program polls, the thread *naps*: it sleeps on a timer alone, so that packets wake
//! nobody. When a nap ends and the program has stopped polling, the thread *watches*: it sleeps
//! until a packet or a deadline comes. An idle device is watched, and costs nothing.

use super::Engine;
use super::courtesy::Courtesy;
use super::sleep::{Depth, Sleep};
use crate::host::clock::{self, Time};
use crate::host::interfaces::Changes;
use crate::host::thread;
use crate::link::{Links, Switchboard};
use crate::verbs::Cq;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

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

#[derive(Default)]
#[repr(align(64))]
pub struct Progress {
    sleep: Sleep,
    courtesy: Courtesy,
    stop: AtomicBool,
}

impl Progress {
    pub fn notice_deadline(&self, links: &Links, deadline: Time) {
        if self.sleep.notice_deadline(deadline) {
            links.bell.ring();
        }
    }

    /// The program is about to wait for an event rather than poll.
    pub fn hand_over(&self, links: &Links) {
        if self.sleep.hand_over() {
            links.bell.ring();
        }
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
        progress.sleep.begin_poll();
        let received = self.advance(now, false);
        progress.sleep.end_poll(now, cq.backlog());
        if received {
            progress.courtesy.was_useful(now);
            if progress.sleep.notice_polling() {
                self.links.bell.ring();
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
        let courtesy = Courtesy::without_patience();
        // So that a program that closes our descriptors waits until we have stopped.
        let _bell = links.bell.fd().raw();
        while !progress.stop.load(SeqCst) && !self.has_failed() {
            let is_busy = self.work(&courtesy);
            let depth = progress.sleep.announce(is_busy);
            let (mut timeout, mut watching) = (Some(Duration::ZERO), false);
            if depth == Depth::Nap {
                (timeout, nap) = (Some(nap), (2 * nap).min(LONGEST_NAP));
            } else if depth == Depth::Watch {
                nap = FIRST_NAP;
                (watching, timeout) = self.begin_watch();
            }
            progress.sleep.forget_polls();

            let has_changed = switchboard.wait(links, changes.map(Changes::fd), watching, timeout);
            progress.sleep.end();
            if self.has_failed() {
                break;
            }
            if watching {
                links.inbox.lock().cancel_sleep();
            }
            switchboard.serve(links, self);
            self.answer_requests();
            self.answer_exit();
            if let Some(changes) = changes.filter(|_| has_changed) {
                changes.clear();
                self.refresh_port();
            }
        }
        if self.has_failed() {
            self.fail();
        }
    }

    /// Returns whether the thread can wait for packets, and how long it may sleep.
    fn begin_watch(&self) -> (bool, Option<Duration>) {
        let dispatcher = self.dispatcher.lock();
        let is_quiet = self.doorbells.are_silent();
        if is_quiet && self.links.inbox.lock().announce_sleep() {
            let now = clock::now();
            let deadline = dispatcher.deadline(now);
            self.progress.sleep.watch_until(deadline);
            return (true, (deadline != Time::NEVER).then(|| deadline - now));
        }
        drop(dispatcher);
        // The sleep that follows is too short for any deadline to end it.
        self.progress.sleep.watch_until(Time(0));
        // If no packet is taken, one waits for the program to post a receive.
        let has_worked = self.advance(clock::now(), true) || !is_quiet;
        (false, Some(if has_worked { Duration::ZERO } else { FIRST_NAP }))
    }

    /// Receives until packets stop or the program takes over. Returns true if they have not
    /// stopped and the switchboard is due.
    fn work(&self, courtesy: &Courtesy) -> bool {
        let start = clock::now();
        if self.progress.sleep.is_polling() && start - self.progress.sleep.last_poll() < JUST_NOW {
            return false;
        }
        let (mut now, mut last_packet) = (start, None);
        loop {
            if self.advance(now, now == start) {
                last_packet = Some(now);
                courtesy.was_useful(now);
                self.progress.courtesy.heard_of_packet(now);
            }
            let polls = self.progress.sleep.recent_polls();
            // Asleep, the thread can preempt whoever crowds its CPU. Lingering, it cannot.
            let lingers = polls == 0 && !courtesy.is_crowded(now);
            let patience = if lingers { LINGER } else { Duration::ZERO };
            if self.progress.sleep.is_polling()
                || last_packet.is_none_or(|last| now - last > patience)
            {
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
