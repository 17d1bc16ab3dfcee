/* Connecting, accepting, rejecting and disconnecting, with both ends in one process. */
#include <string.h>

#include "ids.h"

enum { CONNECT_DATA = 56, ACCEPT_DATA = 196, REJECT_DATA = 148 };

static const uint8_t *pattern(void)
{
	static uint8_t bytes[256];
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = 255 - i;
	return bytes;
}

/* A client whose listener has its request waiting. */
static struct connection requested(void)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct rdma_cm_id *client = client_new(RDMA_PS_TCP, our_address(), port_of(listener));
	CHECK_OK(rdma_connect(client, NULL));
	return (struct connection){ client, AWAIT(listener, CONNECT_REQUEST).is.id };
}

TEST(parameters_and_private_data_arrive)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct rdma_cm_id *client = client_new(RDMA_PS_TCP, our_address(), port_of(listener));
	struct rdma_conn_param asked = { .private_data = pattern(),
					 .private_data_len = CONNECT_DATA + 1,
					 .responder_resources = 2,
					 .initiator_depth = 4,
					 .retry_count = 5,
					 .rnr_retry_count = 6 };
	CHECK_FAILS(rdma_connect(client, &asked), EINVAL);
	asked.private_data_len--;
	CHECK_OK(rdma_connect(client, &asked));

	struct event request = AWAIT(listener, CONNECT_REQUEST);
	struct rdma_cm_id *server = request.is.id;
	CHECK(request.is.listen_id == listener);
	CHECK_EQ(request.is.param.conn.private_data_len, CONNECT_DATA);
	CHECK_OK(memcmp(request.data, pattern(), CONNECT_DATA));
	CHECK_EQ(request.is.param.conn.responder_resources, 4);
	CHECK_EQ(request.is.param.conn.initiator_depth, 2);
	CHECK_EQ(request.is.param.conn.qp_num, client->qp->qp_num);
	CHECK_ADDRESS(rdma_get_peer_addr(server), our_address(), port_of(client));
	CHECK_ADDRESS(rdma_get_local_addr(server), our_address(), port_of(listener));

	add_qp(server);
	struct rdma_conn_param granted = { .private_data = pattern(),
					   .private_data_len = ACCEPT_DATA,
					   .responder_resources = 3,
					   .initiator_depth = 1,
					   .rnr_retry_count = 2 };
	CHECK_OK(rdma_accept(server, &granted));
	struct event established = AWAIT(client, ESTABLISHED);
	CHECK_EQ(established.is.param.conn.private_data_len, ACCEPT_DATA);
	CHECK_OK(memcmp(established.data, pattern(), ACCEPT_DATA));
	AWAIT(server, ESTABLISHED);

	struct ibv_qp_attr ours = query_qp(client->qp), theirs = query_qp(server->qp);
	CHECK(ours.max_rd_atomic == 3 && ours.max_dest_rd_atomic == 1);
	CHECK(theirs.max_rd_atomic == 1 && theirs.max_dest_rd_atomic == 3);
	CHECK(ours.retry_cnt == 5 && theirs.retry_cnt == 5);
	CHECK(ours.rnr_retry == 2 && theirs.rnr_retry == 6);
	CHECK_EQ(ours.path_mtu, port_attr(client->verbs).active_mtu);
	check_message(client, server);
	check_message(server, client);
}

TEST(a_rejection_carries_private_data)
{
	struct connection ends = requested();
	CHECK_FAILS(rdma_reject(ends.server, pattern(), REJECT_DATA + 1), EINVAL);
	CHECK_OK(rdma_reject(ends.server, pattern(), REJECT_DATA));
	struct event rejected = AWAIT(ends.client, REJECTED);
	CHECK_EQ(rejected.is.status, BY_CONSUMER);
	CHECK_EQ(rejected.is.param.conn.private_data_len, REJECT_DATA);
	CHECK_OK(memcmp(rejected.data, pattern(), REJECT_DATA));
}

TEST(no_listener_rejects)
{
	struct rdma_cm_id *bound = id_new(RDMA_PS_TCP);
	CHECK_OK(try_bind(bound, our_address(), 0));
	int ports[] = { 7, port_of(bound) };
	FOR_EACH(port, ports) {
		struct rdma_cm_id *client = client_new(RDMA_PS_TCP, our_address(), *port);
		CHECK_OK(rdma_connect(client, NULL));
		CHECK_EQ(AWAIT(client, REJECTED).is.status, NO_LISTENER);
	}
}

TEST(destroying_a_request_or_its_listener_rejects)
{
	struct connection ends = requested();
	CHECK_OK(rdma_destroy_id(ends.server));
	CHECK_EQ(AWAIT(ends.client, REJECTED).is.status, BY_CONSUMER);

	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct rdma_cm_id *client = client_new(RDMA_PS_TCP, our_address(), port_of(listener));
	int fd = listener->channel->fd;
	CHECK_OK(rdma_connect(client, NULL));
	CHECK(is_readable(fd, PATIENCE_MS));
	CHECK_OK(rdma_destroy_id(listener));
	CHECK(!is_readable(fd, 0));
	CHECK_EQ(AWAIT(client, REJECTED).is.status, BY_CONSUMER);
}

