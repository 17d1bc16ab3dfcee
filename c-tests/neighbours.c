/* Processes on one address that start together, are stopped or are killed. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/stress.h"

enum { LENGTH = 40 * KIB, SLOTS = 128, PARENT_RANK = 200 };

/* An RC and an RU connection to one process. */
struct both {
	struct endpoint *of[COUNT(RELIABLE_TYPES)];
};

static struct both connect_both(int channel, int rank)
{
	struct both both;
	for (size_t i = 0; i < COUNT(both.of); i++)
		both.of[i] = connect_over(channel, ranked_endpoint(RELIABLE_TYPES[i], rank));
	tell_done(channel);
	hear_done(channel);
	return both;
}

static void use_both(struct both both, uint32_t seed)
{
	FOR_EACH(endpoint, both.of)
		round_trip(*endpoint, LENGTH, seed);
}

static void close_both(struct both both)
{
	FOR_EACH(endpoint, both.of)
		endpoint_close(*endpoint);
}

/* Serves one-sided requests from when it is told to start until it is told to end. */
static void target(int channel, int rank)
{
	hear_done(channel);
	connect_both(channel, rank);
	hear_done(channel);
}

static struct both start_target(struct child child, int own_rank)
{
	tell_done(child.channel);
	return connect_both(child.channel, own_rank);
}

static int starting_gun[2], partners[32][2];

static void start_with_the_crowd(int channel, int rank)
{
	int partner = partners[rank / 2][rank % 2];
	CHECK_OK(close(starting_gun[1]));
	tell_done(channel);
	CHECK_OK(read(starting_gun[0], &(char){ 0 }, 1));

	struct both both = connect_both(partner, rank);
	if (rank % 2)
		hear_done(partner);
	use_both(both, rank);
	if (rank % 2 == 0)
		tell_done(partner);
	uint32_t qpn = both.of[0]->qp->qp_num;
	TELL(channel, qpn);
	hear_done(channel);
}

TEST(sixty_four_start_at_the_same_instant)
{
	struct child children[2 * COUNT(partners)];
	uint32_t numbers[COUNT(children)];
	CHECK_OK(pipe(starting_gun));
	FOR_EACH(ends, partners)
		CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, *ends));
	FOR_EACH(child, children) {
		*child = child_start(start_with_the_crowd, child - children);
		hear_done(child->channel);
	}
	CHECK_OK(close(starting_gun[1]));

	for (size_t i = 0; i < COUNT(children); i++) {
		HEAR(children[i].channel, numbers[i]);
		for (size_t earlier = 0; earlier < i; earlier++)
			CHECK(numbers[earlier] != numbers[i]);
	}
	FOR_EACH(child, children)
		tell_done(child->channel);
	FOR_EACH(child, children)
		child_join(*child);
}

static void hold_a_slot(int channel, int unused)
{
	(void)unused;
	device_open(0);
	tell_done(channel);
	pause();
}

TEST(a_full_address_has_room_again_after_a_kill)
{
	static struct child children[SLOTS];
	struct ibv_device *device = MUST(ibv_get_device_list(NULL))[0];
	FOR_EACH(child, children)
		*child = child_start(hold_a_slot, 0);
	FOR_EACH(child, children)
		hear_done(child->channel);
	CHECK_REFUSED(ibv_open_device(device), EBUSY);

	child_kill(children[SLOTS / 2]);
	transfer(pair_of(IBV_QPT_RC), IBV_WR_SEND, LENGTH);
}

