/* Streams under `--delay`, which must be given in milliseconds. Each moves 1024 packets of data
 * within a bounded number of round trips. Whoever runs it checks that few are sent again. */
#include <stdlib.h>

#include "support/work.h"

enum { MESSAGES = 16, MESSAGE = 256 * KIB, TOTAL = MESSAGES * MESSAGE };
/* Linux's usual socket buffer holds 50 packets, so there it takes over twenty. */
enum { MOST_ROUND_TRIPS = 60, BUSY_MACHINE_MS = 2000 };

static void stream(enum ibv_qp_type type, enum ibv_wr_opcode opcode)
{
	int round_trip_ms = 2 * atoi(MUST(getenv("FERRULE_DELAY")));
	struct options options = default_options(type);
	options.buffer_size = TOTAL;
	options.attr.path_mtu = IBV_MTU_4096;
	/* One second, which is above the longest round trip. */
	options.attr.timeout = 18;
	struct pair pair = pair_open(&options);
	bool is_read = opcode == IBV_WR_RDMA_READ;
	fill_pattern((is_read ? pair.b : pair.a)->buffer.data, TOTAL, 1);

	int64_t start = now_ms();
	for (int i = 0; i < MESSAGES; i++) {
		struct request request = request_new(pair.a, opcode, MESSAGE);
		request.sge[0].addr += i * MESSAGE;
		request.remote_addr += i * MESSAGE;
		post(pair.a, &request);
	}
	for (int i = 0; i < MESSAGES; i++) {
		CHECK_EQ(next_completion_sleeping(pair.a->send_cq).status, IBV_WC_SUCCESS);
		int64_t elapsed = now_ms() - start;
		note("%d messages took %ld round trips", i + 1, elapsed / round_trip_ms);
		CHECK(elapsed >= round_trip_ms);
		CHECK(elapsed < MOST_ROUND_TRIPS * round_trip_ms + BUSY_MACHINE_MS);
	}
	CHECK_PATTERN((is_read ? pair.a : pair.b)->buffer.data, TOTAL, 1);
}

TEST(rc_writes)
{
	stream(IBV_QPT_RC, IBV_WR_RDMA_WRITE);
}

TEST(rc_reads)
{
	stream(IBV_QPT_RC, IBV_WR_RDMA_READ);
}

TEST(ru_writes)
{
	stream(IBV_QPT_RU, IBV_WR_RDMA_WRITE);
}

TEST(ru_reads)
{
	stream(IBV_QPT_RU, IBV_WR_RDMA_READ);
}
