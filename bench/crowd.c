/* What a message costs when many other queue pairs and regions exist.
 *
 *   ferrule run --netdev lo -- crowd rc|ru COUNT SENDS
 *
 * Makes COUNT queue pairs with a region each, and has each send to itself once. Then times
 * SENDS 8-byte sends on the middle one, from the post to both completions, and prints the mean in
 * microseconds.
 */
#include <string.h>

#include "common.h"

/* A PD has 4096 resource indices for RU. */
enum { QPS_PER_PD = 4000, WARM_UP = 5000 };

struct member {
	struct ibv_qp *qp;
	struct ibv_sge sge;
	struct ibv_send_wr send;
};

static struct ibv_context *context;
static struct ibv_cq *cq;
static struct ibv_job *job;
static struct ibv_ah_attr path;
static uint64_t buffer;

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
		connect_rc(member->qp, path, member->qp->qp_num);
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

/* Callgrind counts from its entry to its return. */
__attribute__((noinline, noclone)) static void timed_sends(struct member *member, int sends)
{
	for (int i = 0; i < sends; i++)
		send_to_itself(member);
}

int main(int argc, char **argv)
{
	need(argc == 4 && atoi(argv[2]) > 0 && atoi(argv[3]) > 0, "reading rc|ru COUNT SENDS");

	int count = atoi(argv[2]), sends = atoi(argv[3]);
	struct member *members = calloc(count, sizeof(*members));
	struct ibv_job_attr table = {
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = 1,
		.max_addr_entries = count,
	};
	struct ibv_job_key *key = NULL;
	struct ibv_pd *pd = NULL;

	need(members, "calloc");
	context = open_first_device(&path);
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
	for (int i = 0; i < WARM_UP; i++)
		send_to_itself(&members[count / 2]);

	double start = seconds();

	timed_sends(&members[count / 2], sends);
	printf("%.4f\n", (seconds() - start) / sends * 1e6);
	return 0;
}
