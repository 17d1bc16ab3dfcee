/* Both hosts of a cluster run one case. On loopback each can still see the other's claims and slot
 * socket, which must make no difference. */
#include <ferrule/faults.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../support/outside.h"
#include "ids.h"

enum { SERVICE = 7471 };
#define SERVER_FILE "\"$FERRULE_CLUSTER/server\""

static const char *server_address(void)
{
	return strchr(MUST(getenv("FERRULE_HOSTS")), ',') + 1;
}

static bool is_server(void)
{
	return strcmp(MUST(getenv("FERRULE_RANK")), "1") == 0;
}

static struct rdma_cm_id *connect_when_ready(void)
{
	uint8_t timeout = 12;
	shell("until ferrule stats --host 1 | grep -q LISTEN; do sleep 0.01; done");
	struct rdma_cm_id *id = client_new(RDMA_PS_TCP, server_address(), SERVICE);
	CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK_OK(rdma_connect(id, NULL));
	AWAIT(id, ESTABLISHED);
	return id;
}

TEST(a_connection_ends_after_the_peer_timeout)
{
	use_setting("PEER_TIMEOUT", "1");
	if (is_server()) {
		struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, server_address(), SERVICE);
		struct rdma_cm_id *id = accept_next(listener);
		CHECK_OK(ferrule_fault_partition("host0", "host1", 0));
		AWAIT(id, DISCONNECTED);
		shell("touch \"$FERRULE_CLUSTER/disconnected\"");
		AWAIT(accept_next(listener), DISCONNECTED);
		return;
	}
	AWAIT(connect_when_ready(), DISCONNECTED);
	shell("until [ -e \"$FERRULE_CLUSTER/disconnected\" ]; do sleep 0.01; done");
	CHECK_OK(ferrule_fault_heal(NULL, NULL));
	connect_when_ready();
}

/* Returns the client's id once the server is stopped. The server waits until its file is removed,
 * checks that no message has come, and returns NULL. */
static struct rdma_cm_id *connect_to_stopped_server(bool is_cut_off)
{
	use_setting("PEER_TIMEOUT", "0");
	if (is_server()) {
		shell("echo %d >" SERVER_FILE, getpid());
		struct rdma_cm_id *id = accept_next(listener_new(RDMA_PS_TCP, server_address(), SERVICE));
		CHECK_OK(rdma_post_recvv(id, NULL, NULL, 0));
		if (is_cut_off)
			CHECK_OK(ferrule_fault_partition("host0", "host1", 0));
		/* Its progress thread goes to sleep. */
		AWAIT_NOTHING(id);
		CHECK_OK(raise(SIGSTOP));
		shell("until [ ! -e " SERVER_FILE " ]; do sleep 0.01; done");
		EXPECT_NOTHING(id->recv_cq);
		return NULL;
	}
	struct rdma_cm_id *id = connect_when_ready();
	shell("until grep -q stopped /proc/$(cat " SERVER_FILE ")/status; do sleep 0.01; done");
	return id;
}

TEST(a_stopped_peer_is_not_waited_for)
{
	struct rdma_cm_id *id = connect_to_stopped_server(true);
	if (!id)
		return;
	CHECK_OK(rdma_post_sendv(id, NULL, NULL, 0, 0));
	EXPECT(id->send_cq, IBV_WC_RETRY_EXC_ERR);
	shell("kill -CONT $(cat " SERVER_FILE "); rm " SERVER_FILE);
}

TEST(a_stopped_peer_takes_a_fault_before_the_packets_that_followed_it)
{
	struct rdma_cm_id *id = connect_to_stopped_server(false);
	if (!id)
		return;
	CHECK_OK(ferrule_fault_port_down("host1", NULL));
	CHECK_OK(rdma_post_sendv(id, NULL, NULL, 0, 0));
	shell("kill -CONT $(cat " SERVER_FILE ")");
	EXPECT(id->send_cq, IBV_WC_RETRY_EXC_ERR);
	shell("rm " SERVER_FILE);
}
