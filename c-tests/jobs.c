/* Jobs, their address tables and their keys, within one process. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "support/job.h"
#include "support/work.h"

static struct ibv_job_attr query_job(struct ibv_job *job)
{
	struct ibv_job_attr attr = {
		.comp_mask = IBV_JOB_ATTR_ID | IBV_JOB_ATTR_MAX_ADDR_ENTRIES |
			     IBV_JOB_ATTR_PORT_NUM | IBV_JOB_ATTR_SGID_INDEX,
	};
	uint32_t asked = attr.comp_mask;
	CHECK_OK(ibv_query_job(job, &attr));
	CHECK_EQ(attr.comp_mask, asked);
	return attr;
}

TEST(allocation_and_query)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job_attr attr = job_attr(0x123456);
	/* Without their mask bits, these mean nothing. */
	attr.port_num = attr.sgid_index = 99;
	struct ibv_job *job = MUST(ibv_alloc_job(context, &attr, &attr));
	CHECK(job->context == context && job->user_context == &attr);

	struct ibv_job_attr found = query_job(job);
	CHECK_EQ(found.id, 0x123456);
	CHECK(found.max_addr_entries >= TABLE_SIZE);
	CHECK_EQ(found.port_num, PORT);
	CHECK_EQ(found.sgid_index, 0);
	CHECK_EQ(ibv_query_job(job, NULL), EINVAL);

	CHECK_REFUSED(job_alloc(context, 0x123456), EEXIST);
	CHECK_REFUSED(job_alloc(device_open(0), 0x123456), EEXIST);
	CHECK_OK(ibv_dealloc_job(job));

	attr.comp_mask |= IBV_JOB_ATTR_PORT_NUM | IBV_JOB_ATTR_SGID_INDEX;
	attr.port_num = 0;
	attr.sgid_index = 1;
	found = query_job(MUST(ibv_alloc_job(context, &attr, NULL)));
	CHECK(found.port_num == PORT && found.sgid_index == 1);
}

TEST(bad_allocations)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job_attr good = job_attr(1);
	good.comp_mask |= IBV_JOB_ATTR_PORT_NUM | IBV_JOB_ATTR_SGID_INDEX;
	struct ibv_job_attr bad[] = { good, good, good, good, good, good, good, good };
	bad[0].max_addr_entries = 0;
	bad[1].max_addr_entries = device_attr(context).max_addr_entries + 1;
	bad[2].port_num = 2;
	bad[3].sgid_index = port_attr(context).gid_tbl_len;
	bad[4].comp_mask &= ~IBV_JOB_ATTR_ID;
	bad[5].comp_mask &= ~IBV_JOB_ATTR_MAX_ADDR_ENTRIES;
	/* A request carries 24 bits. */
	bad[6].id = 1 << 24;
	bad[7].id = 1u << 31 | 1;
	good.id = (1 << 24) - 1;
	FOR_EACH(attr, bad) {
		note("attributes %td", attr - bad);
		CHECK_REFUSED(ibv_alloc_job(context, attr, NULL), EINVAL);
	}
	MUST(ibv_alloc_job(context, &good, NULL));
}

static void check_entry(struct ibv_job *job, unsigned int index,
			const struct ibv_ah_attr_ex *expected)
{
	struct ibv_ah_attr_ex found;
	memset(&found, 0, sizeof(found));
	CHECK_OK(ibv_query_addr(job, index, &found));
	/* The route may change this one. */
	found.ah_attr.grh.hop_limit = expected->ah_attr.grh.hop_limit;
	CHECK_OK(memcmp(&found, expected, sizeof(found)));
}

