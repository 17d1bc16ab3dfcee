/* The UDP port space, and multicast among processes. */
#include <string.h>

#include "ids.h"

enum { SIDR_UNSUPPORTED = 1, SIDR_REJECTED = 2, MEMBERS = 3 };

static const char GROUP[] = "239.1.2.3", TEXT[] = "a datagram";

static struct {
	struct ibv_grh grh;
	char text[sizeof(TEXT)];
} received;

static void expect_datagram(struct rdma_cm_id *id)
{
	struct ibv_mr *mr = MUST(rdma_reg_msgs(id, &received, sizeof(received)));
	CHECK_OK(rdma_post_recv(id, NULL, &received, sizeof(received), mr));
}

static void check_datagram(struct rdma_cm_id *id)
{
	EXPECT_OK(id->recv_cq);
	CHECK_OK(strcmp(received.text, TEXT));
}

static void send_datagram(struct rdma_cm_id *id, struct rdma_ud_param *to)
{
	static char sent[sizeof(TEXT)];
	struct ibv_mr *mr = MUST(rdma_reg_msgs(id, strcpy(sent, TEXT), sizeof(sent)));
	struct ibv_ah *ah = MUST(ibv_create_ah(id->pd, &to->ah_attr));
	CHECK_EQ(to->qkey, RDMA_UDP_QKEY);
	CHECK_OK(rdma_post_ud_send(id, NULL, sent, sizeof(sent), mr, 0, ah, to->qp_num));
	EXPECT_OK(id->send_cq);
}

static void resolve_a_service(enum rdma_port_space space)
{
	struct rdma_cm_id *listener = listener_new(space, our_address(), 0);
	struct rdma_cm_id *client = client_new(space, our_address(), port_of(listener));
	struct rdma_conn_param param = { .private_data = "who?", .private_data_len = 5 };
	CHECK_OK(rdma_connect(client, &param));
	struct event request = AWAIT(listener, CONNECT_REQUEST);
	CHECK_OK(strcmp((char *)request.data, "who?"));
	CHECK_EQ(request.is.param.ud.private_data_len, 180);

	add_qp(request.is.id);
	expect_datagram(request.is.id);
	param.private_data = "this";
	CHECK_OK(rdma_accept(request.is.id, &param));
	struct event answer = AWAIT(client, ESTABLISHED);
	CHECK_OK(strcmp((char *)answer.data, "this"));
	send_datagram(client, &answer.is.param.ud);
	check_datagram(request.is.id);
}

TEST(a_service_is_resolved)
{
	resolve_a_service(RDMA_PS_UDP);
}

TEST(a_service_is_resolved_in_the_ipoib_port_space)
{
	resolve_a_service(RDMA_PS_IPOIB);
}

TEST(a_refused_service_is_unreachable)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_UDP, our_address(), 0);
	struct rdma_cm_id *client = client_new(RDMA_PS_UDP, our_address(), port_of(listener));
	CHECK_OK(rdma_connect(client, NULL));
	CHECK_OK(rdma_reject(AWAIT(listener, CONNECT_REQUEST).is.id, "no", 3));
	struct event answer = AWAIT(client, UNREACHABLE);
	CHECK_EQ(answer.is.status, SIDR_REJECTED);
	CHECK_OK(strcmp((char *)answer.data, "no"));

	client = client_new(RDMA_PS_UDP, our_address(), 7);
	CHECK_OK(rdma_connect(client, NULL));
	CHECK_EQ(AWAIT(client, UNREACHABLE).is.status, SIDR_UNSUPPORTED);
}

static struct rdma_cm_id *member_new(struct rdma_ud_param *group)
{
	struct rdma_cm_id *id = id_new(RDMA_PS_UDP);
	union ip ip = ip_of(GROUP, 0);
	CHECK_OK(try_bind(id, our_address(), 0));
	add_qp(id);
	expect_datagram(id);
	CHECK_OK(rdma_join_multicast(id, &ip.any, id));
	*group = AWAIT(id, MULTICAST_JOIN).is.param.ud;
	CHECK(group->private_data == id);
	return id;
}

static void be_a_member(int channel, int stays)
{
	struct rdma_ud_param group;
	struct rdma_cm_id *id = member_new(&group);
	union ip ip = ip_of(GROUP, 0);
	if (!stays)
		CHECK_OK(rdma_leave_multicast(id, &ip.any));
	tell_done(channel);
	hear_done(channel);
	if (stays) {
		check_datagram(id);
		expect_datagram(id);
	}
	EXPECT_NOTHING(id->recv_cq);
}

TEST(each_process_in_a_group_gets_one_copy)
{
	struct child members[MEMBERS];
	for (int i = 0; i < MEMBERS; i++) {
		members[i] = child_start(be_a_member, i > 0);
		hear_done(members[i].channel);
	}
	struct rdma_ud_param group;
	struct rdma_cm_id *sender = member_new(&group);
	send_datagram(sender, &group);
	check_datagram(sender);
	FOR_EACH(member, members) {
		tell_done(member->channel);
		child_join(*member);
	}
}

TEST(a_member_that_returns_gets_only_what_is_sent_after_that)
{
	struct rdma_ud_param group;
	struct rdma_cm_id *id = member_new(&group);
	union ip ip = ip_of(GROUP, 0);
	for (int round = 0; round < 20; round++) {
		CHECK_OK(rdma_leave_multicast(id, &ip.any));
		send_datagram(id, &group);
		CHECK_OK(rdma_join_multicast(id, &ip.any, id));
		AWAIT(id, MULTICAST_JOIN);
		expect_datagram(id);
		send_datagram(id, &group);
		check_datagram(id);
	}
	EXPECT_NOTHING(id->recv_cq);
}

TEST(leaving_takes_an_unread_join_back)
{
	struct rdma_cm_id *id = id_new(RDMA_PS_UDP);
	union ip group = ip_of(GROUP, 0), host = ip_of(our_address(), 0);
	CHECK_FAILS(rdma_join_multicast(id, &group.any, NULL), EINVAL);
	CHECK_OK(try_bind(id, our_address(), 0));
	CHECK_FAILS(rdma_join_multicast(id, &host.any, NULL), EINVAL);
	CHECK_OK(rdma_join_multicast(id, &group.any, NULL));
	CHECK_OK(rdma_leave_multicast(id, &group.any));
	AWAIT_NOTHING(id);
	CHECK_OK(rdma_destroy_id(id));
}
