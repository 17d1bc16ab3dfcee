#include "network.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void network_enter(void)
{
	CHECK_OK(unshare(CLONE_NEWNET));
	CHECK_OK(unsetenv("FERRULE_NETDEV"));
	/* A link-local address would turn up a moment later, in the middle of the case. */
	shell("ip link set lo up && echo 1 >/proc/sys/net/ipv6/conf/default/addr_gen_mode");
}

void veth_add(const char *name, pid_t far)
{
	shell("ip link add %s up type veth peer name %s-far", name, name);
	if (far)
		shell("ip link set %s-far netns %d", name, far);
	else
		shell("ip link set %s-far up", name);
}

void address_add(const char *name, const char *address)
{
	shell("ip address add %s dev %s %s", address, name, strchr(address, ':') ? "nodad" : "");
}

void shell_until(const char *command)
{
	shell("for i in $(seq 1000); do %s && exit; sleep 0.02; done; exit 1", command);
}

void await_running(const char *name)
{
	char command[64];
	snprintf(command, sizeof(command), "ip link show %s | grep -q 'state UP'", name);
	shell_until(command);
}
