/* What a device costs: idle CPU, and the time and memory to create queue pairs and regions.
 * Run it under `ferrule run`. Prints "name value unit" per line.
 */
#include <infiniband/verbs.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { FEW = 1000, MANY = 10000 };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char buffer[4096];

static double seconds(clockid_t clock)
{
	struct timespec t;

	clock_gettime(clock, &t);
	return t.tv_sec + t.tv_nsec * 1e-9;
}

static void *need(void *object, const char *what)
{
	if (!object) {
		perror(what);
		exit(1);
	}
	return object;
}

static double heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();

	return heap.uordblks + heap.hblkhd;
}

static void create_qp(void)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};

	need(ibv_create_qp(pd, &attr), "ibv_create_qp");
}

static void register_region(void)
{
	need(ibv_reg_mr(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE), "ibv_reg_mr");
}

/* The averages over the first FEW objects, and over the first MANY. */
static void measure(const char *name, void (*create)(void))
{
	double start = seconds(CLOCK_MONOTONIC), heap = heap_bytes();

	for (int count = 1; count <= MANY; count++) {
		create();
		if (count != FEW && count != MANY)
			continue;
		printf("%s-time-of-%d %.2f us\n", name, count,
		       (seconds(CLOCK_MONOTONIC) - start) / count * 1e6);
		printf("%s-memory-of-%d %.0f B\n", name, count, (heap_bytes() - heap) / count);
	}
}

int main(void)
{
	struct ibv_device **devices = need(ibv_get_device_list(NULL), "ibv_get_device_list");
	struct ibv_context *context = need(ibv_open_device(need(devices[0], "no device")), "open");
	double cpu;

	pd = need(ibv_alloc_pd(context), "ibv_alloc_pd");
	cq = need(ibv_create_cq(context, 1, NULL, NULL, 0), "ibv_create_cq");
	measure("qp", create_qp);
	measure("mr", register_region);

	cpu = seconds(CLOCK_PROCESS_CPUTIME_ID);
	sleep(1);
	printf("idle-cpu %.0f us/s\n", (seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu) * 1e6);
	return 0;
}
