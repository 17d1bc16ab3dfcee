/* What RU queue pairs can promise, and that one which asks for a promise gets it. */
#include "support/job.h"
#include "support/work.h"

static struct ibv_qp_semantics strongest(void)
{
	struct ibv_qp_semantics semantics;
	CHECK_OK(ibv_query_qp_semantics(device_open(0), IBV_QPT_RU, PORT, 0, &semantics,
					sizeof(semantics)));
	return semantics;
}

static struct pair pair_with(struct ibv_qp_semantics *semantics)
{
	struct options options = default_options(IBV_QPT_RU);
	options.semantics = semantics;
	options.buffer_size = 4 * MIB;
	return pair_open(&options);
}

TEST(the_query)
{
	struct ibv_context *context = device_open(0);
	struct ibv_qp_semantics most = strongest();
	CHECK_EQ(most.comp_mask, 0x7f);
	CHECK_EQ(most.max_pdu, mtu_bytes(port_attr(context).active_mtu));
	CHECK_EQ(most.imm_data_size, IBV_IMM_DATA_SIZE_64);
	CHECK_EQ(most.usage_flags, IBV_QP_USAGE_IMM_DATA_RQ);

	CHECK_EQ(ibv_query_qp_semantics(context, IBV_QPT_RC, PORT, 0, &most, sizeof(most)),
		 EOPNOTSUPP);
	CHECK_EQ(ibv_query_qp_semantics(context, 99, PORT, 0, &most, sizeof(most)), EOPNOTSUPP);
	CHECK_EQ(ibv_query_qp_semantics(context, IBV_QPT_RU, PORT, 0, NULL, sizeof(most)), EINVAL);
	CHECK_EQ(ibv_query_qp_semantics(context, IBV_QPT_RU, PORT, 0, &most, sizeof(most) - 1),
		 EINVAL);
}

TEST(requests_that_are_granted)
{
	struct ibv_qp_semantics requests[] = {
		{ 0 },
		strongest(),
		{ .comp_mask = IBV_QP_SEMANTICS_MASK_IMM, .imm_data_size = IBV_IMM_DATA_SIZE_32 },
		{ .comp_mask = IBV_QP_SEMANTICS_MASK_IMM, .imm_data_size = IBV_IMM_DATA_SIZE_64 },
		{ .comp_mask = IBV_QP_SEMANTICS_MASK_PDU, .max_pdu = 512 },
		/* Fields without their mask bit are ignored. */
		{ .msg_order = UINT32_MAX,
		  .max_pdu = UINT32_MAX,
		  .imm_data_size = 255,
		  .usage_flags = 0xff },
	};
	FOR_EACH(request, requests) {
		note("request %td", request - requests);
		struct pair pair = pair_with(request);
		transfer(pair, IBV_WR_SEND_WITH_IMM, 5000);
		transfer(pair, IBV_WR_RDMA_READ, 5000);
		pair_close(pair);
	}
}

TEST(requests_that_are_refused)
{
	struct ibv_qp_semantics most = strongest();
	struct ibv_qp_semantics bad[] = { most, most, most, most, most, most,
					  most, most, most, most, most };
	bad[0].comp_mask |= 1 << 7;
	bad[1].msg_order |= 1 << 17;
	bad[2].max_rdma_raw_size++;
	bad[3].max_rdma_war_size++;
	bad[4].max_rdma_waw_size++;
	bad[5].max_rdma_raw_size = 0;
	bad[6].max_rdma_war_size = 0;
	bad[7].max_rdma_waw_size = 0;
	bad[8].max_pdu++;
	bad[9].imm_data_size = 128;
	bad[10].usage_flags |= 1 << 1;

	struct endpoint *endpoint = ru_open(1, ANY_QPN);
	endpoint->options.semantics = &most;
	FOR_EACH(request, bad) {
		note("request %td", request - bad);
		CHECK_BAD_QP(endpoint, qp_semantics, request, EINVAL);
	}
}

static struct pair ordered_pair(uint32_t order)
{
	static struct ibv_qp_semantics semantics;
	semantics = strongest();
	CHECK_EQ(semantics.msg_order & order, order);
	semantics.msg_order = order;
	semantics.usage_flags = 0;
	return pair_with(&semantics);
}

