/* What the device takes of the process: descriptors, threads, memory and time. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "support/stress.h"

/* Connects, writes and disconnects. The peer does the same with `writes` false. */
static void cycle(int channel, const struct endpoint *model, uint32_t number, bool writes)
{
	enum { LENGTH = 2000 };
	struct endpoint self = *model;
	self.buffer.mr = MUST(ibv_reg_mr(self.pd, self.buffer.data, LENGTH, FULL_ACCESS));
	self.send_cq = self.recv_cq = MUST(ibv_create_cq(self.context, 16, NULL, NULL, 0));
	struct endpoint *connection = connect_over(channel, endpoint_sibling(&self));
	if (writes) {
		fill_pattern(self.buffer.data, LENGTH, number);
		hear_done(channel);
		COMPLETE_NEW(connection, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_SUCCESS);
		tell_done(channel);
	} else {
		tell_done(channel);
		hear_done(channel);
		CHECK_PATTERN(self.buffer.data, LENGTH, number);
	}
	CHECK_OK(ibv_destroy_qp(connection->qp));
	if (connection->ah)
		CHECK_OK(ibv_destroy_ah(connection->ah));
	CHECK_OK(ibv_destroy_cq(self.send_cq));
	CHECK_OK(ibv_dereg_mr(self.buffer.mr));
	free(connection);
}

static void cycle_and_measure(int channel, int rank)
{
	enum { WARM_UP = 1000, CYCLES = 10000 };
	struct endpoint *models[2] = { ranked_endpoint(IBV_QPT_RC, rank),
				       ranked_endpoint(IBV_QPT_RU, rank) };
	models[1]->options.qpn = absolute_qpn(rank, 1);
	int descriptors = 0, threads = 0;
	int64_t heap = 0, resident = 0;
	for (int number = -WARM_UP; number < CYCLES; number++) {
		if (number == 0) {
			descriptors = open_descriptors(), threads = thread_count();
			heap = heap_bytes(), resident = own_status("RssAnon:");
		}
		cycle(channel, models[number % 4 == 0], number, rank == 1);
	}
	/* Before the peer leaves, which would give its descriptors back. */
	int64_t growth = heap_bytes() - heap, resident_growth = own_status("RssAnon:") - resident;
	note("the heap grew by %ld bytes, resident memory by %ld KiB", growth, resident_growth);
	CHECK(open_descriptors() <= descriptors + ENTROPY_SOCKETS);
	CHECK_EQ(thread_count(), threads);
	/* Less than one smallest allocation for each cycle. */
	CHECK(growth < 32 * CYCLES / 2);
	CHECK(resident_growth < 1024);
	tell_done(channel);
	hear_done(channel);
}

TEST(ten_thousand_connections_leave_nothing)
{
	/* On a crowded machine each step waits for the scheduler. */
	alarm(300);
	struct child child = child_start(cycle_and_measure, 2);
	cycle_and_measure(child.channel, 1);
	child_join(child);
}

static void *open_and_close_devices(void *unused)
{
	int descriptors = open_descriptors();
	for (int round = 0; round < 200; round++) {
		struct pair pair = pair_of(ALL_TYPES[round % COUNT(ALL_TYPES)]);
		transfer(pair, IBV_WR_SEND, 8);
		pair_close(pair);
		CHECK_EQ(open_descriptors(), descriptors);
	}
	return unused;
}

TEST(a_closed_device_leaves_nothing)
{
	int64_t heap = 0;
	for (int pass = 0; pass < 2; pass++) {
		/* What malloc has cached for a thread counts as used until that thread ends. */
		pthread_t thread;
		heap = heap_bytes();
		CHECK_OK(pthread_create(&thread, NULL, open_and_close_devices, NULL));
		CHECK_OK(pthread_join(thread, NULL));
	}
	note("the heap grew by %ld bytes", heap_bytes() - heap);
	CHECK(heap_bytes() - heap < 16 * KIB);
	CHECK_EQ(ring_count(), 0);
	CHECK_SOON(thread_count(), 1);
}

static int64_t switches_of_other_threads(void)
{
	struct rusage all, own;
	CHECK_OK(getrusage(RUSAGE_THREAD, &own));
	CHECK_OK(getrusage(RUSAGE_SELF, &all));
	return all.ru_nvcsw - own.ru_nvcsw;
}

static int64_t cpu_microseconds(void)
{
	return clock() * 1000000 / CLOCKS_PER_SEC;
}

