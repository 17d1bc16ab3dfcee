/* Librdmacm hands a forked child the context, and even the PD, that it made for the parent. */
#include <fcntl.h>
#include <string.h>

#include "../cm/ids.h"
#include "../support/stress.h"

static void connect_to_itself(int channel, int generations)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct connection connection = connection_to(listener, our_address());
	check_message(connection.client, connection.server);
	if (generations > 1)
		child_join(child_start(connect_to_itself, generations - 1));
	check_message(connection.server, connection.client);

	struct rdma_cm_id *ids[] = { connection.client, connection.server, listener };
	FOR_EACH(id, ids)
		rdma_destroy_ep(*id);
	(void)channel;
}

TEST(after_the_parent_has_listed_the_devices)
{
	rdma_free_devices(MUST(rdma_get_devices(NULL)));
	child_join(child_start(connect_to_itself, 3));
}

TEST(after_the_parent_has_connected_and_cleaned_up)
{
	connect_to_itself(-1, 1);
	child_join(child_start(connect_to_itself, 1));
}

static void call_the_parent(int channel, int port)
{
	struct rdma_cm_id *id = connect_to(our_address(), port);
	char text[] = "from the child";
	hear_done(channel);
	CHECK_OK(rdma_post_send(id, NULL, text, sizeof(text),
				MUST(rdma_reg_msgs(id, text, sizeof(text))), 0));
	EXPECT_OK(id->send_cq);
}

TEST(while_the_parent_listens_and_has_traffic)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct pair pair = pair_for_exchange(IBV_QPT_RC);
	struct repeater *traffic = repeat(exchange_step, &pair);
	struct rdma_cm_id *own = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct connection connection = connection_to(own, our_address());
	for (int round = 0; round < 5; round++) {
		struct child child = child_start(call_the_parent, port_of(listener));
		struct rdma_cm_id *id = accept_next(listener);
		char text[64] = "";
		CHECK_OK(rdma_post_recv(id, NULL, text, sizeof(text),
					MUST(rdma_reg_msgs(id, text, sizeof(text)))));
		tell_done(child.channel);
		EXPECT_OK(id->recv_cq);
		CHECK_OK(strcmp(text, "from the child"));
		child_join(child);
		AWAIT(id, DISCONNECTED);
		rdma_destroy_ep(id);
		check_message(connection.client, connection.server);
	}
	stop_repeating(traffic);
}

static struct pair inherited;

static void raise_an_event(int channel, int unused)
{
	(void)channel, (void)unused;
	struct endpoint *self = inherited.a;
	int async_fd = self->context->async_fd;
	struct ibv_qp_init_attr_ex attr = qp_init_attr(self);
	CHECK_REFUSED(ibv_create_qp_ex(self->context, &attr), EIO);

	self->channel = MUST(ibv_create_comp_channel(self->context));
	self->send_cq = MUST(ibv_create_cq(self->context, 8, NULL, self->channel, 0));
	self->recv_cq = self->send_cq;
	self = endpoint_sibling(self);
	endpoint_connect(self, endpoint_address(self));
	/* The parent's region is not the child's to reach. */
	self->buffer = buffer_new(self->pd, KIB, FULL_ACCESS);
	post_new(self, IBV_WR_RDMA_WRITE, 8);
	CHECK(next_completion(self->send_cq).status != IBV_WC_SUCCESS);

	CHECK_EQ(self->context->async_fd, async_fd);
	CHECK(fcntl(async_fd, F_GETFL) & O_NONBLOCK);
	EXPECT_EVENT(self->context, IBV_EVENT_QP_ACCESS_ERR);
	CHECK_OK(ibv_close_device(self->context));
}

TEST(an_inherited_context_has_objects_and_events_of_its_own)
{
	inherited = pair_of(IBV_QPT_RC);
	CHECK_OK(fcntl(inherited.a->context->async_fd, F_SETFL, O_NONBLOCK));
	child_join(child_start(raise_an_event, 0));
	EXPECT_NO_EVENT(inherited.a->context);
	transfer(inherited, IBV_WR_SEND, 100);
}
