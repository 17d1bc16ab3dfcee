/* Memory regions beyond the plain kind, and the domains that hold them. */
#include <sys/mman.h>
#include <unistd.h>

#include "support/child.h"
#include "support/work.h"

enum { LENGTH = 5000 };

/* Writes a fresh pattern on a connection of its own, since a refusal breaks the connection. */
static uint32_t write_to(struct pair pair, uint32_t rkey, uint64_t addr, enum ibv_wc_status status)
{
	static uint32_t seed;
	struct endpoint *from = pair_sibling(pair).a;
	fill_pattern(from->buffer.data, LENGTH, ++seed);
	struct request request = request_new(from, IBV_WR_RDMA_WRITE, LENGTH);
	request.rkey = rkey;
	request.remote_addr = addr;
	COMPLETE(from, &request, status);
	return seed;
}

static void check_writable(struct pair pair, struct ibv_mr *mr, uint8_t *data)
{
	CHECK_PATTERN(data, LENGTH, write_to(pair, mr->rkey, (uintptr_t)data, IBV_WC_SUCCESS));
}

static void check_unwritable(struct pair pair, struct ibv_mr *mr, uint8_t *data)
{
	fill_blank(data, LENGTH);
	write_to(pair, mr->rkey, (uintptr_t)data, IBV_WC_REM_ACCESS_ERR);
	CHECK_BLANK(data, LENGTH);
}

TEST(a_chosen_iova)
{
	const uint64_t iovas[] = { 0, 0x7000, UINT64_C(0xffff000000000000) };
	struct pair pair = pair_of(IBV_QPT_RC);
	FOR_EACH(iova, iovas) {
		uint8_t *data = memory_new(2 * LENGTH);
		struct ibv_mr *mr =
			MUST(ibv_reg_mr_iova(pair.b->pd, data, 2 * LENGTH, *iova, FULL_ACCESS));
		check_unwritable(pair, mr, data);
		uint32_t seed = write_to(pair, mr->rkey, *iova + 100, IBV_WC_SUCCESS);
		CHECK_PATTERN(data + 100, LENGTH, seed);

		/* Local entries count from the iova too. */
		struct request request = request_new(pair.b, IBV_WR_RDMA_WRITE, LENGTH);
		request.sge[0] = (struct ibv_sge){ *iova + 100, LENGTH, mr->lkey };
		fill_blank(pair.a->buffer.data, LENGTH);
		COMPLETE(pair.b, &request, IBV_WC_SUCCESS);
		CHECK_PATTERN(pair.a->buffer.data, LENGTH, seed);
	}
}

TEST(bad_registrations)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	size_t page = sysconf(_SC_PAGESIZE);
	uint8_t *data = memory_new(4 * page);

	CHECK_REFUSED(ibv_reg_mr(pd, data, page, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK_REFUSED(ibv_reg_mr(pd, data, page, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
	CHECK_REFUSED(ibv_reg_mr(pd, data, page, 1 << 15), EINVAL);
	CHECK_REFUSED(ibv_reg_mr(pd, data, SIZE_MAX, 0), EINVAL);

	CHECK_OK(mprotect(data + page, page, PROT_READ));
	CHECK_REFUSED(ibv_reg_mr(pd, data, 2 * page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, data, 2 * page, IBV_ACCESS_REMOTE_READ))));
	CHECK_OK(munmap(data + 2 * page, page));
	CHECK_REFUSED(ibv_reg_mr(pd, data, 4 * page, 0), EFAULT);

	/* An optional flag is one that a device may ignore. */
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, data, page, IBV_ACCESS_RELAXED_ORDERING))));
	CHECK_OK(ibv_dealloc_pd(pd));
}

/* Touching it would raise SIGBUS, and a peer could make the library do that. */
TEST(a_mapping_past_the_end_of_its_file)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	const size_t sizes[] = { MIB, 256 * MIB };
	FOR_EACH(size, sizes) {
		int file = memfd_create("short", 0);
		CHECK_OK(ftruncate(file, *size / 2));
		void *data = mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
		CHECK(data != MAP_FAILED);
		CHECK_REFUSED(ibv_reg_mr(pd, data, *size, FULL_ACCESS), EFAULT);
		CHECK_REFUSED(ibv_reg_mr(pd, data, *size, IBV_ACCESS_REMOTE_READ), EFAULT);
		CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, data, *size / 2, FULL_ACCESS))));
	}
}

