/* Children of a process that is using the device. */
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/stress.h"

enum { ROUNDS = 10 };

static void reap(pid_t child)
{
	int status;
	CHECK(child > 0);
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_OK(status);
}

static char *const TRUE[] = { "/bin/true", NULL };

static void start_one_of_each(void)
{
	pid_t child;
	if ((child = fork()) == 0)
		_exit(EXIT_SUCCESS);
	reap(child);
	if ((child = fork()) == 0)
		_exit(execv(TRUE[0], TRUE));
	reap(child);
	if ((child = vfork()) == 0)
		_exit(EXIT_SUCCESS);
	reap(child);
	if ((child = vfork()) == 0) {
		execv(TRUE[0], TRUE);
		_exit(EXIT_FAILURE);
	}
	reap(child);
	CHECK_OK(posix_spawn(&child, TRUE[0], NULL, NULL, TRUE, environ));
	reap(child);
	CHECK_OK(system("true"));
}

static void disturb_traffic(void (*disturbance)(void))
{
	FOR_EACH(type, RELIABLE_TYPES) {
		struct pair pair = pair_for_exchange(*type);
		struct repeater *traffic = repeat(exchange_step, &pair);
		for (int round = 0; round < ROUNDS; round++)
			disturbance();
		stop_repeating(traffic);
		pair_close(pair);
	}
}

TEST(every_form_leaves_traffic_alone)
{
	disturb_traffic(start_one_of_each);
}

TEST(after_ibv_fork_init)
{
	CHECK_OK(ibv_fork_init());
	/* Small regions between our own allocations take those away from the child too. */
	struct ibv_context *context = device_open(0);
	for (int i = 0; i < 100; i++)
		MUST(ibv_reg_mr(MUST(ibv_alloc_pd(context)), MUST(malloc(64)), 64, FULL_ACCESS));
	disturb_traffic(start_one_of_each);
}

static void use_the_device_anew(int channel, int unused)
{
	(void)channel, (void)unused;
	FOR_EACH(type, RELIABLE_TYPES) {
		struct endpoint *self = ranked_endpoint(*type, 1);
		endpoint_connect(self, endpoint_address(self));
		COMPLETE_NEW(self, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	}
}

static void start_a_user(void)
{
	child_join(child_start(use_the_device_anew, 0));
}

TEST(a_child_opens_the_device_while_its_parent_holds_locks)
{
	disturb_traffic(start_a_user);
}

TEST(a_child_can_destroy_what_it_inherited_and_not_use_it)
{
	FOR_EACH(type, ALL_TYPES) {
		struct pair pair = pair_of(*type);
		transfer(pair, IBV_WR_SEND, 100);
		post_recv(pair.b);
		pid_t child = fork();
		if (child == 0) {
			struct request request = request_new(pair.a, IBV_WR_SEND, 8);
			CHECK_EQ(try_post(pair.a, &request), EIO);
			pair_close(pair);
			exit(EXIT_SUCCESS);
		}
		reap(child);
		EXPECT_NOTHING(pair.b->recv_cq);
		transfer(pair, IBV_WR_SEND, 100);
	}
}

static void allocate_a_job(void *context)
{
	/* A child that has not run yet still has the JobID. */
	struct ibv_job *job = job_alloc(context, 1);
	if (job)
		CHECK_OK(ibv_dealloc_job(job));
}

/* A claim that a child kept would stay taken for as long as that child lives. */
TEST(a_child_keeps_no_claim_whenever_it_is_forked)
{
	struct ibv_context *context = device_open(0);
	allocate_a_job(context);
	int expected = 0;
	struct repeater *claimer = NULL;
	for (int round = 0; round < 300; round++) {
		int status;
		pid_t child = fork();
		if (child == 0)
			_exit(open_descriptors());
		CHECK_EQ(waitpid(child, &status, 0), child);
		if (!claimer) {
			expected = WEXITSTATUS(status);
			CHECK(expected < open_descriptors());
			claimer = repeat(allocate_a_job, context);
		}
		CHECK_EQ(WEXITSTATUS(status), expected);
	}
	stop_repeating(claimer);
	MUST(job_alloc(context, 1));
}

TEST(an_executed_program_inherits_no_descriptor)
{
	const char *count = "exit $(ls /proc/self/fd | wc -l)";
	int before = system(count);
	CHECK(WIFEXITED(before) && WEXITSTATUS(before) >= 3);
	FOR_EACH(type, ALL_TYPES) {
		struct options options = default_options(*type);
		options.use_channel = true;
		transfer(pair_open(&options), IBV_WR_SEND, 8);
	}
	CHECK_EQ(system(count), before);
}
