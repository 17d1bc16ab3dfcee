/* A host with two interfaces that lead to one network. The routes prefer `decoy`, which ends
 * nowhere, so traffic passes only if it leaves by its device's own `wire`. */
#include <arpa/inet.h>

#include "support/exchange.h"
#include "support/far_host.h"

static const struct layout {
	const char *decoy, *near, *far, *routes;
} LAYOUTS[] = {
	{ "192.0.2.1/24", "192.0.2.2/24", "192.0.2.9/24", "true" },
	{ "2001:db8::1/64", "2001:db8::2/64", "2001:db8::9/64", "true" },
	{ "192.0.2.1/25", "192.0.2.2/24", "192.0.2.9/24", "true" },
	{ "2001:db8::1/64 metric 100", "2001:db8::2/64 metric 101", "2001:db8::9/64", "true" },
	{ "198.51.100.1/24", "192.0.2.2/32", "192.0.2.9/24",
	  "ip route add default via 198.51.100.9 metric 1 &&"
	  "ip route add default via 192.0.2.9 dev wire onlink metric 2" },
};

static void add_decoy(const char *address)
{
	/* A strict check would drop what arrives on the wire. */
	shell("for it in all wire; do echo 0 >/proc/sys/net/ipv4/conf/$it/rp_filter; done");
	veth_add("decoy", 0);
	address_add("decoy", address);
	await_running("decoy");
}

static void exchange_all(int channel, int side)
{
	FOR_EACH(type, EXCHANGE_TYPES) {
		struct options options = exchange_options(*type, side);
		exchange_data(channel, connect_over(channel, endpoint_open(&options)));
	}
}

static void be_the_peer(int channel, int unused)
{
	(void)unused;
	exchange_all(channel, 1);
}

static void use_layout(int channel, int number)
{
	(void)channel;
	const struct layout *layout = &LAYOUTS[number];
	note("layout %d", number);
	struct child far = far_host_start(be_the_peer, 0);
	add_decoy(layout->decoy);
	far_host_go(far, layout->near, layout->far);
	shell("%s", layout->routes);
	use_setting("NETDEV", "wire");
	exchange_all(far.channel, 0);
	far_host_join(far);
}

TEST(packets_leave_by_the_interface_of_their_device)
{
	for (size_t i = 0; i < COUNT(LAYOUTS); i++)
		child_join(child_start(use_layout, i));
}

static void talk_between_devices(int channel, int number)
{
	(void)channel;
	network_enter();
	veth_add("wire", 0);
	add_decoy(LAYOUTS[number].decoy);
	address_add("wire", LAYOUTS[number].near);
	await_running("wire");
	CHECK_EQ(device_count(), 2);
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_of(*type);
		transfer(pair, IBV_WR_SEND, 1000);
		transfer((struct pair){ pair.b, pair.a }, IBV_WR_SEND, 1000);
	}
}

TEST(the_two_devices_reach_each_other)
{
	for (int i = 0; i < 2; i++)
		child_join(child_start(talk_between_devices, i));
}

static struct endpoint *join_group(int device, int layout)
{
	struct options options = default_options(IBV_QPT_UD);
	options.device = device;
	struct endpoint *member = endpoint_open(&options);
	struct address group = { .qpn = 0xffffff };
	CHECK_EQ(inet_pton(AF_INET6, layout ? "ff0e::123" : "::ffff:239.1.2.3", &group.gid), 1);
	endpoint_connect(member, group);
	CHECK_OK(ibv_attach_mcast(member->qp, &group.gid, 0));
	post_recv(member);
	post_recv(member);
	return member;
}

/* Each side gets its own datagram and the other's. */
static void talk_in_group(int channel, struct endpoint *member)
{
	tell_done(channel);
	hear_done(channel);
	COMPLETE_NEW(member, IBV_WR_SEND, 100, IBV_WC_SUCCESS);
	EXPECT_OK(member->recv_cq);
	EXPECT_OK(member->recv_cq);
}

static void be_a_far_member(int channel, int layout)
{
	talk_in_group(channel, join_group(0, layout));
}

static void be_two_members(int channel, int layout)
{
	(void)channel;
	struct child far = far_host_start(be_a_far_member, layout);
	add_decoy(LAYOUTS[layout].decoy);
	far_host_go(far, LAYOUTS[layout].near, LAYOUTS[layout].far);
	use_setting("NETDEV", "decoy,wire");
	struct endpoint *on_decoy = join_group(0, layout);
	talk_in_group(far.channel, join_group(1, layout));
	EXPECT_NOTHING(on_decoy->recv_cq);
	far_host_join(far);
}

TEST(multicast_keeps_to_its_interface)
{
	for (int i = 0; i < 2; i++)
		child_join(child_start(be_two_members, i));
}

static void be_on_the_decoy(int channel, int unused)
{
	(void)unused;
	use_setting("NETDEV", "decoy");
	FOR_EACH(type, EXCHANGE_TYPES) {
		struct options options = exchange_options(*type, 1);
		options.qpn += 100;
		endpoint_open(&options);
	}
	tell_done(channel);
	hear_done(channel);
}

TEST(two_interfaces_share_a_link_local_address)
{
	struct child far = far_host_start(be_the_peer, 0);
	add_decoy("fe80::1/64");
	far_host_go(far, "fe80::1/64", "fe80::9/64");
	struct child neighbour = child_start(be_on_the_decoy, 0);
	hear_done(neighbour.channel);
	use_setting("NETDEV", "wire");
	exchange_all(far.channel, 0);
	tell_done(neighbour.channel);
	child_join(neighbour);
	far_host_join(far);
}
