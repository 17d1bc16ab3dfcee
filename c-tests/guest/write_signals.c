/* What the device writes raises neither SIGXFSZ nor SIGPIPE. */
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../cm/ids.h"
#include "../support/stress.h"

static void limit_files(rlim_t bytes)
{
	CHECK_OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ bytes, bytes }));
}

/* This writes a line to stderr. */
static void be_refused(struct ibv_context *context)
{
	CHECK_REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
}

static void be_a_limited_peer(int channel, int bytes)
{
	struct endpoint *self = ranked_endpoint(IBV_QPT_RC, 1);
	limit_files(bytes);
	round_trip(connect_over(channel, self), 60 * KIB, 1);
	be_refused(self->context);

	struct ibv_job_attr attr = job_attr(7);
	attr.max_addr_entries = 1 << 16;
	CHECK_REFUSED(ibv_alloc_job(self->context, &attr, NULL), EFBIG);
	tell_done(channel);
	hear_done(channel);
}

TEST(a_limit_that_is_set_while_the_device_is_open)
{
	const int limits[] = { 100 * KIB, 0 };
	FOR_EACH(limit, limits) {
		struct child child = child_start(be_a_limited_peer, *limit);
		struct endpoint *self = connect_over(child.channel, ranked_endpoint(IBV_QPT_RC, 2));
		hear_done(child.channel);
		round_trip(self, 60 * KIB, 2);
		tell_done(child.channel);
		child_join(child);
	}
}

static void call_and_wait(int channel, int port)
{
	connect_to(our_address(), port);
	hear_done(channel);
}

/* Whichever process reads a message of rdma_cm relays it to its owner, which takes no ring. */
TEST(connections_under_a_limit)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	limit_files(100 * KIB);
	struct child clients[4];
	FOR_EACH(client, clients) {
		*client = child_start(call_and_wait, port_of(listener));
		accept_next(listener);
	}
	FOR_EACH(client, clients) {
		tell_done(client->channel);
		child_join(*client);
	}
}

TEST(a_stderr_that_nobody_reads)
{
	struct ibv_context *context = device_open(0);
	int ends[2];
	CHECK_OK(pipe(ends) || close(ends[0]));
	CHECK_EQ(dup2(ends[1], STDERR_FILENO), STDERR_FILENO);
	be_refused(context);

	/* The program's own signal stays pending. */
	sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, SIGPIPE);
	CHECK_OK(pthread_sigmask(SIG_BLOCK, &set, NULL) || raise(SIGPIPE));
	be_refused(context);
	CHECK_EQ(sigtimedwait(&set, NULL, &(struct timespec){ 0 }), SIGPIPE);
}
