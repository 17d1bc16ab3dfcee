/* On-demand regions, which follow the process's mappings. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stall.h"
#include "support/stress.h"

enum { PAGE = 4 * KIB, SIZE = 256 * KIB, READ_WRITE = PROT_READ | PROT_WRITE };
enum { ON_DEMAND = FULL_ACCESS | IBV_ACCESS_ON_DEMAND };

static const size_t TIB = (size_t)1 << 40;
/* One for each way that the local transport has. */
static const size_t LENGTHS[] = { 8, 3 * KIB, 40 * KIB, SIZE / 2 };

static uint8_t *map(void *at, size_t length, int protection)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
	uint8_t *data = mmap(at, length, protection, flags, -1, 0);
	CHECK(data != MAP_FAILED);
	return data;
}

static struct ibv_mr *on_demand(struct ibv_pd *pd, void *data, size_t length)
{
	return MUST(ibv_reg_mr(pd, data, length, ON_DEMAND));
}

static struct ibv_mr *implicit(struct ibv_pd *pd)
{
	return on_demand(pd, NULL, SIZE_MAX);
}

/* Makes the SIZE bytes at `data` the buffer of one end of a pair. */
static void use(struct endpoint *end, struct endpoint *peer, struct ibv_mr *mr, uint8_t *data)
{
	end->buffer = (struct buffer){ data, SIZE, mr };
	peer->peer = endpoint_address(end);
}

/* Both buffers are on demand, and have no page yet. */
static struct pair pair_on_demand(enum ibv_qp_type type)
{
	struct pair pair = pair_of(type);
	uint8_t *a = map(NULL, SIZE, READ_WRITE), *b = map(NULL, SIZE, READ_WRITE);
	use(pair.a, pair.b, on_demand(pair.a->pd, a, SIZE), a);
	use(pair.b, pair.a, on_demand(pair.b->pd, b, SIZE), b);
	return pair;
}

static void transfer_in_every_way(struct pair pair)
{
	enum ibv_qp_type type = pair.a->options.type;
	FOR_EACH(opcode, DATA_OPCODES) {
		FOR_EACH(length, LENGTHS) {
			note("%s %s of %zu bytes", type_name(type), opcode_name(*opcode), *length);
			if (supports(type, *opcode) && (type != IBV_QPT_UD || *length <= KIB))
				transfer(pair, *opcode, *length);
		}
	}
}

static size_t resident_pages(uint8_t *data, size_t length)
{
	unsigned char is_resident[SIZE / PAGE];
	size_t count = 0;
	CHECK_OK(mincore(data, length, is_resident));
	for (size_t i = 0; i < length / sysconf(_SC_PAGESIZE); i++)
		count += is_resident[i] & 1;
	return count;
}

TEST(capabilities)
{
	enum {
		MESSAGES = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV,
		FLUSH_AND_ATOMIC_WRITE = 3 << 6,
	};
	struct ibv_device_attr_ex attr = device_attr(device_open(0));
	struct ibv_odp_caps caps = attr.odp_caps;
	CHECK_EQ(caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
	CHECK_EQ(caps.per_transport_caps.ud_odp_caps, MESSAGES);
	CHECK_EQ(caps.per_transport_caps.uc_odp_caps, MESSAGES | IBV_ODP_SUPPORT_WRITE);
	CHECK_EQ(caps.per_transport_caps.rc_odp_caps,
		 MESSAGES | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC |
			 FLUSH_AND_ATOMIC_WRITE);
	CHECK_EQ(attr.xrc_odp_caps, caps.per_transport_caps.rc_odp_caps & ~IBV_ODP_SUPPORT_RECV);
}

TEST(explicit_regions)
{
	FOR_EACH(type, ALL_TYPES)
		transfer_in_every_way(pair_on_demand(*type));
	transfer_in_every_way(pair_on_demand(IBV_QPT_XRC_SEND));
}

TEST(implicit_regions)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_of(*type);
		uint8_t on_stack[SIZE];
		use(pair.a, pair.b, implicit(pair.a->pd), on_stack);
		use(pair.b, pair.a, implicit(pair.b->pd), MUST(malloc(SIZE)));
		transfer_in_every_way(pair);
	}
}

