/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Two processes greet each other over Ultra Ethernet RU queue pairs.
 *
 *     cc ru_hello.c -o ru_hello $(pkg-config --cflags --libs ferrule)
 *     ferrule run --netdev 127.0.0.1 -- ./ru_hello server 127.0.0.2 &
 *     ferrule run --netdev 127.0.0.2 -- ./ru_hello client 127.0.0.1
 *
 * There is no connection to set up. Both sides know the JobID and the queue pair number in
 * advance, so the peer's IP address is all that they need.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { JOB_ID = 42, PID_ON_FEP = 10, RESOURCE_INDEX = 15, PORT = 1, PEER_INDEX = 0 };
enum { QPN = RESOURCE_INDEX << IBV_QPN_UET_RI_SHIFT | PID_ON_FEP };

static struct {
	char out[64], in[64];
} text;

struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_job *job;
	struct ibv_job_key *job_key;
	struct ibv_mr *mr;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_qp *qp;
};

static void check(int error, const char *what)
{
	if (error) {
		fprintf(stderr, "ru_hello: %s: %s\n", what, strerror(error));
		exit(EXIT_FAILURE);
	}
}

static void *need(void *object, const char *what)
{
	check(object ? 0 : errno, what);
	return object;
}

static void open_endpoint(struct endpoint *self)
{
	struct ibv_device **devices = need(ibv_get_device_list(NULL), "list the devices");
	check(devices[0] ? 0 : ENODEV, "find a device");
	self->context = need(ibv_open_device(devices[0]), "open the device");
	ibv_free_device_list(devices);

	self->pd = need(ibv_alloc_pd(self->context), "allocate a PD");
	self->mr = need(ibv_reg_mr(self->pd, &text, sizeof(text), IBV_ACCESS_LOCAL_WRITE),
			"register");
	self->send_cq = need(ibv_create_cq(self->context, 1, NULL, NULL, 0), "create a CQ");
	self->recv_cq = need(ibv_create_cq(self->context, 1, NULL, NULL, 0), "create a CQ");

	/* A job has the JobID and a table of peers. A job key lets one PD use it. */
	struct ibv_job_attr job_attr = {
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES,
		.id = JOB_ID,
		.max_addr_entries = 1,
	};
	self->job = need(ibv_alloc_job(self->context, &job_attr, NULL), "allocate the job");
	self->job_key = need(ibv_create_jkey(self->pd, self->job), "create a job key");

	/* An RU queue pair is ready to send as soon as it exists. */
	struct ibv_qp_init_attr_ex qp_attr = {
		.qp_type = IBV_QPT_RU,
		.send_cq = self->send_cq,
		.recv_cq = self->recv_cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_JKEY |
			     IBV_QP_INIT_ATTR_CREATE_FLAGS,
		.pd = self->pd,
		.job_key = self->job_key,
		.create_flags = IBV_QP_CREATE_SOURCE_QPN,
		.source_qpn = QPN,
	};
	self->qp = need(ibv_create_qp_ex(self->context, &qp_attr), "create the queue pair");
}

static void close_endpoint(struct endpoint *self)
{
	check(ibv_destroy_qp(self->qp), "destroy the queue pair");
	check(ibv_destroy_jkey(self->job_key), "destroy the job key");
	check(ibv_dealloc_job(self->job), "free the job");
	check(ibv_destroy_cq(self->send_cq), "destroy a CQ");
	check(ibv_destroy_cq(self->recv_cq), "destroy a CQ");
	check(ibv_dereg_mr(self->mr), "deregister");
	check(ibv_dealloc_pd(self->pd), "free the PD");
	check(ibv_close_device(self->context), "close the device");
}

static void add_peer(struct endpoint *self, const char *address)
{
	struct ibv_ah_attr_ex peer = {
		.ah_attr = { .is_global = 1, .port_num = PORT, .grh.hop_limit = 64 },
		.remote_qpn = QPN,
	};
	/* A GID is an IPv6 address, and ::ffff:a.b.c.d for IPv4. */
	char gid[64];
	snprintf(gid, sizeof(gid), "%s%s", strchr(address, ':') ? "" : "::ffff:", address);
	check(inet_pton(AF_INET6, gid, &peer.ah_attr.grh.dgid) == 1 ? 0 : EINVAL, address);
	check(ibv_insert_addr(self->job, &peer, PEER_INDEX), "add the peer");
}

static struct ibv_wc wait_for(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	while ((count = ibv_poll_cq(cq, 1, &wc)) == 0)
		continue;
	check(count < 0 ? EIO : 0, "poll");
	if (wc.status != IBV_WC_SUCCESS) {
		fprintf(stderr, "ru_hello: %s\n", ibv_wc_status_str(wc.status));
		exit(EXIT_FAILURE);
	}
	return wc;
}

static void post_receive(struct endpoint *self)
{
	struct ibv_sge sge = { (uintptr_t)text.in, sizeof(text.in), self->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	check(ibv_post_recv(self->qp, &wr, &bad), "post a receive");
}

/* Each request names its job and its peer, here by an index in the job's table. */
static void greet(struct endpoint *self, const char *role)
{
	int length = snprintf(text.out, sizeof(text.out), "hello from the %s", role);
	struct ibv_sge sge = { (uintptr_t)text.out, length, self->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.sg_list = &sge,
		.num_sge = 1,
		.wr.ru = { .addr_idx = PEER_INDEX, .jkey = self->job_key->jkey },
	};
	check(ibv_post_send(self->qp, &wr, &bad), "post a send");
	wait_for(self->send_cq);
}

int main(int argc, char **argv)
{
	bool is_server = argc == 3 && strcmp(argv[1], "server") == 0;
	bool is_client = argc == 3 && strcmp(argv[1], "client") == 0;
	if (!is_server && !is_client) {
		fprintf(stderr, "usage: ru_hello server|client PEER_ADDRESS\n");
		return EXIT_FAILURE;
	}
	const char *role = argv[1];

	struct endpoint self;
	open_endpoint(&self);
	add_peer(&self, argv[2]);
	post_receive(&self);
	printf("%s: queue pair %#x is ready in job %d\n", role, self.qp->qp_num, JOB_ID);
	fflush(stdout);

	if (is_client)
		greet(&self, role);
	struct ibv_wc wc = wait_for(self.recv_cq);
	printf("%s: received \"%.*s\"\n", role, (int)wc.byte_len, text.in);
	if (is_server)
		greet(&self, role);

	close_endpoint(&self);
	return EXIT_SUCCESS;
}
