/* Sends every spelling of a call that names RDMA's part of /sys or /dev to the generated tree. */
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "paths.h"

/*
 * How the process last entered a folder of the tree. Until it has, no relative path can start there,
 * and none costs a system call.
 */
enum entry { UNKNOWN, NEVER, BY_PUBLIC_PATH, BY_REAL_PATH };
static _Atomic enum entry last_entry;

/*
 * Whether the process has come to the tree by a public path, or was started there. To any other, such
 * as one that archives the temporary folder, its files are ordinary ones.
 */
static atomic_bool knows_public_path;

/* The public path of the working folder, if that is in the tree. */
static const char *public_cwd(char buffer[static STANDIN_PATH_SIZE])
{
	int saved_errno = errno;
	bool is_known = syscall(SYS_getcwd, buffer, STANDIN_PATH_SIZE) > 0;

	errno = saved_errno;
	return is_known ? standin_public_path(buffer) : NULL;
}

/* A process may have been started there. */
static enum entry how_entered(char scratch[static STANDIN_PATH_SIZE])
{
	if (last_entry == UNKNOWN)
		atomic_compare_exchange_strong(&last_entry, &(enum entry){ UNKNOWN },
					       public_cwd(scratch) ? BY_PUBLIC_PATH : NEVER);
	return last_entry;
}

/* The path of each top folder has one of these words. Only a profile adds any to the PCI bus. */
static bool may_name_top(const char *path)
{
	return strstr(path, "infiniband") || (strstr(path, "pci") && getenv("FERRULE_LIKE"));
}

static const char *find(int at, const char *path, char buffer[static STANDIN_PATH_SIZE],
			bool *is_public)
{
	*is_public = false;
	if (!path || !path[0])
		return path;

	enum entry entry = path[0] == '/' ? NEVER : how_entered(buffer);

	if (entry == NEVER && !may_name_top(path))
		return path;
	*is_public = entry == BY_PUBLIC_PATH;
	if (!IN_RUST(standin_locate(at, path, is_public, buffer)))
		return path;
	if (*is_public)
		knows_public_path = true;
	return buffer;
}

const char *locate(int at, const char *path, char buffer[static STANDIN_PATH_SIZE])
{
	return find(at, path, buffer, &(bool){ false });
}

const char *enter(int at, const char *path, char buffer[static STANDIN_PATH_SIZE])
{
	bool is_public;
	const char *real = find(at, path, buffer, &is_public);
	enum entry entry = is_public ? BY_PUBLIC_PATH : BY_REAL_PATH;

	if (real == buffer && last_entry != entry) {
		int saved_errno = errno;
		struct stat status;

		if (syscall(SYS_newfstatat, AT_FDCWD, real, &status, 0) == 0 &&
		    S_ISDIR(status.st_mode))
			last_entry = entry;
		errno = saved_errno;
	}
	return real;
}

/* A hook that does nothing but redirect its `path`. */
#define REDIRECTING_HOOK(redirect, at, type, failure, name, parameters, arguments)                     \
	HOOK(type, name, UNPACK parameters)                                                        \
	{                                                                                          \
		char buffer[STANDIN_PATH_SIZE];                                                    \
		path = redirect(at, path, buffer);                                                 \
		return CALL_NEXT(name, failure, UNPACK arguments);                                 \
	}
#define PATH_HOOK(...) REDIRECTING_HOOK(locate, AT_FDCWD, __VA_ARGS__)
#define AT_HOOK(...) REDIRECTING_HOOK(locate, at, __VA_ARGS__)

/* Opening */

enum { ORDINARY = -2 };

/* Gives a descriptor or -1, or ORDINARY for what libc is to open. */
static int open_special(const char *real, int flags)
{
	static const char uverbs[] = "/dev/infiniband/uverbs";
	const char *path = knows_public_path ? standin_public_path(real) : NULL;
	int fd, error = EACCES;

	if (!path || (flags & (O_PATH | O_DIRECTORY)) || !strncmp(path, uverbs, strlen(uverbs)))
		return ORDINARY;
	if (is_rdma_cm(path))
		return open_rdma_cm(flags);
	/* Not even root writes here: other processes share the tree. */
	if ((flags & O_ACCMODE) == O_RDONLY && !(flags & (O_CREAT | O_TRUNC)))
		error = IN_RUST(standin_open_live(path, !(flags & O_CLOEXEC), &fd));
	if (error == STANDIN_NOT_OURS)
		return ORDINARY;
	if (error)
		return errno = error, -1;
	mark_live(fd);
	return fd;
}

