/* Completion queues: the extended interface, timestamps, resizing and overflow. */
#include <arpa/inet.h>
#include <time.h>

#include "support/work.h"

static struct pair extended_pair(enum ibv_qp_type type, uint64_t wc_flags)
{
	struct options options = default_options(type);
	options.wc_flags = wc_flags;
	return pair_open(&options);
}

TEST(extended_readers)
{
	FOR_EACH(type, ROCE_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = extended_pair(*type, IBV_WC_STANDARD_FLAGS);
		struct ibv_poll_cq_attr attr = { 0 };
		CHECK_EQ(ibv_start_poll((struct ibv_cq_ex *)pair.b->recv_cq, &attr), ENOENT);
		post_recv(pair.b);
		post_new(pair.a, IBV_WR_SEND_WITH_IMM, 100);

		struct ibv_cq_ex *cq = start_poll(pair.b->recv_cq);
		CHECK_EQ(cq->wr_id, RECV_ID);
		CHECK_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
		CHECK_EQ(ibv_wc_read_byte_len(cq), payload_offset(pair.b) + 100);
		CHECK_EQ(ibv_wc_read_qp_num(cq), pair.b->qp->qp_num);
		CHECK(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM);
		CHECK_EQ(ntohl(ibv_wc_read_imm_data(cq)), IMMEDIATE);
		CHECK_EQ(ibv_wc_read_vendor_err(cq), 0);
		CHECK_EQ(ibv_wc_read_slid(cq), 0);
		CHECK_EQ(ibv_wc_read_dlid_path_bits(cq), 0);
		if (*type == IBV_QPT_UD)
			CHECK_EQ(ibv_wc_read_src_qp(cq), pair.a->qp->qp_num);
		CHECK_EQ(ibv_next_poll(cq), ENOENT);
		ibv_end_poll(cq);

		cq = start_poll(pair.a->send_cq);
		CHECK_EQ(cq->wr_id, SEND_ID);
		CHECK_EQ(ibv_wc_read_opcode(cq), IBV_WC_SEND);
		ibv_end_poll(cq);
	}
}

/* Leaves `count` receive completions, numbered from `first`, in b's CQ. */
static void fill_receive_cq(struct pair pair, int first, int count)
{
	for (int i = first; i < first + count; i++) {
		post_recv_at(pair.b, i, 0, 8);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	}
}

TEST(both_interfaces_consume_one_sequence)
{
	struct pair pair = extended_pair(IBV_QPT_RC, IBV_WC_STANDARD_FLAGS);
	fill_receive_cq(pair, 0, 6);

	struct ibv_cq_ex *cq = start_poll(pair.b->recv_cq);
	CHECK_EQ(cq->wr_id, 0);
	CHECK_OK(ibv_next_poll(cq));
	CHECK_EQ(cq->wr_id, 1);
	/* Programs post from inside their polling loop. */
	post_recv(pair.b);
	ibv_end_poll(cq);

	struct ibv_wc wc[8];
	CHECK_EQ(ibv_poll_cq(pair.b->recv_cq, 0, wc), 0);
	CHECK_EQ(ibv_poll_cq(pair.b->recv_cq, 3, wc), 3);
	CHECK_EQ(ibv_poll_cq(pair.b->recv_cq, 5, wc + 3), 1);
	for (int i = 0; i < 4; i++)
		CHECK_EQ(wc[i].wr_id, 2 + i);
}