TEST(a_stopped_peer_holds_up_only_its_own_requests)
{
	enum { QUEUED = 64 };
	struct child sleeper = child_start(target, 1), other = child_start(target, 2);
	tell_done(sleeper.channel);
	struct options patient = default_options(IBV_QPT_RC);
	patient.attr.timeout = 0;
	struct endpoint *rc = connect_over(sleeper.channel, endpoint_open(&patient));
	struct endpoint *ru = connect_over(sleeper.channel, ranked_endpoint(IBV_QPT_RU, 3));
	tell_done(sleeper.channel);
	hear_done(sleeper.channel);
	round_trip(rc, LENGTH, 1);
	round_trip(ru, LENGTH, 1);

	/* More than its ring or its socket holds. */
	child_stop(sleeper);
	fill_pattern(rc->buffer.data, rc->buffer.length, 2);
	for (int i = 0; i < QUEUED; i++) {
		post_new(rc, IBV_WR_RDMA_WRITE, rc->buffer.length);
		post_new(ru, IBV_WR_RDMA_WRITE, ru->buffer.length);
	}
	struct both newcomer = start_target(other, PARENT_RANK);
	for (int round = 0; round < 20; round++)
		use_both(newcomer, round);
	EXPECT_NOTHING(rc->send_cq);

	child_continue(sleeper);
	for (int i = 0; i < QUEUED; i++)
		EXPECT_OK(rc->send_cq);
	fill_blank(rc->buffer.data, rc->buffer.length);
	COMPLETE_NEW(rc, IBV_WR_RDMA_READ, rc->buffer.length, IBV_WC_SUCCESS);
	CHECK_PATTERN(rc->buffer.data, rc->buffer.length, 2);
}

static void talk_to_oneself(int channel, int unused)
{
	(void)unused;
	/* Only Yama knows this request, and only there is it needed. */
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	FOR_EACH(type, RELIABLE_TYPES) {
		struct options options = default_options(*type);
		options.job_id = getpid() % 65536;
		transfer(pair_open(&options), IBV_WR_SEND, LENGTH);
	}
	tell_done(channel);
	hear_done(channel);
}

/* As when it sits in a debugger. Only this process has the sockets that newcomers must share. */
TEST(the_first_process_is_stopped)
{
	struct child first = child_start(talk_to_oneself, 0);
	hear_done(first.channel);
	child_stop(first);
	struct child second = child_start(target, 1);
	use_both(start_target(second, PARENT_RANK), 1);
	child_kill(first);
}

/* Keeps reading from its peer, so that the kill finds it sending as well as receiving. */
static void victim(int channel, int rank)
{
	hear_done(channel);
	struct both both = connect_both(channel, rank);
	for (;;) {
		FOR_EACH(endpoint, both.of) {
			struct request request = request_new(*endpoint, IBV_WR_RDMA_READ, 8 * KIB);
			request.sge[0].addr += LENGTH;
			COMPLETE(*endpoint, &request, IBV_WC_SUCCESS);
		}
	}
}

/* Kills the child while writes to it are under way, and leaves at least one that must fail. */
static void kill_under_traffic(struct child child, struct both both, unsigned int *random)
{
	enum { WRITES = 8 };
	for (int rounds = rand_r(random) % 4; rounds >= 0; rounds--)
		use_both(both, rand_r(random));
	FOR_EACH(endpoint, both.of)
		for (int i = 0; i < WRITES; i++)
			post_new(*endpoint, IBV_WR_RDMA_WRITE, LENGTH);
	usleep(rand_r(random) % 300);
	child_kill(child);
	FOR_EACH(endpoint, both.of) {
		struct request last = request_new(*endpoint, IBV_WR_RDMA_READ, LENGTH);
		last.wr_id = 0;
		post(*endpoint, &last);
	}
}

