/* The completion status of each broken rule on RC and UC, and what it does to both ends. */
#include <sys/mman.h>

#include "support/work.h"

enum { REGION = 3000 };

static const enum ibv_wr_opcode ONE_SIDED[] = {
	IBV_WR_RDMA_WRITE,	   IBV_WR_RDMA_WRITE_WITH_IMM,	IBV_WR_RDMA_READ,
	IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD,
};

static unsigned int right_for(enum ibv_wr_opcode opcode)
{
	if (opcode == IBV_WR_RDMA_READ)
		return IBV_ACCESS_REMOTE_READ;
	if (opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		return IBV_ACCESS_REMOTE_WRITE;
	return IBV_ACCESS_REMOTE_ATOMIC;
}

static size_t length_for(enum ibv_wr_opcode opcode)
{
	return !is_send(opcode) && right_for(opcode) == IBV_ACCESS_REMOTE_ATOMIC ? 8 : REGION;
}

/* The ways in which a key and a range can fail to grant an access. */
enum flaw {
	WRONG_KEY,
	STALE_KEY,
	OTHER_DOMAIN,
	BEFORE_START,
	PAST_END,
	WRAPS_AROUND,
	NO_RIGHT,
	FLAWS
};

struct grant {
	uint8_t *data;
	uint64_t addr;
	uint32_t lkey, rkey;
};

static struct grant flawed_grant(struct endpoint *owner, enum flaw flaw, size_t length,
				 unsigned int right)
{
	struct ibv_pd *pd = flaw == OTHER_DOMAIN ? MUST(ibv_alloc_pd(owner->context)) : owner->pd;
	unsigned int access = FULL_ACCESS;
	if (flaw == NO_RIGHT)
		access = right == IBV_ACCESS_LOCAL_WRITE ? IBV_ACCESS_REMOTE_READ : access & ~right;
	struct buffer buffer = buffer_new(pd, REGION, access);
	struct grant grant = { buffer.data, (uintptr_t)buffer.data, buffer.mr->lkey,
			       buffer.mr->rkey };

	if (flaw == WRONG_KEY) {
		grant.lkey ^= 1;
		grant.rkey ^= 1;
	} else if (flaw == STALE_KEY) {
		CHECK_OK(ibv_dereg_mr(buffer.mr));
		MUST(ibv_reg_mr(pd, buffer.data, REGION, access));
	} else if (flaw == BEFORE_START) {
		grant.addr -= 8;
	} else if (flaw == PAST_END) {
		grant.addr += length == 8 ? REGION : 1;
	} else if (flaw == WRAPS_AROUND) {
		grant.addr = UINT64_MAX - 7;
	}
	return grant;
}

static void check_untouched(struct grant grant)
{
	CHECK_BLANK(grant.data - 64, 64 + REGION + 64);
}

/* The failed request gives its completion though unsignalled, and the next is flushed. */
static void check_requester_fails(struct endpoint *from, struct request request,
				  enum ibv_wc_status status)
{
	request.flags = 0;
	post(from, &request);
	request.wr_id++;
	post(from, &request);

	struct ibv_wc wc = EXPECT(from->send_cq, status);
	CHECK_EQ(wc.wr_id, SEND_ID);
	CHECK_EQ(wc.qp_num, from->qp->qp_num);
	CHECK_EQ(EXPECT(from->send_cq, IBV_WC_WR_FLUSH_ERR).wr_id, SEND_ID + 1);
	CHECK_STATE(from, IBV_QPS_ERR);
}

static void check_remote_flaw(enum ibv_wr_opcode opcode, enum flaw flaw)
{
	note("%s with flaw %d", opcode_name(opcode), flaw);
	struct pair pair = pair_of(IBV_QPT_RC);
	struct grant grant = flawed_grant(pair.b, flaw, length_for(opcode), right_for(opcode));
	struct request request = request_new(pair.a, opcode, length_for(opcode));
	request.remote_addr = grant.addr;
	request.rkey = grant.rkey;
	request.compare_add = 1;
	fill_pattern(pair.a->buffer.data, REGION, 1);
	post_recv(pair.b);

	check_requester_fails(pair.a, request, IBV_WC_REM_ACCESS_ERR);
	check_untouched(grant);
	CHECK_PATTERN(pair.a->buffer.data, REGION, 1);

	/* The error is reported in the receive if that was in use, and otherwise by an event. */
	enum ibv_wc_status status = next_completion(pair.b->recv_cq).status;
	if (opcode != IBV_WR_RDMA_WRITE_WITH_IMM || status != IBV_WC_LOC_ACCESS_ERR) {
		CHECK_EQ(status, IBV_WC_WR_FLUSH_ERR);
		CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_QP_ACCESS_ERR).element.qp ==
		      pair.b->qp);
	}
	CHECK_STATE(pair.b, IBV_QPS_ERR);
}

