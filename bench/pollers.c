/* What a read costs when many threads poll.
 *
 *   ferrule run --netdev lo -- pollers THREADS
 *
 * Each thread has a CQ and two connected queue pairs, and does one 4 KiB read at a time. Prints the
 * CPU time of the whole process for each read, in microseconds.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "common.h"

enum { LENGTH = 4096, RUN_SECONDS = 2, MOST_THREADS = 1024 };

static struct ibv_pd *pd;
static struct ibv_ah_attr path;
static pthread_barrier_t all_connected;
static atomic_bool is_over;
static atomic_long total_reads;

static void *read_until_over(void *unused)
{
	char *memory = calloc(2, LENGTH), *source = memory + LENGTH;
	struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 2 * LENGTH,
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);

	need(memory && cq && mr, "allocating");

	struct ibv_qp *reader = create_rc(pd, cq), *target = create_rc(pd, cq);
	struct ibv_send_wr request = {
		.opcode = IBV_WR_RDMA_READ,
		.sg_list = &(struct ibv_sge){ (uintptr_t)memory, LENGTH, mr->lkey },
		.num_sge = 1,
		.wr.rdma = { (uintptr_t)source, mr->rkey },
	};
	long reads = 0;

	connect_rc(reader, path, target->qp_num);
	connect_rc(target, path, reader->qp_num);
	memset(source, 1, LENGTH);
	pthread_barrier_wait(&all_connected);
	pthread_barrier_wait(&all_connected);
	do {
		complete(reader, &request);
		reads++;
	} while (!is_over);
	need(!memcmp(memory, source, LENGTH), "comparing");
	total_reads += reads;
	return unused;
}

int main(int argc, char **argv)
{
	static pthread_t threads[MOST_THREADS];
	int count = argc == 2 ? atoi(argv[1]) : 0;

	need(count > 0 && count <= MOST_THREADS, "reading THREADS");
	need((pd = ibv_alloc_pd(open_first_device(&path))), "ibv_alloc_pd");
	pthread_barrier_init(&all_connected, NULL, count + 1);
	for (int i = 0; i < count; i++)
		need(!pthread_create(&threads[i], NULL, read_until_over, NULL), "pthread_create");

	/* Twice, since this thread may wait long for a core once the others are reading. */
	pthread_barrier_wait(&all_connected);

	double start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);

	pthread_barrier_wait(&all_connected);
	sleep(RUN_SECONDS);
	is_over = true;
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	printf("%.3f\n", (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - start) / total_reads * 1e6);
	return 0;
}
