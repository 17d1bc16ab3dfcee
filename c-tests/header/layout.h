/* The sizes, offsets and values that the Ultra Ethernet proposal gives, on 64-bit machines. Members
 * that it appends to stock structures are further back here; the header asserts those itself. */
#pragma once

#include <assert.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#define SIZE(type, size) static_assert(sizeof(struct type) == (size), #type)
#define OFFSET(type, member, offset) \
	static_assert(offsetof(struct type, member) == (offset), #member)
#define VALUE(name, value) static_assert((name) == (value), #name)

SIZE(ibv_job, 24);
SIZE(ibv_job_attr, 20);
SIZE(ibv_job_key, 16);
SIZE(ibv_ah_attr_ex, 40);
SIZE(ibv_ah_ex, 32);
SIZE(ibv_sge64, 24);
SIZE(ibv_recv_wr64, 32);
SIZE(ibv_qp_semantics, 32);
OFFSET(ibv_job, user_context, 8);
OFFSET(ibv_job_attr, max_addr_entries, 8);
OFFSET(ibv_job_attr, sgid_index, 16);
OFFSET(ibv_job_key, jkey, 12);
OFFSET(ibv_ah_attr_ex, remote_qpn, 32);
OFFSET(ibv_ah_ex, remote_qpn, 24);
OFFSET(ibv_sge64, lkey64, 16);
OFFSET(ibv_recv_wr64, num_sge, 24);
OFFSET(ibv_qp_semantics, max_pdu, 20);
OFFSET(ibv_qp_semantics, imm_data_size, 24);
OFFSET(ibv_qp_semantics, usage_flags, 28);

SIZE(ibv_send_wr, 128);
OFFSET(ibv_send_wr, sg_list, 16);
OFFSET(ibv_send_wr, sg64_list, 16);
OFFSET(ibv_send_wr, wr.ru.ah, 40);
OFFSET(ibv_send_wr, wr.ru.addr_idx, 48);
OFFSET(ibv_send_wr, wr.ru.jkey, 52);
OFFSET(ibv_send_wr, wr.ru_rdma.ah, 40);
OFFSET(ibv_send_wr, wr.ru_rdma.addr_idx, 48);
OFFSET(ibv_send_wr, wr.ru_rdma.jkey, 52);
OFFSET(ibv_send_wr, wr.ru_rdma.remote_addr, 56);
OFFSET(ibv_send_wr, wr.ru_rdma.rkey, 64);
OFFSET(ibv_send_wr, wr.ru_rdma.rkey64, 64);

/* What stock libibverbs shares with programs stays where it is. */
SIZE(ibv_sge, 16);
SIZE(ibv_recv_wr, 32);
SIZE(ibv_wc, 48);
SIZE(ibv_qp_attr, 144);
SIZE(ibv_gid_entry, 32);
OFFSET(ibv_mr, rkey, 40);
OFFSET(ibv_qp_init_attr_ex, send_ops_flags, 128);
OFFSET(ibv_device_attr_ex, phys_port_cnt_ex, 396);

VALUE(IBV_DEVICE_RU, 1ULL << 42);
VALUE(IBV_DEVICE_IMM64, 1ULL << 43);
VALUE(IBV_DEVICE_KEY64, 1ULL << 44);
VALUE(IBV_DEVICE_USER_RKEY, 1ULL << 45);
VALUE(IBV_DEVICE_MR_UNRESTRICTED, 1ULL << 46);
VALUE(IBV_DEVICE_MR_JOB_RESTRICTED, 1ULL << 47);
VALUE(IBV_DEVICE_MR_QP_RESTRICTED, 1ULL << 48);
VALUE(IBV_DEVICE_MR_QP_JOB_RESTRICTED, 1ULL << 49);
VALUE(IBV_QPT_RU, 11);
VALUE(IBV_TRANSPORT_SLINGSHOT, 5);
VALUE(IBV_GID_TYPE_UET_UDP, 3);
VALUE(IBV_GID_TYPE_UET_IP, 4);
VALUE(IBV_QPN_UET_PID_ON_FEP_MASK, 0xfff);
VALUE(IBV_QPN_UET_RI_MASK, 0xfff000);
VALUE(IBV_QPN_UET_RESERVED_MASK, 0x7f000000);
VALUE(IBV_QPN_UET_ABSOLUTE_ADDR_BIT, 0x80000000);
VALUE(IBV_JOB_ATTR_MAX_ADDR_ENTRIES, 1 << 1);
VALUE(IBV_JOB_ATTR_SGID_INDEX, 1 << 3);
VALUE(IBV_QP_INIT_ATTR_QP_ATTR, 1 << 7);
VALUE(IBV_QP_INIT_ATTR_JKEY, 1 << 10);
VALUE(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM64, 1 << 13);
VALUE(IBV_QP_EX_WITH_SEND_WITH_IMM64, 1 << 16);
VALUE(IBV_SEND_SGE64, 1 << 5);
VALUE(IBV_SEND_DELIVERY_COMPLETE, 1 << 6);
VALUE(IBV_WC_EX_WITH_IMM64, 1 << 12);
VALUE(IBV_WC_EX_WITH_JOB_ID, 1 << 14);
VALUE(IBV_CREATE_CQ_SUP_WC_FLAGS >> 12, 7);
VALUE(IBV_REG_MR_MASK_ADDR, 1 << 1);
VALUE(IBV_REG_MR_MASK_JKEY, 1 << 6);
VALUE(IBV_REG_MR_MASK_DERIVE_CNT, 1 << 9);
VALUE(IBV_QP_SEMANTICS_MASK_USAGE, 1 << 6);
VALUE(IBV_ORDER_RDMA_RAR, 1 << 4);
VALUE(IBV_ORDER_SAS, 1 << 10);
VALUE(IBV_ORDER_WAW, 1 << 16);
