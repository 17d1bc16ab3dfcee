//! Random programs on random networks, with processes stopped and killed at any point.
//!
//! Each request completes once, and succeeds unless its peer was killed. What succeeded has its
//! bytes in place. And what a program has seen arrive succeeds, even if it is killed at once.

use super::links::Conditions;
use super::process::{End, Kind, MEMORY, MTU, Process, with_processes_of};
use super::scheduler::{self, Preemption, any_time, now, one_in, one_of, random};
use crate::host::settings::Settings;
use crate::transport::Form;
use crate::verbs::{Completion, CompletionOpcode, Operation, Status};
use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

const STREAMS: usize = 3;
const REQUESTS: usize = 6;
/// Some requests in so much memory are long enough for a loan.
const MUCH_MEMORY: usize = 16 * MEMORY;

struct Request {
    operation: Operation,
    offset: usize,
    data: Vec<u8>,
    status: Cell<Option<Status>>,
    /// Where the responder's program has been told that it is.
    seen_at: Cell<Option<usize>>,
}

/// The requests of one QP to another.
struct Stream {
    kind: Kind,
    ends: [End; 2],
    /// Each request has this much memory to itself on both sides, and so has each receive.
    cell: usize,
    base: usize,
    requests: Vec<Request>,
    /// The responder's process is killed as soon as it has seen this many receives.
    fatal_receive: Option<usize>,
}

impl Stream {
    fn new(index: usize, processes: [&Rc<Process>; 2]) -> Self {
        let cell = processes[0].host.memory.len() as usize / STREAMS / (2 * REQUESTS + 1) / 8 * 8;
        let (kind, base) = (
            one_of(&[Kind::Rc, Kind::Rc, Kind::Xrc, Kind::Ru, Kind::OrderedRu]),
            index * (2 * REQUESTS + 1) * cell,
        );
        let pkeys = one_of(&[[0, 0], [0, 0], [0, 0], [0, 0], [1, 2], [2, 1]]);
        let (ends, mut count) = (End::pair_with_pkeys(kind, processes, pkeys), 0u64);
        let request = |id: usize| {
            let (offset, immediate) = (base + id * cell, Some(id as u64));
            let mut data =
                vec![0; one_of(&[0, 8, MTU as usize, random(|random| random.usize(..=cell))])];
            random(|random| random.fill(&mut data));
            let remote = ends[0].remote(offset);
            let operation = match random(|random| random.u8(..5)) {
                0 => Operation::Write { remote, immediate },
                1 => Operation::Write { remote, immediate: None },
                2 => Operation::Read { remote },
                3 if kind.is_like_rc() => Operation::FetchAdd {
                    remote: ends[0].remote(base + 2 * REQUESTS * cell),
                    add: 1,
                },
                _ => Operation::Send { immediate },
            };
            match operation {
                Operation::FetchAdd { .. } => {
                    (data, count) = (count.to_ne_bytes().into(), count + 1)
                }
                _ => processes[usize::from(operation.fetches())].host.write(offset, &data),
            }
            Request { operation, offset, data, status: None.into(), seen_at: None.into() }
        };
        let requests = (0..random(|random| random.usize(1..=REQUESTS))).map(request).collect();
        Self { kind, ends, cell, base, requests, fatal_receive: None }
    }

    fn request(&self) {
        let (end, mut last) = (&self.ends[0], None);
        let mut take = |Completion { wr_id, status, .. }| {
            assert_eq!(
                self.requests[wr_id as usize].status.replace(Some(status)),
                None,
                "{wr_id} completes twice"
            );
            assert!(
                !self.kind.is_like_rc() || last.replace(wr_id) < Some(wr_id),
                "{wr_id} is out of order"
            );
        };
        let is_hurried = one_in(2);
        for (id, Request { operation, offset, data, .. }) in self.requests.iter().enumerate() {
            end.post(id as u64, *operation, (*offset, data.len()));
            if !is_hurried {
                scheduler::sleep(any_time(Duration::from_millis(10)));
                end.poll().map(&mut take);
            }
        }
        while self.requests.iter().any(|request| request.status.get().is_none()) {
            take(end.next());
        }
    }

    /// Polls until `is_over`, and posts its receives late.
    fn respond(&self, is_over: &Cell<bool>) {
        let (end, mut seen, mut posted, mut since) = (&self.ends[1], 0, 0, now());
        loop {
            let was_over = is_over.get();
            while posted < REQUESTS && (one_in(2) || now() - since > Duration::from_millis(20)) {
                end.post_receive(self.base + (REQUESTS + posted) * self.cell, self.cell);
                posted += 1;
            }
            let Some(completion) = end.poll().filter(|_| !is_dead(end)) else {
                if was_over {
                    return;
                }
                scheduler::sleep(Duration::from_micros(1).max((now() - since) / 2));
                continue;
            };
            let request = &self.requests[completion.immediate as usize];
            assert_eq!(
                (completion.status, completion.byte_len as usize),
                (Status::Success, request.data.len())
            );
            let offset = if completion.opcode == CompletionOpcode::Receive {
                completion.wr_id as usize
            } else {
                request.offset
            };
            assert_eq!(request.seen_at.replace(Some(offset)), None, "it is delivered twice");
            (seen, since) = (seen + 1, now());
            if self.fatal_receive == Some(seen) && !is_over.get() {
                end.process.kill();
            }
        }
    }

