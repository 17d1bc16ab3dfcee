//! Posting lists of work requests. This is the hot path: it allocates, zeroes and locks nothing.

use super::ah::Address;
use super::handle::Object;
use super::qp::QueuePair;
use super::srq::SharedQueue;
use super::sys::*;
use super::{entry, mw};
use crate::engine::SendBatch;
use crate::host::sanitizer::Order;
use crate::host::settings::Limits;
use crate::host::{Result, bail, ensure, error};
use crate::memory::Source;
use crate::verbs::{
    Data, MwKind, Operation, Qp, QpType, Remote, RuAddress, SendFlags, SendWr, Sge, Srq, Target,
};
use crate::wire::roce::Srqn;
use arrayvec::ArrayVec;
use std::ffi::c_int;

const MAX_SGE: usize = Limits::HIGHEST.max_sge as usize;

pub type List<T> = ArrayVec<T, MAX_SGE>;

impl From<&ibv_sge> for Sge {
    #[inline]
    fn from(sge: &ibv_sge) -> Self {
        Self { address: sge.addr, len: sge.length, key: sge.lkey.into() }
    }
}

impl From<&ibv_sge64> for Sge {
    #[inline]
    fn from(sge: &ibv_sge64) -> Self {
        Self { address: sge.addr, len: sge.length, key: sge.lkey64 }
    }
}

/// # Safety
/// `array` is null or has `count` entries.
#[inline(always)]
unsafe fn only_entry<'a, C>(array: *const C, count: c_int) -> Option<&'a C> {
    // SAFETY: the caller's promise.
    if count == 1 { unsafe { array.as_ref() } } else { None }
}

/// Appends a C array to an empty list. The list is the caller's, so that it is never moved.
///
/// # Safety
/// `array` is null or has `count` entries.
#[inline]
pub unsafe fn convert<C, T>(
    array: *const C,
    count: i64,
    list: &mut List<T>,
    each: impl Fn(&C) -> T,
) -> Result<()> {
    ensure!(
        (0..=MAX_SGE as i64).contains(&count),
        EINVAL,
        "num_sge is {count}; max_sge is at most {MAX_SGE}"
    );
    ensure!(count == 0 || !array.is_null(), EINVAL, "sg_list is NULL");
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        list.push(each(unsafe { &*array.add(index) }));
    }
    Ok(())
}

/// # Safety
/// `ah` is null or alive.
#[inline]
pub unsafe fn datagram_target(ah: *mut ibv_ah, qpn: u32, qkey: u32) -> Result<Target> {
    // SAFETY: the caller's promise.
    let ah = &unsafe { Address::of(ah) }?.ah;
    Ok(Target::Datagram { vector: ah.vector, pd: ah.pd.id(), qpn, qkey })
}

/// # Safety
/// `ah` is null or alive.
#[inline]
pub unsafe fn ru_address(ah: *mut ibv_ah_ex, index: u32) -> Result<RuAddress> {
    if ah.is_null() {
        return Ok(RuAddress::Index(index));
    }
    // SAFETY: the caller's promise.
    let peer = unsafe { Address::of(ah) }?.ah.peer;
    peer.map(RuAddress::Handle).ok_or_else(|| error!(EINVAL, "the AH is not from ibv_create_ah_ex"))
}

