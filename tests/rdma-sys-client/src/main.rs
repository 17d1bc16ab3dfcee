//! A verbs client that shares no code and no header with Ferrule. It connects an RC queue pair to
//! itself, and checks a send, a write, a read and an atomic.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::{io, mem};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

const PORT: u8 = 1;
/// Three packets, the last one padded.
const LENGTH: usize = 2501;
/// The registered memory has a part for each purpose, this many bytes apart.
const PART: usize = 4096;
const PARTS: usize = 6;

fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", io::Error::last_os_error());
    object
}

/// Owns its verbs objects and its memory until the process ends.
struct Client {
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    mr: ibv_mr,
}

impl Client {
    fn open() -> Self {
        let memory = vec![0u64; PARTS * PART / 8].leak();
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_READ
            | ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;

        // SAFETY: each pointer is checked before it is used, nothing is ever freed, and all zeros
        // is a valid value of these C structures.
        unsafe {
            let context = made(ibv_open_device(made(*made(ibv_get_device_list(null_mut())))));
            let pd = made(ibv_alloc_pd(context));
            let cq = made(ibv_create_cq(context, 4, null_mut(), null_mut(), 0));
            let mr = ibv_reg_mr(pd, memory.as_mut_ptr().cast(), PARTS * PART, access.0 as i32);

            let mut init: ibv_qp_init_attr = mem::zeroed();
            (init.qp_type, init.sq_sig_all) = (ibv_qp_type::IBV_QPT_RC, 1);
            (init.send_cq, init.recv_cq) = (cq, cq);
            (init.cap.max_send_wr, init.cap.max_recv_wr) = (1, 1);
            (init.cap.max_send_sge, init.cap.max_recv_sge) = (1, 1);
            let qp = made(ibv_create_qp(pd, &mut init));

            let mut attr: ibv_qp_attr = mem::zeroed();
            (attr.port_num, attr.qp_access_flags) = (PORT, access.0);
            (attr.path_mtu, attr.dest_qp_num) = (ibv_mtu::IBV_MTU_1024, (*qp).qp_num);
            (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (1, 1);
            (attr.timeout, attr.retry_cnt) = (16, 7);
            (attr.ah_attr.is_global, attr.ah_attr.port_num) = (1, PORT);
            attr.ah_attr.grh.hop_limit = 1;
            assert_eq!(ibv_query_gid(context, PORT, 0, &mut attr.ah_attr.grh.dgid), 0);
            for (state, mask) in transitions() {
                attr.qp_state = state;
                assert_eq!(ibv_modify_qp(qp, &mut attr, (Mask::IBV_QP_STATE | mask).0 as i32), 0);
            }
            Self { qp, cq, mr: made(mr).read() }
        }
    }

    fn address(&self, part: usize) -> u64 {
        assert!(part < PARTS);
        (self.mr.addr.expose_provenance() + part * PART) as u64
    }

    fn load<T: Copy>(&self, part: usize) -> T {
        assert!(size_of::<T>() <= PART);
        // SAFETY: the part is inside our memory, and no request is in flight.
        unsafe { with_exposed_provenance_mut::<T>(self.address(part) as usize).read() }
    }

    fn store<T: Copy>(&self, part: usize, value: T) {
        assert!(size_of::<T>() <= PART);
        // SAFETY: as in `load`.
        unsafe { with_exposed_provenance_mut::<T>(self.address(part) as usize).write(value) }
    }

    fn sge(&self, part: usize, length: usize) -> ibv_sge {
        ibv_sge { addr: self.address(part), length: length as u32, lkey: self.mr.lkey }
    }

    fn post_receive(&self, mut sge: ibv_sge) {
        let mut wr = ibv_recv_wr { wr_id: 0, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the request and its entry outlive the call.
        assert_eq!(unsafe { ibv_post_recv(self.qp, &mut wr, &mut null_mut()) }, 0);
    }

    /// Posts a request and waits for a completion.
    fn run(&self, opcode: ibv_wr_opcode::Type, mut sge: ibv_sge, target: wr_t) {
        // SAFETY: all zeros is a valid request, and it and its entry outlive the call.
        unsafe {
            let mut wr = ibv_send_wr { opcode, num_sge: 1, wr: target, ..mem::zeroed() };
            wr.sg_list = &mut sge;
            assert_eq!(ibv_post_send(self.qp, &mut wr, &mut null_mut()), 0);
        }
        self.await_success();
    }

    fn await_success(&self) {
        // SAFETY: all zeros is a valid completion, and there is room for the one that we ask for.
        unsafe {
            let mut wc: ibv_wc = mem::zeroed();
            while ibv_poll_cq(self.cq, 1, &mut wc) == 0 {}
            assert_eq!((wc.status, wc.qp_num), (ibv_wc_status::IBV_WC_SUCCESS, (*self.qp).qp_num));
        }
    }
}

fn transitions() -> [(ibv_qp_state::Type, Mask); 3] {
    let init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
    let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
    let responder =
        Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
    let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
    let requester = Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    [
        (ibv_qp_state::IBV_QPS_INIT, init),
        (ibv_qp_state::IBV_QPS_RTR, path | responder),
        (ibv_qp_state::IBV_QPS_RTS, retries | requester),
    ]
}

fn main() {
    use ibv_wr_opcode::*;

    let client = Client::open();
    let rkey = client.mr.rkey;
    let remote = |part| wr_t { rdma: rdma_t { remote_addr: client.address(part), rkey } };

    // Each operation passes the message on to the next part.
    let message: [u8; LENGTH] = std::array::from_fn(|index| (index % 251) as u8);
    client.store(0, message);
    client.post_receive(client.sge(1, LENGTH));
    client.run(IBV_WR_SEND, client.sge(0, LENGTH), remote(0));
    client.await_success();
    client.run(IBV_WR_RDMA_WRITE, client.sge(1, LENGTH), remote(2));
    client.run(IBV_WR_RDMA_READ, client.sge(3, LENGTH), remote(2));
    assert_eq!(client.load::<[u8; LENGTH]>(3), message);

    client.store(4, 40u64);
    let atomic = atomic_t { remote_addr: client.address(4), compare_add: 2, swap: 0, rkey };
    client.run(IBV_WR_ATOMIC_FETCH_AND_ADD, client.sge(5, 8), wr_t { atomic });
    assert_eq!((client.load::<u64>(5), client.load::<u64>(4)), (40, 42));
}

/// For the recipe for `cargo test`.
#[test]
fn each_operation() {
    main();
}
