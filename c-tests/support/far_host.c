#include "far_host.h"

#include <net/if.h>
#include <stdio.h>

enum { ADDRESS_LENGTH = 64 };

static void (*next_body)(int channel, int argument);
static char next_far_end[IF_NAMESIZE];

static void be_far(int channel, int argument)
{
	char address[ADDRESS_LENGTH];
	network_enter();
	tell_done(channel);
	HEAR(channel, address);
	shell("ip link set %s up", next_far_end);
	address_add(next_far_end, address);
	await_running(next_far_end);
	tell_done(channel);
	next_body(channel, argument);
	hear_done(channel);
}

struct child far_host_add(const char *wire, void (*body)(int channel, int argument), int argument)
{
	next_body = body;
	snprintf(next_far_end, sizeof(next_far_end), "%s-far", wire);
	struct child far = child_start(be_far, argument);
	hear_done(far.channel);
	veth_add(wire, far.pid);
	return far;
}

struct child far_host_start(void (*body)(int channel, int argument), int argument)
{
	network_enter();
	return far_host_add("wire", body, argument);
}

void far_host_release(struct child far, const char *wire, const char *far_address)
{
	char address[ADDRESS_LENGTH] = { 0 };
	snprintf(address, sizeof(address), "%s", far_address);
	TELL(far.channel, address);
	hear_done(far.channel);
	await_running(wire);
}

void far_host_go(struct child far, const char *near_address, const char *far_address)
{
	address_add("wire", near_address);
	far_host_release(far, "wire", far_address);
}

void far_host_join(struct child far)
{
	tell_done(far.channel);
	child_join(far);
}