TEST(the_address_table)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job *job = MUST(job_alloc(context, 1));
	unsigned int size = query_job(job).max_addr_entries;
	struct ibv_ah_attr_ex first, second, found;
	table_entry(&first, device_gid(context, 0), relative_qpn(10, 15));
	/* The form ::a.b.c.d, without the ffff. */
	table_entry(&second, (union ibv_gid){ .raw = { [12] = 127, 0, 0, 9 } }, absolute_qpn(1, 2));
	second.ah_attr.grh.traffic_class = 0x20;

	CHECK(ibv_query_addr(job, 3, &found) != 0);
	CHECK_OK(ibv_insert_addr(job, &first, 3));
	CHECK_OK(ibv_insert_addr(job, &first, size - 1));
	check_entry(job, 3, &first);
	CHECK_OK(ibv_insert_addr(job, &second, 3));
	check_entry(job, 3, &second);
	CHECK_OK(ibv_remove_addr(job, 3));
	CHECK(ibv_query_addr(job, 3, &found) != 0);
	check_entry(job, size - 1, &first);

	CHECK_EQ(ibv_insert_addr(job, &first, size), EINVAL);
	CHECK_EQ(ibv_query_addr(job, size, &found), EINVAL);
	CHECK_EQ(ibv_remove_addr(job, size), EINVAL);
}

TEST(bad_addresses)
{
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_job *job = MUST(job_alloc(context, 1));
	struct ibv_ah_attr_ex good;
	table_entry(&good, device_gid(context, 0), relative_qpn(1, 1));
	CHECK_OK(ibv_insert_addr(job, &good, 0));

	struct ibv_ah_attr_ex bad[] = { good, good, good, good };
	bad[0].remote_qpn |= 1 << 24;
	bad[1].ah_attr.port_num = 2;
	bad[2].ah_attr.is_global = 0;
	/* IPv6, where the source is IPv4. */
	bad[3].ah_attr.grh.dgid = (union ibv_gid){ .raw = { [15] = 1 } };
	FOR_EACH(attr, bad) {
		note("address %td", attr - bad);
		CHECK_EQ(ibv_insert_addr(job, attr, 0), EINVAL);
		CHECK_REFUSED(ibv_create_ah_ex(pd, attr), EINVAL);
		check_entry(job, 0, &good);
	}

	struct ibv_ah *ah = MUST(ibv_create_ah_ex(pd, &good));
	CHECK(&ibv_ah_to_ah_ex(ah)->ah_base == ah && ah->pd == pd);
	CHECK_EQ(ibv_ah_to_ah_ex(ah)->remote_qpn, good.remote_qpn);
	CHECK(ibv_ah_to_ah_ex(NULL) == NULL);
	CHECK_OK(ibv_destroy_ah(ah));
	CHECK_OK(ibv_dealloc_pd(pd));
}

TEST(the_largest_table_holds_every_entry)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job_attr attr = job_attr(1);
	attr.max_addr_entries = device_attr(context).max_addr_entries;
	struct ibv_job *job = MUST(ibv_alloc_job(context, &attr, NULL));

	struct ibv_ah_attr_ex entry;
	table_entry(&entry, device_gid(context, 0), 0);
	for (entry.remote_qpn = 0; entry.remote_qpn < attr.max_addr_entries; entry.remote_qpn++)
		CHECK_OK(ibv_insert_addr(job, &entry, entry.remote_qpn));
	CHECK_EQ(ibv_insert_addr(job, &entry, entry.remote_qpn), EINVAL);
	for (entry.remote_qpn = 0; entry.remote_qpn < attr.max_addr_entries; entry.remote_qpn++)
		check_entry(job, entry.remote_qpn, &entry);
}

TEST(a_key_holds_its_job_and_its_domain)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job *job = MUST(job_alloc(context, 1));
	struct ibv_pd *pds[] = { MUST(ibv_alloc_pd(context)), MUST(ibv_alloc_pd(context)) };
	struct ibv_job_key *keys[] = { MUST(ibv_create_jkey(pds[0], job)),
				       MUST(ibv_create_jkey(pds[1], job)) };
	CHECK(keys[0]->jkey != 0 && keys[1]->jkey != 0 && keys[0]->jkey != keys[1]->jkey);

	for (int i = 0; i < 2; i++) {
		CHECK(keys[i]->pd == pds[i]);
		CHECK_EQ(ibv_dealloc_job(job), EBUSY);
		CHECK_EQ(ibv_dealloc_pd(pds[i]), EBUSY);
		CHECK_OK(ibv_destroy_jkey(keys[i]));
		CHECK_OK(ibv_dealloc_pd(pds[i]));
	}
	CHECK_OK(ibv_dealloc_job(job));
}

