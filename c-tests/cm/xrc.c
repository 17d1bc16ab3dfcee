/* XRC connections. The side that connects sends, and the listener's receives. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#include "../support/outside.h"
#include "ids.h"

enum { LENGTH = 5000, WRONG_TRANSPORT = 9 };

/* Only rdma_create_ep can choose an id's type of queue pair. */
static struct rdma_cm_id *id_of_type(enum ibv_qp_type type, int flags, int port)
{
	struct rdma_addrinfo *info,
		hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_IB, .ai_qp_type = type };
	struct rdma_cm_id *id;
	char service[8];
	snprintf(service, sizeof(service), "%d", port);
	CHECK_OK(rdma_getaddrinfo(our_address(), service, &hints, &info));
	CHECK_OK(rdma_create_ep(&id, info, NULL, NULL));
	CHECK_OK(rdma_migrate_id(id, MUST(rdma_create_event_channel())));
	if (flags & RAI_PASSIVE)
		CHECK_OK(rdma_listen(id, 8));
	return id;
}

/* Accepts one connection, and ends when told to. */
static void accept_and_leave(int channel, int domain)
{
	struct rdma_cm_id *listener = id_of_type(IBV_QPT_XRC_RECV, RAI_PASSIVE, 0);
	int port = port_of(listener);
	TELL(channel, port);
	struct rdma_cm_id *id = AWAIT(listener, CONNECT_REQUEST).is.id;
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_INIT_ATTR_XRCD,
		.xrcd = MUST(try_open_xrcd(id->verbs, domain, O_CREAT)),
	};
	CHECK_OK(rdma_create_qp_ex(id, &attr));
	CHECK_OK(rdma_accept(id, NULL));
	AWAIT(id, ESTABLISHED);
	hear_done(channel);
}

static void check_send(struct rdma_cm_id *id, struct endpoint *to, uint32_t seed)
{
	struct endpoint from = {
		.qp = id->qp,
		.send_cq = id->send_cq,
		.buffer = buffer_new(id->pd, LENGTH, FULL_ACCESS),
		.peer = endpoint_address(to),
	};
	fill_pattern(from.buffer.data, LENGTH, seed);
	post_recv(to);
	COMPLETE_NEW(&from, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(to->recv_cq).qp_num, query_qp(id->qp).dest_qp_num);
	CHECK_PATTERN(to->buffer.data, LENGTH, seed);

	fill_blank(from.buffer.data, LENGTH);
	COMPLETE_NEW(&from, IBV_WR_RDMA_READ, LENGTH, IBV_WC_SUCCESS);
	CHECK_PATTERN(from.buffer.data, LENGTH, seed);
}

TEST(a_connection_outlives_the_process_that_accepted_it)
{
	int domain = memfd_create("domain", 0), port;
	struct child server = child_start(accept_and_leave, domain);
	HEAR(server.channel, port);
	struct rdma_cm_id *id = id_of_type(IBV_QPT_XRC_SEND, 0, port);
	add_qp(id);
	CHECK_OK(rdma_connect(id, NULL));
	struct rdma_conn_param answer = AWAIT(id, ESTABLISHED).is.param.conn;
	CHECK(answer.srq);

	/* Its SRQ and its buffer are all that is used of it. */
	struct endpoint *receiver = xrc_endpoint(domain);
	struct ibv_qp *qp = MUST(try_open_qp(receiver->xrcd, answer.qp_num));
	CHECK_EQ(query_qp(qp).dest_qp_num, id->qp->qp_num);
	check_send(id, receiver, 1);
	tell_done(server.channel);
	child_join(server);
	/* Longer than it takes to notice the end of an RC peer. */
	CHECK(!is_readable(id->channel->fd, 1500));
	check_send(id, receiver, 2);
}

TEST(a_listener_of_another_type_rejects)
{
	static const enum ibv_qp_type types[][2] = { { IBV_QPT_XRC_SEND, IBV_QPT_RC },
						     { IBV_QPT_RC, IBV_QPT_XRC_RECV } };
	FOR_EACH(pair, types) {
		struct rdma_cm_id *listener = id_of_type((*pair)[1], RAI_PASSIVE, 0);
		struct rdma_cm_id *id = id_of_type((*pair)[0], 0, port_of(listener));
		add_qp(id);
		CHECK_OK(rdma_connect(id, NULL));
		CHECK_EQ(AWAIT(id, REJECTED).is.status, WRONG_TRANSPORT);
	}
}

TEST(the_receiving_half_cannot_connect)
{
	use_setting("LOG", "off");
	struct rdma_conn_param param = { .qp_num = 0xe00 };
	CHECK_FAILS(rdma_connect(id_of_type(IBV_QPT_XRC_RECV, 0, 7471), &param), EINVAL);
}
