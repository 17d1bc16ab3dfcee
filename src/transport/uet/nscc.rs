//! NSCC, the sender's congestion window, which follows queueing delay and ECN marks.
//!
//! The rules are UET's. Its constants assume a fabric whose round trip is 12 µs and never varies,
//! while ours is mostly two schedulers. So the largest window comes from the link instead of from
//! the round trip, and the delay that we aim for does not scale the rate of increase. And delay
//! alone, which a descheduled peer causes too, never shrinks the window.

use crate::host::clock::Time;
use crate::host::tuning::{NSCC_NO_DELAY as NO_DELAY, NSCC_TARGET as TARGET};
use std::time::Duration;

const QUICK_ADAPT_DELAY: Duration = TARGET.saturating_mul(4);
/// The largest window of the network for which the rates of increase are given: 1.5 times
/// 100 Gb/s times 12 µs.
const REFERENCE_WINDOW: f32 = 225_000.0;
const GAMMA: f32 = 0.8;
const DELAY_WEIGHT: f32 = 0.0125;

/// What one ACK tells us.
pub struct Feedback {
    pub acked_bytes: u32,
    /// Absent if it is unclear which transmission was answered.
    pub rtt: Option<Duration>,
    pub ecn_marked: bool,
    pub window_penalty: u8,
    pub restore_window: bool,
    pub in_flight: u32,
}

/// All sizes are in bytes.
pub struct Nscc {
    window: f32,
    max_window: f32,
    packet: f32,
    /// The window from before the receiver pushed back.
    saved_window: Option<f32>,
    base_rtt: Option<Duration>,
    /// In units of [`TARGET`].
    average_delay: f32,
    /// The increase earned since the last adjustment, times the window.
    gain: f32,
    acked: f32,
    adjusted_at: Time,
    decreased_at: Time,
    /// Bytes in a row that saw no delay.
    undelayed: f32,
    quick: QuickAdapt,
}

/// Under heavy congestion the window falls at once to what one period delivered.
#[derive(Default)]
struct QuickAdapt {
    period_end: Option<Time>,
    achieved: f32,
    trimmed: bool,
    /// Marks on the bytes that were in flight at the last cut are old news.
    to_ignore: f32,
}

impl Nscc {
    pub fn new(packet: u32, max_window: u32, now: Time) -> Self {
        let max_window = max_window.max(packet) as f32;
        Self {
            window: max_window,
            max_window,
            packet: packet as f32,
            saved_window: None,
            base_rtt: None,
            average_delay: 0.0,
            gain: 0.0,
            acked: 0.0,
            adjusted_at: now,
            decreased_at: now,
            undelayed: 0.0,
            quick: QuickAdapt::default(),
        }
    }

    pub fn window(&self) -> u32 {
        self.window as u32
    }

    pub fn on_ack(&mut self, feedback: &Feedback, now: Time) {
        let bytes = feedback.acked_bytes as f32;
        self.acked += bytes;
        self.quick.achieved += bytes;
        self.quick.to_ignore -= bytes;
        let may_increase = !self.obey_receiver(feedback);

        let Some(rtt) = feedback.rtt else { return };
        let delay = rtt - *self.base_rtt.insert(self.base_rtt.map_or(rtt, |base| base.min(rtt)));
        self.observe_delay(delay);
        if self.quick_adapt(feedback.ecn_marked, delay, feedback.in_flight, now) {
            (self.gain, self.acked) = (0.0, 0.0);
            return;
        }
        match (feedback.ecn_marked, delay < TARGET) {
            (false, true) if may_increase => self.increase_by_headroom(bytes, delay),
            (false, false) if may_increase => self.gain += 5.0 * self.step() * bytes,
            (true, false) => self.decrease(now),
            // A mark without delay blames one path, which spraying then avoids.
            _ => {}
        }
        self.adjust(now);
    }

    pub fn on_loss(&mut self, bytes: u32) {
        self.quick.to_ignore -= bytes as f32;
        self.undelayed = 0.0;
        self.set_window(self.window - bytes as f32);
    }

    pub fn on_trim(&mut self, bytes: u32, in_flight: u32, now: Time) {
        self.quick.to_ignore -= bytes as f32;
        self.quick.trimmed = true;
        self.observe_delay(TARGET);
        if !self.quick_adapt(true, Duration::ZERO, in_flight, now) {
            self.set_window(self.window - bytes as f32);
        }
    }

    fn set_window(&mut self, window: f32) {
        self.window = window.clamp(self.packet, self.max_window);
    }

    fn base_rtt(&self) -> Duration {
        self.base_rtt.unwrap_or(TARGET)
    }

    fn scale(&self) -> f32 {
        self.max_window / REFERENCE_WINDOW
    }

    /// The unit of every additive increase.
    fn step(&self) -> f32 {
        self.scale() * self.packet
    }

    fn observe_delay(&mut self, delay: Duration) {
        self.average_delay += DELAY_WEIGHT * (delay.div_duration_f32(TARGET) - self.average_delay);
    }

