/* Another user on the address. These run as root, on shared memory. */
#include <unistd.h>

#include "../support/stress.h"
#include "ids.h"

enum { SERVER_PORT = 7000, LENGTH = 64, SECRET = 77 };

static struct rdma_cm_id *request(void)
{
	struct rdma_cm_id *id = client_new(RDMA_PS_TCP, our_address(), SERVER_PORT);
	CHECK_OK(rdma_connect(id, NULL));
	return id;
}

static void accept_with_secret(struct rdma_cm_id *id)
{
	uint8_t secret[LENGTH];
	fill_pattern(secret, LENGTH, SECRET);
	add_qp(id);
	CHECK_OK(rdma_accept(id, &(struct rdma_conn_param){ .private_data = secret,
							    .private_data_len = LENGTH }));
}

static void connect_as_nobody(int channel, int unused)
{
	(void)unused;
	become_nobody();
	hear_done(channel);
	struct event event = AWAIT(request(), ESTABLISHED);
	CHECK_PATTERN(event.data, LENGTH, SECRET);
}

TEST(is_the_client)
{
	struct child client = child_start(connect_as_nobody, 0);
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), SERVER_PORT);
	tell_done(client.channel);
	accept_with_secret(AWAIT(listener, CONNECT_REQUEST).is.id);
	child_join(client);
}

static void request_and_wait(int channel, int unused)
{
	(void)unused;
	hear_done(channel);
	request();
	pause();
}

static void look_as_nobody(int channel, int unused)
{
	(void)unused;
	become_nobody();
	hear_done(channel);
	listener_new(RDMA_PS_TCP, our_address(), 0);
	tell_done(channel);
	hear_done(channel);
	/* The server has called. */
	CHECK_SOON(ring_count() > 0, true);
	sleep_ms(QUIET_MS);
	CHECK_EQ(rings_holding(SECRET, LENGTH), 0);
}

TEST(takes_the_slot_of_a_client_that_was_killed)
{
	struct child client = child_start(request_and_wait, 0);
	struct child stranger = child_start(look_as_nobody, 0);
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), SERVER_PORT);
	tell_done(client.channel);
	struct rdma_cm_id *id = AWAIT(listener, CONNECT_REQUEST).is.id;
	child_kill(client);
	tell_done(stranger.channel);
	hear_done(stranger.channel);
	accept_with_secret(id);
	tell_done(stranger.channel);
	child_join(stranger);
}
