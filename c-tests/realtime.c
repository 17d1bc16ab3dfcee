/* A SCHED_FIFO poller on the same core as the normal threads that its work depends on. They run
 * only when it blocks, since its yield passes them over. As root. */
#include <sched.h>
#include <semaphore.h>

#include "support/stall.h"
#include "support/stress.h"

enum { LENGTH = 4 * KIB, ROUNDS = 16 };

/* Threads that exist by now, such as the progress thread, stay normal. */
static void become_realtime(void)
{
	struct sched_param lowest = { .sched_priority = 1 };
	CHECK_OK(pthread_setschedparam(pthread_self(), SCHED_FIFO, &lowest));
}

/* The kernel lets starved threads run after 950 ms, which must not be what saves us. */
static void await_success(struct ibv_cq *cq)
{
	enum { MOST_CPU_US = 400 * 1000 };
	struct ibv_wc wc;
	int count;
	for (int64_t start = thread_cpu_us(); (count = ibv_poll_cq(cq, 1, &wc)) == 0;)
		CHECK(thread_cpu_us() - start < MOST_CPU_US);
	CHECK_EQ(count, 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
}

static void write_and_read_back(struct endpoint *from, uint32_t seed)
{
	fill_pattern(from->buffer.data, LENGTH, seed);
	post_new(from, IBV_WR_RDMA_WRITE, LENGTH);
	await_success(from->send_cq);
	fill_blank(from->buffer.data, LENGTH);
	post_new(from, IBV_WR_RDMA_READ, LENGTH);
	await_success(from->send_cq);
	CHECK_PATTERN(from->buffer.data, LENGTH, seed);
}

/* The progress thread takes a long write over while we sleep, and we wake in the middle of it. */
TEST(the_progress_thread_is_preempted)
{
	enum { LONG = 8 * MIB };
	stay_on_one_core();
	struct pair pairs[COUNT(RELIABLE_TYPES)];
	FOR_EACH(pair, pairs) {
		struct options options = default_options(RELIABLE_TYPES[pair - pairs]);
		options.buffer_size = LONG;
		*pair = pair_open(&options);
		fill_pattern(pair->a->buffer.data, LONG, 1);
	}
	become_realtime();
	FOR_EACH(pair, pairs) {
		for (int round = 0; round < ROUNDS; round++) {
			note("%s, round %d", type_name(pair->a->options.type), round);
			post_new(pair->a, IBV_WR_RDMA_WRITE, LONG);
			sleep_ms(1 + round / 2);
			await_success(pair->a->send_cq);
		}
		CHECK_PATTERN(pair->b->buffer.data, LONG, 1);
	}
}

static sem_t is_ready, is_inside;

static void *write_once_it_is_inside(void *from)
{
	become_realtime();
	CHECK_OK(sem_post(&is_ready));
	CHECK_OK(sem_wait(&is_inside));
	write_and_read_back(from, 1);
	return NULL;
}

static void be_preempted(void)
{
	CHECK_OK(sem_post(&is_inside));
}

TEST(a_thread_is_preempted_inside_the_target_queue_pair)
{
	stay_on_one_core();
	CHECK_OK(sem_init(&is_ready, false, 0) || sem_init(&is_inside, false, 0));
	FOR_EACH(type, RELIABLE_TYPES) {
		note("%s", type_name(*type));
		struct pair pair = pair_of(*type);
		pthread_t poller;
		CHECK_OK(pthread_create(&poller, NULL, write_once_it_is_inside, pair.a));
		CHECK_OK(sem_wait(&is_ready));
		stall_in(pair.b->qp, &pair.b->buffer, be_preempted);
		CHECK_OK(pthread_join(poller, NULL));
	}
}

static void serve(int channel, int rank)
{
	FOR_EACH(type, RELIABLE_TYPES)
		connect_over(channel, ranked_endpoint(*type, rank));
	tell_done(channel);
	hear_done(channel);
}

TEST(the_peer_process_needs_the_core)
{
	stay_on_one_core();
	struct child peer = child_start(serve, 1);
	struct endpoint *endpoints[COUNT(RELIABLE_TYPES)];
	for (size_t i = 0; i < COUNT(endpoints); i++)
		endpoints[i] = connect_over(peer.channel, ranked_endpoint(RELIABLE_TYPES[i], 0));
	hear_done(peer.channel);
	become_realtime();
	FOR_EACH(endpoint, endpoints) {
		note("%s", type_name((*endpoint)->options.type));
		for (int round = 0; round < ROUNDS; round++)
			write_and_read_back(*endpoint, round);
	}
	tell_done(peer.channel);
	child_join(peer);
}

/* Its empty polls are far apart, but each is the first of a wait. */
TEST(an_event_loop_does_not_sleep_in_its_polls)
{
	struct options options = default_options(IBV_QPT_RC);
	options.use_channel = true;
	struct pair pair = pair_open(&options);
	struct ibv_cq *cq = pair.b->recv_cq;
	become_realtime();
	long sleeps = 0;
	for (int round = 0; round < ROUNDS; round++) {
		void *context;
		CHECK_OK(ibv_req_notify_cq(cq, false));
		post_recv_at(pair.b, round, 0, LENGTH);
		post_new(pair.a, IBV_WR_SEND, LENGTH);
		CHECK_OK(ibv_get_cq_event(pair.b->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
		sleep_ms(2);
		await_success(pair.a->send_cq);
		await_success(cq);
		long before = thread_sleeps();
		CHECK_EQ(ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }), 0);
		sleeps += thread_sleeps() - before;
	}
	CHECK(sleeps < ROUNDS / 4);
}