/* Replaces `path` for the rest of the function, or returns what is no ordinary file. */
#define REDIRECT_OPEN(at)                                                                          \
	char buffer[STANDIN_PATH_SIZE];                                                            \
	if (is_rdma_cm(path))                                                                      \
		return open_rdma_cm(flags);                                                        \
	path = enter(at, path, buffer);                                                            \
	int fd = path == buffer ? open_special(path, flags) : ORDINARY;                            \
	if (fd != ORDINARY)                                                                        \
	return fd

/* The mode is present only when they create a file. */
#define OPEN_HOOK(at, name, parameters, arguments)                                                 \
	HOOK(int, name, UNPACK parameters, ...)                                                    \
	{                                                                                          \
		mode_t mode = 0;                                                                   \
		if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {                       \
			va_list rest;                                                              \
			va_start(rest, flags);                                                     \
			mode = va_arg(rest, mode_t);                                               \
			va_end(rest);                                                              \
		}                                                                                  \
		REDIRECT_OPEN(at);                                                                 \
		return CALL_NEXT(name, -1, UNPACK arguments, mode);                                \
	}

#define CHECKED_OPEN_HOOK(at, name, parameters, arguments)                                         \
	HOOK(int, name, UNPACK parameters)                                                         \
	{                                                                                          \
		REDIRECT_OPEN(at);                                                                 \
		return CALL_NEXT(name, -1, UNPACK arguments);                                      \
	}

OPEN_HOOK(AT_FDCWD, open, (const char *path, int flags), (path, flags))
OPEN_HOOK(AT_FDCWD, open64, (const char *path, int flags), (path, flags))
OPEN_HOOK(at, openat, (int at, const char *path, int flags), (at, path, flags))
OPEN_HOOK(at, openat64, (int at, const char *path, int flags), (at, path, flags))
CHECKED_OPEN_HOOK(AT_FDCWD, __open_2, (const char *path, int flags), (path, flags))
CHECKED_OPEN_HOOK(AT_FDCWD, __open64_2, (const char *path, int flags), (path, flags))
CHECKED_OPEN_HOOK(at, __openat_2, (int at, const char *path, int flags), (at, path, flags))
CHECKED_OPEN_HOOK(at, __openat64_2, (int at, const char *path, int flags), (at, path, flags))

static int flags_of(const char *mode)
{
	bool only_reads = mode[0] == 'r' && !strchr(mode, '+');

	return (only_reads ? O_RDONLY : O_RDWR) | (strchr(mode, 'e') ? O_CLOEXEC : 0);
}

static FILE *open_stream(FILE *(*next)(const char *, const char *), const char *path,
			 const char *mode)
{
	char buffer[STANDIN_PATH_SIZE];

	path = locate(AT_FDCWD, path, buffer);

	int fd = path == buffer ? open_special(path, flags_of(mode)) : ORDINARY;

	if (fd == ORDINARY)
		return next(path, mode);

	FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);

	if (!stream && fd >= 0)
		syscall(SYS_close, fd);
	return stream;
}

HOOK(FILE *, fopen, const char *path, const char *mode)
{
	return open_stream(NEXT(fopen), path, mode);
}

HOOK(FILE *, fopen64, const char *path, const char *mode)
{
	return open_stream(NEXT(fopen64), path, mode);
}

static FILE *reopen_stream(FILE *(*next)(const char *, const char *, FILE *), const char *path,
			   const char *mode, FILE *stream)
{
	char buffer[STANDIN_PATH_SIZE];

	path = locate(AT_FDCWD, path, buffer);

	int fd = path == buffer ? open_special(path, flags_of(mode) | O_CLOEXEC) : ORDINARY;

	if (fd < 0)
		return fd == ORDINARY ? next(path, mode, stream) : NULL;
	snprintf(buffer, sizeof(buffer), "/proc/thread-self/fd/%d", fd);
	stream = next(buffer, mode, stream);
	syscall(SYS_close, fd);
	if (stream)
		mark_live(fileno(stream));
	return stream;
}

HOOK(FILE *, freopen, const char *path, const char *mode, FILE *stream)
{
	return reopen_stream(NEXT(freopen), path, mode, stream);
}

HOOK(FILE *, freopen64, const char *path, const char *mode, FILE *stream)
{
	return reopen_stream(NEXT(freopen64), path, mode, stream);
}

/* The working folder */

REDIRECTING_HOOK(enter, AT_FDCWD, int, -1, chdir, (const char *path), (path))

static char *find_cwd(char *(*next)(char *, size_t), char *out, size_t size)
{
	char buffer[STANDIN_PATH_SIZE];
	const char *path = how_entered(buffer) == BY_PUBLIC_PATH ? public_cwd(buffer) : NULL;

	if (!path || (out && !size))
		return next(out, size);
	if (size && size <= strlen(path))
		return errno = ERANGE, NULL;
	if (!out && !(out = malloc(size ? size : strlen(path) + 1)))
		return NULL;
	return strcpy(out, path);
}

