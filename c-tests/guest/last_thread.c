/* A process ends with the program's last thread, whatever threads the device has. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../cm/ids.h"
#include "../support/stress.h"

static struct shared {
	atomic_int handlers_run;
	atomic_bool has_finished;
} *shared;

static void count_handler(void)
{
	shared->handlers_run++;
}

static void (*next_main)(int channel);

static void run_main(int channel, int unused)
{
	(void)unused;
	CHECK_OK(atexit(count_handler));
	next_main(channel);
	pthread_exit(NULL);
}

/* A process whose main thread runs `body` and then calls pthread_exit. */
static struct child start(void (*body)(int channel))
{
	shared = shared_new(sizeof(*shared));
	next_main = body;
	return child_start(run_main, 0);
}

/* It must end with status 0, after its work and one run of its exit handlers. */
static void check_end(struct child child)
{
	CHECK(is_readable(child.channel, PATIENCE_MS));
	child_join(child);
	CHECK(shared->has_finished);
	CHECK_EQ(shared->handlers_run, 1);
}

static void leave_a_pair_open(int channel)
{
	(void)channel;
	transfer(pair_of(IBV_QPT_RC), IBV_WR_SEND, 100);
	shared->has_finished = true;
}

TEST(the_main_thread)
{
	check_end(start(leave_a_pair_open));
}

static void list_cm_devices(int channel)
{
	(void)channel;
	rdma_free_devices(MUST(rdma_get_devices(NULL)));
	shared->has_finished = true;
}

TEST(with_the_devices_that_librdmacm_keeps)
{
	check_end(start(list_cm_devices));
}

TEST(in_a_child_of_a_process_with_a_device)
{
	device_open(0);
	check_end(start(leave_a_pair_open));
}

static struct pair pair;

/* The device's thread ends here, and another starts and ends. */
static void use_and_close_twice(void)
{
	for (int round = 0; round < 2; round++) {
		transfer(pair, IBV_WR_RDMA_READ, 100);
		pair_close(pair);
		pair = pair_of(IBV_QPT_RC);
	}
	shared->has_finished = true;
}

static void leave_the_work_to_a_handler(int channel)
{
	(void)channel;
	pair = pair_of(IBV_QPT_RC);
	CHECK_OK(atexit(use_and_close_twice));
}

TEST(its_exit_handlers_open_and_close_the_device)
{
	check_end(start(leave_the_work_to_a_handler));
}

enum { LONG_MESSAGE = 4 * MIB };

static struct endpoint *long_endpoint(enum ibv_qp_type type, int rank)
{
	struct options options = ranked_options(type, rank);
	options.buffer_size = LONG_MESSAGE;
	return endpoint_open(&options);
}

/* Each side writes and reads in its turn, while the other sleeps. */
static void take_turns(int channel, struct endpoint *self, bool is_first)
{
	if (!is_first)
		hear_done(channel);
	for (int round = 0; round < 3; round++)
		round_trip(self, LONG_MESSAGE, round + 3 * is_first);
	tell_done(channel);
	if (is_first)
		hear_done(channel);
}

/* A join returns before the kernel has taken the thread's memory and descriptors. */
static bool main_thread_is_gone(void)
{
	char line[256];
	FILE *file = MUST(fopen("/proc/self/stat", "r"));
	MUST(fgets(line, sizeof(line), file));
	CHECK_OK(fclose(file));
	return strstr(line, ") Z ");
}

static struct endpoint *early;

static void *outlive_the_main_thread(void *argument)
{
	int channel = (intptr_t)argument;
	CHECK_SOON(main_thread_is_gone(), true);
	tell_done(channel);
	if (early) {
		take_turns(channel, early, true);
		endpoint_close(early);
	}
	FOR_EACH(type, RELIABLE_TYPES) {
		struct endpoint *self = connect_over(channel, long_endpoint(*type, 1));
		take_turns(channel, self, true);
		endpoint_close(self);
	}

	/* Regions this long are checked against the memory map. */
	struct ibv_pd *pd = MUST(ibv_alloc_pd(device_open(0)));
	size_t length = 128 * MIB;
	MUST(ibv_reg_mr(pd, shared_new(length), length, FULL_ACCESS));
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "0.0.0.0", 0);
	struct connection connection = connection_to(listener, our_address());
	check_message(connection.client, connection.server);
	shared->has_finished = true;
	return NULL;
}

static void start_a_survivor(int channel)
{
	pthread_t thread;
	void *argument = (void *)(intptr_t)channel;
	CHECK_OK(pthread_create(&thread, NULL, outlive_the_main_thread, argument));
}

static void be_the_survivors_peer(struct child child, struct endpoint *connected)
{
	hear_done(child.channel);
	if (connected)
		take_turns(child.channel, connected, false);
	FOR_EACH(type, RELIABLE_TYPES)
		take_turns(child.channel, connect_over(child.channel, long_endpoint(*type, 2)),
			   false);
	check_end(child);
}

TEST(another_thread_opens_the_device)
{
	be_the_survivors_peer(start(start_a_survivor), NULL);
}

static void connect_and_start_a_survivor(int channel)
{
	early = connect_over(channel, long_endpoint(IBV_QPT_RC, 1));
	take_turns(channel, early, true);
	start_a_survivor(channel);
}

TEST(another_thread_takes_a_connection_over)
{
	struct child child = start(connect_and_start_a_survivor);
	struct endpoint *self = connect_over(child.channel, long_endpoint(IBV_QPT_RC, 2));
	take_turns(child.channel, self, false);
	be_the_survivors_peer(child, self);
}
