/* Awaits completions and events, and checks a whole transfer. */
#include <arpa/inet.h>
#include <inttypes.h>
#include <sched.h>

#include "work.h"

/* Yields, because a case may have more processes than the machine has cores. */
static bool is_patient(int64_t start)
{
	sched_yield();
	return now_ms() - start < PATIENCE_MS;
}

static bool await_completion(struct ibv_cq *cq, struct ibv_wc *wc)
{
	int count;
	for (int64_t start = now_ms(); (count = ibv_poll_cq(cq, 1, wc)) == 0 && is_patient(start);)
		continue;
	CHECK(count >= 0);
	return count;
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	CHECK(await_completion(cq, &wc));
	return wc;
}

struct ibv_wc next_completion_spinning(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	for (int64_t start = now_ms(); (count = ibv_poll_cq(cq, 1, &wc)) == 0;)
		CHECK(now_ms() - start < PATIENCE_MS);
	CHECK_EQ(count, 1);
	return wc;
}

struct ibv_wc next_completion_sleeping(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	for (int64_t start = now_ms(); (count = ibv_poll_cq(cq, 1, &wc)) == 0; sleep_ms(10))
		CHECK(now_ms() - start < 2 * PATIENCE_MS);
	CHECK_EQ(count, 1);
	return wc;
}

struct ibv_cq_ex *start_poll(struct ibv_cq *cq)
{
	struct ibv_cq_ex *extended = (struct ibv_cq_ex *)cq;
	struct ibv_poll_cq_attr attr = { 0 };
	int error;
	for (int64_t start = now_ms(); (error = ibv_start_poll(extended, &attr)) == ENOENT;)
		CHECK(is_patient(start));
	CHECK_OK(error);
	CHECK_EQ(extended->status, IBV_WC_SUCCESS);
	return extended;
}

struct ibv_wc expect(const char *file, int line, struct ibv_cq *cq, enum ibv_wc_status status)
{
	struct ibv_wc wc;
	if (!await_completion(cq, &wc))
		fail(file, line, "no completion, expected \"%s\"", ibv_wc_status_str(status));
	if (wc.status != status)
		fail(file, line, "request %#" PRIx64 " ended with \"%s\", not \"%s\"", wc.wr_id,
		     ibv_wc_status_str(wc.status), ibv_wc_status_str(status));
	return wc;
}

void expect_nothing(const char *file, int line, struct ibv_cq *cq)
{
	struct ibv_wc wc;
	sleep_ms(QUIET_MS);
	int count = ibv_poll_cq(cq, 1, &wc);
	CHECK(count >= 0);
	if (count)
		fail(file, line,
		     "request %#" PRIx64 " ended with \"%s\", and should not have ended", wc.wr_id,
		     ibv_wc_status_str(wc.status));
}

void skip_event(struct ibv_context *context)
{
	struct ibv_async_event event;
	CHECK(is_readable(context->async_fd, PATIENCE_MS));
	CHECK_OK(ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
}

struct ibv_async_event expect_event(const char *file, int line, struct ibv_context *context,
				    enum ibv_event_type type)
{
	if (!is_readable(context->async_fd, PATIENCE_MS))
		fail(file, line, "no event, expected \"%s\"", ibv_event_type_str(type));

	struct ibv_async_event event;
	CHECK_OK(ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	if (event.event_type != type)
		fail(file, line, "the event is \"%s\", not \"%s\"",
		     ibv_event_type_str(event.event_type), ibv_event_type_str(type));
	return event;
}

void await_write(const uint8_t *byte)
{
	uint8_t blank;
	fill_blank(&blank, 1);
	for (int64_t start = now_ms(); __atomic_load_n(byte, __ATOMIC_ACQUIRE) == blank;)
		CHECK(is_patient(start));
}

static void check_requester(struct endpoint *from, enum ibv_wr_opcode opcode, size_t length)
{
	struct ibv_wc wc = EXPECT_OK(from->send_cq);
	CHECK_EQ(wc.wr_id, SEND_ID);
	CHECK_EQ(wc.qp_num, from->qp->qp_num);
	if (opcode == IBV_WR_RDMA_READ) {
		CHECK_EQ(wc.opcode, IBV_WC_RDMA_READ);
		CHECK_EQ(wc.byte_len, length);
	} else if (is_send(opcode)) {
		CHECK_EQ(wc.opcode, IBV_WC_SEND);
	} else {
		CHECK_EQ(wc.opcode, IBV_WC_RDMA_WRITE);
	}
}

static struct ibv_wc check_responder(struct pair pair, enum ibv_wr_opcode opcode, size_t length)
{
	struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);
	bool is_datagram = pair.b->options.type == IBV_QPT_UD;
	CHECK_EQ(wc.qp_num, (pair.b->xrcd ? pair.b->recv_qp : pair.b->qp)->qp_num);
	CHECK_EQ(wc.opcode,
		 opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, payload_offset(pair.b) + length);
	CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), opcode != IBV_WR_SEND);
	if (opcode != IBV_WR_SEND)
		CHECK_EQ(ntohl(wc.imm_data), IMMEDIATE);
	if (is_datagram) {
		CHECK(wc.wc_flags & IBV_WC_GRH);
		CHECK_EQ(wc.src_qp, pair.a->qp->qp_num);
	}
	return wc;
}

void transfer_with(struct pair pair, enum ibv_wr_opcode opcode, size_t length, unsigned int flags)
{
	enum { MARGIN = 64 };
	static uint32_t seed;
	enum ibv_qp_type type = pair.a->options.type;
	bool is_read = opcode == IBV_WR_RDMA_READ;
	bool notifies = is_send(opcode) || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	/* Unless its semantics ask for that, RU spends no receive on a write with immediate. */
	bool takes_receive = type == IBV_QPT_RU ? is_send(opcode) : notifies;

	uint8_t *source = (is_read ? pair.b : pair.a)->buffer.data;
	uint8_t *destination = (is_read ? pair.a : pair.b)->buffer.data + payload_offset(pair.b);
	fill_pattern(source, length, ++seed);
	fill_blank(destination, length + MARGIN);

	if (takes_receive)
		post_recv_at(pair.b, RECV_ID, 0,
			     is_send(opcode) ? payload_offset(pair.b) + length : 0);
	struct request request = request_new(pair.a, opcode, length);
	request.flags |= flags;
	post(pair.a, &request);
	check_requester(pair.a, opcode, length);

	if (notifies) {
		struct ibv_wc wc = check_responder(pair, opcode, length);
		if (takes_receive)
			CHECK_EQ(wc.wr_id, RECV_ID);
	} else if (type == IBV_QPT_UC && length > 0) {
		/* The completion says only that the write has left. */
		await_write(&destination[length - 1]);
	}
	CHECK_PATTERN(destination, length, seed);
	CHECK_BLANK(destination + length, MARGIN);
	CHECK_PATTERN(source, length, seed);
}

void transfer(struct pair pair, enum ibv_wr_opcode opcode, size_t length)
{
	transfer_with(pair, opcode, length, 0);
}
