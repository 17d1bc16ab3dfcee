/* RC, UC and UD between processes that share one address. */
#include "support/child.h"
#include "support/work.h"

enum { LENGTH = 900 };

static struct endpoint *open_and_connect(int channel, enum ibv_qp_type type)
{
	struct options options = default_options(type);
	return connect_over(channel, endpoint_open(&options));
}

/* Expects the pattern of its own QP number, and answers with the next pattern. */
static void echo(int channel, int type)
{
	struct endpoint *self = open_and_connect(channel, type);
	post_recv(self);
	tell_done(channel);
	EXPECT_OK(self->recv_cq);
	CHECK_PATTERN(self->buffer.data + payload_offset(self), LENGTH, self->qp->qp_num);
	fill_pattern(self->buffer.data, LENGTH, self->qp->qp_num + 1);
	COMPLETE_NEW(self, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
}

static void check_echo(struct endpoint *endpoint, struct child child)
{
	hear_done(child.channel);
	post_recv_at(endpoint, RECV_ID, 2 * LENGTH, GRH_SIZE + LENGTH);
	fill_pattern(endpoint->buffer.data, LENGTH, endpoint->peer.qpn);
	COMPLETE_NEW(endpoint, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	EXPECT_OK(endpoint->recv_cq);
	CHECK_PATTERN(endpoint->buffer.data + 2 * LENGTH + payload_offset(endpoint), LENGTH,
		      endpoint->peer.qpn + 1);
	child_join(child);
}

static void wait_then_echo(int channel, int type)
{
	hear_done(channel);
	echo(channel, type);
}

TEST(slots_are_used_again)
{
	struct child children[12];
	FOR_EACH(child, children)
		*child = child_start(wait_then_echo, ROCE_TYPES[(child - children) % 3]);
	FOR_EACH(child, children) {
		tell_done(child->channel);
		check_echo(open_and_connect(child->channel, ROCE_TYPES[(child - children) % 3]),
			   *child);
	}
}

/* Sleeps while its peer reads and writes. */
static void passive_target(int channel, int seed)
{
	struct endpoint *self = open_and_connect(channel, IBV_QPT_RC);
	fill_pattern(self->buffer.data, self->buffer.length, seed);
	tell_done(channel);
	hear_done(channel);
	CHECK_PATTERN(self->buffer.data, self->buffer.length, ~seed);
}

TEST(a_hundred_and_twenty_eight_at_once)
{
	static struct child children[127];
	static struct endpoint *endpoints[COUNT(children)];
	for (size_t i = 0; i < COUNT(children); i++)
		children[i] = child_start(passive_target, i);

	struct options options = default_options(IBV_QPT_RC);
	struct endpoint *hub = endpoint_open(&options);
	for (size_t i = 0; i < COUNT(children); i++) {
		endpoints[i] = connect_over(children[i].channel, endpoint_sibling(hub));
		hear_done(children[i].channel);
		for (size_t earlier = 0; earlier < i; earlier++)
			CHECK(endpoints[earlier]->peer.qpn != endpoints[i]->peer.qpn);
	}
	/* Each leaves once it is served, which must not disturb those that remain. */
	for (size_t i = 0; i < COUNT(children); i++) {
		note("process %zu", i);
		COMPLETE_NEW(endpoints[i], IBV_WR_RDMA_READ, hub->buffer.length, IBV_WC_SUCCESS);
		CHECK_PATTERN(hub->buffer.data, hub->buffer.length, i);
		fill_pattern(hub->buffer.data, hub->buffer.length, ~i);
		COMPLETE_NEW(endpoints[i], IBV_WR_RDMA_WRITE, hub->buffer.length, IBV_WC_SUCCESS);
		tell_done(children[i].channel);
		child_join(children[i]);
	}
}

TEST(a_killed_peer_fails_only_its_own_connection)
{
	struct child victim = child_start(passive_target, 1),
		     survivor = child_start(echo, IBV_QPT_RC);
	struct options options = default_options(IBV_QPT_RC);
	options.attr.retry_cnt = 1;
	struct endpoint *to_victim = connect_over(victim.channel, endpoint_open(&options));
	struct endpoint *to_survivor = open_and_connect(survivor.channel, IBV_QPT_RC);
	hear_done(victim.channel);
	COMPLETE_NEW(to_victim, IBV_WR_RDMA_READ, LENGTH, IBV_WC_SUCCESS);

	child_kill(victim);
	post_new(to_victim, IBV_WR_RDMA_READ, LENGTH);
	check_echo(to_survivor, survivor);
	EXPECT(to_victim->send_cq, IBV_WC_RETRY_EXC_ERR);
}

static void receive_and_leave(int channel, int destroy)
{
	struct endpoint *self = open_and_connect(channel, IBV_QPT_RC);
	post_recv(self);
	tell_done(channel);
	EXPECT_OK(self->recv_cq);
	if (destroy)
		endpoint_close(self);
}

TEST(the_last_message_is_acknowledged)
{
	struct child children[10];
	FOR_EACH(child, children)
		*child = child_start(receive_and_leave, (child - children) % 2);
	FOR_EACH(child, children) {
		struct endpoint *endpoint = open_and_connect(child->channel, IBV_QPT_RC);
		hear_done(child->channel);
		COMPLETE_NEW(endpoint, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		child_join(*child);
	}
}

TEST(a_forked_child_opens_the_device_anew)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, LENGTH);
	struct child child = child_start(echo, IBV_QPT_RC);
	check_echo(open_and_connect(child.channel, IBV_QPT_RC), child);
	transfer(pair, IBV_WR_SEND, LENGTH);
}
