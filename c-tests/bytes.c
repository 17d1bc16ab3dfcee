/* Every opcode on every queue pair type moves exactly the right bytes, through both APIs. */
#include <string.h>

#include "support/work.h"

static void note_transfer(struct pair pair, enum ibv_wr_opcode opcode, size_t length)
{
	const struct options *options = &pair.a->options;
	note("%s %s of %zu bytes by %s, MTU %zu", type_name(options->type), opcode_name(opcode),
	     length, options->api == BUILDERS ? "builders" : "ibv_post_send",
	     mtu_bytes(options->attr.path_mtu));
}

static void transfer_by_each_opcode(struct pair pair, size_t length)
{
	FOR_EACH(opcode, DATA_OPCODES) {
		if (supports(pair.a->options.type, *opcode)) {
			note_transfer(pair, *opcode, length);
			transfer(pair, *opcode, length);
		}
	}
}

static void check_sizes_around_the_mtu(struct options options)
{
	size_t mtu = mtu_bytes(options.attr.path_mtu);
	/* 1, 2 and 3 have each amount of padding; 3 MTUs have a first, a middle and a last packet.
	 */
	const size_t sizes[] = { 0, 1, 2, 3, mtu - 1, mtu, mtu + 1, 2 * mtu, 3 * mtu - 1 };
	struct pair pair = pair_open(&options);
	FOR_EACH(size, sizes)
		if (options.type != IBV_QPT_UD || *size <= mtu)
			transfer_by_each_opcode(pair, *size);
	pair_close(pair);
}

static void check_each_mtu(enum ibv_qp_type type)
{
	enum ibv_mtu active = port_attr(device_open(0)).active_mtu;
	struct options options = default_options(type);
	FOR_EACH(api, APIS) {
		options.api = *api;
		for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= active; mtu++) {
			options.attr.path_mtu = mtu;
			check_sizes_around_the_mtu(options);
		}
	}
}

static void check_eight_mebibytes(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	options.buffer_size = 8 * MIB;
	FOR_EACH(api, APIS) {
		options.api = *api;
		options.attr.path_mtu = *api == BUILDERS ? port_attr(device_open(0)).active_mtu :
							   IBV_MTU_1024;
		struct pair pair = pair_open(&options);
		transfer_by_each_opcode(pair, 8 * MIB);
		pair_close(pair);
	}
}

TEST(rc_around_each_mtu)
{
	check_each_mtu(IBV_QPT_RC);
}

TEST(uc_around_each_mtu)
{
	check_each_mtu(IBV_QPT_UC);
}

TEST(ud_up_to_the_mtu)
{
	check_each_mtu(IBV_QPT_UD);
}

TEST(ru_around_each_mtu)
{
	check_each_mtu(IBV_QPT_RU);
}

TEST(rc_eight_mebibytes)
{
	check_eight_mebibytes(IBV_QPT_RC);
}

TEST(uc_eight_mebibytes)
{
	check_eight_mebibytes(IBV_QPT_UC);
}

TEST(ru_eight_mebibytes)
{
	check_eight_mebibytes(IBV_QPT_RU);
}

TEST(through_a_shared_receive_queue)
{
	FOR_EACH(type, ROCE_TYPES) {
		struct options options = default_options(*type);
		options.use_srq = true;
		check_sizes_around_the_mtu(options);
	}
}

/* Runs `check` for each type, API and opcode. */
static void for_each_operation(void (*check)(struct pair, enum ibv_wr_opcode))
{
	FOR_EACH(type, ALL_TYPES) {
		FOR_EACH(api, APIS) {
			struct options options = default_options(*type);
			options.api = *api;
			FOR_EACH(opcode, DATA_OPCODES) {
				if (!supports(*type, *opcode))
					continue;
				struct pair pair = pair_open(&options);
				check(pair, *opcode);
				pair_close(pair);
			}
		}
	}
}

