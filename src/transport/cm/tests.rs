//! Managers on a simulated network, in virtual time.

use super::*;
use crate::host::sync::Mutex;
use crate::transport::sim::{Faults, Network};
use crate::wire::cm::{SidrRep, reason};
use crate::wire::roce::{Headers, Pkey};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SERVICE: ServiceId = ServiceId(0x0106_1234);
const MINUTE: Duration = Duration::from_secs(60);

fn address(host: usize) -> IpAddr {
    [192, 0, 2, host as u8 + 1].into()
}

/// Collects what its owner is told.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<Event>>>);

impl Log {
    fn owner(&self) -> EventHandler {
        let log = self.clone();
        Arc::new(move |event| log.0.lock().push(event))
    }

    fn take(&self) -> Vec<Event> {
        std::mem::take(&mut self.0.lock())
    }

    fn take_requests(&self) -> Vec<(CommId, Offer)> {
        let request = |event| match event {
            Event::Request { id, offer, .. } => (id, offer),
            other => panic!("{other:?}"),
        };
        self.take().into_iter().map(request).collect()
    }
}

/// What claims and ICMP say of either host.
#[derive(Default)]
struct Hearsay {
    is_here: bool,
    absence: Option<Absence>,
}

impl Surroundings for Hearsay {
    fn is_here(&self, _: IpAddr, _: Slot) -> bool {
        self.is_here
    }

    fn why_silent(&mut self, _: &CmRoute) -> Option<Absence> {
        self.absence
    }
}

struct World {
    network: Network,
    hosts: [Manager; 2],
    /// A host that is down neither receives nor keeps time.
    is_up: [bool; 2],
    hearsay: Hearsay,
    listener: Log,
}

fn manager(seed: u64) -> Manager {
    let slot = Slot::new(seed as usize % Slot::COUNT).unwrap();
    Manager::new(Config {
        slot,
        guid: seed,
        peer_timeout: Duration::from_secs(10),
        seed,
        counters: &crate::host::counters::PROCESS,
    })
}

fn offer(kind: QpType, qpn: u32) -> Offer {
    let data = qpn.to_be_bytes();
    Offer { qpn: Qpn::new(qpn), responder_resources: 3, ..Offer::bare(kind, &data) }
}

impl World {
    fn new(seed: u64, faults: Faults) -> Self {
        let (network, hosts) =
            (Network::new(seed, faults), [manager(2 * seed), manager(2 * seed + 1)]);
        Self {
            network,
            hosts,
            is_up: [true; 2],
            hearsay: Hearsay::default(),
            listener: Log::default(),
        }
    }

    fn listening(seed: u64, faults: Faults, kind: QpType) -> Self {
        let mut world = Self::new(seed, faults);
        let service = Service { address: address(SERVER), id: SERVICE, is_ipv6: false };
        let listener = Listener { owner: world.listener.owner(), kind, is_private: false };
        world.hosts[SERVER].listen(service, listener);
        world
    }

    fn connect(&mut self, offer: &Offer) -> (CommId, Log) {
        let (log, route) =
            (Log::default(), CmRoute::new(address(CLIENT), address(SERVER), Pkey::DEFAULT, 3));
        let service = (SERVICE, IpHeader { src: (route.src, 40_000).into(), dst: route.dst });
        let id = self.hosts[CLIENT].connect(route, service, offer, log.owner(), self.network.now);
        (id.unwrap(), log)
    }

    fn accept(&mut self, id: CommId, offer: &Offer) -> Log {
        let log = Log::default();
        self.hosts[SERVER].accept(id, offer, log.owner(), self.network.now).unwrap();
        log
    }

