/* Connections between processes whose P_Key tables differ. */
#include <arpa/inet.h>

#include "../support/outside.h"
#include "../support/stress.h"
#include "ids.h"

enum { SERVICE = 7471 };

/* The server is a limited member of partition 1, and both kinds of member of partition 2. */
static const struct client {
	const char *table;
	uint16_t pkey;
	int server_index;
} CLIENTS[] = {
	{ "0xffff", 0xffff, 0 },
	{ "0x8001,0xffff", 0x8001, 1 },
	{ "0x0002", 0x0002, 3 },
	{ "0x8002", 0x8002, 3 },
};

static struct rdma_cm_id *server_new(enum rdma_port_space space)
{
	use_setting("PKEYS", "0xffff,0x0001,0x0002,0x8002");
	return listener_new(space, our_address(), SERVICE);
}

static void send_to_server(int channel, int number)
{
	use_setting("PKEYS", CLIENTS[number].table);
	hear_done(channel);
	struct rdma_cm_id *id = connect_to(our_address(), SERVICE);
	CHECK_EQ(ntohs(id->route.path_rec->pkey), CLIENTS[number].pkey);
	CHECK_EQ(query_qp(id->qp).pkey_index, 0);

	struct buffer buffer = buffer_new(id->pd, KIB, FULL_ACCESS);
	fill_pattern(buffer.data, KIB, number);
	hear_done(channel);
	CHECK_OK(rdma_post_send(id, NULL, buffer.data, KIB, buffer.mr, IBV_SEND_SIGNALED));
	EXPECT_OK(id->qp->send_cq);
	CHECK_OK(rdma_disconnect(id));
	AWAIT(id, DISCONNECTED);
}

TEST(a_listener_answers_in_the_partition_of_each_request)
{
	struct child children[COUNT(CLIENTS)];
	for (size_t i = 0; i < COUNT(CLIENTS); i++)
		children[i] = child_start(send_to_server, i);
	struct rdma_cm_id *listener = server_new(RDMA_PS_TCP);
	for (size_t i = 0; i < COUNT(CLIENTS); i++) {
		note("%s", CLIENTS[i].table);
		tell_done(children[i].channel);
		struct rdma_cm_id *id = accept_next(listener);
		CHECK_EQ(query_qp(id->qp).pkey_index, CLIENTS[i].server_index);
		struct buffer buffer = buffer_new(id->pd, KIB, FULL_ACCESS);
		CHECK_OK(rdma_post_recv(id, NULL, buffer.data, KIB, buffer.mr));
		tell_done(children[i].channel);
		EXPECT_OK(id->qp->recv_cq);
		CHECK_PATTERN(buffer.data, KIB, i);
		AWAIT(id, DISCONNECTED);
		child_join(children[i]);
	}
	CHECK_EQ(port_attr(listener->verbs).bad_pkey_cntr, 0);
}

static const struct outsider {
	const char *table, *cause;
	enum rdma_port_space space;
} OUTSIDERS[] = {
	{ "0x8003,0xffff", "it is of another partition", RDMA_PS_TCP },
	{ "0x0001", "both are limited members", RDMA_PS_UDP },
};

static void ask_in_vain(int channel, int number)
{
	use_setting("PKEYS", OUTSIDERS[number].table);
	hear_done(channel);
	struct rdma_cm_id *id = client_new(OUTSIDERS[number].space, our_address(), SERVICE);
	CHECK_OK(rdma_connect(id, NULL));
	hear_done(channel);
	AWAIT_NOTHING(id);
}

static void check_unheard(int number)
{
	struct child child = child_start(ask_in_vain, number);
	struct rdma_cm_id *listener = server_new(OUTSIDERS[number].space);
	record_messages();
	tell_done(child.channel);
	/* It has been sent again. */
	CHECK_SOON(port_attr(listener->verbs).bad_pkey_cntr >= 2, true);
	EXPECT_MESSAGE("rdma_cm drops a message from *, ours 0xffff, 0x0001, 0x0002, 0x8002: %s",
		       OUTSIDERS[number].cause);
	AWAIT_NOTHING(listener);
	tell_done(child.channel);
	child_join(child);
}

TEST(another_partition_is_not_heard)
{
	check_unheard(0);
}

TEST(nor_is_a_limited_member_by_another)
{
	check_unheard(1);
}
