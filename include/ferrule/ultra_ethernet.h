/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The types and calls of the proposed Ultra Ethernet verbs. Ferrule's <infiniband/verbs.h> ends by
 * including this file, and libferrule exports the calls.
 *
 * A call that returns a pointer fails with NULL and errno. One that returns int gives 0 or a
 * positive errno. Each fails with EOPNOTSUPP on another provider's device.
 */
#ifndef FERRULE_ULTRA_ETHERNET_H
#define FERRULE_ULTRA_ETHERNET_H

#ifndef INFINIBAND_VERBS_H
#error "include <infiniband/verbs.h> instead"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Bits of ibv_device_attr_ex.device_cap_flags_ex. */
#define IBV_DEVICE_RU (1ULL << 42)
#define IBV_DEVICE_IMM64 (1ULL << 43)
#define IBV_DEVICE_KEY64 (1ULL << 44)
#define IBV_DEVICE_USER_RKEY (1ULL << 45)
#define IBV_DEVICE_MR_UNRESTRICTED (1ULL << 46)
#define IBV_DEVICE_MR_JOB_RESTRICTED (1ULL << 47)
#define IBV_DEVICE_MR_QP_RESTRICTED (1ULL << 48)
#define IBV_DEVICE_MR_QP_JOB_RESTRICTED (1ULL << 49)

/* Fields of an RU queue pair's number. */
#define IBV_QPN_UET_PID_ON_FEP_MASK 0x00000fff
#define IBV_QPN_UET_PID_ON_FEP_SHIFT 0
#define IBV_QPN_UET_RI_MASK 0x00fff000
#define IBV_QPN_UET_RI_SHIFT 12
#define IBV_QPN_UET_RESERVED_MASK 0x7f000000
#define IBV_QPN_UET_ABSOLUTE_ADDR_BIT 0x80000000

/* Peers */

struct ibv_ah_attr_ex {
	struct ibv_ah_attr ah_attr;
	uint32_t remote_qpn;
};

struct ibv_ah_ex {
	struct ibv_ah ah_base;
	uint32_t remote_qpn;
};

/* Returns the base handle, which ibv_destroy_ah frees. */
struct ibv_ah *ibv_create_ah_ex(struct ibv_pd *pd, struct ibv_ah_attr_ex *attr);
struct ibv_ah_ex *ibv_ah_to_ah_ex(struct ibv_ah *ah);

/* Jobs: a JobID and a table of peers, which processes can share */

enum ibv_job_attr_mask {
	IBV_JOB_ATTR_ID = 1 << 0,
	IBV_JOB_ATTR_MAX_ADDR_ENTRIES = 1 << 1,
	IBV_JOB_ATTR_PORT_NUM = 1 << 2,
	IBV_JOB_ATTR_SGID_INDEX = 1 << 3,
};

struct ibv_job_attr {
	uint32_t comp_mask; /* enum ibv_job_attr_mask */
	uint32_t id;
	uint32_t max_addr_entries;
	uint32_t port_num;
	uint8_t sgid_index;
};

struct ibv_job {
	struct ibv_context *context;
	void *user_context;
	uint32_t handle;
};

/* Pairs a job with a PD. Work requests name it by jkey. */
struct ibv_job_key {
	struct ibv_pd *pd;
	uint32_t handle;
	uint32_t jkey;
};

struct ibv_job *ibv_alloc_job(struct ibv_context *context, struct ibv_job_attr *attr,
			      void *user_context);
int ibv_dealloc_job(struct ibv_job *job);
int ibv_query_job(struct ibv_job *job, struct ibv_job_attr *attr);

/* The caller closes fd, after either call. */
int ibv_export_job(struct ibv_job *job, int *fd);
int ibv_import_job(struct ibv_context *context, int fd, struct ibv_job **job);

int ibv_insert_addr(struct ibv_job *job, struct ibv_ah_attr_ex *ah_attr, unsigned int addr_idx);
int ibv_remove_addr(struct ibv_job *job, unsigned int addr_idx);
int ibv_query_addr(struct ibv_job *job, unsigned int addr_idx, struct ibv_ah_attr_ex *ah_attr);

struct ibv_job_key *ibv_create_jkey(struct ibv_pd *pd, struct ibv_job *job);
int ibv_destroy_jkey(struct ibv_job_key *job_key);

