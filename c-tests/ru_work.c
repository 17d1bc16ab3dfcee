/* RU work requests and completions: wide keys and immediates, table indices, and failures. */
#include <endian.h>

#include "support/job.h"
#include "support/work.h"

enum { JOB = 42, LENGTH = 3000, SRC_ID = 0x7eadbeef };

static const uint64_t WIDE = 0xcacadeadbeef0102;

static struct options wide_options(void)
{
	struct options options = default_options(IBV_QPT_RU);
	options.api = BUILDERS;
	options.more_send_ops = IBV_QP_EX_WITH_SEND_WITH_IMM64 |
				IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM64 |
				IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM64;
	options.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_IMM64 | IBV_WC_EX_WITH_SRC_ID |
			   IBV_WC_EX_WITH_JOB_ID;
	options.src_id = SRC_ID;
	return options;
}

static struct pair wide_pair(void)
{
	struct options options = wide_options();
	return pair_open(&options);
}

static struct ibv_qp_ex *begin(struct endpoint *from)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(from->qp));
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static void address_and_finish(struct endpoint *from, struct ibv_qp_ex *qp)
{
	ibv_wr_set_ru_addr(qp, ibv_ah_to_ah_ex(from->ah), 0);
	ibv_wr_set_job_key(qp, from->job_key->jkey);
	CHECK_OK(ibv_wr_complete(qp));
	EXPECT_OK(from->send_cq);
}

static struct ibv_sge64 wide_sge(const struct endpoint *endpoint, size_t offset, size_t length)
{
	return (struct ibv_sge64){ (uintptr_t)endpoint->buffer.data + offset, length,
				   endpoint->buffer.mr->lkey64 };
}

TEST(wide_immediates)
{
	enum { SEND, WRITE_BY_NARROW_KEY, WRITE_BY_WIDE_KEY };
	struct pair pair = wide_pair();
	post_recv(pair.b);
	for (int form = SEND; form <= WRITE_BY_WIDE_KEY; form++) {
		note("form %d", form);
		fill_pattern(pair.a->buffer.data, LENGTH, form);
		struct ibv_qp_ex *qp = begin(pair.a);
		__be64 value = htobe64(WIDE + form);
		if (form == SEND)
			ibv_wr_send_imm64(qp, value);
		else if (form == WRITE_BY_NARROW_KEY)
			ibv_wr_rdma_write_imm64(qp, pair.b->buffer.mr->rkey, pair.a->peer.buffer,
						value);
		else
			ibv_wr_rdma_write64_imm64(qp, pair.b->buffer.mr->rkey64,
						  pair.a->peer.buffer, value);
		ibv_wr_set_sge64(qp, pair.a->buffer.mr->lkey64, (uintptr_t)pair.a->buffer.data,
				 LENGTH);
		address_and_finish(pair.a, qp);

		struct ibv_cq_ex *cq = start_poll(pair.b->recv_cq);
		CHECK_EQ(ibv_wc_read_opcode(cq),
			 form == SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
		CHECK(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM);
		CHECK_EQ(ibv_wc_read_imm64_data(cq), value);
		CHECK_EQ(be32toh(ibv_wc_read_imm_data(cq)), (uint32_t)(WIDE + form));
		CHECK_EQ(ibv_wc_read_byte_len(cq), LENGTH);
		ibv_end_poll(cq);
		CHECK_PATTERN(pair.b->buffer.data, LENGTH, form);
	}

	post_new(pair.a, IBV_WR_RDMA_WRITE_WITH_IMM, 0);
	CHECK_EQ(be64toh(ibv_wc_read_imm64_data(start_poll(pair.b->recv_cq))), IMMEDIATE);
}

TEST(wide_local_keys)
{
	struct pair pair = wide_pair();
	struct ibv_sge64 from[] = { wide_sge(pair.a, 0, 1), wide_sge(pair.a, 1, LENGTH - 1) };
	struct ibv_sge64 into[] = { wide_sge(pair.b, 0, 2000),
				    wide_sge(pair.b, 2000, LENGTH - 2000) };
	struct ibv_recv_wr64 second = { 2, NULL, into, 2 }, first = { 1, &second, into, 2 },
			     *bad_receive;
	CHECK_OK(ibv_post_recv64(pair.b->qp, &first, &bad_receive));

	fill_pattern(pair.a->buffer.data, LENGTH, 1);
	struct ibv_qp_ex *qp = begin(pair.a);
	ibv_wr_send(qp);
	ibv_wr_set_sge64_list(qp, 2, from);
	address_and_finish(pair.a, qp);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, 1);
	CHECK_PATTERN(pair.b->buffer.data, LENGTH, 1);

	fill_pattern(pair.a->buffer.data, LENGTH, 2);
	struct request request = request_new(pair.a, IBV_WR_SEND, 0);
	struct ibv_send_wr wr = to_send_wr(pair.a, &request), *bad_send;
	wr.send_flags |= IBV_SEND_SGE64;
	wr.sg64_list = from;
	wr.num_sge = 2;
	CHECK_OK(ibv_post_send(pair.a->qp, &wr, &bad_send));
	EXPECT_OK(pair.a->send_cq);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, 2);
	CHECK_PATTERN(pair.b->buffer.data, LENGTH, 2);

	/* All 64 bits count. */
	from[1].lkey64 ^= UINT64_C(1) << 40;
	CHECK_OK(ibv_post_send(pair.a->qp, &wr, &bad_send));
	EXPECT(pair.a->send_cq, IBV_WC_LOC_PROT_ERR);
}

