/* Seeded random programs that print all that they can observe: completions, events, states and
 * memory. The output must be the same whichever path carries the traffic.
 *
 * Each program is a few batches of requests in one direction. It keeps to what has only one right
 * outcome: a faulty request ends its batch, and whatever follows a read is fenced. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "support/outside.h"
#include "support/work.h"

enum { PROGRAMS = 400, BATCHES = 4, BATCH = 4, FIRST_PSN = 0xffff80 };

/* A buffer has one area of each kind, and an area has a cell for each request of a batch. */
enum area { LOCAL, REMOTE, RECEIVES, AREAS };

enum fault { NONE, LKEY, RKEY, RANGE, RIGHTS, RECEIVE_KEY, SHORT_RECEIVE, NO_RECEIVE, SRQ, FAULTS };

struct program {
	unsigned int random;
	enum ibv_qp_type type;
	size_t cell;
	bool is_misconnected;
	bool is_on_demand; /* then a wrong range or local key is a hole instead */
	uint64_t next_id;
	struct endpoint *from, *to;
	struct ibv_mr *forbidden; /* all of the target's buffer, without rights */
};

static size_t below(struct program *p, size_t limit)
{
	return rand_r(&p->random) % limit;
}

static bool one_in(struct program *p, size_t count)
{
	return below(p, count) == 0;
}

static bool is_reliable(const struct program *p)
{
	return is_like_rc(p->type) || p->type == IBV_QPT_RU;
}

static size_t cell_at(const struct program *p, enum area area, size_t index)
{
	return (area * BATCH + index) * p->cell;
}

/* Often beside a length at which the path changes. On UC and UD, empty sends end a batch. */
static size_t choose_length(struct program *p)
{
	static const size_t edges[] = { 1, 16, 80, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, MIB };
	size_t length = one_in(p, 3) ? below(p, p->cell)
				     : edges[below(p, COUNT(edges))] + below(p, 3) - 1;
	length %= p->type == IBV_QPT_UD ? 4 * KIB : p->cell - GRH_SIZE;
	return length + (length == 0 && !is_reliable(p));
}

/* Cuts part of a buffer into pieces, and turns their order round. */
static int scatter(struct program *p, const struct buffer *buffer, size_t at, size_t length,
		   struct ibv_sge *sge)
{
	int count = 0;
	for (int more = one_in(p, 3) ? below(p, MAX_SGE) : 0; length > 0; more--) {
		size_t part = more > 0 ? 1 + below(p, length) : length;
		length -= part;
		sge[count++] = buffer_sge(buffer, at + length, part);
	}
	return count;
}

static void spoil(const struct program *p, const struct endpoint *owner, struct ibv_sge *sge,
		  uint32_t wrong_key)
{
	if (p->is_on_demand)
		sge->addr = (uintptr_t)owner->buffer.data + owner->buffer.length;
	else
		sge->lkey = wrong_key;
}

static void post_receive(struct program *p, size_t index, size_t length, enum fault fault)
{
	struct ibv_sge sge[MAX_SGE];
	size_t room = fault == SHORT_RECEIVE ? below(p, length + 1) : p->cell - GRH_SIZE;
	size_t at = cell_at(p, RECEIVES, index);
	int count = 1;
	if (p->type == IBV_QPT_UD)
		sge[0] = buffer_sge(&p->to->buffer, at, GRH_SIZE + room);
	else
		count = scatter(p, &p->to->buffer, at, room, sge);
	if (fault == RECEIVE_KEY && count > 0)
		spoil(p, p->to, &sge[below(p, count)], p->forbidden->lkey);
	/* The id says where the receive is. */
	if (fault != NO_RECEIVE || !is_like_rc(p->type))
		printf("receive: %d\n", try_post_recv(p->to, at, sge, count));
}