TEST(either_end_disconnects)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct connection first = connection_to(listener, our_address());
	CHECK_OK(rdma_disconnect(first.client));
	CHECK_EQ(AWAIT(first.server, DISCONNECTED).is.status, 0);
	CHECK_EQ(AWAIT(first.client, DISCONNECTED).is.status, 0);

	struct connection second = connection_to(listener, our_address());
	rdma_destroy_qp(second.server);
	CHECK_OK(rdma_destroy_id(second.server));
	AWAIT(second.client, DISCONNECTED);
	CHECK_OK(rdma_disconnect(second.client));
	AWAIT(second.client, TIMEWAIT_EXIT);
}

static void move_to(struct rdma_cm_id *id, enum ibv_qp_state state, struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;
	CHECK_OK(rdma_init_qp_attr(id, &attr, &mask));
	CHECK_OK(ibv_modify_qp(qp, &attr, mask));
}

TEST(the_program_manages_its_own_queue_pair)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct rdma_cm_id *client = client_new(RDMA_PS_TCP, our_address(), port_of(listener));
	struct ibv_qp *qp = client->qp;
	client->qp = NULL;
	CHECK_OK(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = qp->qp_num }));
	struct rdma_cm_id *server = AWAIT(listener, CONNECT_REQUEST).is.id;
	add_qp(server);
	CHECK_OK(rdma_accept(server, NULL));

	CHECK_EQ(AWAIT(client, CONNECT_RESPONSE).is.param.conn.qp_num, server->qp->qp_num);
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		move_to(client, state, qp);
	AWAIT_NOTHING(server);
	CHECK_OK(rdma_notify(server, IBV_EVENT_COMM_EST));
	AWAIT(server, ESTABLISHED);
	CHECK_OK(rdma_establish(client));
	AWAIT_NOTHING(server);
	CHECK_FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
	client->qp = qp;
	check_message(client, server);
}

TEST(options_reach_both_queue_pairs)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	struct rdma_cm_id *client = id_new(RDMA_PS_TCP);
	uint8_t tos = 0x68, timeout = 15;
	CHECK_OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	CHECK_OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK_FAILS(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 0), EINVAL);
	CHECK_FAILS(rdma_set_option(client, RDMA_OPTION_ID, 99, &tos, 1), ENOSYS);
	resolve(client, our_address(), port_of(listener));
	add_qp(client);
	CHECK_OK(rdma_connect(client, NULL));
	struct rdma_cm_id *ends[] = { client, AWAIT(listener, CONNECT_REQUEST).is.id };
	add_qp(ends[1]);
	CHECK_OK(rdma_accept(ends[1], NULL));
	FOR_EACH(end, ends) {
		AWAIT(*end, ESTABLISHED);
		CHECK_EQ(query_qp((*end)->qp).ah_attr.grh.traffic_class, tos);
		CHECK_EQ(query_qp((*end)->qp).timeout, timeout);
	}
}

TEST(calls_out_of_order_fail)
{
	struct rdma_cm_id *id = id_new(RDMA_PS_TCP);
	CHECK_OK(try_bind(id, our_address(), 0));
	CHECK_FAILS(try_bind(id, our_address(), 0), EINVAL);
	CHECK_FAILS(rdma_resolve_route(id, PATIENCE_MS), EINVAL);
	CHECK_FAILS(rdma_connect(id, &(struct rdma_conn_param){ 0 }), EINVAL);
	CHECK_FAILS(rdma_accept(id, &(struct rdma_conn_param){ 0 }), EINVAL);
	CHECK_FAILS(rdma_disconnect(id), EINVAL);
	resolve(id, our_address(), 7);
	CHECK_FAILS(rdma_listen(id, 1), EINVAL);
}

/* Only rdma_create_ep lets a program choose the type, and its ids start without a channel. */
static struct rdma_cm_id *endpoint_new(enum ibv_qp_type type, int flags, int port)
{
	union ip ip = ip_of(our_address(), port);
	struct rdma_addrinfo info = {
		.ai_flags = flags,
		.ai_port_space = RDMA_PS_IB,
		.ai_qp_type = type,
	};
	struct rdma_cm_id *id;

	*(flags & RAI_PASSIVE ? &info.ai_src_addr : &info.ai_dst_addr) = &ip.any;
	*(flags & RAI_PASSIVE ? &info.ai_src_len : &info.ai_dst_len) = sizeof(ip);
	CHECK_OK(rdma_create_ep(&id, &info, NULL, NULL));
	CHECK_OK(rdma_migrate_id(id, MUST(rdma_create_event_channel())));
	return id;
}

TEST(the_ib_port_space_connects_rc_and_uc)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC };
	FOR_EACH(type, types) {
		struct rdma_cm_id *listener = endpoint_new(*type, RAI_PASSIVE, 0);
		CHECK_OK(rdma_listen(listener, 8));
		struct rdma_cm_id *client = endpoint_new(*type, 0, port_of(listener));
		add_qp(client);
		CHECK_OK(rdma_connect(client, NULL));
		struct rdma_cm_id *server = AWAIT(listener, CONNECT_REQUEST).is.id;
		add_qp(server);
		CHECK_OK(rdma_accept(server, NULL));
		AWAIT(client, ESTABLISHED);
		AWAIT(server, ESTABLISHED);
		CHECK_EQ(server->qp->qp_type, *type);
		check_message(client, server);
		check_message(server, client);
	}
}
