/* Programs with a fault of their own, between verbs. A sanitizer must still report it. */
#include <stdlib.h>
#include <string.h>

#include "../support/stress.h"

/* Hides a value from the compiler. */
static volatile size_t length = 100;

TEST(an_overflow)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	volatile char *block = MUST(malloc(length));
	MUST(ibv_reg_mr(pair.a->pd, (void *)block, length, FULL_ACCESS));
	transfer(pair, IBV_WR_SEND, 100);
	block[length] = 1;
}

TEST(a_use_after_free)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	char *volatile block = MUST(malloc(length));
	free(block);
	transfer(pair, IBV_WR_SEND, 100);
	memcpy(pair.a->buffer.data, block, length);
}

TEST(a_leak)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, 100);
	/* More than one, since a pointer to the last may stay in a register. */
	for (int i = 0; i < 10; i++)
		MUST(malloc(length));
	pair_close(pair);
}

static volatile int unguarded;
/* Relaxed, so that it orders nothing for the sanitizer. */
static atomic_bool has_written;

static void *write_and_send(void *endpoint)
{
	unguarded = 1;
	round_trip(endpoint, 100, 1);
	atomic_store_explicit(&has_written, true, memory_order_relaxed);
	return NULL;
}

/* The threads share the device, but no queue. */
TEST(a_race)
{
	struct pair theirs = pair_of(IBV_QPT_RC), ours = pair_of(IBV_QPT_RC);
	pthread_t thread;
	CHECK_OK(pthread_create(&thread, NULL, write_and_send, theirs.a));
	CHECK_SOON(atomic_load_explicit(&has_written, memory_order_relaxed), true);
	round_trip(ours.a, 100, 2);
	unguarded = 2;
	CHECK_OK(pthread_join(thread, NULL));
}