static void expect_failure(struct endpoint *endpoint, int64_t deadline)
{
	bool is_ru = endpoint->qp->qp_type == IBV_QPT_RU, has_failed = false;
	struct ibv_wc wc;
	do {
		while (ibv_poll_cq(endpoint->send_cq, 1, &wc) == 0) {
			CHECK(now_ms() < deadline);
			sleep_ms(1);
		}
		if (wc.status == IBV_WC_SUCCESS)
			continue;
		/* One that had to wait for the window has gone on a new PDC, and found no QP. */
		if (is_ru && wc.status == IBV_WC_REM_INV_REQ_ERR)
			continue;
		CHECK_EQ(wc.status, has_failed && !is_ru ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
		has_failed = true;
	} while (wc.wr_id != 0);
	CHECK(wc.status != IBV_WC_SUCCESS);
}

enum { FIRST_SENDS = 3 };

/* Both have one number, so only the first has to tell it. */
static void receive_as_rank_1(int channel, int is_successor)
{
	hear_done(channel);
	struct endpoint *self = ranked_endpoint(IBV_QPT_RU, 1);
	if (!is_successor)
		connect_over(channel, self);
	for (int i = 0; i < FIRST_SENDS; i++)
		post_recv(self);
	tell_done(channel);
	hear_done(channel);
}

TEST(a_successor_gets_what_is_sent_after_a_pause)
{
	struct child first = child_start(receive_as_rank_1, false);
	struct child successor = child_start(receive_as_rank_1, true);
	tell_done(first.channel);
	struct endpoint *ru = connect_over(first.channel, ranked_endpoint(IBV_QPT_RU, PARENT_RANK));
	hear_done(first.channel);
	for (int i = 0; i < FIRST_SENDS; i++)
		COMPLETE_NEW(ru, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	child_kill(first);
	tell_done(successor.channel);
	hear_done(successor.channel);
	/* Meanwhile the idle PDC takes a turn, in which it finds the new process. */
	sleep_ms(200);
	COMPLETE_NEW(ru, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	child_kill(successor);
}

TEST(peers_are_killed_at_random_moments)
{
	enum { VICTIMS = 8 };
	unsigned int random = choose_seed();
	struct child victims[VICTIMS], successors[VICTIMS];
	struct both connections[VICTIMS];
	for (int i = 0; i < VICTIMS; i++) {
		victims[i] = child_start(victim, i);
		successors[i] = child_start(target, i);
	}
	int descriptors = open_descriptors();
	struct pair own = pair_for_exchange(IBV_QPT_RC);
	exchange(own, 0);
	int rings = ring_count();

	for (int i = 0; i < VICTIMS; i++) {
		connections[i] = start_target(victims[i], PARENT_RANK + i);
		kill_under_traffic(victims[i], connections[i], &random);
		exchange(own, i);
	}
	/* RC's retries take 2.1 s here, and RU's 4 s. The rest is for a crowded machine. */
	int64_t deadline = now_ms() + 7000;
	FOR_EACH(both, connections)
		FOR_EACH(endpoint, both->of)
			expect_failure(*endpoint, deadline);
	/* The failed queue pairs still exist. */
	CHECK_SOON(ring_count(), rings);

	/* Each takes the slot, the PIDonFEP and the JobID of one that was killed. */
	for (int i = 0; i < VICTIMS; i++) {
		close_both(connections[i]);
		struct both both = start_target(successors[i], PARENT_RANK + i);
		use_both(both, i);
		close_both(both);
		child_kill(successors[i]);
	}
	pair_close(own);
	CHECK_EQ(open_descriptors(), descriptors - 2 * VICTIMS);
	CHECK_EQ(ring_count(), 0);
}

static void come_and_go(int channel, int rank)
{
	tell_done(channel);
	for (;;) {
		FOR_EACH(type, RELIABLE_TYPES) {
			struct endpoint *self = ranked_endpoint(*type, rank);
			endpoint_connect(self, endpoint_address(self));
			COMPLETE_NEW(self, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
			endpoint_close(self);
		}
	}
}

static bool is_free(uint16_t port)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in address = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
	bool is_bound = bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
	CHECK_OK(close(fd));
	return is_bound;
}

/* A child that was not killed would have failed a check, which child_kill notices. */
TEST(processes_are_killed_while_they_set_up)
{
	unsigned int random = choose_seed();
	struct child children[3];
	ibv_free_device_list(MUST(ibv_get_device_list(NULL)));
	FOR_EACH(child, children)
		*child = child_start(come_and_go, child - children);
	for (int round = 0; round < 100; round++) {
		int rank = rand_r(&random) % COUNT(children);
		hear_done(children[rank].channel);
		usleep(rand_r(&random) % 8000);
		child_kill(children[rank]);
		children[rank] = child_start(come_and_go, rank);
	}
	FOR_EACH(child, children)
		child_kill(*child);

	CHECK_SOON(is_free(4791) && is_free(4793), true);
	struct child last = child_start(target, 0);
	use_both(start_target(last, 1), 1);
}
