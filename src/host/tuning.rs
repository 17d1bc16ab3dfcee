//! The library's time constants, each with its reason.
//!
//! Times that a specification lays down, such as RNR waits and CM time-outs, stand with their
//! protocol.

use std::time::Duration;

const fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

// Threads that poll

/// Empty polls spin this long before they yield: about what a context switch costs.
pub const SPIN: Duration = us(3);
/// Polls that are further apart are not spinning. It is the least that a packet saves by coming to
/// a thread that spins.
pub const POLL_GAP: Duration = us(5);
/// The longest that a thread spins while that keeps paying off: a time slice, after which a
/// preempted peer is back.
pub const LONGEST_SPIN: Duration = ms(4);
/// A thread that has had its CPU for this long, with nothing to do, wakes the napping peers that
/// have not read its packets. It is about what the wake-up costs.
pub const UNREAD: Duration = us(10);
/// How long a poll stays for the write that answers the program's own: what a wake-up would cost.
pub const REPLY_WAIT: Duration = us(20);
/// If yields have not let the holder of a lock finish for this long, the scheduler prefers us. A
/// real-time thread, which it always prefers, sleeps once in so long a wait.
pub const YIELDS_FAIL: Duration = ms(1);
/// The sleep that takes the place of a yield. In a virtual machine, a much shorter one is over
/// before another thread has run.
pub const FORCED_YIELD: Duration = us(100);
/// Posts that are this close together may share a system call, which costs as much.
pub const QUICK_POST: Duration = us(2);
/// Such a post has the progress thread woken, unless that naps or is due this soon anyway: the time
/// that a full batch takes to post.
pub const COALESCE: Duration = us(30);

// The progress thread

/// How long its sleep outlasts the program's polls. A shorter time takes the CPU from crowded
/// programs, and a longer one delays the first packet from a socket after polling has stopped.
pub const NAP: Duration = ms(4);
/// It wakes this often even so, to spare the polls the sockets that have fallen silent.
pub const LONGEST_NAP: Duration = ms(64);
/// The shortest that Linux grants, with which it preempts a thread that spins.
pub const TIME_SLICE: Duration = us(100);
/// How late its timers may be. Linux's default of 50 µs is longer than most RNR waits.
pub const TIMER_SLACK: Duration = us(5);
/// How long it looks for the next packet when the program is idle: a few wake-ups' worth.
pub const LINGER: Duration = us(50);
/// How long packets may keep it from its connections, and timers from firing.
pub const OVERDUE: Duration = us(200);
/// How long an exit waits for it. The exiting thread may be in a signal handler, above our locks.
pub const EXIT_WAIT: Duration = seconds(1);
/// How long it waits for a lock that such a handler, or a stalled thread, may never give up.
pub const LOCK_WAIT: Duration = ms(50);

// Full links and busy QPs

/// The limits of [`retry_delay`]: a packet's time in a ring, and so long that a hundred waiting
/// processes leave the CPUs to those that they wait for.
const RETRY_SOONEST: Duration = us(2);
const RETRY_LATEST: Duration = ms(16);

/// When to try a full link or a busy QP again, after `waited`. It adds a quarter to the wait.
#[inline]
pub fn retry_delay(waited: Duration) -> Duration {
    (waited / 4).clamp(RETRY_SOONEST, RETRY_LATEST)
}

/// A process that reads or answers nothing for this long is stopped, and not merely descheduled.
/// Its full ring then drops packets as a network does, and nothing waits for its answers.
pub const STOPPED: Duration = ms(250);
/// How long a thread of this process may be descheduled before packets stop waiting for it.
pub const DESCHEDULED: Duration = ms(100);
/// How long packets wait for the kernel to accept the descriptor of a new ring. Only peers that
/// are stopped keep that many in flight for so long.
pub const RING_PASSING: Duration = seconds(10);
/// Between two marks' worth of UC or UD packets, to a peer that answers no marks: about 0.5 GB/s.
pub const UNPACED_INTERVAL: Duration = us(400);

// Resending

/// What a time-out adds to the round trip on a path that has lost nothing: a few time slices.
pub const RESEND_SLACK: Duration = ms(16);
/// The same once it has lost a packet, when a needless resend is the smaller harm.
pub const RESEND_SLACK_AFTER_LOSS: Duration = us(500);
/// The longest wait between resends, so that a path that heals is soon in use again.
pub const LONGEST_RESEND_WAIT: Duration = ms(250);
/// How long past its round trip a sender keeps its part of a peer's window without an answer.
pub const WINDOW_LEASE: Duration = ms(2);
/// The default of `--peer-timeout`: longer than any scheduler starves a process.
pub const PEER_TIMEOUT: Duration = seconds(10);
/// How long a user of an XRC receive QP counts as alive once it was seen. Its end takes longer.
pub const XRC_USER_SEEN: Duration = us(100);

// Ultra Ethernet, whose verbs have no time-outs or retry counts

