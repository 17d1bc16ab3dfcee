/* The port's MTU follows from the interface's, and packets of that size cross the wire. */
#include "support/exchange.h"
#include "support/far_host.h"

static const struct size {
	int interface;
	enum ibv_mtu active;
	bool is_ipv6;
} SIZES[] = {
	{ 4192, IBV_MTU_4096, false }, { 4191, IBV_MTU_2048, false }, { 1120, IBV_MTU_1024, false },
	{ 1119, IBV_MTU_512, false },  { 4192, IBV_MTU_4096, true },  { 2144, IBV_MTU_2048, true },
	{ 4204, IBV_MTU_4096, true },
};

static void exchange_at(int channel, const struct size *size, int side)
{
	shell("ip link set %s mtu %d", side ? "wire-far" : "wire", size->interface);
	CHECK_EQ(port_attr(device_open(0)).active_mtu, size->active);
	FOR_EACH(type, EXCHANGE_TYPES) {
		struct options options = exchange_options(*type, side);
		options.attr.path_mtu = size->active;
		exchange_data(channel, connect_over(channel, endpoint_open(&options)));
	}
}

static void be_the_peer(int channel, int number)
{
	exchange_at(channel, &SIZES[number], 1);
}

static void try_size(int channel, int number)
{
	(void)channel;
	const struct size *size = &SIZES[number];
	note("MTU %d, IPv%d", size->interface, size->is_ipv6 ? 6 : 4);
	struct child far = far_host_start(be_the_peer, number);
	if (size->is_ipv6)
		far_host_go(far, "2001:db8::1/64", "2001:db8::2/64");
	else
		far_host_go(far, "192.0.2.1/24", "192.0.2.2/24");
	record_messages();
	exchange_at(far.channel, size, 0);
	EXPECT_NO_MESSAGE();
	far_host_join(far);
}

TEST(the_headers_have_96_bytes)
{
	for (size_t i = 0; i < COUNT(SIZES); i++)
		child_join(child_start(try_size, i));
}

static struct options above_the_active_mtu(void)
{
	struct options options = default_options(IBV_QPT_RC);
	options.attr.path_mtu = IBV_MTU_4096;
	options.attr.timeout = 12;
	CHECK_EQ(port_attr(device_open(0)).active_mtu, IBV_MTU_1024);
	return options;
}

static void be_a_target(int channel, int unused)
{
	(void)unused;
	struct options options = above_the_active_mtu();
	connect_over(channel, endpoint_open(&options));
	tell_done(channel);
}

TEST(a_higher_path_mtu_works_until_a_packet_meets_the_wire)
{
	struct child far = far_host_start(be_a_target, 0);
	far_host_go(far, "192.0.2.1/24", "192.0.2.2/24");
	record_messages();
	struct options options = above_the_active_mtu();
	transfer(pair_open(&options), IBV_WR_RDMA_WRITE, 20000);
	EXPECT_NO_MESSAGE();

	struct endpoint *self = connect_over(far.channel, endpoint_open(&options));
	hear_done(far.channel);
	CHECK_EQ(query_qp(self->qp).path_mtu, IBV_MTU_4096);
	COMPLETE_NEW(self, IBV_WR_RDMA_WRITE, 20000, IBV_WC_RETRY_EXC_ERR);
	EXPECT_MESSAGE("from 192.0.2.1 to 192.0.2.2 is too long for the MTU*active_mtu");
	EXPECT_MESSAGE("RETRY_EXC_ERR");
	EXPECT_NO_MESSAGE();
	far_host_join(far);
}