static enum ibv_wr_opcode choose_opcode(struct program *p, size_t index)
{
	if (is_like_rc(p->type) && one_in(p, 8))
		return one_in(p, 2) ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
	for (;;) {
		enum ibv_wr_opcode opcode = DATA_OPCODES[below(p, COUNT(DATA_OPCODES))];
		/* RU has no order, so two sends could take each other's receives. */
		if (supports(p->type, opcode) &&
		    !(p->type == IBV_QPT_RU && index > 0 && is_send(opcode)))
			return opcode;
	}
}

/* Makes the batch's next request, and posts the receive for it. */
static struct request prepare(struct program *p, size_t index, enum fault fault)
{
	enum ibv_wr_opcode opcode = choose_opcode(p, index);
	bool is_atomic = opcode > IBV_WR_RDMA_READ;
	size_t length = is_atomic ? 8 : choose_length(p);

	struct request request = request_new(p->from, opcode, length);
	request.wr_id = p->next_id++;
	request.compare_add = request.swap = p->random;
	request.sge[0] = buffer_sge(&p->from->buffer, cell_at(p, LOCAL, index), length);
	if (!is_atomic)
		request.num_sge = scatter(p, &p->from->buffer, cell_at(p, LOCAL, index), length,
					  request.sge);
	request.remote_addr += cell_at(p, REMOTE, p->type == IBV_QPT_RU ? index : below(p, 2));
	request.remote_addr += below(p, p->cell - length) & (is_atomic && fault != RANGE ? ~7 : ~0);
	if (length <= MAX_INLINE && opcode < IBV_WR_RDMA_READ && fault != LKEY && one_in(p, 2))
		request.flags |= IBV_SEND_INLINE;

	if (fault == LKEY && request.num_sge > 0)
		spoil(p, p->from, &request.sge[below(p, request.num_sge)], ~0);
	if (fault == RKEY)
		request.rkey = ~request.rkey & UINT32_MAX;
	/* A hole that lies further in lets some of a write be stored. */
	if (fault == RANGE && !is_atomic)
		request.remote_addr = p->from->peer.buffer + p->to->buffer.length -
				      below(p, length < MIB ? length + 1 : MIB);
	if (fault == SRQ)
		request.srqn ^= 2;
	if (fault == RIGHTS)
		request.rkey = remote_key(p->type, p->forbidden);

	printf("request %" PRIu64 ": %s of %zu bytes in %d pieces, fault %d\n", request.wr_id,
	       opcode_name(opcode), length, request.num_sge, fault);
	if (is_send(opcode) || (opcode == IBV_WR_RDMA_WRITE_WITH_IMM && p->type != IBV_QPT_RU))
		post_receive(p, index, length, fault);
	return request;
}

struct completions {
	struct ibv_wc all[64];
	size_t count;
};

static const struct ibv_wc *add(struct completions *list, struct ibv_wc wc)
{
	CHECK(list->count < COUNT(list->all));
	/* Nothing else is defined after an error. */
	if (wc.status != IBV_WC_SUCCESS)
		wc = (struct ibv_wc){ .wr_id = wc.wr_id, .status = wc.status };
	list->all[list->count] = wc;
	return &list->all[list->count++];
}

static int by_id_and_length(const void *left, const void *right)
{
	const struct ibv_wc *a = left, *b = right;
	int64_t difference = a->wr_id - b->wr_id;
	return difference ? difference : (int)(a->byte_len - b->byte_len);
}

static void print_completions(struct program *p, struct ibv_cq *cq, struct completions *list)
{
	for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc) == 1;)
		add(list, wc);
	if (p->type == IBV_QPT_RU)
		qsort(list->all, list->count, sizeof(list->all[0]), by_id_and_length);
	for (const struct ibv_wc *wc = list->all; wc < list->all + list->count; wc++)
		printf("completion %" PRIu64 ": %s, opcode %d, %u bytes, flags %#x, "
		       "immediate %#x\n",
		       wc->wr_id, ibv_wc_status_str(wc->status), wc->opcode, wc->byte_len,
		       wc->wc_flags, wc->wc_flags & IBV_WC_WITH_IMM ? wc->imm_data : 0);
}

