/*
 * The calls that list folders. The tree's top folders are added to the real ones in which they
 * belong.
 */
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "paths.h"

_Static_assert(sizeof(struct dirent) == sizeof(struct dirent64) &&
		       sizeof(struct stat) == sizeof(struct stat64),
	       "each call shares its hook's body with its 64-bit spelling");

static int status_of(const char *path, struct stat *out, int flags)
{
	char buffer[STANDIN_PATH_SIZE];

	return syscall(SYS_newfstatat, AT_FDCWD, locate(AT_FDCWD, path, buffer), out, flags);
}

bool next_top(int fd, size_t *index, struct dirent *entry)
{
	char top[STANDIN_PATH_SIZE];
	int saved_errno = errno;
	bool found = false;
	struct stat status;

	while (!found && IN_RUST(standin_top_in(fd, (*index)++, top)))
		found = syscall(SYS_newfstatat, AT_FDCWD, top, &status, 0) != 0 &&
			status_of(top, &status, 0) == 0;
	if (found) {
		entry->d_ino = status.st_ino;
		entry->d_off = 0;
		entry->d_reclen = sizeof(*entry);
		entry->d_type = DT_DIR;
		strcpy(entry->d_name, strrchr(top, '/') + 1);
	}
	errno = saved_errno;
	return found;
}

/* readdir */

/* A stream that has gone past its real entries. Only three folders have any more. */
static struct ending {
	DIR *_Atomic stream;
	size_t index;
	struct dirent entry;
} endings[64];

static struct ending *find_ending(DIR *stream)
{
	for (size_t i = 0; i < sizeof(endings) / sizeof(endings[0]); i++)
		if (endings[i].stream == stream)
			return &endings[i];
	return NULL;
}

static void forget_ending(DIR *stream)
{
	struct ending *ending = stream ? find_ending(stream) : NULL;

	if (ending)
		ending->stream = NULL;
}

static struct dirent *read_past_end(DIR *stream)
{
	struct ending *ending = find_ending(stream);
	struct dirent entry;
	size_t index = ending ? ending->index : 0;

	if (!next_top(dirfd(stream), &index, &entry))
		return NULL;
	while (!ending) {
		if (!(ending = find_ending(NULL)))
			return errno = ENOMEM, NULL;
		if (!atomic_compare_exchange_strong(&ending->stream, &(DIR *){ NULL }, stream))
			ending = NULL;
	}
	ending->index = index;
	ending->entry = entry;
	return &ending->entry;
}

#define READDIR_HOOK(name)                                                                         \
	HOOK(struct dirent *, name, DIR *stream)                                                   \
	{                                                                                          \
		struct dirent *entry = NEXT(name)(stream);                                         \
		return entry ? entry : read_past_end(stream);                                      \
	}

READDIR_HOOK(readdir)
READDIR_HOOK(readdir64)

HOOK(DIR *, opendir, const char *path)
{
	char buffer[STANDIN_PATH_SIZE];

	return NEXT(opendir)(enter(AT_FDCWD, path, buffer));
}

HOOK(int, closedir, DIR *stream)
{
	forget_ending(stream);
	return NEXT(closedir)(stream);
}

HOOK(void, rewinddir, DIR *stream)
{
	forget_ending(stream);
	NEXT(rewinddir)(stream);
}

HOOK(void, seekdir, DIR *stream, long place)
{
	forget_ending(stream);
	NEXT(seekdir)(stream, place);
}

/* scandir */

typedef int filter_function(const struct dirent *);
typedef int order_function(const void *, const void *);

int open_folder(int at, const char *path)
{
	int saved_errno = errno;
	int fd = syscall(SYS_openat, at, path, O_PATH | O_DIRECTORY | O_CLOEXEC);

	errno = saved_errno;
	return fd;
}

