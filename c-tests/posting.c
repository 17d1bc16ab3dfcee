/* What a post accepts and refuses, when a slot is free again, and batches of builders. */
#include "support/work.h"

static void for_each_type_and_api(void (*check)(struct options))
{
	FOR_EACH(type, ALL_TYPES) {
		FOR_EACH(api, APIS) {
			note("%s, API %d", type_name(*type), *api);
			struct options options = default_options(*type);
			options.api = *api;
			check(options);
		}
	}
}

static void check_send_overflow(struct options options)
{
	options.cap.max_send_wr = 4;
	struct pair pair = pair_open(&options);
	uint32_t depth = pair.a->options.cap.max_send_wr;
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	for (uint32_t i = 0; i < depth; i++) {
		post_recv(pair.b);
		post(pair.a, &request);
		EXPECT_OK(pair.b->recv_cq);
	}
	/* All have arrived, but as on hardware a slot is free only once its completion is read. */
	CHECK_EQ(try_post(pair.a, &request), ENOMEM);
	EXPECT_OK(pair.a->send_cq);
	post_recv(pair.b);
	post(pair.a, &request);
	CHECK_EQ(try_post(pair.a, &request), ENOMEM);
}

TEST(the_send_queue_overflows)
{
	for_each_type_and_api(check_send_overflow);
}

TEST(the_receive_queue_overflows)
{
	FOR_EACH(type, ALL_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		for (uint32_t i = 0; i < pair.b->options.cap.max_recv_wr; i++)
			post_recv(pair.b);
		CHECK_EQ(try_post_recv(pair.b, 0, NULL, 0), ENOMEM);
		post_new(pair.a, IBV_WR_SEND, 8);
		EXPECT_OK(pair.b->recv_cq);
		post_recv(pair.b);
	}
}

TEST(a_signalled_request_frees_the_unsignalled_before_it)
{
	FOR_EACH(type, CONNECTED_TYPES) {
		struct pair pair = pair_of(*type);
		uint32_t depth = pair.a->options.cap.max_send_wr;
		struct request request = request_new(pair.a, IBV_WR_RDMA_WRITE, 8);
		for (uint32_t i = 1; i <= 3 * depth; i++) {
			request.wr_id = i;
			request.flags = i % depth ? 0 : IBV_SEND_SIGNALED;
			post(pair.a, &request);
			if (request.flags)
				CHECK_EQ(EXPECT_OK(pair.a->send_cq).wr_id, i);
		}

		request.flags = 0;
		for (uint32_t i = 0; i < depth; i++)
			post(pair.a, &request);
		EXPECT_NOTHING(pair.a->send_cq);
		CHECK_EQ(try_post(pair.a, &request), ENOMEM);
	}
}

static void check_signal_all(struct options options)
{
	options.signal_all = true;
	struct pair pair = pair_open(&options);
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	request.flags = 0;
	post_recv(pair.b);
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
}

TEST(sq_sig_all)
{
	for_each_type_and_api(check_signal_all);
}

static void check_too_much(struct options options)
{
	options.cap.max_send_sge = options.cap.max_recv_sge = 2;
	struct pair pair = pair_open(&options);
	struct ibv_qp_cap cap = pair.a->options.cap;
	CHECK(cap.max_send_sge < MAX_SGE && cap.max_recv_sge < MAX_SGE);

	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	FOR_EACH(sge, request.sge)
		*sge = request.sge[0];
	request.num_sge = cap.max_send_sge + 1;
	CHECK_EQ(try_post(pair.a, &request), EINVAL);
	CHECK_EQ(try_post_recv(pair.a, 0, request.sge, cap.max_recv_sge + 1), EINVAL);
	CHECK_EQ(try_post_recv(pair.a, 0, request.sge, -1), EINVAL);

	request = request_new(pair.a, IBV_WR_SEND, cap.max_inline_data + 1);
	request.flags |= IBV_SEND_INLINE;
	CHECK_EQ(try_post(pair.a, &request), EINVAL);

	transfer(pair, IBV_WR_SEND, 100);
}

TEST(too_many_entries_or_inline_bytes)
{
	for_each_type_and_api(check_too_much);
}

TEST(opcodes_that_the_type_lacks)
{
	const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_RDMA_WRITE,	   IBV_WR_RDMA_WRITE_WITH_IMM,	IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD,
	};
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_of(*type);
		FOR_EACH(opcode, opcodes) {
			note("%s %s", type_name(*type), opcode_name(*opcode));
			struct request request = request_new(pair.a, *opcode, 8);
			if (!supports(*type, *opcode))
				CHECK_EQ(try_post(pair.a, &request),
					 *type == IBV_QPT_RU ? EOPNOTSUPP : EINVAL);
		}
		struct request request = request_new(pair.a, (enum ibv_wr_opcode)200, 8);
		CHECK(try_post(pair.a, &request) != 0);
		transfer(pair, IBV_WR_SEND, 8);
	}
}

