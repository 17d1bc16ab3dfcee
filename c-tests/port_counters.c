/* A port's counters are the sums over its processes. These cases must have the namespace alone. */
#include <stdlib.h>

#include "support/child.h"
#include "support/outside.h"
#include "support/sysfs.h"
#include "support/work.h"

struct traffic {
	uint64_t sent, received, packets;
};

static struct traffic traffic(void)
{
	return (struct traffic){ 4 * number_of(PORT_FILE("counters/port_xmit_data")),
				 4 * number_of(PORT_FILE("counters/port_rcv_data")),
				 number_of(PORT_FILE("counters/port_xmit_packets")) };
}

/* Headers and resends come on top. */
static void check_growth(struct traffic before, uint64_t payload)
{
	struct traffic now = traffic();
	CHECK(now.sent - before.sent >= payload && now.received - before.received >= payload);
	CHECK(now.packets - before.packets >= (payload + 4095) / 4096);
}

static struct pair big_pair(enum ibv_qp_type type)
{
	struct options options = default_options(type);
	options.buffer_size = MIB;
	return pair_open(&options);
}

TEST(every_form_of_message_counts)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_RU };
	static const size_t lengths[] = { 8, 5000, MIB };
	FOR_EACH(type, types) {
		struct pair pair = big_pair(*type);
		FOR_EACH(length, lengths)
			FOR_EACH(opcode, RDMA_OPCODES) {
				note("%s of %zu bytes", opcode_name(*opcode), *length);
				struct traffic before = traffic();
				transfer(pair, *opcode, *length);
				check_growth(before, *length);
			}
	}
}

static void send_a_mib(int channel, int closes)
{
	struct pair pair = big_pair(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, MIB);
	if (closes)
		pair_close(pair);
	tell_done(channel);
	hear_done(channel);
}

TEST(what_a_process_has_counted_stays)
{
	for (int closes = 0; closes < 2; closes++) {
		struct traffic before = traffic();
		struct child child = child_start(send_a_mib, closes);
		hear_done(child.channel);
		tell_done(child.channel);
		child_join(child);
		check_growth(before, MIB);
	}
}

TEST(a_killed_process_takes_nothing_back)
{
	struct traffic before = traffic();
	struct child child = child_start(send_a_mib, false);
	hear_done(child.channel);
	check_growth(before, MIB);

	struct traffic seen = traffic();
	child_kill(child);
	CHECK(traffic().sent >= seen.sent);
}

TEST(nothing_counts_twice)
{
	struct child child = child_start(send_a_mib, true);
	hear_done(child.channel);
	struct traffic seen = traffic();
	tell_done(child.channel);
	child_join(child);
	device_open(0);
	CHECK_EQ(traffic().sent, seen.sent);
}

TEST(each_device_has_its_own)
{
	use_setting("NETDEV", "127.0.0.5,127.0.0.6,127.0.0.7");
	struct pair pair = big_pair(IBV_QPT_RC);
	device_open(1);
	transfer(pair, IBV_WR_RDMA_WRITE, MIB);
	CHECK(4 * number_of(CLASS "/ferrule0/ports/1/counters/port_xmit_data") >= MIB);
	CHECK(4 * number_of(CLASS "/ferrule0/ports/1/counters/port_rcv_data") < MIB);
	CHECK(4 * number_of(CLASS "/ferrule2/ports/1/counters/port_rcv_data") >= MIB);
	CHECK_EQ(number_of(CLASS "/ferrule1/ports/1/hw_counters/rcvd_pkts"), 0);
}

TEST(a_missing_receive_is_counted)
{
	struct options options = default_options(IBV_QPT_RC);
	options.attr.rnr_retry = 0;
	struct pair pair = pair_open(&options);
	uint64_t before = number_of(PORT_FILE("hw_counters/out_of_buffer"));
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 8, IBV_WC_RNR_RETRY_EXC_ERR);
	CHECK(number_of(PORT_FILE("hw_counters/out_of_buffer")) > before);
}
