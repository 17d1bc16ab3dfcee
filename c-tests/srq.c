/* Shared receive queues: sharing, the limit, resizing, and queue pairs that fail. */
#include "support/work.h"

enum { DEPTH = 8 };

static struct pair pair_with_srq(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	options.use_srq = true;
	options.cap.max_recv_wr = DEPTH;
	return pair_open(&options);
}

static struct ibv_srq_attr query_srq(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;
	CHECK_OK(ibv_query_srq(srq, &attr));
	return attr;
}

static int set_limit(struct ibv_srq *srq, uint32_t limit)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = limit }, IBV_SRQ_LIMIT);
}

static int resize(struct ibv_srq *srq, uint32_t depth)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = depth }, IBV_SRQ_MAX_WR);
}

static void post_numbered(struct endpoint *to, int first, int end)
{
	for (int i = first; i < end; i++)
		post_recv_at(to, i, i * 200, 200);
}

/* Sends messages that must land in those receives. */
static void consume_numbered(struct pair pair, int first, int end)
{
	for (int i = first; i < end; i++) {
		fill_pattern(pair.a->buffer.data, 100, i);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, 100, IBV_WC_SUCCESS);
		struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);
		CHECK_EQ(wc.wr_id, i);
		CHECK_EQ(wc.qp_num, pair.b->qp->qp_num);
		CHECK_PATTERN(pair.b->buffer.data + i * 200 + payload_offset(pair.b), 100, i);
	}
}

TEST(queue_pairs_take_turns)
{
	FOR_EACH(type, ROCE_TYPES) {
		note("%s", type_name(*type));
		struct pair first = pair_with_srq(*type), second = pair_sibling(first);
		post_numbered(first.b, 0, DEPTH);
		for (int i = 0; i < DEPTH; i++)
			consume_numbered(i % 3 ? first : second, i, i + 1);
	}
}

TEST(long_messages_of_two_queue_pairs_do_not_mix)
{
	enum { LENGTH = 512 * KIB };
	struct options options = default_options(IBV_QPT_RC);
	options.use_srq = true;
	options.buffer_size = 2 * LENGTH;
	struct pair pairs[2] = { pair_open(&options) };
	pairs[1] = pair_sibling(pairs[0]);

	for (int i = 0; i < 2; i++) {
		post_recv_at(pairs[0].b, i, i * LENGTH, LENGTH);
		fill_pattern(pairs[0].a->buffer.data + i * LENGTH, LENGTH, pairs[i].b->qp->qp_num);
	}
	for (int i = 0; i < 2; i++) {
		struct request request = request_new(pairs[i].a, IBV_WR_SEND, LENGTH);
		request.sge[0].addr += i * LENGTH;
		post(pairs[i].a, &request);
	}
	for (int i = 0; i < 2; i++) {
		struct ibv_wc wc = EXPECT_OK(pairs[0].b->recv_cq);
		CHECK_PATTERN(pairs[0].b->buffer.data + wc.wr_id * LENGTH, LENGTH, wc.qp_num);
	}
}

TEST(an_empty_one_makes_the_sender_wait)
{
	struct pair pair = pair_with_srq(IBV_QPT_RC);
	post_new(pair.a, IBV_WR_SEND, 8);
	EXPECT_NOTHING(pair.a->send_cq);
	post_recv(pair.b);
	EXPECT_OK(pair.a->send_cq);
	EXPECT_OK(pair.b->recv_cq);
}

TEST(bad_posts)
{
	struct endpoint *b = pair_with_srq(IBV_QPT_RC).b;
	struct ibv_srq_attr attr = query_srq(b->srq);
	struct ibv_recv_wr wr = { 0 }, *bad;
	CHECK_EQ(ibv_post_recv(b->qp, &wr, &bad), EINVAL);
	struct ibv_sge sge[64] = { 0 };
	CHECK_EQ(try_post_recv(b, 0, sge, attr.max_sge + 1), EINVAL);
	post_numbered(b, 0, attr.max_wr);
	CHECK_EQ(try_post_recv(b, 0, NULL, 0), ENOMEM);
}

