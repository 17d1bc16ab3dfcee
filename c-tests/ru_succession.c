/* A rank ends, and another process takes its RU queue pair's number. */
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

enum { RANK = 1, ROUNDS = 30, LONG = 20000 };
/* What the survivor does in a round. */
static const enum ibv_wr_opcode OPCODES[] = { IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ };

static void stand_by(int channel, int unused)
{
	(void)unused;
	hear_done(channel);
	device_open(0);
	tell_done(channel);
	pause();
}

/* Serves until it is told to destroy its queue pair, or killed. */
static void serve(int channel, int round)
{
	hear_done(channel);
	struct endpoint *own = ranked_endpoint(IBV_QPT_RU, RANK);
	struct address address = endpoint_address(own);
	fill_pattern(own->buffer.data, LONG, round);
	post_recv_at(own, RECV_ID, LONG, LONG);
	TELL(channel, address);
	hear_done(channel);
	endpoint_close(own);
	tell_done(channel);
	pause();
}

static struct endpoint reach(struct endpoint *survivor, struct child rank)
{
	struct address address;
	tell_done(rank.channel);
	HEAR(rank.channel, address);
	return endpoint_redirected(survivor, address);
}

enum ending { KILLED, KILLED_AND_SLOT_TAKEN, QP_DESTROYED };

static void replace_idle_ranks(enum ending ending)
{
	struct child ranks[ROUNDS], bystanders[ROUNDS];
	for (int round = 0; round < ROUNDS; round++) {
		ranks[round] = child_start(serve, round);
		bystanders[round] = child_start(stand_by, 0);
	}
	struct endpoint *survivor = ranked_endpoint(IBV_QPT_RU, 0);
	for (int round = 0; round < ROUNDS; round++) {
		enum ibv_wr_opcode opcode = OPCODES[round % 3];
		size_t length = round % 2 ? 8 : LONG;
		note("round %d: %s of %zu", round, opcode_name(opcode), length);
		struct endpoint from = reach(survivor, ranks[round]);
		COMPLETE_NEW(&from, opcode, length, IBV_WC_SUCCESS);
		if (opcode == IBV_WR_RDMA_READ)
			CHECK_PATTERN(from.buffer.data, length, round);
		/* On shared memory, the next would then be a short descriptor. */
		round_trip(&from, 8, round);
		COMPLETE_NEW(&from, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);

		if (ending == QP_DESTROYED) {
			tell_done(ranks[round].channel);
			hear_done(ranks[round].channel);
		} else {
			child_kill(ranks[round]);
		}
		if (ending == KILLED_AND_SLOT_TAKEN) {
			tell_done(bystanders[round].channel);
			hear_done(bystanders[round].channel);
		}
	}
	for (int round = 0; round < ROUNDS; round++) {
		child_kill(bystanders[round]);
		if (ending == QP_DESTROYED)
			child_kill(ranks[round]);
	}
}

TEST(the_successor_has_the_same_slot)
{
	replace_idle_ranks(KILLED);
}

TEST(the_successor_has_another_slot)
{
	replace_idle_ranks(KILLED_AND_SLOT_TAKEN);
}

TEST(the_predecessor_lives_on)
{
	use_setting("LOG", "off");
	replace_idle_ranks(QP_DESTROYED);
}

enum { WINDOW = 8, MESSAGES = ROUNDS * (2 * WINDOW + 1) };
/* How often each message has been received, by any rank. */
static atomic_int *deliveries;

static void count_deliveries(int channel, int unused)
{
	(void)unused;
	hear_done(channel);
	struct options options = ranked_options(IBV_QPT_RU, RANK);
	options.cap.max_recv_wr = options.cq_size = MESSAGES;
	struct endpoint *own = endpoint_open(&options);
	struct address address = endpoint_address(own);
	for (int i = 0; i < MESSAGES; i++)
		post_recv_at(own, i, i * sizeof(int), sizeof(int));
	TELL(channel, address);
	for (;;)
		deliveries[((int *)own->buffer.data)[EXPECT_OK(own->recv_cq).wr_id]]++;
}

static void post_numbered(struct endpoint *from, int number)
{
	struct request request = request_new(from, IBV_WR_SEND, sizeof(int));
	((int *)from->buffer.data)[number] = request.wr_id = number;
	request.sge[0] = buffer_sge(&from->buffer, number * sizeof(int), sizeof(int));
	post(from, &request);
}

TEST(a_busy_rank_is_killed)
{
	struct child ranks[ROUNDS + 1];
	use_setting("LOG", "off");
	deliveries = shared_new(MESSAGES * sizeof(*deliveries));
	FOR_EACH(rank, ranks)
		*rank = child_start(count_deliveries, 0);
	struct options options = ranked_options(IBV_QPT_RU, 0);
	options.cap.max_send_wr = options.cq_size = MESSAGES;
	struct endpoint *survivor = endpoint_open(&options), from = reach(survivor, ranks[0]);
	for (int round = 0, number = 0; round < ROUNDS; round++) {
		note("round %d", round);
		/* Some are on their way when it dies, and some find nobody. */
		for (int i = 0; i < 2 * WINDOW; i++) {
			if (i == WINDOW)
				child_kill(ranks[round]);
			post_numbered(&from, number++);
		}
		from = reach(survivor, ranks[round + 1]);
		int latest = number++;
		post_numbered(&from, latest);
		for (int i = 0; i <= 2 * WINDOW; i++) {
			struct ibv_wc wc = next_completion(from.send_cq);
			CHECK(wc.status == IBV_WC_SUCCESS || (int)wc.wr_id != latest);
		}
		CHECK_SOON(deliveries[latest], 1);
	}
	child_kill(ranks[ROUNDS]);
	for (int number = 0; number < MESSAGES; number++)
		CHECK(deliveries[number] <= 1);
}
