#include "far_host.h"

#include <stdio.h>

enum { ADDRESS_LENGTH = 64 };

static void (*next_body)(int channel, int argument);

static void be_far(int channel, int argument)
{
	char address[ADDRESS_LENGTH];
	network_enter();
	tell_done(channel);
	HEAR(channel, address);
	shell("ip link set wire-far up");
	address_add("wire-far", address);
	await_running("wire-far");
	tell_done(channel);
	next_body(channel, argument);
	hear_done(channel);
}

struct child far_host_start(void (*body)(int channel, int argument), int argument)
{
	next_body = body;
	struct child far = child_start(be_far, argument);
	network_enter();
	hear_done(far.channel);
	veth_add("wire", far.pid);
	return far;
}

void far_host_go(struct child far, const char *near_address, const char *far_address)
{
	char address[ADDRESS_LENGTH] = { 0 };
	snprintf(address, sizeof(address), "%s", far_address);
	address_add("wire", near_address);
	TELL(far.channel, address);
	hear_done(far.channel);
	await_running("wire");
}

void far_host_join(struct child far)
{
	tell_done(far.channel);
	child_join(far);
}
