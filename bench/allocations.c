/* The time of a malloc with its free, in nanoseconds: allocations none|live|freed
 *
 * With "live", 1000 registered blocks lie between those that are freed. With "freed", one of them
 * has been freed too, and is still registered.
 */
#include <string.h>

#include "common.h"

enum { REGIONS = 1000, SIZES = 8, PAIRS = 20000000 };

static size_t size_of(int i)
{
	return 64 * (1 + i % SIZES);
}

static void register_blocks(bool frees_one)
{
	static void *blocks[REGIONS], *gaps[REGIONS];
	struct ibv_ah_attr path;
	struct ibv_pd *pd = ibv_alloc_pd(open_first_device(&path));

	for (int i = 0; i < REGIONS; i++) {
		blocks[i] = calloc(1, 4096);
		gaps[i] = malloc(size_of(i));
		need(ibv_reg_mr(pd, blocks[i], 4096, IBV_ACCESS_LOCAL_WRITE), "ibv_reg_mr");
	}
	/* One of each size, far apart. */
	for (int i = 0; i < SIZES; i++)
		free(gaps[i * 121]);
	if (frees_one)
		free(blocks[0]);
}

int main(int argc, char **argv)
{
	need(argc == 2, "choosing none, live or freed");
	if (strcmp(argv[1], "none") != 0)
		register_blocks(strcmp(argv[1], "freed") == 0);

	double start = seconds();

	for (int i = 0; i < PAIRS; i++) {
		void *volatile block = malloc(size_of(i));

		free(block);
	}
	printf("%.2f\n", (seconds() - start) / PAIRS * 1e9);
	return 0;
}
