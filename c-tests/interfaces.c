/* Devices on real interfaces, and what happens as those change. Each case makes a namespace. */
#include <arpa/inet.h>
#include <net/if.h>
#include <string.h>

#include "support/network.h"
#include "support/work.h"

enum { IPV6_INDEX = 2 };

static void add_interface(const char *name, const char *address)
{
	veth_add(name, 0);
	address_add(name, address);
	await_running(name);
}

static void enter_with_veth0(void)
{
	network_enter();
	add_interface("veth0", "192.0.2.1/24");
}

static struct ibv_gid_entry entry_at(struct ibv_context *context, int index)
{
	struct ibv_gid_entry entry;
	CHECK_OK(ibv_query_gid_ex(context, PORT, index, &entry, 0));
	return entry;
}

static bool has_at(struct ibv_context *context, int index, const char *address)
{
	union ibv_gid gid = device_gid(context, index), wanted;
	CHECK_EQ(inet_pton(AF_INET6, address, &wanted), 1);
	return memcmp(&gid, &wanted, sizeof(gid)) == 0;
}

static int count_entries(struct ibv_context *context)
{
	struct ibv_gid_entry table[256];
	return ibv_query_gid_table(context, table, COUNT(table), 0);
}

TEST(an_address_goes_and_comes_back)
{
	enter_with_veth0();
	address_add("veth0", "2001:db8::1/64");
	struct ibv_context *context = device_open(0);
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_gid_entry entry;
	int entries = count_entries(context);
	struct ibv_ah_attr path = {
		.grh = { .dgid = device_gid(context, IPV6_INDEX), .sgid_index = IPV6_INDEX },
		.is_global = true,
		.port_num = PORT
	};

	shell("ip address del 2001:db8::1/64 dev veth0");
	CHECK_EQ(EXPECT_EVENT(context, IBV_EVENT_GID_CHANGE).element.port_num, PORT);
	CHECK(has_at(context, IPV6_INDEX, "::"));
	CHECK_EQ(ibv_query_gid_ex(context, PORT, IPV6_INDEX, &entry, 0), ENODATA);
	CHECK_OK(ibv_query_gid_ex(context, PORT, IPV6_INDEX + 1, &entry, 0));
	CHECK(count_entries(context) < entries);
	CHECK_REFUSED(ibv_create_ah(pd, &path), ENODATA);

	address_add("veth0", "2001:db8::1/64");
	EXPECT_EVENT(context, IBV_EVENT_GID_CHANGE);
	CHECK(has_at(context, IPV6_INDEX, "2001:db8::1"));
	CHECK_EQ(count_entries(context), entries);
	MUST(ibv_create_ah(pd, &path));
	EXPECT_NO_EVENT(context);
}

/* The UD and RU queue pairs are older than the address, and receive on it too. */
TEST(a_new_address_joins_the_table)
{
	enter_with_veth0();
	struct endpoint *ends[COUNT(ALL_TYPES)][2];
	for (size_t i = 0; i < COUNT(ALL_TYPES); i++) {
		struct options options = default_options(ALL_TYPES[i]);
		FOR_EACH(end, ends[i])
			*end = endpoint_open(&options);
	}
	struct ibv_context *context = ends[0][0]->context;
	int index = count_entries(context);

	address_add("veth0", "192.0.2.9/24");
	EXPECT_EVENT(context, IBV_EVENT_GID_CHANGE);
	CHECK(has_at(context, index, "::ffff:192.0.2.9"));
	CHECK_EQ(entry_at(context, index).gid_type, IBV_GID_TYPE_ROCE_V2);
	CHECK(has_at(context, 3, "::ffff:192.0.2.1"));
	CHECK(has_at(context, count_entries(context) - 1, "::ffff:192.0.2.1"));

	FOR_EACH(two, ends) {
		note("%s", type_name((*two)[0]->options.type));
		(*two)[1]->options.gid_index = index;
		struct pair pair = pair_connect((*two)[0], (*two)[1]);
		transfer(pair, IBV_WR_SEND, 100);
		transfer((struct pair){ pair.b, pair.a }, IBV_WR_SEND, 100);
	}
}

