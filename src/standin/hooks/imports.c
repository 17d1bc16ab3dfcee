/*
 * The functions of libc that Rust's standard library, our dependencies and we must not reach as they
 * are. The linker sends every call of these names here.
 *
 * All but the last are cancellation points. A thread that was cancelled under a Rust frame would
 * abort the process.
 */
#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "hook.h"

/* These pass no hook either: neither ours, nor a sanitizer's, nor librspreload's. */

WRAP(int, close, (int fd))
{
	return syscall(SYS_close, fd);
}

WRAP(ssize_t, read, (int fd, void *bytes, size_t size))
{
	return syscall(SYS_read, fd, bytes, size);
}

WRAP(ssize_t, write, (int fd, const void *bytes, size_t size))
{
	return syscall(SYS_write, fd, bytes, size);
}

WRAP(ssize_t, writev, (int fd, const struct iovec *parts, int count))
{
	return syscall(SYS_writev, fd, parts, count);
}

WRAP(ssize_t, getrandom, (void *bytes, size_t size, unsigned flags))
{
	return syscall(SYS_getrandom, bytes, size, flags);
}

WRAP(int, open, (const char *path, int flags, ...))
{
	return syscall(SYS_openat, AT_FDCWD, path, flags, OPTIONAL_AFTER(flags));
}

WRAP(int, open64, (const char *path, int flags, ...))
{
	return syscall(SYS_openat, AT_FDCWD, path, flags, OPTIONAL_AFTER(flags));
}

WRAP(int, openat64, (int at, const char *path, int flags, ...))
{
	return syscall(SYS_openat, at, path, flags, OPTIONAL_AFTER(flags));
}

WRAP(int, fcntl, (int fd, int command, ...))
{
	return syscall(SYS_fcntl, fd, command, OPTIONAL_AFTER(command));
}

/* These are more than a system call, or are not one on every architecture. */

#define WRAP_UNCANCELLED(type, name, parameters, arguments)                                        \
	WRAP(type, name, parameters)                                                               \
	{                                                                                          \
		int state;                                                                         \
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);                            \
		type result = __real_##name arguments;                                             \
		pthread_setcancelstate(state, NULL);                                               \
		return result;                                                                     \
	}

WRAP_UNCANCELLED(int, pause, (void), ())
WRAP_UNCANCELLED(int, poll, (struct pollfd *fds, nfds_t count, int ms), (fds, count, ms))
WRAP_UNCANCELLED(int, pthread_join, (pthread_t thread, void **value), (thread, value))
WRAP_UNCANCELLED(int, pthread_cond_wait, (void *cond, void *mutex), (cond, mutex))
WRAP_UNCANCELLED(int, pthread_cond_timedwait, (void *cond, void *mutex, const void *end),
		 (cond, mutex, end))

/*
 * Left undefined, so that Rust ends its thread-local values with a key's destructor instead. This
 * takes the loader's lock, which a constructor that opens a device holds while it waits for our thread.
 */
WRAP(int, __cxa_thread_atexit_impl, (void (*end)(void *), void *value, void *library));
