/* Regions in blocks that the program frees, under glibc's allocator. */
#include <malloc.h>
#include <stdlib.h>

#include "support/given_up.h"

/* With a mapping of its own unless use_heap() was called, and enough to have a heap trimmed. */
enum { BLOCK = 2 * MIB, SMALL = 4 * KIB, CACHED = 1000 };

/* The compiler knows what malloc and free do, and would leave calls out. */
static void *(*volatile allocate)(size_t) = malloc;
static void (*volatile release)(void *) = free;

static void use_mappings(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, BLOCK / 2));
}

static void use_heap(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, 8 * BLOCK) && mallopt(M_TRIM_THRESHOLD, BLOCK / 2));
}

/* Watches the middle of a new block. What registering allocates finds room below it. */
static uint8_t *watch_block(struct watched *watched)
{
	void *room = MUST(allocate(BLOCK / 4));
	/* What the hook has learnt of it before it was registered must not count. */
	release(MUST(allocate(BLOCK)));
	uint8_t *block = MUST(allocate(BLOCK));
	release(room);
	watch(watched, block + BLOCK / 2);
	return block;
}

/* Allocates until a block covers the watched bytes again. */
static void allocate_again(const struct watched *watched)
{
	for (int tries = 0; tries < 8; tries++) {
		uint8_t *block = MUST(allocate(BLOCK));
		if (block <= watched->data && watched->data + PIECE <= block + BLOCK)
			return;
	}
	FAIL("the address was not used again");
}

TEST(freed_with_its_mapping)
{
	struct watched *watched = watched_new();
	use_mappings();
	release(watch_block(watched));
	allocate_again(watched);
	check_replaced(watched, "given up by free");
}

TEST(shrunk)
{
	struct watched *watched = watched_new();
	use_mappings();
	uint8_t *block = watch_block(watched);
	struct ibv_mr *kept = MUST(ibv_reg_mr(watched->rc.b->pd, block, PIECE, FULL_ACCESS));
	uint8_t *shrunk = reallocarray(block, 1, PIECE);
	check_unreachable(watched, "given up by realloc");
	check_reachable(watched, kept, shrunk);
}

TEST(moved)
{
	struct watched *watched = watched_new();
	use_mappings();
	uintptr_t block = (uintptr_t)watch_block(watched);
	CHECK((uintptr_t)MUST(realloc((void *)block, 100 * BLOCK)) != block);
	check_unreachable(watched, "given up by realloc");
}

static void *trim_at_once(void *watched)
{
	release(watch_block(watched));
	allocate_again(watched);
	check_replaced(watched, "given up by free");
	return NULL;
}

/* The registration is a cache's, as in UCX: it works for as long as the pages stay. */
static void *trim_later(void *argument)
{
	struct watched *watched = argument;
	uint8_t *block = watch_block(watched);
	void *above = MUST(allocate(BLOCK));
	release(block);
	check_reachable(watched, watched->mr, watched->data);
	release(above);
	allocate_again(watched);
	check_replaced(watched, "given up by free");
	return NULL;
}

static void in_main_heap(void *(*body)(void *))
{
	struct watched *watched = watched_new();
	use_heap();
	body(watched);
}

static struct watched *in_a_threads_heap(void *(*body)(void *))
{
	struct watched *watched = watched_new();
	pthread_t thread;
	use_heap();
	CHECK_OK(pthread_create(&thread, NULL, body, watched));
	CHECK_OK(pthread_join(thread, NULL));
	return watched;
}

TEST(trimmed)
{
	in_main_heap(trim_at_once);
}

TEST(trimmed_by_a_later_free)
{
	in_main_heap(trim_later);
}

TEST(trimmed_off_a_threads_heap)
{
	in_a_threads_heap(trim_at_once);
}

TEST(trimmed_off_a_threads_heap_by_a_later_free)
{
	in_a_threads_heap(trim_later);
}

/* A block in the thread's cache holds the top of the heap up, until the thread's end frees it. */
static void *trim_at_exit(void *argument)
{
	struct watched *watched = argument;
	uint8_t *block = watch_block(watched), *cached;
	do
		cached = MUST(allocate(CACHED));
	while (cached < block);
	release(block);
	release(cached);
	check_reachable(watched, watched->mr, watched->data);
	return NULL;
}

TEST(trimmed_by_the_end_of_a_thread)
{
	check_unreachable(in_a_threads_heap(trim_at_exit), "given up by free");
}

TEST(dropped_from_the_middle_of_the_heap)
{
	struct watched *watched = watched_new();
	use_heap();
	uint8_t *block = watch_block(watched), *above = MUST(allocate(BLOCK));
	struct ibv_mr *kept = MUST(ibv_reg_mr(watched->rc.b->pd, above, PIECE, FULL_ACCESS));
	release(block);
	CHECK(malloc_trim(0));
	allocate_again(watched);
	check_replaced(watched, "given up by malloc_trim");
	check_reachable(watched, kept, above);
}

static void churn(void *seed)
{
	void *blocks[16];
	FOR_EACH(block, blocks)
		*block = MUST(allocate(rand_r(seed) % 8 ? SMALL : BLOCK));
	FOR_EACH(block, blocks)
		release(*block);
}

TEST(a_live_block_outlasts_its_neighbours)
{
	struct watched *watched = watched_new();
	unsigned int seeds[] = { choose_seed(), 1 };
	use_heap();
	uint8_t *before = MUST(allocate(PIECE)), *data = MUST(allocate(PIECE));
	MUST(ibv_reg_mr(watched->rc.b->pd, before, PIECE, FULL_ACCESS));
	watch(watched, data);
	release(before);
	struct repeater *other = repeat(churn, &seeds[1]);
	for (int round = 0; round < 200; round++) {
		churn(&seeds[0]);
		malloc_trim(0);
		check_reachable(watched, watched->mr, data);
	}
	stop_repeating(other);
	EXPECT_NO_MESSAGE();
}
