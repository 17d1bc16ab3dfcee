#include "endpoint.h"

#include <fcntl.h>
#include <stdlib.h>

#include "child.h"
#include "job.h"

const enum ibv_qp_type CONNECTED_TYPES[] = { IBV_QPT_RC, IBV_QPT_UC };
const enum ibv_qp_type ROCE_TYPES[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };
const enum ibv_qp_type ALL_TYPES[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RU };
const enum api APIS[] = { POST_SEND, BUILDERS };

const char *type_name(enum ibv_qp_type type)
{
	return type == IBV_QPT_RC ? "RC" :
	       type == IBV_QPT_UC ? "UC" :
	       type == IBV_QPT_UD ? "UD" :
	       type == IBV_QPT_RU ? "RU" :
				    "XRC";
}

bool is_like_rc(enum ibv_qp_type type)
{
	return type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
}

size_t mtu_bytes(enum ibv_mtu mtu)
{
	return 128u << mtu;
}

int device_count(void)
{
	int count;
	ibv_free_device_list(MUST(ibv_get_device_list(&count)));
	return count;
}

struct ibv_context *device_open(int index)
{
	int count;
	struct ibv_device **devices = MUST(ibv_get_device_list(&count));
	CHECK(index < count);
	struct ibv_context *context = MUST(ibv_open_device(devices[index]));
	ibv_free_device_list(devices);
	return context;
}

struct ibv_device_attr_ex device_attr(struct ibv_context *context)
{
	struct ibv_device_attr_ex attr;
	CHECK_OK(ibv_query_device_ex(context, NULL, &attr));
	return attr;
}

struct ibv_port_attr port_attr(struct ibv_context *context)
{
	struct ibv_port_attr attr;
	CHECK_OK(ibv_query_port(context, PORT, &attr));
	return attr;
}

union ibv_gid device_gid(struct ibv_context *context, int index)
{
	union ibv_gid gid;
	CHECK_OK(ibv_query_gid(context, PORT, index, &gid));
	return gid;
}

struct options default_options(enum ibv_qp_type type)
{
	return (struct options){
		.type = type,
		.buffer_size = 64 * KIB,
		.cap = { .max_send_wr = 64,
			 .max_recv_wr = 64,
			 .max_send_sge = MAX_SGE,
			 .max_recv_sge = MAX_SGE,
			 .max_inline_data = MAX_INLINE },
		.cq_size = 1024,
		.attr = { .path_mtu = IBV_MTU_1024,
			  .qkey = QKEY,
			  /* Near the top, so that most cases see the PSN wrap. */
			  .sq_psn = 0xfffffd,
			  .rq_psn = 0xfffffd,
			  .qp_access_flags = REMOTE_ACCESS,
			  .max_rd_atomic = 16,
			  .max_dest_rd_atomic = 16,
			  .min_rnr_timer = 12,
			  .timeout = 16,
			  .retry_cnt = 7,
			  .rnr_retry = 7 },
		.xrcd_fd = -1,
		.job_id = 42,
		.qpn = ANY_QPN,
	};
}

static uint64_t data_send_ops(enum ibv_qp_type type)
{
	uint64_t ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
	if (type != IBV_QPT_UD)
		ops |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (is_like_rc(type))
		ops |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
		       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	if (type == IBV_QPT_RU)
		ops |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM;
	return ops;
}