    /// Whether the receiver is pushing back.
    fn obey_receiver(&mut self, feedback: &Feedback) -> bool {
        if feedback.window_penalty > 0 {
            self.saved_window.get_or_insert(self.window);
            let penalty = feedback.acked_bytes as f32 * f32::from(feedback.window_penalty) / 128.0;
            self.set_window(self.window.min(feedback.in_flight as f32) - penalty);
            return true;
        }
        if let Some(window) = self.saved_window.take_if(|_| feedback.restore_window) {
            self.window = window;
        }
        false
    }

    /// Whether the window was just cut, or is being held after a cut.
    fn quick_adapt(&mut self, marked: bool, delay: Duration, in_flight: u32, now: Time) -> bool {
        if marked && self.quick.to_ignore > 0.0 {
            return true;
        }
        if self.quick.period_end.is_some_and(|end| now < end) {
            return false;
        }
        let first_period = self.quick.period_end.replace(now + self.base_rtt() + TARGET).is_none();
        let achieved = std::mem::take(&mut self.quick.achieved);
        let congested = self.quick.trimmed || marked && delay > QUICK_ADAPT_DELAY;
        if first_period || !congested || achieved >= self.max_window / 8.0 {
            return false;
        }
        self.set_window(achieved);
        self.quick.to_ignore = in_flight as f32;
        self.quick.trimmed = false;
        true
    }

    fn increase_by_headroom(&mut self, bytes: f32, delay: Duration) {
        self.undelayed = if delay < NO_DELAY { self.undelayed + bytes } else { 0.0 };
        if self.undelayed > self.window {
            self.set_window(self.window + 0.25 * self.scale() * bytes);
        } else {
            self.gain += 4.0 * self.step() * bytes * (1.0 - delay.div_duration_f32(TARGET));
        }
    }

    fn decrease(&mut self, now: Time) {
        self.undelayed = 0.0;
        if self.average_delay > 1.0 && now >= self.decreased_at + self.base_rtt() {
            let excess = (self.average_delay - 1.0) / self.average_delay;
            self.set_window(self.window * (1.0 - GAMMA * excess).max(0.5));
            self.decreased_at = now;
        }
    }

    fn adjust(&mut self, now: Time) {
        let interval_passed = now >= self.adjusted_at + TARGET;
        if !interval_passed && self.acked <= 8.0 * self.packet {
            return;
        }
        let mut increase = self.gain / self.window;
        if interval_passed {
            increase += 0.15 * self.step();
            self.adjusted_at = now;
        }
        self.set_window(self.window + increase);
        (self.gain, self.acked) = (0.0, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACKET: u32 = 4200;
    const MAX: u32 = 50 * PACKET;
    const RTT: Duration = Duration::from_micros(20);

    struct Flow {
        nscc: Nscc,
        now: Time,
    }

    impl Flow {
        fn new() -> Self {
            let now = Time(0);
            let mut flow = Self { nscc: Nscc::new(PACKET, MAX, now), now };
            flow.acks(1, Duration::ZERO, false);
            flow
        }

        fn feedback(&self, delay: Duration, ecn_marked: bool) -> Feedback {
            Feedback {
                acked_bytes: PACKET,
                rtt: Some(RTT + delay),
                ecn_marked,
                window_penalty: 0,
                restore_window: false,
                in_flight: self.nscc.window(),
            }
        }

        fn acks(&mut self, count: u32, delay: Duration, ecn_marked: bool) -> u32 {
            for _ in 0..count {
                self.now = self.now + Duration::from_micros(4);
                self.nscc.on_ack(&self.feedback(delay, ecn_marked), self.now);
            }
            self.nscc.window()
        }
    }

    #[test]
    fn only_marks_together_with_delay_shrink_the_window() {
        assert_eq!(Flow::new().acks(500, TARGET / 2, true), MAX);
        assert_eq!(Flow::new().acks(500, TARGET * 20, false), MAX);
        assert!(Flow::new().acks(500, TARGET * 2, true) < 2 * PACKET);
    }

    #[test]
    fn each_loss_costs_its_size_and_clean_acks_win_it_back() {
        let mut flow = Flow::new();
        (0..40).for_each(|_| flow.nscc.on_loss(PACKET));
        assert_eq!(flow.nscc.window(), 10 * PACKET);
        assert_eq!(flow.acks(400, TARGET / 10, false), MAX);
    }

    #[test]
    fn a_starved_flow_falls_to_what_it_achieved() {
        let mut flow = Flow::new();
        flow.acks(2, TARGET * 5, true);
        flow.now = flow.now + TARGET * 2;
        assert_eq!(flow.acks(1, TARGET * 5, true), 3 * PACKET);
    }

    #[test]
    fn the_receiver_can_push_back_and_then_restore_the_window() {
        let mut flow = Flow::new();
        let plain = flow.feedback(Duration::ZERO, false);
        flow.nscc.on_ack(&Feedback { window_penalty: 64, ..plain }, flow.now);
        assert_eq!(flow.nscc.window(), MAX - PACKET / 2);
        flow.nscc.on_ack(&Feedback { restore_window: true, ..plain }, flow.now);
        assert_eq!(flow.nscc.window(), MAX);
    }
}