TEST(queue_pairs_and_regions_hold_a_key)
{
	struct endpoint *endpoint = ru_open(1, ANY_QPN);
	CHECK_EQ(ibv_destroy_jkey(endpoint->job_key), EBUSY);

	struct ibv_mr_init_attr attr = region_attr(memory_new(8), 8);
	attr.comp_mask |= IBV_REG_MR_MASK_JKEY;
	attr.job_key = endpoint->job_key;
	struct ibv_mr *mr = MUST(ibv_reg_mr_ex(endpoint->pd, &attr));
	CHECK_OK(ibv_destroy_qp(endpoint->qp));
	CHECK_EQ(ibv_destroy_jkey(endpoint->job_key), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_destroy_jkey(endpoint->job_key));
}

TEST(imports_share_one_table)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job *job = MUST(job_alloc(context, 7)), *near, *far;
	int fd;
	CHECK_EQ(ibv_export_job(job, NULL), EINVAL);
	CHECK_OK(ibv_export_job(job, &fd));
	CHECK_OK(ibv_import_job(context, fd, &near));
	CHECK_OK(ibv_import_job(device_open(0), fd, &far));
	CHECK_OK(close(fd));
	CHECK(near != job && far->context != context);
	CHECK_EQ(query_job(far).id, 7);

	struct ibv_ah_attr_ex entry;
	table_entry(&entry, device_gid(context, 0), 5);
	CHECK_OK(ibv_insert_addr(far, &entry, 9));
	check_entry(job, 9, &entry);

	/* A key holds only the handle that it was made through. */
	MUST(ibv_create_jkey(MUST(ibv_alloc_pd(context)), near));
	CHECK_OK(ibv_dealloc_job(job));
	CHECK_EQ(ibv_dealloc_job(near), EBUSY);
	check_entry(near, 9, &entry);
}

TEST(a_descriptor_keeps_the_job_alive)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job *job = MUST(job_alloc(context, 7));
	int fd;
	CHECK_OK(ibv_export_job(job, &fd));
	CHECK_OK(ibv_dealloc_job(job));
	CHECK_REFUSED(job_alloc(context, 7), EEXIST);
	CHECK_OK(ibv_import_job(context, fd, &job));
	CHECK_OK(ibv_dealloc_job(job));
	CHECK_OK(close(fd));
	MUST(job_alloc(context, 7));
}

TEST(an_import_outlives_the_exporting_context)
{
	struct ibv_context *exporter = device_open(0), *importer = device_open(0);
	struct ibv_job *job = MUST(job_alloc(exporter, 7)), *imported, *late;
	int fd;
	CHECK_OK(ibv_export_job(job, &fd));
	CHECK_OK(ibv_import_job(importer, fd, &imported));
	CHECK_OK(ibv_dealloc_job(job));
	CHECK_OK(ibv_close_device(exporter));

	CHECK_EQ(ibv_import_job(importer, fd, &late), EIO);
	struct ibv_ah_attr_ex entry;
	table_entry(&entry, device_gid(importer, 0), 5);
	CHECK_OK(ibv_insert_addr(imported, &entry, 0));
	check_entry(imported, 0, &entry);
}

TEST(bad_imports)
{
	struct ibv_context *context = device_open(0);
	struct ibv_job *job;
	CHECK_EQ(ibv_import_job(context, -1, &job), EBADF);
	int fd = open("/dev/null", O_RDONLY);
	CHECK_EQ(ibv_import_job(context, fd, &job), EINVAL);
	CHECK_EQ(ibv_import_job(context, context->async_fd, &job), EINVAL);
	CHECK_OK(close(fd));
	CHECK_EQ(ibv_import_job(context, fd, &job), EBADF);
}