static uint64_t nanoseconds(struct timespec time)
{
	return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static uint64_t device_clock(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	CHECK_OK(ibv_query_rt_values_ex(context, &values));
	CHECK_EQ(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return nanoseconds(values.raw_clock);
}

static uint64_t wall_clock(void)
{
	struct timespec now;
	CHECK_OK(clock_gettime(CLOCK_REALTIME, &now));
	return nanoseconds(now);
}

TEST(timestamps_tell_when_work_ended)
{
	enum { SLACK_NS = 5000000 };
	struct pair pair = extended_pair(IBV_QPT_RC,
					 IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
						 IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
	struct ibv_device_attr_ex device = device_attr(pair.b->context);
	CHECK(device.completion_timestamp_mask && device.hca_core_clock);

	uint64_t wall_before = wall_clock(), before = device_clock(pair.b->context);
	fill_receive_cq(pair, 0, 1);
	uint64_t after = device_clock(pair.b->context), wall_after = wall_clock();
	sleep_ms(QUIET_MS);

	struct ibv_cq_ex *cq = start_poll(pair.b->recv_cq);
	uint64_t stamp = ibv_wc_read_completion_ts(cq),
		 wall = ibv_wc_read_completion_wallclock_ns(cq);
	ibv_end_poll(cq);
	CHECK(before <= stamp && stamp <= after);
	CHECK(wall_before - SLACK_NS <= wall && wall <= wall_after + SLACK_NS);

	/* hca_core_clock is in kHz. */
	CHECK((device_clock(pair.b->context) - after) / device.hca_core_clock >= QUIET_MS);
}

TEST(a_wall_clock_timestamp_never_moves_back)
{
	struct pair pair = extended_pair(IBV_QPT_RC, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
	fill_receive_cq(pair, 0, 1);
	struct ibv_cq_ex *cq = start_poll(pair.b->recv_cq);
	uint64_t last = 0;
	for (int i = 0; i < 1000; i++) {
		uint64_t wall = ibv_wc_read_completion_wallclock_ns(cq);
		CHECK(wall >= last);
		last = wall;
	}
}

static struct pair pair_with_small_cqs(void)
{
	struct options options = default_options(IBV_QPT_RC);
	options.cq_size = 4;
	return pair_open(&options);
}

TEST(resizing_keeps_the_entries)
{
	struct pair pair = pair_with_small_cqs();
	struct ibv_cq *cq = pair.b->recv_cq;
	fill_receive_cq(pair, 0, 3);
	CHECK_EQ(EXPECT_OK(cq).wr_id, 0);
	fill_receive_cq(pair, 3, 2);

	CHECK_OK(ibv_resize_cq(cq, 50));
	CHECK(cq->cqe >= 50);
	fill_receive_cq(pair, 5, 45);
	CHECK_EQ(ibv_resize_cq(cq, 10), EINVAL);
	CHECK_EQ(ibv_resize_cq(cq, device_attr(pair.b->context).orig_attr.max_cqe + 1), EINVAL);
	CHECK(cq->cqe >= 50);
	for (int i = 1; i < 45; i++)
		CHECK_EQ(EXPECT_OK(cq).wr_id, i);

	CHECK_OK(ibv_resize_cq(cq, 10));
	CHECK(cq->cqe >= 10 && cq->cqe < 50);
	for (int i = 45; i < 50; i++)
		CHECK_EQ(EXPECT_OK(cq).wr_id, i);
	EXPECT_NO_EVENT(pair.b->context);
}

TEST(overflow_is_an_event)
{
	struct pair pair = pair_with_small_cqs();
	fill_receive_cq(pair, 0, pair.b->recv_cq->cqe);
	EXPECT_NO_EVENT(pair.b->context);

	post_recv(pair.b);
	post_new(pair.a, IBV_WR_SEND, 8);
	CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_CQ_ERR).element.cq == pair.b->recv_cq);
	CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_QP_FATAL).element.qp == pair.b->qp);
	CHECK_STATE(pair.b, IBV_QPS_ERR);
	pair_close(pair);
}

TEST(one_queue_serves_many_queue_pairs)
{
	struct pair first = pair_of(IBV_QPT_RC), pairs[20];
	FOR_EACH(pair, pairs) {
		*pair = pair_sibling(first);
		fill_receive_cq(*pair, pair - pairs, 1);
	}
	FOR_EACH(pair, pairs) {
		struct ibv_wc wc = EXPECT_OK(first.b->recv_cq);
		CHECK_EQ(wc.wr_id, pair - pairs);
		CHECK_EQ(wc.qp_num, pair->b->qp->qp_num);
	}
}