TEST(sends_stay_in_order_across_a_shortage_of_receives)
{
	enum { MESSAGES = 40, SLOT = 64 * KIB };
	struct pair pair = ordered_pair(IBV_ORDER_SAS);
	for (int i = 0; i < MESSAGES; i++) {
		struct request request = request_new(pair.a, IBV_WR_SEND, i % 2 ? 8 : SLOT);
		request.sge[0].addr += i * SLOT;
		fill_pattern(pair.a->buffer.data + i * SLOT, request.sge[0].length, i);
		post(pair.a, &request);
	}
	for (int i = 0; i < MESSAGES; i++) {
		for (int next = i; i % 10 == 0 && next < i + 10; next++)
			post_recv_at(pair.b, next, next * SLOT, SLOT);
		struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);
		CHECK_EQ(wc.wr_id, i);
		CHECK_EQ(wc.byte_len, i % 2 ? 8 : SLOT);
		CHECK_PATTERN(pair.b->buffer.data + i * SLOT, wc.byte_len, i);
	}
	for (int i = 0; i < MESSAGES; i++)
		EXPECT_OK(pair.a->send_cq);
}

/* An operation on the last bytes of the peer's first mebibyte. */
static void post_at_tail(struct endpoint *from, enum ibv_wr_opcode opcode, size_t local_offset)
{
	struct request request = request_new(from, opcode, 8);
	request.sge[0].addr += local_offset;
	request.remote_addr += MIB - 8;
	post(from, &request);
}

TEST(a_short_operation_does_not_overtake_a_long_one)
{
	struct pair pair = ordered_pair(IBV_ORDER_WAW | IBV_ORDER_RAW | IBV_ORDER_WAR);
	uint8_t *local = pair.a->buffer.data, *tail = pair.b->buffer.data + MIB - 8;
	fill_pattern(local, MIB, 1);
	fill_pattern(local + MIB, 8, 2);

	post_new(pair.a, IBV_WR_RDMA_WRITE, MIB);
	post_at_tail(pair.a, IBV_WR_RDMA_WRITE, MIB);
	post_at_tail(pair.a, IBV_WR_RDMA_READ, 2 * MIB);
	for (int i = 0; i < 3; i++)
		EXPECT_OK(pair.a->send_cq);
	CHECK_PATTERN(tail, 8, 2);
	CHECK_PATTERN(local + 2 * MIB, 8, 2);

	fill_pattern(pair.b->buffer.data, MIB, 3);
	post_new(pair.a, IBV_WR_RDMA_READ, MIB);
	post_at_tail(pair.a, IBV_WR_RDMA_WRITE, MIB);
	for (int i = 0; i < 2; i++)
		EXPECT_OK(pair.a->send_cq);
	CHECK_PATTERN(local, MIB, 3);
	CHECK_PATTERN(tail, 8, 2);
}

TEST(a_write_does_not_overtake_a_send_that_waits)
{
	struct pair pair = ordered_pair(IBV_ORDER_WAS | IBV_ORDER_RAS);
	fill_pattern(pair.a->buffer.data, 8, 1);
	post_new(pair.a, IBV_WR_SEND, 8);
	post_at_tail(pair.a, IBV_WR_RDMA_WRITE, 0);
	EXPECT_NOTHING(pair.a->send_cq);
	CHECK_BLANK(pair.b->buffer.data + MIB - 8, 8);

	post_recv(pair.b);
	EXPECT_OK(pair.a->send_cq);
	EXPECT_OK(pair.a->send_cq);
	CHECK_PATTERN(pair.b->buffer.data + MIB - 8, 8, 1);
}

TEST(immediate_data_takes_a_receive_only_on_request)
{
	struct pair pair = pair_with(NULL);
	post_recv_at(pair.b, 1, 0, 8);
	transfer(pair, IBV_WR_RDMA_WRITE_WITH_IMM, 3000);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, 1);

	pair = pair_with(&(struct ibv_qp_semantics){ .comp_mask = IBV_QP_SEMANTICS_MASK_USAGE,
						     .usage_flags = IBV_QP_USAGE_IMM_DATA_RQ });
	fill_pattern(pair.a->buffer.data, 3000, 1);
	post_new(pair.a, IBV_WR_RDMA_WRITE_WITH_IMM, 3000);
	EXPECT_NOTHING(pair.b->recv_cq);
	post_recv_at(pair.b, 2, 0, 0);
	struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);
	CHECK(wc.wr_id == 2 && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM);
	CHECK_PATTERN(pair.b->buffer.data, 3000, 1);
	EXPECT_OK(pair.a->send_cq);
}
