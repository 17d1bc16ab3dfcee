/* ibv_reg_mr_ex, wide and chosen keys, derived regions and attachment. */
#include <sys/mman.h>

#include "support/job.h"
#include "support/outside.h"
#include "support/work.h"

enum { JOB = 42, LENGTH = 3000 };

static struct ibv_mr *register_with_job(struct endpoint *owner, struct ibv_job_key *key)
{
	struct ibv_mr_init_attr attr = region_attr(memory_new(LENGTH), LENGTH);
	attr.comp_mask |= IBV_REG_MR_MASK_JKEY;
	attr.job_key = key;
	return ibv_reg_mr_ex(owner->pd, &attr);
}

static struct ibv_mr *register_with_rkey(struct ibv_pd *pd, uint64_t rkey)
{
	struct ibv_mr_init_attr attr = region_attr(memory_new(LENGTH), LENGTH);
	attr.comp_mask |= IBV_REG_MR_MASK_RKEY;
	attr.rkey = rkey;
	return ibv_reg_mr_ex(pd, &attr);
}

static struct ibv_mr_init_attr window_attr(struct ibv_mr *parent, size_t offset, size_t length)
{
	struct ibv_mr_init_attr attr = region_attr((uint8_t *)parent->addr + offset, length);
	attr.comp_mask |= IBV_REG_MR_MASK_CUR_MR;
	attr.cur_mr = parent;
	return attr;
}

static struct ibv_job_key *key_of_another_job(struct endpoint *owner)
{
	return MUST(ibv_create_jkey(owner->pd, MUST(job_alloc(owner->context, JOB + 1))));
}

/* Writes LENGTH bytes to `addr` of the region, which must be `data` if that succeeds. */
static void check_write(struct pair pair, const struct ibv_mr *mr, uint64_t addr, uint8_t *data,
			enum ibv_wc_status status)
{
	fill_pattern(pair.a->buffer.data, LENGTH, 1);
	fill_blank(data, LENGTH);
	struct request request = request_to(pair.a, IBV_WR_RDMA_WRITE, LENGTH, mr);
	request.remote_addr = addr;
	COMPLETE(pair.a, &request, status);
	if (status == IBV_WC_SUCCESS)
		CHECK_PATTERN(data, LENGTH, 1);
	else
		CHECK_BLANK(data, LENGTH);
}

static void check_write_at_start(struct pair pair, const struct ibv_mr *mr,
				 enum ibv_wc_status status)
{
	check_write(pair, mr, (uintptr_t)mr->addr, mr->addr, status);
}

TEST(every_region_has_wide_keys)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	struct ibv_mr *regions[16];
	FOR_EACH(mr, regions) {
		size_t length = mr == regions ? 4 * MIB : 16 * KIB + 137;
		struct ibv_mr_init_attr attr = region_attr(memory_new(length), length);
		*mr = (mr - regions) % 2 ? MUST(ibv_reg_mr_ex(pd, &attr)) :
					   buffer_new(pd, length, FULL_ACCESS).mr;
		CHECK((*mr)->lkey && (*mr)->lkey64 && (*mr)->rkey64);
		CHECK((*mr)->pd == pd && (*mr)->context == pd->context && (*mr)->length == length);
		for (struct ibv_mr **earlier = regions; earlier < mr; earlier++)
			CHECK((*earlier)->lkey != (*mr)->lkey &&
			      (*earlier)->lkey64 != (*mr)->lkey64);
	}
	FOR_EACH(mr, regions)
		CHECK_OK(ibv_dereg_mr(*mr));
}

TEST(memory_is_named_in_exactly_one_way)
{
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	struct ibv_mr_init_attr attr = region_attr(memory_new(8), 8);
	const uint64_t masks[] = { 0,
				   IBV_REG_MR_MASK_IOVA,
				   IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD,
				   IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD_OFFSET,
				   IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET,
				   IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_IOVA };
	FOR_EACH(mask, masks) {
		attr.comp_mask = *mask;
		CHECK_REFUSED(ibv_reg_mr_ex(pd, &attr), EINVAL);
	}
}