    /// The client's end of a new connection, then the server's.
    fn establish(&mut self) -> [(CommId, Log); 2] {
        let step = Duration::from_secs(12);
        let (client, client_log) = self.connect(&offer(QpType::Rc, 5));
        self.run(step);
        let [(server, asked)] = &self.listener.take_requests()[..] else {
            panic!("not one request")
        };
        assert_eq!((asked.qpn.get(), asked.initiator_depth), (5, 3));
        assert!(asked.private_data.starts_with(&[0, 0, 0, 5]));
        let server_log = self.accept(*server, &offer(QpType::Rc, 6));
        self.run(step);
        assert!(matches!(&client_log.take()[..], [Event::Reply(it)] if it.qpn.get() == 6));
        self.hosts[CLIENT].confirm(client, self.network.now).unwrap();
        self.run(step);
        assert_eq!(server_log.take(), [Event::Established]);
        [(client, client_log), (*server, server_log)]
    }

    fn run(&mut self, time: Duration) {
        let end = self.network.now + time;
        while self.network.now < end {
            let (now, mut next) = (self.network.now, end);
            while let Some(datagram) = self.network.receive() {
                let host = usize::from(datagram.envelope.dst == address(SERVER));
                let (_, payload) = Headers::parse(&datagram.bytes, datagram.bytes.len()).unwrap();
                let mad = Mad::parse(datagram.bytes[payload].try_into().unwrap()).unwrap();
                if self.is_up[host] {
                    self.hosts[host].receive(&datagram.envelope, Pkey::DEFAULT, &mad, now);
                }
            }
            for (host, _) in self.hosts.iter_mut().zip(self.is_up).filter(|(_, is_up)| *is_up) {
                host.expire(now, &mut self.hearsay);
                let is_blocked = host.transmit(&mut self.network) == Transmit::Blocked;
                next = next.min(if is_blocked { now } else { host.deadline() });
            }
            self.network.now = next.min(self.network.next_arrival());
        }
    }

    fn assert_nothing_is_left(&mut self) {
        self.run(MINUTE);
        for host in &self.hosts {
            assert!(host.connections.is_empty() && host.origins.is_empty());
            assert!(host.backlogs.is_empty() && host.ended.len() <= MAX_ENDED);
            assert_eq!(host.deadline(), Time::NEVER);
        }
    }
}

const CLEAN: Faults = Faults { loss: 0.0, duplication: 0.0, reordering: 0.0, blocking: 0.0 };
const ROUGH: Faults = Faults { loss: 0.15, duplication: 0.2, reordering: 0.3, blocking: 0.2 };
const DISCONNECTED: Event = Event::Disconnected { timed_out: false };

/// Runs `case` with many seeds. The output of a failure ends with its seed.
fn for_each_seed(case: impl Fn(u64)) {
    for seed in 0..200 {
        println!("seed {seed}");
        case(seed);
    }
}

#[test]
fn each_event_comes_once_on_a_rough_network() {
    for_each_seed(|seed| {
        let mut world = World::listening(seed, ROUGH, QpType::Rc);
        let ends = world.establish();
        let [ours, theirs] = [CLIENT, SERVER].map(|it| world.hosts[it].terms(ends[it].0).unwrap());
        assert_eq!(ours.peer, Some((Qpn::new(6), theirs.receive_psn)));
        assert_eq!(theirs.peer, Some((Qpn::new(5), ours.receive_psn)));

        world.run(5 * MINUTE);
        // One end, the other, or both at once.
        let first: &[usize] = [&[CLIENT][..], &[SERVER], &[CLIENT, SERVER]][seed as usize % 3];
        for &host in first {
            world.hosts[host].disconnect(ends[host].0, world.network.now).unwrap();
        }
        world.run(MINUTE);
        for (host, (id, log)) in ends.iter().enumerate() {
            world.hosts[host].disconnect(*id, world.network.now).unwrap();
            world.run(MINUTE);
            assert_eq!(log.take(), [DISCONNECTED, Event::TimeWaitOver]);
            world.hosts[host].release(*id, world.network.now);
        }
        assert_eq!(world.listener.take(), []);
        world.assert_nothing_is_left();
    });
}

