/* Which members of a group get a datagram. */
#include <arpa/inet.h>

#include "support/work.h"

enum { LENGTH = 100, MULTICAST_QPN = 0xffffff };

static struct endpoint *member_new(int device, uint32_t create_flags)
{
	struct options options = default_options(IBV_QPT_UD);
	options.device = device;
	struct endpoint *member = endpoint_open(&options);
	struct ibv_qp_init_attr_ex attr = qp_init_attr(member);
	attr.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
	attr.create_flags = create_flags;
	member->qp = MUST(ibv_create_qp_ex(member->context, &attr));

	struct address group = { .qpn = MULTICAST_QPN };
	CHECK_EQ(inet_pton(AF_INET6, "::ffff:239.1.2.3", &group.gid), 1);
	endpoint_connect(member, group);
	CHECK_OK(ibv_attach_mcast(member->qp, &group.gid, 0));
	return member;
}

TEST(a_queue_pair_can_block_its_own)
{
	struct endpoint *blocker = member_new(0, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB);
	struct endpoint *other = member_new(device_count() - 1, 0);
	post_recv(blocker);
	transfer((struct pair){ blocker, other }, IBV_WR_SEND, LENGTH);

	/* Its receive is still there for another's datagram, whose sender gets it too. */
	post_recv(other);
	COMPLETE_NEW(other, IBV_WR_SEND, LENGTH + 1, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(blocker->recv_cq).byte_len, GRH_SIZE + LENGTH + 1);
	CHECK_EQ(EXPECT_OK(other->recv_cq).byte_len, GRH_SIZE + LENGTH + 1);

	/* What it sends to its own number is no multicast. */
	post_recv(blocker);
	endpoint_connect(blocker, endpoint_address(blocker));
	COMPLETE_NEW(blocker, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(blocker->recv_cq).byte_len, GRH_SIZE + LENGTH);
}