TEST(the_limit_fires_once)
{
	struct pair pair = pair_with_srq(IBV_QPT_RC);
	struct ibv_srq *srq = pair.b->srq;
	post_numbered(pair.b, 0, DEPTH);
	CHECK_EQ(set_limit(srq, query_srq(srq).max_wr + 1), EINVAL);
	CHECK_OK(set_limit(srq, 4));
	CHECK_EQ(query_srq(srq).srq_limit, 4);

	consume_numbered(pair, 0, DEPTH - 4);
	EXPECT_NO_EVENT(pair.b->context);
	consume_numbered(pair, DEPTH - 4, DEPTH - 3);
	CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
	CHECK_EQ(query_srq(srq).srq_limit, 0);
	consume_numbered(pair, DEPTH - 3, DEPTH - 2);
	EXPECT_NO_EVENT(pair.b->context);

	CHECK_OK(set_limit(srq, 2));
	consume_numbered(pair, DEPTH - 2, DEPTH - 1);
	EXPECT_EVENT(pair.b->context, IBV_EVENT_SRQ_LIMIT_REACHED);
}

TEST(resizing_keeps_the_receives)
{
	struct pair pair = pair_with_srq(IBV_QPT_RC);
	struct ibv_device_attr device = device_attr(pair.b->context).orig_attr;
	CHECK(device.device_cap_flags & IBV_DEVICE_SRQ_RESIZE);
	post_numbered(pair.b, 0, DEPTH);
	consume_numbered(pair, 0, 3);
	post_numbered(pair.b, DEPTH, DEPTH + 3);

	CHECK_OK(resize(pair.b->srq, 100));
	post_numbered(pair.b, DEPTH + 3, 103);
	CHECK_EQ(resize(pair.b->srq, 20), EINVAL);
	CHECK_EQ(resize(pair.b->srq, device.max_srq_wr + 1), EINVAL);
	CHECK(query_srq(pair.b->srq).max_wr >= 100);
	consume_numbered(pair, 3, 103);
}

static void expect_last_wqe_once(struct endpoint *endpoint)
{
	CHECK(EXPECT_EVENT(endpoint->context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp ==
	      endpoint->qp);
	CHECK_OK(set_state(endpoint->qp, IBV_QPS_ERR));
	EXPECT_NO_EVENT(endpoint->context);
}

TEST(last_wqe_reached_comes_once_and_leaves_the_receives)
{
	FOR_EACH(type, ROCE_TYPES) {
		note("%s", type_name(*type));
		struct pair first = pair_with_srq(*type), second = pair_sibling(first);
		post_numbered(first.b, 0, DEPTH);
		CHECK_OK(set_state(first.b->qp, IBV_QPS_ERR));
		expect_last_wqe_once(first.b);
		consume_numbered(second, 0, DEPTH);

		/* Each visit to the error state has its own. */
		CHECK_OK(set_state(first.b->qp, IBV_QPS_RESET));
		advance_to(first.b, IBV_QPS_RTS);
		CHECK_OK(set_state(first.b->qp, IBV_QPS_ERR));
		expect_last_wqe_once(first.b);
	}
}

TEST(last_wqe_reached_follows_a_failed_receive)
{
	struct pair pair = pair_with_srq(IBV_QPT_RC);
	post_numbered(pair.b, 0, 2);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 201, IBV_WC_REM_INV_REQ_ERR);
	expect_last_wqe_once(pair.a);
	expect_last_wqe_once(pair.b);
	CHECK_EQ(EXPECT(pair.b->recv_cq, IBV_WC_LOC_LEN_ERR).wr_id, 0);
	consume_numbered(pair_sibling(pair), 1, 2);
}

TEST(no_last_wqe_without_one)
{
	struct endpoint *b = pair_of(IBV_QPT_RC).b;
	CHECK_OK(set_state(b->qp, IBV_QPS_ERR));
	EXPECT_NO_EVENT(b->context);
}

TEST(the_extended_creation)
{
	struct options options = default_options(IBV_QPT_RC);
	struct pair plain = pair_open(&options);
	struct ibv_srq_init_attr_ex attr = {
		.attr = { .max_wr = DEPTH, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
		.srq_type = IBV_SRQT_BASIC,
		.pd = plain.b->pd,
	};
	plain.b->srq = MUST(ibv_create_srq_ex(plain.b->context, &attr));
	transfer(pair_sibling(plain), IBV_WR_SEND, 3000);

	attr.srq_type = IBV_SRQT_TM;
	CHECK_REFUSED(ibv_create_srq_ex(plain.b->context, &attr), EOPNOTSUPP);
}