TEST(remote_addresses_follow_the_iova)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	uint8_t *data = memory_new(2 * LENGTH);
	struct ibv_mr_init_attr attr = region_attr(data, 2 * LENGTH);
	attr.comp_mask |= IBV_REG_MR_MASK_IOVA;
	attr.iova = 0x5000;
	struct ibv_mr *mr = MUST(ibv_reg_mr_ex(pair.b->pd, &attr));
	check_write(pair, mr, 0x5000 + 100, data + 100, IBV_WC_SUCCESS);
	check_write(pair, mr, 0, data, IBV_WC_REM_ACCESS_ERR);
	check_write_at_start(pair, mr, IBV_WC_REM_ACCESS_ERR);
}

TEST(zero_based_is_for_peers_only)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	struct buffer region = buffer_new(pair.b->pd, 2 * LENGTH,
					  FULL_ACCESS | IBV_ACCESS_ZERO_BASED);
	check_write_at_start(pair, region.mr, IBV_WC_REM_ACCESS_ERR);
	check_write(pair, region.mr, 100, region.data + 100, IBV_WC_SUCCESS);

	struct request request = request_new(pair.b, IBV_WR_RDMA_WRITE, LENGTH);
	request.sge[0] = buffer_sge(&region, 100, LENGTH);
	fill_blank(pair.a->buffer.data, LENGTH);
	COMPLETE(pair.b, &request, IBV_WC_SUCCESS);
	CHECK_PATTERN(pair.a->buffer.data, LENGTH, 1);
}

/* As a large static buffer is, in a program that is not position-independent. */
TEST(a_zero_based_region_that_is_longer_than_its_address)
{
	enum { ADDRESS = 8 * MIB, SIZE = 2 * ADDRESS };
	struct pair pair = pair_of(IBV_QPT_RU);
	uint8_t *data = mmap((void *)ADDRESS, SIZE, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK_EQ(data, ADDRESS);
	struct ibv_mr *mr = MUST(ibv_reg_mr(pair.a->pd, data, SIZE, IBV_ACCESS_ZERO_BASED));
	struct request request = request_new(pair.a, IBV_WR_RDMA_WRITE, LENGTH);
	fill_pattern(data, LENGTH, 1);
	fill_pattern(data + ADDRESS, LENGTH, 2);

	/* Only an offset, and only an address. */
	for (int i = 0; i < 2; i++) {
		request.sge[0] = (struct ibv_sge){ i * SIZE, LENGTH, mr->lkey };
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
		CHECK_PATTERN(pair.b->buffer.data, LENGTH, 1 + i);
	}
	record_messages();
	request.sge[0].addr = ADDRESS;
	COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
	EXPECT_MESSAGE("%#x could be an offset or an address", ADDRESS);
}

TEST(small_chosen_keys_never_meet_the_devices_own)
{
	enum { REGIONS = 20000 };
	struct ibv_pd *pd = ru_open(JOB, ANY_QPN)->pd;
	struct ibv_mr_init_attr attr = region_attr(memory_new(LENGTH), LENGTH);
	attr.comp_mask |= IBV_REG_MR_MASK_RKEY;
	for (attr.rkey = 1; attr.rkey <= REGIONS; attr.rkey++)
		CHECK(MUST(ibv_reg_mr_ex(pd, &attr))->rkey >= 1 << 24);
	CHECK_REFUSED(register_with_rkey(pd, MUST(ibv_reg_mr_ex(pd, &attr))->rkey), EEXIST);
}

TEST(rc_refuses_a_key_that_it_would_cut_short)
{
	struct options options = default_options(IBV_QPT_RC);
	options.api = BUILDERS;
	struct pair pair = pair_open(&options);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(pair.a->qp);
	ibv_wr_start(qp);
	ibv_wr_rdma_write64(qp, UINT64_C(1) << 32 | pair.b->buffer.mr->rkey, pair.a->peer.buffer);
	ibv_wr_set_sge(qp, pair.a->buffer.mr->lkey, (uintptr_t)pair.a->buffer.data, LENGTH);
	CHECK(ibv_wr_complete(qp) != 0);
	transfer(pair, IBV_WR_RDMA_WRITE, LENGTH);
}

TEST(chosen_remote_keys)
{
	const uint64_t keys[] = { 1, 0x1234, UINT32_MAX, UINT64_C(0xabcd00001234) };
	struct pair pair = pair_of(IBV_QPT_RU);
	struct ibv_pd *other = MUST(ibv_alloc_pd(pair.b->context));
	CHECK_REFUSED(register_with_rkey(pair.b->pd, 0), EINVAL);

	FOR_EACH(key, keys) {
		note("key %#jx", (uintmax_t)*key);
		struct ibv_mr *mr = MUST(register_with_rkey(pair.b->pd, *key));
		CHECK_EQ(mr->rkey64, *key);
		CHECK_REFUSED(register_with_rkey(pair.b->pd, *key), EEXIST);
		MUST(register_with_rkey(other, *key));
		check_write_at_start(pair, mr, IBV_WC_SUCCESS);

		struct ibv_mr gone = *mr;
		CHECK_OK(ibv_dereg_mr(mr));
		check_write_at_start(pair, &gone, IBV_WC_REM_ACCESS_ERR);
		check_write_at_start(pair, MUST(register_with_rkey(pair.b->pd, *key)),
				     IBV_WC_SUCCESS);
	}
}

TEST(reregistration_keeps_a_chosen_key)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	struct ibv_mr *mr = MUST(register_with_rkey(pair.b->pd, 0x1234));
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory_new(LENGTH), LENGTH,
			      0));
	CHECK_EQ(mr->rkey64, 0x1234);
	check_write_at_start(pair, mr, IBV_WC_SUCCESS);
}

