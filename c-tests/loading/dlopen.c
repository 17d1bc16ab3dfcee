/*
 * Reaches libibverbs as NCCL does, by dlopen and dlvsym, and sends itself a datagram. It is linked
 * with neither libibverbs nor Ferrule.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORT = 1, QKEY = 0x1234, GRH_SIZE = 40 };

static void *library;

#define REQUIRE(condition)                                                                         \
	do {                                                                                       \
		if (!(condition)) {                                                                \
			fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                    \
			exit(EXIT_FAILURE);                                                        \
		}                                                                                  \
	} while (0)

static void *find(const char *name, const char *version)
{
	void *function = dlvsym(library, name, version);
	REQUIRE(function);
	return function;
}

#define VERB_OF(version, name) ((__typeof__(&name))find(#name, version))
#define VERB(name) VERB_OF("IBVERBS_1.1", name)

static struct ibv_qp *ready_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_UD,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_qp *qp = VERB(ibv_create_qp)(pd, &init);
	REQUIRE(qp);

	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY };
	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	REQUIRE(VERB(ibv_modify_qp)(qp, &attr, mask) == 0);
	attr.qp_state = IBV_QPS_RTR;
	REQUIRE(VERB(ibv_modify_qp)(qp, &attr, IBV_QP_STATE) == 0);
	attr.qp_state = IBV_QPS_RTS;
	REQUIRE(VERB(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
	return qp;
}

int main(void)
{
	static struct {
		char out[32], grh[GRH_SIZE], in[32];
	} text = { .out = "by way of dlvsym" };

	REQUIRE(!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
	REQUIRE(library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL));
	struct ibv_device **devices = VERB(ibv_get_device_list)(NULL);
	REQUIRE(devices && devices[0]);
	struct ibv_context *context = VERB(ibv_open_device)(devices[0]);
	REQUIRE(context);
	VERB(ibv_free_device_list)(devices);

	struct ibv_pd *pd = VERB(ibv_alloc_pd)(context);
	struct ibv_comp_channel *channel = VERB_OF("IBVERBS_1.0", ibv_create_comp_channel)(context);
	REQUIRE(pd && channel);
	struct ibv_cq *cq = VERB(ibv_create_cq)(context, 2, NULL, channel, 0);
	struct ibv_mr *mr = VERB(ibv_reg_mr)(pd, &text, sizeof(text), IBV_ACCESS_LOCAL_WRITE);
	REQUIRE(cq && mr);
	struct ibv_qp *qp = ready_qp(pd, cq);

	struct ibv_ah_attr path = { .is_global = 1, .port_num = PORT, .grh.hop_limit = 1 };
	REQUIRE(VERB(ibv_query_gid)(context, PORT, 0, &path.grh.dgid) == 0);
	struct ibv_ah *ah = VERB(ibv_create_ah)(pd, &path);
	REQUIRE(ah);

	struct ibv_sge in = { (uintptr_t)text.grh, GRH_SIZE + sizeof(text.in), mr->lkey };
	struct ibv_sge out = { (uintptr_t)text.out, sizeof(text.out), mr->lkey };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &in, .num_sge = 1 };
	struct ibv_send_wr *bad_send, send = {
		.opcode = IBV_WR_SEND,
		.sg_list = &out,
		.num_sge = 1,
		.wr.ud = { .ah = ah, .remote_qpn = qp->qp_num, .remote_qkey = QKEY },
	};
	REQUIRE(ibv_post_recv(qp, &receive, &bad_receive) == 0);
	REQUIRE(ibv_req_notify_cq(cq, 0) == 0);
	REQUIRE(ibv_post_send(qp, &send, &bad_send) == 0);

	void *cq_context;
	struct ibv_wc wc;
	REQUIRE(VERB(ibv_get_cq_event)(channel, &cq, &cq_context) == 0);
	REQUIRE(ibv_poll_cq(cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
	puts(text.in);
	return EXIT_SUCCESS;
}