TEST(reregistration)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct buffer first = buffer_new(pair.b->pd, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_mr *mr = first.mr;
	check_unwritable(pair, mr, first.data);

	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
	check_writable(pair, mr, first.data);

	uint8_t *second = memory_new(LENGTH);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, LENGTH, 0));
	CHECK(mr->addr == second);
	check_writable(pair, mr, second);
	check_unwritable(pair, mr, first.data);

	struct ibv_pd *other = MUST(ibv_alloc_pd(pair.b->context));
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0));
	check_unwritable(pair, mr, second);
	CHECK_EQ(ibv_dealloc_pd(other), EBUSY);

	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_FLAGS_SUPPORTED, pair.b->pd, first.data, LENGTH,
			      FULL_ACCESS));
	CHECK_OK(ibv_dealloc_pd(other));
	check_writable(pair, mr, first.data);

	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			   IBV_ACCESS_REMOTE_WRITE) != 0);
	CHECK_EQ(errno, EINVAL);
	CHECK_OK(ibv_dereg_mr(mr));
}

TEST(the_null_region_reads_as_zero_and_discards_writes)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct ibv_mr *source = MUST(ibv_alloc_null_mr(pair.a->pd)),
		      *sink = MUST(ibv_alloc_null_mr(pair.b->pd));

	struct request request = request_new(pair.a, IBV_WR_RDMA_WRITE, LENGTH);
	request.sge[0].lkey = source->lkey;
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	for (int i = 0; i < LENGTH; i++)
		CHECK_EQ(pair.b->buffer.data[i], 0);

	uint8_t *data = pair.b->buffer.data;
	struct ibv_sge sge[] = { buffer_sge(&pair.b->buffer, 0, 2000),
				 buffer_sge(&pair.b->buffer, 2000, 100) };
	sge[0].lkey = sink->lkey;
	fill_blank(data, LENGTH);
	fill_pattern(pair.a->buffer.data + 2000, 100, 1);
	CHECK_OK(try_post_recv(pair.b, RECV_ID, sge, 2));
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 2100, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).byte_len, 2100);
	CHECK_BLANK(data, 2000);
	CHECK_PATTERN(data + 2000, 100, 1);

	CHECK_OK(ibv_dereg_mr(source));
	CHECK_OK(ibv_dereg_mr(sink));
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, size_t length)
{
	return ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = length });
}

TEST(device_memory_carries_traffic)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct ibv_dm *dm = MUST(alloc_dm(pair.b->context, 64 + LENGTH));
	CHECK_REFUSED(ibv_reg_dm_mr(pair.b->pd, dm, 64, LENGTH, FULL_ACCESS), EINVAL);
	CHECK_REFUSED(
		ibv_reg_dm_mr(pair.b->pd, dm, 68, LENGTH, FULL_ACCESS | IBV_ACCESS_ZERO_BASED),
		EINVAL);
	struct ibv_mr *mr = MUST(
		ibv_reg_dm_mr(pair.b->pd, dm, 64, LENGTH, FULL_ACCESS | IBV_ACCESS_ZERO_BASED));

	uint8_t *copy = memory_new(LENGTH);
	uint32_t seed = write_to(pair, mr->rkey, 0, IBV_WC_SUCCESS);
	CHECK_OK(ibv_memcpy_from_dm(copy, dm, 64, LENGTH));
	CHECK_PATTERN(copy, LENGTH, seed);

	fill_pattern(copy, LENGTH, 99);
	CHECK_OK(ibv_memcpy_to_dm(dm, 64, copy, LENGTH));
	struct request request = request_new(pair.b, IBV_WR_RDMA_WRITE, LENGTH);
	request.sge[0] = (struct ibv_sge){ 0, LENGTH, mr->lkey };
	COMPLETE(pair.b, &request, IBV_WC_SUCCESS);
	CHECK_PATTERN(pair.a->buffer.data, LENGTH, 99);

	CHECK(ibv_memcpy_to_dm(dm, 68, copy, LENGTH) != 0);
	CHECK(ibv_memcpy_from_dm(copy, dm, UINT64_MAX - 3, 8) != 0);
	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_free_dm(dm));
}