/* Memory regions: peers reach an attached region through that queue pair alone */

int ibv_attach_mr(struct ibv_qp *qp, struct ibv_mr *mr);
int ibv_detach_mr(struct ibv_qp *qp, struct ibv_mr *mr);

/* Queue pair semantics */

enum ibv_qp_semantics_mask {
	IBV_QP_SEMANTICS_MASK_MSG_ORDER = 1 << 0,
	IBV_QP_SEMANTICS_MASK_RAW = 1 << 1,
	IBV_QP_SEMANTICS_MASK_WAR = 1 << 2,
	IBV_QP_SEMANTICS_MASK_WAW = 1 << 3,
	IBV_QP_SEMANTICS_MASK_PDU = 1 << 4,
	IBV_QP_SEMANTICS_MASK_IMM = 1 << 5,
	IBV_QP_SEMANTICS_MASK_USAGE = 1 << 6,
};

/* xAy: a later x never overtakes an earlier y, where R is a read, W a write and S a send. */
enum ibv_qp_msg_order {
	IBV_ORDER_ATOMIC_RAR = 1 << 0,
	IBV_ORDER_ATOMIC_RAW = 1 << 1,
	IBV_ORDER_ATOMIC_WAR = 1 << 2,
	IBV_ORDER_ATOMIC_WAW = 1 << 3,
	IBV_ORDER_RDMA_RAR = 1 << 4,
	IBV_ORDER_RDMA_RAW = 1 << 5,
	IBV_ORDER_RDMA_WAR = 1 << 6,
	IBV_ORDER_RDMA_WAW = 1 << 7,
	IBV_ORDER_RAS = 1 << 8,
	IBV_ORDER_SAR = 1 << 9,
	IBV_ORDER_SAS = 1 << 10,
	IBV_ORDER_SAW = 1 << 11,
	IBV_ORDER_WAS = 1 << 12,
	IBV_ORDER_RAR = 1 << 13,
	IBV_ORDER_RAW = 1 << 14,
	IBV_ORDER_WAR = 1 << 15,
	IBV_ORDER_WAW = 1 << 16,
};

enum ibv_qp_use_flags {
	IBV_QP_USAGE_IMM_DATA_RQ = 1 << 0, /* a write with immediate uses up a receive */
};

enum ibv_imm_data_size {
	IBV_IMM_DATA_SIZE_32 = 32,
	IBV_IMM_DATA_SIZE_64 = 64,
};

struct ibv_qp_semantics {
	uint32_t comp_mask; /* enum ibv_qp_semantics_mask */
	uint32_t msg_order; /* enum ibv_qp_msg_order */
	uint32_t max_rdma_raw_size;
	uint32_t max_rdma_war_size;
	uint32_t max_rdma_waw_size;
	uint32_t max_pdu;
	uint8_t imm_data_size;	  /* enum ibv_imm_data_size */
	unsigned int usage_flags; /* enum ibv_qp_use_flags */
};

/* The most that the device can promise. A queue pair may ask for less when it is created. */
int ibv_query_qp_semantics(struct ibv_context *context, enum ibv_qp_type qp_type,
			   uint32_t port_num, uint8_t sgid_index,
			   struct ibv_qp_semantics *qp_semantics, size_t qp_semantic_len);

/* Work requests and completions with 64-bit keys and immediates */

struct ibv_sge64 {
	uint64_t addr;
	uint32_t length;
	uint64_t lkey64;
};

struct ibv_recv_wr64 {
	uint64_t wr_id;
	struct ibv_recv_wr64 *next;
	struct ibv_sge64 *sg_list;
	int num_sge;
};

int ibv_post_recv64(struct ibv_qp *qp, struct ibv_recv_wr64 *wr, struct ibv_recv_wr64 **bad_wr);

static inline void ibv_wr_send_imm64(struct ibv_qp_ex *qp, __be64 imm_data)
{
	qp->wr_send_imm64(qp, imm_data);
}

static inline void ibv_wr_rdma_read64(struct ibv_qp_ex *qp, uint64_t rkey, uint64_t remote_addr)
{
	qp->wr_rdma_read64(qp, rkey, remote_addr);
}

static inline void ibv_wr_rdma_write64(struct ibv_qp_ex *qp, uint64_t rkey, uint64_t remote_addr)
{
	qp->wr_rdma_write64(qp, rkey, remote_addr);
}

