#include "exchange.h"

#include "job.h"

/* A buffer has what its owner gives, what it is sent, and what is read or written. */
enum { SENT_AT = EXCHANGE_LENGTH, MOVED_AT = 2 * EXCHANGE_LENGTH + GRH_SIZE };

const enum ibv_qp_type EXCHANGE_TYPES[] = { IBV_QPT_UD, IBV_QPT_RU, IBV_QPT_RC };

struct options exchange_options(enum ibv_qp_type type, int side)
{
	static int count;
	struct options options = default_options(type);
	options.buffer_size = MOVED_AT + EXCHANGE_LENGTH;
	options.job_id += side;
	options.qpn = absolute_qpn(2 * ++count + side, 1);
	return options;
}

static void meet(int channel)
{
	tell_done(channel);
	hear_done(channel);
}

void exchange_data(int channel, struct endpoint *self)
{
	bool is_datagram = self->options.type == IBV_QPT_UD;
	size_t length = EXCHANGE_LENGTH;
	if (is_datagram)
		length = mtu_bytes(port_attr(self->context).active_mtu);
	uint8_t *data = self->buffer.data;
	fill_blank(data, self->buffer.length);
	fill_pattern(data, length, self->qp->qp_num);
	post_recv_at(self, RECV_ID, SENT_AT, payload_offset(self) + length);
	meet(channel);
	COMPLETE_NEW(self, IBV_WR_SEND, length, IBV_WC_SUCCESS);
	EXPECT_OK(self->recv_cq);
	CHECK_PATTERN(data + SENT_AT + payload_offset(self), length, self->peer.qpn);
	if (is_datagram)
		return;

	struct request read = request_new(self, IBV_WR_RDMA_READ, length);
	read.sge[0].addr += MOVED_AT;
	COMPLETE(self, &read, IBV_WC_SUCCESS);
	CHECK_PATTERN(data + MOVED_AT, length, self->peer.qpn);
	fill_blank(data + MOVED_AT, length);
	meet(channel);

	struct request write = request_new(self, IBV_WR_RDMA_WRITE, length);
	write.remote_addr += MOVED_AT;
	COMPLETE(self, &write, IBV_WC_SUCCESS);
	meet(channel);
	CHECK_PATTERN(data + MOVED_AT, length, self->peer.qpn);
}