/* Waits until a request of `length` bytes has reached the start of b's buffer. */
static void await_arrival(struct pair pair, enum ibv_wr_opcode opcode, size_t length)
{
	EXPECT_OK(pair.a->send_cq);
	if (opcode == IBV_WR_RDMA_WRITE)
		await_write(&pair.b->buffer.data[length - 1]);
	else if (opcode != IBV_WR_RDMA_READ)
		CHECK_EQ(EXPECT_OK(pair.b->recv_cq).byte_len, payload_offset(pair.b) + length);
}

/* Inline data needs no key, and is copied before the post returns. */
static void check_inline(struct pair pair, enum ibv_wr_opcode opcode)
{
	if (opcode == IBV_WR_RDMA_READ)
		return;
	size_t limit = pair.a->options.cap.max_inline_data;
	CHECK(limit >= MAX_INLINE);
	note_transfer(pair, opcode, limit);
	transfer_with(pair, opcode, 0, IBV_SEND_INLINE);
	transfer_with(pair, opcode, 1, IBV_SEND_INLINE);

	uint8_t *unregistered = memory_new(limit);
	fill_pattern(unregistered, limit, 7);
	fill_blank(pair.b->buffer.data, pair.b->buffer.length);
	struct request request = request_new(pair.a, opcode, 0);
	request.flags |= IBV_SEND_INLINE;
	request.sge[0] = (struct ibv_sge){ (uintptr_t)unregistered, 5, 0 };
	request.sge[1] = (struct ibv_sge){ (uintptr_t)unregistered + 5, limit - 5, 0xbad };
	request.num_sge = 2;

	/* A reliable send that finds no receive goes again later, long after the scribbling. */
	enum ibv_qp_type type = pair.a->options.type;
	bool receive_late = is_send(opcode) && (type == IBV_QPT_RC || type == IBV_QPT_RU);
	if (!receive_late)
		post_recv(pair.b);
	post(pair.a, &request);
	fill_blank(unregistered, limit);
	if (receive_late) {
		sleep_ms(5);
		post_recv(pair.b);
	}
	await_arrival(pair, opcode, limit);
	CHECK_PATTERN(pair.b->buffer.data + payload_offset(pair.b), limit, 7);
}

TEST(inline_data)
{
	for_each_operation(check_inline);
}

/* Uneven pieces that straddle packets, in falling order of address, with gaps between them. */
static size_t make_pieces(struct endpoint *endpoint, struct ibv_sge sge[MAX_SGE])
{
	static const size_t large[MAX_SGE] = { 1, 1022, 2, 3000, 7, 1024, 4097, 13 };
	static const size_t small[MAX_SGE] = { 1, 30, 2, 500, 7, 64, 255, 13 };
	const size_t *lengths = endpoint->options.type == IBV_QPT_UD ? small : large;
	size_t total = 0;
	for (int i = 0; i < MAX_SGE; i++) {
		sge[i] = buffer_sge(&endpoint->buffer, (MAX_SGE - i) * 5001, lengths[i]);
		total += lengths[i];
	}
	return total;
}

static void scatter(const struct ibv_sge sge[MAX_SGE], const uint8_t *message)
{
	for (int i = 0; i < MAX_SGE; message += sge[i++].length)
		memcpy((void *)(uintptr_t)sge[i].addr, message, sge[i].length);
}

/* Also checks that the gaps are still blank. */
static uint8_t *gather(const struct ibv_sge sge[MAX_SGE], size_t total)
{
	uint8_t *message = memory_new(total), *end = message;
	for (int i = 0; i < MAX_SGE; i++) {
		const uint8_t *piece = (const uint8_t *)(uintptr_t)sge[i].addr;
		end = mempcpy(end, piece, sge[i].length);
		CHECK_BLANK(piece - 16, 16);
		CHECK_BLANK(piece + sge[i].length, 16);
	}
	return message;
}