TEST(bad_wide_receives)
{
	struct endpoint *endpoint = ru_open(JOB, ANY_QPN);
	struct ibv_sge64 sge[64] = { 0 };
	struct ibv_recv_wr64 wr = { .sg_list = sge,
				    .num_sge = endpoint->options.cap.max_recv_sge + 1 },
			     *bad;
	CHECK_EQ(ibv_post_recv64(endpoint->qp, &wr, &bad), EINVAL);
	CHECK(bad == &wr);
	wr.num_sge = 0;
	for (uint32_t i = 0; i < endpoint->options.cap.max_recv_wr; i++)
		CHECK_OK(ibv_post_recv64(endpoint->qp, &wr, &bad));
	CHECK_EQ(ibv_post_recv64(endpoint->qp, &wr, &bad), ENOMEM);
}

TEST(both_setters_are_mandatory)
{
	struct pair pair = wide_pair();
	post_recv(pair.b);
	for (int set_address = 0; set_address < 2; set_address++) {
		struct ibv_qp_ex *qp = begin(pair.a);
		ibv_wr_send(qp);
		ibv_wr_set_sge_list(qp, 0, NULL);
		if (set_address)
			ibv_wr_set_ru_addr(qp, ibv_ah_to_ah_ex(pair.a->ah), 0);
		else
			ibv_wr_set_job_key(qp, pair.a->job_key->jkey);
		CHECK_EQ(ibv_wr_complete(qp), EINVAL);
	}
	EXPECT_NOTHING(pair.b->recv_cq);
}

static void expect_job(struct ibv_cq *cq, uint32_t job_id)
{
	struct ibv_cq_ex *extended = start_poll(cq);
	CHECK_EQ(ibv_wc_read_job_id(extended), job_id);
	ibv_end_poll(extended);
}

