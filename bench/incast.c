/* Many processes, or many QPs, that write into one process over RC. perftest cannot do the first,
 * and takes minutes to connect a thousand QPs.
 *
 *   ferrule run --netdev lo -- incast SENDERS QPS MESSAGES [fresh]
 *
 * Each sender writes MESSAGES of 1 MiB, over its QPS in turn. Prints the total bandwidth in GB/s,
 * and fails if any write does. With `fresh`, it fills each message's buffer just before the post.
 */
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

enum { MESSAGE = 1 << 20, DEPTH = 8, MAX_SENDERS = 64, MAX_QPS = 1024 };

struct card {
	uint64_t address;
	uint32_t rkey, qp_num;
};

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_ah_attr path;
static bool is_fresh;

static void open_device(void)
{
	struct ibv_context *context = open_first_device(&path);
	size_t length = is_fresh ? DEPTH * MESSAGE : MESSAGE;

	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, DEPTH * MAX_QPS, NULL, NULL, 0);
	mr = ibv_reg_mr(pd, calloc(1, length), length,
			IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	need(pd && cq && mr, "allocating");
}

/* Swaps cards with the process at the other end of `line`, and connects a new QP to its QP. */
static struct ibv_qp *connect_qp(int line, struct card *peer)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1 },
		.sq_sig_all = 1,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct card ours = { (uintptr_t)mr->addr, mr->rkey, qp ? qp->qp_num : 0 };

	need(qp && write(line, &ours, sizeof(ours)) > 0 && read(line, peer, sizeof(*peer)) > 0,
	     "meeting the peer");
	connect_rc(qp, path, peer->qp_num);
	return qp;
}

static void send_all(int line, int qp_count, int messages)
{
	struct ibv_qp *qps[MAX_QPS];
	struct card peer;

	for (int i = 0; i < qp_count; i++)
		qps[i] = connect_qp(line, &peer);

	struct ibv_sge sge = { (uintptr_t)mr->addr, MESSAGE, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_RDMA_WRITE,
		.sg_list = &sge,
		.num_sge = 1,
		.wr.rdma = { peer.address, peer.rkey },
	};
	struct ibv_wc wc;
	char go;

	need(read(line, &go, 1) == 1, "waiting for the start");
	for (int posted = 0, done = 0; done < messages;) {
		if (posted < messages && posted < DEPTH * qp_count) {
			wr.wr_id = posted++ % qp_count;
		} else if (ibv_poll_cq(cq, 1, &wc)) {
			need(wc.status == IBV_WC_SUCCESS, "a write");
			done++;
			if (posted == messages)
				continue;
			wr.wr_id = wc.wr_id;
			posted++;
		} else {
			continue;
		}
		if (is_fresh) {
			sge.addr = (uintptr_t)mr->addr + posted % DEPTH * MESSAGE;
			memset((void *)(uintptr_t)sge.addr, posted, MESSAGE);
		}
		need(!ibv_post_send(qps[wr.wr_id], &wr, &bad), "posting");
	}
	/* Its exit would take the CPUs from those that still send. */
	need(write(line, "", 1) == 1 && read(line, &go, 1) == 1, "waiting for the end");
}

int main(int argc, char **argv)
{
	is_fresh = argc == 5 && !strcmp(argv[4], "fresh");
	need(argc == 4 + is_fresh, "reading SENDERS QPS MESSAGES [fresh]");

	int senders = atoi(argv[1]), qps = atoi(argv[2]), messages = atoi(argv[3]);
	int lines[MAX_SENDERS][2], status;
	struct card peer;

	need(senders > 0 && senders <= MAX_SENDERS && qps > 0 && qps <= MAX_QPS, "a range check");
	for (int i = 0; i < senders; i++) {
		need(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines[i]), "socketpair");
		if (!fork()) {
			close(lines[i][0]);
			open_device();
			send_all(lines[i][1], qps, messages);
			return 0;
		}
		close(lines[i][1]);
	}
	open_device();
	for (int i = 0; i < senders * qps; i++)
		connect_qp(lines[i / qps][0], &peer);

	double start = seconds();

	for (int i = 0; i < senders; i++)
		need(write(lines[i][0], "", 1) == 1, "starting a sender");
	for (int i = 0; i < senders; i++)
		need(read(lines[i][0], &(char){ 0 }, 1) == 1, "a sender");
	printf("%.3f\n", (double)senders * messages * MESSAGE / (seconds() - start) / 1e9);
	for (int i = 0; i < senders; i++)
		need(write(lines[i][0], "", 1) == 1, "ending a sender");
	while (wait(&status) > 0)
		need(status == 0, "a sender's exit");
	return 0;
}
