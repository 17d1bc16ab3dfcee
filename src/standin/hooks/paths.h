/* What the hooks of paths, folders and reads share. */
#ifndef FERRULE_PATHS_H
#define FERRULE_PATHS_H

#include "hook.h"

/* Gives the real path in `buffer` if `path` concerns the tree, and otherwise `path` itself. */
const char *locate(int at, const char *path, char buffer[static STANDIN_PATH_SIZE]);

/* The same for a call after which relative paths may start there. */
const char *enter(int at, const char *path, char buffer[static STANDIN_PATH_SIZE]);

/* The descriptor is a live file. */
void mark_live(int fd);

#define UNPACK(...) __VA_ARGS__

#endif
