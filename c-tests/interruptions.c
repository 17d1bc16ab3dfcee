/* Signals, cancellation, and leaving without cleaning up. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "support/stress.h"

static atomic_int signals_taken;

static void count_signal(int number)
{
	(void)number;
	signals_taken++;
}

/* Without SA_RESTART, so that a system call that it interrupts fails. */
static void signal_after(int microseconds, bool repeatedly, void (*handler)(int))
{
	timer_t timer;
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
	struct itimerspec times = { .it_value.tv_nsec = 1000 * microseconds };
	if (repeatedly)
		times.it_interval = times.it_value;
	CHECK_OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handler }, NULL));
	CHECK_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
	CHECK_OK(timer_settime(timer, 0, &times, NULL));
}

TEST(a_storm_of_signals_fails_no_verb)
{
	signal_after(100, true, count_signal);
	for (int round = 0; round < 20 || signals_taken < 1000; round++) {
		struct pair pair = pair_for_exchange(RELIABLE_TYPES[round % 2]);
		exchange(pair, round);
		pair_close(pair);
	}
}

TEST(the_device_neither_handles_nor_takes_a_signal)
{
	struct sigaction before[SIGSYS] = { 0 }, after;
	for (int number = 1; number < SIGSYS; number++)
		CHECK_OK(sigaction(number, NULL, &before[number]));
	transfer(pair_of(IBV_QPT_RC), IBV_WR_SEND, 8);
	for (int number = 1; number < SIGSYS; number++) {
		CHECK_OK(sigaction(number, NULL, &after));
		CHECK(after.sa_handler == before[number].sa_handler);
	}

	/* If the progress thread took it, the process would end. */
	sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	CHECK_OK(pthread_sigmask(SIG_BLOCK, &set, NULL));
	CHECK_OK(kill(getpid(), SIGTERM));
	sleep_ms(QUIET_MS);
	CHECK_EQ(sigwaitinfo(&set, NULL), SIGTERM);
}

static void *wait_for_events(void *argument)
{
	struct endpoint *endpoint = argument;
	struct ibv_cq *cq;
	void *context;
	CHECK_OK(ibv_req_notify_cq(endpoint->recv_cq, 0));
	ibv_get_cq_event(endpoint->channel, &cq, &context);
	FAIL("no event was due");
}

TEST(a_thread_is_cancelled_while_it_waits)
{
	struct options options = default_options(IBV_QPT_RC);
	options.use_channel = true;
	struct pair pair = pair_open(&options);
	pthread_t thread;
	void *result;
	CHECK_OK(pthread_create(&thread, NULL, wait_for_events, pair.b));
	sleep_ms(QUIET_MS);
	CHECK_OK(pthread_cancel(thread));
	CHECK_OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
	transfer(pair, IBV_WR_SEND, 8);
	pair_close(pair);
}

static atomic_bool passed_through;

/* The request is pending throughout, so any cancellation point inside a verb would act on it. */
static void *work_while_cancelled(void *argument)
{
	struct pair *pair = argument;
	CHECK_OK(pthread_cancel(pthread_self()));
	struct pair sibling = pair_sibling(*pair);
	CHECK_OK(ibv_dereg_mr(buffer_new(pair->a->pd, KIB, FULL_ACCESS).mr));
	CHECK_OK(ibv_req_notify_cq(pair->b->recv_cq, 0));
	exchange(sibling, 1);
	/* A refusal and an error completion both write a message. */
	CHECK(!ibv_create_cq(pair->a->context, -1, NULL, NULL, 0));
	struct request request = request_new(sibling.a, IBV_WR_RDMA_WRITE, 8);
	request.rkey ^= 1;
	COMPLETE(sibling.a, &request, IBV_WC_REM_ACCESS_ERR);
	CHECK_OK(ibv_destroy_qp(sibling.a->qp));
	CHECK_OK(ibv_destroy_qp(sibling.b->qp));
	passed_through = true;
	pthread_testcancel();
	return NULL;
}

