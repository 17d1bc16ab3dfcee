#include "given_up.h"

#include <stdlib.h>

enum { UNRELATED = 7 };

static struct endpoint *ru_in_pd_of(const struct endpoint *owner)
{
	struct endpoint *ru = ru_open(1, ANY_QPN);
	ru->context = owner->context;
	ru->pd = owner->pd;
	ru->send_cq = owner->send_cq;
	ru->recv_cq = owner->recv_cq;
	ru->buffer = owner->buffer;
	ru->job = job_join(ru->context, 1, 0);
	ru->job_key = MUST(ibv_create_jkey(ru->pd, ru->job));
	return endpoint_sibling(ru);
}

/* A queue remembers the last key of such short requests. */
enum { SHORT = 8 };

struct watched *watched_new(void)
{
	struct watched *watched = MUST(calloc(1, sizeof(*watched)));
	struct options options = default_options(IBV_QPT_RC);
	options.buffer_size = PIECE;
	record_messages();
	watched->rc = pair_open(&options);
	watched->reader = pair_sibling(watched->rc);
	watched->writer = pair_sibling(watched->rc);
	watched->receiver = pair_sibling(watched->rc);
	watched->sender = pair_sibling(watched->rc);
	watched->ru = pair_connect(ru_in_pd_of(watched->rc.a), ru_in_pd_of(watched->rc.b));
	/* The first packets allocate too. */
	transfer(watched->rc, IBV_WR_RDMA_READ, PIECE);
	transfer(watched->ru, IBV_WR_RDMA_READ, PIECE);
	for (int i = 0; i < 3; i++)
		transfer(watched->ru, IBV_WR_RDMA_WRITE, SHORT);
	return watched;
}

static struct ibv_sge whole(const struct watched *watched)
{
	return (struct ibv_sge){ (uintptr_t)watched->data, PIECE, watched->mr->lkey };
}

void watch(struct watched *watched, uint8_t *data)
{
	watched->data = data;
	watched->mr = MUST(ibv_reg_mr(watched->rc.b->pd, data, PIECE, FULL_ACCESS));
	struct ibv_sge sge = whole(watched);
	CHECK_OK(try_post_recv(watched->receiver.b, RECV_ID, &sge, 1));
	struct request request = request_to(watched->ru.a, IBV_WR_RDMA_WRITE, SHORT, watched->mr);
	for (int i = 0; i < 3; i++)
		COMPLETE(watched->ru.a, &request, IBV_WC_SUCCESS);
	check_reachable(watched, watched->mr, data);
}

void check_reachable(const struct watched *watched, const struct ibv_mr *mr, uint8_t *data)
{
	static uint32_t seed = UNRELATED;
	struct endpoint *from = watched->rc.a;
	struct request request = request_to(from, IBV_WR_RDMA_WRITE, PIECE, mr);
	request.remote_addr = (uintptr_t)data;
	fill_pattern(from->buffer.data, PIECE, ++seed);
	COMPLETE(from, &request, IBV_WC_SUCCESS);
	CHECK_PATTERN(data, PIECE, seed);

	fill_blank(from->buffer.data, PIECE);
	request.opcode = IBV_WR_RDMA_READ;
	COMPLETE(from, &request, IBV_WC_SUCCESS);
	CHECK_PATTERN(from->buffer.data, PIECE, seed);
}

static void check_refused(struct endpoint *from, enum ibv_wr_opcode opcode, struct ibv_mr *mr)
{
	struct request request = request_to(from, opcode, PIECE, mr);
	COMPLETE(from, &request, IBV_WC_REM_ACCESS_ERR);
}

void check_unreachable(struct watched *watched, const char *how)
{
	struct ibv_mr *mr = watched->mr;
	fill_blank(watched->rc.a->buffer.data, PIECE);
	check_refused(watched->reader.a, IBV_WR_RDMA_READ, mr);
	EXPECT_MESSAGE("the region of key %#x is %p..%p, and its page at * was %s\n", mr->rkey,
		       (void *)watched->data, (void *)(watched->data + PIECE), how);
	check_refused(watched->writer.a, IBV_WR_RDMA_WRITE, mr);
	struct request poke = request_to(watched->ru.a, IBV_WR_RDMA_WRITE, SHORT, mr);
	COMPLETE(watched->ru.a, &poke, IBV_WC_REM_ACCESS_ERR);
	check_refused(watched->ru.a, IBV_WR_RDMA_READ, mr);
	check_refused(watched->ru.a, IBV_WR_RDMA_WRITE, mr);

	COMPLETE_NEW(watched->receiver.a, IBV_WR_SEND, PIECE, IBV_WC_REM_OP_ERR);
	EXPECT(watched->receiver.b->recv_cq, IBV_WC_LOC_PROT_ERR);

	struct request request = request_new(watched->sender.b, IBV_WR_RDMA_WRITE, PIECE);
	request.sge[0] = whole(watched);
	COMPLETE(watched->sender.b, &request, IBV_WC_LOC_PROT_ERR);
	CHECK_BLANK(watched->rc.a->buffer.data, PIECE);
}

void check_replaced(struct watched *watched, const char *how)
{
	uint8_t *data = watched->data;
	fill_pattern(data, PIECE, UNRELATED);
	struct ibv_mr *anew = MUST(ibv_reg_mr(watched->rc.b->pd, data, PIECE, FULL_ACCESS));
	check_unreachable(watched, how);
	CHECK_PATTERN(data, PIECE, UNRELATED);
	CHECK_OK(ibv_dereg_mr(watched->mr));
	check_reachable(watched, anew, data);
}
