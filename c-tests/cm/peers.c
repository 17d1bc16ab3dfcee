/* Peers in other processes, and the ways in which they go. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "ids.h"

enum ending { EXIT, QUICK_EXIT, EXEC };

static void serve_until_told(struct rdma_cm_id *listener, int channel)
{
	enum ending ending;
	accept_next(listener);
	tell_done(channel);
	HEAR(channel, ending);
	if (ending == QUICK_EXIT)
		_exit(EXIT_SUCCESS);
	if (ending == EXEC)
		execlp("true", "true", (char *)NULL);
}

TEST(a_process_that_ends_disconnects)
{
	struct child servers[EXEC + 1];
	int ports[EXEC + 1];
	for (enum ending ending = EXIT; ending <= EXEC; ending++)
		ports[ending] = server_start(&servers[ending], serve_until_told);
	for (enum ending ending = EXIT; ending <= EXEC; ending++) {
		struct rdma_cm_id *id = connect_to(our_address(), ports[ending]);
		hear_done(servers[ending].channel);
		TELL(servers[ending].channel, ending);
		AWAIT(id, DISCONNECTED);
		child_join(servers[ending]);
	}
}

TEST(a_stopped_process_stays_connected_and_a_killed_one_does_not)
{
	struct child server;
	int port = server_start(&server, serve_until_told);
	struct rdma_cm_id *id = connect_to(our_address(), port);
	hear_done(server.channel);
	/* For longer than the `--peer-timeout` that this runs with. */
	CHECK_OK(kill(server.pid, SIGSTOP));
	CHECK(!is_readable(id->channel->fd, 3000));
	child_kill(server);
	AWAIT(id, DISCONNECTED);

	id = client_new(RDMA_PS_TCP, our_address(), port);
	CHECK_OK(rdma_connect(id, NULL));
	CHECK_EQ(AWAIT(id, REJECTED).is.status, NO_LISTENER);
}

static void accept_late(struct rdma_cm_id *listener, int channel)
{
	struct rdma_cm_id *id = AWAIT(listener, CONNECT_REQUEST).is.id;
	CHECK_OK(rdma_destroy_id(listener));
	/* Long enough for the request to be repeated. */
	sleep_ms(700);
	add_qp(id);
	CHECK_OK(rdma_accept(id, NULL));
	AWAIT(id, ESTABLISHED);
	hear_done(channel);
}

TEST(a_request_outlives_its_listener)
{
	struct child server;
	int port = server_start(&server, accept_late);
	connect_to(our_address(), port);
	tell_done(server.channel);
	child_join(server);
}

static void listen_late(int channel, int port)
{
	struct rdma_cm_id *listener = id_new(RDMA_PS_TCP);
	CHECK_OK(try_bind(listener, our_address(), port));
	tell_done(channel);
	hear_done(channel);
	CHECK_OK(rdma_listen(listener, 1));
	accept_next(listener);
}

TEST(a_request_may_just_precede_its_listener)
{
	struct child server = child_start(listen_late, 7471);
	struct rdma_cm_id *id = client_new(RDMA_PS_TCP, our_address(), 7471);
	hear_done(server.channel);
	CHECK_OK(rdma_connect(id, NULL));
	tell_done(server.channel);
	AWAIT(id, ESTABLISHED);
	child_join(server);
}

TEST(no_host_is_unreachable)
{
	struct rdma_cm_id *id = client_new(RDMA_PS_TCP, "127.0.0.99", 7);
	CHECK_OK(rdma_connect(id, NULL));
	CHECK_EQ(AWAIT(id, UNREACHABLE).is.status, -ETIMEDOUT);
}