TEST(no_verb_is_a_cancellation_point)
{
	FOR_EACH(type, RELIABLE_TYPES) {
		struct pair pair = pair_for_exchange(*type);
		pthread_t thread;
		void *result;
		passed_through = false;
		CHECK_OK(pthread_create(&thread, NULL, work_while_cancelled, &pair));
		CHECK_OK(pthread_join(thread, &result));
		CHECK(passed_through && result == PTHREAD_CANCELED);
		exchange(pair, 2);
	}
}

static void receive_and_leave(int channel, int variant)
{
	struct endpoint *self = ranked_endpoint(RELIABLE_TYPES[variant % 2], 1);
	post_recv(connect_over(channel, self));
	tell_done(channel);
	EXPECT_OK(self->recv_cq);
	(variant / 2 % 2 ? _exit : exit)(EXIT_SUCCESS);
}

TEST(exit_and_underscore_exit_acknowledge_the_last_message)
{
	struct child children[12];
	for (size_t i = 0; i < COUNT(children); i++) {
		children[i] = child_start(receive_and_leave, i);
		struct endpoint *self = ranked_endpoint(RELIABLE_TYPES[i % 2], 2);
		connect_over(children[i].channel, self);
		hear_done(children[i].channel);
		COMPLETE_NEW(self, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
		child_join(children[i]);
		endpoint_close(self);
	}
}

static void exit_under_traffic(int channel, int variant)
{
	(void)channel;
	static struct pair pair;
	pair = pair_for_exchange(RELIABLE_TYPES[variant % 2]);
	await_step(repeat(exchange_step, &pair));
}

TEST(exit_while_other_threads_work)
{
	for (int round = 0; round < 10; round++)
		child_join(child_start(exit_under_traffic, round));
}

static void leave(int number)
{
	(void)number;
	_exit(EXIT_SUCCESS);
}

/* It does little but verbs, so that the signal finds it inside one, holding a lock. */
static void exit_from_a_handler(int channel, int round)
{
	(void)channel;
	struct options options = default_options(RELIABLE_TYPES[round % 2]);
	options.job_id += round;
	struct pair pair = pair_open(&options);
	transfer(pair, IBV_WR_SEND, 8);
	signal_after(200 + 7 * round, false, leave);
	for (;;) {
		for (int i = 0; i < 16; i++)
			post_new(pair.a, round % 4 < 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, KIB);
		for (int i = 0; i < 16; i++)
			EXPECT_OK(pair.a->send_cq);
		free(MUST(malloc(8 * KIB)));
	}
}

TEST(underscore_exit_from_a_signal_handler)
{
	ibv_free_device_list(MUST(ibv_get_device_list(NULL)));
	struct child children[40];
	FOR_EACH(child, children)
		*child = child_start(exit_from_a_handler, child - children);
	FOR_EACH(child, children) {
		CHECK(is_readable(child->channel, PATIENCE_MS));
		child_join(*child);
	}
}

/* The fault comes while the CQ is locked, and another message for that CQ is on its way. */
static void crash_in_a_poll(int channel, int unused)
{
	(void)channel, (void)unused;
	struct pair pair = pair_of(IBV_QPT_RC);
	struct ibv_wc *forbidden = mmap(NULL, KIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK_OK(sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = leave }, NULL));
	post_recv(pair.b);
	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	/* Polling keeps the progress thread from taking the message first. */
	for (int64_t start = now_ms(); now_ms() - start < QUIET_MS;)
		CHECK_EQ(ibv_poll_cq(pair.a->send_cq, 1, &(struct ibv_wc){ 0 }), 0);
	post_new(pair.a, IBV_WR_SEND, 8);
	ibv_poll_cq(pair.b->recv_cq, 1, forbidden);
	FAIL("the poll returned");
}

TEST(underscore_exit_from_a_crash_handler)
{
	struct child child = child_start(crash_in_a_poll, 0);
	CHECK(is_readable(child.channel, PATIENCE_MS));
	child_join(child);
}