/// # Safety
/// The verb's contract, by which the opcode and the QP's type select the members of the unions.
#[inline(always)]
unsafe fn request(wr: &ibv_send_wr, kind: QpType) -> Result<SendWr> {
    // SAFETY: the caller's promise.
    unsafe {
        let remote = || match kind {
            QpType::Ru => Remote {
                address: wr.wr.ru_rdma.remote_addr,
                key: wr.wr.ru_rdma.__bindgen_anon_1.rkey64,
            },
            _ => Remote { address: wr.wr.rdma.remote_addr, key: wr.wr.rdma.rkey.into() },
        };
        let atomic = &wr.wr.atomic;
        let word = || Remote { address: atomic.remote_addr, key: atomic.rkey.into() };
        let immediate = || Some(u32::from_be(wr.__bindgen_anon_2.imm_data).into());
        let invalidated = || wr.__bindgen_anon_2.invalidate_rkey;
        let operation = match wr.opcode {
            IBV_WR_SEND => Operation::Send { immediate: None },
            IBV_WR_SEND_WITH_IMM => Operation::Send { immediate: immediate() },
            IBV_WR_SEND_WITH_INV => Operation::SendInvalidate { key: invalidated() },
            IBV_WR_RDMA_WRITE => Operation::Write { remote: remote(), immediate: None },
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                Operation::Write { remote: remote(), immediate: immediate() }
            }
            IBV_WR_RDMA_READ => Operation::Read { remote: remote() },
            IBV_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
                remote: word(),
                compare: atomic.compare_add,
                swap: atomic.swap,
            },
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Operation::FetchAdd { remote: word(), add: atomic.compare_add }
            }
            IBV_WR_ATOMIC_WRITE => Operation::AtomicWrite { remote: remote() },
            IBV_WR_LOCAL_INV => Operation::LocalInvalidate { key: invalidated() },
            IBV_WR_BIND_MW if kind != QpType::Ru => {
                let bind = &wr.__bindgen_anon_3.bind_mw;
                mw::bind(bind.mw, MwKind::Type2, bind.rkey, &bind.bind_info)?
            }
            opcode if kind == QpType::Ru => bail!(EOPNOTSUPP, "RU has no opcode {opcode}"),
            IBV_WR_FLUSH => bail!(EINVAL, "a flush is posted with ibv_wr_flush"),
            opcode => bail!(EINVAL, "opcode {opcode} is not supported"),
        };
        let target = match kind {
            QpType::Rc | QpType::Uc | QpType::XrcRecv => Target::Connected,
            QpType::XrcSend if operation.is_local() => Target::Connected,
            QpType::XrcSend => Target::Srq(Srqn::new(wr.qp_type.xrc.remote_srqn)),
            // The union holds no address then, and the QP will refuse the operation.
            _ if !operation.is_valid_on(kind) => Target::Connected,
            QpType::Ud => datagram_target(wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey)?,
            // `ru_rdma` starts with the members of `ru`.
            QpType::Ru => Target::Job {
                address: ru_address(wr.wr.ru.ah, wr.wr.ru.addr_idx)?,
                jkey: wr.wr.ru.jkey,
            },
        };
        Ok(SendWr {
            wr_id: wr.wr_id,
            flags: SendFlags::from_bits_retain(wr.send_flags),
            operation,
            target,
        })
    }
}

/// # Safety
/// The verb's contract, by which the data of an inline request is readable.
#[inline(always)]
unsafe fn post_one(wr: &ibv_send_wr, kind: QpType, batch: &mut SendBatch<'_>) -> Result<()> {
    const NOT_PLAIN: u32 = SendFlags::SGE64.union(SendFlags::INLINE).bits();
    // SAFETY: the caller's promise.
    unsafe {
        if wr.send_flags & NOT_PLAIN == 0
            && let Some(sge) = only_entry(wr.__bindgen_anon_1.sg_list, wr.num_sge)
        {
            // Each arm is compiled for its own opcode and type.
            macro_rules! try_post {
                ($kind:ident) => {
                    batch.try_post(&request(wr, QpType::$kind)?, sge.into())
                };
            }
            let is_posted = match (kind, wr.opcode) {
                (QpType::Rc, IBV_WR_SEND) => try_post!(Rc),
                (QpType::Rc, IBV_WR_RDMA_WRITE) => try_post!(Rc),
                (QpType::Ru, IBV_WR_SEND) if wr.wr.ru.ah.is_null() => try_post!(Ru),
                (QpType::Ru, IBV_WR_RDMA_WRITE) if wr.wr.ru.ah.is_null() => try_post!(Ru),
                (QpType::Ru, IBV_WR_SEND | IBV_WR_RDMA_WRITE) => try_post!(Ru),
                _ => false,
            };
            if is_posted {
                return Ok(());
            }
        }
        post_any(wr, kind, batch)
    }
}

