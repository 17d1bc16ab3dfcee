/* A thread that stops inside one queue pair holds up no other. */
#include "support/stall.h"
#include "support/stress.h"

enum { LENGTH = 32 };

static struct pair stalled, bystanders;

static struct pair pair_with_buffers(enum ibv_qp_type type, size_t size)
{
	struct options options = default_options(type);
	options.buffer_size = size;
	return pair_open(&options);
}

static void send_and_use_bystanders(void)
{
	fill_pattern(stalled.a->buffer.data, LENGTH, 7);
	post_new(stalled.a, IBV_WR_SEND, LENGTH);
	exchange(bystanders, 1);
	/* Timers of both come due, and the progress thread takes over. */
	sleep_ms(QUIET_MS);
	exchange(bystanders, 2);
	EXPECT_NOTHING(stalled.b->recv_cq);
}

TEST(packets_wait_for_their_own_queue_pair_only)
{
	FOR_EACH(other, RELIABLE_TYPES) {
		bystanders = pair_for_exchange(*other);
		FOR_EACH(type, ALL_TYPES) {
			note("%s beside %s", type_name(*type), type_name(*other));
			stalled = pair_of(*type);
			transfer((struct pair){ stalled.b, stalled.a }, IBV_WR_SEND, LENGTH);
			fill_blank(stalled.b->buffer.data, LENGTH + GRH_SIZE);
			stall_in(stalled.b->qp, &stalled.b->buffer, send_and_use_bystanders);

			/* With no poll to help it. */
			uint8_t *payload = stalled.b->buffer.data + payload_offset(stalled.b);
			await_write(payload + LENGTH - 1);
			EXPECT_OK(stalled.b->recv_cq);
			CHECK_PATTERN(payload, LENGTH, 7);
			EXPECT_OK(stalled.a->send_cq);
			EXPECT_NOTHING(stalled.b->recv_cq);
		}
	}
}

static void flood_and_use_bystanders(void)
{
	COMPLETE_NEW(stalled.a, IBV_WR_SEND, 4 * MIB, IBV_WC_SUCCESS);
	exchange(bystanders, 1);
}

TEST(a_flood_for_a_stalled_queue_pair_is_dropped)
{
	bystanders = pair_for_exchange(IBV_QPT_RC);
	stalled = pair_with_buffers(IBV_QPT_UC, 4 * MIB);
	stall_in(stalled.b->qp, &stalled.b->buffer, flood_and_use_bystanders);
	EXPECT_NOTHING(stalled.b->recv_cq);

	fill_pattern(stalled.a->buffer.data, LENGTH, 9);
	COMPLETE_NEW(stalled.a, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(stalled.b->recv_cq).byte_len, LENGTH);
	CHECK_PATTERN(stalled.b->buffer.data, LENGTH, 9);
}

static void pause_a_while(void)
{
	sleep_ms(QUIET_MS);
}

/* They share the window to their peer, and the stalled one has some of it or waits for its turn. */
TEST(queue_pairs_to_one_process_go_on_afterwards)
{
	enum { LONG = 16 * MIB };
	struct pair pairs[2] = { pair_with_buffers(IBV_QPT_RC, LONG),
				 pair_with_buffers(IBV_QPT_RC, LONG) };
	FOR_EACH(victim, pairs) {
		FOR_EACH(pair, pairs)
			fill_pattern(pair->a->buffer.data, LONG, victim - pairs);
		FOR_EACH(pair, pairs)
			post_new(pair->a, IBV_WR_RDMA_WRITE, LONG);
		stall_in(victim->a->qp, &victim->a->buffer, pause_a_while);
		FOR_EACH(pair, pairs) {
			EXPECT_OK(pair->a->send_cq);
			CHECK_PATTERN(pair->b->buffer.data, LONG, victim - pairs);
		}
	}
}

static struct child neighbour;
static struct endpoint *written_to;

static void write_when_told(int channel, int unused)
{
	(void)unused;
	struct endpoint *target = connect_over(channel, ranked_endpoint(IBV_QPT_RC, 2));
	struct endpoint *writer = connect_over(channel, ranked_endpoint(IBV_QPT_RC, 3));
	hear_done(channel);
	fill_pattern(writer->buffer.data, LENGTH, 4);
	COMPLETE_NEW(writer, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_SUCCESS);
	hear_done(channel);
	CHECK_PATTERN(target->buffer.data, LENGTH, 3);
}

static void owe_an_ack_and_use_bystanders(void)
{
	tell_done(neighbour.channel);
	await_write(written_to->buffer.data + LENGTH - 1);
	exchange(bystanders, 1);
}

/* The payload is copied straight into the ring, where an ACK of another queue pair must go too. */
TEST(a_ring_that_is_held_stops_only_what_goes_through_it)
{
	neighbour = child_start(write_when_told, 0);
	struct endpoint *sender = connect_over(neighbour.channel, ranked_endpoint(IBV_QPT_RC, 0));
	written_to = connect_over(neighbour.channel, ranked_endpoint(IBV_QPT_RC, 1));
	bystanders = pair_for_exchange(IBV_QPT_RC);

	fill_pattern(sender->buffer.data, LENGTH, 3);
	stall_at(sender->buffer.data, owe_an_ack_and_use_bystanders);
	COMPLETE_NEW(sender, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_SUCCESS);
	check_stalled();
	CHECK_PATTERN(written_to->buffer.data, LENGTH, 4);
	tell_done(neighbour.channel);
	child_join(neighbour);
}