TEST(remote_key_domain_range_and_rights)
{
	FOR_EACH(opcode, ONE_SIDED)
		for (enum flaw flaw = 0; flaw < FLAWS; flaw++)
			check_remote_flaw(*opcode, flaw);
}

TEST(local_key_domain_range_and_rights)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
					       IBV_WR_ATOMIC_FETCH_AND_ADD };
	FOR_EACH(opcode, opcodes) {
		bool only_reads = *opcode == IBV_WR_SEND || *opcode == IBV_WR_RDMA_WRITE;
		/* Reading local memory takes no right. */
		for (enum flaw flaw = 0; flaw < (only_reads ? NO_RIGHT : FLAWS); flaw++) {
			note("%s with flaw %d", opcode_name(*opcode), flaw);
			struct pair pair = pair_of(IBV_QPT_RC);
			size_t length = length_for(*opcode);
			struct grant grant = flawed_grant(pair.a, flaw, length,
							  IBV_ACCESS_LOCAL_WRITE);
			struct request request = request_new(pair.a, *opcode, length);
			request.sge[0] = (struct ibv_sge){ grant.addr, length, grant.lkey };
			fill_pattern(pair.b->buffer.data, REGION, 1);
			post_recv(pair.b);

			check_requester_fails(pair.a, request, IBV_WC_LOC_PROT_ERR);
			check_untouched(grant);
			CHECK_PATTERN(pair.b->buffer.data, REGION, 1);
		}
	}
}

TEST(an_atomic_with_a_wrong_lkey_is_executed)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_ATOMIC_FETCH_AND_ADD,
					       IBV_WR_ATOMIC_CMP_AND_SWP };
	FOR_EACH(opcode, opcodes) {
		struct pair pair = pair_of(IBV_QPT_RC);
		uint64_t *word = (uint64_t *)pair.b->buffer.data;
		struct request request = request_new(pair.a, *opcode, 8);
		request.sge[0].lkey ^= 1;
		*word = request.compare_add = 5;
		request.swap = 10;
		COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
		CHECK_EQ(*word, 10);
		CHECK_BLANK(pair.a->buffer.data, 8);
		CHECK_STATE(pair.b, IBV_QPS_RTS);
	}
}

TEST(a_read_meets_its_rkey_before_its_lkey)
{
	const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_RU };
	const size_t lengths[] = { 8, 5000, 256 * KIB };
	FOR_EACH(type, types) {
		FOR_EACH(length, lengths) {
			note("%zu bytes on %s", *length, type_name(*type));
			struct options options = default_options(*type);
			options.buffer_size = *length;
			for (int wrong_rkey = 0; wrong_rkey <= 1; wrong_rkey++) {
				struct pair pair = pair_open(&options);
				fill_pattern(pair.b->buffer.data, *length, 1);
				struct request read = request_new(pair.a, IBV_WR_RDMA_READ, 4);
				read.sge[read.num_sge++] =
					buffer_sge(&pair.a->buffer, 4, *length - 4);
				read.sge[1].lkey ^= 1;
				read.rkey ^= wrong_rkey;
				COMPLETE(pair.a, &read,
					 wrong_rkey ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
				CHECK_BLANK(pair.a->buffer.data, *length);
			}
		}
	}
}

TEST(receive_key_domain_range_and_rights)
{
	for (enum flaw flaw = 0; flaw < FLAWS; flaw++) {
		note("flaw %d", flaw);
		struct pair pair = pair_of(IBV_QPT_RC);
		struct grant grant = flawed_grant(pair.b, flaw, REGION, IBV_ACCESS_LOCAL_WRITE);
		CHECK_OK(try_post_recv(pair.b, RECV_ID,
				       &(struct ibv_sge){ grant.addr, REGION, grant.lkey }, 1));
		fill_pattern(pair.a->buffer.data, REGION, 1);

		check_requester_fails(pair.a, request_new(pair.a, IBV_WR_SEND, REGION),
				      IBV_WC_REM_OP_ERR);
		CHECK_EQ(EXPECT(pair.b->recv_cq, IBV_WC_LOC_PROT_ERR).wr_id, RECV_ID);
		CHECK_STATE(pair.b, IBV_QPS_ERR);
		CHECK_BLANK(grant.data - 64, 64);
		CHECK_BLANK(grant.data + REGION, 64);
		if (flaw != PAST_END)
			check_untouched(grant);
	}
}

TEST(requests_before_the_failed_one_succeed)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct request good = request_new(pair.a, IBV_WR_RDMA_WRITE, REGION), bad = good;
	bad.sge[0].lkey ^= 1;
	fill_pattern(pair.a->buffer.data, REGION, 1);
	struct ibv_send_wr first = to_send_wr(pair.a, &good), second = to_send_wr(pair.a, &bad),
			   *refused;
	first.next = &second;
	CHECK_OK(ibv_post_send(pair.a->qp, &first, &refused));
	EXPECT_OK(pair.a->send_cq);
	EXPECT(pair.a->send_cq, IBV_WC_LOC_PROT_ERR);
	CHECK_PATTERN(pair.b->buffer.data, REGION, 1);
}