TEST(an_absolute_server_answers_in_the_job_of_its_client)
{
	enum { CLIENT_JOB = 0xabcdef };
	struct options options = wide_options();
	options.qpn = absolute_qpn(1, 1);
	struct endpoint *server = endpoint_open(&options);
	options.qpn = relative_qpn(2, 1);
	options.job_id = CLIENT_JOB;
	struct endpoint *client = endpoint_open(&options);
	pair_connect(client, server);

	post_recv(server);
	post_new(client, IBV_WR_SEND, 8);
	expect_job(client->send_cq, CLIENT_JOB);
	struct ibv_cq_ex *cq = start_poll(server->recv_cq);
	CHECK_EQ(ibv_wc_read_job_id(cq), CLIENT_JOB);
	CHECK_EQ(ibv_wc_read_src_id(cq), SRC_ID);
	CHECK_EQ(ibv_wc_read_src_qp(cq), SRC_ID);
	ibv_end_poll(cq);

	post_recv(client);
	struct request answer = request_new(server, IBV_WR_SEND, 8);
	answer.jkey =
		MUST(ibv_create_jkey(server->pd, job_join(server->context, CLIENT_JOB, 0)))->jkey;
	post(server, &answer);
	expect_job(server->send_cq, CLIENT_JOB);
	expect_job(client->recv_cq, CLIENT_JOB);
}

TEST(an_index_is_looked_up_in_the_job_of_the_request)
{
	FOR_EACH(api, APIS) {
		struct options options = default_options(IBV_QPT_RU);
		options.api = *api;
		struct endpoint *from = endpoint_open(&options);
		for (int job_id = 1; job_id <= 2; job_id++) {
			struct endpoint *to = ru_open(10 * *api + job_id, ANY_QPN);
			struct ibv_ah_attr_ex entry;
			table_entry(&entry, device_gid(to->context, 0), to->qp->qp_num);
			CHECK_OK(ibv_insert_addr(to->job, &entry, 0));

			struct ibv_job *job = job_join(from->context, to->options.job_id, 0);
			from->job_key = MUST(ibv_create_jkey(from->pd, job));
			/* It has no address handle, so its requests name index 0. */
			from->peer = endpoint_address(to);
			FOR_EACH(opcode, DATA_OPCODES)
				transfer((struct pair){ from, to }, *opcode, LENGTH);
		}
	}
}

TEST(a_local_failure_ends_only_its_request)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	struct request good = request_new(pair.a, IBV_WR_RDMA_READ, LENGTH);
	struct {
		struct request request;
		enum ibv_wc_status status;
	} cases[] = {
		{ good, IBV_WC_LOC_PROT_ERR },	 { good, IBV_WC_LOC_PROT_ERR },
		{ good, IBV_WC_LOC_PROT_ERR },	 { good, IBV_WC_LOC_QP_OP_ERR },
		{ good, IBV_WC_LOC_QP_OP_ERR },	 { good, IBV_WC_LOC_ACCESS_ERR },
		{ good, IBV_WC_LOC_ACCESS_ERR },
	};
	cases[0].request.sge[0].lkey ^= 1;
	cases[1].request.sge[0].addr--;
	cases[2].request.sge[0].lkey =
		MUST(ibv_reg_mr(pair.a->pd, pair.a->buffer.data, LENGTH, 0))->lkey;
	cases[3].request.ah = cases[4].request.ah = NULL;
	cases[4].request.addr_idx = 1 << 20;
	cases[5].request.jkey = 0;
	cases[6].request.jkey =
		MUST(ibv_create_jkey(MUST(ibv_alloc_pd(pair.a->context)), pair.a->job))->jkey;

	FOR_EACH(c, cases) {
		note("case %td", c - cases);
		c->request.flags = 0;
		COMPLETE(pair.a, &c->request, c->status);
		CHECK_STATE(pair.a, IBV_QPS_RTS);
		transfer(pair, IBV_WR_RDMA_READ, LENGTH);
	}
}

