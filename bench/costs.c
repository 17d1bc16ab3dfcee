/* What a device costs: idle CPU, and the time and memory to create queue pairs and regions.
 * Run it under `ferrule run`. Prints "name value unit" per line.
 */
#include <malloc.h>
#include <unistd.h>

#include "common.h"

enum { FEW = 1000, MANY = 10000 };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char buffer[4096];

static double heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();

	return heap.uordblks + heap.hblkhd;
}

static void create_qp(void)
{
	create_rc(pd, cq);
}

static void register_region(void)
{
	need(ibv_reg_mr(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE), "ibv_reg_mr");
}

/* The averages over the first FEW objects, and over the first MANY. */
static void measure(const char *name, void (*create)(void))
{
	double start = seconds(), heap = heap_bytes();

	for (int count = 1; count <= MANY; count++) {
		create();
		if (count != FEW && count != MANY)
			continue;
		printf("%s-time-of-%d %.2f us\n", name, count,
		       (seconds() - start) / count * 1e6);
		printf("%s-memory-of-%d %.0f B\n", name, count, (heap_bytes() - heap) / count);
	}
}

int main(void)
{
	struct ibv_ah_attr path;
	struct ibv_context *context = open_first_device(&path);
	double cpu;

	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	need(pd && cq, "allocating");
	measure("qp", create_qp);
	measure("mr", register_region);

	cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
	sleep(1);
	printf("idle-cpu %.0f us/s\n", (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu) * 1e6);
	return 0;
}
