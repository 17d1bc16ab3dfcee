#include "stress.h"

#include <dirent.h>
#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

const enum ibv_qp_type RELIABLE_TYPES[] = { IBV_QPT_RC, IBV_QPT_RU };

unsigned int choose_seed(void)
{
	const char *given = getenv("SEED");
	unsigned int seed = given ? atoi(given) : now_ms() % 1000000;
	printf("SEED=%u\n", seed);
	return seed;
}

/* Each request has a cell of both buffers to itself. Receives use the cells after those. */
enum { REQUESTS = 24, CELL = 12 * KIB, COUNTER = 2 * REQUESTS * CELL };

struct pair pair_for_exchange(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	options.buffer_size = COUNTER + sizeof(uint64_t);
	options.attr.timeout = 18;
	return pair_open(&options);
}

static enum ibv_wr_opcode opcode_of(struct pair pair, int index)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_READ,
						      IBV_WR_ATOMIC_FETCH_AND_ADD };
	enum ibv_wr_opcode opcode = opcodes[index % COUNT(opcodes)];
	return supports(pair.a->options.type, opcode) ? opcode : IBV_WR_SEND;
}

void exchange(struct pair pair, unsigned int seed)
{
	uint8_t *near = pair.a->buffer.data, *far = pair.b->buffer.data;
	uint64_t *counter = (uint64_t *)(far + COUNTER), additions = 0;
	unsigned int random = seed, sends = 0;
	size_t lengths[REQUESTS];
	*counter = 0;

	for (int i = 0; i < REQUESTS; i++) {
		/* RU may reorder messages, so the length says which one it is. */
		lengths[i] = (1 + rand_r(&random) % (CELL / REQUESTS - 1)) * REQUESTS + i;
		struct request request = request_new(pair.a, opcode_of(pair, i), lengths[i]);
		request.wr_id = i;
		request.sge[0].addr += i * CELL;
		request.remote_addr += i * CELL;
		fill_pattern((request.opcode == IBV_WR_RDMA_READ ? far : near) + i * CELL,
			     lengths[i], seed + i);
		if (request.opcode == IBV_WR_SEND) {
			post_recv_at(pair.b, REQUESTS + i, (REQUESTS + i) * CELL, CELL);
			sends |= 1 << i;
		} else if (request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
			request.sge[0].length = sizeof(*counter);
			request.remote_addr = (uintptr_t)counter;
			request.compare_add = 1;
		}
		post(pair.a, &request);
	}

	for (unsigned int pending = (1 << REQUESTS) - 1; pending;) {
		uint64_t i = EXPECT_OK(pair.a->send_cq).wr_id;
		CHECK(i < REQUESTS && pending & 1 << i);
		pending ^= 1 << i;
		if (opcode_of(pair, i) == IBV_WR_ATOMIC_FETCH_AND_ADD) {
			CHECK_EQ(*(uint64_t *)(near + i * CELL), additions++);
		} else if (opcode_of(pair, i) != IBV_WR_SEND) {
			CHECK_PATTERN(near + i * CELL, lengths[i], seed + i);
			CHECK_PATTERN(far + i * CELL, lengths[i], seed + i);
		}
	}
	CHECK_EQ(*counter, additions);
	while (sends) {
		struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);
		int i = wc.byte_len % REQUESTS;
		CHECK(sends & 1 << i);
		sends ^= 1 << i;
		CHECK_EQ(wc.byte_len, lengths[i]);
		CHECK_PATTERN(far + wc.wr_id * CELL, lengths[i], seed + i);
	}
}

struct options ranked_options(enum ibv_qp_type type, int rank)
{
	struct options options = default_options(type);
	options.job_id = 1000 + rank;
	options.qpn = absolute_qpn(rank, 0);
	options.attr.timeout = 17;
	return options;
}