TEST(a_derived_region_is_a_window)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	struct ibv_mr_init_attr attr = region_attr(memory_new(3 * LENGTH), 3 * LENGTH);
	attr.comp_mask |= IBV_REG_MR_MASK_DERIVE_CNT;
	attr.derive_cnt = 2;
	struct ibv_mr *parent = MUST(ibv_reg_mr_ex(pair.b->pd, &attr));

	attr = window_attr(parent, LENGTH, LENGTH);
	attr.comp_mask |= IBV_REG_MR_MASK_JKEY | IBV_REG_MR_MASK_RKEY;
	attr.job_key = pair.b->job_key;
	attr.rkey = 0x1234;
	struct ibv_mr *window = MUST(ibv_reg_mr_ex(pair.b->pd, &attr));
	CHECK(window->lkey != parent->lkey && window->rkey64 == 0x1234);
	uint8_t *start = window->addr;
	check_write_at_start(pair, window, IBV_WC_SUCCESS);
	check_write(pair, window, (uintptr_t)start - 1, start - 1, IBV_WC_REM_ACCESS_ERR);
	check_write(pair, window, (uintptr_t)start + 1, start + 1, IBV_WC_REM_ACCESS_ERR);

	attr = window_attr(parent, 0, 3 * LENGTH);
	attr.access = IBV_ACCESS_REMOTE_READ;
	struct ibv_mr *read_only = MUST(ibv_reg_mr_ex(pair.b->pd, &attr));
	check_write_at_start(pair, read_only, IBV_WC_REM_ACCESS_ERR);
	check_write_at_start(pair, parent, IBV_WC_SUCCESS);

	CHECK_OK(ibv_dereg_mr(window));
	CHECK_EQ(ibv_dereg_mr(parent), EBUSY);
	CHECK_OK(ibv_dereg_mr(read_only));
	CHECK_OK(ibv_dereg_mr(parent));
}