TEST(a_chain_stops_at_the_first_bad_request)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	struct ibv_sge sge = buffer_sge(&pair.b->buffer, 0, 8);
	struct ibv_send_wr sends[3], *bad_send;
	struct ibv_recv_wr receives[3], *bad_receive;
	for (int i = 0; i < 3; i++) {
		sends[i] = to_send_wr(pair.a, &request);
		sends[i].wr_id = i;
		sends[i].next = i < 2 ? &sends[i + 1] : NULL;
		receives[i] = (struct ibv_recv_wr){ i, i < 2 ? &receives[i + 1] : NULL, &sge, 1 };
	}
	sends[1].num_sge = receives[1].num_sge = 1000;

	CHECK_EQ(ibv_post_recv(pair.b->qp, receives, &bad_receive), EINVAL);
	CHECK(bad_receive == &receives[1]);
	CHECK_EQ(ibv_post_send(pair.a->qp, sends, &bad_send), EINVAL);
	CHECK(bad_send == &sends[1]);
	CHECK_EQ(EXPECT_OK(pair.a->send_cq).wr_id, 0);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, 0);

	/* A flush shows that nothing else was queued. */
	CHECK_OK(set_state(pair.a->qp, IBV_QPS_ERR));
	CHECK_OK(set_state(pair.b->qp, IBV_QPS_ERR));
	EXPECT_NOTHING(pair.a->send_cq);
	EXPECT_NOTHING(pair.b->recv_cq);
}

TEST(posts_before_the_queue_pair_is_ready)
{
	struct options options = default_options(IBV_QPT_RC);
	struct endpoint *endpoint = endpoint_open(&options);
	endpoint->peer = endpoint_address(endpoint);
	struct request request = request_new(endpoint, IBV_WR_SEND, 8);

	CHECK_EQ(try_post_recv(endpoint, 0, NULL, 0), EINVAL);
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
		CHECK_EQ(try_post(endpoint, &request), EINVAL);
		advance_to(endpoint, next);
		post_recv_at(endpoint, next, 100, 8);
	}
	/* It is connected to itself. */
	COMPLETE(endpoint, &request, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(endpoint->recv_cq).wr_id, IBV_QPS_INIT);
}

static struct ibv_qp_ex *start_batch(struct endpoint *from, int count)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(from->qp));
	struct request request = request_new(from, IBV_WR_SEND, 8);
	ibv_wr_start(qp);
	for (int i = 0; i < count; i++) {
		request.wr_id = i;
		build(from, &request);
	}
	return qp;
}

TEST(a_batch_is_posted_whole_or_not_at_all)
{
	FOR_EACH(type, ALL_TYPES) {
		note("%s", type_name(*type));
		struct options options = default_options(*type);
		options.api = BUILDERS;
		struct pair pair = pair_open(&options);
		struct ibv_qp_cap cap = pair.a->options.cap;
		for (int i = 0; i < 3; i++)
			post_recv(pair.b);

		ibv_wr_abort(start_batch(pair.a, 2));
		CHECK_EQ(ibv_wr_complete(start_batch(pair.a, cap.max_send_wr + 1)), ENOMEM);
		struct ibv_qp_ex *qp = start_batch(pair.a, 2);
		struct request oversized = request_new(pair.a, IBV_WR_SEND,
						       cap.max_inline_data + 1);
		oversized.flags |= IBV_SEND_INLINE;
		build(pair.a, &oversized);
		CHECK_EQ(ibv_wr_complete(qp), EINVAL);
		CHECK_OK(ibv_wr_complete(start_batch(pair.a, 0)));
		EXPECT_NOTHING(pair.b->recv_cq);

		CHECK_OK(ibv_wr_complete(start_batch(pair.a, 3)));
		unsigned int ended = 0;
		for (int i = 0; i < 3; i++) {
			ended |= 1u << EXPECT_OK(pair.a->send_cq).wr_id;
			EXPECT_OK(pair.b->recv_cq);
		}
		CHECK_EQ(ended, 7);
	}
}

TEST(builders_exist_only_on_request)
{
	struct options options = default_options(IBV_QPT_UD);
	struct endpoint *endpoint = endpoint_open(&options);
	CHECK(ibv_qp_to_qp_ex(endpoint->qp) == NULL);

	struct ibv_qp_init_attr_ex attr = qp_init_attr(endpoint);
	attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	const uint64_t absent[] = { IBV_QP_EX_WITH_RDMA_READ, IBV_QP_EX_WITH_TSO,
				    UINT64_C(1) << 40 };
	FOR_EACH(ops, absent) {
		attr.send_ops_flags = *ops;
		CHECK_REFUSED(ibv_create_qp_ex(endpoint->context, &attr), EOPNOTSUPP);
	}
}

TEST(a_fence_waits_for_earlier_reads)
{
	enum { LENGTH = 256 * KIB };
	struct options options = default_options(IBV_QPT_RC);
	options.buffer_size = 2 * LENGTH;
	struct pair pair = pair_open(&options);
	fill_pattern(pair.b->buffer.data, LENGTH, 1);

	/* The write carries what the read fetches, so without the fence it would carry blanks. */
	struct request read = request_new(pair.a, IBV_WR_RDMA_READ, LENGTH);
	struct request write = request_new(pair.a, IBV_WR_RDMA_WRITE, LENGTH);
	write.flags |= IBV_SEND_FENCE;
	write.remote_addr += LENGTH;
	struct ibv_send_wr first = to_send_wr(pair.a, &read), second = to_send_wr(pair.a, &write),
			   *bad;
	first.next = &second;
	CHECK_OK(ibv_post_send(pair.a->qp, &first, &bad));
	EXPECT_OK(pair.a->send_cq);
	EXPECT_OK(pair.a->send_cq);
	CHECK_PATTERN(pair.b->buffer.data + LENGTH, LENGTH, 1);
}