/* Adds the top folders to a list of `count` entries, and gives the new count. */
static int add_tops(int at, const char *path, struct dirent ***list, int count,
		    filter_function *filter, order_function *order)
{
	int fd = count < 0 ? -1 : open_folder(at, path), before = count;
	struct dirent entry;

	if (fd < 0)
		return count;
	for (size_t index = 0; next_top(fd, &index, &entry);) {
		if (filter && !filter(&entry))
			continue;

		struct dirent **longer = reallocarray(*list, count + 1, sizeof(*longer));

		if (longer)
			*list = longer;
		if (longer && (longer[count] = malloc(sizeof(entry))))
			*longer[count++] = entry;
	}
	syscall(SYS_close, fd);
	if (order && count > before)
		qsort(*list, count, sizeof(**list), order);
	return count;
}

#define SCAN_PARAMETERS                                                                            \
	const char *path, struct dirent ***list, filter_function *filter, order_function *order

#define SCANDIR_HOOK(at, name, parameters, arguments)                                              \
	HOOK(int, name, UNPACK parameters)                                                         \
	{                                                                                          \
		char buffer[STANDIN_PATH_SIZE];                                                    \
		path = locate(at, path, buffer);                                                   \
		int count = CALL_NEXT(name, -1, UNPACK arguments, list, filter, order);            \
		return add_tops(at, path, list, count, filter, order);                             \
	}

SCANDIR_HOOK(AT_FDCWD, scandir, (SCAN_PARAMETERS), (path))
SCANDIR_HOOK(AT_FDCWD, scandir64, (SCAN_PARAMETERS), (path))
SCANDIR_HOOK(at, scandirat, (int at, SCAN_PARAMETERS), (at, path))
SCANDIR_HOOK(at, scandirat64, (int at, SCAN_PARAMETERS), (at, path))

/* glob, which takes the functions to use */

static void *glob_opendir(const char *path)
{
	char buffer[STANDIN_PATH_SIZE];

	return NEXT(opendir)(locate(AT_FDCWD, path, buffer));
}

static struct dirent *glob_readdir(void *stream)
{
	struct dirent *entry = NEXT(readdir)(stream);

	return entry ? entry : read_past_end(stream);
}

static void glob_closedir(void *stream)
{
	forget_ending(stream);
	NEXT(closedir)(stream);
}

static int glob_stat(const char *path, struct stat *out)
{
	return status_of(path, out, 0);
}

static _Thread_local int (*programs_stat)(const char *, struct stat *);

/*
 * A program that brings its own functions has no gl_lstat if it was built before glibc 2.27, and a
 * hook cannot tell. Glob asks this only whether the name exists. Its gl_stat knows, but for a link
 * that dangles.
 */
static int glob_lstat(const char *path, struct stat *out)
{
	if (!programs_stat)
		return status_of(path, out, AT_SYMLINK_NOFOLLOW);
	if (programs_stat(path, out) == 0)
		return 0;
	return glob_stat(path, out) == 0 ? -1 : status_of(path, out, AT_SYMLINK_NOFOLLOW);
}

typedef int glob_function(const char *, int, void *, glob_t *);

static int match(glob_function *next, const char *pattern, int flags, void *on_error, glob_t *found)
{
	if (!found)
		return next(pattern, flags, on_error, found);

	bool has_functions = flags & GLOB_ALTDIRFUNC;
	__auto_type outer_stat = programs_stat;
	const glob_t given = *found;

	if (!has_functions) {
		found->gl_opendir = glob_opendir;
		found->gl_readdir = glob_readdir;
		found->gl_closedir = glob_closedir;
		found->gl_stat = glob_stat;
	}
	found->gl_lstat = glob_lstat;
	programs_stat = has_functions ? found->gl_stat : NULL;

	int result = next(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);

	programs_stat = outer_stat;
	found->gl_opendir = given.gl_opendir;
	found->gl_readdir = given.gl_readdir;
	found->gl_closedir = given.gl_closedir;
	found->gl_stat = given.gl_stat;
	found->gl_lstat = given.gl_lstat;
	if (!has_functions)
		found->gl_flags &= ~GLOB_ALTDIRFUNC;
	return result;
}

HOOK(int, glob, const char *pattern, int flags, void *on_error, glob_t *found)
{
	return match(NEXT(glob), pattern, flags, on_error, found);
}

HOOK(int, glob64, const char *pattern, int flags, void *on_error, glob_t *found)
{
	return match(NEXT(glob64), pattern, flags, on_error, found);
}