TEST(a_window_is_zero_based_or_not_whatever_its_parent)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	for (int bits = 0; bits < 4; bits++) {
		bool zero_parent = bits & 1, zero_window = bits & 2;
		note("zero-based: parent %d, window %d", zero_parent, zero_window);
		struct ibv_mr_init_attr attr = region_attr(memory_new(3 * LENGTH), 3 * LENGTH);
		attr.access |= zero_parent ? IBV_ACCESS_ZERO_BASED : 0;
		struct ibv_mr *parent = MUST(ibv_reg_mr_ex(pair.b->pd, &attr));

		attr = window_attr(parent, LENGTH, LENGTH);
		attr.access |= zero_window ? IBV_ACCESS_ZERO_BASED : 0;
		struct ibv_mr *window = MUST(ibv_reg_mr_ex(pair.b->pd, &attr));
		uint8_t *data = window->addr;
		uint64_t start = zero_window ? 0 : (uintptr_t)data;
		check_write(pair, window, start, data, IBV_WC_SUCCESS);
		check_write(pair, window, start + 1, data + 1, IBV_WC_REM_ACCESS_ERR);

		attr.length = 2 * LENGTH + 1;
		CHECK_REFUSED(ibv_reg_mr_ex(pair.b->pd, &attr), EINVAL);
	}
}

TEST(bad_derivations)
{
	struct endpoint *owner = ru_open(JOB, ANY_QPN);
	struct ibv_mr *parent = owner->buffer.mr;

	struct ibv_mr_init_attr attr = window_attr(parent, 0, 8);
	CHECK_REFUSED(ibv_reg_mr_ex(MUST(ibv_alloc_pd(owner->context)), &attr), EINVAL);
	attr.cur_mr = MUST(ibv_alloc_null_mr(owner->pd));
	CHECK_REFUSED(ibv_reg_mr_ex(owner->pd, &attr), EINVAL);
	attr = window_attr(parent, 1, parent->length);
	CHECK_REFUSED(ibv_reg_mr_ex(owner->pd, &attr), EINVAL);
	attr = window_attr(parent, 0, 8);
	attr.comp_mask |= IBV_REG_MR_MASK_IOVA;
	attr.iova = (uintptr_t)parent->addr - 1;
	CHECK_REFUSED(ibv_reg_mr_ex(owner->pd, &attr), EINVAL);

	/* Other memory under the parent's addresses, and rights that the parent lacks. */
	attr = window_attr(parent, 0, 8);
	attr.comp_mask |= IBV_REG_MR_MASK_IOVA;
	attr.iova = (uintptr_t)parent->addr;
	attr.addr = memory_new(8);
	CHECK(ibv_reg_mr_ex(owner->pd, &attr) == NULL);
	attr = window_attr(buffer_new(owner->pd, 8, IBV_ACCESS_LOCAL_WRITE).mr, 0, 8);
	CHECK(ibv_reg_mr_ex(owner->pd, &attr) == NULL);

	attr = window_attr(MUST(register_with_job(owner, owner->job_key)), 0, 8);
	CHECK_REFUSED(ibv_reg_mr_ex(owner->pd, &attr), EINVAL);
	attr.comp_mask |= IBV_REG_MR_MASK_JKEY;
	attr.job_key = key_of_another_job(owner);
	CHECK_REFUSED(ibv_reg_mr_ex(owner->pd, &attr), EINVAL);
	attr.job_key = owner->job_key;
	MUST(ibv_reg_mr_ex(owner->pd, &attr));
	CHECK_OK(ibv_dereg_mr(parent));
}

TEST(a_job_key_of_another_domain)
{
	struct endpoint *owner = ru_open(JOB, ANY_QPN);
	struct ibv_job_key *key =
		MUST(ibv_create_jkey(MUST(ibv_alloc_pd(owner->context)), owner->job));
	CHECK_REFUSED(register_with_job(owner, key), EINVAL);
}

