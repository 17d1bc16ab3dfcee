/* What a message costs when many other queue pairs and regions exist.
 *
 *   ferrule run --netdev lo -- crowd rc|ru COUNT
 *
 * Makes COUNT queue pairs with a region each, and has each send to itself once. Then times 8-byte
 * sends on the middle one, from the post to both completions, and prints the mean in microseconds.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A PD has 4096 resource indices for RU. */
enum { MESSAGES = 200000, QPS_PER_PD = 4000 };

struct member {
	struct ibv_qp *qp;
	struct ibv_sge sge;
	struct ibv_send_wr send;
};

static struct ibv_context *context;
static struct ibv_cq *cq;
static struct ibv_job *job;
static struct ibv_ah_attr path = { .is_global = 1, .port_num = 1 };
static uint64_t buffer;

static void need(bool is_fine, const char *what)
{
	if (!is_fine) {
		fprintf(stderr, "crowd: %s failed\n", what);
		exit(1);
	}
}

static void connect_to_itself(struct ibv_qp *qp)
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
		.ah_attr = path,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = qp->qp_num,
		.timeout = 14,
		.retry_cnt = 7,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]), "connecting");
}

/* With a job key the queue pair is RU, and has entry `index` of the job's table. */
static void join(struct member *member, int index, struct ibv_pd *pd, struct ibv_job_key *key)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, &buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp_init_attr_ex init = {
		.qp_type = key ? IBV_QPT_RU : IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (key ? IBV_QP_INIT_ATTR_JKEY : 0),
		.pd = pd,
		.job_key = key,
	};

	member->qp = ibv_create_qp_ex(context, &init);
	need(mr && member->qp, "allocating");
	member->sge = (struct ibv_sge){ (uintptr_t)&buffer, sizeof(buffer), mr->lkey };
	member->send.opcode = IBV_WR_SEND;
	member->send.sg_list = &member->sge;
	member->send.num_sge = 1;
	if (!key) {
		connect_to_itself(member->qp);
		return;
	}
	struct ibv_ah_attr_ex entry = { .ah_attr = path, .remote_qpn = member->qp->qp_num };

	need(!ibv_insert_addr(job, &entry, index), "filling the table");
	member->send.wr.ru.addr_idx = index;
	member->send.wr.ru.jkey = key->jkey;
}

static void send_to_itself(struct member *member)
{
	struct ibv_recv_wr receive = { .sg_list = &member->sge, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr *bad_send;
	struct ibv_wc wc;

	need(!ibv_post_recv(member->qp, &receive, &bad_receive) &&
		     !ibv_post_send(member->qp, &member->send, &bad_send),
	     "posting");
	for (int done = 0; done < 2;) {
		if (ibv_poll_cq(cq, 1, &wc)) {
			need(wc.status == IBV_WC_SUCCESS, "a send");
			done++;
		}
	}
}

int main(int argc, char **argv)
{
	need(argc == 3 && atoi(argv[2]) > 0, "reading rc|ru COUNT");

	int count = atoi(argv[2]);
	struct member *members = calloc(count, sizeof(*members));
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_job_attr table = {
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = 1,
		.max_addr_entries = count,
	};
	struct ibv_job_key *key = NULL;
	struct ibv_pd *pd = NULL;
	struct timespec start, end;

	context = devices && *devices ? ibv_open_device(*devices) : NULL;
	need(members && context && !ibv_query_gid(context, 1, 0, &path.grh.dgid), "opening");
	need((cq = ibv_create_cq(context, 2, NULL, NULL, 0)), "ibv_create_cq");
	if (!strcmp(argv[1], "ru"))
		need((job = ibv_alloc_job(context, &table, NULL)), "ibv_alloc_job");
	for (int i = 0; i < count; i++) {
		if (i % QPS_PER_PD == 0) {
			need((pd = ibv_alloc_pd(context)), "ibv_alloc_pd");
			need(!job || (key = ibv_create_jkey(pd, job)), "ibv_create_jkey");
		}
		join(&members[i], i, pd, key);
		send_to_itself(&members[i]);
	}

	clock_gettime(CLOCK_MONOTONIC, &start);
	for (int i = 0; i < MESSAGES; i++)
		send_to_itself(&members[count / 2]);
	clock_gettime(CLOCK_MONOTONIC, &end);
	printf("%.4f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) /
				 MESSAGES / 1e3);
	return 0;
}