static void check_requester_list(struct pair pair, enum ibv_wr_opcode opcode)
{
	struct request request = request_new(pair.a, opcode, 0);
	size_t total = make_pieces(pair.a, request.sge);
	request.num_sge = MAX_SGE;
	note_transfer(pair, opcode, total);

	if (opcode == IBV_WR_RDMA_READ) {
		fill_pattern(pair.b->buffer.data, total, 3);
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
		CHECK_PATTERN(gather(request.sge, total), total, 3);
		return;
	}
	uint8_t *message = memory_new(total);
	fill_pattern(message, total, 3);
	scatter(request.sge, message);
	post_recv(pair.b);
	post(pair.a, &request);
	await_arrival(pair, opcode, total);
	CHECK_PATTERN(pair.b->buffer.data + payload_offset(pair.b), total, 3);
}

TEST(lists_at_the_requester)
{
	for_each_operation(check_requester_list);
}

static void check_responder_list(struct pair pair, enum ibv_wr_opcode opcode)
{
	if (!is_send(opcode))
		return;
	struct ibv_sge sge[MAX_SGE];
	size_t total = make_pieces(pair.b, sge), length = total - payload_offset(pair.b);
	note_transfer(pair, opcode, length);
	CHECK_OK(try_post_recv(pair.b, RECV_ID, sge, MAX_SGE));
	fill_pattern(pair.a->buffer.data, length, 4);
	post_new(pair.a, opcode, length);
	await_arrival(pair, opcode, length);
	CHECK_PATTERN(gather(sge, total) + payload_offset(pair.b), length, 4);
}

TEST(lists_at_the_responder)
{
	for_each_operation(check_responder_list);
}

TEST(a_full_queue_arrives_in_order)
{
	enum { MESSAGES = 64, SLOT = 1000 };
	FOR_EACH(type, ROCE_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		struct request requests[MESSAGES];
		struct ibv_send_wr chain[MESSAGES], *bad;
		for (int i = 0; i < MESSAGES; i++) {
			post_recv_at(pair.b, i, i * SLOT, SLOT);
			fill_pattern(pair.a->buffer.data + i * SLOT, 800 + i, i);
			requests[i] = request_new(pair.a, IBV_WR_SEND, 800 + i);
			requests[i].wr_id = i;
			requests[i].sge[0].addr += i * SLOT;
			chain[i] = to_send_wr(pair.a, &requests[i]);
			chain[i].next = i + 1 < MESSAGES ? &chain[i + 1] : NULL;
		}
		CHECK_OK(ibv_post_send(pair.a->qp, chain, &bad));
		for (int i = 0; i < MESSAGES; i++) {
			CHECK_EQ(EXPECT_OK(pair.a->send_cq).wr_id, i);
			CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, i);
			CHECK_PATTERN(pair.b->buffer.data + i * SLOT + payload_offset(pair.b),
				      requests[i].sge[0].length, i);
		}
	}
}

TEST(both_directions_at_once)
{
	enum { HALF = 2 * MIB };
	const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_RU };
	FOR_EACH(type, types) {
		note("%s", type_name(*type));
		struct options options = default_options(*type);
		options.buffer_size = 3 * HALF;
		struct pair pair = pair_open(&options);
		struct endpoint *sides[] = { pair.a, pair.b };
		for (int i = 0; i < 2; i++)
			fill_pattern(sides[i]->buffer.data, HALF, i);
		FOR_EACH(side, sides) {
			struct request write = request_new(*side, IBV_WR_RDMA_WRITE, HALF);
			struct request read = request_new(*side, IBV_WR_RDMA_READ, HALF);
			write.remote_addr += HALF;
			read.sge[0].addr += 2 * HALF;
			post(*side, &read);
			post(*side, &write);
		}
		FOR_EACH(side, sides) {
			EXPECT_OK((*side)->send_cq);
			EXPECT_OK((*side)->send_cq);
		}
		for (int i = 0; i < 2; i++) {
			CHECK_PATTERN(sides[i]->buffer.data + HALF, HALF, !i);
			CHECK_PATTERN(sides[i]->buffer.data + 2 * HALF, HALF, !i);
		}
	}
}