TEST(bad_attachments)
{
	struct endpoint *owner = ru_open(JOB, ANY_QPN), *sibling = endpoint_sibling(owner);
	struct ibv_mr *mr = buffer_new(owner->pd, 8, IBV_ACCESS_LOCAL_WRITE).mr;
	struct ibv_qp_init_attr_ex attr = qp_init_attr(owner);
	attr.comp_mask = IBV_QP_INIT_ATTR_PD;
	struct ibv_qp *without_job = MUST(ibv_create_qp_ex(owner->context, &attr));
	attr.qp_type = IBV_QPT_RC;
	struct ibv_qp *rc = MUST(ibv_create_qp_ex(owner->context, &attr));

	CHECK_EQ(ibv_attach_mr(rc, mr), EINVAL);
	CHECK_EQ(ibv_attach_mr(owner->qp, buffer_new(MUST(ibv_alloc_pd(owner->context)), 8, 0).mr),
		 EINVAL);
	CHECK_EQ(ibv_attach_mr(owner->qp, MUST(ibv_alloc_null_mr(owner->pd))), EINVAL);
	struct ibv_alloc_dm_attr dm_attr = { .length = 64 };
	struct ibv_dm *dm = MUST(ibv_alloc_dm(owner->context, &dm_attr));
	struct ibv_mr *on_device = MUST(ibv_reg_dm_mr(owner->pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED));
	CHECK_EQ(ibv_attach_mr(owner->qp, on_device), EINVAL);
	CHECK_EQ(
		ibv_attach_mr(owner->qp, MUST(register_with_job(owner, key_of_another_job(owner)))),
		EINVAL);

	/* The wrong job is reported ahead of the attachment that exists. */
	struct ibv_mr *of_job = MUST(register_with_job(owner, owner->job_key));
	CHECK_OK(ibv_attach_mr(owner->qp, of_job));
	CHECK_EQ(ibv_attach_mr(without_job, of_job), EINVAL);

	CHECK_EQ(ibv_detach_mr(owner->qp, mr), EINVAL);
	CHECK_OK(ibv_attach_mr(owner->qp, mr));
	CHECK_EQ(ibv_attach_mr(owner->qp, mr), EBUSY);
	CHECK_EQ(ibv_attach_mr(sibling->qp, mr), EBUSY);
	CHECK_EQ(ibv_detach_mr(sibling->qp, mr), EINVAL);
	CHECK_OK(ibv_detach_mr(owner->qp, mr));
	CHECK_OK(ibv_attach_mr(sibling->qp, mr));
}

TEST(an_attachment_holds_the_region_until_the_queue_pair_goes)
{
	struct pair pair = pair_of(IBV_QPT_RU), other = pair_sibling(pair);
	struct ibv_mr *regions[] = { buffer_new(pair.b->pd, LENGTH, FULL_ACCESS).mr,
				     buffer_new(pair.b->pd, LENGTH, FULL_ACCESS).mr };
	FOR_EACH(mr, regions) {
		CHECK_OK(ibv_attach_mr(pair.b->qp, *mr));
		CHECK_EQ(ibv_dereg_mr(*mr), EBUSY);
		check_write_at_start(pair, *mr, IBV_WC_SUCCESS);
		check_write_at_start(other, *mr, IBV_WC_REM_ACCESS_ERR);
	}
	CHECK_OK(ibv_destroy_qp(pair.b->qp));
	FOR_EACH(mr, regions) {
		check_write_at_start(other, *mr, IBV_WC_SUCCESS);
		CHECK_OK(ibv_dereg_mr(*mr));
	}
}

TEST(regions_that_cannot_be_registered_again)
{
	struct endpoint *owner = ru_open(JOB, ANY_QPN);
	struct ibv_mr *attached = buffer_new(owner->pd, 8, FULL_ACCESS).mr,
		      *parent = owner->buffer.mr;
	CHECK_OK(ibv_attach_mr(owner->qp, attached));
	struct ibv_mr_init_attr attr = window_attr(parent, 0, 8);
	struct ibv_mr *regions[] = { attached, parent, MUST(ibv_reg_mr_ex(owner->pd, &attr)),
				     MUST(register_with_job(owner, owner->job_key)) };
	FOR_EACH(mr, regions) {
		note("region %td", mr - regions);
		CHECK(ibv_rereg_mr(*mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
				   IBV_ACCESS_LOCAL_WRITE) != 0);
		CHECK_EQ(errno, EINVAL);
	}
}
