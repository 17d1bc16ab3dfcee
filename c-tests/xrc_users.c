/* Each user has XRC domains and receive QPs of their own. These need root. */
#include <fcntl.h>
#include <sys/mman.h>

#include "support/outside.h"
#include "support/stress.h"

static void be_nobody(int channel, int domain)
{
	uint32_t number;
	HEAR(channel, number);
	become_nobody();
	CHECK_REFUSED(try_open_xrcd(device_open(0), domain, 0), EAGAIN);
	struct endpoint *self = xrc_endpoint(domain);
	CHECK_REFUSED(try_open_qp(self->xrcd, number), EINVAL);

	connect_over(channel, self);
	hear_done(channel);
	round_trip(self, 10 * KIB, 1);
	tell_done(channel);
	hear_done(channel);
}

TEST(they_share_no_domain_and_can_still_talk)
{
	use_setting("LOG", "off");
	int domain = memfd_create("domain", 0);
	struct child child = child_start(be_nobody, domain);
	struct endpoint *self = xrc_endpoint(domain);
	TELL(child.channel, self->recv_qp->qp_num);
	connect_over(child.channel, self);
	tell_done(child.channel);
	hear_done(child.channel);
	round_trip(self, 10 * KIB, 2);
	tell_done(child.channel);
	child_join(child);
}
