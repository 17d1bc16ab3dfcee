/* Fetch-and-add and compare-and-swap on RC, with atomic write and flush. */
#include <pthread.h>

#include "support/work.h"

static uint64_t *first_word(struct endpoint *endpoint)
{
	return (uint64_t *)endpoint->buffer.data;
}

/* Gives the value that the word had before. */
static uint64_t atomic(struct endpoint *from, enum ibv_wr_opcode opcode, uint64_t compare_add,
		       uint64_t swap)
{
	struct request request = request_new(from, opcode, 8);
	request.compare_add = compare_add;
	request.swap = swap;
	struct ibv_wc wc = COMPLETE(from, &request, IBV_WC_SUCCESS);
	CHECK_EQ(wc.opcode,
		 opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
	CHECK_EQ(wc.byte_len, 8);
	return *first_word(from);
}

TEST(values)
{
	FOR_EACH(api, APIS) {
		struct options options = default_options(IBV_QPT_RC);
		options.api = *api;
		struct pair pair = pair_open(&options);
		uint64_t *word = first_word(pair.b);

		*word = 0x01020304ffffffff;
		CHECK_EQ(atomic(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0), 0x01020304ffffffff);
		CHECK_EQ(*word, 0x0102030500000001);
		CHECK_EQ(atomic(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, UINT64_MAX, 0),
			 0x0102030500000001);
		CHECK_EQ(*word, 0x0102030500000000);

		CHECK_EQ(atomic(pair.a, IBV_WR_ATOMIC_CMP_AND_SWP, 0, 9), 0x0102030500000000);
		CHECK_EQ(*word, 0x0102030500000000);
		CHECK_EQ(atomic(pair.a, IBV_WR_ATOMIC_CMP_AND_SWP, *word, 0x1122334455667788),
			 0x0102030500000000);
		CHECK_EQ(*word, 0x1122334455667788);

		CHECK_BLANK(pair.a->buffer.data + 8, 64);
		CHECK_BLANK(pair.b->buffer.data + 8, 64);
	}
}

enum { ADDERS = 3, ADDITIONS = 300 };

static void *add_repeatedly(void *endpoint)
{
	for (int i = 0; i < ADDITIONS; i++)
		atomic(endpoint, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0);
	return NULL;
}

TEST(contending_queue_pairs_lose_no_addition)
{
	struct options options = default_options(IBV_QPT_RC);
	struct endpoint *target = endpoint_open(&options);
	*first_word(target) = 0;

	pthread_t threads[ADDERS];
	FOR_EACH(thread, threads) {
		struct pair pair = pair_connect(endpoint_open(&options), endpoint_sibling(target));
		CHECK_OK(pthread_create(thread, NULL, add_repeatedly, pair.a));
	}
	FOR_EACH(thread, threads)
		CHECK_OK(pthread_join(*thread, NULL));
	CHECK_EQ(*first_word(target), ADDERS * ADDITIONS);
}

TEST(more_are_queued_than_may_be_in_flight)
{
	enum { QUEUED = 40 };
	struct options options = default_options(IBV_QPT_RC);
	options.attr.max_rd_atomic = options.attr.max_dest_rd_atomic = 1;
	struct pair pair = pair_open(&options);
	*first_word(pair.b) = 0;
	for (int i = 0; i < QUEUED; i++) {
		struct request request = request_new(
			pair.a, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
		request.sge[0].addr += 8 * i;
		request.compare_add = 1;
		post(pair.a, &request);
	}
	for (int i = 0; i < QUEUED; i++) {
		EXPECT_OK(pair.a->send_cq);
		CHECK_EQ(first_word(pair.a)[i], (i + 1) / 2);
	}
}

TEST(a_misaligned_word_is_an_invalid_request)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct request request = request_new(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	request.remote_addr += 4;
	request.compare_add = 1;
	/* Soft-RoCE refuses the post; hardware lets the responder refuse. */
	int error = try_post(pair.a, &request);
	if (error)
		CHECK_EQ(error, EINVAL);
	else
		EXPECT(pair.a->send_cq, IBV_WC_REM_INV_REQ_ERR);
	CHECK_BLANK(pair.b->buffer.data, 16);
}

static struct pair placement_pair(void)
{
	struct options options = default_options(IBV_QPT_RC);
	options.api = BUILDERS;
	options.more_send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE | IBV_QP_EX_WITH_FLUSH;
	options.attr.qp_access_flags |= IBV_ACCESS_FLUSH_GLOBAL;
	return pair_open(&options);
}

static struct ibv_qp_ex *start_signalled(struct endpoint *from)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(from->qp));
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static void post_atomic_write(struct endpoint *from, const struct buffer *to, size_t offset)
{
	uint8_t value[8];
	fill_pattern(value, 8, 5);
	struct ibv_qp_ex *qp = start_signalled(from);
	ibv_wr_atomic_write(qp, to->mr->rkey, (uintptr_t)to->data + offset, value);
	CHECK_OK(ibv_wr_complete(qp));
}

TEST(atomic_write)
{
	struct pair pair = placement_pair();
	post_atomic_write(pair.a, &pair.b->buffer, 8);
	CHECK_EQ(EXPECT_OK(pair.a->send_cq).opcode, IBV_WC_ATOMIC_WRITE);
	CHECK_BLANK(pair.b->buffer.data, 8);
	CHECK_PATTERN(pair.b->buffer.data + 8, 8, 5);
	CHECK_BLANK(pair.b->buffer.data + 16, 8);
}

TEST(atomic_write_needs_no_room_for_inline_data)
{
	struct pair pair = placement_pair();
	pair.a->options.cap.max_send_sge = pair.a->options.cap.max_inline_data = 0;
	pair = pair_sibling(pair);
	CHECK_EQ(query_qp(pair.a->qp).cap.max_inline_data, 0);
	post_atomic_write(pair.a, &pair.b->buffer, 0);
	EXPECT_OK(pair.a->send_cq);
	CHECK_PATTERN(pair.b->buffer.data, 8, 5);
}

TEST(atomic_write_needs_the_right_to_write)
{
	struct pair pair = placement_pair();
	struct buffer target = buffer_new(pair.b->pd, 8, FULL_ACCESS & ~IBV_ACCESS_REMOTE_WRITE);
	post_atomic_write(pair.a, &target, 0);
	EXPECT(pair.a->send_cq, IBV_WC_REM_ACCESS_ERR);
	CHECK_BLANK(target.data, 8);
}

static void post_flush(struct endpoint *from, const struct buffer *to, size_t length, uint8_t level)
{
	struct ibv_qp_ex *qp = start_signalled(from);
	ibv_wr_flush(qp, to->mr->rkey, (uintptr_t)to->data, length, IBV_FLUSH_GLOBAL, level);
	CHECK_OK(ibv_wr_complete(qp));
}

TEST(flush_makes_earlier_writes_visible)
{
	enum { LENGTH = 20000 };
	struct pair pair = placement_pair();
	struct buffer target = buffer_new(pair.b->pd, LENGTH,
					  FULL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL);
	const uint8_t levels[] = { IBV_FLUSH_RANGE, IBV_FLUSH_MR };
	FOR_EACH(level, levels) {
		fill_pattern(pair.a->buffer.data, LENGTH, *level);
		struct request write = request_to(pair.a, IBV_WR_RDMA_WRITE, LENGTH, target.mr);
		write.flags = 0;
		post(pair.a, &write);
		post_flush(pair.a, &target, LENGTH, *level);
		CHECK_EQ(EXPECT_OK(pair.a->send_cq).opcode, IBV_WC_FLUSH);
		CHECK_PATTERN(target.data, LENGTH, *level);
	}
	post_flush(pair.a, &target, LENGTH + 1, IBV_FLUSH_RANGE);
	EXPECT(pair.a->send_cq, IBV_WC_REM_ACCESS_ERR);
}

TEST(flush_needs_its_own_right)
{
	struct pair pair = placement_pair();
	post_flush(pair.a, &pair.b->buffer, 8, IBV_FLUSH_RANGE);
	EXPECT(pair.a->send_cq, IBV_WC_REM_ACCESS_ERR);
}

TEST(a_flush_of_an_unknown_type_or_level)
{
	const uint8_t kinds[][2] = { { 0, IBV_FLUSH_RANGE },
				     { 0x11, IBV_FLUSH_RANGE },
				     { IBV_FLUSH_GLOBAL, 2 } };
	struct pair pair = placement_pair();
	FOR_EACH(kind, kinds) {
		struct ibv_qp_ex *qp = start_signalled(pair.a);
		ibv_wr_flush(qp, pair.a->peer.rkey, pair.a->peer.buffer, 8, (*kind)[0], (*kind)[1]);
		CHECK_EQ(ibv_wr_complete(qp), EINVAL);
	}
	transfer(pair, IBV_WR_SEND, 8);
}