TEST(an_idle_device_never_wakes)
{
	/* An idle PDC is closed after five seconds, and is the last to need a timer. */
	enum { SETTLING_MS = 6500, WATCH_MS = 2500 };
	FOR_EACH(type, ALL_TYPES) {
		struct options options = default_options(*type);
		options.use_channel = true;
		struct pair pair = pair_open(&options);
		transfer(pair, IBV_WR_SEND, 8);
		post_recv(pair.b);
		CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, 0));
	}
	sleep_ms(SETTLING_MS);
	CHECK_EQ(thread_count(), 2);
	int64_t switches = switches_of_other_threads(), cpu = cpu_microseconds();
	sleep_ms(WATCH_MS);
	CHECK_EQ(switches_of_other_threads(), switches);
	/* A thread that spins does not sleep either. */
	CHECK(cpu_microseconds() - cpu < 10000);
}

TEST(an_idle_queue_pair_is_small)
{
	enum { PAIRS = 500 };
	FOR_EACH(type, ALL_TYPES) {
		/* The queues are too short to matter, and are counted as well. */
		struct options options = default_options(*type);
		options.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
		struct pair first = pair_open(&options);
		transfer(first, IBV_WR_SEND, 8);
		int64_t before = heap_bytes();
		for (int i = 0; i < PAIRS; i++)
			transfer(pair_sibling(first), IBV_WR_SEND, 8);
		int64_t each = (heap_bytes() - before) / (2 * PAIRS) - sizeof(struct endpoint);
		note("an idle %s queue pair takes %ld bytes", type_name(*type), each);
		CHECK(each > 0 && each < 4 * KIB);
	}
}

/* Also run with a trace, which then gets 3 MB. */
TEST(requests_leave_nothing)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	int64_t before = 0;
	for (int round = 0; round < 5000; round++) {
		if (round == 100)
			before = heap_bytes();
		transfer(pair, IBV_WR_SEND, 8);
	}
	CHECK(heap_bytes() - before < 64 * KIB);
}

/* Run under valgrind, whose trace of allocations lands between the lines that this prints. */
TEST(steady_traffic)
{
	/* It takes 20 s there with a core to itself. */
	alarm(300);
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_of(*type);
		size_t length = *type == IBV_QPT_UD ? 8 : 10000;
		for (int round = 0; round < 500; round++) {
			/* By now each length has gone once, and the links and PDCs are open. */
			if (round == 2)
				fputs("steady traffic begins\n", stderr);
			FOR_EACH(opcode, DATA_OPCODES)
				if (supports(*type, *opcode))
					transfer(pair, *opcode, round % 2 ? 8 : length);
		}
		fputs("steady traffic ends\n", stderr);
	}
}

TEST(a_gibibyte_needs_no_locked_memory)
{
	enum { GIB = 1024 * MIB, PIECE = 64 * KIB };
	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	struct pair pair = pair_of(IBV_QPT_RC);
	uint8_t *data = mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(data != MAP_FAILED);
	struct ibv_mr *mr = MUST(ibv_reg_mr(pair.b->pd, data, GIB, FULL_ACCESS));
	CHECK_EQ(own_status("VmLck:") + own_status("VmPin:"), 0);

	const size_t offsets[] = { 0, GIB / 2, GIB - PIECE };
	FOR_EACH(offset, offsets) {
		struct request request = request_to(pair.a, IBV_WR_RDMA_WRITE, PIECE, mr);
		request.remote_addr += *offset;
		fill_pattern(pair.a->buffer.data, PIECE, *offset / PIECE);
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
		CHECK_PATTERN(data + *offset, PIECE, *offset / PIECE);
	}
	CHECK_OK(ibv_dereg_mr(mr));

	/* One bad page is found even in a region that is too large to touch. */
	size_t page = sysconf(_SC_PAGESIZE);
	CHECK_OK(mprotect(data + GIB / 2, page, PROT_READ));
	CHECK_REFUSED(ibv_reg_mr(pair.b->pd, data, GIB, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pair.b->pd, data, GIB, IBV_ACCESS_REMOTE_READ))));
	CHECK_OK(mprotect(data + GIB / 2, page, PROT_NONE));
	CHECK_REFUSED(ibv_reg_mr(pair.b->pd, data, GIB, 0), EFAULT);
	CHECK_OK(munmap(data + GIB / 2, page));
	CHECK_REFUSED(ibv_reg_mr(pair.b->pd, data, GIB, 0), EFAULT);
}