TEST(an_atomic_and_a_window)
{
	struct pair pair = pair_on_demand(IBV_QPT_RC);
	struct ibv_mw *window = MUST(ibv_alloc_mw(pair.b->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = { pair.b->buffer.mr, pair.a->peer.buffer, 8, REMOTE_ACCESS },
	};
	CHECK_OK(ibv_bind_mw(pair.b->qp, window, &bind));
	EXPECT_OK(pair.b->send_cq);
	pair.a->peer.rkey = window->rkey;

	struct request add = request_new(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	add.compare_add = 5;
	COMPLETE(pair.a, &add, IBV_WC_SUCCESS);
	CHECK_EQ(*(uint64_t *)pair.b->buffer.data, 5);
	CHECK_OK(mprotect(pair.b->buffer.data, PAGE, PROT_READ));
	COMPLETE(pair.a, &add, IBV_WC_REM_ACCESS_ERR);
}

TEST(registered_before_it_is_mapped)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_on_demand(*type);
		/* Far from where the kernel would put another mapping meanwhile. */
		uint8_t *data = map(NULL, TIB, PROT_NONE);
		CHECK_OK(munmap(data, TIB));
		use(pair.b, pair.a, on_demand(pair.b->pd, data, SIZE), data);
		map(data, SIZE, READ_WRITE);
		transfer_in_every_way(pair);
	}
}

TEST(mappings_change_under_it)
{
	FOR_EACH(type, RELIABLE_TYPES) {
		struct pair pair = pair_on_demand(*type);
		uint8_t *a = pair.a->buffer.data, *b = pair.b->buffer.data;
		transfer_in_every_way(pair);
		map(a, SIZE, READ_WRITE);
		CHECK_OK(madvise(b, SIZE, MADV_DONTNEED));
		transfer_in_every_way(pair);

		uint8_t *other = memory_new(SIZE);
		fill_pattern(other, SIZE, 77);
		CHECK(mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, b) == b);
		COMPLETE_NEW(pair.a, IBV_WR_RDMA_READ, SIZE, IBV_WC_SUCCESS);
		CHECK_PATTERN(a, SIZE, 77);
	}
}

/* The ways to make a page that can be neither read nor written. */
static void unmap(uint8_t *page)
{
	CHECK_OK(munmap(page, PAGE));
}

static void protect(uint8_t *page)
{
	CHECK_OK(mprotect(page, PAGE, PROT_NONE));
}

/* An access raises SIGBUS. */
static void map_past_the_end_of_a_file(uint8_t *page)
{
	int empty = memfd_create("empty", 0);
	CHECK(mmap(page, PAGE, READ_WRITE, MAP_SHARED | MAP_FIXED, empty, 0) == page);
	CHECK_OK(close(empty));
}

static void (*const HOLES[])(uint8_t *page) = { unmap, protect, map_past_the_end_of_a_file };

/* Calls `try` with a pair that has worked, and the offset of the last page of a request. */
static void for_each_hole(void (*try)(struct pair, void (*make)(uint8_t *), size_t, size_t))
{
	use_setting("LOG", "off");
	FOR_EACH(type, RELIABLE_TYPES) {
		FOR_EACH(make, HOLES) {
			FOR_EACH(length, LENGTHS) {
				note("%s, hole %td, %zu bytes", type_name(*type), make - HOLES,
				     *length);
				struct pair pair = pair_on_demand(*type);
				transfer(pair, IBV_WR_RDMA_WRITE, *length);
				fill_blank(pair.b->buffer.data, SIZE);
				try(pair, *make, *length, (*length - 1) / PAGE * PAGE);
			}
		}
	}
}

static void write_to_it(struct pair pair, void (*make)(uint8_t *), size_t length, size_t hole)
{
	make(pair.b->buffer.data + hole);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, length, IBV_WC_REM_ACCESS_ERR);
	CHECK_BLANK(pair.b->buffer.data, hole);
}

static void read_from_it(struct pair pair, void (*make)(uint8_t *), size_t length, size_t hole)
{
	make(pair.b->buffer.data + hole);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_READ, length, IBV_WC_REM_ACCESS_ERR);
}

static void send_from_it(struct pair pair, void (*make)(uint8_t *), size_t length, size_t hole)
{
	post_recv(pair.b);
	make(pair.a->buffer.data + hole);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, length, IBV_WC_LOC_PROT_ERR);
}

static void read_into_it(struct pair pair, void (*make)(uint8_t *), size_t length, size_t hole)
{
	make(pair.a->buffer.data + hole);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_READ, length, IBV_WC_LOC_PROT_ERR);
}

static void receive_into_it(struct pair pair, void (*make)(uint8_t *), size_t length, size_t hole)
{
	post_recv(pair.b);
	make(pair.b->buffer.data + hole);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, length, IBV_WC_REM_OP_ERR);
	EXPECT(pair.b->recv_cq, IBV_WC_LOC_PROT_ERR);
}

TEST(a_hole_at_the_responder)
{
	for_each_hole(write_to_it);
	for_each_hole(read_from_it);
}

