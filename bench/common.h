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

/* Opens the first device, and gives the way to its own address. */
static inline struct ibv_context *open_first_device(struct ibv_ah_attr *path)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;

	*path = (struct ibv_ah_attr){ .is_global = 1, .port_num = 1 };
	need(context && !ibv_query_gid(context, 1, 0, &path->grh.dgid), "opening the device");
	return context;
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
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = path,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = peer,
		.timeout = 14,
		.retry_cnt = 7,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]), "connecting");
}
