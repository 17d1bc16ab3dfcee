/* A cancellation is pending while a thread takes the paths that only a first message takes. */
#include <unistd.h>

#include "../support/stress.h"

static void be_a_target(int channel, int type)
{
	connect_over(channel, ranked_endpoint(type, 1));
	hear_done(channel);
}

static bool has_passed_through;

static void *send_while_cancelled(void *endpoint)
{
	CHECK_OK(pthread_cancel(pthread_self()));
	round_trip(endpoint, 4 * KIB, 1);
	has_passed_through = true;
	pthread_testcancel();
	return NULL;
}

TEST(during_the_first_message_to_another_process)
{
	FOR_EACH(type, RELIABLE_TYPES) {
		struct child target = child_start(be_a_target, *type);
		struct endpoint *self = connect_over(target.channel, ranked_endpoint(*type, 2));
		pthread_t thread;
		void *result;
		has_passed_through = false;
		CHECK_OK(pthread_create(&thread, NULL, send_while_cancelled, self));
		CHECK_OK(pthread_join(thread, &result));
		CHECK(has_passed_through && result == PTHREAD_CANCELED);

		round_trip(self, 4 * KIB, 2);
		tell_done(target.channel);
		child_join(target);
		endpoint_close(self);
	}
}