struct ibv_qp_init_attr_ex qp_init_attr(const struct endpoint *endpoint)
{
	const struct options *options = &endpoint->options;
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = options->type,
		.send_cq = endpoint->send_cq,
		.recv_cq = endpoint->recv_cq,
		.srq = endpoint->srq,
		.cap = options->cap,
		.sq_sig_all = options->signal_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = endpoint->pd,
	};
	if (options->api == BUILDERS) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		attr.send_ops_flags = data_send_ops(options->type) | options->more_send_ops;
	}
	if (options->type != IBV_QPT_RU)
		return attr;

	attr.comp_mask |= IBV_QP_INIT_ATTR_JKEY | IBV_QP_INIT_ATTR_SRC_ID |
			  IBV_QP_INIT_ATTR_QP_ATTR;
	attr.job_key = endpoint->job_key;
	attr.src_id = options->src_id;
	attr.qp_attr = (struct ibv_qp_attr *)&options->attr;
	attr.qp_attr_mask = IBV_QP_PATH_MTU;
	if (options->qpn != ANY_QPN) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
		attr.create_flags = IBV_QP_CREATE_SOURCE_QPN;
		attr.source_qpn = options->qpn;
	}
	if (options->semantics) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_QP_SEMANTICS;
		attr.qp_semantics = options->semantics;
	}
	return attr;
}

/* The context of a CQ is its endpoint. */
static struct ibv_cq *create_cq(struct endpoint *endpoint, struct ibv_comp_channel *channel)
{
	const struct options *options = &endpoint->options;
	if (!options->wc_flags)
		return MUST(
			ibv_create_cq(endpoint->context, options->cq_size, endpoint, channel, 0));

	struct ibv_cq_init_attr_ex attr = {
		.cqe = options->cq_size,
		.cq_context = endpoint,
		.channel = channel,
		.wc_flags = options->wc_flags,
	};
	return ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(endpoint->context, &attr)));
}

struct ibv_xrcd *try_open_xrcd(struct ibv_context *context, int fd, int flags)
{
	struct ibv_xrcd_init_attr attr = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = fd,
		.oflags = flags,
	};
	return ibv_open_xrcd(context, &attr);
}

struct ibv_srq_init_attr_ex xrc_srq_attr(const struct endpoint *endpoint)
{
	return (struct ibv_srq_init_attr_ex){
		.attr = { .max_wr = default_options(IBV_QPT_RC).cap.max_recv_wr, .max_sge = MAX_SGE },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
			     IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = endpoint->pd,
		.xrcd = endpoint->xrcd,
		.cq = endpoint->recv_cq,
	};
}

struct ibv_qp *try_create_recv_qp(struct ibv_xrcd *xrcd)
{
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_INIT_ATTR_XRCD,
		.xrcd = xrcd,
	};
	return ibv_create_qp_ex(xrcd->context, &attr);
}

struct ibv_qp *try_open_qp(struct ibv_xrcd *xrcd, uint32_t number)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = number,
		.xrcd = xrcd,
		.qp_type = IBV_QPT_XRC_RECV,
	};
	return ibv_open_qp(xrcd->context, &attr);
}

static void create_qp(struct endpoint *endpoint)
{
	struct ibv_qp_init_attr_ex attr = qp_init_attr(endpoint);
	endpoint->qp = MUST(ibv_create_qp_ex(endpoint->context, &attr));
	endpoint->options.cap = attr.cap;
	endpoint->recv_qp = endpoint->xrcd ? MUST(try_create_recv_qp(endpoint->xrcd)) : endpoint->qp;
}

struct endpoint *endpoint_open(const struct options *options)
{
	struct endpoint *endpoint = MUST(calloc(1, sizeof(*endpoint)));
	endpoint->options = *options;
	endpoint->context = device_open(options->device);
	endpoint->pd = MUST(ibv_alloc_pd(endpoint->context));
	endpoint->buffer = buffer_new(endpoint->pd, options->buffer_size, FULL_ACCESS);
	if (options->use_channel)
		endpoint->channel = MUST(ibv_create_comp_channel(endpoint->context));
	endpoint->send_cq = create_cq(endpoint, NULL);
	endpoint->recv_cq = create_cq(endpoint, endpoint->channel);
	if (options->type == IBV_QPT_XRC_SEND) {
		endpoint->xrcd = MUST(try_open_xrcd(endpoint->context, options->xrcd_fd, O_CREAT));
		struct ibv_srq_init_attr_ex attr = xrc_srq_attr(endpoint);
		endpoint->srq = MUST(ibv_create_srq_ex(endpoint->context, &attr));
	} else if (options->use_srq) {
		struct ibv_srq_init_attr attr = {
			.attr = { .max_wr = options->cap.max_recv_wr, .max_sge = MAX_SGE },
		};
		endpoint->srq = MUST(ibv_create_srq(endpoint->pd, &attr));
	}
	if (options->type == IBV_QPT_RU) {
		endpoint->job = job_join(endpoint->context, options->job_id, options->gid_index);
		endpoint->job_key = MUST(ibv_create_jkey(endpoint->pd, endpoint->job));
	}
	create_qp(endpoint);
	return endpoint;
}

