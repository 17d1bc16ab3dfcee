/* The source GID chooses the encapsulation. The native case needs raw sockets. */
#include "support/job.h"
#include "support/work.h"

/* Runs every opcode over each entry of one type. */
static void check_entries_of_type(enum ibv_gid_type type)
{
	struct ibv_gid_entry table[256];
	ssize_t count = ibv_query_gid_table(device_open(0), table, COUNT(table), 0);
	int found = 0;
	for (ssize_t i = 0; i < count; i++) {
		if (table[i].gid_type != type)
			continue;
		note("GID index %u", table[i].gid_index);
		struct options options = default_options(IBV_QPT_RU);
		options.gid_index = table[i].gid_index;
		struct pair pair = pair_open(&options);
		FOR_EACH(opcode, DATA_OPCODES) {
			transfer(pair, *opcode, 1);
			transfer(pair, *opcode, 20000);
		}
		pair_close(pair);
		found++;
	}
	CHECK(found > 0);
}

TEST(roce)
{
	check_entries_of_type(IBV_GID_TYPE_ROCE_V2);
}

TEST(udp)
{
	check_entries_of_type(IBV_GID_TYPE_UET_UDP);
}

TEST(native)
{
	check_entries_of_type(IBV_GID_TYPE_UET_IP);
}
