/* The same short messages over RC and over RU, between two processes that each have a core.
 *
 *   ferrule run --netdev lo -- pair rc|ru lat|rate COUNT
 *
 * `lat` prints the median half round trip of 8-byte sends in microseconds, and `rate` millions of
 * 8-byte writes a second. Every request is signaled.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

enum { DEPTH = 128, POLLED = 16, RECEIVE_ID = 1 };

struct card {
	uint32_t qp_num, rkey;
};

static _Alignas(64) uint64_t outgoing;
static _Alignas(64) uint64_t incoming;
static struct ibv_sge send_sge, receive_sge;
static struct ibv_send_wr request = { .sg_list = &send_sge, .num_sge = 1 };
static struct ibv_qp *qp;
static int completed, received;

/* To the `index`th of the CPUs that it may use. */
static void pin(int index)
{
	cpu_set_t cpus;
	int cpu = 0;

	sched_getaffinity(0, sizeof(cpus), &cpus);
	for (index %= CPU_COUNT(&cpus); !CPU_ISSET(cpu, &cpus) || index--;)
		cpu++;
	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
}

static struct ibv_mr *register_word(struct ibv_pd *pd, uint64_t *word, struct ibv_sge *sge)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, word, sizeof(*word),
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);

	need(mr, "ibv_reg_mr");
	*sge = (struct ibv_sge){ (uintptr_t)word, sizeof(*word), mr->lkey };
	return mr;
}

static void post_receive(void)
{
	struct ibv_recv_wr *bad, wr = { RECEIVE_ID, .sg_list = &receive_sge, .num_sge = 1 };

	need(!ibv_post_recv(qp, &wr, &bad), "ibv_post_recv");
}

/* Both processes have `incoming` at the same address. */
static void connect_over(int line, bool is_ru)
{
	struct ibv_ah_attr path;
	struct ibv_context *context = open_first_device(&path);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0);
	struct ibv_job_attr table = {
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = getpid(),
		.max_addr_entries = 1,
	};
	struct ibv_job *job = ibv_alloc_job(context, &table, NULL);
	struct ibv_job_key *key = pd && job ? ibv_create_jkey(pd, job) : NULL;
	struct ibv_qp_init_attr_ex init = {
		.qp_type = is_ru ? IBV_QPT_RU : IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { DEPTH, DEPTH, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};

	need(cq && key && (qp = ibv_create_qp_ex(context, &init)), "allocating");
	register_word(pd, &outgoing, &send_sge);

	struct card peer, ours = { qp->qp_num, register_word(pd, &incoming, &receive_sge)->rkey };

	need(write(line, &ours, sizeof(ours)) > 0 && read(line, &peer, sizeof(peer)) > 0, "meeting");
	if (is_ru) {
		struct ibv_ah_attr_ex entry = { .ah_attr = path, .remote_qpn = peer.qp_num };

		need(!ibv_insert_addr(job, &entry, 0), "ibv_insert_addr");
		request.wr.ru_rdma.jkey = key->jkey;
		request.wr.ru_rdma.remote_addr = (uintptr_t)&incoming;
		request.wr.ru_rdma.rkey = peer.rkey;
	} else {
		connect_rc(qp, path, peer.qp_num);
		request.wr.rdma.remote_addr = (uintptr_t)&incoming;
		request.wr.rdma.rkey = peer.rkey;
	}
	for (int i = 0; i < DEPTH; i++)
		post_receive();
	need(write(line, "", 1) == 1 && read(line, &(char){ 0 }, 1) == 1, "meeting");
}

static void post(enum ibv_wr_opcode opcode)
{
	struct ibv_send_wr *bad;

	request.opcode = opcode;
	need(!ibv_post_send(qp, &request, &bad), "ibv_post_send");
}

static void poll_once(void)
{
	struct ibv_wc wcs[POLLED];

	for (int i = ibv_poll_cq(qp->send_cq, POLLED, wcs); i-- > 0;) {
		need(wcs[i].status == IBV_WC_SUCCESS, "a request");
		*(wcs[i].wr_id == RECEIVE_ID ? &received : &completed) += 1;
	}
}

static double latency(bool begins, int count)
{
	double *times = calloc(count, sizeof(*times)), start = seconds();

	need(times, "calloc");
	for (int i = 0; i < count; i++) {
		while (received < i + !begins)
			poll_once();
		post(IBV_WR_SEND);
		times[i] = seconds() - start;
		start += times[i];
		if (received)
			post_receive();
	}
	while (received < count || completed < count)
		poll_once();
	qsort(times, count, sizeof(*times), by_value);
	return times[count / 2] / 2 * 1e6;
}

static double rate(int count)
{
	double start = seconds();

	for (int posted = 0; completed < count; poll_once())
		for (; posted < count && posted < completed + DEPTH; posted++)
			post(IBV_WR_RDMA_WRITE);
	return count / (seconds() - start) / 1e6;
}

int main(int argc, char **argv)
{
	int line[2], status;

	need(argc == 4 && atoi(argv[3]) > 0, "reading rc|ru lat|rate COUNT");
	need(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line), "socketpair");

	bool is_client = fork() != 0, is_latency = !strcmp(argv[2], "lat");
	int count = atoi(argv[3]);

	close(line[!is_client]);
	pin(!is_client);
	connect_over(line[is_client], !strcmp(argv[1], "ru"));
	if (!is_client) {
		if (is_latency)
			latency(false, count);
		return read(line[0], &(char){ 0 }, 1) != 0;
	}
	printf("%.4f\n", is_latency ? latency(true, count) : rate(count));
	close(line[1]);
	need(wait(&status) > 0 && status == 0, "the server");
	return 0;
}
