/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * A launcher and its ranks, which write to each other over Ultra Ethernet RU queue pairs.
 *
 *     cc ru_launcher.c -o ru_launcher $(pkg-config --cflags --libs ferrule)
 *     ferrule run --netdev lo --drop 5% -- ./ru_launcher
 *
 * The launcher owns the job and fills in its address table. A rank's number gives its queue pair's
 * number, and every inbox has the same chosen rkey, so the ranks exchange nothing in advance.
 * Nor do they have to be told when the launcher kills a rank and starts another in its place.
 */
#define _DEFAULT_SOURCE
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { JOB_ID = 42, PORT = 1, RANKS = 4, ROUNDS = 9, ROUNDS_PER_KILL = 3, BLOCK_WORDS = 2500 };
static const uint64_t INBOX_RKEY = 0x1b0c00000001;

static void check(int error, const char *what)
{
	if (error) {
		fprintf(stderr, "ru_launcher: %s: %s\n", what, strerror(error));
		exit(EXIT_FAILURE);
	}
}

static void *need(void *object, const char *what)
{
	check(object ? 0 : errno, what);
	return object;
}

static struct ibv_context *open_device(void)
{
	struct ibv_device **devices = need(ibv_get_device_list(NULL), "list the devices");
	check(devices[0] ? 0 : ENODEV, "find a device");
	struct ibv_context *context = need(ibv_open_device(devices[0]), "open the device");
	ibv_free_device_list(devices);
	return context;
}

/* A relative number, which has meaning only inside the job. */
static uint32_t qpn_of(uint32_t rank)
{
	return 1 << IBV_QPN_UET_RI_SHIFT | rank << IBV_QPN_UET_PID_ON_FEP_SHIFT;
}

/* A rank */

/* Each has a block for every peer. */
static uint32_t inbox[RANKS][BLOCK_WORDS], outbox[RANKS][BLOCK_WORDS];

struct rank {
	uint32_t number;
	struct ibv_context *context;
	struct ibv_job *job;
	struct ibv_pd *pd;
	struct ibv_job_key *job_key;
	struct ibv_mr *inbox_mr, *outbox_mr;
	struct ibv_cq_ex *cq;
	struct ibv_qp *qp;
};

static void open_rank(struct rank *self, int job_fd)
{
	self->context = open_device();
	check(ibv_import_job(self->context, job_fd, &self->job), "import the job");
	close(job_fd);
	self->pd = need(ibv_alloc_pd(self->context), "allocate a PD");
	self->job_key = need(ibv_create_jkey(self->pd, self->job), "create a job key");

	/* Only this job reaches the inbox, and by offsets, so nobody needs its address. */
	struct ibv_mr_init_attr mr_attr = {
		.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_JKEY | IBV_REG_MR_MASK_RKEY,
		.addr = inbox,
		.length = sizeof(inbox),
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED,
		.job_key = self->job_key,
		.rkey = INBOX_RKEY,
	};
	self->inbox_mr = need(ibv_reg_mr_ex(self->pd, &mr_attr), "register the inbox");
	self->outbox_mr =
		need(ibv_reg_mr(self->pd, outbox, sizeof(outbox), 0), "register the outbox");

	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 2 * RANKS, .wc_flags = IBV_WC_EX_WITH_IMM64 };
	self->cq = need(ibv_create_cq_ex(self->context, &cq_attr), "create a CQ");

	/* Peers can write as soon as it exists, so it comes last. Their writes take no receives. */
	struct ibv_qp_init_attr_ex qp_attr = {
		.qp_type = IBV_QPT_RU,
		.send_cq = ibv_cq_ex_to_cq(self->cq),
		.recv_cq = ibv_cq_ex_to_cq(self->cq),
		.cap = { .max_send_wr = RANKS, .max_send_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_JKEY |
			     IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = self->pd,
		.job_key = self->job_key,
		.create_flags = IBV_QP_CREATE_SOURCE_QPN,
		.source_qpn = qpn_of(self->number),
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM64,
	};
	self->qp = need(ibv_create_qp_ex(self->context, &qp_attr), "create the queue pair");
}

