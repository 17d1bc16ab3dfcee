/* A queue pair of any type with all that it needs, and pairs of them that are ready to talk. */
#pragma once

#include "buffer.h"

enum { PORT = 1, QKEY = 0x11223344, GRH_SIZE = 40, MAX_SGE = 8, MAX_INLINE = 64 };
enum { KIB = 1024, MIB = 1024 * KIB };

/* The attributes that take an RC queue pair into each state. */
enum {
	RC_INIT_MASK = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	RC_RTR_MASK = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	RC_RTS_MASK = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
};

enum api { POST_SEND, BUILDERS };

/* Start from default_options() and change what the case is about. */
struct options {
	enum ibv_qp_type type;
	enum api api;
	uint64_t more_send_ops; /* builders beyond those that move data */
	int device; /* index in the device list */
	int gid_index;
	size_t buffer_size;
	struct ibv_qp_cap cap;
	bool signal_all;
	int cq_size;
	uint64_t wc_flags; /* if not 0, the CQs are extended ones */
	bool use_channel; /* for the receive CQ */
	bool use_srq;
	struct ibv_qp_attr attr; /* path_mtu, PSNs, timers, retries and access */

	int xrcd_fd; /* XRC only: the domain's file, or -1 */

	/* RU only. */
	uint32_t job_id;
	int64_t qpn; /* ANY_QPN lets the device choose */
	uint32_t src_id;
	struct ibv_qp_semantics *semantics;
};

enum { ANY_QPN = -1 };

/* What a peer must know of an endpoint. It holds no pointer, so it can go to another process. */
struct address {
	union ibv_gid gid;
	uint32_t qpn;
	uint32_t recv_qpn, srqn; /* XRC */
	/* In place of padding, which would be sent uninitialised. */
	uint32_t zero;
	uint64_t buffer;
	uint64_t rkey;
};

struct endpoint {
	struct options options;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	/* The same as `qp`, unless that is of the type IBV_QPT_XRC_SEND. */
	struct ibv_qp *recv_qp;
	struct ibv_xrcd *xrcd;
	struct buffer buffer;
	struct ibv_job *job;
	struct ibv_job_key *job_key;

	struct address peer;
	struct ibv_ah *ah; /* UD and RU */
};

/* By habit `a` is the requester and `b` the responder. */
struct pair {
	struct endpoint *a, *b;
};

extern const enum ibv_qp_type ROCE_TYPES[3], ALL_TYPES[4], CONNECTED_TYPES[2];
extern const enum api APIS[2];

const char *type_name(enum ibv_qp_type type);
size_t mtu_bytes(enum ibv_mtu mtu);

int device_count(void);
struct ibv_context *device_open(int index);
struct ibv_device_attr_ex device_attr(struct ibv_context *context);
struct ibv_port_attr port_attr(struct ibv_context *context);
union ibv_gid device_gid(struct ibv_context *context, int index);

struct options default_options(enum ibv_qp_type type);

/* Opens a context of its own. The queue pair is in RESET, or in RTS if it is RU. */
struct endpoint *endpoint_open(const struct options *options);
/* With default options, in the domain of that file. */
struct endpoint *xrc_endpoint(int domain);
/* Another queue pair that shares everything else with `endpoint`. */
struct endpoint *endpoint_sibling(const struct endpoint *endpoint);
/* Destroys everything, and checks that each step succeeds. */
void endpoint_close(struct endpoint *endpoint);

struct address endpoint_address(const struct endpoint *endpoint);
/* Takes the queue pair from RESET to RTS, and aims its requests at `peer`. */
void endpoint_connect(struct endpoint *endpoint, struct address peer);
/* The same RU or UD queue pair as the endpoint's, aimed at another peer. */
struct endpoint endpoint_redirected(const struct endpoint *endpoint, struct address peer);
/* Like endpoint_connect with another process, which makes this call at its end of the channel. */
struct endpoint *connect_over(int channel, struct endpoint *endpoint);

/* `b` is on the last device of the list, so with two devices the traffic crosses between them. */
struct pair pair_open(const struct options *options);
struct pair pair_of(enum ibv_qp_type type);
struct pair pair_connect(struct endpoint *a, struct endpoint *b);
void pair_close(struct pair pair);

/* A new connection between the same two protection domains, as after an error. */
struct pair pair_sibling(struct pair pair);

/* Whether it is RC or XRC. */
bool is_like_rc(enum ibv_qp_type type);

/* The steps of the above, for cases that vary one of them. */
struct ibv_xrcd *try_open_xrcd(struct ibv_context *context, int fd, int flags);
struct ibv_srq_init_attr_ex xrc_srq_attr(const struct endpoint *endpoint);
struct ibv_qp *try_create_recv_qp(struct ibv_xrcd *xrcd);
struct ibv_qp *try_open_qp(struct ibv_xrcd *xrcd, uint32_t number);
/* Takes a receive QP to RTR, for the send QP of the endpoint's peer. */
void connect_recv_qp(const struct endpoint *endpoint, struct ibv_qp *qp);
struct ibv_qp_init_attr_ex qp_init_attr(const struct endpoint *endpoint);
struct ibv_ah_attr path_to(const struct endpoint *endpoint, union ibv_gid gid);
struct ibv_qp_attr transition_attr(const struct endpoint *endpoint, enum ibv_qp_state state);
int transition_mask(enum ibv_qp_type type, enum ibv_qp_state state);
void advance_to(struct endpoint *endpoint, enum ibv_qp_state state);

/* Checks that a queue pair like the endpoint's, but for one field, is refused. */
#define CHECK_BAD_QP(endpoint, field, value, error)                                 \
	do {                                                                        \
		struct ibv_qp_init_attr_ex attr = qp_init_attr(endpoint);           \
		attr.field = value;                                                 \
		CHECK_REFUSED(ibv_create_qp_ex((endpoint)->context, &attr), error); \
	} while (0)

/* ibv_modify_qp with IBV_QP_STATE alone. */
int set_state(struct ibv_qp *qp, enum ibv_qp_state state);
struct ibv_qp_attr query_qp(struct ibv_qp *qp);

#define CHECK_STATE(endpoint, state) CHECK_EQ(query_qp((endpoint)->qp).qp_state, state)

/* The key by which requests on this type of queue pair name a region. */
uint64_t remote_key(enum ibv_qp_type type, const struct ibv_mr *mr);
