/* A limit that the device reports is exact, and what is freed counts no longer. */
#include <stdlib.h>

#include "support/job.h"

/* `make` may use `i`, and `destroy` is a function. */
#define CHECK_LIMIT(limit, make, error, destroy)                        \
	do {                                                            \
		void **objects = MUST(calloc(limit, sizeof(*objects))); \
		for (int round = 0; round < 2; round++) {               \
			uint32_t i;                                     \
			for (i = 0; i < (uint32_t)(limit); i++)         \
				objects[i] = MUST(make);                \
			CHECK_REFUSED(make, error);                     \
			while (i--)                                     \
				CHECK_OK(destroy(objects[i]));          \
		}                                                       \
		free(objects);                                          \
	} while (0)

TEST(jobs)
{
	struct ibv_context *context = device_open(0);
	uint32_t limit = device_attr(context).max_job_ids;
	CHECK_LIMIT(limit, job_alloc(context, i), ENOSPC, ibv_dealloc_job);
}

TEST(job_keys)
{
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_job *job = MUST(job_alloc(context, 1));
	uint32_t limit = device_attr(context).max_job_keys;
	CHECK_LIMIT(limit, ibv_create_jkey(pd, job), ENOSPC, ibv_destroy_jkey);
}

TEST(protection_domains)
{
	struct ibv_context *context = device_open(0);
	int limit = device_attr(context).orig_attr.max_pd;
	CHECK_LIMIT(limit, ibv_alloc_pd(context), ENOMEM, ibv_dealloc_pd);
}

TEST(queue_pairs)
{
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_cq *cq = MUST(ibv_create_cq(context, 1, NULL, NULL, 0));
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq };
	int limit = device_attr(context).orig_attr.max_qp;
	CHECK_LIMIT(limit, ibv_create_qp(pd, &attr), ENOMEM, ibv_destroy_qp);
}