/// How long a peer may be silent before its messages fail: about the retries of UCX's RC QPs.
pub const RU_GIVE_UP: Duration = seconds(4);
/// No process takes another's place in less time, so a shorter silence is no reason to look for one.
pub const RU_REPLACEMENT: Duration = ms(1);
/// The first and the longest wait after a message found no receive, within RC's usual range.
pub const RU_RNR_FIRST: Duration = us(50);
pub const RU_RNR_LONGEST: Duration = ms(20);
/// How long a target may go without posting a receive for such a message.
pub const RU_RNR_GIVE_UP: Duration = seconds(5);
/// An idle PDC frees its buffers: much later than the pauses of a busy one.
pub const PDC_TRIM: Duration = ms(100);
/// The initiator closes an idle PDC, whose id others may need.
pub const PDC_CLOSE: Duration = seconds(5);
/// The target takes a silent initiator for dead: well after that would have closed or given up.
pub const PDC_FORGET: Duration = seconds(20);
/// How often a process that is out of PDC ids has some closed: a few round trips.
pub const PDC_RECLAIM: Duration = ms(2);
/// The queueing delay that NSCC aims for. Two schedulers add that much without any congestion.
pub const NSCC_TARGET: Duration = us(500);
/// Less queueing delay than this is the noise of a system call.
pub const NSCC_NO_DELAY: Duration = us(10);

// Connection management

/// perftest and qperf tell their peer to connect just before they listen, a race that they lose on
/// few cores. So a request waits this long for a listener: less than its sender waits to repeat it.
pub const CM_LISTEN_GRACE: Duration = ms(180);
/// Between probes of a connected peer, which cost little and find a killed one soon enough.
pub const CM_PROBE: Duration = seconds(1);
/// The same while a probe is unanswered, so that loss alone does not end a connection.
pub const CM_PROBE_AGAIN: Duration = ms(250);
/// All connections to a silent host share one ICMP answer for this long: less than one retry.
pub const CM_ICMP_SHARED: Duration = ms(150);
/// The socket for those answers is kept for longer than the gap between two retries.
pub const CM_ICMP_KEPT: Duration = ms(1500);

/// How long the destruction of an id waits for a thread that has seen its events to read them.
pub const CM_DESTROY_WAIT: Duration = ms(200);

// Waits for a thread that may itself be waiting for us, in a signal handler or another library's
// hook. What they wait for takes microseconds.

/// A `close` waits for our system calls on that descriptor.
pub const CLOSE_WAIT: Duration = seconds(1);
/// A `fork` and the work that it must not interrupt wait for each other.
pub const FORK_WAIT: Duration = seconds(1);
/// A copy and a call that may take its pages wait for each other.
pub const GATE_WAIT: Duration = seconds(5);
/// Such a call holds back for the copies that earlier calls have kept waiting: a few time slices.
pub const COPIES_TURN: Duration = ms(10);
/// A thread that waits for the tree of registrations lets its signals in this often.
pub const SIGNALS_BLOCKED: Duration = ms(10);

// The program's mistakes

/// A destruction waits for events to be acknowledged, and after this long says so.
pub const EVENT_ACK_WARNING: Duration = seconds(2);

/// The least and the most that `--adversarial` keeps a QP from sending: long enough for the next lines of
/// the program to run, and far from any time-out.
pub const SHORTEST_HOLD: Duration = us(20);
pub const LONGEST_HOLD: Duration = ms(1);
/// How long the launcher waits for the rest of a finding, whose process may be stopped.
pub const FINDING_WAIT: Duration = seconds(5);

// Setting up links

/// A process that was stopped while it held a quota's lock must not stop the others.
pub const QUOTA_LOCK_WAIT: Duration = seconds(1);

/// How long another process may keep us waiting while it sets up a port, or leaves.
pub const SETUP_TIMEOUT: Duration = seconds(5);
/// A member of a port's group that is silent for this long may be stopped, so others are asked.
pub const SETUP_SILENCE: Duration = ms(50);
/// Between tries of a step for which the kernel has no way to wait.
pub const SETUP_RETRY: Duration = ms(1);
/// How long the choice of an interface for a peer stands. Making it takes tens of microseconds.
pub const ROUTE_LIFETIME: Duration = seconds(1);
/// A socket that has sent nothing for this long stops sending bursts, which tcpdump cannot split.
pub const BURST_PAUSE: Duration = ms(200);
/// How long `--reorder` keeps a packet for the next to overtake it: many round trips.
pub const REORDER_WAIT: Duration = ms(1);
/// How long `ferrule fault` waits for a process, which may be stopped.
pub const FAULT_WAIT: Duration = seconds(3);
/// How long a fault waits for a thread to leave its QP. Whoever asked must still be waiting then.
pub const FAULT_LOCK_WAIT: Duration = seconds(1);

/// How long a reader of sysfs or netlink waits for the processes that it asks. One may be stopped.
pub const SURVEY_WAIT: Duration = seconds(1);
/// How long the lock of the ports' counters is waited for, whose holder may be stopped.
pub const LEDGER_WAIT: Duration = ms(500);
/// The same for the lock of a trace, which ends for a process that cannot have it.
pub const TRACE_LOCK_WAIT: Duration = seconds(5);
/// How long a generated sysfs tree is kept after its last use. A process that misses it makes it again.
pub const TREE_LIFETIME: Duration = seconds(6 * 3600);
/// For the agent of a cluster's host, which may have to kill its processes on a crowded machine.
pub const AGENT_WAIT: Duration = seconds(30);
/// How long a cluster's other commands may go on after a failure: enough to report their side of it.
pub const FAILURE_GRACE: Duration = seconds(2);
/// From asking a cluster's commands to end until killing them. `mpirun` needs 2 s to end its ranks.
pub const SIGNAL_GRACE: Duration = seconds(3);