HOOK(char *, getcwd, char *out, size_t size)
{
	return find_cwd(NEXT(getcwd), out, size);
}

HOOK(char *, __getcwd_chk, char *out, size_t size, size_t room)
{
	if (size > room)
		return CALL_NEXT(__getcwd_chk, NULL, out, size, room);
	return find_cwd(NEXT(getcwd), out, size);
}

/* Turns a real path in the tree into its public one, in place. */
static char *make_public(char *real)
{
	const char *path = real ? standin_public_path(real) : NULL;

	return path ? memmove(real, path, strlen(path) + 1) : real;
}

HOOK(char *, get_current_dir_name, void)
{
	char buffer[STANDIN_PATH_SIZE];
	char *path = NEXT(get_current_dir_name)();

	return how_entered(buffer) == BY_PUBLIC_PATH ? make_public(path) : path;
}

/* Status. Programs built before glibc 2.33 call the spellings that start with a version. */

PATH_HOOK(int, -1, stat, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, stat64, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, lstat, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, lstat64, (const char *path, void *out), (path, out))
AT_HOOK(int, -1, fstatat, (int at, const char *path, void *out, int flags),
	(at, path, out, flags))
AT_HOOK(int, -1, fstatat64, (int at, const char *path, void *out, int flags),
	(at, path, out, flags))
AT_HOOK(int, -1, statx, (int at, const char *path, int flags, unsigned int mask, void *out),
	(at, path, flags, mask, out))
PATH_HOOK(int, -1, __xstat, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __xstat64, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __lxstat, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __lxstat64, (int version, const char *path, void *out), (version, path, out))
AT_HOOK(int, -1, __fxstatat, (int version, int at, const char *path, void *out, int flags),
	(version, at, path, out, flags))
AT_HOOK(int, -1, __fxstatat64, (int version, int at, const char *path, void *out, int flags),
	(version, at, path, out, flags))

PATH_HOOK(int, -1, statfs, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, statfs64, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, statvfs, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, statvfs64, (const char *path, void *out), (path, out))

PATH_HOOK(int, -1, access, (const char *path, int mode), (path, mode))
PATH_HOOK(int, -1, eaccess, (const char *path, int mode), (path, mode))
PATH_HOOK(int, -1, euidaccess, (const char *path, int mode), (path, mode))
AT_HOOK(int, -1, faccessat, (int at, const char *path, int mode, int flags),
	(at, path, mode, flags))

/* Extended attributes, which `ls -l` reads */

PATH_HOOK(ssize_t, -1, getxattr, (const char *path, const char *key, void *out, size_t size),
	  (path, key, out, size))
PATH_HOOK(ssize_t, -1, lgetxattr, (const char *path, const char *key, void *out, size_t size),
	  (path, key, out, size))
PATH_HOOK(ssize_t, -1, listxattr, (const char *path, char *out, size_t size), (path, out, size))
PATH_HOOK(ssize_t, -1, llistxattr, (const char *path, char *out, size_t size), (path, out, size))

/* Links */

PATH_HOOK(ssize_t, -1, readlink, (const char *path, char *out, size_t size), (path, out, size))
AT_HOOK(ssize_t, -1, readlinkat, (int at, const char *path, char *out, size_t size),
	(at, path, out, size))
PATH_HOOK(ssize_t, -1, __readlink_chk, (const char *path, char *out, size_t size, size_t room),
	  (path, out, size, room))
AT_HOOK(ssize_t, -1, __readlinkat_chk,
	(int at, const char *path, char *out, size_t size, size_t room),
	(at, path, out, size, room))

static char *resolve(const char *path, char *out);

HOOK(char *, canonicalize_file_name, const char *path)
{
	return resolve(path, NULL);
}

HOOK(char *, realpath, const char *path, char *out)
{
	return resolve(path, out);
}

/* Where the library is not preloaded, the name would bind to glibc's oldest, which allocates nothing. */
WRAP(char *, realpath, (const char *path, char *out))
{
	return resolve(path, out);
}

HOOK(char *, __realpath_chk, const char *path, char *out, size_t room)
{
	if (room < PATH_MAX)
		return CALL_NEXT(__realpath_chk, NULL, path, out, room);
	return resolve(path, out);
}

static char *resolve(const char *path, char *out)
{
	char buffer[STANDIN_PATH_SIZE];
	bool is_public;
	const char *real = find(AT_FDCWD, path, buffer, &is_public);
	char *resolved = NEXT(realpath)(real, out);

	return real == buffer && is_public ? make_public(resolved) : resolved;
}
