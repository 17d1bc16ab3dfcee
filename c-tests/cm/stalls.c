/* A connection that ends while a thread has stopped inside its queue pair. */
#include "../support/stall.h"
#include "ids.h"

enum { LENGTH = 32, DEVICE_PATIENCE_MS = 100 };

static struct connection ends;
static struct buffer sent;

static void send_and_disconnect(void)
{
	int64_t start = now_ms();
	CHECK_OK(rdma_post_send(ends.client, NULL, sent.data, LENGTH, sent.mr, 0));
	CHECK_OK(rdma_disconnect(ends.client));
	if (is_readable(ends.server->channel->fd, QUIET_MS))
		CHECK(now_ms() - start >= DEVICE_PATIENCE_MS);
}

TEST(a_disconnection_stays_behind_the_last_message)
{
	ends = connection_to(listener_new(RDMA_PS_TCP, our_address(), 0), our_address());
	check_message(ends.client, ends.server);
	struct buffer received = buffer_new(ends.server->pd, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	sent = buffer_new(ends.client->pd, LENGTH, 0);
	fill_pattern(sent.data, LENGTH, 5);

	stall_in(ends.server->qp, &received, send_and_disconnect);
	AWAIT(ends.server, DISCONNECTED);
	EXPECT_OK(ends.server->recv_cq);
	CHECK_PATTERN(received.data, LENGTH, 5);
}
