/* What the programs that use verbs share. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static inline void need(bool is_fine, const char *what)
{
	if (!is_fine) {
		fprintf(stderr, "%s failed\n", what);
		exit(1);
	}
}

static inline double seconds_on(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline double seconds(void)
{
	return seconds_on(CLOCK_MONOTONIC);
}

/* Orders doubles, for qsort. */
static inline int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;

	return (x > y) - (x < y);
}

/* Opens the first device, and gives the way to its own address. */
static inline struct ibv_context *open_first_device(struct ibv_ah_attr *path)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;

	*path = (struct ibv_ah_attr){ .is_global = 1, .port_num = 1 };
	need(context && !ibv_query_gid(context, 1, 0, &path->grh.dgid), "opening the device");
	return context;
}

/* For one signaled request at a time. */
static inline struct ibv_qp *create_rc(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);

	need(qp, "ibv_create_qp");
	return qp;
}

/* Posts the request, and polls until it has succeeded. */
static inline void complete(struct ibv_qp *qp, struct ibv_send_wr *request)
{
	struct ibv_send_wr *bad;
	struct ibv_wc wc;
	int count;

	need(!ibv_post_send(qp, request, &bad), "ibv_post_send");
	while (!(count = ibv_poll_cq(qp->send_cq, 1, &wc)))
		continue;
	need(count == 1 && wc.status == IBV_WC_SUCCESS, "a request");
}

static inline void connect_rc(struct ibv_qp *qp, struct ibv_ah_attr path, uint32_t peer)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
		.ah_attr = path,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = peer,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.timeout = 14,
		.retry_cnt = 7,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]), "connecting");
}