TEST(a_hole_in_a_receive)
{
	for_each_hole(receive_into_it);
}

TEST(a_hole_at_the_requester)
{
	for_each_hole(send_from_it);
	for_each_hole(read_into_it);
}

TEST(a_hole_beyond_the_message_does_no_harm)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_on_demand(*type);
		protect(pair.b->buffer.data + PAGE);
		post_recv(pair.b);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, KIB, IBV_WC_SUCCESS);
		EXPECT_OK(pair.b->recv_cq);
	}
}

TEST(a_hole_far_into_a_long_message)
{
	enum { LONG = 6 * MIB };
	use_setting("LOG", "off");
	FOR_EACH(type, RELIABLE_TYPES) {
		FOR_EACH(opcode, RDMA_OPCODES) {
			for (int is_local = 0; is_local < 2; is_local++) {
				note("%s %s, %d", type_name(*type), opcode_name(*opcode), is_local);
				struct pair pair = pair_of(*type);
				uint8_t *a = map(NULL, LONG, READ_WRITE);
				uint8_t *b = map(NULL, LONG, READ_WRITE);
				use(pair.a, pair.b, implicit(pair.a->pd), a);
				use(pair.b, pair.a, implicit(pair.b->pd), b);
				protect((is_local ? a : b) + LONG - MIB / 2);
				post_recv_at(pair.b, RECV_ID, 0, 0);
				COMPLETE_NEW(pair.a, *opcode, LONG,
					     is_local ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR);
			}
		}
	}
}

TEST(a_hole_is_explained)
{
	struct pair pair = pair_on_demand(IBV_QPT_RC);
	uint8_t *hole = pair.b->buffer.data + 3 * PAGE;
	record_messages();
	CHECK_OK(mprotect(hole, PAGE, PROT_READ));
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_READ, SIZE, IBV_WC_SUCCESS);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, SIZE, IBV_WC_REM_ACCESS_ERR);
	EXPECT_MESSAGE("key %#x is on demand, and nothing that can be written is mapped at %p",
		       pair.b->buffer.mr->rkey, (void *)hole);
	EXPECT_EVENT(pair.b->context, IBV_EVENT_QP_ACCESS_ERR);
}

TEST(the_ends_of_an_implicit_region)
{
	static const uint64_t addresses[] = { 0, UINT64_MAX - 8, UINT64_MAX, (uint64_t)1 << 63 };
	use_setting("LOG", "off");
	FOR_EACH(address, addresses) {
		struct pair pair = pair_of(IBV_QPT_RC);
		use(pair.b, pair.a, implicit(pair.b->pd), (uint8_t *)*address);
		COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_ACCESS_ERR);
	}
}

TEST(a_tebibyte_costs_nothing)
{
	use_setting("MAX_LOCKED_MEMORY", "1M");
	struct pair pair = pair_of(IBV_QPT_RC);
	uint8_t *data = map(NULL, TIB, PROT_NONE), *last = map(data + TIB - SIZE, SIZE, READ_WRITE);
	int64_t virtual = own_status("VmSize:"), tables = own_status("VmPTE:");
	struct ibv_mr *mr = NULL;
	/* Work for each page would not end within the limit of a case. */
	for (int i = 0; i < 1000; i++)
		mr = on_demand(pair.b->pd, data, TIB);
	CHECK(own_status("VmSize:") - virtual < 4096 && own_status("VmPTE:") - tables < 64);
	CHECK_EQ(resident_pages(last, SIZE), 0);
	use(pair.b, pair.a, mr, last);
	transfer(pair, IBV_WR_RDMA_WRITE, 8 * KIB);

	CHECK_REFUSED(ibv_reg_mr(pair.b->pd, memory_new(MIB), MIB, 0), ENOMEM);
}

TEST(registered_again_in_the_other_way)
{
	use_setting("LOG", "off");
	struct pair pair = pair_of(IBV_QPT_RU);
	struct ibv_mr *mr = pair.b->buffer.mr;
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ON_DEMAND));
	map(mr->addr, mr->length, READ_WRITE);
	pair.a->peer = endpoint_address(pair.b);
	transfer(pair, IBV_WR_RDMA_WRITE, KIB);

	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
	pair.a->peer = endpoint_address(pair.b);
	transfer(pair, IBV_WR_RDMA_WRITE, KIB);
	map(mr->addr, mr->length, READ_WRITE);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, KIB, IBV_WC_REM_ACCESS_ERR);
}

