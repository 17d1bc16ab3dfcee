/* Two processes answer each other's writes, and watch their memory for the next. A write must not
 * wait for a timer because its target has polled a moment ago.
 *
 * The measure is the CPU time for which the writer polls for its completion. On an idle machine
 * that is the latency, and on a busy one it leaves out the time that other programs had. */
#include <stdlib.h>

#include "support/stress.h"

enum { ROUNDS = 32, ATTEMPTS = 5 };
/* Well below the millisecond or more for which the progress thread sleeps beside a poller. */
enum { ALLOWANCE_US = 150 };

/* What the target does between its own write and the next one that it sees. */
enum habit {
	NEVER_POLLS,
	POLLS_FOR_COMPLETION,
	POLLS_UNTIL_EMPTY,
	POLLS_WHILE_THINKING,
	POLLS_FOR_LONG
};

struct plan {
	enum habit habit;
	int think_us;
};

/* The first word of the buffer is written by the peer, and the second is the source of our writes.
 */
static uint64_t *words(struct endpoint *self)
{
	return (uint64_t *)self->buffer.data;
}

static void post_word(struct endpoint *self, uint64_t value)
{
	struct request request = request_new(self, IBV_WR_RDMA_WRITE, sizeof(value));
	words(self)[1] = value;
	request.sge[0].addr += sizeof(value);
	request.flags |= IBV_SEND_INLINE;
	post(self, &request);
}

static void watch_for(struct endpoint *self, uint64_t value)
{
	for (int64_t start = now_ms(); __atomic_load_n(words(self), __ATOMIC_ACQUIRE) != value;)
		CHECK(now_ms() - start < PATIENCE_MS);
}

static void poll_in_vain(struct endpoint *self)
{
	CHECK_EQ(ibv_poll_cq(self->send_cq, 1, &(struct ibv_wc){ 0 }), 0);
}

static void think(struct endpoint *self, struct plan plan)
{
	for (int64_t start = now_us(); now_us() - start < plan.think_us;)
		if (plan.habit == POLLS_WHILE_THINKING)
			poll_in_vain(self);
}

/* By the end the progress thread has every reason to take its longest sleep. */
static void poll_for_long(struct endpoint *self)
{
	enum { LONG_US = 3000 };
	think(self, (struct plan){ POLLS_WHILE_THINKING, LONG_US });
}

static void await_completion(struct endpoint *self)
{
	CHECK_EQ(next_completion_spinning(self->send_cq).status, IBV_WC_SUCCESS);
}

static uint64_t sequence;

static void answer(int channel, int type)
{
	struct endpoint *self = connect_over(channel, ranked_endpoint(type, 1));
	for (;;) {
		struct plan plan;
		tell_done(channel);
		HEAR(channel, plan);
		for (int round = 0; round < ROUNDS; round++) {
			watch_for(self, ++sequence);
			think(self, plan);
			if (plan.habit == POLLS_FOR_LONG)
				poll_for_long(self);
			post_word(self, sequence);
			if (plan.habit != NEVER_POLLS)
				await_completion(self);
			if (plan.habit == POLLS_UNTIL_EMPTY)
				poll_in_vain(self);
		}
		for (int round = 0; plan.habit == NEVER_POLLS && round < ROUNDS; round++)
			await_completion(self);
	}
}

static int by_value(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

/* Gives the median, in microseconds. */
static int time_writes(struct endpoint *self, int channel, struct plan plan)
{
	int times[ROUNDS];
	hear_done(channel);
	TELL(channel, plan);
	FOR_EACH(time, times) {
		think(self, plan);
		int64_t start = thread_cpu_us();
		post_word(self, ++sequence);
		await_completion(self);
		*time = thread_cpu_us() - start;
		watch_for(self, sequence);
	}
	qsort(times, ROUNDS, sizeof(*times), by_value);
	return times[ROUNDS / 2];
}

static void check_habit(struct endpoint *self, int channel, struct plan plan)
{
	int time, reference;
	for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
		reference = time_writes(self, channel, (struct plan){ NEVER_POLLS, plan.think_us });
		time = time_writes(self, channel, plan);
		if (time <= 2 * reference + ALLOWANCE_US)
			return;
	}
	FAIL("%s, thinking for %d us: a write takes %d us, and %d us if its target never polls",
	     type_name(self->options.type), plan.think_us, time, reference);
}

static void check_think_times(enum habit habit)
{
	static const int think_times[] = { 0, 60, 300, 2000 };
	FOR_EACH(type, RELIABLE_TYPES) {
		struct child target = child_start(answer, *type);
		struct endpoint *self = connect_over(target.channel, ranked_endpoint(*type, 0));
		FOR_EACH(think_us, think_times)
			check_habit(self, target.channel, (struct plan){ habit, *think_us });
		hear_done(target.channel);
		child_kill(target);
		endpoint_close(self);
	}
}

TEST(after_polling_for_a_completion)
{
	check_think_times(POLLS_FOR_COMPLETION);
}

TEST(after_polling_until_the_cq_is_empty)
{
	check_think_times(POLLS_UNTIL_EMPTY);
}

TEST(after_polling_while_thinking)
{
	check_think_times(POLLS_WHILE_THINKING);
}

TEST(after_polling_for_milliseconds)
{
	check_think_times(POLLS_FOR_LONG);
}
