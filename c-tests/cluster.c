/* Thirty-two processes on 127.0.0.1 to 127.0.0.32, with one RU queue pair each. */
#include <stdio.h>
#include <stdlib.h>

#include "support/child.h"
#include "support/job.h"
#include "support/work.h"

enum { RANKS = 32, VICTIM = 13, NOBODY = -1, JOB = 42, LENGTH = 10000, QPN = 0x1001 };

static uint32_t seed_of(int round, int from, int to)
{
	return (round * RANKS + from) * RANKS + to;
}

static struct endpoint *join_cluster(int rank)
{
	char netdev[32];
	snprintf(netdev, sizeof(netdev), "127.0.0.%d", rank + 1);
	CHECK_OK(setenv("FERRULE_NETDEV", netdev, true));

	struct options options = default_options(IBV_QPT_RU);
	options.job_id = JOB;
	options.qpn = QPN;
	options.src_id = rank;
	options.buffer_size = 2 * RANKS * LENGTH;
	struct endpoint *self = endpoint_open(&options);
	for (int peer = 0; peer < RANKS; peer++) {
		struct ibv_ah_attr_ex entry;
		table_entry(&entry,
			    (union ibv_gid){ .raw = { [10] = 0xff, 0xff, 127, 0, 0, peer + 1 } },
			    QPN);
		CHECK_OK(ibv_insert_addr(self->job, &entry, peer));
	}
	return self;
}

static void send_to_all(struct endpoint *self, int rank, int round)
{
	for (int peer = 0; peer < RANKS; peer++) {
		struct request request = request_new(self, IBV_WR_SEND, LENGTH);
		request.wr_id = request.addr_idx = peer;
		request.sge[0].addr += peer * LENGTH;
		fill_pattern(self->buffer.data + peer * LENGTH, LENGTH, seed_of(round, rank, peer));
		post(self, &request);
	}
}

static void check_round(struct endpoint *self, int rank, int round, int dead)
{
	int alive = dead == NOBODY ? RANKS : RANKS - 1;
	bool heard[RANKS] = { false }, ended[RANKS] = { false };
	for (int i = 0; i < alive; i++) {
		struct ibv_wc wc = next_completion_sleeping(self->recv_cq);
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		CHECK(wc.src_qp < RANKS && !heard[wc.src_qp] && wc.byte_len == LENGTH);
		heard[wc.src_qp] = true;
		CHECK_PATTERN(self->buffer.data + wc.wr_id * LENGTH, LENGTH,
			      seed_of(round, wc.src_qp, rank));
	}
	/* The request to the dead peer ends last: the others do not wait behind it. */
	for (int i = 0; i < RANKS; i++) {
		struct ibv_wc wc = next_completion_sleeping(self->send_cq);
		CHECK_EQ(wc.status, i < alive ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
		CHECK(!ended[wc.wr_id] && ((int)wc.wr_id == dead) == (i == alive));
		ended[wc.wr_id] = true;
	}
}

static void member(int channel, int rank)
{
	note("rank %d", rank);
	struct endpoint *self = join_cluster(rank);
	for (int round = 0; round < 2; round++) {
		for (int slot = RANKS; slot < 2 * RANKS; slot++)
			post_recv_at(self, slot, slot * LENGTH, LENGTH);
		tell_done(channel);
		hear_done(channel);
		send_to_all(self, rank, round);
		check_round(self, rank, round, round == 0 ? NOBODY : VICTIM);
	}
	CHECK_STATE(self, IBV_QPS_RTS);
	tell_done(channel);
	hear_done(channel);
}

static void for_each_member(struct child *members, int except, void (*step)(int channel))
{
	for (int rank = 0; rank < RANKS; rank++)
		if (rank != except)
			step(members[rank].channel);
}

TEST(all_to_all_and_again_with_one_killed)
{
	struct child members[RANKS];
	for (int rank = 0; rank < RANKS; rank++)
		members[rank] = child_start(member, rank);
	for_each_member(members, NOBODY, hear_done);
	for_each_member(members, NOBODY, tell_done);

	for_each_member(members, NOBODY, hear_done);
	child_kill(members[VICTIM]);
	for_each_member(members, VICTIM, tell_done);

	for_each_member(members, VICTIM, hear_done);
	for_each_member(members, VICTIM, tell_done);
	for (int rank = 0; rank < RANKS; rank++)
		if (rank != VICTIM)
			child_join(members[rank]);
}
