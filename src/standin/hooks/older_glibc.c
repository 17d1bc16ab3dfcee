/*
 * The hooked functions that libc.so.6 lacks before glibc 2.33 or 2.34.
 *
 * Their hooks are exported there all the same, so dlsym finds them, and the linker binds to them in a
 * program that is linked with Ferrule. These take the place of the definitions that they would hide.
 */
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hook.h"

/* Newer than some headers, and the same on every architecture that we run on. */
enum { CALL_CLOSE_RANGE = 436 };

static int our_fstatat(int at, const char *path, void *out, int flags)
{
	return syscall(SYS_newfstatat, at, path, out, flags);
}

static int our_stat(const char *path, void *out)
{
	return our_fstatat(AT_FDCWD, path, out, 0);
}

static int our_lstat(const char *path, void *out)
{
	return our_fstatat(AT_FDCWD, path, out, AT_SYMLINK_NOFOLLOW);
}

static int our_fstat(int fd, void *out)
{
	return syscall(SYS_fstat, fd, out);
}

static int our_close_range(unsigned first, unsigned last, int flags)
{
	return syscall(CALL_CLOSE_RANGE, first, last, flags);
}

/* It cannot fail, and kernels before 5.9 have no close_range. */
static void our_closefrom(int first)
{
	int saved_errno = errno;

	first = first < 0 ? 0 : first;
	if (our_close_range(first, UINT_MAX, 0) != 0)
		for (int fd = first, end = getdtablesize(); fd < end && fd < MAX_DESCRIPTORS; fd++)
			syscall(SYS_close, fd);
	errno = saved_errno;
}

void *find_replacement(const char *name)
{
	static const struct {
		const char *name;
		void *function;
	} replacements[] = {
		{ "stat", our_stat },
		{ "stat64", our_stat },
		{ "lstat", our_lstat },
		{ "lstat64", our_lstat },
		{ "fstat", our_fstat },
		{ "fstat64", our_fstat },
		{ "fstatat", our_fstatat },
		{ "fstatat64", our_fstatat },
		{ "close_range", our_close_range },
		{ "closefrom", our_closefrom },
	};

	for (size_t i = 0; i < sizeof(replacements) / sizeof(replacements[0]); i++)
		if (strcmp(name, replacements[i].name) == 0)
			return replacements[i].function;
	return NULL;
}
