/* The habits of the programs that come with the Ultra Ethernet proposal. Both sides of those
 * allocate the same JobID and choose the same number, so these cases need two devices:
 *
 *     ferrule run --netdev 127.0.0.1,127.0.0.2 -- verbs-tests ru_habits
 */
#include <endian.h>
#include <string.h>

#include "support/child.h"
#include "support/job.h"
#include "support/outside.h"
#include "support/work.h"

enum { SERVER, CLIENT };
enum { JOB = 46, QPN = 0xf00a, RX_DEPTH = 500, ROUNDS = 200, SIZE = 4096, TABLE_INDEX = 3 };

/* The choices that the programs offer on their command lines. */
enum {
	BY_BUILDERS = 1 << 0,
	SMALL = 1 << 1,
	BY_INDEX = 1 << 2,
	DERIVED = 1 << 3,
	JOB_REGION = 1 << 4,
	CHOSEN_KEY = 1 << 5,
	ABSOLUTE_SERVER = 1 << 6,
	SMALL_MTU = 1 << 7,
	CUT_KEY = 1 << 8,
};

static int choices;
static size_t size;

/* Replaces the endpoint's queue pair with one as the programs make it, on a single CQ. */
static struct endpoint *open_side(int side, uint32_t send_depth, int attr_mask, uint64_t wc_flags)
{
	bool is_absolute = side == SERVER && choices & ABSOLUTE_SERVER;
	struct options options = default_options(IBV_QPT_RU);
	options.device = side;
	options.gid_index = 1;
	options.job_id = JOB + is_absolute;
	options.qpn = is_absolute ? QPN | IBV_QPN_UET_ABSOLUTE_ADDR_BIT : QPN;
	options.api = choices & BY_BUILDERS ? BUILDERS : POST_SEND;
	options.more_send_ops = IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM64;
	options.signal_all = true;
	options.cap = (struct ibv_qp_cap){ send_depth, RX_DEPTH, 1, 1, 0 };
	options.attr.port_num = PORT;
	if (choices & SMALL_MTU)
		options.attr.path_mtu = IBV_MTU_256;
	struct endpoint *self = endpoint_open(&options);
	CHECK_OK(ibv_destroy_qp(self->qp));

	struct ibv_cq_init_attr_ex cq_attr = { .cqe = RX_DEPTH + 1, .wc_flags = wc_flags };
	CHECK_OK(ibv_destroy_cq(self->send_cq));
	self->send_cq = ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(self->context, &cq_attr)));

	union ibv_gid gid = device_gid(self->context, 1);
	memcpy(&self->options.src_id, &gid.raw[12], 4);
	static struct ibv_qp_semantics empty;
	self->options.semantics = &empty;
	struct ibv_qp_init_attr_ex attr = qp_init_attr(self);
	attr.recv_cq = self->send_cq;
	attr.qp_attr_mask = attr_mask;
	self->qp = MUST(ibv_create_qp_ex(self->context, &attr));
	return self;
}

static void run_both_sides(void (*program)(int channel, int side), int chosen)
{
	note("choices %#x", chosen);
	choices = chosen;
	size = choices & SMALL ? 4 : SIZE;
	struct child client = child_start(program, CLIENT);
	program(client.channel, SERVER);
	child_join(client);
}

static void pingpong_send(struct endpoint *self, unsigned int flags)
{
	struct ibv_sge64 sge = { (uintptr_t)self->buffer.data, size, self->buffer.mr->lkey64 };
	if (choices & BY_BUILDERS) {
		/* The inline flag comes with an ordinary setter, and the data is set last. */
		struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(self->qp));
		ibv_wr_start(qp);
		qp->wr_id = SEND_ID;
		qp->wr_flags = flags;
		ibv_wr_send(qp);
		ibv_wr_set_ru_addr(qp, ibv_ah_to_ah_ex(self->ah), 0);
		ibv_wr_set_job_key(qp, self->job_key->jkey);
		ibv_wr_set_sge64_list(qp, 1, &sge);
		CHECK_OK(ibv_wr_complete(qp));
		return;
	}
	struct request request = request_new(self, IBV_WR_SEND, size);
	struct ibv_send_wr wr = to_send_wr(self, &request), *bad;
	wr.send_flags = flags | IBV_SEND_SGE64;
	wr.sg64_list = &sge;
	CHECK_OK(ibv_post_send(self->qp, &wr, &bad));
}