struct endpoint *ranked_endpoint(enum ibv_qp_type type, int rank)
{
	struct options options = ranked_options(type, rank);
	return endpoint_open(&options);
}

void round_trip(struct endpoint *from, size_t length, uint32_t seed)
{
	fill_pattern(from->buffer.data, length, seed);
	COMPLETE_NEW(from, IBV_WR_RDMA_WRITE, length, IBV_WC_SUCCESS);
	fill_blank(from->buffer.data, length);
	COMPLETE_NEW(from, IBV_WR_RDMA_READ, length, IBV_WC_SUCCESS);
	CHECK_PATTERN(from->buffer.data, length, seed);
}

static void *take_steps(void *argument)
{
	struct repeater *repeater = argument;
	for (; !repeater->stop; repeater->steps++)
		repeater->step(repeater->argument);
	return NULL;
}

struct repeater *repeat(void (*step)(void *argument), void *argument)
{
	struct repeater *repeater = MUST(malloc(sizeof(*repeater)));
	*repeater = (struct repeater){ .step = step, .argument = argument };
	CHECK_OK(pthread_create(&repeater->thread, NULL, take_steps, repeater));
	return repeater;
}

void await_step(struct repeater *repeater)
{
	long target = repeater->steps + 2;
	CHECK_SOON(repeater->steps >= target, true);
}

void stop_repeating(struct repeater *repeater)
{
	await_step(repeater);
	repeater->stop = true;
	CHECK_OK(pthread_join(repeater->thread, NULL));
	free(repeater);
}

void exchange_step(void *pair)
{
	static atomic_uint seed;
	exchange(*(struct pair *)pair, seed++);
}

void stay_on_one_core(void)
{
	cpu_set_t cores;
	CPU_ZERO(&cores);
	CPU_SET(sched_getcpu(), &cores);
	CHECK_OK(sched_setaffinity(0, sizeof(cores), &cores));
}

static int count_entries(const char *path)
{
	DIR *directory = MUST(opendir(path));
	int count = 0;
	for (struct dirent *entry; (entry = readdir(directory));)
		count += entry->d_name[0] != '.';
	CHECK_OK(closedir(directory));
	return count;
}

int open_descriptors(void)
{
	return count_entries("/proc/self/fd") - 1;
}

int thread_count(void)
{
	return count_entries("/proc/self/task");
}

/* Every ring holds an empty pattern. */
int rings_holding(uint32_t seed, size_t length)
{
	FILE *maps = MUST(fopen("/proc/self/maps", "r"));
	/* A ring is unmapped whenever its peer leaves, so it is read through the kernel. */
	static uint8_t copy[MIB];
	struct iovec ours = { copy, sizeof(copy) };
	uint8_t pattern[length + 1], *start, *end;
	int count = 0;
	fill_pattern(pattern, length, seed);
	for (char line[512]; fgets(line, sizeof(line), maps);) {
		if (!strstr(line, "ferrule-ring"))
			continue;
		CHECK_EQ(sscanf(line, "%p-%p", (void **)&start, (void **)&end), 2);
		struct iovec ring = { start, end - start };
		ssize_t size = length ? process_vm_readv(getpid(), &ours, 1, &ring, 1, 0) : 0;
		CHECK(size >= 0 || errno == EFAULT);
		count += length == 0 || (size > 0 && memmem(copy, size, pattern, length));
	}
	CHECK_OK(fclose(maps));
	return count;
}

int ring_count(void)
{
	return rings_holding(0, 0);
}

int64_t heap_bytes(void)
{
	struct mallinfo2 info = mallinfo2();
	return info.uordblks + info.hblkhd;
}

int64_t own_status(const char *name)
{
	FILE *status = MUST(fopen("/proc/self/status", "r"));
	char line[512];
	do
		MUST(fgets(line, sizeof(line), status));
	while (strncmp(line, name, strlen(name)));
	CHECK_OK(fclose(status));
	return atoll(line + strlen(name));
}
