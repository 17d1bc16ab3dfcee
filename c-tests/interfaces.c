/* The events of a real interface. These cases change `veth0`, so they need a namespace of their
 * own in which it has 192.0.2.1 and then 2001:db8::1. */
#include <string.h>

#include "support/outside.h"
#include "support/work.h"

enum { IPV6_INDEX = 2 };

TEST(an_address_goes_and_comes_back)
{
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	union ibv_gid before = device_gid(context, IPV6_INDEX), zero = { 0 }, now;
	struct ibv_gid_entry entry, table[16];
	ssize_t entries = ibv_query_gid_table(context, table, COUNT(table), 0);
	struct ibv_ah_attr path = { .grh = { .dgid = before, .sgid_index = IPV6_INDEX },
				    .is_global = true,
				    .port_num = PORT };

	shell("ip address del 2001:db8::1/64 dev veth0");
	CHECK_EQ(EXPECT_EVENT(context, IBV_EVENT_GID_CHANGE).element.port_num, PORT);
	now = device_gid(context, IPV6_INDEX);
	CHECK_OK(memcmp(&now, &zero, sizeof(now)));
	CHECK_EQ(ibv_query_gid_ex(context, PORT, IPV6_INDEX, &entry, 0), ENODATA);
	CHECK_OK(ibv_query_gid_ex(context, PORT, IPV6_INDEX + 1, &entry, 0));
	CHECK(ibv_query_gid_table(context, table, COUNT(table), 0) < entries);
	CHECK_REFUSED(ibv_create_ah(pd, &path), ENODATA);

	shell("ip address add 2001:db8::1/64 dev veth0 nodad");
	EXPECT_EVENT(context, IBV_EVENT_GID_CHANGE);
	now = device_gid(context, IPV6_INDEX);
	CHECK_OK(memcmp(&now, &before, sizeof(now)));
	CHECK_EQ(ibv_query_gid_table(context, table, COUNT(table), 0), entries);
	MUST(ibv_create_ah(pd, &path));
	EXPECT_NO_EVENT(context);
}

TEST(the_link_goes_down_and_comes_up)
{
	/* It would go with the link, and raise an event of its own. */
	shell("ip address del 2001:db8::1/64 dev veth0");
	struct options options = default_options(IBV_QPT_RC);
	options.attr.timeout = 0;
	struct pair pair = pair_open(&options);
	transfer(pair, IBV_WR_SEND, 100);

	shell("ip link set veth0 down");
	EXPECT_EVENT(pair.a->context, IBV_EVENT_PORT_ERR);
	CHECK_EQ(port_attr(pair.a->context).state, IBV_PORT_DOWN);
	post_new(pair.a, IBV_WR_RDMA_WRITE, 100);
	EXPECT_NOTHING(pair.a->send_cq);

	shell("ip link set veth0 up");
	EXPECT_EVENT(pair.a->context, IBV_EVENT_PORT_ACTIVE);
	CHECK_EQ(port_attr(pair.a->context).state, IBV_PORT_ACTIVE);
	EXPECT_OK(pair.a->send_cq);
	transfer(pair, IBV_WR_SEND, 100);
}
