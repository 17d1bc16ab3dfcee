/* Polling with more threads than cores. */

#include "support/stress.h"

enum { THREADS = 256, LENGTH = 4 * KIB, READS_EACH = 10, LEAST_RUN_MS = 1500 };

static pthread_barrier_t all_connected;
static atomic_int unsatisfied = THREADS;

/* Every thread goes on until the last one has done its share. */
static void *read_in_a_crowd(void *shared)
{
	static atomic_uint seeds;
	struct endpoint near = *(struct endpoint *)shared, far = near;
	near.send_cq = near.recv_cq = MUST(ibv_create_cq(near.context, 4, NULL, NULL, 0));
	far.send_cq = far.recv_cq = near.send_cq;
	near.buffer = buffer_new(near.pd, LENGTH, FULL_ACCESS);
	far.buffer = buffer_new(far.pd, LENGTH, FULL_ACCESS);
	struct pair pair = pair_sibling((struct pair){ &near, &far });
	uint32_t seed = seeds++;
	fill_pattern(far.buffer.data, LENGTH, seed);
	pthread_barrier_wait(&all_connected);

	int64_t start = now_ms();
	for (int reads = 1; unsatisfied > 0 || now_ms() - start < LEAST_RUN_MS; reads++) {
		fill_blank(near.buffer.data, LENGTH);
		post_new(pair.a, IBV_WR_RDMA_READ, LENGTH);
		CHECK_EQ(next_completion_spinning(near.send_cq).status, IBV_WC_SUCCESS);
		CHECK_PATTERN(near.buffer.data, LENGTH, seed);
		if (reads == READS_EACH)
			unsatisfied--;
		if (now_ms() - start > PATIENCE_MS)
			FAIL("%d threads are starved", unsatisfied);
	}
	return NULL;
}

TEST(no_thread_of_256_fails_or_starves)
{
	/* Its retries take half a second, which is about one turn of every thread. */
	struct options options = default_options(IBV_QPT_RC);
	options.attr.timeout = 14;
	struct endpoint *shared = endpoint_open(&options);
	pthread_t threads[THREADS];
	CHECK_OK(pthread_barrier_init(&all_connected, NULL, THREADS));
	FOR_EACH(thread, threads)
		CHECK_OK(pthread_create(thread, NULL, read_in_a_crowd, shared));
	FOR_EACH(thread, threads)
		CHECK_OK(pthread_join(*thread, NULL));
}

static void do_nothing(void *unused)
{
	(void)unused;
}

/* Just after traffic, when a device is most eager for the next packet. */
static long sleeps_while_polling(struct pair pair)
{
	enum { WATCH_MS = 400 };
	transfer(pair, IBV_WR_SEND, LENGTH);
	long before = thread_sleeps();
	for (int64_t start = now_ms(); now_ms() - start < WATCH_MS;)
		CHECK_EQ(ibv_poll_cq(pair.b->recv_cq, 1, &(struct ibv_wc){ 0 }), 0);
	return thread_sleeps() - before;
}

TEST(an_empty_poll_does_not_sleep_beside_busy_loops)
{
	enum { ATTEMPTS = 3 };
	stay_on_one_core();
	struct repeater *loops[] = { repeat(do_nothing, NULL), repeat(do_nothing, NULL) };
	FOR_EACH(type, RELIABLE_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		/* A page fault can sleep too, but not every time. */
		long sleeps = sleeps_while_polling(pair);
		for (int attempt = 1; sleeps > 0 && attempt < ATTEMPTS; attempt++)
			sleeps = sleeps_while_polling(pair);
		CHECK_EQ(sleeps, 0);
	}
	FOR_EACH(loop, loops)
		stop_repeating(*loop);
}
