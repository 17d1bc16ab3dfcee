/* Libc's walks of folders pass no hook, so each has one here. */
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "paths.h"

/* nftw and ftw */

typedef int visitor(const char *, const struct stat *, int, struct FTW *);
typedef int old_visitor(const char *, const struct stat *, int);
typedef int nftw_function(const char *, visitor *, int, int);

struct walk {
	nftw_function *next;
	/* One of the two. */
	visitor *visit;
	old_visitor *visit_without_place;
	int descriptors, flags;
	/* Its start as the program spells it, with that one's depth, and the length of the real path. */
	const char *start;
	int start_length, level;
	size_t real_length;
};

static _Thread_local const struct walk *current_walk;

static int start_walk(struct walk walk, const char *start);

/* Walks the top folders that belong in the folder `real`, which the program knows as `path`. */
static int walk_tops(struct walk walk, const char *real, const char *path, int level)
{
	int fd = open_folder(AT_FDCWD, real), result = 0;
	char top[PATH_MAX];
	struct dirent entry;

	if (fd < 0)
		return 0;
	walk.level = level + 1;
	for (size_t index = 0; !result && next_top(fd, &index, &entry);)
		if (snprintf(top, sizeof(top), "%s/%s", path, entry.d_name) < (int)sizeof(top))
			result = start_walk(walk, top);
	syscall(SYS_close, fd);
	return result;
}

static int visit(const char *real, const struct stat *status, int type, struct FTW *real_place)
{
	const struct walk *walk = current_walk;
	char path[walk->start_length + strlen(real) + 1];
	struct FTW place = { .level = walk->level + real_place->level };

	sprintf(path, "%.*s%s", walk->start_length, walk->start, real + walk->real_length);
	place.base = strrchr(path, '/') ? strrchr(path, '/') + 1 - path : 0;

	int result = type == FTW_DP ? walk_tops(*walk, real, path, place.level) : 0;

	if (!result && walk->visit)
		result = walk->visit(path, status, type, &place);
	else if (!result)
		result = walk->visit_without_place(path, status, type == FTW_SLN ? FTW_NS : type);
	if (!result && type == FTW_D)
		result = walk_tops(*walk, real, path, place.level);
	/* The visitor may have made a walk of its own. */
	current_walk = walk;
	return result;
}

/* Libc drops the slashes at the end of a walk's start. */
static size_t trimmed_length(const char *path)
{
	size_t length = strlen(path);

	while (length > 1 && path[length - 1] == '/')
		length--;
	return length;
}

static int start_walk(struct walk walk, const char *start)
{
	char buffer[STANDIN_PATH_SIZE];
	const char *real = enter(AT_FDCWD, start, buffer);

	walk.start = start;
	walk.start_length = trimmed_length(start);
	walk.real_length = trimmed_length(real);
	current_walk = &walk;
	return walk.next(real, visit, walk.descriptors, walk.flags);
}

/* Whether a walk from here can come to the tree. */
static bool may_reach_tree(const char *start)
{
	char buffer[STANDIN_PATH_SIZE];

	if (!start)
		return false;
	if (start[0] == '/') {
		const char *rest = start + strspn(start, "/");

		if (!*rest || !strncmp(rest, "sys", 3) || !strncmp(rest, "dev", 3))
			return true;
	}
	return locate(AT_FDCWD, start, buffer) == buffer;
}

#define WALK_HOOKS(name, old_name)                                                                 \
	HOOK(int, name, const char *start, visitor *visit, int descriptors, int flags)             \
	{                                                                                          \
		struct walk walk = { NEXT(name), visit, .descriptors = descriptors, flags };       \
		if (may_reach_tree(start))                                                         \
			return start_walk(walk, start);                                            \
		return NEXT(name)(start, visit, descriptors, flags);                               \
	}                                                                                          \
	HOOK(int, old_name, const char *start, old_visitor *visit, int descriptors)                \
	{                                                                                          \
		struct walk walk = { NEXT(name), .visit_without_place = visit, descriptors };      \
		if (may_reach_tree(start))                                                         \
			return start_walk(walk, start);                                            \
		return NEXT(old_name)(start, visit, descriptors);                                  \
	}

WALK_HOOKS(nftw, ftw)
WALK_HOOKS(nftw64, ftw64)

/* fts, whose entries have the real paths of the tree. Live files work under those too. */

static FTS *start_fts(FTS *(*next)(char *const *, int, void *), char *const *starts, int options,
		      void *order)
{
	char buffer[STANDIN_PATH_SIZE];
	size_t count = 0, ours = 0;

	for (; starts[count]; count++)
		ours += locate(AT_FDCWD, starts[count], buffer) == buffer;
	if (!ours)
		return next(starts, options, order);

	struct {
		char text[STANDIN_PATH_SIZE];
	} *buffers = calloc(count, sizeof(*buffers));
	char **real = calloc(count + 1, sizeof(*real));
	FTS *walk = NULL;

	if (buffers && real) {
		for (size_t i = 0; i < count; i++)
			real[i] = (char *)enter(AT_FDCWD, starts[i], buffers[i].text);
		walk = next(real, options, order);
	}
	free(buffers);
	free(real);
	return walk;
}

HOOK(FTS *, fts_open, char *const *starts, int options, void *order)
{
	return start_fts(NEXT(fts_open), starts, options, order);
}

HOOK(FTS *, fts64_open, char *const *starts, int options, void *order)
{
	return start_fts(NEXT(fts64_open), starts, options, order);
}