/* As when a container is connected to another network. */
TEST(a_replaced_interface_brings_its_address_to_the_old_index)
{
	enter_with_veth0();
	struct ibv_context *context = device_open(0);
	int entries = count_entries(context);
	shell("ip link del veth0");
	add_interface("veth0", "198.51.100.1/24");
	while (!has_at(context, 0, "::ffff:198.51.100.1") ||
	       port_attr(context).state != IBV_PORT_ACTIVE)
		skip_event(context);
	CHECK_EQ(count_entries(context), entries);
	CHECK_EQ(entry_at(context, 3).ndev_ifindex, if_nametoindex("veth0"));
	transfer(pair_of(IBV_QPT_RC), IBV_WR_SEND, 100);
	transfer(pair_of(IBV_QPT_RU), IBV_WR_SEND, 100);
}

TEST(a_device_of_one_address_takes_no_other)
{
	enter_with_veth0();
	use_setting("NETDEV", "192.0.2.1");
	struct ibv_context *context = device_open(0);
	int entries = count_entries(context);
	address_add("veth0", "192.0.2.9/24");
	EXPECT_NO_EVENT(context);
	CHECK_EQ(count_entries(context), entries);
}

TEST(the_link_goes_down_and_comes_up)
{
	enter_with_veth0();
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

/* Older kernels rename an interface only while it is down. */
TEST(a_renamed_interface_keeps_its_port)
{
	enter_with_veth0();
	struct pair pair = pair_of(IBV_QPT_RC);
	shell("ip link set veth0 down");
	EXPECT_EVENT(pair.a->context, IBV_EVENT_PORT_ERR);
	shell("ip link set veth0 name uplink && ip link set uplink up");
	EXPECT_EVENT(pair.a->context, IBV_EVENT_PORT_ACTIVE);
	CHECK_EQ(entry_at(pair.a->context, 0).ndev_ifindex, if_nametoindex("uplink"));
	transfer(pair, IBV_WR_SEND, 100);
	EXPECT_NO_EVENT(pair.a->context);
}

TEST(the_active_mtu_follows_the_interface)
{
	enter_with_veth0();
	struct ibv_context *context = device_open(0);
	CHECK_EQ(port_attr(context).active_mtu, IBV_MTU_1024);
	/* The event shows that the device has seen both changes. */
	shell("ip link set veth0 mtu 9000 && ip address add 192.0.2.9/24 dev veth0");
	EXPECT_EVENT(context, IBV_EVENT_GID_CHANGE);
	CHECK_EQ(port_attr(context).active_mtu, IBV_MTU_4096);
}

TEST(one_interface_makes_one_device)
{
	enter_with_veth0();
	shell("ip address add 192.0.2.2/24 dev veth0 label veth0-vip &&"
	      "ip address add 192.0.2.3/24 dev veth0 label veth0:1 &&"
	      "ip address add 192.0.2.3/28 dev veth0 &&"
	      "ip address add 198.51.100.1 peer 198.51.100.2 dev veth0");
	CHECK_EQ(device_count(), 1);
	struct ibv_context *context = device_open(0);
	const char *const addresses[] = { "::ffff:192.0.2.1", "::ffff:192.0.2.2", "::ffff:192.0.2.3",
					  "::ffff:198.51.100.1" };
	FOR_EACH(address, addresses) {
		int found = 0;
		for (size_t i = 1; i <= COUNT(addresses); i++)
			found += has_at(context, i, *address);
		CHECK_EQ(found, 1);
	}
	for (int i = 0; i < count_entries(context); i++)
		CHECK_EQ(entry_at(context, i).ndev_ifindex, if_nametoindex("veth0"));
}

/* VLANs have their parent's MAC, and so its link-local address. */
TEST(routable_interfaces_come_first_and_each_has_its_guid)
{
	const char *const made[][2] = { { "vlan1", "fe80::1/64" },   { "vlan2", "fe80::1/64" },
					{ "pod1", "192.0.2.1/32" },  { "pod2", "192.0.2.1/32" },
					{ "uplink", "198.51.100.1/24" } };
	const char *const order[] = { "uplink", "pod1", "pod2", "vlan1", "vlan2" };
	network_enter();
	FOR_EACH(interface, made)
		add_interface((*interface)[0], (*interface)[1]);
	shell("ip route add default via 198.51.100.254");

	uint64_t guids[COUNT(order)];
	CHECK_EQ(device_count(), COUNT(order));
	for (size_t i = 0; i < COUNT(order); i++) {
		struct ibv_context *context = device_open(i);
		CHECK_EQ(entry_at(context, 0).ndev_ifindex, if_nametoindex(order[i]));
		guids[i] = ibv_get_device_guid(context->device);
		CHECK_EQ(guids[i], device_attr(context).orig_attr.node_guid);
		for (size_t other = 0; other < i; other++)
			CHECK(guids[other] != guids[i]);
	}
}
