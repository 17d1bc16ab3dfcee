/* The GID table. */
#include <string.h>

#include "support/work.h"

enum { USUAL_INDEX = 3 };

TEST(entries_and_empty_ones)
{
	struct ibv_context *context = device_open(0);
	struct ibv_gid_entry table[256], entry;
	int length = port_attr(context).gid_tbl_len;
	int filled = ibv_query_gid_table(context, table, COUNT(table), 0);
	CHECK(filled > USUAL_INDEX && filled < length);
	CHECK_EQ(ibv_query_gid_ex(context, PORT, length, &entry, 0), EINVAL);
	CHECK_EQ(ibv_query_gid_table(context, &entry, 1, 0), -EINVAL);

	for (int i = 0; i < length; i++) {
		note("index %d", i);
		union ibv_gid gid = device_gid(context, i);
		CHECK_EQ(ibv_query_gid_ex(context, PORT, i, &entry, 0), i < filled ? 0 : ENODATA);
		if (i >= filled) {
			CHECK(gid.global.subnet_prefix == 0 && gid.global.interface_id == 0);
			continue;
		}
		CHECK_OK(memcmp(&entry, &table[i], sizeof(entry)));
		CHECK_OK(memcmp(&entry.gid, &gid, sizeof(gid)));
		CHECK(entry.gid_index == (uint32_t)i && entry.port_num == PORT &&
		      entry.ndev_ifindex != 0);
	}
	CHECK(table[0].gid_type == IBV_GID_TYPE_ROCE_V2 && table[1].gid_type == table[0].gid_type);
	CHECK_OK(memcmp(&table[0].gid, &table[1].gid, sizeof(union ibv_gid)));
	CHECK_OK(memcmp(&table[0].gid, &table[filled - 1].gid, sizeof(union ibv_gid)));

	struct ibv_ah_attr path = { .grh = { .dgid = table[0].gid, .sgid_index = filled },
				    .is_global = true,
				    .port_num = PORT };
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	CHECK_REFUSED(ibv_create_ah(pd, &path), ENODATA);
	path.grh.sgid_index = length;
	CHECK_REFUSED(ibv_create_ah(pd, &path), EINVAL);
}

TEST(every_entry_carries_roce)
{
	struct ibv_gid_entry table[256];
	int filled = ibv_query_gid_table(device_open(0), table, COUNT(table), 0);
	CHECK(filled > USUAL_INDEX);
	for (int i = 0; i < filled; i++) {
		FOR_EACH(type, ROCE_TYPES) {
			note("%s on index %d", type_name(*type), i);
			struct options options = default_options(*type);
			options.gid_index = i;
			struct pair pair = pair_open(&options);
			transfer(pair, IBV_WR_SEND, 100);
			pair_close(pair);
		}
	}
}