static void pingpong(int channel, int side)
{
	struct endpoint *self = open_side(side, 1, IBV_QP_PORT, 0);
	CHECK_OK(ibv_dereg_mr(self->buffer.mr));
	self->buffer = buffer_new(self->pd, SIZE, IBV_ACCESS_LOCAL_WRITE);
	unsigned int flags = query_qp(self->qp).cap.max_inline_data >= size ? IBV_SEND_INLINE : 0;

	/* One buffer backs every send and every receive. */
	struct ibv_sge64 sge = { (uintptr_t)self->buffer.data, size, self->buffer.mr->lkey64 };
	struct ibv_recv_wr64 receive = { RECV_ID, NULL, &sge, 1 }, *bad;
	for (int i = 0; i < RX_DEPTH; i++)
		CHECK_OK(ibv_post_recv64(self->qp, &receive, &bad));
	if (side == CLIENT)
		fill_pattern(self->buffer.data, size, 1);
	connect_over(channel, self);

	for (int sent = 0, ended = 0, received = 0; ended < ROUNDS || received < ROUNDS;) {
		if (sent == ended && sent < ROUNDS && sent < received + (side == CLIENT)) {
			pingpong_send(self, flags);
			sent++;
		}
		if (EXPECT_OK(self->send_cq).wr_id == SEND_ID) {
			ended++;
		} else {
			/* A send completes before the answer to it. */
			CHECK_EQ(ended, sent);
			received++;
		}
	}
	CHECK_PATTERN(self->buffer.data, size, 1);
	endpoint_close(self);
}

TEST(pingpong_habits)
{
	const int runs[] = { 0, BY_BUILDERS, SMALL, SMALL | BY_BUILDERS };
	FOR_EACH(run, runs)
		run_both_sides(pingpong, *run);
}

static void pingpong_with_one_offload(int channel, int side)
{
	use_setting("OFFLOAD", side == SERVER ? "on" : "off");
	pingpong(channel, side);
}

/* The server's bursts have each ACK behind its answer, and the client must turn them back. */
TEST(completions_keep_their_order_when_one_side_sends_bursts)
{
	run_both_sides(pingpong_with_one_offload, SMALL);
}

static struct ibv_mr *expose(struct endpoint *self)
{
	struct ibv_mr_init_attr attr = region_attr(self->buffer.data, SIZE);
	attr.access |= IBV_ACCESS_ZERO_BASED;
	if (choices & DERIVED) {
		attr.cur_mr = MUST(ibv_reg_mr_ex(self->pd, &attr));
		attr.comp_mask |= IBV_REG_MR_MASK_CUR_MR;
	}
	attr.comp_mask |= choices & JOB_REGION ? IBV_REG_MR_MASK_JKEY : 0;
	attr.comp_mask |= choices & CHOSEN_KEY ? IBV_REG_MR_MASK_RKEY : 0;
	attr.job_key = self->job_key;
	attr.rkey = 0x1234;
	struct ibv_mr *mr = MUST(ibv_reg_mr_ex(self->pd, &attr));

	const enum ibv_qp_state detour[] = { IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_RTS };
	FOR_EACH(state, detour)
		CHECK_OK(set_state(self->qp, *state));
	CHECK_OK(ibv_attach_mr(self->qp, mr));
	CHECK_OK(ibv_detach_mr(self->qp, mr));
	CHECK_OK(ibv_attach_mr(self->qp, mr));
	return mr;
}

static void rma_post(struct endpoint *self, enum ibv_wr_opcode opcode)
{
	struct request request = request_new(self, opcode, size);
	request.remote_addr = 0;
	if (choices & CUT_KEY)
		request.rkey = (uint32_t)request.rkey;
	request.addr_idx = TABLE_INDEX;
	request.ah = choices & BY_INDEX ? NULL : self->ah;
	if (!(choices & BY_BUILDERS)) {
		post(self, &request);
		return;
	}
	/* The id and flags are set before the batch starts, and the data first. */
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(self->qp));
	qp->wr_id = SEND_ID;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_start(qp);
	if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read64(qp, request.rkey, 0);
	else if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write64(qp, request.rkey, 0);
	else
		ibv_wr_rdma_write64_imm64(qp, request.rkey, 0, htobe64(IMMEDIATE));
	ibv_wr_set_sge64(qp, self->buffer.mr->lkey64, (uintptr_t)self->buffer.data, size);
	ibv_wr_set_ru_addr(qp, ibv_ah_to_ah_ex(request.ah), TABLE_INDEX);
	ibv_wr_set_job_key(qp, request.jkey);
	CHECK_OK(ibv_wr_complete(qp));
}

/* Completions must come in the order of the calls to this. */
static void rma_expect(struct endpoint *self, enum ibv_wc_opcode opcode)
{
	struct ibv_cq_ex *cq = start_poll(self->send_cq);
	CHECK_EQ(ibv_wc_read_opcode(cq), opcode);
	CHECK_EQ(ibv_wc_read_vendor_err(cq), 0);
	CHECK_EQ(ibv_wc_read_job_id(cq), JOB);
	uint32_t immediate = be32toh(ibv_wc_read_imm_data(cq));
	if (opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
		uint32_t src_id = ibv_wc_read_src_id(cq);
		CHECK_EQ(immediate, IMMEDIATE);
		CHECK_OK(memcmp(&src_id, &self->peer.gid.raw[12], 4));
	} else {
		CHECK_EQ(cq->wr_id, SEND_ID);
	}
	ibv_end_poll(cq);
}

