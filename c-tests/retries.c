/* Receiver-not-ready and transport retries on RC. Only lower bounds on time are checked. */
#include "support/work.h"

/* Encodings of min_rnr_timer, and a timeout of 4.096 us * 2^12. */
enum { RNR_10_US = 1, RNR_41_MS = 24, TIMEOUT_17_MS = 12 };

static const enum ibv_wr_opcode NEED_A_RECEIVE[] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
						     IBV_WR_RDMA_WRITE_WITH_IMM };

TEST(a_late_receive_gets_the_message_once)
{
	FOR_EACH(opcode, NEED_A_RECEIVE) {
		note("%s", opcode_name(*opcode));
		struct options options = default_options(IBV_QPT_RC);
		/* A retry count of 7 is endless: far more than seven tries fit in the pause. */
		options.attr.min_rnr_timer = RNR_10_US;
		struct pair pair = pair_open(&options);
		fill_pattern(pair.a->buffer.data, 5000, 1);
		post_new(pair.a, *opcode, 5000);
		EXPECT_NOTHING(pair.a->send_cq);

		post_recv(pair.b);
		post_recv(pair.b);
		EXPECT_OK(pair.a->send_cq);
		CHECK_EQ(EXPECT_OK(pair.b->recv_cq).byte_len, 5000);
		CHECK_PATTERN(pair.b->buffer.data, 5000, 1);
		EXPECT_NOTHING(pair.b->recv_cq);
	}
}

TEST(rnr_retries_run_out)
{
	for (int retries = 0; retries <= 2; retries++) {
		note("%d retries", retries);
		struct options options = default_options(IBV_QPT_RC);
		options.attr.min_rnr_timer = RNR_41_MS;
		options.attr.rnr_retry = retries;
		struct pair pair = pair_open(&options);

		int64_t start = now_ms();
		post_new(pair.a, NEED_A_RECEIVE[retries], 8);
		post_new(pair.a, IBV_WR_RDMA_READ, 8);
		EXPECT(pair.a->send_cq, IBV_WC_RNR_RETRY_EXC_ERR);
		CHECK(now_ms() - start >= 40 * retries);
		EXPECT(pair.a->send_cq, IBV_WC_WR_FLUSH_ERR);
		CHECK_STATE(pair.a, IBV_QPS_ERR);
		CHECK_STATE(pair.b, IBV_QPS_RTS);
	}
}

static struct pair impatient_pair(void)
{
	struct options options = default_options(IBV_QPT_RC);
	options.attr.timeout = TIMEOUT_17_MS;
	options.attr.retry_cnt = 2;
	return pair_open(&options);
}

static void check_retries_run_out(struct endpoint *from, enum ibv_wr_opcode opcode)
{
	int64_t start = now_ms();
	post_new(from, opcode, 8);
	post_new(from, opcode, 8);
	EXPECT(from->send_cq, IBV_WC_RETRY_EXC_ERR);
	CHECK(now_ms() - start >= 3 * 16);
	EXPECT(from->send_cq, IBV_WC_WR_FLUSH_ERR);
	CHECK_STATE(from, IBV_QPS_ERR);
}

TEST(a_peer_that_is_gone)
{
	FOR_EACH(opcode, DATA_OPCODES) {
		note("%s", opcode_name(*opcode));
		struct pair pair = impatient_pair();
		CHECK_OK(ibv_destroy_qp(pair.b->qp));
		check_retries_run_out(pair.a, *opcode);
	}
}

TEST(a_peer_that_is_not_in_a_receiving_state)
{
	const enum ibv_qp_state states[] = { IBV_QPS_RESET, IBV_QPS_ERR };
	FOR_EACH(state, states) {
		struct pair pair = impatient_pair();
		CHECK_OK(set_state(pair.b->qp, *state));
		fill_pattern(pair.a->buffer.data, 8, 1);
		check_retries_run_out(pair.a, IBV_WR_RDMA_WRITE);
		CHECK_BLANK(pair.b->buffer.data, 8);
	}
}

TEST(a_peer_that_connects_late)
{
	struct options options = default_options(IBV_QPT_RC);
	struct pair pair = { endpoint_open(&options), endpoint_open(&options) };
	endpoint_connect(pair.a, endpoint_address(pair.b));
	fill_pattern(pair.a->buffer.data, 5000, 1);
	post_new(pair.a, IBV_WR_RDMA_WRITE, 5000);
	EXPECT_NOTHING(pair.a->send_cq);

	endpoint_connect(pair.b, endpoint_address(pair.a));
	EXPECT_OK(pair.a->send_cq);
	CHECK_PATTERN(pair.b->buffer.data, 5000, 1);
}

TEST(a_psn_ahead_of_the_responder)
{
	struct pair pair = impatient_pair();
	CHECK_OK(set_state(pair.a->qp, IBV_QPS_RESET));
	pair.a->options.attr.sq_psn = 1000;
	endpoint_connect(pair.a, pair.a->peer);
	fill_pattern(pair.a->buffer.data, 8, 1);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, 8, IBV_WC_RETRY_EXC_ERR);
	CHECK_BLANK(pair.b->buffer.data, 8);
}

TEST(a_timeout_of_zero_waits_for_ever)
{
	struct options options = default_options(IBV_QPT_RC);
	options.attr.timeout = options.attr.retry_cnt = 0;
	struct pair pair = pair_open(&options);
	CHECK_OK(ibv_destroy_qp(pair.b->qp));
	post_new(pair.a, IBV_WR_SEND, 8);
	sleep_ms(100);
	EXPECT_NOTHING(pair.a->send_cq);
	CHECK_OK(set_state(pair.a->qp, IBV_QPS_ERR));
	EXPECT(pair.a->send_cq, IBV_WC_WR_FLUSH_ERR);
}