#[test]
fn a_rejection_outlives_its_request() {
    for_each_seed(|seed| {
        let mut world = World::listening(seed, ROUGH, QpType::Rc);
        let (client, log) = world.connect(&offer(QpType::Rc, 5));
        world.run(Duration::from_secs(12));
        let (id, now) = (world.listener.take_requests()[0].0, world.network.now);
        world.hosts[SERVER].reject(id, reason::CONSUMER, b"no", now).unwrap();
        world.hosts[SERVER].release(id, now);
        world.run(MINUTE);

        let [Event::Rejected { reason, private_data }] = &log.take()[..] else { panic!() };
        assert_eq!((*reason, &private_data[..3]), (reason::CONSUMER, &b"no\0"[..]));
        assert_eq!(world.listener.take(), []);
        world.hosts[CLIENT].release(client, world.network.now);
        world.assert_nothing_is_left();
    });
}

#[test]
fn a_new_request_may_have_the_id_of_an_old_one() {
    let mut world = World::listening(1, CLEAN, QpType::Rc);
    let id = CommId::in_slot(world.hosts[CLIENT].config.slot, 7);
    let mut held = Vec::new();
    // The server has released the first request when the second comes, and holds the second.
    for round in 0..3 {
        let (asked, route) = (
            offer(QpType::Rc, 5),
            CmRoute::new(address(CLIENT), address(SERVER), Pkey::DEFAULT, 3),
        );
        let header = IpHeader { src: (route.src, 40_000).into(), dst: route.dst };
        let (client, now) = (&mut world.hosts[CLIENT], world.network.now);
        client
            .connections
            .insert(id, Connection::active(id, route, &asked, Log::default().owner()));
        client
            .change(id, now, |new, context| new.request(SERVICE, header, &asked, context))
            .unwrap();
        world.run(Duration::from_millis(1));
        held.extend(world.listener.take_requests());
        assert_eq!(held.len(), round + 1);
        world.hosts[CLIENT].release(id, world.network.now);
        world.hosts[SERVER].release(held[0].0, world.network.now);
        world.run(Duration::from_millis(1));
    }
}

#[test]
fn a_datagram_service_is_resolved_once() {
    for_each_seed(|seed| {
        let mut world = World::listening(seed, ROUGH, QpType::Ud);
        let (_, log) = world.connect(&offer(QpType::Ud, 5));
        while world.listener.0.lock().is_empty() {
            world.run(Duration::from_millis(10));
        }
        let id = world.listener.take_requests()[0].0;
        world.accept(id, &Offer { qkey: 77, ..offer(QpType::Ud, 6) });
        world.hosts[SERVER].release(id, world.network.now);
        world.run(MINUTE);

        let [Event::Resolved { status, qpn, qkey, .. }] = log.take()[..] else { panic!() };
        assert_eq!((status, qpn.get(), qkey), (SidrRep::VALID, 6, 77));
        assert_eq!(world.listener.take(), []);
    });
}

