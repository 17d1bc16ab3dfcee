/* Processes on one device with the same key, another key or none. KEY_FILE_1 and KEY_FILE_2 name
 * the keys. */
#include <stdlib.h>

#include "support/outside.h"
#include "support/stress.h"

enum { LENGTH = 256, SECRET = 77 };
enum key { NO_KEY, FIRST_KEY, SECOND_KEY, KEYS };

static void use_key(enum key key)
{
	if (key != NO_KEY)
		use_setting("UET_KEY", getenv(key == FIRST_KEY ? "KEY_FILE_1" : "KEY_FILE_2"));
}

/* The sender's key and the target's. */
static const enum key MISMATCHES[][2] = {
	{ FIRST_KEY, NO_KEY },
	{ FIRST_KEY, SECOND_KEY },
	{ NO_KEY, FIRST_KEY },
};
static const char *const REASONS[] = { "has no --uet-key", "another key", "is not encrypted" };

static void take_nothing(int channel, int mismatch)
{
	use_key(MISMATCHES[mismatch][1]);
	record_messages();
	struct endpoint *own = connect_over(channel, ranked_endpoint(IBV_QPT_RU, 2 * mismatch));
	post_recv(own);
	tell_done(channel);
	hear_done(channel);
	EXPECT_NOTHING(own->recv_cq);
	CHECK_BLANK(own->buffer.data, LENGTH);
	CHECK_EQ(rings_holding(SECRET, LENGTH), 0);
	EXPECT_MESSAGE("dropped a UET packet from 127.0.0.1: *%s", REASONS[mismatch]);
	EXPECT_NO_MESSAGE();
}

static void send_in_vain(int channel, int mismatch)
{
	(void)channel;
	struct child peer = child_start(take_nothing, mismatch);
	use_key(MISMATCHES[mismatch][0]);
	use_setting("LOG", "off");
	struct endpoint *own =
		connect_over(peer.channel, ranked_endpoint(IBV_QPT_RU, 2 * mismatch + 1));
	hear_done(peer.channel);
	fill_pattern(own->buffer.data, LENGTH, SECRET);
	for (int i = 0; i < 3; i++)
		post_new(own, (int[]){ IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ }[i], LENGTH);
	for (int i = 0; i < 3; i++)
		CHECK_EQ(next_completion_sleeping(own->send_cq).status, IBV_WC_RETRY_EXC_ERR);
	CHECK_PATTERN(own->buffer.data, LENGTH, SECRET);
	tell_done(peer.channel);
	child_join(peer);
}

TEST(a_peer_without_our_key_gets_no_data)
{
	struct child senders[3];
	for (int i = 0; i < 3; i++)
		senders[i] = child_start(send_in_vain, i);
	FOR_EACH(sender, senders)
		child_join(*sender);
}

/* Each round opens a PDC, whose first packet any process on the address may read. */
static void talk(int channel, int rank)
{
	use_key(rank / 2 % KEYS);
	for (int round = 0; round < 10; round++) {
		struct endpoint *own = connect_over(channel, ranked_endpoint(IBV_QPT_RU, rank));
		if (rank % 2)
			round_trip(own, own->buffer.length, SECRET);
		tell_done(channel);
		hear_done(channel);
		if (rank / 2 % KEYS != NO_KEY)
			CHECK_EQ(rings_holding(SECRET, LENGTH), 0);
		endpoint_close(own);
	}
}

static void talk_to_a_child(int channel, int pair)
{
	(void)channel;
	struct child peer = child_start(talk, 2 * pair);
	talk(peer.channel, 2 * pair + 1);
	child_join(peer);
}

TEST(neighbours_keep_to_their_own_keys)
{
	struct child pairs[KEYS];
	for (int key = 0; key < KEYS; key++)
		pairs[key] = child_start(talk_to_a_child, key);
	FOR_EACH(pair, pairs)
		child_join(*pair);
}

static void transfer_secret(int channel, int unused)
{
	(void)channel, (void)unused;
	struct pair pair = pair_of(IBV_QPT_RU);
	round_trip(pair.a, LENGTH, SECRET);
	pair_close(pair);
}

/* The harness compares the IVs in the captures. */
TEST(forks_and_restarts)
{
	use_key(FIRST_KEY);
	device_open(0);
	for (int i = 0; i < 8; i++) {
		transfer_secret(0, 0);
		child_join(child_start(transfer_secret, 0));
	}
}
