/* A process of another release on an address of our interface, which must be `lo`. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/child.h"
#include "support/outside.h"
#include "support/work.h"

/* It holds a slot, and hangs up on a process whose messages it does not understand. */
static void act_as_another_release(int channel, int family)
{
	enum { MOST_CALLS = 1000 };
	struct sockaddr_un slot = { .sun_family = AF_UNIX };
	size_t length = offsetof(struct sockaddr_un, sun_path) + 1 +
			sprintf(slot.sun_path + 1, "ferrule/%s/slot/5",
				family == AF_INET ? "127.0.0.1" : "::1");
	int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	CHECK_OK(bind(listener, (struct sockaddr *)&slot, length));
	CHECK_OK(listen(listener, SOMAXCONN));
	tell_done(channel);
	for (int call = 0; call < MOST_CALLS; call++)
		CHECK_OK(close(accept(listener, NULL, NULL)));
}

static void check_busy_until_it_has_gone(int family)
{
	struct child other = child_start(act_as_another_release, family);
	hear_done(other.channel);
	struct ibv_device *device = MUST(ibv_get_device_list(NULL))[0];
	record_messages();
	CHECK_REFUSED(ibv_open_device(device), EBUSY);
	EXPECT_MESSAGE("another release");
	EXPECT_NO_MESSAGE();

	child_kill(other);
	transfer(pair_of(IBV_QPT_RC), IBV_WR_SEND, 100);
	EXPECT_NO_MESSAGE();
}

TEST(it_has_our_first_address)
{
	check_busy_until_it_has_gone(AF_INET);
}

TEST(it_has_another_of_our_addresses)
{
	check_busy_until_it_has_gone(AF_INET6);
}
