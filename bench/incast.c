/* Many processes, or many QPs, that write into one process over RC. perftest cannot do the first,
 * and takes minutes to connect a thousand QPs.
 *
 *   ferrule run --netdev lo -- incast SENDERS QPS MESSAGES
 *
 * Each sender writes MESSAGES of 1 MiB, over its QPS in turn. Prints the total bandwidth in GB/s,
 * and fails if any write does.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE = 1 << 20, DEPTH = 8, MAX_SENDERS = 64, MAX_QPS = 1024 };

struct card {
	uint64_t address;
	uint32_t rkey, qp_num;
};

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static union ibv_gid gid;

static void need(int is_fine, const char *what)
{
	if (!is_fine) {
		fprintf(stderr, "incast: %s failed\n", what);
		exit(1);
	}
}

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;

	need(context && !ibv_query_gid(context, 1, 0, &gid), "opening the device");
	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, DEPTH * MAX_QPS, NULL, NULL, 0);
	mr = ibv_reg_mr(pd, calloc(1, MESSAGE), MESSAGE,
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
		.ah_attr = { .is_global = 1, .grh.dgid = gid, .port_num = 1 },
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = peer->qp_num,
		.timeout = 14,
		.retry_cnt = 7,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]), "connecting");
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
		need(!ibv_post_send(qps[wr.wr_id], &wr, &bad), "posting");
	}
}

int main(int argc, char **argv)
{
	need(argc == 4, "reading SENDERS QPS MESSAGES");

	int senders = atoi(argv[1]), qps = atoi(argv[2]), messages = atoi(argv[3]);
	int lines[MAX_SENDERS][2], status;
	struct timespec start, end;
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

	clock_gettime(CLOCK_MONOTONIC, &start);
	for (int i = 0; i < senders; i++)
		need(write(lines[i][0], "", 1) == 1, "starting a sender");
	while (wait(&status) > 0)
		need(status == 0, "a sender");
	clock_gettime(CLOCK_MONOTONIC, &end);
	printf("%.3f\n", (double)senders * messages * MESSAGE /
		((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)));
	return 0;
}