#[test]
fn no_listener_rejects_and_no_host_is_unreachable() {
    let mut world = World::new(1, CLEAN);
    let (_, connected) = world.connect(&offer(QpType::Rc, 5));
    let (_, datagram) = world.connect(&offer(QpType::Ud, 5));
    world.run(Duration::from_millis(1));
    assert!(matches!(connected.take()[..], [Event::Rejected { reason: 8, .. }]));
    assert!(matches!(datagram.take()[..], [Event::Resolved { status: 1, .. }]));

    world.is_up[SERVER] = false;
    let (before, (_, log)) = (world.network.sent, world.connect(&offer(QpType::Rc, 5)));
    world.run(Duration::from_secs(8));
    assert_eq!(log.take(), []);
    world.run(Duration::from_secs(6));
    assert_eq!(log.take(), [Event::Unreachable]);
    assert_eq!(world.network.sent - before, 17, "sixteen requests and a rejection");

    for absence in [Absence::NoProcess, Absence::NoHost] {
        world.hearsay.absence = Some(absence);
        let (_, log) = world.connect(&offer(QpType::Rc, 5));
        world.run(Duration::from_secs(1));
        match (absence, &log.take()[..]) {
            (Absence::NoProcess, [Event::Rejected { reason: 8, .. }]) => {}
            (Absence::NoHost, [Event::Unreachable]) => {}
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_listener_that_never_answers_is_given_up() {
    let mut world = World::listening(1, CLEAN, QpType::Rc);
    let (_, log) = world.connect(&offer(QpType::Rc, 5));
    world.run(MINUTE);
    assert_eq!(log.take(), []);
    world.run(MINUTE);
    assert_eq!(log.take(), [Event::Unreachable]);
    let (id, now) = (world.listener.take_requests()[0].0, world.network.now);
    assert!(world.hosts[SERVER].accept(id, &offer(QpType::Rc, 6), log.owner(), now).is_err());
}

#[test]
fn a_full_backlog_puts_requests_off() {
    let mut world = World::listening(1, CLEAN, QpType::Rc);
    for _ in 0..MAX_BACKLOG + 10 {
        world.connect(&offer(QpType::Rc, 5));
    }
    world.run(Duration::from_secs(1));
    let requests = world.listener.take_requests();
    assert_eq!(requests.len(), MAX_BACKLOG);
    for (id, _) in requests {
        world.hosts[SERVER].release(id, world.network.now);
    }
    world.run(Duration::from_secs(2));
    assert_eq!(world.listener.take_requests().len(), 10);
    assert_eq!(world.hosts[SERVER].ended.len(), MAX_ENDED);
}

#[test]
fn a_silent_peer_is_dead_unless_its_claim_says_otherwise() {
    for is_here in [false, true] {
        let mut world = World::listening(1, CLEAN, QpType::Rc);
        world.hearsay.is_here = is_here;
        let [(_, log), _] = world.establish();
        world.is_up[SERVER] = false;
        world.run(if is_here { 5 * MINUTE } else { Duration::from_secs(9) });
        assert_eq!(log.take(), []);
        world.hearsay.is_here = false;
        world.run(Duration::from_secs(4));
        assert_eq!(log.take(), [DISCONNECTED]);
        assert_eq!(world.hosts[CLIENT].deadline(), Time::NEVER);
    }
}

#[test]
fn one_probe_a_second_finds_out_that_a_slot_has_changed_hands() {
    let mut world = World::listening(1, CLEAN, QpType::Rc);
    let logs: Vec<_> = (0..20).map(|_| world.establish()).map(|[(_, log), _]| log).collect();
    let before = world.network.sent;
    world.run(MINUTE);
    assert_eq!(world.network.sent - before, 4 * 60, "each end asks and is answered");

    world.hosts[SERVER] = manager(3 + Slot::COUNT as u64);
    world.run(Duration::from_millis(1100));
    logs.iter().for_each(|log| assert_eq!(log.take(), [DISCONNECTED]));
}

#[test]
fn a_peer_that_is_not_ferrule_is_never_probed() {
    let mut world = World::listening(1, CLEAN, QpType::Rc);
    let frame = &crate::wire::captures::read("cm-rping")[0];
    let mut mad = Mad::parse(frame.packet[20..276].try_into().unwrap()).unwrap();
    let crate::wire::cm::Message::Req(req) = &mut mad.message else { panic!() };
    req.service = SERVICE;
    world.is_up[CLIENT] = false;
    world.hosts[SERVER].receive(&frame.envelope, Pkey::DEFAULT, &mad, world.network.now);
    let id = world.listener.take_requests()[0].0;
    let log = world.accept(id, &offer(QpType::Rc, 6));
    world.hosts[SERVER].establish(id, world.network.now).unwrap();
    world.run(5 * MINUTE);
    assert_eq!((log.take(), world.network.sent), (vec![Event::Established], 1));
}
