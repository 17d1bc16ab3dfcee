/* The calls that make a NETLINK_RDMA socket, copy it, send on it and receive from it. */
#include <fcntl.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hook.h"

/* The inode that each descriptor had when it was made as such a socket or its copy, or 0. */
static _Atomic uint32_t inodes[MAX_DESCRIPTORS];

/* The number may have been closed and reused behind our back. */
bool is_netlink(int fd)
{
	if (fd < 0 || fd >= MAX_DESCRIPTORS)
		return false;

	uint32_t inode = atomic_load_explicit(&inodes[fd], memory_order_relaxed);

	if (!inode || inode == socket_inode(fd))
		return inode;
	atomic_compare_exchange_strong(&inodes[fd], &inode, 0);
	return false;
}

int note_copy(int from, int copy)
{
	if (copy >= 0 && copy < MAX_DESCRIPTORS && is_netlink(from))
		atomic_store(&inodes[copy], socket_inode(copy));
	return copy;
}

HOOK(int, dup, int fd)
{
	return note_copy(fd, CALL_NEXT(dup, -1, fd));
}

#define FCNTL_HOOK(name)                                                                           \
	HOOK(int, name, int fd, int command, ...)                                                  \
	{                                                                                          \
		int result = CALL_NEXT(name, -1, fd, command, OPTIONAL_AFTER(command));            \
		bool copies = command == F_DUPFD || command == F_DUPFD_CLOEXEC;                    \
		return copies ? note_copy(fd, result) : result;                                    \
	}

FCNTL_HOOK(fcntl)
FCNTL_HOOK(fcntl64)

HOOK(int, socket, int domain, int type, int protocol)
{
	if (domain != AF_NETLINK || protocol != NETLINK_RDMA)
		return CALL_NEXT(socket, -1, domain, type, protocol);

	int fd = CALL_NEXT(socket, -1, domain, type, NETLINK_ROUTE);

	if (fd < 0)
		return -1;

	int error = fd < MAX_DESCRIPTORS ? IN_RUST(standin_netlink_open()) : EMFILE;

	if (error) {
		syscall(SYS_close, fd);
		errno = error;
		return -1;
	}
	atomic_store(&inodes[fd], socket_inode(fd));
	return fd;
}

static ssize_t send_parts(int fd, const struct iovec *parts, size_t count)
{
	ssize_t sent = IN_RUST(standin_netlink_send(fd, parts, count));

	return sent < 0 ? (errno = -sent, -1) : sent;
}

ssize_t send_netlink(int fd, const void *bytes, size_t size)
{
	return send_parts(fd, &(struct iovec){ (void *)bytes, size }, 1);
}

HOOK(ssize_t, send, int fd, const void *bytes, size_t size, int flags)
{
	if (is_netlink(fd))
		return send_netlink(fd, bytes, size);
	return CALL_NEXT(send, -1, fd, bytes, size, flags);
}

HOOK(ssize_t, sendto, int fd, const void *bytes, size_t size, int flags, const void *to,
     socklen_t to_size)
{
	if (is_netlink(fd))
		return send_netlink(fd, bytes, size);
	return CALL_NEXT(sendto, -1, fd, bytes, size, flags, to, to_size);
}

HOOK(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
	if (message && is_netlink(fd))
		return send_parts(fd, message->msg_iov, message->msg_iovlen);
	return CALL_NEXT(sendmsg, -1, fd, message, flags);
}

static ssize_t receive_message(int fd, struct msghdr *message, int flags);

HOOK(ssize_t, recvmsg, int fd, struct msghdr *message, int flags)
{
	if (message && is_netlink(fd))
		return receive_message(fd, message, flags);
	return CALL_NEXT(recvmsg, -1, fd, message, flags);
}

static ssize_t receive_message(int fd, struct msghdr *message, int flags)
{
	struct msghdr token = *message;
	ssize_t size;
	size_t room = 0;

	token.msg_iovlen = 0;
	do {
		/* Here the thread can be cancelled or interrupted, or find O_NONBLOCK. */
		if (CALL_NEXT(recvmsg, -1, fd, &token, flags) < 0)
			return -1;
		size = IN_RUST(standin_netlink_receive(fd, message->msg_iov, message->msg_iovlen,
						       flags & MSG_PEEK));
		/* A socket that has joined a group gets news of NETLINK_ROUTE, which is no token. */
		if (size == 0 && (flags & MSG_PEEK))
			CALL_NEXT(recvmsg, -1, fd, &token, MSG_DONTWAIT);
	} while (size == 0);
	if (size < 0)
		return errno = -size, -1;

	for (size_t i = 0; i < message->msg_iovlen; i++)
		room += message->msg_iov[i].iov_len;
	message->msg_namelen = token.msg_namelen;
	message->msg_controllen = token.msg_controllen;
	message->msg_flags = (size_t)size > room ? MSG_TRUNC : 0;
	return (size_t)size > room && !(flags & MSG_TRUNC) ? (ssize_t)room : size;
}

ssize_t receive_netlink(int fd, void *bytes, size_t size, int flags, void *from,
			socklen_t *from_size)
{
	struct msghdr message = {
		.msg_name = from_size ? from : NULL,
		.msg_namelen = from && from_size ? *from_size : 0,
		.msg_iov = &(struct iovec){ bytes, size },
		.msg_iovlen = 1,
	};
	ssize_t received = receive_message(fd, &message, flags);

	if (received >= 0 && message.msg_name)
		*from_size = message.msg_namelen;
	return received;
}

HOOK(ssize_t, recv, int fd, void *bytes, size_t size, int flags)
{
	if (is_netlink(fd))
		return receive_netlink(fd, bytes, size, flags, NULL, NULL);
	return CALL_NEXT(recv, -1, fd, bytes, size, flags);
}

HOOK(ssize_t, __recv_chk, int fd, void *bytes, size_t size, size_t room, int flags)
{
	if (size <= room && is_netlink(fd))
		return receive_netlink(fd, bytes, size, flags, NULL, NULL);
	return CALL_NEXT(__recv_chk, -1, fd, bytes, size, room, flags);
}

HOOK(ssize_t, recvfrom, int fd, void *bytes, size_t size, int flags, void *from,
     socklen_t *from_size)
{
	if (is_netlink(fd))
		return receive_netlink(fd, bytes, size, flags, from, from_size);
	return CALL_NEXT(recvfrom, -1, fd, bytes, size, flags, from, from_size);
}

HOOK(ssize_t, __recvfrom_chk, int fd, void *bytes, size_t size, size_t room, int flags, void *from,
     socklen_t *from_size)
{
	if (size <= room && is_netlink(fd))
		return receive_netlink(fd, bytes, size, flags, from, from_size);
	return CALL_NEXT(__recvfrom_chk, -1, fd, bytes, size, room, flags, from, from_size);
}
