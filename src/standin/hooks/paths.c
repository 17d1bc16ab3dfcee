/* Sends every spelling of a call that names RDMA's part of /sys or /dev to the generated tree. */
#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/types.h>

#include "hook.h"

static const char *const our_folders[] = {
	"/sys/class/infiniband",
	"/sys/class/infiniband_verbs",
	"/dev/infiniband",
};

static bool is_ours(const char *path)
{
	if (!path || path[0] != '/' || (path[1] != 's' && path[1] != 'd'))
		return false;
	for (size_t i = 0; i < sizeof(our_folders) / sizeof(our_folders[0]); i++) {
		size_t length = strlen(our_folders[i]);

		if (strncmp(path, our_folders[i], length) == 0 &&
		    (path[length] == '/' || path[length] == '\0'))
			return true;
	}
	return false;
}

/* Far less than PATH_MAX, because every hook has one and may be running on a signal stack. */
#define BUFFER_SIZE 512

static const char *redirect(const char *path, char buffer[static BUFFER_SIZE])
{
	if (is_ours(path) && IN_RUST(standin_redirect(path, buffer, BUFFER_SIZE)))
		return buffer;
	return path;
}

/* Replaces the parameter `path` for the rest of the function. */
#define REDIRECT_PATH()                                                                            \
	char buffer[BUFFER_SIZE];                                                                  \
	path = redirect(path, buffer)

#define UNPACK(...) __VA_ARGS__

/* A hook that does nothing but redirect its `path`. */
#define PATH_HOOK(type, failure, name, parameters, arguments)                                      \
	HOOK(type, name, UNPACK parameters)                                                        \
	{                                                                                          \
		REDIRECT_PATH();                                                                   \
		return CALL_NEXT(name, failure, UNPACK arguments);                                 \
	}

/* The same for the variadic opens, whose mode is present only when they create a file. */
#define OPEN_HOOK(name, parameters, arguments)                                                     \
	HOOK(int, name, UNPACK parameters, ...)                                                    \
	{                                                                                          \
		mode_t mode = 0;                                                                   \
		if (is_rdma_cm(path))                                                              \
			return open_rdma_cm(flags);                                                \
		if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {                       \
			va_list rest;                                                              \
			va_start(rest, flags);                                                     \
			mode = va_arg(rest, mode_t);                                               \
			va_end(rest);                                                              \
		}                                                                                  \
		REDIRECT_PATH();                                                                   \
		return CALL_NEXT(name, -1, UNPACK arguments, mode);                                \
	}

/* Opening */

OPEN_HOOK(open, (const char *path, int flags), (path, flags))
OPEN_HOOK(open64, (const char *path, int flags), (path, flags))
OPEN_HOOK(openat, (int at, const char *path, int flags), (at, path, flags))
OPEN_HOOK(openat64, (int at, const char *path, int flags), (at, path, flags))
PATH_HOOK(int, -1, __open_2, (const char *path, int flags), (path, flags))
PATH_HOOK(int, -1, __open64_2, (const char *path, int flags), (path, flags))
PATH_HOOK(int, -1, __openat_2, (int at, const char *path, int flags), (at, path, flags))
PATH_HOOK(int, -1, __openat64_2, (int at, const char *path, int flags), (at, path, flags))
PATH_HOOK(FILE *, NULL, fopen, (const char *path, const char *mode), (path, mode))
PATH_HOOK(FILE *, NULL, fopen64, (const char *path, const char *mode), (path, mode))

/* Folders */

PATH_HOOK(int, -1, chdir, (const char *path), (path))
PATH_HOOK(DIR *, NULL, opendir, (const char *path), (path))
PATH_HOOK(int, -1, scandir, (const char *path, void *list, void *filter, void *order),
	  (path, list, filter, order))
PATH_HOOK(int, -1, scandir64, (const char *path, void *list, void *filter, void *order),
	  (path, list, filter, order))
PATH_HOOK(int, -1, scandirat, (int at, const char *path, void *list, void *filter, void *order),
	  (at, path, list, filter, order))
PATH_HOOK(int, -1, scandirat64, (int at, const char *path, void *list, void *filter, void *order),
	  (at, path, list, filter, order))

/* Status. Programs built before glibc 2.33 call the spellings that start with a version. */

PATH_HOOK(int, -1, stat, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, stat64, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, lstat, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, lstat64, (const char *path, void *out), (path, out))
PATH_HOOK(int, -1, fstatat, (int at, const char *path, void *out, int flags),
	  (at, path, out, flags))
PATH_HOOK(int, -1, fstatat64, (int at, const char *path, void *out, int flags),
	  (at, path, out, flags))
PATH_HOOK(int, -1, statx, (int at, const char *path, int flags, unsigned int mask, void *out),
	  (at, path, flags, mask, out))
PATH_HOOK(int, -1, __xstat, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __xstat64, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __lxstat, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __lxstat64, (int version, const char *path, void *out), (version, path, out))
PATH_HOOK(int, -1, __fxstatat, (int version, int at, const char *path, void *out, int flags),
	  (version, at, path, out, flags))
PATH_HOOK(int, -1, __fxstatat64, (int version, int at, const char *path, void *out, int flags),
	  (version, at, path, out, flags))

PATH_HOOK(int, -1, access, (const char *path, int mode), (path, mode))
PATH_HOOK(int, -1, eaccess, (const char *path, int mode), (path, mode))
PATH_HOOK(int, -1, euidaccess, (const char *path, int mode), (path, mode))
PATH_HOOK(int, -1, faccessat, (int at, const char *path, int mode, int flags),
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
PATH_HOOK(ssize_t, -1, readlinkat, (int at, const char *path, char *out, size_t size),
	  (at, path, out, size))
PATH_HOOK(ssize_t, -1, __readlink_chk, (const char *path, char *out, size_t size, size_t room),
	  (path, out, size, room))
PATH_HOOK(ssize_t, -1, __readlinkat_chk,
	  (int at, const char *path, char *out, size_t size, size_t room),
	  (at, path, out, size, room))
PATH_HOOK(char *, NULL, __realpath_chk, (const char *path, char *out, size_t room),
	  (path, out, room))
PATH_HOOK(char *, NULL, canonicalize_file_name, (const char *path), (path))

HOOK(char *, realpath, const char *path, char *out)
{
	REDIRECT_PATH();
	/* Before glibc 2.36, dlsym finds the oldest realpath, which cannot allocate its result. */
	if (!out && NEXT(canonicalize_file_name))
		return NEXT(canonicalize_file_name)(path);
	return CALL_NEXT(realpath, NULL, path, out);
}