static int advise(struct ibv_mr *mr, enum ibv_advise_mr_advice advice, uint32_t flags, size_t offset,
		  size_t length)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr + offset, length, mr->lkey };
	return ibv_advise_mr(mr->pd, advice, flags, &sge, 1);
}

TEST(advice)
{
	enum { FLUSH = IBV_ADVISE_MR_FLAG_FLUSH };
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	for (uint32_t flags = 0; flags <= FLUSH; flags++) {
		uint8_t *data = map(NULL, SIZE, READ_WRITE);
		CHECK_OK(madvise(data, SIZE, MADV_NOHUGEPAGE));
		struct ibv_mr *mr = on_demand(pd, data, SIZE);
		CHECK_OK(advise(mr, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, flags, 0, SIZE));
		CHECK_EQ(resident_pages(data, SIZE), 0);
		CHECK_OK(advise(mr, IBV_ADVISE_MR_ADVICE_PREFETCH, flags, PAGE, 2 * PAGE));
		CHECK_EQ(resident_pages(data, SIZE), 2);
		int64_t before = own_status("RssAnon:");
		CHECK_OK(advise(mr, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, flags, 0, SIZE));
		CHECK_EQ(resident_pages(data, SIZE), SIZE / PAGE);
		CHECK(own_status("RssAnon:") > before);

		protect(data + PAGE);
		CHECK_EQ(advise(mr, IBV_ADVISE_MR_ADVICE_PREFETCH, flags, 0, SIZE),
			 flags ? EFAULT : 0);
		CHECK_OK(advise(mr, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, flags, 0, SIZE));
	}
}

TEST(advice_goes_on_after_a_hole)
{
	struct ibv_mr *mr = implicit(MUST(ibv_alloc_pd(device_open(0))));
	uint8_t *data = map(NULL, PAGE, READ_WRITE);
	struct ibv_sge list[] = { { 0, PAGE, mr->lkey }, { (uintptr_t)data, PAGE, mr->lkey } };
	CHECK_OK(ibv_advise_mr(mr->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, list, COUNT(list)));
	CHECK_EQ(resident_pages(data, PAGE), 1);
}

TEST(bad_advice)
{
	enum ibv_advise_mr_advice prefetch = IBV_ADVISE_MR_ADVICE_PREFETCH;
	use_setting("LOG", "off");
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	uint8_t *data = memory_new(SIZE);
	struct ibv_mr *mr = MUST(ibv_reg_mr(pd, data, SIZE, IBV_ACCESS_ON_DEMAND)), copy = *mr;

	CHECK_EQ(advise(mr, 3, 0, 0, SIZE), EOPNOTSUPP);
	CHECK_EQ(advise(mr, prefetch, 2, 0, SIZE), EINVAL);
	CHECK_EQ(advise(mr, prefetch, 0, 1, SIZE), EFAULT);
	CHECK_EQ(advise(mr, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, 0, SIZE), EPERM);
	CHECK_EQ(advise(MUST(ibv_reg_mr(pd, data, SIZE, 0)), prefetch, 0, 0, SIZE), EINVAL);
	copy.pd = MUST(ibv_alloc_pd(context));
	CHECK_EQ(advise(&copy, prefetch, 0, 0, SIZE), EPERM);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_EQ(advise(&copy, prefetch, 0, 0, SIZE), ENOENT);
}

struct stream {
	struct endpoint *from;
	_Atomic(uint8_t *) target;
	unsigned int count;
};

/* RU, which outlives a refusal. */
static void access_step(void *argument)
{
	struct stream *stream = argument;
	struct request request = request_new(stream->from, IBV_WR_RDMA_READ,
					     LENGTHS[stream->count++ % COUNT(LENGTHS)]);
	request.remote_addr = (uintptr_t)stream->target;
	post(stream->from, &request);
	enum ibv_wc_status status = next_completion(stream->from->send_cq).status;
	CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_REM_ACCESS_ERR);
}

TEST(pages_go_in_the_middle_of_a_stream)
{
	use_setting("LOG", "off");
	struct pair pair = pair_on_demand(IBV_QPT_RU);
	uint8_t *data = pair.b->buffer.data;
	use(pair.b, pair.a, implicit(pair.b->pd), data);
	struct stream stream = { pair.a, data, 0 };
	struct repeater *reader = repeat(access_step, &stream);
	for (int round = 0; round < 200; round++) {
		await_step(reader);
		usleep(round % 20);
		HOLES[1 + round % 2](data + round % 8 * PAGE);
		usleep(round % 10);
		map(data, SIZE, READ_WRITE);
	}

	/* glibc gives these back by calls that no hook sees: munmap, and then brk. */
	mallopt(M_TRIM_THRESHOLD, 0);
	mallopt(M_TOP_PAD, 0);
	for (int round = 0; round < 400; round++) {
		mallopt(M_MMAP_THRESHOLD, round < 200 ? PAGE : 16 * MIB);
		uint8_t *block = MUST(malloc(4 * MIB));
		stream.target = block + 2 * MIB;
		await_step(reader);
		usleep(round % 20);
		free(block);
	}
	stop_repeating(reader);
	transfer(pair, IBV_WR_RDMA_WRITE, KIB);
}

