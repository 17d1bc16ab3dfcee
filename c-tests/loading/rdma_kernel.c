/* Preloaded, this makes the kernel seem to have RDMA support: NETLINK_RDMA sockets open. */
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
		protocol = NETLINK_ROUTE;
	return syscall(SYS_socket, domain, type, protocol);
}
