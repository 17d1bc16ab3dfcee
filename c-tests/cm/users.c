/* Another user on the address. These run as root. */
#include <unistd.h>

#include "../support/far_host.h"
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

static void drop_and_serve(int channel, int listens_first)
{
	device_open(0);
	if (!listens_first)
		become_nobody();
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "0.0.0.0", SERVER_PORT);
	if (listens_first)
		become_nobody();
	tell_done(channel);
	accept_with_secret(AWAIT(listener, CONNECT_REQUEST).is.id);
	hear_done(channel);
}

static void connect_to_dropped_server(int channel, int listens_first)
{
	(void)channel;
	struct child server = child_start(drop_and_serve, listens_first);
	hear_done(server.channel);
	struct event event = AWAIT(request(), ESTABLISHED);
	CHECK_PATTERN(event.data, LENGTH, SECRET);
	tell_done(server.channel);
	child_join(server);
}

TEST(a_server_drops_root)
{
	for (int listens_first = 0; listens_first <= 1; listens_first++)
		child_join(child_start(connect_to_dropped_server, listens_first));
}

static void connect_from_afar(int channel, int unused)
{
	(void)unused;
	hear_done(channel);
	struct rdma_cm_id *id = client_new(RDMA_PS_TCP, "192.0.2.1", SERVER_PORT);
	CHECK_OK(rdma_connect(id, NULL));
	tell_done(channel);
	AWAIT(id, ESTABLISHED);
	tell_done(channel);
}

static void listen_and_drop(int channel, int unused)
{
	(void)unused;
	listener_new(RDMA_PS_TCP, "192.0.2.1", 0);
	become_nobody();
	tell_done(channel);
	hear_done(channel);
}

static void serve_quietly(int channel, int unused)
{
	(void)unused;
	record_messages();
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "192.0.2.1", SERVER_PORT);
	tell_done(channel);
	accept_with_secret(AWAIT(listener, CONNECT_REQUEST).is.id);
	hear_done(channel);
	EXPECT_NO_MESSAGE();
}

/* The server is stopped, so its neighbour reads the request from their common socket. */
TEST(one_who_has_dropped_root_relays_to_root)
{
	struct child client = far_host_start(connect_from_afar, 0);
	far_host_go(client, "192.0.2.1/24", "192.0.2.2/24");
	struct child neighbour = child_start(listen_and_drop, 0);
	hear_done(neighbour.channel);
	struct child server = child_start(serve_quietly, 0);
	hear_done(server.channel);
	child_stop(server);
	tell_done(client.channel);
	hear_done(client.channel);
	sleep_ms(QUIET_MS);
	child_continue(server);
	hear_done(client.channel);
	tell_done(server.channel);
	child_join(server);
	tell_done(neighbour.channel);
	child_join(neighbour);
	far_host_join(client);
}
