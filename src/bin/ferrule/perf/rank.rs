//! One process's verbs objects, and its view of the others.

use super::group::Group;
use super::round::Layout;
use super::{Plan, Verb};
use crate::Failure;
use crate::job::DESCRIPTOR_VARIABLE;
use crate::options::find_device;
use ferrule::engine::{Device, QueuePair};
use ferrule::host::{self, interfaces, settings};
use ferrule::memory::Region;
use ferrule::verbs::*;
use serde_json::json;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

const PAGE: u64 = 4096;

/// Another rank's QP and the key of its memory.
struct PeerBuffer {
    target: Target,
    rkey: u64,
}

pub struct Rank {
    pub address: IpAddr,
    /// Every address in requests is an offset in it.
    pub memory: Region,
    gid_index: u8,
    inline_size: u32,
    peer_buffers: Vec<PeerBuffer>,
    qp: QueuePair,
    mr: Mr,
    cq: Arc<Cq>,
    job_key: Arc<JobKey>,
    device: Arc<Device>,
}

/// The job from `ferrule job`, if there is one.
fn inherited_job(adapter: &Arc<Adapter>) -> Result<Option<Arc<Job>>, Failure> {
    let Ok(text) = std::env::var(DESCRIPTOR_VARIABLE) else { return Ok(None) };
    let fd = text.parse().map_err(|_| format!("{DESCRIPTOR_VARIABLE} is not a descriptor"))?;
    Ok(Some(Job::import(adapter, fd).map_err(|error| format!("{DESCRIPTOR_VARIABLE}: {error}"))?))
}

fn own_job(adapter: &Arc<Adapter>) -> host::Result<Arc<Job>> {
    loop {
        let id = host::random() as u32 >> 8;
        match Job::new(adapter, &JobAttr { id, max_addr_entries: 1, ..JobAttr::default() }) {
            Err(error) if error.errno() == libc::EEXIST => {}
            outcome => return outcome,
        }
    }
}

impl Rank {
    pub fn open(plan: &Plan, device: Option<&str>, gid_index: u8) -> Result<Self, Failure> {
        let device = Device::open(find_device(&interfaces::discover(settings::get())?, device)?)?;
        let adapter = device.adapter();
        let pd = Pd::new(adapter)?;
        // Ranks in jobs of their own reach each other at absolute numbers.
        let inherited = inherited_job(adapter)?;
        let is_relative = inherited.is_some();
        let job_key = JobKey::new(&pd, &inherited.map_or_else(|| own_job(adapter), Ok)?)?;

        let needed = plan.sizes().into_iter().map(|size| Layout::new(plan, size).len());
        let len = needed.max().unwrap_or(0);
        let words = (0..(len + PAGE) / 8).map(|_| AtomicU64::new(0));
        let memory = Region::of_static(Vec::from_iter(words).leak())?;
        let memory = memory.part(memory.address().wrapping_neg() % PAGE, len).ok_or("no memory")?;
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        let mr = Mr::new(&pd, MrSpec { memory: memory.clone(), iova: 0, access })?;

        let entries = i64::from(plan.tx_depth) + i64::from(plan.rx_depth);
        let cq = Cq::new(adapter, entries, CqOptions::default(), Box::new(drop))?;
        let caps = QpCaps {
            max_send_wr: plan.tx_depth,
            max_recv_wr: plan.rx_depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: plan.inline_size,
        };
        let init = QpInit {
            kind: QpType::Ru,
            pd,
            send_cq: cq.clone(),
            recv_cq: cq.clone(),
            srq: None,
            caps,
            signal_all: true,
            blocks_own_multicast: false,
            notify: Box::new(drop),
        };
        let mut ru = RuInit { job_key: is_relative.then(|| job_key.clone()), ..RuInit::default() };
        if plan.ordered {
            (ru.semantics.mask, ru.semantics.order) =
                (SemanticsMask::MSG_ORDER, Order::SAS | Order::WAW);
        }
        if let Some(mtu) = plan.mtu {
            (ru.attr_mask, ru.attr.path_mtu) = (AttrMask::PATH_MTU, QpAttr::mtu_code(mtu));
        }
        Ok(Self {
            address: adapter.source_gid(gid_index)?.address,
            qp: device.create_ru_qp(init, ru)?,
            inline_size: if plan.verb() == Verb::Read { 0 } else { plan.inline_size },
            peer_buffers: Vec::new(),
            memory,
            gid_index,
            mr,
            cq,
            job_key,
            device,
        })
    }