static void close_rank(struct rank *self)
{
	check(ibv_destroy_qp(self->qp), "destroy the queue pair");
	check(ibv_destroy_cq(ibv_cq_ex_to_cq(self->cq)), "destroy the CQ");
	check(ibv_dereg_mr(self->inbox_mr), "deregister the inbox");
	check(ibv_dereg_mr(self->outbox_mr), "deregister the outbox");
	check(ibv_destroy_jkey(self->job_key), "destroy the job key");
	check(ibv_dealloc_pd(self->pd), "free the PD");
	check(ibv_dealloc_job(self->job), "leave the job");
	check(ibv_close_device(self->context), "close the device");
}

static uint32_t word_of(uint32_t round, uint32_t from, uint32_t to, uint32_t index)
{
	return ((round * RANKS + from) * RANKS + to) * BLOCK_WORDS + index;
}

/* The immediate says whose block of which round has arrived. */
static void write_block(struct rank *self, uint32_t round, uint32_t to)
{
	for (uint32_t i = 0; i < BLOCK_WORDS; i++)
		outbox[to][i] = word_of(round, self->number, to, i);

	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(self->qp);
	ibv_wr_start(qp);
	qp->wr_id = to;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write64_imm64(qp, INBOX_RKEY, self->number * sizeof(inbox[0]),
				  htobe64((uint64_t)round << 32 | self->number));
	ibv_wr_set_sge64(qp, self->outbox_mr->lkey64, (uintptr_t)outbox[to], sizeof(outbox[to]));
	ibv_wr_set_ru_addr(qp, NULL, to);
	ibv_wr_set_job_key(qp, self->job_key->jkey);
	check(ibv_wr_complete(qp), "post a write");
}

static void check_block(struct rank *self, uint32_t round, uint64_t immediate, bool has_come[])
{
	uint32_t from = (uint32_t)immediate;
	bool is_due = immediate >> 32 == round && from < RANKS && !has_come[from];
	check(is_due ? 0 : EPROTO, "check an immediate");
	has_come[from] = true;
	for (uint32_t i = 0; i < BLOCK_WORDS; i++)
		check(inbox[from][i] == word_of(round, from, self->number, i) ? 0 : EBADMSG,
		      "check a block");
}

/* Completions come in any order: one for each peer's write, and one for each of ours. */
static void run_round(struct rank *self, uint32_t round)
{
	for (uint32_t step = 1; step < RANKS; step++)
		write_block(self, round, (self->number + step) % RANKS);

	bool has_come[RANKS] = { false };
	for (int left = 2 * (RANKS - 1); left > 0; left--) {
		struct ibv_poll_cq_attr attr = { 0 };
		int error;
		while ((error = ibv_start_poll(self->cq, &attr)) == ENOENT)
			continue;
		check(error, "poll");
		/*
		 * Ranks die only between rounds here. A write that is outstanding when its target
		 * dies may end with IBV_WC_RETRY_EXC_ERR, and the queue pair goes on working.
		 */
		check(self->cq->status ? EIO : 0, ibv_wc_status_str(self->cq->status));
		if (ibv_wc_read_opcode(self->cq) == IBV_WC_RECV_RDMA_WITH_IMM)
			check_block(self, round, be64toh(ibv_wc_read_imm64_data(self->cq)),
				    has_come);
		ibv_end_poll(self->cq);
	}
}

/* Its input is a socket to the launcher, where it says that it is ready and gets a round. */
static int run_rank(uint32_t number, int job_fd)
{
	struct rank self = { .number = number };
	open_rank(&self, job_fd);
	uint8_t round;
	while (write(STDIN_FILENO, "", 1) == 1 && read(STDIN_FILENO, &round, 1) == 1)
		run_round(&self, round);
	close_rank(&self);
	return EXIT_SUCCESS;
}

/* The launcher */

