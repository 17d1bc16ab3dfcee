/* Processes that are stopped, as at a breakpoint, and how that differs from being gone. The cases
 * sleep through most of their time. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

/* RC's retries take half a second with this time-out. RU's always take four seconds. */
enum { TIMEOUT = 14, LENGTH = 3000, LONG = 8 * MIB };

static struct endpoint *connect_as(int channel, enum ibv_qp_type type, int rank)
{
	struct options options = ranked_options(type, rank);
	options.attr.timeout = TIMEOUT;
	options.buffer_size = LONG;
	return connect_over(channel, endpoint_open(&options));
}

/* A requester's rank is a combination of these. */
enum { RU = 1, READS = 2, REQUESTERS = 4 };

static void stop_in_mid_message(int channel, int rank)
{
	struct endpoint *self = connect_as(channel, RELIABLE_TYPES[rank & RU], rank);
	enum ibv_wr_opcode opcode = rank & READS ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
	note("%s %s", type_name(self->options.type), opcode_name(opcode));
	if (!(rank & READS))
		fill_pattern(self->buffer.data, LONG, rank);
	hear_done(channel);
	COMPLETE_NEW(self, opcode, 8, IBV_WC_SUCCESS);
	post_new(self, opcode, LONG);
	CHECK_OK(raise(SIGSTOP));
	EXPECT_OK(self->send_cq);
	CHECK_PATTERN(self->buffer.data, LONG, rank);
}

TEST(a_stopped_requester_does_not_blame_its_peer)
{
	struct child requesters[REQUESTERS];
	struct endpoint *targets[REQUESTERS];
	for (int rank = 0; rank < REQUESTERS; rank++)
		requesters[rank] = child_start(stop_in_mid_message, rank);
	for (int rank = 0; rank < REQUESTERS; rank++) {
		struct child requester = requesters[rank];
		targets[rank] = connect_as(requester.channel, RELIABLE_TYPES[rank & RU],
					   REQUESTERS + rank);
		if (rank & READS)
			fill_pattern(targets[rank]->buffer.data, LONG, rank);
		tell_done(requester.channel);
		int status;
		CHECK_EQ(waitpid(requester.pid, &status, WUNTRACED), requester.pid);
		CHECK(WIFSTOPPED(status));
	}
	sleep_ms(5000);
	for (int rank = 0; rank < REQUESTERS; rank++) {
		child_continue(requesters[rank]);
		child_join(requesters[rank]);
		CHECK_PATTERN(targets[rank]->buffer.data, LONG, rank);
	}
}

/* An RC and an RU connection to another process, both of which have been used. */
struct peer {
	struct child child;
	struct endpoint *ours[COUNT(RELIABLE_TYPES)];
};

enum next_step { EXIT, CLOSE_QUEUE_PAIRS };

static void serve(int channel, int rank)
{
	struct endpoint *endpoints[COUNT(RELIABLE_TYPES)];
	for (size_t i = 0; i < COUNT(endpoints); i++)
		endpoints[i] = connect_as(channel, RELIABLE_TYPES[i], rank);
	tell_done(channel);
	enum next_step step;
	HEAR(channel, step);
	if (step == EXIT)
		return;
	FOR_EACH(endpoint, endpoints)
		CHECK_OK(ibv_destroy_qp((*endpoint)->qp));
	tell_done(channel);
	hear_done(channel);
}

static void connect_to(struct peer *peer, int own_rank)
{
	for (size_t i = 0; i < COUNT(peer->ours); i++)
		peer->ours[i] = connect_as(peer->child.channel, RELIABLE_TYPES[i], own_rank);
	hear_done(peer->child.channel);
	FOR_EACH(endpoint, peer->ours)
		round_trip(*endpoint, LENGTH, 1);
}

static void post_writes(struct peer *peer)
{
	FOR_EACH(endpoint, peer->ours)
		post_new(*endpoint, IBV_WR_RDMA_WRITE, LENGTH);
}

