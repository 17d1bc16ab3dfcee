/* Many processes, many protection domains and many queue pairs. */
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/stress.h"

/* As many as an address has room for, so the case's own process must not open the device. */
enum { RANKS = 128, BLOCK = 256 };

static struct child ranks[RANKS];
static enum ibv_qp_type rank_type;
/* Entry [a][b] is where rank a wants the write of rank b. */
static struct address (*addresses)[RANKS];

static void meet_all_ranks(int channel)
{
	tell_done(channel);
	hear_done(channel);
}

/* The first half of the buffer has a block from each rank, and the second one for each. */
static void write_to_all_ranks(int channel, int rank)
{
	for (int earlier = 0; earlier < rank; earlier++)
		CHECK_OK(close(ranks[earlier].channel));
	note("rank %d", rank);
	struct options options = ranked_options(rank_type, rank);
	options.buffer_size = 2 * RANKS * BLOCK;
	options.cap = (struct ibv_qp_cap){ rank_type == IBV_QPT_RU ? RANKS : 1, 1, 1, 1, 0 };
	options.attr.timeout = 14;
	struct endpoint *self = endpoint_open(&options), to[RANKS];
	for (int peer = 0; peer < RANKS; peer++) {
		to[peer] = rank_type == IBV_QPT_RU ? *self : *endpoint_sibling(self);
		addresses[rank][peer] = endpoint_address(&to[peer]);
		addresses[rank][peer].buffer += peer * BLOCK;
	}
	meet_all_ranks(channel);
	for (int peer = 0; peer < RANKS; peer++)
		endpoint_connect(&to[peer], addresses[peer][rank]);
	meet_all_ranks(channel);

	for (int step = 0; step < RANKS; step++) {
		int peer = (rank + step) % RANKS;
		size_t offset = (RANKS + peer) * BLOCK;
		struct request request = request_new(&to[peer], IBV_WR_RDMA_WRITE, BLOCK);
		request.sge[0].addr += offset;
		fill_pattern(self->buffer.data + offset, BLOCK, rank * RANKS + peer);
		post(&to[peer], &request);
	}
	for (int step = 0; step < RANKS; step++)
		CHECK_EQ(next_completion_sleeping(self->send_cq).status, IBV_WC_SUCCESS);
	meet_all_ranks(channel);
	for (int peer = 0; peer < RANKS; peer++)
		CHECK_PATTERN(self->buffer.data + peer * BLOCK, BLOCK, peer * RANKS + rank);
}

/* The limit also bounds the descriptors that a user has in transit, unless that user is root. */
static void all_to_all(enum ibv_qp_type type)
{
	enum { MEETINGS = 3, DESCRIPTORS = 1024 };
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ DESCRIPTORS, DESCRIPTORS }));
	rank_type = type;
	addresses = shared_new(RANKS * sizeof(*addresses));
	FOR_EACH(rank, ranks)
		*rank = child_start(write_to_all_ranks, rank - ranks);
	for (int meeting = 0; meeting < MEETINGS; meeting++) {
		FOR_EACH(rank, ranks)
			hear_done(rank->channel);
		FOR_EACH(rank, ranks)
			tell_done(rank->channel);
	}
	FOR_EACH(rank, ranks)
		child_join(*rank);
}

TEST(all_to_all_on_rc)
{
	all_to_all(IBV_QPT_RC);
}

TEST(all_to_all_on_ru)
{
	all_to_all(IBV_QPT_RU);
}

enum { DOMAINS = 16, WRITES = 4 };

static void take_writes_of_all_domains(int channel, int rank)
{
	struct options options = ranked_options(IBV_QPT_RU, rank);
	options.buffer_size = DOMAINS * MIB;
	struct endpoint *self = endpoint_open(&options);
	struct address address = endpoint_address(self);
	TELL(channel, address);
	hear_done(channel);
	for (int domain = 0; domain < DOMAINS; domain++)
		CHECK_PATTERN(self->buffer.data + domain * MIB, MIB, domain);
}

/* Whoever runs it gives it a small socket buffer, and checks that few packets are sent again. */
TEST(many_domains_write_to_one_process)
{
	struct child target = child_start(take_writes_of_all_domains, DOMAINS);
	struct endpoint *writers[DOMAINS];
	struct address address;
	HEAR(target.channel, address);
	for (int domain = 0; domain < DOMAINS; domain++, address.buffer += MIB) {
		struct options options = ranked_options(IBV_QPT_RU, domain);
		options.buffer_size = MIB;
		options.attr.path_mtu = IBV_MTU_4096;
		writers[domain] = endpoint_open(&options);
		endpoint_connect(writers[domain], address);
		fill_pattern(writers[domain]->buffer.data, MIB, domain);
	}
	for (int i = 0; i < WRITES; i++)
		FOR_EACH(writer, writers)
			post_new(*writer, IBV_WR_RDMA_WRITE, MIB);
	for (int i = 0; i < WRITES; i++)
		FOR_EACH(writer, writers)
			EXPECT_OK((*writer)->send_cq);
	tell_done(target.channel);
	child_join(target);
}