struct child {
	pid_t pid;
	int socket;
};

static struct ibv_job *create_job(struct ibv_context *context)
{
	struct ibv_job_attr attr = {
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = JOB_ID,
		.max_addr_entries = RANKS,
	};
	struct ibv_job *job = need(ibv_alloc_job(context, &attr, NULL), "allocate the job");

	/* Every rank is on our own device, and sees this one table. */
	struct ibv_ah_attr_ex peer = { .ah_attr = { .is_global = 1, .port_num = PORT } };
	check(ibv_query_gid(context, PORT, 0, &peer.ah_attr.grh.dgid) ? errno : 0, "read the GID");
	for (uint32_t rank = 0; rank < RANKS; rank++) {
		peer.remote_qpn = qpn_of(rank);
		check(ibv_insert_addr(job, &peer, rank), "add a rank to the table");
	}
	return job;
}

static void wait_until_ready(struct child child)
{
	char byte;
	check(read(child.socket, &byte, 1) == 1 ? 0 : ECONNRESET, "wait for a rank");
}

/* Returns once the rank has its queue pair. A write that is posted from then on reaches it. */
static struct child start_rank(int rank, int job_fd)
{
	char rank_text[16], fd_text[16];
	snprintf(rank_text, sizeof(rank_text), "%d", rank);
	snprintf(fd_text, sizeof(fd_text), "%d", job_fd);
	int ends[2];
	check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? errno : 0, "socketpair");

	struct child child = { .pid = fork(), .socket = ends[0] };
	check(child.pid < 0 ? errno : 0, "fork");
	if (child.pid == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		dup2(ends[1], STDIN_FILENO);
		fcntl(job_fd, F_SETFD, 0); /* an exported descriptor is close-on-exec */
		execl("/proc/self/exe", "ru_launcher", rank_text, fd_text, (char *)NULL);
		_exit(EXIT_FAILURE);
	}
	close(ends[1]);
	wait_until_ready(child);
	return child;
}

/* A rank ends when its socket does. Its queue pair's number is free once it has been waited for. */
static int wait_for_end(struct child child)
{
	int status;
	close(child.socket);
	check(waitpid(child.pid, &status, 0) < 0 ? errno : 0, "wait for a rank's end");
	return status;
}

static int run_launcher(void)
{
	struct ibv_context *context = open_device();
	struct ibv_job *job = create_job(context);
	int job_fd;
	check(ibv_export_job(job, &job_fd), "export the job");

	struct child ranks[RANKS];
	for (int rank = 0; rank < RANKS; rank++)
		ranks[rank] = start_rank(rank, job_fd);

	for (uint8_t round = 0; round < ROUNDS; round++) {
		if (round > 0 && round % ROUNDS_PER_KILL == 0) {
			int rank = round % RANKS;
			kill(ranks[rank].pid, SIGKILL);
			wait_for_end(ranks[rank]);
			ranks[rank] = start_rank(rank, job_fd);
			printf("rank %d was killed and replaced\n", rank);
		}
		for (int rank = 0; rank < RANKS; rank++)
			check(write(ranks[rank].socket, &round, 1) < 0 ? errno : 0, "send a round");
		for (int rank = 0; rank < RANKS; rank++)
			wait_until_ready(ranks[rank]);
		printf("round %d: all %d ranks have the right data\n", round, RANKS);
	}

	for (int rank = 0; rank < RANKS; rank++)
		check(wait_for_end(ranks[rank]) ? ECHILD : 0, "end a rank");
	close(job_fd);
	check(ibv_dealloc_job(job), "free the job");
	check(ibv_close_device(context), "close the device");
	return EXIT_SUCCESS;
}

/* The launcher starts this same program with a rank and the job's descriptor. */
int main(int argc, char **argv)
{
	if (argc == 3)
		return run_rank(atoi(argv[1]), atoi(argv[2]));
	if (argc == 1)
		return run_launcher();
	fprintf(stderr, "usage: ru_launcher\n");
	return EXIT_FAILURE;
}
