//! The CM fuzz target: the parser, with a client's and a server's manager behind it.

use super::*;
use crate::host::sync::Mutex;
use crate::transport::Form;
use crate::transport::fuzz::{Peers, Script, meddle};
use crate::transport::sim::{Datagram, Network};
use crate::wire::cm::{MAD_LEN, reason};
use crate::wire::roce::{Headers, Pkey};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SERVICES: [(ServiceId, QpType); 2] =
    [(ServiceId(0x0106_1234), QpType::Rc), (ServiceId(0x0111_1234), QpType::Ud)];

struct Pair {
    managers: [Manager; 2],
    /// Every connection that either program has learned of, with its side.
    known: Arc<Mutex<Vec<(usize, CommId)>>>,
}

/// Peers on other hosts, of which nothing can be found out.
struct Unknown;

impl Surroundings for Unknown {
    fn is_here(&self, _: IpAddr, _: Slot) -> bool {
        false
    }

    fn why_silent(&mut self, _: &CmRoute) -> Option<Absence> {
        None
    }
}

fn address(side: usize) -> IpAddr {
    [192, 0, 2, side as u8 + 1].into()
}

pub fn run(input: &[u8]) {
    let managers = [CLIENT, SERVER].map(|side| {
        let (slot, seed) = (Slot::new(side).unwrap(), side as u64);
        Manager::new(Config {
            slot,
            guid: seed,
            peer_timeout: Duration::from_secs(10),
            seed,
            counters: &crate::host::counters::PROCESS,
        })
    });
    let mut pair = Pair { managers, known: Arc::default() };
    for (id, kind) in SERVICES {
        let known = pair.known.clone();
        let owner = Arc::new(move |event| {
            if let Event::Request { id, .. } = event {
                known.lock().push((SERVER, id));
            }
        });
        let service = Service { address: address(SERVER), id, is_ipv6: false };
        pair.managers[SERVER].listen(service, Listener { owner, kind, is_private: false });
    }
    meddle(&mut pair, Form::Packet, &mut Script(input));
    for manager in &pair.managers {
        assert!(manager.connections.is_empty() && manager.origins.is_empty());
        assert!(manager.backlogs.is_empty() && manager.deadlines.earliest() == Time::NEVER);
    }
}

impl Peers for Pair {
    /// Only the private data comes after this.
    const HEADERS: usize = 224;

    fn act(&mut self, script: &mut Script<'_>, now: Time) {
        let (choice, (service, kind)) = (script.below(8), SERVICES[script.below(4) / 3]);
        let offer = Offer { qpn: Qpn::new(script.byte().into()), ..Offer::bare(kind, b"data") };
        let latest = self.known.lock().iter().rev().nth(script.below(3)).copied();
        let Some((side, id)) = latest.filter(|_| choice != 0) else {
            let route = CmRoute::new(address(CLIENT), address(SERVER), Pkey::DEFAULT, 3);
            let header = IpHeader { src: (route.src, 40_000).into(), dst: route.dst };
            let client = &mut self.managers[CLIENT];
            let id = client.connect(route, (service, header), &offer, Arc::new(drop), now);
            return self.known.lock().extend(id.map(|id| (CLIENT, id)));
        };
        let manager = &mut self.managers[side];
        // Many of these come at the wrong time, and are refused.
        let _ = match choice {
            1..4 if side == CLIENT => manager.confirm(id, now),
            1..3 => manager.accept(id, &offer, Arc::new(drop), now),
            3 => manager.establish(id, now),
            4 => manager.reject(id, reason::CONSUMER, b"no", now),
            5 | 6 => manager.disconnect(id, now),
            _ => return manager.release(id, now),
        };
    }

    fn receive(&mut self, datagram: &Datagram, network: &mut Network) {
        let Datagram { envelope, bytes, .. } = datagram;
        if let Some((headers, payload)) = Headers::parse(bytes, bytes.len())
            && let Ok(payload) = <&[u8; MAD_LEN]>::try_from(&bytes[payload])
            && let Some(mad) = Mad::parse(payload)
        {
            let side = usize::from(envelope.dst == address(SERVER));
            self.managers[side].receive(envelope, headers.pkey, &mad, network.now);
        }
    }

    fn run(&mut self, network: &mut Network) -> Time {
        let turns = self.managers.iter_mut().map(|manager| {
            manager.expire(network.now, &mut Unknown);
            if manager.transmit(network) == Transmit::Blocked {
                network.now
            } else {
                manager.deadline()
            }
        });
        turns.fold(Time::NEVER, Time::min)
    }

    fn finish(&mut self, now: Time) {
        self.managers.iter_mut().for_each(|manager| manager.release_all(now));
    }
}

#[test]
fn forged_messages_do_no_harm() {
    crate::transport::fuzz::replay("cm", run);
}