    /// Swaps addresses and keys with the other ranks.
    pub fn meet(&mut self, group: &mut Group) -> Result<(), Failure> {
        for card in group.gather(json!([self.address, self.qp.number(), self.mr.rkey64()]))? {
            let (address, qpn, rkey): (IpAddr, u32, u64) = serde_json::from_value(card)?;
            let sgid_index = self.gid_index;
            let dgid = self.device.adapter().source_gid(sgid_index)?.addressing.gid_of(address);
            let ah = AhAttr { dgid, sgid_index, is_global: true, port_num: 1, ..AhAttr::default() };
            let address = RuAddress::Handle(PeerAttr { ah, qpn }.resolve(self.device.adapter())?);
            let target = Target::Job { address, jkey: self.job_key.value() };
            self.peer_buffers.push(PeerBuffer { target, rkey });
        }
        Ok(())
    }

    fn sge(&self, address: u64, len: u32) -> Sge {
        Sge { address, len, key: self.mr.key64() }
    }

    /// Posts the requests in one call.
    #[inline]
    pub fn post(&self, verb: Verb, requests: impl Iterator<Item = Request>) -> Result<(), Failure> {
        self.qp.post_send(|batch| {
            for Request { peer, local, remote, len, immediate } in requests {
                let PeerBuffer { target, rkey } = self.peer_buffers[peer as usize];
                let remote = Remote { address: remote, key: rkey };
                let operation = match verb {
                    Verb::Send => Operation::Send { immediate },
                    Verb::Write => Operation::Write { remote, immediate: None },
                    Verb::Read => Operation::Read { remote },
                };
                let wr =
                    SendWr { wr_id: peer.into(), flags: SendFlags::empty(), operation, target };
                if len <= self.inline_size {
                    let wr = SendWr { flags: SendFlags::INLINE, ..wr };
                    let posted = self
                        .memory
                        .read(local, len.into(), |bytes| batch.post(&wr, Data::Inline(&[bytes])));
                    posted.expect("the layout fits the memory")?;
                } else if !batch.try_post(&wr, self.sge(local, len)) {
                    batch.post(&wr, Data::Sges(&[self.sge(local, len)]))?;
                }
            }
            Ok(())
        })
    }

    /// The receive's id is its offset.
    pub fn post_receive(&self, offset: u64, len: u32) -> Result<(), Failure> {
        let sge = self.sge(offset, len);
        Ok(self.qp.post_receive(|qp| match qp.try_post_receive(offset, sge) {
            true => Ok(()),
            false => qp.post_receive(offset, &[sge]),
        })?)
    }

    /// Replaces the content of `into` by the next completions, which must be successes.
    pub fn poll(&self, into: &mut Vec<Completion>) -> Result<(), Failure> {
        into.clear();
        self.device.poll(&self.cq, 16, |completion| into.push(*completion));
        match into.iter().find(|completion| completion.status != Status::Success) {
            Some(Completion { opcode, status, .. }) => {
                Err(format!("a {opcode:?} ended with {status}").into())
            }
            None => Ok(()),
        }
    }
}

pub struct Request {
    pub peer: u32,
    /// Offsets in our memory and in the peer's.
    pub local: u64,
    pub remote: u64,
    pub len: u32,
    pub immediate: Option<u64>,
}