static void rma_round(struct endpoint *self, int side, int round)
{
	uint8_t *data = self->buffer.data;
	if (side == CLIENT) {
		fill_blank(data, size);
		rma_post(self, IBV_WR_RDMA_READ);
		rma_expect(self, IBV_WC_RDMA_READ);
		CHECK_PATTERN(data, size, 2 * round);
		fill_pattern(data, size, 2 * round + 1);
		rma_post(self, IBV_WR_RDMA_WRITE);
		rma_expect(self, IBV_WC_RDMA_WRITE);
	} else {
		rma_expect(self, IBV_WC_RECV_RDMA_WITH_IMM);
		CHECK_PATTERN(data, size, 2 * round + 1);
		fill_pattern(data, size, 2 * round + 2);
	}
	rma_post(self, IBV_WR_RDMA_WRITE_WITH_IMM);
	rma_expect(self, IBV_WC_RDMA_WRITE);
	if (side == CLIENT) {
		rma_expect(self, IBV_WC_RECV_RDMA_WITH_IMM);
		CHECK_PATTERN(data, size, 2 * round + 2);
	}
}

/* No receive is posted, and qp_access_flags is never set. */
static void rma(int channel, int side)
{
	uint64_t fields = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_IMM |
			  IBV_WC_EX_WITH_IMM64 | IBV_WC_EX_WITH_JOB_ID | IBV_WC_EX_WITH_SRC_ID;
	struct endpoint *self = open_side(side, 500, IBV_QP_PATH_MTU, fields);
	CHECK_OK(ibv_dereg_mr(self->buffer.mr));
	self->buffer.mr = expose(self);
	fill_pattern(self->buffer.data, size, 0);
	connect_over(channel, self);

	struct ibv_ah_attr_ex entry;
	table_entry(&entry, self->peer.gid, self->peer.qpn);
	CHECK_OK(ibv_insert_addr(self->job, &entry, TABLE_INDEX));
	if (side == SERVER && choices & ABSOLUTE_SERVER)
		self->job_key =
			MUST(ibv_create_jkey(self->pd, MUST(job_alloc(self->context, JOB))));
	for (int round = 0; round < ROUNDS; round++)
		rma_round(self, side, round);
}

static void rma_in_a_process(int channel, int chosen)
{
	(void)channel;
	run_both_sides(rma, chosen);
}

TEST(rma_habits)
{
	const int runs[] = { 0,
			     BY_INDEX,
			     JOB_REGION,
			     CHOSEN_KEY,
			     DERIVED,
			     DERIVED | JOB_REGION,
			     DERIVED | CHOSEN_KEY,
			     ABSOLUTE_SERVER,
			     SMALL,
			     SMALL_MTU,
			     CUT_KEY };
	child_join(child_start(rma_in_a_process, 0));
	FOR_EACH(run, runs)
		child_join(child_start(rma_in_a_process, *run | BY_BUILDERS));
}

TEST(a_job_belongs_to_one_device)
{
	struct ibv_job *job = MUST(job_alloc(device_open(0), JOB)), *imported;
	struct ibv_context *other = device_open(1);
	int fd;
	CHECK_OK(ibv_export_job(job, &fd));
	CHECK_EQ(ibv_import_job(other, fd, &imported), EINVAL);
	CHECK_REFUSED(ibv_create_jkey(MUST(ibv_alloc_pd(other)), job), EINVAL);
}

/* The proposal's Python tests use one device, one shared job and the short form of IPv4. */
TEST(two_contexts_of_one_device)
{
	struct options options = default_options(IBV_QPT_RU);
	options.api = BUILDERS;
	options.src_id = 16;
	struct endpoint *sides[2];
	for (int i = 0; i < 2; i++) {
		options.qpn = relative_qpn(i, 24 + i);
		sides[i] = endpoint_open(&options);
	}
	for (int i = 0; i < 2; i++) {
		struct buffer *buffer = &sides[i]->buffer;
		*buffer = buffer_new(sides[i]->pd, 16 * KIB, FULL_ACCESS | IBV_ACCESS_ZERO_BASED);
		CHECK_OK(ibv_attach_mr(sides[i]->qp, buffer->mr));
	}
	struct address *peer = &sides[0]->peer;
	*peer = endpoint_address(sides[1]);
	peer->gid.raw[10] = peer->gid.raw[11] = peer->buffer = 0;
	struct ibv_ah_attr_ex entry;
	table_entry(&entry, peer->gid, peer->qpn);
	CHECK_OK(ibv_insert_addr(sides[1]->job, &entry, 0));

	FOR_EACH(opcode, DATA_OPCODES) {
		transfer((struct pair){ sides[0], sides[1] }, *opcode, 512);
		transfer((struct pair){ sides[0], sides[1] }, *opcode, 8192);
	}
}