static void print_endpoint(struct program *p, struct endpoint *end, struct completions *sends,
			   struct completions *receives)
{
	printf("states %d and %d\n", query_qp(end->qp).qp_state, query_qp(end->recv_qp).qp_state);
	print_completions(p, end->send_cq, sends);
	print_completions(p, end->recv_cq, receives);
	for (struct ibv_async_event event; is_readable(end->context->async_fd, 0);) {
		CHECK_OK(ibv_get_async_event(end->context, &event));
		printf("event: %s\n", ibv_event_type_str(event.event_type));
		ibv_ack_async_event(&event);
	}
	/* The IP header in a GRH has an id and a checksum, which may differ. */
	for (size_t i = 0; p->type == IBV_QPT_UD && i < BATCH; i++)
		memset(end->buffer.data + cell_at(p, RECEIVES, i), 0, GRH_SIZE);
	for (enum area area = LOCAL; area < AREAS; area++) {
		const uint64_t *words = (uint64_t *)(end->buffer.data + cell_at(p, area, 0));
		uint64_t hash = 0;
		for (size_t i = 0; i < BATCH * p->cell / 8; i++)
			hash = (hash ^ hash >> 32 ^ words[i]) * 0x9e3779b97f4a7c15;
		printf("memory %d: %016" PRIx64 "\n", area, hash);
	}
}

/* Returns whether it was posted. */
static bool post_and_print(struct program *p, const struct request *request)
{
	int error = try_post(p->from, request);
	printf("post: %d\n", error);
	return !error;
}

/* An unreliable request completes before it arrives. All have arrived once a later one has. */
static void await_arrivals(struct program *p, struct completions *sends,
			   struct completions *receives)
{
	struct request last = request_new(p->from, IBV_WR_SEND, 0);
	if (query_qp(p->from->qp).qp_state != IBV_QPS_RTS)
		CHECK_OK(set_state(p->from->qp, IBV_QPS_RTS));
	post_receive(p, BATCH - 1, 0, NONE);
	post(p->from, &last);
	CHECK_EQ(add(sends, next_completion(p->from->send_cq))->status, IBV_WC_SUCCESS);
	for (const struct ibv_wc *wc = NULL;
	     !wc || wc->opcode != IBV_WC_RECV || wc->byte_len > payload_offset(p->to);) {
		wc = add(receives, next_completion(p->to->recv_cq));
		if (wc->status != IBV_WC_SUCCESS && query_qp(p->to->qp).qp_state == IBV_QPS_ERR)
			break;
	}
}

static void run_batch(struct program *p)
{
	struct request requests[BATCH];
	size_t count = 0, wanted = p->is_misconnected ? 1 : 1 + below(p, BATCH);
	p->forbidden = MUST(ibv_reg_mr(p->to->pd, p->to->buffer.data, p->to->buffer.length, 0));
	fill_pattern(p->from->buffer.data, BATCH * p->cell, p->random);
	for (enum fault fault = NONE; count < wanted && fault == NONE; count++) {
		fault = one_in(p, 10) ? below(p, FAULTS) : NONE;
		requests[count] = prepare(p, count, fault);
		if (is_like_rc(p->type) && count > 0 &&
		    requests[count - 1].opcode >= IBV_WR_RDMA_READ)
			requests[count].flags |= IBV_SEND_FENCE;
	}

	struct completions sends = { 0 }, receives = { 0 }, none[2] = { 0 };
	size_t posted = 0;
	for (size_t i = 0; i < count; i++)
		posted += post_and_print(p, &requests[i]);
	while (sends.count < posted)
		add(&sends, next_completion(p->from->send_cq));
	if (!is_reliable(p))
		await_arrivals(p, &sends, &receives);
	print_endpoint(p, p->to, &none[0], &receives);
	print_endpoint(p, p->from, &sends, &none[1]);
	CHECK_OK(ibv_dereg_mr(p->forbidden));
}

