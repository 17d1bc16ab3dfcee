/* What is particular to UD, and the silent drops that it shares with UC. */
#include <netinet/in.h>
#include <netinet/ip.h>
#include <string.h>

#include "support/work.h"

TEST(the_receiver_sees_the_network_header)
{
	struct pair pair = pair_of(IBV_QPT_UD);
	transfer(pair, IBV_WR_SEND, 100);
	union ibv_gid source = pair.b->peer.gid, destination = pair.a->peer.gid;

	if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)source.raw)) {
		/* RoCEv2 puts an IPv4 header in the second half of the 40 bytes. */
		const struct iphdr *ip = (const struct iphdr *)(pair.b->buffer.data + 20);
		CHECK_EQ(ip->version, 4);
		CHECK_EQ(ip->protocol, IPPROTO_UDP);
		CHECK_EQ(ntohs(ip->tot_len), 20 + 8 + 12 + 8 + 100 + 4);
		CHECK_OK(memcmp(&ip->saddr, &source.raw[12], 4));
		CHECK_OK(memcmp(&ip->daddr, &destination.raw[12], 4));
	} else {
		const struct ibv_grh *grh = (const struct ibv_grh *)pair.b->buffer.data;
		CHECK_EQ(ntohl(grh->version_tclass_flow) >> 28, 6);
		CHECK_EQ(grh->next_hdr, IPPROTO_UDP);
		CHECK_EQ(ntohs(grh->paylen), 8 + 12 + 8 + 100 + 4);
		CHECK_OK(memcmp(&grh->sgid, &source, sizeof(source)));
		CHECK_OK(memcmp(&grh->dgid, &destination, sizeof(destination)));
	}
}

TEST(a_completion_gives_the_way_back)
{
	struct pair pair = pair_of(IBV_QPT_UD);
	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);

	struct ibv_grh *grh = (struct ibv_grh *)pair.b->buffer.data;
	pair.b->ah = MUST(ibv_create_ah_from_wc(pair.b->pd, &wc, grh, PORT));
	pair.b->peer.qpn = wc.src_qp;
	transfer((struct pair){ pair.b, pair.a }, IBV_WR_SEND, 100);
}

TEST(a_wrong_qkey_is_dropped_and_counted)
{
	struct pair pair = pair_of(IBV_QPT_UD);
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	post_recv(pair.b);
	request.qkey = QKEY + 1;
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);

	/* With its top bit set, the key in a request stands for the queue pair's own. */
	request.qkey = 0x80000000;
	request.sge[0].length = 9;
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).byte_len, GRH_SIZE + 9);
	CHECK_EQ(port_attr(pair.b->context).qkey_viol_cntr, 1);
}

TEST(a_datagram_longer_than_the_mtu)
{
	struct pair pair = pair_of(IBV_QPT_UD);
	post_recv(pair.b);
	size_t mtu = mtu_bytes(port_attr(pair.a->context).active_mtu);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, mtu + 1, IBV_WC_LOC_LEN_ERR);
	EXPECT_NOTHING(pair.b->recv_cq);
}

TEST(a_message_longer_than_its_receive)
{
	const enum ibv_qp_type types[] = { IBV_QPT_UC, IBV_QPT_UD };
	FOR_EACH(type, types) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		size_t room = payload_offset(pair.b) + 99;
		post_recv_at(pair.b, RECV_ID, 0, room);
		fill_pattern(pair.a->buffer.data, 100, 1);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, 100, IBV_WC_SUCCESS);
		CHECK_EQ(EXPECT(pair.b->recv_cq, IBV_WC_LOC_LEN_ERR).wr_id, RECV_ID);
		CHECK_BLANK(pair.b->buffer.data + room, 100);
	}
}

TEST(a_message_that_finds_no_receive_is_dropped)
{
	const enum ibv_qp_type types[] = { IBV_QPT_UC, IBV_QPT_UD };
	FOR_EACH(type, types) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, *type == IBV_QPT_UC ? 3000 : 8, IBV_WC_SUCCESS);
		EXPECT_NOTHING(pair.b->recv_cq);
		transfer(pair, IBV_WR_SEND, 100);
	}
}

TEST(one_queue_pair_talks_to_many)
{
	struct options options = default_options(IBV_QPT_UD);
	struct endpoint *hub = endpoint_open(&options);
	for (int i = 0; i < 5; i++) {
		struct endpoint *spoke = endpoint_open(&options);
		transfer(pair_connect(hub, spoke), IBV_WR_SEND, 100);
		transfer((struct pair){ spoke, hub }, IBV_WR_SEND_WITH_IMM, 200);
	}
}

TEST(a_send_needs_an_address_handle)
{
	struct pair pair = pair_of(IBV_QPT_UD);
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	request.ah = NULL;
	CHECK_EQ(try_post(pair.a, &request), EINVAL);
	transfer(pair, IBV_WR_SEND, 8);
}

TEST(an_address_handle_of_another_domain)
{
	FOR_EACH(api, APIS) {
		struct options options = default_options(IBV_QPT_UD);
		options.api = *api;
		struct pair pair = pair_open(&options);
		struct ibv_ah_attr path = path_to(pair.a, pair.a->peer.gid);
		struct request request = request_new(pair.a, IBV_WR_SEND, 8);
		request.ah = MUST(ibv_create_ah(MUST(ibv_alloc_pd(pair.a->context)), &path));
		post_recv(pair.b);
		COMPLETE(pair.a, &request, IBV_WC_LOC_QP_OP_ERR);
		CHECK_STATE(pair.a, IBV_QPS_SQE);
		EXPECT_NOTHING(pair.b->recv_cq);
	}
}