/* `--peer-timeout` is ten seconds unless it is set. */
TEST(requests_wait_for_a_stopped_peer)
{
	enum { STOP_MS = 7000, WRITTEN_AT = LENGTH };
	struct peer peer = { .child = child_start(serve, 1) };
	connect_to(&peer, 0);
	child_stop(peer.child);
	FOR_EACH(endpoint, peer.ours) {
		fill_blank((*endpoint)->buffer.data, LENGTH);
		post_new(*endpoint, IBV_WR_RDMA_READ, LENGTH);
		struct request write = request_new(*endpoint, IBV_WR_RDMA_WRITE, LENGTH);
		write.sge[0].addr += WRITTEN_AT;
		write.remote_addr += WRITTEN_AT;
		fill_pattern((*endpoint)->buffer.data + WRITTEN_AT, LENGTH, 2);
		post(*endpoint, &write);
	}
	sleep_ms(STOP_MS);
	child_continue(peer.child);

	FOR_EACH(endpoint, peer.ours) {
		note("%s", type_name((*endpoint)->options.type));
		uint8_t *data = (*endpoint)->buffer.data;
		EXPECT_OK((*endpoint)->send_cq);
		EXPECT_OK((*endpoint)->send_cq);
		CHECK_PATTERN(data, LENGTH, 1);
		fill_blank(data + WRITTEN_AT, LENGTH);
		COMPLETE_NEW(*endpoint, IBV_WR_RDMA_READ, WRITTEN_AT + LENGTH, IBV_WC_SUCCESS);
		CHECK_PATTERN(data + WRITTEN_AT, LENGTH, 2);
	}
}

TEST(the_peer_timeout_ends_the_wait)
{
	enum { DEFAULT_MS = 10000 };
	use_setting("PEER_TIMEOUT", "1");
	struct peer peer = { .child = child_start(serve, 1) };
	connect_to(&peer, 0);
	child_stop(peer.child);
	int64_t start = now_ms();
	post_writes(&peer);
	FOR_EACH(endpoint, peer.ours) {
		CHECK_EQ(next_completion_sleeping((*endpoint)->send_cq).status,
			 IBV_WC_RETRY_EXC_ERR);
		int64_t elapsed = now_ms() - start;
		note("%s failed after %ld ms", type_name((*endpoint)->options.type), elapsed);
		CHECK(elapsed >= 1000 && elapsed < DEFAULT_MS);
	}
	child_kill(peer.child);
}

/* With a `--peer-timeout` of 0, a peer that was taken for stopped would be awaited for ever. */
TEST(a_peer_that_is_gone_gets_only_the_retries)
{
	enum { EXITED, UNREAPED, KILLED_WHILE_STOPPED, WITHOUT_QUEUE_PAIRS, PEERS };
	use_setting("PEER_TIMEOUT", "0");
	struct peer peers[PEERS];
	for (int i = 0; i < PEERS; i++)
		peers[i].child = child_start(serve, i);
	for (int i = 0; i < PEERS; i++)
		connect_to(&peers[i], PEERS + i);

	tell(peers[EXITED].child.channel, &(enum next_step){ EXIT }, sizeof(enum next_step));
	child_join(peers[EXITED].child);
	pid_t unreaped = peers[UNREAPED].child.pid;
	CHECK_OK(kill(unreaped, SIGKILL));
	CHECK_OK(waitid(P_PID, unreaped, &(siginfo_t){ 0 }, WEXITED | WNOWAIT));
	child_stop(peers[KILLED_WHILE_STOPPED].child);
	int channel = peers[WITHOUT_QUEUE_PAIRS].child.channel;
	tell(channel, &(enum next_step){ CLOSE_QUEUE_PAIRS }, sizeof(enum next_step));
	hear_done(channel);

	FOR_EACH(peer, peers)
		post_writes(peer);
	/* Long enough for RC to have found it stopped. */
	sleep_ms(1000);
	child_kill(peers[KILLED_WHILE_STOPPED].child);
	for (int i = 0; i < PEERS; i++) {
		FOR_EACH(endpoint, peers[i].ours) {
			enum ibv_qp_type type = (*endpoint)->options.type;
			note("peer %d, %s", i, type_name(type));
			enum ibv_wc_status status =
				next_completion_sleeping((*endpoint)->send_cq).status;
			/* Any process on the address may tell RU that there is no such queue pair.
			 */
			CHECK(status == IBV_WC_RETRY_EXC_ERR ||
			      (status == IBV_WC_REM_INV_REQ_ERR && type == IBV_QPT_RU));
		}
	}
}