/* The region has a hole behind the buffer. */
static void put_on_demand(struct endpoint *end)
{
	struct buffer *buffer = &end->buffer;
	size_t length = buffer->length + 2 * MIB;
	buffer->data = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK_OK(mprotect(buffer->data, buffer->length, PROT_READ | PROT_WRITE));
	CHECK_OK(ibv_dereg_mr(buffer->mr));
	buffer->mr =
		MUST(ibv_reg_mr(end->pd, buffer->data, length, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
}

static void open_endpoints(struct program *p)
{
	struct options near = default_options(p->type);
	near.api = APIS[below(p, COUNT(APIS))];
	near.buffer_size = cell_at(p, AREAS, 0);
	near.use_srq = p->type != IBV_QPT_UC && one_in(p, 4);
	near.attr.path_mtu = IBV_MTU_256 + below(p, 5);
	near.attr.sq_psn = near.attr.rq_psn = FIRST_PSN;
	near.attr.min_rnr_timer = near.attr.rnr_retry = 1;
	near.attr.pkey_index = p->type != IBV_QPT_RU && one_in(p, 4);

	struct options far = near;
	far.attr.pkey_index *= 1 + below(p, 2);
	p->is_misconnected = p->type != IBV_QPT_UD && p->type != IBV_QPT_RU && one_in(p, 5);
	if (p->is_misconnected && one_in(p, 3)) {
		/* If it lay within the message, the outcome would depend on the window. */
		far.attr.rq_psn += one_in(p, 2) ? 10000 : -100;
		near.attr.timeout = far.attr.timeout = 8;
	} else if (p->is_misconnected) {
		far.attr.path_mtu = IBV_MTU_256 + below(p, 5);
	}
	printf("%s, MTUs %d and %d, PSNs %#x and %#x\n", type_name(p->type), near.attr.path_mtu,
	       far.attr.path_mtu, near.attr.sq_psn, far.attr.rq_psn);
	p->from = endpoint_open(&near);
	p->to = endpoint_open(&far);
	if (p->is_on_demand) {
		put_on_demand(p->from);
		put_on_demand(p->to);
	}
	pair_connect(p->from, p->to);
	fill_pattern(p->from->buffer.data, near.buffer_size, 1);
	fill_pattern(p->to->buffer.data, near.buffer_size, 2);
}

static void run_program(unsigned int seed)
{
	static const enum ibv_qp_type types[] = {
		IBV_QPT_RC, IBV_QPT_RU, IBV_QPT_RC, IBV_QPT_UC,
		IBV_QPT_RC, IBV_QPT_RU, IBV_QPT_UD, IBV_QPT_XRC_SEND,
	};
	struct program p = { .random = seed, .type = types[seed % COUNT(types)] };
	p.cell = is_reliable(&p) && one_in(&p, 16) ? MIB + 256 * KIB : 96 * KIB;
	p.is_on_demand = one_in(&p, 4);
	note("seed %u", seed);
	printf("seed %u: ", seed);
	open_endpoints(&p);
	for (int i = 0; i < BATCHES; i++) {
		run_batch(&p);
		/* One batch is enough to see a QP flush, and none needs to wait for a dead peer. */
		if (query_qp(p.to->recv_qp).qp_state == IBV_QPS_ERR &&
		    query_qp(p.from->qp).qp_state != IBV_QPS_ERR)
			break;
		if (query_qp(p.from->qp).qp_state != IBV_QPS_ERR && one_in(&p, 3)) {
			struct endpoint *from = p.from;
			p.from = p.to;
			p.to = from;
		}
	}
	pair_close((struct pair){ p.from, p.to });
}

/* SEED is the first one. */
TEST(random_programs)
{
	unsigned int first = getenv("SEED") ? atoi(getenv("SEED")) : 0;
	use_setting("PKEYS", "0xffff,0x8001,0x0001");
	/* Keeps the device open. */
	device_open(0);
	for (unsigned int seed = first; seed < first + PROGRAMS; seed++)
		run_program(seed);
}
