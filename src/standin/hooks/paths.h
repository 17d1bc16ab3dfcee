/* What the hooks of paths, folders, walks and reads share. */
#ifndef FERRULE_PATHS_H
#define FERRULE_PATHS_H

#include <dirent.h>

#include "hook.h"

/* Gives the real path in `buffer` if `path` concerns the tree, and otherwise `path` itself. */
const char *locate(int at, const char *path, char buffer[static STANDIN_PATH_SIZE]);

/* The same for a call after which relative paths may start there. */
const char *enter(int at, const char *path, char buffer[static STANDIN_PATH_SIZE]);

/* Describes the next top folder that the real folder `fd` lacks. Leaves errno alone. */
bool next_top(int fd, size_t *index, struct dirent *entry);

/* Gives a descriptor for next_top, or -1. Leaves errno alone. */
int open_folder(int at, const char *path);

/* The descriptor is a live file. */
void mark_live(int fd);

#define UNPACK(...) __VA_ARGS__

#endif