struct endpoint *endpoint_sibling(const struct endpoint *endpoint)
{
	struct endpoint *sibling = MUST(malloc(sizeof(*sibling)));
	*sibling = *endpoint;
	sibling->ah = NULL;
	create_qp(sibling);
	return sibling;
}

struct endpoint *xrc_endpoint(int domain)
{
	struct options options = default_options(IBV_QPT_XRC_SEND);
	options.xrcd_fd = domain;
	return endpoint_open(&options);
}

void endpoint_close(struct endpoint *endpoint)
{
	CHECK_OK(ibv_destroy_qp(endpoint->qp));
	if (endpoint->srq)
		CHECK_OK(ibv_destroy_srq(endpoint->srq));
	if (endpoint->xrcd) {
		CHECK_OK(ibv_destroy_qp(endpoint->recv_qp));
		CHECK_OK(ibv_close_xrcd(endpoint->xrcd));
	}
	CHECK_OK(ibv_destroy_cq(endpoint->send_cq));
	CHECK_OK(ibv_destroy_cq(endpoint->recv_cq));
	CHECK_OK(ibv_dereg_mr(endpoint->buffer.mr));
	if (endpoint->ah)
		CHECK_OK(ibv_destroy_ah(endpoint->ah));
	if (endpoint->job) {
		CHECK_OK(ibv_destroy_jkey(endpoint->job_key));
		job_leave(endpoint->job);
	}
	CHECK_OK(ibv_dealloc_pd(endpoint->pd));
	if (endpoint->channel)
		CHECK_OK(ibv_destroy_comp_channel(endpoint->channel));
	CHECK_OK(ibv_close_device(endpoint->context));
	free(endpoint);
}

uint64_t remote_key(enum ibv_qp_type type, const struct ibv_mr *mr)
{
	return type == IBV_QPT_RU ? mr->rkey64 : mr->rkey;
}

struct address endpoint_address(const struct endpoint *endpoint)
{
	struct address address = {
		.gid = device_gid(endpoint->context, endpoint->options.gid_index),
		.qpn = endpoint->qp->qp_num,
		.buffer = (uintptr_t)endpoint->buffer.data,
		.rkey = remote_key(endpoint->options.type, endpoint->buffer.mr),
	};
	if (endpoint->xrcd) {
		address.recv_qpn = endpoint->recv_qp->qp_num;
		CHECK_OK(ibv_get_srq_num(endpoint->srq, &address.srqn));
	}
	return address;
}

struct ibv_ah_attr path_to(const struct endpoint *endpoint, union ibv_gid gid)
{
	return (struct ibv_ah_attr){
		.is_global = 1,
		.port_num = PORT,
		.grh = { .dgid = gid, .sgid_index = endpoint->options.gid_index, .hop_limit = 1 },
	};
}

struct ibv_qp_attr transition_attr(const struct endpoint *endpoint, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = endpoint->options.attr;
	attr.qp_state = state;
	attr.port_num = PORT;
	attr.dest_qp_num = endpoint->xrcd ? endpoint->peer.recv_qpn : endpoint->peer.qpn;
	attr.ah_attr = path_to(endpoint, endpoint->peer.gid);
	return attr;
}