TEST(an_empty_transfer_needs_no_key)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	post_recv(pair.b);
	FOR_EACH(opcode, RDMA_OPCODES) {
		struct request request = request_new(pair.a, *opcode, 0);
		request.rkey = request.remote_addr = 0;
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	}
}

TEST(the_queue_pair_must_allow_the_operation)
{
	FOR_EACH(opcode, ONE_SIDED) {
		note("%s", opcode_name(*opcode));
		struct options options = default_options(IBV_QPT_RC);
		options.attr.qp_access_flags &= ~right_for(*opcode);
		struct pair pair = pair_open(&options);
		struct request request = request_new(pair.a, *opcode, length_for(*opcode));
		request.compare_add = 1;
		fill_pattern(pair.a->buffer.data, REGION, 1);
		post_recv(pair.b);

		check_requester_fails(pair.a, request, IBV_WC_REM_INV_REQ_ERR);
		CHECK_BLANK(pair.b->buffer.data, REGION);
		CHECK_STATE(pair.b, IBV_QPS_ERR);
	}
}

TEST(a_send_longer_than_its_receive)
{
	const size_t room[] = { 0, 100, 1024, REGION - 1 };
	FOR_EACH(length, room) {
		note("room for %zu bytes", *length);
		struct pair pair = pair_of(IBV_QPT_RC);
		post_recv_at(pair.b, 1, 0, *length);
		post_recv_at(pair.b, 2, 0, *length);
		fill_pattern(pair.a->buffer.data, REGION, 1);

		check_requester_fails(pair.a, request_new(pair.a, IBV_WR_SEND, REGION),
				      IBV_WC_REM_INV_REQ_ERR);
		CHECK_EQ(EXPECT(pair.b->recv_cq, IBV_WC_LOC_LEN_ERR).wr_id, 1);
		CHECK_EQ(EXPECT(pair.b->recv_cq, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
		CHECK_BLANK(pair.b->buffer.data + *length, REGION);
	}
}

TEST(a_message_longer_than_the_port_allows)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	uint64_t limit = port_attr(pair.a->context).max_msg_sz;
	size_t piece = limit / MAX_SGE + 1;
	/* Never touched, so it costs nothing. */
	void *memory = mmap(NULL, piece, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(memory != MAP_FAILED);
	struct ibv_mr *mr = MUST(ibv_reg_mr(pair.a->pd, memory, piece, 0));

	struct request request = request_new(pair.a, IBV_WR_SEND, 0);
	FOR_EACH(sge, request.sge)
		*sge = (struct ibv_sge){ (uintptr_t)memory, piece, mr->lkey };
	request.num_sge = MAX_SGE;
	check_requester_fails(pair.a, request, IBV_WC_LOC_LEN_ERR);
}

static struct pair pair_with_mtus(enum ibv_mtu requester, enum ibv_mtu responder)
{
	struct options options = default_options(IBV_QPT_RC);
	struct endpoint *a = endpoint_open(&options), *b = endpoint_open(&options);
	a->options.attr.path_mtu = requester;
	b->options.attr.path_mtu = responder;
	return pair_connect(a, b);
}

TEST(path_mtus_that_differ)
{
	const enum ibv_mtu mtus[][2] = { { IBV_MTU_1024, IBV_MTU_512 },
					 { IBV_MTU_512, IBV_MTU_1024 } };
	FOR_EACH(mtu, mtus) {
		note("from MTU %d to %d", (*mtu)[0], (*mtu)[1]);
		struct pair pair = pair_with_mtus((*mtu)[0], (*mtu)[1]);
		transfer(pair, IBV_WR_RDMA_WRITE, 512);
		check_requester_fails(pair.a, request_new(pair.a, IBV_WR_RDMA_WRITE, REGION),
				      IBV_WC_REM_INV_REQ_ERR);
		CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_QP_REQ_ERR).element.qp == pair.b->qp);
	}
}

TEST(uc_drops_a_refused_write_and_carries_on)
{
	for (enum flaw flaw = 0; flaw < FLAWS; flaw++) {
		note("flaw %d", flaw);
		struct pair pair = pair_of(IBV_QPT_UC);
		struct grant grant = flawed_grant(pair.b, flaw, REGION, IBV_ACCESS_REMOTE_WRITE);
		struct request request = request_new(pair.a, IBV_WR_RDMA_WRITE, REGION);
		request.remote_addr = grant.addr;
		request.rkey = grant.rkey;
		fill_pattern(pair.a->buffer.data, REGION, 1);
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);

		transfer(pair, IBV_WR_SEND, REGION);
		check_untouched(grant);
	}
}
