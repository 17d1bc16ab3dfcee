/*
 * The rdma_cm device file. The program's descriptor is one end of a socket pair, so that poll,
 * epoll and O_NONBLOCK need no hook.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "hook.h"

/* The inode that each descriptor had when it was opened as a channel, or 0. */
static _Atomic uint32_t inodes[MAX_DESCRIPTORS];

uint32_t socket_inode(int fd)
{
	int saved_errno = errno;
	struct stat status;
	bool is_socket = syscall(SYS_fstat, fd, &status) == 0 && S_ISSOCK(status.st_mode);

	errno = saved_errno;
	return is_socket ? status.st_ino : 0;
}

/* A channel's inode, or 0. The number may have been closed and reused behind our back. */
static uint32_t channel_of(int fd)
{
	if (fd < 0 || fd >= MAX_DESCRIPTORS)
		return 0;

	uint32_t inode = atomic_load_explicit(&inodes[fd], memory_order_relaxed);

	return inode && inode == socket_inode(fd) ? inode : 0;
}

bool is_rdma_cm(const char *path)
{
	return path && path[0] == '/' && strcmp(path, "/dev/infiniband/rdma_cm") == 0;
}

int open_rdma_cm(int flags)
{
	int ends[2], type = SOCK_SEQPACKET | SOCK_CLOEXEC | (flags & O_NONBLOCK ? SOCK_NONBLOCK : 0);

	if (socketpair(AF_UNIX, type, 0, ends) != 0)
		return -1;

	uint32_t inode = socket_inode(ends[0]);
	int error = IN_RUST(standin_cm_open(inode, ends[1]));

	if (error || ends[0] >= MAX_DESCRIPTORS) {
		syscall(SYS_close, ends[0]);
		errno = error ? error : EMFILE;
		return -1;
	}
	atomic_store(&inodes[ends[0]], inode);
	return ends[0];
}

/* The thread that an event woke last, and its channel, until it waits again. */
static _Atomic pthread_t woken_thread;
static _Atomic uint32_t woken_channel;

/*
 * Programs such as rping close a channel under their event thread, trusting that it is back in its
 * wait. With few cores it has often been preempted by the very thread that it woke, and would
 * find EBADF. So it gets a moment.
 */
static void let_event_thread_return(uint32_t channel)
{
	int saved_errno = errno;

	for (int ms = 0; ms < 20 && woken_channel == channel; ms++) {
		if (pthread_equal(woken_thread, pthread_self()))
			break;
		syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = 1000 * 1000 }, NULL);
	}
	errno = saved_errno;
}

DECLARE_NEXT(recv);

/* Here the thread can be cancelled or interrupted, or find O_NONBLOCK. */
static ssize_t await_token(int fd)
{
	ssize_t (*receive)(int, void *, size_t, int) = next_function(&next_recv);
	char token;

	return receive(fd, &token, 1, MSG_PEEK);
}

HOOK(ssize_t, write, int fd, const void *bytes, size_t size)
{
	uint32_t channel = channel_of(fd);
	int error;

	if (is_netlink(fd))
		return send_netlink(fd, bytes, size);
	if (!channel)
		return CALL_NEXT(write, -1, fd, bytes, size);

	while ((error = IN_RUST(standin_cm_write(channel, fd, bytes, size))) == STANDIN_WAIT) {
		atomic_compare_exchange_strong(&woken_channel, &(uint32_t){ channel }, 0);
		ssize_t got = await_token(fd);

		if (got == 0)
			errno = ENODEV;
		if (got <= 0)
			return -1;
		woken_thread = pthread_self();
		woken_channel = channel;
	}
	if (error)
		errno = error;
	return error ? -1 : (ssize_t)size;
}

uint32_t begin_closing_channel(int fd)
{
	uint32_t channel = channel_of(fd);

	if (channel)
		let_event_thread_return(channel);
	return channel;
}

/* Closing a channel disconnects its ids and frees their ports before the call returns. */
void end_closing_channel(int fd, uint32_t channel)
{
	/* Another thread may have opened a new channel under this number by now. */
	if (channel && IN_RUST(standin_cm_closed()))
		atomic_compare_exchange_strong(&inodes[fd], &channel, 0);
}

/* Librdmacm insists on a character device. The kernel's is a "misc" one, of major number 10. */
#define DISGUISE(fd, out, call)                                                                    \
	({                                                                                         \
		int result = (call);                                                               \
		if (result == 0)                                                                   \
			identify_live(fd, &(out)->st_dev, &(out)->st_ino);                         \
		if (result == 0 && channel_of(fd)) {                                               \
			(out)->st_mode = S_IFCHR | 0666;                                           \
			(out)->st_rdev = makedev(10, 58);                                          \
		}                                                                                  \
		result;                                                                            \
	})

HOOK(int, fstat, int fd, struct stat *out)
{
	return DISGUISE(fd, out, CALL_NEXT(fstat, -1, fd, out));
}

HOOK(int, fstat64, int fd, struct stat64 *out)
{
	return DISGUISE(fd, out, CALL_NEXT(fstat64, -1, fd, out));
}

HOOK(int, __fxstat, int version, int fd, struct stat *out)
{
	return DISGUISE(fd, out, CALL_NEXT(__fxstat, -1, version, fd, out));
}

HOOK(int, __fxstat64, int version, int fd, struct stat64 *out)
{
	return DISGUISE(fd, out, CALL_NEXT(__fxstat64, -1, version, fd, out));
}