/// # Safety
/// As for `post_one`.
#[inline(never)]
unsafe fn post_any(wr: &ibv_send_wr, kind: QpType, batch: &mut SendBatch<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let request = request(wr, kind)?;
        let (mut sges, count) = (List::new(), wr.num_sge.into());
        if request.flags.contains(SendFlags::SGE64) {
            convert(wr.__bindgen_anon_1.sg64_list, count, &mut sges, |sge| sge.into())?;
        } else {
            convert(wr.__bindgen_anon_1.sg_list, count, &mut sges, |sge| sge.into())?;
        }
        let mut parts = List::new();
        let data = if request.flags.contains(SendFlags::INLINE) {
            let source = |sge: &Sge| Source::from_raw(sge.address as *const u8, sge.len as usize);
            sges.iter().for_each(|sge| parts.push(source(sge)));
            batch.qp().before_inline(request.wr_id, &sges);
            Data::Inline(&parts)
        } else {
            Data::Sges(&sges)
        };
        batch.post(&request, data)
    }
}

/// Runs `post`, which moves a cursor along the list, and points `bad_wr` at where it stopped.
///
/// # Safety
/// `bad_wr` is null or writable.
#[inline(always)]
unsafe fn post_list<W>(
    verb: &str,
    mut wr: *mut W,
    bad_wr: *mut *mut W,
    post: impl FnOnce(&mut *mut W) -> Result<()>,
) -> c_int {
    let Err(errno) = entry::fast(
        verb,
        #[inline(always)]
        || post(&mut wr),
    ) else {
        return 0;
    };
    if !bad_wr.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad_wr.write(wr) };
    }
    errno
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        post_list(
            "ibv_post_send",
            wr,
            bad_wr,
            #[inline(always)]
            |cursor| {
                let pair = QueuePair::usable(qp)?;
                pair.qp.post_send(
                    #[inline(always)]
                    |batch| {
                        while let Some(wr) = cursor.as_ref() {
                            post_one(wr, pair.kind, batch)?;
                            *cursor = wr.next;
                        }
                        Ok(())
                    },
                )
            },
        )
    }
}

/// Posts each receive of a list of either width, with `try_post` if it can.
macro_rules! each_receive {
    ($cursor:ident, $queue:ident: $type:ty, $try_post:ident, $post:ident) => {{
        #[inline(never)]
        unsafe fn post<C>(queue: $type, wr_id: u64, array: *const C, count: c_int) -> Result<()>
        where
            for<'a> &'a C: Into<Sge>,
        {
            let mut sges = List::<Sge>::new();
            // SAFETY: the verb's contract.
            unsafe { convert(array, count.into(), &mut sges, |sge| sge.into()) }?;
            queue.$post(wr_id, &sges)
        }

        while let Some(wr) = $cursor.as_ref() {
            match only_entry(wr.sg_list, wr.num_sge) {
                Some(sge) if $queue.$try_post(wr.wr_id, sge.into()) => {}
                _ => post($queue, wr.wr_id, wr.sg_list, wr.num_sge)?,
            }
            *$cursor = wr.next;
        }
        Ok(())
    }};
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        post_list(
            "ibv_post_recv",
            wr,
            bad_wr,
            #[inline(always)]
            |cursor| {
                let pair = QueuePair::usable(qp)?;
                pair.qp.post_receive(
                    #[inline(always)]
                    |qp| each_receive!(cursor, qp: &mut Qp, try_post_receive, post_receive),
                )
            },
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_post_recv64(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr64,
    bad_wr: *mut *mut ibv_recv_wr64,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        post_list("ibv_post_recv64", wr, bad_wr, |cursor| {
            let pair = QueuePair::of(qp)?;
            Order::Qp((*qp).qp_num).release();
            pair.qp.post_receive(
                |qp| each_receive!(cursor, qp: &mut Qp, try_post_receive, post_receive),
            )
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        post_list("ibv_post_srq_recv", wr, bad_wr, |cursor| {
            let srq = &SharedQueue::usable(srq)?.srq;
            each_receive!(cursor, srq: &Srq, try_post, post)
        })
    }
}