static inline void ibv_wr_rdma_write_imm64(struct ibv_qp_ex *qp, uint32_t rkey,
					   uint64_t remote_addr, __be64 imm_data)
{
	qp->wr_rdma_write_imm64(qp, rkey, remote_addr, imm_data);
}

static inline void ibv_wr_rdma_write64_imm(struct ibv_qp_ex *qp, uint64_t rkey,
					   uint64_t remote_addr, __be32 imm_data)
{
	qp->wr_rdma_write64_imm(qp, rkey, remote_addr, imm_data);
}

static inline void ibv_wr_rdma_write64_imm64(struct ibv_qp_ex *qp, uint64_t rkey,
					     uint64_t remote_addr, __be64 imm_data)
{
	qp->wr_rdma_write64_imm64(qp, rkey, remote_addr, imm_data);
}

/* With a NULL ah, the peer is entry addr_idx of the job's table. */
static inline void ibv_wr_set_ru_addr(struct ibv_qp_ex *qp, struct ibv_ah_ex *ah,
				      unsigned int addr_idx)
{
	qp->wr_set_ru_addr(qp, ah, addr_idx);
}

static inline void ibv_wr_set_job_key(struct ibv_qp_ex *qp, uint32_t jkey)
{
	qp->wr_set_job_key(qp, jkey);
}

static inline void ibv_wr_set_sge64(struct ibv_qp_ex *qp, uint64_t lkey, uint64_t addr,
				    uint32_t length)
{
	qp->wr_set_sge64(qp, lkey, addr, length);
}

static inline void ibv_wr_set_sge64_list(struct ibv_qp_ex *qp, size_t num_sge,
					 const struct ibv_sge64 *sg_list)
{
	qp->wr_set_sge64_list(qp, num_sge, sg_list);
}

static inline __be64 ibv_wc_read_imm64_data(struct ibv_cq_ex *cq)
{
	return cq->read_imm64_data(cq);
}

static inline uint32_t ibv_wc_read_job_id(struct ibv_cq_ex *cq)
{
	return cq->read_job_id(cq);
}

static inline uint32_t ibv_wc_read_src_id(struct ibv_cq_ex *cq)
{
	return cq->read_src_id(cq);
}

/*
 * Stock verbs that go through libferrule, which hands other providers' objects back to
 * libibverbs. The stock library would refuse the new completion flags and drop the new members of
 * ibv_mr_init_attr, and its older releases keep a private word where the two builders belong.
 */

struct ibv_cq_ex *ferrule_create_cq_ex(struct ibv_context *context,
				       struct ibv_cq_init_attr_ex *attr);
struct ibv_mr *ferrule_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *attr);
void ferrule_wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
			     const void *value);
void ferrule_wr_flush(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr, size_t length,
		      uint8_t type, uint8_t level);

#define ibv_create_cq_ex ferrule_create_cq_ex
#define ibv_reg_mr_ex ferrule_reg_mr_ex
#define ibv_wr_atomic_write ferrule_wr_atomic_write
#define ibv_wr_flush ferrule_wr_flush

/* The layout does not depend on the rdma-core release that this header was made from. */

#ifdef __cplusplus
#define FERRULE_ASSERT(condition) static_assert(condition, #condition)
#else
#define FERRULE_ASSERT(condition) __extension__ _Static_assert(condition, #condition)
#endif

FERRULE_ASSERT(offsetof(struct ibv_device_attr_ex, max_job_ids) == 768);
FERRULE_ASSERT(offsetof(struct ibv_mr, lkey64) == 96);
FERRULE_ASSERT(offsetof(struct ibv_mr_init_attr, job_key) == 192);
FERRULE_ASSERT(offsetof(struct ibv_qp_init_attr_ex, qp_attr) == 256);
FERRULE_ASSERT(offsetof(struct ibv_qp_ex, wr_send_imm64) == 512);
FERRULE_ASSERT(offsetof(struct ibv_cq_ex, read_imm64_data) == 448);
FERRULE_ASSERT(sizeof(((struct ibv_send_wr *)0)->wr) ==
	       sizeof(((struct ibv_send_wr *)0)->wr.atomic));

#undef FERRULE_ASSERT

#ifdef __cplusplus
}
#endif

#endif /* FERRULE_ULTRA_ETHERNET_H */