TEST(device_memory_runs_out)
{
	struct ibv_context *context = device_open(0);
	uint64_t size = device_attr(context).max_dm_size;
	for (int round = 0; round < 2; round++) {
		struct ibv_dm *all = MUST(alloc_dm(context, size));
		CHECK_REFUSED(alloc_dm(context, 64), ENOMEM);
		CHECK_OK(ibv_free_dm(all));
	}
	CHECK(alloc_dm(context, size + 1) == NULL);
}

TEST(a_parent_domain_may_allow_unprotected_allocations)
{
	/* From rdma-core 65 on. */
	enum { ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2 };
	struct pair pair = pair_of(IBV_QPT_RC);
	struct ibv_parent_domain_init_attr attr = { .pd = pair.b->pd, .comp_mask = 1 << 30 };
	CHECK_REFUSED(ibv_alloc_parent_domain(pair.b->context, &attr), EOPNOTSUPP);
	attr.comp_mask = ALLOW_CC_UNPROTECTED_ALLOC;
	pair.b->pd = MUST(ibv_alloc_parent_domain(pair.b->context, &attr));
	transfer(pair_sibling(pair), IBV_WR_SEND, 100);
}

TEST(a_parent_domain_stands_for_its_protection_domain)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	struct ibv_pd *pd = pair.b->pd;
	struct ibv_td *td = MUST(ibv_alloc_td(pair.b->context, &(struct ibv_td_init_attr){ 0 }));
	struct ibv_parent_domain_init_attr attr = { .td = td };
	CHECK_REFUSED(ibv_alloc_parent_domain(pair.b->context, &attr), EINVAL);
	attr.pd = pd;
	struct ibv_pd *parent = MUST(ibv_alloc_parent_domain(pair.b->context, &attr));

	/* A region of the parent through a queue pair of the domain, then the other way round. */
	struct buffer buffer = buffer_new(parent, LENGTH, FULL_ACCESS);
	check_writable(pair, buffer.mr, buffer.data);
	pair.b->pd = parent;
	struct pair on_parent = pair_sibling(pair);
	transfer(on_parent, IBV_WR_RDMA_WRITE, LENGTH);

	CHECK_EQ(ibv_dealloc_td(td), EBUSY);
	CHECK_EQ(ibv_dealloc_pd(parent), EBUSY);
	CHECK_OK(ibv_destroy_qp(on_parent.b->qp));
	CHECK_OK(ibv_dereg_mr(buffer.mr));
	CHECK_OK(ibv_dealloc_pd(parent));
	CHECK_OK(ibv_dealloc_td(td));
}

enum { KEYS = 1000 };

static void register_many(int channel, int unused)
{
	(void)unused;
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	uint32_t keys[KEYS];
	FOR_EACH(key, keys) {
		struct ibv_mr *mr = MUST(ibv_reg_mr(pd, keys, sizeof(keys), FULL_ACCESS));
		*key = mr->rkey;
		CHECK_OK(ibv_dereg_mr(mr));
	}
	TELL(channel, keys);
}

/* A key says nothing about the next, nor about that of a twin which was forked from the same
 * state. By chance a count would miss its range less than once in a billion runs. */
TEST(keys_are_unpredictable)
{
	uint32_t keys[2][KEYS];
	buffer_new(MUST(ibv_alloc_pd(device_open(0))), 8, FULL_ACCESS);
	FOR_EACH(twin, keys) {
		struct child child = child_start(register_many, 0);
		HEAR(child.channel, *twin);
		child_join(child);
	}
	for (int bit = 0; bit < 32; bit++) {
		int unlike_next = 0, unlike_twin = 0;
		for (int i = 0; i < KEYS; i++) {
			unlike_next += (keys[0][i] ^ keys[0][(i + 1) % KEYS]) >> bit & 1;
			unlike_twin += (keys[0][i] ^ keys[1][i]) >> bit & 1;
		}
		note("bit %d", bit);
		CHECK(unlike_next > 380 && unlike_next < 620);
		CHECK(unlike_twin > 380 && unlike_twin < 620);
	}
}
