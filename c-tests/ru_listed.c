/* Jobs and PDCs for the tests of `ferrule stats` and `ferrule cluster --job` to look at. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "support/child.h"
#include "support/job.h"
#include "support/work.h"

enum { JOB = 42, OTHER_JOB = 43, LARGEST_TABLE = 65536, LENGTH = 100 };

/* An idle PDC closes, so traffic goes on until the case is killed. */
static void keep_writing(struct pair *pairs, int count)
{
	for (int64_t end = now_ms() + PATIENCE_MS; now_ms() < end; sleep_ms(10))
		for (int i = 0; i < count; i++)
			transfer(pairs[i], IBV_WR_RDMA_WRITE, LENGTH);
}

/* The test kills only the process that has started the case. */
static void say_ready(void)
{
	CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	printf("ready\n");
	fflush(stdout);
}

static struct endpoint *sibling(const struct endpoint *endpoint, uint32_t qpn,
				struct ibv_qp_semantics *semantics)
{
	struct endpoint model = *endpoint;
	model.options.qpn = qpn;
	model.options.semantics = semantics;
	return endpoint_sibling(&model);
}

/* Three QPs of PIDonFEP 1 write to one of PIDonFEP 2, and the third asks for order. */
TEST(pdcs)
{
	struct ibv_qp_semantics order = { .comp_mask = IBV_QP_SEMANTICS_MASK_MSG_ORDER,
					  .msg_order = IBV_ORDER_WAW };
	struct endpoint *first = ru_open(JOB, relative_qpn(1, 1));
	struct endpoint *target = ru_open(JOB, relative_qpn(2, 1));
	struct pair pairs[] = {
		{ first, target },
		{ sibling(first, relative_qpn(1, 2), NULL), target },
		{ sibling(first, relative_qpn(1, 3), &order), target },
	};
	FOR_EACH(pair, pairs) {
		endpoint_connect(pair->a, endpoint_address(target));
		transfer(*pair, IBV_WR_RDMA_WRITE, LENGTH);
	}
	printf("keys %u %u\n", first->job_key->jkey, target->job_key->jkey);
	say_ready();
	keep_writing(pairs, COUNT(pairs));
}

/* With --drop 100%, one packet is without a result nearly all the time. */
TEST(unanswered_writes)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	say_ready();
	for (int64_t end = now_ms() + PATIENCE_MS; now_ms() < end;) {
		post_new(pair.a, IBV_WR_RDMA_WRITE, LENGTH);
		CHECK_EQ(next_completion_sleeping(pair.a->send_cq).status, IBV_WC_RETRY_EXC_ERR);
	}
}

static struct ibv_job *largest_job(struct ibv_context *context, uint32_t id)
{
	struct ibv_job_attr attr = job_attr(id);
	attr.max_addr_entries = LARGEST_TABLE;
	return MUST(ibv_alloc_job(context, &attr, NULL));
}

static void insert(struct ibv_job *job, unsigned int index)
{
	struct ibv_ah_attr_ex entry;
	table_entry(&entry, (union ibv_gid){ .raw = { [10] = 0xff, 0xff, 127, 0, 0, 9 } }, index);
	CHECK_OK(ibv_insert_addr(job, &entry, index));
}

static void share(int channel, int unused)
{
	(void)unused;
	struct ibv_job *job;
	CHECK_OK(ibv_import_job(device_open(0), hear_fd(channel), &job));
	insert(job, LARGEST_TABLE - 1);
	tell_done(channel);
	is_readable(channel, PATIENCE_MS);
}

/* One table has two entries and another process, and one is full. A job and a key have ended. */
TEST(tables)
{
	struct child sharer = child_start(share, 0);
	struct ibv_context *context = device_open(0);
	struct ibv_job *sparse = largest_job(context, JOB), *full = largest_job(context, OTHER_JOB);
	insert(sparse, 7);
	insert(sparse, 300);
	CHECK_OK(ibv_remove_addr(sparse, 300));
	for (unsigned int index = 0; index < LARGEST_TABLE; index++)
		insert(full, index);
	CHECK_OK(ibv_destroy_jkey(MUST(ibv_create_jkey(MUST(ibv_alloc_pd(context)), sparse))));
	CHECK_OK(ibv_dealloc_job(MUST(job_alloc(context, 44))));

	int fd;
	struct ibv_job *second_handle;
	CHECK_OK(ibv_export_job(sparse, &fd));
	CHECK_OK(ibv_import_job(context, fd, &second_handle));
	CHECK_OK(ibv_dealloc_job(second_handle));
	tell_fd(sharer.channel, fd);
	hear_done(sharer.channel);
	say_ready();
	sleep_ms(PATIENCE_MS);
}

/* For a host of a cluster. */
TEST(inherited_job)
{
	int fd = atoi(MUST(getenv("UET_JOB_FD")));
	struct ibv_job_attr attr = { 0 };
	for (int device = 0; device < device_count(); device++) {
		struct ibv_job *job;
		CHECK_OK(ibv_import_job(device_open(device), fd, &job));
		CHECK_OK(ibv_query_job(job, &attr));
		CHECK_EQ(attr.id, atoi(MUST(getenv("UET_JOB_ID"))));
	}
	printf("host %s has job %u\n", MUST(getenv("FERRULE_RANK")), attr.id);
}