static struct repeater *held_up;

/* A long read would be lent, and copied by the kernel. */
static void read_a_word(void *argument)
{
	struct endpoint *from = argument;
	COMPLETE_NEW(from, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
}

static void check_held_up(void)
{
	long steps = held_up->steps;
	sleep_ms(QUIET_MS);
	/* One may have been past its copy. */
	CHECK(held_up->steps <= steps + 1);
}

static int late_file;

static void map_file_and_check_held_up(void)
{
	void *data = (void *)((struct endpoint *)held_up->argument)->peer.buffer;
	CHECK(mmap(data, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, late_file, 0) == data);
	check_held_up();
}

TEST(a_file_is_mapped_while_it_is_cut_short)
{
	late_file = memfd_create("file", 0);
	CHECK_OK(ftruncate(late_file, SIZE));
	held_up = repeat(read_a_word, pair_on_demand(IBV_QPT_RU).a);
	await_step(held_up);
	stall_in_call(SYS_ftruncate, 1, PAGE, map_file_and_check_held_up);
	if (ftruncate(late_file, PAGE) != 0)
		CHECK_EQ(lseek(late_file, 0, SEEK_END), SIZE);
	check_stalled();
	await_step(held_up);
	stop_repeating(held_up);
}

TEST(no_copy_runs_while_a_call_may_take_its_pages)
{
	enum { UNUSUAL = 7 * PAGE };
	struct pair pair = pair_on_demand(IBV_QPT_RU);
	uint8_t *data = pair.b->buffer.data;
	int file = memfd_create("file", 0);
	char path[32];
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	CHECK_OK(ftruncate(file, SIZE));
	CHECK(mmap(data, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == data);
	held_up = repeat(read_a_word, pair.a);

	static const int calls[] = { SYS_munmap, SYS_ftruncate, SYS_truncate };
	FOR_EACH(call, calls) {
		note("system call %d", *call);
		await_step(held_up);
		stall_in_call(*call, 1, UNUSUAL, check_held_up);
		if (*call == SYS_munmap)
			munmap(data, UNUSUAL);
		else if (*call == SYS_ftruncate ? ftruncate(file, UNUSUAL) : truncate(path, UNUSUAL))
			CHECK_EQ(lseek(file, 0, SEEK_END), SIZE);
		check_stalled();
	}
	await_step(held_up);
	stop_repeating(held_up);
}

static struct pair bystanders;

static void use_bystanders(void)
{
	transfer_in_every_way(bystanders);
}

TEST(a_slow_call_holds_up_no_copy_of_other_pages)
{
	enum { UNUSUAL = 77 * PAGE };
	bystanders = pair_on_demand(IBV_QPT_RC);
	use(bystanders.b, bystanders.a, implicit(bystanders.b->pd), bystanders.b->buffer.data);
	uint8_t *other = map(NULL, UNUSUAL, READ_WRITE);
	stall_in_call(SYS_munmap, 1, UNUSUAL, use_bystanders);
	munmap(other, UNUSUAL);
	check_stalled();

	int file = memfd_create("file", 0);
	CHECK_OK(ftruncate(file, 2 * UNUSUAL));
	CHECK(mmap(other, UNUSUAL, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == other);
	stall_in_call(SYS_ftruncate, 1, UNUSUAL, use_bystanders);
	if (ftruncate(file, UNUSUAL) != 0)
		CHECK_EQ(lseek(file, 0, SEEK_END), 2 * UNUSUAL);
	check_stalled();
}

static void free_a_block(void)
{
	/* One that waits for a copy gives up after 5 s. */
	int64_t start = now_ms();
	void *volatile block = malloc(3 * KIB);
	free(block);
	CHECK(now_ms() - start < 5000);
}

/* The thread that serves a userfaultfd may need to. */
TEST(a_slow_page_fault_holds_up_no_free)
{
	struct pair pair = pair_on_demand(IBV_QPT_RC);
	transfer(pair, IBV_WR_RDMA_WRITE, 8);
	stall_in_call(SYS_madvise, 2, MADV_POPULATE_READ, free_a_block);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	check_stalled();
}
