/* A shared library whose constructor runs before Ferrule's. */
#pragma once

/* If set, it is called by the library's atexit handler, its on_exit handler and its destructor. */
extern void (*library_at_exit)(void);
