/* For any allocator: the integration tests preload others than glibc's. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/given_up.h"

enum { BLOCK = 64 * MIB };

static void (*volatile release)(void *) = free;

/* Whether the allocator has given the page back to the kernel. */
static bool has_gone(const uint8_t *byte)
{
	unsigned char state = 0;
	void *page = (void *)((uintptr_t)byte & -sysconf(_SC_PAGESIZE));
	return mincore(page, 1, &state) != 0 || !(state & 1);
}

TEST(a_key_lasts_as_long_as_its_pages)
{
	struct watched *watched = watched_new();
	uint8_t *block = MUST(malloc(BLOCK)), *kept = MUST(malloc(PIECE));
	struct ibv_mr *mr = MUST(ibv_reg_mr(watched->rc.b->pd, kept, PIECE, FULL_ACCESS));
	watch(watched, block + BLOCK / 2);
	for (size_t size = 1; size < MIB; size *= 2)
		release(MUST(realloc(MUST(malloc(size)), 3 * size)));
	check_reachable(watched, watched->mr, watched->data);

	release(block);
	CHECK(has_gone(watched->data));
	check_unreachable(watched, "given up by *");
	check_reachable(watched, mr, kept);
}