    fn check(&self, has_killed: bool, loses_acks: bool) {
        for (id, Request { operation, offset, data, status, seen_at }) in
            self.requests.iter().enumerate()
        {
            let (status, what) =
                (status.get(), format!("{:?} request {id}, {operation:?}", self.kind));
            // On RC, an earlier read that has lost its data flushes what follows.
            let follows_failure = self.kind.is_like_rc()
                && self.requests[..id].iter().any(|it| it.status.get() != Some(Status::Success));
            let must_succeed =
                !has_killed || seen_at.get().is_some() && !loses_acks && !follows_failure;
            assert!(
                status == Some(Status::Success) || !must_succeed,
                "{what} ends with {status:?}"
            );
            let place = match operation {
                _ if status != Some(Status::Success) => continue,
                Operation::Send { .. } | Operation::Write { immediate: Some(_), .. } => {
                    assert!(seen_at.get().is_some() || has_killed, "{what} is not received");
                    seen_at.get()
                }
                _ => Some(*offset),
            };
            let host = &self.ends[usize::from(!operation.fetches())].process.host;
            assert!(
                place.is_none_or(|place| host.read(place, data.len()) == *data),
                "{what} has wrong bytes"
            );
        }
    }
}

fn is_dead(end: &End) -> bool {
    end.process.port(|port| port.is_dead)
}

pub fn scenario() {
    let conditions = Conditions::any();
    let memory =
        if conditions.best_form != Form::Packet && one_in(8) { MUCH_MEMORY } else { MEMORY };
    let (is_on_demand, settings) = (one_in(8), Settings::default());
    with_processes_of((memory, is_on_demand), conditions, &settings, |processes: &[_; 3]| {
        processes
            .iter()
            .for_each(|it| it.port(|port| port.has_busy_rings = conditions.is_ring && one_in(3)));
        // Process 2 only responds, so that it can be killed. Others may send to themselves.
        let stream = |index| {
            Stream::new(index, [&processes[one_of(&[0, 1])], &processes[one_of(&[0, 1, 2, 2])]])
        };
        let mut streams: Vec<_> = (0..one_of(&[1, 2, STREAMS])).map(stream).collect();
        let (victim, kills) = (&processes[2], one_in(4));
        for stream in
            streams.iter_mut().filter(|stream| kills && stream.ends[1].process.number == 2)
        {
            stream.fatal_receive = Some(one_of(&[1, 2, 3]));
        }
        let (often, micros) =
            one_of(&[(10, 50), (300, 50), (30, 5_000), (1000, 5_000), (1000, 900_000)]);
        scheduler::set_preemption(Some(Preemption {
            one_in: often,
            longest: Duration::from_micros(micros),
        }));

        let (streams, is_over): (Rc<[_]>, _) = (streams.into(), Rc::new(Cell::new(false)));
        let (mut requesters, mut responders) = (Vec::new(), Vec::new());
        for (index, stream) in streams.iter().enumerate() {
            let (ours, theirs, is_over) = (streams.clone(), streams.clone(), is_over.clone());
            requesters.push(stream.ends[0].process.spawn(move || ours[index].request()));
            responders.push(stream.ends[1].process.spawn(move || theirs[index].respond(&is_over)));
        }
        scheduler::sleep(any_time(Duration::from_millis(5)));
        if kills && one_in(2) {
            victim.kill();
        } else if !kills && one_in(3) {
            // Far longer than RC's retries. A responder that is stopped for longer posts no receive in time.
            processes[one_of(&[0, 1, 2])]
                .stop_for(one_of(&[Duration::from_millis(20), Duration::from_secs(3)]));
        }
        requesters.into_iter().for_each(scheduler::join);
        scheduler::set_preemption(None);
        scheduler::sleep(Duration::from_micros(micros));
        is_over.set(true);
        // A killed process runs to its end too, unseen.
        victim.stop_for(Duration::ZERO);
        responders.into_iter().for_each(scheduler::join);
        let loses_acks = conditions.loss > 0.0
            || conditions.reordering > 0.0
            || processes.iter().any(|it| it.port(|port| port.overflows > 0));
        streams.iter().for_each(|stream| stream.check(is_dead(&stream.ends[1]), loses_acks));
    });
}

#[test]
fn every_request_completes_once_and_rightly() {
    super::for_each_seed(3000, scenario);
}