TEST(an_unknown_number_is_an_invalid_request)
{
	struct pair pair = pair_connect(ru_open(JOB, relative_qpn(1, 1)),
					ru_open(JOB, relative_qpn(2, 1)));
	struct address good = pair.a->peer;
	const uint32_t unknown[] = { relative_qpn(2, 2), relative_qpn(3, 1), absolute_qpn(2, 1) };
	FOR_EACH(qpn, unknown) {
		struct address bad = good;
		bad.qpn = *qpn;
		endpoint_connect(pair.a, bad);
		FOR_EACH(opcode, DATA_OPCODES) {
			note("%s to %#x", opcode_name(*opcode), *qpn);
			COMPLETE_NEW(pair.a, *opcode, LENGTH, IBV_WC_REM_INV_REQ_ERR);
		}
	}
	endpoint_connect(pair.a, good);
	transfer(pair, IBV_WR_SEND, LENGTH);
}

TEST(a_receive_that_is_too_short_or_unwritable)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	fill_pattern(pair.a->buffer.data, LENGTH, 1);
	post_recv_at(pair.b, RECV_ID, 0, LENGTH - 1);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_REM_INV_REQ_ERR);
	EXPECT(pair.b->recv_cq, IBV_WC_LOC_LEN_ERR);
	CHECK_BLANK(pair.b->buffer.data + LENGTH - 1, 64);

	struct buffer read_only = buffer_new(pair.b->pd, LENGTH, 0);
	struct ibv_sge sge = buffer_sge(&read_only, 0, LENGTH);
	CHECK_OK(try_post_recv(pair.b, RECV_ID, &sge, 1));
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_REM_OP_ERR);
	EXPECT(pair.b->recv_cq, IBV_WC_LOC_PROT_ERR);
	CHECK_BLANK(read_only.data, LENGTH);

	transfer(pair, IBV_WR_SEND, LENGTH);
}

TEST(a_late_receive_gets_the_message_once)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	fill_pattern(pair.a->buffer.data, LENGTH, 1);
	post_new(pair.a, IBV_WR_SEND, LENGTH);
	sleep_ms(200);
	EXPECT_NOTHING(pair.a->send_cq);

	post_recv(pair.b);
	post_recv(pair.b);
	EXPECT_OK(pair.a->send_cq);
	EXPECT_OK(pair.b->recv_cq);
	CHECK_PATTERN(pair.b->buffer.data, LENGTH, 1);
	EXPECT_NOTHING(pair.b->recv_cq);
}

TEST(delivery_complete)
{
	struct options options = default_options(IBV_QPT_RU);
	options.buffer_size = 1 * MIB;
	FOR_EACH(api, APIS) {
		options.api = *api;
		struct pair pair = pair_open(&options);
		/* For a plain write, this compares the bytes as soon as the requester has its
		 * completion. */
		FOR_EACH(opcode, DATA_OPCODES)
			transfer_with(pair, *opcode, options.buffer_size,
				      IBV_SEND_DELIVERY_COMPLETE);
	}
}

/* The proposal's example passes rkey64 to these, cut to 32 bits. */
TEST(the_builders_with_narrow_remote_keys)
{
	struct pair pair = wide_pair();
	uint8_t *local = pair.a->buffer.data;
	const uint32_t keys[] = { pair.b->buffer.mr->rkey, pair.b->buffer.mr->rkey64 };
	FOR_EACH(rkey, keys) {
		fill_pattern(local, LENGTH, rkey - keys);
		struct ibv_qp_ex *qp = begin(pair.a);
		ibv_wr_rdma_write(qp, *rkey, pair.a->peer.buffer);
		ibv_wr_set_sge(qp, pair.a->buffer.mr->lkey, (uintptr_t)local, LENGTH);
		address_and_finish(pair.a, qp);

		fill_blank(local, LENGTH);
		qp = begin(pair.a);
		ibv_wr_rdma_read(qp, *rkey, pair.a->peer.buffer);
		ibv_wr_set_sge(qp, pair.a->buffer.mr->lkey, (uintptr_t)local, LENGTH);
		address_and_finish(pair.a, qp);
		CHECK_PATTERN(local, LENGTH, rkey - keys);
	}
}