/* The tables of ibv_modify_qp(3). */
int transition_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
	static const int masks[][IBV_QPS_UNKNOWN] = {
		[IBV_QPT_RC] = { [IBV_QPS_INIT] = RC_INIT_MASK,
				 [IBV_QPS_RTR] = RC_RTR_MASK,
				 [IBV_QPS_RTS] = RC_RTS_MASK },
		[IBV_QPT_UC] = { [IBV_QPS_INIT] = RC_INIT_MASK,
				 [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
						 IBV_QP_RQ_PSN,
				 [IBV_QPS_RTS] = IBV_QP_SQ_PSN },
		[IBV_QPT_UD] = { [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
				 [IBV_QPS_RTS] = IBV_QP_SQ_PSN },
	};
	return IBV_QP_STATE | masks[is_like_rc(type) ? IBV_QPT_RC : type][state];
}

void advance_to(struct endpoint *endpoint, enum ibv_qp_state state)
{
	for (enum ibv_qp_state next = query_qp(endpoint->qp).qp_state + 1; next <= state; next++) {
		struct ibv_qp_attr attr = transition_attr(endpoint, next);
		CHECK_OK(ibv_modify_qp(endpoint->qp, &attr,
				       transition_mask(endpoint->options.type, next)));
	}
}

void connect_recv_qp(const struct endpoint *endpoint, struct ibv_qp *qp)
{
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTR; next++) {
		struct ibv_qp_attr attr = transition_attr(endpoint, next);
		attr.dest_qp_num = endpoint->peer.qpn;
		CHECK_OK(ibv_modify_qp(qp, &attr, transition_mask(IBV_QPT_RC, next)));
	}
}

void endpoint_connect(struct endpoint *endpoint, struct address peer)
{
	endpoint->peer = peer;
	if (endpoint->ah)
		CHECK_OK(ibv_destroy_ah(endpoint->ah));

	struct ibv_ah_attr_ex attr = { path_to(endpoint, peer.gid), peer.qpn };
	if (endpoint->options.type == IBV_QPT_RU)
		endpoint->ah = MUST(ibv_create_ah_ex(endpoint->pd, &attr));
	if (endpoint->options.type == IBV_QPT_UD)
		endpoint->ah = MUST(ibv_create_ah(endpoint->pd, &attr.ah_attr));
	if (endpoint->xrcd)
		connect_recv_qp(endpoint, endpoint->recv_qp);
	advance_to(endpoint, IBV_QPS_RTS);
}

struct endpoint endpoint_redirected(const struct endpoint *endpoint, struct address peer)
{
	struct endpoint copy = *endpoint;
	copy.ah = NULL;
	endpoint_connect(&copy, peer);
	return copy;
}

struct endpoint *connect_over(int channel, struct endpoint *endpoint)
{
	struct address mine = endpoint_address(endpoint), theirs;
	TELL(channel, mine);
	HEAR(channel, theirs);
	endpoint_connect(endpoint, theirs);
	return endpoint;
}

struct pair pair_connect(struct endpoint *a, struct endpoint *b)
{
	endpoint_connect(a, endpoint_address(b));
	endpoint_connect(b, endpoint_address(a));
	return (struct pair){ a, b };
}

struct pair pair_open(const struct options *options)
{
	struct options far = *options;
	far.device = device_count() - 1;
	struct endpoint *a = endpoint_open(options);
	return pair_connect(a, endpoint_open(&far));
}

struct pair pair_of(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	return pair_open(&options);
}

struct pair pair_sibling(struct pair pair)
{
	return pair_connect(endpoint_sibling(pair.a), endpoint_sibling(pair.b));
}

void pair_close(struct pair pair)
{
	endpoint_close(pair.a);
	endpoint_close(pair.b);
}

int set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

struct ibv_qp_attr query_qp(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { 0 };
	struct ibv_qp_init_attr init_attr;
	int mask = RC_INIT_MASK | RC_RTR_MASK | RC_RTS_MASK | IBV_QP_QKEY | IBV_QP_CAP;
	CHECK_OK(ibv_query_qp(qp, &attr, mask, &init_attr));
	return attr;
}
