/* Packets for a process or a connection that has ended, and whoever comes after it. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

enum { LENGTH = 256, SECRET = 77, RANK = 1 };

static void take_one_message(int channel, int wait_ms)
{
	struct endpoint *to = ru_open(1, absolute_qpn(RANK, 1));
	struct address address = endpoint_address(to);
	struct ibv_wc wc;
	int taken = 0;
	post_recv(to);
	TELL(channel, address);
	for (int64_t start = now_ms(); !taken && now_ms() - start < wait_ms;)
		taken = ibv_poll_cq(to->recv_cq, 1, &wc);
	TELL(channel, taken);
	pause();
}

static void send_one_message(int channel, int unused)
{
	(void)unused;
	struct address address;
	struct endpoint *from = ru_open(2, ANY_QPN);
	HEAR(channel, address);
	endpoint_connect(from, address);
	post_new(from, IBV_WR_SEND, LENGTH);
	next_completion(from->send_cq);
	pause();
}

TEST(a_first_ru_message_reaches_one_process)
{
	struct address address;
	int taken;
	use_setting("LOG", "off");
	/* The ACK dies with the process. */
	use_setting("DELAY", "20ms");
	struct child first = child_start(take_one_message, PATIENCE_MS);
	HEAR(first.channel, address);
	struct child sender = child_start(send_one_message, 0);
	TELL(sender.channel, address);
	HEAR(first.channel, taken);
	CHECK(taken);
	child_kill(first);

	struct child second = child_start(take_one_message, 10 * QUIET_MS);
	HEAR(second.channel, address);
	HEAR(second.channel, taken);
	CHECK(!taken);
	child_kill(second);
	child_kill(sender);
	/* For the counters. */
	transfer(pair_of(IBV_QPT_RU), IBV_WR_SEND, 8);
}

TEST(a_reconnected_queue_pair_takes_nothing_of_the_old_connection)
{
	enum { WRITES = 100 };
	struct options options = default_options(IBV_QPT_UC);
	options.cap.max_send_wr = options.cq_size = WRITES;
	struct pair pair = pair_open(&options);
	transfer(pair, IBV_WR_RDMA_WRITE, 8);
	for (int round = 0; round < 50; round++) {
		CHECK_OK(set_state(pair.b->qp, IBV_QPS_RESET));
		fill_blank(pair.b->buffer.data, 8);
		for (int i = 0; i < WRITES; i++)
			post_new(pair.a, IBV_WR_RDMA_WRITE, 8);
		for (int i = 0; i < WRITES; i++)
			EXPECT_OK(pair.a->send_cq);
		endpoint_connect(pair.b, endpoint_address(pair.a));
		sleep_ms(2);
		CHECK_BLANK(pair.b->buffer.data, 8);
	}
}

static void serve(int channel, int type)
{
	post_recv(connect_over(channel, ranked_endpoint(type, RANK)));
	tell_done(channel);
	pause();
}

static void look_as_nobody(int channel, int type)
{
	hear_done(channel);
	become_nobody();
	ranked_endpoint(type, RANK + 1);
	tell_done(channel);
	hear_done(channel);
	/* The survivor has called. */
	CHECK_SOON(ring_count() > 0, true);
	CHECK_EQ(rings_holding(SECRET, LENGTH), 0);
}

static void survive(int channel, int type)
{
	(void)channel;
	struct child peer = child_start(serve, type), stranger = child_start(look_as_nobody, type);
	struct endpoint *from = connect_over(peer.channel, ranked_endpoint(type, 0));
	hear_done(peer.channel);
	COMPLETE_NEW(from, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	child_kill(peer);
	tell_done(stranger.channel);
	hear_done(stranger.channel);

	fill_pattern(from->buffer.data, LENGTH, SECRET);
	for (int i = 0; i < 3; i++) {
		post_new(from, IBV_WR_SEND, LENGTH);
		sleep_ms(QUIET_MS);
	}
	tell_done(stranger.channel);
	child_join(stranger);
}

static void answer_as_nobody(int channel, int type)
{
	become_nobody();
	struct endpoint *own = connect_over(channel, ranked_endpoint(type, RANK));
	post_recv(own);
	tell_done(channel);
	EXPECT_OK(own->recv_cq);
	CHECK_PATTERN(own->buffer.data + payload_offset(own), LENGTH, SECRET);
	COMPLETE_NEW(own, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
}

static void ask_as_root(int channel, int type)
{
	(void)channel;
	struct child peer = child_start(answer_as_nobody, type);
	struct endpoint *own = connect_over(peer.channel, ranked_endpoint(type, 0));
	hear_done(peer.channel);
	post_recv(own);
	fill_pattern(own->buffer.data, LENGTH, SECRET);
	COMPLETE_NEW(own, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	EXPECT_OK(own->recv_cq);
	child_join(peer);
}

enum { CROWD = 1000 };

static struct endpoint **connect_crowd(int channel, int rank)
{
	static struct endpoint *crowd[CROWD];
	struct endpoint *first = ranked_endpoint(IBV_QPT_UC, rank);
	FOR_EACH(endpoint, crowd)
		post_recv(*endpoint = connect_over(channel, endpoint_sibling(first)));
	tell_done(channel);
	hear_done(channel);
	return crowd;
}

static void receive_as_nobody(int channel, int unused)
{
	(void)unused;
	become_nobody();
	struct endpoint **crowd = connect_crowd(channel, RANK);
	for (int i = 0; i < CROWD; i++)
		EXPECT_OK(crowd[i]->recv_cq);
}

/* The rest: as root, on shared memory. */
TEST(another_user_is_the_peer_of_many)
{
	struct child peer = child_start(receive_as_nobody, 0);
	struct endpoint **crowd = connect_crowd(peer.channel, 0);
	for (int i = 0; i < CROWD; i++)
		post_new(crowd[i], IBV_WR_SEND, LENGTH);
	child_join(peer);
}

TEST(another_user_is_the_peer)
{
	FOR_EACH(type, ALL_TYPES) {
		note("%s", type_name(*type));
		child_join(child_start(ask_as_root, *type));
	}
}

TEST(another_user_takes_the_slot)
{
	use_setting("LOG", "off");
	FOR_EACH(type, ALL_TYPES) {
		note("%s", type_name(*type));
		child_join(child_start(survive, *type));
	}
}
