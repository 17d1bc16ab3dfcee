/* Reliable traffic for a network that someone else is spoiling. If STOP_FILE is set, it goes on
 * until that file exists. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/stress.h"

enum { ROUNDS = 40 };

static void stream(enum ibv_qp_type type)
{
	const char *stop_file = getenv("STOP_FILE");
	struct pair pair = pair_for_exchange(type);
	unsigned int seed = 0;
	exchange(pair, seed++);
	puts("flowing");
	while (stop_file && access(stop_file, F_OK) != 0)
		exchange(pair, seed++);
	for (int round = 0; round < ROUNDS; round++)
		exchange(pair, seed++);

	/* A message that was executed twice would take this receive. */
	post_recv(pair.b);
	EXPECT_NOTHING(pair.b->recv_cq);
	EXPECT_NOTHING(pair.a->send_cq);
}

TEST(rc)
{
	stream(IBV_QPT_RC);
}

TEST(ru)
{
	stream(IBV_QPT_RU);
}
